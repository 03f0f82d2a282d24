"""A verdict survives reasonable doubts, says what kind it is, and is for the population."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, build
from scipy import stats

import bayesbandit as bb
from bayesbandit import models
from bayesbandit.analysis.doubts import Doubts
from bayesbandit.analysis.population import audience
from bayesbandit.analysis.standing import Standing

AB = ["A", "B"]
SIMPSON = [([400, 35], [10_000, 1000]), ([80, 700], [1000, 10_000])]
NOISY = [
    (pair, 10_000)
    for pair in zip([500, 700, 480, 690, 510], [700, 520, 690, 500, 720], strict=True)
]


def by_day(days, model=None, **columns):
    bandit = bb.Bandit(model or models.beta_bernoulli(AB), random_seed=0)
    for day, (sums, n) in enumerate(days):
        log = {"arm": AB, "reward": sums, "n": n, "day": day} | columns
        bandit.update_from(log, trials="n", time="day")
    return bandit


@pytest.mark.parametrize(
    "model",
    [
        models.beta_bernoulli(AB),
        models.gamma_poisson(AB, 1, 1),
        models.hierarchical(AB),
        models.gaussian(AB, 0, 1, 0.22),
    ],
)
@pytest.mark.parametrize("tolerance", [None, 1e-4, 1.0])
def test_an_arm_that_is_worse_on_both_days_is_never_settled_on(model, tolerance):
    verdict = by_day(SIMPSON, model).verdict(tolerance)
    assert (verdict.kind, verdict.arm, verdict.leader) == ("blocked", None, "B")
    assert "moved between periods" in verdict.reason
    assert "goes to arm 'A'" in verdict.reason


def test_the_level_is_found_behind_contexts_and_several_outcomes():
    def body():
        logit = pm.Normal("base", -1, 2, **ARM) + pm.Normal("slope") * pm.Data("x", 0.0)
        pm.Bernoulli("good", logit_p=logit, **ARM)
        pm.Poisson("cost", cost := pm.Gamma("rate", 2, 2, **ARM), **ARM)
        pm.Deterministic("expected_reward", pm.math.sigmoid(logit) - 0.01 * cost, **ARM)

    rng, kinds = np.random.default_rng(0), {}
    for cause, (x_rises, level_rises) in {"context": (1, 0), "level": (0, 1)}.items():
        late = np.arange(8000) >= 4000
        is_b, x = (
            rng.random(8000) < np.where(late, 0.9, 0.1),
            rng.integers(2, size=8000) + x_rises * late,
        )
        good = rng.logistic(size=8000) < -2 + x + level_rises * late - 0.3 * is_b
        log = pd.DataFrame(
            {"arm": np.where(is_b, "B", "A"), "good": good, "cost": 1, "x": x, "day": 1 * late}
        )
        log["cost"] = rng.poisson(1, 8000)
        bandit = bb.Bandit(build(body, 2), context=["x"], outcomes=["good", "cost"], random_seed=0)
        bandit.update_from(log, time="day")
        kinds[cause] = bandit.verdict(1e-3)
    assert kinds["context"].arm == "A"
    assert (kinds["level"].kind, "moved between" in kinds["level"].reason) == ("blocked", True)


def test_a_faint_trend_counts_only_against_an_arm_that_ran_apart():
    def verdict(b_views):
        days = zip([430, 435, 455, 470, 480], b_views, strict=True)
        return by_day([([a, int(0.0505 * n)], [10_000, n]) for a, n in days]).verdict(1e-4)

    assert verdict([0, 0, 0, 0, 10_000]).kind == "blocked"
    assert verdict([2000] * 5).arm == "B"


@pytest.mark.slow
def test_a_short_run_of_single_rounds_is_seldom_blocked():
    model, n_blocked = models.beta_bernoulli(5), 0
    for seed in range(60):
        bandit, rng = bb.Bandit(model, random_seed=seed), np.random.default_rng(seed)
        rates = rng.random(5)
        for _ in range(30):
            bandit.update(arm := bandit.choose(), rng.random() < rates[arm])
        n_blocked += bandit.verdict().kind == "blocked"
    # Five doubts at about 1% each.
    assert stats.binomtest(n_blocked, 60, 0.05, "greater").pvalue > 0.001


def test_the_best_of_many_arms_is_no_conflict_with_a_skewed_prior():
    # The best of 300 draws of this prior is over 0.72 in about one case in thirteen.
    bandit = bb.Bandit(models.beta_bernoulli(300, 2, 8), random_seed=0)
    bandit.update_from({"arm": [0, 1], "reward": [296, 3], "n": [400, 3]}, trials="n")
    assert not (report := bandit.diagnose()).problems + report.remarks


def test_rounds_in_other_contexts_count_where_they_tell():
    bandit = bb.Bandit(models.linear(AB, 1), context=["x"], random_seed=0)
    bandit.update("A", 1.5, {"x": [1.0]}, repeats=12)
    bandit.update("B", 0.0, {"x": [1.0]}, repeats=100)
    assert bandit.verdict(0.01, {"x": [2.0]}).arm == "A"


@pytest.mark.parametrize(("step", "persistence"), [(0.3, 1.0), (3.0, 1.0), (0.44, 0.9)])
def test_rounds_count_in_a_world_that_moves_too_fast_to_be_known_well(step, persistence):
    bandit = bb.Bandit(models.drifting_gaussian(AB, 0, 1, step, 1, persistence), random_seed=0)
    log = {"arm": AB * 50, "reward": [3, -3] * 50, "day": np.arange(100) // 2}
    bandit.update_from(log, time="day")
    assert bandit.verdict(0.01).kind == "winner"


def test_an_arm_that_has_drifted_back_to_its_prior_leads_by_that_alone():
    bandit = bb.Bandit(models.drifting_gaussian(AB, 0, 1, 0.14, 1, 0.99), random_seed=0)
    bandit.update("A", -5.0, repeats=100, time=0)
    bandit.update("B", -4.0, repeats=100, time=1000)
    assert "'A' leads by its prior alone" in bandit.verdict(0.01).reason


@pytest.mark.slow
def test_a_limit_that_moves_is_no_scatter_of_periods():
    def body():
        pm.LogNormal("next_most", pm.math.log(most := pm.LogNormal("most", **ARM)), 0.3, **ARM)
        pm.Uniform("reward", 0, most, **ARM)

    bandit, rng = bb.Bandit(build(body, 2), random_seed=0), np.random.default_rng(0)
    for day, most in enumerate([1.0, 1.4, 2.0, 1.5, 1.0, 0.7]):
        rewards = rng.uniform(0, [most, 1.0] * 40)
        bandit.update_from({"arm": AB * 40, "reward": rewards, "day": day}, time="day")
    report = bandit.diagnose()
    assert not report.model_problems + report.remarks


def test_a_doubt_that_changes_nothing_is_a_remark():
    bandit = by_day([([400, 600], 10_000), ([800, 1000], 10_000)])
    assert (bandit.verdict().kind, bandit.diagnose().ok) == ("winner", True)
    assert "moved between periods" in bandit.diagnose().remarks[0]


def test_days_that_disagree_have_no_winner():
    verdict = by_day(NOISY).verdict(1e-4)
    assert (verdict.kind, "periods disagree" in verdict.reason) == ("blocked", True)


@pytest.mark.slow
def test_the_remedies_work():
    verdict = by_day(SIMPSON, models.drifting_rates(AB)).verdict(1e-4)
    assert (verdict.leader, verdict.kind) in [("A", "continue"), ("A", "good_enough")]
    assert by_day(NOISY, models.drifting_rates(AB)).verdict(1e-4).kind == "blocked"
    assert by_day(NOISY, models.drifting_rates(AB, scatter=0.3)).verdict(1e-4).kind == "continue"


@pytest.mark.slow
def test_periods_with_the_same_gap_show_it_whatever_the_seed():
    model, log = models.drifting_rates(AB), {"arm": AB * 2, "n": 10_000, "day": [0, 0, 1, 1]}
    for seed in range(10):
        bandit = bb.Bandit(model, random_seed=seed)
        bandit.update_from(log | {"reward": [400, 350, 800, 704]}, trials="n", time="day")
        errors, weights, _ = Doubts(Standing(view := bandit.view(), audience(view, None)))._cells
        # One draw for each period would leave about a standard error in the gap's change.
        assert abs(np.diff(np.diff(errors), axis=0).item()) < 0.5 * np.sqrt(np.sum(1 / weights))


def test_missing_rows_block_a_lead_that_they_could_explain():
    verdict = by_day([(1000, [20_000, 16_200])], propensity=0.5).verdict(1e-4)
    assert (verdict.kind, "missing" in verdict.reason) == ("blocked", True)
    assert by_day([([1000, 5000], [20_000, 16_200])], propensity=0.5).verdict(1e-4).arm == "B"


@pytest.mark.parametrize(
    ("sums", "n", "tolerance", "kind"),
    [
        ([500, 530], 10_000, 1e-4, "continue"),
        ([500, 570], 10_000, 1e-4, "good_enough"),
        ([500, 640], 10_000, 1e-4, "winner"),
        (500_000, 10**7, None, "good_enough"),
    ],
)
def test_the_words_follow_the_kind(sums, n, tolerance, kind):
    verdict = by_day([(sums, n)]).verdict(tolerance)
    assert (verdict.kind, verdict.stop) == (kind, kind != "continue")
    assert ("is the best" in verdict.headline) == (kind == "winner")


@pytest.mark.parametrize("level", [0, 1000])
def test_a_tie_of_measurements_ends_wherever_it_lies(level):
    few, many = (
        by_day([(level * n, n)], models.gaussian(AB, level)).verdict() for n in (100, 10**6)
    )
    assert (few.kind, many.kind, many.tolerance) == (
        "continue",
        "good_enough",
        pytest.approx(few.tolerance, rel=0.6),
    )


def test_what_a_prior_knows_counts():
    known = by_day([([0, 300], [0, 10_000])], models.beta_bernoulli(AB, [5000, 1], [95_000, 1]))
    assert (known.verdict(1e-4).arm, known.verdict().kind) == ("A", "winner")
    pooled = by_day([([458, 9], [936, 64])], models.hierarchical(AB)).verdict(1e-4)
    assert (pooled.arm, pooled.kind) == ("A", "winner")
    assert by_day([([0, 100], [0, 10_000])]).verdict(1e-4).kind == "blocked"


@pytest.mark.parametrize(
    ("harm", "kind", "arm"),
    [([180, 240], "unsafe", None), ([30, 240], "winner", "A"), ([88, 240], "continue", None)],
)
def test_no_verdict_settles_on_an_arm_that_may_be_unsafe(harm, kind, arm):
    def body():
        pm.Bernoulli("response", efficacy := pm.Beta("efficacy", 1, 1, **ARM), **ARM)
        pm.Bernoulli("harm", toxicity := pm.Beta("toxicity", 1, 1, **ARM), **ARM)
        pm.Deterministic("expected_reward", efficacy, **ARM)
        pm.Deterministic("is_safe", toxicity <= 0.3, **ARM)

    for model in models.efficacy_toxicity(AB), build(body, 2):
        bandit = bb.Bandit(model, outcomes=["response", "harm"], random_seed=0)
        bandit.update_from({"arm": AB, "response": [150, 250], "harm": harm, "n": 300}, trials="n")
        assert (bandit.verdict(1e-3).kind, bandit.verdict(1e-3).arm) == (kind, arm)
        safe = stats.beta.cdf(0.3, 1 + np.array(harm), 301 - np.array(harm))
        np.testing.assert_allclose(bandit.summary()["prob_safe"], safe, atol=4.5 * 0.5 / 8000**0.5)
    assert bandit.choose() == "B"


def test_a_guardrail_must_be_true_or_false_by_arm():
    def body():
        pm.Bernoulli("reward", pm.Deterministic("is_safe", pm.Beta("p", 1, 1, **ARM), **ARM), **ARM)

    with pytest.raises(bb.ModelError, match="True or False for each arm"):
        bb.Bandit(build(body))


@pytest.fixture(scope="module")
def curved():
    def body():
        w, x = pm.Normal("w", dims=("term", "arm")), pm.Data("x", 0.0)
        shift = pm.Normal("shift", dims=("region", "arm"))[pm.Data("r", 0).astype(int)]
        pm.Normal("reward", w[0] * x + w[1] * x**2 + shift, 1, **ARM)

    rng, n = np.random.default_rng(0), 6000
    log = pd.DataFrame({"arm": rng.choice(AB, n), "x": rng.exponential(size=n)})
    log["r"] = np.where(log["x"] > 1, "far", "near")
    log["reward"] = rng.normal((log["arm"] == "B") * (0.25 * log["x"] ** 2 - 0.35))
    bandit = bb.Bandit(
        build(body, 2, term=range(2), region=["near", "far"]), context=["x", "r"], random_seed=0
    )
    bandit.update_from(log)
    return bandit, log


def regression(log, among):
    """The mean and the deviation of each arm's average value, by the normal equations."""

    def terms(rows):
        return np.column_stack([rows["x"], rows["x"] ** 2, rows["r"] == "near", rows["r"] == "far"])

    found, average = [], terms(among).mean(axis=0)
    for _, rows in log.groupby("arm"):
        solved = np.linalg.solve(np.eye(4) + terms(rows).T @ terms(rows), average)
        found.append([solved @ terms(rows).T @ rows["reward"], np.sqrt(solved @ average)])
    return np.transpose(found)


def assert_averages(table, log, among):
    mean, sd = regression(log, among)
    np.testing.assert_array_less(abs(table["mean"] - mean), 0.15 * sd)
    np.testing.assert_allclose((table["eti89_ub"] - table["eti89_lb"]) / 3.196, sd, rtol=0.1)


def test_a_look_is_about_the_logs_own_contexts_or_a_table(curved):
    bandit, log = curved
    assert_averages(bandit.summary(), log, log)
    assert (bandit.verdict().arm, bandit.verdict(context={"x": 0.7, "r": "near"}).arm) == ("B", "A")
    assert bandit.diagnose().entropy == bandit.entropy()
    for n in 3, 1000:
        assert_averages(bandit.summary(log[:n]), log, log[:n])
    assert_averages(
        bandit.summary({"x": [1.0, 4.0], "r": "far"}), log, pd.DataFrame({"x": [1, 4], "r": "far"})
    )
    with pytest.raises(bb.DataError, match="empty"):
        bandit.summary(log[:0])


def test_each_segment_has_its_own_population(curved):
    bandit, log = curved
    table = bandit.summary(by="r")
    for region, rows in log.groupby("r"):
        assert_averages(table.loc[region], log, rows)
        assert table.loc[region, "pulls"].sum() == len(rows)
