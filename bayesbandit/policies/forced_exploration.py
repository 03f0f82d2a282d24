"""Policies that keep a share of the traffic for every arm, whatever is believed of it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayesbandit.errors import ModelError, number_in
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import NEGLIGIBLE, TINY
from bayesbandit.policies.base import Policy, Situation, check_policy, propensities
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


@dataclass(frozen=True)
class MinimumShare(Policy):
    """Lift each available arm of ``policy`` to at least its ``share``, and scale the rest down.

    Parameters
    ----------
    policy : Policy
    share : float or dict
        One number for every arm, or a dict such as ``{"control": 0.1}``.
    """

    policy: Policy
    share: float | Mapping[Hashable, float]

    def __post_init__(self) -> None:
        check_policy(self.policy)
        for share in self.share.values() if isinstance(self.share, Mapping) else [self.share]:
            number_in("share", share, "[0, 1]")

    @property
    def uses_posterior(self) -> bool:
        return self.policy.uses_posterior

    def for_model(self, problem: Problem) -> Policy:
        share = self.share
        share = share if isinstance(share, Mapping) else dict.fromkeys(problem.arms.labels, share)
        share = {problem.arms.labels[problem.arms.position(arm)]: share[arm] for arm in share}
        if (total := sum(share.values())) > 1 + NEGLIGIBLE:
            raise ModelError(
                f"The minimum shares of the arms add up to {total:g}. Lower them to at most 1."
            )
        return replace(self, policy=self.policy.for_model(problem), share=share)

    def probabilities(self, now: Situation) -> np.ndarray:
        assert isinstance(self.share, Mapping)
        floors = np.array([self.share.get(arm, 0.0) for arm in now.arms]) * now.available
        wanted = result = propensities(self.policy, now)
        is_lifted = np.zeros(wanted.shape, dtype=bool)
        while (is_short := ~is_lifted & (result < floors)).any():
            is_lifted |= is_short
            left = (1 - np.vecdot(is_lifted, floors)).clip(0)
            room = left / (wanted * ~is_lifted).sum(axis=1).clip(TINY)
            result = np.where(is_lifted, floors, wanted * room[:, None])
        return result
