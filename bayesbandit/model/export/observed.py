"""Rebuild an ordinary PyMC model, with the history as observed data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.replace import graph_replace, vectorize_graph

from bayesbandit.graph.nodes import depends_on
from bayesbandit.graph.rewrites import export_rewrites
from bayesbandit.model.problem import Problem
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcome
from bayesbandit.model.reading.snapshot import copying
from bayesbandit.schema.names import VALUE
from bayesbandit.schema.rows import Rows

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


def observed_model(problem: Problem, rows: Rows, are_rounds: bool = True) -> pm.Model:
    """Rows that only stand in for totals are no observations, and so become Potentials."""
    model, rows = problem.graph, observations(rows) if are_rounds else rows
    with _prior_only(model) as result:
        parameters = {own: result[own.name].astype("float64") for own in model.parameters}
        if VALUE not in result.named_vars and not depends_on([model.value], model.contexts.inputs):
            pm.Deterministic(VALUE, _batched([model.value], {}, parameters)[0], dims="arm")
        if not len(rows):
            return result

        result.add_coord(OBSERVATION, np.arange(len(rows)))
        for outcome in model.outcomes:
            _observe(problem, outcome, rows, parameters, are_rounds)
    return result


def _observe(
    problem: Problem,
    outcome: Outcome,
    rows: Rows,
    parameters: dict[Variable, Variable],
    are_rounds: bool,
) -> None:
    """Add an outcome to the model that is being built, with the rows that have it."""
    model, result, name, dim = problem.graph, pm.modelcontext(None), outcome.name, OBSERVATION
    is_missing = np.isnan(rows.outcomes[:, model.outcome_layout.slices[name]])
    if not (seen := np.flatnonzero(~is_missing.all(axis=1))).size:
        return
    if len(seen) < len(rows):
        result.add_coord(dim := f"{name}_{OBSERVATION}", seen)
    rows = rows[seen]
    data = dict(zip(model.row_inputs, map(pt.constant, model.row_columns(rows)), strict=True))
    if not are_rounds or np.any(rows.weight != 1) or is_missing[seen].any():
        [logp] = _batched([problem.likelihood.terms[name]], data, parameters)
        pm.Potential(name, rows.weight * logp, dims=dim)
        return
    observed = data[outcome.seen].data.astype(outcome.rv.dtype)
    dims = (dim, *model.source.named_vars_to_dims[name][1:])
    if (rv := model.outcome_of_arm(outcome)) is None:
        logp, random = _compound(problem, outcome, rows, data)
        flat = pt.concatenate([variable.ravel() for variable in parameters.values()])
        # PyMC reads the shape of a vector off a parameter.
        axes = ",".join(f"n{axis}" for axis in range(len(outcome.shape)))
        signature, blank = f"(p),({axes})->({axes})", np.zeros(outcome.shape)
        options = {"signature": signature, "dtype": observed.dtype.name, "dims": dims}
        pm.CustomDist(name, flat, blank, logp=logp, random=random, observed=observed, **options)
        return
    op, rng = rv.owner.op, pt.random.shared_rng(seed=None)
    arguments = _batched(op.dist_params(rv.owner), data, parameters)
    size = observed.shape[: observed.ndim - op.ndim_supp]
    _, batched = op(*arguments, size=size, rng=rng, return_next_rng=True)
    result.register_rv(batched, name, observed=observed, dims=dims)


def _prior_only(model: ModelGraph) -> pm.Model:
    """A copy without the outcomes, the contexts and whatever depends on them."""
    source = model.source
    with copying():
        graph, copies = fgraph_from_model(source)
    per_round = [*(outcome.rv for outcome in model.outcomes), *model.context_data]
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


def _compound(
    problem: Problem, outcome: Outcome, rows: Rows, data: dict[Variable, Variable]
) -> tuple[Callable[..., Variable], Callable[..., np.ndarray]]:
    """Mixtures, truncations and the like cannot be indexed by arm, so they become a CustomDist."""
    model, likelihood = problem.graph, problem.likelihood

    def logp(value: Variable, flat: Variable, blank: Variable) -> Variable:
        parts = {own: flat.ravel()[model.layout.slices[own.name]] for own in model.parameters}
        parameters = {
            v: pt.specify_shape(p.reshape(v.type.shape), v.type.shape) for v, p in parts.items()
        }
        given = data | {outcome.seen: value.astype("float64")}
        return _batched([likelihood.terms[outcome.name]], given, parameters)[0]

    def random(
        flat: np.ndarray, blank: np.ndarray, rng: np.random.Generator, size: Any
    ) -> np.ndarray:
        return likelihood.redraw(outcome.name, rng, flat.ravel(), rows)

    return logp, random
