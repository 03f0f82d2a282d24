"""Tell whether two models, or parts of them, are the same.

Theory asks whether they mean the same, whatever their names. A checkpoint asks, from another
process, whether anything that is written in one has changed.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import is_dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pytensor.graph import Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort

from bayesbandit.graph.nodes import all_ops, static_shape
from bayesbandit.graph.program import TRUSTED, structure
from bayesbandit.graph.pymc_internals import DISPATCHERS
from bayesbandit.model.problem import Problem, remembered
from bayesbandit.model.reading.model_graph import ModelGraph

type _Seen = dict[int, tuple[Any, str]]

_PLAIN = int | float | complex | str | bytes | slice | range | np.generic | np.dtype | None


def same_model(first: Problem, second: Problem) -> bool:
    """True only if they are shown to be the same. The names of variables do not matter."""
    return first is second or (
        same_likelihood(first, second)
        and all(
            distribution_of(first.graph, own) == distribution_of(second.graph, other)
            for own, other in zip(first.graph.latents, second.graph.latents, strict=True)
        )
        and _bridge(first) == _bridge(second)
        and not (first.moves or second.moves)
    )


def same_likelihood(first: Problem, second: Problem) -> bool:
    return _likelihood_of(first.graph) == _likelihood_of(second.graph)


def _likelihood_of(model: ModelGraph) -> tuple[Any, ...]:
    labels = model.arms.texts, repr([(own.name, own.coords) for own in model.contexts])
    outcomes = [distribution_of(model, outcome.rv) for outcome in model.outcomes]
    return labels, outcomes, structure(model.inputs, [model.value])


@remembered
def distribution_of(model: ModelGraph, rv: Variable) -> tuple[Any, ...]:
    """Equal for variables of two models only if their distributions given their parents are."""
    fresh, value = model.drawn_afresh(rv), pt.tensor(dtype=rv.dtype, shape=static_shape(rv))
    graphs = [fresh]
    # Only in PyMC's own distributions do the draws settle the density.
    if any(isinstance(op, CustomSymbolicDistRV) for op in all_ops([fresh])):
        with suppress(NotImplementedError):
            graphs.append(pm.logp(model.with_inputs(fresh), value, warn_rvs=False))
    return structure([*model.parameters, *model.round_inputs, value], model.plain(graphs))


def _bridge(problem: Problem) -> tuple[Any, ...]:
    prior = problem.prior
    if prior.is_reference:
        return ()
    return structure(prior.free, [*prior.terms[1], *prior.constrained.values()])


@remembered
def model_digest(problem: Problem) -> str:
    """Equal only for the same graphs, numbers, names, labels and functions."""
    model = problem.graph.source
    roles = model.free_RVs, model.observed_RVs, model.potentials, model.deterministics
    parts = [
        _graph([], [*model.named_vars.values(), *map(model.rvs_to_values.get, roles[1])], {}),
        [list(model.named_vars), *([v.name for v in role] for role in roles)],
        [model.coords, model.named_vars_to_dims, [model.rvs_to_transforms[v] for v in roles[0]]],
        [problem.outcomes.names, problem.contexts.names, problem.origin.settings],
    ]
    return _digest(parts, {})


def _graph(inputs: Sequence[Variable], outputs: Sequence[Variable], seen: _Seen) -> str:
    places: dict[Variable, Any] = {v: i for i, v in enumerate(inputs)}
    steps: list[Any] = []

    def place(v: Variable) -> Any:
        if v not in places:
            is_shared = hasattr(v, "get_value") and hasattr(v, "dtype")
            places[v] = len(places)
            steps.append([str(v.type), v.get_value() if is_shared else getattr(v, "data", None)])
        return places[v]

    for node in toposort(outputs, blockers=inputs):
        steps.append([node.op, [*map(place, node.inputs)], [*map(place, node.outputs)]])
    return _digest([[*map(place, outputs)], steps], seen)


def _digest(thing: Any, seen: _Seen) -> str:
    """``seen`` ends cycles, and keeps what it lists alive so that no id is used twice."""
    if isinstance(thing, _PLAIN):
        return repr(thing)
    if id(thing) not in seen:
        seen[id(thing)] = thing, "again"
        parts = [_digest(part, seen) for part in _parts(thing, seen)]
        text = repr([type(thing).__name__, sorted(parts) if isinstance(thing, Set) else parts])
        seen[id(thing)] = thing, hashlib.sha256(text.encode()).hexdigest()
    return seen[id(thing)][1]


def _parts(thing: Any, seen: _Seen) -> Any:
    match thing:
        case list() | tuple() | Set():
            return thing
        case Mapping():
            return thing.items()
        case np.ndarray():
            content = thing.tolist() if thing.dtype.hasobject else thing.tobytes()
            return thing.dtype, thing.shape, content
        case np.random.Generator() | np.random.RandomState():
            return ()  # Their state differs from one process to the next.
        case Variable():
            return [_graph([], [thing], seen)]
        case ModuleType():
            return [thing.__name__]
        case CodeType():
            return thing.co_code, thing.co_consts, thing.co_names
        case FunctionType():
            held = [cell.cell_contents for cell in thing.__closure__ or ()]
            names = _names_in(thing.__code__) if _is_own(thing.__module__) else []
            held += map(thing.__globals__.get, names)
            modules = [m for m in held if isinstance(m, ModuleType) and _is_own(m.__name__)]
            held += [vars(module).get(name) for module in modules for name in names]
            return thing.__code__, thing.__defaults__, thing.__kwdefaults__, held
        case type():
            # PyMC makes a class for each CustomDist, and keeps its functions there and in tables.
            kinds = [k for k in thing.__mro__ if _is_own(k.__module__) or k.__module__ == "abc"]
            members = [m for k in kinds for m in vars(k).items() if not m[0].startswith("_abc")]
            members = [(name, m) for name, m in members if callable(m) or name[:2] != "__"]
            return thing.__name__, members, [d.registry.get(k) for k in kinds for d in DISPATCHERS]
        case object(__wrapped__=function) | property(fget=function):
            return [function]
    if not f"{type(thing).__module__}.".startswith((*TRUSTED, "abc.")):
        with suppress(TypeError):
            pickled = thing.__reduce_ex__(4)
            return [list(part) if isinstance(part, Iterator) else part for part in pickled]
        return [repr(thing).partition(" at 0x")[0]]
    state = {
        name: own for name, own in getattr(thing, "__dict__", {}).items() if _is_setting(name, own)
    }
    state = {name: getattr(thing, name) for name in getattr(thing, "__props__", ())} or state
    is_nested = isinstance(thing, HasInnerGraph)
    return type(thing), state, is_nested and _graph(thing.inner_inputs, thing.inner_outputs, seen)


def _is_own(module: str) -> bool:
    """Not of an installed library, whose globals hold caches and lead to all the rest of it."""
    is_installed = "-packages" in str(getattr(sys.modules.get(module), "__file__", ""))
    is_standard = str(module).partition(".")[0] in sys.stdlib_module_names
    return not (is_installed or is_standard or f"{module}.".startswith(TRUSTED))


def _is_setting(name: str, value: Any) -> bool:
    """The objects of PyTensor and PyMC also hold caches, and a Scan its timings, as ``t_fn``."""
    is_data = isinstance(value, _PLAIN | tuple | np.ndarray | Variable | Op) or is_dataclass(value)
    is_public = value is not None and not name.startswith(("_", "t_"))
    return isinstance(value, FunctionType) or (is_data and is_public)


def _names_in(code: CodeType) -> list[str]:
    inner = [own for own in code.co_consts if isinstance(own, CodeType)]
    return [*code.co_names, *(name for own in inner for name in _names_in(own))]
