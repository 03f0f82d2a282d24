"""The linear-Gaussian posterior, in square-root form.

Each block's ε has mean m and covariance S Sᵀ. Potter's update changes S directly, so there is no
factorisation to fail and the covariance stays positive however lopsided the data are.
"""

from typing import Any

import numba
import numpy as np
from scipy import special

from bayesbandit.inference.conjugate.base import ConjugatePosterior, known_for
from bayesbandit.inference.marginals import Marginals
from bayesbandit.problem.conjugacy.linear_gaussian import GaussianMatch
from bayesbandit.problem.reading.model_graph import BanditModel
from bayesbandit.problem.rows import ARM, COUNT, REWARD

_NUMBERS_AT_ONCE = 1_000_000
_REASSOCIATE = {"reassoc", "contract"}


class GaussianPosterior(ConjugatePosterior):
    """A block's state has the rows of S, and then m."""

    def __init__(
        self, model: BanditModel, match: GaussianMatch, replications: int, rng: np.random.Generator
    ) -> None:
        n_blocks, size = match.positions.shape
        super().__init__(
            model, np.tile(np.eye(size + 1, size), (n_blocks, 1, 1)), replications, rng
        )
        self.match = match
        self._rows_at_once = max(_NUMBERS_AT_ONCE // (size * replications), 1)

    def update(self, rows: np.ndarray) -> None:
        if rows.shape[1] == 1:
            _absorb(self.state, rows, self.match.known.for_rows(rows))
            return
        if self.replications == 1 and not self.model.contexts:
            rows = _averaged_by_arm(rows[0])[None]
        for start in range(0, rows.shape[1], self._rows_at_once):
            part = np.ascontiguousarray(rows[:, start : start + self._rows_at_once])
            _absorb(self.state, part, self.match.known.for_rows(part))

    def fade(self, factor: float) -> None:
        # Along each principal axis the precision is 1 + (1/v - 1), and the second part fades.
        axes, deviations, _ = np.linalg.svd(self.state[..., :-1, :])
        shrink = 1 / (factor + (1 - factor) * deviations**2)
        mean = np.matvec(axes, factor * shrink * np.vecmat(self.state[..., -1, :], axes))
        root = axes * (deviations * np.sqrt(shrink))[..., None, :]
        self.state = np.concatenate([root, mean[..., None, :]], axis=-2)

    def _draw(self, boxed_rng: Any, n: int) -> np.ndarray:
        match = self.match
        return _draw(self.state, match.positions, match.centre, match.factor, boxed_rng, n)

    def _mean_rewards(self, contexts: np.ndarray) -> Marginals:
        known = self.match.known.for_arms(contexts)
        design = known[..., 2:]
        if self.match.arms_are_independent:
            mean = np.vecdot(design, self.state[..., -1, :])
            spread = np.vecmat(design, self.state[..., :-1, :])
        else:
            mean = np.matvec(design, self.state[:, 0, -1])
            spread = design @ self.state[:, 0, :-1]
        return Marginals(
            (special.ndtr, special.ndtri),
            (),
            np.zeros_like(mean),
            np.linalg.norm(spread, axis=-1),
            known[..., 1] + mean,
            are_independent=self.match.arms_are_independent,
        )

    def _log_prior_over_posterior(self) -> tuple[np.ndarray, float]:
        root, mean = self.state[0, :, :-1], self.state[0, :, -1]
        parameters = np.empty(self.model.layout.size)
        parameters[self.match.positions] = self.match.centre + np.matvec(self.match.factor, mean)
        return parameters, np.linalg.slogdet(root).logabsdet.sum() - np.sum(mean**2) / 2


def _averaged_by_arm(rows: np.ndarray) -> np.ndarray:
    """Without a context, an arm's rewards matter only through their number and mean."""
    arms = rows[:, ARM].astype(np.intp)
    counts = np.bincount(arms, rows[:, COUNT])
    totals = np.bincount(arms, rows[:, COUNT] * rows[:, REWARD])
    seen = np.flatnonzero(counts)
    return np.column_stack([seen, totals[seen] / counts[seen], counts[seen]])


@numba.njit(cache=True, fastmath=_REASSOCIATE)
def _absorb(state: np.ndarray, rows: np.ndarray, known: np.ndarray) -> None:
    size = state.shape[3]
    projected = np.empty(size)
    for r, i in np.ndindex(rows.shape[:2]):
        arm = int(rows[r, i, ARM])
        numbers = known_for(known, r, i, arm)
        block = state[r, min(arm, state.shape[1] - 1)]
        noise = numbers[0] ** 2 / rows[r, i, COUNT]
        surprise = rows[r, i, REWARD] - numbers[1]
        projected[:] = 0.0
        for j in range(size):
            weight = numbers[2 + j]
            if weight != 0:
                surprise -= weight * block[size, j]
                for k in range(size):
                    projected[k] += weight * block[j, k]
        variance = noise
        for k in range(size):
            variance += projected[k] ** 2
        shrink = 1 / (variance + np.sqrt(noise * variance))
        for j in range(size):
            gain = 0.0
            for k in range(size):
                gain += block[j, k] * projected[k]
            block[size, j] += gain * surprise / variance
            for k in range(size):
                block[j, k] -= shrink * gain * projected[k]


@numba.njit(cache=True, fastmath=_REASSOCIATE)
def _draw(
    state: np.ndarray,
    positions: np.ndarray,
    centre: np.ndarray,
    factor: np.ndarray,
    boxed_rng: Any,
    n: int,
) -> np.ndarray:
    rng, (n_blocks, size) = boxed_rng[0], positions.shape
    draws = np.empty((len(state), n, positions.size))
    standard, noise = np.empty(size), np.empty(size)
    for r, i, b in np.ndindex(len(state), n, n_blocks):
        for k in range(size):
            standard[k] = rng.standard_normal()
        for j in range(size):
            total = state[r, b, size, j]
            for k in range(size):
                total += state[r, b, j, k] * standard[k]
            noise[j] = total
        for j in range(size):
            total = 0.0
            for k in range(size):
                total += factor[b, j, k] * noise[k]
            draws[r, i, positions[b, j]] = centre[b, j] + total
    return draws
