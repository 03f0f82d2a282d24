"""What a policy sees when it chooses."""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from scipy import special

from bayesbandit.inference.estimate import Estimate, best_shares, undefined_value
from bayesbandit.inference.marginals import Marginals
from bayesbandit.inference.posterior import Posterior
from bayesbandit.problem.contexts import NO_CONTEXT
from bayesbandit.problem.distributions.value_map import value_map
from bayesbandit.problem.reading.model_graph import BanditModel
from bayesbandit.problem.rows import ARM, COUNT, REWARD

N_SAMPLES = 512
_SETTLED, _TIED, _UNDEFINED = range(3)


class Tally(NamedTuple):
    """Each arm's discounted pulls and summed rewards, and the plain number of observations."""

    pulls: np.ndarray
    totals: np.ndarray
    observations: float

    @classmethod
    def empty(cls, replications: int, n_arms: int) -> "Tally":
        return cls(np.zeros((replications, n_arms)), np.zeros((replications, n_arms)), 0.0)

    def extended(
        self, rows: np.ndarray, periods: np.ndarray, n_periods: int, discount: float
    ) -> "Tally":
        """With more rows, of one replication or of each. ``periods`` count from now."""
        rows = rows if rows.ndim == 3 else rows[None]
        pulls, totals = self.pulls.copy(), self.totals.copy()
        added = _tally(pulls, totals, rows, periods, n_periods, discount)
        return Tally(pulls, totals, self.observations + added)


class Situation:
    """The posterior, the counts, the context and the available arms.

    Arrays are shaped (replication, arm), and a live bandit has one replication.

    Attributes
    ----------
    rng : numpy.random.Generator
        The source of all of a policy's randomness.
    """

    def __init__(
        self,
        model: BanditModel,
        posterior: Posterior | None,
        tally: Callable[[], Tally],
        rng: np.random.Generator,
    ) -> None:
        self._model, self._tracked, self._tally, self.rng = model, posterior, tally, rng
        self._everything = self.available = np.ones(len(model.arms), dtype=bool)
        self._contexts = NO_CONTEXT

    def set(self, contexts: np.ndarray, available: np.ndarray | None = None) -> "Situation":
        self._contexts = contexts
        self.available = self._everything if available is None else available
        return self

    @property
    def arms(self) -> tuple[object, ...]:
        return self._model.arms.labels

    @property
    def context(self) -> dict[str, np.ndarray]:
        """Each context, with a leading axis of replications."""
        return self._model.contexts.layout.named(self._contexts)

    @property
    def t(self) -> float:
        """The number of observations so far, plus one."""
        return self._tally().observations + 1

    @property
    def pulls(self) -> np.ndarray:
        return self._tally().pulls

    @property
    def averages(self) -> np.ndarray:
        """Each arm's average reward, in the units of its value. Unpulled arms count as 0."""
        mapping = self._model.derive(value_map)
        if mapping is None:
            raise ValueError("Rewards cannot be averaged: the value is not affine in their mean.")
        pulls, totals, _ = self._tally()
        return mapping.scale * totals / np.where(pulls > 0, pulls, 1.0) + mapping.shift

    def draw(self) -> np.ndarray:
        """One joint posterior draw of the arms' values."""
        return self._posterior.draw_values(self._contexts)

    def sample(self, n: int = N_SAMPLES) -> np.ndarray:
        """Joint posterior draws of the arms' values, shaped (replication, draw, arm)."""
        return self._model.values(self._posterior.draw_parameters(n), self._contexts)

    def mean(self) -> np.ndarray:
        """The posterior mean of each arm's value."""
        marginals = self._marginals()
        if marginals is None:
            return self.sample().mean(axis=1)
        means = marginals.mean()
        # A symmetric posterior too wide for a mean still has a centre.
        return np.where(np.isnan(means), marginals.shift, means)

    def quantile(self, level: float) -> np.ndarray:
        """A posterior quantile of each arm's value."""
        if (marginals := self._marginals()) is not None:
            return marginals.quantile(level)
        values, furthest = self.sample(2 * N_SAMPLES), 0.99
        if level <= furthest:
            return np.quantile(values, level, axis=1, method="nearest")
        # Draws say little about the far tail, so it is continued as a Normal's.
        near, far = np.quantile(values, [0.8, furthest], axis=1, method="nearest")
        z_near, z_far, z = special.ndtri([0.8, furthest, level])
        extended = far + (far - near) * (z - z_far) / (z_far - z_near)
        return np.minimum(extended, self._model.bounds[self._model.value][1])

    def prob_best(self) -> np.ndarray:
        """The probability that each available arm is the best of them."""
        return self.split(self.sample()).mean(axis=1)

    def split(self, scores: np.ndarray) -> np.ndarray:
        """Probability one, shared among the available arms with the highest score."""
        return best_shares(scores, None if self.available is self._everything else self.available)

    def best(self, scores: np.ndarray) -> np.ndarray:
        """The position of the available arm with the highest score. Ties are broken at random."""
        arms = np.empty(len(scores), dtype=np.int64)
        outcome = _argmax(scores, self.available, arms)
        if outcome == _UNDEFINED:
            raise undefined_value()
        return arms if outcome == _SETTLED else self.pick(self.split(scores))

    def pick(self, probabilities: np.ndarray) -> np.ndarray:
        """The position of an arm drawn with these probabilities."""
        ends = probabilities.cumsum(axis=1)
        return (self.rng.random((len(self.pulls), 1)) * ends[:, -1:] >= ends[:, :-1]).sum(axis=1)

    @property
    def _posterior(self) -> Posterior:
        if self._tracked is None:
            raise TypeError(
                "This policy reads the posterior, so it must set uses_posterior = True."
            )
        return self._tracked

    def _marginals(self) -> Marginals | None:
        return self._posterior.marginals(self._contexts)


class PreciseSituation(Situation):
    """The situation from which propensities are worked out, built on an ``Estimate``.

    Given a table, each context is a replication. Given one context, the replications are copies
    of it with different draws, and their average is what repeated choices would do.
    """

    def __init__(self, estimate: Estimate, tally: Tally, rng: np.random.Generator) -> None:
        super().__init__(estimate.model, None, lambda: tally, rng)
        self._estimate = estimate
        self._copies = int(np.clip(4000 // len(estimate.model.arms), 8, 256))

    def draw(self) -> np.ndarray:
        return self.sample(1)[:, 0]

    def sample(self, n: int = N_SAMPLES) -> np.ndarray:
        pool = self._estimate.pool
        if len(self._contexts) == 1:
            values = self._model.values(pool[None], self._contexts)[0]
            return values[self.rng.integers(len(pool), size=(self._copies, n))]
        parameters = pool[self.rng.integers(len(pool), size=n)]
        return self._model.values(
            np.broadcast_to(parameters, (len(self._contexts), *parameters.shape)), self._contexts
        )

    def _marginals(self) -> Marginals | None:
        return self._estimate.marginals(self._contexts)

    def prob_best(self) -> np.ndarray:
        if len(self._contexts) > 1:
            return self.split(self.sample(4 * N_SAMPLES)).mean(axis=1)
        return self._estimate.prob_best(self._contexts, self.available)[0][None]


@numba.njit(cache=True)
def _argmax(scores: np.ndarray, available: np.ndarray, arms: np.ndarray) -> int:
    outcome = _SETTLED
    for r in range(len(scores)):
        # Two passes, because which arm leads is a branch that no processor can predict.
        top, n_top, position = -np.inf, 0, 0
        for arm in range(len(available)):
            if available[arm]:
                if np.isnan(scores[r, arm]):
                    return _UNDEFINED
                top = max(top, scores[r, arm])
        for arm in range(len(available)):
            is_top = available[arm] & (scores[r, arm] == top)
            n_top, position = n_top + is_top, position + is_top * arm
        arms[r] = position
        if n_top > 1:
            outcome = _TIED
    return outcome


@numba.njit(cache=True)
def _tally(
    pulls: np.ndarray,
    totals: np.ndarray,
    rows: np.ndarray,
    periods: np.ndarray,
    n_periods: int,
    discount: float,
) -> float:
    i, added = 0, 0.0
    for period in range(n_periods):
        if discount < 1:
            pulls *= discount
            totals *= discount
        while i < len(periods) and periods[i] == period:
            for r in range(len(rows)):
                arm, count = int(rows[r, i, ARM]), rows[r, i, COUNT]
                pulls[r, arm] += count
                totals[r, arm] += count * rows[r, i, REWARD]
            added += rows[0, i, COUNT]
            i += 1
    return added
