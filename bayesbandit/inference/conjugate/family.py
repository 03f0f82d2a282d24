"""What the conjugate families have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.inference.marginals import Marginals


class Family(ABC):
    """One family's posterior, as functions of a state shaped (replication, cell or block, ...).

    It knows only the parameters of its ``match``.
    """

    name: ClassVar[str]
    is_additive = False  # Whether the state is positive, and each row adds to it.

    def __init__(self, match: Any) -> None:
        self.match = match

    @cached_property
    def prior(self) -> np.ndarray:
        """The state of one replication before any rows."""
        return self.match.prior

    @abstractmethod
    def absorb(self, state: np.ndarray, *entries: np.ndarray) -> None:
        """In place, the parts of an ``Entries``. One without weight may hold anything."""

    def fade(self, state: np.ndarray, factor: float) -> None:
        """In place."""
        state[:] = self.prior + factor * (state - self.prior)

    def hyperparameters(self, state: np.ndarray) -> np.ndarray:
        return state

    @abstractmethod
    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        """Shaped (replication, draw, parameter), for these cells' hyperparameters."""

    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals | None:
        """From each arm's hyperparameters and known numbers."""
        return None

    @abstractmethod
    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        """For one replication: a point ``tilt`` from its centre, and that log ratio there."""


class AdditiveFamily(Family):
    """Two hyperparameters per arm, to which each round adds.

    ``increments[likelihood]`` has a row for each, of coefficients on (1, y, c, c·y), where y is the
    reward and c the likelihood's known number.
    """

    increments: Mapping[str, list[list[int]]]
    is_additive = True

    @cached_property
    def _steps(self) -> np.ndarray:
        return np.array(self.increments[self.match.likelihood], dtype=float)

    def absorb(self, state: np.ndarray, *entries: np.ndarray) -> None:
        _add(state, self._steps, *entries)


@kernel()
def known_for(known: np.ndarray, replication: int, row: int, arm: int) -> np.ndarray:
    """One round's numbers, from the table that ``Known.for_rows`` gives."""
    return known[0, 0, arm] if known.shape[2] > 1 else known[replication, row, 0]


@kernel()
def _add(
    state: np.ndarray,
    steps: np.ndarray,
    arms: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    known: np.ndarray,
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
