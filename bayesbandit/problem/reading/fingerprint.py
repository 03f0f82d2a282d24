"""Tell whether two models, or parts of them, are the same."""

import hashlib
from typing import Any

from pytensor.graph import Variable

from bayesbandit.problem.graph.program import digest, structure
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.reading.model_graph import ModelGraph


def fingerprint(problem: Problem) -> str:
    """A hash of what an agent believes, the same in every process. Placeholders play no part."""
    model, prior, likelihood = problem.graph, problem.prior, problem.likelihood
    reference, bridge = prior.terms
    inputs = [*prior.free, *model.inputs, model.arm, likelihood.reward]
    return _hash(
        model,
        digest(
            inputs,
            [*reference, *bridge, *prior.constrained.values(), likelihood.graph, model.value],
        ),
    )


def world_fingerprint(problem: Problem) -> str:
    """The same for a world, whose reward need have no density."""
    return _hash(problem.graph, digest(*_recipe(problem)))


def same_model(first: Problem, second: Problem) -> bool:
    """True only if they are the same. The names of variables do not matter."""
    return list(first.arms.by_text) == list(second.arms.by_text) and _whole(first) == _whole(second)


def distribution_of(model: ModelGraph, rv: Variable) -> tuple[Any, ...]:
    """Equal for variables of two models only if their distributions given their parents are."""
    return structure(model.inputs, model.plain([model.drawn_afresh(rv)]))


def same_likelihood(first: Problem, second: Problem) -> bool:
    own, other = (
        (list(m.arms.by_text), distribution_of(m, m.reward), structure(m.inputs, [m.value]))
        for m in (first.graph, second.graph)
    )
    return own == other


def _whole(problem: Problem) -> tuple[Any, ...]:
    return structure(*_recipe(problem))


def _recipe(problem: Problem) -> tuple[list[Variable], list[Variable]]:
    model, prior = problem.graph, problem.prior
    graphs = [*model.plain(map(model.drawn_afresh, [*model.latents, model.reward])), model.value]
    return [*model.inputs, *prior.free], graphs if prior.is_reference else [
        *graphs,
        *prior.terms[1],
    ]


def _hash(model: ModelGraph, graphs: str) -> str:
    parts = list(model.arms.by_text), model.layout.shapes, model.contexts.layout.shapes, graphs
    return hashlib.sha256(repr(parts).encode()).hexdigest()
