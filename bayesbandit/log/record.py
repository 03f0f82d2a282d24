"""Everything a bandit has seen, in order. A posterior is only a cache of this."""

import numpy as np
import pandas as pd
import xarray as xr

from bayesbandit.errors import DataError
from bayesbandit.policies.situation import Tally
from bayesbandit.problem.arms import listing
from bayesbandit.problem.reading.model_graph import BanditModel
from bayesbandit.problem.rows import ARM, CONTEXT, COUNT, REWARD, scaled

_CONTEXT_PREFIX = "context_"


class History:
    """Rows are first staged beyond the end, and count only once ``end`` is moved past them.

    Attributes
    ----------
    end : (int, int)
        The number of rows, and of periods. Each call of an update method is one period.
    """

    def __init__(self, model: BanditModel, discount: float) -> None:
        self._model, self.discount = model, discount
        self._rows = np.empty((1, 64, CONTEXT.start + model.contexts.layout.size))
        self._periods = np.empty(64, dtype=np.int64)
        self.end = (0, 0)
        self._tallied = self.end, Tally.empty(1, len(model.arms))

    @property
    def rows(self) -> np.ndarray:
        return self._rows[0, : self.end[0]]

    @property
    def periods(self) -> np.ndarray:
        return self._periods[: self.end[0]]

    def stage_one(self, arm: int, reward: float, repeats: int, context: np.ndarray) -> np.ndarray:
        at, period = self.end
        if at == len(self._periods):
            self._reserve(at + 1)
        rows = self._rows
        rows[0, at, ARM], rows[0, at, REWARD], rows[0, at, COUNT] = arm, reward, repeats
        if context.size:
            rows[0, at, CONTEXT] = context[0]
        self._periods[at] = period
        return rows[:, at : at + 1]

    def stage(self, rows: np.ndarray) -> np.ndarray:
        """The history may keep the array itself, which saves copying a large first log."""
        start, period = self.end
        stop = start + len(rows)
        if start == 0 and stop > len(self._periods):
            self._rows, self._periods = np.ascontiguousarray(rows)[None], np.full(stop, period)
            return self._rows
        self._reserve(stop)
        self._rows[0, start:stop], self._periods[start:stop] = rows, period
        return self._rows[:, start:stop]

    def weighted(self, start: int = 0) -> np.ndarray:
        """The rows from ``start`` on, with their counts discounted."""
        if self.discount == 1:
            return self.rows[start:]
        ages = self.end[1] - 1 - self.periods[start:]
        rows = scaled(self.rows[start:], self.discount**ages)
        return rows[rows[:, COUNT] > 1e-12]

    def pulls(self) -> np.ndarray:
        counts = np.bincount(
            self.rows[:, ARM].astype(np.intp), self.rows[:, COUNT], len(self._model.arms)
        )
        return counts.astype(np.int64)

    def tally(self) -> Tally:
        """Brought up to date only for the policies that ask."""
        (start, period), tally = self._tallied
        if (start, period) != self.end:
            # Row by row and period by period, so that the sums do not depend on when we were asked.
            periods = self.periods[start:] - period
            tally = tally.extended(self.rows[start:], periods, self.end[1] - period, self.discount)
            self._tallied = self.end, tally
        return tally

    def to_frame(self) -> pd.DataFrame:
        model, rows = self._model, self.rows
        columns = {
            "arm": model.arms.index[rows[:, ARM].astype(np.intp)],
            "reward": rows[:, REWARD],
            "repeats": rows[:, COUNT].astype(np.int64),
            "period": self.periods,
        }
        names = [column for name in model.contexts.names for column in model.contexts.columns(name)]
        return pd.concat(
            [pd.DataFrame(columns), pd.DataFrame(rows[:, CONTEXT], columns=names)], axis=1
        )

    def to_dataset(self) -> xr.Dataset:
        """The history by arm label and variable name, free of any one model's layout."""
        model, rows = self._model, self.rows
        dataset = xr.Dataset(
            {
                "arm_index": ("row", rows[:, ARM].astype(np.int32)),
                "reward": ("row", rows[:, REWARD].copy()),
                "repeats": ("row", rows[:, COUNT].astype(np.int64)),
                "period": ("row", self.periods.copy()),
            },
            coords={"arm": list(model.arms.by_text)},
            attrs={"periods": self.end[1]},
        )
        for position, (name, values) in enumerate(
            model.contexts.layout.named(rows[:, CONTEXT]).items()
        ):
            variable = f"{_CONTEXT_PREFIX}{position}"
            dims = [f"{variable}_axis_{axis}" for axis in range(values.ndim - 1)]
            labels = zip(dims, model.contexts.coords[name].values(), strict=False)
            coords = {dim: list(map(str, given)) for dim, given in labels if given is not None}
            dataset[variable] = xr.DataArray(
                values.copy(), coords, ["row", *dims], attrs={"name": name}
            )
        return dataset

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset, model: BanditModel, discount: float) -> "History":
        """Check a history against a model, which need not be the one that it was made under."""
        labels, seen = dataset["arm"].values.tolist(), dataset["arm_index"].values
        positions = np.array([model.arms.by_text.get(label, -1) for label in labels])
        if lost := [labels[i] for i in np.unique(seen) if positions[i] < 0]:
            raise DataError(
                f"The history has rewards for the arms {listing(lost)}, which the model lacks. "
                "Keep them in the model, and leave them out of available= when choosing."
            )
        stored = _stored_contexts(dataset)
        contexts = [
            _fitted_context(stored, name, model, len(seen)) for name in model.contexts.names
        ]
        flat = model.contexts.layout.join(contexts, (len(seen),))
        rows = np.column_stack([positions[seen], dataset["reward"], dataset["repeats"], flat])
        if len(rows):
            model.contexts.check(flat)
            model.support.check(rows)
        history = cls(model, discount)
        history.stage(rows)
        history.end = len(rows), int(dataset.attrs["periods"])
        history.periods[:] = dataset["period"].values
        return history

    def _reserve(self, n_rows: int) -> None:
        if n_rows > len(self._periods):
            capacity, used = max(n_rows, len(self._periods) * 3 // 2), self.end[0]
            rows, periods = (
                np.empty((1, capacity, self._rows.shape[2])),
                np.empty(capacity, np.int64),
            )
            rows[0, :used], periods[:used] = self.rows, self.periods
            self._rows, self._periods = rows, periods


def _stored_contexts(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    return {
        v.attrs["name"]: v for name, v in dataset.items() if str(name).startswith(_CONTEXT_PREFIX)
    }


def _fitted_context(
    stored: dict[str, xr.DataArray], name: str, model: BanditModel, n_rows: int
) -> np.ndarray:
    shape = model.contexts.layout.shapes[name]
    if not n_rows:
        return np.empty((0, *shape))
    if name not in stored:
        raise DataError(f"The model needs the context {name!r}, which the history did not record.")
    values = stored[name]
    for dim, wanted in zip(values.dims[1:], model.contexts.coords[name].values(), strict=False):
        if wanted is not None and dim in values.coords:
            labels = list(map(str, wanted))
            if unknown := [label for label in labels if label not in values.indexes[dim]]:
                raise DataError(
                    f"The history has no values of the context {name!r} for {listing(unknown)}."
                )
            values = values.sel({dim: labels}) if len(labels) == values.sizes[dim] else values
    if values.shape[1:] != shape:
        raise DataError(
            f"The context {name!r} has shape {values.shape[1:]} in the history, "
            f"but {shape} in the model."
        )
    return values.values
