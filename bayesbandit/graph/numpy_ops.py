"""A NumPy function for each PyTensor operation.

Our graphs run over hundreds of particles at once, where NumPy's vectorised ``exp`` and ``log``
beat a compiled scalar loop and nothing has to be compiled. Operations without an entry here run
through their own ``perform``, so any graph works, black-box ones included.
"""

import pkgutil
from functools import partial, reduce, singledispatch
from operator import itemgetter
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Constant, Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocDiag, AllocEmpty, Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.random.basic import MvNormalRV, NormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from bayesbandit.compiling import kernel
from bayesbandit.graph.nodes import Function, performed

# exp overflows a little above this.
_LARGEST_EXPONENT = 700.0
# Rounding can leave one covariance of a large batch just short of positive definite.
_DIAGONAL_JITTER = 1e-12


def numpy_function(node: Apply) -> Function:
    return _convert(node.op, node)


def is_vectorised(node: Apply) -> bool:
    """False for the elementwise operations that PyTensor can only loop over in Python."""
    return not isinstance(node.op, Elemwise) or _scalar_function(node) is not None


@singledispatch
def _convert(op: Op, node: Apply) -> Function:
    return performed(node)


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
    if x.max(initial=0.0) < _LARGEST_EXPONENT:
        return np.log1p(np.exp(x))
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


def _log1mexp(x: Any) -> Any:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _clip(x: Any, lower: Any, upper: Any) -> Any:
    # Unlike in NumPy the lower limit comes first, and PyMC censors by clip(x, lower, x).
    return np.where(x < lower, lower, np.where(x > upper, upper, x))


_SCALAR_FUNCTIONS: dict[type, Function] = {
    ps.Switch: _switch,
    ps.Sigmoid: _sigmoid,
    ps.Softplus: _softplus,
    ps.Log1mexp: _log1mexp,
    ps.Second: lambda shaped, value: np.broadcast_to(value, np.broadcast(shaped, value).shape),
    ps.Identity: lambda x: x,
    ps.Reciprocal: np.reciprocal,
    ps.Clip: _clip,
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
        return performed(node)
    dtype = node.outputs[0].dtype
    first = int(isinstance(op.scalar_op, ps.Switch | ps.Second))
    if dtype == "bool" and isinstance(op.scalar_op, ps.IntDiv | ps.Mod | ps.Sqr):
        return performed(node)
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
        return performed(node)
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
            mean, covariance = parameters
            parameters = mean, covariance * (1 + _DIAGONAL_JITTER * np.eye(covariance.shape[-1]))
        return [rng, np.asarray(op.rng_fn(rng, *map(np.asarray, parameters), shape), op.dtype)]

    def draw_normal(rng: np.random.Generator, size: Any, mu: Any, sigma: Any) -> list[Any]:
        """The same numbers as ``rng.normal``, which is slow to broadcast its parameters."""
        if np.min(sigma, initial=0) < 0:
            raise ValueError("scale < 0")
        shape = np.broadcast_shapes(np.shape(mu), np.shape(sigma)) if size is None else tuple(size)
        noise = rng.standard_normal(shape)
        noise *= sigma
        noise += mu
        return [rng, np.asarray(noise, op.dtype)]

    return draw_normal if type(op) is NormalRV else draw


@_convert.register
def _(op: Blockwise, node: Apply) -> Function:
    return _convert_batched(op.core_op, node, op.batch_ndim(node)) or performed(node)


@singledispatch
def _convert_batched(op: Op, node: Apply, n_batch: int) -> Function | None:
    """For operations whose batch PyTensor or SciPy would loop over in Python."""
    return None


@_convert_batched.register
def _(op: Join, node: Apply, n_batch: int) -> Function:
    return partial(_join, axis=n_batch + op.axis, dtype=node.outputs[0].dtype)


@_convert_batched.register
def _(op: AllocDiag, node: Apply, n_batch: int) -> Function | None:
    if op.offset or node.inputs[0].ndim > n_batch + 1:
        return None
    return lambda x: np.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0.0)


@_convert_batched.register
def _(op: Dot, node: Apply, n_batch: int) -> Function:
    return np.matmul


@_convert_batched.register
def _(op: Cholesky, node: Apply, n_batch: int) -> Function | None:
    if not op.lower:
        return None
    return _cholesky


@_convert_batched.register
def _(op: SolveTriangular, node: Apply, n_batch: int) -> Function | None:
    return (
        None if op.unit_diagonal else partial(_solve_triangular, lower=op.lower, b_ndim=op.b_ndim)
    )


@_convert_batched.register
def _(op: CholeskySolve, node: Apply, n_batch: int) -> Function | None:
    solve = partial(_solve_triangular, b_ndim=op.b_ndim)
    return (lambda root, b: solve(root.mT, solve(root, b, True), False)) if op.lower else None


def _cholesky(x: np.ndarray) -> np.ndarray:
    _factorise(matrices := x.reshape(-1, *x.shape[-2:]).astype(float, "C"))
    return matrices.reshape(x.shape)


@kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def _factorise(matrices: np.ndarray) -> None:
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
