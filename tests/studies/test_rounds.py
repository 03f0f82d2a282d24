"""Rounds with several outcomes, with segments, and with delays that the world draws."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, assert_mean, build, simulate
from scipy import stats

import bayesbandit as bb


class Spy(bb.Policy):
    """Plays at random, and notes what it is shown."""

    def __init__(self, what):
        self.what, self.seen = what, []

    def probabilities(self, now):
        self.seen.append(self.what(now))
        return bb.Uniform().probabilities(now)


def two_outcomes():
    good, bad = pm.Beta("p", 1, 1, **ARM), pm.Beta("q", 1, 3, **ARM)
    pm.Bernoulli("cured", good, **ARM)
    pm.Bernoulli("harmed", bad, **ARM)
    pm.Deterministic("expected_reward", good - 2 * bad, **ARM)


def sums(study, outcome, rounds):
    """Pulls and summed outcomes in these rounds, shaped (replication, arm)."""
    is_played = (study["played"] == study["arm"]) & rounds
    totals = (is_played * outcome).sum("round")
    return [
        a.transpose(..., "replication", "arm").values[0, 0]
        for a in (is_played.sum("round"), totals)
    ]


@pytest.mark.parametrize("inference", ["auto", "mcmc"])
def test_several_outcomes_are_matched_by_name(inference):
    model, spy = build(two_outcomes), Spy(lambda now: now.mean())
    agent = bb.Bandit(model, spy, outcomes=["harmed", "cured"], inference=inference)
    options = {"outcomes": ["cured", "harmed"], "record": "rounds", "batch": 30}
    study = simulate(agent, model, horizon=31, replications=3, **options)
    (n, cured), (_, harmed) = (
        sums(study, study["reward"].sel(outcome=name), study["round"] < 31)
        for name in ("cured", "harmed")
    )
    # The value's standard deviation is at most 0.3, and a mean rests on over 100 draws.
    expected = (1 + cured) / (2 + n) - 2 * (1 + harmed) / (4 + n)
    np.testing.assert_allclose(spy.seen[-1], expected, atol=0.12)


def test_a_vector_is_matched_by_its_labels():
    def votes(labels, alpha):
        def body():
            shares = pm.Dirichlet("shares", alpha, dims=("arm", "vote"))
            pm.Multinomial("reward", 5, shares, dims=("arm", "vote"))
            pm.Deterministic("expected_reward", shares[:, labels.index("yes")], **ARM)

        return build(body, 2, vote=labels)

    world = votes(["yes", "no", "maybe"], np.array([[80.0, 10, 10], [10, 80, 10]]))
    agent = votes(["no", "maybe", "yes"], np.ones((2, 3)))
    study = simulate(agent, world, horizon=15, replications=2, record="rounds")
    assert (study["pulls"].sel(arm="A") > 11).all()
    assert study["outcome"].values.tolist() == ["reward_yes", "reward_no", "reward_maybe"]


@pytest.mark.parametrize("labels", [["DE", "US"], [1, 0]])
@pytest.mark.parametrize("form", [dict, pd.DataFrame])
def test_segments_go_by_their_labels(labels, form, tmp_path):
    def segmented(regions, mu):
        def body():
            mean = pm.Normal("mean", mu, 0.01, dims=("regions", "arm"))
            pm.Normal("reward", mean[pm.Data("region", np.int64(0))], **ARM)

        return build(body, 2, regions=regions)

    world, agent = segmented(labels, np.eye(2)), segmented(labels[::-1], np.eye(2)[::-1])
    contexts = form({"region": labels[:1] * 9 + labels[1:]})
    study = simulate(
        agent, world, contexts=contexts, horizon=50, replications=20, checkpoint=tmp_path
    )
    assert (study["regret"] == 0).all()
    assert_mean(study["pulls"].sel(arm="A").squeeze(), 45)


def test_a_frame_gives_a_vector_by_its_columns():
    model, options = bb.models.linear(2, ["age", "income"]), {"horizon": 9, "replications": 3}
    frame = pd.DataFrame({"income": [1.0, 2, 3], "name": list("abc"), "age": [0.0, -1, 5]})
    xr.testing.assert_identical(
        simulate(model, model, contexts=frame, **options),
        simulate(model, model, contexts={"x": frame[["age", "income"]].values}, **options),
    )


def late(delay=lambda: pm.Exponential("wait", [1, 0.1], **ARM)):
    def body():
        mean = pm.Normal("mean", **ARM)
        pm.Normal("reward", mean, **ARM)
        pm.Deterministic("expected_reward", mean, **ARM)
        delay()

    return build(body, 2)


def test_a_delay_that_is_always_the_same_is_the_fixed_one():
    world, agent = (
        late(lambda: pm.DiscreteUniform("wait", 3, 3, **ARM)),
        bb.models.gaussian(["A", "B"]),
    )
    options = {"outcomes": ["reward", "wait"], "horizon": 40, "batch": 2, "replications": 5}
    drawn, fixed = (simulate(agent, world, delay=delay, **options) for delay in ("wait", 3))
    xr.testing.assert_allclose(drawn, fixed)


@pytest.mark.parametrize("replications", [1, 6])
def test_each_reward_arrives_after_its_own_delay(replications):
    spy = Spy(lambda now: (now.pulls, now.mean()))
    agent = bb.Bandit(bb.models.gaussian(["A", "B"]), spy)
    study = simulate(
        agent, late(), delay="wait", horizon=25, replications=replications, record="rounds"
    )
    reward, wait = (study["reward"].sel(outcome=name) for name in ("reward", "wait"))
    for t, (pulls, mean) in enumerate(spy.seen):
        n, total = sums(study, reward, study["round"] + wait <= t)
        np.testing.assert_allclose([pulls, mean], [n, total / (n + 1)], atol=1e-12)


def conversions():
    p, rate = pm.Beta("p", 1, 1, **ARM), pm.Gamma("rate", 4, 80)
    watched = pm.Data("watched", 1.0)
    pm.Bernoulli("converted", p * (1 - pm.math.exp(-rate * watched)), **ARM)
    pm.Truncated("delay", pm.Exponential.dist(rate), upper=watched, **ARM)
    pm.Deterministic("expected_reward", p, **ARM)


CONVERSIONS = build(conversions, 2)
LATE = {"outcomes": ["converted", "delay"], "delay": "delay", "record": "rounds"}


def visible(study, t):
    """Each round's age before round ``t + 1``, its delay, and whether its conversion has come."""
    converted, delay = (study["reward"].sel(outcome=name) for name in ("converted", "delay"))
    age = t - study["round"]
    return age, delay, (converted == 1) & (delay <= age)


@pytest.mark.parametrize("discount", [1, 0.9])
def test_an_agent_with_no_follow_up_time_counts_zeros_until_conversions_arrive(discount):
    spy = Spy(lambda now: (now.pulls, now.mean()))
    agent = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]), spy, discount=discount)
    study = simulate(agent, CONVERSIONS, horizon=40, replications=4, **LATE)
    for t, (pulls, mean) in enumerate(spy.seen):
        age, _, has_come = visible(study, t)
        weight = discount ** (age - 1.0)
        n, total = (sums(study, part, age > 0)[1] for part in (weight, weight * has_come))
        np.testing.assert_allclose([pulls, mean], [n, (1 + total) / (2 + n)], atol=1e-12)


def by_quadrature(run, t):
    """The mean and standard deviation of each arm's p."""
    age, delay, has_come = (a.values for a in visible(run, t))
    p, rate = np.linspace(0.0025, 0.9975, 200)[:, None], np.linspace(0.001, 0.4, 200)
    likelihoods = []
    for is_own in (run["played"] == run["arm"]).transpose("arm", ...).values & (age > 0):
        logs = sum(np.log(p * rate) - rate * d for d in delay[is_own & has_come])
        logs += sum(np.log1p(p * np.expm1(-rate * a)) for a in age[is_own & ~has_come])
        likelihoods.append(np.exp(logs - logs.max()))
    prior = stats.gamma.pdf(rate, 4, scale=1 / 80)
    masses = [own @ (other.sum(axis=0) * prior) for own, other in (likelihoods, likelihoods[::-1])]
    first, second = (
        np.array([np.average(p[:, 0] ** k, weights=m) for m in masses]) for k in (1, 2)
    )
    return first, np.sqrt(second - first**2)


@pytest.mark.parametrize(
    ("replications", "batch"), [(1, 30), pytest.param(10, 3, marks=pytest.mark.slow)]
)
def test_a_visitor_is_censored_at_its_follow_up_time_until_it_converts(replications, batch):
    spy = Spy(lambda now: now.mean())
    agent = bb.Bandit(CONVERSIONS, spy, context=["watched"], outcomes=LATE["outcomes"])
    study = simulate(agent, CONVERSIONS, horizon=61, batch=batch, replications=replications, **LATE)
    for r in range(replications):
        mean, sd = by_quadrature(study.isel(world=0, agent=0, replication=r), 60)
        # At least 128 effective particles, and 512 draws of them, leave an error near 0.1 sd.
        np.testing.assert_array_less(abs(spy.seen[-1][r] - mean), 0.45 * sd)


@pytest.mark.parametrize(
    ("agent", "world", "options", "message"),
    [
        (None, late(), {"delay": "lag"}, "'lag' must name an outcome"),
        (None, late(lambda: pm.Normal("wait", -9, **ARM)), {"delay": "wait"}, "never negative"),
        (None, build(two_outcomes, 2), {"outcomes": ["cured", "harmed"]}, "agent sees 'reward'"),
        (None, late(), {"outcomes": ["reward", "wiat"]}, "draws 'wiat'"),
        (None, late(), {"record": "all"}, "record must be"),
        (None, late(), {"record": True, "slate": 2}, "record='rounds'"),
        ("watching", CONVERSIONS, {}, "'watched' is missing.*delay="),
    ],
)
def test_refusals(agent, world, options, message):
    if agent:
        agent = bb.Bandit(CONVERSIONS, context=["watched"], outcomes=LATE["outcomes"])
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(
            agent or bb.models.gaussian(["A", "B"]), world, horizon=3, replications=2, **options
        )


def test_rounds_are_kept_by_label_and_change_nothing(tmp_path):
    worlds = {name: bb.models.beta_bernoulli(list(name)) for name in ("ABC", "CAB")}
    agent, options = bb.models.beta_bernoulli(list("BCA")), {"horizon": 30, "replications": 4}
    study = simulate(agent, worlds, record="rounds", **options)
    assert (
        study["played"].dims == study["reward"].dims == ("world", "agent", "replication", "round")
    )
    gaps = study["true_value"].max("arm") - study["true_value"].sel(arm=study["played"])
    np.testing.assert_allclose(gaps.cumsum("round"), simulate(agent, worlds, **options)["regret"])
    study.to_netcdf(tmp_path / "study.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "study.nc"), study)


@pytest.mark.parametrize(
    ("family", "x"), [(pm.Bernoulli, 0.01), (pm.Bernoulli, -1), (pm.Exponential, -1)]
)
def test_a_world_with_an_impossible_mean_is_refused(family, x):
    world = build(lambda: family("reward", pm.Beta("p", 5, 5, **ARM) / pm.Data("x", 1.0), **ARM))
    with pytest.raises(bb.ModelError, match="mean reward of"):
        simulate(
            bb.models.gaussian(list("ABC")), world, contexts={"x": [x]}, horizon=2, replications=2
        )


def test_a_fixed_parameter_of_the_delay_is_not_taken_for_the_follow_up_time():
    shop = pm.do(bb.models.delayed_conversion(2), {"rate": [0.01, 0.01], "p": [0.3, 0.3]})
    study = simulate(
        bb.models.beta_bernoulli(2), shop, horizon=50, batch=25, replications=20, **LATE
    )
    converted, delay = study["reward"].values.reshape(-1, 2).T
    assert_mean(converted, 0.3)
    assert_mean(delay[converted == 1], 100)

    world = late(lambda: pm.Uniform("wait", 0, pm.Data("longest", 4.0), **ARM))
    options = {"delay": "wait", "record": "rounds", "horizon": 9, "replications": 2}
    assert (
        simulate(bb.models.gaussian(["A", "B"]), world, **options)["reward"]
        .sel(outcome="wait")
        .max()
        < 4
    )


def test_a_copy_that_has_lost_its_contexts_is_asked_for_them():
    """With x left at its placeholder of zeros, every arm would be best."""
    model, blind = bb.models.linear(3, 2), bb.models.gaussian(3)
    options = {"horizon": 20, "replications": 3}
    copy = model.copy()
    for agent in blind, copy, bb.Bandit(copy, context=["x"]):
        with pytest.raises(ValueError, match=r"contexts=original\.contexts"):
            simulate(agent, copy, **options)
    mended = simulate(blind, copy, contexts=model.contexts, **options)
    xr.testing.assert_equal(mended, simulate(blind, model, **options))
    assert not simulate(copy, copy, contexts={}, **options)["regret"].any()
    with pytest.raises(bb.ModelError, match=r"contexts=original\.contexts"):
        simulate(blind, pm.do(model, {"weights": np.eye(3, 2)}), **options)
