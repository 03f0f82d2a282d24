"""Experiments in a row: what the world redraws, and what an agent carries."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, assert_mean, build, simulate
from scipy import stats

import bayesbandit as bb
from bayesbandit.model.problem import read_model
from bayesbandit.model.sharing import split_shared, stack_episodes


def around_centres():
    centre = pm.Normal("centre", 0, 0.5, **ARM)
    pm.Normal("reward", pm.Normal("mean", centre, 0.1, **ARM), **ARM)


CENTRES = build(around_centres, range(4))


def test_regret_matches_a_plain_simulation():
    agents = {"learns": CENTRES, "forgets": bb.models.gaussian(4, sigma=0.26**0.5)}
    options = {"episodes": 20, "shared": ["centre"], "horizon": 200, "replications": 250}
    study = simulate(agents, CENTRES, **options)
    assert study["regret"].dims == ("world", "agent", "replication", "episode", "t")
    table = bb.studies.summarize(study)
    assert np.all(abs(table["regret"] - [116.0, 446.8]) < 4 * np.hypot(table["se"], 1.3))
    truths = study["true_value"][0, 0]
    assert_mean(truths.var("episode", ddof=1), 0.1**2)
    assert_mean(truths.mean("episode") ** 2, 0.5**2 + 0.1**2 / 20)


class Spy(bb.Policy):
    """Plays at random, and notes the mean and variance that it believes in."""

    def __init__(self):
        self.beliefs = []

    def probabilities(self, now):
        mean = now.mean()
        self.beliefs.append([mean, (now.quantile(stats.norm.cdf(1)) - mean) ** 2])
        return bb.Uniform().probabilities(now)


def three_levels():
    level, shift = pm.Normal("level", 1, 2), pm.Normal("shift", 0, 0.7)
    centre = pm.Normal("centre", 0, 1.5, **ARM)
    pm.Normal("reward", pm.Normal("mean", level + shift + centre, 0.5, **ARM), **ARM)


def kriged(study, shared, n_arms):
    """The mean and variance of each arm's value as the third episode begins, in one replication."""
    arm, reward = (study[name].values[0, 0, 0, :2].ravel() for name in ("played", "reward"))
    episode = np.r_[np.repeat([0, 1], len(arm) // 2), [2] * n_arms]
    arm = np.r_[arm, np.arange(n_arms)]
    same_arm, same_episode = arm == arm[:, None], episode == episode[:, None]
    terms = {"level": 4, "shift": 0.49, "centre": 2.25 * same_arm, "mean": 0.25 * same_arm}
    covariance = sum(term * (same_episode | (name in shared)) for name, term in terms.items())
    old, new = slice(len(reward)), slice(len(reward), None)
    gain = np.linalg.solve(covariance[old, old] + np.eye(len(reward)), covariance[old, new]).T
    return 1 + gain @ (reward - 1), np.diag(covariance[new, new] - gain @ covariance[old, new])


@pytest.mark.parametrize(
    ("n_arms", "shared"),
    [
        (2, ["level", "centre"]),
        (20, ["level"]),
        (20, ["level", "shift", "centre"]),
        (20, ["level", "centre"]),
        (2, ["level", "shift", "centre", "mean"]),
        (2, []),
    ],
)
def test_a_gaussian_agent_begins_with_the_exact_posterior(n_arms, shared):
    model, spy = build(three_levels, range(n_arms)), Spy()
    options = {"episodes": 3, "shared": shared, "horizon": 7, "delay": 2, "record": "rounds"}
    study = simulate(bb.Bandit(model, spy), model, replications=2, **options)
    np.testing.assert_allclose(np.array(spy.beliefs[14])[:, 0], kriged(study, shared, n_arms))


@pytest.mark.slow
def test_an_agent_on_mcmc_begins_with_that_posterior_too():
    model, spy, shared = build(three_levels, range(3)), Spy(), ["level", "centre"]
    options = {"episodes": 3, "shared": shared, "horizon": 15, "record": "rounds"}
    study = simulate(bb.Bandit(model, spy, inference="mcmc"), model, replications=20, **options)
    exact = np.array([kriged(study.isel(replication=[r]), shared, 3) for r in range(20)])
    errors = (spy.beliefs[30][0] - exact[:, 0]) / np.sqrt(exact[:, 1])
    # At least 128 effective particles, and 512 draws of them, leave an error near 0.1.
    assert np.sqrt(np.mean(errors**2)) < 0.15
    assert_mean((spy.beliefs[30][1] / exact[:, 1]).mean(axis=1), 1)


@pytest.mark.slow
def test_a_distribution_that_is_built_from_others_can_have_parents_of_its_own():
    def body():
        scale = pm.LogNormal("scale", pm.Normal("level", **ARM), 0.1, **ARM)
        pm.Poisson("reward", pm.Weibull("rate", 5, scale, **ARM), **ARM)

    model = build(body, 2)
    study = simulate(model, model, episodes=2, shared="level", horizon=20, replications=20)
    first, second = study["regret"].sel(t=3).squeeze().mean("replication")
    assert second < first / 2


OWN = {
    "a walk whose spread is its own": lambda level: pm.GaussianRandomWalk(
        "own", sigma=pm.HalfNormal("step"), init_dist=pm.Normal.dist(level), **ARM
    ),
    "a CustomDist": lambda level: pm.CustomDist(
        "own", level, dist=lambda at, size: at + pm.Normal.dist(size=size), **ARM
    ),
    "an LKJ factor": lambda level: (
        level
        + pm.LKJCholeskyCov("own", n=2, eta=2, sd_dist=pm.HalfNormal.dist(), compute_corr=False)
    ),
}


@pytest.mark.parametrize("name", OWN)
def test_an_agent_takes_its_episodes_to_be_independent_given_what_they_share(name):
    problem = read_model(build(lambda: pm.Normal("reward", OWN[name](pm.Normal("l")), **ARM)))
    stacked = stack_episodes(problem, split_shared(problem, "l"), 2)
    assert stacked.prior.terms
    draws = stacked.prior.draw_parameters(np.random.default_rng(0), 2000)
    level = stacked.layout.named(draws)["l"]
    first, second = stacked.values_across(draws, np.array([[0.0], [1.0]]))[..., 0] - level
    assert_mean((first - first.mean()) * (second - second.mean()), 0)


def test_the_first_episode_is_the_study_without_any():
    options = {"horizon": 20, "replications": 5, "record": True}
    several = simulate(CENTRES, CENTRES, episodes=2, shared="centre", **options)
    first, alone = several.sel(episode=1, drop=True), simulate(CENTRES, CENTRES, **options)
    xr.testing.assert_equal(first.drop_vars("regret_bound"), alone.drop_vars("regret_bound"))


def test_executors_and_checkpoints(tmp_path):
    options = {"episodes": 3, "horizon": 10, "replications": 260}
    expected = simulate(CENTRES, CENTRES, shared=["centre"], **options)
    with ThreadPoolExecutor(2) as executor:
        options |= {"executor": executor, "checkpoint": tmp_path}
        for _ in range(2):
            study = simulate(CENTRES, CENTRES, shared=["centre"], **options)
            xr.testing.assert_identical(study, expected)
        with pytest.raises(bb.DataError, match="different study"):
            simulate(CENTRES, CENTRES, **options)


def tilted():
    mean = pm.Normal("mean", pm.Normal("centre"), **ARM)
    pm.Potential("tilt", mean[0])
    pm.Normal("reward", mean, **ARM)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (CENTRES, {"shared": ["center"]}, "parameter 'center'.*'centre'"),
        (CENTRES, {"shared": ["mean"]}, "Add 'centre' to shared"),
        (CENTRES, {"shared": [1]}, "names"),
        (CENTRES, {"episodes": 0}, "episodes"),
        (CENTRES, {"episodes": 10**6, "replications": 1000}, "limit"),
        (build(tilted), {"shared": ["centre"]}, "Potential"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(model, model, **{"horizon": 5, "replications": 2, "episodes": 2} | options)


@pytest.mark.slow
def test_episodes_go_with_late_conversions_and_slates():
    model = bb.models.delayed_conversion(3)
    options = {"delay": "delay", "slate": 2, "batch": 10, "horizon": 30, "replications": 4}
    study = simulate(model, model, episodes=2, shared="rate", **options)
    assert (study["pulls"].sum("arm") == 60).all()
    assert (study["true_value"].diff("episode") != 0).all()


def test_rows_whose_drawn_delay_outlasts_an_episode_reach_the_next():
    def late():
        pm.Normal("reward", mean := pm.Normal("mean", **ARM), 1e-3, **ARM)
        pm.Uniform("wait", 100, 200, **ARM)
        pm.Deterministic("expected_reward", mean, **ARM)

    (world := build(late, 2)).outcomes = ["reward", "wait"]
    agent = build(lambda: pm.Normal("reward", pm.Normal("mean", **ARM), 1e-3, **ARM), 2)
    options = {"horizon": 30, "replications": 400, "delay": "wait", "episodes": 2}
    regret = simulate(agent, world, shared=["mean"], **options)["regret"].isel(t=-1).squeeze()
    first, second = regret.transpose("episode", ...).values
    assert_mean(first, 30 / np.sqrt(np.pi))
    assert second.mean() < 1e-3
