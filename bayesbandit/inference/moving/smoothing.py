"""Looks at a moving model by NUTS on all its periods at once, which approximates nothing."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, log2

import numpy as np

from bayesbandit.errors import ModelError
from bayesbandit.inference.density.joint import joint_density_of
from bayesbandit.inference.density.modes import suits_a_chain
from bayesbandit.inference.engine import Chains, Draws, Refit
from bayesbandit.inference.nuts.sampler import GROWTH, Nuts, Walk
from bayesbandit.inference.state import Memo
from bayesbandit.model.problem import Problem
from bayesbandit.model.unrolling import at_period, unrolled_problem
from bayesbandit.output import spinner
from bayesbandit.randomness import Stream, generator
from bayesbandit.schema.rows import Rows, Timeline, flat_timeline

# The model is compiled for a power of two of steps. With more, or with more coordinates than this,
# a look would take minutes.
_LEAST_STEPS, _MOST_STEPS, _MOST_COORDINATES = 16, 256, 1024


class Smoother:
    """``walk`` is None where NUTS does not suit the model, would be slow, or fails."""

    def __init__(self, problem: Problem, timeline: Timeline, seed: int, memo: Memo) -> None:
        rows, periods, self._present = flat_timeline(timeline)
        self._problem, self.walk = problem, None
        n_steps = 2 ** ceil(log2(max(self._present, _LEAST_STEPS)))
        is_small = (
            n_steps <= _MOST_STEPS and n_steps * problem.motion.is_moving.sum() <= _MOST_COORDINATES
        )
        if is_small and len(rows):
            contexts = np.column_stack([rows.contexts, periods])
            self._rows = Rows(rows.arm, rows.outcomes, contexts, rows.weight).merged()
            with spinner("Compiling and tuning"):
                self.walk = self._started(n_steps, seed, memo)

    def chains(self, seed: int) -> Chains:
        assert self.walk is not None
        chains = self._nuts.chains(self.walk, seed)

        def batches(chain: int) -> Iterator[Draws]:
            for draws in chains.batches(chain):
                yield replace(draws, parameters=self._at_present(draws.parameters))

        return chains._replace(batches=batches)

    def refit(self, seed: int) -> Refit:
        assert self.walk is not None
        refit = self._nuts.refit(self.walk, self._rows, seed)
        return refit._replace(parameters=self._at_present(refit.parameters))

    def _started(self, n_steps: int, seed: int, memo: Memo) -> Walk | None:
        """Where it starts from depends on the rows alone, so an earlier look changes no result."""
        try:
            self._unrolled = unrolled = unrolled_problem(self._problem, n_steps)
        except ModelError:
            return None
        if not suits_a_chain(unrolled.graph) or (density := joint_density_of(unrolled)) is None:
            return None
        self._nuts, periods = Nuts(unrolled, density), self._rows.contexts[:, -1]
        # As for a still model, one cold start serves until the rounds have grown.
        early = self._rows[periods < n_steps // 2]
        early = early if GROWTH * early.weight.sum() > self._rows.weight.sum() else self._rows
        with memo.lock:
            if memo.get("start", [None])[0] != (
                key := (n_steps, *(c.tobytes() for c in early.columns))
            ):
                memo["start"] = key, *self._nuts.started(early, True, Stream(generator(seed)), None)
            _, walk, do_agree = memo["start"]
        return self._nuts.moved_to(walk, self._rows) if do_agree else None

    def _at_present(self, draws: np.ndarray) -> np.ndarray:
        return at_period(self._problem, self._unrolled, draws, self._present)
