"""Offline evaluation, against formulas worked out here and against known truths."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from evaluation import WORLDS, measure
from helpers import ARM, assert_mean, build
from scipy import stats

import bayesbandit as bb
from bayesbandit import evaluate

CLICKS = bb.models.beta_bernoulli(list("ABC"))
LINES = bb.models.linear(list("AB"), ["one", "x"])
EVEN = dict.fromkeys("ABC", 1 / 3)
METHODS = ["dr", "snips", "ips"]


def seen(log, model=CLICKS, **settings):
    bandit = bb.Bandit(model, random_seed=0, **settings)
    bandit.update_from(log, **{name: name for name in ("id", "time", "trials") if name in log})
    return bandit


def clicks(n, split=(1 / 3, 1 / 3, 1 / 3), rates=(0.1, 0.3, 0.6), seed=0):
    rng = np.random.default_rng(seed)
    arm = rng.choice(3, n, p=split)
    reward = 1 * (rng.random(n) < np.take(rates, arm))
    return pd.DataFrame(
        {"arm": np.take(list("ABC"), arm), "reward": reward, "propensity": np.take(split, arm)}
    )


def lines(n, seed=0, noise=1.0):
    """A is worth x and B nothing. A is played more where it is better."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(n)
    first = np.where(x > 0, 0.8, 0.2)
    is_first = rng.random(n) < first
    return pd.DataFrame(
        {"arm": np.where(is_first, "A", "B"), "reward": rng.normal(x * is_first, noise)}
        | {"propensity": np.where(is_first, first, 1 - first), "one": 1.0, "x": x}
    )


def one(bandit, policy, **options):
    return evaluate(bandit, {"it": policy}, **options).loc["it"]


def test_ips_and_snips_are_the_textbook_estimates():
    log = clicks(500, (0.2, 0.3, 0.5))
    policy = {"A": 0.5, "C": 0.5}
    weight = log["arm"].map(policy).fillna(0) / log["propensity"]
    ips, snips = (one(seen(log), policy, method=method) for method in ("ips", "snips"))
    assert list(ips.index) == ["value", "lb", "ub", "ess"]
    assert ips["value"] == pytest.approx((weight * log["reward"]).mean())
    assert snips["value"] == pytest.approx(np.average(log["reward"], weights=weight))
    assert ips["ess"] == pytest.approx(weight.sum() ** 2 / (weight**2).sum())


@pytest.mark.skipif("BAYESBANDIT_DATA" not in os.environ, reason="needs BAYESBANDIT_DATA")
def test_the_open_bandit_dataset():
    log = pd.read_csv(Path(os.environ["BAYESBANDIT_DATA"]) / "obd_men.csv.gz")
    bandit = bb.Bandit(bb.models.beta_bernoulli(34), random_seed=0)
    columns = {"arm": "item_id", "reward": "click", "propensity": "propensity_score"}
    bandit.update_from(log[log["policy"] == "thompson"], **columns)
    dr, snips, ips = (one(bandit, dict.fromkeys(range(34), 1 / 34), method=m) for m in METHODS)
    assert [ips["value"], snips["value"]] == pytest.approx([0.003009, 0.003189], abs=5e-7)
    assert round(dr["ess"]) == 656
    assert all(found["lb"] < 0.0046 < found["ub"] for found in (dr, snips, ips))


@pytest.mark.parametrize("n_clicks", [0, 1, 5, 50, 500])
def test_clicks_under_equal_weights_get_the_interval_of_clopper_and_pearson(n_clicks):
    log = clicks(1000).assign(reward=np.random.default_rng(1).permutation(1000) < n_clicks)
    found = one(seen(log), EVEN, method="snips", ci_prob=0.9)
    exact = stats.binomtest(n_clicks, 1000).proportion_ci(0.9)
    assert [found["lb"], found["ub"]] == pytest.approx(exact, abs=0.01 * (exact.high - exact.low))


def test_every_way_to_write_a_policy_agrees():
    bandit = seen(lines(400), LINES, context=["x"])

    def first(contexts):
        return 1.0 * (contexts["x"] > 0)

    policies = {
        "labels": lambda c: np.where(first(c), "A", "B"),
        "sorted": lambda c: first(c.sort_values("x")).map({1.0: "A", 0.0: "B"}),
        "array": lambda c: np.column_stack([first(c), 1 - first(c)]),
        "frame": lambda c: pd.DataFrame({"B": 1 - first(c), "A": first(c)}),
    }
    found = evaluate(bandit, policies)
    np.testing.assert_allclose(found, found.iloc[[0] * len(found)])
    assert found["lb"].iloc[0] < stats.norm.pdf(0) < found["ub"].iloc[0]
    fixed = evaluate(bandit, {"label": "B", "dict": {"B": 1}, "function": lambda c: "B"})
    np.testing.assert_allclose(fixed, fixed.iloc[[0] * 3])


def test_a_function_sees_the_contexts_alone():
    shown = []
    one(seen(lines(100), LINES, context=["x"]), lambda contexts: shown.append(contexts) or "A")
    assert list(shown[0]) == ["one", "x"]


def test_a_bandit_is_its_traffic_split_with_arms_and_contexts_matched_by_name():
    trained = seen(clicks(30, seed=1), bb.models.beta_bernoulli(list("CAB")))
    trained.retire("A")
    found = evaluate(seen(clicks(600)), {"bandit": trained, "split": trained.traffic_split()})
    np.testing.assert_allclose(found.loc["bandit"], found.loc["split"])

    trained = seen(lines(3000, 1), bb.models.linear(list("BA"), ["x", "one"]), context=["x"])
    policies = {"bandit": trained, "rule": lambda c: np.where(c["x"] > 0, "A", "B")}
    values = evaluate(seen(lines(300), LINES, context=["x"]), policies)["value"]
    assert values["bandit"] == pytest.approx(values["rule"], abs=0.05)


def test_a_bandit_that_learnt_from_the_log_is_pointed_out():
    bandit = seen(clicks(200))
    with pytest.warns(UserWarning, match="learnt from these very rows"):
        one(bandit, bandit)


def totals_of(log):
    return log.groupby("arm")["reward"].agg(reward="sum", trials="size").reset_index()


def rare(seed):
    """Arms take turns, so two such logs differ in only a few rows."""
    log = clicks(900, rates=[0.004] * 3, seed=seed)
    return log.assign(arm=np.resize(list("ABC"), 900))


def with_ids(log):
    return log.assign(id=np.arange(len(log)))


def same_people(log):
    other = lines(len(log), 1)
    return log.assign(arm=other["arm"], reward=1.0 * (other["reward"] > 2))


CLICKED, MEASURED = clicks(900, rates=[0.3] * 3), lines(900)
SELDOM = MEASURED.assign(reward=1.0 * (MEASURED["reward"] > 2))
# The judged rows, those that the policy learns from, and whether they are in part the same.
TRAINING = {
    "shuffled": (CLICKED, CLICKED.sample(frac=1, random_state=0), True),
    "the middle": (CLICKED, CLICKED[300:500], True),
    "the start, sorted": (CLICKED, CLICKED[:400].sort_values("arm"), True),
    "as totals": (CLICKED, totals_of(CLICKED), True),
    "among others": (CLICKED, pd.concat([clicks(70, seed=1), CLICKED, clicks(70, seed=2)]), True),
    "a sample, by its ids": (with_ids(CLICKED), with_ids(CLICKED).sample(99, random_state=0), True),
    "a sample, by its contexts": (SELDOM, SELDOM.sample(99, random_state=0), True),
    "an overlap": (MEASURED[:600], MEASURED[500:], True),
    "other rare clicks": (rare(0), rare(1), False),
    "other rare clicks, with the same ids": (with_ids(rare(0)), with_ids(rare(1)), False),
    "other clicks at the same times": (
        rare(0).assign(time=range(900)),
        rare(1).assign(time=range(900)),
        False,
    ),
    "fewer other clicks": (CLICKED, clicks(200, seed=1), False),
    "the other half": (SELDOM[:450], SELDOM[450:], False),
    "the same people again": (SELDOM, same_people(SELDOM), False),
}


@pytest.mark.parametrize("name", TRAINING)
def test_a_policy_is_pointed_out_by_what_it_learnt_from(name, recwarn):
    *logs, is_flattered = TRAINING[name]
    settings = {"model": LINES, "context": ["x"]} if "x" in logs[0] else {}
    one(*(seen(log, **settings) for log in logs), method="snips")
    assert any("these very rows" in str(w.message) for w in recwarn) == is_flattered


def test_rows_from_before_the_propensities_are_for_learning_alone():
    earlier, later = clicks(200).drop(columns="propensity"), clicks(300, seed=1)
    trained, judge = seen(earlier), seen(earlier)
    judge.update_from(later)
    np.testing.assert_allclose(*(one(b, trained, method="snips") for b in (judge, seen(later))))


def test_a_good_outcome_model_narrows_the_interval():
    bandit = seen(
        lines(4000, noise=0.1), bb.models.linear(list("AB"), ["one", "x"], noise=0.1), context=["x"]
    )
    dr, snips = (one(bandit, {"A": 0.5, "B": 0.5}, method=m) for m in ("dr", "snips"))
    assert dr["ub"] - dr["lb"] < 0.8 * (snips["ub"] - snips["lb"])


def test_a_model_that_omits_the_confounder_leaves_no_bias():
    model = bb.models.gaussian(list("AB"))
    values = [one(seen(lines(1000, seed), model), "A")["value"] for seed in range(60)]
    assert_mean(values, 0.0)  # A's sample mean is 0.48.


def test_the_outcome_model_never_sees_the_rows_that_it_predicts():
    """With a weight for each of 60 features of noise, a model fitted to them would explain much."""
    model, rng = bb.models.linear(list("AB"), 60, sigma=10.0), np.random.default_rng(0)
    log = pd.DataFrame(rng.standard_normal((200, 60)), columns=model.coords["feature"])
    log = log.assign(arm=rng.choice(list("AB"), 200), reward=rng.normal(size=200), propensity=0.5)
    bandit = bb.Bandit(model, context=["x"], random_seed=0)
    bandit.update_from(log, context={"x": list(model.coords["feature"])})
    view = bandit.view()
    rounds = bb.evaluation.rounds.read_rounds(view.log, None)
    target = bb.evaluation.rounds.chances_under("A", view.log)
    explained, _ = bb.evaluation.estimates.predictions(view, rounds, {"A": target})["A"]
    assert abs(np.corrcoef(explained, rounds.earned)[0, 1]) < 4 / np.sqrt(200)


@pytest.mark.parametrize("method", ["dr", "snips"])
def test_rates_that_rise_as_an_arm_loses_its_traffic(method):
    found = []
    for seed in range(40):
        early = clicks(2000, (0.9, 0.05, 0.05), [0.1] * 3, 2 * seed)
        late = clicks(2000, (0.1, 0.45, 0.45), [0.3] * 3, 2 * seed + 1)
        bandit = seen(early)
        bandit.update_from(late)
        found.append(one(bandit, "A", method=method))
    found = pd.DataFrame(found)
    assert_mean(found["value"], 0.2)
    assert stats.binom.cdf(len(found.query("lb < 0.2 < ub")), 40, 0.95) > 0.001


def test_rows_that_arrive_late_take_their_place_in_time():
    early = clicks(200, seed=1).assign(time=0, propensity=np.nan)
    late = clicks(600).assign(time=np.repeat([1, 5_000_000], 300))
    in_turn, delayed = (seen(pd.concat(parts)) for parts in ([early, late], [late[::-1], early]))
    # No warning says that the early rows were left out.
    np.testing.assert_allclose(*(one(b, "B", method="snips") for b in (in_turn, delayed)))
    rounds = bb.evaluation.rounds.read_rounds(delayed.view().log, None)
    assert (np.diff(delayed.view().log["period"][rounds.source]) >= 0).all()


@pytest.mark.slow
def test_a_moving_model_is_no_outcome_model():
    log = clicks(600).assign(time=np.arange(600) // 200)
    moving = seen(log, bb.models.drifting_rates(list("ABC")))
    np.testing.assert_allclose(one(moving, "B"), one(seen(log), "B", method="snips"))


def test_a_difference_between_arms_has_the_interval_of_two_samples():
    log = clicks(6000)
    found = evaluate(seen(log), {"B": "B", "C": "C"}, baseline="B", method="snips")
    b, c = (log["reward"][log["arm"] == arm] for arm in "BC")
    gap, reach = c.mean() - b.mean(), 1.96 * np.hypot(b.sem(), c.sem())
    assert list(found.columns[4:]) == ["difference", "difference_lb", "difference_ub"]
    assert found.iloc[0, 4:].tolist() == [0, 0, 0]
    # One more round against each end moves it by under 1 in 2,000.
    assert found.iloc[1, 4:].tolist() == pytest.approx([gap, gap - reach, gap + reach], abs=5e-4)


@pytest.mark.parametrize("method", METHODS)
def test_policies_that_mostly_agree_are_told_apart_by_pairing(method):
    policies = {cut: lambda c, cut=cut: np.where(c["x"] > cut, "A", "B") for cut in (2.0, 9.0)}
    bandits = (seen(lines(1500, seed), LINES, context=["x"]) for seed in range(40))
    found = pd.DataFrame([evaluate(b, policies, baseline=9, method=method).loc[2] for b in bandits])
    truth, lb, ub = stats.norm.pdf(2), found["difference_lb"], found["difference_ub"]
    assert_mean(found["difference"], truth)
    assert stats.binom.cdf(((lb < truth) & (truth < ub)).sum(), 40, 0.95) > 0.001
    assert (ub - lb).mean() < (found["ub"] - found["lb"]).mean() / 2


def test_a_difference_from_a_policy_with_no_value_has_only_bounds():
    with pytest.warns(UserWarning, match="does not cover"):
        found = evaluate(seen(clicks(600, (0.5, 0.5, 0))), {"B": "B", "C": "C"}, baseline="C")
    b = found.loc["B"]
    assert np.isnan(b["difference"])
    assert [b["difference_lb"], b["difference_ub"]] == [b["lb"] - 1, b["ub"]]


@pytest.mark.parametrize("arrangement", ["arm", "reward", "grouped"])
def test_a_table_that_lost_its_order_gives_no_bias(arrangement):
    found = []
    for seed in range(40):
        log = clicks(1500, (0.2, 0.3, 0.5), seed=seed)
        if arrangement == "grouped":
            log = log.value_counts().reset_index(name="repeats")
        else:
            log = log.sort_values(arrangement)
        found.append(evaluate(seen(log), {"A": "A", "even": EVEN})["value"])
    assert_mean(found, [0.1, 1 / 3])
    assert np.std(found, axis=0)[0] < 1.5 * np.sqrt(0.1 * 0.9 / 300)


def test_totals_of_clicks_count_as_their_rounds():
    log = clicks(900)
    totals = log.groupby(["arm", "propensity"])["reward"].agg(reward="sum", n="size").reset_index()
    bandit = bb.Bandit(CLICKS)
    bandit.update_from(totals, trials="n")
    np.testing.assert_allclose(*(one(b, "B", method="snips") for b in (bandit, seen(log))))


@pytest.mark.parametrize("method", METHODS)
def test_an_arm_that_was_never_played_gets_no_value(method):
    bandit = seen(clicks(2000, (0.5, 0.5, 0.0)))
    with pytest.warns(UserWarning, match="does not cover"):
        found = evaluate(bandit, {"C": "C", "even": EVEN, "A": "A"}, method=method)
    assert found["value"].isna().tolist() == [True, True, False]
    assert found.loc["C", ["lb", "ub", "ess"]].tolist() == [0, 1, 0]
    # The other two arms give 0.4 / 3, and C anything from 0 to 1 / 3.
    assert found.loc["even", ["lb", "ub"]].tolist() == pytest.approx([0.133, 0.467], abs=0.03)


@pytest.mark.parametrize("method", METHODS)
def test_contexts_in_which_an_arm_was_never_played_are_noticed(method):
    for seed in range(10):
        log = lines(3000, seed)
        log.loc[log["x"] < -0.5, ["arm", "propensity"]] = "B", 1.0
        with pytest.warns(UserWarning, match="does not cover"):
            assert np.isnan(one(seen(log, LINES, context=["x"]), "A", method=method)["value"])


@pytest.mark.parametrize("order", [1, -1])
def test_an_arm_that_was_dropped_or_added_gets_bounds_alone(order):
    parts = [clicks(1500), clicks(3000, (0.0, 0.5, 0.5), seed=1)][::order]
    with pytest.warns(UserWarning, match="does not cover"):
        found = one(seen(pd.concat(parts)), "A")
    assert np.isnan(found["value"])
    # It earned 0.1 for a third of the time, and may have earned anything in the rest.
    assert found["lb"] < 0.1 / 3 < 0.1 / 3 + 2 / 3 < found["ub"] + 4 * np.sqrt(2 * 1500) / 4500


def test_propensities_that_cannot_be_right_are_refused():
    with pytest.raises(bb.DataError, match=r"contradicts its propensities.*3\.0. times"):
        one(seen(clicks(2000).assign(propensity=1 / 9)), EVEN)


def test_propensities_that_are_wrong_within_segments_are_refused():
    rng = np.random.default_rng(0)
    is_phone = rng.random(2000) < 0.5
    log = {"arm": np.where(rng.random(2000) < np.where(is_phone, 0.9, 0.1), "A", "B")}
    log |= {"segment": np.where(is_phone, "phone", "desk"), "reward": is_phone, "propensity": 0.5}
    model = bb.models.segmented(list("AB"), ["phone", "desk"])
    with pytest.raises(bb.DataError, match="for some values of 'segment'"):
        one(seen(pd.DataFrame(log), model, context=["segment"]), "A")


def test_propensities_that_are_wrong_only_where_a_policy_looks_are_refused():
    rng = np.random.default_rng(1)
    log = lines(2000).assign(one=rng.standard_normal(2000), propensity=0.5)
    log["arm"] = np.where((log["one"] * log["x"] > 0) == (rng.random(2000) < 0.9), "A", "B")
    with pytest.raises(bb.DataError, match=r"weights of 'it' average 1\.[78]"):
        one(seen(log, LINES, context=["x"]), lambda c: np.where(c["one"] * c["x"] > 0, "A", "B"))


def test_rows_without_a_propensity_are_left_out_and_counted():
    bandit = seen(clicks(300))
    before = one(bandit, "C", method="snips")
    bandit.update("C", 0, repeats=1000)
    with pytest.warns(UserWarning, match="1,000 of the rounds have no propensity"):
        np.testing.assert_allclose(one(bandit, "C", method="snips"), before)


@pytest.mark.parametrize("has_context", [False, True])
def test_values_are_in_the_units_of_expected_reward(has_context):
    def body():
        p = pm.Beta("p", 1, 1, **ARM)
        pm.Bernoulli("reward", p, **ARM)
        price = pm.Data("price", 1.0) if has_context else 20.0
        pm.Deterministic("expected_reward", price * p - np.array([0, 1, 2]), **ARM)

    log = clicks(600).assign(price=np.tile([10.0, 30.0], 300) if has_context else 20.0)
    bandit = seen(log, build(body), context=["price"] * has_context)
    profit = (log["price"] * log["reward"] - 2)[log["arm"] == "C"]
    assert one(bandit, "C", method="snips")["value"] == pytest.approx(profit.mean())


def test_a_value_that_no_single_round_shows_needs_a_stated_reward():
    log = clicks(600)
    bandit = seen(log, bb.models.dirichlet_categorical(list("ABC"), [1, 5, 2]))
    with pytest.raises(bb.ModelError, match="reward="):
        one(bandit, "C")
    found = one(bandit, "C", method="snips", reward=lambda history: 1 + 4 * history["reward"])
    assert found["value"] == pytest.approx(1 + 4 * log["reward"][log["arm"] == "C"].mean())


def test_several_outcomes_need_a_stated_reward():
    def body():
        p, mean = pm.Beta("p", 1, 1, **ARM), pm.Normal("mean", 10, 5, **ARM)
        pm.Bernoulli("bought", p, **ARM)
        pm.Normal("spend", mean, 2, **ARM)
        pm.Deterministic("expected_reward", p * mean, **ARM)

    log = clicks(90).rename(columns={"reward": "bought"})
    log["spend"] = np.where(log["bought"], np.linspace(5, 15, 90), np.nan)
    bandit = seen(log, build(body), outcomes=["bought", "spend"])
    with pytest.raises(bb.ModelError, match="reward="):
        one(bandit, "C")
    with pytest.raises(bb.DataError, match="fillna"):
        one(bandit, "C", reward="spend")
    found = one(bandit, "C", reward=lambda history: history["spend"].fillna(0))
    spend = log["spend"][log["arm"] == "C"].fillna(0)
    assert found["value"] == pytest.approx(spend.mean(), abs=spend.sem())


def test_totals_need_a_spread():
    log = lines(401).assign(propensity=0.5)
    totals = log.groupby(["arm", "propensity"])["reward"].agg(["size", "sum", "mean", "std"])
    model = bb.models.gaussian(list("AB"))
    with_spread, without = bb.Bandit(model), bb.Bandit(model)
    with_spread.update_from(totals.reset_index(), trials="size", mean="mean", sd="std")
    found, plain = (one(b, "A", method="snips") for b in (with_spread, seen(log, model)))
    assert found["value"] == pytest.approx(plain["value"])
    assert found["ub"] - found["lb"] == pytest.approx(plain["ub"] - plain["lb"], rel=0.1)
    without.update_from(totals.reset_index(), trials="size", reward="sum")
    with pytest.raises(bb.DataError, match="a row for each round"):
        one(without, "A")


@pytest.mark.parametrize("method", METHODS)
def test_an_arm_without_a_click_may_still_have_some(method):
    for seed in range(10):
        found = one(seen(clicks(900, rates=(0, 0.3, 0.6), seed=seed)), "A", method=method)
        assert found["ub"] > 3 / found["ess"]


def test_it_is_repeatable_and_leaves_the_bandit_alone():
    model = bb.models.hierarchical(list("ABC"))
    bandit, twin = (seen(clicks(90), model) for _ in range(2))
    pd.testing.assert_series_equal(one(bandit, "C"), one(bandit, "C"))
    assert [bandit.choose() for _ in range(20)] == [twin.choose() for _ in range(20)]


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        ("D", bb.DataError, "'it': Unknown arm 'D'"),
        ({"A": 0.5, "B": 0.4}, bb.DataError, "add up to 1"),
        ({"A": 1.5, "B": -0.5}, bb.DataError, "at least 0"),
        ({"A": np.nan}, bb.DataError, "add up to 1"),
        ({"A": "all"}, bb.DataError, "one probability"),
        ([0.5, 0.5, 0], TypeError, "a dict of probabilities"),
        (bb.Thompson(), TypeError, "rule for learning"),
        (lambda c: ["A", "B"], bb.DataError, "an arm for each row"),
        (lambda c: [None] * len(c), bb.DataError, "Unknown arm"),
    ],
)
def test_bad_policies_are_refused(policy, error, message):
    with pytest.raises(error, match=message):
        one(seen(clicks(30)), policy)


def test_bad_arguments_are_refused():
    bandit = seen(clicks(30))
    with pytest.raises(bb.DataError, match="no propensities"):
        one(seen(clicks(30).drop(columns="propensity")), "A")
    with pytest.raises(ValueError, match="method must be"):
        one(bandit, "A", method="dm")
    with pytest.raises(ValueError, match="baseline must name"):
        one(bandit, "A", baseline="A")
    with pytest.raises(ValueError, match="ci_prob"):
        one(bandit, "A", ci_prob=95)
    with pytest.raises(TypeError, match="dict from names"):
        evaluate(bandit, ["A"])
    with pytest.raises(bb.DataError, match="no column 'spend'"):
        one(bandit, "A", reward="spend")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["equal arms", "clear winner", "contexts", "all rise"])
def test_intervals_hold_on_logs_from_thompson_sampling(name):
    records = measure(WORLDS[name], True, ["dr"], replications=200)
    for _, own in records[~records["withheld"]].groupby("policy"):
        assert stats.binom.cdf(own["held"].sum(), len(own), 0.95) > 0.001
        assert stats.binom.cdf(own["paired"].sum(), own["paired"].count(), 0.95) > 0.001
