"""The sampler when it chooses its own data, where a small bias would feed on itself."""

import inspect

import numpy as np
import nutpie
import pytest
from helpers import assert_mean, draws_of, frequencies, simulate
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.inference import laplace, sampling
from bayesbandit.inference.smc import chains, particles, sampler, smc
from bayesbandit.studies.world import World
from bayesbandit.theory import calibration

MODELS = {
    "hierarchical": lambda: bb.models.hierarchical(10),
    "student_t": lambda: bb.models.student_t(10),
    "logistic": lambda: bb.models.logistic(5, 5),
}


def live_run(model, horizon, seed):
    """A bandit after playing in a world drawn from its prior, and that world's parameters."""
    source = vars(model).get("contexts")
    bandit = bb.Bandit(model, context=source and ["x"], random_seed=seed)
    world = World(bandit.view().problem, source, seed)
    contexts, _ = world.context_tables(range(1), horizon, world.problem)
    rewards = np.concatenate(
        [drawn[:, 0, :, 0] for *_, drawn in world.stretches(range(1), horizon, 1, contexts)]
    )
    for x, row in zip(contexts[0], rewards, strict=True):
        context = source and {"x": x}
        bandit.update(arm := bandit.choose(context), row[arm], context)
    return bandit, world.truths(range(1))[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_nuts_after_a_thousand_rounds(name):
    bandit, _ = live_run(MODELS[name](), 1000, seed=0)
    compiled = nutpie.compile_pymc_model(bandit.to_pymc())
    nuts = nutpie.sample(compiled, draws=5000, chains=4, cores=1, seed=0, progress_bar=False)
    context = {"x": np.array([0.3, -0.2, 0.1, 0.4, 0])} if name == "logistic" else None
    posterior = nuts["posterior"]
    values = (
        posterior["weights"].values @ context["x"]
        if context
        else posterior["expected_reward"].values
    )
    expected = np.bincount(values.argmax(axis=-1).ravel(), minlength=len(bandit.arms)) / 20_000
    np.testing.assert_allclose(bandit.prob_best(context), expected, atol=0.03)
    np.testing.assert_allclose(frequencies(bandit, 4000, context=context), expected, atol=0.04)
    assert not bandit.diagnose(context).sampler_problems


def calibration_p_value(model, replications):
    """Whether the ranks of θ* in the live posterior are uniform, for every parameter."""
    runs = [live_run(model, 100, seed) for seed in range(replications)]
    rng = np.random.default_rng(0)
    below = np.array(
        [
            (b._learner.posterior.fork(rng).draw_parameters(200)[0] < truth).sum(axis=0)
            for b, truth in runs
        ]
    )
    ranks = rng.uniform(below, below + 1) / 201
    each = stats.kstest(ranks, "uniform").pvalue
    spread = stats.ttest_1samp((special.ndtri(ranks) ** 2).mean(axis=1), 1).pvalue
    return 2 * min(each.min() * len(each), spread)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_ranks_are_uniform(name):
    assert calibration_p_value(MODELS[name](), 150) > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_ranks_are_uniform_where_replications_move_together(name):
    study = simulate(model := MODELS[name](), model, horizon=60, replications=200, record=True)
    assert calibration(study, alpha=0.001)["verdict"].item() == "calibrated"


@pytest.mark.slow
def test_ranks_reject_a_planted_bug(count_twice):
    count_twice()
    assert calibration_p_value(MODELS["student_t"](), 60) < 0.001


@pytest.mark.slow
def test_a_studys_verdict_rejects_a_planted_bug(count_twice):
    count_twice()
    model = bb.models.gaussian(3)
    agent = bb.Bandit(model, inference="mcmc")
    study = simulate(agent, model, horizon=60, replications=100, record=True)
    assert calibration(study, alpha=0.001)["verdict"].item() == "miscalibrated"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["beta_bernoulli", "gaussian"])
def test_forced_mcmc_has_the_regret_of_the_exact_path(name):
    model = getattr(bb.models, name)(5)
    options = {"horizon": 300, "random_seed": 1}
    sampled = simulate(bb.Bandit(model, inference="mcmc"), model, replications=200, **options)
    exact = simulate(model, model, replications=5000, **options)
    sampled, exact = (study["regret"].values[0, 0, :, -1] for study in (sampled, exact))
    assert_mean(sampled, exact.mean())
    starved = np.sum(sampled > np.quantile(exact, 0.99))
    assert stats.binomtest(starved, len(sampled), 0.01, "greater").pvalue > 0.001


def test_a_look_whose_particles_collapse_goes_on_from_the_prior(monkeypatch):
    bandit = bb.Bandit(bb.models.hierarchical_gaussian(2), inference="mcmc", random_seed=0)
    bandit.update(0, 3.0)
    step = sampler.Sampler.step

    def collapse(self, *arguments, **options):
        if inspect.currentframe().f_back.f_code is chains._moved.__code__:
            raise sampler.CollapseError("a planted failure")
        return step(self, *arguments, **options)

    monkeypatch.setattr(sampler.Sampler, "step", collapse)
    tree = bandit.posterior(draws=2000)
    assert tree["sample_stats"]["from_prior"].mean() == 0.5
    exact = bb.Bandit(bb.models.hierarchical_gaussian(2))
    exact.update(0, 3.0)
    assert_mean(draws_of(tree, "expected_reward"), exact.summary()["mean"].to_numpy(), 2000)


def test_a_struggling_sampler_grows_and_then_gives_up_with_every_row_kept(monkeypatch, tmp_path):
    model = bb.models.gaussian(2)
    bandit, sizes = bb.Bandit(model, inference="mcmc", discount=0.5, random_seed=0), []
    bandit.update(1, 3.0)

    def collapse(particles, *_, **__):
        sizes.append(particles.size)
        raise sampler.CollapseError("a planted failure")

    with monkeypatch.context() as patch:
        patch.setattr(smc, "step", collapse)
        patch.setattr(laplace, "MOST_COORDINATES", 0)
        patch.setattr(particles, "_MOST_STEPS", 0)
        patch.setattr(sampling, "joint_density_of", lambda problem: None)
        bandit.update(0, 1.0, repeats=80)
        assert sizes == sorted(sizes)
        assert sizes[-1] == sampler.MOST_PARTICLES
        for ask in bandit.choose, bandit.summary:
            with pytest.raises(bb.InferenceError, match="Every row is kept"):
                ask()
        bandit.save(tmp_path / "stalled.nc")
    bandit.update(1, 2.0)
    assert bandit.history["repeats"].tolist() == [1, 80, 1]
    assert len(bb.load(tmp_path / "stalled.nc", model).history) == 2
    # The discount leaves 40 rewards of 1 against weights of 1/4 and 1 on rewards of 3 and 2.
    exact = stats.norm.cdf((40 / 41 - 2.75 / 2.25) / np.sqrt(1 / 41 + 1 / 2.25))
    assert bandit.prob_best()[0] == pytest.approx(exact, abs=4 * 0.004)


def test_the_catalogues_student_t_takes_tied_rewards():
    bandit = bb.Bandit(bb.models.student_t(2), random_seed=0)
    for _ in range(100):
        bandit.update(0, 1.0)
    np.testing.assert_allclose(bandit.prob_best(), stats.norm.cdf([1, -1]), atol=0.02)


@pytest.mark.slow
def test_a_hierarchy_with_huge_counts():
    """The data pin each arm's logit, which leaves level, tau and z on a thin curved ridge."""
    bandit = bb.Bandit(bb.models.hierarchical(4), random_seed=0)
    clicks, n = np.array([20_000, 20_100, 15_000, 19_900]), 10**6
    bandit.update_from({"arm": range(4), "reward": clicks, "n": n}, trials="n")
    draws = np.random.default_rng(0).beta(clicks, n - clicks, (200_000, 4))
    expected = np.bincount(draws.argmax(axis=1), minlength=4) / len(draws)
    np.testing.assert_allclose(bandit.prob_best(tolerance=0.004), expected, atol=0.02)
    np.testing.assert_allclose(frequencies(bandit, 4000), expected, atol=0.04)
