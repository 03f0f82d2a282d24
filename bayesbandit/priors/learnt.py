"""Put what was learnt of a model's shared variables in the place of their prior.

The draws are summed up by one Normal variable, ``learnt``, in the coordinates that PyMC samples in.
A coordinate that is clearly not Normal, as the log of a scale seldom is, is bent: its normal score
z gains multiples of log Φ(z) and -log Φ(-z). They make its tails exponential, as a power law is on
a log scale, and keep the order of the draws.
"""

from collections.abc import Callable, Iterable
from itertools import count, product
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import fgraph_from_model, model_deterministic, model_from_fgraph
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from scipy import optimize, special, stats

from bayesbandit.graph.nodes import depends_on
from bayesbandit.graph.program import compile_batched
from bayesbandit.model.problem import Problem
from bayesbandit.model.reading.copying import copying, without_initial_values
from bayesbandit.schema.fields import Layout

# A few hundred effective draws of a Normal variable seldom show more skew than this, or more than
# twice as much kurtosis.
_CLEAR_SKEW = 0.4


class BentNormal(NamedTuple):
    """A Normal distribution. ``bends`` has the coefficients of ``_basis`` for some coordinates."""

    mean: np.ndarray
    covariance: np.ndarray
    bends: dict[int, np.ndarray]


def _basis(score: Any, log_cdf: Callable[[Any], Any]) -> list[Any]:
    return [score**0, score, log_cdf(score), -log_cdf(-score)]


def summarise(draws: np.ndarray) -> BentNormal:
    """Of draws shaped (draw, coordinate)."""
    straight, bends = draws.copy(), {}
    oddity = np.maximum(abs(stats.skew(draws)), stats.kurtosis(draws) / 2)
    for i in np.flatnonzero(oddity > _CLEAR_SKEW).tolist():
        score = special.ndtri((stats.rankdata(draws[:, i]) - 0.5) / len(draws))
        basis = np.column_stack(_basis(score, special.log_ndtr))
        bends[i] = optimize.lsq_linear(basis, draws[:, i], ([-np.inf, 0, 0, 0], np.inf)).x
        straight[:, i] = draws[:, i].mean() + draws[:, i].std() * score
    return BentNormal(straight.mean(axis=0), np.atleast_2d(np.cov(straight.T)), bends)


def constrained(problem: Problem, shared: Layout, draws: np.ndarray) -> dict[str, np.ndarray]:
    """The shared variables themselves, from unconstrained draws shaped (draw, coordinate)."""
    free = {v.name: v for v in problem.prior.free}
    graphs = {v.name: graph for v, graph in problem.prior.constrained.items()}
    inputs = {free[name]: (None,) for name in shared.shapes}
    program = compile_batched(inputs, [graphs[name] for name in shared.shapes])
    return dict(zip(shared.shapes, program(*shared.split(draws)), strict=True))


def with_fixed(model: pm.Model, values: dict[str, np.ndarray]) -> pm.Model:
    """A copy in which these variables are constants.

    ``pm.do`` would make them ``pm.Data``, which a bandit would take for contexts.
    """
    with copying():
        copy = _without_evidence(model, values)
        graph, copies = fgraph_from_model(copy)
        for name, value in values.items():
            old = copies[copy[name]]
            fixed = old.type.filter_variable(pt.constant(value, dtype=old.dtype)).copy()
            graph.replace(old, model_deterministic(fixed, name, *old.owner.op.dims))
        return model_from_fgraph(graph, mutate_fgraph=True)


def with_prior(model: pm.Model, shared: Layout, summary: BentNormal) -> pm.Model:
    """A copy in which the shared variables are worked out from ``learnt``."""
    with copying(), _without_evidence(model, shared.shapes) as copy:
        taken = {*copy.named_vars, *copy.coords}
        names = (f"learnt_{i}".removesuffix("_1") for i in count(1))
        name = next(n for n in names if taken.isdisjoint([n, f"{n}_element"]))
        mean, covariance, bends = summary
        scale = np.sqrt(covariance.diagonal())
        if shared.size == 1:
            learnt = pm.Normal(name, mean[0], scale[0])[None]
        else:
            copy.add_coord(f"{name}_element", _labels(copy, shared))
            learnt = pm.MvNormal(name, mean, covariance, dims=f"{name}_element")
        graphs: dict[Variable, Variable] = {}
        for rv in (rv for rv in copy.free_RVs if rv.name in shared.shapes):
            where, shape = shared.slices[rv.name], shared.shapes[rv.name]
            free = learnt[where if shape else where.start]
            if bent := [i for i in bends if where.start <= i < where.stop]:
                terms = _basis((learnt[bent] - mean[bent]) / scale[bent], _log_cdf)
                curved = sum(map(mul, terms, np.array([bends[i] for i in bent]).T))
                free = learnt[bent].set(curved)[where if shape else where.start]
            free = free.reshape(shape) if len(shape) > 1 else free
            if (transform := copy.rvs_to_transforms[rv]) is not None:
                free = transform.backward(free, *rv.owner.inputs)
                [free] = graph_replace([free], graphs, strict=False) if graphs else [free]
            graphs[rv] = pt.specify_shape(free, rv.type.shape).astype(rv.dtype)
    with copying():
        return pm.do(copy, graphs)


def _log_cdf(score: Variable) -> Variable:
    return pm.logcdf(pm.Normal.dist(), score)


def _without_evidence(model: pm.Model, shared: Iterable[str]) -> pm.Model:
    """A copy without the Potentials and data on these variables, which their posterior holds."""
    graph, copies = fgraph_from_model(without_initial_values(model))
    for term in (*model.potentials, *model.observed_RVs):
        if depends_on([term], [model[name] for name in shared]):
            graph.remove_output(graph.outputs.index(copies[term]))
    return model_from_fgraph(graph, mutate_fgraph=True)


def _labels(model: pm.Model, shared: Layout) -> list[str]:
    labels = []
    for name, shape in shared.shapes.items():
        coords = [model.coords.get(dim) or () for dim in model.named_vars_to_dims.get(name, ())]
        fits = tuple(map(len, coords)) == shape
        value = model.rvs_to_values[model[name]].name
        for index in product(*(coords if fits else map(range, shape))):
            labels.append(f"{value}[{', '.join(map(str, index))}]" if index else value)
    return labels
