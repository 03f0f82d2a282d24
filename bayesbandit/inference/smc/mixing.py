"""Whether moves have mixed, read from the particles alone.

A chain needs a long run to estimate its autocorrelation. A population shows it at once, as the
correlation over particles between where each began and where it is. The largest of these, over the
coordinates and the log density, is called the *memory*.
"""

from math import log, sqrt

import numpy as np

from bayesbandit.inference.density.modes import HUGE, robust_spread
from bayesbandit.inference.smc.kernels import Evaluated

_CLIP = 3  # In standard deviations. Beyond it, a few particles would decide a correlation.
_DRIFT = 5  # In standard errors of the mean change: too many for chance, in any coordinate.


class Mixing:
    """Follows particles from sweep to sweep."""

    def __init__(self, state: Evaluated) -> None:
        start = _traits(state)
        self._median, self._spread = robust_spread(start)
        self._previous = (start - self._median) / self._spread
        self._start = _normalised(self._previous)
        # The largest of this many correlations would be about this large by chance.
        self._chance = sqrt(2 * log(len(start)) / start.shape[1])

    def observe(self, state: Evaluated) -> tuple[float, bool]:
        """The memory, and whether the population as a whole has drifted since the last call."""
        now = (_traits(state) - self._median) / self._spread
        excess = max(np.vecdot(self._start, _normalised(now)).max() - self._chance, 0.0)
        change, self._previous = (now - self._previous).clip(-_CLIP, _CLIP), now
        has_drifted = np.any(change.sum(axis=1) ** 2 > _DRIFT**2 * np.vecdot(change, change))
        return float(excess / (1 - self._chance)), bool(has_drifted)


def _traits(state: Evaluated) -> np.ndarray:
    is_discrete = state.target.density.is_discrete[:, None]
    position = np.where(is_discrete, np.floor(state.position + 0.5), state.position)
    return np.vstack([position, state.log_density.clip(-HUGE)])


def _normalised(traits: np.ndarray) -> np.ndarray:
    centred = traits.clip(-_CLIP, _CLIP)
    centred -= centred.mean(axis=1, keepdims=True)
    # What varies by a thousandth of its spread or less counts as constant.
    return centred / np.sqrt(np.vecdot(centred, centred) + 1e-6)[:, None]
