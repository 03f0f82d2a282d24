"""Posterior sampling."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.errors import number_in, whole_number
from bayesbandit.policies.base import Policy, Situation
from bayesbandit.policies.slates import Slate

_NEAR_CERTAIN = 1e-3
# The mean of so many is all but the posterior mean, which EpsilonGreedy(0) plays.
_MOST_DRAWS = 1000


@dataclass(frozen=True)
class Thompson(Policy):
    """Draw from the joint posterior, and play the arm that is best under that draw.

    With ``draws`` above one it plays by the mean of so many, and so explores less.
    """

    draws: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "draws", whole_number("draws", self.draws, 1, _MOST_DRAWS))

    def choose(self, now: Situation) -> np.ndarray:
        return now.best(now.draw() if self.draws == 1 else self.slate_scores(now))

    def probabilities(self, now: Situation) -> np.ndarray:
        if self.draws == 1:
            return now.prob_best()
        totals = np.array(now.sample())
        for _ in range(self.draws - 1):
            totals += now.sample()
        return now.split(totals).mean(axis=1)

    def can_play(self, slate: Slate) -> bool:
        return True

    def slate_scores(self, now: Situation) -> np.ndarray:
        return now.draw() if self.draws == 1 else now.sample(self.draws).mean(axis=1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.draws == 1 else f'draws={self.draws}'})"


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
        if (is_alone := now.available.sum(axis=-1, keepdims=True) == 1).all():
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
        return np.where(is_alone, p, self.beta * p + (1 - self.beta) * challenger)
