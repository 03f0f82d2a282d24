"""Proposals that cross between modes and change discrete values.

Some coordinates are drawn afresh from a kernel density estimate of the other half of the
population. Each centre takes its width from its nearest neighbours, which suits modes of very
different widths (Breiman, Meisel and Purcell 1977, "Variable kernel estimates of multivariate
densities"). The kernels are Student-t with two degrees of freedom, whose tails reach far.

A few centres are *landmarks*, fixed points that cover the prior with its rare modes and tails, so
that a lost mode can be found again. Where they lie never changes what the sampler targets.
"""

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.inference.density.modes import HUGE, resolution

_CENTRES, _LANDMARK_CENTRES = 16, 8  # They are chosen anew each time, so a few are enough.
_CANDIDATES = 64  # Neighbours are sought among this many, since kernels should be wide.
_NEIGHBOURS = 4  # Centres use from one to this many, which gives a mix of widths.
_DISCRETE_WIDTH = 0.3  # A discrete value fills a cell of width one, and should spill into the next.
# A gap 5 times as wide as the 8 spacings on either side of it separates two modes. In a sample of
# a smooth density, about one spacing in ten billion is so wide.
_GAP, _SPACINGS = 5, 8


def propose(
    points: np.ndarray,
    landmarks: np.ndarray,
    is_discrete: np.ndarray,
    chosen: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """For points shaped (coordinate, group, particle), redraw the groups ``chosen`` for each.

    ``chosen`` is (site, particle). Returns the proposal, shaped (coordinate, site, particle), and
    log q(current) - log q(proposal).
    """
    n = points.shape[-1]
    half, fixed = n // 2, _place(landmarks, _LANDMARK_CENTRES, rng)
    proposals, ratios = [], []
    for own, other in (slice(half), slice(half, n)), (slice(half, n), slice(half)):
        fitted = _place(points[..., other], _CENTRES, rng)
        centres, widths = (
            np.concatenate(pair, axis=-1) for pair in zip(fitted, fixed, strict=True)
        )
        widths = np.maximum(widths, resolution(centres) + _DISCRETE_WIDTH * is_discrete[..., None])
        groups = chosen[:, own]
        picked = rng.integers(centres.shape[-1], size=groups.shape)
        steps = rng.standard_t(2, (len(points), *groups.shape))
        proposals.append(centres[:, groups, picked] + widths[:, groups, picked] * steps)
        current = points[:, groups, np.arange(n)[own]]
        ratios.append(np.empty(groups.shape))
        arrays = current, proposals[-1], groups, centres, 1 / widths
        _density_ratios(*map(np.ascontiguousarray, arrays), ratios[-1])
    return np.concatenate(proposals, axis=-1), np.log(np.concatenate(ratios, axis=-1))


@kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def _density_ratios(
    current: np.ndarray,
    proposed: np.ndarray,
    groups: np.ndarray,
    centres: np.ndarray,
    sharpness: np.ndarray,
    ratios: np.ndarray,
) -> None:
    """Centres are the inner loop, which has no branch and so runs on whole vectors."""
    heights, here, there = np.empty((3, centres.shape[2]))
    for site, i in np.ndindex(groups.shape):
        heights[:], here[:], there[:] = 1.0, 1.0, 1.0
        for j in range(len(centres)):
            at, by = centres[j, groups[site, i]], sharpness[j, groups[site, i]]
            old, new = current[j, site, i], proposed[j, site, i]
            for k in range(len(at)):
                heights[k] *= by[k] / by[0]
                here[k] *= 1 + ((old - at[k]) * by[k]) ** 2 / 2
                there[k] *= 1 + ((new - at[k]) * by[k]) ** 2 / 2
        above = below = 0.0
        for k in range(len(heights)):
            above += heights[k] / (here[k] * np.sqrt(here[k]))
            below += heights[k] / (there[k] * np.sqrt(there[k]))
        # A density that has left the floats would let any proposal through.
        ratios[site, i] = above / below if above / below < np.inf else 0.0


def _place(points: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Some of the points, and the mean distance from each to its nearest neighbours."""
    candidates = points[..., rng.permutation(points.shape[-1])[:_CANDIDATES]]
    gaps = np.abs(candidates[..., :count, None] - candidates[..., None, :])
    distances = np.square(gaps / (gaps.mean(axis=(2, 3), keepdims=True) + 1 / HUGE)).sum(axis=0)
    # A centre is no neighbour of itself, nor is a copy that resampling left.
    nearest = np.where(distances > 0, distances, np.inf).argsort()[None, ..., :_NEIGHBOURS]
    is_used = np.arange(_NEIGHBOURS) <= np.arange(count)[:, None] % _NEIGHBOURS
    return candidates[..., :count], np.take_along_axis(gaps, nearest, -1).mean(-1, where=is_used)


def clusters(position: np.ndarray) -> np.ndarray | None:
    """Which particles lie above the clearest gap in any coordinate, if there is one."""
    ordered = np.sort(position)
    spans = ordered[:, _SPACINGS:] - ordered[:, :-_SPACINGS] + 1 / HUGE
    beside = np.maximum(spans[:, : -_SPACINGS - 1], spans[:, _SPACINGS + 1 :])
    gaps = np.diff(ordered)[:, _SPACINGS:-_SPACINGS] / beside
    row, column = np.unravel_index(gaps.argmax(), gaps.shape)
    return position[row] > ordered[row, column + _SPACINGS] if gaps[row, column] > _GAP else None
