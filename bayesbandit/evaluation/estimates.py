"""A policy's value from importance-weighted rewards: the weights, outcome model and interval."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from scipy import stats

from bayesbandit.agent.learner import View
from bayesbandit.evaluation.rounds import NUMBERS_AT_ONCE, LoggedRounds
from bayesbandit.inference.posterior import Posterior
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Rows

# The unseen choices are allowed to be this many of the rewards' standard deviations from the seen.
_UNSEEN_SPREADS = 2.0
# So much of a shortfall, in standard errors, is put down to chance.
_CHANCE = 0.5
# The policy's own rounds tell the size of a large error once they hold about this many.
_ENOUGH_ERRORS = 10
# A shortfall of so many standard errors is no accident.
_BEYOND_CHANCE = 4.0
# The outcome model is brought up to date at these shares of the log.
_REFITS = 0.5 ** np.arange(6, 0, -1)
_DRAWS = 256


@dataclass(frozen=True)
class Weights:
    """Each row's importance weight and its number of rounds, and the mean that the weights are due.

    That is 1 for a policy, and less for the part of one that another does not share.
    """

    importance: np.ndarray
    count: np.ndarray
    due: float = 1.0

    @cached_property
    def effective_size(self) -> float:
        """Kish's: how many rounds of the policy's own would tell as much."""
        weight = self.importance
        return (self.count @ weight) ** 2 / (self.count @ weight**2) if weight.any() else 0.0

    @cached_property
    def shortfall(self) -> tuple[float, float]:
        """The weight that is missing, and its standard error were none missing."""
        seen, squares = (np.average(self.importance**k, weights=self.count) for k in (1, 2))
        squares *= max(self.due / seen, 1) if seen else 0
        return self.due - seen, np.sqrt(max(squares - self.due**2, 0) / self.count.sum())

    @property
    def gap(self) -> float:
        """The weight that is missing, if that is beyond chance."""
        missing, error = self.shortfall
        return missing * (missing > _BEYOND_CHANCE * error)


def self_normalised(
    weights: Weights,
    reward: np.ndarray,
    explained: np.ndarray | float = 0.0,
    expected: np.ndarray | float = 0.0,
) -> tuple[float, np.ndarray]:
    """A value, and a round's part in its error by row. With an outcome model, it is doubly robust.

    ``explained`` is then the model's reward for the played arm, and ``expected`` that for the
    policy, each less the model's value of the policy over like rounds. Every round counts alike,
    however unsure its weight, so the value is the mean over the whole log even if rewards drift.
    """
    total = weights.count @ weights.importance
    terms = (weights.importance * (reward - explained) + expected) / total
    value = weights.count @ terms
    return value, terms - value * weights.importance / total


def margins(
    errors: np.ndarray, parts: Mapping[int, Weights], reward: np.ndarray, ci_prob: float
) -> np.ndarray:
    """From a value to the ends of its interval. ``parts`` are its weights, by their sign.

    - The quantiles of the Bayesian bootstrap, from its first three moments, so that it leans the
      way that rare clicks and skewed revenue do.
    - One more round against each end, with the typical weight and a large error. For clicks under
      equal weights, that gives nearly the interval of Clopper and Pearson.
    - Room for the weight that is missing, which stands for choices that the log has not seen.
    """
    count, ends = parts[1].count, []
    for side in (-1, 1):
        rooms = np.array([_room(own, side * sign * reward) for sign, own in parts.items()])
        typical, extra, _, _ = rooms[rooms[:, 1].argmax()]
        unseen, uncovered = rooms[:, 2:].sum(axis=0)
        sd = np.sqrt(count @ errors**2 + extra**2)
        skew = 2 * (side * count @ (errors**2 * errors) + extra**3) / sd**3 if sd else 0.0
        reach = sd * stats.pearson3.ppf((1 + ci_prob) / 2, skew)
        ends.append(side * ((extra + np.hypot(reach, unseen)) / (1 + typical) + uncovered))
    return np.array(ends)


def _room(weights: Weights, reward: np.ndarray) -> tuple[float, float, float, float]:
    """The typical share of a round, and how far a value may rise for what the log has not seen.

    That is one more round, the weight that chance left out, and the weight that had no chance.
    """
    is_own, (missing, error) = weights.importance > 0, weights.shortfall
    if not is_own.any():
        return 0.0, 0.0, 0.0, weights.due * np.ptp(reward)
    mean = partial(np.average, weights=weights.count * weights.importance)
    # Rounding must not leave rewards that are all alike on one side of their mean.
    deviations = reward - np.clip(mean(reward), reward[is_own].min(), reward[is_own].max())
    typical, large = 1 / weights.effective_size, _large(deviations, weights.count, is_own)
    unseen = 0.0 if weights.gap else _UNSEEN_SPREADS * max(missing - _CHANCE * error, 0)
    unseen *= np.sqrt(mean(deviations**2) + typical * large**2)
    return typical, weights.due * typical * large, unseen, weights.gap * deviations.max()


def _large(errors: np.ndarray, count: np.ndarray, is_own: np.ndarray) -> float:
    """A large positive error: the mean of them all, each weighted by its part in their variance.

    A policy whose own rounds have seen few, such as an arm with no click yet, borrows from all.
    """
    errors = np.maximum(errors, 0)
    parts = count * errors**2
    if not parts.any():
        return 0.0
    pooled, parts = np.average(errors, weights=parts), parts * is_own
    if not parts.any():
        return pooled
    own, n_seen = np.average(errors, weights=parts), parts.sum() ** 2 / (parts @ errors**2)
    return own + max(pooled - own, 0) / (1 + (n_seen / _ENOUGH_ERRORS) ** 2)


def predictions(
    view: View, rounds: LoggedRounds, targets: Mapping[Hashable, np.ndarray]
) -> dict[Hashable, np.ndarray]:
    """For each target, the ``explained`` and ``expected`` of ``self_normalised``, by row.

    The outcome model is the posterior given earlier rounds alone.
    """
    rows, result = rounds.rows, {name: np.zeros((2, len(rounds.rows))) for name in targets}
    before = (rows.weight.cumsum() - rows.weight)[rounds.starts] / rows.weight.sum()
    starts = np.unique(np.append(rounds.starts, len(rows))[[*before.searchsorted(_REFITS), -1]])
    posterior = Posterior.prior(view.agent.engine, 1, generator(view.seed, "evaluation"))
    block = Rows.concatenate([view.log.weigh(view.log.take(rounds.earlier)), rows[: starts[0]]])
    trust = 0.0
    for start, stop in pairwise(starts):
        posterior.observe(block.merged()[None])
        block = rows[start:stop]
        distinct, which = np.unique(block.contexts, axis=0, return_inverse=True)
        means = _mean_values(view.problem, posterior.draw_parameters(_DRAWS)[0], distinct)
        # An arm that is known only by a vague prior would add noise without limit.
        seen = rounds.earned[:start]
        means = np.nan_to_num(means).clip(seen.min(), seen.max())[which]
        played = means[np.arange(len(block)), block.arm]
        for name, chances in targets.items():
            expected = np.einsum("ra,ra->r", chances[rounds.source[start:stop]], means)
            level = np.average(expected, weights=block.weight)
            result[name][:, start:stop] = trust * (np.array([played, expected]) - level)
        trust = _slope(played, rounds.earned[start:stop], block.weight)
    return result


def _slope(predicted: np.ndarray, earned: np.ndarray, count: np.ndarray) -> float:
    """How far the rewards followed the predictions, from 0 to 1, so a poor model is muted."""
    if not np.ptp(predicted):
        return 1.0
    variance, covariance = np.cov(predicted, earned, aweights=count, ddof=0)[0]
    return float(np.clip(covariance / variance, 0, 1))


def _mean_values(problem: Problem, draws: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Shaped (context, arm)."""
    step = max(NUMBERS_AT_ONCE // (len(draws) * len(problem.arms)), 1)
    parts = (contexts[start : start + step] for start in range(0, len(contexts), step))
    return np.concatenate([problem.values_across(draws, part).mean(axis=1) for part in parts])
