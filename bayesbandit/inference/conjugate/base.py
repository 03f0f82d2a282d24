"""What the conjugate families have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numba
import numpy as np

from bayesbandit.inference.marginals import Marginals
from bayesbandit.inference.posterior import Posterior
from bayesbandit.problem.conjugacy.matching import ArmMatch
from bayesbandit.problem.distributions.value_map import value_map
from bayesbandit.problem.likelihood import Likelihood
from bayesbandit.problem.reading.model_graph import BanditModel
from bayesbandit.problem.rows import ARM, COUNT, REWARD
from bayesbandit.randomness import Stream


class ConjugatePosterior(Posterior):
    """A posterior held in one array, ``state``, shaped (replication, block, ...)."""

    def __init__(
        self, model: BanditModel, prior: np.ndarray, replications: int, rng: np.random.Generator
    ) -> None:
        super().__init__(model, replications)
        self.prior = prior
        self.state = np.repeat(prior[None], replications, axis=0)
        self._stream = Stream(rng)
        self._values_are_parameters = [model.value] == model.parameters

    @abstractmethod
    def _draw(self, boxed_rng: Any, n: int) -> np.ndarray:
        """Parameters, shaped (replication, draw, parameter)."""

    @abstractmethod
    def _mean_rewards(self, contexts: np.ndarray) -> Marginals | None: ...

    @abstractmethod
    def _log_prior_over_posterior(self) -> tuple[np.ndarray, float]:
        """Parameters near the centre of the first replication, and that log ratio there."""

    def draw_parameters(self, n: int) -> np.ndarray:
        return self._draw(self._stream.boxed, n)

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        parameters = self._draw(self._stream.boxed, 1)
        if self._values_are_parameters:
            return parameters[:, 0]
        return self.model.values(parameters, contexts)[:, 0]

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        mapping = self.model.derive(value_map)
        means = mapping and self._mean_rewards(contexts)
        return means.transformed(*mapping) if mapping and means else None

    def fade(self, factor: float) -> None:
        self.state = self.prior + factor * (self.state - self.prior)

    def peek(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self._draw(Stream(rng).boxed, n)

    def log_evidence(self, rows: np.ndarray) -> float:
        """The log marginal likelihood of ``rows``, which are all that the posterior has seen."""
        # Bayes' rule, solved for its denominator, holds at any one point.
        parameters, log_ratio = self._log_prior_over_posterior()
        pointwise = self.model.derive(Likelihood).pointwise(parameters[None], rows)
        return float(pointwise[0] @ rows[:, COUNT] + log_ratio)

    def snapshot(self) -> np.ndarray:
        return self.state.copy()

    def restore(self, snapshot: np.ndarray) -> None:
        self.state = snapshot

    def get_state(self) -> dict[str, np.ndarray]:
        return {"state": self.state}

    def set_state(self, state: Mapping[str, np.ndarray]) -> bool:
        self.state = np.array(state["state"], dtype=float).reshape(self.state.shape)
        return True


class AdditivePosterior(ConjugatePosterior):
    """Two hyperparameters per arm, to which each round adds.

    ``increments[likelihood]`` has a row for each, of weights on (1, y, c, c·y), where y is the
    reward and c the likelihood's known number.
    """

    increments: Mapping[str, list[list[int]]]

    def __init__(
        self, model: BanditModel, match: ArmMatch, replications: int, rng: np.random.Generator
    ) -> None:
        super().__init__(model, match.prior, replications, rng)
        self.match = match
        self._weights = np.array(self.increments[match.likelihood], dtype=float)

    def update(self, rows: np.ndarray) -> None:
        _add(self.state, rows, self.match.known.for_rows(rows), self._weights)


@numba.njit(cache=True)
def known_for(known: np.ndarray, replication: int, row: int, arm: int) -> np.ndarray:
    """One round's numbers, from the table that ``Known.for_rows`` gives."""
    return known[0, 0, arm] if known.shape[2] > 1 else known[replication, row, 0]


@numba.njit(cache=True)
def _add(state: np.ndarray, rows: np.ndarray, known: np.ndarray, weights: np.ndarray) -> None:
    for r in range(rows.shape[0]):
        for i in range(rows.shape[1]):
            arm, y = int(rows[r, i, ARM]), rows[r, i, REWARD]
            c = known_for(known, r, i, arm)[0]
            for j in range(2):
                step = weights[j, 0] + weights[j, 1] * y + c * (weights[j, 2] + weights[j, 3] * y)
                state[r, arm, j] += rows[r, i, COUNT] * step
