"""Posterior sampling."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.arguments import number_in
from bayesbandit.policies.base import Policy
from bayesbandit.policies.situation import Situation

_NEAR_CERTAIN = 1e-3


@dataclass(frozen=True)
class Thompson(Policy):
    """Draw from the joint posterior, and play the arm that is best under that draw."""

    def choose(self, now: Situation) -> np.ndarray:
        return now.best(now.draw())

    def probabilities(self, now: Situation) -> np.ndarray:
        return now.prob_best()


@dataclass(frozen=True)
class TopTwo(Policy):
    """Play Thompson's choice with probability ``beta``, and otherwise a challenger to it.

    It gives up some reward to identify the best arm sooner.
    """

    beta: float = 0.5

    def __post_init__(self) -> None:
        number_in("beta", self.beta, "[0, 1]")

    def probabilities(self, now: Situation) -> np.ndarray:
        p = now.prob_best()
        if now.available.sum() == 1:
            return p
        odds = p / np.maximum(1 - p, _NEAR_CERTAIN)
        challenger = p * (odds.sum(axis=1, keepdims=True) - odds)
        is_leader = p > 1 - _NEAR_CERTAIN
        if is_leader.any():
            # Too little is known of where else the best could be: take the likeliest runner-up.
            second = now.split(np.where(is_leader[:, None], -np.inf, now.sample())).mean(axis=1)
            challenger = np.where(
                is_leader.any(axis=1, keepdims=True), now.split(second), challenger
            )
        return self.beta * p + (1 - self.beta) * challenger
