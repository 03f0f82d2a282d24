"""Questions about graphs, and a way to run any node as PyTensor itself would."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, Op, Variable, ancestors
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from bayesbandit.schema.layout import Layout

type Function = Callable[..., Any]
"""Takes a node's input values, and returns its output, or a list if it has several."""

SELECTING = (DimShuffle, Subtensor, AdvancedSubtensor, Alloc, Reshape, SpecifyShape)
"""Each element that these give is an element of their first input."""

PYTENSOR_LOCK = threading.RLock()
"""PyTensor's settings are global, and its loops keep their working arrays on the operation."""


def depends_on(outputs: Iterable[Variable], variables: Iterable[Variable]) -> bool:
    return not set(variables).isdisjoint(ancestors(list(outputs)))


def core_op(variable: Variable) -> object:
    """The operation that made a variable, apart from any looping over a batch. None for a leaf."""
    op = variable.owner and variable.owner.op
    op = getattr(op, "core_op", op)
    return op.scalar_op if isinstance(op, Elemwise) else op


def all_ops(outputs: Iterable[Variable]) -> Iterator[Op]:
    """The operations in a graph, with those inside them and those that they truncate."""
    for node in toposort(list(outputs)):
        yield node.op
        if hasattr(node.op, "base_rv_op"):
            yield node.op.base_rv_op
        if isinstance(node.op, HasInnerGraph):
            yield from all_ops(node.op.inner_outputs)


def inner_graph(node: Apply) -> tuple[list[Variable], list[Variable]]:
    """A fresh copy of the inputs and outputs inside an ``OpFromGraph``."""
    inputs = [variable.type() for variable in node.inputs]
    return inputs, inline_ofg_node(node.clone_with_new_inputs(inputs))


def static_shape(variable: Variable) -> tuple[int, ...]:
    if None not in variable.type.shape:
        return tuple(variable.type.shape)
    return tuple(int(length) for length in constant_fold([variable.shape])[0])


def positions_in(variable: Variable) -> Variable:
    """A constant of the same shape, with the position of each element in the flattened array."""
    shape = static_shape(variable)
    return pt.constant(np.arange(np.prod(shape), dtype="int64").reshape(shape))


def indices_of(node: Apply, first: int = 1) -> list[Any]:
    """Those of a lookup, one for each axis. They begin at input ``first``: 2 in an assignment."""
    indices = list(unflatten_index_variables(node.inputs[first:], node.op.idx_list))
    return indices + [slice(None)] * (node.inputs[0].ndim - len(indices))


def performed(node: Apply) -> Function:
    """The node's own Python implementation."""
    storage: dict[Any, list[Any]] = {v: [None] for v in [*node.inputs, *node.outputs]}
    thunk = node.op.make_thunk(node, storage, {v: [True] for v in storage}, [], impl="py")

    def perform(*values: Any) -> Any:
        with PYTENSOR_LOCK:
            for variable, value in zip(node.inputs, values, strict=True):
                storage[variable][0] = np.asarray(value) if isinstance(value, np.generic) else value
            thunk()
            results = [storage[output][0] for output in node.outputs]
            # An operation may write into an output that it finds there.
            for cell in storage.values():
                cell[0] = None
        return results if len(results) > 1 else results[0]

    return perform


def parts_in(flat: Variable, layout: Layout) -> list[Variable]:
    """Each of its arrays, as a graph of the flat vector."""
    return [
        pt.specify_shape(flat[where].reshape(shape), shape) if shape else flat[where.start]
        for where, shape in zip(layout.slices.values(), layout.shapes.values(), strict=True)
    ]


def inputs_for(layout: Layout) -> list[Variable]:
    """A symbolic input for each of its arrays."""
    return [pt.TensorType("float64", shape)(name) for name, shape in layout.shapes.items()]
