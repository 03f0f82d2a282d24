"""Policies to compare against."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.arguments import number_in
from bayesbandit.policies.base import Policy
from bayesbandit.policies.situation import Situation
from bayesbandit.policies.slates import Slate, Top


@dataclass(frozen=True)
class Uniform(Policy):
    """Play every available arm equally often, as an A/B test does."""

    uses_posterior = False

    def probabilities(self, now: Situation) -> np.ndarray:
        return np.atleast_2d(now.available / now.available.sum(axis=-1, keepdims=True))

    def can_play(self, slate: Slate) -> bool:
        return isinstance(slate, Top)

    def slate_scores(self, now: Situation) -> np.ndarray:
        return now.rng.random(now.pulls.shape)


@dataclass(frozen=True)
class EpsilonGreedy(Policy):
    """Play a random arm with probability ``epsilon``, and otherwise the highest posterior mean."""

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        number_in("epsilon", self.epsilon, "[0, 1]")

    def probabilities(self, now: Situation) -> np.ndarray:
        return self.epsilon * Uniform().probabilities(now) + (1 - self.epsilon) * now.split(
            now.mean()
        )

    def can_play(self, slate: Slate) -> bool:
        return self.epsilon == 0 or Uniform().can_play(slate)

    def slate_scores(self, now: Situation) -> np.ndarray:
        explores = now.rng.random((len(now.pulls), 1)) < self.epsilon
        return np.where(explores, Uniform().slate_scores(now), now.mean())
