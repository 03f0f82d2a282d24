"""How far a point is from satisfying the hard constraints in a log density."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All

from bayesbandit.graph.nodes import core_op
from bayesbandit.graph.simplify import simplify

_LEAST_VIOLATION = 1e-9


def violation(logp: Variable) -> Variable:
    """Zero where the scalar ``logp`` is finite, and otherwise smaller the nearer that is.

    Only the zero has to be exact. The rest guides a search, and may be rough.
    """
    distance = pt.constant(_LEAST_VIOLATION, dtype="float64")
    for variable in ancestors([logp]):
        op = core_op(variable)
        if isinstance(op, ps.Switch):
            condition, *branches = variable.owner.inputs
            for branch, wanted in zip(branches, (False, True), strict=True):
                if getattr(branch, "unique_value", None) == -np.inf:
                    distance += _distance(condition, wanted).sum()
        elif isinstance(op, ps.Log) and variable.owner.inputs[0].dtype == "bool":
            distance += _distance(variable.owner.inputs[0], True).sum()
    return simplify([pt.switch(logp > -np.inf, 0.0, distance)])[0]


def _distance(condition: Variable, wanted: bool) -> Variable:
    op, inputs = core_op(condition), condition.owner.inputs if condition.owner else []
    if isinstance(op, ps.LT | ps.LE | ps.GT | ps.GE):
        gap = pt.abs(inputs[0] - inputs[1]).astype("float64")
        return pt.switch(pt.eq(condition, int(wanted)), 0.0, gap)
    if isinstance(op, ps.AND | ps.OR):
        combine = pt.add if isinstance(op, ps.AND) == wanted else pt.minimum
        return combine(*(_distance(part, wanted) for part in inputs))
    if isinstance(op, ps.Invert):
        return _distance(inputs[0], not wanted)
    if inputs and isinstance(condition.owner.op, DimShuffle):
        return condition.owner.op(_distance(inputs[0], wanted))
    if inputs and isinstance(condition.owner.op, All) and wanted:
        return _distance(inputs[0], True).sum(axis=condition.owner.op.axis)
    return pt.neq(condition, int(wanted)).astype("float64")
