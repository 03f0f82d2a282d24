"""How well an agent did, against the truth that only the world knows."""

import numpy as np

from bayesbandit.policies.slates import NO_ARM, best_sets, worths
from bayesbandit.studies.design import Schedule
from bayesbandit.studies.world import Stretch

_ROUNDING = 1e-12  # The same set, summed in another order, is no worse.


class Score:
    """Regret and pulls, and what the last tenth of the rounds settled on.

    With ``has_one_best``, the same arm is best in all of a replication's rounds.
    """

    def __init__(self, n: int, n_arms: int, schedule: Schedule, has_one_best: bool) -> None:
        self._checkpoints, self._horizon = schedule.checkpoints, schedule.horizon
        self._slate, self._has_one_best = schedule.slate, has_one_best
        self._regret, self._total = np.empty((n, len(self._checkpoints))), np.zeros((n, 1))
        self._pulls, self._late_pulls, self._values = np.zeros((3, n, n_arms))
        self._first_late, self._late_errors = self._horizon * 9 // 10, np.zeros(n)

    def add(self, stretch: Stretch, played: np.ndarray, available: np.ndarray | None) -> None:
        """``played`` is shaped (replication, round, slot), and ``available`` by arm."""
        start, values, length = stretch.start, stretch.values, played.shape[1]
        gaps = self._gaps(values, played, available)
        totals = self._total + gaps.cumsum(axis=1)
        self._total = totals[:, -1:]
        is_here = (start < self._checkpoints) & (self._checkpoints <= start + length)
        self._regret[:, is_here] = totals[:, self._checkpoints[is_here] - start - 1]
        self._values += values.mean(axis=1) * length / self._horizon

        late = slice(max(self._first_late - start, 0), None)
        self._pulls += self._count(played)
        self._late_pulls += self._count(played[:, late])
        self._late_errors += (gaps[:, late] > 0).sum(axis=1)
        self._is_best = values[:, 0] == values[:, 0].max(axis=1, keepdims=True)

    def _gaps(
        self, values: np.ndarray, played: np.ndarray, available: np.ndarray | None
    ) -> np.ndarray:
        offered = values if available is None else np.where(available, values, -np.inf)
        if (slate := self._slate) is None:
            return offered.max(axis=2) - np.take_along_axis(values, played, axis=2)[..., 0]

        def worth(sets: np.ndarray, n_rounds: int) -> np.ndarray:
            every = np.broadcast_to(values, (len(values), n_rounds, values.shape[2]))
            return worths(slate, _by_round(every), sets).reshape(len(values), n_rounds)

        flat = _by_round(offered)
        best = worth(best_sets(slate, flat, flat > -np.inf), offered.shape[1])
        gaps = best - worth(_by_round(played), played.shape[1])
        return np.where(np.abs(gaps) > _ROUNDING * np.abs(best), gaps, 0.0)

    def _count(self, played: np.ndarray) -> np.ndarray:
        cells = played + np.arange(0, self._pulls.size, self._pulls.shape[1])[:, None, None]
        cells = cells.ravel("K") if self._slate is None else cells[played != NO_ARM]
        return np.bincount(cells, minlength=self._pulls.size).reshape(self._pulls.shape)

    def results(self) -> dict[str, np.ndarray]:
        if self._has_one_best:
            favourites = self._late_pulls.argmax(axis=1)
            is_wrong = ~self._is_best[np.arange(len(favourites)), favourites]
        else:
            is_wrong = 2 * self._late_errors > self._horizon - self._first_late
        return {
            "regret": self._regret,
            "pulls": self._pulls.astype(np.int64),
            "true_value": self._values,
            "settled_wrong": is_wrong,
        }


def _by_round(array: np.ndarray) -> np.ndarray:
    """With replications and rounds along one axis."""
    return array.reshape(-1, array.shape[2])
