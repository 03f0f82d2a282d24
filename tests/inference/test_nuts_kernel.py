"""The NUTS kernel and its metric, on densities with known moments."""

import numba
import numpy as np
import pytest
from helpers import assert_mean
from scipy import special

from bayesbandit.compiling import boxed, exp
from bayesbandit.inference.density.joint import SIGNATURE, _logistic
from bayesbandit.inference.nuts import kernel
from bayesbandit.inference.nuts.chains import Ensemble, Metric
from bayesbandit.randomness import Stream

SHAPES = np.array([0.5, 2.0, 9.0])
N = 100_000


@numba.njit(SIGNATURE)
def log_gammas(arguments):
    point, shapes = arguments[0], arguments[4]
    return (np.append(shapes - np.exp(point), np.sum(shapes * point - np.exp(point))),)


TILTED = Metric(np.array([2.0, 1.0, 0.3]), np.array([[0.6, 0.8, 0.0]]), np.array([0.5]))


@pytest.mark.slow
@pytest.mark.parametrize("metric", [Metric.diagonal(np.ones(3)), TILTED], ids=["unit", "tilted"])
@pytest.mark.parametrize(("step_size", "depth"), [(0.1, 10), (0.45, 10), (0.3, 2)])
def test_a_transition_keeps_a_skewed_density(metric, step_size, depth):
    density = boxed(log_gammas, numba.types.FunctionType(SIGNATURE))
    data = np.zeros(3), np.zeros(0, np.int64), np.zeros(0), SHAPES
    rng = Stream(np.random.default_rng(0)).boxed
    shapes = (3,), (3,), (len(kernel.STATS),), (3, 4)
    points, *_, recycled = trace = tuple(np.zeros((N + 1, *shape)) for shape in shapes)
    kernel.sample(density, data, tuple(metric), trace, step_size, 0.8, 0.0, depth, rng)
    for draws in points, recycled[:, 0, :3], recycled[:, 2, :3]:
        deviations = (draws[1:] - special.digamma(SHAPES)).reshape(50, -1, 3)
        assert_mean(deviations.mean(axis=1), 0)
        assert_mean((deviations**2).mean(axis=1), special.polygamma(1, SHAPES))
    drawn, log_density = recycled[1:, :, :3], recycled[1:, :, 3]
    np.testing.assert_allclose(log_density, np.sum(SHAPES * drawn - np.exp(drawn), axis=2))


def test_the_metric_of_a_gaussian_whitens_it():
    rng = np.random.default_rng(0)
    root = (np.eye(8) + 30 * np.outer(*[rng.normal(size=8)] * 2)) * np.logspace(-3, 3, 8)[:, None]
    standard = rng.normal(size=(4, 10, 8))
    metric = Metric.diagonal(np.ones(8)).refitted(
        standard @ root.T, -standard @ np.linalg.inv(root)
    )
    widths = np.linalg.svd(metric.whitened(np.linalg.inv(root)), compute_uv=False)
    np.testing.assert_array_less(np.abs(np.log(widths)), np.log(2))


def test_a_constant_slope_leaves_the_scale_as_it_was():
    """Chains that stayed on one side of a Laplace prior's peak have seen no curvature."""
    points = np.random.default_rng(0).normal(size=(4, 12, 2))
    gradients = np.dstack([-points[..., 0] / 4, np.full((4, 12), 0.1)])
    np.testing.assert_allclose(
        Metric.diagonal(np.ones(2)).refitted(points, gradients).scale, [2, 1]
    )


def test_the_kernels_own_exponential_and_logistic_agree_with_scipy():
    x = np.append(np.random.default_rng(0).normal(size=999) * np.logspace(-12, 2.3, 999), [0, 699])
    np.testing.assert_allclose([*map(numba.njit(lambda v: exp(v)), x)], np.exp(x), rtol=1e-13)
    x = np.append(x, [np.inf, -np.inf, 1e300, -1e300])
    sigmoid, softplus = numba.njit(_logistic)(x[::-1])
    np.testing.assert_allclose(sigmoid[::-1], special.expit(x), rtol=1e-13)
    np.testing.assert_allclose(softplus[::-1], np.logaddexp(0, x), rtol=1e-13)
    assert np.isnan(numba.njit(_logistic)(np.array([np.nan]))[1])


@pytest.mark.parametrize("n_chains", [1, 4])
def test_the_curvature_whitens_a_gaussian_with_no_draws(n_chains):
    rng, size = np.random.default_rng(0), 40
    root = np.tril(np.ones((size, size))) * np.logspace(-1, 1, size)
    precision, points = np.linalg.inv(root @ root.T), rng.normal(size=(n_chains, size))
    chains = Ensemble(points, points, np.zeros(size), Metric.diagonal(np.ones(size)), 0.1)
    for _ in range(2):  # As in a warm-up. Under a very poor metric, soft directions are lost.
        chains = chains.curved(lambda point, mask: (0.0, -precision @ point))
    widths = np.linalg.svd(chains.metric.whitened(np.linalg.inv(root)), compute_uv=False)
    assert widths.max() / widths.min() < 1.5**2 < np.linalg.cond(root) / 100
