"""Take a private copy of a model, with its data fixed and a density for every free variable."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.transforms import CircularTransform, Interval
from pymc.model.fgraph import ModelData, ModelDeterministic, fgraph_from_model
from pymc.model.transform.conditioning import change_value_transforms
from pytensor.compile import SharedVariable
from pytensor.graph import FunctionGraph, Variable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape

from bayesbandit.graph.nodes import static_shape
from bayesbandit.graph.pymc_internals import model_with
from bayesbandit.model.distributions.families import has_atoms, is_discrete
from bayesbandit.model.distributions.point_masses import is_misread, reread


@contextmanager
def copying() -> Iterator[None]:
    """PyMC warns against using GP objects on a copy of their model, which we never do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected variables likely created by GP objects")
        yield


def without_initial_values(model: pm.Model) -> pm.Model:
    """PyMC cannot copy a model with initial values, and we have no use for them."""
    stripped = object.__new__(type(model))
    vars(stripped).update(vars(model))
    stripped.rvs_to_initial_values = dict.fromkeys(model.rvs_to_initial_values)
    return stripped


def snapshot(model: pm.Model, outcomes: Collection[str], contexts: Collection[str]) -> pm.Model:
    with copying():
        graph, _ = fgraph_from_model(without_initial_values(model))
        # A constant shares its memory with the array that it was made from.
        arrays = [v for v in graph.variables if isinstance(getattr(v, "data", None), np.ndarray)]
        graph.replace_all([(v, v.type.make_constant(v.data.copy(), v.name)) for v in arrays])
        for node in filter(is_misread, graph.toposort()):
            graph.replace_all(list(zip(node.outputs, reread(node), strict=True)))
        _tell_apart(graph)
        frozen = model_with(graph, _fixed_data(graph, contexts))
        order = list(model.named_vars)
        for variables in (frozen.free_RVs, frozen.deterministics):
            variables.sort(key=lambda variable: order.index(variable.name))
        return _mend_transforms(_unfold_atoms(frozen, outcomes))


def _tell_apart(graph: FunctionGraph) -> None:
    """PyMC would merge two Deterministics of one thing, and then fail to copy the model."""
    seen: set[Variable] = set()
    for node in graph.toposort():
        if isinstance(node.op, ModelDeterministic):
            if node.inputs[0] in seen:
                graph.change_node_input(node, 0, pt.identity(node.inputs[0]))
            seen |= {*node.inputs, *node.outputs}


def _fixed_data(graph: FunctionGraph, contexts: Collection[str]) -> dict[Variable, Variable]:
    """Constants for whatever can be set later. A context stays a variable, with a fixed shape."""
    fixed = {
        v: v.type.make_constant(v.get_value(), v.name)
        for v in graph.inputs
        if isinstance(v, SharedVariable) and not isinstance(v.type, RandomType)
    }
    for node in graph.apply_nodes:
        if isinstance(node.op, ModelData) and node.op.name in contexts:
            blank = np.zeros_like(fixed[node.inputs[0]].data)
            fixed[node.inputs[0]] = pytensor.shared(blank, node.op.name, shape=blank.shape)
            for user, _ in graph.clients[node.inputs[0]]:
                if isinstance(user.op, Shape):
                    fixed[user.outputs[0]] = pt.constant(np.array(blank.shape, dtype="int64"))
    return fixed


def _mend_transforms(model: pm.Model) -> pm.Model:
    transforms: dict[Variable, Interval | None] = {}
    for rv in model.free_RVs:
        # A circular transform repeats the density for ever, which a population cannot settle on.
        if isinstance(transform := model.rvs_to_transforms[rv], CircularTransform):
            transforms[rv] = Interval(-pt.pi, pt.pi)
        elif transform is not None and is_discrete(rv):
            transforms[rv] = None
    return change_value_transforms(model, transforms) if transforms else model


def _unfold_atoms(model: pm.Model, outcomes: Collection[str]) -> pm.Model:
    """Write each prior with point masses as a function of priors that have none."""
    folded = [rv for rv in model.free_RVs if rv.name not in outcomes and has_atoms(rv)]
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
