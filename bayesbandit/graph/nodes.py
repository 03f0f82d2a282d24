"""Questions about graphs, and a way to run one just as it was written, by PyTensor's own code.

That is slow, and is the reference that our interpreter is checked against.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import constant_fold
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Op, Variable, ancestors
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from bayesbandit.schema.fields import Layout

type Function = Callable[..., Any]
"""Takes a node's input values, and returns its output, or a list if it has several."""

SELECTING = (DimShuffle, Subtensor, AdvancedSubtensor, Alloc, Reshape, SpecifyShape)
"""Each element that these give is an element of their first input."""

PYTENSOR_LOCK = threading.RLock()
"""PyTensor's settings are global, and its loops keep their working arrays on the operation."""


@contextmanager
def building_graphs() -> Iterator[None]:
    """With no C to compile, and no stack to record for each variable, which nobody would read.

    Under fast math, a function that was just compiled rounds otherwise than one from the cache, so
    that a seed would give other results on a machine's first run.
    """
    flags = {"cxx": "", "on_opt_error": "ignore", "traceback__limit": 0, "numba__fastmath": False}
    with PYTENSOR_LOCK, pytensor.config.change_flags(**flags):
        yield


_ROUNDING = (ps.ScalarOp, Dot, Sum)
_EXACT = (ps.Switch, ps.Second, ps.Identity, ps.Clip, ps.Maximum, ps.Minimum)
# Enough units in the last place to stand out from the rounding that they mimic.
_JITTER_ULPS = 64


def depends_on(outputs: Iterable[Variable], variables: Iterable[Variable]) -> bool:
    return not set(variables).isdisjoint(ancestors(list(outputs)))


def dependents(outputs: Iterable[Variable], inputs: Iterable[Variable]) -> set[Variable]:
    """The inputs, and whatever in the graphs is computed from them."""
    found = set(inputs)
    for node in toposort(outputs):
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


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


class Reference:
    """``outputs`` as a function of ``inputs``, which may be anywhere in the graph."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._steps = [(node, _step(node)) for node in toposort(outputs, blockers=inputs)]

    @np.errstate(all="ignore")
    def __call__(self, rng: np.random.Generator, *values: Any, jitter: bool = False) -> list[Any]:
        """With ``jitter``, rounding errors are exaggerated, to show how much they matter."""
        known = dict(zip(self._inputs, values, strict=True))
        for node, step in self._steps:
            arguments = [_value(variable, known, rng) for variable in node.inputs]
            if isinstance(step, Reference):
                results = step(rng, *arguments, jitter=jitter)
            else:
                results = step(*arguments) if len(node.outputs) > 1 else [step(*arguments)]
            for output, result in zip(node.outputs, results, strict=True):
                known.setdefault(
                    output, jittered(output, result, rng) if jitter and _rounds(output) else result
                )
        return [_value(output, known, rng) for output in self._outputs]


def _step(node: Apply) -> Any:
    match node.op:
        case OpFromGraph():
            return Reference(*inner_graph(node))
        case IfElse(n_outs=n):
            return lambda test, *both: (both[:n] if test else both[n:])[slice(None) if n > 1 else 0]
        case CheckParameterValue():
            # One invalid parameter fails the whole array, which then says nothing of its elements.
            return lambda logp, *checks: logp if all(checks) else np.full(np.shape(logp), np.nan)
        case Sum() if not node.inputs[0].ndim:
            return lambda x: x  # PyTensor counts on a rewrite to remove it.
        case HasInnerGraph() | Blockwise(core_op=HasInnerGraph()):
            # A loop would compile its body to C.
            with building_graphs():
                return performed(node)
    return performed(node)


def _value(variable: Variable, known: Mapping[Variable, Any], rng: np.random.Generator) -> Any:
    if variable in known:
        return known[variable]
    if isinstance(variable.type, RandomType):
        # A node draws from a copy of its generator, so each needs a new one.
        return np.random.default_rng(rng.integers(2**63))
    return variable.get_value() if isinstance(variable, SharedVariable) else variable.data


def _rounds(variable: Variable) -> bool:
    op = core_op(variable)
    return isinstance(op, _ROUNDING) and not isinstance(op, _EXACT)


def jittered(variable: Variable, value: Any, rng: np.random.Generator) -> Any:
    if "float" not in variable.dtype:
        return value
    # Towards zero, so that a probability that was rounded to 1 comes off it; likewise one at 0,
    # and an overflow.
    limits = np.finfo(variable.dtype)
    shrink = 1 - _JITTER_ULPS * float(limits.eps) * rng.uniform(0.5, 1, np.shape(value))
    return np.asarray(np.minimum(value, limits.max) * shrink + limits.tiny, variable.dtype)


def numbers_computed(graphs: Iterable[Variable], inputs: Iterable[Variable]) -> int:
    """How many intermediate results depend on some inputs. An unknown length counts as one."""
    return sum(prod(filter(None, getattr(v.type, "shape", ()))) for v in dependents(graphs, inputs))
