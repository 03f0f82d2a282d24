"""An amended row is taken back out of a posterior where that is right, and refitted where not."""

from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, are_close, assert_mean, build, draws_of

import bayesbandit as bb
from bayesbandit.inference.posterior import Posterior
from bayesbandit.inference.smc.particles import Update


def fed(model, rewards, **options):
    bandit = bb.Bandit(model, random_seed=0, **options)
    bandit.update_from({"id": range(len(rewards)), "arm": "A", "reward": rewards}, id="id")
    return bandit


def is_refitted(bandit, id, reward):
    """The whole posterior, or one block of particles, whose fit begins at the mode."""
    with (
        mock.patch.object(Posterior, "fitted", wraps=Posterior.fitted) as whole,
        mock.patch.object(Update, "_at_mode", autospec=True, side_effect=Update._at_mode) as block,
    ):
        bandit.update("A", reward, id=id)
    return whole.called or block.called


@pytest.mark.parametrize("discount", [1, 0.9])
@pytest.mark.parametrize(
    ("n", "sampler"), [(60, "particles"), pytest.param(400, "NUTS", marks=pytest.mark.slow)]
)
def test_slight_rows_are_taken_back_by_a_sampler(n, sampler, discount, tmp_path, request):
    if sampler == "NUTS":
        request.getfixturevalue("nuts_costs_nothing")
    rewards, model = np.random.default_rng(0).normal(size=n), bb.models.gaussian(["A", "B"])
    bandit = fed(model, rewards, inference="mcmc", discount=discount)
    bandit.update("B", 0.0)
    assert bandit.view().live.method.startswith(sampler)
    refits = 0
    for id in range(30):
        rewards[id] += 1
        refits += is_refitted(bandit, id, rewards[id])
        bandit.choose()
    assert refits < 8
    mean, variance = np.array([discount * rewards.sum(), 1]) / (discount * n + 1)
    looked = draws_of(bandit.posterior(), "expected_reward")[:, 0]
    assert_mean(np.c_[looked, (looked - mean) ** 2], [mean, variance], 1000)
    acted = np.array([bandit.draw()["expected_reward"].values[0] for _ in range(600)])
    assert_mean(np.c_[acted, (acted - mean) ** 2], [mean, variance], 200)
    assert not bandit.diagnose().sampler_problems
    bandit.save(tmp_path / "bandit.nc")
    loaded = bb.load(tmp_path / "bandit.nc", model)
    assert all(loaded.draw().equals(bandit.draw()) for _ in range(3))


@pytest.mark.slow
def test_a_posterior_widens_again_when_its_only_row_is_withdrawn():
    """Reweighted particles would lack the tails, while their weights still looked even."""
    model, squares, x = bb.models.linear(["A", "B"], 4, sigma=1.5), [], np.eye(4)[:1]
    for seed in range(150):
        bandit = bb.Bandit(model, context=["x"], inference="mcmc", random_seed=seed)
        bandit.update("A", 0.0, {"x": x[0]}, id=0)
        for _ in range(200):  # They use up the particles, which then move.
            bandit.choose({"x": x[0]})
        bandit.update("A", 0.0, {"x": x[0]}, id=0, repeats=0)
        squares.append(np.mean(bandit.view().live.sample_values(x, 500)[0, :, 0] ** 2))
    assert_mean(squares, 1.5**2)


def test_what_a_row_ruled_out_comes_back():
    model = build(lambda: pm.Uniform("reward", 0, pm.Uniform("top", 1, 10, **ARM), **ARM), 2)
    bandit = fed(model, [9.9, 1, 1], inference="mcmc")
    assert is_refitted(bandit, 0, 1.0)
    assert_mean(draws_of(bandit.posterior(), "top")[:, 0], 0.9 / 0.495, 1000)


@pytest.mark.parametrize("inference", ["conjugate", "mcmc"])
def test_a_typing_error_leaves_no_trace(inference):
    typo = 1e19 if inference == "conjugate" else 300.0
    bandit = fed(bb.models.gamma_exponential(["A", "B"]), [1.5] * 30 + [typo], inference=inference)
    assert is_refitted(bandit, 30, 1.0)
    assert_mean(1 / draws_of(bandit.posterior(), "expected_reward")[:, 0], 34 / 48, 1000)


def clicks_and_calls():
    def body():
        p, rate = pm.Beta("p", 1, 1, **ARM), pm.Gamma("rate", 2, 1, **ARM)
        pm.Bernoulli("click", p, **ARM)
        pm.Poisson("calls", rate, **ARM)
        pm.Deterministic("expected_reward", p - rate, **ARM)

    model = build(body, 2)
    model.outcomes = ["click", "calls"]
    return model


EXACT = {
    "additive": bb.models.beta_bernoulli,
    "categories": bb.models.dirichlet_categorical,
    "Gaussian": bb.models.gaussian,
    "unknown noise": bb.models.normal_inverse_gamma,
    "hurdle": lambda arms: bb.models.hurdle_revenue(arms, noise=0.5),
    "product": lambda arms: clicks_and_calls(),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_posterior_is_as_if_it_had_always_been_told_so(name):
    model = EXACT[name](["A", "B"])
    rng, bandit = np.random.default_rng(0), bb.Bandit(model, discount=0.9)
    for _ in range(25):
        columns = {key: rng.integers(2, size=3) for key in bandit.view().problem.outcomes.names}
        columns |= {"id": rng.choice(20, 3, replace=False), "arm": rng.choice(["A", "B"], 3)}
        bandit.update_from(pd.DataFrame(columns), id="id")
    rebuilt = bandit.with_model(model).view().live
    assert are_close(rebuilt.state, bandit.view().live.state)
