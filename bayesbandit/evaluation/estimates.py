"""A policy's value from importance-weighted rewards: the weights, outcome model and interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import stats

from bayesbandit.agent.learner import View
from bayesbandit.evaluation.rounds import Chances, LoggedRounds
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
# The factor is worked out again whenever the log has grown by this much.
_GROWTH = 1.01
# Recent rounds are judged over windows of these shares of the past, from short to long.
_WINDOWS = 0.5 ** np.arange(10, 0, -0.5)
# A shortfall of this many standard errors is no accident.
_GAP = 3.0
# Weights that have all been one so far may not stay so.
_LEAST_VARIANCE = 0.25
# The posterior is brought up to date whenever the log has doubled, from this share of it onwards.
_REFIT_GROWTH, _FIRST_SHARE, _FIRST_ROUNDS = 2.0, 1 / 64, 16
_DRAWS, _NUMBERS_AT_ONCE = 256, 1_000_000


@dataclass(frozen=True)
class Weights:
    """For each row: its importance weight, its number of rounds, and its stabilising factor."""

    importance: np.ndarray
    count: np.ndarray
    factor: np.ndarray | float = 1.0

    @property
    def effective_size(self) -> float:
        """Kish's: how many rounds of the policy's own would tell as much."""
        weight = self.factor * self.importance
        return (self.count @ weight) ** 2 / (self.count @ weight**2) if weight.any() else 0.0

    @property
    def shortfall(self) -> tuple[float, float]:
        """The share of the weight that is missing, and its standard error were none missing."""
        share = self.factor / np.sum(self.count * self.factor)
        seen = self.count @ (share * self.importance)
        if not seen:
            return 1.0, 0.0
        squares = self.count @ (share * self.importance) ** 2 / min(seen, 1)
        return 1 - seen, np.sqrt(max(squares - np.sum(self.count * share**2), 0))


def self_normalised(
    weights: Weights,
    reward: np.ndarray,
    ci_prob: float,
    explained: np.ndarray | float = 0.0,
    expected: np.ndarray | float = 0.0,
) -> tuple[float, float, float]:
    """A value and the ends of its interval. With an outcome model, it is doubly robust.

    ``explained`` is then the model's reward for the played arm, and ``expected`` that for the
    policy, each less the model's value of the policy over like rounds.

    The estimate is a weighted mean, and its interval has three parts.

    - The quantiles of the Bayesian bootstrap, from its first three moments, so that it leans the
      way that rare clicks and skewed revenue do.
    - One more round against each end, with the typical weight and a large error. For clicks under
      equal weights, that gives nearly the interval of Clopper and Pearson.
    - Room for the weight that is missing. Weights have mean one, so a sum that falls short stands
      for choices of the policy that the log has not seen.
    """
    count = weights.count
    scale = weights.factor / (count @ (weights.factor * weights.importance))
    share = scale * weights.importance
    value = count @ (share * (reward - explained) + scale * expected)
    errors = share * (reward - explained - value) + scale * expected
    variance, third = count @ errors**2, count @ (errors**2 * errors)

    typical = 1 / weights.effective_size
    missing, error = weights.shortfall
    # Rounding must not leave rewards that are all alike on one side of their mean.
    own = reward[share > 0]
    deviations = reward - np.clip((count * share) @ reward, own.min(), own.max())
    spread = np.sqrt((count * share) @ deviations**2)
    ends = []
    for side in (-1, 1):
        large = _large(side * deviations, count, share > 0)
        extra = side * typical * large
        unseen = max(missing - _CHANCE * error, 0) * _UNSEEN_SPREADS
        unseen *= np.sqrt(spread**2 + typical * large**2)
        sd = np.sqrt(variance + extra**2)
        skew = 2 * (third + extra**3) / sd**3 if sd else 0.0
        reach = sd * stats.pearson3.ppf((1 + side * ci_prob) / 2, skew)
        ends.append(value + (extra + side * np.hypot(reach, unseen)) / (1 + typical))
    return value, ends[0], ends[1]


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


def stabilising_factors(weight: np.ndarray, count: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A factor for each row, which changes only at ``starts``: the rows that begin a new step.

    A round's importance weight is the target's probability of the played arm over its propensity.
    Given the past it has mean one, wherever the log covers the target. As Thompson sampling gives
    up on an arm, that mean comes from ever rarer and larger weights, and at last from none that is
    seen. So each round is scaled by a factor that falls as the weights' variance rises (Hadad et
    al. 2021). It depends on earlier rounds alone, which keeps the weighted errors a martingale.

    Hadad et al. take the variance from every arm's propensity. A log has only the played arm's, so
    here it is estimated from the recent weights, and from how far their sum has fallen short.
    """
    totals = np.zeros((3, len(weight) + 1))
    np.cumsum([count, count * weight, count * weight**2], axis=1, out=totals[:, 1:])
    starts = spaced(starts, totals[0, starts], _GROWTH)
    totals = totals[:, starts]
    begins = np.searchsorted(totals[0], np.outer(1 - _WINDOWS, totals[0]), side="right") - 1
    rounds, mass, squares = totals[:, None] - totals[:, begins]

    # The mean square of the weights, were none missing. One round of weight one starts it off.
    variance = np.maximum((squares + 1) / (mass + 1), (totals[2] + 1) / (totals[1] + 1))
    shortfall = (rounds - mass) / np.maximum(rounds, 1)
    error = _GAP * np.sqrt(np.maximum(variance - 1, _LEAST_VARIANCE) / np.maximum(rounds, 1))
    # The surest shortfall is over once a shorter window shows that the weights have come back.
    surest = (shortfall - error).argmax(axis=0), np.arange(len(starts))
    least, most = (shortfall - error)[surest], np.minimum.accumulate(shortfall + error)[surest]
    factors = np.where((least > 0) & (least < most), 0.0, variance[-1] ** -0.5)
    return np.repeat(factors, np.diff(starts, append=len(weight)))


def spaced(starts: np.ndarray, rounds: np.ndarray, growth: float) -> np.ndarray:
    """The first of ``starts`` past each power of ``growth``, given the ``rounds`` before each."""
    powers = np.floor(np.log1p(rounds) / np.log(growth))
    return starts[np.diff(powers, prepend=-1) > 0]


def predictions(view: View, rounds: LoggedRounds, targets: Sequence[Chances]) -> np.ndarray:
    """For each target, the ``explained`` and ``expected`` of ``self_normalised``, by row.

    The outcome model is the posterior given earlier rounds alone.
    """
    rows, result = rounds.rows, np.zeros((len(targets), 2, len(rounds.rows)))
    before = np.append(0, rows.weight.cumsum())
    first = max(_FIRST_SHARE * before[-1], _FIRST_ROUNDS)
    starts = rounds.starts[before[rounds.starts] >= first]
    starts = spaced(starts, np.floor(before[starts] / first) - 1, _REFIT_GROWTH)
    posterior = Posterior.prior(view.agent.engine, 1, generator(view.seed, "evaluation"))
    absorbed, trust, before_all = 0, 0.0, view.log.weighted(0, rounds.first)
    for start, stop in pairwise([*starts, len(rows)]):
        new = [rows[absorbed:start]] if absorbed else [before_all, rows[:start]]
        posterior.observe(Rows.concatenate(new).merged()[None])
        absorbed, block = start, rows[start:stop]
        distinct, which = np.unique(block.contexts, axis=0, return_inverse=True)
        means = _mean_values(view.problem, posterior.draw_parameters(_DRAWS)[0], distinct)
        # An arm that is known only by a vague prior would add noise without limit.
        seen = rounds.earned[:start]
        means = np.nan_to_num(means).clip(seen.min(), seen.max())[which]
        played = means[np.arange(len(block)), block.arm]
        for own, target in zip(result, targets, strict=True):
            chances = target.table[target.which[rounds.source[start:stop]]]
            expected = np.einsum("ra,ra->r", chances, means)
            level = np.average(expected, weights=block.weight)
            own[:, start:stop] = trust * (np.array([played, expected]) - level)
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
    step = max(_NUMBERS_AT_ONCE // (len(draws) * len(problem.arms)), 1)
    parts = (contexts[start : start + step] for start in range(0, len(contexts), step))
    return np.concatenate([problem.values_across(draws, part).mean(axis=1) for part in parts])
