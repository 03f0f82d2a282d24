"""A PyMC model's graphs, checked and put in terms of plain inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pytensor.graph import Variable, ancestors
from pytensor.graph.replace import graph_replace
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.errors import ModelError
from bayesbandit.problem.arms import Arms
from bayesbandit.problem.contexts import Contexts
from bayesbandit.problem.distributions.families import (
    family_name,
    is_discrete,
    parameters_of,
    support_of,
)
from bayesbandit.problem.distributions.means import NoMeanError, RewardMean
from bayesbandit.problem.distributions.support import RewardSupport
from bayesbandit.problem.graph.batchable import dense
from bayesbandit.problem.graph.intervals import Intervals
from bayesbandit.problem.graph.nodes import static_shape
from bayesbandit.problem.graph.picking import Picker
from bayesbandit.problem.graph.program import Program, compile_batched
from bayesbandit.problem.graph.simplify import simplify
from bayesbandit.problem.layout import Layout
from bayesbandit.problem.reading import contract
from bayesbandit.problem.reading.probes import Probes
from bayesbandit.problem.reading.verification import verify_supports, verify_value

_DRAWS_AT_ONCE = 2048


class ModelGraph:
    """A checked, private copy of a model, with its graphs in terms of plain inputs.

    Attributes
    ----------
    source : pymc.Model
        The copy.
    parameters : list of Variable
        An input for each of ``latents``, the variables that are drawn once. ``layout`` places
        them in a flat vector.
    value, reward_mean : Variable
        Each arm's value, and its mean reward if it has one, given parameters and context.
    """

    def __init__(self, source: pm.Model, context: Sequence[str] | None, is_world: bool) -> None:
        self.arms = Arms(source.coords["arm"])
        self.source = source
        contract.check_graph(source, context, is_world)
        self.reward = source["reward"]
        self.latents = [rv for rv in source.free_RVs if rv is not self.reward]
        self.layout = Layout({rv.name: static_shape(rv) for rv in self.latents})
        if self.layout.size > contract.MAX_PARAMETERS:
            raise ModelError(
                f"The model has {self.layout.size:,} parameters; the limit is "
                f"{contract.MAX_PARAMETERS:,}. Use fewer arms or features."
            )
        self.parameters = [
            pt.tensor(name, dtype="float64", shape=s) for name, s in self.layout.shapes.items()
        ]
        self.contexts = Contexts(source, context or ())
        self.arm = pt.lscalar("arm")

        self.context_data = [source[name] for name in self.contexts.names]
        self._stand_ins = {
            original: stand_in.astype("int64") if is_discrete(original) else stand_in
            for original, stand_in in zip(
                self.latents + self.context_data, self.inputs, strict=True
            )
        }

        for rv in source.basic_RVs:
            self._check_constants(rv)
        self._check_reward_parameters()
        self.bounds = self._parameter_bounds()
        self.reward_mean, self.value, found = self._read_value()
        self.support = RewardSupport(self)
        if self.contexts:
            graphs = [self.value, *self.plain([self.reward])]
            self.contexts.guard_indices(graphs, self.parameters)
        self.probes = Probes(self)
        verify_supports(self)
        verify_value(self, found)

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

    def reward_of_arm(self, pick: Callable[[Variable], Variable] | None = None) -> Variable | None:
        """The reward of ``arm`` alone, or None for a distribution that is built from others."""
        op = self.reward.owner.op
        if not isinstance(op, RandomVariable):
            return None
        pick = pick or (lambda variable: Picker(self.arm, {})(variable, 0))
        picked = simplify([pick(variable) for variable in self.plain(parameters_of(self.reward))])
        return op.make_node(self.reward.owner.inputs[0], None, *picked).default_output()

    def scored(self, score: Callable[..., Variable], outcome: Variable) -> Variable:
        """PyMC's ``logp`` or ``logcdf`` of an outcome for each arm, as a function of ``inputs``."""
        return score(
            self.with_inputs(self.reward), outcome.astype(self.reward.dtype), warn_rvs=False
        )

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

    def _check_constants(self, rv: Variable) -> None:
        op = rv.owner.op
        # These take infinite limits, or tend to a Poisson.
        if not isinstance(op, RandomVariable) or isinstance(
            op, pm.TruncatedNormal | pm.NegativeBinomial | CustomDistRV
        ):
            return
        with contract.blaming(repr(rv.name)):
            parameters = self.plain(parameters_of(rv))
        if any(
            isinstance(p, pt.TensorConstant) and not np.isfinite(dense(p).data).all()
            for p in parameters
        ):
            raise ModelError(
                f"A parameter of {rv.name!r} is infinite or NaN, as a precision of zero makes it. "
                "Give it a finite scale."
            )

    def _check_reward_parameters(self) -> None:
        op = self.reward.owner.op
        if not isinstance(op, RandomVariable):
            return
        for parameter in self.plain(parameters_of(self.reward)):
            if (length := static_shape(parameter)[0]) not in (1, len(self.arms)):
                raise ModelError(
                    f"A parameter of 'reward' has {length} values for {len(self.arms)} arms. "
                    "Give the per-arm variables dims='arm'."
                )
            if any(
                v.owner and isinstance(v.owner.op, RandomVariable) for v in ancestors([parameter])
            ):
                raise ModelError(
                    "'reward' depends on a random draw that is not part of the model. Replace the "
                    ".dist() call by a named variable, or use a mixture likelihood."
                )

    def _read_value(self) -> tuple[Variable | None, Variable, RewardMean | None]:
        mean, problem = None, None
        try:
            found = RewardMean(self.with_inputs(self.reward))
            if not all(map(self._exceeds_one, self.plain(found.tail_indices))):
                raise NoMeanError(
                    f"is {family_name(self.reward)} with tails that can be too heavy for a mean"
                )
            [mean] = self.plain([found.graph.astype("float64")])
            if found.is_ambiguous:
                problem = "is a category, whose number need not be its worth"
        except NoMeanError as error:
            problem = str(error)

        if "expected_reward" in self.source.named_vars:
            return mean, self.plain([self.source["expected_reward"].astype("float64")])[0], None
        if problem:
            raise ModelError(
                f"The reward {problem}. Say what an arm is worth with "
                "pm.Deterministic('expected_reward', ..., dims='arm')."
            )
        return mean, mean, found

    def _exceeds_one(self, variable: Variable) -> bool:
        low, high = self.bounds[variable]
        if low != 1:
            return low > 1
        # A continuous parameter, as in 1 + Exponential, reaches its bound with probability zero.
        reached = set(ancestors([variable]))
        inputs = [
            v for v, rv in zip(self.parameters, self.latents, strict=True) if not is_discrete(rv)
        ]
        is_smooth = not any(v.dtype != "float64" for v in reached if v.owner)
        return high > 1 and is_smooth and not reached.isdisjoint(inputs)
