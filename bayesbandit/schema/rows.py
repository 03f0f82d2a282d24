"""Observations in the form that likelihoods and posteriors take."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesbandit.compiling import kernel

type Columns = dict[str, np.ndarray]
"""Arrays by name, all of one length: ``ROW_COLUMNS``, and whatever else is known of the rows."""

ROW_COLUMNS = ("arm", "outcomes", "contexts", "repeats")

ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
"""For hashes: 2⁶⁴ over the golden ratio."""

FORGOTTEN = 1e-12
"""A row discounted below this weight changes no digit that is reported."""


@dataclass(slots=True)
class Rows:
    """Named columns that are indexed together, as one array would be.

    The leading axes are (row,), or (replication, row) for a batch.

    Attributes
    ----------
    arm : ndarray of int
        Positions among the problem's arms.
    outcomes, contexts : ndarray
        Each has a last axis of its own, in the problem's order.
    weight : ndarray
        The power of a row's likelihood: its repeats in the log, times its discount.
    """

    arm: np.ndarray
    outcomes: np.ndarray
    contexts: np.ndarray
    weight: np.ndarray

    @classmethod
    def empty(cls, context_size: int, n_outcomes: int = 1) -> "Rows":
        outcomes, contexts = np.empty((0, n_outcomes)), np.empty((0, context_size))
        return cls(np.empty(0, np.int64), outcomes, contexts, np.empty(0))

    @classmethod
    def concatenate(cls, parts: Iterable["Rows"], axis: int = 0) -> "Rows":
        """A copy, even of one part."""
        columns = zip(*(part.columns for part in parts), strict=True)
        return cls(*(np.concatenate(column, axis) for column in columns))

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.arm, self.outcomes, self.contexts, self.weight

    @property
    def reward(self) -> np.ndarray:
        """The outcome, where there is just one."""
        return self.outcomes[..., 0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arm.shape

    def __len__(self) -> int:
        return len(self.arm)

    def __getitem__(self, index: Any) -> "Rows":
        return Rows(self.arm[index], self.outcomes[index], self.contexts[index], self.weight[index])

    def copy(self) -> "Rows":
        return Rows(*(column.copy() for column in self.columns))

    def with_weight(self, weight: np.ndarray) -> "Rows":
        return Rows(self.arm, self.outcomes, self.contexts, weight)

    def merged(self) -> "Rows":
        """In order of arm, with identical rounds in one row that has their summed weight.

        A row that has been taken back, by a negative weight, is left out.
        """
        if len(self) < 2:
            return self.copy()
        order, starts = self.runs(self.outcomes)
        merged = self[order[starts]].with_weight(np.add.reduceat(self.weight[order], starts))
        if self.weight.min() >= 0:
            return merged
        sizes = np.add.reduceat(np.abs(self.weight[order]), starts)
        return merged[np.abs(merged.weight) > FORGOTTEN * sizes]

    def runs(self, *tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An order by arm, and where in it the arm, the context or a row of ``tables`` changes."""
        order = np.lexsort((keys := keys_of(self.contexts, *tables), self.arm))
        keys, arms, is_new = keys[order], self.arm[order], np.ones(len(self), bool)
        is_new[1:] = (keys[1:] != keys[:-1]) | (arms[1:] != arms[:-1])
        return order, is_new.nonzero()[0]


def keys_of(*tables: np.ndarray) -> np.ndarray:
    """A hash of each row of some tables side by side. Sorting the rows is many times slower."""
    keys = np.zeros(len(tables[0]), np.uint64)
    for table in tables:
        _stir_in(table, keys)
    return keys


@kernel()
def _stir_in(table: np.ndarray, keys: np.ndarray) -> None:
    for i, j in np.ndindex(table.shape):
        keys[i] = stirred(keys[i] + ODD, np.nan if np.isnan(table[i, j]) else table[i, j])


@kernel()
def stirred(bits: np.uint64, value: float) -> np.uint64:
    """A hash with one more number in it. Saved files hold such hashes, so it must not change."""
    bits ^= np.float64(value + 0.0).view(np.uint64)
    for _ in range(2):
        bits = (bits ^ bits >> _HALF) * ODD
    return bits ^ bits >> _HALF


type Timeline = list[tuple[Rows, int]]
"""The rows of each period in turn, with the number of periods that then pass."""


def timeline_of(rows: Rows, periods: np.ndarray, start: int, present: int) -> Timeline:
    order = periods.argsort(kind="stable")
    seen, firsts = np.unique(periods[order], return_index=True)
    parts = [rows[own] for own in np.split(order, firsts)]
    return list(zip(parts, np.diff([start, *seen, present]).tolist(), strict=True))


def flat_timeline(timeline: Timeline) -> tuple[Rows, np.ndarray, int]:
    """All its rows, the period of each, and the present."""
    parts, gaps = zip(*timeline, strict=True)
    return Rows.concatenate(parts), np.cumsum([0, *gaps[:-1]]).repeat([*map(len, parts)]), sum(gaps)


def columns_of(rows: Rows) -> Columns:
    return dict(zip(ROW_COLUMNS, rows.columns, strict=True))


def rows_of(columns: Columns) -> Rows:
    return Rows(*(columns[name] for name in ROW_COLUMNS))


def taken(columns: Columns, index: Any) -> Columns:
    return {name: values[index] for name, values in columns.items()}
