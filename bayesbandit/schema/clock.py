"""Times as users give them, and the periods that they fall in."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta
from math import inf
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from bayesbandit.errors import DataError, refuse_rows
from bayesbandit.schema.cells import numbers_if_any
from bayesbandit.schema.labels import factorized

type Time = float | str | date | np.datetime64
type Duration = str | timedelta | np.timedelta64

NUMBERS, LOCAL, ZONED = "numbers", "timestamps without a time zone", "timestamps with a time zone"
_MICROSECOND = pd.Timedelta(microseconds=1)
DAY = pd.Timedelta(days=1) / _MICROSECOND
# Timestamps are microseconds since a Monday, so that weeks begin on one.
_EPOCH = pd.Timestamp("2001-01-01", tz="UTC").as_unit("us")
_LARGEST_NUMBER = 1e7  # Dates such as 20240301 lie beyond, and so do Unix times.
_ZONE = r"\d:\d\d.*(?:Z|UTC|[+-]\d\d:?\d?\d?)$"


class Clock(NamedTuple):
    """The earliest time falls in the period after those that had no times, and sets the rest.

    Attributes
    ----------
    length : float
        Of a period, in microseconds.
    kind : str
        What the times are, or nothing while none has been given.
    n_before : int
        The periods before any time was given.
    span, marks : (float, float)
        The earliest and the latest of all times, and of those that came without rows.
    """

    length: float = DAY
    kind: str = ""
    n_before: int = 0
    span: tuple[float, float] = (inf, -inf)
    marks: tuple[float, float] = (inf, -inf)

    @classmethod
    def of(cls, period: Duration) -> "Clock":
        with suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):
            is_bare = isinstance(period, int | float) or str(period).isdigit()
            if not is_bare and (length := pd.Timedelta(period) / _MICROSECOND) >= 1:
                return cls(float(length))
        raise ValueError(
            f"period must be a fixed length of time, such as '1D', '6h' or '1W', not {period!r}. "
            "It cuts timestamps. Times that are numbers count periods already."
        )

    def period_of(self, times: Any) -> Any:
        unit = 1 if self.kind == NUMBERS else self.length
        return self.n_before + (times // unit - self.span[0] // unit)

    @property
    def n_periods(self) -> int:
        return int(self.period_of(self.span[1])) + 1

    def including(self, kind: str, span: Sequence[float], n_periods: int) -> "Clock":
        """With more times. ``n_periods`` are those of its log."""
        if self.kind not in ("", kind):
            raise DataError(f"Earlier times were {self.kind}, and these are {kind}. Use one kind.")
        n_before = self.n_before if self.kind else n_periods
        return Clock(self.length, kind, n_before, hull(self.span, span), self.marks)

    def shown(self, times: np.ndarray) -> Any:
        """As they were given."""
        if self.kind == NUMBERS:
            return times
        stamps = _EPOCH + pd.to_timedelta(times, "us").as_unit("us")
        return stamps if self.kind == ZONED else stamps.tz_localize(None)

    def starts(self, periods: np.ndarray) -> Any:
        """The time at which each period begins, or its number if there are no times."""
        if not self.kind:
            return periods
        unit = 1 if self.kind == NUMBERS else self.length
        return self.shown((periods - self.period_of(0.0)) * unit)


def hull(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    return min(first[0], second[0]), max(first[1], second[1])


def time_of(value: Any) -> tuple[str, float]:
    """One time's kind, and its number."""
    if type(value) in (int, float) and abs(value) < _LARGEST_NUMBER:
        return NUMBERS, float(value)
    if isinstance(value, date) and value is not pd.NaT:
        stamp = pd.Timestamp(value)
        kind = ZONED if stamp.tz else LOCAL
        return kind, float(stamp.as_unit("us").asm8.view("i8") - _EPOCH.asm8.view("i8"))
    try:
        kind, [time] = times_in(pd.Series([value], name="time"), ".")
    except DataError as error:
        raise DataError(error.problem) from None
    return kind, float(time)


def times_in(cells: pd.Series, decimal: str) -> tuple[str, np.ndarray]:
    """The kind of a column that has no gaps, and its numbers."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.start_time
    if cells.dtype.kind == "M" and not cells.hasnans:
        stamps = pd.DatetimeIndex(cells)
        return ZONED if stamps.tz else LOCAL, _microseconds(stamps)
    codes, distinct = factorized(cells)
    own = pd.Series(distinct, dtype=object, name=cells.name)
    try:
        kind, times = _read(own, decimal)
    except DataError as error:
        problem = f"{cells.name!r} holds {distinct[error.row or 0]!r}, {error.problem}"
        raise DataError(problem, int(np.argmax(codes == error.row))) from None
    return kind, times[codes]


def _read(cells: pd.Series, decimal: str) -> tuple[str, np.ndarray]:
    is_time = [isinstance(c, str | Real | date) and not isinstance(c, bool) for c in cells]
    refuse_rows(np.logical_not(is_time), "which is no time. Give a number or a timestamp.")
    if (numbers := numbers_if_any(cells, decimal)) is not None:
        refuse_rows(
            ~(np.abs(numbers) < _LARGEST_NUMBER),
            f"but numbers count periods, up to {_LARGEST_NUMBER:,.0f}. If it is a date or a Unix "
            "time, write it like 2024-03-01, or convert it with pandas.to_datetime.",
        )
        return NUMBERS, numbers
    texts = cells.map(str).astype("str").str.strip()
    has_zone = texts.str.contains(_ZONE).to_numpy()
    refuse_rows(has_zone != has_zone[0], "and only some times have a time zone. Give all, or none.")
    with warnings.catch_warnings(action="ignore"):
        orders = () if texts[0][:4].isdigit() else (False, True)
        formats = ["ISO8601", *filter(None, (guess_datetime_format(texts[0], o) for o in orders))]
        readings = [pd.to_datetime(texts, format=f, utc=True, errors="coerce") for f in formats]
    best, *others = sorted(readings, key=lambda stamps: stamps.isna().sum())
    refuse_rows(best.isna(), "which is not a time like the others. Write it like 2024-03-01 14:30.")
    for other in (own for own in others if not own.hasnans):
        refuse_rows(best != other, "whose day or month may come first. Write it like 2024-03-01.")
    return ZONED if has_zone[0] else LOCAL, _microseconds(pd.DatetimeIndex(best))


def _microseconds(stamps: pd.DatetimeIndex) -> np.ndarray:
    return (stamps.as_unit("us").asi8 - _EPOCH.asm8.view("i8")).astype(float)
