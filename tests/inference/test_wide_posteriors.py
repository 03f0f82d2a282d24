"""Hard posteriors with 8 to 50 coordinates, most with data that desert a mode and come back.

Given one or two hyperparameters the arms are independent, so quadrature gives exact draws.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, build, frequencies
from scipy import special, stats

import bayesbandit as bb

N = 200_000


class Case(NamedTuple):
    body: object
    arms: int
    updates: list
    draw_exactly: object


def normal_case(body, updates, log_prior, centre, spread, slope=1.0, noise=1.0):
    """Values ~ N(centre, spread), seen times ``slope``. Arrays are (hyperparameter, arm)."""
    centre, spread, slope = np.broadcast_arrays(centre, spread, slope)

    def draw_exactly(rng):
        mean, variance, log_mass = centre.astype(float), spread**2.0, np.array(log_prior, float)
        for arm, reward in updates:
            m, v, b = mean[:, arm], variance[:, arm], slope[:, arm]
            total = b**2 * v + noise**2
            log_mass += stats.norm.logpdf(reward, b * m, np.sqrt(total))
            m += b * v * (reward - b * m) / total
            v *= noise**2 / total
        chosen = rng.choice(len(mean), N, p=special.softmax(log_mass))
        return rng.normal(mean[chosen], np.sqrt(variance[chosen]))

    return Case(body, centre.shape[1], updates, draw_exactly)


def joint_modes(weights, centres, spread, updates):
    def body():
        parts = [pm.MvNormal.dist(c, spread**2 * np.eye(len(c))) for c in centres]
        pm.Normal("reward", pm.Mixture("theta", weights, parts, **ARM), 1, **ARM)

    return normal_case(body, updates, np.log(weights), np.array(centres), spread)


def signs(n):
    return np.resize([-1.0, 1.0], n)


def unknown_sign(n_arms, updates):
    """Every prior has one mode. The data make two, by the sign of the gain."""

    def body():
        value = pm.Deterministic("expected_reward", pm.Normal("z", 1.5, 1, **ARM), **ARM)
        pm.Normal("reward", pm.Normal("gain") * value, 0.5, **ARM)

    gain = np.linspace(-6, 6, 2400)[:, None]
    return normal_case(
        body, updates, stats.norm.logpdf(gain[:, 0]), np.full(n_arms, 1.5), 1.0, gain, 0.5
    )


def funnel(n_arms):
    def body():
        theta = pm.Normal("theta", pm.Normal("mu", 0, 2), pm.HalfCauchy("tau", 1), **ARM)
        pm.Normal("reward", theta, 1, **ARM)

    mu, log_tau = (g.reshape(-1, 1) for g in np.mgrid[-1.5:1.5:61j, -8:1.5:150j])
    log_prior = stats.norm.logpdf(mu, 0, 2) + stats.halfcauchy.logpdf(np.exp(log_tau)) + log_tau
    rewards = [3.2, *np.random.default_rng(0).normal(size=n_arms - 1)]
    centre = mu + np.zeros(n_arms)
    return normal_case(body, list(enumerate(rewards)), log_prior[:, 0], centre, np.exp(log_tau))


def spike_and_slab(updates):
    def body():
        is_on = pm.Bernoulli("is_on", pm.Beta("rate", 1, 2), **ARM)
        pm.Normal("reward", pt.switch(is_on, 2, 0.1) * pm.Normal("z", **ARM), 1, **ARM)

    is_on = np.array(list(product([0, 1], repeat=8)))
    log_prior = special.betaln(1 + is_on.sum(axis=1), 10 - is_on.sum(axis=1))
    return normal_case(body, updates, log_prior, 0.0, np.where(is_on, 2, 0.1))


def one_special_arm(n_arms, updates):
    def body():
        bonus = 3.0 * pt.eq(pm.Categorical("special", np.ones(n_arms) / n_arms), np.arange(n_arms))
        pm.Normal("reward", pm.Normal("theta", bonus, 0.2, **ARM), 1, **ARM)

    return normal_case(body, updates, np.zeros(n_arms), 3 * np.eye(n_arms), 0.2)


def pooled_outliers(n_arms, updates):
    def body():
        theta = pm.Normal("theta", pm.Normal("mu"), 4, **ARM)
        pm.StudentT("reward", nu=3, mu=theta, sigma=0.5, **ARM)

    def draw_exactly(rng):
        mu, grid = np.linspace(-4, 4, 41), np.linspace(-20, 20, 4001)
        log_mass = stats.norm.logpdf(grid, mu[:, None, None], 4).repeat(n_arms, axis=1)
        for arm, reward in updates:
            log_mass[:, arm] += stats.t.logpdf(reward, 3, grid, 0.5)
        weights = special.softmax(stats.norm.logpdf(mu) + special.logsumexp(log_mass, 2).sum(1))
        parts = [
            [rng.choice(grid, n, p=mass) for mass in special.softmax(given, axis=1)]
            for given, n in zip(log_mass, rng.multinomial(N, weights), strict=True)
        ]
        return np.hstack(parts).T

    return Case(body, n_arms, updates, draw_exactly)


def smooth_curve(n_arms, updates):
    """The prior's standard deviations span a factor of 4,000."""
    grid = np.linspace(0, 4, n_arms)
    covariance = np.exp(-((grid - grid[:, None]) ** 2) / 2) + 1e-6 * np.eye(n_arms)

    def body():
        pm.Normal("reward", pm.MvNormal("curve", np.zeros(n_arms), covariance, **ARM), 0.3, **ARM)

    def draw_exactly(rng):
        arms, rewards = map(list, zip(*updates, strict=True))
        cross = covariance[arms]
        gain = np.linalg.solve(cross[:, arms] + 0.09 * np.eye(len(arms)), cross).T
        return rng.multivariate_normal(gain @ rewards, covariance - gain @ cross, N)

    return Case(body, n_arms, updates, draw_exactly)


def seen(arm, *rewards):
    return [(arm, reward) for reward in rewards]


CASES = {
    "two narrow modes": joint_modes(
        [0.5, 0.5], [2 * signs(8), -2 * signs(8)], 0.05, seen(0, *[-2] * 4, *[2] * 4)
    ),
    "a mode that fades slowly": joint_modes(
        [0.5, 0.5], [signs(16), -signs(16)], 0.05, seen(0, *[-0.2] * 30, *[0.2] * 30)
    ),
    "two wide modes": joint_modes(
        [0.5, 0.5],
        [2 * signs(30), -2 * signs(30)],
        0.5,
        [(arm, -2.0) for arm in (0, 2, 4)] + [(arm, -2.0) for arm in (1, 3, 5)],
    ),
    "a rare joint mode": joint_modes(
        [0.99, 0.01], [signs(10), -signs(10)], 0.1, seen(0, -1, -1, 1, 1, 1, 1, 0.3)
    ),
    "an unknown sign": unknown_sign(
        12, [(arm, reward) for arm, reward in enumerate([3] * 4 + [-3] * 4) for _ in range(3)]
    ),
    "a funnel": funnel(48),
    "spike and slab": spike_and_slab([*seen(0, 2, 1.5), *seen(1, 0.1, 0), *seen(2, 3), (3, -2)]),
    "one special arm": one_special_arm(7, [*seen(0, 3, 3, 3), *seen(1, 3, 3, 3)]),
    "outliers that become the rule": pooled_outliers(
        10, [*((arm, 0.0) for arm in range(1, 10)), *seen(0, *[-4] * 8, *[4] * 8)]
    ),
    "a smooth curve": smooth_curve(40, [(0, 0.5), (10, 1.0), (20, 0.2), (30, 0.4), (39, 0.9)]),
}


def fitted(name, seed):
    case = CASES[name]
    bandit = bb.Bandit(build(case.body, range(case.arms)), inference="mcmc", random_seed=seed)
    for arm, reward in case.updates:
        bandit.update(arm, reward)
    return bandit


QUICK = "two narrow modes", "outliers that become the rule", "a smooth curve"


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_wide_posterior(name):
    bandit, draws = fitted(name, seed=0), CASES[name].draw_exactly(np.random.default_rng(0))
    expected = np.bincount(draws.argmax(axis=1), minlength=draws.shape[1]) / N
    summary = bandit.summary()
    np.testing.assert_allclose(summary["prob_best"], expected, atol=0.02)
    assert_mean(draws, summary["mean"].values, effective=2000)
    chosen = frequencies(bandit, 4000)
    np.testing.assert_allclose(chosen, expected, atol=0.04)
    # Joint modes favour every other arm, so this weighs them.
    assert chosen[::2].sum() == pytest.approx(expected[::2].sum(), abs=0.05)
