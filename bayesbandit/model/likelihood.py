"""One round's likelihood as a function of the model's own parameters: to score and to simulate."""

from functools import cached_property, partial, reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesbandit.errors import ModelError
from bayesbandit.graph.program import BatchShape, Program, compile_batched
from bayesbandit.graph.sampling import ForwardSampler
from bayesbandit.model.distributions.families import can_draw
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.probes import verify_draws, verify_likelihood
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.numerics import pieces
from bayesbandit.schema.rows import Rows


class Likelihood:
    """Of one row: its arm, outcomes and context are inputs beside the parameters."""

    def __init__(self, model: ModelGraph) -> None:
        self._model = model
        self._samplers: dict[bool, ForwardSampler] = {}

    @cached_property
    def terms(self) -> dict[str, Variable]:
        """The log probability of each outcome, as a function of the model's ``row_inputs``."""
        return {outcome.name: self._model.row_logp(outcome) for outcome in self._model.outcomes}

    @cached_property
    def graph(self) -> Variable:
        return reduce(pt.add, self.terms.values())

    def pointwise(self, parameters: np.ndarray, rows: Rows) -> np.ndarray:
        """The log probability of one round of each row, shaped (draw, row)."""
        return reduce(np.add, self._by_outcome(self._program, parameters, rows))

    def by_outcome(self, parameters: np.ndarray, rows: Rows) -> dict[str, np.ndarray]:
        """Each outcome's part of ``pointwise``, which is zero where it is missing."""
        return dict(zip(self.terms, self._by_outcome(self._program, parameters, rows), strict=True))

    def _by_outcome(self, program: Program, parameters: np.ndarray, rows: Rows) -> np.ndarray:
        model = self._model
        result = np.empty((len(model.outcomes), len(parameters), len(rows)))
        for some in pieces(len(rows), len(parameters)):
            columns = model.row_columns(rows[some, None])
            terms = program(*model.layout.split(parameters[None]), *columns)
            for own, term in zip(result, terms, strict=True):
                own.T[some] = term
        return result

    @property
    def can_draw(self) -> bool:
        return all(can_draw(outcome.rv) for outcome in self._model.outcomes)

    @property
    def draws_in_bulk(self) -> bool:
        """False where rounds are drawn one at a time, which is a hundred times slower."""
        return self._sampler(by_quantile=False).is_vectorised

    def draw(
        self,
        rng: np.random.Generator,
        parameters: np.ndarray,
        contexts: np.ndarray,
        n: int,
        by_quantile: bool = True,
    ) -> np.ndarray:
        """The outcomes of ``n`` rounds, drawn jointly and shaped (round, arm, flat).

        Each input has a row per round, or one for all. Draws ``by_quantile`` move smoothly with the
        parameters, which a comparison gains from, but some are much slower.
        """
        return self._draw(self._sampler(by_quantile), rng, parameters, contexts, n)

    def _draw(
        self,
        sampler: ForwardSampler,
        rng: np.random.Generator,
        parameters: np.ndarray,
        contexts: np.ndarray,
        n: int,
    ) -> np.ndarray:
        model = self._model
        parameters, contexts = (np.broadcast_to(a, (n, a.shape[1])) for a in (parameters, contexts))
        draws = sampler(
            rng, n, *model.layout.split(parameters), *model.contexts.layout.split(contexts)
        )
        if model.has_scalar_outcome:
            return draws[0][..., None]
        return model.outcome_layout.join(draws, (n, len(model.arms)))

    def redraw(
        self, name: str, rng: np.random.Generator, parameters: np.ndarray, rows: Rows
    ) -> np.ndarray:
        """One outcome anew for each row, given what the row has of the outcomes that it needs."""
        model, n = self._model, len(rows)
        given = np.broadcast_to(
            rows.outcomes[:, None], (n, len(model.arms), rows.outcomes.shape[1])
        )
        [every_arm] = self._conditional_samplers[name](
            rng,
            n,
            *model.layout.split(np.broadcast_to(parameters, (n, model.layout.size))),
            *model.outcome_layout.split(given),
            *model.contexts.layout.split(rows.contexts),
        )
        return every_arm[np.arange(n), rows.arm]

    @cached_property
    def _program(self) -> Program:
        model = self._model
        inputs: dict[Variable, BatchShape] = dict.fromkeys(model.parameters, (1, None))
        inputs |= dict.fromkeys(model.row_inputs, (None, 1))
        with working_on("The likelihood"):
            program = compile_batched(inputs, list(self.terms.values()))
            points = model.probes.parameters[:, None]
            verify_likelihood(
                model, lambda i, rows: self._by_outcome(program, points[i], rows).sum(axis=0)[0]
            )
        return program

    def _sampler(self, by_quantile: bool) -> ForwardSampler:
        if by_quantile in self._samplers:
            return self._samplers[by_quantile]
        model = self._model
        drawn: dict[Variable, Variable] = {}
        self._check_can_draw()
        with working_on("The likelihood"):
            for outcome in model.outcomes_in_order:
                [drawn[outcome.rv]] = model.plain([model.drawn_afresh(outcome.rv)], drawn)
            outcomes = [drawn[outcome.rv].astype("float64") for outcome in model.outcomes]
            sampler = ForwardSampler(model.inputs, outcomes, by_quantile)
            verify_draws(model, partial(self._draw, sampler))
        return self._samplers.setdefault(by_quantile, sampler)

    @cached_property
    def _conditional_samplers(self) -> dict[str, ForwardSampler]:
        model = self._model
        self._check_can_draw()
        with working_on("The likelihood"):
            return {
                outcome.name: ForwardSampler([*model.parameters, *model.round_inputs], [graph])
                for outcome, graph in zip(model.outcomes, model.distributions, strict=True)
            }

    def _check_can_draw(self) -> None:
        for outcome in self._model.outcomes:
            if not can_draw(outcome.rv):
                remedy = "Give its CustomDist a dist= or random=."
                remedy = getattr(outcome.rv.owner.op, "why_not_drawn", remedy)
                raise ModelError(f"The {outcome.name} cannot be drawn. {remedy}")
