"""What cannot be converted is refused with the line to change, and a wrong conversion is caught."""

import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from shapes import COORDS, PYMC, TABLE, N, by_design, data, formula_model

import bayesbandit as bb
from bayesbandit.bandit.conversion import bambi_model
from bayesbandit.convert import formulas, row_axis
from bayesbandit.convert.sources import convert

X, Y = TABLE["x"].to_numpy(), TABLE["y"].to_numpy()


def regression(mean):
    with pm.Model(coords=COORDS) as model:
        shown, x = data("shown", "x")
        mu = pm.Deterministic("mu", mean(by_design(), shown, x))
        pm.Normal("y", mu, observed=Y)
    return model


@pytest.mark.parametrize(
    ("mean", "cause"),
    [
        (lambda a, i, x: a[TABLE["shown"].to_numpy()] + x, r"as in mu\[shown\]"),
        (lambda a, i, x: a[i] + X, r"'mu' uses 90 rows of numbers, .* pm\.Data"),
        (lambda a, i, x: a[i] + a[TABLE["shown"].to_numpy()], "90 rows of integers"),
        (lambda a, i, x: a[i].cumsum(), "rows of 'mu' depend on each other"),
        (lambda a, i, x: a[i] + x[::-1], "pairs each row with another"),
        (lambda a, i, x: a[i] + pt.concatenate([[0], x[:-1]]), "depend on each other"),
        (lambda a, i, x: a[i] + x[data("where")], "the whole of the data"),
        (lambda a, i, x: a[i] - (a[i] * x).mean(), "the whole of the data"),
        (lambda a, i, x: pm.math.softmax(a[i]), "depend on each other"),
        (lambda a, i, x: a[i] + pm.Normal("noise", dims="obs"), "element of 'noise' for each row"),
        (lambda a, i, x: a[i] + pm.Flat("b") * x, "prior of 'b' is improper"),
        (lambda a, i, x: a[i] + 0 * pm.Potential("fit", (a[i] * x).sum()), "whole of|Potential"),
        (lambda a, i, x: a[i] + pm.Data("period", X), "cannot be named 'period'"),
    ],
)
def test_graphs(mean, cause):
    with pytest.raises(bb.ModelError, match=cause):
        bb.from_pymc(regression(mean), arm="shown")


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("beta_bernoulli", {"arm": "design"}, r"not a pm\.Data .* It has 'shown'"),
        ("varying_intercepts_and_slopes", {"arm": "x"}, "90 distinct numbers in 90 rows"),
        ("robust_on_a_matrix", {"arm": "X"}, "a single 1 in each row"),
        ("bought_then_spent", {"expected_reward": None}, "several outcomes.* expected_reward="),
        ("bought_then_spent", {"expected_reward": "sales"}, "one of 'bought', 'spend', 'revenue'"),
        ("varying_intercepts_and_slopes", {"expected_reward": "a"}, r"has shape \(4, 3\)"),
        ("ordinal", {"expected_reward": None}, r"expected_reward=\{0: \.\.\., 1"),
        ("custom_density", {"expected_reward": None}, "mean is not known.* expected_reward="),
    ],
)
def test_settings(name, settings, cause):
    make, own, _ = PYMC[name]
    with pytest.raises(bb.ModelError, match=cause):
        bb.from_pymc(make(), **own | settings)


@pytest.mark.parametrize("worth", [3, {}, {"bought": "5"}, {"bought": np.inf}])
def test_a_worth_that_is_no_name_or_numbers(worth):
    with pytest.raises(TypeError, match=r"^expected_reward must be a name or a dict of numbers"):
        bb.from_pymc(PYMC["beta_bernoulli"][0](), arm="shown", expected_reward=worth)


def test_a_second_outcome_is_not_mistaken_for_part_of_the_prior():
    with regression(lambda a, shown, x: a[shown]) as model:
        pm.Normal("other", model["a"][TABLE["shown"].to_numpy()], observed=X)
    with pytest.raises(bb.ModelError, match="'other' uses 90 rows of integers"):
        bb.from_pymc(model, arm="shown")


def test_data():
    model = regression(lambda a, shown, x: a[shown] + x)
    pm.set_data({"x": np.where(np.arange(N) == 7, np.nan, X)}, model)
    with pytest.raises(bb.DataError, match="Row 7: The context 'x' holds nan"):
        bb.from_pymc(model, arm="shown")
    pm.set_data({"shown": np.where(np.arange(N) == 4, -1, 0)}, model)
    with pytest.raises(bb.ModelError, match="The arm 'shown' holds -1 in row 4"):
        bb.from_pymc(model, arm="shown")


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ region + x", {}, "one of the formula's predictors: 'region', 'x'"),
        ("y ~ design", {"auto_scale": False}, "'Intercept', 'design' is flat"),
        ("answer ~ design", {"family": "bernoulli"}, r"as in answer\['yes'\]"),
        ("rating ~ design", {"family": "categorical"}, r"expected_reward=\{'poor': \.\.\."),
        ("y ~ design + C(np.floor(z))", {}, "Add it to the data as a column"),
        ("y ~ design + np.cumsum(x)", {}, "depend on each other"),
        ("weighted(y, visits) ~ design", {}, "repeat them"),
        ("y ~ design + hsgp(z, m=5, c=1.5)", {}, r"cannot build hsgp\(\).*bs\(x"),
    ],
)
def test_formulas(formula, options, cause):
    with pytest.raises(bb.ModelError, match=cause):
        bb.from_bambi(formula_model(formula, **options), arm="design")


@pytest.mark.slow
def test_a_response_censored_by_status_is_no_world():
    model = formula_model("censored(time, status) ~ design", family="exponential")
    bandit = bb.from_bambi(model, arm="design", policy=bb.Uniform())
    with pytest.raises(bb.ModelError, match="not when a new one would be"):
        bb.simulate(bandit, bandit, horizon=2, replications=2, progressbar=False)


def test_kinds_of_model(monkeypatch):
    with pytest.raises(TypeError, match="use from_bambi"):
        bb.from_pymc(formula_model("y ~ design"), arm="design")
    with pytest.raises(TypeError, match="use from_pymc"):
        bb.from_bambi(pm.Model(), arm="design")
    with pytest.raises(bb.ModelError, match="uses 'colour', which the data lack"):
        bambi_model("y ~ design + colour", TABLE, "gaussian")
    monkeypatch.setitem(sys.modules, "bambi", None)
    with pytest.raises(ImportError, match=r"pip install 'bayesbandit\[bambi\]'"):
        bb.from_bambi(None, arm="design")


def test_the_proof_catches_a_wrong_conversion(monkeypatch):
    splines, indexed = formulas._splines, row_axis._plainly_indexed
    monkeypatch.setattr(formulas, "_splines", lambda x, state: splines(x + 1e-3, state))
    with pytest.raises(bb.ModelError, match="where the original has"):
        convert(formula_model("y ~ design + bs(z, df=4)"), "design")
    monkeypatch.setattr(row_axis, "_plainly_indexed", lambda *given: indexed(*given)[::-1])
    with pytest.raises(bb.ModelError, match="where the original has"):
        convert(PYMC["beta_bernoulli"][0](), "shown")


def test_counts_that_are_not_whole_are_not_cut():
    bmb = pytest.importorskip("bambi")
    data = pd.DataFrame({"arm": pd.Categorical(["A", "B"] * 20), "y": [0.9, 0.0] * 19 + [0.9, 1.0]})
    with pm.Model(coords={"design": ["A", "B"]}) as model:
        rate = pm.Gamma("rate", 1, 1, dims="design")[pm.Data("shown", [0, 1] * 20)]
        pm.Poisson("y", rate, observed=pm.Data("seen", data["y"]))
    with pytest.raises(bb.DataError, match=r"Row 0: The y 0\.9 is impossible"):
        bb.from_pymc(model, arm="shown")
    with pytest.raises(bb.DataError, match=r"Row 0: The y 0\.9 is impossible"):
        bb.from_bambi(bmb.Model("y ~ arm", data, family="poisson"), arm="arm")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_level_with_no_rows_is_named():
    bmb = pytest.importorskip("bambi")
    arm = pd.Categorical(["A", "B"] * 5, ["A", "B", "C"], ordered=True)
    data = pd.DataFrame({"arm": arm, "y": np.arange(10.0)})
    with pytest.raises(bb.ModelError, match="level 'C' of 'arm' has no rows"):
        bb.from_bambi(bmb.Model("y ~ arm", data), arm="arm")
    priors = dict.fromkeys(["arm", "Intercept"], bmb.Prior("Normal", mu=0, sigma=10))
    assert bb.from_bambi(bmb.Model("y ~ arm", data, priors=priors), arm="arm").arms == [*"ABC"]


def test_a_rounded_propensity_does_not_cost_the_others():
    bmb = pytest.importorskip("bambi")
    data = pd.DataFrame(
        {"arm": pd.Categorical([*"ABAB"]), "y": [1, 0, 0, 1], "propensity": [0.0, 0.5, 0.2, 1]}
    )
    bandit = bb.from_bambi(bmb.Model("y ~ arm", data, family="bernoulli"), arm="arm")
    np.testing.assert_array_equal(bandit.history["propensity"], [np.nan, 0.5, 0.2, 1])
