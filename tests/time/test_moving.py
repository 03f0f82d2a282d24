"""Moving parameters, against closed forms, quadrature and nutpie."""

import os
import pickle
import subprocess
import sys

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, build, draws_of, simulate
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.inference.moving import smoothing

pytestmark = pytest.mark.filterwarnings("ignore:No safe default transform")


def counts(n, **wins):
    rows = [(arm, won, n, day) for arm, own in wins.items() for day, won in enumerate(own)]
    return pd.DataFrame(rows, columns=["arm", "reward", "n", "day"])


def having_seen(model, table, **settings):
    bandit = bb.Bandit(model, random_seed=0, **settings)
    bandit.update_from(table, time="day", trials="n" if "n" in table else None)
    return bandit


def walk(step=lambda: 0.2, arms=2):
    def body():
        logit = pm.Normal("logit", -2, 1, **ARM)
        pm.Normal("next_logit", logit, step(), **ARM)
        pm.Bernoulli("reward", logit_p=logit, **ARM)

    return build(body, arms)


def learnt_walk(arms=2):
    return walk(lambda: pm.HalfNormal("step", 0.3), arms)


def change_points(hazard=0.02):
    def body():
        p = pm.Beta("p", 1, 1, **ARM)
        parts = [pm.DiracDelta.dist(p), pm.Beta.dist(1, 1, shape=2)]
        pm.Mixture("next_p", [1 - hazard, hazard], parts, **ARM)
        pm.Bernoulli("reward", p, **ARM)

    return build(body, 2)


CROSSING = counts(200, A=[30, 28, 25, 24, 20, 17], B=[15, 16, 19, 18, 21, 22])
FALLING = counts(20, A=[12, 13, 11, 12, 14, 12, 6], B=[9, 10, 9, 8, 10, 9, 9])


def assert_chance(bandit, expected):
    chances = bandit.prob_best()
    # Known answers have three digits, and a grid's cells widen a posterior by about 1%.
    assert abs(chances.values[0] - expected) < 4.5 * chances.attrs["standard_error"] + 0.002


@pytest.mark.parametrize("order", [1, -1])
def test_a_gaussian_walk_is_exact_in_either_order(order):
    bandit = bb.Bandit(bb.models.drifting_gaussian(["A", "B"], step=0.5))
    for arm, reward, time in [("A", 2, 0), ("B", 1, 3)][::order]:
        bandit.update(arm, reward, time=time)
    assert bandit.inference == "conjugate"
    np.testing.assert_allclose(bandit.summary()["mean"], [1, 7 / 11])
    expected = stats.norm.cdf(4 / 11 / np.sqrt(1.25 + 7 / 11))
    assert bandit.prob_best().values[0] == pytest.approx(expected, abs=1e-3)


def trend():
    level, slope = pm.Normal("level", 1, 2, **ARM), pm.Normal("slope", 0, 0.3, **ARM)
    pm.Deterministic("next_level", level + slope, **ARM)
    pm.Normal("next_slope", 0.9 * slope, 0.1, **ARM)
    pm.Normal("reward", level, 0.5, **ARM)


def shared_level():
    level = pm.Normal("level", 3, 2)
    pm.Normal("next_level", level + 0.1, 0.4)
    pm.Normal("reward", level + pm.Normal("effect", 0, 1, **ARM), 0.5, **ARM)


def shared_home():
    home = pm.Normal("home", 1, 1)
    mean = pm.Normal("mean", home, 0.5, **ARM)
    pm.Normal("next_mean", home + 0.8 * (mean - home), 0.3, **ARM)
    pm.Normal("reward", mean, 0.5, **ARM)


def correlated():
    mean = pm.Normal("mean", 0, 1, **ARM)
    pm.MvNormal("next_mean", mean[::-1], 0.1 * np.eye(12) + 0.05, **ARM)
    pm.Normal("reward", mean, 0.5, **ARM)


def textbook_parts(body, k):
    """The prior's mean and covariance, the step's offset, slope and covariance, and the design."""
    eye, none, ones = np.eye(k), np.zeros((k, k)), np.ones((k, 1))
    if body is trend:
        slope = np.block([[eye, eye], [none, 0.9 * eye]])
        prior = np.repeat([1.0, 0], k), np.diag(np.repeat([4, 0.09], k))
        return *prior, 0, slope, np.diag(np.repeat([0, 0.01], k)), np.hstack([eye, none])
    if body is shared_level:
        first = np.eye(k + 1)[0]
        prior = 3 * first, np.diag(1 + 3 * first)
        return *prior, 0.1 * first, np.eye(k + 1), 0.16 * np.diag(first), np.hstack([ones, eye])
    if body is shared_home:
        own = np.diag(np.r_[0, np.ones(k)])
        slope = np.block([[np.ones((1, 1)), 0 * ones.T], [0.2 * ones, 0.8 * eye]])
        return np.ones(k + 1), 1 + 0.25 * own, 0, slope, 0.09 * own, np.hstack([0 * ones, eye])
    return np.zeros(k), eye, 0, eye[::-1], 0.1 * eye + 0.05, eye


@pytest.mark.parametrize("body", [trend, shared_level, shared_home, correlated])
def test_linear_gaussian_models_agree_with_the_textbook_kalman_filter(body):
    rng, k = np.random.default_rng(0), 12
    table = pd.DataFrame({"arm": rng.integers(k, size=25), "reward": rng.normal(1, 1, 25)})
    bandit = having_seen(
        build(body, range(k)), table := table.assign(day=rng.integers(40, size=25))
    )
    mean, cov, offset, slope, noise, design = textbook_parts(body, k)
    evidence, days = 0.0, range(table["day"].min(), table["day"].max() + 1)
    for day in days:
        if day > days[0]:
            mean, cov = offset + slope @ mean, slope @ cov @ slope.T + noise
        for row in table[table["day"] == day].itertuples():
            d = design[row.arm]
            variance = d @ cov @ d + 0.25
            evidence += stats.norm.logpdf(row.reward, d @ mean, np.sqrt(variance))
            gain = cov @ d / variance
            mean, cov = mean + gain * (row.reward - d @ mean), cov - np.outer(gain, d @ cov)
    summary, sd = bandit.summary(), np.sqrt(np.diag(design @ cov @ design.T))
    assert bandit.inference == "conjugate"
    np.testing.assert_allclose(summary["mean"], design @ mean, atol=1e-9)
    np.testing.assert_allclose(summary["eti89_ub"] - summary["mean"], special.ndtri(0.945) * sd)
    assert bandit.view().refit.log_evidence == pytest.approx(evidence)


def test_a_gap_of_a_million_periods_is_crossed_or_refused():
    exact, gridded = bb.Bandit(bb.models.drifting_gaussian(2)), having_seen(walk(), CROSSING)
    exact.advance(0)
    exact.advance(10**6)
    assert exact.summary()["eti89_ub"].iloc[0] == pytest.approx(1.598193 * np.sqrt(1 + 10**4))
    with pytest.raises(bb.DataError, match="gap of 999,995 periods"):
        gridded.update("A", 1, time=10**6)
    assert gridded.history["time"].max() == 5
    assert_chance(gridded, 0.351)


def test_a_logit_walk_goes_on_a_grid():
    bandit = having_seen(walk(), CROSSING)
    assert (bandit.inference, bandit.view().live.method) == ("quadrature", "")
    assert_chance(bandit, 0.351)
    assert bandit.diagnose().ok


@pytest.mark.parametrize("inference", ["quadrature", "mcmc"])
def test_change_points(inference):
    bandit = having_seen(change_points(), FALLING, inference=inference)
    assert_chance(bandit, 0.829)
    np.testing.assert_allclose(bandit.summary()["mean"], [0.530, 0.458], atol=0.008)


def test_looks_by_filters_keep_the_two_humps_of_a_change_point():
    """One look's error would hide a bias of 0.04."""
    bandit = having_seen(change_points(), FALLING, inference="mcmc")
    chances = bandit.prob_best(tolerance=0.003)
    assert abs(chances.values[0] - 0.829) < 4.5 * chances.attrs["standard_error"]


def test_the_evidence_of_rare_change_points_is_a_sum_over_runs():
    wins, n, hazard = [5000, 5080, 5400, 5390], 10_000, 1e-4
    bandit = having_seen(change_points(hazard), counts(n, A=wins))

    def since(start, end):
        won, lost = sum(wins[start:end]), (end - start) * n - sum(wins[start:end])
        return special.betaln(1 + won, 1 + lost) + (end - start - 1) * np.log1p(-hazard)

    totals = [since(0, 1)]
    for end in range(2, len(wins) + 1):
        ways = [totals[start - 1] + np.log(hazard) + since(start, end) for start in range(1, end)]
        totals.append(special.logsumexp([since(0, end), *ways]))
    assert not bandit.view().live.method
    assert bandit.view().refit.log_evidence == pytest.approx(totals[-1], abs=0.01)


def test_a_hidden_markov_chain_is_exact():
    moves, rates = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([1.0, 4.0])

    def body():
        regime = pm.Categorical("regime", [0.5, 0.5], **ARM)
        pm.Categorical("next_regime", pt.as_tensor(moves)[regime], **ARM)
        pm.Poisson("reward", pt.as_tensor(rates)[regime], **ARM)

    bandit, belief = bb.Bandit(build(body, 2), random_seed=0), np.array([0.5, 0.5])
    for reward in 0, 5, 2:
        bandit.update("A", reward)
        belief = belief * stats.poisson.pmf(reward, rates)
        belief = belief / belief.sum() @ moves
    assert bandit.inference == "quadrature"
    assert_mean(draws_of(bandit.posterior(), "regime")[:, 0], belief[1])


def test_particles_take_over_where_a_grid_would_be_too_fine(monkeypatch):
    monkeypatch.setattr(smoothing, "_MOST_STEPS", 0)
    bandit = having_seen(walk(), counts(10**8, A=[10**7, 11 * 10**6], B=[10**7, 11_004_000]))
    assert "particle" in bandit.view().live.method
    assert_chance(bandit, stats.norm.cdf(-4e-5 / np.sqrt(2 * 0.11 * 0.89 / 1e8)))


@pytest.mark.parametrize("by", [pytest.param("nuts", marks=pytest.mark.slow), "particles"])
def test_an_unknown_step_is_learnt(by, monkeypatch):
    if by == "particles":
        monkeypatch.setattr(smoothing, "_MOST_STEPS", 0)
    bandit = having_seen(learnt_walk(), CROSSING)
    assert_chance(bandit, 0.606)
    assert_mean(draws_of(bandit.posterior(), "step"), 0.128, effective=1000)


def test_a_look_owes_nothing_to_earlier_looks(monkeypatch):
    monkeypatch.setattr(smoothing, "_MOST_STEPS", 0)
    watched, left = (bb.Bandit(learnt_walk(), random_seed=0) for _ in range(2))
    for _, rows in CROSSING.groupby(["day", "arm"]):
        for bandit in watched, left:
            bandit.update_from(rows, trials="n", time="day")
        watched.prob_best()
    left = pickle.loads(pickle.dumps(left))
    assert watched.prob_best().equals(left.prob_best())
    assert [watched.choose() for _ in range(20)] == [left.choose() for _ in range(20)]


def test_a_fixed_parameter_keeps_its_spread_over_hundreds_of_periods():
    rng, n = np.random.default_rng(0), 400
    rewards = rng.normal(0, 0.3, n).cumsum()[:, None] + rng.normal([0, 0.1], 1, (n, 2))
    table = pd.DataFrame(
        {"arm": [0, 1] * n, "reward": rewards.ravel(), "day": np.arange(2 * n) // 2}
    )

    def body():
        level = pm.Normal("level", 0, 1)
        pm.Normal("next_level", level, 0.3)
        pm.Normal("reward", level + pm.Normal("effect", 0, 1) * np.array([0, 1]), 1, **ARM)

    exact, filtered = (
        having_seen(build(body, [0, 1]), table, inference=i) for i in ("auto", "mcmc")
    )
    right = draws_of(exact.posterior(), "effect")
    live = np.array([filtered.draw()["effect"] for _ in range(500)])
    assert len(set(live)) > 350
    # Some 300 resamplings of 2,000 particles each move the mean by 0.02 of a deviation.
    assert abs(live.mean() - right.mean()) < 4.5 * 0.3 * right.std()
    assert 0.6 < live.std() / right.std() < 1.4


@pytest.mark.slow
def test_two_moving_parameters_and_an_unknown_step_agree_with_nutpie():
    def body():
        level, own = pm.Normal("level", 1, 1), pm.Normal("own", 0, 0.3, **ARM)
        pm.StudentT("next_level", 5, mu=level, sigma=pm.HalfNormal("step", 0.3))
        pm.Normal("next_own", 0.9 * own, 0.05, **ARM)
        pm.Poisson("reward", pm.math.exp(level + own), **ARM)

    rng, days = np.random.default_rng(0), 12
    sums = rng.poisson(
        30 * np.exp(1 + rng.normal(0, 0.15, (days, 1)).cumsum(axis=0) + [0, 0.02, 0])
    )
    bandit = having_seen(build(body), counts(30, **dict(zip("ABC", sums.T, strict=True))))
    with pm.Model() as by_hand:
        steps = pm.HalfNormal("step", 0.3) * pm.StudentT("t", 5, shape=days - 1)
        level = pm.Normal("level", 1, 1) + pt.concatenate([[0], steps.cumsum()])
        lags = np.subtract.outer(np.arange(days), np.arange(days))
        own = np.tril(0.9**lags) * np.r_[0.3, [0.05] * (days - 1)] @ pm.Normal("z", shape=(days, 3))
        pm.Poisson("y", 30 * (rates := pt.exp(level[:, None] + own)), observed=sums)
        pm.Deterministic("expected_reward", rates[-1])
    options = {"seed": 0, "chains": 2, "cores": 1, "draws": 4000, "progress_bar": False}
    right, exported = (
        nutpie.sample(nutpie.compile_pymc_model(model), **options)
        for model in (by_hand, bandit.to_pymc())
    )
    assert exported.posterior["own"].dims[2:] == ("period", "arm")
    for tree in bandit.posterior(), exported:
        for name in "step", "expected_reward":
            assert_mean(draws_of(tree, name), draws_of(right, name).mean(axis=0), effective=500)
    assert bandit.diagnose().ok


def test_contexts_slates_and_assignments_are_about_the_present():
    def body():
        weights = pm.Normal("w", 0, 1, dims=("arm", "feature"))
        pm.Normal("next_w", 0.5 * weights, 0.1, dims=("arm", "feature"))
        pm.Normal("reward", weights @ pm.Data("x", np.zeros(2), dims="feature"), 0.1, **ARM)

    bandit, x = (
        bb.Bandit(build(body, feature=["a", "b"]), context=["x"], random_seed=0),
        {"x": [1, 0]},
    )
    for arm, reward in zip("ABC", [-3, 3, 0], strict=True):
        bandit.update(arm, reward, x, time=0)
    assert bandit.choose(x, slate=2) == ["B", "C"]
    bandit.advance(100)
    np.testing.assert_allclose(bandit.assign(5, x)["propensity"], 1 / 3, atol=1e-3)


def test_a_step_may_leave_the_first_range_where_a_round_allows():
    def body(likelihood):
        p = pm.Uniform("p", 0, 1, **ARM)
        pm.Normal("next_p", p, 0.5, **ARM)
        likelihood("reward", p, **ARM)

    bandit = bb.Bandit(build(lambda: body(pm.Normal)), random_seed=0)
    bandit.advance(0)
    bandit.update("A", 3.0, time=100)
    variance = 25 + 1 / 12
    expected = 0.5 + 2.5 * variance / (variance + 1)
    assert_mean([bandit.draw()["p"][0] for _ in range(300)], expected, effective=200)
    with pytest.raises(bb.ModelError, match="'next_p' can pass 0"):
        bb.Bandit(build(lambda: body(pm.Bernoulli)))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x, y: pm.Normal("next_men", x, 1, **ARM), r"no parameter.*\['mean'\]"),
        (lambda x, y: pm.Normal("next_reward", x, 1, **ARM), "no parameter"),
        (lambda x, y: pm.Normal("next_mean", x.sum(), 1), "shape"),
        (lambda x, y: pm.Normal("next_mean", x, 1, dims="other"), "dims"),
        (lambda x, y: pm.Normal("next_mean", y, 1, **ARM), "depends on the outcome 'reward'"),
        (lambda x, y: pm.Poisson("next_mean", pt.exp(x), **ARM), "discrete"),
        (lambda x, y: pm.Potential("p", pm.Normal("next_mean", x, **ARM).sum()), "Potential"),
        (lambda x, y: pm.Flat("next_mean", **ARM), "improper"),
        (lambda x, y: pm.Normal("z", pm.Normal("next_mean", x, 1, **ARM)), "depend on a step"),
    ],
)
def test_a_malformed_step_is_told_what_is_wrong(step, cause):
    def body():
        mean = pm.Normal("mean", **ARM)
        step(mean, pm.Normal("reward", mean, **ARM))

    with pytest.raises(bb.ModelError, match=cause):
        bb.Bandit(build(body, other=range(3)))


def test_a_parameter_that_is_only_named_like_a_step_stands_still():
    model = build(lambda: pm.Normal("reward", pm.Normal("next_day_return", **ARM), **ARM))
    assert not bb.Bandit(model).view().problem.moves


def test_what_cannot_apply_says_why():
    model = bb.models.drifting_gaussian(3)
    assert bb.regret_bounds(model, 100)["reason"].str.contains("move").all()
    assert bb.prior_entropy(model) == pytest.approx(np.log(3))
    for settings in {"discount": 0.9}, {"inference": "laplace"}:
        with pytest.raises(bb.ModelError, match="mov"):
            bb.Bandit(model, **settings)


def test_regret_in_a_moving_world_is_the_known_one():
    world = bb.models.drifting_gaussian(3, step=np.sqrt(1 - 0.995**2), persistence=0.995)
    agents = {d: bb.Bandit(bb.models.gaussian(3), discount=d) for d in (0.95, 0.98, 1)}
    study = simulate({"true": world, **agents}, world, horizon=1000, replications=500)
    table = bb.studies.summarize(study)
    errors = np.hypot(table["se"], [0.5, 0.5, 0.6, 4])
    assert np.all(abs(table["regret"] - [171.2, 203.1, 175.5, 398]) < 4 * errors)
    assert study["regret_bound"].isnull().all()


@pytest.mark.parametrize(("batch", "delay"), [(1, 0), (4, 0), (3, 5)])
@pytest.mark.slow
def test_each_moving_agent_is_calibrated_in_its_own_world(batch, delay):
    world = bb.models.drifting_gaussian(2, step=0.5)
    agents = {
        name: bb.Bandit(world, inference=name) for name in ("conjugate", "quadrature", "mcmc")
    }
    study = simulate(
        agents, world, horizon=14, replications=150, batch=batch, delay=delay, record=True
    )
    assert (bb.theory.calibration(study, alpha=0.001)["verdict"] == "calibrated").all()
    assert np.ptp(study["true_value"].values, axis=1).max() == 0


@pytest.mark.slow
def test_two_weeks_of_sharp_data_pass_their_checks_and_choices_follow_nuts():
    model, days, arms = bb.models.drifting_rates(3), np.arange(14).repeat(3), np.tile(range(3), 14)
    n_flagged, gaps = 0, []
    for seed in range(12):
        rng, bandit = np.random.default_rng(seed), bb.Bandit(model, random_seed=seed)
        level = -3 + rng.normal(0, abs(rng.normal(0, 0.2)), 14).cumsum()
        wins = rng.binomial(3000, special.expit(level[days] + rng.normal(0, 0.03, 3)[arms]))
        log = {"arm": arms, "reward": wins, "n": 3000, "day": days}
        bandit.update_from(log, trials="n", time="day")
        n_flagged += not bandit.diagnose().ok
        chosen = np.bincount([bandit.choose() for _ in range(4000)], minlength=3) / 4000
        gaps.append(np.abs(chosen - bandit.prob_best().values).max())
    # At a rate of 3%, three of twelve are flagged once in 200 times.
    assert n_flagged < 3
    # A look has an error of 0.01, the choices' own fit as much again, and 4,000 draws 0.008.
    assert max(gaps) < 4 * np.sqrt(2 * 0.01**2 + 0.008**2)


@pytest.mark.slow
def test_an_arm_whose_step_is_zero_stands_still_in_a_look_by_nuts():
    def body():
        logit = pm.Normal("logit", -2, 1, **ARM)
        pm.Normal("next_logit", logit, pm.HalfNormal("step", 0.2) * np.array([0, 1]), **ARM)
        pm.Bernoulli("reward", logit_p=logit, **ARM)

    bandit = bb.Bandit(build(body, ["A", "B"]), random_seed=0)
    bandit.update_from(counts(300, A=[20, 30, 40, 50], B=[30] * 4), trials="n", time="day")
    tree, grid = bandit.posterior(), np.linspace(-4, 0, 2001)
    mass = stats.norm.pdf(grid, -2) * stats.binom.pmf(140, 1200, special.expit(grid))
    assert "n_steps" in tree["sample_stats"]
    assert_mean(draws_of(tree, "logit")[:, 0], mass @ grid / mass.sum(), effective=1000)


def shared_walk():
    level = pm.Normal("level", 0, 1)
    pm.Normal("next_level", level, pm.HalfNormal("step", 0.3))
    pm.Normal("reward", level + pm.Normal("effect", 0, pm.HalfNormal("tau", 0.5), **ARM), 1, **ARM)


def shared_walk_exactly(means, n):
    """From each day's means of ``n`` rounds: the mean and deviation of the last mean reward over
    the arms, and the mean of tau. Those two sizes each govern one part of the data."""
    (days, n_arms), sizes = means.shape, np.linspace(0, 2, 2001)[1:]
    gaps = means.mean(axis=0) - means.mean()
    variances = sizes**2 + 1 / (n * days)
    of_tau = stats.norm.pdf(sizes, 0, 0.5) * np.exp(-(gaps @ gaps) / variances / 2)
    of_tau /= variances ** ((n_arms - 1) / 2)
    # The start's own spread is far wider than the mean effect's, which is left out.
    level, variance, log_mass = 0, 1 - sizes**2, stats.norm.logpdf(sizes, 0, 0.3)
    for mean in means.mean(axis=1):
        total = (variance := variance + sizes**2) + 1 / (n * n_arms)
        log_mass += stats.norm.logpdf(mean, level, np.sqrt(total))
        level, variance = level + variance / total * (mean - level), variance / total / (n * n_arms)
    mass = special.softmax(log_mass)
    spread = np.sqrt(mass @ (variance + level**2) - (mass @ level) ** 2)
    return mass @ level, spread, of_tau @ sizes / of_tau.sum()


def filtered_draws(means, n, seed):
    """What choices draw from: the mean reward over the arms, and tau."""
    (days, n_arms), model = means.shape, build(shared_walk, means.shape[1])
    bandit = bb.Bandit(model, random_seed=seed)
    log = {"arm": [*bandit.arms] * days, "reward": n * means.ravel(), "n": n}
    bandit.update_from(log | {"day": np.arange(days).repeat(n_arms)}, trials="n", time="day")
    bandit.choose()
    view = bandit.view()
    drawn = view.problem.layout.named(view.live.draw_parameters(2000)[0])
    return drawn["level"] + drawn["effect"].mean(axis=1), drawn["tau"]


@pytest.mark.slow
def test_a_filter_keeps_the_funnel_of_arms_that_are_alike():
    rng = np.random.default_rng(0)
    means = rng.normal(0, 0.1, (20, 1)).cumsum(axis=0) + rng.normal(0, 30**-0.5, (20, 6))
    ratios = [filtered_draws(means, 30, seed)[1].mean() for seed in range(6)]
    ratios = np.array(ratios) / shared_walk_exactly(means, 30)[2]
    # A run's mean is off by about a quarter, from the noise of some sixty resamplings.
    assert abs(ratios.mean() - 1) < 4 * 0.25 / np.sqrt(len(ratios))


@pytest.mark.slow
@pytest.mark.parametrize("jump", [0.8, 2])
def test_choices_follow_a_jump_that_no_particle_foresaw(jump):
    rng = np.random.default_rng(0)
    means = rng.normal(0, 0.03, (30, 1)).cumsum(axis=0) + rng.normal(0, 50**-0.5, (30, 3))
    means[-1] += jump
    mean, spread, _ = shared_walk_exactly(means, 50)
    for seed in range(4):
        levels = filtered_draws(means, 50, seed)[0]
        # NUTS gives the particles some hundreds of effective draws.
        assert abs(levels.mean() - mean) < 4 * spread / np.sqrt(200)
        assert abs(levels.std() / spread - 1) < 4 / np.sqrt(2 * 200)


SEEDED_LOOK = """
import pymc as pm, bayesbandit as bb
with pm.Model(coords={"arm": range(4)}) as model:
    mean = pm.Normal("mean", dims="arm")
    pm.Normal("next_mean", mean, pm.HalfNormal("step", 0.3), dims="arm")
    pm.Normal("reward", mean, dims="arm")
bandit = bb.Bandit(model, random_seed=0)
log = {"arm": [0, 1, 2, 3] * 15, "reward": [0, 1, 2] * 20, "day": [*range(15)] * 4}
bandit.update_from(log, time="day")
print(bandit.posterior()["sample_stats"]["energy"].sum().item())
"""


@pytest.mark.slow
def test_a_seed_gives_the_same_draws_before_and_after_the_density_is_cached(tmp_path):
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    command = [sys.executable, "-c", SEEDED_LOOK]
    first, second = (subprocess.check_output(command, env=environment) for _ in range(2))
    assert float(first) == float(second)
