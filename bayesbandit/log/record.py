"""Everything a bandit has seen, in order. A posterior is only a cache of this."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError, ModelError
from bayesbandit.log import totals
from bayesbandit.log.columns import OPTIONAL, ROW_COLUMNS, Columns, columns_of, rows_of, taken
from bayesbandit.log.index import Ids
from bayesbandit.log.provenance import Moment, Provenance
from bayesbandit.log.tally import Tally
from bayesbandit.model.distributions.traits import tells_evidence
from bayesbandit.model.problem import Problem
from bayesbandit.schema.arms import listing
from bayesbandit.schema.rows import FORGOTTEN, Rows

_REQUIRED = (*ROW_COLUMNS, "period")
_RESERVED = {"arm", "repeats", "period", "id", "propensity", "amendment", "retired", "row"}


class Log:
    """The columns ``arm``, ``outcomes``, ``contexts``, ``repeats``, ``period`` and ``OPTIONAL``.

    Rows are first staged beyond the end, and count only once ``end`` is moved past them. Copies
    share the memory of the rows that count, until one of them amends a column.

    Attributes
    ----------
    end : (int, int)
        The number of rows, and of periods. Each update is one period, unless it only amends.
    n_amendments : int
        The calls that have amended rows. The column ``amendment`` has the last to touch each row.
    retired : frozenset of int
        The positions of the arms that are no longer played.
    """

    def __init__(self, problem: Problem, discount: float) -> None:
        if clash := _RESERVED.intersection(problem.outcomes.names):
            raise ModelError(f"The history needs the name {clash.pop()!r}. Rename that outcome.")
        self.problem, self.discount = problem, discount
        self.end, self.n_amendments = (0, 0), 0
        self.ids, self.provenance = Ids.empty(), Provenance()
        self.retired: frozenset[int] = frozenset()
        empty = problem.no_rows
        self._columns = columns_of(empty) | {"period": np.empty(0, np.int64)}
        self._shared: frozenset[str] = frozenset()
        self._latest = Rows(*(np.empty((1, 1, *c.shape[1:]), c.dtype) for c in empty.columns))
        self._tallied = self._untallied = self.end, Tally.empty(len(problem.arms))

    def __len__(self) -> int:
        return self.end[0]

    def __contains__(self, column: str) -> bool:
        if column in OPTIONAL and column in self._columns:
            return not np.isnan(self[column]).all()
        return bool(self.ids) if column == "id" else column in self._columns

    def __getitem__(self, column: str) -> np.ndarray:
        if column == "id":
            return self.ids.texts(len(self)).to_arrow().to_numpy(zero_copy_only=False)
        values = self._columns[column][: self.end[0]]
        values.flags.writeable = False
        return values

    @property
    def moment(self) -> Moment:
        return len(self), self.n_amendments

    @property
    def version(self) -> Hashable:
        """It differs after any change."""
        return self.end, self.n_amendments, self.retired, len(self.provenance.files)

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
        return ~np.isnan(self["trials"]) if "trials" in self._columns else np.zeros(len(self), bool)

    @property
    def tells_evidence(self) -> bool:
        """False where totals leave out a constant factor of the likelihood, as Poisson's do."""
        if "trials" not in self:
            return True
        has_spread = not np.isnan(self["sd"][self["trials"] > 1]).any()
        return all(tells_evidence(outcome, has_spread) for outcome in self.problem.graph.outcomes)

    @property
    def rows(self) -> Rows:
        """Weighted by their repeats alone."""
        return Rows(self["arm"], self["outcomes"], self["contexts"], self["repeats"])

    def take(self, index: Any) -> Columns:
        return {name: self[name][index] for name in self._columns}

    def weighted(
        self,
        start: int = 0,
        stop: int | None = None,
        period: int | None = None,
        *,
        rounds_only: bool = False,
    ) -> Rows:
        """The rows as a posterior counts them in some period, by default the latest.

        Totals become stand-ins, which are not data. ``rounds_only`` leaves them out.
        """
        columns = self.take(slice(start, stop))
        if rounds_only and "trials" in columns:
            columns = taken(columns, np.isnan(columns["trials"]))
        return self.weigh(columns, period)

    def weigh(self, columns: Columns, period: int | None = None) -> Rows:
        rows = rows_of(columns)
        if self.discount < 1 and "period" in columns:
            ages = (self.end[1] - 1 if period is None else period) - columns["period"]
            rows = rows.with_weight(rows.weight * self.discount**ages)
        if "trials" in columns:
            rows, _ = totals.stand_ins(self.problem, columns, rows.weight)
        return rows if (counts := rows.weight > FORGOTTEN).all() else rows[counts]

    def stage_one(
        self,
        arm: int,
        outcomes: float | np.ndarray,
        repeats: int,
        context: np.ndarray,
        others: Mapping[str, float] | None = None,
    ) -> Rows:
        """The row, shaped (1, 1), in arrays that the next call reuses: this runs every round."""
        (at, period), row = self.end, self._latest
        if at == len(self._columns["arm"]):
            self._reserve(at + 1)
        columns = self._columns
        columns["arm"][at] = row.arm[0, 0] = arm
        if type(outcomes) is float:
            columns["outcomes"][at, 0] = row.outcomes[0, 0, 0] = outcomes
        else:
            columns["outcomes"][at] = row.outcomes[0, 0] = outcomes
        columns["repeats"][at] = row.weight[0, 0] = float(repeats)
        columns["period"][at] = period
        if context.size:
            columns["contexts"][at] = row.contexts[0] = context
        if others or len(columns) > len(_REQUIRED):
            self._add_columns(others := others or {})
            for name in columns.keys() - _REQUIRED:
                columns[name][at] = others.get(name, np.nan)
        return row

    def stage(self, given: Columns) -> None:
        """The first rows are kept without a copy, since they may be many."""
        (start, period), n_rows = self.end, len(given["arm"])
        given = given if "period" in given else given | {"period": np.full(n_rows, period)}
        if start == 0:
            self._columns = {
                name: np.require(c, requirements=["C", "O", "W"]) for name, c in given.items()
            }
        elif n_rows:
            self._reserve(start + n_rows)
            self._add_columns(given)
            for name, values in self._columns.items():
                values[start : start + n_rows] = given.get(name, np.nan)

    def overwrite(self, places: np.ndarray, given: Columns) -> None:
        """Rows that count. A column that a copy shares first moves to memory of its own."""
        self._add_columns(given)
        self._tallied = self._untallied
        for name, values in list(self._columns.items()):
            new = given.get(name, np.nan)
            if name in self._shared:
                if np.array_equal(values[places], new, equal_nan=True):
                    continue
                self._columns[name] = values = values.copy()
                self._shared -= {name}
            values[places] = new

    def copy(self) -> "Log":
        """It has no spare room, so its first new row moves it to memory of its own."""
        self._shared = frozenset(self._columns)
        twin: Log = copy.copy(self)
        twin._columns = {name: values[: len(self)] for name, values in self._columns.items()}
        twin._latest, twin.ids = self._latest.copy(), self.ids.copy()
        return twin

    def pulls(self) -> np.ndarray:
        return np.bincount(self["arm"], self["repeats"], len(self.problem.arms)).astype(np.int64)

    def tally(self) -> Tally:
        """Brought up to date only for the policies that ask."""
        (start, period), tally = self._tallied
        if (start, period) != self.end:
            new = (None, slice(start, len(self)))
            rows = Rows(*(self._columns[name][new] for name in ROW_COLUMNS))
            periods = self._columns["period"][new[1]] - period
            tally = tally.extended(rows, periods, self.end[1] - period, self.discount)
            self._tallied = self.end, tally
        return tally

    def as_given(self) -> tuple[np.ndarray, Columns]:
        """The outcomes, and by name the other columns of a history that need no labels."""
        outcomes, counts = self["outcomes"], {"repeats": self["repeats"]}
        if "trials" in self:
            outcomes, counts = totals.as_given(self.take(slice(None)))
        others = {name: self[name] for name in ("period", "id", "propensity") if name in self}
        return outcomes, counts | others

    def to_frame(self, since: Moment | None = None) -> pd.DataFrame:
        """The history, or those of its rows that were added or amended ``since`` a moment."""
        problem, contexts, (outcomes, others) = self.problem, self.problem.contexts, self.as_given()
        names = [c for name in problem.outcomes.names for c in problem.outcomes.columns(name)]
        flat = {"arm": problem.arms.index[self["arm"]]} | dict(zip(names, outcomes.T, strict=True))
        others["repeats"] = others["repeats"].astype(np.int64)
        frame = pd.concat(
            [pd.DataFrame(flat | others), contexts.to_frame(self["contexts"])], axis=1
        )
        frame = problem.origin.as_source(frame)
        if since is None:
            return frame
        amendments = self["amendment"] if "amendment" in self else np.zeros(len(self))
        return frame[changed_since(since, amendments)]

    def _reserve(self, n_rows: int) -> None:
        if n_rows > (capacity := len(self._columns["arm"])):
            # Growing by half keeps the cost of a row constant.
            capacity, grown = max(n_rows, capacity * 3 // 2, 64), {}
            for name, old in self._columns.items():
                grown[name] = np.empty((capacity, *old.shape[1:]), old.dtype)
                grown[name][: len(self)] = old[: len(self)]
            self._columns, self._shared = grown, frozenset()

    def _add_columns(self, given: Mapping[str, Any]) -> None:
        columns = self._columns
        for name in given.keys() - columns.keys():
            columns[name] = np.full((len(columns["arm"]), *np.shape(given[name])[1:]), np.nan)


def changed_since(moment: Moment, amendments: np.ndarray) -> np.ndarray:
    """True at each row that was added or amended after that moment."""
    is_changed = amendments > moment[1]
    is_changed[moment[0] :] = True
    return is_changed
