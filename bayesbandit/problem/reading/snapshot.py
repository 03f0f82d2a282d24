"""Take a private copy of a model, with its data fixed and a density for every free variable."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.transforms import CircularTransform, Interval
from pymc.model.transform.conditioning import change_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.graph import Variable

from bayesbandit.problem.distributions.families import has_atoms
from bayesbandit.problem.graph.simplify import static_shape


@contextmanager
def copying() -> Iterator[None]:
    """PyMC warns against using GP objects on a copy of their model, which we never do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected variables likely created by GP objects")
        yield


def snapshot(model: pm.Model) -> pm.Model:
    # PyMC cannot copy a model with initial values, and we have no use for them.
    stripped = object.__new__(type(model))
    vars(stripped).update(vars(model))
    stripped.rvs_to_initial_values = dict.fromkeys(model.rvs_to_initial_values)
    with copying():
        frozen = freeze_dims_and_data(stripped)
        order = list(model.named_vars)
        for variables in (frozen.free_RVs, frozen.deterministics):
            variables.sort(key=lambda variable: order.index(variable.name))
        return _unwrap_angles(_unfold_atoms(frozen))


def _unwrap_angles(model: pm.Model) -> pm.Model:
    """A circular transform repeats the density for ever, which a population cannot settle on."""
    transforms = {
        rv: Interval(-pt.pi, pt.pi)
        for rv in model.free_RVs
        if isinstance(model.rvs_to_transforms[rv], CircularTransform)
    }
    return change_value_transforms(model, transforms) if transforms else model


def _unfold_atoms(model: pm.Model) -> pm.Model:
    """Write each prior with point masses as a function of priors that have none."""
    folded = [rv for rv in model.free_RVs if rv.name != "reward" and has_atoms(rv)]
    if not folded:
        return model
    return pm.do(model, {rv: _unfolded(model, rv, rv.name) for rv in folded})


def _unfolded(model: pm.Model, rv: Variable, name: str) -> Variable:
    op, inputs = rv.owner.op, rv.owner.inputs
    if not has_atoms(rv):
        return model.register_rv(rv, name)
    if isinstance(op, DiracDeltaRV):
        return pt.full(static_shape(rv), inputs[-1])
    if isinstance(op, CensoredRV):
        return pt.clip(_unfolded(model, inputs[0], f"{name}_uncensored"), *inputs[1:])

    _, weights, *components = inputs
    chosen = pm.Categorical.dist(weights, shape=static_shape(rv))
    chosen = model.register_rv(chosen, f"{name}_component")
    options = [_unfolded(model, part, f"{name}_{i}") for i, part in enumerate(components)]
    if len(options) == 1:
        options = [options[0][..., i] for i in range(static_shape(options[0])[-1])]
    return pt.add(*(pt.switch(pt.eq(chosen, i), option, 0.0) for i, option in enumerate(options)))
