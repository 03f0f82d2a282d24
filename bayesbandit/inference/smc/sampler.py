"""Take one block's particles from one target to another by degrees, with as many as are needed.

A power rises from 0 to 1, in steps that each halve the effective sample size (ESS). No power
softens a hard constraint, so where few particles satisfy one it is first approached through
tightening limits on its violation (Cérou, Del Moral, Furon and Guyader 2012, "Sequential Monte
Carlo for rare event estimation").

Rows come in by doubling batches, as in iterated batch importance sampling (IBIS: Chopin 2002, "A
sequential particle filter method for static models"). Most tempering steps come early, and are
cheap if they see only a random part of the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import exp, log, sqrt
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from bayesbandit.errors import InferenceError, ModelError
from bayesbandit.graph.nodes import numbers_computed
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.modes import landmarks
from bayesbandit.inference.engine import CHAIN_DRAWS
from bayesbandit.inference.nuts.kernel import ACCEPTANCE
from bayesbandit.inference.reuse import LEAST_SHARE, normalised
from bayesbandit.inference.smc import kernels, smc
from bayesbandit.inference.smc.smc import FORGOTTEN, Kernels, Particles, Result, Statistics
from bayesbandit.inference.smc.tuning import PCN_ACCEPTANCE, Tuning
from bayesbandit.inference.watch import N_DRAWS, survey
from bayesbandit.model.problem import remembered
from bayesbandit.numerics import HALF_DIGITS, MOST_NUMBERS
from bayesbandit.schema.rows import Rows

HALF_FORGOTTEN = sqrt(FORGOTTEN)  # Memory enough on the way, since more moves will follow.
_KEPT_ESS = 0.5  # The last step may keep only ``LEAST_SHARE``, which saves a tiny one.
# A step moves the particles about one standard deviation. Data that lie thousands away would take
# as many, so after 15 (4 + √dimension) steps they grow by 30% each, and the moves do the work.
_PATIENCE, _ACCELERATION = 15, 1.3
# A constraint that ``LEAST_SHARE`` of the particles satisfy needs no approach. Each limit keeps
# that share, so 400 reach a probability of about 1e-180.
_MOST_LEVELS, _MOST_STALLS = 400, 8
_ROUGHLY = 0.02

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
    if normalised(np.where(slopes > -np.inf, log_weights, -np.inf))[2] < LEAST_SHARE:
        particles, total = _approach(particles, log_weights, path, step)
        slopes, log_weights = slopes_at(particles.position), np.zeros_like(log_weights)
    power, rise, patience = 0.0, 0.0, _PATIENCE * (4 + sqrt(len(particles.position)))
    while True:
        if total.tempering_steps < patience:
            rise = next_rise(log_weights, slopes, 1 - power)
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


def next_rise(log_weights: np.ndarray, slopes: np.ndarray, most: float) -> float:
    is_possible = slopes > -np.inf
    at_first = normalised(np.where(is_possible, log_weights, -np.inf))[2]

    def kept(log_rise: float) -> float:
        return normalised(log_weights + exp(log_rise) * slopes)[2] / at_first

    if not at_first:
        raise CollapseError("no particle has a finite density")
    if kept(log(most)) >= LEAST_SHARE:
        return most
    # The least changes next to no weight, and the rise need not be found more closely.
    least = log(min(_ROUGHLY / np.ptp(slopes[is_possible]), most))
    return exp(optimize.brentq(lambda x: kept(x) - _KEPT_ESS, least, log(most), xtol=_ROUGHLY))


def _approach(particles: Particles, log_weights: np.ndarray, path: Path, step: Step) -> Result:
    start, end = path.target(power=0.0), path.target(power=1.0)
    particles, total = step(particles, log_weights, start)
    level, stalls = np.inf, 0
    for _ in range(_MOST_LEVELS):
        violation = end.violation(particles.position)
        if np.mean(violation == 0) >= LEAST_SHARE:
            return particles, total
        if len(lower := violation[violation < level * (1 - HALF_DIGITS)]):
            quantile = np.quantile(violation, LEAST_SHARE, method="lower")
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


_SEARCHES = 4  # Jumps to make where a mode may be missing. Each tries every arm of every particle.
_DISCRETE_JUMPS = 3  # Only jumps change a discrete value, and they cost less than another sweep.
_FIRST_BATCH = 64  # Fewer rows cost little more than the call that evaluates them.
_GROWTH = 4  # It halves the error, and the failed attempts add only a third to the work.
MOST_PARTICLES = 16_384  # Beyond these a fit takes many minutes.
# Where only resampling weighs the modes, so many give an error near 0.01.
_STUCK_PARTICLES = 2 * CHAIN_DRAWS


CALL = 10_000
"""The overhead of a call to a density, in the unit of work: one row's likelihood at one point."""

_NUMBERS_PER_ROW = 8  # The intermediate results in a usual likelihood.
_GRADIENT, _USUAL_CALLS = 3, 10  # In densities. A step also takes a gradient for each coordinate.


@remembered
def work_at_a_point(density: Density) -> float:
    """What a block's density takes beside its rows, as for a Gaussian process's covariance."""
    terms = density.terms
    graphs = [terms.shared_prior, terms.arm_prior, terms.likelihood]
    return density.block_size + numbers_computed(graphs, terms.shared) / _NUMBERS_PER_ROW


class OverBudgetError(Exception):
    """Particles would cost more than another sampler."""


@dataclass
class Budget:
    """Work, counted as for ``CALL``. Some steps are foreseen, each like the latest."""

    limit: float = np.inf
    steps_ahead: float = 1.0
    spent: float = 0.0
    latest: float = 0.0

    def check(self, step: float) -> None:
        if self.spent + self.steps_ahead * step > self.limit:
            raise OverBudgetError


@dataclass
class Sampler:
    """Each method returns new particles with statistics, or raises ``CollapseError``.

    One that ``is_local`` does not first try independent draws. ``peaks`` are the watch's, to
    jump between. Each step is charged to ``budget``. With ``searches``, every path ends in one.
    """

    density: Density
    block: int
    least_ess: float
    rng: np.random.Generator
    is_local: bool = False
    peaks: np.ndarray | None = None
    budget: Budget | None = None
    searches: bool = False

    @cached_property
    def _kernels(self) -> Kernels:
        density, has_gradient = self.density, self.density.gradient is not None
        local = kernels.hmc if has_gradient else kernels.pcn
        centred = local if self.is_local else kernels.independent_or(local)
        by_arm = [kernels.jump_arms] * (_DISCRETE_JUMPS if density.is_discrete.any() else 1)
        fixed, swaps = landmarks(density)[self.block], []
        if self.peaks is not None:
            means, widths = self.peaks[..., np.arange(fixed.shape[1]) % self.peaks.shape[2]]
            fixed = np.hstack([fixed, self.rng.normal(means, widths)])
            swaps = [partial(kernels.swap, self.peaks)]
        return Kernels(
            (centred, kernels.non_centred(centred)) if density.standardised else (centred,),
            ACCEPTANCE if has_gradient else PCN_ACCEPTANCE,
            (kernels.jump_arms,) if density.can_ignore_outliers or density.may_have_modes else (),
            (
                *by_arm,
                kernels.jump_shared,
                kernels.jump_block,
                kernels.reflect,
                kernels.relabel,
                *swaps,
            ),
            fixed,
            self.peaks is not None,
            (kernels.jump_with_arms,) * (density.has_moving_parts and density.prior.is_reference),
        )

    def target(self, *tables: Rows, **powers: float) -> Target:
        return Target(self.density, self.block, *tables, **powers)

    def step(
        self, particles: Particles, log_weights: np.ndarray, target: Target, **options: Any
    ) -> Result:
        n_rows, budget = sum(map(len, target.tables)), self.budget or Budget()
        price = particles.size * (n_rows + work_at_a_point(self.density)) + CALL
        budget.check((_USUAL_CALLS + _GRADIENT * self.density.block_size) * price)
        if self.searches and options.get("goal", FORGOTTEN) == FORGOTTEN:
            options["searches"] = _SEARCHES
        particles, info = smc.step(
            particles, log_weights, target, self._kernels, self.rng, **options
        )
        budget.latest = price * (info.density_evaluations + _GRADIENT * info.gradient_evaluations)
        budget.spent += budget.latest
        if particles.state and not np.isfinite(particles.state.log_density).all():
            raise CollapseError("the log density is not finite at some draws of the prior")
        if not info.is_settled:
            raise CollapseError("the particles did not stop drifting")
        is_few = info.memory > smc.STUCK and particles.size < _STUCK_PARTICLES
        if is_few or particles.size / (1 + particles.redundancy) < self.least_ess:
            raise CollapseError("the moves could not separate particles with a common ancestor")
        return particles, info

    def move(self, particles: Particles, log_weights: np.ndarray, rows: Rows) -> Result:
        return self.step(particles, log_weights, self.target(rows))

    def search(
        self, particles: Particles, log_weights: np.ndarray, rows: Rows, size: int | None = None
    ) -> Result:
        """Move, grow to ``size``, and look for modes."""
        return self.step(particles, log_weights, self.target(rows), size=size, searches=_SEARCHES)

    def reweigh(self, particles: Particles, log_weights: np.ndarray, rows: Rows) -> Result:
        """Where the modes' shares may be far out, which one search would only go toward mending."""
        particles, _ = self.search(particles, log_weights, rows)
        return self.search(particles, np.zeros(particles.size), rows)

    def add(self, particles: Particles, log_weights: np.ndarray, old: Rows, new: Rows) -> Result:
        order, start, total = self.rng.permutation(len(new)), 0, Statistics()
        while start < len(new):
            end = start + max(len(old), _FIRST_BATCH)
            end = len(new) if 2 * end > len(new) else end
            batch, start = new[np.sort(order[start:end])], end
            path = Path(partial(self.target, old, batch), self.target(batch).log_likelihood)
            particles, info = temper(particles, log_weights, path, self.step)
            old, log_weights = Rows.concatenate([old, batch]).merged(), np.zeros_like(log_weights)
            total = total.then(info)
        return particles, total

    def fade(
        self, particles: Particles, log_weights: np.ndarray, rows: Rows, factor: float
    ) -> Result:
        slope = self.target(rows, power=factor - 1).log_likelihood
        path = Path(lambda power: self.target(rows, power=1 + power * (factor - 1)), slope)
        return temper(particles, log_weights, path, self.step)

    def fit(self, rows: Rows, start: np.ndarray, least_size: int | None = None) -> Result:
        """From ``start``, draws of the reference, and again from more of them if that fails.

        With ``least_size``, a last step grows the population and searches for modes.
        """
        while True:
            n, total = start.shape[1], Statistics()
            particles = Particles(start, Tuning(), self.density.prior_has_modes)
            try:
                if not self.density.prior.is_reference:
                    particles, total = self._cross_bridge(particles)
                particles, info = self.add(particles, np.zeros(n), rows[:0], rows)
                total = total._replace(log_evidence=0.0).then(info)
                if least_size:
                    particles = self.among_peaks(particles, rows)
                    particles, info = self.search(particles, np.zeros(n), rows, max(n, least_size))
                    total = total.then(info)
                return particles, total
            except UnreachableError:
                raise
            except CollapseError as error:
                if _GROWTH * n > min(MOST_PARTICLES, MOST_NUMBERS // len(start)):
                    raise InferenceError(
                        f"The sampler cannot represent this posterior: with {n:,} particles, "
                        f"{error}. Check that the priors cover the data and keep scales away "
                        "from zero where rewards can be tied, or reparametrise."
                    ) from None
                start = np.hstack([self.draw_reference(n) for _ in range(_GROWTH)])

    def draw_reference(self, n: int) -> np.ndarray:
        return self.density.draw_reference(n, self.rng)[self.block].copy()

    def among_peaks(self, particles: Particles, rows: Rows) -> Particles:
        """Tempering can end in a mode that only a joint move of several coordinates would leave."""
        density = self.density
        may_be_caught = density.can_ignore_outliers or density.prior_has_modes
        if not (may_be_caught and density.shared.size and density.gradient and len(rows)):
            return particles
        draws = particles.position[:, :: particles.size // N_DRAWS]
        if (peaks := survey(density, self.block, rows, draws, self.rng, rows).peaks) is None:
            return particles
        return replace(self, peaks=peaks).reweigh(particles, np.zeros(particles.size), rows)[0]

    def _cross_bridge(self, particles: Particles) -> Result:
        if self.density.prior_is_improper:
            raise ModelError(
                "The prior is improper: with its Potentials, its density grows without bound "
                "toward an end of some parameter's range. Bound that parameter, or soften them."
            )
        reference, prior = self.target(bridge=0.0), self.target()
        path = Path(
            lambda power: self.target(bridge=power),
            lambda position: (prior.terms(position) - reference.terms(position)).sum(axis=0),
        )
        try:
            return temper(particles, np.zeros(particles.size), path, self.step)
        except UnreachableError:
            raise ModelError(
                "The prior has no point of positive density. Check its Potentials and data."
            ) from None
