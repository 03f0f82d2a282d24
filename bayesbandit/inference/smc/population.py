"""One block's weighted particles, carried from round to round by IBIS.

Each row reweights the particles, and they are resampled and moved when the ESS has halved. Moves
get rarer as data grow, so the cost of a round stays level. A population is never changed: each
method returns a new one, so a failure leaves the old intact.

Particles cannot follow data to a mode where none of them stands. So the landmarks are scored on
each row too, by a CUSUM of how much better than the posterior each has predicted (Page 1954,
"Continuous inspection schemes"). An alarm puts the population in doubt, and its next move is a fit
from the prior. So is one that finds new mass, goes far, or leaves many rows as outliers.
"""

from contextlib import suppress
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.smc.proposals import landmarks
from bayesbandit.inference.smc.sampler import Sampler
from bayesbandit.inference.smc.smc import Particles
from bayesbandit.inference.smc.tempering import CollapseError, Step, UnreachableError
from bayesbandit.inference.smc.tuning import Tuning
from bayesbandit.schema.rows import FORGOTTEN, Rows

LEAST_ESS = 128  # A choice's probabilities are then within about 0.04, and move with each step.
MOVE_BELOW, TEMPER_BELOW = 0.5, 0.3  # Shares of the ESS.
_FAR = 3  # New rows that need 3 (3 + √dimension) steps may have left a better mode behind.
# The alarm is for a likelihood ratio of 10 where there are modes. Elsewhere it is 100 times the
# number of rows, which a right model reaches in about one run in a hundred.
ALARM, QUIET_ALARM = log(10), log(100)
# In 2 coordinates every move's jumps can find a mode of the prior, so a search may wait for more.
_SEARCHABLE, _SEARCH_ALARM = 2, log(30)
_AFFORDABLE = 64  # A fit to this many times the new rows is cheap, and follows an alarm at once.
# Outliers are 4 nats less likely than an arm's best row, as 2% of Student-t rewards are. If they
# are 30% of its rows they may have a mode, where no particle stands.
OUTLIER, RIVAL_SHARE = 4.0, 0.3
_JUDGES = 5  # The median over so many particles is not misled by one between the modes.
_VAST = 2000  # With so many coordinates, more particles would only take memory.
_COLUMNS = "arm", "outcomes", "contexts", "weight"
_MOST_PENDING = 256  # Beyond this, copying the tuple each round costs more than joining it.


class Population(NamedTuple):
    """Weighted particles, and the rows that they stand for.

    Attributes
    ----------
    points, scores : ndarray
        The particles with their log weights, and then the landmarks with their CUSUMs.
    rows, pending
        The rows before the last move, and those since.
    is_in_doubt : bool
        Whether there has been an alarm since the last move.
    likelihood : ndarray or None
        Each particle's log likelihood at the last move, once discounting has needed it.
    """

    density: Density
    block: int
    particles: Particles
    points: np.ndarray
    scores: np.ndarray
    cumulative_weights: np.ndarray
    rows: Rows
    pending: tuple[Rows, ...] = ()
    is_in_doubt: bool = False
    likelihood: np.ndarray | None = None

    @classmethod
    def of(cls, density: Density, block: int, particles: Particles, rows: Rows) -> "Population":
        points, n = np.hstack([particles.position, landmarks(density)[block]]), particles.size
        particles = particles._replace(position=points[:, :n], state=None)
        scores = np.zeros(points.shape[1])
        return cls(density, block, particles, points, scores, np.arange(1, n) / n, rows)

    @property
    def size(self) -> int:
        return len(self.cumulative_weights) + 1

    @property
    def log_weights(self) -> np.ndarray:
        return self.scores[: self.size]

    def all_rows(self) -> Rows:
        rows = Rows.concatenate([self.rows, *self.pending]).merged()
        return rows[rows.weight > FORGOTTEN]

    def updated(self, new: Rows, rng: np.random.Generator) -> "Population":
        """With these rows, in order of arm, observed."""
        if len(new) == 1:
            gains = self.density.log_likelihood(self.points, self.block, new)
        else:
            gains = Target(self.density, self.block, new).log_likelihood(self.points)
        scores, cumulative = self.scores + gains, np.empty_like(self.cumulative_weights)
        share, cusum = normalise(scores, cumulative)
        pending = (*self.pending, new)
        pending = pending if len(pending) < _MOST_PENDING else (Rows.concatenate(pending),)
        result = self._replace(scores=scores, cumulative_weights=cumulative, pending=pending)
        # With no earlier rows to have misled the particles, tempering is a fit from the prior.
        n_old = len(self.rows) + len(self.pending)
        is_fit = share < TEMPER_BELOW and not n_old
        may_have_rivals = self.density.can_ignore_outliers and n_old < _AFFORDABLE * len(new)
        if (cusum > ALARM or may_have_rivals) and not is_fit:
            rows, is_multimodal = result.all_rows(), self.particles.is_multimodal
            quiet_limit = QUIET_ALARM + log(max(rows.weight.sum(), 1))
            is_searchable = self.density.prior_has_modes and len(self.points) <= _SEARCHABLE
            limit = _SEARCH_ALARM if is_searchable else ALARM if is_multimodal else quiet_limit
            if cusum > limit:
                # What is left lets a mode that goes on gaining raise the alarm again.
                scores[self.size :] = np.maximum(scores[self.size :] - (cusum - limit + ALARM), 0)
            if is_searchable and limit < cusum < quiet_limit and share >= TEMPER_BELOW:
                return result.moved(
                    rng, lambda s: s.search(self.particles, scores[: self.size], rows)
                )
            if cusum > limit or result.has_rival_rows(rows[np.isin(rows.arm, new.arm)]):
                result = result._replace(is_in_doubt=True)
                is_affordable = rows.weight.sum() < _AFFORDABLE * new.weight.sum()
                if is_affordable or (is_multimodal and cusum > limit):
                    share = 0.0
        if share >= TEMPER_BELOW:
            return result.moved(rng) if share < MOVE_BELOW else result
        old = self.particles, self.log_weights, self.all_rows()
        try:
            return result.moved(rng, lambda sampler: sampler.add(*old, new), is_fit)
        except UnreachableError:
            what = "These rewards are"
            if new.outcomes.size == 1:
                label = self.density.model.arms.labels[int(new.arm[0])]
                what = f"The reward {new.reward[0]:.15g} for arm {label!r} is"
            raise DataError(
                f"{what} impossible under every value of the parameters that could be found, given "
                "the earlier data. Check the data, or widen the likelihood's support or the priors."
            ) from None

    def faded(self, factor: float, rng: np.random.Generator) -> "Population":
        rows = Rows.concatenate([self.rows, *self.pending]) if self.pending else self.rows
        if not len(rows):
            return self
        likelihood = self.likelihood
        if likelihood is None:
            at_move = Target(self.density, self.block, self.rows)
            likelihood = at_move.log_likelihood(self.particles.position)
        scores, cumulative = factor * self.scores, np.empty_like(self.cumulative_weights)
        scores[: self.size] += (factor - 1) * likelihood
        share, _ = normalise(scores[: self.size], cumulative)
        result = self._replace(
            scores=scores,
            cumulative_weights=cumulative,
            rows=rows.with_weight(factor * rows.weight),
            pending=(),
            likelihood=likelihood,
        )
        if share >= TEMPER_BELOW:
            return result if share >= MOVE_BELOW else result.moved(rng)
        old = self.particles, self.log_weights, self.all_rows()
        return result.moved(rng, lambda sampler: sampler.fade(*old, factor))

    def may_lack_mass(self, rows: Rows) -> bool:
        """Whether the posterior of all its rows may have a mode where no particle stands."""
        may_have_modes = self.density.may_have_modes or self.particles.is_multimodal
        return may_have_modes or self.is_in_doubt or self.has_rival_rows(rows)

    @np.errstate(all="ignore")
    def has_rival_rows(self, rows: Rows) -> bool:
        """Whether most particles leave enough of an arm's rows as outliers to make another mode."""
        if not (self.density.can_ignore_outliers and len(rows)):
            return False
        some = self.cumulative_weights.searchsorted((np.arange(_JUDGES) + 0.5) / _JUDGES)
        fits = Target(self.density, self.block, rows).log_likelihood_by_row(self.points[:, some])
        _, starts, arm = np.unique(rows.arm, return_index=True, return_inverse=True)
        loss = np.median(np.maximum.reduceat(fits, starts)[arm] - fits, axis=1)
        outliers = rows.weight * (loss > OUTLIER)
        return bool(np.any(np.bincount(arm, outliers - RIVAL_SHARE * rows.weight) > 0))

    def moved(
        self, rng: np.random.Generator, work: Step | None = None, is_fit: bool = False
    ) -> "Population":
        """Take the particles to these rows by ``work`` or, if that will not do, from the prior."""
        density, rows, n = self.density, self.all_rows(), n_particles(self.density)
        sampler, result = Sampler(density, self.block, LEAST_ESS, rng), None
        if not self.is_in_doubt:
            with suppress(CollapseError):
                own = self.particles, self.log_weights, rows
                particles, info = work(sampler) if work else sampler.move(*own)
                is_far = info.tempering_steps > _FAR * (_FAR + sqrt(density.block_size))
                result = self.of(density, self.block, particles, rows)
                if not is_fit and (is_far or info.discoveries or result.has_rival_rows(rows)):
                    result = None
        if result is None:
            particles, _ = sampler.fit(rows, sampler.draw_reference(n), n)
            if self.particles.is_multimodal:
                particles = particles._replace(is_multimodal=True)
            result = self.of(density, self.block, particles, rows)
        result.scores[result.size :] = self.scores[self.size :]
        return result

    def to_arrays(self) -> dict[str, np.ndarray]:
        _, tuning, is_multimodal, redundancy, _ = self.particles
        rows = Rows.concatenate([self.rows, *self.pending])
        facts = is_multimodal, redundancy, self.is_in_doubt, len(self.rows)
        return {
            "position": self.particles.position.T,
            "scores": self.scores,
            "cumulative_weights": self.cumulative_weights,
            **dict(zip(_COLUMNS, rows.columns, strict=True)),
            "numbers": np.array([*facts, tuning.length, tuning.first, *tuning.step_sizes]),
            "likelihood": np.empty(0) if self.likelihood is None else self.likelihood,
            "log_density": self.log_density(self.all_rows()),
        }

    @classmethod
    def from_arrays(
        cls, density: Density, block: int, arrays: dict[str, np.ndarray]
    ) -> "Population":
        is_multimodal, redundancy, in_doubt, n_old, length, first, *sizes = arrays["numbers"]
        tuning = Tuning(tuple(sizes), length, int(first))
        particles = Particles(arrays["position"].T, tuning, bool(is_multimodal), redundancy)
        rows = Rows(*(arrays[name] for name in _COLUMNS))
        return cls.of(density, block, particles, rows[: int(n_old)])._replace(
            scores=arrays["scores"],
            cumulative_weights=arrays["cumulative_weights"],
            pending=(rows[int(n_old) :],) if n_old < len(rows) else (),
            is_in_doubt=bool(in_doubt),
            likelihood=arrays["likelihood"] if len(arrays["likelihood"]) else None,
        )

    def log_density(self, rows: Rows) -> np.ndarray:
        target = Target(self.density, self.block, rows[rows.weight > FORGOTTEN])
        return target.log_density(self.points)


def n_particles(density: Density) -> int:
    """Twice the least ESS, or enough for a dense metric while that stays cheap."""
    most = 1024 if density.block_size <= _VAST else 0
    return max(min(8 * density.block_size, most), 2 * LEAST_ESS)


@kernel(error_model="numpy")
def normalise(scores: np.ndarray, cumulative: np.ndarray) -> tuple[float, float]:
    """Give the weights mean one, and fill ``cumulative``. Returns their ESS share and the CUSUM."""
    n = len(cumulative) + 1
    for i in range(len(scores)):
        scores[i] = scores[i] if scores[i] < np.inf else -np.inf
    top, total, squares, ratio = scores[:n].max(), 0.0, 0.0, 0.0
    if top == -np.inf:
        scores[n:] = 0.0
        return 0.0, 0.0
    for i in range(n):
        weight = np.exp(scores[i] - top)
        total, squares = total + weight, squares + weight**2
        if i < n - 1:
            cumulative[i] = total
    cumulative /= total
    scores -= top + np.log(total / n)
    highest = 0.0
    for i in range(n, len(scores)):
        scores[i] = max(scores[i], 0.0)
        highest = max(highest, scores[i])
    for i in range(n, len(scores)):
        ratio += np.exp(scores[i] - highest) / (len(scores) - n)
    return total**2 / (squares * n), highest + np.log(ratio)


def normalise_each(scores: np.ndarray, cumulative: np.ndarray) -> np.ndarray:
    """``normalise`` along a leading axis, with its results shaped (2, population)."""
    _normalise_each(scores, cumulative, results := np.empty((2, len(scores))))
    return results


@kernel(error_model="numpy")
def _normalise_each(scores: np.ndarray, cumulative: np.ndarray, results: np.ndarray) -> None:
    for p in range(len(scores)):
        results[0, p], results[1, p] = normalise(scores[p], cumulative[p])
