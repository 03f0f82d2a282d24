"""What the conjugate families have in common."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.inference.marginals import Marginals
from bayesbandit.inference.posterior import Draws, Posterior, Refit, batch_size
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import Stream
from bayesbandit.schema.rows import Rows

# The same rows, summed in another order, differ by less than this.
_ROUNDING = 1e-9
# Near enough to the centre for any posterior, and far enough for a wrong likelihood to show.
_TILTS = (0.0, -0.1, 0.1)
_LEAST_LEFT = 1e-4  # A subtraction that leaves less than this share has lost too many digits.
_REFIT_DRAWS = 4000
_NUMBERS_AT_ONCE = 1_000_000


class ExactPosterior(Posterior):
    """A posterior in closed form, which is all in ``state``. That has an axis of replications."""

    inference, is_exact = "conjugate", True
    family: ClassVar[str]
    is_additive = False  # Whether the state is positive, and each row adds to it.
    state: np.ndarray

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        super().__init__(problem, replications, rng)
        self._stream = Stream(rng)
        self._values_are_parameters = [problem.graph.value] == problem.graph.parameters

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return getattr(problem.conjugacy, "family", None) == cls.family

    @abstractmethod
    def draw(self, boxed_rng: Any, n: int) -> np.ndarray:
        """Parameters, shaped (replication, draw, parameter)."""

    @abstractmethod
    def log_posterior_over_prior(self, tilt: float) -> tuple[np.ndarray, float]:
        """A point of the first replication, ``tilt`` from its centre, and that log ratio there."""

    @abstractmethod
    def is_close(self, state: np.ndarray) -> bool:
        """Whether another state stands for this same posterior, rounding aside."""

    @abstractmethod
    def _means(self, contexts: np.ndarray) -> Marginals | None:
        """The distribution of each arm's mean reward, where it is known."""

    def draw_parameters(self, n: int) -> np.ndarray:
        return self.draw(self._stream.boxed, n)

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        parameters = self.draw(self._stream.boxed, 1)
        if self._values_are_parameters:
            return parameters[:, 0]
        return self.problem.values(parameters, contexts)[:, 0]

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        mapping = self.problem.value_map
        means = mapping and self._means(contexts)
        return means.transformed(*mapping) if mapping and means else None

    def withdraw(self, rows: Rows) -> bool:
        if not self.is_additive:
            return False
        before = self.state.copy()
        self.update(rows)
        self.state = before - (self.state - before)
        return bool(np.all(self.state > _LEAST_LEFT * before))

    def fork(self, rng: np.random.Generator) -> Self:
        twin: Self = copy.copy(self)
        twin.state, twin._stream = self.state.copy(), Stream(rng)
        return twin

    def chain(self, index: int, seed: int) -> Iterator[Draws]:
        stream = Stream(np.random.default_rng(seed))
        while True:
            yield Draws(self.draw(stream.boxed, batch_size(self.problem))[0])

    def refit(self, rows: Rows, seed: int) -> Refit:
        fresh = self._rebuilt(rows, seed)
        # Bayes' rule, solved for its denominator, holds at any one point.
        point, log_ratio = fresh.log_posterior_over_prior(0.0)
        log_likelihood = self.problem.likelihood.pointwise(point[None], rows)[0] @ rows.weight
        evidence = float(log_likelihood - log_ratio) if len(rows) else 0.0
        return Refit(fresh.draw_parameters(_REFIT_DRAWS)[0], evidence, 0.0)

    def absorbed_likelihood(self) -> tuple[np.ndarray, np.ndarray]:
        points, log_ratios = zip(*map(self.log_posterior_over_prior, _TILTS), strict=True)
        return np.array(points), np.array(log_ratios)

    def _rebuilt(self, rows: Rows, seed: int = 0) -> Self:
        fresh = type(self)(self.problem, 1, np.random.default_rng(seed))
        fresh.observe(rows[None])
        return fresh

    def snapshot(self) -> np.ndarray:
        return self.state.copy()

    def restore(self, snapshot: np.ndarray) -> None:
        self.state = snapshot

    def get_state(self) -> dict[str, np.ndarray]:
        return {"state": self.state}

    def set_state(self, state: Mapping[str, np.ndarray], rows: Rows) -> bool:
        # The stored state adds only the last bits, on which the same choices depend.
        stored = np.array(state.get("state", ()), dtype=float)
        rebuilt = self._rebuilt(rows)
        if is_ours := stored.shape == self.state.shape and rebuilt.is_close(stored):
            self.state = stored
        return is_ours


class ConjugatePosterior(ExactPosterior):
    """One family's posterior, whose state is shaped (replication, cell or block, ...).

    As a factor of a product it is given its own ``match``, and knows only that one's parameters.
    """

    def __init__(
        self, problem: Problem, replications: int, rng: np.random.Generator, match: Any = None
    ) -> None:
        super().__init__(problem, replications, rng)
        self.match: Any = match or problem.conjugacy
        self.prior = self._prior_state()
        self.state = np.repeat(self.prior[None], replications, axis=0)

    def _prior_state(self) -> np.ndarray:
        return self.match.prior

    def update(self, rows: Rows) -> None:
        self.absorb(rows.arm, rows.outcomes, rows.weight, self.match.known.for_rows(rows))

    @abstractmethod
    def absorb(
        self, cells: np.ndarray, outcomes: np.ndarray, weights: np.ndarray, known: np.ndarray
    ) -> None:
        """Take in entries shaped as rows are. One without weight may hold anything."""

    def hyperparameters(self) -> np.ndarray:
        return self.state

    @abstractmethod
    def draw_from(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        """As ``draw``, for these hyperparameters. A product may give only some cells' own."""

    @abstractmethod
    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals | None:
        """From each arm's hyperparameters and known numbers."""

    def draw(self, boxed_rng: Any, n: int) -> np.ndarray:
        return self.draw_from(self.hyperparameters(), boxed_rng, n)

    def is_close(self, state: np.ndarray) -> bool:
        return np.allclose(state, self.state, rtol=_ROUNDING, atol=0)

    def _means(self, contexts: np.ndarray) -> Marginals | None:
        return self.mean_rewards(self.hyperparameters(), self.match.known.for_arms(contexts))

    def fade(self, factor: float) -> None:
        self.state = self.prior + factor * (self.state - self.prior)


class AdditivePosterior(ConjugatePosterior):
    """Two hyperparameters per arm, to which each round adds.

    ``increments[likelihood]`` has a row for each, of coefficients on (1, y, c, c·y), where y is the
    reward and c the likelihood's known number.
    """

    increments: Mapping[str, list[list[int]]]
    is_additive = True

    @cached_property
    def _steps(self) -> np.ndarray:
        return np.array(self.increments[self.match.likelihood], dtype=float)

    def absorb(
        self, cells: np.ndarray, outcomes: np.ndarray, weights: np.ndarray, known: np.ndarray
    ) -> None:
        _add(self.state, cells, outcomes, weights, known, self._steps)


def in_pieces(rows: Rows, numbers_per_row: int) -> Iterator[Rows]:
    """Rows shaped (replication, row), so few at a time that their known numbers fit in memory."""
    step = max(_NUMBERS_AT_ONCE // (numbers_per_row * len(rows)), 1)
    for start in range(0, rows.shape[1], step):
        yield rows[:, start : start + step].copy()


@kernel()
def known_for(known: np.ndarray, replication: int, row: int, arm: int) -> np.ndarray:
    """One round's numbers, from the table that ``Known.for_rows`` gives."""
    return known[0, 0, arm] if known.shape[2] > 1 else known[replication, row, 0]


@kernel()
def _add(
    state: np.ndarray,
    arms: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    known: np.ndarray,
    steps: np.ndarray,
) -> None:
    for r in range(arms.shape[0]):
        for i in range(arms.shape[1]):
            if not weights[r, i]:
                continue
            arm, y = arms[r, i], outcomes[r, i, 0]
            c = known_for(known, r, i, arm)[0]
            for j in range(2):
                step = steps[j, 0] + steps[j, 1] * y + c * (steps[j, 2] + steps[j, 3] * y)
                state[r, arm, j] += weights[r, i] * step
