"""P(best) of a converted model is that of the original's own fit, by nutpie."""

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pytest
from scipy.special import expit
from shapes import PYMC, bambi_model, bambi_settings

import bayesbandit as bb

pytestmark = pytest.mark.slow
SAMPLING = {"draws": 1000, "tune": 400, "chains": 2, "cores": 1}


def assert_agrees(bandit, context, values):
    """``values`` is shaped (chain, draw, arm)."""
    wins = (values == values.max(axis=-1, keepdims=True)).astype(float)
    theirs = wins.mean(axis=(0, 1))
    errors = np.nan_to_num([az.mcse(wins[..., arm]) for arm in range(len(theirs))])
    ours = bandit.prob_best(context, tolerance=0.01)
    assert theirs.max() < 0.97, "A sure winner would test nothing."
    assert np.all(abs(ours.values - theirs) <= 4 * np.hypot(errors, ours.standard_error))


@pytest.mark.filterwarnings("ignore:PyTensor could not link to a BLAS")
@pytest.mark.parametrize(
    ("name", "context", "value"),
    [
        (
            "varying_intercepts_and_slopes",
            {"where": "south", "x": 0.8},
            lambda d: d["a"].sel(region="south") + 0.8 * d["b"],
        ),
        (
            "demand_at_a_price",
            None,
            lambda d: (
                expit(d["a"].values[..., None] + d["b"].values[..., None] * [0.5, 0, -0.5])
                * [10, 9.5, 9]
            ),
        ),
        ("robust_on_a_matrix", {"X": [0.0, 5.0]}, lambda d: d["a"]),
        ("bought_then_spent", None, lambda d: d["revenue"]),
        ("censored_survival", None, lambda d: d["a"]),
        ("correlated_effects", {"where": 1, "x": 0.0}, lambda d: d["lift"]),
    ],
)
def test_pymc(name, context, value):
    make, settings, _ = PYMC[name]
    model = make()
    fit = nutpie.sample(nutpie.compile_pymc_model(model), seed=0, progress_bar=False, **SAMPLING)
    bandit = bb.from_pymc(model, random_seed=0, **settings)
    assert_agrees(bandit, context, np.asarray(value(fit.posterior)))


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
@pytest.mark.parametrize(
    ("name", "row", "value"),
    [
        ("logistic", {"new": True, "z": 3.0, "region": "west"}, lambda d: d["p"]),
        ("offset", {"days": 2.0}, lambda d: d["mu"]),
        ("distributional", {"x": 0.5, "region": "west"}, lambda d: d["mu"]),
        ("cumulative", {"x": 0.0}, lambda d: d["p"].values @ [0, 1, 3]),
    ],
)
def test_bambi(name, row, value):
    model = bambi_model(name)
    bandit = bb.from_bambi(model, random_seed=0, **bambi_settings(name))
    fit = model.fit(
        inference_method="nutpie",
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
        **SAMPLING,
    )
    model.predict(fit, data=pd.DataFrame(row | {"design": bandit.arms}))
    assert_agrees(bandit, row, np.asarray(value(fit.posterior)))
