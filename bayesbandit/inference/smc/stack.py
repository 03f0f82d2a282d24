"""A study's replications as one array of particles, reweighted and moved together.

Only what is routine happens here: a row reweights every replication in one pass, and those that
are due share one move. A population that shows any sign of trouble is handed to its own
``Population``, which does what it would do for a live bandit.
"""

import copy
from collections.abc import Mapping
from functools import lru_cache
from itertools import compress
from typing import Any, Self

import numpy as np

from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.density.stacked import StackedLikelihood
from bayesbandit.inference.smc import independence
from bayesbandit.inference.smc.ledger import Ledger
from bayesbandit.inference.smc.particles import BULK, CHEAP_ROWS, FADING, ParticlePosterior
from bayesbandit.inference.smc.population import (
    ALARM,
    MOVE_BELOW,
    OUTLIER,
    QUIET_ALARM,
    RIVAL_SHARE,
    TEMPER_BELOW,
    Population,
    n_particles,
    normalise,
    normalise_each,
)
from bayesbandit.model.problem import WIDE, Problem
from bayesbandit.schema.rows import Rows

_MOST_COLUMNS = 32  # A longer batch is cheaper tempered in as a whole than row by row.
_FEW_ROWS = 16  # Among so few of an arm's rows, one more outlier can make another mode.
_COMPANY = 8  # Moves that can wait do so for this many rounds, to share their overhead.
_PRESSING = 1.2 * TEMPER_BELOW  # A share of the ESS at which a move cannot wait.
_MOST_STEPS = 4  # A row that needs more tempering than this may have left a better mode behind.
_POWERS = 0.7 ** np.arange(1, 30)  # The rises to choose from, as shares of what is left.
_MOVED_AT_ONCE = 32  # Their arrays stay in the processor's cache.

_likelihood_of = lru_cache(maxsize=32)(StackedLikelihood)


class StackedPosterior(ParticlePosterior):
    """Arrays have a leading axis of populations, and ``_populations`` holds each one's last move.

    Attributes
    ----------
    _points, _scores, _cumulative
        As in a ``Population``.
    _log_density, _log_prior
        At each particle. The prior's is NaN until a discount has needed it.
    _shares, _is_plain
        Each population's ESS as a share of its particles, and whether it has no sign of modes.
    _counts
        By replication and arm, the rounds and those of them that were outliers.
    """

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        density = problem.density
        return problem.suits_a_chain and not density.may_have_modes and density.block_size < WIDE

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        super().__init__(problem, replications, rng)
        self._likelihood, self._n = _likelihood_of(self._density), n_particles(self._density)
        first, n_populations = self._populations[0], len(self._populations)
        width = self._n + len(first.scores) - first.size
        self._points = np.empty((n_populations, self._density.block_size, width))
        self._scores = np.empty((n_populations, width))
        self._cumulative = np.empty((n_populations, self._n - 1))
        self._log_density, self._log_prior = np.empty((2, n_populations, self._n))
        self._rows = Ledger(first.rows, replications, len(self._density.blocks))
        self._counts = np.zeros((2, replications, len(problem.arms)))
        self._best_fit, self._shares = np.full(replications, -np.inf), np.ones(n_populations)
        self._is_plain = np.ones(n_populations, bool)
        self._n_rounds, self._is_shared = 0, False
        for index, population in enumerate(self._populations):
            self._take(index, population)

    def update(self, rows: Rows) -> None:
        self._unshare()
        self._budgets = self._budgets - self._rounds_in(rows) * self._prices
        self._has_drawn = False
        if rows.shape[1] <= _MOST_COLUMNS and rows.weight.min() >= 0:
            for column in range(rows.shape[1]):
                self._absorb(rows[:, column])
        else:
            for replication in range(len(rows)):
                for block, own in self._by_block(rows[replication]).items():
                    index = replication * len(self._density.blocks) + block
                    self._take(index, self._single(index).updated(own, self._rng))
        np.add.at(self._counts[0], (np.arange(len(rows))[:, None], rows.arm), rows.weight)

    def fade(self, factor: float) -> None:
        self._unshare()
        self._budgets = self._budgets - FADING * (1 - factor)
        likelihood = self._likelihoods()
        scores, cumulative = self._scores.copy(), self._cumulative.copy()
        scores[:, self._n :] *= factor
        scores[:, : self._n] += (factor - 1) * likelihood
        shares, _ = normalise_each(scores, cumulative)
        troubled = np.flatnonzero(shares < TEMPER_BELOW).tolist()
        singles = [
            self._single(i)._replace(likelihood=likelihood[i] - self._scores[i, : self._n])
            for i in troubled
        ]
        self._scores, self._cumulative, self._shares = scores, cumulative, shares
        self._log_density += (factor - 1) * likelihood
        self._rows.fade(factor)
        self._counts *= factor
        for index, single in zip(troubled, singles, strict=True):
            self._take(index, single.faded(factor, self._rng))

    def fork(self, rng: np.random.Generator) -> Self:
        self._is_shared = True
        twin = copy.copy(self)
        # Nothing is due in it, so that a few draws from it move nothing.
        fresh = {"_budgets": np.full(len(self._shares), self._n), "_has_drawn": False}
        vars(twin).update(fresh, _rng=rng, _shares=np.ones_like(self._shares))
        return twin

    def snapshot(self) -> Any:
        self._is_shared = True
        return vars(self).copy(), self._rng.bit_generator.state

    def restore(self, snapshot: Any) -> None:
        attributes, self._rng.bit_generator.state = snapshot
        vars(self).update(attributes)

    def get_state(self) -> dict[str, np.ndarray]:
        """Studies keep their results, and never a posterior."""
        return {}

    def set_state(self, state: Mapping[str, np.ndarray], rows: Rows) -> bool:
        return False

    def _first(self) -> list[Population]:
        return [self._single(block) for block in range(len(self._density.blocks))]

    def _absorb(self, new: Rows) -> None:
        """One row for each replication."""
        n_blocks, n = len(self._density.blocks), self._n
        own = np.arange(len(new)) * n_blocks + new.arm * (n_blocks > 1)
        gains = self._likelihood(self._points, own, new)
        scores, cumulative = self._scores[own] + gains, np.empty((len(own), n - 1))
        before = np.fmax.reduce(scores[:, :n], axis=1)
        shares, cusums = normalise_each(scores, cumulative)
        quiet_limit = QUIET_ALARM + np.log(1 + self._counts[0].sum(axis=1))
        is_alarmed = cusums > np.where(self._is_plain[own], quiet_limit, ALARM)
        is_suspect = np.zeros(len(own), bool)
        if self._density.can_ignore_outliers:
            # Normalising took the row's log predictive density from every score.
            is_suspect = self._may_have_rivals(
                new, gains[:, :n], before - scores[:, :n].max(axis=1)
            )
        is_easy = ~is_alarmed & (shares >= TEMPER_BELOW)
        easy = slice(None) if is_easy.all() else is_easy
        self._scores[own[easy]], self._cumulative[own[easy]] = scores[easy], cumulative[easy]
        self._log_density[own[easy]] += gains[easy, :n]
        self._shares[own[easy]] = shares[easy]

        singles = {int(r): self._single(own[r]) for r in np.flatnonzero(~is_easy)}
        sharp = np.flatnonzero(~(is_easy | is_alarmed | is_suspect) & self._is_plain[own])
        if len(sharp):
            for r in sharp[self._temper(own[sharp], new[sharp], gains[sharp])]:
                del singles[r]
        self._rows.append(new)
        self._n_rounds += 1
        for r, single in singles.items():
            self._take(own[r], single.updated(new[r : r + 1].copy(), self._rng))
        for r in np.flatnonzero(is_suspect):
            self._refit_if_rivalled(own[r], new.arm[r])
        if self._n_rounds % _COMPANY == 0 or self._shares.min() < _PRESSING:
            self._move_due()

    @np.errstate(all="ignore")
    def _may_have_rivals(self, new: Rows, gains: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Whether a row is an outlier, on an arm that has many: more often than it has rivals."""
        self._best_fit = np.fmax(self._best_fit, np.fmax.reduce(gains, axis=1) / new.weight)
        is_outlier = predicted / new.weight < self._best_fit - OUTLIER
        cells = np.arange(len(new)), new.arm
        self._counts[1][cells] += is_outlier * new.weight
        rounds, outliers = self._counts[0][cells], self._counts[1][cells]
        return is_outlier & (rounds > 0) & (outliers > RIVAL_SHARE / 2 * rounds)

    def _refit_if_rivalled(self, index: int, arm: int) -> None:
        """Where there are known to be modes and many rows, that is left to the next move."""
        single = self._single(index)
        own = single.rows[single.rows.arm == arm]
        if (self._is_plain[index] or len(own) < _FEW_ROWS) and single.has_rival_rows(own):
            self._take(index, single._replace(is_in_doubt=True).moved(self._rng))

    def _temper(self, own: np.ndarray, new: Rows, gains: np.ndarray) -> np.ndarray:
        """Take in a row by degrees, in each of these populations. True where that worked."""
        n, left, has_worked = self._n, np.ones(len(own)), np.zeros(len(own), bool)
        active, cusums = np.arange(len(own)), self._scores[own, n:]
        for _ in range(_MOST_STEPS):
            some, slopes = own[active], np.nan_to_num(gains[:, :n], nan=-np.inf, neginf=-np.inf)
            rises = left[active, None] * np.append(1.0, _POWERS)
            tried = self._scores[some, None, :n] + rises[..., None] * slopes[:, None]
            shares, _ = normalise_each(tried.reshape(-1, n), np.empty((rises.size, n - 1)))
            is_fine = shares.reshape(rises.shape) >= TEMPER_BELOW
            chosen = np.arange(len(some)), is_fine.argmax(axis=1)
            left[active] -= rises[chosen]
            self._scores[some, :n] = tried[chosen]
            self._log_density[some] += rises[chosen][:, None] * slopes
            active = active[is_fine.any(axis=1)]
            targets = [self._target(own[k], new[k : k + 1], power=1 - left[k]) for k in active]
            active = active[self._move(own[active], targets)]
            has_worked[active[left[active] == 0]] = True
            if not len(active := active[left[active] > 0]):
                break
            gains = self._likelihood(self._points, own[active], new[active])
        self._scores[own, n:] = cusums
        return has_worked

    def _move_due(self) -> None:
        due = np.flatnonzero((self._shares < MOVE_BELOW) | (self._budgets <= 0))
        has_mixed = self._is_plain[due]
        plain = due[has_mixed]
        has_mixed[has_mixed] = self._move(plain, [self._target(index) for index in plain])
        for index in due[~has_mixed]:
            self._take(index, self._single(index).moved(self._rng))

    def _move(self, own: np.ndarray, targets: list[Target]) -> np.ndarray:
        """True for the populations that have mixed. The others are left as they were."""
        n, has_mixed = self._n, np.empty(len(own), bool)
        for start in range(0, len(own), _MOVED_AT_ONCE):
            part = slice(start, start + _MOVED_AT_ONCE)
            some = own[part]
            state = self._points[some, :, :n], self._log_density[some], self._scores[some, :n]
            position, log_density, done = independence.move(targets[part], *state, self._rng)
            has_mixed[part], some = done, some[done]
            self._points[some, :, :n], self._log_density[some] = position[done], log_density[done]
            self._scores[some, :n], self._cumulative[some] = 0.0, np.arange(1, n) / n
            self._log_prior[some], self._shares[some] = np.nan, 1.0
            self._refill(some, [len(t.tables[0]) for t in compress(targets[part], done)])
        return has_mixed

    def _refill(self, own: np.ndarray | int, n_rows: list[int] | int) -> None:
        self._budgets[own] = self._n
        self._prices[own] = CHEAP_ROWS / np.maximum(n_rows, CHEAP_ROWS)

    def _draw(self, n: int) -> np.ndarray:
        if self._has_drawn:
            self._budgets = self._budgets - max(n / BULK, 1)
        self._has_drawn = True
        if self._budgets.min() <= -_COMPANY:
            self._unshare()
            self._move_due()
        levels = self._rng.random((len(self._points), n))
        drawn = self._points[
            np.arange(len(levels))[:, None], :, independence.search(self._cumulative, levels)
        ]
        by_block = drawn.reshape(self.replications, -1, n, drawn.shape[-1]).transpose(1, 3, 0, 2)
        return by_block.reshape(*by_block.shape[:2], -1)

    def _target(self, index: int, *more: Rows, power: float = 1.0) -> Target:
        block = self._populations[index].block
        return Target(self._density, block, self._rows[index], *more, power=power)

    def _likelihoods(self) -> np.ndarray:
        for index in np.flatnonzero(np.isnan(self._log_prior[:, 0])):
            prior = Target(self._density, self._populations[index].block)
            self._log_prior[index] = prior.log_density(self._points[index, :, : self._n])
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(self._log_density - self._log_prior, neginf=0.0)

    def _single(self, index: int) -> Population:
        """One population as it now stands, in arrays of its own."""
        population, points = self._populations[index], self._points[index].copy()
        return population._replace(
            particles=population.particles._replace(position=points[:, : self._n]),
            points=points,
            scores=self._scores[index].copy(),
            cumulative_weights=self._cumulative[index].copy(),
            rows=self._rows[index],
        )

    def _take(self, index: int, population: Population) -> None:
        """Put back a population that has seen every row. One that had to grow is thinned."""
        n, size, rows = self._n, population.size, population.all_rows()
        kept = np.r_[0 : size : size // n, size : len(population.scores)]
        has_moved = not np.array_equal(self._points[index], population.points[:, kept])
        self._points[index], self._scores[index] = (
            population.points[:, kept],
            population.scores[kept],
        )
        self._shares[index], _ = normalise(self._scores[index], self._cumulative[index])
        target = Target(self._density, population.block, rows)
        self._log_density[index] = target.log_density(self._points[index, :, :n])
        self._populations[index] = population._replace(pending=(), likelihood=None)
        self._rows[index], self._log_prior[index] = rows, np.nan
        self._is_plain[index] = not (population.is_in_doubt or population.particles.is_multimodal)
        if has_moved:
            self._refill(index, len(rows))

    def _unshare(self) -> None:
        """Arrays are changed in place, so those that a fork or a snapshot has are copied first."""
        if self._is_shared:
            mine = {
                k: v for k, v in vars(self).items() if isinstance(v, np.ndarray | Ledger | list)
            }
            vars(self).update(
                {name: value.copy() for name, value in mine.items()}, _is_shared=False
            )
