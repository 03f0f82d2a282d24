"""The posterior of a model with no closed form: particles or NUTS, whichever suits the data so far.

Particles need no compiling, run many replications together, and are right where NUTS is not: modes,
discrete variables and moving supports. Their cost grows quickly with the parameters, the rows, and
the distance from the prior. So a live bandit starts with particles, and hands over to NUTS when one
of those is large. If dispersed chains then disagree, the particles take over again for good.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from bayesbandit.errors import InferenceError
from bayesbandit.inference.nuts.posterior import NutsPosterior
from bayesbandit.inference.posterior import Draws, Posterior, Refit
from bayesbandit.inference.smc.anchor import AnchoredPosterior
from bayesbandit.inference.smc.particles import ParticlePosterior
from bayesbandit.inference.smc.stack import StackedPosterior
from bayesbandit.model.problem import WIDE, Problem
from bayesbandit.progress import spinner
from bayesbandit.schema.rows import FORGOTTEN, Rows

# A batch of so many rounds may hand over to NUTS. It does if particles would cost more than the
# seconds that compiling takes: at so many distinct rows, or coupled parameters.
_LARGE_BATCH, _LONG, _BROAD = 100, 128, 20
# A robust likelihood may take all of an arm's rounds for outliers, unless they are this many.
_CROWD = 30
# Coupled parameters at which poorly mixing chains are still the better bet.
_BEYOND_PARTICLES = 200
# New modes come with new data. A batch that brings this many times the rounds starts cold again, as
# do single rounds once they are enough to pay for it.
_BATCH_GROWTH, _ROUND_GROWTH, _LEAST_ROUNDS = 2, 4, 1000
# The replications that are played side by side. More would gain little, and leave workers idle.
_STACKED, _SEPARATE = 100, 10


class _Course(NamedTuple):
    """The rounds so far and at the last choice of a sampler, and whether NUTS is ruled out."""

    rounds: float = 0.0
    checked: float = 0.0
    needs_particles: bool = False


class _Unfitted(NamedTuple):
    """All the rows, and why the sampler failed on them if it has tried."""

    rows: Rows
    failure: str


class SampledPosterior(Posterior):
    inference, is_exact = "mcmc", False

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        super().__init__(problem, replications, rng)
        self._rng, self._course = rng, _Course(needs_particles=replications > 1)
        self._unfitted: _Unfitted | None = None
        self._sampler: ParticlePosterior | NutsPosterior = self._particles()

    def _particles(self) -> ParticlePosterior:
        plain = AnchoredPosterior if self.replications == 1 else StackedPosterior
        kind = plain if StackedPosterior.suits(self.problem) else ParticlePosterior
        return kind(self.problem, self.replications, self._rng)

    @classmethod
    def widest(cls, problem: Problem) -> int:
        if StackedPosterior.suits(problem):
            return _STACKED
        return 1 if problem.suits_a_chain and problem.is_wide_and_plain else _SEPARATE

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return self._fitted.tolerance

    @property
    def method(self) -> str:
        if self._unfitted is not None:
            return "none yet, since the sampler failed on the latest rows"
        if isinstance(self._sampler, NutsPosterior):
            return "NUTS, for a smooth posterior with many parameters or rows"
        if not self.problem.suits_a_chain:
            return "particles, since the model may have modes, walls or discrete variables"
        if self._course.needs_particles:
            return "particles, since chains of NUTS failed or disagreed"
        return "particles, while the parameters are few and the batches small"

    def observe(self, rows: Rows, discount: float = 1.0) -> None:
        """Rows that a live sampler fails on are kept, and it tries again when next asked."""
        if self._unfitted is None:
            before = self.snapshot() if self.replications == 1 else None
            try:
                return super().observe(rows, discount)
            except InferenceError as error:
                if before is None:
                    raise
                self.restore(before)
                old, failure = self._sampler.rows(), str(error)
        else:
            old, failure = self._unfitted.rows, ""
        merged = Rows.concatenate([old.with_weight(discount * old.weight), rows[0]]).merged()
        self._unfitted = _Unfitted(merged[merged.weight > FORGOTTEN], failure)
        return None

    @property
    def _fitted(self) -> ParticlePosterior | NutsPosterior:
        if self._unfitted is None:
            return self._sampler
        rows, failure = self._unfitted
        if not failure:
            fresh = SampledPosterior(self.problem, 1, self._rng)
            try:
                fresh.update(rows[None])
            except InferenceError as error:
                self._unfitted = _Unfitted(rows, failure := str(error))
            else:
                self._sampler, self._course, self._unfitted = fresh._sampler, fresh._course, None
                return self._sampler
        raise InferenceError(
            f"{failure} Every row is kept: more rows may settle it, or give them to another model "
            "with with_model."
        )

    def update(self, rows: Rows) -> None:
        course = self._course
        if course.needs_particles or not self.problem.suits_a_chain:
            self._sampler.update(rows)
            return
        added = float(rows.weight.sum())
        self._course = course._replace(rounds=(rounds := course.rounds + added))
        is_batch = added >= _LARGE_BATCH
        growth = _BATCH_GROWTH if is_batch else _ROUND_GROWTH
        is_due = rounds >= max(growth * course.checked, _LEAST_ROUNDS * (not is_batch))
        if isinstance(self._sampler, ParticlePosterior):
            # Round by round, particles cost the same however long the log is, and a chain does not.
            is_wide = self.problem.density.block_size >= WIDE
            is_due = is_batch or self.problem.is_wide_and_plain or (is_wide and is_due)
        if not (is_due and self._start_cold(rows[0])):
            self._sampler.update(rows)

    @spinner("Compiling and tuning")
    def _start_cold(self, new: Rows) -> bool:
        """Whether the new rows were absorbed."""
        self._course = self._course._replace(checked=self._course.rounds)
        rows, density = Rows.concatenate([self._sampler.rows(), new]).merged(), self.problem.density
        is_wide, sampler = density.block_size >= WIDE, self._sampler
        if isinstance(sampler, ParticlePosterior) and not self.problem.is_wide_and_plain:
            is_far = self.problem.prior.is_vague and not density.arms_are_independent
            is_large = len(rows) >= _LONG or density.block_size >= _BROAD
            fewest = np.bincount(rows.arm, rows.weight, len(self.problem.arms)).min()
            if not (is_far or is_large) or (density.can_ignore_outliers and fewest < _CROWD):
                return False
        if self.problem.joint_density is not None:
            nuts = (
                sampler
                if isinstance(sampler, NutsPosterior)
                else NutsPosterior(self.problem, 1, self._rng)
            )
            do_agree = nuts.restart(rows, watches_parameters=not is_wide)
            if do_agree or (do_agree is not None and density.block_size >= _BEYOND_PARTICLES):
                self._sampler = nuts
                return True
        self._course = self._course._replace(needs_particles=True)
        if isinstance(sampler, ParticlePosterior):
            return False
        self._sampler = self._particles()
        self._sampler.update(rows[None])
        return True

    def withdraw(self, rows: Rows) -> bool:
        # No draw stands where a row's support has ruled the parameters out.
        if self._unfitted is not None or self.problem.outcomes.depends_on_parameters:
            return False
        self._course = self._course._replace(rounds=self._course.rounds - rows.weight.sum())
        try:
            return self._sampler.withdraw(rows)
        except InferenceError:
            return False

    def fade(self, factor: float) -> None:
        self._sampler.fade(factor)

    def draw_parameters(self, n: int) -> np.ndarray:
        return self._fitted.draw_parameters(n)

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        return self._fitted.draw_values(contexts)

    def fork(self, rng: np.random.Generator) -> Self:
        twin: Self = copy.copy(self)
        twin._rng, twin._sampler = rng, self._sampler.fork(rng)
        return twin

    def decorrelate(self) -> None:
        self._sampler.decorrelate()

    def chain(self, index: int, seed: int) -> Iterator[Draws]:
        return self._fitted.chain(index, seed)

    def refit(self, rows: Rows, seed: int) -> Refit:
        return self._fitted.refit(rows, seed)

    def absorbed_likelihood(self) -> tuple[np.ndarray, np.ndarray]:
        return self._fitted.absorbed_likelihood()

    def snapshot(self) -> Any:
        return self._course, self._unfitted, self._sampler, self._sampler.snapshot()

    def restore(self, snapshot: Any) -> None:
        self._course, self._unfitted, self._sampler, inner = snapshot
        self._sampler.restore(inner)

    def get_state(self) -> dict[str, np.ndarray]:
        if self._unfitted is not None:
            return {}
        course = [*self._course, isinstance(self._sampler, NutsPosterior)]
        return self._sampler.get_state() | {"course": np.array(course, dtype=float)}

    def set_state(self, state: Mapping[str, np.ndarray], rows: Rows) -> bool:
        state, sampler = dict(state), self._sampler
        if "course" not in state:
            return False
        rounds, checked, needs_particles, is_nuts = state.pop("course").tolist()
        if is_nuts and self.problem.joint_density is None:
            return False
        if is_nuts != isinstance(sampler, NutsPosterior):
            sampler = NutsPosterior(self.problem, 1, self._rng) if is_nuts else self._particles()
        if is_ours := sampler.set_state(state, rows):
            self._sampler, self._course = sampler, _Course(rounds, checked, bool(needs_particles))
        return is_ours
