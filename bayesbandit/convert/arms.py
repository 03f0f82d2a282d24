"""Read the arms from the ``pm.Data`` that says which of them each row played."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from bayesbandit.errors import ModelError
from bayesbandit.model.indices import dims_of, indices_in, unwrapped
from bayesbandit.model.reading.copying import Copier, evaluated
from bayesbandit.schema.arms import listing

# With more distinct values than this, and no repeats to speak of, a column is a measurement.
_SURELY_ARMS = 20


class ArmColumn(NamedTuple):
    """``rows`` is what the ``pm.Data`` holds for each arm, and ``positions`` each row's arm."""

    labels: Sequence[Hashable]
    rows: np.ndarray
    positions: np.ndarray


def read_arms(copy: Copier, name: str) -> ArmColumn:
    """An index has an arm for each element that it could pick, and a dose one for each value."""
    source = copy.source
    if not isinstance(name, str):
        raise TypeError(f"arm must be the name of a pm.Data, not {name!r:.80}.")
    if (data := source.named_vars.get(name)) not in source.data_vars:
        raise ModelError(
            f"arm is {name!r}, which is not a pm.Data of the model. It has "
            f"{listing([v.name for v in source.data_vars]) or 'none'}. Wrap each row's arm, as in "
            f"idx = pm.Data('{name}_idx', idx), index by that, and pass arm='{name}_idx'."
        )
    values = evaluated(copy(data))
    if values.ndim == 2 and np.isin(values, [0, 1]).all() and np.all(values.sum(axis=1) == 1):
        dim = source.named_vars_to_dims.get(name, [None])[-1]
        labels = source.coords.get(dim) or range(values.shape[1])
        return ArmColumn(labels, np.eye(len(labels), dtype=values.dtype), values.argmax(axis=1))
    if values.ndim != 1:
        raise ModelError(
            f"The arm {name!r} has shape {values.shape}, but needs one number for each row, or "
            "a column for each arm with a single 1 in each row."
        )
    if not np.isfinite(values).all():
        raise ModelError(f"The arm {name!r} is missing in row {np.isfinite(values).argmin()}.")

    tables = [
        (copy.shape(table)[axis], sorted(dims_of(source, table, axis)))
        for index, table, axis in indices_in(source.observed_RVs)
        if unwrapped(index) is data
    ]
    if not tables:
        distinct, positions = np.unique(values, return_inverse=True)
        check_is_choice(name, len(distinct), len(values))
        return ArmColumn(distinct.tolist(), distinct, positions)
    n_arms = min(length for length, _ in tables)
    if (is_bad := (values < 0) | (values >= n_arms) | (values % 1 != 0)).any():
        raise ModelError(
            f"The arm {name!r} holds {values[is_bad][0]} in row {is_bad.argmax()}, but is an index "
            f"from 0 to {n_arms - 1}."
        )
    coords = [source.coords[dim] for length, dims in tables if length == n_arms for dim in dims]
    labels = next(filter(None, coords), range(n_arms))
    return ArmColumn(labels, np.arange(n_arms, dtype=values.dtype), values.astype(np.int64))


def check_is_choice(name: str, n_distinct: int, n_rows: int) -> None:
    if n_distinct > max(_SURELY_ARMS, n_rows / 2):
        raise ModelError(
            f"The arm {name!r} has {n_distinct:,} distinct numbers in {n_rows:,} rows, so it is no "
            "choice among a few. Name the data that says which arm each row played."
        )
