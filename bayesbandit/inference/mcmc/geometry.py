"""A Gaussian that matches the shape of the posterior, to scale and aim proposals.

Where there are gradients, the covariance is the geometric mean of the particles' covariance and
the inverse of their gradients' covariance. For a Gaussian posterior that is exact from any sample
of full rank, so a small population is enough.

Each half of the population uses the fit to the other half. A particle that helped to fit its own
proposal would be drawn toward the centre.
"""

import numpy as np

_PARTICLES_PER_DIMENSION = 3


def robust_spread(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median and about one standard deviation along the last axis, whatever the tails."""
    ordered, n = np.sort(points, axis=-1), points.shape[-1]
    spread = (ordered[..., -1 - n // 6] - ordered[..., n // 6]) / 2
    if not spread.all():
        spread = np.where(spread > 0, spread, (ordered[..., -1] - ordered[..., 0]) / 4)
    return ordered[..., n // 2, None], spread[..., None]


def _halves(points: np.ndarray) -> np.ndarray:
    return points.reshape(len(points), 2, -1).swapaxes(0, 1)


def _whole(halves: np.ndarray) -> np.ndarray:
    return halves.swapaxes(0, 1).reshape(halves.shape[1], -1)


class Geometry:
    """Maps between coordinates and a standard normal. Arrays are (coordinate, particle)."""

    def __init__(self, particles: np.ndarray, gradients: np.ndarray | None) -> None:
        points = _halves(particles)[::-1]
        size, n = points.shape[1:]
        median, spread = robust_spread(points)
        spread = np.maximum(spread, 1e-13 * np.abs(median) + 1e-100)
        points = (points - median) / spread
        slopes = None if gradients is None else _halves(gradients)[::-1] * spread

        # Outliers count for less. Shared weights keep the fit to a Gaussian exact.
        reach = np.square(points).sum(axis=1, keepdims=True)
        if slopes is not None:
            slopes = slopes.clip(-1e50, 1e50)
            steepness = np.square(slopes).sum(axis=1, keepdims=True)
            reach += size * steepness / (np.sort(steepness)[..., n // 2, None] + size * 1e-2)
        weights = 1 / np.maximum(reach / (4 * size + 20), 1.0)
        weights /= weights.sum(axis=-1, keepdims=True)
        self._is_dense = 1 < size <= n // _PARTICLES_PER_DIMENSION
        mean, covariance = self._moments(points, weights)

        if self._is_dense:
            root = np.linalg.cholesky(covariance + 1e-12 * np.eye(size))
        else:
            root = np.sqrt(covariance + 1e-12)
        if slopes is not None:
            mean_slope, curvature = self._moments(
                self._times(root, slopes, transposed=True), weights
            )
            if self._is_dense:
                curvature, axes = np.linalg.eigh(curvature)
                root, mean_slope, curvature = (
                    root @ axes,
                    axes.mT @ mean_slope,
                    curvature[..., None],
                )
            # Only a wall, which has no gradient, can make the curvature much less than one.
            stretch = np.maximum(curvature, 0.02) ** -0.25
            root = root * (stretch.mT if self._is_dense else stretch)
            mean = mean + self._times(root, np.where(curvature > 0.02, stretch * mean_slope, 0.0))
        self._mean, self._root = median + spread * mean, spread * root
        self._inverse = (np.linalg.inv(root) / spread.mT) if self._is_dense else 1 / self._root

    def whiten(self, particles: np.ndarray) -> np.ndarray:
        return _whole(self._times(self._inverse, _halves(particles) - self._mean))

    def colour(self, standard: np.ndarray) -> np.ndarray:
        return _whole(self._mean + self._times(self._root, _halves(standard)))

    def velocity(self, momentum: np.ndarray) -> np.ndarray:
        return _whole(self._times(self._root, _halves(momentum)))

    def force(self, gradient: np.ndarray) -> np.ndarray:
        return _whole(self._times(self._root, _halves(gradient), transposed=True))

    def _times(
        self, matrix: np.ndarray, points: np.ndarray, transposed: bool = False
    ) -> np.ndarray:
        if not self._is_dense:
            return matrix * points
        return (matrix.mT if transposed else matrix) @ points

    def _moments(self, points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = points @ weights.mT
        centred = points - mean
        if self._is_dense:
            return mean, (centred * weights) @ centred.mT
        return mean, np.square(centred) @ weights.mT
