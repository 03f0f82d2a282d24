"""The non-centred form of a model that was written centred.

With little data, a centred hierarchy is a funnel: its spread can grow only if every arm moves with
it. In terms of (θ - location) / scale it is nearly Gaussian. With much data the reverse holds, so
the sampler moves in both.
"""

from collections.abc import Callable, Iterable, Sequence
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
from bayesbandit.model.distributions.families import LOCATION_SCALE, parameters_of
from bayesbandit.model.prior import Prior
from bayesbandit.model.reading.model_graph import ModelGraph

RESOLUTION = 1e-13  # A deviation of this share of a number still has three digits beside it.


class _Change(NamedTuple):
    """One variable read both ways: as standard and then centred, and the reverse."""

    centred: Variable
    standard: Variable
    log_jacobian: Variable


class StandardisedPrior:
    """A ``Prior``'s graphs, with ``free`` standing for the standardised variables.

    With ``masks``, an input beside each of ``free``, only where those are positive. Its methods
    then take their values too, as one flat vector.

    Attributes
    ----------
    changed : dict
        For each input that has two forms, whether its elements can change form one by one. The
        first of ``terms`` ends with a log Jacobian for each.
    """

    def __init__(self, model: ModelGraph, prior: Prior, masks: Sequence[Variable] = ()) -> None:
        self._model, self._prior, self.masks = model, prior, masks
        self.layout, self.free = prior.layout, prior.free
        self.changed: dict[Variable, bool] = {}
        centred: dict[Variable, Variable] = {}
        standard, self._log_jacobians = dict(zip(prior.free, prior.free, strict=True)), []
        for rv, free in zip(model.latents, prior.free, strict=True):
            parameters, change = _change_for(rv)
            parameters = simplify(model.plain(parameters), prior.constrained)
            has_funnel = change is _scale_rows or depends_on(parameters[-1:], prior.free)
            if has_funnel and prior.is_regular(rv):
                is_on = masks[prior.free.index(free)] > 0 if masks else np.array(True)
                forward = change(free, *simplify(parameters, centred))
                standard[free], centred[free], log_jacobian = simplify(
                    [
                        pt.switch(is_on, change(free, *parameters).standard, free),
                        pt.switch(is_on, forward.centred, free),
                        pt.switch(is_on, forward.log_jacobian, 0.0),
                    ]
                )
                self._log_jacobians.append(log_jacobian)
                self.changed[free] = change is _shift_and_scale
        self._centred, self._standard = centred, list(standard.values())

    @cached_property
    def terms(self) -> tuple[list[Variable], list[Variable]]:
        reference, bridge = (simplify(part, self._centred) for part in self._prior.terms)
        return reference + self._log_jacobians, bridge

    @cached_property
    def constrained(self) -> dict[Variable, Variable]:
        graphs = self._prior.constrained
        return dict(zip(graphs, simplify(list(graphs.values()), self._centred), strict=True))

    def centre(self, points: np.ndarray, *mask: np.ndarray) -> np.ndarray:
        return self.layout.join(self._centre(*self._split(points, *mask)), points.shape[:1])

    def standardise(self, points: np.ndarray, *mask: np.ndarray) -> np.ndarray:
        return self.layout.join(self._standardise(*self._split(points, *mask)), points.shape[:1])

    def probed(self, *mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prior's probes in these coordinates, and what the change adds to the log density."""
        points = self.standardise(self._prior.probed, *mask)
        values = self._split(points, *(np.tile(own, (len(points), 1)) for own in mask))
        given = dict(zip([*self.free, *self.masks], values, strict=True))
        total = sum((term.sum() for term in self._log_jacobians), pt.zeros(()))
        return points, self._model.probes.evaluate(total, given)

    def _split(self, *flat: np.ndarray) -> list[np.ndarray]:
        return [part for array in flat for part in self.layout.split(array)]

    def _compile(self, graphs: Iterable[Variable]) -> Program:
        inputs: dict[Variable, BatchShape] = dict.fromkeys(self.free, (None,))
        return compile_batched(inputs | dict.fromkeys(self.masks, ()), list(graphs))

    @cached_property
    def _centre(self) -> Program:
        return self._compile(self._centred.get(free, free) for free in self.free)

    @cached_property
    def _standardise(self) -> Program:
        return self._compile(self._standard)


def _change_for(rv: Variable) -> tuple[list[Variable], Callable[..., _Change]]:
    """The parameters that a change of variable needs, its scale last, and the change."""
    op = rv.owner.op
    if isinstance(op, LOCATION_SCALE):
        return parameters_of(rv)[-2:], _shift_and_scale
    if isinstance(op, ZeroSumNormalRV):
        return [pt.zeros(()), parameters_of(rv)[0].ravel()[0]], _shift_and_scale
    if isinstance(op, pm.MvNormal):
        return parameters_of(rv), _correlate
    if isinstance(op, RandomWalkRV) and isinstance(rv.owner.inputs[1].owner.op, LOCATION_SCALE):
        return [parameters_of(rv.owner.inputs[1])[-1].ravel()[0]], _scale_steps
    return [], _scale_rows if isinstance(op, LKJCholeskyCovRV) else _shift_and_scale


def _shift_and_scale(free: Variable, location: Variable, scale: Variable) -> _Change:
    log_jacobian = _log_scale(scale, location) + np.zeros(free.type.shape)
    return _Change(location + scale * free, (free - location) / scale, log_jacobian)


def _log_scale(scale: Variable, location: Variable) -> Variable:
    """With a wall where rounding would erase the variable, and leave a high, false plateau."""
    return pt.log(scale) + pt.switch(scale > RESOLUTION * pt.abs(location), 0.0, -np.inf)


def _correlate(free: Variable, mean: Variable, covariance: Variable) -> _Change:
    root = pt.linalg.cholesky(covariance)
    standard = pt.linalg.solve_triangular(root, free - mean, lower=True, b_ndim=1)
    log_jacobian = _log_scale(pt.diagonal(root, axis1=-2, axis2=-1), mean) + np.zeros(
        free.type.shape
    )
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


class MixedCoordinates(StandardisedPrior):
    """Each coordinate is non-centred where a ``mask`` says so, and as the user wrote it elsewhere.

    The mask is an input of the graphs, so a sampler can change it without compiling again.

    Attributes
    ----------
    groups : ndarray
        Coordinates with the same number must switch together. Those with -1 have only one form.
    """

    def __init__(self, model: ModelGraph, prior: Prior) -> None:
        super().__init__(model, prior, [free.type(f"{free.name}_mask") for free in prior.free])
        self.groups = np.full(prior.layout.size, -1)
        for free, is_elementwise in self.changed.items():
            where = prior.layout.slices[free.name]
            self.groups[where] = np.r_[where] if is_elementwise else where.start
        self._constrain = self._compile(self.constrained.values())

    def parameters(self, points: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The model's parameters at points shaped (point, coordinate)."""
        parts = self._constrain(*self._split(points, mask))
        return self._model.layout.join(parts, points.shape[:1])

    def values(self, point: np.ndarray, mask: np.ndarray, context: np.ndarray) -> np.ndarray:
        """The arms' values at one point, shaped (1, arm), in one pass: this runs every round."""
        contexts = self._model.contexts.layout.split(context[0])
        [values] = self._values(*self._split(point, mask), *contexts)
        return np.broadcast_to(values, (1, len(self._model.arms)))

    @cached_property
    def _values(self) -> Program:
        inputs = dict.fromkeys([*self.free, *self.masks, *self._model.context_inputs], ())
        return compile_batched(inputs, simplify([self._model.value], self.constrained))

    def converted(self, points: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """The same points under another mask."""
        points = self.centre(points, old) if old.any() else points
        return self.standardise(points, new) if new.any() else points
