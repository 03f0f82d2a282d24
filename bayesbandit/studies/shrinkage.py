"""Tell the spread of true means from the noise in their estimates.

Means lie in groups, and scatter around their group's level. A prior of *strength* κ counts for as
much as κ trials: a Beta's α + β, or the noise's variance over a Normal's. κ is inferred from the
restricted likelihood of the observed means, taken as Normal, with a flat prior on the scatter's
standard deviation (Gelman et al., *Bayesian Data Analysis*, §5.4).
"""

from typing import NamedTuple

import numpy as np

# The grid of standard deviations runs from far inside the noise to far beyond the data's range.
_GRID, _NARROWEST, _WIDEST = 400, 0.01, 10.0
_WIDEST_FOR_RATES = 0.99  # At 1, every rate would be 0 or 1.
_QUANTILES = 33


class Pooled(NamedTuple):
    """Equally likely ``strengths``, and each group's level with the trials that it rests on."""

    strengths: np.ndarray
    levels: np.ndarray
    trials: np.ndarray

    @property
    def strength(self) -> float:
        return float(np.median(self.strengths))


def pool(means: np.ndarray, trials: np.ndarray, noise: float | None) -> Pooled:
    """From arrays shaped (group, member). Without ``noise``, the means are Bernoulli rates."""
    is_rate = noise is None
    level = np.average(means, axis=1, weights=trials, keepdims=True)
    variance = level * (1 - level) if noise is None else np.full(level.shape, noise**2)
    is_telling = variance[:, 0] > 0
    scaled, counts = (means - level)[is_telling] / np.sqrt(variance[is_telling]), trials[is_telling]

    widest = _WIDEST * (np.abs(scaled).max(initial=0) + trials.min() ** -0.5)
    widest = min(widest, _WIDEST_FOR_RATES) if is_rate else widest
    spreads = np.geomspace(_NARROWEST * trials.max() ** -0.5, widest, _GRID)
    logs = np.log(spreads) + [_log_likelihood(scaled, _worth(counts, s, is_rate)) for s in spreads]
    mass = np.exp(logs - logs.max()).cumsum()
    likely = spreads[mass.searchsorted(mass[-1] * (np.arange(_QUANTILES) + 0.5) / _QUANTILES)]

    worth = _worth(trials, np.median(likely), is_rate)
    return Pooled(likely**-2.0 - is_rate, np.average(means, 1, worth), worth.sum(axis=1))


def _worth(trials: np.ndarray, spread: float, is_rate: bool) -> np.ndarray:
    """How many trials of its group's level a mean is worth. ``spread`` is in units of the noise."""
    return 1 / (spread**2 + (1 - is_rate * spread**2) / trials)


def _log_likelihood(scaled: np.ndarray, precisions: np.ndarray) -> float:
    totals = precisions.sum(axis=1)
    squares = np.sum(precisions * scaled**2) - np.sum(np.vecdot(precisions, scaled) ** 2 / totals)
    return float(np.log(precisions).sum() - np.log(totals).sum() - squares) / 2
