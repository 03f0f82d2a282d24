"""Stopping, recommending, and recording the truth."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, assert_mean, build, simulate
from scipy import stats

import bayesbandit as bb
from bayesbandit.studies import Sweep, summarize

FLAT, GAUSSIAN = bb.models.beta_bernoulli(3), bb.models.gaussian(list("ABC"))


def is_sure(now):
    return now.prob_best().max(axis=1) >= 0.95


@pytest.mark.slow
def test_three_uniform_arms_match_an_independent_simulation():
    n = 8000
    [(_, row)] = summarize(
        simulate(FLAT, FLAT, horizon=500, batch=10, replications=n, stop=is_sure)
    ).iterrows()
    known = {
        "stopped": (0.876, 0.004, np.sqrt(0.876 * 0.124 / n)),
        "stopped_at": (88.6, 1.2, row["stopped_at_se"]),
        "wrong_arm": (0.059, 0.003, np.sqrt(0.059 * 0.941 / n)),
        "simple_regret": (0.00236, 0.00016, row["simple_regret_se"]),
    }
    for name, (value, *errors) in known.items():
        assert abs(row[name] - value) < 3.5 * np.hypot(*errors), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [FLAT, build(lambda: pm.Bernoulli("reward", logit_p=pm.Normal("logit", **ARM), **ARM))]
)
def test_the_expected_loss_at_a_stop_is_the_simple_regret_that_follows(model):
    losses = []

    def stop(now):
        loss = now.expected_loss().min(axis=1)
        losses.extend(loss[flags := (loss < 0.03) | (now.t > 40)])
        return flags

    study = simulate(model, model, horizon=40, batch=10, replications=2000, stop=stop)
    assert len(losses) == 2000
    assert_mean(study["simple_regret"].squeeze(), np.mean(losses))


@pytest.mark.parametrize("arms", [2, 30])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_rule_sees_the_exact_chances_and_losses(arms, sign):
    def body():
        pm.Bernoulli("reward", p := pm.Beta("p", 1, 1, **ARM), **ARM)
        pm.Deterministic("expected_reward", sign * p, **ARM)

    def stop(now):
        wins = sign * now.averages * now.pulls
        shapes = np.array([1 + wins, 1 + now.pulls - wins])[::sign]
        grid = (np.arange(2000)[:, None, None] + 0.5) / 2000
        cdf, pdf = stats.beta.cdf(grid, *shapes), stats.beta.pdf(grid, *shapes)
        best = cdf.prod(axis=2, keepdims=True)
        chances = (pdf * best / cdf.clip(1e-300)).mean(axis=0)
        np.testing.assert_allclose(now.prob_best(), chances, atol=0.003)
        np.testing.assert_allclose(now.expected_loss(), (cdf - best).mean(axis=0), atol=0.002)
        return np.arange(len(wins)) == 0

    model = build(body, range(arms))
    study = simulate(model, model, horizon=120, batch=40, replications=4, stop=stop)
    assert study["stopped_at"].count() == 3


@pytest.mark.parametrize("inference", ["conjugate", "quadrature", "mcmc"])
def test_a_rule_and_a_recommendation_read_their_own_replications(inference):
    def stop(now):
        # After 20 rounds or more, an arm's mean has a deviation of 0.02 at most.
        np.testing.assert_allclose(now.sample().mean(axis=1), now.averages, atol=0.02)
        return np.arange(len(now.pulls)) % 2 == 1

    model = bb.models.gaussian(3, noise=0.1)
    agent = bb.Bandit(model, bb.EpsilonGreedy(1.0), inference=inference)
    study = simulate(agent, model, horizon=270, batch=90, replications=8, stop=stop).squeeze()
    assert study["stopped_at"].count() == 7
    assert study["simple_regret"].max() < 4 * 0.02 * np.sqrt(2)


def test_a_stop_freezes_the_arm_and_changes_nothing_before_it():
    options = {"horizon": 40, "batch": 4, "replications": 40, "record": [True, "rounds"]}
    agent = bb.Bandit(GAUSSIAN, bb.BayesUCB())
    study = simulate(agent, GAUSSIAN, stop=is_sure, **options).squeeze()
    free = simulate(agent, GAUSSIAN, **options).squeeze()
    assert 0 < study["stopped_at"].count() < 40
    assert (study["stopped_at"].dropna("replication") % 4 == 0).all()
    is_after = study["round"] > study["stopped_at"]
    assert (study["played"] == xr.where(is_after, study["recommended"], free["played"])).all()
    assert study["regret_bound"].isnull().all()
    assert "stopped_at" not in free
    assert "entropy" in free
    gaps = study["true_value"].max("arm") - study["true_value"].sel(arm=study["recommended"])
    np.testing.assert_allclose(study["simple_regret"], gaps, atol=1e-12)


@pytest.mark.parametrize(
    ("model", "delay"),
    [
        (GAUSSIAN, 0),
        pytest.param(
            bb.models.delayed_conversion(2, typical_delay=3), "delay", marks=pytest.mark.slow
        ),
    ],
)
def test_a_stopped_run_learns_no_more(model, delay):
    options = {"horizon": 100, "batch": 10, "replications": 20, "delay": delay, "record": True}
    entropy = simulate(model, model, stop=lambda now: True, **options)["entropy"].squeeze()
    # A mean of ten estimates from 512 draws has an error of about 0.01.
    assert abs(entropy[:, -10:].mean("t") - entropy[:, 10:20].mean("t")).max() < 0.06


def test_a_rule_that_never_stops_changes_no_choice():
    options = {"horizon": 30, "replications": 20}
    study = simulate(FLAT, FLAT, stop=lambda now: now.draw().max(axis=1) > 1, **options)
    assert study["stopped_at"].isnull().all()
    assert study["regret"].equals(simulate(FLAT, FLAT, **options)["regret"])
    assert summarize(study)[["stopped", "stopped_at"]].fillna(-1).values.tolist() == [[0, -1]]


@pytest.mark.parametrize(
    "model", [bb.models.gaussian(3), bb.models.student_t(3)], ids=["exact", "averages"]
)
def test_an_even_split_recommends_the_arm_that_its_data_favour(model):
    world = pm.do(bb.models.gaussian(3), {"mean": [0.0, 2.0, 1.0]})
    study = simulate(bb.Bandit(model, bb.Uniform()), world, horizon=300, replications=50)
    assert summarize(study)["wrong_arm"].item() == 0
    assert (study["recommended"] == 1).all()
    assert study["settled_wrong"].mean() > 0.4
    old = study.drop_vars(["recommended", "simple_regret"])
    assert summarize(old)["wrong_arm"].item() == study["settled_wrong"].mean()


def test_an_arm_that_ties_but_for_rounding_is_not_wrong():
    world = pm.do(GAUSSIAN, {"mean": [0.1 + 0.2, 0.3, -9]})
    study = simulate(GAUSSIAN, world, horizon=50, replications=20)
    assert set(study["recommended"].values.ravel()) == {"A", "B"}
    assert summarize(study)["wrong_arm"].item() == 0


def test_the_last_batch_counts_and_arms_are_matched_by_label():
    agent = bb.Bandit(bb.models.gaussian(list("CAB"), noise=1e-3), bb.UCB())
    world = bb.models.gaussian(list("ABC"), noise=1e-9)
    study = simulate(agent, world, horizon=3, replications=50).squeeze()
    assert (study["recommended"] == study["true_value"].idxmax("arm")).all()


def test_an_agent_that_keeps_no_posterior_in_a_context_recommends_nothing():
    model = bb.models.logistic(2)
    agent = bb.Bandit(model, bb.Uniform(), context=["x"], inference="mcmc")
    table = summarize(simulate(agent, model, horizon=3, replications=2))
    assert table[["wrong_arm", "simple_regret"]].isna().all(axis=None)


def test_a_retired_arm_is_not_recommended():
    (agent := bb.Bandit(bb.models.gaussian(list("ABC"), mu=[9, 0, 0]))).retire("A")
    study = simulate(agent, GAUSSIAN, horizon=20, replications=30, stop=is_sure)
    assert set(study["recommended"].values.ravel()) == {"B", "C"}
    study = simulate(agent.with_model(GAUSSIAN), agent, horizon=20, replications=30, stop=is_sure)
    assert set(study["recommended"].values.ravel()) == {"B", "C"}


@pytest.mark.parametrize(
    ("agent", "world", "options"),
    [
        (bb.Bandit(GAUSSIAN, bb.Uniform(), inference="mcmc"), GAUSSIAN, {}),
        (GAUSSIAN, GAUSSIAN, {"episodes": 2, "delay": 3}),
        (bb.models.drifting_gaussian(3), bb.models.drifting_gaussian(3), {"delay": 3}),
        pytest.param(
            *[bb.models.delayed_conversion(2, typical_delay=3)] * 2,
            {"delay": "delay"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_kind_of_feedback_can_stop(agent, world, options):
    def stop(now):
        assert now.expected_loss().shape == now.pulls.shape
        return (now.t > 5) & (np.arange(len(now.pulls)) == 0)

    study = simulate(agent, world, horizon=20, batch=5, replications=6, stop=stop, **options)
    assert (study["stopped_at"].max("replication") == 20).all()
    assert summarize(study)[["simple_regret", "stopped_at"]].notna().all(axis=None)


def test_executors_and_checkpoints_give_the_same_numbers(tmp_path):
    options = {"horizon": 40, "batch": 5, "replications": 300, "record": ["truth"]}
    here = simulate(GAUSSIAN, GAUSSIAN, stop=is_sure, **options)
    options["checkpoint"] = tmp_path / "study"
    with ThreadPoolExecutor(1) as pool:
        assert simulate(GAUSSIAN, GAUSSIAN, stop=is_sure, executor=pool, **options).identical(here)
    next(options["checkpoint"].glob("*.npz")).unlink()
    assert simulate(GAUSSIAN, GAUSSIAN, stop=is_sure, **options).identical(here)
    with pytest.raises(ValueError, match="differ"):
        simulate(
            GAUSSIAN, GAUSSIAN, stop=lambda now: now.prob_best().max(axis=1) > 0.955, **options
        )
    here.to_netcdf(tmp_path / "study.nc")
    assert summarize(xr.load_dataset(tmp_path / "study.nc")).equals(summarize(here))


def test_the_truth_is_recorded_by_label_for_each_world_that_has_it():
    worlds = {
        "plain": Sweep(lambda mu: bb.models.gaussian(list("BCA"), mu), mu=[0, 5]),
        "pooled": bb.models.hierarchical_gaussian(list("ABC"), spread=1.0),
    }
    options = {"horizon": 2, "replications": 260, "episodes": 2, "record": "truth"}
    study = simulate({"one": GAUSSIAN, "two": GAUSSIAN}, worlds, **options)
    xr.testing.assert_allclose(study["truth_mean"], study["true_value"])
    assert study["truth_level"].notnull().mean(
        set(study["truth_level"].dims) - {"world"}
    ).values.tolist() == [0, 1]


def test_the_truth_of_worlds_with_no_parameter_or_none_by_arm():
    fixed = pm.do(GAUSSIAN, {"mean": [0.0, 1, 2]})
    level = build(lambda: pm.Normal("reward", pm.Normal("level") + np.arange(3), **ARM), "ABC")
    options = {"horizon": 2, "replications": 3, "record": "truth"}
    assert not [name for name in simulate(GAUSSIAN, fixed, **options) if "truth" in name]
    study = simulate(GAUSSIAN, {"free": GAUSSIAN, "fixed": fixed, "level": level}, **options)
    assert study["truth_mean"].count(["agent", "replication", "arm"]).values.tolist() == [9, 0, 0]
    np.testing.assert_allclose(study["truth_level"][2], study["true_value"][2].sel(arm="A"))


@pytest.mark.parametrize("episodes", [1, 2])
def test_runs_masked_by_their_truth_count_as_if_left_out(episodes):
    agents = {"true": GAUSSIAN, "low": bb.models.gaussian(list("ABC"), mu=-1)}
    options = {"horizon": 20, "batch": 2, "replications": 12, "stop": is_sure, "record": "truth"}
    study = simulate(agents, GAUSSIAN, episodes=episodes, **options)
    truth = study["truth_mean"].sel(arm="A", drop=True)
    is_high = truth.mean({*truth.dims} & {"episode"}) > 0
    masked, chosen = study.where(is_high), study.isel(replication=is_high.values[0, 0])
    assert 1 < chosen.sizes["replication"] < 12
    for table in lambda own: summarize(own, "true"), bb.theory.tail_bound:
        np.testing.assert_allclose(table(masked), table(chosen))
    lines = (bb.plots.regret(own).axes[0].lines for own in (masked, chosen))
    for first, second in zip(*lines, strict=True):
        np.testing.assert_allclose(first.get_xydata(), second.get_xydata())


@pytest.mark.parametrize("check", [bb.theory.calibration, bb.plots.ranks])
def test_ranks_are_not_tested_on_runs_masked_by_their_truth(check):
    study = simulate(FLAT, FLAT, horizon=2, replications=40, record=True)
    with pytest.raises(ValueError, match="Give the whole study"):
        check(study.where(study["true_value"].max("arm") > 0.7))


@pytest.mark.parametrize("name", ["allocation", "prob_best", "values", "prior_posterior"])
def test_a_plot_of_a_bandit_refuses_a_study(name):
    with pytest.raises(TypeError, match="For a study, use regret"):
        getattr(bb.plots, name)(simulate(FLAT, FLAT, horizon=1, replications=1))


def test_a_dimension_of_the_truth_may_share_a_name_with_one_of_the_study():
    model = build(
        lambda: pm.Normal("reward", pm.Normal("w", dims=("arm", "t")).sum(1), **ARM), t=[7, 8]
    )
    study = simulate(model, model, horizon=3, replications=2, record="truth")
    np.testing.assert_allclose(study["truth_w"].sum("t_of_truth"), study["true_value"])


def test_plots_show_the_stops():
    agents = Sweep(lambda sigma: bb.models.gaussian(list("ABC"), sigma=sigma), sigma=[0.3, 3])
    study = simulate(agents, GAUSSIAN, horizon=100, batch=5, replications=41, stop=is_sure)
    dots = [line for line in bb.plots.regret(study).axes[0].lines if line.get_marker() == "o"]
    medians = np.median(study["stopped_at"].fillna(np.inf).squeeze(), axis=1)
    assert [line.get_xdata()[1] for line in dots] == medians.tolist()
    shown = bb.plots.heatmap(study, "stopped_at").axes[0].images[0].get_array().ravel()
    np.testing.assert_allclose(shown, np.nanmean(study["stopped_at"].squeeze(), axis=1))
    errors = stats.sem(study["stopped_at"].squeeze().values, axis=1, nan_policy="omit")
    np.testing.assert_allclose(summarize(study)["stopped_at_se"], errors)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FLAT, {"stop": 0.95}, "must be a function"),
        (FLAT, {"stop": lambda now: now.prob_best() > 0.95}, "for each replication"),
        (FLAT, {"stop": lambda now: now.prob_best().max(axis=1)}, "True or False"),
        (FLAT, {"stop": is_sure, "slate": 2}, "one arm"),
        (FLAT, {"stop": is_sure, "available": [0, 1]}, "one arm"),
        (bb.models.linear(2, 2), {"stop": is_sure}, "one arm"),
        (FLAT, {"record": [True, "round"]}, "record must be"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(model, model, horizon=4, replications=3, **options)
