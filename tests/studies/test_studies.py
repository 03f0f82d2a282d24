"""Agents in worlds: what is measured, what is shared, and what is refused."""

import tracemalloc
from functools import partial

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, assert_mean, build, simulate
from scipy import stats

import bayesbandit as bb
from bayesbandit.graph import program
from bayesbandit.studies import Sweep, rank_priors, summarize

BERNOULLI, GAUSSIAN = bb.models.beta_bernoulli(3), bb.models.gaussian(3)


def test_regret_sums_the_gaps_of_the_arms_pulled(tmp_path):
    world = pm.do(BERNOULLI, {"p": [0.9, 0.8, 0.5]})
    study = simulate({"ts": BERNOULLI}, {"fixed": world}, horizon=777, replications=20)
    assert study["regret"].dims == ("world", "agent", "replication", "t")
    assert study["pulls"].dims == ("world", "agent", "replication", "arm")
    assert study["t"][-1] == 777
    assert study.sizes["t"] <= 300
    np.testing.assert_allclose(study["regret"][..., -1], study["pulls"].values @ [0, 0.1, 0.4])
    study.to_netcdf(tmp_path / "study.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "study.nc"), study)


def test_uniform_play_has_the_regret_of_the_closed_form():
    study = simulate(bb.Bandit(BERNOULLI, bb.Uniform()), BERNOULLI, horizon=100, replications=2000)
    assert_mean(study["regret"][0, 0], study["t"].values * (3 / 4 - 1 / 2))


def test_a_world_draws_from_the_prior_that_pymc_would_sample():
    def body():
        mean = pm.Normal("mean", **ARM)
        pm.Potential("tilt", 2 * mean[0])
        pm.Normal("reward", mean, **ARM)

    study = simulate(bb.models.gaussian(list("ABC")), build(body), horizon=1, replications=1000)
    assert_mean(study["true_value"][0, 0], [2, 0, 0])


def test_arms_are_matched_by_label():
    world = pm.do(bb.models.gaussian(list("CAB")), {"mean": [9.0, 0, 0]})
    study = simulate(bb.models.gaussian(list("ABC"), [0, 0, 9]), world, horizon=50, replications=5)
    assert (study["pulls"].sel(arm="C") == 50).all()


def test_agents_meet_the_same_world_whoever_else_plays():
    options = {"horizon": 60, "replications": 12}
    mcmc = bb.Bandit(BERNOULLI, inference="mcmc")
    alone = simulate({"a": BERNOULLI, "m": mcmc}, BERNOULLI, **options)
    others = {"u": bb.Bandit(BERNOULLI, bb.UCB1()), "m": mcmc, "twin": BERNOULLI, "a": BERNOULLI}
    crowded = simulate(others, BERNOULLI, **options)
    xr.testing.assert_equal(crowded.sel(agent=["a", "m"]), alone)
    np.testing.assert_array_equal(*crowded["regret"][0, 2:])
    assert (crowded["true_value"] == crowded["true_value"].isel(agent=0)).all()


@pytest.mark.parametrize(
    ("function", "grid"),
    [
        (bb.models.gaussian, {"sigma": [1.1, 1.2]}),
        (bb.models.beta_bernoulli, {"alpha": [3.0, 3.3]}),
        (bb.models.gamma_poisson, {"alpha": [3.0, 3.3]}),
    ],
)
def test_worlds_along_a_sweep_are_paired(function, grid):
    study = simulate(function(3), Sweep(partial(function, 3), **grid), horizon=5, replications=100)
    truths = study["true_value"].values.reshape(2, -1)
    assert stats.spearmanr(*truths).statistic == pytest.approx(1)


@pytest.mark.slow
def test_a_sweep_adds_dimensions_without_compiling_each_point(monkeypatch):
    make, options = partial(bb.models.student_t, 3), {"horizon": 30, "replications": 2}
    simulate(make(mu=0.3, sigma=1.3), make(mu=0.7), **options)
    monkeypatch.setattr(program, "_batched_graph", lambda *_: pytest.fail("It compiled again."))
    study = simulate(
        Sweep(make, mu=[3, 4], sigma=[0.7, 3, 5]), Sweep(make, mu=[0.2, 0.4]), **options
    )
    point = study["regret"].sel(agent_mu=4, agent_sigma=3, world_mu=0.2).squeeze()
    alone = simulate(make(mu=4, sigma=3), make(mu=0.2), **options)
    np.testing.assert_array_equal(point, alone["regret"].squeeze())
    assert len(summarize(study, {"agent_mu": 3, "agent_sigma": 3})) == 12


class Spy(bb.Policy):
    uses_posterior = False

    def __init__(self):
        self.seen = []

    def probabilities(self, now):
        self.seen.append(int(now.t - 1))
        return bb.Uniform().probabilities(now)


@pytest.mark.parametrize(
    ("batch", "delay", "seen"),
    [
        (1, 0, [0, 1, 2, 3, 4, 5, 6]),
        (3, 0, [0, 0, 0, 3, 3, 3, 6]),
        (1, 2, [0, 0, 0, 1, 2, 3, 4]),
        (3, 2, [0, 0, 0, 1, 1, 1, 4]),
    ],
)
def test_feedback_arrives_on_schedule(batch, delay, seen):
    spy = Spy()
    simulate(
        bb.Bandit(GAUSSIAN, spy), GAUSSIAN, horizon=7, replications=2, batch=batch, delay=delay
    )
    assert spy.seen == seen


def test_discount_lowers_regret_in_a_drifting_world():
    def body():
        pm.Normal("reward", pm.Normal("mean", **ARM) * pm.math.cos(pm.Data("phase", 0.0)), **ARM)

    model = bb.models.gaussian(list("ABC"))
    study = simulate(
        {"plain": model, "discounted": bb.Bandit(model, discount=0.98)},
        build(body),
        contexts=lambda rng, n: {"phase": np.linspace(0, 2 * np.pi, n)},
        horizon=1500,
        replications=100,
    )
    assert summarize(study, "plain")["difference_ub"].iloc[1] < 0


def test_a_study_discounts_once_a_round():
    means = []

    class FirstArm(bb.Policy):
        def probabilities(self, now):
            means.append(now.mean()[0, 0])
            return np.array([1.0, 0, 0])

    agent = bb.Bandit(BERNOULLI, FirstArm(), discount=0.8)
    simulate(agent, pm.do(BERNOULLI, {"p": [1.0, 0, 0]}), horizon=10, replications=1)
    successes = (1 - 0.8 ** np.arange(10)) / (1 - 0.8)
    np.testing.assert_allclose(means, (1 + successes) / (2 + successes))


def test_contexts_are_drawn_from_a_table():
    model = bb.models.linear(2, 1)
    world = pm.do(model, {"weights": [[1.0], [-1.0]]})
    uniform = bb.Bandit(model, bb.Uniform(), context=["x"])
    study = simulate(uniform, world, contexts={"x": [[1.0], [-3.0]]}, horizon=50, replications=400)
    # Each round loses 0, 0, 2 or 6, independently of the others.
    deviations = study["regret"][0, 0, :, -1] - 50 * 2
    assert_mean(deviations, 0)
    assert_mean(deviations**2, 50 * 6)


def test_summary_and_ranking():
    agents = {"right": GAUSSIAN, "narrow": bb.models.gaussian(3, sigma=0.1)}
    worlds = {"small": bb.models.gaussian(3, sigma=0.1), "large": GAUSSIAN}
    study = simulate(agents, worlds, horizon=300, replications=200)
    row = summarize(study, "right").loc["large", "narrow"]
    right, narrow = study["regret"].sel(world="large", t=300).values
    expected = [narrow.mean(), stats.sem(narrow), np.median(narrow)]
    np.testing.assert_allclose(row[["regret", "se", "q50"]], expected)
    np.testing.assert_allclose(
        row[["difference_lb", "difference_ub"]],
        stats.ttest_rel(narrow, right).confidence_interval(),
    )
    ranking = rank_priors(study)
    assert ranking.index.tolist() == ["right", "narrow"]
    assert ranking.loc["narrow", ["worst_world", "worst_regret"]].tolist() == [
        "large",
        row["regret"],
    ]


def test_an_agent_sure_of_one_arm_settles_wrong_whenever_another_is_best():
    study = simulate(bb.models.gaussian(3, [99, 0, 0], 1e-3), GAUSSIAN, horizon=20, replications=99)
    assert (study["settled_wrong"] == (study["true_value"].argmax("arm") != 0)).all()


@pytest.mark.parametrize(
    ("agent", "world", "options", "message"),
    [
        (BERNOULLI, GAUSSIAN, {}, "agent 'mine' in world 'real'.*impossible"),
        (bb.models.gaussian(4), GAUSSIAN, {}, "agent 'mine' in world 'real'.*same labels"),
        (GAUSSIAN, GAUSSIAN, {"replications": 10**9}, "limit"),
        (GAUSSIAN, GAUSSIAN, {"horizon": 10**12}, "horizon"),
        (GAUSSIAN, GAUSSIAN, {"delay": -1}, "delay"),
        (GAUSSIAN, GAUSSIAN, {"executor": 2}, "executor"),
        (GAUSSIAN, GAUSSIAN, {"contexts": {"z": [1.0]}}, "named 'z'"),
        (bb.Thompson(), GAUSSIAN, {}, "agent 'mine'.*pymc.Model"),
    ],
)
def test_refusals(agent, world, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        simulate({"mine": agent}, {"real": world}, **{"horizon": 5, "replications": 2} | options)


@pytest.mark.slow
@pytest.mark.parametrize("model", [GAUSSIAN, bb.models.linear(3, 20)], ids=["plain", "contextual"])
def test_memory_does_not_grow_with_horizon_times_replications(model):
    def peak(horizon, replications):
        tracemalloc.start()
        simulate(model, model, horizon=horizon, replications=replications)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    small = peak(1000, 250)
    assert peak(2000, 500) < 1.5 * small


def test_progress_is_shown(capsys):
    bb.simulate(GAUSSIAN, GAUSSIAN, horizon=5, replications=2)
    assert "100%" in capsys.readouterr().err


def test_a_sampled_bandit_as_a_world_repeats_no_truths():
    fitted = bb.Bandit(bb.models.gaussian(2), inference="mcmc")
    fitted.update(0, 1.0)
    study = simulate(bb.models.gaussian(2), fitted, horizon=1, replications=500)
    assert len(np.unique(study["true_value"][0, 0, :, 0])) > 490
