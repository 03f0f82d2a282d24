"""Random priors, shocks and ways of giving rows, against sums over a fine grid."""

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, build, frequencies, grid_prob_best
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.inference import watch
from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.density.verification import density_of
from bayesbandit.inference.smc.chains import refit
from bayesbandit.inference.smc.sampler import Sampler
from bayesbandit.inference.smc.smc import Particles, move_together
from bayesbandit.inference.smc.tuning import Tuning
from bayesbandit.model.problem import read_model
from bayesbandit.schema.rows import Rows

PRIORS = {
    "normal": (lambda scale: pm.Normal("mean", 0, scale, **ARM), stats.norm),
    "cauchy": (lambda scale: pm.Cauchy("mean", 0, scale, **ARM), stats.cauchy),
    "logistic": (lambda scale: pm.Logistic("mean", 0, scale, **ARM), stats.logistic),
}
GRID, NU = np.linspace(-80, 80, 8001), 3


def case(seed):
    """A model, and periods in which one arm's level jumps, which leaves it two modes."""
    rng = np.random.default_rng(seed)
    prior, law = PRIORS[rng.choice(list(PRIORS))]
    n_arms, scale, discount = rng.integers(2, 7), rng.uniform(1, 12), rng.choice([1, 1, 0.8])
    model = build(lambda: pm.StudentT("reward", NU, mu=prior(scale), **ARM), range(n_arms))
    levels, periods = rng.normal(0, 0.3, n_arms), []
    jump, at = rng.choice([-1, 1]) * rng.uniform(6, 25), rng.integers(3, 8)
    for period in range(12):
        arms = np.append(0, rng.integers(n_arms, size=rng.choice([0, 2, 15])))
        shifts = jump * (arms == 0) * (1 if period < at else -0.2)
        periods.append((arms, levels[arms] + shifts + rng.standard_t(NU, len(arms))))
    return model, law.logpdf(GRID, 0, scale), discount, periods


@pytest.mark.parametrize("inference", ["auto", "mcmc"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 20))]
)
def test_looks_and_choices_agree_with_the_grid(seed, inference):
    model, log_prior, discount, periods = case(seed)
    bandit = bb.Bandit(model, inference=inference, discount=discount, random_seed=seed)
    fits = np.zeros((len(bandit.arms), len(GRID)))
    for period, (arms, rewards) in enumerate(periods):
        bandit.choose()
        bandit.update_from({"arm": arms, "reward": rewards})
        fits *= discount
        np.add.at(fits, arms, stats.t.logpdf(rewards[:, None] - GRID, NU))
        if period in (8, 11):
            # An arm with no rows would have mass beyond the grid, under a Cauchy prior.
            if special.softmax(fits + log_prior, axis=1)[:, [0, -1]].max() > 1e-7:
                continue
            exact = grid_prob_best(fits + log_prior)
            np.testing.assert_allclose(bandit.prob_best(), exact, atol=4.5 * 0.01)
            # Choices rest on particles that are worth at least 128 draws, renewed every 256.
            np.testing.assert_allclose(frequencies(bandit, 2000), exact, atol=4.5 * 0.016)


def test_a_level_that_shifts_inside_a_regression():
    """The weight of the second feature has a mode for each level, and the later one overtakes."""

    def body():
        line = pm.Normal("w", 0, 20, shape=2) @ pm.Data("x", np.zeros(2))
        pm.StudentT("reward", NU, mu=line * np.array([1, 0]), **ARM)

    bandit, rng = bb.Bandit(build(body, 2), context=["x"], random_seed=0), np.random.default_rng(0)
    for n, is_second, level in (300, 0, 1), (12, 1, 15), (100, 0, 1), (20, 1, -5):
        for reward in level + rng.standard_t(NU, n):
            bandit.update("A", reward, {"x": np.eye(2)[is_second]})
        if is_second:
            asked, expected = {"x": np.eye(2)[1]}, float(level > 0)
            assert bandit.prob_best(asked)[0] == pytest.approx(expected, abs=0.001)
            assert frequencies(bandit, 100, context=asked)[0] == expected


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [1, 6])
def test_a_pool_may_give_up_on_an_arm(n_rows):
    """With one far reward the spread stays small and ignores it. With six it cannot."""

    def body():
        mean = pm.Normal("mean", 0, pm.LogNormal("spread", 2, 1), **ARM)
        pm.StudentT("reward", NU, mu=mean, **ARM)

    rewards = [[30.0] * n_rows, *np.random.default_rng(0).standard_t(NU, (29, 4))]
    bandit = bb.Bandit(build(body, range(30)), inference="mcmc", random_seed=0)
    for arm, own in enumerate(rewards):
        for reward in own:
            bandit.update(arm, reward)
    spreads = np.exp(np.linspace(-3, 4, 141))[:, None]
    fits = [stats.t.logpdf(np.array(own)[:, None] - GRID, NU).sum(axis=0) for own in rewards]
    joint = [stats.norm.logpdf(GRID, 0, spreads) + own for own in fits]
    weights = special.softmax(
        sum(special.logsumexp(own, axis=1) for own in joint)
        + stats.norm.logpdf(np.log(spreads[:, 0]), 2, 1)
    )
    exact = weights @ [grid_prob_best(np.array(own)) for own in zip(*joint, strict=True)]
    assert round(exact[0]) == (n_rows > 1)
    np.testing.assert_allclose(bandit.prob_best(), exact, atol=4.5 * 0.01)
    np.testing.assert_allclose(frequencies(bandit, 2000), exact, atol=4.5 * 0.016)


@pytest.mark.slow
def test_a_leader_that_falls_is_left_under_a_discount():
    model = bb.models.student_t(10, mu=100, sigma=20)
    bandit, rng = bb.Bandit(model, discount=0.9, random_seed=0), np.random.default_rng(0)
    levels, arms = np.r_[110, np.linspace(90, 100, 9)], np.arange(10).repeat(20)
    for day in range(26):
        levels[0] = 110 if day < 16 else 80
        bandit.update_from({"arm": arms, "reward": levels[arms] + rng.standard_t(4, len(arms))})
    assert bandit.prob_best()[0] == frequencies(bandit, 200)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("n_arms", [38, 39])
def test_a_first_outlier_is_outweighed_with_any_number_of_arms(n_arms):
    bandit = bb.Bandit(bb.models.student_t(n_arms, mu=100, sigma=50), random_seed=0)
    rounds = [(0, 200), *((arm, 100) for arm in np.arange(1, n_arms).repeat(3)), *[(0, 95)] * 10]
    for (arm, level), noise in zip(rounds, np.random.default_rng(0).normal(size=200), strict=False):
        bandit.update(arm, level + noise)
    assert bandit.prob_best()[0] == frequencies(bandit, 200)[0] == 0


def test_an_idle_arm_returns_to_a_prior_that_it_had_left_far_behind():
    """On the way, half of its mass lies on a wide shoulder, which no valley parts from the peak."""
    model = build(lambda: pm.StudentT("reward", NU, mu=pm.Normal("mean", 0, 10, **ARM), **ARM), 2)
    bandit = bb.Bandit(model, inference="mcmc", discount=0.8, random_seed=0)
    fits = np.zeros((2, len(GRID)))
    for period, (arm, reward) in enumerate([(1, 40), (0, 43)] * 3 + [(1, 40)] * 6):
        bandit.update(bandit.arms[arm], reward)
        fits *= 0.8
        fits[arm] += stats.t.logpdf(reward - GRID, NU)
        if period > 5:
            exact = grid_prob_best(fits + stats.norm.logpdf(GRID, 0, 10))
            np.testing.assert_allclose(frequencies(bandit, 1000), exact, atol=4.5 * 0.022)


def with_shared_scale(prior, likelihood, n_arms):
    return build(lambda: likelihood(prior(), pm.LogNormal("scale", 0, 0.5)), range(n_arms))


def heavy_tailed(mean, scale):
    pm.StudentT("reward", NU, mu=mean, sigma=scale, **ARM)


def inspected(density, rows, draws, rng):
    due = watch.Watch.start(1, 2).after(rows[None], None, 1.0, False)
    return watch.inspect(density, 0, rows, draws, rng, due, 0)


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 9, 30, 100])
def test_scouts_find_the_later_level_of_a_rare_arm_in_a_long_log(width):
    model = with_shared_scale(lambda: pm.Laplace("mean", 0, width, **ARM), heavy_tailed, 2)
    density, rng = density_of(read_model(model)), np.random.default_rng(width)
    for gap in range(14, 30, 3):
        levels = np.r_[[gap] * 8, [0] * 11, [1] * 8000]
        rewards, arms = levels + rng.standard_t(NU, len(levels)), 1 * (levels == 1)
        rows = Rows(arms, rewards[:, None], np.empty((len(arms), 0)), np.ones(len(arms)))
        draws = rng.normal([0, gap, 1], [0.01, 0.5, 0.01], (watch.N_DRAWS, 3)).T
        assert inspected(density, rows, draws, rng).lags[0] < 0


@pytest.mark.slow
def test_a_batch_reaches_a_mode_that_needs_two_arms_and_the_scale_to_move_together():
    """Tempering leaves both arms in the prior's narrow part, with a large scale as their excuse."""

    def prior():
        parts = [pm.Normal.dist(0, 6), pm.Normal.dist(18, 0.6)]
        return pm.Mixture("mean", [0.8, 0.2], parts, **ARM)

    model = with_shared_scale(prior, lambda *parts: pm.Normal("reward", *parts, **ARM), 4)
    arms = np.repeat(range(4), [5, 5, 3, 3])
    rewards = 24.5 * (arms < 2) + np.random.default_rng(0).normal(0, 0.8, len(arms))
    scales = np.exp(np.linspace(-2, 3, 101))[:, None, None]
    log_prior = np.log(0.8 * stats.norm.pdf(GRID, 0, 6) + 0.2 * stats.norm.pdf(GRID, 18, 0.6))
    evidence = stats.norm.logpdf(np.log(scales.ravel()), 0, 0.5)
    for arm in range(4):
        fits = stats.norm.logpdf(rewards[arms == arm, None], GRID, scales).sum(axis=1)
        evidence += special.logsumexp(fits + log_prior, axis=1)
    exact = special.softmax(evidence) @ (scales.ravel() > 2)
    for seed in range(8):
        bandit = bb.Bandit(model, random_seed=seed)
        bandit.update_from({"arm": arms, "reward": rewards})
        drawn = np.mean([bandit.draw()["scale"] > 2 for _ in range(100)])
        assert drawn == pytest.approx(exact, abs=4.5 * np.sqrt(0.05 / 100))


def test_trajectories_do_not_lengthen_in_a_funnel():
    """With one row for each arm, their spread follows the scale, and only the energy is slow."""
    model = with_shared_scale(lambda: pm.Normal("mean", 0, 10, **ARM), heavy_tailed, 50)
    density, rng = density_of(read_model(model)), np.random.default_rng(0)
    rows = Rows(np.arange(50), np.zeros((50, 1)), np.empty((50, 0)), np.ones(50))
    scales = rng.lognormal(0, 0.5, 400)
    position = np.vstack([np.log(scales), scales * rng.standard_t(NU, (50, 400))])
    sampler, particles = Sampler(density, 0, 0, rng), Particles(position, Tuning(), False)
    particles, info = sampler.move(particles, np.zeros(400), rows)
    assert info.sweeps > 5
    assert particles.tuning.length <= 2 * Tuning().length


@pytest.mark.slow
@pytest.mark.parametrize(
    ("discount", "others"), [(0.5, [0, 0, 0]), (0.625, [2.3, -1.7, 1.9, -2])], ids=["calm", "jumpy"]
)
def test_choices_follow_a_heavy_tail_as_it_fades_under_a_wide_prior(discount, others):
    model = with_shared_scale(lambda: pm.Normal("mean", 0, 18, **ARM), heavy_tailed, 2)
    scales, rows = np.exp(np.linspace(-2, 2, 21))[:, None], [(0, 30), *((1, y) for y in others)]
    joint = np.zeros((len(scales), 2, 1)) + stats.norm.logpdf(GRID, 0, 18)
    for age, (arm, reward) in enumerate(reversed(rows)):
        joint[:, arm] += discount**age * stats.t.logpdf(reward, NU, GRID, scales)
    evidence = special.logsumexp(joint, axis=2).sum(axis=1) - 2 * np.log(scales.ravel()) ** 2
    exact, shares = special.softmax(evidence) @ [grid_prob_best(own)[0] for own in joint], []
    for seed in range(20):
        bandit = bb.Bandit(model, discount=discount, random_seed=seed)
        for arm, reward in rows:
            bandit.update(arm, reward)
        shares.append(frequencies(bandit, 200)[0])
    # Each share has the error of 200 choices, and of particles that are worth 128 draws.
    error = np.sqrt((1 / 200 + 1 / 128) / 4)
    assert np.mean(shares) == pytest.approx(exact, abs=4.5 * error / np.sqrt(len(shares)))
    np.testing.assert_allclose(shares, exact, atol=4.5 * error)


def test_copies_of_a_particle_in_a_tail_do_not_count_as_mixed():
    model = build(lambda: pm.Normal("reward", pm.StudentT("mean", 5, **ARM), **ARM), 2)
    target, rng = Target(density_of(read_model(model)), 0), np.random.default_rng(0)
    position = rng.standard_t(5, (2, 1, 256))
    position[0, :, :30] = 3000
    heights = np.array([target.log_density(own) for own in position])
    has_mixed = move_together([target] * 2, position, heights, 0 * heights, rng)[2]
    assert has_mixed.tolist() == [False, True]


@pytest.mark.parametrize("n_behind", [6, 8, 15])
def test_the_watch_sees_draws_that_are_left_in_a_mode_with_no_mass(n_behind):
    model = with_shared_scale(lambda: pm.Normal("mean", 0, 20, **ARM), heavy_tailed, 2)
    density, rng = density_of(read_model(model)), np.random.default_rng(0)
    levels = np.r_[[20] * 8, [0] * 11, [1] * 100]
    rewards, arms = levels + rng.standard_t(NU, len(levels)), 1 * (levels == 1)
    rows = Rows(arms, rewards[:, None], np.empty((len(arms), 0)), np.ones(len(arms)))
    draws = rng.normal([0.3, 0, 1], [0.1, 0.4, 0.1], (watch.N_DRAWS, 3)).T
    draws[1, :n_behind] += 20
    assert inspected(density, rows, draws, rng).peaks is not None


def test_scouts_weigh_two_close_peaks_from_draws_of_a_vague_prior():
    def body():
        pm.StudentT("reward", 3, mu=pm.Normal("mu", 0, 300, **ARM), sigma=0.5, **ARM)

    density, rng = density_of(read_model(build(body, 2))), np.random.default_rng(0)
    rows = Rows(np.zeros(2, int), np.array([[-5.0], [5.0]]), np.empty((2, 0)), np.full(2, 10.0))
    draws = (density.draw_reference(watch.N_DRAWS, rng)[0] for _ in range(200))
    lags = np.array([watch.survey(density, 0, rows, own, rng).lags[0] for own in draws])
    # The peaks are mirror images. By chance, all nine scouts reach the same one in 1 survey of 256.
    assert np.isinf(lags).sum() <= 5
    assert abs(lags[np.isfinite(lags)]).max() < 1


def test_a_fit_from_the_prior_leaves_a_pool_that_has_given_up_on_two_arms():
    def body():
        mean = pm.Normal("mean", 0, 24 * pm.LogNormal("spread", 0, 0.5), **ARM)
        pm.StudentT("reward", 4, mu=mean, sigma=1, **ARM)

    rewards, weights = np.r_[96, 95, np.linspace(-1, 1, 10)], np.r_[1.2, 0.8, [1.2] * 10]
    grid, logs = np.linspace(-120, 120, 4801), np.linspace(-4, 2, 61)
    joint = stats.norm.logpdf(grid, 0, 24 * np.exp(logs)[:, None, None])
    joint = joint + weights[:, None] * stats.t.logpdf(rewards[:, None], 4, grid)
    chances = special.softmax(special.logsumexp(joint, axis=2).sum(axis=1) - 2 * logs**2)
    exact = chances @ special.softmax(joint[:, 0], axis=1) @ (grid > 50)
    density = density_of(read_model(build(body, 12)))
    rows = Rows(np.arange(12), rewards[:, None], np.empty((12, 0)), weights)
    draws = refit(density, rows, seed=0).parameters
    # Four fits that are each worth 250 draws give a share to within 0.016.
    assert np.mean(draws[:, 1] > 50) == pytest.approx(exact, abs=0.016)


@pytest.mark.slow
def test_a_look_forks_where_each_arm_has_modes_of_its_own():
    """Single rows take an arm to the prior's rare part, which at first held no particle."""

    def prior():
        parts = [pm.Normal.dist(0, 0.5), pm.Normal.dist(3, 0.3)]
        return pm.Mixture("mean", [0.999, 0.001], parts, **ARM)

    model = with_shared_scale(prior, lambda *parts: pm.Normal("reward", *parts, **ARM), 3)
    arms, rewards = np.arange(15) % 3, np.tile([2.7, 0, 0.5], 5) + np.repeat([0, 1, -1, 1, -1], 3)
    grid, logs = np.linspace(-5, 6, 1101), np.linspace(-2, 2, 81)
    density = 0.999 * stats.norm.pdf(grid, 0, 0.5) + 0.001 * stats.norm.pdf(grid, 3, 0.3)
    fits = stats.norm.logpdf(rewards[:, None], grid, np.exp(logs)[:, None, None])
    joint = np.log(density) + fits.reshape(len(logs), 5, 3, -1).sum(axis=1)
    chances = special.softmax(special.logsumexp(joint, axis=2).sum(axis=1) - 2 * logs**2)
    exact = chances @ special.softmax(joint[:, 0], axis=1) @ (grid > 2)
    bandit = bb.Bandit(model, random_seed=0)
    for arm, reward in zip(arms, rewards, strict=True):
        bandit.update(arm, reward)
    tree = bandit.posterior()
    assert not tree["sample_stats"]["from_prior"].any()
    drawn = (tree["posterior"]["mean"][..., 0] > 2).mean()
    assert drawn == pytest.approx(exact, abs=4.5 * np.sqrt(exact * (1 - exact) / 1000))


def test_scouts_stay_home_until_the_suspicious_arm_or_a_share_of_all_rounds_has_changed():
    model = with_shared_scale(lambda: pm.Normal("mean", 0, 20, **ARM), heavy_tailed, 2)
    density, rng = density_of(read_model(model)), np.random.default_rng(0)
    levels = np.r_[[20] * 14, [0] * 26, [1] * 100]
    rewards, arms = levels + rng.standard_t(NU, len(levels)), 1 * (levels == 1)
    rows = Rows(arms, rewards[:, None], np.empty((len(arms), 0)), np.ones(len(arms)))
    draws = rng.normal([0, 0, 1], [0.1, 0.2, 0.1], (watch.N_DRAWS, 3)).T
    state = watch.Watch.start(1, 2)
    for new, is_due in (rows, True), (rows[-5:], False), (rows[-15:], True), (rows[:5], True):
        state = state.after(new[None], None, 1.0, False)
        assert (watch.inspect(density, 0, rows, draws, rng, state, 0) is not None) == is_due
