"""Judge the moves, and adapt them, from what the whole population did.

One chain must stop adapting to stay valid. A population can go on, since no particle has more than
a small say in the settings that move it. Step sizes follow the acceptance rate, and trajectories
lengthen while the particles are slow to forget.

A chain needs a long run to estimate its autocorrelation. A population shows it at once, as the
correlation over particles between where each began and where it is. The largest of these, over the
coordinates and the log density, is called the *memory*.
"""

from math import log, sqrt
from typing import NamedTuple

import numpy as np

from bayesbandit.inference.density.modes import robust_spread
from bayesbandit.inference.smc.kernels import Evaluated, Info
from bayesbandit.numerics import HALF_DIGITS, HUGE

PCN_ACCEPTANCE = 0.3  # A little above the optimum for a Gaussian, which is safer for the rest.
_GAIN = 3.5  # The step size changes by this factor for each unit by which the rate is off.
_SMALLEST_STEP = 1e-4  # The largest is one, at which pCN's draws are independent.
_QUARTER_TURN = np.pi / 2  # A trajectory of this length ends at an independent draw of a Gaussian.
_LONGEST = 16 * _QUARTER_TURN  # What this length does not cross is left to jumps.
_SLOW = 0.65  # Two sweeps that leave more of the memory than this call for longer trajectories.
_RELAXATION = 1.5  # A length that was enough is cut by this, in case less would do.


class Tuning(NamedTuple):
    """What one step hands on to the next: a step size for each local kernel, and which is first."""

    step_sizes: tuple[float, ...] = (_QUARTER_TURN / 3,) * 2
    length: float = _QUARTER_TURN
    first: int = 0

    def after_kernel(self, kernel: int, info: Info, wanted: float) -> "Tuning":
        if (used := info.step_size) is None:
            return self
        sizes, excess = list(self.step_sizes), info.acceptance - wanted
        size = (sizes[kernel] if excess > 0 else used) * _GAIN**excess
        sizes[kernel] = float(np.clip(size, _SMALLEST_STEP, 1))
        return self._replace(step_sizes=tuple(sizes))

    def after_sweep(self, memories: list[float]) -> "Tuning":
        is_slow = len(memories) > 2 and len(memories) % 2 and memories[-1] > _SLOW * memories[-3]
        return self._replace(length=min(2 * self.length, _LONGEST)) if is_slow else self

    def after_step(self, before: "Tuning", last_kernel: int) -> "Tuning":
        relaxed = max(self.length / _RELAXATION, _QUARTER_TURN)
        length = relaxed if self.length == before.length else self.length
        return self._replace(length=length, first=last_kernel)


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

    def is_held_by_energy(self) -> bool:
        """Whether the log density is about as slow as any coordinate, as in a funnel.

        A trajectory keeps its energy, so a longer one would then be no better.
        """
        memories = np.vecdot(self._start, _normalised(self._previous))
        return bool(memories[-1] > _SLOW * memories.max())


def _traits(state: Evaluated) -> np.ndarray:
    is_discrete = state.target.density.is_discrete[:, None]
    position = np.where(is_discrete, np.floor(state.position + 0.5), state.position)
    return np.vstack([position, state.log_density.clip(-HUGE)])


def _normalised(traits: np.ndarray) -> np.ndarray:
    centred = traits.clip(-_CLIP, _CLIP)
    centred -= centred.mean(axis=1, keepdims=True)
    # What varies by a thousandth of its spread or less counts as constant.
    return centred / np.sqrt(np.vecdot(centred, centred) + HALF_DIGITS)[:, None]
