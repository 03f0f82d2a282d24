"""The rows that a state has absorbed, for the engines that must go over them again."""

from typing import NamedTuple

import numpy as np

from bayesbandit.schema.rows import FORGOTTEN, Rows

_MOST_PARTS = 32  # Beyond this, joining them at each use would cost more than joining them once.
_LEAST_WAITING = 256  # Rows wait to be merged until they are so many, and a share of the others.
_SMALLEST_SCALE = 1e-100


class Past(NamedTuple):
    """Each replication's rows. A round adds to it at a cost that does not grow with them.

    Attributes
    ----------
    merged : tuple of Rows
        For each replication, all but the latest.
    recent : tuple of Rows
        The latest, each shaped (replication, row).
    scale : float
        Every weight counts this many times, so that a discount need not touch them.
    """

    merged: tuple[Rows, ...]
    recent: tuple[Rows, ...] = ()
    n_recent: int = 0
    scale: float = 1.0

    def faded(self, discount: float) -> "Past":
        past = Past(self.merged, self.recent, self.n_recent, self.scale * discount)
        return past if past.scale > _SMALLEST_SCALE else past._flushed()

    def extended(self, rows: Rows) -> "Past":
        """With a copy of rows shaped (replication, row). A negative weight takes one back."""
        own = Rows(
            rows.arm.copy(), rows.outcomes.copy(), rows.contexts.copy(), rows.weight / self.scale
        )
        recent, n_recent = (*self.recent, own), self.n_recent + rows.shape[1]
        if len(recent) > _MOST_PARTS:
            recent = (Rows.concatenate(recent, axis=1),)
        past = Past(self.merged, recent, n_recent, self.scale)
        is_due = n_recent > max(_LEAST_WAITING, len(self.merged[0]) // 4)
        return past._flushed() if is_due else past

    def joined(self) -> "Past":
        """The same, and quicker to ask about many replications."""
        if len(self.recent) < 2:
            return self
        return self._replace(recent=(Rows.concatenate(self.recent, axis=1),))

    def of(self, replication: int = 0, arm: int | None = None) -> Rows:
        """Merged, and so in order of arm."""
        rows = self.merged[replication]
        if arm is not None:
            rows = rows[slice(*rows.arm.searchsorted([arm, arm + 1]))]
        if self.recent:
            [latest] = self.joined().recent
            latest = latest[replication]
            latest = latest if arm is None else latest[latest.arm == arm]
            rows = Rows.concatenate([rows, latest]).merged()
        weight = self.scale * rows.weight
        counts = weight > FORGOTTEN
        return rows.with_weight(weight) if counts.all() else rows.with_weight(weight)[counts]

    def _flushed(self) -> "Past":
        return Past(tuple(map(self.joined().of, range(len(self.merged)))))


def by_arm(rows: Rows) -> dict[int, Rows]:
    """Merged rows, split. Arms with no rows are left out."""
    arms, starts = np.unique(rows.arm, return_index=True)
    ends = [*starts[1:], len(rows)]
    return {int(arm): rows[a:b] for arm, a, b in zip(arms, starts, ends, strict=False)}
