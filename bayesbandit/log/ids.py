"""The ids of a log's rows, as text, with an index from each id to its row.

A dict of a million strings takes several times longer to fill than their file takes to read. So the
text stays in Arrow's layout, one run of bytes with offsets, under a hash table of row numbers.
"""

import re
from datetime import date
from decimal import Decimal
from numbers import Integral
from typing import NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError

# What pandas adds to a whole number in a column of floats, and to a date in a column of times.
_PADDING = {".0": r"^(0|-?[1-9]\d*)\.0$", " 00:00:00": r"^(\d{4}-\d\d-\d\d) 00:00:00$"}
_SEPARATOR = "[,\xa0\u202f]"  # Between thousands, as a spreadsheet may show a number.
_GROUPED = rf"^[1-9]\d?\d?({_SEPARATOR}\d\d\d)+$"
_MAY_NEED_CARE = re.compile(rf"^$|[+\0]|{_SEPARATOR}|[.:]0+$")
_LOST_DIGITS = "has been rounded, as long numbers are in floats. Keep ids as text or as integers."
_FAULTS = {
    r"^-?\d\.\d+[eE]\+\d+$": _LOST_DIGITS,
    r"\x00": "holds a NUL character, which cannot be saved. Remove it.",
}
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


def id_of(value: object) -> Texts:
    """One id, as ``ids_in`` would read it from a table."""
    text = _text(value)
    if not _MAY_NEED_CARE.search(text):
        return Texts.one(text)
    try:
        return _canonical(pa.array([text], pa.large_string()), "id", may_lack=False)
    except DataError as error:
        raise DataError(error.problem) from None


def ids_in(cells: pd.Series, may_lack: bool = False) -> Texts:
    """7, 7.0 and "7" are one id, and "007" is another."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    if cells.dtype == float and ((cells % 1 == 0) & (cells.abs() < 2**53)).all():
        cells = cells.astype(np.int64)
    if cells.dtype.kind in "iu" or pd.api.types.infer_dtype(cells) == "string":
        texts = pa.array(cells, from_pandas=True).cast(pa.large_string())
    else:
        texts = pa.array(_each_text(cells), pa.large_string())
    return _canonical(texts, cells.name, may_lack)


def _canonical(texts: pa.Array | pa.ChunkedArray, name: object, may_lack: bool) -> Texts:
    """A pattern is tried only if some id could match it, since that costs as much as reading."""
    texts = pc.utf8_trim_whitespace(texts).fill_null("")
    for ending, pattern in _PADDING.items():
        if pc.any(pc.ends_with(texts, ending)).as_py():
            texts = pc.replace_substring_regex(texts, pattern, r"\1")
    found = Texts.of(texts)
    # As signed bytes, NUL, the plus sign, the comma and all that is not ASCII are below a hyphen.
    if (found.data.view(np.int8) < ord("-")).any():
        for pattern, fault in _FAULTS.items():
            if (row := pc.index(pc.match_substring_regex(texts, pattern), True).as_py()) >= 0:
                raise DataError(f"The id {texts[row].as_py()!r} {fault}", row=row)
        if pc.any(is_grouped := pc.match_substring_regex(texts, _GROUPED)).as_py():
            digits = pc.replace_substring_regex(texts, _SEPARATOR, "")
            found = Texts.of(pc.if_else(is_grouped, digits, texts))
    if not may_lack and not (lengths := np.diff(found.offsets)).all():
        problem = f"{name!r} is empty. Give the row an id, or give it separately without one."
        raise DataError(problem, row=int(lengths.argmin()))
    return found


def _each_text(cells: pd.Series) -> list[str]:
    texts = []
    for row, (cell, is_empty) in enumerate(zip(cells.array, cells.isna(), strict=True)):
        try:
            texts.append("" if is_empty else _text(cell))
        except DataError as error:
            raise DataError(error.problem, row=row) from None
    return texts


def _text(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, Integral | UUID) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float | np.floating) and np.isfinite(value):
        if abs(np.spacing(value)) > 1:
            raise DataError(f"The id {value} {_LOST_DIGITS}")
        return str(int(value)) if value.is_integer() else str(value)
    if isinstance(value, Decimal) and value.is_finite():
        return f"{value:f}"
    if isinstance(value, date) and value is not pd.NaT:
        return str(value)
    raise DataError(f"{value!r:.80} cannot be an id. Use text or an integer.")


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
                other = np.int64(table[slot] & _LOW_HALF) - 1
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
