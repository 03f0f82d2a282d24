"""The one posterior behind choices, assignments, looks and studies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import ModelError
from bayesbandit.inference.marginals import Marginals
from bayesbandit.model.problem import Problem
from bayesbandit.schema.rows import Rows

TOLERANCE = 0.004
_WIDEST = 250
N_SAMPLES = 512
"""The draws behind a summary that a policy needs every round."""


@dataclass(frozen=True)
class Draws:
    """A batch of draws from one chain.

    Attributes
    ----------
    parameters : ndarray
        Shaped (draw, parameter).
    stats : dict
        The sampler's statistics, with a value for each draw.
    redundancy : float
        By how much shared ancestry inflates the variance of an average, less one.
    block : int
        The length of the runs within which consecutive draws are correlated.
    """

    parameters: np.ndarray
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    redundancy: float = 0.0
    block: int = 1


class Refit(NamedTuple):
    """A fit from the prior: draws shaped (draw, parameter), and the log marginal likelihood."""

    parameters: np.ndarray
    log_evidence: float
    log_evidence_error: float


class Belief(ABC):
    """What a policy reads. Arrays have a leading axis of replications.

    A table of ``contexts`` has a row for each replication, or one that holds for all.
    """

    problem: Problem

    @abstractmethod
    def sample_values(self, contexts: np.ndarray, n: int) -> np.ndarray:
        """Joint draws of the arms' values, shaped (replication, draw, arm)."""

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        """One such draw, shaped (replication, arm)."""
        return self.sample_values(contexts, 1)[:, 0]

    def prob_best(self, contexts: np.ndarray, available: np.ndarray | None) -> np.ndarray:
        return mean_best_shares(self.sample_values(contexts, N_SAMPLES), available)

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        """The exact distribution of each arm's value, where it is known."""
        return None


class Posterior(Belief):
    """The posteriors of independent replications of one bandit. A live bandit has one.

    An engine is a subclass, listed in ``engines.ENGINES``.

    Attributes
    ----------
    inference : str
        The word for it in ``Bandit(inference=...)``.
    is_exact : bool
        Exact posteriors give independent draws, and cost too little to be worth skipping.
    tolerance : float
        The standard error in P(best) that a look aims at: larger where draws are dear.
    """

    inference: ClassVar[str]
    is_exact: ClassVar[bool]
    tolerance = TOLERANCE

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        self.problem, self.replications = problem, replications

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return True

    @classmethod
    def widest(cls, problem: Problem) -> int:
        """How many replications are best played side by side."""
        return _WIDEST

    @property
    def method(self) -> str:
        """How it is working now, and why, where the engine has a choice."""
        return ""

    def decorrelate(self) -> None:
        """Called on a copy whose draws must owe nothing to where its original's chains stood."""
        return

    def observe(self, rows: Rows, discount: float = 1.0) -> None:
        """Begin a period: discount the past, and absorb rows shaped (replication, row)."""
        if discount < 1:
            self.fade(discount)
        if rows.arm.size:
            self.update(rows)

    @abstractmethod
    def update(self, rows: Rows) -> None:
        """Absorb rows shaped (replication, row). Their arrays may be reused after the call."""

    def withdraw(self, rows: Rows) -> bool:
        """Take back rows that one replication absorbed, at their present weights.

        False where that cannot be done right. The posterior must then be restored or dropped.
        """
        return False

    @abstractmethod
    def fade(self, factor: float) -> None:
        """Raise the likelihood of everything seen so far to the power ``factor``."""

    @abstractmethod
    def draw_parameters(self, n: int) -> np.ndarray:
        """Joint draws to act on, shaped (replication, draw, parameter)."""

    def sample_values(self, contexts: np.ndarray, n: int) -> np.ndarray:
        return self.problem.values(self.draw_parameters(n), contexts)

    @abstractmethod
    def fork(self, rng: np.random.Generator) -> Self:
        """The same posterior with its own randomness. Using either leaves the other as it was."""

    @abstractmethod
    def chain(self, index: int, seed: int) -> Iterator[Draws]:
        """Endless batches of draws for a look at one replication. It changes nothing.

        Chains are independent. Draw ``i`` of one batch may be correlated with draw ``i`` of the
        next, or else with the rest of its ``block``.
        """

    @abstractmethod
    def refit(self, rows: Rows, seed: int) -> Refit:
        """Start again from the prior with these merged rows, as a check. It changes nothing."""

    @abstractmethod
    def absorbed_likelihood(self) -> tuple[np.ndarray, np.ndarray]:
        """A few points, shaped (point, parameter), and at each the log likelihood that the first
        replication has taken in, up to a constant. A check compares it with the log's."""

    @abstractmethod
    def snapshot(self) -> Any:
        """Whatever ``restore`` needs to undo the updates that follow."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None: ...

    @abstractmethod
    def get_state(self) -> dict[str, np.ndarray]:
        """Numeric arrays from which ``set_state`` continues exactly, given the generator."""

    @abstractmethod
    def set_state(self, state: Mapping[str, np.ndarray], rows: Rows) -> bool:
        """Take over a state that was made from ``rows``, perhaps under quite another problem.

        False, with nothing changed, unless it is shown to be this problem's posterior.
        """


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


def batch_size(problem: Problem) -> int:
    """How many independent draws to make at once: about half a million numbers."""
    return int(np.clip(500_000 // (problem.layout.size + len(problem.arms)), 100, 20_000))


def prior_chain(problem: Problem, index: int, seed: int) -> Iterator[Draws]:
    """Independent draws of a prior that can be drawn from directly."""
    rng = np.random.default_rng(seed)
    while True:
        yield Draws(problem.prior.draw_parameters(rng, batch_size(problem)))
