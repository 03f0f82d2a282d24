"""Worlds that come from data: past experiments, and a bandit's posterior."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_mean, both_paths, simulate
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.studies import world_from_table


def truths(world, replications=4000):
    uniform = bb.Bandit(bb.models.gaussian(world.coords["arm"]), bb.Uniform())
    return simulate(uniform, world, horizon=1, replications=replications)["true_value"].values[0, 0]


def table_of(totals, trials):
    experiment, arm = np.indices(totals.shape).reshape(2, -1)
    columns = {"reward": totals.ravel(), "n": np.broadcast_to(trials, totals.shape).ravel()}
    return pd.DataFrame({"experiment": experiment, "arm": arm} | columns)


def test_means_without_trials_are_taken_as_true():
    table = {"experiment": list("aabbccc"), "arm": [0, 1, 0, 1, 0, 1, 2]}
    table["reward"] = [0.1, 0.2, 0.6, 0.3, 0.1, 0.1, 0.1]
    world = world_from_table(table, arms=2)
    assert np.unique(truths(world, 50), axis=0).tolist() == [[0.1, 0.2], [0.6, 0.3]]
    with pytest.raises(bb.DataError, match=r"\[2, 3\] arms"):
        world_from_table(table)


@pytest.mark.parametrize("noise", [None, 0.3])
@pytest.mark.parametrize("spread", [0, 0.3])
def test_the_world_has_the_spread_of_the_true_means(noise, spread):
    rng = np.random.default_rng(0)
    true = special.expit(rng.normal(-3, 0.3, (3000, 1)) + spread * rng.normal(size=(3000, 4)))
    n = rng.integers(100, 600, true.shape)
    totals = rng.binomial(n, true) if noise is None else rng.normal(n * true, noise * n**0.5)
    drawn = truths(world_from_table(table_of(totals, n), trials="n", noise=noise, check_sums=False))

    def spreads(means):
        return np.array([means.var(axis=1, ddof=1).mean(), means.mean(axis=1).var()])

    # The table's own variances are known to about 2%, and the draws' likewise.
    observed = spreads(totals / n)
    np.testing.assert_array_less(abs(spreads(drawn) - spreads(true)), 0.1 * observed)
    assert observed[0] - spreads(true)[0] > 0.3 * observed[0]


@pytest.mark.parametrize("totals", [[[0, 0]], [[0, 0], [3, 9]], [[20, 20], [20, 0]]])
def test_small_and_extreme_tables_give_worlds(totals):
    drawn = truths(world_from_table(table_of(np.array(totals), 20), trials="n"), 250)
    assert drawn.mean() == pytest.approx(np.mean(totals) / 20, abs=0.1)


def test_one_experiment_keeps_a_clear_gap_and_the_doubt_about_it():
    drawn = truths(world_from_table(table_of(np.array([[100, 200]]), 1000), trials="n"), 1000)
    gaps = drawn[:, 1] - drawn[:, 0]
    assert gaps.mean() == pytest.approx(0.1, abs=0.01)
    assert gaps.std() == pytest.approx((0.25 / 1000) ** 0.5, rel=0.15)


def fitted(inference="auto"):
    bandit = bb.Bandit(bb.models.beta_bernoulli(list("AB")), inference=inference)
    bandit.update_from({"arm": list("AB"), "reward": [3, 9], "n": [20, 30]}, trials="n")
    return bandit


@pytest.mark.parametrize("inference", both_paths)
def test_a_bandit_as_a_world_draws_from_its_posterior(inference):
    uniform = bb.Bandit(bb.models.beta_bernoulli(list("AB")), bb.Uniform())
    study = simulate(uniform, fitted(inference), horizon=1, replications=750)
    for drawn, shapes in zip(study["true_value"][0, 0].T, [(4, 18), (10, 22)], strict=True):
        assert stats.kstest(drawn, stats.beta(*shapes).cdf).pvalue > 1e-4


def test_the_studys_seed_alone_fixes_a_fitted_world(tmp_path):
    model, options = bb.models.beta_bernoulli(list("AB")), {"horizon": 5, "replications": 3}
    first = simulate(model, fitted("mcmc"), checkpoint=tmp_path, **options)
    with ThreadPoolExecutor(2) as executor:
        xr.testing.assert_identical(
            simulate(model, fitted("mcmc"), executor=executor, **options), first
        )
    assert first["regret_bound"].isnull().all()
    (changed := fitted("mcmc")).update("A", 1)
    with pytest.raises(bb.DataError, match="different study"):
        simulate(model, changed, checkpoint=tmp_path, **options)


def test_a_fitted_world_meets_the_contexts_of_its_history():
    bandit = bb.Bandit(bb.models.linear(2, 1), context=["x"])
    bandit.update(0, 1.0, {"x": [1.0]}, repeats=3 * 10**8)
    bandit.update(0, 5.0, {"x": [5.0]}, repeats=10**8)
    study = simulate(bandit, bandit, horizon=20, replications=100)
    assert_mean(study["true_value"].sel(arm=0).squeeze(), 2.0)


def test_arms_that_experiments_do_not_share_are_counted():
    table = {"experiment": [1, 1, 2, 2], "arm": list("wxyz"), "reward": [0.1, 0.5, 0.7, 0.2]}
    world = world_from_table(pd.DataFrame(table))
    study = simulate(bb.models.beta_bernoulli(2), world, horizon=1, replications=30)
    assert np.unique(study["true_value"].squeeze(), axis=0).tolist() == [[0.1, 0.5], [0.7, 0.2]]
