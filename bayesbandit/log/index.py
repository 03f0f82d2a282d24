"""The ids of a log's rows, as text, with an index from each id to its row.

A dict of a million strings takes several times longer to fill than their file takes to read. So the
text stays in Arrow's layout, one run of bytes with offsets, under a hash table of row numbers.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bayesbandit.compiling import kernel

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_GOLDEN, _HALF, _LOW_HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32), np.uint64(2**32 - 1)
_BLOCK = 128  # Ids whose slots are fetched together. They then stay in the fastest cache.


class Texts(NamedTuple):
    """Text ``i`` is the UTF-8 in ``data[offsets[i]:offsets[i + 1]]``. An empty one is no id."""

    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, texts: pa.Array | pa.ChunkedArray) -> "Texts":
        array = pa.table([texts], ["id"])[0].cast(pa.large_string()).combine_chunks()
        _, offsets, data = array.buffers()
        offsets = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        return cls(np.frombuffer(data, np.uint8).copy(), offsets.copy())

    @classmethod
    def one(cls, text: str) -> "Texts":
        data = bytearray(text, "utf-8")
        return cls(np.frombuffer(data, np.uint8), np.array([0, len(data)]))

    def to_arrow(self) -> pa.Array:
        buffers = pa.py_buffer(self.offsets), pa.py_buffer(self.data)
        return pa.LargeStringArray.from_buffers(len(self.offsets) - 1, *buffers)


class Ids(NamedTuple):
    """Those of the first ``n`` rows. Any later row has none.

    More are written into the spare room beyond ``n``, so an earlier ``Ids`` stays as it was. A slot
    of ``table`` is 0, or holds half of a hash and then a row's number plus one.
    """

    data: np.ndarray
    offsets: np.ndarray
    n: int
    table: np.ndarray

    @classmethod
    def empty(cls, n_rows: int = 0, n_bytes: int = 0) -> "Ids":
        """With room for at least so many, in a table that is then two thirds full."""
        table = np.full(1 << (n_rows * 3 // 2).bit_length(), 0, np.uint64)
        offsets = np.zeros(len(table) * 2 // 3 + 1, np.int64)
        return cls(np.empty(n_bytes + 1, np.uint8), offsets, 0, table)

    def __bool__(self) -> bool:
        return bool(self.offsets[self.n])

    def copy(self) -> "Ids":
        """It has no spare room, so it builds a table of its own when it is first asked."""
        return Ids.empty()._replace(
            data=self.data[: self.offsets[self.n]], offsets=self.offsets[: self.n + 1], n=self.n
        )

    def texts(self, n_rows: int) -> Texts:
        offsets = np.pad(self.offsets[: self.n + 1], (0, n_rows - self.n), "edge")
        return Texts(self.data[: offsets[-1]], offsets)

    def placed(self, given: Texts, n_rows: int) -> tuple["Ids", np.ndarray]:
        """With these ids too, and the row of each: its own, or the next after ``n_rows``."""
        ids, places, done = self, np.empty(len(given.offsets) - 1, np.int64), 0
        while True:
            data, offsets, n, table = ids
            if len(table) > 1 and n_rows < len(offsets):
                if n < n_rows:
                    offsets[n : n_rows + 1] = offsets[n]
                n_rows, done = _place(data, offsets, n_rows, table, *given, places, done)
                ids = Ids(data, offsets, n_rows, table)
            if done == len(places) and ids.n == n_rows:
                return ids, places
            # A table is often the log over again, so room for all of it is made only when needed.
            n_more = len(places) - done if done or not n_rows else 1
            room = Ids.empty(n_rows + n_more + 1, 2 * (offsets[ids.n] + len(given.data)))
            ids = room.placed(ids.texts(n_rows), 0)[0]


@kernel()
def _place(
    data: np.ndarray,
    offsets: np.ndarray,
    n: int,
    table: np.ndarray,
    given: np.ndarray,
    starts: np.ndarray,
    places: np.ndarray,
    done: int,
) -> tuple[int, int]:
    """Fill ``places`` from ``done`` on, and append new ids while there is room.

    Returns the number of rows, and how many are done.
    """
    hashes, mask, row = np.empty(_BLOCK, np.uint64), len(table) - 1, -1
    while done < len(places):
        # An export lists the known rows in their order, and those need no table.
        if row + 1 < n and _is_same(data, offsets, row + 1, given, starts, done):
            places[done], row, done = row + 1, row + 1, done + 1
            continue
        first, last = done, min(done + _BLOCK, len(places))
        for i in range(first, last):
            value = _FNV_BASIS
            for at in range(starts[i], starts[i + 1]):
                value = (value ^ given[np.uint64(at)]) * _FNV_PRIME
            hashes[i - first] = (value ^ value >> _HALF) * _GOLDEN >> _HALF
        # Each read misses the cache. In loops of their own, the processor waits for many at once.
        for i in range(first, last):
            places[i] = np.int64(table[np.int64(hashes[i - first]) & mask] & _LOW_HALF)
        for i in range(first, last):
            places[i] = offsets[places[i]]
        for i in range(first, last):
            places[i] = data[min(places[i], len(data)) - 1]
        for i in range(first, last):
            start, length, code = starts[i], starts[i + 1] - starts[i], hashes[i - first]
            slot, row = np.int64(code) & mask, n
            while length and table[slot] and row == n:
                other = int(np.int64(table[slot] & _LOW_HALF)) - 1
                if table[slot] >> _HALF == code and other < n:
                    row = other if _is_same(data, offsets, other, given, starts, i) else n
                slot = (slot + 1) & mask
            if row == n:
                if n + 1 == len(offsets) or offsets[n] + length > len(data):
                    return n, done
                end = offsets[n]
                for k in range(length):
                    data[np.uint64(end + k)] = given[np.uint64(start + k)]
                offsets[n + 1], n = end + length, n + 1
                if length:
                    table[slot] = code << _HALF | np.uint64(n)
            places[i], done = row, i + 1
    return n, done


@kernel(inline="always")
def _is_same(
    data: np.ndarray, offsets: np.ndarray, row: int, given: np.ndarray, starts: np.ndarray, i: int
) -> bool:
    own, start, length = offsets[row], starts[i], starts[i + 1] - starts[i]
    is_same = length > 0 and offsets[row + 1] - own == length
    for k in range(length * is_same):
        is_same &= data[np.uint64(own + k)] == given[np.uint64(start + k)]
    return is_same
