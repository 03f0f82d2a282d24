"""The mean of a reward, for the families that PyMC covers and for those that it leaves out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import support_point
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.distributions.moments.means import mean as pymc_mean
from pymc.distributions.truncated import TruncatedRV
from pymc.exceptions import UndefinedMomentException
from pytensor.graph import Constant, Variable

from bayesbandit.problem.distributions.families import (
    family_name,
    is_discrete,
    parameters_of,
    support_of,
    untruncated,
)
from bayesbandit.problem.graph.simplify import simplify, static_shape

_QUADRATURE_GRID = np.arange(-64, 65) / 20
_SUMMED_TERMS = 512


class NoMeanError(Exception):
    """The mean is unknown or undefined. The message completes "the reward ..."."""


class RewardMean:
    """The graph of a mean, with the conditions under which it is the right value of an arm."""

    def __init__(self, rv: Variable) -> None:
        self.tail_indices: list[Variable] = []
        """The mean exists only where all of these exceed 1."""
        self.is_ambiguous = False
        self.graph = pt.full(static_shape(rv), self._mean(rv))

    def _mean(self, rv: Variable) -> Variable:
        op = rv.owner.op
        if isinstance(op, _BaseMixtureRV):
            _, weights, *components = rv.owner.inputs
            means = [self._mean(c) + pt.zeros(static_shape(c)) for c in components]
            return (weights * (pt.stack(means, axis=-1) if means[1:] else means[0])).sum(axis=-1)
        if isinstance(op, TruncatedRV):
            return self._truncated_mean(rv)
        if isinstance(op, pm.TruncatedNormal):
            mu, sigma, *ends = parameters_of(rv)
            lower, upper = (pt.switch(pt.isinf(e), 0.0, pt.exp(pm.logp(rv, e))) for e in ends)
            return mu + sigma**2 * (lower - upper)
        if isinstance(op, pm.Categorical):
            self.is_ambiguous = True
            [p] = parameters_of(rv)
            return (p * np.arange(static_shape(p)[-1])).sum(axis=-1)
        if isinstance(op, pm.DiscreteWeibull):
            return _discrete_weibull_mean(*parameters_of(rv))
        if isinstance(op, pm.Interpolated):
            x, density = parameters_of(rv)[:2]
            moments = (2 * x[:-1] + x[1:]) * density[:-1] + (x[:-1] + 2 * x[1:]) * density[1:]
            return (pt.diff(x) * moments).sum() / 6
        if isinstance(op, pm.VonMises):
            raise NoMeanError("is an angle, so its mean depends on where the circle is cut")
        if isinstance(op, CensoredRV):
            raise NoMeanError("is censored, so its value could be the mean before or after that")

        if isinstance(op, pm.StudentT | pm.HalfStudentT | pm.Pareto | pm.InverseGamma):
            self.tail_indices.append(parameters_of(rv)[0])
        elif isinstance(op, pm.SkewStudentT):
            self.tail_indices += [2 * shape for shape in parameters_of(rv)[:2]]
        try:
            return pymc_mean(rv)
        except UndefinedMomentException:
            raise NoMeanError(f"is {family_name(rv)}, which has no mean") from None
        except NotImplementedError:
            raise NoMeanError(f"is {family_name(rv)}, whose mean is not known") from None

    def _truncated_mean(self, rv: Variable) -> Variable:
        base, (lower, upper) = untruncated(rv), support_of(rv)
        is_bounded = not any(
            isinstance(end, Constant) and np.isinf(end.data).any()
            for end in simplify([lower, upper])
        )
        base_mean = None if is_bounded else self._mean(base)
        if not is_discrete(rv):
            return _integrated_mean(base, pt.clip(support_point(base), lower, upper), lower, upper)
        return _summed_mean(base, base_mean, lower, upper)


def _weighted_mean(points: Variable, log_weights: Variable) -> Variable:
    log_weights = pt.switch(pt.isnan(log_weights) | pt.isinf(log_weights), -np.inf, log_weights)
    weights = pt.exp(log_weights - log_weights.max(axis=0))
    return (weights * points).sum(axis=0) / weights.sum(axis=0)


def _integrated_mean(
    base: Variable, centre: Variable, lower: Variable, upper: Variable
) -> Variable:
    """Double-exponential quadrature outwards from the centre, which needs no scale."""
    grid = pt.shape_padright(_QUADRATURE_GRID, base.ndim)
    reach = pt.exp(np.pi * pt.sinh(grid))
    points, log_widths = [], []
    for direction, room in [(-1, centre - lower), (1, upper - centre)]:
        distance = 1 / (1 / reach + 1 / room)
        points.append(centre + direction * distance)
        log_widths.append(pt.log(distance**2 / reach * pt.cosh(grid)))
    nodes = pt.concatenate(points)
    return _weighted_mean(nodes, pm.logp(base, nodes) + pt.concatenate(log_widths))


def _summed_mean(
    base: Variable, base_mean: Variable | None, lower: Variable, upper: Variable
) -> Variable:
    """Sum the values kept, or take those cut off from the whole mean, whichever are few."""
    ends = simplify([upper - lower if base_mean is None else lower])[0]
    if not isinstance(ends, Constant) or np.abs(ends.data).max() > 100_000:
        raise NoMeanError("is truncated to a range that is not fixed, or too wide to sum over")
    if (
        ends.data.max() == 1
        and base_mean is not None
        and not isinstance(base.owner.op, pm.Geometric)
    ):
        return base_mean / -pt.expm1(pm.logp(base, pt.zeros_like(base)))

    def window(length: float) -> Variable:
        return pt.shape_padright(np.arange(int(length) + 1), base.ndim)

    kept = lower + window(ends.data.max() if base_mean is None else _SUMMED_TERMS)
    summed = _weighted_mean(kept, pt.switch(kept <= upper, pm.logp(base, kept), -np.inf))
    if base_mean is None:
        return summed
    cut = lower - 1 - window(ends.data.max())
    mass = pt.exp(pm.logp(base, cut))
    survival = 1 - mass.sum(axis=0)
    return pt.switch(survival > 1e-8, (base_mean - (cut * mass).sum(axis=0)) / survival, summed)


def _discrete_weibull_mean(q: Variable, beta: Variable) -> Variable:
    """The sum of q^(k^β) over k ≥ 1, with its far tail as an integral."""
    rate = -pt.log(q)
    k = pt.shape_padright(np.arange(1.0, _SUMMED_TERMS + 1), q.ndim)
    tail = pt.gammaincc(1 / beta, rate * (_SUMMED_TERMS + 0.5) ** beta)
    return pt.exp(-rate * k**beta).sum(axis=0) + tail * pt.gamma(1 + 1 / beta) / rate ** (1 / beta)
