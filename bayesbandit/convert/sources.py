"""Convert a model of any kind that has data, and prove that its density is unchanged."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.logprob import conditional_logp
from pymc.logprob.utils import local_remove_check_parameter
from pytensor.graph import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out

from bayesbandit.convert.formulas import refuse_fractions, with_data
from bayesbandit.convert.ordinary import OneRound
from bayesbandit.convert.worth import checked_worth
from bayesbandit.errors import DataError, ModelError
from bayesbandit.graph.nodes import Reference
from bayesbandit.model.problem import Problem, read_model
from bayesbandit.model.reading.copying import evaluated
from bayesbandit.model.reading.dims import lowered
from bayesbandit.model.reading.fields import Origin, unwrapped
from bayesbandit.model.reading.probes import LOG_DENSITY_ERROR, disagreement
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.schema.fields import RESERVED
from bayesbandit.schema.labels import listing
from bayesbandit.schema.rows import Rows

_PILOT_DRAWS = 64


class Converted(NamedTuple):
    """A model of one round, its reading, and the rounds that the source had seen."""

    model: pm.Model
    problem: Problem
    rows: Rows


def is_bambi(model: object) -> bool:
    return "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)


def convert(source: Any, arm: str, expected_reward: Any = None) -> Converted:
    if not isinstance(arm, str):
        raise TypeError(
            f"arm must be the name of the data that holds each row's arm, not {arm!r:.80}."
        )
    worth = checked_worth(expected_reward)
    with working_on("The model"):
        if is_bambi(source):
            ordinary, origin, names = with_data(source, arm, worth is not None)
            original, index = source.backend.model, f"{arm}_index"
        else:
            original = ordinary = lowered(source)
            index, origin, names = arm, Origin(), {}
            for rv in ordinary.observed_RVs:
                refuse_fractions(rv.name, rv, evaluated(unwrapped(ordinary.rvs_to_values[rv])))
        levels = next((given.labels for given in origin.levels.values()), None)
        found = OneRound(ordinary, index, worth, levels)
    if taken := [name for name in found.contexts if name.removesuffix("_") in RESERVED]:
        raise ModelError(
            f"A context cannot be named {taken[0].removesuffix('_')!r}, which is a column of every "
            "history. Rename it."
        )
    settings = {"arm": arm, "expected_reward": worth, "levels": [*map(str, levels or ())]}
    found.model.converted_from = replace(origin, settings=settings)
    problem = read_model(found.model, found.contexts, outcomes=found.outcomes)

    shape = found.arms.shape
    rows = Rows(
        found.arms,
        problem.outcomes.layout.join(found.outcomes.values(), shape),
        problem.contexts.layout.join(found.contexts.values(), shape),
        np.ones(shape),
    )
    is_seen = ~np.isnan(rows.outcomes).all(axis=1)
    rows = rows[is_seen]
    try:
        problem.contexts.check(rows.contexts)
        problem.outcomes.check(rows)
    except DataError as error:
        raise DataError(error.problem, int(np.flatnonzero(is_seen)[error.row or 0])) from None
    position = is_seen.cumsum() - 1
    places = {k: (names.get(name, name), position[at]) for k, (name, at) in found.places.items()}
    parts = {own: names.get(name, name) for own, name in found.parts.items()}
    with working_on("The model"):
        prove(original, problem, rows, places, parts)
    return Converted(found.model, problem, rows)


def converted_like(model: object, settings: Mapping[str, Any]) -> Problem | None:
    """With the settings of an earlier conversion. None for a model that needs none."""
    is_observed = (
        isinstance(model, pm.Model)
        and model.observed_RVs
        and settings.get("arm") in model.named_vars
    )
    if not (settings and (is_bambi(model) or is_observed)):
        return None
    problem = convert(model, settings["arm"], settings["expected_reward"]).problem
    if (levels := problem.origin.settings["levels"]) != settings["levels"]:
        raise DataError(
            f"The response has the levels {listing(settings['levels']) or 'of a number'} in the "
            f"history, but {listing(levels) or 'of a number'} in the model. Give it the same ones."
        )
    return problem


def prove(
    source: pm.Model,
    problem: Problem,
    rows: Rows,
    places: Mapping[str, tuple[str, np.ndarray]],
    parts: Mapping[str, str],
) -> None:
    """Compare each row's likelihood, and each term of the prior, at several points.

    ``places`` and ``parts`` say what these are called in the source, as in ``OneRound``.
    """
    points, rng = _points(problem), np.random.default_rng(0)
    latents = list(problem.layout.shapes)
    outcomes = [name for name, _ in places.values()]
    theirs = _log_terms(source, [parts[name] for name in latents], [*parts.values(), *outcomes])
    prior = _log_terms(problem.graph.source, latents, list(parts))
    likelihood = problem.likelihood.by_outcome(points, rows) if len(rows) else {}
    unproven = {name for name, (_, covered) in places.items() if len(covered)}
    for point, parameters in enumerate(points):
        values = problem.layout.split(parameters)
        ours = prior(rng, *values)
        ours += [likelihood[name][point, at] if len(at) else [] for name, (_, at) in places.items()]
        plain, jittered = theirs(rng, *values), partial(theirs, rng, *values, jitter=True)
        for position, (name, own) in enumerate(zip([*parts, *places], ours, strict=True)):
            other = partial(_comparable, own, position, plain, jittered)
            unproven -= set() if np.isnan(other(False)).all() else {name}
            if case := disagreement(own, other, LOG_DENSITY_ERROR, "the original"):
                raise ModelError(
                    f"The model cannot be converted: taken a row at a time, {name!r} has a log "
                    f"density of {case}. Work out beforehand whatever a row takes from other "
                    "rows, and give it as data."
                )
    if unproven:
        raise ModelError(
            f"The data of {unproven.pop()!r} are impossible at every point that was tried. Check "
            "that its parameters are valid under the prior; model.debug() helps."
        )


def _comparable(
    own: Any, position: int, plain: list[Any], jittered: Callable[[], list[Any]], jitter: bool
) -> np.ndarray:
    """A term of the original, or NaN where either is not finite. A vector's elements add up."""
    term = (jittered() if jitter else plain)[position]
    term = np.sum(term, axis=tuple(range(np.ndim(own), np.ndim(term))))
    return np.where(np.isfinite(own) & np.isfinite(term), term, np.nan)


def _points(problem: Problem) -> np.ndarray:
    """From the prior, from near its middle and from near zero, where little overflows."""
    prior = problem.prior
    draws = prior.draw_free(np.random.default_rng(0), _PILOT_DRAWS)
    middle = np.median(draws, axis=0)
    free = np.vstack([draws[:2], middle + (draws[2] - middle) / 10, np.sin(draws[3]) / 10])
    return prior.parameters(free)


def _log_terms(model: pm.Model, latents: Sequence[str], names: Sequence[str]) -> Reference:
    """PyMC's log density of each named variable, as a function of the latent variables."""
    inputs = [pt.tensor(dtype="float64", shape=model[name].type.shape) for name in latents]
    values = {
        rv: pt.constant(evaluated(model.rvs_to_values[rv]))
        for rv in model.observed_RVs
        if rv.name in names
    }
    # PyMC scores the missing values of some distributions together with the rest.
    for node in [rv.owner for rv in values if isinstance(rv.owner.op, PartialObservedRV)]:
        n_missing = evaluated(node.inputs[1]).sum()
        values[node.outputs[1]] = pt.constant(np.ones(n_missing, node.outputs[1].dtype))
    values |= {model[n]: v.astype(model[n].dtype) for n, v in zip(latents, inputs, strict=True)}
    # Equal constants would stand for one another.
    known = {rv: rv.type() for rv in values}
    logps = conditional_logp(known, warn_rvs=False)
    graphs = [
        logps[known[variable]]
        if variable in known
        else graph_replace(variable, known, strict=False)
        for variable in map(model.__getitem__, names)
    ]
    graphs = graph_replace(graphs, {known[rv]: v for rv, v in values.items()}, strict=False)
    # One invalid row would fail them all.
    graph = FunctionGraph(outputs=graphs, copy_inputs=False)
    in2out(local_remove_check_parameter).rewrite(graph)
    return Reference(inputs, graph.outputs)
