"""Copy a model: in parts to build another from, whole to keep, or into another process."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import CircularTransform, Interval
from pymc.model.fgraph import ModelData, ModelDeterministic, fgraph_from_model
from pymc.model.transform.conditioning import change_value_transforms
from pytensor.compile import SharedVariable, view_op
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from bayesbandit.graph.nodes import Reference, all_ops, inner_graph, static_shape
from bayesbandit.graph.pymc_internals import DISPATCHERS, model_with
from bayesbandit.model.distributions.custom import is_misread, reread
from bayesbandit.model.distributions.families import has_atoms, is_discrete
from bayesbandit.model.reading.refusals import steps_of


def with_size(rv: Variable, inputs: list[Variable], size: tuple[int, ...]) -> Variable:
    """The same kind of distribution, with other parameters and another size."""
    op = rv.owner.op
    if not isinstance(op, CustomSymbolicDistRV):
        # PyMC knows how to build each kind anew from its inputs, and these may not fit the old.
        unchecked = Apply(op, inputs, [output.type() for output in rv.owner.outputs])
        return change_dist_size(unchecked.outputs[rv.index], size)
    # Here PyMC would go back to the parameters that the CustomDist was made with.
    inputs = [pt.constant(np.array(size, dtype="int64")), *inputs[1:]]
    old, outputs = inner_graph(rv.owner)
    new = [variable.type() for variable in inputs]
    outputs = clone_replace(outputs, dict(zip(old, new, strict=True)), rebuild_strict=False)
    op = type(op)(inputs=new, outputs=outputs, extended_signature=op.extended_signature)
    return op.make_node(*inputs).outputs[rv.index]


def evaluated(graph: Variable) -> np.ndarray:
    """Of a graph with nothing random in it."""
    return np.asarray(Reference([], [graph])(np.random.default_rng(0))[0])


def data_like(value: np.ndarray) -> Variable:
    """What ``pm.Data`` makes, but with a fixed shape and in no model yet."""
    return pytensor.shared(np.array(value), shape=np.shape(value))


class Copier:
    """Copies graphs of a model with every shape fixed as it is now. Nothing is copied twice."""

    def __init__(self, source: pm.Model) -> None:
        self.source = source
        self.copies: dict[Variable, Variable] = {}
        self._data, self._deterministics = set(source.data_vars), set(source.deterministics)

    def __call__(self, variable: Variable) -> Variable:
        for node in toposort([variable], blockers=self.copies):
            inputs = [self._copy_of(given) for given in node.inputs]
            if isinstance(node.op, Shape | Shape_i):
                lengths = np.array(static_shape(inputs[0]), dtype="int64")
                outputs = [pt.constant(lengths[getattr(node.op, "i", ...)])]
            else:
                outputs = node.op.make_node(*inputs).outputs
            for old, new in zip(node.outputs, outputs, strict=True):
                self.copies.setdefault(old, view_op(new) if old in self._deterministics else new)
        return self._copy_of(variable)

    def shape(self, variable: Variable) -> tuple[int, ...]:
        return static_shape(self(variable))

    def _copy_of(self, variable: Variable) -> Variable:
        if variable not in self.copies:
            copy = variable
            if isinstance(variable, pt.TensorVariable) and isinstance(variable, SharedVariable):
                value = variable.get_value()
                copy = data_like(value) if variable in self._data else pt.constant(value)
            elif variable in self._data or variable in self._deterministics:
                copy = variable.clone()
            self.copies[variable] = copy
        return self.copies[variable]


class Assembly:
    """A new model, made of variables that were built outside it.

    Parameters
    ----------
    coords : dict
        Those of the new model's own. It borrows others from ``source`` as they come up.
    reserved : list of str
        Names that are spoken for. A variable of the source with one gets an underscore.
    """

    def __init__(
        self, source: pm.Model, coords: Mapping[str, Sequence[Any]], reserved: Iterable[str] = ()
    ) -> None:
        self.source, self.model = source, pm.Model(coords=dict(coords), model=None)
        self._own_dims = set(self.model.coords)
        self._reserved = {*reserved, *self._own_dims}

    def add_like(
        self, original: Variable, copy: Variable, observed: Any = None, name: str = ""
    ) -> None:
        """Give ``copy`` the name, the dims and the role that ``original`` has in the source."""
        source, name = self.source, name or self.spare_name(original.name)
        dims = self.dims(name, copy, source.named_vars_to_dims.get(original.name))
        if original in source.basic_RVs:
            self.add_random(name, copy, dims, source.rvs_to_transforms.get(original), observed)
        elif original in source.potentials:
            self._add(name, copy, dims, self.model.potentials)
        elif original in source.data_vars:
            self.add_data(name, copy, dims)
        else:
            self.add_deterministic(name, copy, dims)

    def add_random(
        self, name: str, rv: Variable, dims: Any, transform: Any = None, observed: Any = None
    ) -> None:
        self.model.register_rv(rv, name, dims=dims, default_transform=transform, observed=observed)

    def add_data(self, name: str, data: Variable, dims: Any) -> None:
        self._add(name, data, dims, self.model.data_vars)

    def add_deterministic(self, name: str, view: Variable, dims: Any) -> None:
        self._add(name, view, dims, self.model.deterministics)

    def spare_name(self, name: str) -> str:
        while name in self._reserved:
            name += "_"
            name += "_" * (name in self.source.named_vars)
        return name

    def dims(
        self, name: str, variable: Variable, given: Sequence[str | None] | None, own: int = -1
    ) -> tuple[str, ...] | None:
        """Dims of the source as the new model has them. That at ``own`` is already its own."""
        if not given:
            return None
        model, dims = self.model, []
        for axis, (dim, length) in enumerate(zip(given, static_shape(variable), strict=True)):
            labels = self.source.coords.get(dim)
            # PyMC does not check a Deterministic's dims, and Bambi's are not always right.
            is_misfit = axis != own and labels is not None and len(labels) != length
            if dim is None or is_misfit or (axis != own and own >= 0 and dim == given[own]):
                dim, labels = f"{name}_dim_{axis}", None
            elif axis != own and dim in self._own_dims and labels != model.coords[dim]:
                dim += "_"
            if dim not in model.coords:
                model.add_coord(dim, labels, length=None if labels else length)
            dims.append(dim)
        return tuple(dims)

    def _add(self, name: str, variable: Variable, dims: Any, kind: list[Variable]) -> None:
        variable.name = name
        kind.append(variable)
        self.model.add_named_variable(variable, dims)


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
    """A private copy, with its data fixed and a density for every free variable."""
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
    later = [*steps_of(model, outcomes).values(), *(model[name] for name in outcomes)]
    folded = [rv for rv in model.free_RVs if rv not in later and has_atoms(rv)]
    return pm.do(model, {rv: _unfolded(model, rv, rv.name) for rv in folded}) if folded else model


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


def dump_model(model: pm.Model) -> bytes:
    # A user's distribution keeps its functions in PyMC's tables, which pickling would leave behind.
    kinds = dict.fromkeys(
        type(op)
        for op in all_ops(model.named_vars.values())
        if isinstance(op, CustomDistRV | CustomSymbolicDistRV)
        or not type(op).__module__.startswith(("pymc.", "pytensor."))
    )
    entries = [
        (position, kind, dispatcher.registry[kind])
        for position, dispatcher in enumerate(DISPATCHERS)
        for kind in kinds
        if kind in dispatcher.registry
    ]
    return cloudpickle.dumps((model, entries))


def load_model(dumped: bytes) -> pm.Model:
    model, entries = cloudpickle.loads(dumped)
    for position, kind, function in entries:
        DISPATCHERS[position].register(kind, function)
    return model
