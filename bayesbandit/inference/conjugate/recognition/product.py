"""A posterior that is a product of conjugate ones, over parameters that share no factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph import Variable, ancestors

from bayesbandit.inference.conjugate.recognition.feeds import Feed
from bayesbandit.inference.conjugate.recognition.observations import Observation
from bayesbandit.model.reading.model_graph import ModelGraph


@dataclass(frozen=True)
class Factor:
    """One family's match, the ways by which rows reach it, and where its parameters belong."""

    match: Any
    feeds: list[Feed]
    positions: np.ndarray


@dataclass(frozen=True)
class ProductMatch:
    factors: list[Factor]
    family = "Product"

    @property
    def description(self) -> str:
        texts = [factor.match.description for factor in self.factors]
        names = [
            ", ".join(dict.fromkeys(feed.observation.outcome.name for feed in factor.feeds))
            for factor in self.factors
        ]
        if len(set(names)) > 1:
            texts = [f"{text} ({name})" for text, name in zip(texts, names, strict=True)]
        return "; ".join(texts)


def independent_groups(
    model: ModelGraph, observations: Sequence[Observation]
) -> list[tuple[list[Variable], list[Observation]]]:
    """Latent variables and observations, in groups that no prior or likelihood ties together.

    Variables that no observation bears on join a Gaussian group, which alone can hold them.
    """
    by_input = dict(zip(model.parameters, model.latents, strict=True))

    def with_parents(graphs: list[Variable]) -> set[Variable]:
        used = [by_input[v] for v in ancestors(graphs) if v in by_input]
        return set(ancestors(used)).intersection(model.latents)

    groups: list[set[Variable]] = []
    uses = [with_parents(observation.parameters) for observation in observations]
    for tied in [*uses, *(with_parents([parameter]) for parameter in model.parameters)]:
        groups = [g for g in groups if not g & tied] + [
            tied.union(*(g for g in groups if g & tied))
        ]
    found = [
        (group, [o for o, used in zip(observations, uses, strict=True) if used & group])
        for group in groups
    ]
    observed = [pair for pair in found if pair[1]]
    host, _ = max(observed, key=lambda pair: pair[1][0].family == "Normal")
    host.update(*(group for group, own in found if not own))
    return [([rv for rv in model.latents if rv in group], own) for group, own in observed]
