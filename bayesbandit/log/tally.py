"""Pulls and summed rewards by arm, for the policies that count."""

from typing import NamedTuple

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.problem.rows import Rows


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
    i, added = 0, 0.0
    for period in range(n_periods):
        if discount < 1:
            pulls *= discount
            totals *= discount
        while i < len(periods) and periods[i] == period:
            for r in range(len(arms)):
                pulls[r, arms[r, i]] += repeats[r, i]
                totals[r, arms[r, i]] += repeats[r, i] * outcomes[r, i, 0]
            added += repeats[0, i]
            i += 1
    return added
