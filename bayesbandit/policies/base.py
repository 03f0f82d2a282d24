"""The protocol that every policy follows, built-in or a user's own."""

from abc import ABC, abstractmethod

import numpy as np

from bayesbandit.model.problem import Problem
from bayesbandit.policies.situation import Situation
from bayesbandit.policies.slates import Slate, best_sets


class Policy(ABC):
    """A rule for choosing arms. Subclass it, and write ``probabilities``.

    A policy keeps no state of its own: everything it needs is in the ``Situation``.
    """

    @property
    def uses_posterior(self) -> bool:
        """Set this to False in a policy that reads only counts, and no MCMC is run for it."""
        return True

    @abstractmethod
    def probabilities(self, now: Situation) -> np.ndarray:
        """The chance of playing each arm, shaped (replication, arm)."""

    def choose(self, now: Situation) -> np.ndarray:
        """The position of one arm per replication. Override this only if there is a faster way."""
        return now.pick(propensities(self, now))

    def can_play(self, slate: Slate) -> bool:
        """Whether the best set under ``slate_scores`` is what this policy means on that slate."""
        return False

    def slate_scores(self, now: Situation) -> np.ndarray:
        """What a slate is to take for the arms' values, shaped (replication, arm)."""
        raise NotImplementedError

    def for_model(self, problem: Problem) -> "Policy":
        """The policy with its settings read from a model. Raises if it does not suit the model."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class IndexPolicy(Policy):
    """A policy that plays the arm with the highest score. Subclass it, and write ``scores``."""

    @abstractmethod
    def scores(self, now: Situation) -> np.ndarray:
        """Each arm's index, shaped (replication, arm)."""

    def probabilities(self, now: Situation) -> np.ndarray:
        return now.split(_by_arm(self, "scores", self.scores(now), now))

    def choose(self, now: Situation) -> np.ndarray:
        return now.best(self.slate_scores(now))

    def can_play(self, slate: Slate) -> bool:
        return True

    def slate_scores(self, now: Situation) -> np.ndarray:
        scores = _by_arm(self, "scores", self.scores(now), now)
        return np.broadcast_to(scores, now.pulls.shape) if len(scores) == 1 else scores


def choose_slate(policy: Policy, now: Situation, slate: Slate) -> np.ndarray:
    """The positions of each replication's set, shaped (replication, slot)."""
    check_slate(policy, slate)
    return best_sets(slate, policy.slate_scores(now), now.available, now.rng)


def check_slate(policy: Policy, slate: Slate) -> None:
    if not policy.can_play(slate):
        raise TypeError(
            f"{policy!r} cannot play the slate {slate!r}: it gives arms no scores to find the best "
            "set by. Use Thompson, or an IndexPolicy such as BayesUCB."
        )


def propensities(policy: Policy, now: Situation) -> np.ndarray:
    """A policy's probabilities, checked and confined to the available arms."""
    probabilities = _by_arm(policy, "probabilities", policy.probabilities(now), now)
    if not (np.all(probabilities >= 0) and np.allclose(probabilities.sum(axis=1), 1)):
        raise ValueError(f"{policy!r}.probabilities must be at least 0 and sum to 1 over the arms.")
    probabilities = probabilities * now.available
    totals = probabilities.sum(axis=1, keepdims=True)
    if not totals.all():
        raise ValueError(f"{policy!r} gives no chance to any available arm. See now.available.")
    return probabilities / totals


def check_policy(policy: object) -> Policy:
    if not isinstance(policy, Policy):
        hint = f" Did you mean {policy.__name__}()?" if isinstance(policy, type) else ""
        raise TypeError(
            f"policy must be a bayesbandit.Policy, such as Thompson(), not {policy!r}.{hint}"
        )
    return policy


def _by_arm(policy: Policy, method: str, result: np.ndarray, now: Situation) -> np.ndarray:
    array = np.atleast_2d(np.asarray(result, dtype=float))
    if array.shape[1:] != now.available.shape[-1:]:
        raise ValueError(
            f"{policy!r}.{method} must have shape (replication, arm), not {array.shape}."
        )
    return array
