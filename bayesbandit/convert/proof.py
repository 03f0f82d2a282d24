"""Check that a converted model gives its data the density that the original does."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.logprob import conditional_logp
from pymc.logprob.utils import local_remove_check_parameter
from pytensor.graph import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out

from bayesbandit.errors import ModelError
from bayesbandit.graph.reference import Reference
from bayesbandit.model.problem import Problem
from bayesbandit.model.reading.copying import evaluated
from bayesbandit.model.reading.probes import disagreement
from bayesbandit.model.reading.verification import LOG_DENSITY_ERROR
from bayesbandit.schema.rows import Rows

_DRAWS = 64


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
    draws = prior.draw_free(np.random.default_rng(0), _DRAWS)
    middle = np.median(draws, axis=0)
    free = np.vstack([draws[:2], middle + (draws[2] - middle) / 10, np.sin(draws[3]) / 10])
    return prior.parameters(free)


def _log_terms(model: pm.Model, latents: Sequence[str], names: Sequence[str]) -> Reference:
    """PyMC's log density of each named variable, as a function of the latent variables."""
    inputs = [pt.tensor(dtype="float64", shape=model[name].type.shape) for name in latents]
    stand_ins = {model[name]: model[name].type() for name in latents}
    values = stand_ins | {
        rv: pt.constant(evaluated(model.rvs_to_values[rv]))
        for rv in model.observed_RVs
        if rv.name in names
    }
    # PyMC scores the missing values of some distributions together with the rest.
    split = [rv.owner for rv in values if isinstance(rv.owner.op, PartialObservedRV)]
    for node in split:
        n_missing = evaluated(node.inputs[1]).sum()
        values[node.outputs[1]] = pt.constant(np.ones(n_missing, node.outputs[1].dtype))
    # Equal constants would stand for one another.
    known = {rv: rv.type() if rv not in stand_ins else value for rv, value in values.items()}
    logps = conditional_logp(known, warn_rvs=False)
    graphs = [
        logps[known[variable]]
        if variable in known
        else graph_replace(variable, known, strict=False)
        for variable in map(model.__getitem__, names)
    ]
    values |= {rv: given.astype(rv.dtype) for rv, given in zip(stand_ins, inputs, strict=True)}
    graphs = graph_replace(graphs, {known[rv]: v for rv, v in values.items()}, strict=False)
    # One invalid row would fail them all.
    graph = FunctionGraph(outputs=graphs, copy_inputs=False)
    in2out(local_remove_check_parameter).rewrite(graph)
    return Reference(inputs, graph.outputs)
