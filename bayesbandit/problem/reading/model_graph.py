"""A PyMC model's graphs, checked and put in terms of plain inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.errors import ModelError
from bayesbandit.problem.arms import Arms
from bayesbandit.problem.contexts import Contexts
from bayesbandit.problem.distributions.families import (
    is_discrete,
    parameters_of,
    support_of,
)
from bayesbandit.problem.distributions.support import OutcomeSupport
from bayesbandit.problem.graph.intervals import Intervals
from bayesbandit.problem.graph.nodes import static_shape
from bayesbandit.problem.graph.picking import Picker
from bayesbandit.problem.graph.program import Batch, Program, compile_batched
from bayesbandit.problem.graph.simplify import simplify
from bayesbandit.problem.layout import Layout
from bayesbandit.problem.reading import contract
from bayesbandit.problem.reading.probes import Probes
from bayesbandit.problem.reading.unsupported import refuse_unsupported
from bayesbandit.problem.reading.value import read_worth
from bayesbandit.problem.reading.verification import verify_supports, verify_value

# A value can take a hundred temporaries of its own size, as a truncated mean does.
_DRAWS_AT_ONCE = 2048


class ModelGraph:
    """A checked, private copy of a model, with its graphs in terms of plain inputs.

    Attributes
    ----------
    source : pymc.Model
        The copy.
    outcome : Variable
        What is drawn each round, with an element for each arm.
    arm : Variable
        An input for the position of one row's arm.
    parameters : list of Variable
        An input for each of ``latents``, the variables that are drawn once. ``layout`` places
        them in a flat vector.
    value, mean : Variable
        Each arm's value, and its mean outcome if it has one, given parameters and context.
    """

    def __init__(
        self, source: pm.Model, outcome: str, context: Sequence[str] | None, is_world: bool
    ) -> None:
        self.arms = Arms(source.coords["arm"])
        self.source = source
        contract.check_graph(source, outcome, context, is_world)
        self.outcome = source[outcome]
        self.latents = [rv for rv in source.free_RVs if rv is not self.outcome]
        self.layout = Layout({rv.name: static_shape(rv) for rv in self.latents})
        if self.layout.size > contract.MAX_PARAMETERS:
            raise ModelError(
                f"The model has {self.layout.size:,} parameters; the limit is "
                f"{contract.MAX_PARAMETERS:,}. Use fewer arms or features."
            )
        self.parameters = self.layout.inputs()
        self.contexts = Contexts(source, context or ())
        self.arm = pt.lscalar("arm")

        self.context_data = [source[name] for name in self.contexts.names]
        pairs = zip(self.latents + self.context_data, self.inputs, strict=True)
        self._stand_ins = {v: new.astype("int64") if is_discrete(v) else new for v, new in pairs}

        refuse_unsupported(self, is_world)
        self.bounds = self._parameter_bounds()
        self.value, self.mean, written = read_worth(self)
        self.support = OutcomeSupport(self)
        if self.contexts:
            graphs = [self.value, *self.plain([self.outcome])]
            self.contexts.guard_indices(graphs, self.parameters)
        self.probes = Probes(self)
        verify_supports(self)
        verify_value(self, written)

    @property
    def inputs(self) -> list[Variable]:
        return [*self.parameters, *self.contexts.inputs]

    def plain(
        self, graphs: Iterable[Variable], replacements: Mapping[Variable, Variable] | None = None
    ) -> list[Variable]:
        """Graphs of the model in plain form, as functions of ``inputs``."""
        return simplify(list(graphs), self._stand_ins | dict(replacements or {}))

    def drawn_afresh(self, rv: Variable) -> Variable:
        """A latent variable's own distribution, where ``plain`` would put its input."""
        return rv.owner.clone().outputs[rv.index]

    def with_inputs(self, rv: Variable) -> Variable:
        """A distribution, still as PyMC knows it, with inputs for its parents."""
        typed = {old: new.astype(old.dtype) for old, new in self._stand_ins.items()}
        return graph_replace(rv, typed, strict=False)

    def outcome_of_arm(self, pick: Callable[[Variable], Variable] | None = None) -> Variable | None:
        """The outcome of ``arm`` alone, or None for a distribution that is built from others."""
        op = self.outcome.owner.op
        if not isinstance(op, RandomVariable):
            return None
        pick = pick or (lambda variable: Picker(self.arm, {})(variable, 0))
        picked = simplify([pick(variable) for variable in self.plain(parameters_of(self.outcome))])
        return op.make_node(self.outcome.owner.inputs[0], None, *picked).default_output()

    def logp(self, outcomes: Variable) -> Variable:
        """PyMC's own log probability of an outcome for each arm, as a function of ``inputs``."""
        rv = self.with_inputs(self.outcome)
        return pm.logp(rv, outcomes.astype(rv.dtype), warn_rvs=False)

    def range_of(self, rv: Variable) -> list[np.ndarray]:
        """The least and the most that each element can be, under any parameters and context."""
        return [
            end.data
            if isinstance(end, Constant)
            else np.full(static_shape(rv), self.bounds[end][i])
            for i, end in enumerate(self.plain(support_of(rv)))
        ]

    def compile(self, outputs: Sequence[Variable]) -> Program:
        """A function of parameters batched as (replication, draw), and a context for each."""
        batches = dict.fromkeys(self.parameters, (None, None))
        return compile_batched(batches | dict.fromkeys(self.contexts.inputs, (None, 1)), outputs)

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
        batches: dict[Variable, Batch] = dict.fromkeys(self.parameters, (1, None))
        return compile_batched(
            batches | dict.fromkeys(self.contexts.inputs, (None, 1)), [self.value]
        )

    @cached_property
    def _value_program(self) -> Program:
        return self.compile([self.value])

    def _parameter_bounds(self) -> Intervals:
        known: dict[Variable, tuple[float, float]] = {}
        for rv, parameter in zip(self.latents, self.parameters, strict=True):
            lower, upper = self.plain(support_of(rv))
            bounds = Intervals(known)
            known[parameter] = bounds[lower][0], bounds[upper][1]
        return Intervals(known)
