"""Each operation that the interpreter implements, against PyTensor's own evaluation."""

from functools import cache
from itertools import product
from unittest import mock

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.compile import Mode
from pytensor.graph import Op
from pytensor.raise_op import Assert
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable
from scipy import sparse, special

from bayesbandit.graph import numpy_ops, program
from bayesbandit.graph.algebra import Intervals, is_affine
from bayesbandit.graph.axes import Picker
from bayesbandit.graph.nodes import Reference, all_ops
from bayesbandit.graph.program import compile_batched, compile_gradient
from bayesbandit.graph.simplify import batchable, simplify

EDGES = {
    "float64": [
        -np.inf,
        -800,
        -37.5,
        -2,
        -1,
        -0.5,
        -1e-300,
        0,
        1e-20,
        0.5,
        1,
        2.5,
        800,
        np.inf,
        np.nan,
    ],
    "int64": [-3, -1, 0, 1, 2, 7],
    "bool": [False, True],
}
SCALAR_OPS = {
    str(op): op
    for op in vars(ps).values()
    if isinstance(op, ps.ScalarOp)
    and (getattr(op, "nfunc_spec", None) or type(op) in numpy_ops._SCALAR_FUNCTIONS)
} | {f"to {dtype}": ps.Cast(ps.get_scalar_type(dtype)) for dtype in ("int64", "bool", "float64")}


def test_no_scalar_function_is_left_out():
    assert set(numpy_ops._SCALAR_FUNCTIONS) <= set(map(type, SCALAR_OPS.values()))


@pytest.mark.parametrize("name", SCALAR_OPS)
@np.errstate(all="ignore")
def test_scalar_operation(name):
    op, tried = Elemwise(SCALAR_OPS[name]), 0
    arity = op.scalar_op.nin if op.scalar_op.nin > 0 else 3
    for dtypes in {*product(EDGES, repeat=min(arity, 2))}:
        dtypes = (dtypes * 2)[:arity]
        inputs = [pt.vector(dtype=dtype) for dtype in dtypes]
        grid = np.meshgrid(*(np.array(EDGES[dtype], dtype) for dtype in dtypes))
        values = [axis.ravel() for axis in grid]
        try:
            node = op.make_node(*inputs)
            [expected] = Reference(inputs, node.outputs)(None, *values)
        except (TypeError, ValueError, NotImplementedError):
            continue  # PyTensor does not take these types, or raises integers to negative powers.
        found, tried = numpy_ops.numpy_function(node)(*values), tried + 1
        assert found.dtype == expected.dtype
        tolerance = 1e-13 if found.dtype == "float64" else 1e-3
        np.testing.assert_allclose(found, expected, tolerance, 1e-300, err_msg=str(dtypes))
        assert_within_bounds(node.outputs[0], inputs, values, expected)
    assert tried


def assert_within_bounds(output, inputs, values, results):
    """Over boxes between random pairs of finite points, an interval holds whatever is defined."""
    if output.dtype.startswith("complex"):
        return
    rng, values = np.random.default_rng(0), np.array(values, dtype=float)
    moderate = np.flatnonzero((np.abs(values) < 100).all(axis=0))
    for corners in rng.choice(moderate, (4, 2)):
        low, high = np.sort(values[:, corners]).T
        inside = ((low <= values.T) & (high >= values.T)).all(axis=1) & np.isfinite(results)
        least, most = Intervals(dict(zip(inputs, zip(low, high, strict=True), strict=True)))[output]
        slack = 1e-3 * np.abs(results[inside].astype(float)) + 1e-300
        assert np.all((least <= results[inside] + slack) & (results[inside] - slack <= most))


def positive_definite(x):
    return x @ x.T + np.eye(3)


def scanned(x):
    return pytensor.scan(lambda row, total: row + total / 2, x, x[0], return_updates=False)


LINKS = pytensor.sparse.as_sparse_variable(sparse.csr_matrix(np.tri(3)))
# Each is a function of a 3 × 3 matrix and an index.
ARRAYS = {
    "transpose": lambda x, i: x.T[None] * x[:, None],
    "drop an axis": lambda x, i: x[:1].squeeze(0),
    "matrix product": lambda x, i: x @ x.T,
    "product with a vector": lambda x, i: x @ np.array([1.0, -2, 3]) + x[i] @ x,
    "stacked products": lambda x, i: pt.stack([x, 2 * x]) @ x,
    "inner product": lambda x, i: x * (x[0] @ np.arange(3.0)),
    "sparse product": lambda x, i: pytensor.sparse.dot(LINKS, x),
    "structured product": lambda x, i: pytensor.sparse.structured_dot(LINKS, x),
    "reshape": lambda x, i: x.T.reshape((9,))[1:7].reshape((3, 2)),
    "vector of scalars": lambda x, i: pt.stack([x[0, 1], 2, x[i, i]]),
    "sum and product": lambda x, i: x.sum(axis=0) + x.prod(axis=1) + x.sum(),
    "all and any": lambda x, i: (x > 0).all(axis=0) + 2.0 * (x > 1).any(axis=1) + (x > 0).sum(0),
    "extremes": lambda x, i: x.max(axis=0) - x.min(axis=1) + x.argmax(axis=1),
    "cumulative": lambda x, i: x.cumsum(axis=1) + x.cumprod(axis=0),
    "slices": lambda x, i: x[::-1, 1:],
    "a varying row": lambda x, i: x[i] + x[:, -i],
    "constant indices": lambda x, i: x[[2, 2, 0]] + x[np.arange(3), [1, 0, 1]],
    "a row of indices": lambda x, i: x[np.arange(3)[None]],
    "varying indices": lambda x, i: x[np.arange(3), (i + np.arange(3)) % 3] + x[:, [i, 0]].sum(1),
    "indices apart": lambda x, i: (x[None] * x[:, None])[[i, 0], :, [1, i]],
    "a mask": lambda x, i: x[np.array([True, False, True])],
    "set a slice": lambda x, i: x[1:, i].set(x[0, :2]),
    "set twice": lambda x, i: x[[0, 0, 1]].set(2 * x[::-1]),
    "set where it varies": lambda x, i: x[0][[i, 1, 1]].set(x[2]),
    "add twice": lambda x, i: x[[0, 0, i]].inc(x),
    "broadcast": lambda x, i: pt.alloc(x[0], 2, 3) + pt.zeros_like(x[:2]),
    "empty": lambda x, i: pt.empty((3, 3))[:].set(x),
    "shapes": lambda x, i: pt.specify_shape(x, (3, 3)) * x.shape[0],
    "assertion": lambda x, i: Assert()(x, i >= 0),
    "join": lambda x, i: pt.concatenate([x, np.ones((3, 1)), x[:, :1] * i], axis=1),
    "join rows": lambda x, i: pt.concatenate([x[:1], np.ones((1, 3)), x[2:]]),
    "split": lambda x, i: pt.mul(*pt.split(x, [1, 2], n_splits=2, axis=1)),
    "split in the gradient": lambda x, i: pt.concatenate([x[0], pt.exp(x[1])]) ** 2,
    "diagonals": lambda x, i: pt.diag(x[0]) + pt.diag(x),
    "repeat": lambda x, i: pt.repeat(x, 2, axis=0) + pt.tile(x, (2, 1)),
    "cholesky": lambda x, i: pt.linalg.cholesky(positive_definite(x)),
    "lower solve": lambda x, i: pt.linalg.solve_triangular(positive_definite(x), x, lower=True),
    "upper solve": lambda x, i: pt.linalg.solve_triangular(positive_definite(x), x[0], lower=False),
    "cholesky solve": lambda x, i: pt.linalg.cho_solve(
        (pt.linalg.cholesky(positive_definite(x)), True), x
    ),
    "inverse": lambda x, i: pt.linalg.inv(positive_definite(x)) * pt.linalg.det(x),
    "softmax": lambda x, i: pt.special.softmax(x, axis=0) + pt.logsumexp(x, axis=1),
    "sort": lambda x, i: pt.sort(x, axis=1) + pt.median(x, axis=0) + pt.median(x[1:], axis=0),
    "search": lambda x, i: pt.searchsorted(np.array([-1.0, 0, 1]), x) * x,
    "ifelse": lambda x, i: pytensor.ifelse(x[0, 0] > 0, x, -2 * x),
    "switches": lambda x, i: (
        pt.switch(x > 0, pt.exp(x), pt.exp(2 * x))
        + pt.switch(x > 1, x, -x)
        + pt.switch(x > 0, 0, 1)
    ),
    "clip": lambda x, i: pt.clip(x, 0, x) + pt.clip(x, x, 0.5) + pt.clip(x, x.T, 0),
    "scan": lambda x, i: scanned(x),
}


@cache
@pytensor.config.change_flags(cxx="")
def compared(name):
    """Compares a batch with PyTensor, and gives the operations that this took."""
    x, i, arm = pt.tensor(dtype="float64", shape=(3, 3)), pt.lscalar(), pt.lscalar()
    written, rng = ARRAYS[name](x, i), np.random.default_rng(0)
    matrices, indices = rng.normal(size=(2, 4, 3, 3)), np.array([[1], [2]])
    function = pytensor.function(
        [x, i], written, mode=Mode("py", "fast_compile"), on_unused_input="ignore"
    )

    def expected(matrices):
        return np.array(
            [[function(m, k) for m in row] for row, [k] in zip(matrices, indices, strict=True)]
        )

    def assert_same(found, wanted):
        np.testing.assert_allclose(np.broadcast_to(found, wanted.shape), wanted, 1e-6, 1e-6)

    values, batches = expected(matrices), {x: (None, None), i: (None, 1)}
    assert_same(Reference([x, i], [written])(rng, matrices[0, 0], indices[0, 0])[0], values[0, 0])
    with (
        mock.patch.object(program, "numpy_function", wraps=numpy_ops.numpy_function) as convert,
        mock.patch.object(program, "_plans", {}),
    ):
        [plain] = simplify([written])
        assert_same(compile_batched(batches, [plain])(matrices, indices)[0], values)
        assert_same(
            compile_batched({x: (), i: ()}, [plain])(matrices[0, 0], indices[0, 0])[0], values[0, 0]
        )
        total = simplify([(plain * (weights := rng.normal(size=values.shape[2:]))).sum()])[0]
        if gradient := compile_gradient(batches, total, [x]):
            step = 1e-6 * rng.normal(size=matrices.shape)
            change = (expected(matrices + step) - expected(matrices - step)) * weights
            assert_same(1e6 * np.sum(gradient(matrices, indices)[0] * step), 5e5 * change.sum())

    for axis in range(plain.ndim):
        picked = Reference([x, i, arm], simplify([Picker(arm, {})(plain, axis)]))
        last = np.int64(values.shape[2 + axis] - 1)
        assert_same(
            picked(rng, matrices[0, 0], indices[0, 0], last)[0], values[0, 0].take(last, axis)
        )
    low, high = Intervals({x: (matrices.min(), matrices.max()), i: (1, 2)})[plain]
    assert low <= values.min() <= values.max() <= high
    if is_affine(plain, [x]):
        assert_same(expected(3 * matrices) - values, 2 * (values - expected(0 * matrices)))
    return {call.args[0].op for call in convert.call_args_list} | set(all_ops([written]))


@pytest.mark.parametrize("name", ARRAYS)
def test_array_operation(name):
    assert compared(name)


def test_no_array_operation_is_left_out():
    ops = set().union(*map(compared, ARRAYS))
    ops |= {op.core_op for op in ops if isinstance(op, Blockwise)}
    matched = [v for v in vars(numpy_ops).values() if isinstance(v, type) and issubclass(v, Op)]
    # The tests of every distribution cover what draws.
    kinds = {
        kind
        for kind in [*matched, *batchable.registry]
        if not issubclass(kind, RandomVariable) and not kind.__module__.startswith("pymc")
    }
    assert not {kind for kind in kinds if not any(isinstance(op, kind) for op in ops)}


def test_the_gradient_of_a_join_has_no_loop_over_the_batch():
    x = pt.tensor(dtype="float64", shape=(3,))
    total = pt.logsumexp(pt.concatenate([x, pt.exp(x[:2])]))
    with mock.patch.object(numpy_ops, "performed", wraps=numpy_ops.performed) as performed:
        assert compile_gradient({x: (None,)}, total, [x])
    assert not [call for call in performed.call_args_list if isinstance(call.args[0].op, Blockwise)]


@pytest.mark.parametrize("n_parts", [1, 2, 3, 4, 5])
def test_the_log_of_a_few_parts_and_its_slope_hold_at_the_edges(n_parts):
    x = pt.tensor(dtype="float64", shape=(n_parts,))
    points = np.array([*product([-np.inf, -800, 0.0, 0.5, 800], repeat=n_parts)])
    [total] = simplify([pt.logsumexp(x, axis=0)])
    [found] = compile_batched({x: (None,)}, [total])(points)
    np.testing.assert_allclose(found, special.logsumexp(points, axis=1))
    [slopes] = compile_gradient({x: (None,)}, total, [x])(points[1:])
    np.testing.assert_allclose(slopes, special.softmax(points[1:], axis=1), atol=1e-12)
