"""Proposals that cross between modes and change discrete values.

A group of coordinates is drawn afresh from a mixture centred on other particles and on landmarks of
the prior, so that a mode the population has lost can be found again. Each centre takes its width
from its nearest neighbours, which suits modes of very different widths. The kernels are Student-t
with two degrees of freedom: their tails reach far, and they need no exponential.
"""

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.inference.mcmc.landmarks import Kernels

_CENTRES = 24
_LANDMARK_CENTRES = 8
_CANDIDATES = 96
_NEIGHBOURS = 4
# A discrete value occupies a cell of width one, and its kernel should spill into the next.
_DISCRETE_WIDTH = 0.3


def propose(
    points: np.ndarray, landmarks: Kernels, is_discrete: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Propose for arrays shaped (coordinate, group, particle), each group independently.

    Returns the proposal and, by group and particle, log q(current) - log q(proposal).
    """
    levels = rng.random((len(points) + 1, *points.shape[1:]))
    order = rng.permutation(points.shape[2] // 2)[:_CANDIDATES]
    least_width = _DISCRETE_WIDTH * is_discrete
    return _propose(
        np.ascontiguousarray(points), *landmarks, rng.random(), least_width, order, levels
    )


@kernel(error_model="numpy")
def _propose(
    points: np.ndarray,
    landmarks: np.ndarray,
    landmark_widths: np.ndarray,
    chances: np.ndarray,
    offset: float,
    least_width: np.ndarray,
    order: np.ndarray,
    levels: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    size, n_groups, n = points.shape
    half = n // 2
    proposal, log_ratio = np.empty_like(points), np.empty((n_groups, n))
    centres = np.empty((size, _CENTRES + _LANDMARK_CENTRES))
    widths = np.empty_like(centres)
    candidates, both = np.empty((size, len(order))), np.empty((size, n))
    for group in range(n_groups):
        chosen = 0
        for c in range(_LANDMARK_CENTRES):
            while chances[group, chosen] < (c + offset) / _LANDMARK_CENTRES:
                chosen += 1
            for j in range(size):
                centres[j, _CENTRES + c] = landmarks[j, group, chosen]
                widths[j, _CENTRES + c] = landmark_widths[j, group, chosen]
        for start in (0, half):
            for j, i in np.ndindex(candidates.shape):
                candidates[j, i] = points[j, group, half - start + order[i]]
            _place(candidates, centres, widths)
            for j, centre in np.ndindex(widths.shape):
                least = max(least_width[j, group], 1e-13 * abs(centres[j, centre]), 1e-100)
                widths[j, centre] = max(widths[j, centre], least)
            for j, i in np.ndindex(size, half):
                centre = int(levels[size, group, start + i] * centres.shape[1])
                level = levels[j, group, start + i]
                step = (2 * level - 1) / np.sqrt(2 * level * (1 - level) + 1e-300)
                both[j, i] = points[j, group, start + i]
                both[j, half + i] = centres[j, centre] + widths[j, centre] * step
                proposal[j, group, start + i] = both[j, half + i]
            density = _density(both, centres, widths)
            for i in range(half):
                log_ratio[group, start + i] = np.log(density[i] / density[half + i])
    return proposal, log_ratio


@kernel(error_model="numpy")
def _place(candidates: np.ndarray, centres: np.ndarray, widths: np.ndarray) -> None:
    """Centre kernels on the first candidates, as wide as the gaps to their nearest neighbours."""
    size, n = candidates.shape
    units = np.empty(size)
    for j in range(size):
        units[j] = 1 / (np.abs(candidates[j] - candidates[j].mean()).mean() + 1e-100)
    distances = np.empty(n)
    for c in range(_CENTRES):
        distances[:] = 0.0
        for j in range(size):
            for i in range(n):
                distances[i] += ((candidates[j, i] - candidates[j, c]) * units[j]) ** 2
            centres[j, c], widths[j, c] = candidates[j, c], 0.0
        reached = 0.0
        for _ in range(_NEIGHBOURS):
            # Copies of the centre, left by resampling, are no neighbours.
            nearest, shortest = c, np.inf
            for i in range(n):
                if reached < distances[i] < shortest:
                    nearest, shortest = i, distances[i]
            reached = shortest
            for j in range(size):
                widths[j, c] += abs(candidates[j, nearest] - candidates[j, c]) / _NEIGHBOURS


@kernel(error_model="numpy", fastmath={"reassoc", "contract", "arcp"})
def _density(points: np.ndarray, centres: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The mixture's density, up to a constant."""
    size, n = points.shape
    density, falloff = np.zeros(n), np.empty(n)
    for c in range(centres.shape[1]):
        falloff[:] = 1.0
        height = 1.0
        for j in range(size):
            height *= widths[j, 0] / widths[j, c]
            centre, inverse = centres[j, c], 1 / widths[j, c]
            for i in range(n):
                falloff[i] *= 1 + 0.5 * ((points[j, i] - centre) * inverse) ** 2
        for i in range(n):
            density[i] += height / (falloff[i] * np.sqrt(falloff[i]))
    return density
