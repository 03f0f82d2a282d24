"""Bring a new term into the target gradually, so that the population never collapses.

The term's power rises from 0 to 1 in steps that each halve the effective sample size. No power
softens a hard constraint, so where few particles satisfy one it is first approached through
tightening limits on the violation.
"""

from collections.abc import Callable
from math import log, sqrt

import numpy as np
from scipy import optimize

from bayesbandit.errors import InferenceError
from bayesbandit.inference.mcmc.landmarks import landmarks
from bayesbandit.inference.mcmc.moves import Cloud, LogDensity
from bayesbandit.inference.mcmc.rejuvenation import FORGOTTEN, HALF_FORGOTTEN, Tuning, rejuvenate
from bayesbandit.problem.density.blocks import Density, Target
from bayesbandit.problem.rows import Rows

_LEAST_SURVIVING = 0.25
_MOST_LEVELS = 400
_NEGLIGIBLE_COUNT = 1e-12
_FIRST_CHUNK = 64


class CollapseError(InferenceError):
    """This population is not good enough. A larger one may be."""


class UnreachableError(InferenceError):
    """No parameters were found under which the new term is possible."""


def normalised(log_weights: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Weights that sum to one, the log of their former mean, and the effective share."""
    top = log_weights.max()
    if not -np.inf < top < np.inf:
        return np.zeros(len(log_weights)), -np.inf, 0.0
    weights = np.exp(log_weights - top)
    total = weights.sum()
    weights /= total
    return weights, top + log(total / len(weights)), 1 / (weights @ weights * len(weights))


def without_nan(log_values: np.ndarray) -> np.ndarray:
    return np.where(log_values < np.inf, log_values, -np.inf)


class Run:
    """One block's particles on their way from one target to the next. It is discarded on failure.

    Attributes
    ----------
    redundancy : float
        By how much shared ancestry inflates the variance of an average, less one. Resampling adds
        to it, and moves remove as much as they decorrelate.
    """

    def __init__(
        self,
        density: Density,
        block: int,
        particles: np.ndarray,
        rows: Rows,
        rng: np.random.Generator,
        least_effective: float,
    ) -> None:
        self._density, self._block, self._rng = density, block, rng
        self._least_effective = least_effective
        self.particles, self.rows = particles, rows
        self.landmarks = landmarks(density)[block]
        self.log_weights = np.zeros(particles.shape[1])
        self.tuning = Tuning()
        self.redundancy = 0.0
        self.log_evidence = 0.0
        self.has_discovered = False
        self.cloud: Cloud | None = None

    def fit(self, rows: Rows) -> None:
        """From draws of the reference to the posterior."""
        if not self._density.prior.is_reference:
            self._add_bridge()
            self.log_evidence = 0.0
        # Most steps come early, and are cheap if they see only a random part of the rows.
        order = self._rng.permutation(len(rows))
        start, end = 0, _FIRST_CHUNK
        while start < len(rows):
            end = len(rows) if 2 * end > len(rows) else end
            self.add_rows(rows[np.sort(order[start:end])])
            start, end = end, 2 * end

    def add_rows(self, rows: Rows) -> None:
        before, new = self.rows, self._target(rows)

        def with_power(power: float) -> Rows:
            combined = Rows.concatenate([before, rows.with_weight(power * rows.weight)]).merged()
            return combined[combined.weight > _NEGLIGIBLE_COUNT]

        self._temper(lambda power: self._target(with_power(power)), new.log_likelihood, new)
        self.rows = with_power(1.0)

    def refresh(self, least_sweeps: int = 1) -> None:
        """Resample and move, with no change of target."""
        self._move(self._target(self.rows), least_sweeps)

    def double(self) -> None:
        """Twice the particles, each beside its copy. Only a move makes them differ."""
        self.particles, self.log_weights = (
            self.particles.repeat(2, axis=1),
            self.log_weights.repeat(2),
        )
        self.redundancy = 2 * self.redundancy + 1

    def _target(self, rows: Rows, bridge: float = 1.0) -> Target:
        return Target(self._density, self._block, rows, bridge)

    def _add_bridge(self) -> None:
        reference, prior = self._target(self.rows, 0.0), self._target(self.rows)

        def bridge(particles: np.ndarray) -> np.ndarray:
            return prior.terms(particles).sum(axis=0) - reference.terms(particles).sum(axis=0)

        self._temper(lambda power: self._target(self.rows, power), bridge, prior)

    @np.errstate(all="ignore")
    def _temper(
        self,
        target: Callable[[float], Target],
        term: Callable[[np.ndarray], np.ndarray],
        limits: Target,
    ) -> None:
        values = without_nan(term(self.particles))
        if normalised(np.where(values > -np.inf, self.log_weights, -np.inf))[2] < _LEAST_SURVIVING:
            self._approach(target(0.0), limits)
            values = without_nan(term(self.particles))

        # Each step moves about one standard deviation. Data that lie thousands away from the prior
        # would take as many, so after a while the steps are made to grow, and moves do the work.
        patience = 60 + 15 * sqrt(len(self.particles))
        power, step, n_steps = 0.0, 0.0, 0
        while power < 1:
            is_forced = (n_steps := n_steps + 1) > patience
            step = min(1.3 * step if is_forced else self._next_step(values, 1 - power), 1 - power)
            power = 1.0 if step == 1 - power else power + step
            before = values.mean()
            self.log_weights = self.log_weights + (0.0 if is_forced else step * values)
            self._move(target(power), forgotten=FORGOTTEN if power == 1 else HALF_FORGOTTEN)
            if power < 1 or is_forced:
                values = without_nan(term(self.particles))
            if is_forced:
                self.log_evidence += step * (before + values.mean()) / 2

    def _next_step(self, values: np.ndarray, most: float) -> float:
        def effective_share(step: float) -> float:
            return normalised(self.log_weights + step * values)[2]

        wanted = 0.5 * normalised(np.where(values > -np.inf, self.log_weights, -np.inf))[2]
        if effective_share(most) >= 0.8 * wanted:
            return most
        finite = values[values > -np.inf]
        least = log(min(1e-3 / (finite.max() - finite.min()), most))
        return float(
            np.exp(
                optimize.brentq(
                    lambda log_step: effective_share(np.exp(log_step)) - wanted,
                    least,
                    log(most),
                    xtol=0.02,
                )
            )
        )

    def _approach(self, target: Target, limits: Target) -> None:
        if self.log_weights.any():
            self._move(target)
        level, stalls = np.inf, 0
        for _ in range(_MOST_LEVELS):
            violation = limits.violation(self.particles)
            if np.mean(violation == 0) >= _LEAST_SURVIVING:
                return
            lower = violation[violation < level * (1 - 1e-6)]
            if len(lower):
                level, stalls = min(np.quantile(violation, 0.35, method="lower"), lower.max()), 0
                self.log_weights = np.where(violation <= level, 0.0, -np.inf)
            elif (stalls := stalls + 1) > 8:
                break
            self._move(_Limited(target, limits, level))
        raise UnreachableError

    def _move(
        self, target: LogDensity, least_sweeps: int = 1, forgotten: float = FORGOTTEN
    ) -> None:
        weights, log_mean, share = normalised(self.log_weights)
        if share == 0:
            raise CollapseError("no particle has a finite density")
        n, particles = len(weights), self.particles
        if share < 1 - 1e-9:
            # Shuffling first makes the two halves alike, and leaves copies side by side.
            order = self._rng.permutation(n)
            levels = (np.arange(n) + self._rng.random()) / n
            particles = particles[
                :, order[weights[order].cumsum()[:-1].searchsorted(levels, "right")]
            ]
        outcome = rejuvenate(
            target, particles, self.landmarks, self.tuning, self._rng, least_sweeps, forgotten
        )
        self.cloud, self.tuning = outcome.cloud, outcome.tuning
        self.particles, self.log_weights = outcome.cloud.particles, np.zeros(n)
        self.log_evidence += log_mean
        self.has_discovered |= outcome.cloud.has_discovered
        self.redundancy = outcome.memory**2 * (self.redundancy + 1 / share - 1)
        if not np.isfinite(outcome.cloud.log_density).all():
            raise CollapseError("the log density is not finite at some draws of the prior")
        if not outcome.is_settled:
            raise CollapseError("the particles did not stop drifting")
        if n / (1 + self.redundancy) < self._least_effective:
            raise CollapseError("the moves could not separate particles with a common ancestor")


class _Limited:
    """A target, cut off where the violation of another passes a level."""

    is_separable = False

    def __init__(self, target: Target, limits: Target, level: float) -> None:
        self._target, self._limits, self._level = target, limits, level
        self.density = target.density

    def terms(self, particles: np.ndarray) -> np.ndarray:
        terms = self._target.terms(particles)
        terms[0, self._limits.violation(particles) > self._level] = -np.inf
        return terms

    def gradient(self, particles: np.ndarray) -> np.ndarray:
        return self._target.gradient(particles)

    def standardised(self) -> None:
        return None
