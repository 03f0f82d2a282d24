"""The likelihood of a different row for each of many populations, in one pass."""

from functools import lru_cache

import numpy as np

from bayesbandit.graph.program import BatchShape, compile_batched
from bayesbandit.inference.density.blocks import Density
from bayesbandit.schema.rows import Rows

_NUMBERS_AT_ONCE = 16_000  # Temporaries of this size stay in the processor's cache.


@lru_cache(maxsize=32)
def stacked_likelihood(density: Density) -> "StackedLikelihood":
    return StackedLikelihood(density)


class StackedLikelihood:
    def __init__(self, density: Density) -> None:
        self._density, terms = density, density.terms
        coordinates = [*terms.shared, *terms.local.slices.values()]
        inputs: dict[object, BatchShape] = dict.fromkeys(coordinates, (None, None))
        inputs |= dict.fromkeys(density.model.row_inputs, (None, 1))
        self._program = compile_batched(inputs, [terms.likelihood])

    @np.errstate(all="ignore")
    def __call__(self, points: np.ndarray, populations: np.ndarray, rows: Rows) -> np.ndarray:
        """For points shaped (population, coordinate, particle), and a row for each one listed."""
        density, n_shared = self._density, self._density.shared.size
        first = n_shared + rows.arm[:, None] * (not density.arms_are_independent)
        own = first + len(density.blocks[0]) * np.arange(density.local.size)
        result = np.empty((len(rows), points.shape[-1]))
        step = max(_NUMBERS_AT_ONCE // points.shape[-1], 1)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            shared = density.shared.split(points[populations[some], :n_shared].mT)
            local = density.local.split(points[populations[some, None], own[some]].mT)
            *columns, weight = density.columns(rows[some])
            np.multiply(self._program(*shared, *local, *columns)[0], weight, out=result[some])
        result[rows.weight == 0] = 0.0
        return result
