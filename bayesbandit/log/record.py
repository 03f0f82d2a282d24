"""Everything a bandit has seen, in order. A posterior is only a cache of this."""

import copy
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.log import totals
from bayesbandit.log.provenance import Moment, Provenance
from bayesbandit.log.tally import Tally
from bayesbandit.model.distributions.traits import tells_evidence
from bayesbandit.model.problem import Problem
from bayesbandit.schema.clock import Clock
from bayesbandit.schema.fields import RESERVED, TOTALS
from bayesbandit.schema.labels import UNKNOWN, listing
from bayesbandit.schema.rows import (
    FORGOTTEN,
    ROW_COLUMNS,
    Columns,
    Rows,
    Timeline,
    columns_of,
    rows_of,
    taken,
    timeline_of,
)
from bayesbandit.schema.schema import Schema

BLANKS: dict[str, Any] = {"id": "", "amendment": 0}
BLANKS |= dict.fromkeys(["time", "propensity", "trials", "sum", "sd"], np.nan)
"""The columns that exist only once some row has them, and what the other rows then hold."""

_N_REQUIRED = len(ROW_COLUMNS) + 1


class History(NamedTuple):
    """A log apart from any model: its columns as they were given, and its retired arms."""

    schema: Schema
    given: Columns
    periods: int
    n_amendments: int
    retired: Sequence[Hashable]
    provenance: Provenance
    clock: Clock


class Change(NamedTuple):
    """The rows at ``places`` become ``amended``, and ``added`` follow the last.

    ``n_periods`` and ``clock`` are the log's afterwards.
    """

    places: np.ndarray
    amended: Columns
    added: Columns
    n_periods: int
    provenance: Provenance
    clock: Clock


class Log:
    """The columns ``arm``, ``outcomes``, ``contexts``, ``repeats``, ``period`` and ``BLANKS``.

    Rows are first staged beyond the end, and count only once ``end`` is moved past them. Copies
    share the memory of the rows that count, until one of them amends a column.

    Attributes
    ----------
    end : (int, int)
        The number of rows, and of periods. Without times, each update is one period, unless it
        only amends. With them, the rows' periods may be in any order.
    n_amendments : int
        The calls that have amended rows. The column ``amendment`` has the last to touch each row.
    retired : frozenset of int
        The positions of the arms that are no longer played.
    """

    def __init__(self, problem: Problem, discount: float, clock: Clock = Clock()) -> None:  # noqa: B008
        problem.schema.check_names(RESERVED + ("time",) * bool(clock.kind))
        self.problem, self.discount, self.provenance = problem, discount, Provenance()
        self.end, self.n_amendments, self.clock = (0, 0), 0, clock
        self.retired: frozenset[int] = frozenset()
        empty = problem.no_rows
        self._columns = columns_of(empty) | {"period": np.empty(0, np.int64)}
        self._shared: frozenset[str] = frozenset()
        self._places: dict[str, int] = {}
        self._n_placed = 0
        self._latest = Rows(*(np.empty((1, 1, *c.shape[1:]), c.dtype) for c in empty.columns))
        self._tallied = self._untallied = self.end, Tally.empty(len(problem.arms))

    @classmethod
    def of(cls, history: History, problem: Problem, discount: float) -> "Log":
        """Check a history against a problem, which need not be the one that it was made under."""
        log, given = cls(problem, discount, history.clock), history.given
        if len(given["arm"]):
            rows = problem.schema.translated(rows_of(given), history.schema)
            log.stage(totals.checked(problem, given | columns_of(rows)))
        log.retire(*(arm for arm in history.retired if problem.arms.find(arm) != UNKNOWN))
        log.end, log.n_amendments = (len(given["arm"]), history.periods), history.n_amendments
        checksum = history.provenance.checksum if log.has_room_for(history) else b""
        log.provenance = replace(history.provenance, checksum=checksum)
        return log

    def history(self) -> History:
        given = totals.as_given(self.take(slice(None)))
        given = {name: values for name, values in given.items() if name in self or name == "mean"}
        retired = [self.problem.arms.labels[position] for position in sorted(self.retired)]
        facts = self.end[1], self.n_amendments, retired, self.provenance, self.clock
        return History(self.problem.schema, given, *facts)

    def has_room_for(self, history: History) -> bool:
        """False if its rows have a context or an outcome that this model has dropped."""
        own, theirs = self.problem.schema, history.schema
        names = {*theirs.outcomes.names, *theirs.contexts.names}
        return names <= {*own.outcomes.names, *own.contexts.names} or not len(history.given["arm"])

    def __len__(self) -> int:
        return self.end[0]

    def __contains__(self, column: str) -> bool:
        if column in BLANKS and column in self._columns:
            return bool(differ(self[column], BLANKS[column]).any())
        return column in self._columns

    def __getitem__(self, column: str) -> np.ndarray:
        values = self._columns[column][: self.end[0]]
        values.flags.writeable = False
        return values

    @property
    def names(self) -> Set[str]:
        return self._columns.keys()

    @property
    def moment(self) -> Moment:
        return len(self), self.n_amendments

    @property
    def version(self) -> Hashable:
        """It differs after any change."""
        return self.end, self.n_amendments, self.retired, self.clock

    @property
    def present(self) -> int:
        """The period that choices are about: that of the latest time, or else the next."""
        return self.end[1] - bool(self.clock.kind)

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
        return ~np.isnan(self.column("trials"))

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

    @property
    def places(self) -> Mapping[str, int]:
        """The row of each id. It is built only as far as it is needed, as that takes a while."""
        if self._n_placed < len(self) and "id" in self._columns:
            start, stop = self._n_placed, len(self)
            ids = self._columns["id"][start:stop].tolist()
            self._places.update(zip(ids, range(start, stop), strict=True))
            self._places.pop("", None)
            self._n_placed = stop
        return self._places

    def column(self, name: str) -> np.ndarray:
        """One of ``BLANKS``, whether or not any row has it."""
        return self[name] if name in self._columns else _blank(name, (len(self),))

    def take(self, index: Any) -> Columns:
        return {name: self[name][index] for name in self._columns}

    def in_order(self) -> np.ndarray:
        """The places of the rows, by period and then as they came."""
        return self["period"].argsort(kind="stable")

    def weighted(
        self, start: int = 0, stop: int | None = None, *, rounds_only: bool = False
    ) -> Rows:
        """The rows as a posterior counts them.

        Totals become stand-ins, which are not data. ``rounds_only`` leaves them out.
        """
        columns = self.take(slice(start, stop))
        if rounds_only and "trials" in columns:
            columns = taken(columns, np.isnan(columns["trials"]))
        return self.weigh(columns)

    def timeline(self) -> Timeline:
        """What leads from the prior to the present. To a still model, all rows come at once."""
        if not self.problem.moves:
            return [(self.weighted(), 0)]
        return timeline_of(*self.dated(self.take(slice(None))), 0, self.present)

    def dated(self, columns: Columns) -> tuple[Rows, np.ndarray]:
        """Rows with no discount, as a posterior takes them, and the period of each."""
        rows, sources = rows_of(columns), np.flatnonzero(columns["repeats"])
        if "trials" in columns:
            rows, sources = totals.stand_ins(self.problem, columns, rows.weight)
            return rows, columns["period"][sources]
        return rows if len(sources) == len(rows) else rows[sources], columns["period"][sources]

    def weigh(self, columns: Columns, period: int | None = None) -> Rows:
        """As some rows count in a period, by default the latest."""
        rows = rows_of(columns)
        if self.discount < 1:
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
        others: Mapping[str, Any] | None = None,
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
        if others or len(columns) > _N_REQUIRED:
            self._add_columns(others := others or {})
            for name in columns.keys() & BLANKS.keys():
                columns[name][at] = others.get(name, BLANKS[name])
            columns["period"][at] = others.get("period", period)
        return row

    def stage(self, given: Columns) -> None:
        """The first rows are kept without a copy, since they may be many."""
        start, n_rows = len(self), len(given["arm"])
        if start == 0:
            self._columns = {
                name: np.require(c, requirements=["C", "O", "W"]) for name, c in given.items()
            }
        elif n_rows:
            self._reserve(start + n_rows)
            self._add_columns(given)
            for name, values in self._columns.items():
                values[start : start + n_rows] = column_of(given, name)

    def apply(self, change: Change) -> None:
        """All of it or, after any error, none."""
        places, n_rows = change.places, len(self)
        old, before = self.take(places), (self.end, self.n_amendments, self.provenance, self.clock)
        try:
            self.stage(change.added)
            if len(places):
                self.n_amendments += 1
                number = np.full(len(places), self.n_amendments)
                self.overwrite(places, change.amended | {"amendment": number})
            self.provenance = change.provenance
            self.end = n_rows + len(change.added["arm"]), change.n_periods
            is_renumbered, self.clock = self.is_renumbered_by(change.clock), change.clock
            if is_renumbered:
                self.renumber()
        except BaseException:
            self.overwrite(places, old)
            self.end, self.n_amendments, self.provenance, self.clock = before
            raise

    def renumber(self) -> None:
        """Put each row that has a time in the period that the clock now gives it."""
        places = np.flatnonzero(~np.isnan(self.column("time")))
        periods = self.clock.period_of(self.column("time")[places]).astype(np.int64)
        self.overwrite(places, self.take(places) | {"period": periods})

    def is_renumbered_by(self, clock: Clock) -> bool:
        return bool(self.clock.kind) and clock.period_of(0.0) != self.clock.period_of(0.0)

    def overwrite(self, places: np.ndarray, given: Columns) -> None:
        """Rows that count. A column that a copy shares first moves to memory of its own."""
        self._add_columns(given)
        self._tallied = self._untallied
        for name, values in list(self._columns.items()):
            new = column_of(given, name)
            if name in self._shared:
                if not differ(values[places], new).any():
                    continue
                self._columns[name] = values = values.copy()
                self._shared -= {name}
            values[places] = new

    def copy(self) -> "Log":
        """It has no spare room, so its first new row moves it to memory of its own."""
        self._shared = frozenset(self._columns)
        twin: Log = copy.copy(self)
        twin._columns = {name: values[: len(self)] for name, values in self._columns.items()}
        twin._latest, twin._places, twin._n_placed = self._latest.copy(), {}, 0
        return twin

    def pulls(self) -> np.ndarray:
        return np.bincount(self["arm"], self["repeats"], len(self.problem.arms)).astype(np.int64)

    def tally(self) -> Tally:
        """Brought up to date only for the policies that ask."""
        (start, period), tally = self._tallied
        if period > self.end[1]:
            (start, period), tally = self._untallied
        if (start, period) != self.end:
            new = (None, slice(start, len(self)))
            rows = Rows(*(self._columns[name][new] for name in ROW_COLUMNS))
            periods = self._columns["period"][new[1]] - period
            tally = tally.extended(rows, periods, self.end[1] - period, self.discount)
            self._tallied = self.end, tally
        return tally

    def to_frame(self) -> pd.DataFrame:
        """The history. A row that a cumulative log has replaced is no part of it."""
        given = self.history().given
        if self.n_amendments:
            given = taken(given, (given["repeats"] > 0) | (self.column("id") != ""))
        names = ("repeats", *TOTALS, "period", "time", "id", "propensity")
        others = {name: given[name] for name in names if name in given}
        others |= {n: given[n].astype(np.int64) for n in others.keys() & {"repeats", "trials"}}
        if "time" in others:
            others["time"] = self.clock.shown(given["time"])
        frame = self.problem.schema.frame(rows_of(given), others)
        source = self.problem.origin.arm_column
        return frame if source == "arm" else frame.assign(**{source: frame["arm"]})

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
            columns[name] = _blank(name, (len(columns["arm"]), *np.shape(given[name])[1:]))


def column_of(columns: Columns, name: str) -> Any:
    """Or the blank that stands for it."""
    return columns[name] if name in columns else BLANKS[name]


def differ(before: Any, after: Any) -> np.ndarray:
    """True at each row in which two versions of a column differ."""
    # NaN alone is unequal to itself.
    unequal = (before != after) & ((before == before) | (after == after))
    return np.any(unequal, axis=1) if np.ndim(unequal) > 1 else unequal


def _blank(name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, BLANKS[name], object if name == "id" else None)
