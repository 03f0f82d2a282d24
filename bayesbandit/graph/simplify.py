"""Bring a graph into the plain form that the other tools expect.

In plain form there are no inner graphs, views or shape queries, constant branches are folded in
double precision, and a failed parameter check gives -inf in the elements that it concerns. A
variable is then an ancestor of another only if its *value* matters, so structure can be read off.
An operation that cannot take a batch is written in terms of those that can.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, singledispatch
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.continuous import InterpolatedRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.dist_math import SplineWrapper
from pymc.distributions.multivariate import CARRV, LKJCorrRV, StickBreakingWeightsRV
from pymc.distributions.timeseries import AutoRegressiveRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.utils import CheckParameterValue
from pytensor import sparse
from pytensor.compile import ViewOp
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, MakeVector
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.special import LogSumExp
from pytensor.tensor.subtensor import AdvancedIncSubtensor, unflatten_index_variables
from scipy import linalg

from bayesbandit.errors import ModelError
from bayesbandit.graph.axes import Picker
from bayesbandit.graph.nodes import Reference, inner_graph, positions_in, static_shape
from bayesbandit.graph.numpy_ops import numpy_function
from bayesbandit.graph.pymc_internals import LKJCholeskyCovRV

# About a tenth of a second of draws, which is also as many as are held at once.
_MOST_TRIES = 1_000_000
# A matrix of this many numbers takes 200 MB.
_LARGEST_MATRIX = 25_000_000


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
    if (rewritten := batchable(node.op, node, *inputs)) is not None:
        return simplify(rewritten, {v: v for v in inputs if not isinstance(v, Constant)})
    match op := node.op:
        case OpFromGraph():
            stand_ins, inlined = inner_graph(node)
            return simplify(inlined, dict(zip(stand_ins, inputs, strict=True)))
        case CheckParameterValue(can_be_replaced_by_ninf=True):
            return [_checked(*inputs)]
        case ViewOp() | CheckAndRaise():
            return inputs[:1]
        case SpecifyShape() | Alloc() if None not in (shape := inputs[0].type.shape):
            if isinstance(op, SpecifyShape) or shape == node.outputs[0].type.shape:
                return inputs[:1]
        case Shape() | Shape_i():
            lengths = np.array(static_shape(inputs[0]), dtype="int64")
            return [pt.constant(lengths[getattr(op, "i", ...)])]
        case Elemwise() if (branch := _only_branch(op, inputs)) is not None:
            shape = np.broadcast_shapes(*map(static_shape, inputs))
            branch = branch.astype(node.outputs[0].dtype.replace("float32", "float64"))
            return simplify([broadcast(branch, shape)], {i: i for i in inputs})
        case Elemwise(scalar_op=ps.Cast()) if node.outputs[0].dtype.startswith("float"):
            double = inputs[0].astype("float64")
            return inputs if double is inputs[0] else _folded(double.owner)
        case Elemwise() if node.outputs[0].dtype.startswith("float"):
            inputs = [_in_double_precision(variable) for variable in inputs]
        case RandomVariable() if op.dtype.startswith("float"):
            reals = slice(2, -1 if isinstance(op, StickBreakingWeightsRV) else None)
            inputs[reals] = map(_in_double_precision, inputs[reals])
        case MakeVector():
            op = MakeVector(ps.upcast(op.dtype, *(variable.dtype for variable in inputs)))
        case HasInnerGraph():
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
    match op.scalar_op, inputs:
        case ps.Second() | ps.Identity(), [*_, last]:
            return last
        case ps.Switch(), [Constant(data=test), first, second]:
            return first if test.all() else None if test.any() else second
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


@singledispatch
def batchable(op: Op, node: Apply, *inputs: Variable) -> list[Variable] | None:
    """The node's outputs for other inputs, or None if its operation needs no stand-in."""
    return None


@batchable.register
def _(op: IfElse, node: Apply, *inputs: Variable) -> list[Variable]:
    """Each member of a batch may take its own branch, so both are worked out."""
    test, first, second = inputs[0], inputs[1 : 1 + op.n_outs], inputs[1 + op.n_outs :]
    if isinstance(test, Constant):
        return list(first if test.data else second)
    return [pt.switch(test, *pair) for pair in zip(first, second, strict=True)]


@batchable.register
def _(op: AdvancedIncSubtensor, node: Apply, *inputs: Variable) -> list[Variable] | None:
    """Of the values set at one place the last stays, yet PyTensor gives each a gradient."""
    if not op.set_instead_of_inc:
        return None
    old, new, *flat_indices = inputs
    places = positions_in(old).data
    if all(isinstance(index, Constant) for index in flat_indices):
        written = places[unflatten_index_variables([i.data for i in flat_indices], op.idx_list)]
        if len(np.unique(written)) == written.size:
            return None
    if old.dtype == "int64" and isinstance(old, Constant) and isinstance(new, Constant):
        return None
    sources = op(places, places.size + positions_in(new).data, *flat_indices)
    return [pt.concatenate([old.ravel(), new.ravel().astype(old.dtype)])[sources]]


@batchable.register
def _(op: LogSumExp, node: Apply, *inputs: Variable) -> list[Variable] | None:
    """A mixture's few parts are never stacked. Nor does each rewrite guard their sum again."""
    [x], axes = inputs, op.axis
    if len(axes) != 1 or not 0 < (length := static_shape(x)[axes[0]]) <= 4:
        return None
    total, *others = (Picker(pt.constant(i), {})(x, axes[0]) for i in range(length))
    for part in others:
        # At a tie each gives its whole gradient to its first input, so those must differ.
        high, low = pt.maximum(total, part), pt.minimum(part, total)
        total = pt.switch(pt.isinf(high), high, high + pt.softplus(low - high))
    return [total]


@batchable.register
def _(op: LKJCorrRV, node: Apply, *inputs: Variable) -> list[Variable]:
    return _correlation_factor(inputs[0], inputs[-1].squeeze(), static_shape(node.outputs[-1]))


@batchable.register
def _(op: LKJCholeskyCovRV, node: Apply, *inputs: Variable) -> list[Variable]:
    rng, n, eta, deviations = inputs
    n = n.data.item()
    rng, factor = _correlation_factor(
        rng, eta.squeeze(), (*static_shape(node.outputs[-1])[:-1], n, n)
    )
    return [rng, (deviations[..., None] * factor)[..., *np.tril_indices(n)]]


def _correlation_factor(rng: Variable, eta: Variable, shape: tuple[int, ...]) -> list[Variable]:
    """Row i is i standard normals and then a χ with 2η + n - 1 - i degrees, scaled to length 1."""
    n = shape[-1]
    rng, below = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
    degrees = 2 * eta + np.arange(n - 1.0, -1, -1)
    rng, squares = pt.random.gamma(
        degrees / 2, scale=2.0, size=shape[:-1], rng=rng, return_next_rng=True
    )
    rows = below * np.tri(n, k=-1) + pt.sqrt(squares)[..., None] * np.eye(n)
    return [rng, rows / pt.sqrt((rows**2).sum(axis=-1, keepdims=True))]


@batchable.register
def _(op: CARRV, node: Apply, *inputs: Variable) -> list[Variable]:
    """PyMC's own draws have the square of the covariance that its density has."""
    rng, _, mean, links, alpha, tau, _ = inputs
    links, shape = pt.squeeze(dense(links)).astype("float64"), static_shape(node.outputs[-1])
    factor = pt.linalg.cholesky(links.sum(axis=0) * np.eye(shape[-1]) - alpha.squeeze() * links)
    rng, standard = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
    deviations = pt.linalg.solve_triangular(factor.T, standard, lower=False, b_ndim=1)
    return [rng, mean + deviations / pt.sqrt(tau.squeeze().astype("float64"))]


@batchable.register
def _(op: AutoRegressiveRV, node: Apply, *inputs: Variable) -> list[Variable] | None:
    """With known coefficients, PyMC's loop is a fixed matrix times the start and the shocks."""
    rhos, sigma, start, _, rng = inputs
    *batch, n = static_shape(node.outputs[-1])
    if not isinstance(rhos, Constant) or prod(rhos.data.shape[:-1]) * n**2 > _LARGEST_MATRIX:
        return None
    order, rhos = op.ar_order, rhos.data.astype(float)
    lags = sum(rhos[..., -1 - k, None, None] * np.eye(n, k=k - order) for k in range(order))
    lags = lags * (np.arange(n) >= order)[:, None]
    response = linalg.solve_triangular(np.eye(n) - lags, np.eye(n), lower=True)
    drift, size = rhos[..., :1] * op.constant_term, (*batch, n - order)
    rng, shocks = pt.random.normal(
        drift, sigma[..., None], size=size, rng=rng, return_next_rng=True
    )
    return [rng, pt.matvec(response, pt.concatenate([start, shocks], axis=-1))]


@batchable.register
def _(op: InterpolatedRV, node: Apply, *inputs: Variable) -> list[Variable]:
    """The density is linear on each piece, so its quantile function is a quadratic's root."""
    points, density, mass = (np.ravel(given.data).astype(float) for given in inputs[2:])
    rng, level = pt.random.uniform(
        size=static_shape(node.outputs[-1]), rng=inputs[0], return_next_rng=True
    )
    start, height, slope, below = _on_piece(
        level, mass, [points, density, np.diff(density) / np.diff(points), mass]
    )
    rest = level - below
    return [rng, start + 2 * rest / (height + pt.sqrt(pt.abs(height**2 + 2 * slope * rest)))]


@batchable.register
def _(op: SplineWrapper, node: Apply, *inputs: Variable) -> list[Variable] | None:
    """Only for an interpolated density: straight between its knots, and zero beyond them."""
    [x], knots, heights = inputs, op.spline.get_knots(), op.spline.get_coeffs()
    if len(heights) != len(knots) or op.spline.ext != 1:
        return None
    start, height, slope = _on_piece(x, knots, [knots, heights, np.diff(heights) / np.diff(knots)])
    return [pt.switch((x < knots[0]) | (x > knots[-1]), 0.0, height + slope * (x - start))]


def _on_piece(x: Variable, knots: np.ndarray, tables: list[np.ndarray]) -> list[Variable]:
    """Each table's entry for the piece between knots that ``x`` lies in."""
    piece = (x[..., None] >= knots[1:-1]).sum(axis=-1)
    return [pt.constant(table)[piece] for table in tables]


@batchable.register(sparse.math.Dot)
@batchable.register(sparse.math.StructuredDot)
def _(op: Op, node: Apply, *inputs: Variable) -> list[Variable]:
    return [pt.dot(*map(dense, inputs))]


def dense(variable: Variable) -> Variable:
    is_sparse = isinstance(variable, sparse.variable.SparseConstant)
    return pt.constant(variable.data.toarray()) if is_sparse else variable


@batchable.register
def _(op: TruncatedRV, node: Apply, *inputs: Variable) -> list[Variable] | None:
    base = op.base_rv_op
    if (
        not is_drawn_by_rejection(op)
        or isinstance(base, CustomSymbolicDistRV)
        or any(base.ndims_params)
    ):
        return None
    return RejectionRV(base, dtype=node.outputs[0].dtype).make_node(*inputs).outputs[::-1]


def is_drawn_by_rejection(op: Op) -> bool:
    return isinstance(op, TruncatedRV) and any(
        isinstance(node.op, Scan) for node in op.fgraph.apply_nodes
    )


class RejectionRV(RandomVariable):
    """Takes the parameters of ``base``, and then the lower and upper limits.

    PyMC would reject in a Scan, which cannot be vectorised, and one draw at a time is a hundred
    times slower.
    """

    __props__ = (*RandomVariable.__props__, "base")

    def __init__(self, base: Op, **properties: Any) -> None:
        self.base = base
        signature = ",".join(["()"] * (len(base.ndims_params) + 2)) + "->()"
        super().__init__(**{"name": "truncated", "signature": signature} | properties)

    @cached_property
    def _draw(self) -> Callable[..., np.ndarray]:
        """One draw of the base for each element of its parameters, which are vectors."""
        if isinstance(self.base, RandomVariable):
            return lambda rng, size, *parameters: self.base.rng_fn(rng, *parameters, (size,))
        inputs = [pt.dvector() for _ in self.base.ndims_params]
        reference = Reference(inputs, [self.base.rv_op(*inputs)])
        return lambda rng, size, *parameters: reference(rng, *np.array(parameters, float))[0]

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        *given, size = arguments
        shape = np.broadcast_shapes(size or (), *map(np.shape, given))
        *parameters, lower, upper = (np.broadcast_to(value, shape).ravel() for value in given)
        draws, waiting, tries = np.empty(len(lower)), np.arange(len(lower)), 1
        in_vain = 0
        while len(waiting):
            if in_vain > _MOST_TRIES:
                raise ModelError(
                    "A truncated distribution keeps too little of its mass to be drawn. "
                    "Widen its limits."
                )
            batch = (max(min(tries, _MOST_TRIES // len(waiting)), 1), len(waiting))
            tried = self._draw(
                rng, prod(batch), *(np.tile(p[waiting], batch[0]) for p in parameters)
            ).reshape(batch)
            fits = (lower[waiting] <= tried) & (tried <= upper[waiting])
            draws[waiting] = tried[fits.argmax(axis=0), np.arange(len(waiting))]
            waiting, tries = waiting[~fits.any(axis=0)], tries + batch[0]
            in_vain = 0 if fits.any() else in_vain + fits.size
        return draws.reshape(shape)
