"""Grids of hyperparameters, and the dimensions that they add to a study."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from numbers import Real
from typing import Any

import numpy as np


class Sweep:
    """A model or a bandit at every point of a grid, to use as agents or as worlds.

    Each keyword becomes a dimension of the study, named ``agent_<keyword>`` or ``world_<keyword>``.

    Examples
    --------
    >>> Sweep(functools.partial(models.gaussian, 10), mu=[-3, 0, 3], sigma=[0.1, 1, 10])
    """

    def __init__(self, function: Callable[..., Any], /, **grid: Iterable[Any]) -> None:
        if not callable(function) or not grid:
            raise TypeError(
                "Sweep takes a function and lists of its arguments, as in Sweep(f, sigma=[1, 2])."
            )
        self.function = function
        self.grid: dict[str, list[Any]] = {}
        for name, given in grid.items():
            values = (
                list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
            )
            if not values or len(set(map(repr, values))) < len(values):
                raise ValueError(
                    f"{name} must be a list of different values to sweep over, not {given!r}."
                )
            self.grid[name] = values


@dataclass(frozen=True)
class Entry:
    """One agent or world. It fills the cells at ``index``: all along a dimension it ignores."""

    label: str
    index: dict[str, int]
    make: Callable[[], Any]


class Side:
    """All the agents, or all the worlds, of a study."""

    def __init__(self, role: str, given: Any) -> None:
        self._role = role
        self._named = dict(given) if isinstance(given, Mapping) else {role: given}
        if not self._named:
            raise ValueError(f"Give at least one {role}.")
        self._grids: dict[str, list[Any]] = {}
        for sweep in (value for value in self._named.values() if isinstance(value, Sweep)):
            for name, values in sweep.grid.items():
                if repr(self._grids.setdefault(f"{role}_{name}", values)) != repr(values):
                    raise ValueError(
                        f"Two {role}s sweep {name!r} over different values. Use one list for both."
                    )
        self.coords = {role: _labels(list(self._named))} | {
            dim: _labels(v) for dim, v in self._grids.items()
        }
        self.size = prod(map(len, self.coords.values()))

    def entries(self) -> list[Entry]:
        entries = []
        for position, (name, value) in enumerate(self._named.items()):
            grid = value.grid if isinstance(value, Sweep) else {}
            for point in product(*(enumerate(values) for values in grid.values())):
                arguments = {key: argument for key, (_, argument) in zip(grid, point, strict=True)}
                index = {f"{self._role}_{key}": i for key, (i, _) in zip(grid, point, strict=True)}
                make = partial(value.function, **arguments) if grid else partial(_itself, value)
                label = f"{self._role} {name!r}" + (f" at {arguments}" if grid else "")
                entries.append(Entry(label, {self._role: position} | index, make))
        return entries


def _itself(value: Any) -> Any:
    return value


def _labels(values: list[Any]) -> np.ndarray:
    is_numeric = all(isinstance(value, Real) and not isinstance(value, bool) for value in values)
    return np.array(values if is_numeric else list(map(str, values)))
