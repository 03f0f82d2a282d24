"""A NumPy function for each PyTensor operation.

Our graphs run over hundreds of particles at once, where NumPy's vectorised ``exp`` and ``log``
beat a compiled scalar loop and nothing has to be compiled. Operations without an entry here run
through their own ``perform``, so any graph works, black-box ones included.
"""

import pkgutil
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocDiag, AllocEmpty, Join, MakeVector, Split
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
from bayesbandit.numerics import LARGEST_EXPONENT

# Rounding can leave one covariance of a large batch just short of positive definite.
_DIAGONAL_JITTER = 1e-12


def numpy_function(node: Apply) -> Function:
    dtype = getattr(node.outputs[0], "dtype", "")
    match op := node.op:
        case Elemwise(scalar_op=ps.IntDiv() | ps.Mod() | ps.Sqr()) if dtype == "bool":
            return performed(node)  # NumPy would give integers.
        case Elemwise() if is_vectorised(node):
            return _elementwise(node)
        case DimShuffle():
            return _shuffle(op)
        case CAReduce(scalar_op=ps.Add() | ps.Mul() | ps.AND() | ps.OR()):
            ufunc = getattr(np, op.scalar_op.nfunc_spec[0])
            return partial(ufunc.reduce, axis=op.axis if node.inputs[0].ndim else None, dtype=dtype)
        case Subtensor() | AdvancedSubtensor():
            return _lookup(node.inputs[1:], op.idx_list)
        case Dot() | Blockwise(core_op=Dot()):
            return np.matmul
        case Reshape():
            return lambda x, shape: x.reshape(shape)
        case MakeVector():
            return lambda *elements: np.array(elements, dtype)
        case SpecifyShape() | CheckAndRaise():
            return lambda x, *conditions: x
        case Shape_i():
            return lambda x: np.int64(x.shape[op.i])
        case Alloc():
            return lambda value, *shape: np.broadcast_to(value, shape)
        case AllocEmpty():
            # Stray memory, folded into a constant, would make a model differ from itself.
            return lambda *shape: np.zeros(shape, dtype)
        case Join(axis=axis):
            return partial(_join, axis=axis, dtype=dtype)
        case RandomVariable():
            return partial(_draw_normal if type(op) is NormalRV else _draw, op)
        # PyTensor or SciPy would loop over the batch of these in Python.
        case Blockwise(core_op=Join(axis=axis)):
            return partial(_join, axis=op.batch_ndim(node) + axis, dtype=dtype)
        case Blockwise(core_op=Split(axis=axis)) if all(node.inputs[1].type.broadcastable[:-1]):
            # The gradient of a join, and so of every mixture and ordinal likelihood.
            return lambda x, sizes: np.split(x, sizes.cumsum()[:-1], op.batch_ndim(node) + axis)
        case Blockwise(core_op=AllocDiag(offset=0), inputs_sig=[[_]]):
            return lambda x: np.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0.0)
        case Blockwise(core_op=Cholesky(lower=True)):
            return _cholesky
        case Blockwise(core_op=SolveTriangular(unit_diagonal=False, lower=lower, b_ndim=b_ndim)):
            return partial(_solve, lower=lower, b_ndim=b_ndim)
        case Blockwise(core_op=CholeskySolve(lower=True, b_ndim=b_ndim)):
            return lambda root, b: _solve(root.mT, _solve(root, b, True, b_ndim), False, b_ndim)
    return performed(node)


def is_vectorised(node: Apply) -> bool:
    """False for the elementwise operations that PyTensor can only loop over in Python."""
    op = getattr(node.op, "scalar_op", None)
    is_known = type(op) in (ps.Cast, *_SCALAR_FUNCTIONS) or getattr(op, "nfunc_spec", None)
    return not isinstance(node.op, Elemwise) or bool(is_known)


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
    if x.max(initial=0.0) < LARGEST_EXPONENT:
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


def _elementwise(node: Apply) -> Function:
    op, dtype = node.op.scalar_op, node.outputs[0].dtype
    if isinstance(op, ps.Cast):
        return partial(np.asarray, dtype=dtype)
    function = _SCALAR_FUNCTIONS.get(type(op)) or _ufunc(node)
    first = int(isinstance(op, ps.Switch | ps.Second))
    if dtype == "bool" or all(x.dtype == dtype for x in node.inputs[first:]):
        return function
    return lambda *values: function(
        *values[:first], *[np.asarray(value, dtype) for value in values[first:]]
    )


def _ufunc(node: Apply) -> Function:
    """The function of NumPy or SciPy that PyTensor names for the operation."""
    name, arity, _ = node.op.scalar_op.nfunc_spec
    ufunc = pkgutil.resolve_name(name if "." in name else f"numpy.{name}")
    if arity == 2 and isinstance(ufunc, np.ufunc):
        ufunc = _with_batch_innermost(ufunc, node.outputs[0].type.shape)
    if len(node.inputs) == arity:
        return ufunc
    # Combine the small operands first, so that few passes are made over the large ones.
    order = sorted(range(node.nin), key=lambda i: -sum(node.inputs[i].type.broadcastable))
    return lambda *values: reduce(ufunc, [values[position] for position in order])


def _shuffle(op: DimShuffle) -> Function:
    order = (*op.drop, *op.shuffle)
    index = (0,) * len(op.drop) + tuple(None if a == "x" else slice(None) for a in op.new_order)
    if order == tuple(sorted(order)):
        return itemgetter(index)
    return lambda x: x.transpose(order)[index]


def _lookup(flat_indices: list[Variable], pattern: tuple[Any, ...]) -> Function:
    if all(isinstance(index, Constant) for index in flat_indices):
        fixed = unflatten_index_variables([index.data for index in flat_indices], pattern)
        return lambda x, *indices: x[fixed]
    return lambda x, *indices: x[unflatten_index_variables(indices, pattern)]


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


def _draw(op: RandomVariable, rng: np.random.Generator, size: Any, *parameters: Any) -> list[Any]:
    if isinstance(op, MvNormalRV):
        mean, covariance = parameters
        parameters = mean, covariance * (1 + _DIAGONAL_JITTER * np.eye(covariance.shape[-1]))
    drawn = op.rng_fn(rng, *map(np.asarray, parameters), None if size is None else tuple(size))
    return [rng, np.asarray(drawn, op.dtype)]


def _draw_normal(
    op: NormalRV, rng: np.random.Generator, size: Any, mu: Any, sigma: Any
) -> list[Any]:
    """The same numbers as ``rng.normal``, which is slow to broadcast its parameters."""
    if np.min(sigma, initial=0) < 0:
        raise ValueError("scale < 0")
    noise = rng.standard_normal(np.broadcast(mu, sigma).shape if size is None else tuple(size))
    noise *= sigma
    noise += mu
    return [rng, np.asarray(noise, op.dtype)]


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


def _solve(matrix: Any, b: Any, lower: bool, b_ndim: int) -> Any:
    """A triangular system by substitution, a row at a time but over the whole batch."""
    columns = b[..., None] if b_ndim == 1 else b
    size = matrix.shape[-1]
    batch = np.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2])
    solution = np.zeros(batch + columns.shape[-2:])
    for row in range(size) if lower else reversed(range(size)):
        done = slice(row) if lower else slice(row + 1, None)
        known = np.einsum("...j,...jk->...k", matrix[..., row, done], solution[..., done, :])
        solution[..., row, :] = (columns[..., row, :] - known) / matrix[..., row, row, None]
    return solution[..., 0] if b_ndim == 1 else solution
