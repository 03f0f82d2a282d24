"""Check the contexts that users pass, and flatten them into rows of numbers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.schema.fields import DEFAULT_OUTCOME, RESERVED, Field, Fields
from bayesbandit.schema.labels import listing

type Context = Mapping[str, Any] | pd.Series | pd.DataFrame

_MOST_REMEMBERED = 10_000
_SEGMENT = int | np.integer | str
NO_CONTEXT = np.empty((1, 0))

INFINITE = 2.0**100
"""Stands for infinity in a table of contexts. Infinity itself would make gradients NaN."""


class Index(NamedTuple):
    """Positions along an axis of some ``length``, which a model works out from some contexts."""

    contexts: list[str]
    length: int
    of: Callable[[np.ndarray], np.ndarray]


class Contexts(Fields):
    """The declared contexts of a model. Whoever reads the model fills in the attributes.

    Parameters
    ----------
    fields : iterable of Field
    outcomes : Fields
        Their columns' names are taken.
    spare : iterable
        Names that a context may have beside these, and that are passed over.

    Attributes
    ----------
    update_only : list of str
        The contexts that no arm's value depends on, such as a follow-up time.
    whole : set of str
        Those that must be whole numbers.
    indices : list of Index
        They are checked, since NumPy would take -1 for the last.
    has_limit : function
        Whether the likelihood settles as a context goes to ``INFINITE``, or to its negative.
    """

    def __init__(self, fields: Iterable[Field], outcomes: Fields, spare: Iterable[Any] = ()):
        super().__init__(fields)
        self._taken = {*RESERVED, DEFAULT_OUTCOME, *outcomes.all_columns}
        self._spare = set(spare).difference(self.names)
        self.update_only: list[str] = []
        self.whole = {own.name for own in self if own.is_whole}
        self.indices: list[Index] = []
        self.has_limit: Callable[[str, float], bool] = lambda name, far: False
        self._checked: dict[tuple[Any, ...], np.ndarray] = {}

    @property
    def needed(self) -> list[str]:
        """The contexts that a choice or a look needs."""
        return [name for name in self.names if name not in self.update_only]

    def columns(self, name: str) -> list[str]:
        """A lone labelled vector has just its labels."""
        [labels, *others] = self[name].axes or [None]
        is_bare = labels and not others and len(self) == 1 and self._taken.isdisjoint(labels.texts)
        return labels.texts if labels and is_bare else self[name].columns

    def segments(self, name: str) -> list[Any]:
        """The labels that a context takes. Empty, where it takes numbers."""
        return list(levels.labels) if (levels := self[name].levels) else []

    def named(self, table: np.ndarray) -> dict[str, np.ndarray]:
        is_far = np.abs(table) == INFINITE
        return super().named(np.where(is_far, np.copysign(np.inf, table), table))

    def for_value(self, context: Context | None, length: int | None = None) -> np.ndarray:
        """As ``one``, or with a length as ``table``, for a choice or a look.

        Those of ``update_only`` that are left out become NaN, or 0 where they are indices.
        """
        if context is None and length is None and not self.names:
            return NO_CONTEXT
        if not self.update_only or (type(context) is dict and context.keys() >= {*self.names}):
            return self.one(context) if length is None else self.table(context, length)
        if context is None and not self.needed:
            return self._unknown.copy()
        return self.table(context, length, self.update_only)

    def length_of(self, context: Context | None) -> int | None:
        """The rows in a table of contexts, or None for one context."""
        if not isinstance(context, Mapping):
            return len(context) if isinstance(context, pd.DataFrame) else None
        tables = (
            v
            for n, v in context.items()
            if n in self and np.asarray(v, object).ndim > len(self[n].shape)
        )
        return next(map(len, tables), None)

    def for_choice(self, table: np.ndarray) -> np.ndarray:
        """In place, without what is known only after a choice."""
        for name in self.update_only:
            table[:, self.layout.slices[name]] = self._unknown[:, self.layout.slices[name]]
        return table

    def lacking(self, table: np.ndarray | None) -> list[str]:
        """The contexts of which a row from ``for_value`` may not hold a true value."""
        if table is None:
            return self.names
        is_filler = np.isnan(table[0]) | (table[0] == self._unknown[0])
        return [name for name in self.update_only if is_filler[self.layout.slices[name]].all()]

    def one(self, context: Context | None) -> np.ndarray:
        """The whole context of one round, as a table of one row."""
        if context is None and not self.names:
            return NO_CONTEXT
        if type(context) is dict and len(context) == 1 and self._is_plain:
            # The usual case, one float or array of them, needs few of the checks.
            [(name, value)] = context.items()
            value = np.array(value) if isinstance(value, float) else value
            is_floats = type(value) is np.ndarray and value.dtype == float
            fits = is_floats and value.shape == self.layout.shapes.get(name)
            if fits and np.vdot(value, value) < inf:
                return value.reshape(1, -1)
        if type(context) is dict and all(isinstance(v, _SEGMENT) for v in context.values()):
            # Segments come again and again, and need to be checked only once.
            if (key := tuple(context.items())) not in self._checked:
                if len(self._checked) >= _MOST_REMEMBERED:
                    return self.table(context, None)
                self._checked[key] = self.table(context, None)
            return self._checked[key].copy()
        return self.table(context, None)

    def table(
        self, context: Context | None, length: int | None, optional: Sequence[str] = ()
    ) -> np.ndarray:
        """A table of contexts. One context gives one row, which stands for all."""
        if (self.names or self._spare) and isinstance(context, pd.Series | pd.DataFrame):
            context = self._from_columns(context, length, optional)
        elif self._spare and isinstance(context, Mapping):
            context = {name: value for name, value in context.items() if name not in self._spare}
        if not isinstance(context, Mapping) or context.keys() != self.layout.shapes.keys():
            self.check_names(context, optional)
        given: Mapping[str, Any] = context or {}
        absent = [name for name in optional if name not in given]
        arrays = [
            self._unknown[:, self.layout.slices[name]].reshape(1, *shape)
            if name in absent
            else numbers_of(self[name], given[name], length)
            for name, shape in self.layout.shapes.items()
        ]
        n_rows = next((len(array) for array in arrays if len(array) != 1), 1)
        return self.check(self.layout.join(arrays, (n_rows,)), length is not None, absent)

    def row_labels(self, context: Context | None) -> pd.Index | None:
        """The index of the pandas objects that give a table of contexts, if there are any."""
        if isinstance(context, pd.Series | pd.DataFrame):
            return context.index if context.ndim == 2 else None
        indexes = [
            value.index
            for name, value in (context or {}).items()
            if isinstance(value, pd.Series | pd.DataFrame)
            and name in self
            and value.ndim > len(self[name].shape)
        ]
        if not all(index.equals(indexes[0]) for index in indexes):
            raise DataError(
                "The contexts have different indexes, so their rows cannot be paired. Take them "
                "from one frame, or pass plain arrays."
            )
        return indexes[0] if indexes else None

    def check(
        self, table: np.ndarray, numbered: bool = True, absent: Sequence[str] = ()
    ) -> np.ndarray:
        """Refuse the first row of a flat table that holds a value unfit for the model.

        An infinity that has a meaning is replaced, in the table itself, by ``INFINITE``.
        """
        is_moderate = -INFINITE < table.min(initial=0) <= table.max(initial=0) < INFINITE
        for name, where in self.layout.slices.items() if self.whole or not is_moderate else ():
            values = table[:, where]
            if name not in absent and not is_moderate:
                self._check_extremes(name, values, numbered)
            if name not in absent and name in self.whole:
                rule = "must be whole: it is an index, or its pm.Data holds integers"
                _refuse(name, values, values % 1 != 0, rule, numbered)
            if name not in absent and self[name].dtype == "bool":
                rule = "must be 0 or 1: its pm.Data holds booleans"
                _refuse(name, values, (values != 0) & (values != 1), rule, numbered)
        for used, length, indices_of in self.indices:
            if set(used).isdisjoint(absent):
                indices = indices_of(table).reshape(len(table), -1)
                rule = f"is an index and must be from 0 to {length - 1}"
                _refuse(used[0], indices, (indices < 0) | (indices >= length), rule, numbered)
        return table

    def check_names(self, context: object, optional: Sequence[str] = ()) -> None:
        if not self.names:
            if context is None:
                return
            raise DataError(
                "A context was given, but none was declared. Name the pm.Data that changes each "
                "round, as in Bandit(model, context=['x'])."
            )
        required = [name for name in self.names if name not in optional]
        example = "{" + ", ".join(f"{name!r}: ..." for name in required or self.names) + "}"
        if not isinstance(given := {} if context is None else context, Mapping):
            raise TypeError(f"context must be a dict like {example}, not {type(context).__name__}.")
        if unknown := [name for name in given if name not in self]:
            raise DataError(f"Unknown context {listing(unknown)}. Pass context={example}.")
        if missing := [name for name in required if name not in given]:
            is_late = set(missing) <= set(self.update_only)
            why = " A choice does without it, but an update cannot." if is_late else ""
            raise DataError(
                f"The context {listing(missing)} is missing.{why} Pass context={example}."
            )

    @cached_property
    def _is_plain(self) -> bool:
        return len(self) == 1 and not self._counting

    @cached_property
    def _counting(self) -> set[str]:
        return self.whole.union(*(index.contexts for index in self.indices))

    @cached_property
    def _unknown(self) -> np.ndarray:
        row = np.full((1, self.layout.size), np.nan)
        for name in self._counting:
            row[:, self.layout.slices[name]] = 0
        return row

    def _check_extremes(self, name: str, values: np.ndarray, numbered: bool) -> None:
        _refuse(name, values, np.isnan(values), "must be a number", numbered)
        for end in (np.inf, -np.inf):
            far = float(np.copysign(INFINITE, end))
            if (is_far := (values == end) | (values == far)).any():
                if rule := self._against_infinity(name, far):
                    _refuse(name, np.full(values.shape, end), is_far, rule, numbered)
                values[is_far] = far

    def _against_infinity(self, name: str, far: float) -> str | None:
        if name not in self.update_only:
            return "must be finite, since an arm's value depends on it"
        if name in self._counting:
            return "must be finite: it is an index, or its pm.Data holds integers"
        if not self.has_limit(name, far):
            return "must be finite, since the likelihood has no limit there"
        return None

    def _from_columns(
        self, rows: pd.Series | pd.DataFrame, length: int | None, optional: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Contexts from the columns that a history would have. Other columns are passed over."""
        if rows.ndim == 2 and len(rows) != (wanted := 1 if length is None else length):
            raise DataError(f"The frame of contexts has {len(rows):,} rows, but needs {wanted:,}.")
        batch = (length,) if rows.ndim == 2 and length is not None else ()
        present, given = list(rows.keys()), {}
        for name, shape in self.layout.shapes.items():
            columns = self.columns(name)
            if lost := [column for column in columns if present.count(column) != 1]:
                if name in optional and set(columns).isdisjoint(present):
                    continue
                raise DataError(
                    f"The context needs one column for {listing(lost)}, and has {listing(present)}."
                )
            given[name] = rows[columns].to_numpy().reshape(batch + shape)
        return given


def numbers_of(field: Field, value: Any, length: int | None) -> np.ndarray:
    """One context as a user gave it, in the model's order and with a leading axis of rows."""
    shape, places = field.shape, None
    if hasattr(value, "to_numpy"):
        value, places = field.unlabelled(value)
    try:
        if np.ma.is_masked(value):
            raise TypeError
        array = field.levels.positions(value) if field.levels else np.asarray(value)
        if array.dtype.kind not in "fiubO":
            raise TypeError
        array = array.astype(float)
    except DataError as error:
        raise DataError(error.problem, error.row if length else None) from None
    except (TypeError, ValueError):
        kind = "labels" if field.levels else "numbers"
        raise DataError(f"The {field} must hold {kind}, not {value!r:.80}.") from None
    if array.shape not in (shape, (length, *shape)):
        wanted = f"{shape}" if length is None else f"{shape}, or {(length, *shape)} for a table"
        raise DataError(f"The {field} must have shape {wanted}, not {array.shape}.")
    if places is not None:
        array = array.reshape(-1, places.size)[:, places.argsort(axis=None)]
    return array.reshape(-1, *shape)


def _refuse(name: str, values: np.ndarray, is_bad: np.ndarray, rule: str, numbered: bool) -> None:
    if is_bad.any():
        row, column = np.argwhere(is_bad)[0]
        problem = f"The context {name!r} holds {values[row, column]:g}, but {rule}."
        raise DataError(problem, row=int(row) if numbered else None)
