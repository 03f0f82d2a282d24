"""Weighted particles for every block of every replication, carried from round to round by IBIS.

Each row reweights the particles, and they are resampled and moved when the ESS has halved. Moves
get rarer as data grow, so the cost of a round stays level. What is routine happens to all
populations at once: reweighting, and moves by independent draws. One that needs more gets the
whole ``Sampler``.

Even weights do not keep particles fresh, since an arm that none of them favours would starve. So a
population is also moved once it has served about as many draws as it has particles.

The landmarks are scored on each row too, by a CUSUM of how much better than the posterior each has
predicted (Page 1954, "Continuous inspection schemes"). That needs no gradient, and so finds the
modes of discrete and mixed priors. After an alarm, the next move is a fit from the prior.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, pairwise
from math import log, sqrt
from typing import Any, NamedTuple

import numpy as np
from scipy import constants

from bayesbandit.compiling import exp, kernel
from bayesbandit.inference import laplace
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.modes import landmarks
from bayesbandit.inference.density.verification import stacked_likelihood
from bayesbandit.inference.engine import impossible
from bayesbandit.inference.reuse import LEAST_SHARE, redundancy, systematic
from bayesbandit.inference.smc.sampler import Budget, CollapseError, Sampler, UnreachableError
from bayesbandit.inference.smc.smc import Particles, Result, move_together
from bayesbandit.inference.smc.tuning import Tuning
from bayesbandit.inference.state import Past
from bayesbandit.inference.watch import N_DRAWS, Survey, survey
from bayesbandit.numerics import HELD, TINY, pieces
from bayesbandit.schema.rows import Rows

LEAST_ESS = 128  # A choice's probabilities are then within about 0.04, and move with each step.
CHEAP_ROWS = 512  # Beyond so many rows, a round uses particles up less as a move costs more.
_FADING = 4 * LEAST_ESS  # Weights cannot widen a population, so losing 1/4 of the data uses it up.
# Taking rows back divides by their likelihood. Those weights have a finite variance only if the
# rows hold under half of the information in any direction, and their ESS does not show it. A share
# h gives their log likelihood a variance of at least h²/2, so this limit keeps h under a third.
SLIGHT = 0.05
_MOVE_BELOW, _TEMPER_BELOW = 0.5, 0.3  # Shares of the ESS.
_COMPANY = 8  # Above ``LEAST_SHARE``, moves wait up to so many rounds to share their overhead.
_BULK = 32  # Draws made at once are averaged, so this many count as one.
_MOVED_AT_ONCE = 32  # Their arrays stay in the processor's cache.
_MOST_STEPS = 4  # A row that needs more tempering than this gets the whole sampler.
_POWERS = 0.7 ** np.arange(30)  # The rises to choose from, as shares of what is left.
_FAR = 3  # New rows that need 3 (3 + √dimension) steps may have left a better mode behind.
# The alarm is for a likelihood ratio of 10 where there are modes. Elsewhere it is 100 times the
# number of rows, which a right model reaches in about one run in a hundred.
_ALARM, _QUIET_ALARM = log(10), log(100)
_AFFORDABLE = 64  # A fit to this many times the new rows is cheap, and follows an alarm at once.
_PER_COORDINATE = 8  # Particles enough for a dense metric.


class Population(NamedTuple):
    """What one population's last move left.

    Attributes
    ----------
    particles : Particles
        It has a position only if it had to grow. A cloud then holds some of those, and
        ``log_density`` is that of them all.
    is_in_doubt : bool
        Whether there has been an alarm since.
    peaks : ndarray or None
        From the watch, while a rival mode matters.
    """

    particles: Particles
    log_density: np.ndarray | None = None
    is_in_doubt: bool = False
    peaks: np.ndarray | None = None


class Cloud(NamedTuple):
    """The fields have a leading axis of populations: each replication's blocks in turn.

    Attributes
    ----------
    points, scores
        The particles with their log weights, and then the landmarks with their CUSUMs.
    log_density, log_prior
        At each particle. The prior's is NaN until a discount has needed it.
    shares
        The ESS, as a share of the particles.
    budgets, prices
        The draws left before a move, and what a round takes from those.
    clock
        The rounds so far, and the levels at which particles were picked since the last, if any.
    """

    points: np.ndarray
    scores: np.ndarray
    cumulative: np.ndarray
    log_density: np.ndarray
    log_prior: np.ndarray
    shares: np.ndarray
    budgets: np.ndarray
    prices: np.ndarray
    populations: list[Population]
    clock: list[Any]

    def copy(self) -> "Cloud":
        return Cloud._make([part.copy() for part in self])

    def about_to_lose(self, influence: np.ndarray) -> "Cloud":
        """Rows whose log likelihood has these variances. Any that are not slight call for a fit."""
        cloud = self._replace(
            budgets=np.where(influence < SLIGHT, self.budgets - _FADING * influence, 0.0),
            populations=self.populations.copy(),
        )
        for index in np.flatnonzero(~(influence < SLIGHT)):
            cloud.populations[index] = cloud.populations[index]._replace(is_in_doubt=True)
        return cloud

    def some(self, index: int, n: int) -> np.ndarray:
        """Evenly weighted particles of one population, shaped (coordinate, particle)."""
        return self.points[index][:, self.cumulative[index].searchsorted((np.arange(n) + 0.5) / n)]


def n_particles(density: Density) -> int:
    """Twice the least ESS, or enough for a dense metric while that stays cheap."""
    most = _PER_COORDINATE * min(density.block_size, LEAST_ESS)
    return max(most * (most * density.block_size < HELD), 2 * LEAST_ESS)


def rows_of(density: Density, past: Past, index: int) -> Rows:
    """Those of one population."""
    return past.of(*place_of(density, index))


def place_of(density: Density, index: int) -> tuple[int, int | None]:
    """A population's replication, and its arm if it has just one."""
    replication, block = divmod(index, len(density.blocks))
    return replication, density.arm_of(block)


def by_block(density: Density, rows: Rows) -> dict[int, Rows]:
    """Merged. Blocks with no rows are left out."""
    rows = rows.merged()
    rows = rows if rows.weight.all() else rows[rows.weight != 0]
    blocks, starts = np.unique(rows.arm * density.arms_are_independent, return_index=True)
    spans = pairwise([*starts, len(rows)])
    return {int(block): rows[slice(*span)] for block, span in zip(blocks, spans, strict=True)}


def at_prior(density: Density, replications: int, rng: np.random.Generator) -> Cloud:
    n, n_populations = n_particles(density), replications * len(density.blocks)
    points = np.concatenate(
        [np.empty((len(density.blocks), density.block_size, n)), landmarks(density)], 2
    )
    scores, cumulative = (
        np.zeros((n_populations, points.shape[2])),
        np.empty((n_populations, n - 1)),
    )
    arrays = (*np.empty((2, n_populations, n)), *np.empty((3, n_populations)))
    blank = [Population(Particles(np.empty((0, 0)), Tuning(), False))] * n_populations
    points = np.tile(points, (replications, 1, 1))
    cloud = Cloud._make([points, scores, cumulative, *arrays, blank, [0, None]])
    no_rows = Rows.empty(density.model.contexts.layout.size, density.model.outcome_layout.size)
    update = Update(density, cloud, Past((no_rows,) * replications), rng)
    starts = (own for _ in range(replications) for own in density.draw_reference(n, rng))
    for index, start in enumerate(starts):
        update.put(index, update.sampler(index).fit(no_rows, start)[0], no_rows)
    return cloud


@dataclass
class Update:
    """It changes a cloud in place, and keeps ``past`` in step with it."""

    density: Density
    cloud: Cloud
    past: Past
    rng: np.random.Generator
    budget: Budget | None = None

    def fade(self, factor: float) -> None:
        cloud, n, before = self.cloud, self._n, self.past
        for index in np.flatnonzero(np.isnan(cloud.log_prior[:, 0])).tolist():
            cloud.log_prior[index] = self._target(index).log_density(cloud.points[index, :, :n])
        with np.errstate(invalid="ignore"):
            gains = (factor - 1) * np.nan_to_num(cloud.log_density - cloud.log_prior, neginf=0.0)
        cloud.budgets[:] -= _FADING * (1 - factor)
        cloud.scores[:, n:] *= factor
        gains = np.hstack([gains, np.zeros_like(cloud.scores[:, n:])])
        is_hard, *_ = self._reweight(np.arange(len(gains)), gains)
        self.past = before.faded(factor)
        for index in np.flatnonzero(is_hard).tolist():
            start = self._weighted(index, old := rows_of(self.density, before, index))
            self._moved(index, lambda sampler: sampler.fade(*start, old, factor))  # noqa: B023

    def absorb(self, rows: Rows) -> np.ndarray | None:
        """Where it has them, returns the rows' predicted and best log likelihoods for one round."""
        cloud, n_blocks = self.cloud, len(self.density.blocks)
        counts = (rows.weight > 0).sum(axis=1)
        cloud.budgets[:] -= (counts.repeat(n_blocks) if n_blocks > 1 else counts) * cloud.prices
        cloud.clock[1] = None
        # One pass serves either a row of each replication, or all the rows of one population.
        if rows.shape[1] <= min(len(rows), _MOVED_AT_ONCE) and rows.weight.min(initial=0) >= 0:
            fits = [self._absorb_column(rows[:, i : i + 1]) for i in range(rows.shape[1])]
            return np.stack(fits, axis=2) if fits else None
        before, self.past = self.past.joined(), self.past.extended(rows).joined()
        are_alike = len(rows) > 1 and _is_one_history(before, rows)
        for replication in range(len(rows)):
            for block, new in by_block(self.density, rows[replication]).items():
                index = replication * n_blocks + block
                if are_alike and replication and self._is_plain(block):
                    # One fit serves all, since the move that is then due parts the copies.
                    for part in cloud[:-1]:
                        part[index] = part[block]  # type: ignore[index]
                    cloud.budgets[index] = -_COMPANY
                    continue
                gains = self._target(index, new).log_likelihood(cloud.points[index])
                [is_hard], [cusum], _ = self._reweight(np.array([index]), gains[None])
                if is_hard or cusum > _ALARM:
                    self._add(index, before, new, is_hard, cusum)
        return None

    def move_due(self) -> None:
        cloud = self.cloud
        cloud.clock[0] += 1
        company = min(_COMPANY, len(self.past.merged))
        if cloud.clock[0] % company and cloud.shares.min() > LEAST_SHARE:
            return
        due = ((cloud.shares < _MOVE_BELOW) | (cloud.budgets <= 0)).nonzero()[0]
        if len(due):
            self.past = self.past.joined()
            plain = due[[self._is_plain(index) for index in due.tolist()]]
            targets = [self._target(i, rows_of(self.density, self.past, i)) for i in plain.tolist()]
            for index in np.setdiff1d(due, plain[self._move_together(plain, targets)]).tolist():
                self._moved(index)

    def heed(self, index: int, found: Survey) -> None:
        """Look for the modes that the watch has found, or else forget any that it once did."""
        population, has_rivals = self.cloud.populations[index], found.peaks is not None
        is_multimodal = has_rivals or self.density.prior_has_modes
        self.cloud.populations[index] = population._replace(
            particles=population.particles._replace(is_multimodal=is_multimodal),
            is_in_doubt=population.is_in_doubt or found.is_in_doubt,
            peaks=found.peaks,
        )
        if has_rivals or found.is_in_doubt:
            start = self._weighted(index, rows := rows_of(self.density, self.past, index))
            self._moved(index, lambda sampler: sampler.reweigh(*start, rows), is_fit=True)

    def sampler(self, index: int) -> Sampler:
        block, peaks = index % len(self.density.blocks), self.cloud.populations[index].peaks
        settings = self.density, block, LEAST_ESS, self.rng
        return Sampler(*settings, peaks=peaks, budget=self.budget, searches=self._has_far_mass)

    def put(self, index: int, particles: Particles, rows: Rows) -> None:
        """Evenly weighted particles for these rows."""
        state, position, n = particles.state, particles.position, self._n
        log_density = (
            state.log_density if state else self._target(index, rows).log_density(position)
        )
        is_grown, thinned = particles.size > n, np.arange(n) * particles.size // n
        self.cloud.populations[index] = Population(
            particles._replace(position=position if is_grown else np.empty((0, 0)), state=None),
            log_density if is_grown else None,
            peaks=self.cloud.populations[index].peaks,
        )
        self._refill(index, position[:, thinned], log_density[thinned], len(rows), n / 2)

    @property
    def _n(self) -> int:
        return self.cloud.log_density.shape[1]

    @property
    def _has_far_mass(self) -> bool:
        """A heavy tail that fades takes mass far beyond the reach of any fit to the particles."""
        return self.past.has_faded and self.density.can_ignore_outliers

    def _target(self, index: int, *tables: Rows, power: float = 1.0) -> Target:
        return Target(self.density, index % len(self.density.blocks), *tables, power=power)

    def _is_plain(self, index: int) -> bool:
        particles, _, is_in_doubt, _ = self.cloud.populations[index]
        needs_jumps = is_in_doubt or particles.is_multimodal or self._has_far_mass
        return self.density.is_smooth and not needs_jumps

    def _weighted(self, index: int, rows: Rows) -> tuple[Particles, np.ndarray]:
        return weighted(self.density, self.cloud, index, rows)

    def _reweight(
        self, own: np.ndarray, gains: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Whether each population is *hard*, and so left as it was; its CUSUM; its mean gain."""
        cloud, results = self.cloud, np.empty((3, len(own)))
        arrays = cloud.scores, cloud.cumulative, cloud.log_density, cloud.shares
        _reweight(*arrays, own, gains, _TEMPER_BELOW, results)
        return results[0] < _TEMPER_BELOW, results[1], results[2]

    def _absorb_column(self, column: Rows) -> np.ndarray:
        density, cloud, new, before = self.density, self.cloud, column[:, 0], self.past
        n_blocks = len(density.blocks)
        own = np.arange(len(new)) * n_blocks + new.arm if n_blocks > 1 else np.arange(len(new))
        gains = stacked_likelihood(density)(cloud.points, own, new)
        is_hard, cusums, predicted = self._reweight(own, gains)
        self.past = before.extended(column)
        left, sharp = [], []
        for r in (is_hard | (cusums > _ALARM)).nonzero()[0].tolist():
            if cusums[r] >= _QUIET_ALARM or not self._is_plain(own[r]):
                left.append(r)
            elif is_hard[r]:
                sharp.append(r)
        if left or sharp:
            before, self.past = before.joined(), self.past.joined()
        if sharp:
            left += compress(sharp, ~self._temper(own[sharp], before, new[sharp], gains[sharp]))
        for r in left:
            self._add(own[r], before, new[r : r + 1], is_hard[r], cusums[r])
        if not density.can_ignore_outliers:
            return np.empty((0, len(new)))
        with np.errstate(all="ignore"):
            return np.array([predicted, np.fmax.reduce(gains[:, : self._n], axis=1)]) / new.weight

    def _temper(self, own: np.ndarray, before: Past, new: Rows, gains: np.ndarray) -> np.ndarray:
        """Take in a row by degrees, in each of these populations. True where that worked."""
        cloud, n = self.cloud, self._n
        left, has_worked, active = np.ones(len(own)), np.zeros(len(own), bool), np.arange(len(own))
        saved = [(array, array[own]) for array in cloud[:-2]]
        old = [rows_of(self.density, before, index) for index in own.tolist()]
        for _ in range(_MOST_STEPS):
            some, slopes = own[active], np.nan_to_num(gains[:, :n], nan=-np.inf, neginf=-np.inf)
            rises = left[active, None] * _POWERS
            tried = cloud.scores[some, None, :n] + rises[..., None] * slopes[:, None]
            with np.errstate(invalid="ignore"):
                weights = np.exp(tried - tried.max(axis=2, keepdims=True))
                is_fine = weights.sum(axis=2) ** 2 >= _TEMPER_BELOW * n * np.vecdot(
                    weights, weights
                )
            chosen = np.arange(len(some)), is_fine.argmax(axis=1)
            left[active] -= rises[chosen]
            cloud.scores[some, :n] = tried[chosen] - tried[chosen].max(
                axis=1, keepdims=True, initial=-1 / TINY
            )
            cloud.log_density[some] += rises[chosen][:, None] * slopes
            active = active[is_fine.any(axis=1)]
            targets = [
                self._target(own[k], old[k], new[k : k + 1], power=1 - left[k]) for k in active
            ]
            active = active[self._move_together(own[active], targets)]
            has_worked[active[left[active] == 0]] = True
            if not len(active := active[left[active] > 0]):
                break
            gains = stacked_likelihood(self.density)(cloud.points, own[active], new[active])
        for array, values in saved:
            array[own[~has_worked]] = values[~has_worked]
        return has_worked

    def _move_together(self, own: np.ndarray, targets: Sequence[Target]) -> np.ndarray:
        """True for the populations that have mixed. The others are left as they were."""
        cloud, n, has_mixed = self.cloud, self._n, np.empty(len(own), bool)
        for part in pieces(len(own), 1, _MOVED_AT_ONCE):
            some = own[part]
            state = cloud.points[some, :, :n], cloud.log_density[some], cloud.scores[some, :n]
            position, log_density, done = move_together(targets[part], *state, self.rng)
            has_mixed[part], n_rows = done, [len(target.tables[0]) for target in targets[part]]
            self._refill(some[done], position[done], log_density[done], np.array(n_rows)[done], n)
        for index in own[has_mixed].tolist():
            if cloud.populations[index].log_density is not None:
                cloud.populations[index] = cloud.populations[index]._replace(log_density=None)
        return has_mixed

    def _refill(
        self,
        own: np.ndarray | int,
        position: np.ndarray,
        log_density: np.ndarray,
        n_rows: np.ndarray | int,
        budget: float,
    ) -> None:
        cloud, n = self.cloud, self._n
        cloud.points[own, :, :n], cloud.log_density[own] = position, log_density
        cloud.scores[own, :n], cloud.cumulative[own] = 0.0, np.arange(1, n) / n
        cloud.log_prior[own], cloud.shares[own], cloud.budgets[own] = np.nan, 1.0, budget
        cloud.prices[own] = CHEAP_ROWS / np.maximum(n_rows, CHEAP_ROWS)

    def _add(self, index: int, before: Past, new: Rows, is_hard: bool, cusum: float) -> None:
        """Answer an alarm, and take in new rows if they were too hard for weights."""
        density, cloud = self.density, self.cloud
        population, earlier = cloud.populations[index], before.rounds(*place_of(density, index))
        is_multimodal = population.particles.is_multimodal
        limit = _ALARM if is_multimodal else _QUIET_ALARM + log(max(earlier, 1))
        # With no earlier rows to have misled the particles, tempering is a fit from the prior.
        if is_alarmed := cusum > limit and earlier > 0:
            # What is left lets a mode that goes on gaining raise the alarm again.
            scores = cloud.scores[index, self._n :]
            scores[:] = np.maximum(scores - (cusum - limit + _ALARM), 0)
            cloud.populations[index] = population._replace(is_in_doubt=True)
        if not is_hard:
            is_affordable = earlier < _AFFORDABLE * new.weight.sum()
            if is_alarmed and (is_affordable or is_multimodal):
                self._moved(index)
            return
        try:
            start = self._weighted(index, old := rows_of(density, before, index))
            self._moved(index, lambda sampler: sampler.add(*start, old, new), not len(old), True)
        except UnreachableError:
            raise impossible(density.model.arms, new) from None
        # Tempering can leave all particles in a mode of the prior, short of the rows' own.
        if density.prior_has_modes and density.gradient:
            rows, draws = rows_of(density, self.past, index), cloud.some(index, N_DRAWS)
            found = survey(density, index % len(density.blocks), rows, draws, self.rng, rows)
            if found.lags.min() < 0:
                self.heed(index, found)

    def _moved(
        self,
        index: int,
        work: Callable[[Sampler], Result] | None = None,
        is_fit: bool = False,
        is_far: bool = False,
    ) -> None:
        """Take a population to its rows by ``work`` or, if that will not do, from the prior.

        Work that ``is_fit`` has been everywhere. One that ``is_far`` is spared if the Gaussian at
        the mode will do.
        """
        density, population, sampler = (
            self.density,
            self.cloud.populations[index],
            self.sampler(index),
        )
        rows = rows_of(density, self.past, index)
        # A study's logs are many and short, and scouts would cost more than they spare.
        is_worth_trying = len(self.past.merged) == 1 or len(rows) > CHEAP_ROWS
        is_lost = is_far or population.is_in_doubt
        particles = self._at_mode(index, rows) if is_lost and is_worth_trying else None
        if particles is None and not population.is_in_doubt:
            with suppress(CollapseError):
                found, info = (
                    work(sampler) if work else sampler.move(*self._weighted(index, rows), rows)
                )
                has_strayed = info.tempering_steps > _FAR * (_FAR + sqrt(density.block_size))
                particles = found if is_fit or not (has_strayed or info.discoveries) else None
        if particles is None:
            particles, _ = sampler.fit(rows, sampler.draw_reference(self._n), self._n)
            is_multimodal = particles.is_multimodal or population.particles.is_multimodal
            particles = particles._replace(is_multimodal=is_multimodal)
        self.put(index, particles, rows)

    def _at_mode(self, index: int, rows: Rows) -> Particles | None:
        block, particles = index % len(self.density.blocks), self.cloud.populations[index].particles
        draws, target = self.cloud.some(index, self._n), self._target(index, rows)
        if particles.is_multimodal or not (
            proposal := laplace.proposal_for(self.density, block, rows, draws, self.rng)
        ):
            return None
        points, _, log_weights = proposal.weighted(target, 3 * self._n, self.rng)
        if not laplace.is_vouched_for(log_weights):
            return None
        chosen = systematic(log_weights, self._n, self.rng)
        return Particles(points[:, chosen], particles.tuning, False, redundancy(chosen))


def _is_one_history(past: Past, rows: Rows) -> bool:
    """Whether replications at the prior all get the same rows, as in a study from a log."""
    are_same = all(np.array_equal(c[1:], c[:-1], equal_nan=True) for c in rows.columns)
    return are_same and not any(map(past.rounds, range(len(rows))))


def weighted(
    density: Density, cloud: Cloud, index: int, rows: Rows
) -> tuple[Particles, np.ndarray]:
    """One population in arrays of its own, with its log weights for the rows that it stands for."""
    particles, at_move, *_ = cloud.populations[index]
    if at_move is None:
        n = cloud.log_density.shape[1]
        position, log_weights = cloud.points[index, :, :n].copy(), cloud.scores[index, :n].copy()
        return particles._replace(position=position), log_weights
    target = Target(density, index % len(density.blocks), rows)
    return particles, target.log_density(particles.position) - at_move


def drawn(
    density: Density, cloud: Cloud, past: Past, n: int, rng: np.random.Generator, donate: bool
) -> tuple[Cloud, np.ndarray]:
    """The cloud after some draws, and those, shaped (block, coordinate, replication and draw)."""
    (rounds, last), budgets = cloud.clock, cloud.budgets
    levels = rng.random((len(budgets), n))
    # The first draw after a round was paid for with it. Those after it go round the particles by
    # the golden ratio, so evenly that they are as good as independent draws of the posterior.
    if last is not None:
        budgets = budgets - max(n / _BULK, 1)
        levels = (last[:, :1] + constants.golden) % 1 if n == 1 else levels
    cloud = cloud._replace(budgets=budgets, clock=[rounds, levels])
    if budgets.min() <= 1 - min(_COMPANY, len(past.merged)):
        cloud = cloud if donate else cloud.copy()
        cloud.clock[0] = -1
        Update(density, cloud, past, rng).move_due()
    by_block = np.empty((len(density.blocks), density.block_size, len(past.merged) * n))
    _pick(cloud.points, cloud.cumulative, levels, by_block)
    return cloud, by_block


@kernel()
def _pick(points: np.ndarray, cumulative: np.ndarray, levels: np.ndarray, out: np.ndarray) -> None:
    n_blocks, n = len(out), levels.shape[1]
    for p in range(len(levels)):
        for i in range(n):
            chosen = np.searchsorted(cumulative[p], levels[p, i], side="right")
            for j in range(points.shape[1]):
                out[p % n_blocks, j, p // n_blocks * n + i] = points[p, j, chosen]


@kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def _reweight(
    scores: np.ndarray,
    cumulative: np.ndarray,
    log_density: np.ndarray,
    shares: np.ndarray,
    own: np.ndarray,
    gains: np.ndarray,
    least_share: float,
    results: np.ndarray,
) -> None:
    """Fill ``results`` with the ESS share, the CUSUM and the log of the mean weight.

    Weights keep a mean of one. A population whose share would fall too low is left as it was.
    """
    n, new = log_density.shape[1], np.empty(scores.shape[1])
    weights = np.empty(n)
    for k, p in enumerate(own):
        top, highest, total, squares, ratio = -np.inf, -np.inf, 0.0, 0.0, 0.0
        for i in range(len(new)):
            new[i] = scores[p, i] + gains[k, i] if gains[k, i] < np.inf else -np.inf
        for i in range(n):
            top = max(top, new[i])
        for i in range(n):
            weights[i] = exp(new[i] - top)
            total, squares = total + weights[i], squares + weights[i] ** 2
        results[:, k] = 0.0
        if not total:
            continue
        share, shift = total**2 / (n * squares), top + np.log(total / n)
        for i in range(np.uint64(n), np.uint64(len(new))):
            new[i] = max(new[i], shift)
            highest = max(highest, new[i])
        for i in range(np.uint64(n), np.uint64(len(new))):
            ratio += exp(new[i] - highest)
        results[:, k] = share, highest - shift + np.log(ratio / (len(new) - n)), shift
        if share >= least_share:
            shares[p], running = share, 0.0
            for i in range(len(new)):
                scores[p, i] = new[i] - shift
            for i in range(n):
                log_density[p, i] += gains[k, i] if gains[k, i] < np.inf else -np.inf
            for i in range(n - 1):
                running += weights[i]
                cumulative[p, i] = running * (1 / total)
