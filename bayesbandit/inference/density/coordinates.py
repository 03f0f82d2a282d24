"""Coordinates that are centred where the data are strong, and non-centred where they are weak."""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesbandit.graph.program import BatchShape, Program, compile_batched
from bayesbandit.graph.simplify import simplify
from bayesbandit.inference.density.standardised import changes_of_variable
from bayesbandit.model.prior import Prior
from bayesbandit.model.reading.model_graph import ModelGraph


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
