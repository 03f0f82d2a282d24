"""H(P₀) where one arm is nearly sure to be best, and the bounds that rest on it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, build, grid_prob_best
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.model.problem import read_model
from bayesbandit.schema.contexts import NO_CONTEXT
from bayesbandit.theory import wrong_prior_bound
from bayesbandit.theory.entropy import prior_best


def entropy(rare):
    return special.entr(rare) - (1 - rare) * np.log1p(-rare)


def hypotheses(second):
    rates = pt.as_tensor([[0.7, 0.5], [0.3, 0.5]])
    return build(lambda: pm.Bernoulli("reward", rates[pm.Bernoulli("h", second)], **ARM), 2)


def test_a_rare_hypothesis_counts_exactly():
    assert bb.prior_entropy(hypotheses(1e-5)) == pytest.approx(entropy(1e-5), rel=1e-6)
    bound = wrong_prior_bound(hypotheses(0.5), hypotheses(1e-5), horizon=1000)["bound"]
    assert bound == pytest.approx(17_687, abs=0.5)


@pytest.mark.parametrize("sigma", [[0.7, 0.7], [0.01, 1], [1, 0.01]])
@pytest.mark.parametrize("is_conjugate", [True, False])
def test_independent_arms_far_apart(sigma, is_conjugate):
    def body():
        mean = pm.Normal("mean", [0, 7], sigma, **ARM)
        pm.Normal("reward", mean, **ARM) if is_conjugate else pm.Laplace("reward", mean, 1, **ARM)

    exact = entropy(stats.norm.sf(7 / np.hypot(*sigma)))
    assert bb.prior_entropy(build(body, 2)) == pytest.approx(exact, rel=0.02, abs=0)


def test_ties_are_shared_evenly_on_grids():
    model = build(
        lambda: pm.Normal("reward", 1.0 * pm.Bernoulli("on", [0.2, 0.6], **ARM), **ARM), 2
    )
    assert bb.prior_entropy(model) == pytest.approx(entropy(0.08 + (0.12 + 0.32) / 2), abs=0.003)


def test_unlike_arms_on_grids():
    centres, grid = np.array([0, 1, 3]), np.linspace(-60, 60, 200_001)
    model = build(lambda: pm.Normal("reward", pm.Laplace("mean", centres, 1, **ARM), **ARM))
    exact = stats.entropy(grid_prob_best(stats.laplace.logpdf(grid, centres[:, None])))
    assert bb.prior_entropy(model) == pytest.approx(exact, rel=1e-4)


def test_a_value_that_rests_on_other_arms_is_not_taken_as_independent():
    def body():
        mean = pm.Normal("mean", [1, 0], 1, **ARM)
        pm.Laplace("reward", mean, 1, **ARM)
        pm.Deterministic("expected_reward", mean + 5 * mean.sum(), **ARM)

    exact = entropy(stats.norm.sf(1 / np.sqrt(2)))
    assert bb.prior_entropy(build(body, 2)) == pytest.approx(exact, abs=0.01)


def shared_level():
    pm.Normal(
        "reward", pm.Normal("mean", pm.Normal("level", 0, 3) + np.array([6, 0]), **ARM), **ARM
    )


def tilted():
    mean = pm.Normal("mean", **ARM)
    pm.Potential("tilt", 3 * (mean[1] - mean[0]))
    pm.Normal("reward", mean, **ARM)


@pytest.mark.parametrize("body", [shared_level, tilted])
def test_dependent_arms_far_apart(body):
    found = prior_best(read_model(build(body, 2)), NO_CONTEXT)
    exact = entropy(stats.norm.sf(6 / np.sqrt(2)))
    assert abs(found.entropy - exact) < 4 * found.error < exact / 2
    assert found.most > exact


def rare_flag():
    levels = pm.Normal("level", shape=2).sum() + pt.eye(2)[pm.Bernoulli("flag", 1e-6)]
    pm.Normal("reward", levels, **ARM)


def rare_spikes():
    mean = pm.Normal("base", [1, 0], 0.01, **ARM) + 5 * pm.Bernoulli("on", logit_p=-13.8155, **ARM)
    pm.Normal("reward", mean, pm.HalfNormal("noise"), **ARM)


def rare_middle_part():
    centres = [[1, 1, 1], [0, 6, -1]]
    mean = pm.NormalMixture("mean", w=[0.5, 1e-6, 0.5 - 1e-6], mu=centres, sigma=0.01, **ARM)
    pm.Normal("reward", mean, pm.HalfNormal("noise"), **ARM)


def rare_under_a_potential():
    flag = pm.Bernoulli("flag", 1e-6 / 20)
    pm.Potential("favour", np.log(20) * flag)
    pm.Normal("reward", pm.Normal("level", shape=2).sum() + pt.eye(2)[flag], **ARM)


def rare_beside_draws_that_underflow():
    level = pm.Normal("level") + pm.Beta("share", 0.001, 0.001)
    pm.Normal("reward", level + pt.eye(2)[pm.Bernoulli("flag", 1e-6)], **ARM)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        rare_flag,
        rare_spikes,
        rare_middle_part,
        rare_under_a_potential,
        rare_beside_draws_that_underflow,
    ],
)
def test_an_arm_that_only_a_rare_discrete_value_makes_best(body):
    found = prior_best(read_model(build(body, 2)), NO_CONTEXT)
    assert abs(found.entropy - entropy(1e-6)) < 4 * found.error < entropy(1e-6) / 4


def test_a_bound_allows_for_what_no_draw_has_shown():
    def body():
        flipped = pm.Bernoulli("flipped", 1e-7)
        rates = pm.math.sigmoid(pm.Normal("a") + pm.Normal("b") + pt.stack([flipped, 0.5]))
        pm.Bernoulli("reward", rates, **ARM)

    bound = bb.regret_bounds(build(body, 2), 1000).loc["entropy_simple", "value"]
    assert bound >= np.sqrt(2 * 1000 * entropy(1e-7))
