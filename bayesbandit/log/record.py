"""Everything a bandit has seen, in order. A posterior is only a cache of this."""

import copy
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.log import totals
from bayesbandit.log.provenance import Moment, Provenance
from bayesbandit.log.tally import Tally
from bayesbandit.model.distributions.traits import tells_evidence
from bayesbandit.model.problem import Problem
from bayesbandit.schema.clock import Clock, hull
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
    replaced : (ndarray, dict)
        The places of the amendment since the last ``snapshot``, if any, and the rows that they had.
    retired : tuple
        The labels of the arms that are no longer played.
    active : ndarray of bool
        True at each of the others.
    """

    def __init__(self, problem: Problem, discount: float, clock: Clock = Clock()) -> None:  # noqa: B008
        problem.schema.check_names(RESERVED + ("time",) * bool(clock.kind))
        self.problem, self.discount, self.provenance = problem, discount, Provenance()
        self.end, self.n_amendments, self.clock = (0, 0), 0, clock
        self.retired: tuple[Hashable, ...] = ()
        self.active = np.ones(len(problem.arms), dtype=bool)
        self._columns = columns_of(empty := problem.no_rows) | {"period": np.empty(0, np.int64)}
        self.replaced = self._unamended = np.empty(0, np.int64), self._columns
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
        facts = self.end[1], self.n_amendments, self.retired, self.provenance, self.clock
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

    def allowed(self, available: np.ndarray | None) -> np.ndarray | None:
        """The available arms that are not retired, or None if nothing limits the choice."""
        if not self.retired:
            return available
        if not (mask := self.active if available is None else available & self.active).any():
            labels = self.problem.arms.index[self.active].tolist()
            raise DataError(f"Every available arm is retired. Name some of {listing(labels)}.")
        return mask

    def retire(self, *arms: Hashable) -> None:
        active = self.active.copy()
        active[[*map(self.problem.arms.position, arms)]] = False
        if not active.any():
            raise DataError("That would retire every arm. Keep one, or first add a new one.")
        self.active, self.retired = active, tuple(compress(self.problem.arms.labels, ~active))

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
        if (start := self._n_placed) < (stop := self.end[0]) and "id" in self._columns:
            self._places.update(zip(self._columns["id"][start:stop].tolist(), count(start)))
            self._places.pop("", None)
            self._n_placed = stop
        return self._places

    def column(self, name: str) -> np.ndarray:
        """A column, or one of ``BLANKS`` that no row has."""
        return self[name] if name in self._columns else np.broadcast_to(_blank(name, ()), len(self))

    def take(self, index: Any) -> Columns:
        return {name: self[name][index] for name in self._columns}

    def in_order(self) -> np.ndarray:
        """The places of the rows, by period and then as they came."""
        return self["period"].argsort(kind="stable")

    def weighted(self, *, rounds_only: bool = False) -> Rows:
        """The rows as a posterior counts them.

        Totals become stand-ins, which are not data. ``rounds_only`` leaves them out.
        """
        is_filtered = rounds_only and "trials" in self._columns
        return self.weigh(self.take(~self.is_total if is_filtered else slice(None)))

    def timeline(self) -> Timeline:
        """What leads from the prior to the present. To a still model, all rows come at once."""
        if not self.problem.moves:
            return [(self.weighted(), 0)]
        return timeline_of(*self.dated(self.take(slice(None))), 0, self.present)

    def dated(self, columns: Columns) -> tuple[Rows, np.ndarray]:
        """Rows with no discount, as a posterior takes them, and the period of each."""
        rows, sources = totals.stand_ins(self.problem, columns, columns["repeats"])
        return rows, columns["period"][sources]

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
        (at, period), row, columns = self.end, self._latest, self._columns
        if at == len(columns["arm"]):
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
            columns = self._columns_for(others := others or {})
            for name in columns.keys() & BLANKS.keys():
                columns[name][at] = others.get(name, BLANKS[name])
            columns["period"][at] = others.get("period", period)
        return row

    def stage(self, given: Columns) -> None:
        """The first rows may be many, so the log takes over their arrays if they are writeable."""
        start, n_rows = len(self), len(given["arm"])
        if start == 0:
            self._columns = {
                name: np.require(c, requirements=["C", "W"]) for name, c in given.items()
            }
        elif n_rows:
            self._reserve(start + n_rows)
            self._write(slice(start, start + n_rows), given)

    def amend(self, places: np.ndarray, given: Columns, kind: str = "") -> None:
        """The rows keep their periods, unless they are given other times, of that ``kind``."""
        if len(places):
            self.replaced = places, (old := self.take(places))
            self.n_amendments += 1
            number = np.full(len(places), self.n_amendments)
            self.overwrite(places, given | {"period": old["period"], "amendment": number})
            if kind and differ(column_of(old, "time"), given["time"]).any():
                self.keep_time(kind, 0, self.clock.marks)

    def overwrite(self, places: np.ndarray, given: Columns) -> None:
        """Rows that count. A column that a copy shares first moves to memory of its own."""
        for name in self._shared:
            if differ(self[name][places], column_of(given, name)).any():
                self._columns = self._columns | {name: self._columns[name].copy()}
                self._shared -= {name}
        self._tallied = self._untallied
        self._write(places, given)

    def clock_with(self, kind: str, span: Sequence[float]) -> Clock:
        """The clock, with more times. Their ``kind`` may be left empty, if it has one."""
        if not self.clock.kind:
            self.problem.schema.check_names([*RESERVED, "time"], DataError)
        return self.clock.including(kind or self.clock.kind, span, self.end[1])

    def keep_time(self, kind: str, start: int, marks: Sequence[float]) -> None:
        """Set the clock by the rows from ``start`` on, and put them in the periods of their times.

        ``marks`` are the earliest and the latest of some times that count without any row.
        """
        times, marks = self.column("time")[start:], hull(self.clock.marks, marks)
        clock = self.clock_with(kind, span := hull(marks, span_of(times)))
        if start and span[0] < self.clock.span[0]:
            return self.keep_time(kind, 0, marks)  # The earliest time sets every row's period.
        self.clock = clock = clock._replace(span=clock.span if start else span, marks=marks)
        self.end = len(self), clock.n_periods
        if not start:
            self._columns = self._columns | {"period": self._columns["period"].copy()}
            self._tallied = self._untallied
        periods = self._columns["period"][start : len(self)]
        return np.copyto(periods, clock.period_of(times), "unsafe", where=~np.isnan(times))

    def snapshot(self) -> "Log":
        """What ``restore`` goes back to, over new rows and one amendment. It copies no row."""
        self.replaced = self._unamended
        return copy.copy(self)

    def restore(self, snapshot: "Log") -> None:
        places, old = self.replaced
        vars(self).update(vars(snapshot))
        self.overwrite(places, old)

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

    def _write(self, index: Any, given: Columns) -> None:
        for name, values in self._columns_for(given).items():
            values[index] = column_of(given, name)

    def _columns_for(self, given: Mapping[str, Any]) -> Columns:
        """With any more that are given. The dict is never changed, since a snapshot shares it."""
        for name in given.keys() - self._columns.keys():
            shape = len(self._columns["arm"]), *np.shape(given[name])[1:]
            self._columns = self._columns | {name: _blank(name, shape)}
        return self._columns


def span_of(times: Any) -> tuple[float, float]:
    """The earliest and the latest of those that are not NaN."""
    return np.fmin.reduce(times, None, initial=np.inf), np.fmax.reduce(times, None, initial=-np.inf)


def column_of(columns: Columns, name: str) -> Any:
    """Or the blank that stands for it."""
    return columns[name] if name in columns else BLANKS[name]


def differ(before: Any, after: Any) -> np.ndarray:
    """True at each row in which two versions of a column differ."""
    # NaN alone is unequal to itself.
    unequal = (before != after) & ((before == before) | (after == after))
    return unequal.any(axis=1) if unequal.ndim > 1 else unequal


def _blank(name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, BLANKS[name], object if name == "id" else None)
