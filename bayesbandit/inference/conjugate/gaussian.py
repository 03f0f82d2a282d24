"""The linear-Gaussian posterior, in square-root form.

Each block's ε has mean m and covariance S Sᵀ. Potter's update changes S directly, so there is no
factorisation to fail and the covariance stays positive however lopsided the data are.
"""

from typing import Any

import numpy as np
from scipy import special

from bayesbandit.compiling import kernel
from bayesbandit.inference.conjugate.base import ConjugatePosterior, known_for
from bayesbandit.inference.marginals import Marginals
from bayesbandit.problem.rows import Rows

_NUMBERS_AT_ONCE = 1_000_000
_NEGLIGIBLE_DEVIATIONS = 1e-6
_REASSOCIATE = {"reassoc", "contract"}


class GaussianPosterior(ConjugatePosterior):
    """A block's state has the rows of S, and then m."""

    family = "Gaussian"

    def _prior_state(self) -> np.ndarray:
        n_blocks, size = self.match.positions.shape
        return np.tile(np.eye(size + 1, size), (n_blocks, 1, 1))

    def update(self, rows: Rows) -> None:
        if rows.arm.shape[1] == 1:
            self._absorb(rows)
            return
        if self.replications == 1 and not self.problem.contexts:
            rows = _averaged_by_arm(rows[0])[None]
        step = max(_NUMBERS_AT_ONCE // (self.state.shape[-1] * self.replications), 1)
        for start in range(0, rows.shape[1], step):
            self._absorb(rows[:, start : start + step].copy())

    def _absorb(self, rows: Rows) -> None:
        _absorb(self.state, rows.arm, rows.outcomes, rows.weight, self.match.known.for_rows(rows))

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

    def _log_posterior_over_prior(self, tilt: float) -> tuple[np.ndarray, float]:
        root, mean = self.state[0, :, :-1], self.state[0, :, -1]
        standard = np.full_like(mean, tilt)
        point = mean + np.matvec(root, standard)
        parameters = np.empty(self.problem.layout.size)
        parameters[self.match.positions] = self.match.centre + np.matvec(self.match.factor, point)
        log_volume = np.linalg.slogdet(root).logabsdet.sum()
        return parameters, np.sum(point**2 - standard**2) / 2 - log_volume

    def _is_close(self, state: np.ndarray) -> bool:
        """Roots of one covariance differ by a rotation, so compare in standard deviations."""
        root, gap = self.state[..., :-1, :], (state - self.state)[..., -1, :, None]
        rotation = np.linalg.solve(root, state[..., :-1, :])
        errors = rotation @ rotation.mT - np.eye(root.shape[-1]), np.linalg.solve(root, gap)
        return all(np.abs(error).max() < _NEGLIGIBLE_DEVIATIONS for error in errors)


def _averaged_by_arm(rows: Rows) -> Rows:
    """Without a context, an arm's rewards matter only through their number and mean."""
    counts = np.bincount(rows.arm, rows.weight)
    totals = np.bincount(rows.arm, rows.weight * rows.reward)
    seen = np.flatnonzero(counts)
    return Rows(
        seen, (totals[seen] / counts[seen])[:, None], np.empty((len(seen), 0)), counts[seen]
    )


@kernel(fastmath=_REASSOCIATE)
def _absorb(
    state: np.ndarray,
    arms: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    known: np.ndarray,
) -> None:
    size = state.shape[3]
    projected = np.empty(size)
    for r, i in np.ndindex(arms.shape):
        arm = arms[r, i]
        numbers = known_for(known, r, i, arm)
        block = state[r, min(arm, state.shape[1] - 1)]
        noise = numbers[0] ** 2 / weights[r, i]
        surprise = outcomes[r, i, 0] - numbers[1]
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


@kernel(fastmath=_REASSOCIATE)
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
