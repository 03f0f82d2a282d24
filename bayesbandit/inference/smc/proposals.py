"""Distributions fitted to a population, which aim its proposals.

Each half of the population uses the fit to the other half. A particle that helped to fit its own
proposal would be drawn toward the centre.

``Whitening`` is a Gaussian, which is also HMC's mass matrix. Where there are gradients, its
covariance is the geometric mean of the particles' covariance and the inverse of their gradients'
(Seyboldt, Carlson and Carpenter 2026, "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher
divergence"). For a Gaussian posterior that is exact from any sample of full rank, so a small
population is enough.

``propose`` crosses between modes and changes discrete values, by a kernel density estimate. Each
centre takes its width from its nearest neighbours, which suits modes of very different widths
(Breiman, Meisel and Purcell 1977, "Variable kernel estimates of multivariate densities"). The
kernels are Student-t with two degrees of freedom, whose tails reach far. A few centres are
*landmarks*, fixed points that cover the prior with its rare modes and tails, so that a lost mode
can be found again. Where they lie never changes what the sampler targets.
"""

import copy

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.inference.density.modes import resolution, robust_spread
from bayesbandit.numerics import HUGE, ROUNDING

PARTICLES_PER_DIMENSION = 3  # With fewer, correlations are mostly noise, and the fit is diagonal.
_OUTLIER = 4  # A particle this many times the usual squared distance away counts for less.
_FLAT = 0.02  # Only a wall, which has no gradient, makes a whitened curvature as small as this.


class Whitening:
    """Maps between coordinates and a standard normal. Arrays are (..., coordinate, particle).

    With leading axes, each population has a fit of its own.
    """

    def __init__(self, position: np.ndarray, gradient: np.ndarray | None) -> None:
        points = np.flip(_halves(position), axis=-3)
        size, n = points.shape[-2:]
        median, spread = robust_spread(points)
        points = (points - median) / spread
        distance = np.square(points).sum(axis=-2, keepdims=True)
        if gradient is not None:
            slopes = (np.flip(_halves(gradient), axis=-3) * spread).clip(-HUGE, HUGE)
            steepness = np.square(slopes).sum(axis=-2, keepdims=True)
            distance += size * steepness / (np.sort(steepness)[..., n // 2, None] + size * _FLAT)
        # Points and slopes share their weights, which keeps the fit to a Gaussian exact.
        weights = 1 / np.maximum(distance / (_OUTLIER * (size + _OUTLIER)), 1.0)
        weights /= weights.sum(axis=-1, keepdims=True)
        self._is_dense = is_dense = 1 < size <= n // PARTICLES_PER_DIMENSION
        mean, covariance = self._moments(points, weights)
        # The ridge keeps a covariance of copies invertible.
        if is_dense:
            root = np.linalg.cholesky(covariance + ROUNDING * np.eye(size))
        else:
            root = np.sqrt(covariance + ROUNDING)
        if gradient is not None:
            slope, curvature = self._moments(self._times(root, slopes, transposed=True), weights)
            if is_dense:
                curvature, axes = np.linalg.eigh(curvature)
                root, slope, curvature = root @ axes, axes.mT @ slope, curvature[..., None]
            stretch = np.maximum(curvature, _FLAT) ** -0.25
            root = root * (stretch.mT if is_dense else stretch)
            mean = mean + self._times(root, np.where(curvature > _FLAT, stretch * slope, 0.0))
        self._mean, self._root = median + spread * mean, spread * root
        self._inverse = (np.linalg.inv(root) / spread.mT) if is_dense else 1 / self._root

    def __getitem__(self, populations: np.ndarray) -> "Whitening":
        part: Whitening = copy.copy(self)
        part._mean, part._root = self._mean[populations], self._root[populations]
        part._inverse = self._inverse[populations]
        return part

    def whiten(self, position: np.ndarray) -> np.ndarray:
        return _whole(self._times(self._inverse, _halves(position) - self._mean))

    def colour(self, standard: np.ndarray) -> np.ndarray:
        return _whole(self._mean + self._times(self._root, _halves(standard)))

    def velocity(self, momentum: np.ndarray) -> np.ndarray:
        return _whole(self._times(self._root, _halves(momentum)))

    def force(self, gradient: np.ndarray) -> np.ndarray:
        return _whole(self._times(self._root, _halves(gradient), transposed=True))

    def _times(self, root: np.ndarray, points: np.ndarray, transposed: bool = False) -> np.ndarray:
        return (root.mT if transposed else root) @ points if self._is_dense else root * points

    def _moments(self, points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = points @ weights.mT
        centred = points - mean
        if self._is_dense:
            return mean, (centred * weights) @ centred.mT
        return mean, np.square(centred) @ weights.mT


def _halves(points: np.ndarray) -> np.ndarray:
    return points.reshape(*points.shape[:-1], 2, -1).swapaxes(-3, -2)


def _whole(halves: np.ndarray) -> np.ndarray:
    return halves.swapaxes(-3, -2).reshape(*halves.shape[:-3], halves.shape[-2], -1)


_CENTRES = 16  # They are chosen anew each time, so a few are enough. Half as many are landmarks.
_CANDIDATES = 4 * _CENTRES  # Neighbours are sought among this many, since kernels should be wide.
_NEIGHBOURS = 4  # Centres use from one to this many, which gives a mix of widths.
_DISCRETE_WIDTH = 0.3  # A discrete value fills a cell of width one, and should spill into the next.
# A gap 5 times as wide as the 8 spacings on either side of it separates two modes. In a sample of
# a smooth density, about one spacing in ten billion is so wide.
_GAP, _SPACINGS = 5, 8


def propose(
    points: np.ndarray,
    landmarks: np.ndarray | None,
    is_discrete: np.ndarray,
    chosen: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """For points shaped (coordinate, group, particle), redraw the groups ``chosen`` for each.

    ``chosen`` is (site, particle). Returns the proposal, shaped (coordinate, site, particle), and
    log q(current) - log q(proposal). Without landmarks, one kernel spans all the points.
    """
    others = np.flip(_halves(points), axis=1)
    if landmarks is None:
        centres, widths = robust_spread(others)
    else:
        fixed = _placed(landmarks[:, None], _CENTRES // 2, rng).repeat(2, axis=2)
        centres, widths = np.concatenate([_placed(others, _CENTRES, rng), fixed], axis=-1)
    least = resolution(centres) + _DISCRETE_WIDTH * is_discrete[:, None, :, None]
    levels, ratios = rng.uniform(-1, 1, (len(points), *chosen.shape)), rng.random(chosen.shape)
    steps = levels * np.sqrt(2 / (1 - levels**2))  # The quantiles of that Student-t.
    arrays = points, chosen, centres, 1 / np.maximum(widths, least)
    _draw(*map(np.ascontiguousarray, arrays), steps, ratios)
    return steps, np.log(ratios)


@kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def _draw(
    points: np.ndarray,
    groups: np.ndarray,
    centres: np.ndarray,
    sharpness: np.ndarray,
    steps: np.ndarray,
    ratios: np.ndarray,
) -> None:
    """``steps`` become proposals. ``ratios`` begin as uniform draws, which pick their centres.

    Centres are the inner loop, which has no branch and so runs on whole vectors.
    """
    heights, here, there = np.empty((3, centres.shape[3]))
    for site, i in np.ndindex(groups.shape):
        half, group = np.uint64(2 * i >= groups.shape[1]), np.uint64(groups[site, i])
        picked = np.uint64(ratios[site, i] * len(heights))
        for j in range(len(centres)):
            old, unit = points[j, group, i], 1 / sharpness[j, half, group, picked]
            new = steps[j, site, i] = centres[j, half, group, picked] + unit * steps[j, site, i]
            for k in range(len(heights)):
                at, by = centres[j, half, group, k], sharpness[j, half, group, k]
                heights[k] = (heights[k] if j else 1.0) * by * unit
                here[k] = (here[k] if j else 1.0) * (1 + ((old - at) * by) ** 2 / 2)
                there[k] = (there[k] if j else 1.0) * (1 + ((new - at) * by) ** 2 / 2)
        above = below = 0.0
        for k in range(len(heights)):
            above += heights[k] / (here[k] * np.sqrt(here[k]))
            below += heights[k] / (there[k] * np.sqrt(there[k]))
        # A density that has left the floats would let any proposal through.
        ratios[site, i] = above / below if above / below < np.inf else 0.0


def _placed(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Some of the points, and then the mean distance from each to its nearest neighbours."""
    candidates = points.take(rng.permutation(points.shape[-1])[:_CANDIDATES], axis=-1)
    scales = np.abs(candidates - candidates.mean(axis=-1, keepdims=True)).mean(axis=-1)
    placed = np.stack([candidates[..., :count], np.zeros((*scales.shape, count))])
    _add_widths(candidates, 1 / (scales + 1 / HUGE), placed[1])
    return placed


@kernel(error_model="numpy")
def _add_widths(candidates: np.ndarray, sharpness: np.ndarray, widths: np.ndarray) -> None:
    distances = np.empty(candidates.shape[3])
    for half, group, i in np.ndindex(widths.shape[1:]):
        distances[:], n_used = 0.0, 1 + i % _NEIGHBOURS
        for j, by in enumerate(sharpness[:, half, group]):
            own = candidates[j, half, group]
            for k in range(len(own)):
                distances[k] += ((own[k] - own[i]) * by) ** 2
        for _ in range(n_used):
            nearest, least = i, np.inf
            for k, distance in enumerate(distances):
                # A centre is no neighbour of itself, nor is a copy that resampling left.
                nearest, least = (k, distance) if 0 < distance < least else (nearest, least)
            distances[nearest] = 0.0
            for j, own in enumerate(candidates[:, half, group]):
                widths[j, half, group, i] += abs(own[nearest] - own[i]) / n_used


def clusters(position: np.ndarray) -> np.ndarray | None:
    """Which particles lie above the clearest gap in any coordinate, if there is one."""
    ordered = np.sort(position)
    spans = ordered[:, _SPACINGS:] - ordered[:, :-_SPACINGS] + 1 / HUGE
    beside = np.maximum(spans[:, : -_SPACINGS - 1], spans[:, _SPACINGS + 1 :])
    gaps = np.diff(ordered)[:, _SPACINGS:-_SPACINGS] / beside
    row, column = np.unravel_index(gaps.argmax(), gaps.shape)
    return position[row] > ordered[row, column + _SPACINGS] if gaps[row, column] > _GAP else None
