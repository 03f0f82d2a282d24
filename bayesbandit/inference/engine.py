"""What an engine is: pure functions from one state of a posterior to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.model.problem import Problem, per_problem
from bayesbandit.numerics import AT_ONCE
from bayesbandit.randomness import Stream, generator
from bayesbandit.schema.labels import Arms
from bayesbandit.schema.rows import Rows, Timeline

# The normal scores at which a contest reads each arm's quantiles. They give P(best) to 0.00001, or
# roughly, to 0.003. A crowd of arms takes every fourth of the fine ones.
_FINE, _ROUGH, _CROWD = np.linspace(-8, 8, 801), np.linspace(-4, 4, 65), 500
_TIED = 1e-4  # If more of an arm's mass falls on the same floats, only draws can break its ties.
# On these scales a quantile is nearly a cubic in its score, so four of them give all rough ones.
_SCALES = {
    special.betaincinv: (special.logit, special.expit),
    special.gammaincinv: (np.log, np.exp),
}
_FOUR = special.roots_hermitenorm(4)[0]
_CUBIC = np.linalg.solve(np.vander(_FOUR).T, np.vander(_ROUGH, 4).T)


class Marginals(NamedTuple):
    """Each value is ``shift + scale * X``, or ``shift + scale / X`` if ``is_reciprocal``.

    Attributes
    ----------
    cdf_and_quantile
        SciPy's functions for X, which take ``shapes`` and then the point or level.
    expectation : ndarray
        E[X], or E[1/X]. It may be infinite, or NaN where it is undefined.
    """

    cdf_and_quantile: tuple[Any, Any]
    shapes: tuple[np.ndarray, ...]
    expectation: np.ndarray
    scale: np.ndarray
    shift: np.ndarray | float = 0.0
    is_reciprocal: bool = False
    are_independent: bool = True

    def transformed(self, scale: np.ndarray, shift: np.ndarray) -> "Marginals":
        return self._replace(scale=scale * self.scale, shift=scale * self.shift + shift)

    @np.errstate(invalid="ignore")
    def mean(self) -> np.ndarray:
        return self.shift + np.where(self.scale == 0, 0.0, self.scale * self.expectation)

    def at(self, index: Any) -> "Marginals":
        """With each array indexed so."""
        arrays = np.broadcast_arrays(self.expectation, self.scale, self.shift, *self.shapes)
        expectation, scale, shift, *shapes = (array[index] for array in arrays)
        return self._replace(expectation=expectation, scale=scale, shift=shift, shapes=(*shapes,))

    @np.errstate(all="ignore")
    def value(self, x: np.ndarray) -> np.ndarray:
        spread = self.scale / x if self.is_reciprocal else self.scale * x
        return self.shift + np.where(self.scale == 0, 0.0, spread)

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        levels = np.where((self.scale > 0) != self.is_reciprocal, level, 1 - level)
        return self.value(self.cdf_and_quantile[1](*self.shapes, levels))

    def prob_best(self, available: np.ndarray) -> np.ndarray | None:
        """For one replication; None where quadrature cannot be trusted."""
        contest = self.contest(available, is_rough=False)
        return contest[0][0] if contest else None

    @np.errstate(all="ignore")
    def contest(self, available: np.ndarray, is_rough: bool) -> tuple[np.ndarray, ...] | None:
        """P(best) and expected loss, shaped (replication, arm). None if arms tie or are dependent.

        Quantiles are what costs, so arms with the same posterior share a row of a table of them.
        """
        if not self.are_independent:
            return None
        keys = np.array(np.broadcast_arrays(self.scale, self.shift, *self.shapes))
        order = np.lexsort(flat := keys.reshape(len(keys), -1))
        is_new = np.diff(flat[:, order], prepend=np.nan).any(axis=0)
        (rows := np.empty(keys.shape[1:], np.int64)).flat[order] = is_new.cumsum() - 1
        distinct = self.at(np.unravel_index(order[is_new, None], rows.shape))

        levels = special.ndtr(_ROUGH if is_rough else _FINE[:: 4 if rows.size > _CROWD else 1])
        if (quantile := self.cdf_and_quantile[1]) in _SCALES and is_rough:
            there, back = _SCALES[quantile]
            x = back(there(quantile(*distinct.shapes, special.ndtr(_FOUR))) @ _CUBIC)
        else:
            x = quantile(*distinct.shapes, levels)
        table = np.sort(distinct.value(x))
        if not np.isfinite(table).all() or ((np.diff(table) == 0) @ np.diff(levels)).max() > _TIED:
            return None

        leaders = np.where(available, table[rows, len(levels) // 2], -np.inf).argmax(axis=1)
        chances, losses, means = np.zeros(rows.shape), np.zeros((len(rows), 1)), self.mean()
        logs = np.log(levels / levels[-1])
        _sweep(table, logs, rows, np.flatnonzero(available), leaders, chances, losses)
        losses = losses + (np.take_along_axis(means, leaders[:, None], axis=1) - means)
        return chances / chances.sum(axis=1, keepdims=True), np.where(available, losses, np.inf)


@kernel(error_model="numpy")
def _sweep(
    table: np.ndarray,
    logs: np.ndarray,
    rows: np.ndarray,
    arms: np.ndarray,
    leaders: np.ndarray,
    chances: np.ndarray,
    losses: np.ndarray,
) -> None:
    """Go up from the leader's lowest quantile, in cells in which no arm passes more than two.

    A cell holds a known share of the law of the maximum. That is divided among the arms by how much
    each raises the log of its CDF there, which treats equal arms equally. The leader's loss is the
    area between its CDF and the maximum's.
    """
    last = len(logs) - 1
    for r, leader in enumerate(leaders):
        places = np.zeros(rows.shape[1], np.int64)
        heights, rises = np.zeros(len(places)), np.zeros(len(places))
        x = before = table[rows[r, leader], 0]
        law = gap = 0.0
        while x < np.inf:
            following, rise, total = np.inf, 0.0, 0.0
            for arm in arms:
                row, j = rows[r, arm], int(places[arm])
                while j < last and table[row, j + 1] <= x:
                    j += 1
                height = 0.0
                if j < last:
                    share = max(x - table[row, j], 0.0) / (table[row, j + 1] - table[row, j])
                    height = logs[j] + (share * (logs[j + 1] - logs[j]) if share > 0 else 0.0)
                    following = min(following, float(table[row, min(j + 2, last)]))
                places[arm], rises[arm], heights[arm] = j, height - heights[arm], height
                rise, total = rise + float(rises[arm]), total + height
            mass, law = np.exp(total) - law, np.exp(total)
            if x > before and rise > 0:
                for arm in arms:
                    chances[r, arm] += mass / rise * rises[arm]
            losses[r, 0] += (x - before) * (gap + np.exp(heights[leader]) - law) / 2
            before, x, gap = x, following, np.exp(heights[leader]) - law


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


@per_problem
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
