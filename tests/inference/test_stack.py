"""Replications that are moved together, against exact posteriors."""

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, build, prior_of
from scipy import stats

import bayesbandit as bb
from bayesbandit.inference import state
from bayesbandit.inference.smc import particles
from bayesbandit.model.problem import read_model
from bayesbandit.schema.rows import Rows

N = 40


def random_rows(problem, rng, n):
    """Some count twice, and some are padding."""
    size = problem.contexts.layout.size
    arms = rng.integers(len(problem.arms), size=(N, n))
    rewards = rng.normal(arms - 1.0)[..., None]
    return Rows(arms, rewards, rng.normal(size=(N, n, size)), rng.integers(3, size=(N, n)) * 1.0)


def assert_standard(scores):
    """For standardised draws shaped (independent replication, draw, parameter)."""
    for moment, expected in (scores, 0), (scores**2, 1):
        assert stats.ttest_1samp(moment.mean(axis=(1, 2)), expected).pvalue > 0.001
    # Each replication is right too, to within the least ESS that it may have.
    assert np.square(scores.mean(axis=1)).mean() < 1 / 75 + 1 / scores.shape[1]


@pytest.mark.parametrize(
    ("model", "context", "discount", "batch"),
    [
        (bb.models.gaussian(3, sigma=10.0), None, 1, 1),
        (bb.models.linear(2, 3), ["x"], 1, 5),
        (bb.models.hierarchical_gaussian(4), None, 0.95, 1),
        (bb.models.hierarchical_gaussian(4), None, 0.5, 40),
    ],
    ids=["vague", "contexts", "discount", "batches"],
)
def test_a_stack_follows_the_exact_posterior(model, context, discount, batch, monkeypatch):
    monkeypatch.setattr(state, "_LEAST_WAITING", 16)
    problem, rng = read_model(model, context), np.random.default_rng(0)
    stack, exact = (prior_of(problem, inference, N) for inference in ("mcmc", "conjugate"))
    for _ in range(80 // batch):
        rows = random_rows(problem, rng, batch)
        for posterior in stack, exact:
            posterior.observe(rows, discount)
    right = exact.draw_parameters(4000)
    centre, spread = right.mean(axis=1, keepdims=True), right.std(axis=1, keepdims=True)
    assert_standard((stack.draw_parameters(500) - centre) / spread)


def test_replications_with_one_history_share_a_fit_and_then_part(monkeypatch):
    problem, rng = read_model(bb.models.hierarchical_gaussian(4)), np.random.default_rng(0)
    history, fits = [(random_rows(problem, rng, 200)[0], 0)], []
    add = particles.Update._add
    monkeypatch.setattr(particles.Update, "_add", lambda *given: fits.append(add(*given)))
    stack, exact = (prior_of(problem, inference, N) for inference in ("mcmc", "conjugate"))
    for posterior in stack, exact:
        posterior.follow(history, N)
    assert len(fits) == 1
    right = exact.draw_parameters(4000)
    centre, spread = right.mean(axis=1, keepdims=True), right.std(axis=1, keepdims=True)
    scores = (np.hstack([stack.draw_parameters(250) for _ in range(2)]) - centre) / spread
    assert_standard(scores)
    assert len(np.unique(stack.state.sampler.log_density.sum(axis=1))) == N


def test_particles_leave_a_mode_that_began_with_an_outlier():
    model = build(lambda: pm.StudentT("reward", 4, mu=pm.Normal("mu", 0, 100, **ARM), **ARM), 2)
    problem, rewards = read_model(model), [9.0, 0.3, -0.4]
    stack = prior_of(problem, "mcmc", N)
    grid = np.linspace(-60, 100, 20_001)
    density = stats.norm.pdf(grid, 0, 100)
    for reward in rewards:
        first = np.zeros((N, 1), int)
        stack.observe(Rows(first, np.full((N, 1, 1), reward), np.empty((N, 1, 0)), first + 1.0))
        density *= stats.t.pdf(reward - grid, 4)
        below = (stack.draw_parameters(500)[..., 0] < 4.5).mean(axis=1)
        exact = density[grid < 4.5].sum() / density.sum()
        assert below.mean() == pytest.approx(exact, abs=4 * np.sqrt(0.25 / 75 / N))


def test_a_fork_and_its_stack_leave_each_other_alone():
    problem = read_model(bb.models.hierarchical_gaussian(3))
    stacks = [prior_of(problem, "mcmc", N) for _ in range(2)]
    rng = np.random.default_rng(1)
    fork = stacks[0].fork(np.random.default_rng(2))
    prior = stacks[1].fork(np.random.default_rng(2)).draw_parameters(5)
    for _ in range(10):
        rows = random_rows(problem, rng, 1)
        stacks[0].fork(rng).observe(random_rows(problem, rng, 3))
        for stack in stacks:
            stack.observe(rows)
    np.testing.assert_array_equal(fork.draw_parameters(5), prior)
    np.testing.assert_array_equal(*(stack.draw_parameters(5) for stack in stacks))
