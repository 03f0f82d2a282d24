"""Checks of the model flag what could change a decision, and verdicts respect them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, build
from scipy import special, stats

import bayesbandit as bb
from bayesbandit import models
from bayesbandit.analysis.diagnosis import Checks
from bayesbandit.analysis.replicates import Comparison
from bayesbandit.analysis.standing import Standing
from bayesbandit.theory import compare_models

ARMS = list("ABC")


def fitted(model, log, context=None, **columns):
    bandit = bb.Bandit(model, context=context, random_seed=0)
    bandit.update_from(log, **columns)
    return bandit


def rewards(draw, n):
    """``draw(rng, arm)`` gives a reward for each of some arms' positions."""
    arm = np.arange(3).repeat(n)
    return pd.DataFrame({"arm": np.array(ARMS)[arm], "reward": draw(np.random.default_rng(0), arm)})


def clicks(successes, trials, *prior):
    arms = list("ABCDE"[: len(successes)])
    log = {"arm": arms, "reward": successes, "n": trials}
    return fitted(models.beta_bernoulli(arms, *prior), log, trials="n")


def findings(bandit, context=None):
    view = bandit.view()
    return Checks(Standing(view, view.problem.contexts.for_value(context))).findings()


def assert_refused(bandit, cause, context=None, tolerance=1e9):
    verdict = bandit.verdict(tolerance, context)
    assert (verdict.stop, verdict.arm, bool(verdict)) == (False, None, False)
    assert cause in verdict.reason


def test_the_bound_on_a_permutation_test_is_above_the_exact_tail_and_below_its_root():
    for seen in (8, 12, 20):
        copies, one = (np.arange(4000) < 40)[None] * 1.0, np.zeros(1, int)
        weight = np.array([seen, 200.0 - seen])
        comparison = Comparison(one, one, copies, np.zeros(2, int), np.array([1.0, 0]), weight)
        exact = stats.hypergeom(4200, 40 + seen, 200).sf(seen - 1)
        assert not comparison.is_surprising(exact)
        assert comparison.is_surprising(np.sqrt(exact))


@pytest.mark.parametrize(("k", "n"), [(0, 0), (0, 3), (1, 2), (1, 10), (0, 40)])
def test_a_new_arm_does_not_win_by_its_prior(k, n):
    assert_refused(
        clicks([267, 122, 189, k], [21300] * 3 + [n]), "'D' leads by its prior", None, 1e-4
    )


def test_new_arms_that_share_the_lead_are_a_problem_until_retired():
    bandit = clicks([267, 122, 189, 0, 0], [21300] * 3 + [0, 0])
    diagnosis = bandit.diagnose()
    assert (diagnosis.ok, diagnosis.sampler_problems) == (False, [])
    assert "prior alone" in repr(diagnosis)
    bandit.retire("D", "E")
    assert bandit.diagnose().ok
    assert bandit.verdict(1e-4).arm == "A"
    bandit.retire("A")
    assert bandit.verdict(1e-4).arm == "C"


@pytest.mark.parametrize(("k", "n"), [(8, 10), (40, 1000)])
def test_a_new_arm_can_win_by_its_data(k, n):
    assert clicks([267, 122, 189, k], [21300] * 3 + [n]).verdict(1e-4).arm == "D"


def test_priors_that_pick_the_leader():
    assert_refused(
        clicks([45, 46], [100, 100], [60, 1], [40, 1]), "leads by its prior", None, 0.005
    )
    assert_refused(clicks([25, 36], [1000, 1000], [1, 10], [1, 990]), "goes to arm 'B'")
    assert clicks([1, 0], [2, 2], 200, 3800).verdict(0.01).kind == "good_enough"
    assert_refused(clicks([0, 0], [0, 0]), "no rounds")
    assert clicks([0, 0], [900, 1000]).verdict(0.01).kind == "good_enough"


def test_a_segment_is_judged_by_its_own_rounds():
    def body():
        mean = pm.Normal("mean", 0, 3, dims=("region", "arm"))
        pm.Normal("reward", mean[pm.Data("r", 0).astype(int)], 1, **ARM)

    log = rewards(lambda rng, arm: rng.normal(arm - 6), 200).assign(r=["east", "west"] * 300)
    bandit = fitted(build(body, region=["east", "west"]), log.query("r + arm != 'westA'"), ["r"])
    assert bandit.verdict(0.01, {"r": "east"}).arm == "C"
    assert_refused(bandit, "less is known of it here", {"r": "west"})


def test_a_verdict_waits_for_the_tolerance():
    bandit = clicks([50, 60], [1000, 1000])
    loss = bandit.summary().loc["B", "expected_loss"]
    assert (bandit.verdict(1.01 * loss).arm, bandit.verdict(0.99 * loss).arm) == ("B", None)
    with pytest.raises(ValueError, match="tolerance"):
        bandit.verdict(0)


@pytest.mark.slow
def test_no_verdict_from_a_sampler_that_fails(monkeypatch):
    bandit = bb.Bandit(models.gaussian(ARMS), inference="mcmc", random_seed=0)
    bandit.update_from(rewards(lambda rng, arm: rng.normal(arm - 1), 30))
    monkeypatch.setattr("bayesbandit.analysis.diagnosis._LEAST_ESS", 1e9)
    assert_refused(bandit, "effective sample size")


def sales(rng, arm):
    return rng.normal(500_000 + 10_000 * arm, 30_000)


def bursts(rng, arm):
    return rng.negative_binomial(0.0626, 0.0626 / (50.0626 + 5 * arm))


def whale(rng, arm):
    return rng.normal(0.05 * arm) + 200 * (np.arange(len(arm)) == 0)


MISFITS = {
    "sales": (models.gaussian(ARMS, 0, 1, 1), sales, 200, "conflict with the prior"),
    "sales, few": (models.normal_inverse_gamma(ARMS, 0, 1, 3, 2), sales, 3, "conflict"),
    "sales, known noise": (models.gaussian(ARMS, 0, 1, 30_000), sales, 50, "misses the level"),
    "sales, StudentT": (models.student_t(ARMS, 0, 1), sales, 10, "on the scale of the data"),
    "bursts, Normal": (models.gaussian(ARMS, 0, 100, 1), bursts, 300, "too narrow"),
    "bursts, Poisson": (models.gamma_poisson(ARMS, 1, 0.01), bursts, 30, "too narrow"),
    "an outlier": (models.gaussian(ARMS, 0, 1, 1), whale, 1000, "had a reward of 200"),
    "clicks, Normal": (
        models.gaussian(ARMS, 0, 1, 1),
        lambda rng, arm: rng.random(len(arm)) < 0.05,
        500,
        "too wide",
    ),
}


@pytest.mark.parametrize("name", MISFITS)
def test_misfits_get_no_verdict(name):
    model, draw, n, cause = MISFITS[name]
    bandit = fitted(model, rewards(draw, n))
    assert bandit.verdict(1e9).kind == "blocked"
    assert cause in str(findings(bandit))


@pytest.mark.parametrize(("gap", "matters"), [(0.02, True), (1.0, False)])
def test_a_mild_misfit_matters_only_in_a_close_race(gap, matters):
    log = rewards(lambda rng, arm: rng.normal(gap * arm, 1.5), 1000)
    problems, remarks = findings(fitted(models.gaussian(ARMS, 0, 1, 1), log))
    assert "too narrow" in (problems if matters else remarks)[0]
    assert not (remarks if matters else problems)


@pytest.mark.slow
def test_a_cauchy_likelihood_is_checked_too():
    def body():
        centre = pm.Deterministic("expected_reward", pm.Normal("centre", **ARM), **ARM)
        pm.Cauchy("reward", centre, 1, **ARM)

    model = build(body)
    for scale, n_problems in [(1, 0), (10, 1)]:
        log = rewards(lambda rng, arm, scale=scale: scale * rng.standard_cauchy(len(arm)), 100)
        assert len(findings(fitted(model, log))[0]) == n_problems


@pytest.mark.parametrize(("curve", "n"), [(0, 300), (1, 300), (0, 100_000), (1, 100_000)])
def test_a_missing_curve_shows_across_contexts(curve, n):
    def body():
        weights = pm.Normal("weights", dims=("term", "arm"))
        pm.Normal("reward", weights[0] + weights[1] * pm.Data("age", 0.0), 1, **ARM)

    age = np.random.default_rng(1).uniform(-1.5, 1.5, 3 * n)
    log = rewards(lambda rng, arm: rng.normal(arm * age + curve * age**2), n).assign(age=age)
    problems, _ = findings(fitted(build(body, term=range(2)), log, ["age"]), {"age": 1.0})
    assert "where age is from" in problems[0] if curve else not problems


@pytest.mark.slow
def test_lucky_arms_among_many_raise_no_alarm():
    rng = np.random.default_rng(0)
    log = {"arm": range(500), "reward": rng.binomial(100, rng.beta(20, 380, 500)), "n": 100}
    assert findings(fitted(models.beta_bernoulli(500, 20, 380), log, trials="n")) == ([], [])
    problems, _ = findings(fitted(models.beta_bernoulli(500, 5, 5), log, trials="n"))
    assert "all arms together" in problems[0]


def test_repeats_and_discounts_count_as_in_the_posterior():
    bandit = bb.Bandit(models.gamma_poisson(ARMS, 2, 1), discount=0.5, random_seed=0)
    bandit.update_from({"arm": ARMS * 2, "reward": [0, 0, 0, 6, 6, 6], "repeats": 10**4})
    assert "too narrow" in findings(bandit)[0][0]
    rng, counts = np.random.default_rng(0), np.arange(30)
    for _ in range(30):
        repeats = rng.multinomial(10**9, stats.poisson(3).pmf(counts), 3).ravel()
        log = {"arm": np.repeat(ARMS, 30), "reward": np.tile(counts, 3), "repeats": repeats}
        bandit.update_from(log)
    assert findings(bandit) == ([], [])


@pytest.mark.parametrize("noise", [1, 4])
def test_an_outcome_that_only_buyers_have(noise):
    def body():
        p, mean = pm.Beta("p", 1, 1, **ARM), pm.Normal("mean", 20, 5, **ARM)
        pm.Normal("spend", mean * pm.Bernoulli("bought", p, **ARM), 1, **ARM)
        pm.Deterministic("expected_reward", p * mean, **ARM)

    log = rewards(lambda rng, arm: rng.normal(20 + arm, noise), 200)
    log["bought"] = np.random.default_rng(1).random(600) < special.expit(-1)
    log["spend"] = log.pop("reward").where(log["bought"])
    bandit = bb.Bandit(build(body), outcomes=["bought", "spend"], random_seed=0)
    bandit.update_from(log)
    problems, _ = findings(bandit)
    assert "the spend has a standard deviation" in problems[0] if noise > 1 else not problems
    observed = bandit.posterior(draws=10)["observed_data"]
    assert observed["spend"].to_series().to_dict() == log["spend"].dropna().to_dict()
    assert observed["bought"].values.tolist() == log["bought"].tolist()


@pytest.mark.parametrize(("sd", "cause"), [(None, None), (1.0, None), (4.0, "too narrow")])
def test_totals_tell_of_the_spread_only_by_their_sd(sd, cause):
    mean = np.random.default_rng(0).normal(0.3, 0.01, 30)
    log = {"arm": ARMS * 10, "n": 10_000, "m": mean, "s": sd}
    bandit = fitted(models.gaussian(ARMS, 0, 1, 1), log, trials="n", mean="m", sd=sd and "s")
    problems, _ = findings(bandit)
    assert cause in problems[0] if cause else not problems
    tree = bandit.posterior(draws=10)
    assert tree["totals"]["reward_mean"].values.tolist() == mean.tolist()
    assert not tree["observed_data"]["reward"].size


def test_totals_are_checked_for_their_level():
    log = {"arm": ARMS, "n": 100, "reward": [5000, 5200, 5100]}
    assert_refused(fitted(models.gaussian(ARMS, 0, 1, 30), log, trials="n"), "misses the level")
    assert findings(fitted(models.gamma_poisson(ARMS, 2, 0.05), log, trials="n")) == ([], [])


def test_totals_give_bayes_factors_only_where_they_tell_them():
    log = rewards(lambda rng, arm: rng.poisson(2 + arm), 20)
    totals = log.groupby("arm")["reward"].agg(reward="sum", n="count").reset_index()
    rivals = {"near": models.gamma_poisson(ARMS, 3, 1), "far": models.gamma_poisson(ARMS, 9, 1)}
    summed = fitted(rivals["near"], totals, trials="n")
    found, expected = (compare_models(b, rivals) for b in (summed, fitted(rivals["near"], log)))
    np.testing.assert_allclose(found["log_bayes_factor"], expected["log_bayes_factor"])
    assert np.isnan([*found["log_evidence"], summed.diagnose().log_evidence]).all()
    rivals = {noise: models.gaussian(ARMS, 0, 3, noise) for noise in (1, 2)}
    with pytest.raises(bb.DataError, match="do not tell the evidence"):
        compare_models(fitted(rivals[1], totals, trials="n"), rivals)


@pytest.mark.slow
def test_hillstrom_misfits(data_folder):
    def no_intercept():
        weights = pm.Normal("weights", dims=("arm", "feature"))
        x = pm.Data("x", np.zeros(2), dims="feature")
        pm.Bernoulli("reward", logit_p=weights @ x, **ARM)

    log = pd.read_csv(data_folder / "hillstrom.csv.gz")
    arms = log["email"].unique()
    model = build(no_intercept, arms, feature=["mens", "womens"])
    bandit = fitted(model, log, ["x"], arm="email", reward="visit")
    assert_refused(bandit, "where mens = 1 and womens = 1", {"x": [1, 0]})
    bandit = fitted(models.hurdle_revenue(arms, 1, 9, 2, 1, 0.5), log, arm="email", reward="spend")
    assert_refused(bandit, "too narrow")


@pytest.mark.slow
def test_false_alarms_are_rare_under_true_models():
    from checks import EXACT, alarm

    alarms = [alarm(m, t, seed) for m in EXACT.values() for t in (40, 400) for seed in range(10)]
    assert sum(alarms) <= stats.binom(len(alarms), 0.03).ppf(0.99)
