"""Learnt priors, against closed forms and quadrature."""

import os
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, assert_mean, build, draws_of
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.inference.density.coordinates import StandardisedPrior
from bayesbandit.model.problem import read_model
from bayesbandit.model.sharing import split_shared
from bayesbandit.priors.fitting import summarise, with_fixed, with_prior
from bayesbandit.priors.hierarchy import Hierarchy, read_past
from bayesbandit.schema.fields import Layout

GAUSSIAN = bb.models.hierarchical_gaussian(list("AB"), spread=1.0)
TWOS = pd.DataFrame({"experiment": [1, 1, 2, 2, 3, 3], "arm": list("ABABAB"), "reward": 2.0})


def fit(model, past, shared, **options):
    return bb.fit_prior(model, past, shared=shared, random_seed=0, **options)


def assert_posterior_mean(model, name, expected):
    effective = az.ess(model.idata, var_names=name, method="mean")[name].values.min()
    assert_mean(draws_of(model.idata, name), expected, effective)


def rates():
    a, b = pm.Gamma("a", 2, 0.5), pm.Gamma("b", 2, 0.1, initval=20.0)
    pm.Bernoulli("reward", pm.Beta("p", a, b, **ARM), **ARM)


def totals(n_experiments, seed=0):
    """Of one to six arms each, with labels of their own."""
    rng = np.random.default_rng(seed)
    experiment = np.repeat(np.arange(n_experiments), rng.integers(1, 7, n_experiments))
    clicks = rng.binomial(200, rng.beta(3, 20, len(experiment)))
    arm = [f"headline {i}" for i in range(len(clicks))]
    return pd.DataFrame({"experiment": experiment, "arm": arm, "reward": clicks, "n": 200})


def test_a_gaussian_hierarchy_gives_the_known_prior_and_stays_exact():
    model = fit(GAUSSIAN, TWOS, ["level"])
    assert_posterior_mean(model, "level", 1.5)
    means = pm.draw(model["mean"], 50_000, random_seed=0)
    assert_mean(means, 1.5, effective=1000 * 1.25 / 0.25)
    # The level's variance of 0.25 has a standard error of 0.25 √(2 / 1000).
    np.testing.assert_allclose(np.cov(means.T), [[1.25, 0.25], [0.25, 1.25]], atol=0.05)
    assert bb.Bandit(model).inference == "conjugate"
    assert az.summary(model.idata).index.tolist() == ["level"]
    assert [rv.name for rv in GAUSSIAN.free_RVs] == ["level", "mean", "reward"]


@pytest.mark.slow
def test_a_beta_hierarchy_with_any_number_of_arms_matches_quadrature():
    past = totals(12)
    a, b = np.meshgrid(np.linspace(0.1, 15, 300), np.linspace(0.5, 100, 300))
    logp = stats.gamma.logpdf(a, 2, scale=2) + stats.gamma.logpdf(b, 2, scale=10)
    logp += sum(stats.betabinom.logpmf(k, 200, a, b) for k in past["reward"])
    mass = special.softmax(logp)
    model = fit(build(rates, 2), past, ["a", "b"], trials="n")
    assert_posterior_mean(model, "a", (mass * a).sum())
    assert_posterior_mean(model, "b", (mass * b).sum())

    # The two are so correlated that the mean rate is far surer than either.
    share = np.divide(*pm.draw([model["a"], model["a"] + model["b"]], 20_000, random_seed=0))
    exact = np.sqrt(np.cov((a / (a + b)).ravel(), aweights=mass.ravel(), ddof=0))
    assert share.std() == pytest.approx(exact, rel=4.5 / np.sqrt(2 * 1000))
    assert bb.Bandit(model).choose() in "AB"

    fixed = fit(build(rates, 2), past, ["a", "b"], trials="n", point=True)
    assert fixed["a"].eval() == pytest.approx(np.median(draws_of(fixed.idata, "a")), rel=1e-4)
    assert bb.Bandit(fixed).inference == "conjugate"


@pytest.mark.slow
def test_a_funnel_is_fitted_and_its_skew_is_kept():
    def body():
        tau = pm.HalfNormal("tau", 1)
        pm.Normal("reward", pm.Normal("mean", 0, tau, **ARM), 1, **ARM)

    past = TWOS.assign(reward=[0.3, -0.5, 0.1, 0.9, -0.2, 0.0])
    tau = np.linspace(0.0005, 5, 5000)
    logp = stats.norm.logpdf(past[["reward"]], 0, np.hypot(1, tau)).sum(axis=0) - tau**2 / 2
    model = fit(build(body), past, "tau")
    assert_posterior_mean(model, "tau", special.softmax(logp) @ tau)
    draws = pm.draw(model["tau"], 20_000, random_seed=0)
    below = special.softmax(logp).cumsum()
    assert abs(np.searchsorted(np.sort(draws), tau) / len(draws) - below).max() < 0.05


def heavy():
    pm.Normal("reward", pm.Normal("mean", 0, pm.HalfCauchy("spread", 1), **ARM), 1, **ARM)


def assert_tails_of_the_spread(model, effective):
    """After one experiment that saw 1 and -1. Each share is within a count's error of its level."""
    spread = np.geomspace(1e-6, 1e3, 20_000)
    below = special.softmax(np.log(spread / (1 + spread**2) ** 2) - 1 / (1 + spread**2)).cumsum()
    levels, draws = np.array([0.01, 0.99, 0.999]), pm.draw(model["spread"], 400_000, random_seed=0)
    np.testing.assert_allclose(np.interp(levels, below, spread), [0.010, 4.3, 9.5], rtol=0.05)
    found = np.interp(np.quantile(draws, levels), spread, below)
    assert np.all(abs(found - levels) < 4 * np.sqrt(levels * (1 - levels) / effective))


@pytest.mark.slow
def test_a_heavy_tail_is_not_cut_short():
    past = pd.DataFrame({"experiment": 1, "arm": ["A", "B"], "reward": [1.0, -1.0]})
    model = fit(build(heavy, 2), past, ["spread"], draws=4000)
    assert_tails_of_the_spread(model, az.ess(model.idata, method="tail")["spread"].item())


@pytest.mark.slow
def test_a_tail_that_only_short_steps_reach_is_kept():
    def body():
        pm.Normal("reward", pm.Normal("mean", 0, pm.Uniform("spread", 0, 100), **ARM), 1, **ARM)

    past = pd.DataFrame({"experiment": 1, "arm": ["A", "B"], "reward": [2.0, 0.0]})
    spread = np.linspace(0.005, 99.995, 10_000)
    mass = special.softmax(stats.norm.logpdf(past[["reward"]], 0, np.hypot(1, spread)).sum(axis=0))
    draws = fit(build(body, 2), past, ["spread"], draws=5000).idata["posterior"]["spread"].values
    exact = mass @ (spread > 30)
    assert_mean((draws > 30).ravel(), exact, az.ess(1.0 * (draws > 30), method="mean"))


def test_a_loosely_known_scale_keeps_its_tail_though_its_skew_is_slight():
    exact, levels = stats.invgamma(8), (np.arange(4000) + 0.5) / 4000
    logs = np.log(exact.ppf(levels))[:, None]
    assert stats.skew(logs) < 0.4
    summary, tails = summarise(logs, is_transformed=True), np.array([0.01, 0.001])
    model = with_prior(GAUSSIAN, Layout({"level": ()}), summary)
    points = stats.norm.isf(tails, summary.mean, np.sqrt(summary.covariance[0]))
    found = exact.sf(np.exp([model["level"].eval({model["learnt"]: x}) for x in points]))
    # A summary may add no more error than its 4,000 draws have.
    np.testing.assert_array_less(abs(found - tails), np.sqrt(tails / 4000))


@pytest.mark.slow
def test_a_summary_keeps_heavy_tails_that_have_no_skew():
    levels = (np.arange(4000) + 0.5) / 4000
    summary = summarise(stats.logistic.ppf(levels)[:, None])
    model = with_prior(GAUSSIAN, Layout({"level": ()}), summary)
    draws = pm.draw(model["level"], 200_000, random_seed=0)
    assert_mean(draws[:, None] > stats.logistic.ppf([0.001, 0.9, 0.999]), [0.999, 0.1, 0.001])


@pytest.mark.slow
def test_discrete_variables_of_an_arm_are_summed_out():
    def body():
        works = pm.Bernoulli("works", pm.Beta("share", 1, 1), **ARM)
        pm.Normal("reward", works * pm.Normal("effect", 2, 0.3, **ARM), 1, **ARM)

    rng = np.random.default_rng(0)
    past = pd.DataFrame({"experiment": np.arange(60) // 5, "arm": np.arange(60) % 5})
    past["reward"] = rng.normal(2.0 * (rng.random(60) < 0.3))
    share = np.linspace(0.0005, 0.9995, 1000)
    on, off = (
        stats.norm.pdf(past[["reward"]], 2, np.hypot(1, 0.3)),
        stats.norm.pdf(past[["reward"]]),
    )
    mass = special.softmax(np.log(share * on + (1 - share) * off).sum(axis=0))
    assert_posterior_mean(fit(build(body), past, ["share"]), "share", mass @ share)


@pytest.mark.slow
def test_contexts_and_a_shared_variable_for_each_arm_match_the_closed_form():
    def body():
        centre = pm.Normal("centre", 0, 1, dims=("arm", "feature"))
        weights = pm.Normal("weights", centre, 0.5, dims=("arm", "feature"))
        pm.Normal("reward", weights @ pm.Data("x", np.ones(2), dims="feature"), 1, **ARM)

    rng = np.random.default_rng(0)
    past = pd.DataFrame({"experiment": rng.integers(4, size=60), "arm": rng.choice(["C", "A"], 60)})
    past = past.assign(u=1.0, v=rng.normal(1, 1, 60), reward=rng.normal(past["arm"] == "C"))
    model = fit(build(body, feature=["u", "v"]), past, ["centre"], context=["x"])
    means = []
    for arm in "ABC":
        own = past[past["arm"] == arm]
        x, experiment = own[["u", "v"]].to_numpy(), own["experiment"].to_numpy()
        noise = np.eye(len(own)) + 0.25 * x @ x.T * np.equal.outer(experiment, experiment)
        means.append(x.T @ np.linalg.solve(x @ x.T + noise, own["reward"]))
    assert_posterior_mean(model, "centre", means)
    assert model.coords["learnt_element"][:2] == ("centre[A, u]", "centre[A, v]")
    assert bb.Bandit(model, context=["x"]).inference == "conjugate"


def density_of(model, past, shared, standardised=False, **columns):
    problem = read_model(model)
    form = StandardisedPrior(problem.graph, problem.prior) if standardised else problem.prior
    hierarchy = Hierarchy(problem, split_shared(problem, shared), form)
    table = read_past(past, problem, hierarchy.takes_any_arms, "experiment", **columns)
    return hierarchy.density(table)


@pytest.mark.slow
def test_arms_that_are_tied_together_have_pymcs_own_density():
    def body():
        tau = pm.HalfNormal("tau", 1)
        pm.Normal("reward", pm.Normal("level") + pm.ZeroSumNormal("gap", tau, **ARM), 1, **ARM)

    past = pd.DataFrame({"experiment": [0, 0, 1], "arm": list("CAB"), "reward": [1.0, 2.0, -1.0]})
    with pm.Model() as by_hand:
        tau, level = pm.HalfNormal("tau", 1), pm.Normal("level", shape=2)
        mean = level[:, None] + pm.ZeroSumNormal("gap", tau, shape=(2, 3))
        pm.Normal("reward", mean[[0, 0, 1], [2, 0, 1]], 1, observed=past["reward"])
    point = np.random.default_rng(0).normal(size=7)
    values = {"tau_log__": point[0], "level": point[1:3], "gap_zerosum__": point[3:].reshape(2, 2)}
    logp, _ = density_of(build(body), past, ["tau"]).function(point)
    assert logp == pytest.approx(by_hand.compile_logp(mode="FAST_COMPILE")(values))
    with pytest.raises(bb.DataError, match=r"Row 1: Unknown arm 'Z'.*ties them together"):
        fit(build(body), past.assign(arm=list("AZB")), ["tau"])


@pytest.mark.slow
def test_a_summary_keeps_means_correlations_and_skew():
    def body():
        weights = pm.Dirichlet("weights", np.ones(3), **ARM)
        top = pm.HalfNormal("top")
        pm.Potential("hint", -top)
        pm.Poisson(
            "reward", pm.Gamma("rate", 1 + pm.Uniform("shape", 0, top), weights, **ARM), **ARM
        )

    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal([1, 0, 0, 0], 0.3 * np.eye(4) + 0.2, 20_000)
    draws[:, 2] = np.log(stats.halfnorm.ppf(stats.norm.cdf(draws[:, 2], scale=np.sqrt(0.5))))
    layout = Layout({"weights": (2,), "top": (), "shape": ()})
    model = with_prior(build(body), layout, summarise(draws))
    assert not model.potentials
    variables = [model[name] for name in layout.shapes]
    weights, top, shape = pm.draw(variables, 4000, random_seed=0, mode="FAST_COMPILE")
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert_mean(top, np.sqrt(2 / np.pi))
    assert_mean(special.logit(shape / top), 0.0)
    expected = stats.spearmanr(draws[:, 2], draws[:, 3])[0]
    assert stats.spearmanr(top, shape / top)[0] == pytest.approx(expected, abs=4.5 / np.sqrt(4000))


def test_fixed_variables_restore_a_conjugate_path():
    model = with_fixed(build(rates), {"a": np.array(2.0), "b": np.array(6.0)})
    bandit = bb.Bandit(model)
    assert bandit.inference == "conjugate"
    np.testing.assert_allclose(bandit.summary()["mean"], 0.25, atol=0.01)


def test_a_fixed_variable_of_the_likelihood_is_not_taken_for_a_context():
    def body():
        noise = pm.HalfNormal("noise", pm.HalfNormal("scale"), **ARM)
        pm.Normal("reward", pm.Normal("mean", **ARM), noise, **ARM)

    bandit = bb.Bandit(with_fixed(build(body), {"scale": np.array(1.0), "noise": np.full(3, 2.0)}))
    bandit.update("A", 5.0)
    assert bandit.inference == "conjugate"
    assert bandit.summary()["mean"]["A"] == pytest.approx(1.0, abs=0.02)


@pytest.mark.skipif("BAYESBANDIT_DATA" not in os.environ, reason="needs BAYESBANDIT_DATA")
def test_all_upworthy_tests_are_read_with_a_cell_for_each_headline():
    path = Path(os.environ["BAYESBANDIT_DATA"]) / "upworthy.csv"
    columns = {"reward": "clicks", "trials": "impressions"}
    past = read_past(path, read_model(build(rates)), True, "test_id", **columns)
    assert (len(past.experiment), past.experiment.max() + 1) == (18_392, 3824)
    assert past.rows.weight @ past.rows.reward == pytest.approx(pd.read_csv(path)["clicks"].sum())


@pytest.mark.parametrize(
    ("past", "options", "error", "message"),
    [
        (TWOS, {"shared": ["centre"]}, bb.ModelError, "Choose from 'level', 'mean'"),
        (TWOS, {"shared": ["mean"]}, bb.ModelError, "Add 'level' to shared"),
        (TWOS, {"shared": []}, bb.ModelError, "have in common"),
        (TWOS, {"experiment": "test"}, bb.DataError, "no column 'test'"),
        (TWOS, {"experiment": "arm"}, bb.DataError, "column of its own"),
        (TWOS, {"trails": "n"}, TypeError, "no option 'trails'"),
        (TWOS[:0], {}, bb.DataError, "no rows"),
        (TWOS.assign(repeats=0), {}, bb.DataError, "no rounds"),
        (TWOS.assign(experiment=[1, 1, 2, None, 3, 3]), {}, bb.DataError, "Row 3.*empty"),
        (TWOS.assign(reward=[1, 1, np.inf, 1, 1, 1]), {}, bb.DataError, "Row 2"),
    ],
)
def test_bad_input_is_refused(past, options, error, message):
    with pytest.raises(error, match=message):
        bb.fit_prior(GAUSSIAN, past, **{"shared": ["level"]} | options)


def test_a_row_of_sums_is_refused():
    past = totals(3)
    past.loc[len(past)] = [2, "Total", past["reward"].sum(), past["n"].sum()]
    with pytest.raises(bb.DataError, match="sum of other rows"):
        fit(build(rates), past, ["a", "b"], trials="n")


def test_models_that_cannot_be_fitted_say_why():
    def truncated():
        mean = pm.Normal("mean", pm.Normal("level"), **ARM)
        pm.Potential("positive", pm.math.switch(mean > 0, 0, -np.inf))
        pm.Normal("reward", mean, **ARM)

    def discrete():
        pm.Normal("reward", pm.Normal("mean", pm.Poisson("level", 3), **ARM), **ARM)

    for body, message in [(truncated, "pm.Truncated"), (discrete, "'level' is discrete")]:
        with pytest.raises(bb.ModelError, match=message):
            fit(build(body), TWOS, ["level"])
