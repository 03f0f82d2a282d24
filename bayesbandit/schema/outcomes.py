"""Check the outcomes that users pass, and flatten them into rows of numbers."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesbandit.errors import DataError
from bayesbandit.model.distributions.possibility import Possibility
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.schema.arms import listing
from bayesbandit.schema.rows import Rows

_MOST_REMEMBERED = 1000


class Outcomes:
    """What a round yields. In a flat row, NaN marks what was not seen.

    Attributes
    ----------
    layout : Layout
        Places one arm's outcomes in a row.
    is_scalar : bool
        Whether there is just one, and it is one number.
    coords : dict
        For each outcome, the labels of its dims after ``arm``.
    needs : dict
        For each outcome, the names of those that it depends on.
    """

    def __init__(self, model: ModelGraph) -> None:
        source, self.layout = model.source, model.outcome_layout
        self.names = list(self.layout.shapes)
        self.is_scalar = model.has_scalar_outcome
        self.coords = {
            name: {dim: source.coords.get(dim) for dim in source.named_vars_to_dims[name][1:]}
            for name in self.names
        }
        self.dtypes = {o.name: o.rv.dtype for o in model.outcomes}
        self.needs = {o.name: [other.name for other in o.needs] for o in model.outcomes}
        self.supports = {o.name: o.support for o in model.outcomes}
        self.depends_on_parameters = any(s.depends_on_parameters for s in self.supports.values())
        self._in_order, self._first = model.outcomes_in_order, model.support
        self._possibilities = [
            Possibility(model, o) for o in self._in_order if Possibility.suits(model, o)
        ]
        self._are_numbers = not any(self.layout.shapes.values())
        self._passed: set[tuple[int, bytes, bytes]] = set()

    def columns(self, name: str) -> list[str]:
        """A name for each element of an outcome."""
        axes = [
            map(str, labels or range(length))
            for labels, length in zip(self._labels(name), self.layout.shapes[name], strict=True)
        ]
        return ["_".join((name, *index)) for index in product(*axes)]

    def one(self, arm: int, given: Any, context: np.ndarray) -> float | np.ndarray:
        """One round's outcomes, checked: a float if ``is_scalar``, and otherwise a flat row."""
        if self.is_scalar:
            if type(given) is not float and type(given) is not int:
                given = self._number(given)
            if not self._first.surely_holds(arm, given):
                self._check_one(arm, np.array([self._first.as_number(given)]), context)
            return float(given)
        given, flat = self._by_name(given), np.full(self.layout.size, np.nan)
        is_settled = self._are_numbers and bool(given)
        for name, value in given.items():
            where, support = self.layout.slices[name], self.supports[name]
            if self.layout.shapes[name]:
                flat[where] = self._array(name, value).ravel()
            else:
                flat[where.start] = number = support.as_number(value)
                is_settled &= support.surely_holds(arm, number) and not self.needs[name]
        if not is_settled:
            self._check_one(arm, flat, context)
        return flat

    def _check_one(self, arm: int, flat: np.ndarray, context: np.ndarray) -> None:
        """Rounds in which nothing happened come again and again, and need only one check."""
        if (key := (arm, flat.tobytes(), context.tobytes())) in self._passed:
            return
        try:
            self.check(Rows(np.array([arm]), flat[None], context, np.ones(1)))
        except DataError as error:
            raise DataError(error.problem) from None
        if len(self._passed) >= _MOST_REMEMBERED:
            self._passed.clear()
        self._passed.add(key)

    def _number(self, given: Any) -> float:
        if isinstance(given, dict):
            given = self._by_name(given).get(self.names[0])
        return self._first.as_number(given)

    def check(self, rows: Rows) -> None:
        """Refuse a row of a table whose outcomes the model cannot take."""
        if not self.is_scalar and np.isnan(rows.outcomes).any():
            self._check_gaps(np.isnan(rows.outcomes))
        for outcome in self._in_order:
            outcome.support.check(rows)
        for possibility in self._possibilities:
            possibility.check(rows)

    def contains(self, other: "Outcomes", positions: np.ndarray) -> bool:
        """Whether every round of ``other``, with its arms at ``positions``, is possible here."""
        return not self._possibilities and all(
            other.layout.shapes.get(name) == self.layout.shapes[name]
            and support.contains(other.supports[name], positions)
            for name, support in self.supports.items()
        )

    def _check_gaps(self, is_missing: np.ndarray) -> None:
        _refuse(is_missing.all(axis=1), f"There is no outcome. Give one of {listing(self.names)}.")
        gaps = {name: is_missing[:, where] for name, where in self.layout.slices.items()}
        for outcome in self._in_order:
            name, is_seen = outcome.name, ~gaps[outcome.name].all(axis=1)
            if outcome.is_joint:
                _refuse(
                    is_seen & gaps[name].any(axis=1),
                    f"Part of {name!r} is missing, but this {outcome.support.family} likelihood "
                    "needs all of it. Give all or none, or make each element an outcome.",
                )
            for needed in self.needs[name]:
                _refuse(
                    is_seen & gaps[needed].any(axis=1),
                    f"{name!r} depends on {needed!r}, which is missing. Give both, or leave "
                    f"{name!r} out.",
                )

    def refuse_unknown(self, names: Iterable[Any]) -> None:
        if unknown := [name for name in names if name not in self.supports]:
            raise DataError(f"Unknown outcome {listing(unknown)}. They are {listing(self.names)}.")

    def _by_name(self, given: Any) -> dict[str, Any]:
        """Without those that are given as empty."""
        if isinstance(given, pd.Series) and len(self.names) > 1:
            given = given.to_dict()
        if not isinstance(given, Mapping) or (len(self.names) == 1 and self._is_labelled(given)):
            if len(self.names) > 1:
                example = ", ".join(f"{name!r}: ..." for name in self.names)
                raise DataError(
                    f"The model has several outcomes, so give a dict like {{{example}}}, "
                    f"not {given!r:.80}."
                )
            given = {self.names[0]: given}
        self.refuse_unknown(given)
        return {name: v for name, v in given.items() if v is not None and v is not pd.NA}

    def _is_labelled(self, given: Mapping[Any, Any]) -> bool:
        """Whether a dict holds the elements of a lone vector, by their labels."""
        return not self.is_scalar and self.names[0] not in given

    def _labels(self, name: str) -> list[Any]:
        return [
            self.coords[name].get(dim)
            for dim in [*self.coords[name], *[None] * len(self.layout.shapes[name])]
        ][: len(self.layout.shapes[name])]

    def _array(self, name: str, value: Any) -> np.ndarray:
        shape = self.layout.shapes[name]
        if isinstance(value, xr.DataArray) and set(value.dims) == set(self.coords[name]):
            value = value.transpose(*self.coords[name])
            value = value.to_pandas() if value.ndim <= 2 else value
        if isinstance(value, Mapping):
            value = pd.Series(value, dtype=object)
        if isinstance(value, pd.Series | pd.DataFrame) and value.ndim == len(shape):
            value = self._aligned(name, value)
        cells = np.ma.filled(np.ma.array(value, dtype=object), np.nan)
        is_empty = pd.isna(cells)
        if not cells.shape and is_empty:
            return np.full(shape, np.nan)
        if cells.shape != shape:
            raise DataError(f"The outcome {name!r} must have shape {shape}, not {cells.shape}.")
        return np.array(
            [*map(self.supports[name].as_number, np.where(is_empty, np.nan, cells).flat)]
        )

    def _aligned(self, name: str, value: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
        """In the model's order. An element that is left out is missing."""
        for axis, wanted in enumerate(self._labels(name)):
            given = value.axes[axis]
            if wanted is None or isinstance(given, pd.RangeIndex):
                continue
            if not given.is_unique or not set(given) <= set(wanted):
                raise DataError(
                    f"The outcome {name!r} is labelled {listing(list(given))}, but the model has "
                    f"{listing(wanted)}. Relabel it, or pass a plain array."
                )
            value = value.reindex(list(wanted), axis=axis)
        return value


def _refuse(is_bad: np.ndarray, problem: str) -> None:
    if is_bad.any():
        raise DataError(problem, row=int(is_bad.argmax()))
