"""The non-centred form of a model that was written centred.

With little data, a centred hierarchy is a funnel: its spread can grow only if every arm moves with
it. In terms of (θ - location) / scale it is nearly Gaussian. With much data the reverse holds, so
the sampler moves in both.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.graph import Variable

from bayesbandit.graph.nodes import depends_on
from bayesbandit.graph.program import compile_batched
from bayesbandit.graph.pymc_internals import LKJCholeskyCovRV
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import parameters_of
from bayesbandit.model.prior import Prior
from bayesbandit.model.reading.model_graph import ModelGraph

# Their last two parameters are the location and scale of the unconstrained variable.
_LOCATION_SCALE = (pm.Normal, pm.LogNormal, pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic)


class _Change(NamedTuple):
    """One variable read both ways: as standard and then centred, and the reverse."""

    centred: Variable
    standard: Variable
    log_jacobian: Variable


class StandardisedPrior:
    """A ``Prior``'s graphs, with ``free`` standing for the standardised variables."""

    def __init__(self, model: ModelGraph, prior: Prior) -> None:
        self.layout, self.free = prior.layout, prior.free
        centred: dict[Variable, Variable] = {}
        standard, log_jacobians = dict(zip(prior.free, prior.free, strict=True)), []
        for free, parameters, change, _ in changes_of_variable(model, prior):
            [standard[free]] = simplify([change(free, *parameters).standard])
            forward = change(free, *simplify(parameters, centred))
            centred[free], log_jacobian = simplify([forward.centred, forward.log_jacobian])
            log_jacobians.append(log_jacobian)
        self.differs = bool(centred)
        if not self.differs:
            return
        reference, bridge = prior.terms
        self.terms = simplify(reference, centred) + log_jacobians, simplify(bridge, centred)
        graphs = simplify(list(prior.constrained.values()), centred)
        self.constrained = dict(zip(prior.constrained, graphs, strict=True))
        inputs = dict.fromkeys(prior.free, (None,))
        self._centre = compile_batched(inputs, [centred.get(free, free) for free in prior.free])
        self._standardise = compile_batched(inputs, list(standard.values()))

    def centre(self, points: np.ndarray) -> np.ndarray:
        return self.layout.join(self._centre(*self.layout.split(points)), points.shape[:1])

    def standardise(self, points: np.ndarray) -> np.ndarray:
        return self.layout.join(self._standardise(*self.layout.split(points)), points.shape[:1])


def changes_of_variable(
    model: ModelGraph, prior: Prior
) -> Iterator[tuple[Variable, list[Variable], Callable[..., _Change], bool]]:
    """Each input that may lie in a funnel, the change's parameters, the change, and whether it
    acts on each element alone."""
    for rv, free in zip(model.latents, prior.free, strict=True):
        parameters, change = _change_for(rv)
        parameters = simplify(model.plain(parameters), prior.constrained)
        has_funnel = change is _scale_rows or depends_on(parameters[-1:], prior.free)
        if has_funnel and prior.is_regular(rv):
            yield free, parameters, change, change is _shift_and_scale


def _change_for(rv: Variable) -> tuple[list[Variable], Callable[..., _Change]]:
    """The parameters that a change of variable needs, its scale last, and the change."""
    op = rv.owner.op
    if isinstance(op, _LOCATION_SCALE):
        return parameters_of(rv)[-2:], _shift_and_scale
    if isinstance(op, ZeroSumNormalRV):
        return [pt.zeros(()), parameters_of(rv)[0].ravel()[0]], _shift_and_scale
    if isinstance(op, pm.MvNormal):
        return parameters_of(rv), _correlate
    if isinstance(op, RandomWalkRV) and isinstance(rv.owner.inputs[1].owner.op, _LOCATION_SCALE):
        return [parameters_of(rv.owner.inputs[1])[-1].ravel()[0]], _scale_steps
    return [], _scale_rows if isinstance(op, LKJCholeskyCovRV) else _shift_and_scale


def _shift_and_scale(free: Variable, location: Variable, scale: Variable) -> _Change:
    log_jacobian = pt.log(scale) + np.zeros(free.type.shape)
    return _Change(location + scale * free, (free - location) / scale, log_jacobian)


def _correlate(free: Variable, mean: Variable, covariance: Variable) -> _Change:
    root = pt.linalg.cholesky(covariance)
    standard = pt.linalg.solve_triangular(root, free - mean, lower=True, b_ndim=1)
    log_jacobian = pt.log(pt.diagonal(root, axis1=-2, axis2=-1)) + np.zeros(free.type.shape)
    return _Change(mean + pt.matvec(root, free), standard, log_jacobian)


def _scale_steps(free: Variable, scale: Variable) -> _Change:
    is_step = np.arange(free.type.shape[-1]) > 0
    return _shift_and_scale(
        free, pt.switch(is_step, free[..., :1], 0.0), pt.switch(is_step, scale, 1.0)
    )


def _scale_rows(free: Variable) -> _Change:
    """In a packed Cholesky factor, a row's entries shrink with its diagonal, which is in logs."""
    rows, columns = np.tril_indices(int(np.sqrt(2 * free.type.shape[-1])))
    diagonal = free[..., np.flatnonzero(rows == columns)[rows]]
    return _shift_and_scale(free, pt.zeros(()), pt.exp(diagonal * (rows != columns)))
