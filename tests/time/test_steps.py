"""Steps of many kinds, against paths that NumPy draws from the prior and weights by the rows."""

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, build, frequencies
from scipy import special

import bayesbandit as bb

N_PATHS, TRIALS = 400_000, 15
CLICKS = np.array([[3, 6], [5, 5], [9, 6], [10, 7]])
PRICES = np.array([0.0, 1.0, -1.0, 0.5])
COVARIANCE = np.array([[0.3, 0.25], [0.25, 0.4]])
SHAPE = N_PATHS, 2


def correlated():
    pm.MvNormal("next_logit", logit := pm.Normal("logit", **ARM), COVARIANCE, **ARM)
    pm.Bernoulli("reward", logit_p=logit, **ARM)


def correlated_paths(rng):
    logit = rng.normal(size=SHAPE)
    while True:
        yield special.expit(logit)
        logit = logit + rng.multivariate_normal([0, 0], COVARIANCE, N_PATHS)


def beta_steps():
    p, memory = pm.Beta("p", 4, 4, **ARM), pm.Uniform("memory", 10, 40)
    pm.Beta("next_p", 1 + memory * p, 1 + memory * (1 - p), **ARM)
    pm.Bernoulli("reward", p, **ARM)


def beta_steps_paths(rng):
    p, memory = rng.beta(4, 4, SHAPE), rng.uniform(10, 40, (N_PATHS, 1))
    while True:
        yield p
        p = rng.beta(1 + memory * p, 1 + memory * (1 - p))


def widening():
    odds, size = pm.LogNormal("odds", **ARM), pm.HalfNormal("size", 0.5)
    pm.Weibull("next_odds", 1 / size + 1, odds, **ARM)
    pm.Bernoulli("reward", odds / (1 + odds), **ARM)


def widening_paths(rng):
    odds, size = rng.lognormal(size=SHAPE), abs(rng.normal(0, 0.5, (N_PATHS, 1)))
    while True:
        yield odds / (1 + odds)
        odds = odds * rng.weibull(1 / size + 1, SHAPE)


def change_points():
    logit, level = pm.Normal("logit", **ARM), pm.Normal("level", 0, 0.5)
    pm.Mixture("next_logit", [0.8, 0.2], [pm.DiracDelta.dist(logit), pm.Normal.dist()], **ARM)
    pm.Bernoulli("reward", logit_p=level + logit, **ARM)


def change_points_paths(rng):
    logit, level = rng.normal(size=SHAPE), rng.normal(0, 0.5, (N_PATHS, 1))
    while True:
        yield special.expit(level + logit)
        logit = np.where(rng.random(SHAPE) < 0.8, logit, rng.normal(size=SHAPE))


def ordered_at_first():
    transform = pm.distributions.transforms.ordered
    logit = pm.Normal("logit", transform=transform, initval=np.array([-1.0, 1.0]), **ARM)
    pm.Normal("next_logit", logit, pm.HalfNormal("step", 0.5), **ARM)
    pm.Bernoulli("reward", logit_p=logit, **ARM)


def ordered_at_first_paths(rng):
    logit, step = np.sort(rng.normal(size=SHAPE)), abs(rng.normal(0, 0.5, (N_PATHS, 1)))
    while True:
        yield special.expit(logit)
        logit = rng.normal(logit, step)


def tilted_at_first():
    logit = pm.Normal("logit", **ARM)
    pm.Potential("tilt", logit[1] - logit[0])
    pm.Normal("next_logit", logit, pm.HalfNormal("step", 0.5), **ARM)
    pm.Bernoulli("reward", logit_p=logit, **ARM)


def tilted_at_first_paths(rng):
    logit, step = rng.normal([-1, 1], 1, SHAPE), abs(rng.normal(0, 0.5, (N_PATHS, 1)))
    while True:
        yield special.expit(logit)
        logit = rng.normal(logit, step)


def positive_at_first():
    logit = pm.HalfNormal("logit", **ARM)
    pm.Normal("next_logit", logit, pm.HalfNormal("step", 0.5), **ARM)
    pm.Bernoulli("reward", logit_p=logit - 0.5, **ARM)


def positive_at_first_paths(rng):
    logit, step = abs(rng.normal(size=SHAPE)), abs(rng.normal(0, 0.5, (N_PATHS, 1)))
    while True:
        yield special.expit(logit - 0.5)
        logit = rng.normal(logit, step)


def summing_to_zero_at_first():
    logit = pm.ZeroSumNormal("logit", **ARM)
    pm.Normal("next_logit", logit, 0.7, **ARM)
    pm.Bernoulli("reward", logit_p=logit - 1, **ARM)


def summing_to_zero_at_first_paths(rng):
    logit = rng.normal(size=SHAPE)
    logit -= logit.mean(axis=1, keepdims=True)
    while True:
        yield special.expit(logit - 1)
        logit = rng.normal(logit, 0.7)


def apart_at_first():
    p = pm.Uniform("p", [0, 0.4], [0.4, 1], **ARM)
    pm.Beta("next_p", 1 + 10 * p, 1 + 10 * (1 - p), **ARM)
    pm.Bernoulli("reward", p, **ARM)


def apart_at_first_paths(rng):
    p = rng.uniform([0, 0.4], [0.4, 1], SHAPE)
    while True:
        yield p
        p = rng.beta(1 + 10 * p, 1 + 10 * (1 - p))


def positive_and_ordered_at_first():
    transform = pm.distributions.transforms.ordered
    logit = pm.HalfNormal("logit", transform=transform, initval=np.array([1.5, 2.0]), **ARM)
    pm.Normal("next_logit", logit, 0.5, **ARM)
    pm.Bernoulli("reward", logit_p=logit - 1, **ARM)


def positive_and_ordered_at_first_paths(rng):
    logit = np.sort(abs(rng.normal(size=SHAPE)))
    while True:
        yield special.expit(logit - 1)
        logit = rng.normal(logit, 0.5)


def shares():
    share = pm.Dirichlet("share", np.full(2, 3.0), **ARM)
    pm.Dirichlet("next_share", 1 + 10 * share, **ARM)
    pm.Bernoulli("reward", share, **ARM)


def shares_paths(rng):
    first = rng.beta(3, 3, N_PATHS)
    while True:
        yield np.column_stack([first, 1 - first])
        first = rng.beta(1 + 10 * first, 11 - 10 * first)


def around_the_first_level():
    pm.Normal("next_level", level := pm.Normal("level"), 0.4)
    pm.Bernoulli("reward", logit_p=level + pm.Normal("effect", level / 2, **ARM), **ARM)


def around_the_first_level_paths(rng):
    effect = rng.normal((level := rng.normal(size=(N_PATHS, 1))) / 2, 1, SHAPE)
    while True:
        yield special.expit(level + effect)
        level = rng.normal(level, 0.4)


def priced():
    pm.Normal("next_logit", logit := pm.Normal("logit", **ARM), 0.4, **ARM)
    pm.Bernoulli("reward", logit_p=logit + pm.Normal("slope") * pm.Data("price", 0.0), **ARM)


def priced_paths(rng):
    logit, slope = rng.normal(size=SHAPE), rng.normal(size=(N_PATHS, 1))
    for price in PRICES:
        yield special.expit(logit + slope * price)
        logit = rng.normal(logit, 0.4)


def fitted(body):
    contexts = {"price": PRICES.repeat(2)} if body is priced else {}
    bandit = bb.Bandit(build(body, 2), context=list(contexts), random_seed=0)
    log = {"arm": ["A", "B"] * 4, "reward": CLICKS.ravel(), "n": TRIALS, "day": np.arange(8) // 2}
    bandit.update_from(log | contexts, trials="n", time="day")
    return bandit, {name: values[-1] for name, values in contexts.items()} or None


@np.errstate(divide="ignore")
def exact(body):
    """P(A is best) and the log evidence, and the relative error of either."""
    log_weights, paths = 0.0, globals()[f"{body.__name__}_paths"](np.random.default_rng(0))
    for clicks, p in zip(CLICKS, paths, strict=False):
        log_weights += np.log(p) @ clicks + np.log1p(-p) @ (TRIALS - clicks)
    weights = special.softmax(log_weights)
    evidence = special.logsumexp(log_weights, b=1 / N_PATHS)
    return weights @ (p[:, 0] > p[:, 1]), evidence, np.linalg.norm(weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        *(ordered_at_first, positive_and_ordered_at_first, summing_to_zero_at_first),
        *(apart_at_first, shares, widening),
    ],
)
def test_choices_follow_steps_beyond_the_first_constraints(body):
    (bandit, context), (p, _, error) = fitted(body), exact(body)
    # A cloud is worth about a quarter of its 2,000 particles, after a few resamplings.
    error = np.sqrt(p * (1 - p) * (error**2 + 1 / 500 + 1 / 2000))
    assert abs(frequencies(bandit, 2000, context=context)[0] - p) < 4.5 * error


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        *(correlated, beta_steps, change_points, priced),
        *(tilted_at_first, positive_at_first, around_the_first_level),
    ],
)
def test_looks_and_evidence(body):
    (bandit, context), (p, evidence, error) = fitted(body), exact(body)
    assert abs(bandit.prob_best(context)[0] - p) < 4.5 * np.hypot(0.01, error / 2)
    report = bandit.diagnose(context)
    assert abs(report.log_evidence - evidence) < 4.5 * np.hypot(report.log_evidence_error, error)
    assert not report.sampler_problems


@pytest.mark.parametrize("body", [ordered_at_first, positive_at_first])
def test_pymc_can_start_from_the_model_of_all_periods(body):
    model = fitted(body)[0].to_pymc()
    assert np.isfinite(model.compile_logp(mode="FAST_COMPILE")(model.initial_point()))


@pytest.mark.parametrize("body", [widening, shares])
def test_a_step_that_pymc_cannot_unroll_is_named(body):
    with pytest.raises(bb.ModelError, match=r"(Weibull|Dirichlet) step cannot be unrolled"):
        fitted(body)[0].to_pymc()


@pytest.mark.parametrize("shape", [(1,), (2, 1)])
def test_a_parameter_that_moves_may_have_an_axis_of_one(shape):
    def body():
        pm.Normal("next_x", x := pm.Normal("x", shape=shape), 0.3, shape=shape)
        pm.Bernoulli("reward", logit_p=x[..., 0] * np.array([1, -1]), **ARM)

    bandit = bb.Bandit(build(body, 2), random_seed=0)
    bandit.update("A", 1, repeats=40)
    assert frequencies(bandit, 100)[0] > 0.9
