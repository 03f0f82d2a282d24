"""Resample and move many populations at once, with independent draws from a fit to each.

This is the cheapest move there is: a proposal costs one density, and an accepted one owes nothing
to its ancestor (Chopin 2002). Where too few are accepted, the caller falls back on ``smc.step``.
"""

from collections.abc import Sequence

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.smc.kernels import pcn_proposal
from bayesbandit.inference.smc.metric import PARTICLES_PER_DIMENSION, Whitening
from bayesbandit.inference.smc.smc import DISCOVERY, FORGOTTEN

_MOST_PROPOSALS = 6  # By then they have cost as much as a trajectory.
_LEAST_FITTED = 64  # Gradients cost most, and a fit that uses them needs few particles.


@np.errstate(all="ignore")
def move(
    targets: Sequence[Target],
    position: np.ndarray,
    log_density: np.ndarray,
    log_weights: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """New particles with their log densities, and whether each population has mixed.

    ``position`` is shaped (population, coordinate, particle).
    """
    (n_populations, size, n), order = position.shape, rng.permutation(position.shape[-1])
    weights = np.exp(log_weights[:, order]).cumsum(axis=1)
    levels = (np.arange(n) + rng.random((n_populations, 1))) / n
    kept = order[search(weights[:, :-1] / weights[:, -1:], levels)]
    position = np.take_along_axis(position, kept[:, None], axis=2)
    log_density = np.take_along_axis(log_density, kept, axis=1)

    n_fitted = min(max(2 * (PARTICLES_PER_DIMENSION + 1) * size, _LEAST_FITTED), n)
    some = position[..., ((np.arange(n_fitted) + 0.5) * n / n_fitted).astype(int)]
    metric = Whitening(
        some, np.array([t.gradient(own) for t, own in zip(targets, some, strict=True)])
    )
    has_stayed, has_mixed = np.ones(kept.shape, bool), np.zeros(n_populations, bool)
    active = np.arange(n_populations)
    for _ in range(_MOST_PROPOSALS):
        own, current = metric[active], position[active]
        proposed, log_ratio = pcn_proposal(own.whiten(current), 1.0, rng)
        proposed = own.colour(proposed)
        pairs = zip(active.tolist(), proposed, strict=True)
        new = np.array([targets[i].log_density(points) for i, points in pairs])
        gains = new - log_density[active] + log_ratio
        is_accepted = gains > -rng.standard_exponential(gains.shape)
        position[active] = np.where(is_accepted[:, None], proposed, current)
        log_density[active] = np.where(is_accepted, new, log_density[active])
        has_stayed[active] &= ~is_accepted
        is_usual = ~(gains > DISCOVERY).any(axis=1)
        has_mixed[active] = is_usual & (has_stayed[active].mean(axis=1) < FORGOTTEN)
        if not len(active := active[is_usual & ~has_mixed[active]]):
            break
    return position, log_density, has_mixed


def search(cumulative_weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """``searchsorted`` for each population."""
    _search(cumulative_weights, levels, found := np.empty(levels.shape, np.int64))
    return found


@kernel()
def _search(cumulative_weights: np.ndarray, levels: np.ndarray, found: np.ndarray) -> None:
    for p in range(len(levels)):
        for i in range(levels.shape[1]):
            found[p, i] = np.searchsorted(cumulative_weights[p], levels[p, i], side="right")
