"""``draw`` gives what Thompson sampling acts on."""

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, assert_mean, both_paths, build

import bayesbandit as bb


def shifted():
    level = pm.Normal("level")
    gap = pm.Deterministic("gap", pm.Normal("own", **ARM) * pm.Data("x", 1.0), **ARM)
    pm.Normal("reward", level + gap, **ARM)


@pytest.mark.parametrize("policy", [bb.Thompson(), bb.Uniform()])
@pytest.mark.parametrize("inference", both_paths)
def test_draws_are_fresh_joint_and_labelled(inference, policy):
    model = build(shifted, [1, "b"])
    bandit = bb.Bandit(model, policy, context=["x"], inference=inference, random_seed=0)
    first = bandit.draw({"x": 2.0})
    kept = first.copy(deep=True)
    bandit.update(1, 3.0, {"x": 1.0})
    before = bandit.prob_best({"x": 1.0})
    draws = [bandit.draw({"x": 2.0}) for _ in range(300)]
    assert first.identical(kept)
    assert before.equals(bandit.prob_best({"x": 1.0}))
    assert first["expected_reward"].indexes["arm"].tolist() == [1, "b"]
    np.testing.assert_allclose(first["expected_reward"], first["level"] + first["gap"])
    np.testing.assert_allclose(first["gap"], 2 * first["own"])
    level, own = np.transpose([[draw["level"].item(), draw["own"].values[0]] for draw in draws])
    assert_mean(np.c_[level, own, (level - 1) * (own - 1)], [1, 1, -1 / 3], 150)
