"""How a row reaches a conjugate posterior: in which cell, as what number and with what weight."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.elemwise import Elemwise

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.graph.nodes import SELECTING, depends_on, positions_in, static_shape
from bayesbandit.graph.program import compile_batched, structure
from bayesbandit.graph.simplify import broadcast, simplify
from bayesbandit.inference.conjugate.recognition.observations import (
    NotConjugateError,
    Observation,
    confirm,
)
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.probes import Points
from bayesbandit.schema.fields import Layout
from bayesbandit.schema.rows import Rows

type Entries = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""What a family absorbs: cells, values, weights and known numbers, by (replication, entry)."""


class Known:
    """The numbers that depend on a row alone, evaluated side by side along a last axis.

    The first is a scale of some kind: never negative, and for a Normal never zero. Each graph
    begins with the outcome's shape, and gives a row of numbers for each element of that.
    """

    def __init__(self, model: ModelGraph, found: Observation, graphs: Sequence[Variable]) -> None:
        graphs, shape = simplify([graph.astype("float64") for graph in graphs]), found.outcome.shape
        self._model, self._shape, self.is_positive = model, shape, found.family == "Normal"
        self.layout = Layout({str(i): static_shape(g)[len(shape) :] for i, g in enumerate(graphs)})
        self._program = compile_batched(dict.fromkeys(model.row_inputs, (None, None)), graphs)
        self._table: np.ndarray | None = None
        if not depends_on(graphs, model.row_inputs[1:]):
            self._table = self.for_arms(np.zeros((1, model.contexts.layout.size)))[None]
            if not _are_valid(self._table, self.is_positive):
                raise NotConjugateError("the model has an invalid parameter")

    @property
    def fixed(self) -> np.ndarray:
        """Shaped (arm, number), for graphs that use no context."""
        assert self._table is not None
        return self._table[0, 0]

    def for_rows(self, rows: Rows) -> np.ndarray:
        """Shaped (replication, row, arm, number), with length 1 where it does not vary."""
        if self._table is not None:
            return self._table
        return self.checked(self.unchecked(rows)[:, :, None])

    def checked(self, numbers: np.ndarray) -> np.ndarray:
        if not _are_valid(numbers, self.is_positive):
            raise DataError(
                "The likelihood has an invalid parameter for this arm and context, such as a "
                "negative scale. Check the context."
            )
        return numbers

    def for_arms(self, contexts: np.ndarray, outcomes: np.ndarray | None = None) -> np.ndarray:
        """Shaped (context, arm, number). ``outcomes`` is shaped (context, arm, flat)."""
        if self._table is not None:
            return self._table[0]
        shape = len(contexts), len(self._model.arms)
        arms = np.arange(shape[1])[None].repeat(shape[0], axis=0)
        if outcomes is None:
            outcomes = np.ones((*shape, self._model.outcome_layout.size))
        return self.unchecked(Rows(arms, outcomes, contexts[:, None].repeat(shape[1], 1), arms))

    def unchecked(self, rows: Rows) -> np.ndarray:
        """Shaped (replication, row and element, number)."""
        parts = self._program(*self._model.row_columns(rows))
        numbers = self.layout.join(parts, rows.arm.shape + self._shape)
        return numbers.reshape(len(numbers), -1, self.layout.size) if self._shape else numbers


@kernel()
def _are_valid(numbers: np.ndarray, is_positive: bool) -> bool:
    least = numbers[..., 0].min()
    return bool(np.isfinite(numbers.sum()) and (least > 0 or (least == 0 and not is_positive)))


class Feed:
    """An observation in the terms of its family: each element of it is an entry in some ``cell``.

    Parameters
    ----------
    numbers : list of Variable
        What the family needs to know, as ``Known`` takes it.
    is_by_arm : bool
        Whether the cells are the arms.

    Attributes
    ----------
    is_direct : bool
        Whether an engine can read rows just as they are. If not, ``known`` ends with each entry's
        cell, value and weight.
    size : int
        How many numbers a row becomes.
    """

    def __init__(
        self,
        model: ModelGraph,
        observation: Observation,
        numbers: list[Variable],
        cell: Variable,
        is_by_arm: bool,
    ) -> None:
        self._model, self.observation, self._shape = model, observation, observation.outcome.shape
        self.is_direct = observation.is_outcome and is_by_arm
        graphs = numbers if self.is_direct else self._with_entry(numbers, cell)
        self.known = Known(model, observation, graphs)
        self.size = self.known.layout.size * prod(self._shape)

    def _with_entry(self, numbers: list[Variable], cell: Variable) -> list[Variable]:
        found, outcome = self.observation, self.observation.outcome
        given = {
            o.seen: pt.switch(pt.isnan(o.seen), o.harmless, o.seen)
            for o in [outcome, *outcome.needs]
            if o.may_be_missing
        }
        *numbers, cell, value, weight = simplify([*numbers, cell, found.value, found.weight], given)
        weight = weight * ~pt.isnan(outcome.seen) if outcome.may_be_missing else weight
        return [*numbers, *(broadcast(graph, self._shape) for graph in (cell, value, weight))]

    def entries(self, rows: Rows) -> Entries:
        if self.is_direct:
            return rows.arm, rows.outcomes, rows.weight, self.known.for_rows(rows)
        table = self.known.unchecked(rows)
        weight = rows.weight.repeat(prod(self._shape), axis=1) if self._shape else rows.weight
        weight = weight * table[..., -1]
        if not _are_valid(table := table[:, :, None], self.known.is_positive):
            # An entry that does not count may have had the log of zero taken, for one.
            is_idle = ~(weight > 0)
            table[is_idle], weight[is_idle] = 1.0, 0.0
            table[is_idle, :, -3] = 0.0
            self.known.checked(table)
        cells, values = table[:, :, 0, -3].astype(np.int64), table[..., -2].copy()
        return cells, values, weight, table[..., :-3].copy()

    def for_arms(
        self, contexts: np.ndarray, outcomes: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The numbers and the cells, shaped (context, arm, *shape, ...)."""
        table, n_arms = self.known.for_arms(contexts, outcomes), len(self._model.arms)
        if self.is_direct:
            return table, np.arange(n_arms)[None]
        table = table.reshape(len(table), n_arms, *self._shape, -1)
        return table[..., :-3], table[..., -3].astype(np.int64)

    @np.errstate(all="ignore")
    def confirm(
        self, claim: Callable[..., list[Any]], by_cell: np.ndarray, given: Points | None = None
    ) -> None:
        """Decline unless PyMC's likelihood has the parameters that the family takes it to have.

        ``claim`` gives those from an entry's numbers and from what its cell holds, which
        ``by_cell`` has for each (probe, cell). A lone cell is every entry's.
        """
        model, found = self._model, self.observation
        outcomes, given = model.probes.outcomes.copy(), dict(given or {})
        for gate in found.gates:
            outcomes[..., model.outcome_layout.slices[gate.name]] = 1.0
            given[gate.rv] = np.ones(outcomes.shape[:2])
        numbers, cells = self.for_arms(model.probes.contexts, outcomes)
        points = np.arange(len(by_cell)).reshape(-1, *[1] * (cells.ndim - 1))
        claimed = claim(numbers, by_cell[points, cells.clip(max=by_cell.shape[1] - 1)])
        confirm(model, found.outcome.name, found.written, claimed, given)


class OneCell:
    """Plain graphs, rewritten with a scalar ``own[rv]`` in place of each variable's element.

    This proves that a row bears on just one element, its *cell*. That is usually the arm, and in
    ``p[segment, arm]`` it depends on the context too. Indexing is pushed down through elementwise
    operations to the variable, and the same indexing of its positions then gives the cell.

    Attributes
    ----------
    place : Variable
        The element's position in the flattened variable, which is the same for all of them. If
        there is no such element, the model is declined with ``problem``.
    """

    def __init__(self, model: ModelGraph, graphs: list[Variable], problem: str) -> None:
        self._model, self._problem = model, problem
        self._places: list[Variable] = []
        self.own = {rv: pt.dscalar(rv.name) for rv in model.latents}
        self.graphs = simplify([self._lifted(graph, lambda whole: whole) for graph in graphs])
        if not self._places:
            raise NotConjugateError(problem)
        self.place, *others = simplify(self._places)
        if not all(map(self.is_at, others)):
            raise NotConjugateError(problem)

    @classmethod
    def of(cls, model: ModelGraph, observation: Observation) -> Self:
        """Of the likelihood's parameters in one row."""
        problem = f"{observation.outcome.name!r} of one arm depends on several parameters at once"
        return cls(model, [model.of_arm(graph) for graph in observation.parameters], problem)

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
        if isinstance(op, SELECTING) and not depends_on(others, model.parameters):
            return self._lifted(source, lambda whole: select(op(whole, *others)))
        raise NotConjugateError(self._problem)
