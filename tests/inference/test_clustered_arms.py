"""Arms under a mixture whose centres are unknown, against a closed form on a grid of those."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, build
from scipy import special

import bayesbandit as bb
from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.density.verification import density_of
from bayesbandit.inference.smc import kernels
from bayesbandit.model.problem import read_model
from bayesbandit.schema.rows import Rows

WEIGHTS, WIDTH = np.array([0.7, 0.3]), 0.15
CENTRES = np.stack(np.meshgrid(*[np.linspace(-8, 8, 321)] * 2), axis=-1).reshape(-1, 2)


def clustered(n_arms):
    def body():
        centres = pm.Normal("centres", 0, 3, shape=2)
        pm.Normal("reward", pm.NormalMixture("mean", WEIGHTS, centres, WIDTH, **ARM), **ARM)

    return build(body, range(n_arms))


def chances_of_centres(means, counts):
    variances = (WIDTH**2 + 1 / counts)[:, None]
    fits = np.log(WEIGHTS) - (means[:, None] - CENTRES[:, None]) ** 2 / (2 * variances)
    return special.softmax(special.logsumexp(fits, axis=2).sum(1) - (CENTRES**2).sum(1) / 18)


@pytest.mark.parametrize("is_written_out", [False, True])
@pytest.mark.parametrize("unknown", ["weights", "centres"])
def test_only_unknown_centres_make_arms_regroup(unknown, is_written_out):
    def body():
        weights = pm.Dirichlet("weights", [1, 1]) if unknown == "weights" else WEIGHTS
        centres = pm.Normal("centres", shape=2) if unknown == "centres" else pt.arange(2.0)
        if is_written_out:
            mean = centres[pm.Categorical("group", weights, **ARM)]
        else:
            mean = pm.NormalMixture("mean", weights, centres, WIDTH, **ARM)
        pm.Normal("reward", mean, pm.HalfNormal("scale"), **ARM)

    density = density_of(read_model(build(body, 5)))
    assert density.has_moving_parts == (unknown == "centres")
    assert not (density.has_moving_parts and density.has_modes_by_arm)


def test_ordered_centres_make_arms_regroup_too():
    def body():
        centres = pm.Normal("centres", [0, 1], 3, transform=pm.distributions.transforms.ordered)
        pm.Normal("reward", pm.NormalMixture("mean", WEIGHTS, centres, WIDTH, **ARM), **ARM)

    density = density_of(read_model(build(body, 5)))
    assert density.has_moving_parts
    assert not density.has_modes_by_arm


@pytest.mark.slow
@np.errstate(all="ignore")
def test_jumps_with_the_arms_go_from_the_prior_to_the_posterior():
    means, counts = np.array([0.0, 0.5, 2.5, 3.0]), np.array([2.0, 1, 1, 3])
    density, rng = density_of(read_model(clustered(4))), np.random.default_rng(0)
    target = Target(density, 0, Rows(np.arange(4), means[:, None], np.empty((4, 0)), counts))
    state = kernels.Evaluated.at(target, density.draw_reference(1000, rng)[0])
    for _ in range(80):
        state, _ = kernels.jump_with_arms(state, kernels.Settings(0.5, 1.5, True, None), rng)
    for cut in 0.025, 1.525, 3.025:
        exact = chances_of_centres(means, counts) @ (cut < CENTRES)
        drawn = (state.position[:2] > cut).mean(axis=1)
        np.testing.assert_allclose(drawn, exact, atol=4.5 * np.sqrt(0.25 / 1000))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_choices_come_back_to_a_grouping_that_had_died_out(seed):
    """The middle arms first seem to belong with the high ones, and then with the low."""
    bandit, arms = bb.Bandit(clustered(24), random_seed=seed), np.arange(24)
    totals, counts = np.zeros(24), np.zeros(24)
    for middle, n in [(2.5, 6), (0.0, 1), (-1.5, 1)]:
        rewards = np.repeat([0.0, middle, 4.0], 8)
        bandit.update_from({"arm": arms.repeat(n), "reward": rewards.repeat(n)})
        totals, counts = totals + n * rewards, counts + n
    exact = chances_of_centres(totals / counts, counts) @ (CENTRES.min(axis=1) > 0.425)
    drawn = np.mean([bandit.draw()["centres"].min() > 0.425 for _ in range(200)])
    # The error is that of 200 draws, and of particles that are worth 128.
    assert drawn == pytest.approx(exact, abs=4.5 * np.sqrt(exact * (1 - exact) / 78))
