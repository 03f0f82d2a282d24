"""Take one element along an axis, as early in the graph as possible.

``(w @ x)[a]`` becomes ``w[a] @ x``. That saves computing the other elements, and it shows
structure: if a variable is left only as ``w[a]``, element ``a`` depends on no other row of it.
"""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from bayesbandit.graph.nodes import static_shape
from bayesbandit.graph.simplify import simplify


class Picker:
    """Picks element ``index``. ``slices[variable, axis]`` stands in for that slice of an input."""

    def __init__(self, index: Variable, slices: Mapping[tuple[Variable, int], Variable]) -> None:
        self._index = index
        self._picked = dict(slices)

    def __call__(self, variable: Variable, axis: int) -> Variable:
        if (variable, axis) not in self._picked:
            lifted = self._through(variable.owner, axis) if variable.owner else None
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
        op, inputs = node.op, node.inputs
        if len(node.outputs) > 1:
            return None
        if isinstance(op, Elemwise) or (isinstance(op, Blockwise) and axis < op.batch_ndim(node)):
            return op(*(self(variable, axis) for variable in inputs))
        if isinstance(getattr(op, "core_op", op), Dot):
            left, right = inputs
            if axis == left.ndim - 2:
                return op(pt.expand_dims(self(left, axis), axis), right).squeeze(axis)
            return op(left, pt.expand_dims(self(right, axis), axis)).squeeze(axis)

        match op:
            case SpecifyShape():
                return self(inputs[0], axis)
            case DimShuffle():
                order = list(op.new_order)
                source = order.pop(axis)
                if source == "x":
                    return inputs[0].dimshuffle(order)
                order = [a if a == "x" else _without(a, source) for a in order]
                return self(inputs[0], source).dimshuffle(order)
            case CAReduce():
                source = [a for a in range(inputs[0].ndim) if a not in op.axis][axis]
                reduced = tuple(_without(a, source) for a in op.axis)
                return op.clone(axis=reduced)(self(inputs[0], source))
            case Alloc():
                value, *shape = inputs
                source = axis - (len(shape) - value.ndim)
                del shape[axis]
                value = self(value, source) if source >= 0 else value
                return pt.alloc(value, *shape) if shape else value
            case Join() if op.axis != axis:
                return pt.join(_without(op.axis, axis), *(self(part, axis) for part in inputs))
            case Join() if isinstance(self._index, Constant):
                index = int(self._index.data)
                for part in inputs:
                    if 0 <= index < (length := static_shape(part)[axis]):
                        return Picker(pt.constant(index), {})(part, axis)
                    index -= length
            case CumOp() if op.axis not in (None, axis):
                return CumOp(_without(op.axis, axis), op.mode)(self(inputs[0], axis))
            case Subtensor():
                indices = list(unflatten_index_variables(inputs[1:], op.idx_list))
                indices += [slice(None)] * (inputs[0].ndim - len(indices))
                source = [a for a, index in enumerate(indices) if isinstance(index, slice)][axis]
                if indices.pop(source) == slice(None):
                    return self(inputs[0], source)[tuple(indices)]
            case AdvancedSubtensor():
                return self._through_lookup(node, axis)
        return None

    def _through_lookup(self, node: Apply, axis: int) -> Variable | None:
        """``table[group]`` is ``table[group[a]]``, and ``p[arange, k]`` is ``p[a][k[a]]``."""
        source = node.inputs[0]
        indices = unflatten_index_variables(node.inputs[1:], node.op.idx_list)
        if any(isinstance(index, slice) or index.dtype == "bool" for index in indices):
            return None
        ndim = max(index.ndim for index in indices)
        if axis >= ndim:
            return None
        picked: list[Variable] = []
        for index in simplify([pt.atleast_Nd(index, n=ndim) for index in indices]):
            every = np.arange(static_shape(source)[len(picked)])
            is_full = isinstance(index, Constant) and index.data.shape[axis] == len(every) > 1
            if is_full and np.array_equal(index.data.ravel(), every):
                source = self(source, len(picked))
            else:
                picked.append(self(index, axis))
        return source[tuple(picked)] if picked else pt.shape_padleft(source, ndim - 1)


def _without(axis: int, removed: int) -> int:
    """The number of ``axis`` once axis ``removed`` has gone."""
    return axis - (axis > removed)
