"""Whether moves have mixed, read from the particles alone.

A chain needs a long run to estimate its autocorrelation. A population shows it at once, as the
correlation over particles between where each began and where it is. The largest of these, over the
coordinates and the log density, is called the *memory*.
"""

from math import log, sqrt

import numpy as np

from bayesbandit.inference.mcmc.kernels import Info, State
from bayesbandit.inference.mcmc.metric import HUGE, robust_spread

_CLIP = 3  # In standard deviations. Beyond it, a few particles would decide a correlation.
# At equilibrium a proposal gains g nats with probability at most exp(-g). Steep moves then balance
# up and down to within a few standard errors, and a far larger gain shows mass that was missing.
_STEEP, _IMBALANCE, _DISCOVERY = 2.5, 2.2, 20.0
_DRIFT = 5  # In standard errors of the mean change: too many for chance, in any coordinate.


class Mixing:
    """Follows particles from sweep to sweep. ``correlations`` has one for each coordinate."""

    def __init__(self, state: State) -> None:
        start = _traits(state)
        self._median, self._spread = robust_spread(start)
        self._previous = (start - self._median) / self._spread
        self._start = _normalised(self._previous)
        # The largest of this many correlations would be about this large by chance.
        self._chance = sqrt(2 * log(len(start)) / start.shape[1])
        self.correlations, self.is_settled, self.has_discovered = np.ones(len(start)), False, False
        self.memories: list[float] = []

    def observe(self, state: State, local: list[Info], jumps: list[Info]) -> None:
        now = (_traits(state) - self._median) / self._spread
        self.correlations = np.vecdot(self._start, _normalised(now)).clip(self._chance)
        change, self._previous = (now - self._previous).clip(-_CLIP, _CLIP), now
        is_drifting = np.any(change.sum(axis=1) ** 2 > _DRIFT**2 * np.vecdot(change, change))
        self.has_discovered = any((info.gains > _DISCOVERY).any() for info in local + jumps)
        self.is_settled = not (is_drifting or self.has_discovered or _is_climbing(jumps))
        self.memories.append((self.correlations.max() - self._chance) / (1 - self._chance))


def _is_climbing(infos: list[Info]) -> bool:
    """Whether steep moves went mostly up at some site, as they do while a mode fills."""
    for n_sites in {len(info.gains) for info in infos}:
        gains = np.hstack(
            [np.where(i.is_accepted, i.gains, 0) for i in infos if len(i.gains) == n_sites]
        )
        up, down = (gains > _STEEP).sum(axis=1), (gains < -_STEEP).sum(axis=1)
        if np.any(up - down > np.sqrt((_IMBALANCE**2 + 2 * log(n_sites)) * (up + down))):
            return True
    return False


def _traits(state: State) -> np.ndarray:
    is_discrete = state.target.density.is_discrete[:, None]
    position = np.where(is_discrete, np.floor(state.position + 0.5), state.position)
    return np.vstack([position, state.log_density.clip(-HUGE)])


def _normalised(traits: np.ndarray) -> np.ndarray:
    centred = traits.clip(-_CLIP, _CLIP)
    centred -= centred.mean(axis=1, keepdims=True)
    # What varies by a thousandth of its spread or less counts as constant.
    return centred / np.sqrt(np.vecdot(centred, centred) + 1e-6)[:, None]
