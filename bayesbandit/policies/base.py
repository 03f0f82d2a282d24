"""The protocol that every policy follows: what it sees when it chooses, and what it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from bayesbandit.compiling import kernel
from bayesbandit.inference.posterior import N_SAMPLES, Belief, best_shares, undefined_value
from bayesbandit.log.tally import Tally
from bayesbandit.model.problem import Problem
from bayesbandit.policies.slates import Slate, best_sets
from bayesbandit.schema.contexts import NO_CONTEXT
from bayesbandit.schema.rows import Rows

_SETTLED, _TIED, _UNDEFINED = range(3)
_TAIL = 0.8, 0.99  # Draws say little beyond these levels, so a Normal's tail goes on from them.
_IMAGINED = 32  # Rounds on each arm, which give its information to about a quarter.


class Situation:
    """The posterior, the counts, the context and the available arms.

    Arrays are shaped (replication, arm), and a live bandit has one replication.

    Parameters
    ----------
    problem : Problem
    belief : Belief or None
        The posterior, unless the policy reads none.
    tally : function
        Gives the counts, which are brought up to date only if a policy asks.
    rng : numpy.random.Generator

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
        self._everything = np.ones(len(problem.arms), dtype=bool)
        self.set(NO_CONTEXT)

    def set(self, contexts: np.ndarray, available: np.ndarray | None = None) -> "Situation":
        """Turn to the next round, in place.

        Parameters
        ----------
        contexts : ndarray
            A flat context for each replication.
        available : ndarray of bool, optional
            By default, every arm is.
        """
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
        return self._belief.sample_values(self._contexts, 1)[:, 0]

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
        values = self.sample(2 * N_SAMPLES)
        if level <= _TAIL[1]:
            return np.quantile(values, level, axis=1, method="nearest")
        near, far = np.quantile(values, _TAIL, axis=1, method="nearest")
        z_near, z_far, z = special.ndtri([*_TAIL, level])
        extended = far + (far - near) * (z - z_far) / (z_far - z_near)
        return np.minimum(extended, self._problem.value_bounds[1])

    def prob_best(self) -> np.ndarray:
        """The probability that each available arm is the best of them."""
        if self.available.ndim > 1:
            return self.split(self.sample()).mean(axis=1)
        return self._belief.prob_best(self._contexts, self._mask)

    def expected_loss(self) -> np.ndarray:
        """By how much each arm is expected to fall short of the best available one."""
        marginals = self._belief.marginals(self._contexts)
        contest = marginals and self.available.ndim == 1 and marginals.contest(self.available, True)
        if contest and np.isfinite(contest[1][:, self.available]).all():
            return contest[1]
        values, offered = self.sample(), np.atleast_2d(self.available)[:, None]
        best = values.max(axis=2, keepdims=True, where=offered, initial=-np.inf)
        return np.where(self.available, (best - values).mean(axis=1), np.inf)

    def values_and_information(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Draws as from ``sample``, and the nats that a round on each arm would tell of the best.

        None unless a round has several numbers, and can be simulated.
        """
        problem, draw = self._problem, getattr(self._belief, "draw_parameters", None)
        can_draw = problem.likelihood.can_draw and not np.isnan(self._contexts).any()
        if problem.graph.has_scalar_outcome or not (draw and can_draw):
            return None
        values = problem.values(parameters := draw(N_SAMPLES), self._contexts)
        arms, information = np.tile(np.arange(len(self.arms)), _IMAGINED), []
        contexts = np.broadcast_to(self._contexts, (len(values), self._contexts.shape[1]))
        for own, is_best, context in zip(
            parameters, self.split(values), contexts[:, None], strict=True
        ):
            drawn = problem.likelihood.draw(self.rng, own[:_IMAGINED], context, _IMAGINED, False)
            rows = Rows(
                arms, drawn.reshape(len(arms), -1), context.repeat(len(arms), 0), 1.0 + 0 * arms
            )
            after = special.softmax(problem.likelihood.pointwise(own, rows), axis=0).T @ is_best
            gains = special.kl_div(after, is_best.mean(axis=0)).sum(axis=1)
            information.append(gains.reshape(_IMAGINED, -1).mean(axis=0))
        return values, np.array(information)

    def split(self, scores: np.ndarray) -> np.ndarray:
        """Probability one, shared among the available arms with the highest score."""
        is_by_draw = scores.ndim == 3 and self.available.ndim == 2
        return best_shares(scores, self.available[:, None] if is_by_draw else self._mask)

    def best(self, scores: np.ndarray) -> np.ndarray:
        """The position of the available arm with the highest score. Ties are broken at random."""
        arms = np.empty(len(scores), int)
        outcome = _argmax(scores, self.available, None, arms)
        if outcome == _TIED:
            outcome = _argmax(scores, self.available, self.rng.random(len(arms)), arms)
        if outcome == _UNDEFINED:
            raise undefined_value()
        return arms

    @cached_property
    def _belief(self) -> Belief:
        if self._tracked is None:
            raise TypeError(
                "This policy reads the posterior, so it must set uses_posterior = True."
            )
        return self._tracked


@kernel()
def _argmax(scores: np.ndarray, available: np.ndarray, draws: Any, arms: np.ndarray) -> int:
    """It stops at a tie, unless it has a uniform draw for each replication to break ties by."""
    # Taking a row of the mask for each replication would cost as much as the search.
    mask, n_arms = available.ravel(), scores.shape[1]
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
        if n_top > 1:
            if draws is None:
                return _TIED
            position, turn = -1, int(draws[r] * n_top)
            while turn >= 0:
                position += 1
                turn -= mask[first + np.uint64(position)] & (scores[r, position] == top)
        arms[r] = position
    return _SETTLED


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
        ends = propensities(self, now).cumsum(axis=1)
        return (now.rng.random((len(now.pulls), 1)) * ends[:, -1:] >= ends[:, :-1]).sum(axis=1)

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
        return scores.repeat(len(now.pulls), axis=0) if len(scores) == 1 else scores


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
