"""The exact linear path is right or refuses, however its features are scaled."""

from fractions import Fraction

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, build, prior_of

import bayesbandit as bb
from bayesbandit.model.problem import read_model
from bayesbandit.schema.rows import Rows

FEATURES = 3
exact = np.vectorize(Fraction, otypes=[object])


def linear(covariance, noise, centre=0.0):
    def body():
        w = pm.MvNormal("w", np.full(FEATURES, centre), covariance)
        pm.Normal("reward", w @ pm.Data("x", np.zeros(FEATURES)) * np.array([1, -1]), noise, **ARM)

    return read_model(build(body, 2), ["x"])


def inverse(matrix):
    """By Gauss and Jordan. The matrix is positive definite, so no pivot is zero."""
    both = np.hstack([matrix, exact(np.eye(len(matrix)))])
    for i in range(len(both)):
        both[i] /= both[i, i]
        others = np.arange(len(both)) != i
        both[others] -= np.outer(both[others, i], both[i])
    return both[:, len(both) :]


def errors(covariance, noise, features, rewards, at, discount=1.0):
    """Of the mean and the deviation of the value at each of ``at``, in true deviations."""
    posterior = prior_of(linear(covariance, noise), "conjugate")
    n = len(rewards)
    rows = Rows(np.zeros(n, int), rewards[:, None], features, np.ones(n))
    for row in range(n):
        posterior.observe(rows[row : row + 1][None], discount)
    weighted = exact(features).T * [Fraction(discount) ** age for age in reversed(range(n))]
    weighted /= Fraction(noise) ** 2
    spread = inverse(inverse(exact(covariance)) + weighted @ exact(features))
    mean = (exact(at) @ spread @ (weighted @ exact(rewards))).astype(float)
    sd = np.sqrt((exact(at) @ spread * exact(at)).sum(axis=1).astype(float))

    found = []
    for context, true_mean, true_sd in zip(at[:, None], mean, sd, strict=True):
        marginals = posterior.marginals(context)
        middle, above = (marginals.quantile(level)[0, 0] for level in (0.5, 0.841344746))
        found.append([(middle - true_mean) / true_sd, (above - middle) / true_sd - 1])
        draws = (posterior.sample_values(context, 2000)[0, :, 0] - true_mean) / true_sd
        assert abs(draws.mean()) < 5 / np.sqrt(2000)
        assert abs(draws.std() - 1) < 5 / np.sqrt(4000)
    return np.abs(found).max()


@pytest.mark.parametrize("seed", range(40))
def test_any_scales_give_the_exact_posterior_or_a_refusal(seed):
    rng = np.random.default_rng(seed)
    n, noise = rng.choice([1, 2, 30]), 10 ** rng.uniform(-9, 3)
    scales, units = 10 ** rng.uniform(-3, 9, FEATURES), 10 ** rng.uniform(-9, 9, FEATURES)
    covariance = (np.eye(FEATURES) + rng.choice([0, 0.5])) * np.outer(scales, scales)
    features = units * (rng.normal(size=(n + 2, FEATURES)) + 10 ** rng.uniform(-3, 13, FEATURES))
    if seed % 4 == 0:
        features[:, 2] = 2 * features[:, 1]
    rewards, at = noise * rng.normal(size=n), features[[0, -2, -1]]
    try:
        error = errors(covariance, noise, features[:n], rewards, at, rng.choice([1, 0.875]))
    except bb.ModelError as refusal:
        error = 0.0 if "double precision" in str(refusal) else np.inf
    assert error < 1e-3


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("scale", [1.0, 1e9])
def test_units_alone_are_never_refused(unit, scale):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, FEATURES)) * [1, unit, 1 / unit]
    assert (
        errors(scale**2 * np.eye(FEATURES), 1e-3, features, rng.normal(size=30), features[:2])
        < 1e-6
    )


def test_a_refusal_keeps_the_rows_for_a_better_model():
    def model(sigma):
        return bb.models.linear(2, features=2, sigma=sigma, noise=1e-6)

    bandit, context = bb.Bandit(model(1e9), context=["x"]), {"x": [1.0, 1.0]}
    bandit.update(0, 1.0, context)
    bandit.update(1, 2.0, context)
    with pytest.raises(bb.ModelError, match="narrow the prior"):
        bandit.choose(context)
    assert bandit.with_model(model(10.0)).choose(context) == 1


def test_a_prior_centre_that_swallows_the_rewards_is_refused():
    bandit = bb.Bandit(bb.models.gaussian(2, mu=1e9, sigma=1e9, noise=1e-9))
    bandit.update(0, 1e-9)
    with pytest.raises(bb.ModelError, match="double precision"):
        bandit.choose()


def test_a_posterior_too_large_to_hold_is_refused_at_once():
    with pytest.raises(bb.ModelError, match="fewer arms or features"):
        bb.Bandit(bb.models.linear(999, 1000), context=["x"])


def test_the_values_of_a_wide_block_have_their_exact_spread():
    rng = np.random.default_rng(0)
    x, y, asked = rng.normal(size=(100, 70)), rng.normal(size=100), rng.normal(size=70)
    bandit = bb.Bandit(bb.models.linear(2, 70), context=["x"])
    for row, reward in zip(x, y, strict=True):
        bandit.update(0, reward, {"x": row})
    reach = np.linalg.solve(np.eye(70) + x.T @ x, asked)
    found = bandit.view().look.marginals(asked[None])
    np.testing.assert_allclose(found.shift[0], [reach @ x.T @ y, 0], atol=1e-9)
    np.testing.assert_allclose(found.scale[0] ** 2, [reach @ asked, asked @ asked])
