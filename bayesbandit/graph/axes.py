"""Follow one axis of an array back through the operations that made it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.graph import Apply, Constant, Variable
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesbandit.graph.nodes import core_op, indices_of, static_shape


def source_axes(node: Apply, axis: int) -> dict[int, int] | None:
    """Where an axis of a node's output comes from, or None if the node mixes along it.

    With ``{i: a}``, slice k of the output needs just slice k along axis ``a`` of input ``i``. An
    input that is not listed is the same for all slices.
    """
    op, inputs = node.op, node.inputs
    if _is_looped_over(node, axis):
        return {i: axis for i, given in enumerate(inputs) if not given.type.broadcastable[axis]}
    if isinstance(core_op(node.outputs[0]), Dot):
        return {int(axis == node.outputs[0].ndim - 1): axis}
    match op:
        case SpecifyShape() | ViewOp():
            return {0: axis}
        case DimShuffle():
            return {} if op.new_order[axis] == "x" else {0: op.new_order[axis]}
        case Alloc():
            source = axis - (node.outputs[0].ndim - inputs[0].ndim)
            return {} if source < 0 else {0: source}
        case CAReduce() | Argmax():
            return {0: [a for a in range(inputs[0].ndim) if a not in op.axis][axis]}
        case Join() | CumOp() | SortOp() | ArgSortOp() if op.axis != axis:
            return dict.fromkeys(range(len(inputs)), axis)
        case SearchsortedOp():
            return {1: axis}
        case Subtensor():
            indices = indices_of(node)
            source = [a for a, index in enumerate(indices) if isinstance(index, slice)][axis]
            return {0: source} if indices[source] == slice(None) else None
    return None


def _is_looped_over(node: Apply, axis: int) -> bool:
    op = node.op
    return isinstance(op, Elemwise) or (isinstance(op, Blockwise) and axis < op.batch_ndim(node))


class Picker:
    """Takes element ``index`` along an axis, as early in a plain graph as possible.

    ``(w @ x)[a]`` becomes ``w[a] @ x``. That saves computing the other elements, and it shows
    structure: if a variable is left only as ``w[a]``, element ``a`` depends on no other row of it.
    ``slices[variable, axis]`` stands in for that slice of an input.
    """

    def __init__(self, index: Variable, slices: Mapping[tuple[Variable, int], Variable]) -> None:
        self._index = index
        self._picked = dict(slices)

    def __call__(self, variable: Variable, axis: int) -> Variable:
        if (variable, axis) not in self._picked:
            node = variable.owner
            lifted = self._through(node, axis) if node and node.nout == 1 else None
            self._picked[variable, axis] = self._take(variable, axis) if lifted is None else lifted
        return self._picked[variable, axis]

    def _take(self, variable: Variable, axis: int) -> Variable:
        if isinstance(variable, Constant):
            first = variable.data.take([0], axis)
            if np.all(variable.data == first):
                return pt.constant(first.squeeze(axis))
        if variable.type.broadcastable[axis]:
            return variable.squeeze(axis)
        return variable[(slice(None),) * axis + (self._index,)]

    def _through(self, node: Apply, axis: int) -> Variable | None:
        if _is_looped_over(node, axis):
            return node.op(*(self(variable, axis) for variable in node.inputs))
        if (axes := source_axes(node, axis)) is not None:
            inputs = [self(v, axes[i]) if i in axes else v for i, v in enumerate(node.inputs)]
            return _without_axis(node, axis, axes, inputs)
        if isinstance(node.op, AdvancedSubtensor):
            return self._through_lookup(node, axis)
        if isinstance(node.op, Join) and isinstance(self._index, Constant):
            index = int(self._index.data)
            for part in node.inputs:
                if 0 <= index < (length := static_shape(part)[axis]):
                    return Picker(pt.constant(index), {})(part, axis)
                index -= length
        return None

    def _through_lookup(self, node: Apply, axis: int) -> Variable | None:
        """``table[group]`` is ``table[group[a]]``, and ``p[arange, k]`` is ``p[a][k[a]]``."""
        source, indices = node.inputs[0], indices_of(node)[: len(node.op.idx_list)]
        if any(isinstance(index, slice) or index.dtype == "bool" for index in indices):
            return None
        ndim = max(index.ndim for index in indices)
        if axis >= ndim:
            return None
        picked: list[Variable] = []
        for index in indices:
            is_known = isinstance(index, Constant)
            index = pt.atleast_Nd(np.array(index.data, ndmin=ndim) if is_known else index, n=ndim)
            every = np.arange(static_shape(source)[len(picked)])
            is_full = is_known and index.data.shape[axis] == len(every) > 1
            if is_full and np.array_equal(index.data.ravel(), every):
                source = self(source, len(picked))
            else:
                picked.append(self(index, axis))
        return source[tuple(picked)] if picked else pt.shape_padleft(source, ndim - 1)


def _without_axis(
    node: Apply, axis: int, axes: Mapping[int, int], inputs: Sequence[Variable]
) -> Variable:
    """One slice of the node's output, from inputs that have lost their ``axes``."""
    op, (first, *others) = node.op, inputs

    def renumbered(a: Any) -> Any:
        return a - 1 if axes and a != "x" and a > axes[0] else a

    match op:
        case SpecifyShape():
            return first
        case DimShuffle():
            return first.dimshuffle([*map(renumbered, _except(op.new_order, axis))])
        case CAReduce():
            return op.clone(axis=tuple(map(renumbered, op.axis)))(first)
        case Alloc():
            return pt.alloc(first, *_except(others, axis)) if others[1:] else first
        case Join():
            return pt.join(renumbered(op.axis), *inputs)
        case CumOp():
            return CumOp(renumbered(op.axis), op.mode)(first)
        case Subtensor():
            return first[_except(indices_of(node), axes[0])]
    # This is right for any operation. The cases above give a plainer graph.
    kept = [pt.expand_dims(v, axes[i]) if i in axes else v for i, v in enumerate(inputs)]
    return op(*kept).squeeze(axis)


def _except(items: Sequence[Any], position: int) -> tuple[Any, ...]:
    return (*items[:position], *items[position + 1 :])
