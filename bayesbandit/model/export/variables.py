"""The model's named variables, at given draws."""

from functools import lru_cache

import numpy as np
from pytensor.graph import Variable

from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.program import Program
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.refusals import misread, working_on
from bayesbandit.schema.names import VALUE


def named_draws(
    model: ModelGraph, parameters: np.ndarray, context: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Latent variables, Deterministics and ``expected_reward``, for draws shaped (chain, draw, ·).

    With no context, those that need one are left out.
    """
    draws = model.layout.named(parameters)
    draws |= {rv.name: draws[rv.name].astype(np.int64) for rv in model.latents if is_discrete(rv)}
    graphs, program, has_value = _prepared(model, tuple(model.contexts.lacking(context)))
    if context is None:
        context = np.zeros((1, model.contexts.layout.size))
    if program:
        results = model.evaluate(program, parameters, context)
        for (name, graph), result in zip(graphs.items(), results, strict=True):
            draws[name] = np.broadcast_to(result, parameters.shape[:2] + static_shape(graph))
    if has_value:
        draws[VALUE] = model.values(parameters, context)
    return {name: np.array(array) for name, array in draws.items()}


@lru_cache(maxsize=32)
def _prepared(
    model: ModelGraph, lacking: tuple[Variable, ...]
) -> tuple[dict[str, Variable], Program | None, bool]:
    """The Deterministics that need none of these contexts, and whether the value is such a one."""
    deterministics = [
        v for v in model.source.deterministics if v.name != VALUE and not model.is_per_round(v)
    ]
    graphs = dict(zip((v.name for v in deterministics), model.plain(deterministics), strict=True))
    graphs = {name: g for name, g in graphs.items() if not depends_on([g], lacking)}
    program = _verified(model, graphs) if graphs else None
    return graphs, program, not depends_on([model.value], lacking)


def _verified(model: ModelGraph, graphs: dict[str, Variable]) -> Program:
    probes = model.probes
    with working_on("A Deterministic"):
        program = model.compile(list(graphs.values()))
        results = model.evaluate(program, probes.parameters[:, None], probes.contexts)
    for (name, graph), result in zip(graphs.items(), results, strict=True):
        ours = np.broadcast_to(result, (len(probes), 1, *static_shape(graph)))[:, 0]
        if case := probes.disagreement(model.source[name], ours):
            raise misread(repr(name), case)
    return program
