"""The labels that a context takes, where it indexes a labelled dimension."""

import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.schema.arms import listing


class Segments:
    """A label is known by its value or by its text, since a file keeps only the text.

    A whole number stands for a position only where it cannot be taken for a label.
    ``aliases`` are further labels, each with the position that it stands for.
    """

    def __init__(
        self,
        name: str,
        labels: Sequence[Hashable],
        aliases: Mapping[Hashable, int] | None = None,
        takes_positions: bool = True,
    ) -> None:
        self.name = name
        self.labels = [
            v.item() if isinstance(v, np.number | np.str_ | np.bool_) else v for v in labels
        ]
        self._places: dict[Hashable, int] = {}
        for key in (_number, _text, lambda label: label):
            keys = [key(label) for label in self.labels]
            # "7" and "07" spell one number, which therefore names neither.
            is_shared = pd.Index(keys, dtype=object, tupleize_cols=False).duplicated(keep=False)
            self._places |= {k: i for i, k in enumerate(keys) if k is not None and not is_shared[i]}
        self._places |= {_text(k): i for k, i in (aliases or {}).items()}
        has_integers = any(isinstance(v, Real) and v % 1 == 0 for v in self.labels)
        is_clear = all(self._places.get(place, place) == place for place in range(len(labels)))
        self._takes_positions = takes_positions and is_clear and not has_integers

    def __len__(self) -> int:
        return len(self.labels)

    def positions(self, given: Any) -> np.ndarray:
        """Shaped as ``given`` is. An error has the row, where that is a table."""
        if type(given) in (str, int, bool) and given in self._places:
            return np.array(float(self._places[given]))  # The usual case in a live round.
        given = np.asarray(given, dtype=None if hasattr(given, "dtype") else object)
        codes, distinct = pd.Series(given.ravel()).factorize(use_na_sentinel=False)
        distinct = distinct.tolist()
        found = np.array([self._place(value) for value in distinct], dtype=float)[codes]
        if np.isnan(found).any():
            first = int(np.isnan(found).argmax())
            raise DataError(
                f"Unknown {self.name} {distinct[codes[first]]!r}. They are {listing(self.labels)}.",
                row=first // given[:1].size if given.ndim else None,
            )
        return found.reshape(given.shape)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The labels at these positions."""
        is_mixed = len({type(label) for label in self.labels}) > 1
        labels = pd.Index(self.labels, dtype=object if is_mixed else None, tupleize_cols=False)
        return labels.to_numpy()[np.asarray(positions).astype(np.intp)]

    def _place(self, value: Hashable) -> float:
        if pd.isna(value) is True:
            return np.nan
        for key in (value, _text(value)):
            if key in self._places:
                return self._places[key]
        number = _number(value)
        # Text such as "007" is another label than "7", and text is never another number's label.
        if number in self._places and not isinstance(self.labels[self._places[number]], str):
            return self._places[number]
        return number if self._takes_positions and number in range(len(self)) else np.nan


def _text(label: Hashable) -> str:
    """As a file would give it."""
    return unicodedata.normalize("NFC", " ".join(str(label).split())).removesuffix(" 00:00:00")


def _number(label: Hashable) -> Any:
    """The number that a label is or spells, if any."""
    if isinstance(label, str):
        if label.casefold() in ("true", "false"):
            return label.casefold() == "true"
        for kind in (int, float):
            with suppress(ValueError):
                return kind(label)
    return label if isinstance(label, Real) else None
