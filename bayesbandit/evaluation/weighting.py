"""How much each round of an adaptive log should count.

A round's importance weight is the target's probability of the played arm over its propensity. Given
the past it has mean one, wherever the log covers the target. As Thompson sampling gives up on an
arm, that mean comes from ever rarer and larger weights, and at last from none that is seen. So each
round is scaled by a *stabilising* factor that falls as the weights' variance rises (Hadad et al.
2021). It depends on earlier rounds alone, which keeps the weighted errors a martingale.

Hadad et al. take the variance from every arm's propensity. A log has only the played arm's, so here
it is estimated from the recent weights, and from how far their sum has fallen short.
"""

import numpy as np

# The factor is worked out again whenever the log has grown by this much.
_GROWTH = 1.01
# Recent rounds are judged over windows of these shares of the past, from short to long.
_WINDOWS = 0.5 ** np.arange(10, 0, -0.5)
# A shortfall of this many standard errors is no accident.
_GAP = 3.0
# Weights that have all been one so far may not stay so.
_LEAST_VARIANCE = 0.25


def stabilising_factors(weight: np.ndarray, count: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A factor for each row, which changes only at ``starts``: the rows that begin a new step."""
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
