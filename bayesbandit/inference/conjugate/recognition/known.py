"""The numbers in a conjugate likelihood that depend on a row alone, not on the parameters."""

from collections.abc import Sequence

import numpy as np
from pytensor.graph import Variable

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.program import compile_batched
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.schema.layout import Layout
from bayesbandit.schema.rows import Rows


class NotConjugateError(Exception):
    """Why a model takes no fast path."""


class Known:
    """Graphs of one row, evaluated side by side along a last axis.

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
        inputs = model.row_inputs if self.uses_outcomes else [model.arm, *model.contexts.inputs]
        self._program = compile_batched(dict.fromkeys(inputs, (None, None)), graphs)
        self._table = None
        if not depends_on(graphs, inputs[1:]):
            self._table = self._for_arms(np.zeros((1, model.contexts.layout.size)))[None]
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
        return self.checked(self._evaluate(rows)[:, :, None])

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
        return self._for_arms(contexts, outcomes) if self._table is None else self._table[0]

    def _for_arms(self, contexts: np.ndarray, outcomes: np.ndarray | None = None) -> np.ndarray:
        shape = len(contexts), len(self._model.arms)
        arms = np.broadcast_to(np.arange(shape[1]), shape)
        contexts = np.broadcast_to(contexts[:, None], (*shape, contexts.shape[1]))
        if outcomes is None:
            outcomes = np.ones((*shape, self._model.outcome_layout.size * self.uses_outcomes))
        return self._evaluate(Rows(arms, outcomes, contexts, arms))

    def unchecked(self, rows: Rows) -> np.ndarray:
        """Shaped (replication, row and element, number)."""
        return self._evaluate(rows)

    def _evaluate(self, rows: Rows) -> np.ndarray:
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
