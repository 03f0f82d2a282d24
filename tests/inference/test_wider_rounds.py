"""Several outcomes, late conversions and segments, from a user's calls to known answers."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, build, draws_of, grid_prob_best
from outcomes import EMAILS, ZIP_CODES, nutpie_revenues, our_summary
from scipy import special, stats

import bayesbandit as bb

AMOUNTS = {"A": [0] * 40 + [9, 12, 7, 15, 10], "B": [0] * 46 + [30, 55]}
SALES = pd.DataFrame(
    [(arm, int(x > 0), x) for arm, amounts in AMOUNTS.items() for x in amounts],
    columns=["arm", "bought", "spend"],
)
# Four and a half times the standard error that a look promises.
LOOK_ERROR = 0.018


def seen_only_if_bought():
    psi, mu = pm.Beta("psi", 1, 9, **ARM), pm.Normal("mu", 2, 1, **ARM)
    pm.Bernoulli("bought", psi, **ARM)
    pm.LogNormal("spend", mu, 0.5, **ARM)
    pm.Deterministic("expected_reward", psi * pm.math.exp(mu + 0.125), **ARM)


@pytest.mark.parametrize("inference", ["conjugate", pytest.param("mcmc", marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["two outcomes", "a gate", "a hurdle"])
def test_bought_and_then_spent(form, inference):
    table, options = SALES, {"inference": inference, "random_seed": 0}
    if form == "two outcomes":
        model, table = build(seen_only_if_bought, 2), SALES.replace({"spend": {0: np.nan}})
        options["outcomes"] = ["bought", "spend"]
    elif form == "a gate":
        model = bb.models.bought_then_spent(["A", "B"], noise=0.5)
    else:
        model = bb.models.hurdle_revenue(["A", "B"], noise=0.5)
        table = SALES.rename(columns={"spend": "reward"})
    bandit = bb.Bandit(model, **options)
    bandit.update_from(table)
    np.testing.assert_allclose(bandit.prob_best(tolerance=0.004), [0.318, 0.682], atol=LOOK_ERROR)


def test_a_zero_for_an_amount_that_was_not_seen_is_refused_and_changes_nothing():
    bandit = bb.Bandit(build(seen_only_if_bought, 2), outcomes=["bought", "spend"])
    with pytest.raises(bb.DataError, match=r"spend 0 is impossible.*Leave it empty"):
        bandit.update_from(SALES)
    assert bandit.history.empty


@pytest.mark.slow
@pytest.mark.parametrize("filler", [None, 0, 999])
def test_late_conversions_favour_the_arm_that_zeros_would_bury(filler):
    model = bb.models.delayed_conversion(["A", "B"], same_delays=True)
    bandit = bb.Bandit(model, context=["watched"], random_seed=0)
    for arm, days, converted, delay in [("A", 14, 20, 3.0), ("B", 1, 9, 0.5)]:
        watched = {"watched": days}
        bandit.update(arm, {"converted": 1, "delay": delay}, watched, repeats=converted)
        bandit.update(arm, {"converted": 0, "delay": filler}, watched, repeats=200 - converted)
    bandit.update("B", {"converted": 0, "delay": filler}, {"watched": 0}, repeats=500)
    np.testing.assert_allclose(bandit.prob_best(tolerance=0.004), [0.088, 0.912], atol=LOOK_ERROR)
    rates = bandit.posterior(draws=2000).posterior["p"]
    error = az.mcse(rates.to_dataset())["p"].values
    np.testing.assert_array_less(
        abs(rates.mean(("chain", "draw")).values - [0.107, 0.204]), 4.5 * error + 0.0005
    )


@pytest.mark.slow
def test_visitors_who_were_watched_for_ever_give_the_beta_posterior():
    bandit = bb.Bandit(bb.models.delayed_conversion(["A", "B"]), context=["watched"], random_seed=0)
    counts = {("A", 1): 6, ("A", 0): 24, ("B", 1): 9, ("B", 0): 21}
    for (arm, converted), n in counts.items():
        bandit.update(arm, {"converted": converted}, {"watched": np.inf}, repeats=n)
    grid = np.linspace(0, 1, 2001)[1:-1]
    expected = grid_prob_best(stats.beta.logpdf(grid, [[7], [10]], [[25], [22]]))
    np.testing.assert_allclose(bandit.prob_best(tolerance=0.004), expected, atol=LOOK_ERROR)


def test_a_guardrail_passes_over_the_most_effective_arm():
    bandit = bb.Bandit(bb.models.efficacy_toxicity(["low", "high"], limit=0.3), random_seed=0)
    for arm, responses, harms in [("low", 300, 50), ("high", 700, 310)]:
        for name, count in [("response", responses), ("harm", harms)]:
            bandit.update(arm, {name: 1}, repeats=count)
            bandit.update(arm, {name: 0}, repeats=1000 - count)
    is_safe = stats.beta.cdf(0.3, 311, 691)
    np.testing.assert_allclose(bandit.prob_best(), [1 - is_safe, is_safe], atol=LOOK_ERROR)


@pytest.mark.slow
def test_an_intercept_lets_a_regression_find_its_level():
    x = np.random.default_rng(0).integers(2, size=(4000, 1)) * 1.0
    reward = np.arange(4000) % 10 == 0
    table = pd.DataFrame({"arm": 0, "reward": reward, "f": x[:, 0]})
    bandit = bb.Bandit(bb.models.logistic(2, ["f"], intercept=True), context=["x"], random_seed=0)
    bandit.update_from(table)
    level = special.expit(draws_of(bandit.posterior(), "intercept")[:, 0])
    assert level.mean() == pytest.approx(reward[x[:, 0] == 0].mean(), abs=level.std() / 2)


def test_hillstrom_visits_by_zip_code(data_folder):
    bandit = bb.Bandit(bb.models.segmented(EMAILS, ZIP_CODES), context=["segment"])
    path = data_folder / "hillstrom.csv.gz"
    bandit.update_from(path, arm="email", reward="visit", context={"segment": "zip_code"})
    assert bandit.inference == "conjugate"
    means = bandit.summary({"segment": "Rural"})["mean"]
    np.testing.assert_allclose(means, [0.227, 0.154, 0.183], atol=0.0005)


@pytest.mark.slow
def test_the_default_hurdle_takes_a_fixed_price_and_has_a_mean_before_any_sale():
    bandit = bb.Bandit(bb.models.hurdle_revenue(["A", "B"]), random_seed=0)
    bandit.update("A", 9.99, repeats=300)
    bandit.update("A", 0.0, repeats=2700)
    bandit.update("B", 0.0, repeats=90)
    spread = stats.invgamma(5, scale=2.5)
    unseen = np.exp(2.5) * spread.expect(lambda s: np.exp(s**2 / 2), ub=3, conditional=True) / 100
    # The value of B has a standard deviation of 3.7 times its mean.
    np.testing.assert_allclose(
        bandit.summary()["mean"], [0.999, unseen], rtol=4.5 * 3.7 / 4000**0.5
    )
    assert bandit.summary()["mean"]["A"] == pytest.approx(0.999, abs=0.01)


@pytest.mark.slow
def test_the_default_hurdle_fits_hillstrom_spend(data_folder):
    table = pd.read_csv(data_folder / "hillstrom.csv.gz")
    bandit = bb.Bandit(bb.models.hurdle_revenue(EMAILS), random_seed=0)
    bandit.update_from(table, arm="email", reward="spend")
    sample = table.groupby("email")["spend"].agg(["mean", "sem"])
    np.testing.assert_array_less(abs(bandit.summary()["mean"] - sample["mean"]), sample["sem"])
    assert bandit.diagnose().ok


@pytest.mark.slow
@pytest.mark.parametrize("is_conjugate", [True, False])
def test_hillstrom_revenue_by_zip_code_agrees_with_nutpie(data_folder, is_conjugate):
    path = data_folder / "hillstrom.csv.gz"
    inference, summary = our_summary(path, is_conjugate)
    assert inference == ("conjugate" if is_conjugate else "mcmc")
    assert summary["pulls"].sum() == 64_000
    revenues = nutpie_revenues(path, is_conjugate, draws=4000)
    theirs = (revenues == revenues.max("arm")).mean(("chain", "draw")).values
    # A look has a standard error of at most 0.01, and these 16,000 draws one of about 0.004.
    np.testing.assert_allclose(summary["prob_best"].values.reshape(3, 3), theirs, atol=0.045)
    gaps = summary["mean"].values.reshape(3, 3) - revenues.mean(("chain", "draw")).values
    np.testing.assert_array_less(abs(gaps), 0.1 * revenues.std(("chain", "draw")).values)
