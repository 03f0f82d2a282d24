"""What we need to know of PyMC's distributions and PyMC does not say: supports and parts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import PositiveContinuous, UnitContinuous
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Constant, Op, Variable

from bayesbandit.graph.nodes import static_shape
from bayesbandit.graph.pymc_internals import AnyMixtureRV, lacks_random, print_name
from bayesbandit.graph.simplify import simplify

# Their densities are zero or infinite at the ends of the support.
_OPEN = (
    *(pm.LogNormal, pm.Gamma, pm.InverseGamma, pm.Weibull, pm.Wald, pm.Rice),
    *(UnitContinuous, pm.Dirichlet),
)
_LIGHT = (
    *(pm.Normal, pm.TruncatedNormal, pm.HalfNormal, pm.SkewNormal, pm.Rice),
    *(pm.Uniform, pm.Binomial),
    *(UnitContinuous, DiracDeltaRV, CustomDistRV, CustomSymbolicDistRV),
)


class Support(NamedTuple):
    """The smallest and largest values of a distribution, as graphs of its parameters."""

    lower: Variable
    upper: Variable


def is_discrete(rv: Variable) -> bool:
    """Whether every value is a whole number. PyMC gives some such variables a float dtype."""
    if not rv.dtype.startswith("float"):
        return True
    op, inputs = (rv.owner.op, rv.owner.inputs) if rv.owner else (None, [])
    if isinstance(op, TruncatedRV):
        return is_discrete(untruncated(rv))
    if isinstance(op, CensoredRV):
        return is_discrete(inputs[0]) and all(map(_is_whole, inputs[1:]))
    if isinstance(op, AnyMixtureRV):
        counts = [part for part in inputs[2:] if not isinstance(part.owner.op, DiracDeltaRV)]
        points = [part.owner.inputs[-1] for part in inputs[2:] if part not in counts]
        return bool(counts) and all(map(is_discrete, counts)) and all(map(_is_whole, points))
    return False


def _is_whole(number: Variable) -> bool:
    if not number.dtype.startswith("float"):
        return True
    [number] = simplify([number])
    return isinstance(number, Constant) and bool(np.all(number.data == np.floor(number.data)))


def can_draw(rv: Variable) -> bool:
    return not any(
        isinstance(op, pm.ICAR) or lacks_random(op) or hasattr(op, "why_not_drawn")
        for op in _own_ops(rv)
    )


def _own_ops(rv: Variable) -> Iterator[Op]:
    """The operation of a distribution, and those of the distributions that it is built from."""
    op, inputs = rv.owner.op, rv.owner.inputs
    yield op.base_rv_op if isinstance(op, TruncatedRV) else op
    if isinstance(op, AnyMixtureRV | CensoredRV):
        for part in inputs[2:] if isinstance(op, AnyMixtureRV) else inputs[:1]:
            yield from _own_ops(part)


def family_name(rv: Variable) -> str:
    return print_name(rv.owner.op)


def parameters_of(rv: Variable) -> list[Variable]:
    return list(rv.owner.op.dist_params(rv.owner))


def arguments_of(rv: Variable) -> Iterator[Variable]:
    """The arrays that a distribution takes, with those of the distributions that are its parts."""
    op, inputs = rv.owner.op, rv.owner.inputs
    parts = inputs[2:] if isinstance(op, AnyMixtureRV) else inputs[: isinstance(op, CensoredRV)]
    for variable in inputs:
        if variable in parts:
            yield from arguments_of(variable)
        elif isinstance(variable, pt.TensorVariable) and variable.ndim:
            yield variable


def excludes_ends(rv: Variable) -> bool:
    return isinstance(rv.owner.op, _OPEN)


def untruncated(rv: Variable) -> Variable:
    return rv.owner.op.base_rv_op.make_node(*rv.owner.inputs[:-2]).default_output()


def has_atoms(rv: Variable) -> bool:
    """Whether a real-valued distribution puts mass on single points, and so has no density."""
    if is_discrete(rv):
        return False
    if isinstance(rv.owner.op, AnyMixtureRV):
        return any(has_atoms(component) for component in rv.owner.inputs[2:])
    return isinstance(rv.owner.op, CensoredRV | DiracDeltaRV)


def has_heavy_tails(rv: Variable) -> bool:
    """Whether the family, where nothing bounds it, is known to have tails beyond a Normal's."""
    op = rv.owner.op
    if isinstance(op, AnyMixtureRV):
        return any(has_heavy_tails(component) for component in rv.owner.inputs[2:])
    if isinstance(op, TruncatedRV):
        return has_heavy_tails(untruncated(rv))
    return not isinstance(op, _LIGHT)


def support_of(rv: Variable) -> Support:
    """The support, or a range that holds it. Both ends have the shape of ``rv``."""
    shaped = pt.zeros(static_shape(rv), dtype="float64")
    return Support(*(shaped + end for end in _ends(rv)))


def _ends(rv: Variable) -> tuple[Variable | float, Variable | float]:
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, AnyMixtureRV):
        lower, upper = zip(*map(support_of, inputs[2:]), strict=True)
        if len(lower) == 1:
            return lower[0].min(axis=-1 - op.ndim_supp), upper[0].max(axis=-1 - op.ndim_supp)
        return pt.stack(lower).min(axis=0), pt.stack(upper).max(axis=0)
    if isinstance(op, TruncatedRV | CensoredRV):
        base = support_of(untruncated(rv) if isinstance(op, TruncatedRV) else inputs[0])
        return pt.clip(base.lower, *inputs[-2:]), pt.clip(base.upper, *inputs[-2:])
    if isinstance(op, DiracDeltaRV):
        return inputs[-1], inputs[-1]
    if isinstance(op, pm.Bernoulli | pm.Dirichlet | UnitContinuous):
        return 0.0, 1.0
    if isinstance(op, pm.Binomial | pm.BetaBinomial):
        return 0.0, parameters_of(rv)[0]
    if isinstance(op, pm.Multinomial | pm.DirichletMultinomial):
        return 0.0, parameters_of(rv)[0][..., None]
    if isinstance(op, pm.HyperGeometric):
        good, bad, drawn = parameters_of(rv)
        return pt.maximum(drawn - bad, 0), pt.minimum(good, drawn)
    if isinstance(op, pm.Categorical):
        return 0.0, float(static_shape(inputs[-1])[-1] - 1)
    if isinstance(op, pm.Uniform | pm.DiscreteUniform | pm.TruncatedNormal):
        return inputs[-2], inputs[-1]
    if isinstance(op, pm.Triangular):
        return inputs[-3], inputs[-1]
    if isinstance(op, pm.Pareto | pm.Wald):
        return inputs[-1], np.inf
    if isinstance(op, pm.Interpolated):
        return inputs[2].min(), inputs[2].max()
    if isinstance(op, pm.VonMises):
        return -np.pi, np.pi
    if isinstance(op, pm.Geometric):
        return 1.0, np.inf
    if isinstance(op, PositiveContinuous | pm.Poisson | pm.NegativeBinomial | pm.DiscreteWeibull):
        return 0.0, np.inf
    return -np.inf, np.inf
