"""The finite-horizon index, against its definition and against the least possible regret."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, assert_mean, build, simulate
from scipy import optimize, stats

import bayesbandit as bb
from bayesbandit.cli.loading import load_policy


def scores(bandit):
    return bandit._agent.rule.scores(bandit._learner.situation)[0]


def beta_index(alpha, beta, left):
    """The sure reward at which playing on is worth nothing more."""

    def worth(sure):
        value = np.zeros(left + 1)
        for played in reversed(range(left)):
            p = (alpha + np.arange(played + 1)) / (alpha + beta + played)
            going_on = p - sure + p * value[1:] + (1 - p) * value[:-1]
            value = going_on.clip(0)
        return going_on[0]

    return optimize.brentq(worth, 0, 1, xtol=1e-6)


def normal_index(mean, sd, noise, left):
    leads, value = np.linspace(-8 * sd, 8 * sd, 2001), np.zeros(2001)
    z, weights = np.polynomial.hermite_e.hermegauss(61)
    variances = 1 / (1 / sd**2 + np.arange(left + 1) / noise**2)
    for step in np.sqrt(-np.diff(variances))[::-1]:
        going_on = leads + np.interp(leads[:, None] + step * z, leads, value) @ weights / sum(
            weights
        )
        value = going_on.clip(0)
    return mean - np.interp(0, going_on, leads)


@pytest.mark.parametrize(
    ("left", "deviations"),
    [(2, 0.01), (30, 0.01), (700, 0.01), pytest.param(4000, 0.06, marks=pytest.mark.slow)],
)
def test_beta_indices_match_their_definition(left, deviations):
    alpha, beta = np.array([1, 0.5, 3, 200]), np.array([1, 0.5, 90, 150])
    bandit = bb.Bandit(bb.models.beta_bernoulli(4, alpha, beta), bb.Gittins(left + 5))
    bandit.update_from({"arm": [0], "reward": [4], "n": [5]}, trials="n")
    alpha[0], beta[0] = 5, 2
    exact = [beta_index(*pair, left) for pair in zip(alpha, beta, strict=True)]
    assert np.all(abs(scores(bandit) - exact) < deviations * stats.beta.std(alpha, beta))


def binomial_index(alpha, beta, left, trials):
    def chances(played):
        successes = np.arange(played * trials + 1)[:, None]
        shapes = alpha + successes, beta + played * trials - successes
        return stats.betabinom.pmf(np.arange(trials + 1), trials, *shapes)

    tables = [chances(played) for played in reversed(range(left))]

    def worth(sure):
        value = np.zeros(left * trials + 1)
        for table in tables:
            after = np.lib.stride_tricks.sliding_window_view(value, trials + 1)
            going_on = np.sum(table * (np.arange(trials + 1) - sure + after), axis=1)
            value = going_on.clip(0)
        return going_on[0]

    return optimize.brentq(worth, 0, trials, xtol=1e-6)


@pytest.mark.parametrize(
    ("left", "trials", "deviations"),
    [(1, [3, 3, 20], 0.01), (16, [3, 3, 20], 0.01), (32, [50, 100, 100], 0.06)],
)
def test_binomial_indices_match_their_definition(left, trials, deviations):
    alpha, beta = np.array([1, 0.5, 200]), np.array([1, 9, 150])
    model = build(lambda: pm.Binomial("reward", trials, pm.Beta("p", alpha, beta, **ARM), **ARM), 3)
    (bandit := bb.Bandit(model, bb.Gittins(left + 1))).update("A", 2)
    alpha, beta = np.array([3, 0.5, 200]), np.array([trials[0] - 1, 9, 150])
    exact = [binomial_index(a, b, left, n) for a, b, n in zip(alpha, beta, trials, strict=True)]
    assert np.all(abs(scores(bandit) - exact) < deviations * stats.beta.std(alpha, beta) * trials)


@pytest.mark.parametrize("left", [2, 25, 150])
def test_normal_indices_match_their_definition(left):
    model = bb.models.gaussian(3, mu=[0, 1, -2], sigma=[2, 0.3, 20], noise=2)
    (bandit := bb.Bandit(model, bb.Gittins(left + 3))).update(0, 4.0, repeats=3)
    means, sds = [3, 1, -2], np.array([1, 0.3, 20])
    exact = [normal_index(*pair, 2, left) for pair in zip(means, sds, strict=True)]
    assert np.all(abs(scores(bandit) - exact) < 0.01 * sds)


@pytest.mark.parametrize(("trials", "left"), [(1, 10**7), (10_000, 1000), (100_000, 100)])
def test_a_nearly_normal_beta_has_the_normal_index(trials, left):
    sd, noise = stats.beta.std(5000, 5000) * trials, np.sqrt(trials) / 2
    both = (
        bb.models.beta_binomial(2, trials, 5000, 5000),
        bb.models.gaussian(2, trials / 2, sd, noise),
    )
    beta, normal = (scores(bb.Bandit(model, bb.Gittins(left))) for model in both)
    np.testing.assert_allclose(beta, normal, rtol=0, atol=0.06 * sd)


def test_a_cost_is_the_mirror_image_of_a_reward():
    def body():
        pm.Bernoulli("reward", p := pm.Beta("p", [1, 2], [3, 9], **ARM), **ARM)
        pm.Deterministic("expected_reward", 5 - 2 * p, **ARM)

    expected = [3 + 2 * beta_index(3, 1, 40), 3 + 2 * beta_index(9, 2, 40)]
    np.testing.assert_allclose(
        scores(bb.Bandit(build(body, 2), bb.Gittins(40))), expected, atol=4e-3
    )


@pytest.mark.parametrize("horizon", [1, 10, 11])
def test_from_the_last_round_on_it_is_greedy(horizon):
    bandit = bb.Bandit(bb.models.beta_bernoulli(2), bb.Gittins(horizon))
    bandit.update_from({"arm": [0], "reward": [6], "n": [10]}, trials="n")
    np.testing.assert_allclose(scores(bandit), [7 / 12, 1 / 2])


def test_it_is_saved_and_named_on_the_command_line(tmp_path):
    model = bb.models.gaussian(2)
    (bandit := bb.Bandit(model, load_policy("gittins:horizon=50"))).update(0, 1.0)
    bandit.save(tmp_path / "bandit.nc")
    loaded = bb.load(tmp_path / "bandit.nc", model)
    assert repr(loaded.policy) == "Gittins(horizon=50)"
    np.testing.assert_array_equal(scores(loaded), scores(bandit))
    with pytest.raises(ValueError, match="horizon must be a whole number"):
        bb.Gittins(0)


def final_regret(model, policy, horizon, replications):
    study = simulate(bb.Bandit(model, policy), model, horizon=horizon, replications=replications)
    return study["regret"].isel(t=-1).squeeze().values


@pytest.mark.slow
def test_two_arms_have_all_but_the_least_regret():
    @cache
    def best(first, second, left):
        if not left:
            return 0.0
        return max(
            (
                a * (1 + best(*sorted([(a + 1, b), other]), left - 1))
                + b * best(*sorted([(a, b + 1), other]), left - 1)
            )
            / (a + b)
            for (a, b), other in [(first, second), (second, first)]
        )

    least = 60 * 2 / 3 - best((1, 1), (1, 1), 60)
    assert least == pytest.approx(1.438, abs=5e-4)
    assert_mean(final_regret(bb.models.beta_bernoulli(2), bb.Gittins(60), 60, 20_000), least)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "known", "error"), [(bb.Gittins(200), 9.23, 0.09), (bb.Thompson(), 17.75, 0.08)]
)
def test_ten_arms_match_an_independent_simulation(policy, known, error):
    regret = final_regret(bb.models.beta_bernoulli(10), policy, 200, 4000)
    assert abs(regret.mean() - known) < 4 * np.hypot(stats.sem(regret), error)
