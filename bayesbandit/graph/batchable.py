"""Stand-ins for operations that cannot take a batch, built from operations that can."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.continuous import InterpolatedRV
from pymc.distributions.dist_math import SplineWrapper
from pymc.distributions.multivariate import CARRV, LKJCorrRV
from pytensor import sparse
from pytensor.conditional.op import IfElse
from pytensor.graph import Constant, Op, Variable
from pytensor.tensor.subtensor import AdvancedIncSubtensor, unflatten_index_variables

from bayesbandit.graph.nodes import static_shape
from bayesbandit.graph.pymc_internals import LKJCholeskyCovRV

type Shape = tuple[int, ...]
type LazyShape = Callable[[], Shape]
"""Most operations need no stand-in, and working out a shape is slow."""


@singledispatch
def batchable(op: Op, shape: LazyShape, *inputs: Variable) -> list[Variable] | None:
    """The operation's outputs for these inputs, or None if it needs no stand-in.

    A random operation gives the next generator and a draw, whose shape is ``shape()``.
    """
    return None


@batchable.register
def _(op: IfElse, shape: LazyShape, *inputs: Variable) -> list[Variable]:
    """Each member of a batch may take its own branch, so both are worked out."""
    test, first, second = inputs[0], inputs[1 : 1 + op.n_outs], inputs[1 + op.n_outs :]
    if isinstance(test, Constant):
        return list(first if test.data else second)
    return [pt.switch(test, *pair) for pair in zip(first, second, strict=True)]


@batchable.register
def _(op: AdvancedIncSubtensor, shape: LazyShape, *inputs: Variable) -> list[Variable] | None:
    """Of the values set at one place the last stays, yet PyTensor gives each a gradient."""
    if not op.set_instead_of_inc:
        return None
    old, new, *flat_indices = inputs
    places = _numbered(old)
    if all(isinstance(index, Constant) for index in flat_indices):
        written = places[unflatten_index_variables([i.data for i in flat_indices], op.idx_list)]
        if len(np.unique(written)) == written.size:
            return None
    if old.dtype == "int64" and isinstance(old, Constant) and isinstance(new, Constant):
        return None
    sources = op(places, places.size + _numbered(new), *flat_indices)
    return [pt.concatenate([old.ravel(), new.ravel().astype(old.dtype)])[sources]]


def _numbered(variable: Variable) -> np.ndarray:
    shape = static_shape(variable)
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@batchable.register
def _(op: LKJCorrRV, shape: LazyShape, *inputs: Variable) -> list[Variable]:
    return _correlation_factor(inputs[0], inputs[-1].squeeze(), shape())


@batchable.register
def _(op: LKJCholeskyCovRV, shape: LazyShape, *inputs: Variable) -> list[Variable]:
    rng, n, eta, deviations = inputs
    n = n.data.item()
    rng, factor = _correlation_factor(rng, eta.squeeze(), (*shape()[:-1], n, n))
    return [rng, (deviations[..., None] * factor)[..., *np.tril_indices(n)]]


def _correlation_factor(rng: Variable, eta: Variable, shape: Shape) -> list[Variable]:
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
def _(op: CARRV, shape: LazyShape, *inputs: Variable) -> list[Variable]:
    """PyMC's own draws have the square of the covariance that its density has."""
    rng, _, mean, links, alpha, tau, _ = inputs
    links, n = pt.squeeze(dense(links)).astype("float64"), shape()[-1]
    factor = pt.linalg.cholesky(links.sum(axis=0) * np.eye(n) - alpha.squeeze() * links)
    rng, standard = pt.random.normal(size=shape(), rng=rng, return_next_rng=True)
    deviations = pt.linalg.solve_triangular(factor.T, standard, lower=False, b_ndim=1)
    return [rng, mean + deviations / pt.sqrt(tau.squeeze().astype("float64"))]


@batchable.register
def _(op: InterpolatedRV, shape: LazyShape, *inputs: Variable) -> list[Variable]:
    """The density is linear on each piece, so its quantile function is a quadratic's root."""
    points, density, mass = (np.ravel(given.data).astype(float) for given in inputs[2:])
    rng, level = pt.random.uniform(size=shape(), rng=inputs[0], return_next_rng=True)
    start, height, slope, below = _on_piece(
        level, mass, [points, density, np.diff(density) / np.diff(points), mass]
    )
    rest = level - below
    return [rng, start + 2 * rest / (height + pt.sqrt(pt.abs(height**2 + 2 * slope * rest)))]


@batchable.register
def _(op: SplineWrapper, shape: LazyShape, *inputs: Variable) -> list[Variable] | None:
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
def _(op: Op, shape: LazyShape, *inputs: Variable) -> list[Variable]:
    return [pt.dot(*map(dense, inputs))]


def dense(variable: Variable) -> Variable:
    is_sparse = isinstance(variable, sparse.variable.SparseConstant)
    return pt.constant(variable.data.toarray()) if is_sparse else variable
