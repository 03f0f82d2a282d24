"""Lift, observed means, segments and retired arms in the table of arms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, build, log_of
from scipy import stats

import bayesbandit as bb


def clicks(successes, trials, arms="ABC"):
    bandit = bb.Bandit(bb.models.beta_bernoulli(list(arms)), random_seed=0)
    bandit.update_from({"arm": list(arms), "reward": successes, "n": trials}, trials="n")
    return bandit


def test_lift_of_two_poisson_rates_follows_the_f_distribution():
    bandit = bb.Bandit(bb.models.gamma_poisson(["A", "B"], 2, 1), random_seed=0)
    bandit.update_from(log_of(A=[3, 5, 4], B=[6, 8]))
    table = bandit.summary(control="A", ci_prob=0.95)
    ratio = stats.f(2 * 16, 2 * 14, scale=(16 / 3) / (14 / 4))
    levels = ratio.cdf(1 + table.loc["B", ["lift", "lift_lb", "lift_ub"]].to_numpy(float))
    # There are at least 3,000 draws.
    errors = np.sqrt(np.array([0.25, 0.025, 0.025]) / 3000)
    np.testing.assert_array_less(np.abs(levels - [0.5, 0.025, 0.975]), 4.5 * errors)
    assert table.loc["B", "prob_beats_control"] == pytest.approx(ratio.sf(1), abs=4.5 * 0.004)
    assert table["difference"].tolist() == pytest.approx([0, 16 / 3 - 14 / 4])
    assert table["observed"].tolist() == [4, 7]
    assert table.loc["A", "eti95_lb"] == pytest.approx(stats.gamma(14, scale=1 / 4).ppf(0.025))
    assert table.loc["A", "lift"] == 0


def test_hillstrom_lift(data_folder):
    log = pd.read_csv(data_folder / "hillstrom.csv.gz")
    bandit = bb.Bandit(bb.models.beta_bernoulli(log["email"].unique()), random_seed=0)
    bandit.update_from(log, arm="email", reward="conversion")
    row = bandit.summary(control="No E-Mail", ci_prob=0.95).loc["Mens E-Mail"]
    assert row[["lift", "lift_lb", "lift_ub"]].tolist() == pytest.approx(
        [1.18, 0.77, 1.71], abs=0.02
    )


def test_no_relative_lift_over_a_control_that_may_be_negative():
    bandit = bb.Bandit(bb.models.gaussian(["A", "B"]), random_seed=0)
    bandit.update_from(log_of(A=[0.1], B=[2.0]))
    row = bandit.summary(control="A").loc["B"]
    assert row[["lift", "lift_lb", "lift_ub"]].isna().all()
    assert row["difference"] == pytest.approx(0.95)


@pytest.mark.parametrize(
    ("value", "expected"), [(lambda p: p * np.array([10, 4]) - 1, [4, 3]), (pm.math.sqrt, None)]
)
def test_observed_is_in_the_units_of_the_value_or_absent(value, expected):
    def body():
        p = pm.Beta("p", 1, 1, **ARM)
        pm.Bernoulli("reward", p, **ARM)
        pm.Deterministic("expected_reward", value(p), **ARM)

    bandit = bb.Bandit(build(body, 2))
    bandit.update_from(log_of(A=[0, 1], B=[1]))
    np.testing.assert_allclose(bandit.summary()["observed"], expected or np.nan)


@pytest.fixture(scope="module")
def regional():
    def body():
        mean = pm.Normal("mean", dims=("region", "arm"))
        pm.Normal("reward", mean[pm.Data("region_id", 0).astype(int)], 1, **ARM)

    bandit = bb.Bandit(build(body, 2, region=["north", "south"]), context=["region_id"])
    log = {"arm": list("AAB"), "reward": [3, 6, 1], "region_id": ["north", "north", "south"]}
    bandit.update_from(log)
    return bandit


def test_a_row_for_each_segment_and_arm(regional):
    table = regional.summary(by="region_id")
    assert table.index.names == ["region_id", "arm"]
    assert table.index.tolist() == [("north", "A"), ("north", "B"), ("south", "A"), ("south", "B")]
    assert table["pulls"].tolist() == [2, 0, 0, 1]
    np.testing.assert_allclose(table["observed"], [4.5, np.nan, np.nan, 1])
    np.testing.assert_allclose(table["mean"], [3, 0, 0, 0.5], atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"by": "country"}, "Its contexts are 'region_id'"),
        ({"by": "region_id", "context": {"region_id": "north"}}, "leave it out"),
        ({"by": "region_id", "control": "Z"}, "Unknown arm 'Z'"),
        ({"by": "region_id", "ci_prob": 95}, "ci_prob must lie in"),
    ],
)
def test_bad_arguments(regional, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        regional.summary(**arguments)


def test_a_retired_arm_counts_in_no_chance_and_no_loss():
    bandit, without = clicks([3, 5, 40], [50] * 3), clicks([3, 5], [50] * 2, "AB")
    bandit.retire("C")
    table, expected = bandit.summary(), without.summary()
    np.testing.assert_allclose(table["prob_best"], [*expected["prob_best"], 0], atol=1e-4)
    np.testing.assert_allclose(
        table["expected_loss"], [*expected["expected_loss"], np.nan], atol=4.5 * 0.05 / 3000**0.5
    )
    assert table.loc["C", "observed"] == 0.8
    assert bandit.posterior()["bandit"]["prob_best"].values.tolist() == table["prob_best"].tolist()
    assert not bandit.trajectory()["prob_best"].sel(arm="C").any()


def test_a_number_has_a_segment_for_each_value_in_the_log():
    model = build(lambda: pm.Normal("reward", pm.Normal("w", **ARM) * pm.Data("x", 0.0), **ARM), 2)
    bandit, x = bb.Bandit(model, context=["x"]), np.array([-1, 1, 2.5])
    with pytest.raises(bb.DataError, match="no rounds to take its values from"):
        bandit.summary(by="x")
    bandit.update_from({"arm": "A", "reward": x, "x": x})
    means = bandit.summary(by="x")["mean"].xs("A", level="arm")
    assert means.to_dict() == pytest.approx(dict(zip(x, x * (x @ x) / (1 + x @ x), strict=True)))
