"""Following the model that a failed check names comes to an end."""

import re

import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.analysis.fit_checks import check_fit
from bayesbandit.analysis.standing import Standing

N = 3000
COUNTS, NOISE, ROBUST = "overdispersed_counts", "normal_inverse_gamma", "student_t"
AMOUNTS = "hurdle_revenue"


@np.errstate(all="ignore")
def advice(name, log, **columns):
    """The models that are tried in turn, and what is last said about the fit."""
    path, said = [], ""
    while name:
        assert name not in path
        path.append(name)
        bandit = bb.Bandit(getattr(bb.models, name)(2), random_seed=0)
        try:
            bandit.update_from(log, **columns)
        except bb.DataError as refusal:
            said = str(refusal)
        else:
            view = bandit.view()
            standing = Standing(view, view.problem.contexts.for_value(None))
            said = " ".join(text for text, *_ in check_fit(standing))
            assert f"a {view.problem.support.family}" not in said
        name = next(iter(re.findall(r"bayesbandit\.models\.(\w+)", said)), None)
    return path, said


# The data, the models that it leads through, and whether the last one fits.
CASES = {
    "games played": (
        lambda rng: np.floor(rng.lognormal(2.8, 1.6, N)),
        ["gamma_poisson", COUNTS, AMOUNTS],
        True,
    ),
    "a power law": (lambda rng: rng.zipf(2.2, N), ["gamma_poisson", COUNTS, AMOUNTS], False),
    "many zeros": (
        lambda rng: rng.poisson(8, N) * (rng.random(N) < 0.3),
        ["gamma_poisson", COUNTS],
        True,
    ),
    "steady counts": (lambda rng: rng.binomial(5, 0.97, N), ["gamma_poisson", NOISE], True),
    "heavy tails": (lambda rng: 3 * rng.standard_t(4, N), ["gaussian", NOISE], True),
    "wild tails": (lambda rng: 3 * rng.standard_t(2, N), ["gaussian", NOISE, ROBUST], False),
    "skewed, from a Student-t": (lambda rng: rng.lognormal(0, 1, N), [ROBUST, AMOUNTS], True),
    "revenue": (
        lambda rng: rng.lognormal(3, 1, N) * (rng.random(N) < 0.05),
        ["gaussian", NOISE, AMOUNTS],
        True,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_advice_ends_at_a_fit_or_says_that_there_is_none(name):
    draw, expected, fits = CASES[name]
    log = {"arm": np.arange(N) % 2, "reward": draw(np.random.default_rng(0))}
    path, said = advice(expected[0], log)
    assert path == expected
    assert said == "" if fits else "the catalogue has none" in said


@pytest.mark.parametrize("start", ["gamma_poisson", COUNTS, "gaussian", ROBUST, AMOUNTS])
def test_advice_on_totals_ends_at_a_model_that_takes_them(start):
    games = pd.Series(np.floor(np.random.default_rng(0).lognormal(2.8, 1.6, N)))
    totals = games.groupby(pd.Index(np.arange(N) % 2, name="arm")).agg(["size", "mean", "std"])
    found = advice(start, totals.reset_index(), trials="size", mean="mean", sd="std")
    assert found == ([start, NOISE], "")


@pytest.mark.slow
def test_an_arm_whose_conversions_come_late_is_not_given_up():
    rng, arm = np.random.default_rng(0), np.arange(10_000) % 2
    watched, delay = np.ones(10_000), rng.exponential(np.where(arm, 5, 1))
    converted = (rng.random(10_000) < np.where(arm, 0.08, 0.05)) & (delay < watched)
    bandit = bb.Bandit(bb.models.delayed_conversion(2), context=["watched"], random_seed=0)
    log = {"arm": arm, "converted": converted, "delay": np.where(converted, delay, np.nan)}
    bandit.update_from(log | {"watched": watched})
    assert not bandit.verdict(1e-4).stop
