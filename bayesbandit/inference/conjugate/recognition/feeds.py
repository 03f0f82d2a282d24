"""How a row reaches a conjugate posterior: in which cell, as what number and with what weight."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesbandit.graph.simplify import broadcast, simplify
from bayesbandit.inference.conjugate.recognition.known import Known
from bayesbandit.inference.conjugate.recognition.observations import Observation
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.schema.rows import Rows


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
        return self._whole.size * prod(self.shape)

    def entries(self, rows: Rows) -> Entries:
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
