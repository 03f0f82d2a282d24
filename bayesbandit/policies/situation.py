"""What a policy sees when it chooses."""

from collections.abc import Callable

import numpy as np
from scipy import special

from bayesbandit.compiling import kernel
from bayesbandit.inference.posterior import N_SAMPLES, Belief, best_shares, undefined_value
from bayesbandit.log.tally import Tally
from bayesbandit.model.problem import Problem
from bayesbandit.schema.contexts import NO_CONTEXT

_SETTLED, _TIED, _UNDEFINED = range(3)


class Situation:
    """The posterior, the counts, the context and the available arms.

    Arrays are shaped (replication, arm), and a live bandit has one replication.

    Attributes
    ----------
    rng : numpy.random.Generator
        The source of all of a policy's randomness.
    available : ndarray of bool
        Shaped (arm,), or (replication, arm) in a study that draws the available arms.
    """

    def __init__(
        self,
        problem: Problem,
        belief: Belief | None,
        tally: Callable[[], Tally],
        rng: np.random.Generator,
    ) -> None:
        self._problem, self._tracked, self._tally, self.rng = problem, belief, tally, rng
        self._everything = self.available = np.ones(len(problem.arms), dtype=bool)
        self._contexts = NO_CONTEXT
        self._mask: np.ndarray | None = None

    def set(self, contexts: np.ndarray, available: np.ndarray | None = None) -> "Situation":
        self._contexts, self._mask = contexts, available
        self.available = self._everything if available is None else available
        return self

    @property
    def arms(self) -> tuple[object, ...]:
        return self._problem.arms.labels

    @property
    def context(self) -> dict[str, np.ndarray]:
        """Each context, with a leading axis of replications."""
        return self._problem.contexts.layout.named(self._contexts)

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
        mapping = self._problem.value_map
        if mapping is None:
            raise ValueError("Rewards cannot be averaged: the value is not affine in their mean.")
        pulls, totals, _ = self._tally()
        return mapping.scale * totals / np.where(pulls > 0, pulls, 1.0) + mapping.shift

    def draw(self) -> np.ndarray:
        """One joint posterior draw of the arms' values."""
        return self._belief.draw_values(self._contexts)

    def sample(self, n: int = N_SAMPLES) -> np.ndarray:
        """Joint posterior draws of the arms' values, shaped (replication, draw, arm)."""
        return self._belief.sample_values(self._contexts, n)

    def mean(self) -> np.ndarray:
        """The posterior mean of each arm's value."""
        marginals = self._belief.marginals(self._contexts)
        if marginals is None:
            return self.sample().mean(axis=1)
        means = marginals.mean()
        # A symmetric posterior too wide for a mean still has a centre.
        return np.where(np.isnan(means), marginals.shift, means)

    def quantile(self, level: float) -> np.ndarray:
        """A posterior quantile of each arm's value."""
        if (marginals := self._belief.marginals(self._contexts)) is not None:
            return marginals.quantile(level)
        values, furthest = self.sample(2 * N_SAMPLES), 0.99
        if level <= furthest:
            return np.quantile(values, level, axis=1, method="nearest")
        # Draws say little about the far tail, so it is continued as a Normal's.
        near, far = np.quantile(values, [0.8, furthest], axis=1, method="nearest")
        z_near, z_far, z = special.ndtri([0.8, furthest, level])
        extended = far + (far - near) * (z - z_far) / (z_far - z_near)
        return np.minimum(extended, self._problem.value_bounds[1])

    def prob_best(self) -> np.ndarray:
        """The probability that each available arm is the best of them."""
        if self.available.ndim > 1:
            return self.split(self.sample()).mean(axis=1)
        return self._belief.prob_best(self._contexts, self._mask)

    def split(self, scores: np.ndarray) -> np.ndarray:
        """Probability one, shared among the available arms with the highest score."""
        is_by_draw = scores.ndim == 3 and self.available.ndim == 2
        return best_shares(scores, self.available[:, None] if is_by_draw else self._mask)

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
    def _belief(self) -> Belief:
        if self._tracked is None:
            raise TypeError(
                "This policy reads the posterior, so it must set uses_posterior = True."
            )
        return self._tracked


@kernel()
def _argmax(scores: np.ndarray, available: np.ndarray, arms: np.ndarray) -> int:
    # Taking a row of the mask for each replication would cost as much as the search.
    outcome, mask, n_arms = _SETTLED, available.ravel(), scores.shape[1]
    for r in range(len(scores)):
        first = np.uint64(r * n_arms * (available.ndim - 1))
        # Two passes, because which arm leads is a branch that no processor can predict.
        top, n_top, position = -np.inf, 0, 0
        for arm in range(n_arms):
            if mask[first + np.uint64(arm)]:
                if np.isnan(scores[r, arm]):
                    return _UNDEFINED
                top = max(top, scores[r, arm])
        for arm in range(n_arms):
            is_top = mask[first + np.uint64(arm)] & (scores[r, arm] == top)
            n_top, position = n_top + is_top, position + is_top * arm
        arms[r] = position
        if n_top > 1:
            outcome = _TIED
    return outcome
