"""Reason about a plain-form graph without running it.

Whether it is affine or a monomial, what bounds it, and which constraints it puts on its inputs.
When in doubt, it is neither, and has no bounds.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from math import inf, prod

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import All, Any, Dot, Max, Min, Sum
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    IncSubtensor,
)

from bayesbandit.graph.nodes import SELECTING, core_op, dependents, depends_on, static_shape
from bayesbandit.graph.numpy_ops import numpy_function
from bayesbandit.graph.simplify import simplify
from bayesbandit.numerics import TINY

_LINEAR_IN_FIRST = (*SELECTING, JoinDims, SplitDims, Repeat, Sum, ps.TrueDiv)

type Interval = tuple[float, float]

ANYTHING: Interval = (-inf, inf)

_INCREASING = (
    *(ps.Add, ps.Maximum, ps.Minimum, ps.Floor, ps.Ceil, ps.Sign, ps.Sqrt, ps.Log),
    *(ps.Log1p, ps.Expm1, ps.Tanh, ps.ArcTan, ps.Erf, ps.Sigmoid, ps.Softplus, ps.Exp),
)
# Each decreases in the input at this position, and increases in any other.
_DECREASING_IN = {ps.Neg: 0, ps.Erfc: 0, ps.Sub: 1, ps.LT: 0, ps.LE: 0, ps.GT: 1, ps.GE: 1}
# Of a positive number x, each gives x to this power.
_POWERS = {
    ps.Reciprocal: -1,
    ps.Sqrt: 0.5,
    ps.Sqr: 2,
    ps.Sign: 0,
    ps.Abs: 1,
    ps.Cast: 1,
    DimShuffle: 1,
}
_LEAST_VIOLATION = 1e-9


def is_affine(graph: Variable, inputs: Iterable[Variable]) -> bool:
    varying = dependents([graph], inputs)
    return all(_is_linear(node, varying) for node in toposort([graph]))


def _is_linear(node: Apply, varying: set[Variable]) -> bool:
    positions = {i for i, variable in enumerate(node.inputs) if variable in varying}
    match op := core_op(node.outputs[0]):
        case _ if not positions:
            return True
        case ps.Add() | ps.Sub() | ps.Neg() | Join() | MakeVector() | CumOp(mode="add"):
            return True
        case ps.Mul() | Dot():
            return len(positions) == 1
        case ps.Switch():
            return 0 not in positions
        case IncSubtensor() | AdvancedIncSubtensor():
            return positions <= {0, 1}
        case ps.Cast():
            return node.outputs[0].dtype == "float64"
    return isinstance(op, _LINEAR_IN_FIRST) and positions == {0}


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
        case ps.Pow() if isinstance(inputs[1], pt.TensorConstant):
            return powers[0] * inputs[1].data.item()
    is_power = type(op) in _POWERS and graph.dtype == "float64"
    return powers[0] * _POWERS[type(op)] if is_power else None


class Intervals:
    """Bounds on every element of a variable, given those on some inputs. The rest are free."""

    def __init__(self, known: Mapping[Variable, Interval]) -> None:
        self.given = list(known)
        self._known = dict(known)

    @np.errstate(all="ignore")
    def __getitem__(self, variable: Variable) -> Interval:
        if variable not in self._known:
            if isinstance(variable, pt.TensorConstant) and variable.data.size:
                return float(variable.data.min()), float(variable.data.max())
            for node in toposort([variable], blockers=self._known):
                low, high = self._bound(node)
                bound = (float(low), float(high)) if low <= high else ANYTHING
                self._known.update(dict.fromkeys(node.outputs, bound))
        return self._known.get(variable, ANYTHING)

    def _bound(self, node: Apply) -> Interval:
        inputs = node.inputs
        match op := getattr(node.op, "core_op", node.op):
            case Elemwise():
                return _elementwise(node, [self[variable] for variable in inputs])
            case Join() | MakeVector():
                return _hull([self[variable] for variable in inputs])
            case Sum():
                terms = prod(static_shape(inputs[0])) / prod(static_shape(node.outputs[0]))
                return _product(self[inputs[0]], (terms, terms))
            case Dot():
                terms = static_shape(inputs[0])[-1]
                return _product(_product(self[inputs[0]], self[inputs[1]]), (terms, terms))
            case All() | Any() if inputs[0].dtype == "bool":
                return self[inputs[0]]
        return self[inputs[0]] if isinstance(op, (*SELECTING, Max, Min)) else ANYTHING


def drop_settled_switches(outputs: Sequence[Variable], bounds: Intervals) -> list[Variable]:
    """Remove the checks that cannot fail, such as that a sigmoid lies between 0 and 1."""
    settled: dict[Variable, Constant] = {}
    for node in toposort(outputs):
        if isinstance(core_op(node.outputs[0]), ps.Switch):
            condition = node.inputs[0]
            low, high = bounds[condition]
            if low == high and condition.dtype == "bool":
                settled[condition] = pt.constant(np.full(static_shape(condition), bool(low)))
    return simplify(outputs, {variable: variable for variable in bounds.given} | settled)


def _hull(intervals: Sequence[Interval]) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _product(first: Interval, second: Interval) -> Interval:
    corners = [a * b if a and b else 0.0 for a in first for b in second]
    return min(corners), max(corners)


def _reciprocal(low: float, high: float) -> Interval:
    if low >= 0 and high > 0:
        return 1 / high, 1 / low if low else inf
    return (1 / high, 1 / low) if high < 0 else ANYTHING


def _magnitude(low: float, high: float) -> Interval:
    return max(low, -high, 0.0), max(-low, high)


def _elementwise(node: Apply, inputs: list[Interval]) -> Interval:
    op = node.op.scalar_op
    (low, high), (other_low, other_high) = inputs[0], inputs[-1]
    if (falling := _DECREASING_IN.get(type(op))) is not None or isinstance(op, _INCREASING):
        ends = [pair[::-1] if i == falling else pair for i, pair in enumerate(inputs)]
        function = numpy_function(node.op.make_node(*(pt.dvector() for _ in inputs)))
        low, high = function(*np.array(ends))
        return max(low, TINY) if isinstance(op, ps.Exp | ps.Softplus) else low, high
    match op:
        case ps.Mul():
            return reduce(_product, inputs)
        case ps.Reciprocal():
            return _reciprocal(low, high)
        case ps.TrueDiv():
            return _product(inputs[0], _reciprocal(other_low, other_high))
        case ps.Abs():
            return _magnitude(low, high)
        case ps.Sqr():
            return _product(_magnitude(low, high), _magnitude(low, high))
        case ps.Pow() if low >= 0 or (other_low == other_high and other_low % 2 == 0):
            corners = np.power.outer(_magnitude(low, high), inputs[1])
            return corners.min(), corners.max()
        case ps.Clip():
            floor = inputs[1]
            return min(max(low, floor[0]), other_low), max(floor[1], min(high, other_high))
        case ps.Sin() | ps.Cos():
            return -1.0, 1.0
        case ps.Switch():
            return _hull(inputs[1:])
        case ps.Cast() if node.outputs[0].dtype != "bool":
            is_whole = not node.outputs[0].dtype.startswith("float")
            return (np.trunc(low), np.trunc(high)) if is_whole else (low, high)
        case ps.AND() | ps.OR() if node.outputs[0].dtype == "bool":
            combine = min if isinstance(op, ps.AND) else max
            return combine(low, other_low) > 0, combine(high, other_high) > 0
    return (0.0, 1.0) if node.outputs[0].dtype == "bool" else ANYTHING


def violation(logp: Variable) -> Variable:
    """Zero where the scalar ``logp`` is finite, and otherwise smaller the nearer that is.

    Only the zero has to be exact. The rest guides a search, and may be rough.
    """
    distance = pt.constant(_LEAST_VIOLATION, dtype="float64")
    for node in toposort([logp]):
        match core_op(node.outputs[0]), node.inputs:
            case ps.Switch(), [condition, first, _] if _is_impossible(first):
                distance += _distance(condition, False).sum()
            case ps.Switch(), [condition, _, second] if _is_impossible(second):
                distance += _distance(condition, True).sum()
            case ps.Log(), [condition] if condition.dtype == "bool":
                distance += _distance(condition, True).sum()
    return simplify([pt.switch(logp > -inf, 0.0, distance)])[0]


def _is_impossible(logp: Variable) -> bool:
    return getattr(logp, "unique_value", None) == -inf


def _distance(condition: Variable, wanted: bool) -> Variable:
    inputs = condition.owner.inputs if condition.owner else []
    match op := core_op(condition):
        case ps.LT() | ps.LE() | ps.GT() | ps.GE():
            gap = pt.abs(inputs[0] - inputs[1]).astype("float64")
            return pt.switch(pt.eq(condition, int(wanted)), 0.0, gap)
        case ps.AND() | ps.OR():
            combine = pt.add if isinstance(op, ps.AND) == wanted else pt.minimum
            return combine(*(_distance(part, wanted) for part in inputs))
        case ps.Invert():
            return _distance(inputs[0], not wanted)
        case DimShuffle():
            return op(_distance(inputs[0], wanted))
        case All() if wanted:
            return _distance(inputs[0], True).sum(axis=op.axis)
    return pt.neq(condition, int(wanted)).astype("float64")
