"""The non-centred form of a model that was written centred.

With little data, a centred hierarchy is a funnel: its spread can grow only if every arm moves with
it. In terms of (θ - location) / scale it is nearly Gaussian. With much data the reverse holds, so
the sampler moves in both.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.graph import Variable

from bayesbandit.graph.nodes import depends_on
from bayesbandit.graph.program import BatchShape, Program, compile_batched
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


class MixedCoordinates:
    """Each coordinate is non-centred where a ``mask`` says so, and as the user wrote it elsewhere.

    The mask is an input of the graphs, so a sampler can change it without compiling again.

    Attributes
    ----------
    groups : ndarray
        Coordinates with the same number must switch together. Those with -1 have only one form.
    log_prior, constrained
        The prior's scalar log density and the parameters, given ``prior.free`` and ``masks``.
    """

    def __init__(self, model: ModelGraph, prior: Prior) -> None:
        self._layout, self._model = prior.layout, model
        self.masks = [free.type(f"{free.name}_mask") for free in prior.free]
        self.groups = np.full(prior.layout.size, -1)
        centred: dict[Variable, Variable] = {}
        mixed, terms = dict(zip(prior.free, prior.free, strict=True)), []
        for free, parameters, change, is_elementwise in changes_of_variable(model, prior):
            is_on = self.masks[prior.free.index(free)] > 0
            forward = change(free, *simplify(parameters, centred))
            mixed[free], centred[free], log_jacobian = simplify(
                [
                    pt.switch(is_on, change(free, *parameters).standard, free),
                    pt.switch(is_on, forward.centred, free),
                    pt.switch(is_on, forward.log_jacobian, 0.0),
                ]
            )
            terms.append(log_jacobian)
            where = prior.layout.slices[free.name]
            self.groups[where] = (
                np.arange(where.start, where.stop) if is_elementwise else where.start
            )
        terms += simplify([*prior.terms[0], *prior.terms[1]], centred)
        self.log_prior = sum(term.sum() for term in terms)
        graphs = simplify(list(prior.constrained.values()), centred)
        self.constrained = dict(zip(prior.constrained, graphs, strict=True))
        inputs: dict[Variable, BatchShape] = dict.fromkeys(prior.free, (None,))
        inputs |= dict.fromkeys(self.masks, ())
        self._graphs = inputs, [centred.get(free, free) for free in prior.free], [*mixed.values()]
        self._constrain = compile_batched(inputs, graphs)

    def parameters(self, points: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The model's parameters at points shaped (point, coordinate)."""
        parts = self._constrain(*self._layout.split(points), *self._layout.split(mask))
        return self._model.layout.join(parts, points.shape[:1])

    def values(self, point: np.ndarray, mask: np.ndarray, context: np.ndarray) -> np.ndarray:
        """The arms' values at one point, shaped (1, arm), in one pass: this runs every round."""
        split, contexts = self._layout.split, self._model.contexts.layout.split(context[0])
        [values] = self._values(*split(point), *split(mask), *contexts)
        return np.broadcast_to(values, (1, len(self._model.arms)))

    @cached_property
    def _values(self) -> Program:
        inputs: dict[Variable, BatchShape] = dict.fromkeys(
            [*self._graphs[0], *self._model.context_inputs], ()
        )
        return compile_batched(inputs, simplify([self._model.value], self.constrained))

    def converted(self, points: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """The same points under another mask."""
        inputs, *steps = self._graphs
        for graphs, mask in zip(steps, (old, new), strict=True):
            if mask.any():
                program, split = compile_batched(inputs, graphs), self._layout.split
                points = self._layout.join(program(*split(points), *split(mask)), points.shape[:1])
        return points
