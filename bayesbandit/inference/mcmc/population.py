"""One block's weighted particles, carried from round to round.

A population is never changed: each step returns a new one, so a failure leaves the old intact.

A few *scouts*, spread over the prior, are scored on each observation beside the particles. If they
have lately done much better, the data may favour a mode that the particles have lost.
"""

from collections.abc import Callable
from math import log
from typing import NamedTuple

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.inference.mcmc.fitting import fit, impossible, more_draws
from bayesbandit.inference.mcmc.landmarks import N_SCOUTS
from bayesbandit.inference.mcmc.rejuvenation import THOROUGH, Tuning
from bayesbandit.inference.mcmc.tempering import (
    CollapseError,
    Run,
    UnreachableError,
)
from bayesbandit.problem.density.blocks import Density, Target
from bayesbandit.problem.rows import Rows

LEAST_EFFECTIVE = 128
_SCOUTS_LEAD = log(10)
_MOST_PENDING = 256


class Population(NamedTuple):
    """Weighted particles, and the data that they stand for.

    Attributes
    ----------
    points : ndarray
        The particles and then the scouts, shaped (coordinate, point).
    log_weights : ndarray
        What each point has gained since the last move.
    rows, pending
        The observations before the last move, merged, and those since.
    fitted : ndarray or None
        Each point's log likelihood at the last move, once discounting has needed it.
    """

    density: Density
    block: int
    points: np.ndarray
    log_weights: np.ndarray
    cumulative_weights: np.ndarray
    rows: Rows
    pending: tuple[Rows, ...] = ()
    tuning: Tuning = Tuning()
    redundancy: float = 0.0
    fitted: np.ndarray | None = None

    @classmethod
    def from_prior(
        cls,
        density: Density,
        block: int,
        draws: np.ndarray,
        no_rows: Rows,
        rng: np.random.Generator,
    ) -> "Population":
        return cls._from_run(
            density, block, fit(density, block, no_rows, draws, LEAST_EFFECTIVE, rng)
        )

    @classmethod
    def _from_run(cls, density: Density, block: int, run: Run) -> "Population":
        points = np.hstack([run.particles, run.landmarks.scouts])
        n = run.particles.shape[1]
        return cls(
            density,
            block,
            points,
            np.zeros(n + N_SCOUTS),
            np.arange(1, n) / n,
            run.rows,
            (),
            run.tuning,
            run.redundancy,
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            "points": self.points.T,
            "log_weights": self.log_weights,
            "cumulative_weights": self.cumulative_weights,
            **{f"rows_{i}": column for i, column in enumerate(self.rows.columns)},
            **{
                f"pending_{i}": column
                for i, column in enumerate(Rows.concatenate([self.rows[:0], *self.pending]).columns)
            },
            "scalars": np.array([*self.tuning, self.redundancy]),
            "fitted": np.empty(0) if self.fitted is None else self.fitted,
            "check": self._check(),
        }

    @classmethod
    def from_arrays(
        cls, density: Density, block: int, arrays: dict[str, np.ndarray]
    ) -> "Population | None":
        """None if the density has changed, as it can inside a black-box operation."""
        *tuning, redundancy = arrays["scalars"].tolist()
        population = cls(
            density,
            block,
            arrays["points"].T.copy(),
            arrays["log_weights"],
            arrays["cumulative_weights"],
            Rows(*(arrays[f"rows_{i}"] for i in range(4))),
            (Rows(*(arrays[f"pending_{i}"] for i in range(4))),),
            Tuning(*tuning),
            redundancy,
            arrays["fitted"] if len(arrays["fitted"]) else None,
        )
        return population if np.allclose(population._check(), arrays["check"], rtol=1e-9) else None

    def all_rows(self) -> Rows:
        return Rows.concatenate([self.rows, *self.pending]).merged()

    def _check(self) -> np.ndarray:
        target = Target(self.density, self.block, self.all_rows())
        return target.terms(self.points[:, ::16].copy()).sum(axis=0)

    @property
    def size(self) -> int:
        return self.points.shape[1] - N_SCOUTS

    def updated(self, rows: Rows, rng: np.random.Generator) -> "Population":
        """With these rows, in order of arm, observed."""
        if len(rows) == 1:
            gains = self.density.log_likelihood(self.points, self.block, rows)
        else:
            gains = Target(self.density, self.block, rows).log_likelihood(self.points)
        pending = (
            self.pending if len(self.pending) < _MOST_PENDING else (Rows.concatenate(self.pending),)
        )
        reweighted = self._reweighted(
            self.log_weights + gains, self.rows, (*pending, rows), self.fitted, rng
        )
        return reweighted or self._tempered(rows, rng)

    def faded(self, factor: float, rng: np.random.Generator) -> "Population":
        rows = (
            self.all_rows() if self.fitted is None else Rows.concatenate([self.rows, *self.pending])
        )
        if not len(rows):
            return self
        fitted = self.fitted
        if fitted is None:
            fitted = np.zeros_like(self.log_weights)
            fitted[: self.size] = Target(self.density, self.block, self.rows).log_likelihood(
                self.points[:, : self.size]
            )
            fitted[: self.size] -= fitted[: self.size].mean()
        log_weights = factor * (fitted + self.log_weights) - fitted
        return self._reweighted(
            log_weights, rows.with_weight(factor * rows.weight), (), fitted, rng
        ) or (self._tempered(rows.with_weight((factor - 1) * rows.weight).merged(), rng))

    def refreshed(self, rng: np.random.Generator, least_sweeps: int = 1) -> "Population":
        return self._after(lambda run: run.refresh(least_sweeps), self.rows[:0], rng)

    def _reweighted(
        self,
        log_weights: np.ndarray,
        rows: Rows,
        pending: tuple[Rows, ...],
        fitted: np.ndarray | None,
        rng: np.random.Generator,
    ) -> "Population | None":
        """None if the step is too large to take at once."""
        cumulative = np.empty_like(self.cumulative_weights)
        share, scouts_lead = _weigh(log_weights, cumulative)
        if share < 0.3:
            return None
        moved_on = Population(
            *self[:3], log_weights, cumulative, rows, pending, self.tuning, self.redundancy, fitted
        )
        if scouts_lead > _SCOUTS_LEAD:
            return moved_on.refreshed(rng, THOROUGH)
        return moved_on if share >= 0.5 else moved_on.refreshed(rng)

    def _tempered(self, rows: Rows, rng: np.random.Generator) -> "Population":
        return self._after(lambda run: run.add_rows(rows), rows, rng)

    def _after(
        self, work: Callable[[Run], None], new_rows: Rows, rng: np.random.Generator
    ) -> "Population":
        """Do the work on these particles. If they fall short, start again from the prior."""
        density, n = self.density, self.size
        rows = self.all_rows()
        run = Run(
            density,
            self.block,
            self.points[:, :n],
            rows[rows.weight > 1e-12],
            rng,
            LEAST_EFFECTIVE,
        )
        run.log_weights, run.tuning, run.redundancy = (
            self.log_weights[:n],
            self.tuning,
            self.redundancy,
        )
        try:
            work(run)
            if not run.has_discovered:
                return self._from_run(density, self.block, run)
        except UnreachableError:
            raise impossible(density, new_rows) from None
        except CollapseError:
            pass
        start = more_draws(density, self.block, n, rng)
        run = fit(
            density,
            self.block,
            Rows.concatenate([rows, new_rows]).merged(),
            start,
            LEAST_EFFECTIVE,
            rng,
        )
        return self._from_run(density, self.block, run)


@kernel(error_model="numpy")
def _weigh(log_weights: np.ndarray, cumulative: np.ndarray) -> tuple[float, float]:
    """Fill in ``cumulative``. Returns the effective share, and the scouts' lead in log weight."""
    n = len(cumulative) + 1
    top = -np.inf
    for i in range(len(log_weights)):
        if not log_weights[i] < np.inf:
            log_weights[i] = -np.inf
        elif i < n:
            top = max(top, log_weights[i])
    if top == -np.inf:
        return 0.0, 0.0
    total, squares, scouts = 0.0, 0.0, 0.0
    for i in range(n):
        weight = np.exp(log_weights[i] - top)
        total, squares = total + weight, squares + weight**2
        if i < n - 1:
            cumulative[i] = total
    cumulative /= total
    for i in range(n, len(log_weights)):
        scouts += np.exp(log_weights[i] - top)
    return total**2 / (squares * n), np.log(scouts / N_SCOUTS * n / total)
