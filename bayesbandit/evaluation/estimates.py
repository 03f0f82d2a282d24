"""A policy's value from importance-weighted rewards, with an interval.

The estimate is a weighted mean, and its interval has three parts.

- The quantiles of the Bayesian bootstrap, from its first three moments, so that it leans the way
  that rare clicks and skewed revenue do.
- One more round against each end, with the typical weight and a large error. For clicks under equal
  weights, that gives nearly the interval of Clopper and Pearson.
- Room for the weight that is missing. Weights have mean one, so a sum that falls short stands for
  choices of the policy that the log has not seen.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

# The unseen choices are allowed to be this many of the rewards' standard deviations from the seen.
_UNSEEN_SPREADS = 2.0
# So much of a shortfall, in standard errors, is put down to chance.
_CHANCE = 0.5
# The policy's own rounds tell the size of a large error once they hold about this many.
_ENOUGH_ERRORS = 10


class Estimate(NamedTuple):
    value: float
    lb: float
    ub: float


class Shortfall(NamedTuple):
    """The share of the weight that is missing, and its standard error were none truly missing."""

    share: float
    error: float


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
    def shortfall(self) -> Shortfall:
        share = self.factor / np.sum(self.count * self.factor)
        seen = self.count @ (share * self.importance)
        if not seen:
            return Shortfall(1.0, 0.0)
        squares = self.count @ (share * self.importance) ** 2 / min(seen, 1)
        return Shortfall(1 - seen, np.sqrt(max(squares - np.sum(self.count * share**2), 0)))


def self_normalised(
    weights: Weights,
    reward: np.ndarray,
    ci_prob: float,
    explained: np.ndarray | float = 0.0,
    expected: np.ndarray | float = 0.0,
) -> Estimate:
    """With an outcome model, this is doubly robust.

    ``explained`` is then the model's reward for the played arm, and ``expected`` that for the
    policy, each less the model's value of the policy over like rounds.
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
    return Estimate(value, *ends)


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
