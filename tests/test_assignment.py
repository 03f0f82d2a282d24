"""Assignments belong to their own rows, and their propensities are what choices would do."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, assert_mean, both_paths, build
from scipy import stats

import bayesbandit as bb


def test_assignments_keep_a_frames_index():
    bandit = bb.Bandit(bb.models.linear(["low", "high"], ["f"]), context=["x"], random_seed=0)
    for arm, reward in [("low", -1.0), ("high", 1.0)]:
        bandit.update(arm, reward, {"x": [1.0]}, repeats=1000)
    users = pd.DataFrame({"f": np.random.default_rng(0).normal(size=200)}).sort_values("f")
    users["arm"] = bandit.assign(len(users), {"x": users[["f"]]})["arm"]
    assert (users["arm"] == np.where(users["f"] > 0, "high", "low")).all()


def test_contexts_whose_rows_differ_are_refused():
    def body():
        pm.Normal("reward", pm.Normal("w", **ARM) * pm.Data("x", 0.0) + pm.Data("y", 0.0), **ARM)

    bandit = bb.Bandit(build(body), context=["x", "y"])
    x = pd.Series([1.0, 2.0], ["ann", "bob"])
    assert bandit.assign(2, {"x": x, "y": 0.0}).index.tolist() == ["ann", "bob"]
    with pytest.raises(bb.DataError, match="different indexes"):
        bandit.assign(2, {"x": x, "y": x[::-1]})


class OneDraw(bb.IndexPolicy):
    def scores(self, now):
        return now.draw()


class OneSample(bb.IndexPolicy):
    def scores(self, now):
        return now.sample(1)[:, 0]


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("policy", [OneDraw(), OneSample()], ids=repr)
def test_a_policy_that_draws_has_true_propensities_in_a_table(inference, policy):
    model = bb.models.linear(2, 1)
    bandit = bb.Bandit(model, policy, context=["x"], inference=inference, random_seed=0)
    bandit.update(0, 1.0, {"x": [1.0]})
    x = np.linspace(1, 2, 400)[:, None] * np.tile([[1], [-1]], (200, 1))
    assigned = bandit.assign(len(x), {"x": x})
    is_first = (assigned["arm"] == 0).to_numpy()
    expected = stats.norm.cdf(np.sign(x[:, 0]) * 0.5 / np.sqrt(1.5))
    # Two stages of 2,048 draws each.
    np.testing.assert_allclose(
        assigned["propensity"], np.where(is_first, expected, 1 - expected), atol=4.5 * 0.5 / 32
    )
    assert_mean(is_first.reshape(-1, 2), expected[:2])


class OneCoinForAll(bb.IndexPolicy):
    def scores(self, now):
        return np.array([[0.25, now.rng.random()]])


def test_a_policy_with_noise_of_its_own_has_true_propensities():
    split = bb.Bandit(bb.models.gaussian(2), OneCoinForAll(), random_seed=0).traffic_split()
    np.testing.assert_allclose(split, [0.25, 0.75], atol=4.5 * np.sqrt(0.25 * 0.75 / 256))
