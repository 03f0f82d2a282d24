"""Rebuild an ordinary PyMC model, with the history as observed data."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.replace import graph_replace, vectorize_graph

from bayesbandit.problem.graph.nodes import depends_on
from bayesbandit.problem.graph.rewrites import export_rewrites
from bayesbandit.problem.names import VALUE
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.reading.model_graph import ModelGraph
from bayesbandit.problem.reading.snapshot import copying
from bayesbandit.problem.rows import Rows

OBSERVATION = "observation"
# Beyond this many rounds, an observation for each would make the exported model slow.
_MOST_EXPANDED = 200_000


def observations(rows: Rows) -> Rows:
    """A row for each round. Where there are too many, or they are discounted, rows keep counts."""
    counts = rows.weight
    if np.all(counts == 1):
        return rows
    if counts.sum() > _MOST_EXPANDED or np.any(counts % 1):
        return rows.merged()
    rows = rows[np.repeat(np.arange(len(rows)), counts.astype(np.intp))]
    return rows.with_weight(np.ones(len(rows)))


def observed_model(problem: Problem, rows: Rows) -> pm.Model:
    model, rows = problem.graph, observations(rows)
    with _prior_only(model) as result:
        parameters = {own: result[own.name].astype("float64") for own in model.parameters}
        if VALUE not in result.named_vars and not depends_on([model.value], model.contexts.inputs):
            pm.Deterministic(VALUE, _batched([model.value], {}, parameters)[0], dims="arm")
        if not len(rows):
            return result

        result.add_coord(OBSERVATION, np.arange(len(rows)))
        inputs = [model.arm, *model.contexts.inputs]
        columns = [rows.arm.copy(), *model.contexts.layout.split(rows.contexts.copy())]
        data = dict(zip(inputs, map(pt.constant, columns), strict=True))
        rewards = rows.reward.astype(model.outcome.dtype)
        likelihood, rv = problem.likelihood, model.outcome_of_arm()
        if np.any(rows.weight != 1):
            data[likelihood.outcome] = pt.constant(rows.reward.copy())
            [logp] = _batched([likelihood.graph], data, parameters)
            pm.Potential(model.outcome.name, rows.weight.copy() * logp, dims=OBSERVATION)
        elif rv is not None:
            op = rv.owner.op
            arguments = _batched(op.dist_params(rv.owner), data, parameters)
            rng = pt.random.shared_rng(seed=None)
            _, batched = op(*arguments, size=len(rows), rng=rng, return_next_rng=True)
            result.register_rv(batched, model.outcome.name, observed=rewards, dims=(OBSERVATION,))
        else:
            _observe_compound(problem, rows, rewards, data, list(parameters.values()))
    return result


def _prior_only(model: ModelGraph) -> pm.Model:
    """A copy without the reward, the contexts and whatever depends on a context."""
    source = model.source
    with copying():
        graph, copies = fgraph_from_model(source)
    per_round = [model.outcome, *(source[name] for name in model.contexts.names)]
    for variable in source.named_vars.values():
        if depends_on([variable], per_round):
            graph.remove_output(graph.outputs.index(copies[variable]))
    return model_from_fgraph(graph, mutate_fgraph=True)


def _batched(
    graphs: list[Variable], data: dict[Variable, Variable], parameters: dict[Variable, Variable]
) -> list[Variable]:
    """Graphs of one round, over all rounds and in terms of the new model's variables."""
    batched = FunctionGraph(outputs=vectorize_graph(graphs, data), copy_inputs=False)
    export_rewrites.rewrite(batched)
    return graph_replace(batched.outputs, parameters, strict=False)


def _observe_compound(
    problem: Problem,
    rows: Rows,
    rewards: np.ndarray,
    data: dict[Variable, Variable],
    variables: list[Variable],
) -> None:
    """Mixtures, truncations and the like cannot be indexed by arm, so they become a CustomDist."""
    model, likelihood = problem.graph, problem.likelihood
    arms, contexts = rows.arm, rows.contexts.copy()

    def logp(value: Variable, flat: Variable) -> Variable:
        parts = {own: flat.ravel()[model.layout.slices[own.name]] for own in model.parameters}
        parameters = {
            v: pt.specify_shape(p.reshape(v.type.shape), v.type.shape) for v, p in parts.items()
        }
        given = data | {likelihood.outcome: value.astype("float64")}
        return _batched([likelihood.graph], given, parameters)[0]

    def random(flat: np.ndarray, rng: np.random.Generator, size: Any) -> np.ndarray:
        every_arm = likelihood.draw(rng, flat.reshape(1, -1), contexts, len(arms))
        return every_arm[np.arange(len(arms)), arms]

    flat = pt.concatenate([variable.ravel() for variable in variables])
    options = {"signature": "(p)->()", "dtype": model.outcome.dtype, "dims": OBSERVATION}
    pm.CustomDist(model.outcome.name, flat, logp=logp, random=random, observed=rewards, **options)
