"""Pulls and summed rewards by arm, for the policies that count."""

from typing import NamedTuple

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.schema.rows import Rows

_MOST_WAITING = 64


class Tally(NamedTuple):
    """Discounted pulls and rewards, shaped (replication, arm), and the plain number of rounds."""

    pulls: np.ndarray
    totals: np.ndarray
    observations: float

    @classmethod
    def empty(cls, n_arms: int) -> "Tally":
        return cls(np.zeros((1, n_arms)), np.zeros((1, n_arms)), 0.0)

    def repeated(self, n: int) -> "Tally":
        """A copy with each replication ``n`` times."""
        return Tally(self.pulls.repeat(n, axis=0), self.totals.repeat(n, axis=0), self.observations)

    def extended(self, rows: Rows, periods: np.ndarray, n_periods: int, discount: float) -> "Tally":
        """With undiscounted rows, shaped (replication, row). ``periods`` count from now."""
        pulls, totals = self.pulls.copy(), self.totals.copy()
        added = _add(
            pulls, totals, rows.arm, rows.outcomes, rows.weight, periods, n_periods, discount
        )
        return Tally(pulls, totals, self.observations + added)


class RunningTally:
    """A tally that is brought up to date only now and then, or when a policy asks."""

    def __init__(self, tally: Tally, discount: float) -> None:
        self._tally, self._discount = tally, discount
        self._batches: list[Rows] = []

    def add(self, rows: Rows) -> None:
        self._batches.append(rows)
        if len(self._batches) >= _MOST_WAITING:
            self.tally()

    def tally(self) -> Tally:
        if batches := self._batches:
            periods = np.repeat(np.arange(len(batches)), [rows.shape[1] for rows in batches])
            rows, self._batches = Rows.concatenate(batches, axis=1), []
            self._tally = self._tally.extended(rows, periods, len(batches), self._discount)
        return self._tally


@kernel()
def _add(
    pulls: np.ndarray,
    totals: np.ndarray,
    arms: np.ndarray,
    outcomes: np.ndarray,
    repeats: np.ndarray,
    periods: np.ndarray,
    n_periods: int,
    discount: float,
) -> float:
    """Row by row and period by period, so that the sums do not depend on when we were asked."""
    latest, added = -1, 0.0
    for i in range(len(periods) + 1):
        period = periods[i] if i < len(periods) else n_periods - 1
        if discount < 1 and period > latest:
            pulls *= discount ** (period - latest)
            totals *= discount ** (period - latest)
            latest = period
        if i < len(periods):
            faded = discount ** max(latest - period, 0)
            for r in range(len(arms)):
                pulls[r, arms[r, i]] += faded * repeats[r, i]
                totals[r, arms[r, i]] += faded * repeats[r, i] * outcomes[r, i, 0]
            added += repeats[:, i].sum() / len(repeats)
    return added
