"""An engine needs a few functions, and nothing else has to know of it."""

import copy
from collections import namedtuple
from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_mean, frequencies, log_of, simulate
from scipy import special

import bayesbandit as bb
from bayesbandit.inference import engines
from bayesbandit.inference.engine import Engine

MODEL = bb.models.beta_bernoulli(["A", "B"])


class Weighted(NamedTuple):
    points: np.ndarray
    log_weights: np.ndarray


class Toy(Engine[Weighted]):
    """Importance sampling from the prior."""

    inference, is_automatic = "toy", False

    def init(self, replications, stream):
        points = self.problem.prior.draw_parameters(stream.rng, 20_000 // replications)
        return Weighted(points, np.zeros((replications, len(points))))

    def observe(self, state, rows, stream, discount, donate):
        pointwise = self.problem.likelihood.pointwise
        gains = [pointwise(state.points, rows[r]) @ rows.weight[r] for r in range(len(rows))]
        return Weighted(state.points, discount * state.log_weights + gains)

    def draw(self, state, n, stream, donate):
        chances = special.softmax(state.log_weights, axis=1)
        return state, np.array([stream.rng.choice(state.points, n, p=own) for own in chances])

    def log_evidence(self, state, rows):
        return special.logsumexp(state.log_weights, b=1 / len(state.points))


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr(engines, "ENGINES", [*engines.ENGINES, Toy])
    bandits = [bb.Bandit(MODEL, inference=word, random_seed=0) for word in ("toy", "conjugate")]
    for bandit in bandits:
        bandit.update_from(log_of(A=[1, 0, 1], B=[0, 1]).assign(id=range(5)), id="id")
        bandit.update("B", 0, id=4)
    return bandits


def test_it_chooses_and_looks(pair):
    toy, exact = pair
    # The weights are worth about 8,000 draws.
    np.testing.assert_allclose(toy.prob_best(), exact.prob_best(), atol=4 * 0.006)
    np.testing.assert_allclose(frequencies(toy, 1000), exact.prob_best(), atol=4 * 0.012)
    assert toy.diagnose().log_evidence == pytest.approx(exact.diagnose().log_evidence, abs=0.04)
    assert toy.summary().index.tolist() == ["A", "B"]


def test_it_is_saved_and_copied(pair, tmp_path):
    toy, _ = pair
    toy.save(tmp_path / "toy.nc")
    twins = [bb.load(tmp_path / "toy.nc", MODEL), copy.deepcopy(toy)]
    expected = [toy.choose() for _ in range(50)]
    for twin in twins:
        assert twin.inference == "toy"
        assert [twin.choose() for _ in range(50)] == expected


def test_it_plays_a_study(pair):
    agents = {word: bb.Bandit(MODEL, inference=word) for word in ("toy", "conjugate")}
    regret = simulate(agents, MODEL, horizon=20, replications=40)["regret"].isel(t=-1)
    assert_mean((regret.sel(agent="toy") - regret.sel(agent="conjugate")).squeeze(), 0)


def test_a_saved_state_of_another_shape_is_rebuilt(pair, tmp_path, monkeypatch):
    toy, exact = pair
    toy.save(tmp_path / "toy.nc")
    monkeypatch.setitem(
        globals(), "Weighted", namedtuple("Weighted", "points log_weights more", defaults=[0])
    )
    loaded = bb.load(tmp_path / "toy.nc", MODEL)
    assert len(loaded.view().posterior.state) == 3
    np.testing.assert_allclose(loaded.prob_best(), exact.prob_best(), atol=4 * 0.006)
