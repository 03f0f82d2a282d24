"""The mean of a reward, for the families that PyMC covers and for those that it leaves out."""

from math import inf

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.moments.means import mean as pymc_mean
from pymc.distributions.truncated import TruncatedRV
from pymc.exceptions import UndefinedMomentException
from pytensor.graph import Variable, ancestors

from bayesbandit.graph.nodes import static_shape
from bayesbandit.graph.pymc_internals import AnyMixtureRV
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import (
    family_name,
    is_discrete,
    parameters_of,
    support_of,
    untruncated,
)
from bayesbandit.model.distributions.quadrature import POWER_TAILED, integrated_mean, summed_mean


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

        if isinstance(op, POWER_TAILED):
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
