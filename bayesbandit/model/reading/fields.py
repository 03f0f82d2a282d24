"""Read a model's outcomes and contexts as the fields of a schema.

A context may serve as an index, as a time of follow-up, or out to infinity.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesbandit.graph.axes import source_axes
from bayesbandit.graph.nodes import core_op, depends_on, indices_of, static_shape
from bayesbandit.graph.program import Program, compile_batched
from bayesbandit.model.distributions.families import support_of
from bayesbandit.model.reading.copying import snapshot
from bayesbandit.model.reading.probes import LOG_DENSITY_ERROR
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.schema.contexts import Contexts, Index
from bayesbandit.schema.fields import VALUE, Field, Fields, Layout
from bayesbandit.schema.labels import Labels

if TYPE_CHECKING:
    from bayesbandit.model.problem import Problem
    from bayesbandit.model.reading.model_graph import ModelGraph

# Labels that were followed any further would rename the arms and segments of saved files.
_KEEP_LABELS = (Elemwise, DimShuffle, Subtensor, SpecifyShape, ViewOp, CumOp, Softmax)


def read_fields(
    model: pm.Model, outcomes: Sequence[str], contexts: Sequence[str]
) -> tuple[Fields, Contexts]:
    origin, fields = origin_of(model), []
    for name in [*outcomes, *contexts]:
        variable, first = model[name], int(name in outcomes)
        dims = model.named_vars_to_dims.get(name, ())[first:]
        coords = {dim or f"{name}_dim_{i}": model.coords.get(dim) for i, dim in enumerate(dims)}
        indexes, is_certain = index_labels(model, variable) if name in contexts else ({}, False)
        levels = origin.levels.get(name)
        if is_certain:
            # A formula's levels are in an order that its author never chose.
            labels = model.coords[next(iter(indexes))]
            levels = Labels(name, labels, takes_positions=not origin.columns)
        kind, shape = "outcome" if first else "context", static_shape(variable)[first:]
        fields.append(Field(kind, name, shape, coords, variable.dtype, levels, indexes))
    own = Fields(fields[: len(outcomes)])
    return own, Contexts(fields[len(outcomes) :], own, origin.columns)


def note_uses(model: "ModelGraph") -> None:
    """Tell the contexts which of them an arm's value needs, and which serve as indices."""
    contexts, inputs = model.contexts, model.context_inputs
    contexts.update_only = [v.name for v in inputs if not depends_on([model.value], [v])]
    unknown = [*model.parameters, *(outcome.every_arm for outcome in model.outcomes)]
    for index, table, axis in indices_in([model.value, *model.distributions]):
        used = [v.name for v in inputs if depends_on([index], [v])]
        if isinstance(core_op(index), ps.Cast) and index.owner.inputs[0] in inputs:
            contexts.whole.update(used)
        if used and not depends_on([index], unknown):
            program = compile_batched(dict.fromkeys(inputs, (None,)), [index])
            of = partial(_indices, program, contexts.layout)
            contexts.indices.append(Index(used, static_shape(table)[axis], of))


def _indices(program: Program, layout: Layout, table: np.ndarray) -> np.ndarray:
    return program(*layout.split(table))[0]


@dataclass(frozen=True)
class Origin:
    """The default stands for a model that was written as one round.

    Attributes
    ----------
    settings : dict
        ``arm`` and ``expected_reward``, to convert the source again, and ``levels`` as text.
        They fit in JSON.
    columns : frozenset
        All that a row of the source's data has. A context may carry those that it does not need.
    levels : dict
        The labels of each outcome that has some. A flat row holds their positions.
    renamed : dict
        The source's name for each variable that had to give it up to a context.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    columns: frozenset[Hashable] = frozenset()
    levels: Mapping[str, Labels] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def arm_column(self) -> str:
        """What the source's own data call the arms."""
        return str(self.settings["arm"]) if self.columns else "arm"


def origin_of(model: pm.Model) -> Origin:
    found = vars(model).get("converted_from")
    return found if isinstance(found, Origin) else Origin()


def index_labels(model: pm.Model, context: Variable) -> tuple[dict[str, list[str]], bool]:
    """The labels, as text, of each dimension that a context may index.

    The flag says that its values are certainly positions among the only such labels.
    """
    traced: set[str] = set()
    possible: set[str] = set()
    for index, table, axis in indices_in([*model.basic_RVs, *model.deterministics]):
        if not depends_on([index], [context]):
            continue
        dims = dims_of(model, table, axis)
        if dims and unwrapped(index) is context:
            traced |= dims
        else:
            nearby = {dim for v in ancestors([table]) for dim in _named_dims(model, v)}
            length = static_shape(table)[axis]
            possible |= dims or {d for d in nearby if len(model.coords.get(d) or ()) == length}
    by_dim = {
        dim: list(map(str, model.coords[dim]))
        for dim in sorted(traced or possible)
        if model.coords[dim] is not None
    }
    return by_dim, bool(traced) and len(set(map(tuple, by_dim.values()))) == 1


def indices_in(graphs: Sequence[Variable]) -> Iterator[tuple[Variable, Variable, int]]:
    """Each integer index in the graphs, with the table and the axis that it selects from."""
    for node in toposort(graphs):
        if isinstance(node.op, Subtensor | AdvancedSubtensor):
            for axis, index in enumerate(indices_of(node)):
                if isinstance(index, Variable) and index.dtype != "bool":
                    is_wrapped = index.owner and isinstance(index.owner.op, ScalarFromTensor)
                    tensor = index.owner.inputs[0] if is_wrapped else pt.as_tensor(index)
                    yield tensor, node.inputs[0], axis


def unwrapped(index: Variable) -> Variable:
    while isinstance(core_op(index), ps.Cast) or (
        index.owner and isinstance(index.owner.op, DimShuffle | SpecifyShape | ViewOp)
    ):
        index = index.owner.inputs[0]
    return index


def _named_dims(model: pm.Model, variable: Variable) -> Sequence[str]:
    is_named = model.named_vars.get(variable.name) is variable
    return model.named_vars_to_dims.get(variable.name, ()) if is_named else ()


def dims_of(model: pm.Model, variable: Variable, axis: int) -> set[str]:
    """The named dimensions that an axis runs along, where they can be followed back."""
    if dims := [dim for dim in _named_dims(model, variable)[axis : axis + 1] if dim]:
        return set(dims)
    node = variable.owner
    if not (node and (isinstance(node.op, _KEEP_LABELS) or isinstance(core_op(variable), Dot))):
        return set()
    # These two mix the elements along an axis, yet leave each in its place.
    axes = {0: axis} if isinstance(node.op, CumOp | Softmax) else source_axes(node, axis) or {}
    return {dim for i, source in axes.items() for dim in dims_of(model, node.inputs[i], source)}


def limits_on(model: pm.Model, outcomes: Sequence[str], delay: str) -> list[str]:
    """The scalar ``pm.Data`` at which a delay is cut off, apart from any that a value needs."""
    if model.named_vars.get(delay) not in model.free_RVs:
        return []
    op = model[delay].owner.op
    if isinstance(op, RandomVariable) and not isinstance(op, pm.TruncatedNormal):
        return []  # The end of, say, a Uniform is a parameter like any other.
    latents = [rv for rv in model.free_RVs if rv.name not in outcomes]
    values = [model[VALUE]] if VALUE in model.named_vars else []
    direct = set(ancestors([model[delay]], blockers=latents)) - set(ancestors([*values, *latents]))
    names = [data.name for data in model.data_vars if data in direct and data.ndim == 0]
    with working_on("The model"):
        source = snapshot(model, outcomes, names)
        upper = support_of(source[delay]).upper
    reached = set(ancestors([upper], blockers=source.free_RVs))
    return [name for name in names if source[name] in reached]


def has_limit(problem: "Problem", name: str, far: float) -> bool:
    """Whether the likelihood settles as this context goes to ``far``, and rules nothing out.

    A vague prior can draw a rate so small that nothing is far for it, so half the probes will do.
    """
    probes, log_likelihood, verdicts = problem.graph.probes, problem.likelihood.pointwise, []
    for point, parameters in enumerate(probes.parameters):
        rows = probes.rows(point)
        is_possible = np.isfinite(log_likelihood(parameters[None], rows)[0])
        scores = []
        for value in (far / 2, far):
            rows.contexts[:, problem.contexts.layout.slices[name]] = value
            scores.append(log_likelihood(parameters[None], rows)[0][is_possible])
        if is_possible.any():
            with np.errstate(invalid="ignore"):
                verdicts.append(np.all(np.abs(scores[1] - scores[0]) <= LOG_DENSITY_ERROR))
    return bool(verdicts and np.mean(verdicts) >= 0.5)
