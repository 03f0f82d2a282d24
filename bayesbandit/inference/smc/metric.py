"""A Gaussian that matches the posterior, to aim proposals and to serve as HMC's mass matrix.

Where there are gradients, the covariance is the geometric mean of the particles' covariance and
the inverse of their gradients' covariance (Seyboldt, Carlson and Carpenter 2026, "Preconditioning
Hamiltonian Monte Carlo by minimizing Fisher divergence"). For a Gaussian posterior that is exact
from any sample of full rank, so a small population is enough.

Each half of the population uses the fit to the other half. A particle that helped to fit its own
proposal would be drawn toward the centre.
"""

import copy

import numpy as np

from bayesbandit.inference.density.modes import HUGE, robust_spread

PARTICLES_PER_DIMENSION = 3  # With fewer, correlations are mostly noise, and the fit is diagonal.
_OUTLIER = 4  # A particle this many times the usual squared distance away counts for less.
_JITTER = 1e-12  # It keeps a covariance of copies invertible.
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
        if is_dense:
            root = np.linalg.cholesky(covariance + _JITTER * np.eye(size))
        else:
            root = np.sqrt(covariance + _JITTER)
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
