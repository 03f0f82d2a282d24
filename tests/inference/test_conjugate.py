"""Each fast path against values worked by hand and against MCMC, and the models that only look
as if they had one."""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, both_paths, build, draws_of, frequencies, log_of
from scipy import special, stats

import bayesbandit as bb


class Family(NamedTuple):
    """``variable`` of arm A has the distribution ``posterior`` after ``rewards`` from it."""

    body: object
    rewards: list
    variable: str
    posterior: object
    value: float


def beta(likelihood, prior=lambda: pm.Beta("p", [2, 1], [3, 1], **ARM)):
    return lambda: likelihood("reward", p=prior(), **ARM)


def through_deterministics():
    p = pm.Deterministic("same", pm.Deterministic("rate", pm.Beta("p", 2, 3, **ARM)))
    pm.Bernoulli("reward", p, **ARM)


def normal_inverse_gamma():
    variance = pm.InverseGamma("variance", 3, 2, **ARM)
    mean = pm.Normal("mean", 1, pt.sqrt(variance / 2), **ARM)
    pm.Normal("reward", mean, pt.sqrt(variance), **ARM)


def normal_gamma():
    precision = pm.Gamma("precision", 3, 2, **ARM)
    pm.Normal("reward", pm.Normal("mean", 1, tau=2 * precision, **ARM), tau=precision, **ARM)


def dirichlet():
    p = pm.Dirichlet("p", [1.0, 2, 3], shape=(2, 3))
    pm.Categorical("reward", p, **ARM)
    pm.Deterministic("expected_reward", p[:, 2], **ARM)


# After 2, 4, 3: κ = 5, m = 2.2, α = 4.5 and β = 2 + (2 + 2·3/5·2²)/2 = 5.4.
STUDENT = stats.t(9, 2.2, np.sqrt(5.4 / (4.5 * 5)))
FAMILIES = {
    "Bernoulli": Family(beta(pm.Bernoulli), [1, 1, 0], "p", stats.beta(4, 4), 0.5),
    "Uniform prior": Family(
        beta(pm.Bernoulli, lambda: pm.Uniform("p", 0, 1, **ARM)),
        [1, 1, 0],
        "p",
        stats.beta(3, 2),
        0.6,
    ),
    "Beta by mean and deviation": Family(
        beta(pm.Bernoulli, lambda: pm.Beta("p", mu=0.4, sigma=0.2, **ARM)),
        [1, 1, 0],
        "p",
        stats.beta(4, 4),
        0.5,
    ),
    "Deterministics between": Family(through_deterministics, [1, 0], "p", stats.beta(3, 4), 3 / 7),
    "Binomial": Family(
        lambda: pm.Binomial("reward", [10, 8], pm.Beta("p", 2, 3, **ARM), **ARM),
        [7, 2],
        "p",
        stats.beta(11, 14),
        4.4,
    ),
    "Geometric": Family(
        beta(pm.Geometric, lambda: pm.Beta("p", 3, 3, **ARM)),
        [1, 4, 2],
        "p",
        stats.beta(6, 7),
        12 / 5,
    ),
    "NegativeBinomial": Family(
        lambda: pm.NegativeBinomial("reward", n=3, p=pm.Beta("p", 4, 3, **ARM), **ARM),
        [0, 5],
        "p",
        stats.beta(10, 8),
        3 * 8 / 9,
    ),
    "Poisson": Family(
        lambda: pm.Poisson("reward", pm.Gamma("rate", 2, 0.5, **ARM), **ARM),
        [3, 0, 6],
        "rate",
        stats.gamma(11, scale=1 / 3.5),
        11 / 3.5,
    ),
    "Poisson with exposure": Family(
        lambda: pm.Poisson("reward", 2 * pm.Gamma("rate", mu=4, sigma=2, **ARM), **ARM),
        [3, 6],
        "rate",
        stats.gamma(13, scale=1 / 5),
        2 * 13 / 5,
    ),
    "Exponential": Family(
        lambda: pm.Exponential("reward", pm.Gamma("rate", 3, 2, **ARM), **ARM),
        [0.5, 2.5],
        "rate",
        stats.gamma(5, scale=1 / 5),
        5 / 4,
    ),
    "Exponential by scale": Family(
        lambda: pm.Exponential("reward", scale=pm.InverseGamma("scale", 3, 2, **ARM), **ARM),
        [0.5, 2.5],
        "scale",
        stats.invgamma(5, scale=5),
        5 / 4,
    ),
    "Categorical": Family(dirichlet, [2, 2, 0], "expected_reward", stats.beta(5, 4), 5 / 9),
    "Normal": Family(
        lambda: pm.Normal("reward", pm.Normal("mean", [1, 0], 2, **ARM), [1, 3], **ARM),
        [3, 4],
        "mean",
        stats.norm(7.25 / 2.25, 1 / 1.5),
        7.25 / 2.25,
    ),
    "Normal by precision": Family(
        lambda: pm.Normal("reward", pm.Normal("mean", 1, tau=0.25, **ARM), tau=4, **ARM),
        [3, 4],
        "mean",
        stats.norm(28.25 / 8.25, 8.25**-0.5),
        28.25 / 8.25,
    ),
    "normal-inverse-gamma": Family(normal_inverse_gamma, [2, 4, 3], "mean", STUDENT, 2.2),
    "normal-gamma": Family(normal_gamma, [2, 4, 3], "mean", STUDENT, 2.2),
}


def tree_of(bandit):
    """Draws, and how many independent ones they are worth. Exact ones are cheap."""
    if bandit.inference == "conjugate":
        return bandit.posterior(draws=10_000), 40_000
    return bandit.posterior(), 2000


def checked(family, inference):
    bandit = bb.Bandit(build(family.body, 2), inference=inference, random_seed=1)
    bandit.update_from(log_of(A=family.rewards, B=family.rewards[:1]))
    tree, effective = tree_of(bandit)
    levels = family.posterior.cdf(draws_of(tree, family.variable)[:, 0])
    assert_mean(levels[:, None] < [0.1, 0.5, 0.9], [0.1, 0.5, 0.9], effective)
    assert_mean(draws_of(tree, "expected_reward")[:, 0], family.value, effective)
    return bandit


@pytest.mark.parametrize("name", FAMILIES)
def test_family_matches_hand_values(name):
    exact = checked(FAMILIES[name], "auto")
    assert exact.inference == "conjugate"
    np.testing.assert_allclose(frequencies(exact, 4000), exact.prob_best(), atol=0.036)
    if name != "Categorical":
        assert exact.summary().loc["A", "mean"] == pytest.approx(FAMILIES[name].value)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_family_matches_the_sampler(name):
    exact, sampled = (checked(FAMILIES[name], inference) for inference in both_paths)
    np.testing.assert_allclose(sampled.prob_best(), exact.prob_best(), atol=0.02)
    assert sampled.view().refit.log_evidence == pytest.approx(
        exact.view().refit.log_evidence, abs=0.2
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_one_at_a_time_equals_a_batch(name):
    family = FAMILIES[name]
    model = build(family.body, 2)
    stepwise, batched = bb.Bandit(model), bb.Bandit(model)
    for reward in family.rewards[::-1]:
        stepwise.update("A", reward, repeats=2)
    batched.update_from(log_of(A=family.rewards * 2))
    np.testing.assert_allclose(
        stepwise._learner.posterior.state, batched._learner.posterior.state, atol=1e-12
    )


def test_evidence_by_hand():
    bandit = bb.Bandit(bb.models.beta_bernoulli(["A", "B"], 2, 3))
    bandit.update_from(log_of(A=[1, 1, 0], B=[0]))
    expected = special.betaln(4, 4) + special.betaln(2, 4) - 2 * special.betaln(2, 3)
    assert bandit.diagnose().log_evidence == pytest.approx(expected)


COVARIANCE = np.array([[1, 0.8, 0.2], [0.8, 2, -0.3], [0.2, -0.3, 0.5]])
FEATURES = np.array([[1.0, 0], [1, 1], [-1, 2]])
PRIOR_MEAN = np.array([0.5, 0, -1])


def nested():
    top = pm.Normal("top", 1, 2)
    return pm.Normal("mean", 2 * pm.Normal("middle", top, 0.5) - 1, [1, 2, 3], **ARM)


def walk(sigma=0.7, start=lambda: pm.Normal.dist(1, 2), mu=0.5):
    return pm.GaussianRandomWalk("m", mu, sigma, init_dist=start(), **ARM)


def autoregression(rho=(0.6,), sigma=0.5, start=lambda: pm.Normal.dist(1, 2), **options):
    return pm.AR("m", rho, sigma=sigma, init_dist=start(), **options, **ARM)


STEPS = np.arange(3)
WALK = 4 + 0.49 * np.minimum.outer(STEPS, STEPS)
# Each arm in terms of independent standard normals.
FIRST_ORDER = np.array([[2, 0, 0], [1.2, 0.5, 0], [0.72, 0.3, 0.5]])
SECOND_ORDER = np.array([[2, 0, 0], [0, 2, 0], [-0.6, 1.2, 0.5]])

GAUSSIAN = {
    "random walk": (walk, 1 + 0.5 * STEPS, WALK),
    "random walk with an unknown drift": (
        lambda: walk(mu=pm.Normal("drift", 0.5, 3)),
        1 + 0.5 * STEPS,
        WALK + 9 * np.outer(STEPS, STEPS),
    ),
    "autoregression": (autoregression, 0.6**STEPS, FIRST_ORDER @ FIRST_ORDER.T),
    "second order with a constant": (
        lambda: autoregression([2, 0.6, -0.3], constant=True),
        np.array([1, 1, 2.3]),
        SECOND_ORDER @ SECOND_ORDER.T,
    ),
    "covariance": (lambda: pm.MvNormal("m", PRIOR_MEAN, COVARIANCE, **ARM), PRIOR_MEAN, COVARIANCE),
    "precision": (
        lambda: pm.MvNormal("m", PRIOR_MEAN, tau=np.linalg.inv(COVARIANCE), **ARM),
        PRIOR_MEAN,
        COVARIANCE,
    ),
    "Cholesky factor": (
        lambda: pm.MvNormal("m", PRIOR_MEAN, chol=np.linalg.cholesky(COVARIANCE), **ARM),
        PRIOR_MEAN,
        COVARIANCE,
    ),
    "nested": (nested, np.ones(3), 17 + np.diag([1, 4, 9])),
    "arm features": (
        lambda: FEATURES @ pm.Normal("w", 1, 2, shape=2) + 3,
        FEATURES.sum(axis=1) + 3,
        4 * FEATURES @ FEATURES.T,
    ),
    "groups": (
        lambda: pm.Normal("g", shape=2)[[0, 0, 1]] + pm.Normal("own", 0, 0.5, **ARM),
        np.zeros(3),
        np.array([[1.25, 1, 0], [1, 1.25, 0], [0, 0, 1.25]]),
    ),
}


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("name", GAUSSIAN)
def test_linear_gaussian_matches_conditioning(name, inference):
    write_mean, mean, covariance = GAUSSIAN[name]
    model = build(lambda: pm.Normal("reward", write_mean(), 1.5, **ARM))
    bandit = bb.Bandit(model, inference=inference, random_seed=2)
    bandit.update_from(log_of(A=[2, 1], C=[-1]))

    seen, rewards = [0, 0, 2], np.array([2, 1, -1])
    predictive = covariance[np.ix_(seen, seen)] + 1.5**2 * np.eye(3)
    gain = covariance[:, seen] @ np.linalg.inv(predictive)
    tree, effective = tree_of(bandit)
    deviations = draws_of(tree, "expected_reward") - (mean + gain @ (rewards - mean[seen]))
    assert_mean(deviations, 0, effective)
    assert_mean(
        deviations[:, None] * deviations[..., None], covariance - gain @ covariance[seen], effective
    )
    evidence = stats.multivariate_normal(mean[seen], predictive).logpdf(rewards)
    tolerance = 1e-9 if inference == "conjugate" else 0.2
    assert bandit.view().refit.log_evidence == pytest.approx(evidence, abs=tolerance)


def test_an_autoregression_for_each_arm_is_exact():
    def body():
        start, rho = pm.Normal.dist(1, 2), [[0.6], [0.0]]
        path = pm.AR("m", rho, sigma=0.5, init_dist=start, shape=(2, 3))
        pm.Normal("reward", path[:, -1], 1, **ARM)

    tree, effective = tree_of(bb.Bandit(build(body, 2), inference="conjugate", random_seed=0))
    deviations = draws_of(tree, "expected_reward") - [0.36, 0]
    assert_mean(deviations, 0, effective)
    assert_mean(deviations**2, [FIRST_ORDER[-1] @ FIRST_ORDER[-1], 0.25], effective)


@pytest.mark.parametrize("inference", both_paths)
def test_context_gives_a_ridge_regression(inference):
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(20, 3)), rng.normal(size=20)
    bandit = bb.Bandit(bb.models.linear(2, 3), context=["x"], inference=inference, random_seed=3)
    for row, reward in zip(x, y, strict=True):
        bandit.update(0, reward, {"x": row})
    weights = np.linalg.solve(x.T @ x + np.eye(3), x.T @ y)
    tree, effective = tree_of(bandit)
    deviations = draws_of(tree, "weights") - [weights, np.zeros(3)]
    assert_mean(deviations, 0, effective)
    assert_mean(deviations[:, 0] ** 2, np.linalg.inv(x.T @ x + np.eye(3)).diagonal(), effective)

    new = np.array([1.0, -2, 0.5])
    variance = new @ np.linalg.solve(x.T @ x + np.eye(3), new) + new @ new
    expected = stats.norm.cdf(weights @ new / np.sqrt(variance))
    assert bandit.prob_best({"x": new})[0] == pytest.approx(expected, abs=0.02)
    assert frequencies(bandit, 4000, context={"x": new})[0] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("inference", both_paths)
def test_draws_are_joint(inference):
    model = build(lambda: pm.Normal("reward", pm.Normal("mu") + np.array([0, 0.1]), 1, **ARM), 2)
    bandit = bb.Bandit(model, inference=inference, random_seed=0)
    assert frequencies(bandit, 500).tolist() == [0, 1]
    assert bandit.prob_best().values.tolist() == [0, 1]


@pytest.mark.parametrize("inference", both_paths)
def test_correlation_survives_updates(inference):
    model = build(lambda: pm.Normal("reward", pm.Normal("a") + pm.Normal("b"), 1, **ARM), 2)
    bandit = bb.Bandit(model, inference=inference, random_seed=0)
    bandit.update("A", 1)
    bandit.update("A", 1)
    tree, effective = tree_of(bandit)
    total = draws_of(tree, "a") + draws_of(tree, "b")
    assert_mean(total, 0.8, effective)
    assert_mean((total - 0.8) ** 2, 0.4, effective)


@pytest.mark.parametrize("inference", both_paths)
def test_draws_have_the_spread_of_the_mean(inference):
    bandit = bb.Bandit(bb.models.gaussian(2), inference=inference, random_seed=0)
    for _ in range(99):
        bandit.update(0, 0.0)
    tree, effective = tree_of(bandit)
    assert_mean(draws_of(tree, "mean")[:, 0] ** 2, 0.01, effective)


@pytest.mark.slow
@pytest.mark.parametrize("inference", both_paths)
def test_a_direction_that_is_never_seen_keeps_its_variance(inference):
    bandit = bb.Bandit(bb.models.linear(2, 2), context=["x"], inference=inference, random_seed=0)
    for _ in range(20_000):
        bandit.update(0, 1.0, {"x": [1, 1]})
    tree, effective = tree_of(bandit)
    weights = draws_of(tree, "weights")[:, 0]
    assert_mean((weights[:, 0] - weights[:, 1]) ** 2, 2, effective)


def test_independent_arms_keep_no_joint_covariance():
    bandit = bb.Bandit(bb.models.gaussian(20_000))
    assert bandit._learner.posterior.state[0].size == 4 * 20_000


def test_an_infinite_mean_is_reported_as_infinite():
    bandit = bb.Bandit(bb.models.gamma_exponential(2, alpha=1.0))
    bandit.update(0, 2.0)
    assert bandit.summary()["mean"].tolist() == [pytest.approx(4), np.inf]
    sampled = bb.Bandit(bb.models.gamma_exponential(2, alpha=1.0), inference="mcmc", random_seed=0)
    assert not np.isfinite(sampled.summary()["mean"]).any()


def p(**changes):
    return pm.Beta("p", **{"alpha": 1, "beta": 1} | changes, **ARM)


def mu(*parameters, **options):
    return pm.Normal("mu", *parameters, **options, **ARM)


def with_potential():
    pm.Potential("tilt", 3 * (rate := p())[0])
    return rate


def with_side_data():
    pm.Binomial("earlier", 10, rate := p(), observed=[3, 4, 5])
    return rate


def unmatched_variance():
    variance = pm.InverseGamma("variance", 3, 2, **ARM)
    pm.Normal("reward", mu(0, variance), pt.sqrt(variance), **ARM)


def bernoulli(rate):
    return lambda: pm.Bernoulli("reward", rate(), **ARM)


def normal(mean, noise=lambda: 1):
    return lambda: pm.Normal("reward", mean(), noise(), **ARM)


def rate():
    return pm.Gamma("rate", 3, 1, **ARM)


NEAR_MISSES = {
    "a Potential": bernoulli(with_potential),
    "side data": bernoulli(with_side_data),
    "a hyperprior": bernoulli(lambda: p(alpha=pm.Gamma("a", 2, 1))),
    "a scaled probability": bernoulli(lambda: 0.9 * p()),
    "a complement of a square": bernoulli(lambda: 1 - p() ** 2),
    "an average of two arms": bernoulli(lambda: (lambda own: (own + own[::-1]) / 2)(p())),
    "a product of two arms": bernoulli(lambda: (lambda own: pt.sqrt(own * own[::-1]))(p())),
    "a truncated prior": bernoulli(lambda: pm.Truncated("p", pm.Beta.dist(1, 1), upper=0.5, **ARM)),
    "a narrower Uniform": bernoulli(lambda: pm.Uniform("p", 0, 0.5, **ARM)),
    "a Beta on the logit": lambda: pm.Bernoulli("reward", logit_p=p(), **ARM),
    "a NegativeBinomial by its mean": lambda: pm.NegativeBinomial("reward", p(), 3, **ARM),
    "an offset rate": lambda: pm.Poisson("reward", rate() + 1, **ARM),
    "a Gamma scale": lambda: pm.Exponential("reward", scale=rate(), **ARM),
    "zero inflation": lambda: pm.ZeroInflatedPoisson("reward", 0.5, rate(), **ARM),
    "an ordering": normal(lambda: mu(transform=pm.distributions.transforms.ordered)),
    "a square": normal(lambda: mu() ** 2),
    "a product": normal(lambda: mu() * pm.Normal("gain")),
    "a floor": normal(lambda: pt.maximum(mu(), 0)),
    "an unknown spread": normal(lambda: mu(0, pm.HalfNormal("tau"))),
    "unknown noise": normal(mu, lambda: pm.HalfNormal("noise")),
    "noise from a Normal": normal(mu, lambda: pt.exp(pm.Normal("log_noise"))),
    "a variance in place of a deviation": unmatched_variance,
    "a truncated reward": lambda: pm.TruncatedNormal("reward", mu(), 1, lower=0, **ARM),
    "a LogNormal prior": normal(lambda: pm.LogNormal("mu", **ARM)),
    "a walk of unknown spread": normal(lambda: walk(pm.HalfNormal("step"))),
    "a walk from a heavy tail": normal(lambda: walk(start=lambda: pm.StudentT.dist(3))),
    "a walk of heavy steps": normal(
        lambda: pm.RandomWalk(
            "m", init_dist=pm.Normal.dist(), innovation_dist=pm.Laplace.dist(0, 1), **ARM
        )
    ),
    "an unknown coefficient": normal(lambda: autoregression(pm.Normal("rho", 0, 0.3, shape=1))),
    "shocks of unknown size": normal(lambda: autoregression(sigma=pm.HalfNormal("shock"))),
    "a heavy first term": normal(lambda: autoregression(start=lambda: pm.StudentT.dist(3))),
    "Normal draws under another density": normal(
        lambda: pm.CustomDist(
            "m",
            0.0,
            dist=lambda at, size: pm.Normal.dist(at, size=size),
            logp=lambda x, at: pm.logp(pm.Laplace.dist(at, 1), x),
            **ARM,
        )
    ),
    "a zero-sum prior": normal(lambda: pm.ZeroSumNormal("mu", **ARM)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_not_taken_for_conjugate(name):
    model = build(NEAR_MISSES[name])
    assert bb.Bandit(model, bb.Uniform()).inference in ("quadrature", "mcmc")
    with pytest.raises(bb.ModelError, match="does not suit conjugate: "):
        bb.Bandit(model, inference="conjugate")


def test_beta_draws_have_the_beta_distribution():
    alpha, beta = np.array([[0.4, 1, 1, 1.3, 3, 40], [2, 1, 60, 2.5, 900, 35]])
    bandit = bb.Bandit(bb.models.beta_bernoulli(6, alpha, beta), random_seed=0)
    levels = stats.beta.cdf(draws_of(bandit.posterior(draws=100_000), "p"), alpha, beta)
    assert stats.kstest(levels, "uniform").pvalue.min() > 0.001 / len(alpha)


@pytest.mark.parametrize("shapes", [[0.3, 1.0, 40], [0.02, 0.5, 0.1], [2, 3, 1]])
def test_dirichlet_draws_with_shapes_on_both_sides_of_one(shapes):
    def body():
        p = pm.Dirichlet("p", shapes, shape=(2, 3))
        pm.Categorical("reward", p, **ARM)
        pm.Deterministic("expected_reward", p[:, 0], **ARM)

    draws = draws_of(bb.Bandit(build(body, 2), random_seed=0).posterior(), "expected_reward")
    exact = stats.beta(shapes[0], sum(shapes[1:]))
    assert stats.kstest(draws[:, 0], exact.cdf).pvalue > 1e-3
