"""Prove that a row bears on just one element of a variable, its *cell*, and find which.

The cell is usually the arm. In ``p[segment, arm]`` it depends on the context too. Indexing is
pushed down through the elementwise operations until it reaches the variable, and the same indexing
of the variable's positions then gives the cell.
"""

from collections.abc import Callable
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.program import structure
from bayesbandit.graph.simplify import broadcast, simplify
from bayesbandit.inference.conjugate.recognition.known import NotConjugateError
from bayesbandit.inference.conjugate.recognition.observations import Observation
from bayesbandit.model.reading.model_graph import ModelGraph

_SELECTING = (Subtensor, AdvancedSubtensor, DimShuffle, Alloc, Reshape, SpecifyShape)


class Cells:
    """Plain graphs, rewritten with a scalar ``own[rv]`` in place of each variable's element.

    Attributes
    ----------
    place : Variable
        The element's position in the flattened variable, which is the same for all of them.
    """

    def __init__(self, model: ModelGraph, name: str, graphs: list[Variable]) -> None:
        self._model, self._name = model, name
        self._places: list[Variable] = []
        self.own = {rv: pt.dscalar(rv.name) for rv in model.latents}
        self.graphs = simplify([self._lifted(graph, lambda whole: whole) for graph in graphs])
        if not self._places:
            raise NotConjugateError(f"{name!r} does not depend on the other parameters")
        self.place, *others = simplify(self._places)
        if not all(map(self.is_at, others)):
            raise self._mixed()

    @classmethod
    def of(cls, model: ModelGraph, observation: Observation) -> Self:
        """Of the likelihood's parameters in one row."""
        graphs = [model.of_arm(graph) for graph in observation.parameters]
        return cls(model, observation.outcome.name, graphs)

    def is_at(self, place: Variable) -> bool:
        inputs = self._model.row_inputs
        return structure(inputs, [self.place]) == structure(inputs, simplify([place]))

    def _lifted(self, graph: Variable, select: Callable[[Variable], Variable]) -> Variable:
        """``select(graph)``, where ``select`` only moves elements about."""
        model, shape = self._model, static_shape(graph)
        if getattr(graph, "unique_value", None) is not None:
            return pt.constant(graph.unique_value, dtype=graph.dtype)
        if not depends_on([graph], model.parameters):
            return select(graph)
        if graph in model.parameters:
            self._places.append(select(positions_in(graph)))
            return self.own[model.latents[model.parameters.index(graph)]]
        op, (source, *others) = graph.owner.op, graph.owner.inputs
        if isinstance(op, Elemwise):

            def spread(part: Variable) -> Variable:
                return select(broadcast(part, shape))

            return op(*(self._lifted(part, spread) for part in graph.owner.inputs))
        if isinstance(op, _SELECTING) and not depends_on(others, model.parameters):
            return self._lifted(source, lambda whole: select(op(whole, *others)))
        raise self._mixed()

    def _mixed(self) -> NotConjugateError:
        return NotConjugateError(f"{self._name!r} of one arm depends on several parameters at once")


def positions_in(variable: Variable) -> Variable:
    shape = static_shape(variable)
    return pt.constant(np.arange(np.prod(shape), dtype="int64").reshape(shape))
