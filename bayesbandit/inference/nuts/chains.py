"""A few chains of NUTS, with the coordinates, metric and step size that they share."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.inference.density.joint import JointTarget
from bayesbandit.inference.nuts import kernel
from bayesbandit.inference.nuts.kernel import ACCEPTANCE
from bayesbandit.numerics import HALF_DIGITS
from bayesbandit.randomness import Stream

# Fewer draws than this for each coordinate would find correlations in noise.
_DRAWS_PER_COORDINATE = 2.5
# An axis costs time in every step, and is kept only if it changes a width by this factor.
_LEAST_STRETCH = 1.5
# A gradient costs a tenth of a draw, so where draws are too few the curvature is measured: so many
# deviations around each chain, and for up to so many coordinates.
_NUDGE, _WIDEST = 0.1, 200


class Metric(NamedTuple):
    """A standard deviation for each coordinate, and then a ``stretch`` along each of ``axes``.

    For a Gaussian, the covariance of the draws and the inverse covariance of the gradients are the
    same matrix, and their geometric mean is exact from any sample of full rank. Matching both, as
    nutpie does, needs far fewer draws than the covariance alone.
    """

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
        """From arrays shaped (chain, draw, coordinate). What never varied keeps its scale."""
        # Differences are exactly zero where a slope is constant, as under a Laplace prior.
        points, gradients = (
            (a - a.mean(axis=1, keepdims=True)).reshape(-1, a.shape[-1])
            for a in (points - points[:, :1], gradients - gradients[:, :1])
        )
        scale = np.sqrt(np.linalg.norm(points, axis=0) / np.linalg.norm(gradients, axis=0))
        if not (is_known := (scale > 0) & (scale < np.inf)).all():
            return self.diagonal(np.where(is_known, scale, self.scale))
        if len(points) < _DRAWS_PER_COORDINATE * len(scale):
            return self.diagonal(scale)
        spread, curvature = (
            a.T @ a / len(a) + HALF_DIGITS * np.eye(len(scale))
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


CAREFUL_ACCEPTANCE = 0.95  # For a posterior in which the usual aim has given divergences.
MAX_DEPTH = 10
# How fast the step size follows the acceptance rate: under a new metric, and to settle it.
_FAST_RATE, _SLOW_RATE = 0.5, 0.25
WINDOW = 12
"""The fewest draws of a chain that tell anything of its tuning."""
# The gradient of a non-centred coordinate has variance 1 + (the data's precision ÷ the prior's).
# Centring pays from 2, but leaves a funnel unless the variable's elements are enough to pin their
# scale. So up to 50 of them need a variance of 8, and more of them less.
_STRONG_DATA, _MARGIN, _FEW = 2.0, 6.0, 50


class Trace(NamedTuple):
    """Shaped (chain, draw, ·), with ``kernel.STATS`` along the last axis of ``stats``."""

    points: np.ndarray
    gradients: np.ndarray
    stats: np.ndarray

    def stat(self, name: str) -> np.ndarray:
        return self.stats[..., kernel.STATS.index(name)]


class Ensemble(NamedTuple):
    """Where each chain is, the gradient that it last saw there, and the tuning that all share."""

    points: np.ndarray
    gradients: np.ndarray
    mask: np.ndarray
    metric: Metric
    step_size: float
    acceptance: float = ACCEPTANCE

    def with_chain(
        self, index: int, point: np.ndarray, gradient: np.ndarray, step_size: float
    ) -> "Ensemble":
        points, gradients = self.points.copy(), self.gradients.copy()
        points[index], gradients[index] = point, gradient
        return self._replace(points=points, gradients=gradients, step_size=float(step_size))

    def run(
        self,
        target: JointTarget,
        start: np.ndarray,
        n: int,
        stream: Stream,
        rate: float = 0.0,
        depth: int = MAX_DEPTH,
        n_recycled: int = 0,
    ) -> tuple[np.ndarray, ...]:
        """The kernel's trace of ``n`` transitions of one chain, after a first row for its start."""
        data, metric = (self.mask, *target.features), tuple(self.metric)
        settings = self.step_size, self.acceptance, rate, depth
        points, gradients = np.empty((n + 1, len(start))), np.empty((n + 1, len(start)))
        stats, points[0] = np.zeros((n + 1, len(kernel.STATS))), start
        trace = points, gradients, stats, np.empty((n + 1, n_recycled, len(start) + 1))
        kernel.sample(target.density.boxed, data, metric, trace, *settings, stream.boxed)
        return trace

    def advanced(
        self, target: JointTarget, n: int, stream: Stream, rate: float = 0.0, depth: int = MAX_DEPTH
    ) -> tuple["Ensemble", Trace]:
        runs = [self.run(target, start, n, stream, rate, depth)[:3] for start in self.points]
        trace = Trace(*(np.stack(arrays)[:, 1:] for arrays in zip(*runs, strict=True)))
        step_size = np.exp(np.median(np.log(trace.stat("step_size")[:, n // 2 :]).mean(axis=1)))
        points, gradients = trace.points[:, -1].copy(), trace.gradients[:, -1].copy()
        return self._replace(points=points, gradients=gradients, step_size=float(step_size)), trace

    def retuned(self, target: JointTarget, n: int, stream: Stream) -> tuple["Ensemble", Trace]:
        """Fitted to a window of draws, which is returned in the coordinates that it was made in."""
        chains, trace = self.advanced(target, n, stream, _FAST_RATE)
        return chains.fitted_to(target, trace), trace

    def with_step_settled(self, target: JointTarget, stream: Stream) -> "Ensemble":
        chains = self.advanced(target, WINDOW, stream, _SLOW_RATE)[0]
        return chains.advanced(target, WINDOW, stream, _SLOW_RATE / 4)[0]

    def careful(self, target: JointTarget, stream: Stream) -> "Ensemble":
        """With shorter steps, for a look at a rough posterior, which reports its far tails."""
        careful = self._replace(step_size=self.step_size / 2, acceptance=CAREFUL_ACCEPTANCE)
        return careful.with_step_settled(target, stream)

    def shift(self, gradient: np.ndarray, index: int | slice = slice(None)) -> float:
        """How far the posterior has moved since the chains did, in squared standard deviations."""
        change = self.metric.whitened(gradient - self.gradients[index])
        return float(np.vdot(change, change)) * len(self.mask) / change.size

    @np.errstate(divide="ignore")
    def fitted_to(self, target: JointTarget, trace: Trace) -> "Ensemble":
        """With the coordinates and the metric that suit these draws."""
        points, gradients, mask = trace.points, trace.gradients, self.mask
        groups = target.density.coordinates.groups
        if (has_forms := groups >= 0).any():
            _, slopes = self._under(1.0 * has_forms, target, trace)
            strength = np.log(slopes.var(axis=1).mean(axis=0))
            shared = np.bincount(groups + 1, strength) / np.bincount(groups + 1).clip(1)
            sizes = [prod(shape) for shape in target.density.prior.layout.shapes.values()]
            limit = _STRONG_DATA + _MARGIN * np.sqrt(_FEW / np.repeat(sizes, sizes).clip(_FEW))
            mask = 1.0 * (has_forms & ~(shared[groups + 1] > np.log(limit)))
            points, gradients = self._under(mask, target, trace)
            if not np.isfinite(gradients).all():
                points, gradients, mask = trace.points, trace.gradients, self.mask
        metric, n_draws = self.metric.refitted(points, gradients), prod(points.shape[:2])
        points, gradients = points[:, -1].copy(), gradients[:, -1].copy()
        chains = self._replace(points=points, gradients=gradients, mask=mask, metric=metric)
        return chains if n_draws >= _DRAWS_PER_COORDINATE * len(mask) else chains.curved(target)

    def curved(self, target: JointTarget) -> "Ensemble":
        """With the metric of the curvature where the chains stand, from points close by."""
        (n_chains, size), metric = self.points.shape, self.metric
        if size > _WIDEST:
            return self
        shape = n_chains, int(_DRAWS_PER_COORDINATE * size / n_chains) + 2, size
        nudges = _NUDGE * metric.stretched(np.random.default_rng(0).standard_normal(shape))
        points = self.points[:, None] + metric.scale * nudges
        slopes = np.reshape([target(p, self.mask)[1] for p in points.reshape(-1, size)], shape)
        return self._replace(metric=metric.refitted(points, slopes))

    def _under(self, mask: np.ndarray, target: JointTarget, trace: Trace) -> tuple[Any, Any]:
        if np.array_equal(mask, self.mask):
            return trace.points, trace.gradients
        flat = trace.points.reshape(-1, len(mask))
        points = target.density.coordinates.converted(flat, self.mask, mask)
        gradients = np.array([target(p, mask)[1] for p in points])
        return points.reshape(trace.points.shape), gradients.reshape(trace.points.shape)
