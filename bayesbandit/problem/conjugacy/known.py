"""The numbers in a conjugate likelihood that depend on the arm and the context alone."""

from collections.abc import Sequence

import numpy as np
from pytensor.graph import Variable

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.problem.graph.nodes import depends_on, static_shape
from bayesbandit.problem.graph.program import compile_batched
from bayesbandit.problem.graph.simplify import simplify
from bayesbandit.problem.layout import Layout
from bayesbandit.problem.reading.model_graph import ModelGraph
from bayesbandit.problem.rows import Rows


class NotConjugateError(Exception):
    """Why a model takes no fast path."""


class Known:
    """Graphs of ``model.arm`` and the context, evaluated side by side along a last axis.

    The first is a scale of some kind: never negative, and with ``positive`` never zero.
    """

    def __init__(
        self, model: ModelGraph, graphs: Sequence[Variable], positive: bool = False
    ) -> None:
        graphs = simplify([graph.astype("float64") for graph in graphs])
        self._contexts, self._n_arms, self._positive = model.contexts, len(model.arms), positive
        self._layout = Layout({str(i): static_shape(graph) for i, graph in enumerate(graphs)})
        inputs = dict.fromkeys([model.arm, *model.contexts.inputs], (None, None))
        self._program = compile_batched(inputs, graphs)
        self._table = None
        if not depends_on(graphs, model.contexts.inputs):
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
        numbers = self._evaluate(rows.arm, rows.contexts)
        if not _are_valid(numbers := numbers[:, :, None], self._positive):
            raise DataError(
                "The likelihood has an invalid parameter for this arm and context, such as a "
                "negative scale. Check the context."
            )
        return numbers

    def for_arms(self, contexts: np.ndarray) -> np.ndarray:
        """Shaped (context, arm, number)."""
        return self._for_arms(contexts) if self._table is None else self._table[0]

    def _for_arms(self, contexts: np.ndarray) -> np.ndarray:
        arms = np.broadcast_to(np.arange(self._n_arms), (len(contexts), self._n_arms))
        return self._evaluate(
            arms, np.broadcast_to(contexts[:, None], (*arms.shape, contexts.shape[1]))
        )

    def _evaluate(self, arms: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        parts = self._program(arms, *self._contexts.layout.split(contexts))
        return self._layout.join(parts, arms.shape)


@kernel()
def _are_valid(numbers: np.ndarray, positive: bool) -> bool:
    least = numbers[..., 0].min()
    return bool(np.isfinite(numbers.sum()) and (least > 0 or (least == 0 and not positive)))
