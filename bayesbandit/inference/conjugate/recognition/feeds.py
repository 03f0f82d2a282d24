"""How a row reaches a conjugate posterior: in which cell, as what number and with what weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.elemwise import Elemwise

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.graph.nodes import SELECTING, depends_on, positions_in, static_shape
from bayesbandit.graph.program import compile_batched, structure
from bayesbandit.graph.simplify import broadcast, simplify
from bayesbandit.inference.conjugate.recognition.observations import NotConjugateError, Observation
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.schema.fields import Layout
from bayesbandit.schema.rows import Rows


class Known:
    """The numbers that depend on a row alone, evaluated side by side along a last axis.

    The first is a scale of some kind: never negative, and with ``positive`` never zero. Graphs that
    begin with a ``shape`` give a row of numbers for each element of it, one after the other.
    """

    def __init__(
        self,
        model: ModelGraph,
        graphs: Sequence[Variable],
        positive: bool = False,
        shape: tuple[int, ...] = (),
    ) -> None:
        graphs = simplify([graph.astype("float64") for graph in graphs])
        self._model, self._positive, self._shape = model, positive, shape
        self._layout = Layout({str(i): static_shape(g)[len(shape) :] for i, g in enumerate(graphs)})
        self.size = self._layout.size
        self.uses_outcomes = depends_on(graphs, [outcome.seen for outcome in model.outcomes])
        inputs = model.row_inputs if self.uses_outcomes else [model.arm, *model.context_inputs]
        self._program = compile_batched(dict.fromkeys(inputs, (None, None)), graphs)
        self._table: np.ndarray | None = None
        if not depends_on(graphs, inputs[1:]):
            self._table = self.for_arms(np.zeros((1, model.contexts.layout.size)))[None]
            if not _are_valid(self._table, positive):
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
        if not self.are_valid(numbers):
            raise DataError(
                "The likelihood has an invalid parameter for this arm and context, such as a "
                "negative scale. Check the context."
            )
        return numbers

    def are_valid(self, numbers: np.ndarray) -> bool:
        return _are_valid(numbers, self._positive)

    def for_arms(self, contexts: np.ndarray, outcomes: np.ndarray | None = None) -> np.ndarray:
        """Shaped (context, arm, number). ``outcomes`` is shaped (context, arm, flat)."""
        if self._table is not None:
            return self._table[0]
        shape = len(contexts), len(self._model.arms)
        arms = np.arange(shape[1])[None].repeat(shape[0], axis=0)
        contexts = contexts[:, None].repeat(shape[1], axis=1)
        if outcomes is None:
            outcomes = np.ones((*shape, self._model.outcome_layout.size * self.uses_outcomes))
        return self.unchecked(Rows(arms, outcomes, contexts, arms))

    def unchecked(self, rows: Rows) -> np.ndarray:
        """Shaped (replication, row and element, number)."""
        if self.uses_outcomes:
            parts = self._program(*self._model.row_columns(rows))
        else:
            parts = self._program(rows.arm, *self._model.contexts.layout.split(rows.contexts))
        numbers = self._layout.join(parts, rows.arm.shape + self._shape)
        return numbers.reshape(len(numbers), -1, self.size) if self._shape else numbers


@kernel()
def _are_valid(numbers: np.ndarray, positive: bool) -> bool:
    least = numbers[..., 0].min()
    return bool(np.isfinite(numbers.sum()) and (least > 0 or (least == 0 and not positive)))


class Entries(NamedTuple):
    """What a conjugate engine absorbs, shaped (replication, entry, ...) as rows are."""

    cell: np.ndarray
    outcomes: np.ndarray
    weight: np.ndarray
    known: np.ndarray


@dataclass(frozen=True)
class Feed:
    """An observation in the terms of its family. Graphs are of one row.

    Attributes
    ----------
    numbers : list of Variable
        What the family needs to know, as ``Known`` takes it. Each begins with ``shape``.
    cell, value, weight : Variable
        These broadcast to ``shape``, and each element is an entry.
    is_by_arm : bool
        Whether the cells are the arms.
    """

    model: ModelGraph
    observation: Observation
    numbers: list[Variable]
    cell: Variable
    value: Variable
    weight: Variable
    is_by_arm: bool
    positive: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.observation.outcome.shape

    @cached_property
    def known(self) -> Known:
        """The numbers alone, which is all that an engine needs where ``is_direct``."""
        return Known(self.model, self.numbers, self.positive, self.shape)

    @property
    def is_direct(self) -> bool:
        """Whether an engine can read rows just as they are."""
        return self.model.has_scalar_outcome and self.observation.is_outcome and self.is_by_arm

    @cached_property
    def _whole(self) -> Known:
        outcome, weight = self.observation.outcome, self.weight
        given = {
            o.seen: pt.switch(pt.isnan(o.seen), o.harmless, o.seen)
            for o in [outcome, *outcome.needs]
            if o.may_be_missing
        }
        *graphs, weight = simplify([*self.numbers, self.cell, self.value, weight], given)
        graphs.append(weight * ~pt.isnan(outcome.seen) if outcome.may_be_missing else weight)
        graphs[-3:] = (broadcast(graph, self.shape) for graph in graphs[-3:])
        return Known(self.model, graphs, self.positive, self.shape)

    @property
    def size(self) -> int:
        """How many numbers a row becomes."""
        return self.known.size if self.is_direct else self._whole.size * prod(self.shape)

    def entries(self, rows: Rows) -> Entries:
        if self.is_direct:
            return Entries(rows.arm, rows.outcomes, rows.weight, self.known.for_rows(rows))
        table = self._whole.unchecked(rows)
        weight = rows.weight.repeat(prod(self.shape), axis=1) if self.shape else rows.weight
        weight = weight * table[..., -1]
        if not self._whole.are_valid(table := table[:, :, None]):
            # An entry that does not count may have had the log of zero taken, for one.
            is_idle = ~(weight > 0)
            table[is_idle], weight[is_idle] = 1.0, 0.0
            table[is_idle, :, -3] = 0.0
            self._whole.checked(table)
        cells, values = table[:, :, 0, -3].astype(np.int64), table[..., -2].copy()
        return Entries(cells, values, weight, table[..., :-3].copy())

    def for_arms(
        self, contexts: np.ndarray, outcomes: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The numbers and the cells, shaped (context, arm, *shape, ...)."""
        n_arms = len(self.model.arms)
        if self.is_direct:
            return self.known.for_arms(contexts), np.arange(n_arms)[None]
        table = self._whole.for_arms(contexts, outcomes)
        table = table.reshape(len(table), n_arms, *self.shape, -1)
        return table[..., :-3], table[..., -3].astype(np.int64)


class OneCell:
    """Plain graphs, rewritten with a scalar ``own[rv]`` in place of each variable's element.

    This proves that a row bears on just one element, its *cell*. That is usually the arm, and in
    ``p[segment, arm]`` it depends on the context too. Indexing is pushed down through elementwise
    operations to the variable, and the same indexing of its positions then gives the cell.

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
        if isinstance(op, SELECTING) and not depends_on(others, model.parameters):
            return self._lifted(source, lambda whole: select(op(whole, *others)))
        raise self._mixed()

    def _mixed(self) -> NotConjugateError:
        return NotConjugateError(f"{self._name!r} of one arm depends on several parameters at once")
