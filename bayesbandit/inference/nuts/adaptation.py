"""A metric for NUTS, from draws and the gradients at them.

For a Gaussian, the covariance of the draws and the inverse covariance of the gradients are the same
matrix, and their geometric mean is exact from any sample of full rank. Matching both, as nutpie
does, needs far fewer draws than the covariance alone.
"""

from typing import NamedTuple

import numpy as np

# Fewer draws than this for each coordinate would find correlations in noise.
_DRAWS_PER_COORDINATE = 2.5
# An axis costs time in every step, and is kept only if it changes a width by this factor.
_LEAST_STRETCH = 2.0
_RIDGE = 1e-8


class Metric(NamedTuple):
    """A standard deviation for each coordinate, and then a ``stretch`` along each of ``axes``."""

    scale: np.ndarray
    axes: np.ndarray
    stretch: np.ndarray

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        return cls(scale, np.empty((0, len(scale))), np.empty(0))

    def whitened(self, gradient: np.ndarray) -> np.ndarray:
        """In inverse standard deviations."""
        return self.stretched(self.scale * gradient)

    def stretched(self, vectors: np.ndarray, power: int = 1) -> np.ndarray:
        return vectors + (vectors @ self.axes.T * (self.stretch**power - 1)) @ self.axes

    @np.errstate(all="ignore")
    def refitted(self, points: np.ndarray, gradients: np.ndarray) -> "Metric":
        """From arrays shaped (chain, draw, coordinate). Where no chain moved, the scale shrinks."""
        points, gradients = (
            (a - a.mean(axis=1, keepdims=True)).reshape(-1, a.shape[-1])
            for a in (points, gradients)
        )
        scale = (np.square(points).sum(axis=0) / np.square(gradients).sum(axis=0)) ** 0.25
        if not (is_known := (scale > 0) & (scale < np.inf)).all():
            return self.diagonal(np.where(is_known, scale, self.scale))
        if len(points) < _DRAWS_PER_COORDINATE * len(scale):
            return self.diagonal(scale)
        spread, curvature = (
            a.T @ a / len(a) + _RIDGE * np.eye(len(scale))
            for a in (points / scale, gradients * scale)
        )
        variances, axes = np.linalg.eigh(curvature)
        root = axes * np.sqrt(variances)
        # The covariance C solves C @ curvature @ C = spread.
        squares, rotation = np.linalg.eigh(root.T @ spread @ root)
        factor = axes / np.sqrt(variances) @ rotation * squares**0.25
        if not np.isfinite(factor).all():
            return self.diagonal(scale)
        axes, stretch, _ = np.linalg.svd(factor)
        typical = np.median(stretch)
        is_kept = np.abs(np.log(stretch / typical)) > np.log(_LEAST_STRETCH)
        return Metric(scale * typical, axes.T[is_kept].copy(), stretch[is_kept] / typical)
