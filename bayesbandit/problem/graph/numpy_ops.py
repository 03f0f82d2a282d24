"""A NumPy function for each PyTensor operation.

Our graphs run over hundreds of particles at once, where NumPy's vectorised ``exp`` and ``log``
beat a compiled scalar loop and nothing has to be compiled. Operations without an entry here run
through their own ``perform``, so any graph works, black-box ones included.
"""

import pkgutil
from collections.abc import Callable
from functools import partial, reduce, singledispatch
from operator import itemgetter
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Constant, Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocDiag, AllocEmpty, Join, MakeVector, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from bayesbandit.compiling import kernel

type Function = Callable[..., Any]


def numpy_function(node: Apply) -> Function:
    """Take the node's input values; return its output, or a list if it has several."""
    return _convert(node.op, node)


def is_vectorised(node: Apply) -> bool:
    """False for the elementwise operations that PyTensor can only loop over in Python."""
    return not isinstance(node.op, Elemwise) or _scalar_function(node) is not None


@singledispatch
def _convert(op: Op, node: Apply) -> Function:
    return _performed(node)


def _performed(node: Apply) -> Function:
    storage: dict[Any, list[Any]] = {v: [None] for v in [*node.inputs, *node.outputs]}
    thunk = node.op.make_thunk(node, storage, {v: [True] for v in storage}, [], impl="py")
    is_stateless = type(node.op).make_thunk is Op.make_thunk

    def perform(*values: Any) -> Any:
        arrays = [np.asarray(v) if isinstance(v, np.generic) else v for v in values]
        if is_stateless:
            cells: list[list[Any]] = [[None] for _ in node.outputs]
            node.op.perform(node, arrays, cells)
        else:
            cells = [storage[output] for output in node.outputs]
            for cell in cells:
                cell[0] = None
            for variable, value in zip(node.inputs, arrays, strict=True):
                storage[variable][0] = value
            thunk()
        return cells[0][0] if len(cells) == 1 else [cell[0] for cell in cells]

    return perform


def _switch(condition: Any, if_true: Any, if_false: Any) -> Any:
    # Most switches guard a support, and take the same branch everywhere.
    held = np.count_nonzero(condition)
    if held in (0, condition.size):
        branch = if_true if held else if_false
        if branch.shape == np.broadcast(condition, if_true, if_false).shape:
            return branch
    return np.where(condition, if_true, if_false)


def _sigmoid(x: Any) -> Any:
    # Several times faster than SciPy's expit, which is not vectorised.
    return 1.0 / (1.0 + np.exp(-x))


def _softplus(x: Any) -> Any:
    if x.max(initial=0.0) < 700.0:
        return np.log1p(np.exp(x))
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


def _log1mexp(x: Any) -> Any:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


_SCALAR_FUNCTIONS: dict[type, Function] = {
    ps.Switch: _switch,
    ps.Sigmoid: _sigmoid,
    ps.Softplus: _softplus,
    ps.Log1mexp: _log1mexp,
    ps.Second: lambda shaped, value: np.broadcast_to(value, np.broadcast(shaped, value).shape),
    ps.Identity: lambda x: x,
    ps.Reciprocal: np.reciprocal,
    ps.Clip: np.clip,
}


def _with_batch_innermost(ufunc: np.ufunc, shape: tuple[int | None, ...]) -> Function:
    """NumPy is slow over a short last axis, so the result is laid out with the batch there."""
    if None not in shape or shape[-1] in (None, 1):
        return ufunc
    order = sorted(range(len(shape)), key=lambda axis: shape[axis] is None)
    back = np.argsort(order).tolist()
    return lambda a, b: ufunc(a.transpose(order), b.transpose(order), order="C").transpose(back)


def _scalar_function(node: Apply) -> Function | None:
    scalar_op = node.op.scalar_op
    if isinstance(scalar_op, ps.Cast):
        return partial(np.asarray, dtype=node.outputs[0].dtype)
    if type(scalar_op) in _SCALAR_FUNCTIONS:
        return _SCALAR_FUNCTIONS[type(scalar_op)]
    if getattr(scalar_op, "nfunc_spec", None) is None:
        return None
    name, arity, _ = scalar_op.nfunc_spec
    ufunc = pkgutil.resolve_name(name if "." in name else f"numpy.{name}")
    if arity == 2 and isinstance(ufunc, np.ufunc):
        ufunc = _with_batch_innermost(ufunc, node.outputs[0].type.shape)
    if len(node.inputs) == arity:
        return ufunc
    # Combine the small operands first, so that few passes are made over the large ones.
    order = np.argsort([-sum(x.type.broadcastable) for x in node.inputs], kind="stable").tolist()
    return lambda *values: reduce(ufunc, [values[position] for position in order])


@_convert.register
def _(op: Elemwise, node: Apply) -> Function:
    function = _scalar_function(node)
    if function is None:
        return _performed(node)
    dtype = node.outputs[0].dtype
    first = int(isinstance(op.scalar_op, ps.Switch | ps.Second))
    if dtype == "bool" or all(x.dtype == dtype for x in node.inputs[first:]):
        return function
    return lambda *values: function(
        *values[:first], *[np.asarray(value, dtype) for value in values[first:]]
    )


@_convert.register
def _(op: DimShuffle, node: Apply) -> Function:
    order = (*op.drop, *op.shuffle)
    index = (0,) * len(op.drop) + tuple(None if a == "x" else slice(None) for a in op.new_order)
    if order == tuple(sorted(order)):
        return itemgetter(index)
    return lambda x: x.transpose(order)[index]


@_convert.register
def _(op: Dot, node: Apply) -> Function:
    return np.matmul


@_convert.register
def _(op: Reshape, node: Apply) -> Function:
    return lambda x, shape: x.reshape(shape)


@_convert.register
def _(op: MakeVector, node: Apply) -> Function:
    return lambda *elements: np.array(elements, op.dtype)


@_convert.register
def _(op: CAReduce, node: Apply) -> Function:
    if type(op.scalar_op) not in (ps.Add, ps.Mul, ps.AND, ps.OR):
        return _performed(node)
    ufunc = getattr(np, op.scalar_op.nfunc_spec[0])
    axis = op.axis if node.inputs[0].ndim else None
    return partial(ufunc.reduce, axis=axis, dtype=node.outputs[0].dtype)


@_convert.register(Subtensor)
@_convert.register(AdvancedSubtensor)
def _(op: Subtensor, node: Apply) -> Function:
    if all(isinstance(index, Constant) for index in node.inputs[1:]):
        fixed = unflatten_index_variables([index.data for index in node.inputs[1:]], op.idx_list)
        return lambda x, *indices: x[fixed]
    return lambda x, *indices: x[unflatten_index_variables(indices, op.idx_list)]


@_convert.register(SpecifyShape)
@_convert.register(CheckAndRaise)
def _(op: Op, node: Apply) -> Function:
    return lambda x, *conditions: x


@_convert.register
def _(op: Shape_i, node: Apply) -> Function:
    return lambda x: np.int64(x.shape[op.i])


@_convert.register
def _(op: Alloc, node: Apply) -> Function:
    return lambda value, *shape: np.broadcast_to(value, shape)


@_convert.register
def _(op: AllocEmpty, node: Apply) -> Function:
    # Stray memory, folded into a constant, would make a model differ from itself.
    return lambda *shape: np.zeros(shape, op.dtype)


@_convert.register
def _(op: Join, node: Apply) -> Function:
    return partial(_join, axis=op.axis, dtype=node.outputs[0].dtype)


def _join(*parts: Any, axis: int, dtype: str) -> Any:
    """Joins along the outermost axis in memory, and lets the other axes broadcast."""
    parts = tuple(np.rollaxis(part, axis) for part in parts)
    rest = np.broadcast_shapes(*(part.shape[1:] for part in parts))
    joined = np.empty((sum(map(len, parts)), *rest), dtype)
    start = 0
    for part in parts:
        joined[start : start + len(part)] = part
        start += len(part)
    return np.rollaxis(joined, 0, axis + 1)


@_convert.register
def _(op: RandomVariable, node: Apply) -> Function:
    def draw(rng: np.random.Generator, size: Any, *parameters: Any) -> list[Any]:
        shape = None if size is None else tuple(size)
        if isinstance(op, MvNormalRV):
            # Rounding can leave one covariance of a large batch just short of positive definite.
            mean, covariance = parameters
            parameters = mean, covariance * (1 + 1e-12 * np.eye(covariance.shape[-1]))
        return [rng, np.asarray(op.rng_fn(rng, *map(np.asarray, parameters), shape), op.dtype)]

    return draw


@_convert.register
def _(op: Blockwise, node: Apply) -> Function:
    # SciPy would loop over the batch in Python.
    n_batch = op.batch_ndim(node)
    match op.core_op:
        case Join(axis=axis):
            return partial(_join, axis=n_batch + axis, dtype=node.outputs[0].dtype)
        case Split(axis=axis, len_splits=n) if n > 1:
            return lambda x, sizes: np.split(x, sizes.flat[: n - 1].cumsum(), n_batch + axis)
        case AllocDiag(offset=0) if node.inputs[0].ndim == n_batch + 1:
            return lambda x: np.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0.0)
        case Dot():
            return np.matmul
        case Cholesky(lower=True):
            return lambda x: _cholesky(x.reshape(-1, *x.shape[-2:]).copy()).reshape(x.shape)
        case SolveTriangular(lower=lower, unit_diagonal=False, b_ndim=b_ndim):
            return partial(_solve_triangular, lower=lower, b_ndim=b_ndim)
        case CholeskySolve(lower=True, b_ndim=b_ndim):
            return lambda factor, b: _solve_triangular(
                factor.mT, _solve_triangular(factor, b, True, b_ndim), False, b_ndim
            )
    return _performed(node)


@kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def _cholesky(matrices: np.ndarray) -> np.ndarray:
    """In place. One that is not positive definite turns to NaN, where NumPy would fail them all."""
    for a in matrices:
        for i in range(len(a)):
            for j in range(i + 1):
                rest = a[i, j]
                for k in range(j):
                    rest -= a[i, k] * a[j, k]
                a[i, j] = rest / a[j, j] if j < i else np.sqrt(rest)
            a[i, i + 1 :] = 0.0
        if not a[-1, -1] > 0:
            a[:] = np.nan
    return matrices


def _solve_triangular(matrix: Any, b: Any, lower: bool, b_ndim: int) -> Any:
    """Substitution, a row at a time but over the whole batch."""
    columns = b[..., None] if b_ndim == 1 else b
    size = matrix.shape[-1]
    batch = np.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2])
    solution = np.zeros(batch + columns.shape[-2:])
    for row in range(size) if lower else reversed(range(size)):
        done = slice(row) if lower else slice(row + 1, None)
        known = np.einsum("...j,...jk->...k", matrix[..., row, done], solution[..., done, :])
        solution[..., row, :] = (columns[..., row, :] - known) / matrix[..., row, row, None]
    return solution[..., 0] if b_ndim == 1 else solution
