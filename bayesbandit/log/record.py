"""Everything a bandit has seen, in order. A posterior is only a cache of this."""

import copy
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.log.provenance import Provenance
from bayesbandit.log.tally import Tally
from bayesbandit.problem.arms import listing
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.rows import FORGOTTEN, Rows

type Columns = dict[str, np.ndarray]

OPTIONAL: dict[str, str | float] = {"id": "", "propensity": np.nan}
"""The columns that exist only once some row has them, and what the other rows then hold."""


class Log:
    """The columns ``arm``, ``outcomes``, ``contexts``, ``repeats``, ``period`` and ``OPTIONAL``.

    Rows are first staged beyond the end, and count only once ``end`` is moved past them. A row that
    counts is never written again, so copies share their memory.

    Attributes
    ----------
    end : (int, int)
        The number of rows, and of periods. Each call of an update method is one period.
    retired : frozenset of int
        The positions of the arms that are no longer played.
    """

    def __init__(self, problem: Problem, discount: float) -> None:
        self.problem, self.discount = problem, discount
        self.end, self.provenance = (0, 0), Provenance()
        self.retired: frozenset[int] = frozenset()
        empty = Rows.empty(problem.contexts.layout.size, len(problem.outcomes))
        self._columns = columns_of(empty) | {"period": np.empty(0, np.int64)}
        self._latest = Rows(*(np.empty((1, 1, *c.shape[1:]), c.dtype) for c in empty.columns))
        self._tallied = self.end, Tally.empty(len(problem.arms))

    def __len__(self) -> int:
        return self.end[0]

    def __contains__(self, column: str) -> bool:
        if column in OPTIONAL and column in self._columns:
            return bool(is_given(column, self[column]).any())
        return column in self._columns

    def __getitem__(self, column: str) -> np.ndarray:
        values = self._columns[column][: self.end[0]]
        values.flags.writeable = False
        return values

    @property
    def active(self) -> np.ndarray:
        """True at each arm that has not been retired."""
        mask = np.ones(len(self.problem.arms), dtype=bool)
        mask[list(self.retired)] = False
        return mask

    def allowed(self, available: np.ndarray | None) -> np.ndarray | None:
        """The available arms that are not retired, or None if nothing limits the choice."""
        if not self.retired:
            return available
        if available is None:
            return self.active
        if not (mask := available & self.active).any():
            labels = self.problem.arms.index[self.active].tolist()
            raise DataError(f"Every available arm is retired. Name some of {listing(labels)}.")
        return mask

    def retire(self, *arms: Hashable) -> None:
        retired = self.retired.union(map(self.problem.arms.position, arms))
        if len(retired) == len(self.problem.arms):
            raise DataError("That would retire every arm. Keep one, or first add a new one.")
        self.retired = retired

    @property
    def is_total(self) -> np.ndarray:
        """True at each row that holds the mean of several rounds."""
        return is_given("trials", self["trials"]) if "trials" in self else np.zeros(len(self), bool)

    @property
    def rows(self) -> Rows:
        """Weighted by their repeats alone."""
        return Rows(self["arm"], self["outcomes"], self["contexts"], self["repeats"])

    def weighted(
        self,
        start: int = 0,
        stop: int | None = None,
        period: int | None = None,
        *,
        rounds_only: bool = False,
    ) -> Rows:
        """The rows as a posterior counts them in some period, by default the latest."""
        rows = self.rows[start:stop]
        if rounds_only:
            rows = rows.with_weight(rows.weight * ~self.is_total[start:stop])
        elif self.discount == 1:
            return rows
        ages = (self.end[1] - 1 if period is None else period) - self["period"][start:stop]
        weight = rows.weight * self.discount**ages
        return rows.with_weight(weight)[weight > FORGOTTEN]

    def stage_one(
        self,
        arm: int,
        reward: float | np.ndarray,
        repeats: int,
        context: np.ndarray,
        others: Mapping[str, str | float] | None = None,
    ) -> Rows:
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
        if others or len(columns) > _N_REQUIRED:
            self._write_optional(at, others or {})
        return row

    def stage(self, given: Columns) -> Rows:
        """The rows, shaped (1, row). The first are kept without a copy, since they may be many."""
        (start, period), n_rows = self.end, len(given["arm"])
        given = {"period": np.full(n_rows, period)} | given
        if start == 0:
            self._columns = {
                name: np.require(c, requirements=["C", "O", "W"]) for name, c in given.items()
            }
        else:
            self._reserve(start + n_rows)
            where = slice(start, start + n_rows)
            for name in (*_ROW_COLUMNS, "period"):
                self._columns[name][where] = given[name]
            self._write_optional(where, given)
        return rows_of(given)[None]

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
        return pd.concat([*frames, contexts.to_frame(self["contexts"])], axis=1)

    def _reserve(self, n_rows: int) -> None:
        if n_rows > (capacity := len(self._columns["arm"])):
            # Growing by half keeps the cost of a row constant.
            capacity, grown = max(n_rows, capacity * 3 // 2, 64), {}
            for name, old in self._columns.items():
                grown[name] = np.empty((capacity, *old.shape[1:]), old.dtype)
                grown[name][: len(self)] = old[: len(self)]
            self._columns = grown

    def _write_optional(self, where: int | slice, given: Mapping[str, object]) -> None:
        columns = self._columns
        for name, blank in OPTIONAL.items():
            if name in given and name not in columns:
                columns[name] = np.full(len(columns["arm"]), blank, object if blank == "" else None)
            if name in columns:
                columns[name][where] = given.get(name, blank)


_ROW_COLUMNS = ("arm", "outcomes", "contexts", "repeats")
_N_REQUIRED = len(_ROW_COLUMNS) + 1


def columns_of(rows: Rows) -> Columns:
    return dict(zip(_ROW_COLUMNS, rows.columns, strict=True))


def rows_of(columns: Columns) -> Rows:
    return Rows(*(columns[name] for name in _ROW_COLUMNS))


def is_given(name: str, values: np.ndarray) -> np.ndarray:
    """True where an optional column is not blank."""
    return values != "" if name == "id" else ~np.isnan(values)
