"""Tell whether two models, or parts of them, are the same."""

from contextlib import suppress
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pytensor.graph import Variable

from bayesbandit.graph.nodes import all_ops, static_shape
from bayesbandit.graph.program import structure
from bayesbandit.model.problem import Problem
from bayesbandit.model.reading.model_graph import ModelGraph


def same_model(first: Problem, second: Problem) -> bool:
    """True only if they are shown to be the same. The names of variables do not matter."""
    return first is second or (
        same_likelihood(first, second)
        and all(
            distribution_of(first.graph, own) == distribution_of(second.graph, other)
            for own, other in zip(first.graph.latents, second.graph.latents, strict=True)
        )
        and _bridge(first) == _bridge(second)
    )


def same_likelihood(first: Problem, second: Problem) -> bool:
    return _likelihood_of(first.graph) == _likelihood_of(second.graph)


def _likelihood_of(model: ModelGraph) -> tuple[Any, ...]:
    labels = list(model.arms.by_text), repr(list(model.contexts.coords.items()))
    outcomes = [distribution_of(model, outcome.rv) for outcome in model.outcomes]
    return labels, outcomes, structure(model.inputs, [model.value])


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
