"""The rows that a filter has seen, each with its period, so that it can go over them again."""

from typing import NamedTuple

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.inference.state import Past
from bayesbandit.model.problem import Problem
from bayesbandit.schema.rows import Rows, timeline_of

MOST_STEPS = 10_000  # In one gap. A look takes some seconds to step through so many.

type Period = tuple[Rows, np.ndarray, int]
"""Rows, the replication of each, and the number of periods that then pass."""


class Course(NamedTuple):
    """``past`` has each row's period as a last context."""

    past: Past
    present: int = 0

    @classmethod
    def start(cls, problem: Problem, replications: int) -> "Course":
        rows = Rows.empty(problem.contexts.layout.size + 1, problem.outcomes.layout.size)
        return cls(Past((rows,) * replications))

    @property
    def replications(self) -> int:
        return len(self.past.merged)

    def extended(self, rows: Rows) -> "Course":
        contexts = np.concatenate([rows.contexts, np.full((*rows.shape, 1), self.present)], axis=2)
        dated = Rows(rows.arm, rows.outcomes, contexts, rows.weight)
        return Course(self.past.extended(dated), self.present)

    def advanced(self, periods: int) -> "Course":
        if periods > MOST_STEPS:
            raise DataError(
                f"That leaves a gap of {periods:,} periods. Only a linear-Gaussian model can cross "
                f"more than {MOST_STEPS:,}. Check the times, or use longer periods."
            )
        return Course(self.past, self.present + periods)

    def periods(self, start: int = 0) -> list[Period]:
        parts = [*map(self.past.joined().of, range(self.replications))]
        rows, owners = Rows.concatenate(parts), np.arange(len(parts)).repeat([*map(len, parts)])
        periods, rows.contexts[:, -1] = rows.contexts[:, -1].astype(np.int64), owners
        return [
            (
                Rows(own.arm, own.outcomes, own.contexts[:, :-1], own.weight),
                own.contexts[:, -1].astype(np.int64),
                gap,
            )
            for own, gap in timeline_of(
                rows[periods >= start], periods[periods >= start], start, self.present
            )
        ]


def flattened(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Those that count, of rows shaped (replication, row), and the replication of each."""
    where = np.nonzero(rows.weight)
    return rows[where], where[0]
