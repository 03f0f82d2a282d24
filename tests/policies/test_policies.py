"""Each policy against its formula, and all of them against one contract."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, both_paths, build, frequencies, log_of, simulate
from scipy import optimize, special, stats

import bayesbandit as bb
from bayesbandit.policies.sampling import _best_mixture, regret_and_information

POLICIES = [
    *(bb.Thompson(), bb.TopTwo(), bb.IDS(), bb.BayesUCB(), bb.EpsilonGreedy(), bb.Uniform()),
    *(bb.UCB(), bb.HoeffdingUCB(), bb.UCB1(), bb.KLUCB(), bb.MinimumShare(bb.Thompson(), 0.2)),
    bb.Gittins(100),
]
COUNTING = POLICIES[6:10]
MODEL = bb.models.beta_bernoulli(list("ABC"))
TOTALS = {"arm": list("ABC"), "reward": [6, 3, 1], "n": [10, 6, 4]}


def trained(policy, inference="auto", model=MODEL):
    bandit = bb.Bandit(model, policy, inference=inference, random_seed=0)
    bandit.update_from(TOTALS, trials="n")
    return bandit


def scores(bandit):
    return bandit._agent.rule.scores(bandit._learner.situation)[0]


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_identical_arms_are_chosen_equally(policy, inference):
    # One bandit's sample may favour an arm by chance, so each choice comes from a new one.
    study = bb.simulate(
        bb.Bandit(MODEL, policy, inference=inference),
        MODEL,
        horizon=1,
        replications=300,
        random_seed=0,
        progressbar=False,
    )
    assert stats.chisquare(study["pulls"].sum("replication").squeeze()).pvalue > 1e-4


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_two_of_three_equal_arms_available(policy):
    bandit = bb.Bandit(MODEL, policy, random_seed=0)
    for shares in (
        frequencies(bandit, 2000, available=["A", "B"]),
        bandit.traffic_split(available=["A", "B"]),
    ):
        np.testing.assert_allclose(shares, [0.5, 0.5, 0], atol=4.5 * 0.5 / np.sqrt(2000))
        assert shares[2] == 0
    assert bandit.choose(available=["C"]) == "C"


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_choices_and_assignments_follow_the_reported_split(policy, inference):
    bandit = trained(policy, inference)
    split, assigned = bandit.traffic_split().to_series(), bandit.assign(20_000)
    np.testing.assert_array_equal(assigned["propensity"], split[assigned["arm"]])
    shares = assigned["arm"].value_counts(normalize=True).reindex(split.index, fill_value=0)
    np.testing.assert_allclose(shares, split, atol=4.5 * 0.5 / np.sqrt(20_000))
    if inference == "conjugate" or policy == bb.Thompson():
        np.testing.assert_allclose(frequencies(bandit, 2000), split, atol=4.5 * 0.5 / np.sqrt(2000))


def kl_limit(mean, budget):
    def excess(q):
        return special.rel_entr(mean, q) + special.rel_entr(1 - mean, 1 - q) - budget

    return optimize.brentq(excess, mean, 1 - 1e-15)


def test_indices_match_their_formulas():
    n, t = np.array(TOTALS["n"]), 21
    m = TOTALS["reward"] / n
    expected = {
        bb.UCB(0.1): m + 0.5 * np.sqrt(2 * np.log(4 * 3 * n**2 / 0.1) / n),
        bb.HoeffdingUCB(0.1, sigma=1): m + np.sqrt(4 * np.log(t / 0.1) / n),
        bb.UCB1(): m + np.sqrt(2 * np.log(t) / n),
        bb.KLUCB(): [kl_limit(*pair) for pair in zip(m, np.log(t) / n, strict=True)],
        bb.BayesUCB(): stats.beta.ppf(1 - 1 / t, 1 + m * n, 1 + n - m * n),
    }
    for policy, indices in expected.items():
        np.testing.assert_allclose(scores(trained(policy)), indices, rtol=1e-8)


def test_an_idle_arm_does_not_go_stale():
    bandit = bb.Bandit(MODEL, bb.BayesUCB())
    bandit.update("A", 0, repeats=99)
    assert scores(bandit)[1] == pytest.approx(0.99)


@pytest.mark.parametrize("policy", COUNTING, ids=repr)
def test_counting_policies_try_each_arm_first_and_run_no_mcmc(policy):
    bandit = bb.Bandit(bb.models.hierarchical(5), policy, random_seed=0)
    for _ in range(5):
        bandit.update(bandit.choose(), 1)
    assert sorted(bandit.history["arm"]) == list(range(5))
    assert bandit._learner.posterior is None


def test_top_two_matches_its_formula():
    bandit = trained(bb.TopTwo(0.3))
    p = bandit.prob_best().values
    odds = p / (1 - p)
    np.testing.assert_allclose(bandit.traffic_split(), p * (0.3 + 0.7 * (odds.sum() - odds)))


def test_top_two_challenges_a_certain_leader_with_the_runner_up():
    bandit = bb.Bandit(MODEL, bb.TopTwo(), random_seed=0)
    bandit.update_from({"arm": list("ABC"), "reward": [1e3, 9e3, 5e3], "n": [1e4] * 3}, trials="n")
    np.testing.assert_allclose(bandit.traffic_split(), [0, 0.5, 0.5], atol=1e-9)


def test_epsilon_greedy_follows_the_posterior_mean():
    # C has the highest mean, but A has the highest average, median and upper quantiles.
    model = bb.models.beta_bernoulli(list("ABC"), [1, 1, 585], [1, 1, 411])
    bandit = trained(bb.EpsilonGreedy(0.3), model=model)
    np.testing.assert_allclose(bandit.traffic_split(), [0.1, 0.1, 0.8])


@pytest.mark.parametrize("policy", [bb.Thompson(), bb.EpsilonGreedy(0.6)], ids=repr)
def test_many_choices_follow_the_split_closely(policy):
    bandit = trained(policy)
    study = simulate(bandit, MODEL, horizon=1, replications=20_000)
    assert_mean(study["pulls"][0, 0], bandit.traffic_split().values)


def test_ids_finds_the_least_ratio():
    # Where information comes at a price, the best is often a mixture.
    regret, information = np.sort(np.random.default_rng(0).random((2, 100, 5)) ** 3)
    found = np.zeros_like(regret)
    _best_mixture(regret, information, np.arange(5), regret > -1, np.zeros(100, dtype=int), found)
    assert (found.max(axis=1) < 0.99).sum() > 10
    q, pure = np.linspace(0, 1, 1001)[:, None, None, None], np.eye(5)
    rivals = (q * pure[:, None] + (1 - q) * pure).reshape(-1, 5)
    least = ((rivals @ regret.T) ** 2 / (rivals @ information.T)).min(axis=0)
    assert np.all(np.vecdot(found, regret) ** 2 / np.vecdot(found, information) < least * 1.000001)


def test_ids_measures_regret_and_information():
    means, deviations = np.array([0.5, 0]), np.array([1, 2])
    values = np.random.default_rng(0).normal(means, deviations, (50, 10_000, 2))
    is_best = 1.0 * (values == values.max(axis=2, keepdims=True))
    regret, information = regret_and_information(values, is_best)
    gap = stats.norm(0.5, np.sqrt(5))
    assert_mean(regret, [gap.expect(abs, ub=0), gap.expect(lb=0)])
    # Each arm's covariance with "A is best", squared, over that event's variance.
    assert_mean(information, (deviations**2 * gap.pdf(0)) ** 2 / (gap.cdf(0) * gap.sf(0)))


def test_ids_shares_arms_that_are_always_equal():
    model = build(lambda: pm.Normal("reward", pm.Normal("mean") + np.zeros(3), **ARM))
    study = simulate(bb.Bandit(model, bb.IDS()), model, horizon=1, replications=200)
    assert stats.chisquare(study["pulls"].sum("replication").squeeze()).pvalue > 1e-4


def hinted():
    """A or B is best, and only on the poor arm C does a second outcome tell which."""
    which = pm.Bernoulli("which", 0.5)
    rates = pt.as_tensor([[0.6, 0.4, 0.1], [0.4, 0.6, 0.1]])[which]
    pm.Bernoulli("reward", rates, **ARM)
    pm.Bernoulli("hint", pt.as_tensor([[0.5, 0.5, 0.01], [0.5, 0.5, 0.99]])[which], **ARM)
    pm.Deterministic("expected_reward", rates, **ARM)


@pytest.mark.slow
def test_ids_pays_for_what_a_second_outcome_tells():
    model, options = build(hinted), {"outcomes": ["reward", "hint"]}
    bandit = bb.Bandit(model, bb.IDS(), random_seed=0, **options)
    own, told = np.log(2) - stats.bernoulli.entropy([0.6, 0.99])
    _, information = zip(
        *(bandit._learner.situation.values_and_information() for _ in range(20)), strict=True
    )
    # The draws' own balance of the hypotheses lowers it by one part in 512.
    np.testing.assert_allclose(np.vstack(information).mean(axis=0), [own, own, told], rtol=0.05)
    share = 0.1 / 0.4 - 2 * own / (told - own)
    assert bandit.traffic_split()[2] == pytest.approx(share, abs=0.02)
    study = simulate(bandit, model, horizon=1, replications=1000, **options)
    assert_mean(study["pulls"].sel(arm="C").squeeze(), share)


def test_minimum_share_lifts_the_control_and_scales_the_rest():
    p = trained(bb.Thompson()).prob_best().values
    split = trained(bb.MinimumShare(bb.Thompson(), {"C": 0.25})).traffic_split()
    np.testing.assert_allclose(split, [*0.75 * p[:2] / p[:2].sum(), 0.25])


@pytest.mark.parametrize(
    "policy", [*COUNTING, bb.Thompson(), bb.BayesUCB(), bb.Gittins(10_000)], ids=repr
)
def test_policies_maximise_profit_not_purchases(policy):
    def body():
        p = pm.Beta("p", 1, 1, **ARM)
        pm.Bernoulli("reward", p, **ARM)
        pm.Deterministic("expected_reward", np.array([1, 10]) * p, **ARM)

    bandit = bb.Bandit(build(body, 2), policy, random_seed=0)
    bandit.update_from({"arm": ["A", "B"], "reward": [900, 300], "n": [1000, 1000]}, trials="n")
    assert bandit.choose() == "B"


def capped():
    mean = pm.Normal("mean", **ARM)
    pm.Normal("reward", mean, **ARM)
    pm.Deterministic("expected_reward", pm.math.minimum(mean, 6), **ARM)


@pytest.mark.parametrize(
    ("model", "policy", "reason"),
    [
        (bb.models.gaussian(2), bb.UCB1(), "unbounded"),
        (bb.models.gamma_poisson(2), bb.KLUCB(), "unbounded"),
        (bb.models.student_t(2), bb.UCB(), "noise scale"),
        (bb.models.logistic(2), bb.HoeffdingUCB(), "context"),
        (build(capped), bb.UCB(), "known multiple"),
        (bb.models.gamma_poisson(2), bb.Gittins(9), "independent Beta arms"),
        (bb.models.beta_geometric(2), bb.Gittins(9), "independent Beta arms"),
        (bb.models.hierarchical_gaussian(2, spread=1.0), bb.Gittins(9), "independent"),
        (bb.models.logistic(2), bb.Gittins(9), "no context"),
        (bb.models.drifting_gaussian(2), bb.Gittins(9), "no moving parameter"),
        (build(capped), bb.Gittins(9), "affine"),
        (MODEL, bb.MinimumShare(bb.Thompson(), 0.4), "add up to 1.2"),
        (MODEL, bb.MinimumShare(bb.Thompson(), {"Z": 0.1}), "Unknown arm"),
    ],
)
def test_unsuitable_policy_is_refused(model, policy, reason):
    with pytest.raises(ValueError, match=reason):
        bb.Bandit(model, policy, context=["x"] if "x" in model.named_vars else None)


class Softmax(bb.Policy):
    def probabilities(self, now):
        return special.softmax(5 * now.mean(), axis=1)


def test_own_policy_serves_a_bandit_and_a_study():
    expected = special.softmax(5 * np.array([7 / 12, 4 / 8, 2 / 6]))
    bandit = trained(Softmax())
    np.testing.assert_allclose(bandit.traffic_split(), expected)
    study = bb.simulate(
        bandit, MODEL, horizon=1, replications=4000, random_seed=0, progressbar=False
    )
    np.testing.assert_allclose(study["pulls"].mean("replication").squeeze(), expected, atol=0.036)
    assert bandit.history["repeats"].sum() == 20


def test_own_policy_with_bad_probabilities_is_named():
    class Broken(bb.Policy):
        def probabilities(self, now):
            return now.mean()

    bandit = bb.Bandit(MODEL, Broken())
    bandit.update_from(log_of(A=[1]))
    with pytest.raises(ValueError, match=r"Broken\(\).probabilities must"):
        bandit.choose()


@pytest.mark.parametrize("inference", both_paths)
def test_the_mean_of_several_draws_is_a_draw_from_a_narrower_posterior(inference, tmp_path):
    model = bb.models.gaussian(["A", "B"], mu=[0.5, 0])
    bandit = bb.Bandit(model, bb.Thompson(draws=4), inference=inference, random_seed=0)
    expected = stats.norm.cdf(0.5 / np.sqrt(2 / 4))
    assert bandit.traffic_split()[0] == pytest.approx(expected, abs=0.025)
    assert frequencies(bandit, 4000)[0] == pytest.approx(expected, abs=0.04)
    bandit.save(tmp_path / "bandit.nc")
    assert repr(bb.load(tmp_path / "bandit.nc", model).policy) == "Thompson(draws=4)"


def test_ties_are_broken_evenly_among_the_available_arms():
    problem, n = bb.Bandit(bb.models.gaussian(5)).view().problem, 30_000
    now = bb.policies.Situation(problem, None, None, np.random.default_rng(0))
    now.set(np.empty((1, 0)), np.array([True, False, True, True, True]))
    counts = np.bincount(now.best(np.tile([1.0, 1.0, 0.0, 1.0, 1.0], (n, 1))), minlength=5)
    assert not counts[[1, 2]].any()
    assert np.allclose(counts[[0, 3, 4]] / n, 1 / 3, atol=4 * np.sqrt(2 / 9 / n))


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("available", [[True, True, True], [False, True, True]])
def test_expected_loss_matches_quadrature(inference, available):
    now = trained(bb.Thompson(), inference)._learner.situation
    now.set(np.empty((1, 0)), available := np.array(available))
    grid = np.linspace(0, 1, 20_001)[:, None]
    cdf = stats.beta.cdf(grid, [7, 4, 2], [5, 4, 4])[:, available]
    exact = (cdf - cdf.prod(axis=1, keepdims=True)).mean(axis=0)
    losses = np.vstack([now.expected_loss() for _ in range(20)])
    assert np.isinf(losses[:, ~available]).all()
    error = 2e-4 if inference == "conjugate" else 4 * 0.2 / np.sqrt(1000)
    np.testing.assert_allclose(losses[:, available].mean(axis=0), exact, atol=error)
