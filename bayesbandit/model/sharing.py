"""Experiments that share some of a model's parameters, and each draw the others anew."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pytensor.compile import ViewOp
from pytensor.graph import Variable, ancestors, graph_inputs, vectorize_graph
from pytensor.graph.replace import graph_replace
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.pymc_internals import LKJCholeskyCovRV
from bayesbandit.graph.sampling import ForwardSampler
from bayesbandit.model.problem import Problem, read_model, remembered
from bayesbandit.model.reading.copying import copying, with_size
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.schema.labels import listing

EPISODE = "episode_number"
"""The context that a stacked problem has after its own."""
_DIM = "every_episode"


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
    latents = problem.graph.latents
    if not isinstance(names, Iterable):
        raise TypeError(f"shared must be a list of the variables' names, not {names!r}.")
    choices = f"Choose from {listing([rv.name for rv in latents])}."
    shared: set[Variable] = set()
    for name in [names] if isinstance(names, str) else names:
        if not (sources := _sources(problem, name)):
            raise ModelError(f"{name!r} is no parameter of the model to share. {choices}")
        shared |= sources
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


def parameters_among(problem: Problem, names: Iterable[str]) -> list[str]:
    """The names that this model has for something unknown, which it can therefore share."""
    return [name for name in names if _sources(problem, name)]


def _sources(problem: Problem, name: object) -> set[Variable]:
    """The latent variable of this name, or those that such a Deterministic is worked out from."""
    latents = problem.graph.latents
    named = [v for v in [*latents, *problem.graph.source.deterministics] if v.name == name]
    return set(ancestors(named, blockers=latents)).intersection(latents)


def redraw_own(
    problem: Problem, shared: tuple[str, ...], parameters: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Parameters shaped (draw, parameter), with all but ``shared`` drawn anew, given those."""
    layout, n = problem.layout, len(parameters)
    return layout.join(own_sampler(problem, shared)(rng, n, *layout.split(parameters)), (n,))


@remembered
def own_sampler(problem: Problem, shared: tuple[str, ...]) -> ForwardSampler:
    """Raises if the prior cannot be split so."""
    graph, own = problem.graph, split_shared(problem, shared).own
    _refuse_evidence(problem, own)
    drawn: dict[Variable, Variable] = {}
    with working_on("The prior"):
        for rv in map(graph.source.__getitem__, own):
            if not problem.prior.is_regular(rv):
                raise ModelError(
                    f"{rv.name!r} cannot be drawn anew for each episode: it has a constraining "
                    "transform, or no way to draw it. Add it to shared, or give it a plain prior."
                )
            [drawn[rv]] = graph.plain([graph.drawn_afresh(rv)], drawn)
        outputs = [drawn.get(rv, parameter) for rv, parameter in graph.input_of.items()]
        return ForwardSampler(graph.parameters, outputs, by_quantile=True)


def stack_episodes(problem: Problem, sharing: Sharing, episodes: int) -> Problem:
    """The same round, with a set of own parameters for each episode, picked by ``EPISODE``."""
    _refuse_evidence(problem, sharing.own)
    with working_on("The model of all episodes"), copying():
        model = problem.graph.source.copy()
        model.add_coord(_DIM, length=episodes)
        stacked: dict[Variable, Variable] = {}
        for rv in map(model.__getitem__, sharing.own):
            stacked[rv] = _stacked(model, rv, stacked, episodes)
        # A Deterministic that only renames a variable would become one with it, under two names.
        for renamed in model.deterministics:
            if isinstance(renamed.owner.op, ViewOp) and renamed.owner.inputs[0] in stacked:
                stacked[renamed] = stacked[renamed.owner.inputs[0]]
        episode = pm.Data(EPISODE, np.int64(0), model=model)
        model = pm.do(model, {rv: every[episode] for rv, every in stacked.items()})
    contexts = [*problem.contexts.names, EPISODE]
    return read_model(model, contexts, outcomes=problem.outcomes.names)


def _stacked(
    model: pm.Model, rv: Variable, stacked: Mapping[Variable, Variable], episodes: int
) -> Variable:
    """A variable with a leading axis of episodes, given its parents that have one."""
    dims, transform = model.named_vars_to_dims.get(rv.name), model.rvs_to_transforms[rv]
    name, op = f"{rv.name}_by_episode", rv.owner.op
    is_built = depends_on([rv], stacked) and not isinstance(op, RandomVariable)
    if is_built or isinstance(op, LKJCholeskyCovRV | CustomSymbolicDistRV):
        # PyMC has no density for a batch of these, or would give it the parents of the original.
        parents = [{v: every[e] for v, every in stacked.items()} for e in range(episodes)]
        copies = [_copy(model, rv, own) for own in parents]
        options = {"dims": dims, "default_transform": transform}
        return pt.stack(
            [model.register_rv(v, f"{name}_{e}", **options) for e, v in enumerate(copies)]
        )
    size = episodes, *static_shape(rv)[: rv.ndim - op.ndim_supp]
    every = with_size(rv, vectorize_graph(rv.owner.inputs, dict(stacked)), size)
    return model.register_rv(every, name, dims=dims and (_DIM, *dims), default_transform=transform)


def _copy(model: pm.Model, rv: Variable, parents: dict[Variable, Variable]) -> Variable:
    """With new generators, for its unnamed parts too, so that it shares no draw with another."""
    own = graph_inputs([rv], blockers=set(model.free_RVs) - {rv})
    fresh = {v: pt.random.shared_rng(seed=None) for v in own if isinstance(v.type, RandomType)}
    return graph_replace(rv, parents | fresh, strict=False)


def _refuse_evidence(problem: Problem, own: list[str]) -> None:
    source = problem.graph.source
    evidence = [*source.observed_RVs, *source.potentials]
    if weighed := [name for name in own if depends_on(evidence, [source[name]])]:
        raise ModelError(
            f"A Potential or an observed variable depends on {listing(weighed)}, which each "
            f"episode would draw anew. Add {listing(weighed)} to shared, or remove the dependence."
        )
