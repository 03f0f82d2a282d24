"""Each kernel alone, begun at exact draws of a posterior, must keep them so and must move them."""

from functools import partial

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, assert_mean, build
from scipy import stats

from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.density.modes import landmarks
from bayesbandit.inference.density.verification import density_of
from bayesbandit.inference.smc import kernels, proposals, smc
from bayesbandit.inference.smc.tuning import Tuning
from bayesbandit.model.problem import read_model

N = 4000


def hierarchy():
    pm.Normal("reward", pm.Normal("theta", 0, pm.Gamma("tau", 3, 2), **ARM), **ARM)


def two_modes():
    parts = [pm.MvNormal.dist(np.full(3, centre), np.eye(3)) for centre in (-9.0, 6.0)]
    pm.Normal("reward", pm.Mixture("theta", [0.3, 0.7], parts, **ARM), **ARM)


def narrow_and_wide():
    parts = [pm.MvNormal.dist(np.full(3, c), v * np.eye(3)) for c, v in [(-9.0, 0.01), (9.0, 4)]]
    pm.Normal("reward", pm.Mixture("theta", [0.4, 0.6], parts, **ARM), **ARM)


def clustered():
    w, centres = pm.Dirichlet("w", [2, 1.5, 1]), pm.Normal("centres", [-0.5, 0, 0.5], 2)
    pm.Normal("reward", pm.NormalMixture("theta", w, centres, sigma=0.3, **ARM), **ARM)


def classes():
    w, centres = pm.Dirichlet("w", [2, 1.5, 1]), pm.Normal("centres", [-0.5, 0, 0.5], 2)
    pm.Normal(
        "reward", pm.Normal("theta", centres[pm.Categorical("z", w, **ARM)], 0.3, **ARM), **ARM
    )


def counts():
    pm.Normal("reward", pm.Poisson("n", pm.Gamma("rate", 4, 1), **ARM), **ARM)


@pytest.mark.parametrize(
    ("kernel", "body"),
    [
        (kernels.hmc, hierarchy),
        (kernels.pcn, hierarchy),
        (kernels.independent_or(kernels.hmc), hierarchy),
        (kernels._in_turn, hierarchy),
        (kernels.non_centred(kernels.hmc), hierarchy),
        (kernels.jump_arms, hierarchy),
        (kernels.jump_arms, counts),
        (kernels.jump_shared, hierarchy),
        (kernels.jump_block, hierarchy),
        (kernels.jump_with_arms, clustered),
        (kernels.jump_with_arms, classes),
        (kernels.relabel, clustered),
        (kernels.relabel, classes),
        (kernels.reflect, two_modes),
        (kernels.reflect, narrow_and_wide),
        (partial(kernels.swap, np.tile([[[-9.1, 6.0]], [[0.9, 1.1]]], (3, 1))), two_modes),
    ],
)
@np.errstate(all="ignore")
def test_a_kernel_keeps_its_target(kernel, body):
    density, rng = density_of(read_model(build(body))), np.random.default_rng(0)
    [start], [exact] = (density.draw_reference(n, rng) for n in (N, 50_000))
    state = kernels.Evaluated.at(Target(density, 0), start)
    for _ in range(10):
        state, _ = kernel(state, kernels.Settings(0.5, 1.5, True, landmarks(density)[0]), rng)
    assert np.any(state.position != start, axis=0).mean() > 0.7
    np.testing.assert_allclose(state.terms, state.target.terms(state.position))
    moved, exact = (density.parameters(position[None]) for position in (state.position, exact))
    assert stats.ks_2samp(moved, exact).pvalue.min() > 1e-4


def test_a_step_goes_on_until_displaced_particles_have_arrived():
    def body():
        pm.Normal("reward", pm.Normal("w", shape=(20, 3)).sum(), **ARM)

    density, rng = density_of(read_model(build(body))), np.random.default_rng(0)
    start = smc.Particles(density.draw_reference(512, rng)[0] + 3, Tuning(length=1.3), False)
    only_hmc = smc.Kernels((kernels.hmc,), 0.75, (), (), landmarks(density)[0], False)
    moved, statistics = smc.step(start, np.zeros(512), Target(density, 0), only_hmc, rng)
    assert_mean(moved.position.T, 0)
    assert statistics.proposals == statistics.sweeps == statistics.density_evaluations - 1


@pytest.mark.parametrize("seed", range(5))
def test_clusters_are_found_only_where_there_are_modes(seed):
    rng = np.random.default_rng(seed)
    for law in stats.norm(), stats.cauchy(), stats.expon(), stats.loggamma(0.01):
        assert proposals.clusters(law.rvs((200, 256), rng)) is None
    position, is_apart = rng.normal(size=(50, 256)), rng.random(256) < 0.1
    position[seed] += 30 * is_apart
    np.testing.assert_array_equal(proposals.clusters(position), is_apart)
