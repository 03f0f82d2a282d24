"""Check the contexts that users pass, and flatten them into rows of numbers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.scalar as ps
import xarray as xr
from pytensor.graph import Variable

from bayesbandit.errors import DataError
from bayesbandit.graph.nodes import core_op, depends_on, inputs_for, static_shape
from bayesbandit.graph.program import compile_batched
from bayesbandit.model.context_uses import index_labels, indices_in
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.reading.origin import origin_of
from bayesbandit.schema.arms import listing
from bayesbandit.schema.layout import Layout
from bayesbandit.schema.segments import Segments

type Context = Mapping[str, Any] | pd.Series | pd.DataFrame

_LOG_COLUMNS = {"arm", "reward", "repeats", "period", "id", "propensity"}
_MOST_REMEMBERED = 10_000
_SEGMENT = int | np.integer | str
NO_CONTEXT = np.empty((1, 0))

INFINITE = 2.0**100
"""Stands for infinity in a table of contexts. Infinity itself would make gradients NaN."""


class Contexts:
    """The declared contexts of a model. Empty, and false, where it has none.

    Attributes
    ----------
    segmented : dict of Segments
        The contexts that take labels. A flat table holds their positions.
    update_only : list of str
        The contexts that no arm's value depends on, such as a follow-up time.
    """

    def __init__(self, model: pm.Model, names: Sequence[str]) -> None:
        self.layout = Layout({name: static_shape(model[name]) for name in names})
        self.inputs = inputs_for(self.layout)
        self.coords = {
            name: {dim: model.coords.get(dim) for dim in model.named_vars_to_dims.get(name, ())}
            for name in names
        }
        self.indexed = {name: index_labels(model, model[name]) for name in names}
        # A formula's levels are in an order that its author never chose, so they have no positions.
        columns = origin_of(model).columns
        self.segmented = {
            name: Segments(name, model.coords[next(iter(by_dim))], takes_positions=not columns)
            for name, (by_dim, is_certain) in self.indexed.items()
            if is_certain
        }
        self._spare = columns.difference(names)
        self.update_only: list[str] = []
        self._has_limit: Callable[[slice, float], bool] = lambda columns, far: False
        self._limits: dict[tuple[str, float], bool] = {}
        self._checked: dict[tuple[Any, ...], np.ndarray] = {}
        self._whole = {name for name in names if is_discrete(model[name])}
        self._binary = {name for name in names if model[name].dtype == "bool"}
        self._indices: list[tuple[list[str], int, Any]] = []

    def __bool__(self) -> bool:
        return bool(self.inputs)

    @property
    def names(self) -> list[str]:
        return list(self.layout.shapes)

    @property
    def needed(self) -> list[str]:
        """The contexts that a choice or a look needs."""
        return [name for name in self.layout.shapes if name not in self.update_only]

    def columns(self, name: str) -> list[str]:
        """A name for each element of a context. A lone labelled vector has just its labels."""
        shape = self.layout.shapes[name]
        labels = [*self.coords[name].values(), *[None] * len(shape)]
        axes = [list(map(str, own or range(n))) for own, n in zip(labels, shape, strict=False)]
        if len(axes) == 1 == len(self.names) and labels[0] and _LOG_COLUMNS.isdisjoint(axes[0]):
            return axes[0]
        return ["_".join((name, *index)) for index in product(*axes)]

    def segments(self, name: str) -> list[Any]:
        """The labels that a context takes. Empty, where it takes numbers."""
        return self.segmented[name].labels if name in self.segmented else []

    def positions(self, name: str, given: Any) -> np.ndarray:
        """Of these labels, among the context's ``segments``."""
        return self.segmented[name].positions(given)

    def named(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """Each context of a flat table as a user would give it, with its labels and infinities."""
        return {
            name: self.segmented[name].at(values)
            if name in self.segmented
            else np.where(np.abs(values) == INFINITE, np.copysign(np.inf, values), values)
            for name, values in self.layout.named(table).items()
        }

    def to_frame(self, table: np.ndarray) -> pd.DataFrame:
        """A flat table under the names of ``columns``."""
        frames = [
            pd.DataFrame(values.reshape(len(table), len(columns)), columns=columns)
            for name, values in self.named(table).items()
            for columns in [self.columns(name)]
        ]
        return pd.concat([pd.DataFrame(index=range(len(table))), *frames], axis=1)

    @cached_property
    def _is_plain(self) -> bool:
        return len(self.inputs) == 1 and not (self._whole or self._indices or self.segmented)

    def guard_indices(self, graphs: Sequence[Variable], parameters: Sequence[Variable]) -> None:
        """Find where contexts serve as indices, since NumPy would take -1 for the last."""
        for index, table, axis in indices_in(graphs):
            used = [v.name for v in self.inputs if depends_on([index], [v])]
            if isinstance(core_op(index), ps.Cast) and index.owner.inputs[0] in self.inputs:
                self._whole.update(used)
            if used and not depends_on([index], parameters):
                program = compile_batched(dict.fromkeys(self.inputs, (None,)), [index])
                self._indices.append((used, static_shape(table)[axis], program))

    def note_uses(self, value: Variable, has_limit: Callable[[slice, float], bool]) -> None:
        """``has_limit`` says whether the likelihood settles as some columns go to infinity."""
        self.update_only = [v.name for v in self.inputs if not depends_on([value], [v])]
        self._has_limit = has_limit

    def for_value(self, context: Context | None, length: int | None = None) -> np.ndarray:
        """As ``one``, or with a length as ``table``, for a choice or a look.

        Those of ``update_only`` that are left out become NaN, or 0 where they are indices.
        """
        if not self.update_only:
            return self.one(context) if length is None else self.table(context, length)
        if context is None and not self.needed:
            return self._unknown.copy()
        return self._flatten(context, length, self.update_only)

    def lacking(self, table: np.ndarray | None) -> list[Variable]:
        """The inputs of which a row from ``for_value`` may not hold a true value."""
        if table is None:
            return self.inputs
        is_filler = np.isnan(table[0]) | (table[0] == self._unknown[0])
        unsure = [name for name in self.update_only if is_filler[self.layout.slices[name]].all()]
        return [v for v in self.inputs if v.name in unsure]

    @cached_property
    def _unknown(self) -> np.ndarray:
        row = np.full((1, self.layout.size), np.nan)
        for name in self._whole.union(*(used for used, _, _ in self._indices)):
            row[:, self.layout.slices[name]] = 0
        return row

    def one(self, context: Context | None) -> np.ndarray:
        """The whole context of one round, as a table of one row."""
        if context is None and not self.inputs:
            return NO_CONTEXT
        if type(context) is dict and len(context) == 1 and self._is_plain:
            # The usual case, one array of floats, needs few of the checks.
            [(name, value)] = context.items()
            is_floats = type(value) is np.ndarray and value.dtype == float
            if is_floats and value.shape == self.layout.shapes.get(name):
                flat = value.reshape(1, -1)
                if np.count_nonzero(np.isfinite(flat)) == flat.size:
                    return flat
        if type(context) is dict and all(isinstance(v, _SEGMENT) for v in context.values()):
            # Segments come again and again, and need to be checked only once.
            if (key := tuple(context.items())) not in self._checked:
                flat = self._flatten(context, None)
                if len(self._checked) >= _MOST_REMEMBERED:
                    return flat
                self._checked[key] = flat
            return self._checked[key].copy()
        return self._flatten(context, None)

    def table(self, context: Context | None, length: int) -> np.ndarray:
        """A table of contexts. One context gives one row, which stands for all."""
        return self._flatten(context, length)

    def row_labels(self, context: Context | None) -> pd.Index | None:
        """The index of the pandas objects that give a table of contexts, if there are any."""
        if isinstance(context, pd.Series | pd.DataFrame):
            return context.index if context.ndim == 2 else None
        indexes = [
            value.index
            for name, value in (context or {}).items()
            if isinstance(value, pd.Series | pd.DataFrame)
            and value.ndim > len(self.layout.shapes[name])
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
        for name, where in self.layout.slices.items() if self._whole or not is_moderate else ():
            values = table[:, where]
            if name not in absent and not is_moderate:
                self._check_extremes(name, values, numbered)
            if name not in absent and name in self._whole:
                rule = "must be whole: it is an index, or its pm.Data holds integers"
                _refuse(name, values, values % 1 != 0, rule, numbered)
            if name not in absent and name in self._binary:
                rule = "must be 0 or 1: its pm.Data holds booleans"
                _refuse(name, values, (values != 0) & (values != 1), rule, numbered)
        for used, length, program in self._indices:
            if set(used).isdisjoint(absent):
                indices = program(*self.layout.split(table))[0].reshape(len(table), -1)
                rule = f"is an index and must be from 0 to {length - 1}"
                _refuse(used[0], indices, (indices < 0) | (indices >= length), rule, numbered)
        return table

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
        if name in self._whole or any(name in used for used, _, _ in self._indices):
            return "must be finite: it is an index, or its pm.Data holds integers"
        if (name, far) not in self._limits:
            self._limits[name, far] = self._has_limit(self.layout.slices[name], far)
        if not self._limits[name, far]:
            return "must be finite, since the likelihood has no limit there"
        return None

    def _flatten(
        self, context: Context | None, length: int | None, optional: Sequence[str] = ()
    ) -> np.ndarray:
        if (self.inputs or self._spare) and isinstance(context, pd.Series | pd.DataFrame):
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
            else self._array(name, given[name], length)
            for name, shape in self.layout.shapes.items()
        ]
        n_rows = next((len(array) for array in arrays if len(array) != 1), 1)
        if len(arrays) == 1 and not absent:
            return self.check(arrays[0].reshape(n_rows, self.layout.size), length is not None)
        return self.check(self.layout.join(arrays, (n_rows,)), length is not None, absent)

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

    def check_names(self, context: object, optional: Sequence[str] = ()) -> None:
        if not self.inputs:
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
        if unknown := [name for name in given if name not in self.layout.shapes]:
            raise DataError(f"Unknown context {listing(unknown)}. Pass context={example}.")
        if missing := [name for name in required if name not in given]:
            is_late = set(missing) <= set(self.update_only)
            why = " A choice does without it, but an update cannot." if is_late else ""
            raise DataError(
                f"The context {listing(missing)} is missing.{why} Pass context={example}."
            )

    def _array(self, name: str, value: Any, length: int | None) -> np.ndarray:
        """The value, with a leading axis of rows."""
        shape = self.layout.shapes[name]
        if isinstance(value, pd.Series | pd.DataFrame | xr.DataArray):
            value = self._aligned(name, value)
        try:
            if np.ma.is_masked(value):
                raise TypeError
            array = self.positions(name, value) if name in self.segmented else np.asarray(value)
            if array.dtype.kind not in "fiubO":
                raise TypeError
            array = array.astype(float)
        except DataError as error:
            raise DataError(error.problem, error.row if length else None) from None
        except (TypeError, ValueError):
            kind = "labels" if name in self.segmented else "numbers"
            raise DataError(f"The context {name!r} must hold {kind}, not {value!r:.80}.") from None
        if array.shape == shape:
            return array[None]
        if array.shape == (length, *shape):
            return array
        wanted = f"{shape}" if length is None else f"{shape}, or {(length, *shape)} for a table"
        raise DataError(f"The context {name!r} must have shape {wanted}, not {array.shape}.")

    def _aligned(self, name: str, value: pd.Series | pd.DataFrame | xr.DataArray) -> np.ndarray:
        coords = self.coords[name]
        if isinstance(value, xr.DataArray):
            if set(coords) <= set(value.dims):
                value = value.transpose(..., *coords)
            axes = [value.indexes.get(dim) for dim in value.dims]
        else:
            axes = list(value.axes)
        array = value.to_numpy()
        pairs = zip(reversed(coords.items()), reversed(axes), strict=False)
        for axis, ((dim, wanted), given) in enumerate(pairs, start=1):
            if wanted is None or given is None or isinstance(given, pd.RangeIndex):
                continue
            if len(given) != len(wanted) or set(given) != set(wanted):
                raise DataError(
                    f"The context {name!r} is labelled {listing(list(given))} along {dim!r}, but "
                    f"the model has {listing(wanted)}. Relabel it, or pass a plain array."
                )
            array = array.take(given.get_indexer(pd.Index(wanted)), axis=-axis)
        return array


def _refuse(name: str, values: np.ndarray, is_bad: np.ndarray, rule: str, numbered: bool) -> None:
    if is_bad.any():
        row, column = np.argwhere(is_bad)[0]
        problem = f"The context {name!r} holds {values[row, column]:g}, but {rule}."
        raise DataError(problem, row=int(row) if numbered else None)
