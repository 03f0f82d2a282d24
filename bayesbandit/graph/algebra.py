"""Prove that a plain-form graph is affine, or a monomial. When in doubt, the answer is no."""

from collections.abc import Iterable

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from bayesbandit.graph.nodes import core_op, depends_on

_LINEAR_IN_ALL = (ps.Add, ps.Sub, ps.Neg, Join, MakeVector)
_LINEAR_IN_FIRST = (
    *(ps.TrueDiv, DimShuffle, Sum, Alloc, Reshape, JoinDims, SplitDims, SpecifyShape),
    *(Subtensor, AdvancedSubtensor, Repeat),
)


def is_affine(graph: Variable, inputs: Iterable[Variable]) -> bool:
    varying = set(inputs)
    for node in toposort([graph]):
        positions = {i for i, variable in enumerate(node.inputs) if variable in varying}
        if positions:
            if not _is_linear(node, positions):
                return False
            varying.update(node.outputs)
    return True


def _is_linear(node: Apply, positions: set[int]) -> bool:
    op = core_op(node.outputs[0])
    if isinstance(op, ps.Mul | Dot):
        return len(positions) == 1
    if isinstance(op, ps.Switch):
        return 0 not in positions
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor):
        return positions <= {0, 1}
    if isinstance(op, ps.Cast):
        return node.outputs[0].dtype == "float64"
    if isinstance(op, CumOp):
        return op.mode == "add"
    return isinstance(op, _LINEAR_IN_ALL) or (isinstance(op, _LINEAR_IN_FIRST) and positions == {0})


def exponent(graph: Variable, positive: Variable) -> float | None:
    """``k``, if the scalar graph is ``c * positive**k`` with ``c`` free of that variable."""
    if graph is positive:
        return 1.0
    if not depends_on([graph], [positive]):
        return 0.0
    op, inputs = core_op(graph), graph.owner.inputs
    powers = [k for k in (exponent(part, positive) for part in inputs) if k is not None]
    if len(powers) < len(inputs):
        return None
    match op:
        case ps.Mul():
            return sum(powers)
        case ps.TrueDiv():
            return powers[0] - powers[1]
        case ps.Reciprocal():
            return -powers[0]
        case ps.Sqrt():
            return powers[0] / 2
        case ps.Sqr():
            return powers[0] * 2
        case ps.Pow() if isinstance(inputs[1], pt.TensorConstant):
            return powers[0] * inputs[1].data.item()
        case ps.Sign():
            return 0.0
        case ps.Abs() | ps.Cast() if graph.dtype == "float64":
            return powers[0]
    return powers[0] if isinstance(graph.owner.op, DimShuffle) else None
