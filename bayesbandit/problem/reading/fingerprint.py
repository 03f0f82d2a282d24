"""Tell whether two models, or parts of them, are the same."""

import hashlib
from typing import Any

from pytensor.graph import Variable

from bayesbandit.problem.graph.program import digest, structure
from bayesbandit.problem.likelihood import Likelihood
from bayesbandit.problem.prior import Prior
from bayesbandit.problem.reading.model_graph import BanditModel


def fingerprint(model: BanditModel) -> str:
    """A hash of what an agent believes, the same in every process. Placeholders play no part."""
    prior, likelihood = model.derive(Prior), model.derive(Likelihood)
    reference, bridge = prior.terms
    inputs = [*prior.free, *model.inputs, model.arm, likelihood.reward]
    return _hash(
        model,
        digest(
            inputs,
            [*reference, *bridge, *prior.constrained.values(), likelihood.graph, model.value],
        ),
    )


def world_fingerprint(model: BanditModel) -> str:
    """The same for a world, whose reward need have no density."""
    return _hash(model, digest(*_recipe(model)))


def same_model(first: BanditModel, second: BanditModel) -> bool:
    """True only if they are the same. The names of variables do not matter."""
    return list(first.arms.by_text) == list(second.arms.by_text) and first.derive(
        _whole
    ) == second.derive(_whole)


def distribution_of(model: BanditModel, rv: Variable) -> tuple[Any, ...]:
    """Equal for variables of two models only if their distributions given their parents are."""
    return structure(model.inputs, model.plain([model.drawn_afresh(rv)]))


def same_likelihood(first: BanditModel, second: BanditModel) -> bool:
    own, other = (
        (list(m.arms.by_text), distribution_of(m, m.reward), structure(m.inputs, [m.value]))
        for m in (first, second)
    )
    return own == other


def _whole(model: BanditModel) -> tuple[Any, ...]:
    return structure(*_recipe(model))


def _recipe(model: BanditModel) -> tuple[list[Variable], list[Variable]]:
    prior = model.derive(Prior)
    graphs = [*model.plain(map(model.drawn_afresh, [*model.latents, model.reward])), model.value]
    return [*model.inputs, *prior.free], graphs if prior.is_reference else [
        *graphs,
        *prior.terms[1],
    ]


def _hash(model: BanditModel, graphs: str) -> str:
    parts = list(model.arms.by_text), model.layout.shapes, model.contexts.layout.shapes, graphs
    return hashlib.sha256(repr(parts).encode()).hexdigest()
