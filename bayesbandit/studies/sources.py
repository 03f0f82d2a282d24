"""Where each round's contexts and available arms come from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from bayesbandit.errors import DataError
from bayesbandit.log.record import Log
from bayesbandit.schema.labels import Arms, listing

type ContextTable = Mapping[str, Any] | pd.DataFrame
type ContextSource = Callable[[np.random.Generator, int], ContextTable] | ContextTable
type ArmSource = Callable[[np.random.Generator, int], Any] | Iterable[Any]


def draw_contexts(
    source: ContextSource | None, rng: np.random.Generator, n: int
) -> Mapping[str, Any]:
    """``n`` rows of each context: from a function in time order, and from a table at random."""
    if source is None:
        return {}
    table = source(rng, n) if callable(source) else source
    if not isinstance(table, Mapping):
        raise TypeError(
            "contexts must be a DataFrame, a dict of arrays, or a function (rng, n) that returns "
            f"one, not {type(table).__name__}."
        )
    lengths = {name: np.shape(values)[:1] for name, values in table.items()}
    wanted = (n,) if callable(source) else max(lengths.values(), default=(1,))
    if wrong := [
        name for name, length in lengths.items() if length != wanted or length in [(), (0,)]
    ]:
        raise DataError(
            f"The context {wrong[0]!r} has shape {np.shape(table[wrong[0]])}, "
            f"but needs {max(wanted, default=n)} rows."
        )
    return table if callable(source) else _at(table, rng.integers(wanted[0], size=n))


def by_name(source: ContextSource, models: Sequence[pm.Model]) -> ContextSource:
    """The source with each frame turned into the contexts that these models have columns for."""
    axes: dict[str, tuple[list[Any] | None, tuple[int, ...]]] = {}
    for model in models:
        for data in getattr(model, "data_vars", ()):
            dim = next(iter(model.named_vars_to_dims.get(data.name, ())), None)
            labels = model.coords.get(dim)
            shape = np.shape(data.get_value() if hasattr(data, "get_value") else data.data)
            axes.setdefault(data.name, (labels and list(labels), shape))
    return partial(_drawn_by_name, source, axes) if callable(source) else _split(source, axes)


def from_history(log: Log) -> ContextSource | None:
    """The contexts of a bandit's own rounds, drawn at random."""
    if not (log.problem.contexts and log["repeats"].any()):
        return None
    table = log.problem.contexts.named(log["contexts"])
    return partial(_resampled, table, log["repeats"].cumsum())


def draw_available(source: ArmSource, arms: Arms, rng: np.random.Generator, n: int) -> np.ndarray:
    """A mask shaped (round, arm)."""
    given: Any = source(rng, n) if callable(source) else source
    if isinstance(given, pd.DataFrame):
        if (order := arms.order(columns := list(given.columns))) is None:
            raise DataError(
                f"available has the columns {listing(columns)}, but needs one for each arm: "
                f"{listing(arms.labels)}."
            )
        return _mask(given.to_numpy()[:, order.argsort()], arms, n)
    is_sequence = isinstance(given, Sequence | np.ndarray) and len(given) > 0
    if not (is_sequence and isinstance(given[0], list | set | np.ndarray)):
        return np.broadcast_to(arms.mask(given), (n, len(arms)))
    is_table = isinstance(given, np.ndarray) or all(np.shape(r) == (len(arms),) for r in given)
    table = np.asarray(given if is_table else [])
    if table.dtype == bool:
        return _mask(table, arms, n)
    if table.shape[1:] == (len(arms),) and np.isin(table, (0, 1)).all():
        if set(arms.labels) == {0, 1}:
            raise DataError("available may be a mask or the arms 0 and 1. Give True and False.")
        return _mask(table, arms, n)
    return _mask(np.array([arms.mask(labels) for labels in given]), arms, n)


def _mask(table: np.ndarray, arms: Arms, n: int) -> np.ndarray:
    if table.shape != (n, len(arms)) or not np.isin(table, (False, True)).all():
        raise DataError(
            f"available must have True or False for each of {n:,} rounds and {len(arms):,} arms, "
            f"not {table.dtype} shaped {table.shape}."
        )
    return table.astype(bool)


def _at(table: Mapping[str, Any], rows: np.ndarray) -> dict[str, Any]:
    return {
        name: values.iloc[rows]
        if hasattr(values, "iloc")
        else (values if hasattr(values, "dims") else np.asarray(values))[rows]
        for name, values in table.items()
    }


def _resampled(
    table: Mapping[str, Any], ends: np.ndarray, rng: np.random.Generator, n: int
) -> dict[str, Any]:
    return _at(table, ends.searchsorted(ends[-1] * rng.random(n), "right"))


def _drawn_by_name(
    source: Callable[..., Any], axes: Mapping[str, Any], rng: np.random.Generator, n: int
) -> Any:
    return _split(source(rng, n), axes)


def _split(table: Any, axes: Mapping[str, Any]) -> Any:
    """A vector's columns are named as in a history: by its labels, perhaps after its own name."""
    if not isinstance(table, pd.DataFrame):
        return table
    found: dict[str, Any] = {}
    for name, (labels, shape) in axes.items():
        if not shape and name in table:
            found[name] = table[name].to_numpy()
        elif len(shape) == 1:
            namings = [[f"{name}_{label}" for label in labels or range(shape[0])], labels]
            for columns in (c for c in namings if c and set(c) <= set(table.columns)):
                part = table[columns]
                found[name] = part.set_axis(labels, axis=1) if labels else part.to_numpy()
    if not found:
        raise DataError(
            f"No agent or world has a pm.Data for the columns {listing(list(table.columns))}. "
            "Check contexts=."
        )
    return found
