"""A PyMC model's graphs, checked and put in terms of plain inputs."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable, ancestors
from pytensor.graph.replace import graph_replace
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.errors import ModelError
from bayesbandit.graph.algebra import ANYTHING, Intervals, drop_settled_switches
from bayesbandit.graph.axes import Picker
from bayesbandit.graph.nodes import depends_on, inputs_for, static_shape
from bayesbandit.graph.program import BatchShape, Program, compile_batched
from bayesbandit.graph.pymc_internals import has_default_transform
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import (
    arguments_of,
    is_discrete,
    parameters_of,
    support_of,
)
from bayesbandit.model.reading.fields import note_uses, read_fields
from bayesbandit.model.reading.outcome import Outcome, OutcomeSupport
from bayesbandit.model.reading.probes import Probes, verify_supports, verify_value
from bayesbandit.model.reading.refusals import (
    MAX_PARAMETERS,
    check_graph,
    refuse_unsupported,
    steps_of,
)
from bayesbandit.model.value import read_worth
from bayesbandit.schema.fields import Layout
from bayesbandit.schema.labels import Arms
from bayesbandit.schema.rows import Rows

type Pick = Callable[[Variable], Variable]
"""From a plain graph with an element for each arm, to that of one row's arm."""

# A value can take a hundred temporaries of its own size, as a truncated mean does.
_DRAWS_AT_ONCE = 2048


class ModelGraph:
    """A checked, private copy of a model, with its graphs in terms of plain inputs.

    Attributes
    ----------
    source : pymc.Model
        The copy.
    outcomes : list of Outcome
        What is drawn each round. ``outcome_layout`` places them in a row, and
        ``outcomes_in_order`` has each after those that it needs.
    outcome, support : Variable, OutcomeSupport
        The first of them, which is all of them if ``has_scalar_outcome``.
    arm : Variable
        An input for the position of one row's arm.
    parameters : list of Variable
        An input for each of ``latents``, the variables that have priors. ``layout`` places them in
        a flat vector, and ``input_of`` pairs them.
    steps : dict
        For each of ``latents`` that moves, the variable that it is one period later.
    value, mean : Variable
        Each arm's value, and its mean outcome if it has one, given parameters and context.
    """

    def __init__(
        self,
        source: pm.Model,
        outcomes: Sequence[str],
        context: Sequence[str] | None,
        is_world: bool,
    ) -> None:
        self.arms = Arms(source.coords["arm"])
        self.source = source
        self.steps = steps_of(source, outcomes)
        check_graph(source, outcomes, context, is_world, later := [*self.steps.values()])
        self.outcomes = [Outcome(source[name], is_alone=len(outcomes) == 1) for name in outcomes]
        self.outcomes_in_order = sorted(self.outcomes, key=lambda o: source.free_RVs.index(o.rv))
        self.outcome_layout = Layout({o.name: o.shape for o in self.outcomes})
        self.outcome = self.outcomes[0].rv
        self.has_scalar_outcome = list(self.outcome_layout.shapes.values()) == [()]
        self.latents = [rv for rv in source.free_RVs if rv.name not in outcomes and rv not in later]
        self.layout = Layout({rv.name: static_shape(rv) for rv in self.latents})
        if self.layout.size > MAX_PARAMETERS:
            raise ModelError(
                f"The model has {self.layout.size:,} parameters; the limit is "
                f"{MAX_PARAMETERS:,}. Use fewer arms or features."
            )
        self.derived: dict[Hashable, Any] = {}
        self.parameters = inputs_for(self.layout)
        self.input_of = dict(zip(self.latents, self.parameters, strict=True))
        self.outcome_fields, self.contexts = read_fields(source, outcomes, context or ())
        self.context_inputs = inputs_for(self.contexts.layout)
        self.arm = pt.lscalar("arm")

        self.context_data = [source[name] for name in self.contexts.names]
        pairs = zip(self.latents + self.context_data, self.inputs, strict=True)
        self._stand_ins = {v: new.astype("int64") if is_discrete(v) else new for v, new in pairs}
        self._stand_ins |= {o.rv: o.typed(o.every_arm) for o in self.outcomes}

        refuse_unsupported(self, is_world)
        for outcome in self.outcomes:
            outcome.needs = self._needs(outcome)
        self.bounds = self._input_bounds()
        self.value, self.mean, written = read_worth(self)
        for outcome in self.outcomes:
            outcome.support = OutcomeSupport(self, outcome)
        self.support = self.outcomes[0].support
        if self.contexts:
            note_uses(self)
        self.probes = Probes(self)
        verify_supports(self)
        verify_value(self, written)

    @property
    def inputs(self) -> list[Variable]:
        return [*self.parameters, *self.context_inputs]

    @property
    def round_inputs(self) -> list[Variable]:
        """What plain graphs have for the things that change each round."""
        return [*(o.every_arm for o in self.outcomes), *self.context_inputs]

    @property
    def row_inputs(self) -> list[Variable]:
        """What the graphs of one row have for them. ``row_columns`` gives their values."""
        return [self.arm, *(o.seen for o in self.outcomes), *self.context_inputs]

    def row_columns(self, rows: Rows) -> list[np.ndarray]:
        outcomes = self.outcome_layout.split(rows.outcomes)
        return [rows.arm, *outcomes, *self.contexts.layout.split(rows.contexts)]

    def for_valid_rows(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Graphs of one row, without the checks that its outcomes have passed already."""
        bounds = {o.seen: (o.support.lower.min(), o.support.upper.max()) for o in self.outcomes}
        return drop_settled_switches(graphs, Intervals(bounds))

    @cached_property
    def distributions(self) -> list[Variable]:
        """Each outcome's random graph in plain form, given those that it needs."""
        return self.plain([self.drawn_afresh(o.rv) for o in self.outcomes])

    def plain(
        self, graphs: Iterable[Variable], replacements: Mapping[Variable, Variable] | None = None
    ) -> list[Variable]:
        """Graphs of the model in plain form, as functions of ``inputs``."""
        return simplify(list(graphs), self._stand_ins | dict(replacements or {}))

    def drawn_afresh(self, rv: Variable) -> Variable:
        """A variable's own distribution, where ``plain`` would put its input."""
        return rv.owner.clone().outputs[rv.index]

    def with_inputs(self, rv: Variable, others: Mapping[Variable, Variable] = {}) -> Variable:
        """A distribution, still as PyMC knows it, with inputs for its parents."""
        given = self._stand_ins | dict(others)
        typed = {old: new.astype(old.dtype) for old, new in given.items() if old is not rv}
        return graph_replace(rv, typed, strict=False)

    def of_arm(
        self, graph: Variable, axis: int = 0, slices: Mapping[tuple[Variable, int], Variable] = {}
    ) -> Variable:
        """The element of a plain graph for ``arm``, with what one row has seen of the outcomes."""
        seen = {(o.every_arm, 0): o.seen for o in self.outcomes}
        return simplify([Picker(self.arm, seen | dict(slices))(graph, axis)])[0]

    def outcome_of_arm(self, outcome: Outcome, pick: Pick | None = None) -> Variable | None:
        """An outcome of ``arm`` alone, or None for a distribution that is built from others."""
        op = outcome.rv.owner.op
        if not isinstance(op, RandomVariable):
            return None
        picked = map(pick or self.of_arm, self.plain(parameters_of(outcome.rv)))
        return op.make_node(outcome.rv.owner.inputs[0], None, *picked).default_output()

    def row_logp(self, outcome: Outcome, pick: Pick | None = None) -> Variable:
        """The log probability of what a row has of an outcome: zero, if that is nothing.

        ``pick`` may stand in for ``of_arm``, to put the parameters in other terms as well.
        """
        value = outcome.typed(outcome.seen)
        if (rv := self.outcome_of_arm(outcome, pick)) is not None:
            [logp] = simplify([pm.logp(rv, value, warn_rvs=False)])
        else:
            everywhere = pt.full((len(self.arms), *outcome.shape), value)
            logp = pm.logp(self.with_inputs(outcome.rv), everywhere, warn_rvs=False)
            logp = (pick or self.of_arm)(simplify([logp])[0])
        return simplify([self._where_seen(outcome, logp).sum()])[0]

    def _where_seen(self, outcome: Outcome, logp: Variable) -> Variable:
        """A term that is switched off must still have a finite slope, so it gets an easy row."""
        if not outcome.may_be_missing:
            return logp
        is_missing = pt.isnan(outcome.seen)
        contexts = map(pt.constant, self.contexts.layout.split(self.probes.contexts[0]))
        easy = dict(zip(self.context_inputs, contexts, strict=True))
        easy |= {other.seen: other.harmless for other in outcome.needs}
        given = {v: pt.switch(is_missing.all(), number, v) for v, number in easy.items()}
        given[outcome.seen] = pt.switch(is_missing, outcome.harmless, outcome.seen)
        [logp] = simplify([logp], given)
        return pt.switch(is_missing.any(axis=tuple(range(logp.ndim, is_missing.ndim))), 0.0, logp)

    @cached_property
    def logps(self) -> dict[Variable, Variable]:
        """PyMC's own log probability of each outcome's ``every_arm``, for each arm."""
        return {outcome.rv: self._logp(outcome) for outcome in self.outcomes}

    def _logp(self, outcome: Outcome) -> Variable:
        rv = self.with_inputs(outcome.rv)
        logp = pm.logp(rv, outcome.every_arm.astype(rv.dtype), warn_rvs=False)
        return logp.sum(axis=tuple(range(1, logp.ndim))) if logp.ndim > 1 else logp

    def range_of(self, rv: Variable) -> list[np.ndarray]:
        """The least and the most that each element can be, under any parameters and context."""
        return [
            end.data
            if isinstance(end, Constant)
            else np.full(static_shape(rv), self.bounds[end][i])
            for i, end in enumerate(self.plain(support_of(rv)))
        ]

    def compile(self, outputs: Sequence[Variable], draws: BatchShape = (None, None)) -> Program:
        """A function of parameters batched as (replication, draw), and a context for each."""
        batches = dict.fromkeys(self.parameters, draws)
        return compile_batched(batches | dict.fromkeys(self.context_inputs, (None, 1)), outputs)

    def evaluate(
        self, program: Program, parameters: np.ndarray, contexts: np.ndarray
    ) -> list[np.ndarray]:
        if len(contexts) != len(parameters):
            contexts = np.broadcast_to(contexts, (len(parameters), contexts.shape[1]))
        return program(
            *self.layout.split(parameters), *self.contexts.layout.split(contexts[:, None])
        )

    def values(self, parameters: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """Each arm's value, shaped (replication, draw, arm)."""
        if parameters.shape[1] > _DRAWS_AT_ONCE:
            parts = np.array_split(parameters, parameters.shape[1] // _DRAWS_AT_ONCE + 1, axis=1)
            return np.concatenate([self.values(part, contexts) for part in parts], axis=1)
        [values] = self.evaluate(self._value_program, parameters, contexts)
        shape = (*parameters.shape[:2], len(self.arms.labels))
        return values if values.shape == shape else np.broadcast_to(values, shape)

    def values_across(self, parameters: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """Each arm's value under the same draws in every context, shaped (context, draw, arm)."""
        columns = self.contexts.layout.split(contexts[:, None])
        [values] = self._across_program(*self.layout.split(parameters[None]), *columns)
        return np.broadcast_to(values, (len(contexts), len(parameters), len(self.arms)))

    @cached_property
    def _across_program(self) -> Program:
        return self.compile([self.value], draws=(1, None))

    @cached_property
    def _value_program(self) -> Program:
        return self.compile([self.value])

    def _needs(self, outcome: Outcome) -> list[Outcome]:
        others = [o for o in self.outcomes if o is not outcome]
        reached = set(ancestors([outcome.rv], blockers=[o.rv for o in others]))
        needs = [o for o in others if o.rv in reached]
        if needs:
            arguments = [self.of_arm(graph) for graph in self.plain(arguments_of(outcome.rv))]
            if whole := [o.name for o in needs if depends_on(arguments, [o.every_arm])]:
                raise ModelError(
                    f"{outcome.name!r} of one arm may depend on {whole[0]!r} of other arms, which "
                    f"are not played. Use {whole[0]!r} element by element, as in "
                    f"pt.where({whole[0]}, a, b)."
                )
        return needs

    def _input_bounds(self) -> Intervals:
        known: dict[Variable, tuple[float, float]] = {}

        def reach(rv: Variable) -> tuple[float, float]:
            lower, upper = self.plain(support_of(rv) if rv in self.source.free_RVs else [rv, rv])
            return Intervals(known)[lower][0], Intervals(known)[upper][1]

        for rv, own in self.input_of.items():
            known[own] = reach(rv)
        # A step may leave the first prior's range. An end that it then passes again has no limit.
        for turn, (rv, step) in product(range(1 + len(self.steps)), self.steps.items()):
            (low, high), (least, most) = known[self.input_of[rv]], reach(step)
            if least < low or most > high:
                far = ANYTHING if turn else (least, most)
                wider = far[0] if least < low else low, far[1] if most > high else high
                known[self.input_of[rv]] = wider
                if not rv.owner.op.ndim_supp and has_default_transform(self.source, rv):
                    self.source.rvs_to_transforms[rv] = None
        for outcome in self.outcomes_in_order:
            known[outcome.every_arm] = reach(outcome.rv)
        return Intervals(known)
