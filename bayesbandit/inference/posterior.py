"""The one posterior behind choices, assignments, looks and studies."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import ModelError
from bayesbandit.inference.engine import Engine, Refit
from bayesbandit.inference.marginals import Marginals
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import Stream
from bayesbandit.schema.rows import Rows, Timeline

N_SAMPLES = 512
"""The draws behind a summary that a policy needs every round."""


class Belief(ABC):
    """What a policy reads. Arrays have a leading axis of replications.

    A table of ``contexts`` has a row for each replication, or one that holds for all.
    """

    problem: Problem

    @abstractmethod
    def sample_values(self, contexts: np.ndarray, n: int) -> np.ndarray:
        """Joint draws of the arms' values, shaped (replication, draw, arm)."""

    def prob_best(self, contexts: np.ndarray, available: np.ndarray | None) -> np.ndarray:
        return mean_best_shares(self.sample_values(contexts, N_SAMPLES), available)

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        """The exact distribution of each arm's value, where it is known."""
        return None


class Posterior(Belief):
    """An engine, its latest state and a source of randomness. A live bandit has one replication.

    Since a state is a value, a snapshot is ``posterior.state``, and assigning it rolls back.

    Parameters
    ----------
    engine : Engine
    state
    rng : numpy.random.Generator or Stream
    donates : bool
        Whether nobody keeps a state but through ``fork``, so that it may be updated in place.
    """

    def __init__(
        self,
        engine: Engine[Any],
        state: Any,
        rng: np.random.Generator | Stream,
        donates: bool = False,
    ) -> None:
        self.engine, self.problem, self.state = engine, engine.problem, state
        self.stream = rng if isinstance(rng, Stream) else Stream(rng)
        self._donates = self._is_own = donates

    @classmethod
    def prior(
        cls, engine: Engine[Any], replications: int, rng: np.random.Generator, donates: bool = False
    ) -> "Posterior":
        return cls(engine, engine.init(replications, stream := Stream(rng)), stream, donates)

    @classmethod
    def fitted(
        cls, engine: Engine[Any], timeline: Timeline, rng: np.random.Generator
    ) -> "Posterior":
        """Of one replication."""
        posterior = cls.prior(engine, 1, rng)
        posterior.follow(timeline)
        return posterior

    def observe(self, rows: Rows, discount: float = 1.0) -> None:
        """Discount the past, and absorb rows shaped (replication, row)."""
        if discount < 1 or rows.arm.size:
            self.state = self.engine.observe(self.state, rows, self.stream, discount, self._is_own)
            self._is_own = self._donates

    def advance(self, periods: int) -> None:
        if periods and self.problem.moves:
            self.state = self.engine.advance(self.state, periods, self.stream, self._is_own)
            self._is_own = self._donates

    def follow(self, timeline: Timeline, replications: int = 1) -> bool:
        """Give each replication the same rows."""
        for rows, periods in timeline:
            self.observe(
                rows[None][np.zeros(replications, int)] if replications > 1 else rows[None]
            )
            self.advance(periods)
        return True

    def amend(self, old: Rows, new: Rows, discount: float = 1.0) -> bool:
        """As ``observe``, but first take back old rows. False, with no change, if it cannot."""
        if not old.arm.size:
            self.observe(new, discount)
        elif (state := self.engine.amend(self.state, old, new, self.stream, discount)) is None:
            return False
        else:
            self.state = state
        return True

    def draw_parameters(self, n: int) -> np.ndarray:
        """Joint draws to act on, shaped (replication, draw, parameter)."""
        self.state, parameters = self.engine.draw(self.state, n, self.stream, self._is_own)
        return parameters

    def sample_values(self, contexts: np.ndarray, n: int) -> np.ndarray:
        self.state, values = self.engine.draw_values(
            self.state, contexts, n, self.stream, self._is_own
        )
        return values

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        return self.engine.marginals(self.state, contexts)

    def fork(self, rng: np.random.Generator) -> "Posterior":
        """The same posterior with its own randomness. Using either leaves the other as it was."""
        self._is_own = False
        twin = Posterior(self.engine, self.engine.decorrelated(self.state), rng)
        twin._donates = self._donates
        return twin

    def refit(self, timeline: Timeline, seed: int) -> Refit:
        return self.engine.refit(self.state, timeline, seed)

    @property
    def method(self) -> str:
        return self.engine.method(self.state)


def best_shares(values: np.ndarray, available: np.ndarray | None = None) -> np.ndarray:
    """One for the best arm along the last axis, split evenly among ties."""
    if available is not None:
        values = np.where(available, values, -np.inf)
    is_best = values == values.max(axis=-1, keepdims=True)
    if available is not None:
        is_best &= available
    n_best = is_best.sum(axis=-1, keepdims=True)
    if not n_best.all():
        raise undefined_value()
    return is_best / n_best


def mean_best_shares(values: np.ndarray, available: np.ndarray | None = None) -> np.ndarray:
    """The mean of ``best_shares`` over the draws of values shaped (replication, draw, arm)."""
    arms = np.arange(values.shape[2]) if available is None else np.flatnonzero(available)
    _count_best(values, arms, shares := np.zeros(values.shape[::2]))
    if np.isnan(shares).any():
        raise undefined_value()
    return shares / values.shape[1]


@kernel(error_model="numpy")
def _count_best(values: np.ndarray, arms: np.ndarray, counts: np.ndarray) -> None:
    """Draws are the inner loop, which has no branch and so runs on whole vectors."""
    tops, ties = np.empty(values.shape[1]), np.empty(values.shape[1])
    for r in range(len(values)):
        tops[:], ties[:] = -np.inf, 0.0
        own = np.ascontiguousarray(values[r].T)
        for arm in arms:
            for i in range(len(tops)):
                tops[i] = np.maximum(tops[i], own[arm, i])
        for arm in arms:
            for i in range(len(tops)):
                ties[i] += own[arm, i] == tops[i]
        shares = 1 / ties
        for arm in arms:
            counts[r, arm] = np.dot(shares, 1.0 * (own[arm] == tops))


def undefined_value() -> ModelError:
    return ModelError(
        "An arm's value is NaN for some parameters that the model allows. Check "
        "'expected_reward' and the parameters of 'reward', and narrow the priors if need be."
    )
