"""Everything a bandit has seen, in order. A posterior is only a cache of this."""

import copy
from collections.abc import Mapping

import numpy as np
import pandas as pd

from bayesbandit.log.provenance import Provenance
from bayesbandit.log.tally import Tally
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.rows import FORGOTTEN, Rows

OPTIONAL = {"id": "", "propensity": np.nan}
"""The columns that exist only once some row has them, and what the other rows then hold."""


class Log:
    """The columns ``arm``, ``outcomes``, ``contexts``, ``repeats``, ``period`` and ``OPTIONAL``.

    Rows are first staged beyond the end, and count only once ``end`` is moved past them. A row that
    counts is never written again, so copies share their memory.

    Attributes
    ----------
    end : (int, int)
        The number of rows, and of periods. Each call of an update method is one period.
    """

    def __init__(self, problem: Problem, discount: float) -> None:
        self.problem, self.discount = problem, discount
        self.end, self.provenance = (0, 0), Provenance()
        empty = Rows.empty(problem.contexts.layout.size, len(problem.outcomes))
        self._columns = _columns_of(empty) | {"period": np.empty(0, np.int64)}
        self._latest = Rows(*(np.empty((1, 1, *c.shape[1:]), c.dtype) for c in empty.columns))
        self._tallied = self.end, Tally.empty(len(problem.arms))

    def __len__(self) -> int:
        return self.end[0]

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    def __getitem__(self, column: str) -> np.ndarray:
        values = self._columns[column][: self.end[0]]
        values.flags.writeable = False
        return values

    @property
    def rows(self) -> Rows:
        """Weighted by their repeats alone."""
        return Rows(self["arm"], self["outcomes"], self["contexts"], self["repeats"])

    def weighted(self, start: int = 0, stop: int | None = None, period: int | None = None) -> Rows:
        """The rows as a posterior counts them in some period, by default the latest."""
        rows = self.rows[start:stop]
        if self.discount == 1:
            return rows
        ages = (self.end[1] - 1 if period is None else period) - self["period"][start:stop]
        weight = rows.weight * self.discount**ages
        return rows.with_weight(weight)[weight > FORGOTTEN]

    def stage_one(self, arm: int, reward: float, repeats: int, context: np.ndarray) -> Rows:
        """The row, shaped (1, 1), in arrays that the next call reuses: this runs every round."""
        (at, period), row = self.end, self._latest
        if at == len(self._columns["arm"]):
            self._reserve(at + 1)
        columns = self._columns
        columns["arm"][at] = row.arm[0, 0] = arm
        columns["outcomes"][at, 0] = row.outcomes[0, 0, 0] = reward
        columns["repeats"][at] = row.weight[0, 0] = repeats
        columns["period"][at] = period
        if context.size:
            columns["contexts"][at] = row.contexts[0] = context
        return row

    def stage(self, rows: Rows, others: Mapping[str, np.ndarray] | None = None) -> Rows:
        """The rows, shaped (1, row). The first are kept without a copy, since they may be many."""
        start, period = self.end
        given = _columns_of(rows) | {"period": np.full(len(rows), period)} | dict(others or {})
        if start == 0:
            self._columns = {
                name: np.require(c, requirements=["C", "O", "W"]) for name, c in given.items()
            }
        else:
            self._reserve(start + len(rows))
            for name, values in given.items():
                self._columns[name][start : start + len(rows)] = values
        return rows[None]

    def copy(self) -> "Log":
        """It has no spare room, so its first new row moves it to memory of its own."""
        twin: Log = copy.copy(self)
        twin._columns = {name: values[: len(self)] for name, values in self._columns.items()}
        twin._latest = self._latest.copy()
        return twin

    def pulls(self) -> np.ndarray:
        return np.bincount(self["arm"], self["repeats"], len(self.problem.arms)).astype(np.int64)

    def tally(self) -> Tally:
        """Brought up to date only for the policies that ask."""
        (start, period), tally = self._tallied
        if (start, period) != self.end:
            new = (None, slice(start, len(self)))
            rows = Rows(*(self._columns[name][new] for name in _ROW_COLUMNS))
            periods = self._columns["period"][new[1]] - period
            tally = tally.extended(rows, periods, self.end[1] - period, self.discount)
            self._tallied = self.end, tally
        return tally

    def flat_columns(self) -> dict[str, np.ndarray]:
        """By name, all but the arms and the contexts, which need their labels."""
        outcomes = dict(zip(self.problem.outcomes, self["outcomes"].T, strict=True))
        others = {name: self[name] for name in ("period", *OPTIONAL) if name in self}
        return outcomes | {"repeats": self["repeats"].astype(np.int64)} | others

    def to_frame(self) -> pd.DataFrame:
        contexts = self.problem.contexts
        frames = [pd.DataFrame({"arm": self.problem.arms.index[self["arm"]]} | self.flat_columns())]
        for name, where in contexts.layout.slices.items():
            values = self["contexts"][:, where]
            if labels := contexts.segments(name):
                values = np.array(labels)[values.astype(np.intp)]
            frames.append(pd.DataFrame(values, columns=contexts.columns(name), copy=True))
        return pd.concat(frames, axis=1)

    def _reserve(self, n_rows: int) -> None:
        if n_rows > (capacity := len(self._columns["arm"])):
            # Growing by half keeps the cost of a row constant.
            capacity, grown = max(n_rows, capacity * 3 // 2, 64), {}
            for name, old in self._columns.items():
                grown[name] = np.empty((capacity, *old.shape[1:]), old.dtype)
                grown[name][: len(self)] = old[: len(self)]
                if name in OPTIONAL:
                    grown[name][len(self) :] = OPTIONAL[name]
            self._columns = grown


_ROW_COLUMNS = ("arm", "outcomes", "contexts", "repeats")


def _columns_of(rows: Rows) -> dict[str, np.ndarray]:
    return dict(zip(_ROW_COLUMNS, rows.columns, strict=True))
