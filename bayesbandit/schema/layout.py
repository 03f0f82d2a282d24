"""Named arrays stored side by side in one flat vector."""

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from math import prod

import numpy as np


class Layout:
    """Says where each named array lies along the last axis of a flat one."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = dict(shapes)
        ends = [0, *accumulate(prod(shape) for shape in self.shapes.values())]
        self.size = ends[-1]
        self.slices = dict(zip(self.shapes, (slice(*pair) for pair in pairwise(ends)), strict=True))
        self._parts = list(zip(self.slices.values(), self.shapes.values(), strict=True))

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        """A view of each array, with the leading axes of ``flat``."""
        batch = flat.shape[:-1]
        if len(self._parts) == 1:
            return [flat.reshape(batch + self._parts[0][1])]
        return [flat[..., where].reshape(batch + shape) for where, shape in self._parts]

    def named(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.shapes, self.split(flat), strict=True))

    def join(self, arrays: Iterable[np.ndarray], batch: tuple[int, ...]) -> np.ndarray:
        flat = np.empty((*batch, self.size))
        for (where, shape), array in zip(self._parts, arrays, strict=True):
            if len(shape) == 1:
                flat[..., where] = array
            else:
                flat[..., where].reshape(batch + shape)[...] = array
        return flat

    def positions(self) -> dict[str, np.ndarray]:
        """For each array, the place in the flat vector of each of its elements."""
        return self.named(np.arange(self.size))
