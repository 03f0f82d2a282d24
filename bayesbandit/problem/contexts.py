"""Check the contexts that users pass, and flatten them into rows of numbers."""

from collections.abc import Mapping, Sequence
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
from bayesbandit.problem.arms import listing
from bayesbandit.problem.distributions.families import is_discrete
from bayesbandit.problem.graph.nodes import core_op, depends_on, static_shape
from bayesbandit.problem.graph.program import compile_batched
from bayesbandit.problem.indices import index_labels, indices_in
from bayesbandit.problem.layout import Layout

type Context = Mapping[str, Any]

_LOG_COLUMNS = {"arm", "reward", "repeats", "period", "id", "propensity"}
_MOST_REMEMBERED = 10_000
NO_CONTEXT = np.empty((1, 0))


class Contexts:
    """The declared contexts of a model. Empty, and false, where it has none."""

    def __init__(self, model: pm.Model, names: Sequence[str]) -> None:
        self.layout = Layout({name: static_shape(model[name]) for name in names})
        self.inputs = self.layout.inputs()
        self.coords = {
            name: {dim: model.coords.get(dim) for dim in model.named_vars_to_dims.get(name, ())}
            for name in names
        }
        self.indexed = {name: index_labels(model, model[name]) for name in names}
        self._checked: dict[tuple[Any, ...], np.ndarray] = {}
        self._whole = {name for name in names if is_discrete(model[name])}
        self._indices: list[tuple[str, int, Any]] = []

    def __bool__(self) -> bool:
        return bool(self.inputs)

    @property
    def names(self) -> list[str]:
        return list(self.layout.shapes)

    def columns(self, name: str) -> list[str]:
        """A name for each element of a context. A lone labelled vector has just its labels."""
        shape = self.layout.shapes[name]
        labels = [*self.coords[name].values(), *[None] * len(shape)]
        axes = [list(map(str, own or range(n))) for own, n in zip(labels, shape, strict=False)]
        if len(axes) == 1 == len(self.names) and labels[0] and _LOG_COLUMNS.isdisjoint(axes[0]):
            return axes[0]
        return ["_".join((name, *index)) for index in product(*axes)]

    def segments(self, name: str) -> list[str]:
        """The labels that a context's values are positions among, if none could be a position."""
        by_dim, is_certain = self.indexed[name]
        labels = next(iter(by_dim.values())) if is_certain else []
        return [] if pd.to_numeric(pd.Series(labels), "coerce").notna().any() else labels

    def positions(self, name: str, given: Any) -> np.ndarray:
        """Of these labels, among the context's ``segments``."""
        labels, flat = self.segments(name), np.ravel(given)
        if (found := pd.Index(labels).get_indexer(flat)).min(initial=0) < 0:
            problem = f"Unknown {name} {str(flat[found.argmin()])!r}. They are {listing(labels)}."
            raise DataError(problem, row=int(found.argmin()) if np.ndim(given) else None)
        return found.reshape(np.shape(given))

    @cached_property
    def _is_plain(self) -> bool:
        return len(self.inputs) == 1 and not (self._whole or self._indices)

    def guard_indices(self, graphs: Sequence[Variable], parameters: Sequence[Variable]) -> None:
        """Find where contexts serve as indices, since NumPy would take -1 for the last."""
        for index, table, axis in indices_in(graphs):
            used = [v.name for v in self.inputs if depends_on([index], [v])]
            if isinstance(core_op(index), ps.Cast) and index.owner.inputs[0] in self.inputs:
                self._whole.update(used)
            if used and not depends_on([index], parameters):
                program = compile_batched(dict.fromkeys(self.inputs, (None,)), [index])
                self._indices.append((used[0], static_shape(table)[axis], program))

    def one(self, context: Context | None) -> np.ndarray:
        """One context as a table of one row."""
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
        if type(context) is dict and all(isinstance(v, int | np.integer) for v in context.values()):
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

    def check(self, table: np.ndarray, numbered: bool = True) -> np.ndarray:
        """Refuse the first row of a flat table that holds a value unfit for the model."""
        if self._whole or not np.isfinite(table).all():
            for name, where in self.layout.slices.items():
                values = table[:, where]
                _refuse(name, values, ~np.isfinite(values), "must be finite", numbered)
                if name in self._whole:
                    rule = "must be whole: it is an index, or its pm.Data holds integers"
                    _refuse(name, values, values % 1 != 0, rule, numbered)
        for name, length, program in self._indices:
            indices = program(*self.layout.split(table))[0].reshape(len(table), -1)
            rule = f"is an index and must be from 0 to {length - 1}"
            _refuse(name, indices, (indices < 0) | (indices >= length), rule, numbered)
        return table

    def _flatten(self, context: Context | None, length: int | None) -> np.ndarray:
        if not isinstance(context, Mapping) or context.keys() != self.layout.shapes.keys():
            self.check_names(context)
        arrays = [self._array(name, context[name], length) for name in self.layout.shapes]  # type: ignore[index]
        if len(arrays) == 1:
            return self.check(arrays[0].reshape(len(arrays[0]), -1), length is not None)
        n_rows = max((len(array) for array in arrays), default=1)
        return self.check(self.layout.join(arrays, (n_rows,)), length is not None)

    def check_names(self, context: object) -> None:
        if not self.inputs:
            if context is None:
                return
            raise DataError(
                "A context was given, but none was declared. Name the pm.Data that changes each "
                "round, as in Bandit(model, context=['x'])."
            )
        example = "{" + ", ".join(f"{name!r}: ..." for name in self.names) + "}"
        if context is None:
            raise DataError(
                f"The context {listing(self.names)} is missing. Pass context={example}."
            )
        if not isinstance(context, Mapping):
            raise TypeError(f"context must be a dict like {example}, not {type(context).__name__}.")
        if unknown := [name for name in context if name not in self.layout.shapes]:
            raise DataError(f"Unknown context {listing(unknown)}. Pass context={example}.")
        missing = [name for name in self.names if name not in context]
        raise DataError(f"The context {listing(missing)} is missing. Pass context={example}.")

    def _array(self, name: str, value: Any, length: int | None) -> np.ndarray:
        """The value, with a leading axis of rows."""
        shape = self.layout.shapes[name]
        if isinstance(value, pd.Series | pd.DataFrame | xr.DataArray):
            value = self._aligned(name, value)
        if self.indexed[name].is_certain and isinstance(next(iter(np.ravel(value)), 0), str):
            value = self.positions(name, value) if self.segments(name) else value
        try:
            array = np.asarray(value)
            if array.dtype.kind not in "fiubO" or np.ma.is_masked(value):
                raise TypeError
            array = array.astype(float)
        except (TypeError, ValueError):
            raise DataError(f"The context {name!r} must hold numbers, not {value!r:.80}.") from None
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
