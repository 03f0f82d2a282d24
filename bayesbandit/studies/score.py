"""How well an agent did, against the truth that only the world knows."""

import numpy as np


class Score:
    """Regret and pulls, and what the last tenth of the rounds settled on."""

    def __init__(self, n: int, n_arms: int, checkpoints: np.ndarray, has_context: bool) -> None:
        self._checkpoints, self._horizon = checkpoints, int(checkpoints[-1])
        self._has_context = has_context
        self._regret, self._total = np.empty((n, len(self._checkpoints))), np.zeros((n, 1))
        self._pulls, self._late_pulls, self._late_errors, self._values = np.zeros((4, n, n_arms))

    def add(self, start: int, values: np.ndarray, played: np.ndarray) -> None:
        distinct = values if self._has_context else values[:, :1]
        own = np.take_along_axis(distinct, played[..., None], axis=2)[..., 0]
        gaps = distinct.max(axis=2) - own
        totals = self._total + gaps.cumsum(axis=1)
        self._total = totals[:, -1:]
        is_here = (start < self._checkpoints) & (self._checkpoints <= start + played.shape[1])
        self._regret[:, is_here] = totals[:, self._checkpoints[is_here] - start - 1]
        self._values += distinct.mean(axis=1) * played.shape[1] / self._horizon

        cells = played + np.arange(len(played))[:, None] * values.shape[2]
        late = slice(max(self._horizon * 9 // 10 - start, 0), None)
        self._pulls += self._count(cells)
        self._late_pulls += self._count(cells[:, late])
        self._late_errors += self._count(cells[:, late][gaps[:, late] > 0])

    def _count(self, cells: np.ndarray) -> np.ndarray:
        return np.bincount(cells.ravel(), minlength=self._pulls.size).reshape(self._pulls.shape)

    def results(self) -> dict[str, np.ndarray]:
        if self._has_context:
            is_wrong = 2 * self._late_errors.sum(axis=1) > self._late_pulls.sum(axis=1)
        else:
            favourites = self._late_pulls.argmax(axis=1)
            is_wrong = self._late_errors[np.arange(len(favourites)), favourites] > 0
        return {
            "regret": self._regret,
            "pulls": self._pulls.astype(np.int64),
            "true_value": self._values,
            "settled_wrong": is_wrong,
        }
