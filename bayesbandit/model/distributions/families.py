"""What we need to know of PyMC's distributions and PyMC does not say: supports and parts."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import PositiveContinuous, UnitContinuous
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Constant, Variable

from bayesbandit.graph.nodes import static_shape
from bayesbandit.graph.pymc_internals import AnyMixtureRV, lacks_random, print_name
from bayesbandit.graph.simplify import simplify

LOCATION_SCALE = (pm.Normal, pm.LogNormal, pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic)
"""Their last two parameters are the location and scale of the unconstrained variable."""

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
# The ends of a family's support, from its parameters. The first that fits is taken.
_ENDS: dict[tuple[type, ...], Callable[..., tuple[Any, Any]]] = {
    (DiracDeltaRV,): lambda c: (c, c),
    (pm.Binomial, pm.BetaBinomial): lambda n, *_: (0.0, n),
    (pm.Multinomial, pm.DirichletMultinomial): lambda n, _: (0.0, n[..., None]),
    (pm.HyperGeometric,): lambda good, bad, n: (pt.maximum(n - bad, 0), pt.minimum(good, n)),
    (pm.Categorical,): lambda p: (0.0, float(static_shape(p)[-1] - 1)),
    (pm.Uniform, pm.DiscreteUniform): lambda lower, upper: (lower, upper),
    (pm.TruncatedNormal,): lambda mu, sigma, lower, upper: (lower, upper),
    (pm.Triangular,): lambda lower, c, upper: (lower, upper),
    (pm.Pareto,): lambda alpha, m: (m, np.inf),
    (pm.Wald,): lambda mu, lam, alpha: (alpha, np.inf),
    (pm.Interpolated,): lambda x, pdf, cdf: (x.min(), x.max()),
}
_FIXED_ENDS = {
    (pm.Bernoulli, pm.Dirichlet, UnitContinuous): (0.0, 1.0),
    (pm.VonMises,): (-np.pi, np.pi),
    (pm.Geometric,): (1.0, np.inf),
    (PositiveContinuous, pm.Poisson, pm.NegativeBinomial, pm.DiscreteWeibull): (0.0, np.inf),
}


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
    op = rv.owner.op
    cannot = isinstance(op, pm.ICAR) or lacks_random(op) or hasattr(op, "why_not_drawn")
    return not cannot and all(map(can_draw, parts_of(rv)))


def parts_of(rv: Variable) -> list[Variable]:
    """The distributions that it mixes, censors or truncates."""
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, TruncatedRV):
        return [untruncated(rv)]
    if isinstance(op, CensoredRV):
        return inputs[:1]
    return inputs[2:] if isinstance(op, AnyMixtureRV) else []


def family_name(rv: Variable) -> str:
    return print_name(rv.owner.op)


def parameters_of(rv: Variable) -> list[Variable]:
    return list(rv.owner.op.dist_params(rv.owner))


def arguments_of(rv: Variable) -> Iterator[Variable]:
    """The arrays that a distribution takes, with those of the distributions that are its parts."""
    parts = parts_of(rv)
    for variable in rv.owner.inputs:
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
    if parts := parts_of(rv):
        return any(map(has_heavy_tails, parts))
    return not isinstance(rv.owner.op, _LIGHT)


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
        [base] = map(support_of, parts_of(rv))
        return pt.clip(base.lower, *inputs[-2:]), pt.clip(base.upper, *inputs[-2:])
    for families, ends in _ENDS.items():
        if isinstance(op, families):
            return ends(*parameters_of(rv))
    fixed = (ends for families, ends in _FIXED_ENDS.items() if isinstance(op, families))
    return next(fixed, (-np.inf, np.inf))
