"""A PyMC model, read as a bandit problem. Other packages see a model only through this."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import cache, cached_property, lru_cache, partial, wraps
from typing import Any, Concatenate, Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import clone_model
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors

from bayesbandit.model.distributions.means import Mean
from bayesbandit.model.likelihood import Likelihood
from bayesbandit.model.motion import Motion
from bayesbandit.model.prior import Prior
from bayesbandit.model.reading.copying import copying, dump_model, load_model, snapshot
from bayesbandit.model.reading.dims import lowered
from bayesbandit.model.reading.fields import has_limit, origin_of
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcomes
from bayesbandit.model.reading.refusals import check_outline, working_on
from bayesbandit.model.value import Scales, ValueMap, read_scales, value_map, valued_outcome
from bayesbandit.schema.fields import DEFAULT_OUTCOME, VALUE
from bayesbandit.schema.rows import Rows
from bayesbandit.schema.schema import Schema

_COST = "minimized_metric"


class Problem:
    """A prior, the likelihood of one row given its arm, the contexts, and each arm's value.

    It never changes, so bandits share it. Each part is worked out when it is first needed.

    Attributes
    ----------
    layout : Layout
        Places the parameters in a flat vector.
    motion, moves : Motion, bool
        How they move, and whether any does.
    values : function
        From parameters shaped (replication, draw, parameter) and a context for each replication,
        to the arms' values, shaped (replication, draw, arm).
    derived : dict
        What the functions that are ``remembered`` have worked out.
    """

    def __init__(
        self,
        source: pm.Model,
        outcomes: tuple[str, ...],
        context: tuple[str, ...] | None,
        is_world: bool,
    ) -> None:
        self.graph = graph = ModelGraph(source, outcomes, context, is_world)
        self.origin = origin_of(source)
        self.derived: dict[Hashable, Any] = {}
        self.declared_context, self._is_world = context, is_world
        self.arms, self.contexts, self.layout = graph.arms, graph.contexts, graph.layout
        self.likelihood = Likelihood(graph)
        self.outcomes = Outcomes(graph, self.likelihood)
        self.support, self.values = graph.support, graph.values
        self.values_across = graph.values_across
        self.schema = Schema(self.arms, self.outcomes, self.contexts)
        self.motion, self.moves = Motion(graph), bool(graph.steps)
        self.contexts.has_limit = cache(partial(has_limit, self))

    @property
    def no_rows(self) -> Rows:
        return Rows.empty(self.contexts.layout.size, self.outcomes.layout.size)

    @cached_property
    def prior(self) -> Prior:
        with working_on("The prior"):
            return Prior(self.graph)

    @cached_property
    def value_map(self) -> ValueMap | None:
        return value_map(self.graph, self.prior)

    @cached_property
    def valued_outcome(self) -> int | None:
        """The column of ``outcomes.layout`` whose mean is an arm's value, if there is one."""
        with working_on("The value"):
            return valued_outcome(self.graph, self.prior)

    @cached_property
    def scales(self) -> Scales:
        return read_scales(self.graph, self.value_map)

    @cached_property
    def value_bounds(self) -> tuple[float, float]:
        return self.graph.bounds[self.graph.value]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Problem":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        dumped, outcomes = dump_model(self.graph.source), tuple(self.outcomes.names)
        return _unpickled, (dumped, outcomes, self.declared_context, self._is_world)


class Deriving(Protocol):
    derived: dict[Hashable, Any]


def remembered[D: Deriving, **P, T](
    function: Callable[Concatenate[D, P], T],
) -> Callable[Concatenate[D, P], T]:
    """Keep a function's result for as long as its first argument lives, such as a problem."""

    @wraps(function)
    def remembering(owner: D, /, *arguments: P.args, **options: P.kwargs) -> T:
        if (key := (function, *arguments, *options.items())) not in owner.derived:
            owner.derived[key] = function(owner, *arguments, **options)
        return owner.derived[key]

    return remembering


_already_read: weakref.WeakKeyDictionary[pm.Model, dict[Any, tuple[Any, Problem]]]
_already_read = weakref.WeakKeyDictionary()


def read_model(
    model: pm.Model,
    context: Iterable[str] | None = None,
    *,
    outcomes: Iterable[str] | None = None,
    is_world: bool = False,
) -> Problem:
    """Read a model, or reuse the last reading if the model has not changed since."""
    outcomes = outcomes_of(model) if outcomes is None else _names(outcomes)
    model = lowered(model)
    check_outline(model, outcomes)
    context = None if context is None else _names(context)
    version, key = _version(model), (outcomes, context, is_world)
    with working_on("The model"):
        readings = _already_read.setdefault(model, {})
        if key not in readings or readings[key][0] != version:
            source = snapshot(model, outcomes, context or ())
            source.converted_from = origin_of(model)
            readings[key] = version, Problem(source, outcomes, context, is_world)
        return readings[key][1]


def outcomes_of(model: object) -> tuple[str, ...]:
    """The outcomes that a model names in an attribute, as those of the catalogue do."""
    named = getattr(model, "outcomes", None)
    return _names(named) if isinstance(named, list | tuple) else (DEFAULT_OUTCOME,)


def _names(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))


def data_among(names: Iterable[str], model: object) -> list[str]:
    """The contexts on offer that this model has a use for."""
    return [name for name in names if name in getattr(model, "named_vars", ())]


def _version(model: pm.Model) -> list[Any]:
    variables = [*model.named_vars.values(), *model.rvs_to_values.values()]
    numbers = [
        np.asarray(v.get_value(borrow=True) if isinstance(v, SharedVariable) else v.data)
        for v in ancestors(variables)
        if isinstance(v, pt.TensorConstant | pt.sharedvar.TensorSharedVariable)
    ]
    return [variables, repr(model.coords), [(a.shape, hash(a.tobytes())) for a in numbers]]


@lru_cache(maxsize=32)
def _unpickled(
    dumped: bytes, outcomes: tuple[str, ...], context: tuple[str, ...] | None, is_world: bool
) -> Problem:
    return Problem(load_model(dumped), outcomes, context, is_world)


def is_minimized(problem: Problem) -> bool:
    """Whether its model was made by ``negated``."""
    return _COST in problem.graph.source.named_vars


def minimized(problem: Problem) -> Problem:
    """The same problem with lower values better, unless that is so already."""
    if is_minimized(problem):
        return problem
    return read_model(negated(problem), problem.declared_context)


def negated(problem: Problem) -> pm.Model:
    """A copy of the problem's model, in which each arm's value has the opposite sign."""
    source = problem.graph.source
    with copying():
        model = clone_model(source)
    vars(model).update({name: own for name, own in vars(source).items() if name not in vars(model)})
    model.outcomes = problem.outcomes.names
    if VALUE in model.named_vars:
        cost = model.named_vars[_COST] = model.named_vars.pop(VALUE)
        model.named_vars_to_dims[_COST] = model.named_vars_to_dims.pop(VALUE, ("arm",))
        cost.name = _COST
    else:
        mean = Mean(model[problem.outcomes.names[0]]).graph
        cost = pm.Deterministic(_COST, mean, model=model, dims="arm")
    pm.Deterministic(VALUE, -cost, model=model, dims="arm")
    return model
