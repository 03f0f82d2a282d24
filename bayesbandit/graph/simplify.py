"""Bring a graph into the plain form that the other tools expect.

In plain form there are no inner graphs, views or shape queries, constant branches are folded in
double precision, and a failed parameter check gives -inf in the elements that it concerns. A
variable is then an ancestor of another only if its *value* matters, so structure can be read off.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.multivariate import StickBreakingWeightsRV
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import ViewOp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, MakeVector
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from bayesbandit.graph.batchable import batchable
from bayesbandit.graph.nodes import inner_graph, static_shape
from bayesbandit.graph.numpy_ops import numpy_function
from bayesbandit.graph.rejection import RejectionRV, is_drawn_by_rejection


def simplify(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable] | None = None
) -> list[Variable]:
    """Rebuild ``outputs`` in plain form, with ``replacements`` put in."""
    rebuilt = dict(replacements or {})
    for node in toposort(outputs, blockers=list(rebuilt)):
        inputs = [rebuilt.get(variable, variable) for variable in node.inputs]
        for old, new in zip(node.outputs, _rebuild(node, inputs), strict=True):
            rebuilt.setdefault(old, new)
    return [rebuilt.get(output, output) for output in outputs]


def _rebuild(node: Apply, inputs: list[Variable]) -> list[Variable]:
    op = node.op
    if is_drawn_by_rejection(op) and RejectionRV.suits(op.base_rv_op):
        return (
            RejectionRV(op.base_rv_op, dtype=node.outputs[0].dtype).make_node(*inputs).outputs[::-1]
        )
    if (rewritten := batchable(op, lambda: static_shape(node.outputs[-1]), *inputs)) is not None:
        return simplify(rewritten, {v: v for v in inputs if not isinstance(v, Constant)})
    if isinstance(op, OpFromGraph):
        stand_ins, inlined = inner_graph(node)
        return simplify(inlined, dict(zip(stand_ins, inputs, strict=True)))
    if isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf:
        return [_checked(*inputs)]
    if isinstance(op, ViewOp | CheckAndRaise):
        return inputs[:1]
    if (
        isinstance(op, SpecifyShape | Alloc)
        and None not in (shape := inputs[0].type.shape)
        and (isinstance(op, SpecifyShape) or shape == node.outputs[0].type.shape)
    ):
        return inputs[:1]
    if isinstance(op, Shape | Shape_i):
        lengths = np.array(static_shape(inputs[0]), dtype="int64")
        return [pt.constant(lengths[op.i] if isinstance(op, Shape_i) else lengths)]
    if isinstance(op, Elemwise):
        if (branch := _only_branch(op, inputs)) is not None:
            shape = np.broadcast_shapes(*map(static_shape, inputs))
            branch = branch.astype(node.outputs[0].dtype.replace("float32", "float64"))
            return simplify([broadcast(branch, shape)], {i: i for i in inputs})
        if node.outputs[0].dtype.startswith("float"):
            if isinstance(op.scalar_op, ps.Cast):
                double = inputs[0].astype("float64")
                return inputs if double is inputs[0] else _folded(double.owner)
            inputs = [_in_double_precision(variable) for variable in inputs]
    elif isinstance(op, RandomVariable) and op.dtype.startswith("float"):
        reals = slice(2, -1 if isinstance(op, StickBreakingWeightsRV) else None)
        inputs[reals] = map(_in_double_precision, inputs[reals])
    elif isinstance(op, MakeVector):
        op = MakeVector(ps.upcast(op.dtype, *(variable.dtype for variable in inputs)))
    elif isinstance(op, HasInnerGraph):
        inputs = [_typed_like(old, new) for old, new in zip(node.inputs, inputs, strict=True)]
    return _folded(op.make_node(*inputs))


def _folded(node: Apply) -> list[Variable]:
    if not all(isinstance(variable, Constant) for variable in node.inputs):
        return node.outputs
    with np.errstate(all="ignore"):
        values = numpy_function(node)(*(variable.data for variable in node.inputs))
    return [
        pt.constant(np.array(value, dtype=output.dtype))
        if isinstance(output.type, pt.type.DenseTensorType)
        else output.type.make_constant(value)
        for output, value in zip(node.outputs, values if node.nout > 1 else [values], strict=True)
    ]


def _only_branch(op: Elemwise, inputs: list[Variable]) -> Variable | None:
    """The one input that an operation passes on, where the others give at most a shape."""
    if isinstance(op.scalar_op, ps.Second | ps.Identity):
        return inputs[-1]
    if isinstance(op.scalar_op, ps.Switch) and isinstance(inputs[0], Constant):
        if inputs[0].data.all():
            return inputs[1]
        if not inputs[0].data.any():
            return inputs[2]
    return None


def broadcast(variable: Variable, shape: tuple[int, ...]) -> Variable:
    return variable if static_shape(variable) == shape else pt.alloc(variable, *shape)


def _in_double_precision(variable: Variable) -> Variable:
    # PyTensor stores the literal 50 as int8, and would compute 1 / 50 in single precision.
    if isinstance(variable, Constant) and variable.dtype != "bool":
        return pt.constant(variable.data.astype("float64"))
    return variable


def _typed_like(old: Variable, new: Variable) -> Variable:
    if isinstance(old, pt.TensorVariable):
        return old.type.filter_variable(new.astype(old.dtype))
    return new


def _checked(logp: Variable, *checks: Variable) -> Variable:
    """PyMC checks a whole vector at once, which would tie every arm to every other."""
    shape = static_shape(logp)
    known = {variable: variable for variable in [logp, *checks]}
    for condition in (part for check in checks for part in conditions_of(check)):
        known[condition] = condition
        if condition.ndim > logp.ndim:
            condition = condition.all(axis=tuple(range(logp.ndim, condition.ndim)))
        lengths = zip(reversed(static_shape(condition)), reversed(shape), strict=False)
        if any(length not in (1, wanted) for length, wanted in lengths):
            condition = condition.all()
        logp = pt.switch(condition, logp, -np.inf)
    return simplify([logp], known)[0]


def conditions_of(check: Variable) -> Iterator[Variable]:
    op = check.owner and check.owner.op
    if isinstance(op, MakeVector | pt.basic.ScalarFromTensor) or (
        isinstance(op, All) and check.ndim == 0
    ):
        for part in check.owner.inputs:
            yield from conditions_of(part)
    else:
        yield pt.as_tensor(check)
