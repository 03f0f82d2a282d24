"""Facts about a model's distributions that regret theory and logs of totals turn on."""

from enum import IntEnum

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Constant, Variable
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.graph.algebra import is_affine
from bayesbandit.graph.nodes import building_graphs, depends_on, static_shape
from bayesbandit.model.distributions.families import (
    family_name,
    has_atoms,
    is_discrete,
    parameters_of,
    untruncated,
)
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcome


def is_fixed(model: ModelGraph) -> bool:
    """Whether θ* is one point, as after ``pm.do``."""
    return not depends_on([model.value, *model.distributions], model.parameters)


def linear_dimension(model: ModelGraph) -> int:
    """The number of parameters that the values are affine in, if that is less than the arms."""
    used = [p for p in model.parameters if depends_on([model.value], [p])]
    size = sum(int(np.prod(parameter.type.shape)) for parameter in used)
    return min(size, len(model.arms)) if is_affine(model.value, used) else len(model.arms)


def fixed_parameters(model: ModelGraph, rv: Variable) -> list[np.ndarray] | None:
    """A distribution's parameters, if they are all known numbers."""
    if not isinstance(rv.owner.op, RandomVariable) or isinstance(rv.owner.op, CustomDistRV):
        return None
    parameters = model.plain(parameters_of(rv))
    if not all(isinstance(parameter, Constant) for parameter in parameters):
        return None
    arrays = [parameter.data.astype(float) for parameter in parameters]
    return (
        arrays if rv.owner.op.ndim_supp else [np.broadcast_to(a, static_shape(rv)) for a in arrays]
    )


def reward_measure(model: ModelGraph) -> str:
    """What the likelihood is a density with respect to. Evidence compares only within one kind."""
    if model.has_scalar_outcome:
        return _measure(model.outcome)
    return ", ".join(sorted(f"{o.name}: {_measure(o.rv)}" for o in model.outcomes))


def _measure(rv: Variable) -> str:
    if is_discrete(rv):
        return "discrete"
    return f"{family_name(rv)} with point masses" if has_atoms(rv) else "continuous"


class Needs(IntEnum):
    """The least that must be known of some rounds, beside their number.

    If the unknowns meet an outcome y in the log likelihood only through y, or y and y², then rounds
    of one arm in one context matter only through their number and the sums of those (the
    Fisher-Neyman factorisation). Truncation at known ends adds a term with no y in it, and so
    changes nothing.
    """

    SUM = 1
    SUM_AND_SPREAD = 2
    EVERY_ROUND = 3


# For each family, the positions of the parameters that must be known for that much to be enough.
_KNOWN: dict[Needs, dict[type, tuple[int, ...]]] = {
    Needs.SUM: {
        pm.Poisson: (),
        pm.Geometric: (),
        pm.Exponential: (),
        pm.Binomial: (0,),
        pm.NegativeBinomial: (0,),
        pm.Gamma: (0,),
        pm.Wald: (1, 2),
        pm.Normal: (1,),
        pm.TruncatedNormal: (1,),
    },
    Needs.SUM_AND_SPREAD: {pm.Normal: (), pm.TruncatedNormal: (), pm.HalfNormal: ()},
}


def needs_of(model: ModelGraph, outcome: Outcome) -> Needs:
    """For an outcome that is one number, and that no other is tied to."""
    support, rv = outcome.support, outcome.rv
    if support.depends_on_parameters:
        return Needs.EVERY_ROUND
    if _has_two_values(outcome):
        return Needs.SUM  # It tells how many rounds had each of the two values.
    with building_graphs():
        rv = untruncated(rv) if isinstance(rv.owner.op, TruncatedRV) else rv
        for needs, families in _KNOWN.items():
            for family, known in families.items():
                if isinstance(rv.owner.op, family):
                    parameters = model.plain(parameters_of(rv))
                    if not depends_on([parameters[i] for i in known], model.parameters):
                        return needs
    return Needs.EVERY_ROUND


def tells_evidence(outcome: Outcome, has_spread: bool) -> bool:
    """Whether totals also give the factor of the likelihood that has no unknown in it."""
    op = outcome.rv.owner.op
    return (
        _has_two_values(outcome)
        or isinstance(op, pm.Exponential | pm.Geometric)
        or (has_spread and isinstance(op, tuple(_KNOWN[Needs.SUM_AND_SPREAD])))
    )


def _has_two_values(outcome: Outcome) -> bool:
    support = outcome.support
    return support.is_discrete and bool(np.all(support.upper - support.lower <= 1))


def is_normal(model: ModelGraph) -> bool:
    """Whether a round is one Normal number."""
    return model.has_scalar_outcome and isinstance(model.outcome.owner.op, pm.Normal)
