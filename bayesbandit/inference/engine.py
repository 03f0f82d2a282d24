"""What an engine is: pure functions from one state of a posterior to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from bayesbandit.errors import DataError
from bayesbandit.inference.marginals import Marginals
from bayesbandit.model.problem import Problem, remembered
from bayesbandit.numerics import AT_ONCE
from bayesbandit.randomness import Stream, generator
from bayesbandit.schema.labels import Arms
from bayesbandit.schema.rows import Rows, Timeline

TOLERANCE = 0.004
"""The standard error in P(best) that a look aims at, where draws are cheap."""

CHAIN_DRAWS, N_CHAINS = 1000, 4
"""A fit, as PyMC makes one by default."""

REFIT_DRAWS = N_CHAINS * CHAIN_DRAWS

STACKED, SEPARATE = 100, 10
"""Replications to play side by side: if they are sampled together, and if one by one. More would
gain little, and leave workers idle."""

MOST_ITERATIONS = 100
"""Whatever has not settled after so many steps never will."""

_BATCH_RANGE = 100, 20_000  # Independent draws that are made at once.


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
    stride : int
        One draw in so many is the chain's own. The others are recycled from its way there.
    """

    parameters: np.ndarray
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    redundancy: float = 0.0
    block: int = 1
    stride: int = 1


class Chains(NamedTuple):
    """Independent chains from one posterior, and the error in P(best) that they should reach.

    ``batches`` gives the endless batches of a chain, by its number. Draw ``i`` of one may be
    correlated with draw ``i`` of the next, or else with the rest of its ``block``.
    """

    batches: Callable[[int], Iterator[Draws]]
    tolerance: float = TOLERANCE


class Refit(NamedTuple):
    """A fit from the prior: draws shaped (draw, parameter), and the log marginal likelihood."""

    parameters: np.ndarray
    log_evidence: float
    log_evidence_error: float

    @classmethod
    def pooled(cls, draws: list[np.ndarray], log_evidences: list[float]) -> "Refit":
        """From independent runs, whose spread gives the error."""
        evidence = special.logsumexp(log_evidences, b=1 / len(draws))
        error = np.std(log_evidences, ddof=1) / np.sqrt(len(draws))
        return cls(np.concatenate(draws), float(evidence), float(error))


class Engine[State](ABC):
    """The programs that work out one problem's posteriors. It holds no data.

    A state has the posteriors of some independent replications, of which a live bandit has one.
    It is made of arrays, numbers, ``Rows``, lists and NamedTuples, and is never changed, unless
    the caller says ``donate``: that it has no further use for it. A new state that was made
    without that shares no array with the old one that a donation would write to.

    Rows are shaped (replication, row), with padding of weight zero, and their arrays may be reused
    after the call. A table of contexts has a row for each replication, or one for all.

    Attributes
    ----------
    inference : str
        The word for it in ``Bandit(inference=...)``.
    is_automatic : bool
        Whether "auto" may choose it.
    moves : bool
        Whether it is for models with moving parameters, in which case it can ``advance``.
    draws_are_independent : bool
        If so, they need no checks of convergence, and cost too little to be worth sparing.
    widest : int
        How many replications are best played side by side.
    """

    inference: ClassVar[str]
    is_automatic: ClassVar[bool] = True
    moves: ClassVar[bool] = False
    draws_are_independent = True
    widest = 250

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return engine_of, (self.problem, type(self))

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        """Why it cannot serve a problem, if so."""
        return None

    @abstractmethod
    def init(self, replications: int, stream: Stream) -> State:
        """The prior."""

    @abstractmethod
    def observe(
        self, state: State, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> State:
        """Raise the likelihood so far to the power ``discount``, and absorb rows, if any."""

    @abstractmethod
    def draw(self, state: State, n: int, stream: Stream, donate: bool) -> tuple[State, np.ndarray]:
        """Joint draws to act on, shaped (replication, draw, parameter)."""

    def advance(self, state: State, periods: int, stream: Stream, donate: bool) -> State:
        """Let the moving parameters take so many steps."""
        return state

    def log_evidence(self, state: State, rows: Rows) -> float:
        """The log marginal likelihood of the rows that one replication has absorbed."""
        return np.nan

    def draw_values(
        self, state: State, contexts: np.ndarray, n: int, stream: Stream, donate: bool
    ) -> tuple[State, np.ndarray]:
        """Joint draws of the arms' values, shaped (replication, draw, arm)."""
        state, parameters = self.draw(state, n, stream, donate)
        return state, self.problem.values(parameters, contexts)

    def marginals(self, state: State, contexts: np.ndarray) -> Marginals | None:
        """The exact distribution of each arm's value, where it is known."""
        return None

    def prior_atoms(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The prior as points shaped (point, parameter), with masses shaped (point, block).

        It has one block, or an independent one for each arm, on which alone its value rests.
        """
        return None

    def chains(self, state: State, seed: int) -> Chains:
        """For a look at one replication."""
        return _independent(self.problem, seed, lambda s, n: self.draw(state, n, s, False)[1][0])

    def refit(self, state: State, timeline: Timeline, seed: int) -> Refit:
        """Start again from the prior with one replication's rows, as a check on a state."""
        fresh = self.init(1, stream := Stream(np.random.default_rng(seed)))
        for rows, periods in timeline:
            fresh = self.observe(fresh, rows[None], stream, 1.0, False)
            fresh = self.advance(fresh, periods, stream, False)
        [parameters] = self.draw(fresh, REFIT_DRAWS, stream, False)[1]
        return Refit(parameters, self.log_evidence(fresh, rows) if len(rows) else 0.0, 0.0)

    def absorbed_likelihood(self, state: State) -> tuple[np.ndarray, np.ndarray] | None:
        """A few points, shaped (point, parameter), and at each the log likelihood that the first
        replication has taken in, up to a constant. A check compares it with the log's."""
        return None

    def amend(
        self, state: State, old: Rows, new: Rows, stream: Stream, discount: float
    ) -> State | None:
        """As ``observe``, but first take back old rows, at their present weights.

        None where that cannot be done right, and the posterior must be fitted again.
        """
        return None

    def among(self, state: State, replications: np.ndarray) -> State | None:
        """Enough of a state to draw from some of its replications, where that saves work."""
        return None

    def decorrelated(self, state: State) -> State:
        """For a copy whose draws must owe nothing to where its original's chains stood."""
        return state

    def renewal(self, is_kept: np.ndarray) -> Callable[[State], State] | None:
        """What gives all but some parameters their prior back, given those, if that is exact."""
        return None

    def method(self, state: State) -> str:
        """How it is working now, and why, where it has a choice."""
        return ""

    @property
    def reason(self) -> str:
        """Why it suits the problem, if it is for some problems only."""
        return ""


@remembered
def engine_of[E: Engine[Any]](problem: Problem, kind: type[E]) -> E:
    return kind(problem)


def prior_chains(problem: Problem, seed: int) -> Chains:
    """Independent draws of a prior that can be drawn from directly."""
    return _independent(problem, seed, lambda s, n: problem.prior.draw_parameters(s.rng, n))


def _independent(problem: Problem, seed: int, draw: Callable[[Stream, int], np.ndarray]) -> Chains:
    n = int(np.clip(2 * AT_ONCE // (problem.layout.size + len(problem.arms)), *_BATCH_RANGE))

    def batches(chain: int) -> Iterator[Draws]:
        stream = Stream(generator(seed, chain))
        while True:
            yield Draws(draw(stream, n))

    return Chains(batches)


def impossible(arms: Arms, rows: Rows) -> DataError:
    what = "These rewards are"
    if rows.outcomes.size == 1:
        what = f"The reward {rows.reward[0]:.15g} for arm {arms.labels[int(rows.arm[0])]!r} is"
    return DataError(
        f"{what} impossible under every value of the parameters that could be found, given the "
        "earlier data. Check the data, or widen the likelihood's support or the priors."
    )
