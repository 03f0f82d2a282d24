"""Posteriors that defeat simple samplers, against quadrature and closed forms."""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, build, draws_of, frequencies, grid_prob_best
from scipy import special, stats

import bayesbandit as bb


class Case(NamedTuple):
    body: object
    updates: list
    prob_best: object


def rounds(**rewards):
    return [(arm, reward, 1) for arm, values in rewards.items() for reward in values]


def by_quadrature(grid, log_prior, log_likelihood, updates):
    arms = sorted({arm for arm, _, _ in updates})
    with np.errstate(all="ignore"):
        return grid_prob_best(
            [
                log_prior(grid)
                + sum(n * log_likelihood(y, grid) for a, y, n in updates if a == arm)
                for arm in arms
            ]
        )


def mixture(weights, centres, widths, noise):
    def body():
        theta = pm.NormalMixture("theta", w=weights, mu=centres, sigma=widths, **ARM)
        pm.Normal("reward", theta, noise, **ARM)

    return body


def mixture_case(weights, centres, widths, noise, updates):
    def log_prior(x):
        return special.logsumexp(stats.norm.logpdf(x[:, None], centres, widths), axis=1, b=weights)

    answer = by_quadrature(
        np.linspace(-12, 12, 48_001),
        log_prior,
        lambda y, x: stats.norm.logpdf(y, x, noise),
        updates,
    )
    return Case(mixture(weights, centres, widths, noise), updates, answer)


def funnel():
    theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), **ARM)
    pm.Normal("reward", theta, [15, 10, 16, 11, 9, 11, 10, 18], **ARM)


def outliers():
    pm.StudentT("reward", nu=3, mu=pm.Normal("mu", 0, 10, **ARM), sigma=1, **ARM)


def logit():
    pm.Bernoulli("reward", logit_p=pm.Normal("theta", 0, 1, **ARM), **ARM)


def spike_and_slab():
    pm.Normal("reward", pm.Bernoulli("on", 0.3, **ARM) * pm.Normal("e", **ARM), 1, **ARM)


def spike_as_mixture():
    parts = [pm.DiracDelta.dist(0.0), pm.Normal.dist()]
    pm.Normal("reward", pm.Mixture("theta", [0.7, 0.3], parts, **ARM), 1, **ARM)


def unknown_top():
    pm.Uniform("reward", 0, pm.LogNormal("top", 0, 0.5, **ARM), **ARM)


def moving_window():
    centre = pm.Normal("centre", 0, 1, **ARM)
    pm.Uniform("reward", centre - 0.5, centre + 0.5, **ARM)


def unknown_trials():
    pm.Binomial("reward", pm.Poisson("n", 5, **ARM), 0.8, **ARM)


def tied_by_potential():
    p = pm.Beta("p", 1, 1, **ARM)
    pm.Potential("tie", -20 * (p[1] - p[0] - 0.2) ** 2)
    pm.Bernoulli("reward", p, **ARM)


def revenue():
    psi, mu = pm.Beta("psi", 1, 9, **ARM), pm.Normal("mu", 2, 1, **ARM)
    pm.HurdleLogNormal("reward", psi=psi, mu=mu, sigma=0.5, default_transform=None, **ARM)


def heavy_prior():
    pm.Normal("reward", pm.StudentT("mu", nu=3, mu=0, sigma=1, **ARM), 1, **ARM)


def laplace_prior():
    pm.Normal("reward", pm.Laplace("mu", 0, 1, **ARM), 1, **ARM)


def quadrature_case(body, grid, prior, log_likelihood, updates):
    return Case(body, updates, by_quadrature(grid, prior, log_likelihood, updates))


def heavy_tails(prior_width, noise, updates):
    def body():
        pm.StudentT("reward", nu=4, mu=pm.Normal("mu", 0, prior_width, **ARM), sigma=noise, **ARM)

    return quadrature_case(
        body,
        np.linspace(-30, 30, 30_001),
        stats.norm(0, prior_width).logpdf,
        lambda y, mu: stats.t.logpdf(y, 4, mu, noise),
        updates,
    )


SPIKE_DATA = rounds(A=[0.9, 1.4], B=[0.1, -0.2, 0.3], C=[-1.5])
CASES = {
    "two modes": Case(
        mixture([0.7, 0.3], [-2, 2], 0.3, 3),
        rounds(A=[1, -0.5], B=[2.5], C=[-1, 0, 1.5]),
        [0.268, 0.466, 0.266],
    ),
    "funnel": Case(
        funnel,
        [(arm, y, 1) for arm, y in zip("ABCDEFGH", [28, 8, -3, 7, -1, 1, 18, 12], strict=True)],
        [0.190, 0.119, 0.094, 0.113, 0.075, 0.091, 0.193, 0.125],
    ),
    "outliers": Case(
        outliers,
        rounds(A=[0.1, -0.3, 0.4, 50], B=[0.6, 0.2, 0.9], C=[-4, -4.2, 4, 4.3]),
        [0.144, 0.373, 0.482],
    ),
    "huge batch": Case(
        logit,
        [("A", 1, 10_000), ("A", 0, 990_000), ("B", 1, 10_150), ("B", 0, 989_850)],
        [0.144, 0.856],
    ),
    "discrete latent": Case(spike_and_slab, SPIKE_DATA, [0.550, 0.275, 0.175]),
    "point mass in a mixture": Case(spike_as_mixture, SPIKE_DATA, [0.550, 0.275, 0.175]),
    "moving support": Case(unknown_top, rounds(A=[8, 1, 3], B=[7.6]), [0.668, 0.332]),
    "potential": Case(
        tied_by_potential, [("A", 1, 6), ("A", 0, 2), ("B", 1, 3), ("B", 0, 4)], [0.366, 0.634]
    ),
    "revenue": Case(
        revenue,
        [("A", 0, 40), ("B", 0, 46), *rounds(A=[9, 12, 7, 15, 10], B=[30, 55])],
        [0.318, 0.682],
    ),
    "a mode that is lost and comes back": mixture_case(
        [0.5, 0.5],
        [-2, 2],
        [0.05, 0.05],
        1,
        rounds(A=[-2] * 4 + [2] * 4, B=[2] * 3 + [-2] * 3 + [0.2]),
    ),
    "a rare mode": mixture_case(
        [0.999, 0.001], [0, 3], [0.1, 0.1], 2, rounds(A=[3] * 6, B=[3] * 7)
    ),
    "modes of unequal width": mixture_case(
        [0.5, 0.3, 0.2],
        [0, 1, -4],
        [0.01, 2, 0.1],
        1,
        rounds(A=[1, 2], B=[0.3], C=[-2, 3], D=[0], E=[1.5], F=[-3]),
    ),
    "outliers catch up under a vague prior": heavy_tails(
        300, 0.5, rounds(A=[-5] * 10 + [5] * 10, B=[0] * 4)
    ),
    "a prior and data that conflict": heavy_tails(1, 0.3, rounds(A=[7, 7], B=[3] * 9)),
    "support eight deviations out": quadrature_case(
        unknown_top,
        np.linspace(40, 200, 64_001),
        stats.lognorm(0.5).logpdf,
        lambda y, top: stats.uniform.logpdf(y, 0, top),
        rounds(A=[50, 2], B=[1, 52], C=[49, 51]),
    ),
    "a window far from the prior": quadrature_case(
        moving_window,
        np.linspace(4, 7, 30_001),
        stats.norm.logpdf,
        lambda y, c: stats.uniform.logpdf(y, c - 0.5, 1),
        rounds(A=[5.2, 5.9, 5.5], B=[5.95, 5.3]),
    ),
    "unknown number of trials": quadrature_case(
        unknown_trials,
        np.arange(60),
        stats.poisson(5).logpmf,
        lambda y, n: stats.binom.logpmf(y, n, 0.8),
        rounds(A=[22, 19], B=[21, 20, 21]),
    ),
    "data in a heavy prior's tail": quadrature_case(
        heavy_prior,
        np.linspace(-10, 70, 16_001),
        stats.t(3).logpdf,
        stats.norm.logpdf,
        rounds(A=[60], B=[60.5, 61]),
    ),
    "data a million deviations out": quadrature_case(
        laplace_prior,
        1e6 + np.linspace(-9, 9, 4001),
        lambda x: -x,
        stats.norm.logpdf,
        rounds(A=[1e6], B=[1e6 + 0.5]),
    ),
}


def fitted(name, seed):
    case = CASES[name]
    bandit = bb.Bandit(build(case.body, len(case.prob_best)), inference="mcmc", random_seed=seed)
    order = (
        np.random.default_rng(seed).permutation(len(case.updates))
        if seed
        else range(len(case.updates))
    )
    for position in order:
        arm, reward, repeats = case.updates[position]
        bandit.update(arm, reward, repeats=repeats)
    return bandit


QUICK = "funnel", "outliers", "huge batch", "discrete latent", "moving support", "a rare mode"


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=() if name in QUICK and not seed else pytest.mark.slow)
        for name in CASES
        for seed in (0, 1)
    ],
)
def test_hard_posterior(name, seed):
    bandit, expected = fitted(name, seed), CASES[name].prob_best
    assert bandit.inference == "mcmc"
    np.testing.assert_allclose(bandit.prob_best(), expected, atol=0.02)
    np.testing.assert_allclose(frequencies(bandit, 4000), expected, atol=0.04)
    if seed == 0:
        values = draws_of(bandit.posterior(), "expected_reward")
        is_best = values == values.max(axis=1, keepdims=True)
        np.testing.assert_allclose(
            (is_best / is_best.sum(axis=1, keepdims=True)).mean(axis=0), expected, atol=0.04
        )
        assert not bandit.diagnose().sampler_problems


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_rare_best_arm_is_still_tried(seed):
    bandit = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]), inference="mcmc", random_seed=seed)
    bandit.update_from({"arm": ["A", "B"], "reward": [30, 12], "n": [40, 30]}, trials="n")
    assert 40 <= sum(bandit.choose() == "B" for _ in range(50_000)) <= 150
