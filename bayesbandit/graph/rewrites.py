"""Graph rewrites that matter when whole arrays are evaluated, one operation at a time."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, FunctionGraph, Variable, node_rewriter
from pytensor.graph.rewriting.basic import EquilibriumGraphRewriter
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.rewriting.subtensor import local_blockwise_inc_subtensor
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from bayesbandit.graph.nodes import core_op


def _negated(variable: Variable) -> Variable | None:
    """``x``, if the variable is ``-x``."""
    node = variable.owner
    match core_op(variable):
        case ps.Neg():
            return node.inputs[0]
        case ps.Mul() if getattr(node.inputs[0], "unique_value", None) == -1:
            return node.inputs[1] if len(node.inputs) == 2 else None
    return None


@node_rewriter([pt.switch])
def _share_branches(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """``switch(c, f(a), f(b))`` is ``f(switch(c, a, b))``, at half the cost: a logit's logp."""
    condition, first, second = node.inputs
    if first.type != second.type or first.dtype != "float64":
        return None
    if _negated(first) is second:
        return [second * pt.switch(condition, -1.0, 1.0)]
    if _negated(second) is first:
        return [first * pt.switch(condition, 1.0, -1.0)]
    if (a := _negated(first)) is not None and (b := _negated(second)) is not None:
        return [-pt.switch(condition, a, b)]
    if not (first.owner and second.owner and first.owner.op == second.owner.op):
        return None
    if isinstance(first.owner.op, Elemwise) and len(first.owner.inputs) == 1:
        return [first.owner.op(pt.switch(condition, *first.owner.inputs, *second.owner.inputs))]
    return None


@node_rewriter([pt.switch])
def _indicator(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A choice between 0 and 1 is a cast, which has no branch to mispredict: a Bernoulli draw."""
    condition, *branches = node.inputs
    values = [getattr(branch, "unique_value", None) for branch in branches]
    [output] = node.outputs
    if condition.dtype != "bool" or condition.type.shape != output.type.shape:
        return None
    if values not in ([0, 1], [1, 0]):
        return None
    return [(condition if values[0] else ~condition).astype(output.dtype)]


@node_rewriter([pt.log1mexp])
def _survival(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """PyMC writes a log survival function as the complement of its guarded complement."""

    def complement(variable: Variable) -> Variable | None:
        if isinstance(op := core_op(variable), ps.Log1mexp):
            return variable.owner.inputs[0]
        if isinstance(op, ps.Switch):
            condition, *branches = variable.owner.inputs
            found = [pt.log1mexp(b) if b.owner is None else complement(b) for b in branches]
            return None if None in found else pt.switch(condition, *found)
        return None

    result = complement(node.inputs[0])
    return [result] if result is not None and result.type == node.outputs[0].type else None


@node_rewriter([Blockwise])
def _gather(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Index by a batched index in one step. PyTensor would loop over the batch."""
    op = node.op.core_op
    if not isinstance(op, Subtensor | AdvancedSubtensor):
        return None
    source, *flat_indices = node.inputs
    n_batch = node.op.batch_ndim(node)
    indices = unflatten_index_variables(flat_indices, op.idx_list)
    arrays = {axis: i for axis, i in enumerate(indices) if not isinstance(i, slice)}
    slices = [index for index in indices if isinstance(index, slice)]
    if any(s != slice(None) for s in slices) or any(a.dtype == "bool" for a in arrays.values()):
        return None

    ndim = max(array.ndim for array in arrays.values())
    selectors = [
        pt.arange(source.shape[axis]).dimshuffle([0 if i == axis else "x" for i in range(ndim)])
        if not source.type.broadcastable[axis]
        else np.zeros((1,) * ndim, dtype="int64")
        for axis in range(n_batch)
    ]
    selectors += [
        pt.expand_dims(array, tuple(range(n_batch, n_batch + ndim - array.ndim)))
        for array in arrays.values()
    ]
    axes = list(arrays)
    source = pt.moveaxis(source, [n_batch + a for a in axes], range(n_batch, n_batch + len(axes)))
    gathered = source[tuple(selectors)]
    # NumPy leaves the axes of adjacent indices in place, and puts the others first.
    if axes[-1] - axes[0] == len(axes) - 1:
        made = np.arange(n_batch, ndim)
        gathered = pt.moveaxis(gathered, made.tolist(), (made + axes[0]).tolist())
    return [gathered]


@node_rewriter([Blockwise])
def _outer_matmul(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Every row's features times every particle's weights is a single matrix product."""
    if not isinstance(node.op.core_op, Dot) or node.op.batch_ndim(node) != 2:
        return None
    left, right = node.inputs
    if left.type.broadcastable[2] and right.type.broadcastable[3]:
        for rows, particles in [(left[:, :, 0], right[..., 0]), (right[..., 0], left[:, :, 0])]:
            if rows.type.broadcastable[1] and particles.type.broadcastable[0]:
                return [(rows[:, 0] @ particles[0].T)[:, :, None, None]]
    elif left.type.broadcastable[:2] == (True, False) and right.type.broadcastable[:2] == (
        False,
        True,
    ):
        product = pt.tensordot(right[:, 0], left[0], ([1], [2])).transpose(0, 2, 3, 1)
        return [pt.specify_shape(product, node.outputs[0].type.shape)]
    return None


@node_rewriter([Blockwise])
def _sum_products(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Compiled code would call BLAS once for each row's tiny inner product."""
    if not isinstance(node.op.core_op, Dot) or not all(node.outputs[0].type.broadcastable[-2:]):
        return None
    left, right = node.inputs
    return [(left[..., 0, :] * right[..., 0]).sum(axis=-1)[..., None, None]]


export_rewrites = EquilibriumGraphRewriter([_gather, _sum_products], max_use_ratio=10)
switch_rewrites = EquilibriumGraphRewriter([_share_branches, _indicator], max_use_ratio=10)
# It is finite further out than PyMC's own form, so what is checked against PyMC goes without it.
survival_rewrites = EquilibriumGraphRewriter([_survival], max_use_ratio=10)
batch_rewrites = EquilibriumGraphRewriter(
    [_gather, _outer_matmul, local_blockwise_inc_subtensor], max_use_ratio=10
)
