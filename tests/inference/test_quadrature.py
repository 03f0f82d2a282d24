"""The quadrature engine, against closed forms and brute force."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, build
from scipy import special, stats
from test_hard_posteriors import CASES

import bayesbandit as bb
from bayesbandit.inference import grid
from bayesbandit.inference.engines import choose_engine
from bayesbandit.inference.posterior import Posterior
from bayesbandit.inference.state import packed, unpacked
from bayesbandit.model.problem import read_model
from bayesbandit.schema.rows import Rows

GRID_ERROR = 0.001
"""In a CDF. It is half of what P(best) may be off by."""

EVIDENCE_ERROR = 0.005


class Ladder(np.random.Generator):
    """Evenly spaced levels in place of random ones, so that draws have no Monte Carlo error."""

    def random(self, size):
        return np.broadcast_to((np.arange(size[-1]) + 0.5) / size[-1], size).copy()


def prior_of(body, replications=1, donates=False):
    engine = choose_engine(read_model(build(body, 2)), "quadrature")
    return Posterior.prior(engine, replications, Ladder(np.random.PCG64(0)), donates)


def rows_of(rewards, weight=1.0):
    """For the first arm, shaped (replication, row)."""
    rewards = np.atleast_2d(np.asarray(rewards, dtype=float))
    shape = rewards.shape
    return Rows(
        np.zeros(shape, int), rewards[..., None], np.empty((*shape, 0)), np.ones(shape) * weight
    )


def assert_follows(posterior, cdf, replication=0):
    draws = posterior.draw_parameters(20_000)[replication, :, 0]
    assert len(np.unique(draws)) == len(draws)
    assert stats.ks_1samp(draws, cdf).statistic < GRID_ERROR


def brute_force(x, log_density):
    mass = special.softmax(log_density)
    return lambda value: np.interp(value, x, mass.cumsum() - mass / 2)


def gaussian():
    pm.Normal("reward", pm.Normal("mean", 0, 1e4, **ARM), 1, **ARM)


def gaussian_given(total, count):
    precision = count + 1e-8
    return stats.norm(total / precision, precision**-0.5).cdf


def heavy_tailed():
    pm.StudentT("reward", nu=4, mu=pm.Normal("mean", 100, 50, **ARM), sigma=1, **ARM)


def unknown_top():
    pm.Uniform("reward", 0, pm.Pareto("top", 2, 1, **ARM), **ARM)


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (1, 0), (3, 9), (0, 1e6), (1e4, 99e4)])
def test_rates_and_their_evidence(wins, losses):
    posterior = prior_of(lambda: pm.Bernoulli("reward", pm.Beta("p", 0.5, 2, **ARM), **ARM))
    posterior.observe(rows := rows_of([1, 0], [wins, losses]))
    assert_follows(posterior, stats.beta(0.5 + wins, 2 + losses).cdf)
    exact = special.betaln(0.5 + wins, 2 + losses) - special.betaln(0.5, 2)
    found = posterior.engine.log_evidence(posterior.state, rows[0])
    assert found == pytest.approx(exact, abs=EVIDENCE_ERROR)


def test_a_prior_whose_draws_underflow():
    posterior = prior_of(lambda: pm.Poisson("reward", pm.Gamma("rate", 0.001, 0.001, **ARM), **ARM))
    posterior.observe(rows_of(0, 5))
    draws = posterior.draw_parameters(20_000)[0, :, 0]
    for point in 1e-200, 1e-20, 0.01:
        exact = stats.gamma.cdf(point, 0.001, scale=1 / 5.001)
        assert np.mean(draws < point) == pytest.approx(exact, abs=GRID_ERROR)


@pytest.mark.parametrize(("reward", "count"), [(0.3, 1), (-7.0, 1e8), (3e9, 1)])
def test_data_are_followed_however_far_and_narrow(reward, count):
    posterior = prior_of(gaussian)
    posterior.observe(rows_of(reward, count))
    assert_follows(posterior, gaussian_given(reward * count, count))


def test_replications_are_right_in_every_round_under_a_discount():
    posterior, rng = prior_of(gaussian, 3, donates=True), np.random.default_rng(0)
    totals, count = np.zeros(3), 0.0
    for period in range(40):
        rewards = rng.normal([0, 3 * period, -50 * (period > 20)])
        posterior.observe(rows_of(rewards[:, None]), 0.8)
        totals, count = 0.8 * totals + rewards, 0.8 * count + 1
        assert_follows(posterior, gaussian_given(totals[period % 3], count), period % 3)


def test_a_mode_comes_back_from_far_behind():
    posterior, x = prior_of(heavy_tailed), np.linspace(75, 115, 80_001)
    posterior.observe(rows_of(110, 1000))
    for _ in range(100):
        posterior.observe(rows_of(80, 10))
    log_likelihood = 1000 * stats.t.logpdf([[80], [110]], 4, x).sum(axis=0)
    assert_follows(posterior, brute_force(x, stats.norm.logpdf(x, 100, 50) + log_likelihood))


def test_a_rare_narrow_part_of_the_prior_is_kept():
    weights, centres, widths = np.array([1 - 1e-9, 1e-9]), np.array([0, 9]), np.array([1, 0.01])

    def body():
        mean = pm.NormalMixture("mean", w=weights, mu=centres, sigma=widths, **ARM)
        pm.Normal("reward", mean, 1, **ARM)

    posterior, x = prior_of(body), np.linspace(-3, 12, 150_001)
    posterior.observe(rows_of(9))
    prior = special.logsumexp(stats.norm.logpdf(x[:, None], centres, widths), axis=1, b=weights)
    assert_follows(posterior, brute_force(x, prior + stats.norm.logpdf(9, x)))


@pytest.mark.parametrize("width", [2, 5, 8, 20])
def test_a_periodic_likelihood_keeps_every_mode(width):
    def body():
        pm.Normal("reward", pt.sin(pm.Normal("phase", 0, width, **ARM)), 0.3, **ARM)

    posterior, x = prior_of(body), np.linspace(-6, 6, 200_001) * width
    for reward in (rewards := np.random.default_rng(0).normal(0.5, 0.3, 30)):
        posterior.observe(rows_of(reward))
    log_likelihood = stats.norm.logpdf(rewards.mean(), np.sin(x), 0.3 / np.sqrt(30))
    assert_follows(posterior, brute_force(x, stats.norm.logpdf(x, 0, width) + log_likelihood))


def test_a_wall_moves_with_the_data_and_back():
    posterior = prior_of(unknown_top)
    posterior.observe(rows_of([3, 2.5]))
    posterior.observe(rows_of(40, 1000))
    assert_follows(posterior, stats.pareto(1004, scale=40).cdf)
    assert posterior.amend(rows_of(40, 1000), rows_of(1))
    assert_follows(posterior, stats.pareto(5, scale=3).cdf)


def test_a_potential_is_a_wall():
    def body():
        mean = pm.Normal("mean", **ARM)
        pm.Potential("wall", pt.switch(mean > 0.5, 0, -np.inf))
        pm.Normal("reward", mean, 1, **ARM)

    posterior = prior_of(body)
    posterior.observe(rows_of(-2, 3))
    assert_follows(posterior, stats.truncnorm(4, np.inf, -1.5, 0.5).cdf)


@pytest.mark.parametrize("glitch", [2.0, 1e9])
def test_an_amended_row_leaves_no_trace(glitch):
    posterior = prior_of(gaussian)
    posterior.observe(rows_of([1, glitch]))
    assert posterior.amend(rows_of(glitch), rows_of(3), 0.5)
    assert_follows(posterior, gaussian_given(3.5, 1.5))


def test_a_state_is_a_value_that_can_be_stored():
    posterior = prior_of(gaussian)
    posterior.observe(rows_of(1))
    before = packed(state := posterior.state)
    posterior.observe(rows_of(5, 1e4), 0.5)
    posterior.amend(rows_of(5, 1e4), rows_of(2))
    np.testing.assert_equal(packed(state), before)
    posterior.state = unpacked(**before)
    posterior.observe(rows_of(3))
    assert_follows(posterior, gaussian_given(4, 2))


def test_an_impossible_reward_changes_nothing():
    def body():
        centre = pm.Normal("centre", **ARM)
        pm.Uniform("reward", centre - 0.5, centre + 0.5, **ARM)

    bandit = bb.Bandit(build(body, 2), random_seed=0)
    bandit.update_from({"arm": ["A", "A", "B"], "reward": [7, 7.99999, 7.5]})
    before = bandit.prob_best()
    with pytest.raises(bb.DataError, match=r"8\.1 for arm 'A' is impossible"):
        bandit.update("A", 8.1)
    assert len(bandit.history) == 3
    assert bandit.prob_best().equals(before)


def test_a_rare_hypothesis_has_its_evidence():
    def body():
        rate = pt.switch(pm.Bernoulli("h", 1e-6), 0.3, 0.7)
        pm.Bernoulli("reward", pt.stack([rate, 0.5]), **ARM)

    bandit = bb.Bandit(build(body, 2), random_seed=0)
    bandit.update("A", 1, repeats=36)
    bandit.update("A", 0, repeats=84)
    logs = 36 * np.log([0.7, 0.3]) + 84 * np.log([0.3, 0.7])
    assert bandit.inference == "quadrature"
    assert bandit.diagnose().log_evidence == pytest.approx(special.logsumexp(logs, b=[1, 1e-6]))


def test_contexts_and_a_saved_file(tmp_path):
    def body():
        pm.Normal("reward", pm.Normal("slope", **ARM) * pm.Data("x", 1.0), 1, **ARM)

    bandit = bb.Bandit(
        model := build(body, 2), context=["x"], inference="quadrature", random_seed=0
    )
    bandit.update_from({"arm": ["A", "B"], "reward": [1, 2], "x": [2.0, -1.0]})
    bandit.save(tmp_path / "state.nc")
    loaded = bb.load(tmp_path / "state.nc", model)
    choices = [bandit.choose({"x": -1.0}) for _ in range(2000)]
    assert [loaded.choose({"x": -1.0}) for _ in range(50)] == choices[:50]
    assert_mean(np.equal(choices, "B"), stats.norm.cdf(1.4 / np.sqrt(1 / 5 + 1 / 2)))


def test_the_past_is_seldom_read_again(monkeypatch):
    posterior, refined, lengths = prior_of(heavy_tailed), grid.refined, []

    def counted(nodes, target):
        lengths.append(len(target.tables[0]))
        return refined(nodes, target)

    monkeypatch.setattr(grid, "refined", counted)
    for reward in 90 + np.random.default_rng(0).standard_t(4, 3000):
        posterior.observe(rows_of(reward))
    assert 0 < sum(lengths) < 3 * 3000


DECLINED = {
    "inferred together": lambda: pm.Normal(
        "reward", pm.Cauchy("a", **ARM, alpha=0, beta=1), pm.HalfNormal("s"), **ARM
    ),
    "too many values": lambda: pm.Binomial("reward", pm.Poisson("n", 5, **ARM), 0.8, **ARM),
    "cannot hold": lambda: pm.Bernoulli("reward", logit_p=pm.StudentT("a", 0.03, **ARM), **ARM),
    "no trace": lambda: pm.Mixture(
        "reward",
        [0.9, 0.1],
        [pm.Normal.dist(pm.Normal("a", **ARM), 0.01), pm.Normal.dist(0, 9)],
        **ARM,
    ),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_no_grid_can_serve_is_left_to_the_samplers(reason):
    model = build(DECLINED[reason])
    assert bb.Bandit(model).inference == "mcmc"
    with pytest.raises(bb.ModelError, match=reason):
        bb.Bandit(model, inference="quadrature")


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=() if s in (0, 1, 34) else pytest.mark.slow) for s in range(40)]
)
def test_random_shifts_under_heavy_tails(seed):
    """In number 34, the flank of the later cluster masks the earlier one."""
    rng = np.random.default_rng(seed)
    nu, prior_nu, width = rng.choice([1.5, 4, 30]), rng.choice([1, 50]), 10 ** rng.uniform(-0.5, 3)

    def body():
        mean = pm.StudentT("mean", nu=prior_nu, mu=0, sigma=width, **ARM)
        pm.StudentT("reward", nu=nu, mu=mean, sigma=1, **ARM)

    posterior, x = prior_of(body), np.linspace(-150, 150, 150_001)
    log_likelihood, discount = np.zeros_like(x), rng.choice([1, 0.8])
    for level in rng.uniform(-60, 60, 3).repeat(6):
        reward, count = level + rng.normal(), rng.integers(5, 40)
        posterior.observe(rows_of(reward, count), discount)
        log_likelihood *= discount
        log_likelihood -= count * (nu + 1) / 2 * np.log1p((reward - x) ** 2 / nu)
        log_prior = -(prior_nu + 1) / 2 * np.log1p((x / width) ** 2 / prior_nu)
        assert_follows(posterior, brute_force(x, log_prior + log_likelihood))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [n for n in CASES if n not in ("funnel", "potential", "revenue", "unknown number of trials")],
)
def test_hard_posterior(name):
    case = CASES[name]
    bandit = bb.Bandit(build(case.body, len(case.prob_best)), random_seed=0)
    for arm, reward, repeats in case.updates:
        bandit.update(arm, reward, repeats=repeats)
    assert bandit.inference == "quadrature"
    np.testing.assert_allclose(bandit.prob_best(), case.prob_best, atol=4.5 * 0.004)
    assert not bandit.diagnose().sampler_problems


@pytest.mark.slow
def test_a_study_has_the_regret_of_the_closed_form():
    model = bb.models.gaussian(5)
    regrets = [
        bb.simulate(
            bb.Bandit(model, inference=inference),
            model,
            horizon=200,
            replications=1000,
            random_seed=0,
            progressbar=False,
        )["regret"].isel(t=-1)
        for inference in ("quadrature", "conjugate")
    ]
    assert_mean(np.ravel(regrets[0].values - regrets[1].values), 0)
