"""The NUTS engine against closed forms, and its hand-overs with the particles."""

import copy

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, build, draws_of, frequencies, grid_prob_best
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.inference.density.joint import joint_density_of
from bayesbandit.inference.nuts import kernel
from bayesbandit.inference.nuts.chains import Ensemble
from bayesbandit.inference.nuts.sampler import Nuts
from bayesbandit.model.problem import read_model
from bayesbandit.schema.rows import Rows

pytestmark = pytest.mark.usefixtures("nuts_costs_nothing")

MODEL = bb.models.linear(3, 4)
ASKED = {"x": np.array([1.0, -0.5, 0.2, 0.0])}


def rounds(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4)) + rng.normal(size=(n, 1))
    log = pd.DataFrame({"arm": rng.integers(3, size=n), "reward": rng.normal(0.3 * x[:, 0])})
    return log.join(pd.DataFrame(x).rename(columns=str))


def pair(**options):
    """An exact bandit and one on NUTS, with the same 300 rows."""
    bandits = [
        bb.Bandit(MODEL, context=["x"], inference=inference, random_seed=0, **options)
        for inference in ("conjugate", "mcmc")
    ]
    for bandit in bandits:
        bandit.update_from(rounds(300, 0))
    assert "NUTS, since" in repr(bandits[1])
    return bandits


def assert_alike(exact, sampled):
    found = sampled.prob_best(ASKED)
    assert found.attrs["standard_error"] <= 0.01
    np.testing.assert_allclose(found, exact.prob_best(ASKED), atol=4.5 * 0.01)
    truth = exact.view().look.marginals(ASKED["x"][None])
    looked = draws_of(sampled.posterior(ASKED), "expected_reward")
    chosen = np.array(
        [sampled._learner.posterior.sample_values(ASKED["x"][None], 1)[0, 0] for _ in range(2000)]
    )
    many = sampled._learner.posterior.sample_values(ASKED["x"][None], 2000)[0]
    for values, worth in [(looked, 1000), (chosen, 700), (many, 150)]:
        scores = (values - truth.shift) / truth.scale
        assert_mean(scores, 0, worth)
        assert_mean(scores**2, 1, worth)


CHANGES = {
    "none": lambda b: None,
    "a round": lambda b: b.update(0, 2.5, {"x": 2 * ASKED["x"]}),
    "a surprise": lambda b: b.update(1, 30.0, ASKED),
    "a shock": lambda b: b.update(1, 1e4, {"x": 1e3 * ASKED["x"]}),
    "many rounds": lambda b: [b.update(t % 3, 0.5, ASKED) for t in range(60)],
    "a small batch": lambda b: b.update_from(rounds(80, 1)),
    "a large batch": lambda b: b.update_from(rounds(5000, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_looks_and_choices_follow_the_exact_posterior(change):
    exact, sampled = pair()
    sampled.prob_best(ASKED)
    for bandit in (exact, sampled):
        CHANGES[change](bandit)
    assert_alike(exact, sampled)


def test_a_discount_widens_it_again():
    exact, sampled = pair(discount=0.8)
    for bandit in (exact, sampled):
        for t in range(30):
            bandit.update(t % 2, 0.5, ASKED)
    assert_alike(exact, sampled)


@pytest.mark.parametrize("reward", [3.0, 12.0, 300.0])
def test_the_first_choice_after_a_surprise_has_heard_of_it(reward):
    exact, sampled = pair()
    for bandit in (exact, sampled):
        bandit.update(0, reward, {"x": 5 * ASKED["x"]})
    truth = exact.view().look.marginals(ASKED["x"][None])
    firsts = [
        sampled._learner.posterior.fork(np.random.default_rng(seed)).sample_values(
            ASKED["x"][None], 1
        )[0, 0, 0]
        for seed in range(40)
    ]
    # Forks share the chain's start, which is itself a draw of the posterior before.
    assert abs(np.mean(firsts) - truth.shift[0, 0]) < truth.scale[0, 0]


def test_diagnosis_and_evidence():
    exact, sampled = (bandit.diagnose(ASKED) for bandit in pair())
    assert sampled.ok, sampled
    assert 0 < sampled.log_evidence_error < 0.1
    assert sampled.log_evidence == pytest.approx(exact.log_evidence, abs=0.15)


@pytest.mark.slow
def test_evidence_under_a_prior_on_a_simplex():
    model, counts = bb.models.dirichlet_categorical(2), np.arange(1, 301) % 5
    exact, sampled = (bb.Bandit(model, inference=i, random_seed=0) for i in ("auto", "mcmc"))
    for bandit in (exact, sampled):
        bandit.update_from({"arm": np.arange(300) % 2, "reward": counts})
    assert "NUTS, since" in repr(sampled)
    found = sampled.view().refit
    assert found.log_evidence == pytest.approx(exact.view().refit.log_evidence, abs=0.15)


def test_a_smaller_tolerance_is_met():
    exact, sampled = pair()
    found = sampled.prob_best(ASKED, tolerance=0.002)
    assert found.attrs["standard_error"] <= 0.002
    expected = exact.prob_best(ASKED, tolerance=0.0005)
    np.testing.assert_allclose(found, expected, atol=4.5 * np.hypot(0.002, 0.0005))


def play(bandit, n, looks=False):
    arms = []
    for t in range(n):
        if t % 40 == 2:
            arms += bandit.assign(5, ASKED)["arm"].tolist()
        arms.append(bandit.choose(ASKED))
        bandit.update(arms[-1], np.cos(t), {"x": np.cos(t * np.arange(4))})
        if looks and t % 20 == 0:
            bandit.prob_best(ASKED)
    return arms


@pytest.mark.slow
def test_neither_looks_nor_saves_change_what_follows(tmp_path):
    plain, broken = pair()[1], pair()[1]
    assert play(plain, 45) == play(broken, 45, looks=True)
    broken.save(tmp_path / "bandit.nc")
    others = [bb.load(tmp_path / "bandit.nc", MODEL), copy.deepcopy(broken)]
    expected = play(plain, 140)
    assert all(play(other, 140) == expected for other in others)


def test_a_saved_chain_is_not_used_under_another_prior(tmp_path):
    pair()[1].save(tmp_path / "bandit.nc")
    narrow = bb.load(tmp_path / "bandit.nc", bb.models.linear(3, 4, sigma=0.001))
    assert np.abs(narrow.summary(ASKED)["mean"]).max() < 0.002


def test_copies_of_an_unseeded_chain_split_their_traffic():
    exact, _ = pair()
    bandit = bb.Bandit(MODEL, context=["x"], inference="mcmc")
    bandit.update_from(rounds(300, 0))
    truth = exact.view().look.marginals(ASKED["x"][None])
    values = [
        copy.copy(bandit)._learner.posterior.sample_values(ASKED["x"][None], 1)[0, 0]
        for _ in range(600)
    ]
    scores = (np.array(values) - truth.shift) / truth.scale
    # Nothing here is seeded, so the limit is six standard errors.
    np.testing.assert_array_less(np.abs(scores.mean(axis=0)), 6 / np.sqrt(600))


@pytest.mark.slow
def test_modes_send_a_smooth_model_back_to_the_particles():
    def body():
        mean = pm.Normal("mean", [0.5, 0.0], 1, **ARM)
        pm.Normal("reward", pt.exp(mean) + pt.exp(-mean) - 2, 0.5, **ARM)
        pm.Deterministic("expected_reward", mean, **ARM)

    bandit = bb.Bandit(build(body, 2), inference="mcmc", random_seed=0)
    bandit.update_from({"arm": list("AB") * 150, "reward": np.linspace(0.5, 1.5, 300)})
    assert "chains of NUTS failed or disagreed" in repr(bandit)
    grid, rewards = np.linspace(-3, 3, 6001), np.linspace(0.5, 1.5, 300).reshape(-1, 2).T
    densities = [
        stats.norm.logpdf(grid, centre)
        + stats.norm.logpdf(own[:, None], 2 * np.cosh(grid) - 2, 0.5).sum(axis=0)
        for centre, own in zip([0.5, 0.0], rewards, strict=True)
    ]
    np.testing.assert_allclose(bandit.prob_best(), grid_prob_best(np.array(densities)), atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1, 2000], ids=["a funnel", "strong data"])
def test_a_wide_centred_hierarchy_against_quadrature(repeats):
    """Given the spread, the model is Gaussian, so one integral gives each posterior mean."""

    def body():
        mean = pm.Normal("mean", 0, pm.HalfNormal("spread", 1), **ARM)
        pm.Normal("reward", mean, 1, **ARM)

    n, noise = 50, 1 / repeats
    seen = np.random.default_rng(0).normal(0, np.sqrt(0.1 + noise), n)
    bandit = bb.Bandit(build(body, range(n)), random_seed=0)
    bandit.update_from({"arm": range(n), "reward": seen, "repeats": repeats})
    assert "NUTS, since" in repr(bandit)
    spread = np.linspace(1e-4, 3, 3000)[:, None]
    log_mass = (
        stats.norm.logpdf(seen, 0, np.sqrt(spread**2 + noise)).sum(axis=1) - spread[:, 0] ** 2 / 2
    )
    mass, tree = special.softmax(log_mass), bandit.posterior()
    assert_mean(draws_of(tree, "spread"), mass @ spread[:, 0], 600)
    assert_mean(draws_of(tree, "mean"), mass @ (spread**2 / (spread**2 + noise) * seen), 1000)
    np.testing.assert_allclose(frequencies(bandit, 4000), bandit.prob_best(), atol=0.05)


def test_models_that_hint_at_modes_or_walls_never_leave_the_particles():
    def walled():
        pm.Normal("reward", mean := pm.Normal("mean", **ARM), **ARM)
        pm.Potential("wall", pt.switch(mean[0] > mean[1], 0, -np.inf))

    for model in (bb.models.mixture_prior(2), bb.models.spike_and_slab(2), build(walled, 2)):
        assert "may have modes, walls" in repr(bb.Bandit(model, inference="mcmc"))


def test_a_spread_that_rounding_erases_makes_no_false_peak():
    def body():
        level, spread = pm.Normal("level", -6, 1), pm.HalfNormal("spread", 0.5)
        pm.Bernoulli("reward", logit_p=pm.Normal("logit", level, spread, **ARM), **ARM)

    problem = read_model(build(body, range(80)))
    density = joint_density_of(problem)
    mask, features = 1.0 * (density.coordinates.groups >= 0), density.features(problem.no_rows)
    standard = np.random.default_rng(0).normal(size=80)
    heights = [density(np.r_[-6, log, standard], mask, features)[0] for log in -np.arange(5.0, 60)]
    assert np.argmax(heights) == 0


def test_chains_that_do_not_move_leave_the_posterior_to_the_particles(monkeypatch):
    def frozen(self, target, start, n, *settings):
        points, gradients, stats, recycled = run(self, target, start, n, *settings)
        stats[:, kernel.STATS.index("acceptance_rate")] = 0.0
        return np.zeros_like(points), gradients, stats, recycled

    run = Ensemble.run
    monkeypatch.setattr(Ensemble, "run", frozen)
    bandit = bb.Bandit(MODEL, context=["x"], inference="mcmc", random_seed=0)
    bandit.update_from(rounds(300, 0))
    assert "chains of NUTS failed" in repr(bandit)


@pytest.mark.slow
def test_chains_that_fail_later_hand_every_row_to_the_particles(monkeypatch):
    exact, sampled = pair()
    monkeypatch.setattr(Nuts, "started", lambda *_: (None, False))
    for bandit in exact, sampled:
        bandit.update_from(rounds(3000, 1))
    assert "chains of NUTS failed" in repr(sampled)
    assert_alike(exact, sampled)


@pytest.mark.slow
def test_a_chain_can_score_rewards_far_beyond_a_truncation():
    def body():
        waits = pm.Weibull.dist(2.0, scale := pm.LogNormal("scale", **ARM))
        pm.Truncated("reward", waits, lower=1.0, **ARM)
        pm.Deterministic("expected_reward", scale, **ARM)

    joint = joint_density_of(read_model(build(body, 2)))
    rows = Rows(np.array([0]), np.array([[1.5]]), np.empty((1, 0)), np.ones(1))
    for scale in 2.0, 0.02:
        point = np.log([scale, 1.0])
        after, before = (joint(point, 0 * point, joint.features(r))[0] for r in (rows, rows[:0]))
        assert after - before == pytest.approx(np.log(3 / scale**2) - 1.25 / scale**2)
