"""Arm labels, which come back to the user exactly as they were given."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError, ModelError


def listing(items: Sequence[Any], most: int = 20) -> str:
    """Items for a message, cut short if there are many."""
    shown = ", ".join(map(repr, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


class Arms:
    """The labels of a model's arms, and their positions."""

    def __init__(self, labels: Iterable[Any]) -> None:
        self.labels = tuple(
            label.item() if isinstance(label, np.number | np.str_ | np.bool_) else label
            for label in labels
        )
        self._positions: dict[Hashable, int] = {}
        self.by_text: dict[str, int] = {}
        for position, label in enumerate(self.labels):
            if not isinstance(label, Hashable) or pd.isna(label) is True:
                raise ModelError(f"{label!r} cannot label an arm. Use strings or integers.")
            twin = self._positions.get(label, self.by_text.get(str(label)))
            if twin is not None:
                raise ModelError(
                    f"The arms {self.labels[twin]!r} and {label!r} cannot be told apart. "
                    "Give each arm a label of its own."
                )
            self._positions[label] = self.by_text[str(label)] = position

    def __len__(self) -> int:
        return len(self.labels)

    def position(self, label: Any) -> int:
        try:
            return self._positions[label]
        except (KeyError, TypeError):
            raise DataError(
                f"Unknown arm {label!r}. The arms are {listing(self.labels)}."
            ) from None

    def mask(self, labels: Iterable[Any]) -> np.ndarray:
        """True at each of these arms."""
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise TypeError(f"available must be a list of arms, such as [{self.labels[0]!r}].")
        mask = np.zeros(len(self), dtype=bool)
        mask[[self.position(label) for label in labels]] = True
        if not mask.any():
            raise DataError(f"available is empty. Name some of {listing(self.labels)}.")
        return mask

    @property
    def index(self) -> pd.Index:
        is_mixed = len({type(label) for label in self.labels}) > 1
        dtype = object if is_mixed else None
        return pd.Index(self.labels, name="arm", dtype=dtype, tupleize_cols=False)

    @property
    def storable(self) -> np.ndarray:
        """The labels as netCDF can hold them: as text, unless they are all numbers of one type."""
        labels = self.index.to_numpy()
        return labels if labels.dtype.kind in "if" else np.array(list(self.by_text))
