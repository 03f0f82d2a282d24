"""Labels of arms, segments and features, and the one rule by which they are matched."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError, ModelError

UNKNOWN = -1
# What pandas adds to a whole number in a column of floats, and to a date in a column of times.
_PADDING = re.compile(r"((?<=\d)\.0+| 00:00:00)$")
_TRUTH = {"true": "1", "false": "0"}
_SHORT_TRUTH = {"t": "true", "f": "false"}  # As PostgreSQL writes them.


def listing(items: Sequence[Any], most: int = 20) -> str:
    """Items for a message, cut short if there are many."""
    shown = ", ".join(map(repr, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def tidy(label: object) -> str:
    """Without the differences that nobody can see."""
    return unicodedata.normalize("NFC", " ".join(str(label).split()))


def plain(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return tidy(str(name).replace("_", " ")).casefold()


type Factorized = tuple[np.ndarray, list[Any]]


class Labels:
    """Labels, which come back to the user exactly as they were given, and their positions.

    A value names the label that it equals or spells. Failing that, it names the only label that
    differs from it in spacing or padding, or else the only one that is the same number or time.
    Two texts are never compared as numbers: "007" is not "7".

    Parameters
    ----------
    name : str
        What a message calls one of them.
    labels : iterable
    aliases : dict, optional
        Further labels, each with the position that it stands for.
    takes_positions : bool
        Whether a whole number may stand for a position, where it cannot be taken for a label.
    """

    def __init__(
        self,
        name: str,
        labels: Iterable[Any],
        aliases: Mapping[Hashable, int] | None = None,
        takes_positions: bool = False,
    ) -> None:
        self.name, self._takes_positions = name, takes_positions
        self.labels = tuple(
            label.item() if isinstance(label, np.number | np.str_ | np.bool_) else label
            for label in labels
        )
        self.texts = [str(label) for label in self.labels]
        self._known = [*zip(self.labels, range(len(self)), strict=True), *(aliases or {}).items()]
        self._exact = {str(label): place for label, place in self._known} | dict(self._known)

    def __len__(self) -> int:
        return len(self.labels)

    def position(self, given: Any) -> int:
        try:
            return self._exact[given]
        except (KeyError, TypeError):
            if (position := self._position_or_unknown(given)) == UNKNOWN:
                raise self._unknown(given) from None
            return position

    def positions(self, given: Any, coded: Factorized | None = None) -> np.ndarray:
        """Shaped as ``given`` is, which may have been ``coded`` already. An error has the row."""
        if type(given) in (str, int, bool):
            return np.array(self.position(given))  # The usual case in a live round.
        array = given if hasattr(given, "dtype") else np.asarray(given, dtype=object)
        cells = array if isinstance(array, pd.Series) else pd.Series(np.ravel(array))
        codes, distinct = coded or factorized(cells if cells.name else cells.rename(self.name))
        found = np.array([*map(self._position_or_unknown, distinct)], dtype=np.int64)
        if (is_unknown := found == UNKNOWN).any():
            first = int(is_unknown[codes].argmax())
            row = first * len(array) // len(cells) if array.ndim else None
            raise self._unknown(distinct[codes[first]], row)
        return found[codes].reshape(array.shape)

    def places(self, others: Iterable[Any]) -> np.ndarray:
        """The position of each of another model's labels, or ``UNKNOWN``. No two share one."""
        others = list(others)
        found = np.array([self.find(label) for label in others], dtype=np.int64)
        for i in np.flatnonzero(pd.Index(found).duplicated(keep=False)):
            found[i] = found[i] if self.texts[found[i]] == str(others[i]) else UNKNOWN
        return found

    def order(self, others: Sequence[Any]) -> np.ndarray | None:
        """As ``places``, or None unless they are all of these labels and no more."""
        found = self.places(others)
        return found if np.array_equal(np.sort(found), np.arange(len(self))) else None

    def find(self, given: Any) -> int:
        """The position of the label that a value names, or ``UNKNOWN``."""
        if not isinstance(given, Hashable) or pd.isna(given) is True:
            return UNKNOWN
        if given in self._exact:
            return self._exact[given]
        by_text, by_value, by_value_if_no_text = self._alike
        if isinstance(given, str):
            value = _value(_SHORT_TRUTH.get(given.strip(), given))
            found = by_text.get(_unpadded(given)) or by_value_if_no_text.get(value, set())
        else:
            found = by_value.get(_value(given), set())
        return min(found) if len(found) == 1 else UNKNOWN

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The labels at these positions."""
        return self.index.to_numpy()[np.asarray(positions).astype(np.intp)]

    @property
    def index(self) -> pd.Index:
        is_mixed = len({type(label) for label in self.labels}) > 1
        dtype = object if is_mixed else None
        return pd.Index(self.labels, name=self.name, dtype=dtype, tupleize_cols=False)

    def _position_or_unknown(self, given: Any) -> int:
        position = self.find(given)
        return self._numbered.get(_value(given), UNKNOWN) if position == UNKNOWN else position

    @cached_property
    def _alike(self) -> tuple[dict[Hashable, set[int]], ...]:
        by_text, by_value, by_value_if_no_text = (
            defaultdict[Hashable, set[int]](set) for _ in range(3)
        )
        for label, position in self._known:
            by_text[_unpadded(label)].add(position)
            by_value[_value(label)].add(position)
            if not isinstance(label, str):
                by_value_if_no_text[_value(label)].add(position)
        return by_text, by_value, by_value_if_no_text

    @cached_property
    def _numbered(self) -> dict[Hashable, int]:
        places = range(len(self) * self._takes_positions)
        has_integers = any(isinstance(label, Real) and label % 1 == 0 for label in self.labels)
        is_clear = all(self.find(str(place)) in (place, UNKNOWN) for place in places)
        return {place: place for place in places if is_clear and not has_integers}

    def _unknown(self, given: Any, row: int | None = None) -> DataError:
        return DataError(f"Unknown {self.name} {given!r}. They are {listing(self.labels)}.", row)


class Arms(Labels):
    """A model's arms, of which each must have a label of its own, even as text in a file."""

    def __init__(self, labels: Iterable[Any]) -> None:
        labels = list(labels)
        if bad := [v for v in labels if not isinstance(v, Hashable) or pd.isna(v) is True]:
            raise ModelError(f"{bad[0]!r} cannot label an arm. Use strings or integers.")
        super().__init__("arm", labels)
        for position, label in enumerate(self.labels):
            for twin in {self._exact[label], self._exact[str(label)]} - {position}:
                raise ModelError(
                    f"The arms {label!r} and {self.labels[twin]!r} cannot be told apart. "
                    "Give each arm a label of its own."
                )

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
    def storable(self) -> np.ndarray:
        """The labels as netCDF can hold them: as text, unless they are all numbers of one type."""
        labels = self.index.to_numpy()
        return labels if labels.dtype.kind in "if" else np.array(self.texts)

    def _unknown(self, given: Any, row: int | None = None) -> DataError:
        return DataError(f"Unknown arm {given!r}. The arms are {listing(self.labels)}.", row)


def factorized(cells: pd.Series) -> Factorized:
    """The distinct cells of a column that has no gaps, and each row's position among them."""
    if cells.hasnans:
        remedy = "Fill it in, or remove the row if it is a total or a note."
        raise DataError(f"{cells.name!r} is empty (NaN). {remedy}", int(cells.isna().argmax()))
    try:
        codes, distinct = cells.factorize()
    except (TypeError, NotImplementedError):
        raise DataError(f"{cells.name!r} holds lists. Give each number a column.") from None
    return codes, distinct.tolist()


def in_order(labels: Iterable[str]) -> list[str]:
    """Labels that no model has named yet: by value if all are numbers, or else as they come."""
    labels = list(dict.fromkeys(labels))
    values = dict(zip(labels, map(_value, labels), strict=True))
    are_numbers = all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in labels)
    return sorted(labels, key=values.__getitem__) if are_numbers else labels  # type: ignore[arg-type]


def _unpadded(label: object) -> str:
    return _PADDING.sub("", tidy(label))


def _value(label: object) -> Hashable:
    """The number or time that a label stands for, however it is written."""
    text = _TRUTH.get(plain(label), _unpadded(label))
    with suppress(ArithmeticError):
        return +Decimal(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return text
