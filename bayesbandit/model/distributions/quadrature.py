"""The mean of a distribution between two limits, as a graph of its parameters and the limits.

Integrals use the double-exponential rule (Takahasi and Mori 1974) outwards from a centre. Its
nodes span many orders of magnitude, so one grid serves any parameters and any limits.
"""

from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph import Constant, Variable

from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import excludes_ends, support_of, untruncated

POWER_TAILED = (pm.StudentT, pm.HalfStudentT, pm.Pareto, pm.InverseGamma)
"""Their first parameter is the power with which their tails fall."""

# Nodes lie from 1e-17 to 1e17 scales away, or to 1e100 where a tail falls as a power.
_STEP = 1 / 16
_GRID, _LONG_GRID = np.arange(-52, 53) * _STEP, np.arange(-52, 81) * _STEP
# This far inside its limits, a distribution of counts is smooth enough to be integrated.
_SUMMED_TERMS = 32
# Euler and Maclaurin's correction for where a sum gives way to an integral.
_TAPER = np.log([*[1.0] * (_SUMMED_TERMS - 1), 23 / 24, 1 / 24])
# A density that still grows e-fold between these distances from a limit has a pole there.
_NEAR, _NEARER = 1e-6, 1e-12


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
            rise = pm.logp(base, end + _NEARER * inwards) - pm.logp(base, end + _NEAR * inwards)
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
    grid = _column(_LONG_GRID if isinstance(base.owner.op, POWER_TAILED) else _GRID, base)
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
