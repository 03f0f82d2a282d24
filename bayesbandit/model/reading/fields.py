"""Read a model's outcomes and contexts as the fields of a schema."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
import pytensor.scalar as ps

from bayesbandit.graph.nodes import core_op, depends_on, static_shape
from bayesbandit.graph.program import Program, compile_batched
from bayesbandit.model.context_uses import index_labels, indices_in
from bayesbandit.model.reading.origin import origin_of
from bayesbandit.schema.contexts import Contexts, Index
from bayesbandit.schema.fields import Field, Fields
from bayesbandit.schema.labels import Labels
from bayesbandit.schema.layout import Layout

if TYPE_CHECKING:
    from bayesbandit.model.reading.model_graph import ModelGraph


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
