"""Move a resampled population until it has forgotten where it started.

Cheap moves come first. While any coordinate is still correlated with its start, or the population
is still drifting, trajectories lengthen and jumps multiply.
"""

from dataclasses import dataclass
from math import ceil, log, sqrt
from typing import NamedTuple

import numpy as np

from bayesbandit.inference.mcmc.geometry import Geometry, robust_spread
from bayesbandit.inference.mcmc.landmarks import Landmarks
from bayesbandit.inference.mcmc.moves import Cloud, LogDensity

FORGOTTEN = 0.3
HALF_FORGOTTEN = 0.55
"""Enough on the way to a target, since more moves will follow."""
THOROUGH = 4
"""The least number of sweeps where a mode may be missing."""
_MOST_SWEEPS = 40
_MOST_STEPS = 256
_WORTHWHILE_LEAP = 0.3
_QUARTER_TURN = 1.5
_LONGEST = 24.0
_LARGEST_JUMP = 12


class Tuning(NamedTuple):
    """What one rejuvenation hands on to the next. Lengths are in standard deviations."""

    step_size: float = 0.6
    length: float = _QUARTER_TURN
    reach: float = 0.5
    standard_step_size: float = 0.6
    standard_first: float = 1
    """1 if the non-centred form has been the better one to start with, and otherwise 0."""


@dataclass(frozen=True)
class Outcome:
    cloud: Cloud
    tuning: Tuning
    memory: float
    """The largest correlation left between a coordinate and its start."""
    is_settled: bool


@np.errstate(all="ignore")
def rejuvenate(
    target: LogDensity,
    particles: np.ndarray,
    landmarks: Landmarks,
    tuning: Tuning,
    rng: np.random.Generator,
    least_sweeps: int = 1,
    forgotten: float = FORGOTTEN,
) -> Outcome:
    cloud = Cloud(target, particles, landmarks, rng)
    tracker = _Tracker(cloud, target.density.is_discrete)
    has_two_forms = target.standardised() is not None
    needs_jumps = target.density.is_discrete.any() or not cloud.has_gradient or least_sweeps > 1
    geometry, length = None, tuning.length
    memories: list[float] = []
    has_discovered, is_settled = False, False
    for sweep in range(_MOST_SWEEPS):
        if has_two_forms and (sweep + tuning.standard_first) % 2:
            tuning = _flow_standardised(cloud, tuning, sweep // 2 * 2)
        else:
            if geometry is None or sweep > 1 or not is_settled:
                geometry = cloud.geometry()
            tuning = _flow(cloud, geometry, tuning, sweep)
        if sweep != 1 or needs_jumps:
            for repeat in range(min(1 + sweep // 2, 8)):
                _jump(cloud, target, tracker.correlations[:-1] ** 2 + 0.02, sweep + repeat, rng)
        memories.append(tracker.measure())
        is_settled = not (cloud.is_climbing() or tracker.is_drifting or cloud.has_discovered)
        has_discovered |= cloud.has_discovered
        cloud.has_discovered = False
        is_stalled = sweep >= 10 and memories[-1] > 0.9 * memories[-5]
        if is_settled and sweep >= least_sweeps - 1 and (memories[-1] < forgotten or is_stalled):
            break
        if sweep >= 2 and sweep % 2 == 0 and memories[-1] > 0.65 * memories[-3]:
            tuning = tuning._replace(length=min(2 * tuning.length, _LONGEST))
    if tuning.length == length:
        tuning = tuning._replace(length=max(length / 1.5, _QUARTER_TURN))
    if len(memories) > 1 and memories[1] < 0.7 * memories[0] ** 2:
        tuning = tuning._replace(standard_first=1 - tuning.standard_first)
    cloud.has_discovered = has_discovered
    return Outcome(cloud, tuning, memories[-1], is_settled)


def diverges(cloud: Cloud, tuning: Tuning) -> np.ndarray:
    """The particles that the shortest Hamiltonian steps fail at, in every form of the model."""
    diverging = cloud.diverging(tuning.step_size)
    if diverging.any() and (standardised := cloud.standardised()):
        diverging &= standardised.diverging(tuning.standard_step_size)
    return diverging


def _flow_standardised(cloud: Cloud, tuning: Tuning, sweep: int) -> Tuning:
    other = cloud.standardised()
    assert other is not None
    tuned = _flow(
        other, other.geometry(), tuning._replace(step_size=tuning.standard_step_size), sweep
    )
    cloud.follow(other)
    return tuning._replace(standard_step_size=tuned.step_size)


def _flow(cloud: Cloud, geometry: Geometry, tuning: Tuning, sweep: int) -> Tuning:
    """Move all continuous coordinates together."""
    if sweep != 1 and (rate := cloud.leap(geometry)) > _WORTHWHILE_LEAP:
        unmoved = 1 - rate
        while unmoved > 0.15:
            unmoved *= 1 - max(cloud.leap(geometry), _WORTHWHILE_LEAP)
        if sweep == 0:
            return tuning
    if not cloud.has_gradient:
        for _ in range(min(4 * (1 + sweep), 32)):
            rate = cloud.leap(geometry, tuning.reach)
            tuning = tuning._replace(reach=min(max(tuning.reach * 4 ** (rate - 0.3), 1e-4), 0.99))
        return tuning
    n_steps = min(ceil(tuning.length / tuning.step_size), _MOST_STEPS)
    step_size = min(tuning.step_size, tuning.length / n_steps)
    rate = cloud.hamiltonian(geometry, step_size, n_steps)
    step_size = (tuning.step_size if rate > 0.75 else step_size) * 3.5 ** (rate - 0.75)
    return tuning._replace(step_size=min(max(step_size, 1e-4), 1.0))


def _jump(
    cloud: Cloud, target: LogDensity, urgency: np.ndarray, turn: int, rng: np.random.Generator
) -> None:
    """Move a few coordinates at a time, as far as another mode if there is one."""
    density, size = target.density, len(cloud.particles)
    n_single = size
    if density.local.size and target.is_separable:
        n_single = density.shared.size
        is_whole = density.local.size == 1 or (
            density.local.size <= _LARGEST_JUMP and rng.random() < 0.5
        )
        cloud.jump_arms(None if is_whole else urgency)
    if n_single:
        cloud.jump_one(n_single, urgency)
        if 1 < size <= _LARGEST_JUMP and (turn or not density.local.size):
            cloud.jump_all()


class _Tracker:
    """Follows each coordinate, and the log density, from sweep to sweep."""

    def __init__(self, cloud: Cloud, is_discrete: np.ndarray) -> None:
        self._cloud, self._discrete = cloud, np.flatnonzero(is_discrete)
        start = self._traits()
        self._median, spread = robust_spread(start)
        self._unit = 1 / np.maximum(spread, 1e-13 * np.abs(self._median) + 1e-100)
        self._previous = (start - self._median) * self._unit
        self._start = self._normalised(self._previous)
        self.correlations = np.ones(len(start))
        self.is_drifting = False
        # The largest of this many correlations would be about this large by chance.
        self._chance = sqrt(2 * log(len(start)) / start.shape[1])

    def measure(self) -> float:
        now = (self._traits() - self._median) * self._unit
        self.correlations = np.vecdot(self._start, self._normalised(now)).clip(0)
        change = (now - self._previous).clip(-3, 3)
        self.is_drifting = bool(np.any(change.sum(axis=1) ** 2 > 25 * np.vecdot(change, change)))
        self._previous = now
        return max(float(self.correlations.max() - self._chance) / (1 - self._chance), 0.0)

    def _traits(self) -> np.ndarray:
        traits = np.vstack([self._cloud.particles, self._cloud.log_density.clip(-1e300)])
        if len(self._discrete):
            traits[self._discrete] = np.floor(traits[self._discrete] + 0.5)
        return traits

    @staticmethod
    def _normalised(traits: np.ndarray) -> np.ndarray:
        centred = traits.clip(-3, 3)
        centred -= centred.mean(axis=1, keepdims=True)
        return centred / np.sqrt(np.vecdot(centred, centred) + 1e-6)[:, None]
