"""The rows of many populations, sorted out only when one of them is asked for."""

import copy

import numpy as np

from bayesbandit.schema.rows import FORGOTTEN, Rows

_LENGTH = 1024  # The rounds that may wait, which bounds the memory of a long study.


class Ledger:
    """Each population's merged rows, and after them the latest rounds of every replication.

    A population's own rows reach ``_since`` among those, and have since faded by ``_faded``.
    """

    def __init__(self, none: Rows, replications: int, n_blocks: int) -> None:
        self._n_blocks, self._end = n_blocks, 0
        self._merged = [none] * (replications * n_blocks)
        self._since, self._faded = np.zeros(len(self._merged), int), np.ones(len(self._merged))
        self._latest = Rows(
            *(np.zeros((replications, _LENGTH, *c.shape[1:]), c.dtype) for c in none.columns)
        )

    def __getitem__(self, index: int) -> Rows:
        if self._since[index] < self._end or self._faded[index] < 1:
            replication, block = divmod(index, self._n_blocks)
            old, new = (
                self._merged[index],
                self._latest[replication, self._since[index] : self._end],
            )
            new = new[new.arm == block] if self._n_blocks > 1 else new
            rows = Rows.concatenate(
                [old.with_weight(self._faded[index] * old.weight), new]
            ).merged()
            self[index] = rows if np.all(is_kept := rows.weight > FORGOTTEN) else rows[is_kept]
        return self._merged[index]

    def __setitem__(self, index: int, rows: Rows) -> None:
        self._merged[index], self._since[index], self._faded[index] = rows, self._end, 1.0

    def append(self, rows: Rows) -> None:
        """One row for each replication."""
        if self._end == _LENGTH:
            self._merged = [self[index] for index in range(len(self._merged))]
            self._end, self._since[:] = 0, 0
        for column, values in zip(self._latest.columns, rows.columns, strict=True):
            column[:, self._end] = values
        self._end += 1

    def fade(self, factor: float) -> None:
        self._latest.weight[:, : self._end] *= factor
        self._faded *= factor

    def copy(self) -> "Ledger":
        twin: Ledger = copy.copy(self)
        twin._merged, twin._latest = self._merged.copy(), self._latest.copy()
        twin._since, twin._faded = self._since.copy(), self._faded.copy()
        return twin
