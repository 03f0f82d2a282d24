"""Split a model's parameters into those that experiments share and those that each draws anew."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pytensor.graph import Variable, ancestors

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import depends_on
from bayesbandit.model.problem import Problem
from bayesbandit.schema.arms import listing


class Sharing(NamedTuple):
    """The names of the latent variables of each kind, in the model's order.

    Attributes
    ----------
    is_shared : ndarray of bool
        For each element of the problem's flat vector of parameters.
    """

    shared: list[str]
    own: list[str]
    is_shared: np.ndarray


def split_shared(problem: Problem, names: str | Iterable[str]) -> Sharing:
    """A Deterministic among ``names`` stands for the variables that it is worked out from."""
    model, latents = problem.graph.source, problem.graph.latents
    if not isinstance(names, Iterable):
        raise TypeError(f"shared must be a list of the variables' names, not {names!r}.")
    choices = f"Choose from {listing([rv.name for rv in latents])}."
    shared: set[Variable] = set()
    for name in [names] if isinstance(names, str) else names:
        variable = model.named_vars.get(name) if isinstance(name, str) else None
        is_parameter = variable in latents or variable in model.deterministics
        sources = set(ancestors([variable], blockers=latents)) if is_parameter else set()
        if sources.isdisjoint(latents):
            raise ModelError(f"{name!r} is no parameter of the model to share. {choices}")
        shared |= sources.intersection(latents)
    if not shared:
        raise ModelError(f"shared must name what experiments have in common. {choices}")

    own = [rv for rv in latents if rv not in shared]
    if parents := [rv.name for rv in own if depends_on(shared, [rv])]:
        raise ModelError(
            f"A shared variable depends on {listing(parents)}, which each experiment would draw "
            f"anew. Add {listing(parents)} to shared."
        )
    is_shared = np.zeros(problem.layout.size, dtype=bool)
    for rv in shared:
        is_shared[problem.layout.slices[rv.name]] = True
    return Sharing([rv.name for rv in latents if rv in shared], [rv.name for rv in own], is_shared)
