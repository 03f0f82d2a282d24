"""Go from one target to another by degrees, so that the weights never collapse.

A power rises from 0 to 1, in steps that each halve the effective sample size (ESS). No power
softens a hard constraint, so where few particles satisfy one it is first approached through
tightening limits on its violation (Cérou, Del Moral, Furon and Guyader 2012, "Sequential Monte
Carlo for rare event estimation").
"""

from collections.abc import Callable
from math import exp, log, sqrt
from typing import NamedTuple

import numpy as np
from scipy import optimize

from bayesbandit.errors import InferenceError
from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.smc.smc import FORGOTTEN, Particles, Result, Statistics, normalised

HALF_FORGOTTEN = 0.55  # Memory enough on the way to a target, since more moves will follow.
_KEPT_ESS, _LAST_KEPT_ESS = 0.5, 0.4  # The last step may be larger, which saves a tiny one.
# A step moves the particles about one standard deviation. Data that lie thousands away would take
# as many, so after 15 (4 + √dimension) steps they grow by 30% each, and the moves do the work.
_PATIENCE, _ACCELERATION = 15, 1.3
_SURVIVING = 0.25  # A constraint that this share of the particles satisfies needs no approach.
_LEVEL_QUANTILE = 0.35  # Each limit keeps this share, so 400 reach a probability of about 1e-180.
_MOST_LEVELS, _MOST_STALLS = 400, 8
_LEAST_PROGRESS = 1e-6  # A smaller fall in the limit shows that the violation has a floor.

type Step = Callable[..., Result]


class CollapseError(InferenceError):
    """This population is not good enough. Another may be."""


class UnreachableError(CollapseError):
    """No parameters were found under which the new target is possible."""


class Path(NamedTuple):
    """The target at each ``power``, and the derivative of its log density by the power."""

    target: Callable[..., Target]
    slope: Callable[[np.ndarray], np.ndarray]


@np.errstate(all="ignore")
def temper(particles: Particles, log_weights: np.ndarray, path: Path, step: Step) -> Result:
    def slopes_at(position: np.ndarray) -> np.ndarray:
        return np.nan_to_num(path.slope(position), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    slopes, total = slopes_at(particles.position), Statistics()
    if normalised(np.where(slopes > -np.inf, log_weights, -np.inf))[2] < _SURVIVING:
        particles, total = _approach(particles, log_weights, path, step)
        slopes, log_weights = slopes_at(particles.position), np.zeros_like(log_weights)
    power, rise, patience = 0.0, 0.0, _PATIENCE * (4 + sqrt(len(particles.position)))
    while True:
        if total.tempering_steps < patience:
            rise = _next_rise(log_weights, slopes, 1 - power)
            log_weights = log_weights + rise * slopes
        else:
            # The weights would collapse, and without them there is no estimate of the evidence.
            rise, total = _ACCELERATION * rise, total._replace(log_evidence=np.nan)
        power = 1.0 if rise >= 1 - power else power + rise
        goal = FORGOTTEN if power == 1 else HALF_FORGOTTEN
        particles, info = step(particles, log_weights, path.target(power=power), goal=goal)
        total = total.then(Statistics(tempering_steps=1, density_evaluations=1)).then(info)
        if power == 1:
            return particles, total
        slopes, log_weights = slopes_at(particles.position), np.zeros_like(log_weights)


def _next_rise(log_weights: np.ndarray, slopes: np.ndarray, most: float) -> float:
    is_possible = slopes > -np.inf
    at_first = normalised(np.where(is_possible, log_weights, -np.inf))[2]

    def kept(log_rise: float) -> float:
        return normalised(log_weights + exp(log_rise) * slopes)[2] / at_first

    if not at_first:
        raise CollapseError("no particle has a finite density")
    if kept(log(most)) >= _LAST_KEPT_ESS:
        return most
    # The least changes no weight by more than 0.1%, and the rise is found to within 2%.
    least = log(min(1e-3 / np.ptp(slopes[is_possible]), most))
    return exp(optimize.brentq(lambda x: kept(x) - _KEPT_ESS, least, log(most), xtol=0.02))


def _approach(particles: Particles, log_weights: np.ndarray, path: Path, step: Step) -> Result:
    start, end = path.target(power=0.0), path.target(power=1.0)
    particles, total = step(particles, log_weights, start)
    level, stalls = np.inf, 0
    for _ in range(_MOST_LEVELS):
        violation = end.violation(particles.position)
        if np.mean(violation == 0) >= _SURVIVING:
            return particles, total
        if len(lower := violation[violation < level * (1 - _LEAST_PROGRESS)]):
            quantile = np.quantile(violation, _LEVEL_QUANTILE, method="lower")
            level, stalls = min(quantile, lower.max()), 0
        elif (stalls := stalls + 1) > _MOST_STALLS:
            break
        log_weights = np.where(violation <= level, 0.0, -np.inf)
        particles, info = step(particles, log_weights, _Limited(start, end, level))
        total = total.then(info)
    raise UnreachableError("The sampler found no parameters under which the data are possible.")


class _Limited(Target):
    """A target, cut off where the violation of another passes a level."""

    is_separable = False

    def __init__(self, target: Target, limits: Target, level: float) -> None:
        super().__init__(
            target.density, target.block, *target.tables, power=target.power, bridge=target.bridge
        )
        self._limits, self._level = limits, level

    def terms(self, particles: np.ndarray) -> np.ndarray:
        terms = super().terms(particles)
        terms[0, self._limits.violation(particles) > self._level] = -np.inf
        return terms

    def standardised(self) -> None:
        return None
