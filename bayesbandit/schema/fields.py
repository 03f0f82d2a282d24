"""The outcomes and the contexts of a round: named arrays with labels, in one flat vector."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesbandit.errors import DataError
from bayesbandit.schema.labels import UNKNOWN, Labels, listing

DEFAULT_OUTCOME = "reward"
"""What is drawn and seen each round."""

VALUE = "expected_reward"
"""What an arm is worth, where that is not the mean of the outcome."""

SAFETY = "is_safe"
"""A guardrail: whether each arm may be settled on."""

RESERVED = ("arm", "repeats", "period", "id", "propensity")
"""The columns that a history has beside those of the outcomes and the contexts."""

TOTALS = ("trials", "mean", "sd")
"""Those that totals add to it."""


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


@dataclass(frozen=True)
class Field:
    """One outcome or context.

    Attributes
    ----------
    kind : {"outcome", "context"}
    coords : dict
        The labels, or None, of each of its leading dims.
    levels : Labels or None
        The labels that it takes, if it does. A flat table holds their positions.
    indexes : dict
        The labels, as text, of each dim that its values may be positions along.
    """

    kind: str
    name: str
    shape: tuple[int, ...]
    coords: Mapping[str, Sequence[Any] | None] = field(default_factory=dict)
    dtype: str = "float64"
    levels: Labels | None = None
    indexes: Mapping[str, list[str]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    @property
    def is_whole(self) -> bool:
        return np.dtype(self.dtype).kind in "iub"

    @cached_property
    def axes(self) -> list[Labels | None]:
        labelled = [None if own is None else Labels(dim, own) for dim, own in self.coords.items()]
        return [*labelled, *[None] * len(self.shape)][: len(self.shape)]

    @property
    def columns(self) -> list[str]:
        """A name for each element."""
        pairs = zip(self.axes, self.shape, strict=True)
        axes = [own.texts if own else map(str, range(length)) for own, length in pairs]
        return ["_".join((self.name, *index)) for index in product(*axes)]

    def places(self, labels: Sequence[Any], is_partial: bool = False) -> np.ndarray:
        """Where each element belongs of an array whose axes have these labels, or None."""
        places = np.arange(prod(self.shape)).reshape(self.shape)
        for axis, (own, given) in enumerate(zip(self.axes, labels, strict=False)):
            if own is None or given is None or isinstance(given, pd.RangeIndex):
                continue
            found = own.places(given)
            if UNKNOWN in found or len(set(found)) != len(found if is_partial else own):
                raise DataError(
                    f"The {self} is labelled {listing(list(given))} along {own.name!r}, but the "
                    f"model has {listing(own.labels)}. Relabel it, or pass a plain array."
                )
            places = places.take(found, axis)
        return places

    def unlabelled(self, value: Any, is_partial: bool = False) -> tuple[Any, np.ndarray]:
        """A value without its labels, and the ``places`` of the elements on its last axes."""
        labels: list[Any] = []
        if isinstance(value, xr.DataArray):
            is_named = set(self.coords) <= set(value.dims)
            value = value.transpose(..., *self.coords) if is_named else value
            value, labels = value.to_numpy(), [value.indexes.get(dim) for dim in value.dims]
        elif isinstance(value, pd.Series | pd.DataFrame):
            value, labels = value.to_numpy(), value.axes
        n_leading = len(labels) - len(self.shape)
        return value, self.places(labels[n_leading:] if n_leading >= 0 else [], is_partial)

    def given(self, values: np.ndarray) -> np.ndarray:
        """As a user would give them."""
        return values if self.levels is None else self.levels.at(values)

    def sources_in(self, other: "Field") -> np.ndarray:
        """For each element, the place of the same one in another model's field."""
        places = self.places([axis and axis.labels for axis in other.axes])
        if places.shape != other.shape:
            raise DataError(f"The {self} has shape {other.shape}, but {self.shape} in the model.")
        return places.argsort(axis=None)

    def relabelled(self, positions: np.ndarray, other: "Field") -> np.ndarray:
        """Positions among the labels that another model's field indexes, as those among these."""
        if self.levels is None or other.levels is None:
            for dim in self.indexes.keys() & other.indexes.keys():
                own, theirs = self.indexes[dim], other.indexes[dim]
                if own[: len(theirs)] != theirs[: len(own)]:
                    raise DataError(
                        f"The {self} may index {dim!r}, whose labels have changed, and cannot be "
                        f"matched to them. Begin {dim!r} with {listing(theirs)}, and add new "
                        "labels at the end."
                    )
            return positions
        if self.levels.texts == other.levels.texts:
            return positions
        used = positions.astype(np.intp)
        found = self.levels.places(other.levels.labels)[used]
        if lost := [other.levels.labels[i] for i in np.unique(used[found == UNKNOWN])]:
            raise DataError(
                f"The {self} has rows for {listing(lost)}, which the model's "
                f"{next(iter(self.indexes), self.name)!r} lacks. Keep those labels in it."
            )
        return found


class Fields:
    """Fields side by side in a flat row, in which ``layout`` places them. False if none."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self._fields = {own.name: own for own in fields}
        self.names = list(self._fields)
        self.layout = Layout({own.name: own.shape for own in self})

    def __iter__(self) -> Iterator[Field]:
        return iter(self._fields.values())

    def __len__(self) -> int:
        return len(self._fields)

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __getitem__(self, name: str) -> Field:
        return self._fields[name]

    def columns(self, name: str) -> list[str]:
        """What a history calls each element of a field."""
        return self[name].columns

    @property
    def all_columns(self) -> list[str]:
        return [column for name in self.names for column in self.columns(name)]

    def named(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """Each field of a flat table as a user would give it."""
        return {name: self[name].given(own) for name, own in self.layout.named(table).items()}

    def to_frame(self, table: np.ndarray) -> pd.DataFrame:
        """A flat table under the names of ``columns``."""
        frames = [
            pd.DataFrame(values.reshape(len(table), len(columns)), columns=columns)
            for name, values in self.named(table).items()
            for columns in [self.columns(name)]
        ]
        return pd.concat([pd.DataFrame(index=range(len(table))), *frames], axis=1)

    def translated(self, table: np.ndarray, other: "Fields") -> np.ndarray:
        """A flat table of another model's fields as one of these, with NaN for those it lacks."""
        result = np.full((len(table), self.layout.size), np.nan)
        for own in (own for own in self if own.name in other):
            theirs, where = other[own.name], other.layout.slices[own.name]
            values = table[:, where.start + own.sources_in(theirs)]
            result[:, self.layout.slices[own.name]] = own.relabelled(values, theirs)
        return result
