"""Sets of arms, live and in studies, and the arms that a round has on offer."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from helpers import assert_mean, both_paths, simulate
from scipy import stats

import bayesbandit as bb

FIVE = bb.models.beta_bernoulli(5)
FIXED = pm.do(FIVE, {"p": [0.7, 0.6, 0.5, 0.4, 0.3]})
RARE = bb.models.beta_bernoulli(12, 1, 9)


class OneOrTwo(bb.Slate):
    """Arm 0 alone, or arms 1 and 2 together at a price. The second of those is never seen."""

    def best(self, values):
        return max([0], [1, 2], key=lambda arms: self.worth(values, arms))

    def worth(self, values, arms):
        return values[arms].sum() - 0.25 * (len(arms) - 1)

    def seen(self, rewards, arms):
        return arms != 2


class Returns(bb.Slate):
    def __init__(self, arms):
        self.arms = arms

    def best(self, values):
        return self.arms


@pytest.mark.parametrize(
    ("slate", "agent", "world", "regret", "error"),
    [
        (2, FIVE, FIXED, 27.8, 0.24),
        (3, bb.models.beta_bernoulli(10), None, 42.7, 0.28),
        (bb.Cascade(3), RARE, None, 39.0, 0.20),
    ],
    ids=["2 of 5", "3 of 10", "cascade"],
)
def test_regret_matches_a_plain_simulation(slate, agent, world, regret, error):
    study = simulate(agent, world or agent, slate=slate, horizon=1000, replications=500)
    runs = study["regret"].values[0, 0, :, -1]
    assert abs(runs.mean() - regret) < 4 * np.hypot(error, stats.sem(runs))


@pytest.mark.slow
def test_a_cascade_on_mcmc_has_the_regret_of_the_exact_path():
    model = bb.models.beta_bernoulli(5, 1, 3)
    agents = {"exact": model, "mcmc": bb.Bandit(model, inference="mcmc")}
    study = simulate(agents, model, slate=bb.Cascade(2), horizon=150, replications=80)
    assert_mean(study["regret"].isel(t=-1).diff("agent").squeeze(), 0)


def test_a_slate_of_one_is_plain_play():
    plain, slate = (simulate(FIVE, FIVE, horizon=50, replications=9, slate=k) for k in (None, 1))
    xr.testing.assert_allclose(plain["regret"], slate["regret"])
    assert plain["regret_bound"].notnull().any()
    assert slate["regret_bound"].isnull().all()


@pytest.mark.parametrize("inference", both_paths)
def test_choose_lists_the_best_available_arms_first(inference):
    bandit = bb.Bandit(bb.models.beta_bernoulli(list("ABCD")), inference=inference, random_seed=0)
    bandit.update_from({"arm": list("ABCD"), "reward": [10, 90, 35, 65], "n": 100}, trials="n")
    assert bandit.choose(slate=3) == ["B", "D", "C"]
    assert bandit.choose(slate=bb.Cascade(2), available=list("ABC")) == ["B", "C"]
    assert bandit.choose(slate=OneOrTwo()) == ["B", "C"]
    bandit.retire("B")
    assert bandit.choose(slate=OneOrTwo()) == ["A"]
    with pytest.raises(bb.DataError, match="needs 4 arms, but only 3"):
        bandit.choose(slate=4)


@pytest.mark.parametrize(
    "policy", [bb.Thompson(3), bb.BayesUCB(), bb.UCB(), bb.Uniform(), bb.EpsilonGreedy()], ids=repr
)
def test_equal_arms_are_equally_likely_in_each_slot(policy):
    model = bb.models.gaussian(4)
    options = {"slate": 2, "horizon": 1, "replications": 1200, "record": "rounds"}
    pairs = simulate(bb.Bandit(model, policy), model, **options)["played"].values.reshape(-1, 2)
    distinct, counts = np.unique(pairs, axis=0, return_counts=True)
    assert len(distinct) == 12
    assert stats.chisquare(counts).pvalue > 1e-4


def test_a_cascade_is_seen_down_to_its_first_success():
    options = {"slate": bb.Cascade(3), "horizon": 30, "replications": 20, "record": "rounds"}
    study = simulate(FIVE, FIXED, **options).squeeze()
    patterns = {str(row.tolist()) for row in study["reward"].values.reshape(-1, 3)}
    assert patterns == {"[1.0, nan, nan]", "[0.0, 1.0, nan]", "[0.0, 0.0, 1.0]", "[0.0, 0.0, 0.0]"}
    misses = 1 - study["true_value"].sel(arm=study["played"])
    gaps = misses.prod("slot") - 0.3 * 0.4 * 0.5
    np.testing.assert_allclose(study["regret"], gaps.cumsum("round"), atol=1e-12)


def test_a_slate_of_ones_own_sets_regret_and_feedback():
    counts = []

    class Watcher(bb.IndexPolicy):
        def scores(self, now):
            counts.append(now.pulls)
            return now.draw()

    options = {"slate": OneOrTwo(), "horizon": 40, "replications": 6, "record": "rounds"}
    study = simulate(bb.Bandit(FIVE, Watcher()), FIXED, **options).squeeze()
    np.testing.assert_allclose(study["regret"][:, -1], 0.15 * study["pulls"].sel(arm=0))
    before = study["played"][:, :-1, 0]
    expected = [[(own == 0).sum(), (own == 1).sum(), 0, 0, 0] for own in before.values]
    np.testing.assert_array_equal(counts[-1], expected)
    assert (study["played"].sel(slot=1).isnull() == (study["played"].sel(slot=0) == 0)).all()


@pytest.mark.parametrize(
    ("policy", "slate", "message"),
    [
        *[(p, 2, "cannot play") for p in (bb.IDS(), bb.TopTwo(), bb.MinimumShare(bb.UCB1(), 0))],
        (bb.Uniform(), OneOrTwo(), "cannot play"),
        *[(bb.Thompson(), s, "whole number") for s in (0, 1.5)],
        *[(bb.Thompson(), s, "slate must be") for s in (True, "2", OneOrTwo)],
        (bb.Thompson(), 6, "needs 6 arms"),
        *[(bb.Thompson(), Returns(a), "different positions") for a in ([1, 1], [5], [-1], ["A"])],
    ],
)
def test_refusals(policy, slate, message):
    bandit = bb.Bandit(FIVE, policy)
    with pytest.raises((TypeError, ValueError), match=message):
        bandit.choose(slate=slate)
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(bandit, FIVE, slate=slate, horizon=2, replications=2)


def test_a_study_refuses_what_would_give_a_wrong_regret():
    gaussian, options = bb.models.gaussian(5), {"horizon": 2, "replications": 2}
    with pytest.raises(bb.ModelError, match="reward, of 0 or 1"):
        simulate(gaussian, gaussian, slate=bb.Cascade(2), **options)
    with pytest.raises(bb.ModelError, match="one order"):
        simulate(bb.models.gaussian([4, 3, 2, 1, 0]), gaussian, slate=OneOrTwo(), **options)
    with pytest.raises(bb.DataError, match="position 1, which is not available"):
        simulate(gaussian, gaussian, slate=Returns([0, 1]), available=[0, 2], **options)
    with pytest.raises(bb.DataError, match="No arm can be played in round 2"):
        simulate(FIVE, FIVE, available=lambda rng, n: [[1] * 5, [0] * 5], **options)


def two_of_five(rng, n):
    masks = rng.permuted(np.tile([True, True, False, False, False], (n, 1)), axis=1)
    return pd.DataFrame(masks, columns=[4, 3, 2, 1, 0])


def test_regret_is_against_the_best_arm_on_offer():
    uniform = bb.Bandit(bb.models.beta_bernoulli([2, 0, 1, 4, 3]), bb.Uniform())
    runs = simulate(uniform, FIXED, available=two_of_five, horizon=1, replications=1000)["regret"]
    # Two of the rates are 0.2 apart on average, and the worse is played half of the time.
    assert_mean(runs.squeeze(), 0.1)


@pytest.mark.parametrize(
    "policy",
    [bb.Thompson(), bb.TopTwo(), bb.IDS(), bb.KLUCB(), bb.MinimumShare(bb.EpsilonGreedy(), 0.1)],
    ids=repr,
)
def test_each_replication_plays_only_its_own_arms_on_offer(policy):
    offers = []

    def available(rng, n):
        offers.append(two_of_five(rng, n).values | (rng.random((n, 5)) < 0.1))
        offers[-1][::3] = np.eye(5)[rng.integers(5)]
        return offers[-1]

    agent = bb.Bandit(bb.models.beta_bernoulli([2, 0, 1, 4, 3]), policy)
    study = simulate(agent, FIVE, available=available, horizon=12, replications=8, record="rounds")
    assert np.take_along_axis(np.array(offers), study["played"].values[0, 0, ..., None], 2).all()


@pytest.mark.parametrize(
    "available",
    [
        [[4], [0], [2]],
        [{4}, {0}, {2}],
        np.array([[4], [0], [2]]),
        np.eye(5)[[4, 0, 2]],
        pd.DataFrame(np.eye(5, dtype=bool)[[4, 0, 2]]),
    ],
)
def test_the_arms_on_offer_may_be_given_round_by_round(available):
    options = {"available": available, "replications": 1, "record": "rounds"}
    assert simulate(FIVE, FIVE, horizon=3, **options)["played"].values.ravel().tolist() == [4, 0, 2]
    with pytest.raises(bb.DataError, match="each of 4 rounds"):
        simulate(FIVE, FIVE, horizon=4, **options)


def test_a_retired_arm_is_not_played_and_counts_only_if_the_world_has_it():
    bandit = bb.Bandit(FIVE, bb.Uniform())
    bandit.retire(0, 2, 3, 4)
    study = simulate(bandit, {"fixed": FIXED, "own": bandit}, horizon=20, replications=3)
    assert (study["pulls"].sel(arm=1) == 20).all()
    np.testing.assert_allclose(study["regret"][:, 0, :, -1].T, [[2, 0]] * 3)


def test_slates_may_differ_in_size_and_are_worth_their_sum():
    class Gainful(bb.Slate):
        def best(self, values):
            return np.flatnonzero((values > 0) | (values == values.max()))

    model = bb.models.gaussian(4)
    options = {"horizon": 20, "replications": 5, "slate": Gainful(), "record": "rounds"}
    study = simulate(model, model, **options).squeeze()
    values, sizes = study["true_value"], study["reward"].count("slot")
    assert sizes.min() < sizes.max()
    assert (sizes.sum("round") == study["pulls"].sum("arm")).all()
    best = values.where((values > 0) | (values == values.max("arm"))).sum("arm")
    lost = 20 * best - (values * study["pulls"]).sum("arm")
    np.testing.assert_allclose(study["regret"].isel(t=-1), lost, rtol=1e-5)
