"""The mean of a reward, for the families that PyMC covers and for those that it leaves out.

Truncated means use the double-exponential rule (Takahasi and Mori 1974) outwards from a centre.
Its nodes span many orders of magnitude, so one grid serves any parameters and any limits.
"""

from contextlib import suppress
from math import inf

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import support_point
from pymc.distributions.moments.means import mean as pymc_mean
from pymc.distributions.truncated import TruncatedRV
from pymc.exceptions import UndefinedMomentException
from pytensor.graph import Constant, Variable, ancestors

from bayesbandit.graph.nodes import static_shape
from bayesbandit.graph.pymc_internals import AnyMixtureRV
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import (
    excludes_ends,
    family_name,
    is_discrete,
    parameters_of,
    support_of,
    untruncated,
)

# Their first parameter is the power with which their tails fall.
_POWER_TAILED = (pm.StudentT, pm.HalfStudentT, pm.Pareto, pm.InverseGamma)

# Nodes lie from 1e-17 to 1e17 scales away, or to 1e100 where a tail falls as a power.
_STEP = 1 / 16
_STEPS, _LONG_STEPS = 52, 80
# This far inside its limits, a distribution of counts is smooth enough to be integrated.
_SUMMED_TERMS = 32
# Euler and Maclaurin's correction for where a sum gives way to an integral.
_CORRECTION = 1 / 24
_TAPER = np.log([*[1.0] * (_SUMMED_TERMS - 1), 1 - _CORRECTION, _CORRECTION])
# A density that still grows e-fold from this near a limit to its square has a pole there.
_NEAR = 1e-6


class NoMeanError(Exception):
    """The mean is unknown or undefined. The message completes "the reward ..."."""


class Mean:
    """The graph of a mean, with the conditions under which it is the right value of an arm."""

    def __init__(self, rv: Variable) -> None:
        self.tail_indices: list[Variable] = []
        """The mean exists only where all of these exceed 1."""
        self.is_ambiguous = False
        self.is_from_pymc = False
        self._whole = rv
        self.graph = pt.full(static_shape(rv), self._mean(rv))

    def _mean(self, rv: Variable) -> Variable:
        op = rv.owner.op
        if isinstance(op, AnyMixtureRV):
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
            return summed_mean(rv, *support_of(rv))
        if isinstance(op, pm.Interpolated):
            x, density = (table.ravel() for table in parameters_of(rv)[:2])
            moments = (2 * x[:-1] + x[1:]) * density[:-1] + (x[:-1] + 2 * x[1:]) * density[1:]
            return (pt.diff(x) * moments).sum() / 6
        if isinstance(op, pm.VonMises):
            raise NoMeanError("is an angle, so its mean depends on where the circle is cut")
        if isinstance(op, CensoredRV):
            raise NoMeanError("is censored, so its value could be the mean before or after that")

        if isinstance(op, _POWER_TAILED):
            self.tail_indices.append(parameters_of(rv)[0])
        elif isinstance(op, pm.SkewStudentT):
            self.tail_indices += [2 * shape for shape in parameters_of(rv)[:2]]
        try:
            self.is_from_pymc = rv is self._whole
            return pymc_mean(rv)
        except UndefinedMomentException:
            raise NoMeanError(f"is {family_name(rv)}, which has no mean") from None
        except NotImplementedError:
            raise NoMeanError(f"is {family_name(rv)}, whose mean is not known") from None

    def _truncated_mean(self, rv: Variable) -> Variable:
        base, (lower, upper) = untruncated(rv), support_of(rv)
        if isinstance(base.owner.op, pm.Categorical):
            self.is_ambiguous = True
        limits = zip(rv.owner.inputs[-2:], support_of(base), strict=True)
        if any(_may_be_infinite(limit) and _may_be_infinite(end) for limit, end in limits):
            whole_mean = self._mean(base)  # It refuses tails that are too heavy.
            if is_discrete(rv) and _are(1, lower, support_of(base).lower + 1) and _are(inf, upper):
                return whole_mean / -pt.expm1(pm.logp(base, pt.zeros_like(base)))
        return summed_mean(base, lower, upper) if is_discrete(rv) else integrated_mean(rv)


def _may_be_infinite(limit: Variable) -> bool:
    leaves = ancestors(simplify([limit]))
    return any(isinstance(v, pt.TensorConstant) and np.isinf(v.data).any() for v in leaves)


def _are(number: float, *graphs: Variable) -> bool:
    return all(getattr(graph, "unique_value", None) == number for graph in simplify(graphs))


def integrated_mean(rv: Variable) -> Variable:
    """The mean of a truncated continuous variable."""
    base, (lower, upper) = untruncated(rv), support_of(rv)
    mean, log_mass = _weighted_mean(*_nodes(base, lower, upper))
    if not excludes_ends(base):
        return mean
    # A pole can hold mass that no node reaches. PyMC's normalising constant says how much.
    with suppress(NotImplementedError):
        reached = pt.exp(log_mass + pm.logp(rv, mean) - pm.logp(base, mean))
        span = pt.minimum(upper - lower, _scale(base))
        for end, inwards in [(upper, -span), (lower, span)]:
            rise = pm.logp(base, end + _NEAR**2 * inwards) - pm.logp(base, end + _NEAR * inwards)
            is_pole = (rise > 1) & (reached > 0) & (reached < 1)
            mean = pt.switch(is_pole, end + reached * (mean - end), mean)
            reached = pt.switch(is_pole, 1.0, reached)
    return mean


def summed_mean(base: Variable, lower: Variable, upper: Variable) -> Variable:
    """The mean of counts: a sum near each limit, and an integral between."""
    lower, upper = pt.ceil(lower), pt.floor(upper)
    [width] = simplify([upper - lower])
    if isinstance(width, Constant) and width.data.max() <= 2 * _SUMMED_TERMS:
        counts = (lower + _column(np.arange(width.data.max(initial=0) + 1), base)).astype("int64")
        return _weighted_mean(counts, pt.switch(counts <= upper, pm.logp(base, counts), -np.inf))[0]

    steps, has_middle = _column(np.arange(len(_TAPER)), base), upper - lower > 2 * _SUMMED_TERMS
    taper = pt.switch(has_middle, _column(_TAPER, base), 0.0)
    first, last = lower + steps, upper - steps
    margin = _SUMMED_TERMS - 0.5
    middle, middle_weights = _nodes(base, lower + margin, upper - margin)
    log_weights = [
        pt.switch(first <= upper, pm.logp(base, first) + taper, -np.inf),
        pt.switch(last > lower + _SUMMED_TERMS, pm.logp(base, last) + taper, -np.inf),
        pt.switch(has_middle, middle_weights, -np.inf),
    ]
    return _weighted_mean(pt.concatenate([first, last, middle]), pt.concatenate(log_weights))[0]


def _nodes(base: Variable, lower: Variable, upper: Variable) -> tuple[Variable, Variable]:
    """Points between the limits along a first axis, and the log mass of each."""
    last = _LONG_STEPS if isinstance(base.owner.op, _POWER_TAILED) else _STEPS
    grid = _column(_STEP * np.arange(-_STEPS, last + 1), base)
    centre, scale = pt.clip(support_point(base), lower, upper), _scale(base)
    points, widths = [], []
    for direction, room in [(-1, centre - lower), (1, upper - centre)]:
        reach = pt.minimum(scale, room) * np.exp(np.pi * np.sinh(grid))
        distance = 1 / (1 / reach + 1 / room)
        points.append(centre + direction * distance)
        widths.append(distance * (distance / reach) * (np.pi * _STEP * np.cosh(grid)))
    nodes = pt.concatenate(points)
    return nodes, pm.logp(base, nodes) + pt.log(pt.concatenate(widths))


def _scale(base: Variable) -> Variable:
    """A density is about as wide as it is low."""
    width = pt.exp(-pm.logp(base, support_point(base)))
    return pt.switch((width > 0) & (width < np.inf), width, 1.0)


def _column(values: np.ndarray, base: Variable) -> np.ndarray:
    return values.reshape(-1, *[1] * base.ndim)


def _weighted_mean(points: Variable, log_weights: Variable) -> tuple[Variable, Variable]:
    """The mean along the first axis, and the log of the total weight."""
    counts = (pt.abs(log_weights) < np.inf) & (pt.abs(points) < np.inf)
    log_weights = pt.switch(counts, log_weights, -np.inf)
    largest = log_weights.max(axis=0)
    weights = pt.exp(log_weights - largest)
    total = weights.sum(axis=0)
    return (weights * pt.switch(counts, points, 0.0)).sum(axis=0) / total, largest + pt.log(total)
