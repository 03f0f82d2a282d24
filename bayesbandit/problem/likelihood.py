"""One round's likelihood as a function of the model's own parameters: to score and to simulate."""

from functools import cached_property, partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesbandit.errors import ModelError
from bayesbandit.problem.density.terms import ArmSlices, log_likelihood
from bayesbandit.problem.distributions.families import can_draw
from bayesbandit.problem.graph.program import Batch, Program, compile_batched
from bayesbandit.problem.graph.sampling import Sampler
from bayesbandit.problem.reading.model_graph import ModelGraph
from bayesbandit.problem.reading.refusals import working_on
from bayesbandit.problem.reading.verification import verify_draws, verify_likelihood
from bayesbandit.problem.rows import Rows

# Temporaries of this size stay in the processor's cache.
_NUMBERS_AT_ONCE = 200_000


class Likelihood:
    """Of one row: its arm, outcome and context are inputs beside the parameters."""

    def __init__(self, model: ModelGraph) -> None:
        self._model = model
        self.outcome = pt.dscalar("outcome")

    @cached_property
    def graph(self) -> Variable:
        """The log probability of ``outcome`` from the model's ``arm``."""
        return log_likelihood(self._model, self.outcome, ArmSlices(self._model, []), {})

    def pointwise(self, parameters: np.ndarray, rows: Rows) -> np.ndarray:
        """The log probability of one round of each row, shaped (draw, row)."""
        return self._pointwise(self._program, parameters, rows)

    def _pointwise(self, program: Program, parameters: np.ndarray, rows: Rows) -> np.ndarray:
        model = self._model
        result = np.empty((len(parameters), len(rows)))
        step = max(_NUMBERS_AT_ONCE // len(parameters), 1)
        for start in range(0, len(rows), step):
            part = rows[start : start + step, None]
            columns = [part.arm, part.reward]
            columns += model.contexts.layout.split(part.contexts)
            result.T[start : start + step] = program(
                *model.layout.split(parameters[None]), *columns
            )[0]
        return result

    @property
    def can_draw(self) -> bool:
        return can_draw(self._model.outcome)

    def draw(
        self, rng: np.random.Generator, parameters: np.ndarray, contexts: np.ndarray, n: int
    ) -> np.ndarray:
        """Every arm's outcome in ``n`` rounds. Each input has a row per round, or one for all."""
        return self._draw(self._sampler, rng, parameters, contexts, n)

    def _draw(
        self,
        sampler: Sampler,
        rng: np.random.Generator,
        parameters: np.ndarray,
        contexts: np.ndarray,
        n: int,
    ) -> np.ndarray:
        model = self._model
        parameters, contexts = (np.broadcast_to(a, (n, a.shape[1])) for a in (parameters, contexts))
        return sampler(
            rng, n, *model.layout.split(parameters), *model.contexts.layout.split(contexts)
        )[0]

    @cached_property
    def _program(self) -> Program:
        model = self._model
        inputs: dict[Variable, Batch] = dict.fromkeys(model.parameters, (1, None))
        inputs |= dict.fromkeys([model.arm, self.outcome, *model.contexts.inputs], (None, 1))
        with working_on("The likelihood"):
            program = compile_batched(inputs, [self.graph])
            points = model.probes.parameters
            verify_likelihood(
                model, lambda i, rows: self._pointwise(program, points[i, None], rows)[0]
            )
        return program

    @cached_property
    def _sampler(self) -> Sampler:
        model = self._model
        if not self.can_draw:
            raise ModelError(
                f"The {model.outcome.name} cannot be drawn. Give its CustomDist a dist= or random=."
            )
        with working_on("The likelihood"):
            outcomes = model.plain([model.outcome.astype("float64")])
            sampler = Sampler(model.inputs, outcomes, by_quantile=True)
            verify_draws(model, partial(self._draw, sampler))
        return sampler
