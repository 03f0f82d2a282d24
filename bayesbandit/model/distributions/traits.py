"""Facts about a model that regret theory turns on."""

import numpy as np
from pymc.distributions.custom import CustomDistRV
from pytensor.graph import Constant, Variable
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.graph.algebra import is_affine
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.model.distributions.families import (
    family_name,
    has_atoms,
    is_discrete,
    parameters_of,
)
from bayesbandit.model.reading.model_graph import ModelGraph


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
