"""Totals give the posterior of the rounds behind them, or are refused."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, assert_mean, both_paths, build, draws_of

import bayesbandit as bb

SUM, SPREAD = {"trials": "n", "reward": "sum"}, {"trials": "n", "mean": "mean", "sd": "std"}


def model_of(likelihood):
    def body():
        a, b = pm.Beta("a", 2, 2, **ARM), pm.Beta("b", 3, 3)
        likelihood("reward", a, b, pm.Data("x", 1.0))
        pm.Deterministic("expected_reward", a * b, **ARM)

    return build(body, 2)


def totals_of(rounds, by=("arm",)):
    named = {"n": "size", "sum": "sum", "mean": "mean", "std": "std"}
    return rounds.groupby(list(by))["reward"].agg(**named).reset_index()


SUFFICIENT = {
    "Bernoulli": (SUM, lambda r, a, b, x: pm.Bernoulli(r, logit_p=a * x - b, **ARM)),
    "Binomial": (SUM, lambda r, a, b, x: pm.Binomial(r, 4 * x, a * b, **ARM)),
    "Poisson": (SUM, lambda r, a, b, x: pm.Poisson(r, 3 * a * x, **ARM)),
    "Geometric": (SUM, lambda r, a, b, x: pm.Geometric(r, a / (1 + x**2), **ARM)),
    "NegativeBinomial": (SUM, lambda r, a, b, x: pm.NegativeBinomial(r, mu=a, alpha=x, **ARM)),
    "Exponential": (SUM, lambda r, a, b, x: pm.Exponential(r, a * x, **ARM)),
    "Gamma": (SUM, lambda r, a, b, x: pm.Gamma(r, x, a, **ARM)),
    "Gamma with an sd": (SPREAD, lambda r, a, b, x: pm.Gamma(r, 0.3 * x, a, **ARM)),
    "Wald": (SUM, lambda r, a, b, x: pm.Wald(r, mu=a, lam=x, **ARM)),
    "known noise": (SUM, lambda r, a, b, x: pm.Normal(r, a, x, **ARM)),
    "unknown noise": (SPREAD, lambda r, a, b, x: pm.Normal(r, a * x, b, **ARM)),
    "HalfNormal": (SPREAD, lambda r, a, b, x: pm.HalfNormal(r, a * x, **ARM)),
    "TruncatedNormal": (
        SPREAD,
        lambda r, a, b, x: pm.TruncatedNormal(r, a * x, b, lower=-1, upper=0.1, **ARM),
    ),
    "truncated Poisson": (
        SUM,
        lambda r, a, b, x: pm.Truncated(r, pm.Poisson.dist(3 * a * x), lower=1, **ARM),
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("Poisson", "unknown noise") else pytest.param(name, marks=pytest.mark.slow)
        for name in SUFFICIENT
    ],
)
def test_totals_have_the_likelihood_of_their_rounds(name):
    """Up to a constant, so they give the same posterior under any prior and on any path."""
    columns, likelihood = SUFFICIENT[name]
    bandit = bb.Bandit(model_of(likelihood), bb.Uniform(), context=["x"], inference="mcmc")
    problem, rng = bandit.view().problem, np.random.default_rng(0)
    points = problem.prior.draw_parameters(rng, 6)
    arms, x = rng.integers(2, size=25), rng.choice([1.0, 2.0, 3.0], 25)
    drawn = problem.likelihood.draw(rng, points[:1], x[:, None], 25)[np.arange(25), arms, 0]
    rounds = pd.DataFrame({"arm": np.array(["A", "B"])[arms], "x": x, "reward": drawn})
    other = bandit.with_model(problem.graph.source)
    bandit.update_from(rounds)
    other.update_from(totals_of(rounds, ["arm", "x"]).reset_index(), id="index", **columns)
    true, ours = (
        problem.likelihood.pointwise(points, rows) @ rows.weight
        for rows in (bandit.view().rows, other.view().rows)
    )
    np.testing.assert_allclose(ours - ours[0], true - true[0], atol=1e-8)
    assert other.view().log.tells_evidence == np.allclose(ours, true)
    assert other.view().log.pulls().tolist() == bandit.view().log.pulls().tolist()


INSUFFICIENT = {
    "StudentT": lambda r, a, b, x: pm.StudentT(r, nu=4, mu=a * x, **ARM),
    "Gamma": lambda r, a, b, x: pm.Gamma(r, mu=a * x, sigma=1, **ARM),
    "NegativeBinomial": lambda r, a, b, x: pm.NegativeBinomial(r, mu=a * x, alpha=b, **ARM),
    "zero-inflated": lambda r, a, b, x: pm.ZeroInflatedPoisson(r, psi=b, mu=a * x, **ARM),
    "censored": lambda r, a, b, x: pm.Censored(r, pm.Normal.dist(a * x), 0, None, **ARM),
    "moving end": lambda r, a, b, x: pm.TruncatedNormal(r, a * x, 1, lower=b, **ARM),
}


@pytest.mark.parametrize("name", INSUFFICIENT)
def test_other_likelihoods_refuse_them(name):
    bandit = bb.Bandit(model_of(INSUFFICIENT[name]), bb.Uniform(), context=["x"])
    totals = {"arm": ["A"], "x": [1.0], "n": [5], "mean": [2], "std": [1]}
    with pytest.raises(bb.DataError, match=r"not sufficient.*bayesbandit\.models\.") as refusal:
        bandit.update_from(totals, **SPREAD)
    example = getattr(bb.models, str(refusal.value).split("models.")[1].split(",")[0])
    bb.Bandit(example(["A", "B"])).update_from(totals, **SPREAD)
    assert bandit.history.empty


@pytest.mark.parametrize("inference", both_paths)
def test_a_normal_sample_by_its_mean_and_sd(inference):
    def body():
        tau = pm.Gamma("tau", 2, 2, **ARM)
        pm.Normal("reward", pm.Normal("mu", 0, tau=tau, **ARM), tau=tau, **ARM)

    bandit = bb.Bandit(build(body, 2), inference=inference, random_seed=0)
    bandit.update_from({"arm": ["A"], "n": [3], "mean": [1], "std": [2]}, **SPREAD)
    tree, rate = bandit.posterior(), 2 + (2 * 2**2 + 3 / 4) / 2
    assert_mean(draws_of(tree, "mu")[:, 0], 3 / 4, 1500)
    assert_mean(draws_of(tree, "tau")[:, 0], 3.5 / rate, 1500)


def mixed():
    bandit = bb.Bandit(bb.models.gaussian(["A", "B"]), discount=0.9)
    bandit.update("A", 0.5, repeats=2)
    bandit.update_from({"arm": ["B", "A"], "n": [7, 0], "sum": [120.3, None], "repeats": 2}, **SUM)
    bandit.update_from({"arm": ["A", "B"], "n": [3, 1], "mean": [1, 4], "std": [2, None]}, **SPREAD)
    return bandit


def test_they_are_kept_as_given(tmp_path):
    bandit, model, gap = mixed(), bb.models.gaussian(["B", "A"]), np.nan
    given = {"arm": list("ABAB"), "reward": [0.5, 120.3, gap, 4], "repeats": [2, 2, 1, 1]}
    given |= {"trials": [1, 7, 3, 1], "mean": [gap, gap, 1, gap], "sd": [gap, gap, 2, gap]}
    bandit.save(tmp_path / "bandit.nc")
    bandit.history.to_csv(tmp_path / "history.csv")
    (fresh := bb.Bandit(model)).update_from(tmp_path / "history.csv")
    for own in (bandit, bb.load(tmp_path / "bandit.nc", model), bandit.with_model(model), fresh):
        history = own.history.drop(columns="period")
        pd.testing.assert_frame_equal(history, pd.DataFrame(given), check_exact=True)
    weights = [2 * 0.81 + 3, 14 * 0.9 + 1]
    expected = np.array([0.81 + 3, 240.6 * 0.9 + 4]) / np.add(weights, 1)
    np.testing.assert_allclose(bandit.summary()["mean"], expected)
    assert bandit.summary()["pulls"].tolist() == [5, 15]


@pytest.mark.parametrize("model", [bb.models.student_t, bb.models.normal_inverse_gamma])
def test_a_model_that_they_do_not_suffice_for_cannot_take_over(tmp_path, model):
    mixed().save(tmp_path / "bandit.nc")
    with pytest.raises(bb.DataError, match="not sufficient"):
        mixed().with_model(model(["A", "B"]))
    with pytest.raises(bb.DataError, match="not sufficient"):
        bb.load(tmp_path / "bandit.nc", model(["A", "B"]))


def test_running_totals_with_ids_replace_each_other():
    bandit = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]))
    for n, clicks in [(0, 0), (1, 1), (10, 3), (98, 9)]:
        bandit.update_from({"key": "a", "arm": ["A"], "n": n, "sum": clicks}, id="key", **SUM)
        assert bandit.summary()["mean"]["A"] == pytest.approx((clicks + 1) / (n + 2))
    assert bandit.history[["reward", "trials"]].to_numpy().tolist() == [[9, 98]]


@pytest.mark.parametrize(
    ("model", "row", "message"),
    [
        ("gamma_poisson", {"n": 4, "sum": 2.5}, "whole number"),
        ("gamma_poisson", {"n": 4, "sum": -1}, "out of range"),
        ("gamma_poisson", {"n": 0, "sum": 1}, "out of 0 'n' is impossible"),
        ("gamma_poisson", {"n": 4, "sum": None}, "is empty"),
        ("gamma_poisson", {"n": 4, "sum": np.inf}, "impossible"),
        ("beta_geometric", {"n": 4, "sum": 3}, "out of range"),
        ("normal_inverse_gamma", {"n": 4, "mean": 1, "std": -1}, "sd of -1"),
        ("normal_inverse_gamma", {"n": 1, "mean": 1, "std": 1}, "impossible"),
        ("normal_inverse_gamma", {"n": 4, "mean": np.inf, "std": 1}, "impossible"),
        ("normal_inverse_gamma", {"n": 4, "mean": 1, "std": None}, "spread is unknown"),
    ],
)
def test_an_impossible_total_is_refused_with_its_row(model, row, message):
    bandit = bb.Bandit(getattr(bb.models, model)(["A", "B"]))
    good = {"n": 2, "sum": 4, "mean": 2, "std": 1}
    with pytest.raises(bb.DataError, match=f"Row 1: .*{message}"):
        bandit.update_from(
            pd.DataFrame([good, good | row]).assign(arm="A"), **SUM if "sum" in row else SPREAD
        )
    assert bandit.history.empty


def test_stand_ins_never_pass_for_data():
    bandit = bb.Bandit(bb.models.gamma_poisson(["A", "B"]))
    bandit.update("B", 7)
    bandit.update_from({"arm": ["A"], "n": [4], "sum": [10]}, **SUM)
    assert bandit.posterior(draws=5)["observed_data"]["reward"].values.tolist() == [7]
    assert not bandit.to_pymc().observed_RVs
