"""The ids of a log's rows, as text, with an index from each id to its row.

A dict of a million strings takes several times longer to fill than their file takes to read. So the
text stays in Arrow's layout, one run of bytes with offsets, under a hash table of row numbers.
"""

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
_ROUNDED = r"^-?\d\.\d+[eE]\+\d+$"
_LOST_DIGITS = "has been rounded, as long numbers are in floats. Keep ids as text or as integers."
_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_GOLDEN, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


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
        """With room for so many, in a table that is then at most two thirds full."""
        table = np.zeros(1 << (n_rows * 3 // 2).bit_length(), np.uint64)
        return cls(np.empty(n_bytes, np.uint8), np.zeros(n_rows + 1, np.int64), 0, table)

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
        data, offsets, n, table = self
        places = np.empty(len(given.offsets) - 1, np.int64)
        most_rows, most_bytes = n_rows + len(places), offsets[n] + len(given.data)
        if most_rows >= len(offsets) or most_bytes > len(data):
            data, offsets, _, table = Ids.empty(2 * most_rows, 2 * most_bytes)
            _place(data, offsets, 0, table, *self.texts(n), np.empty(n, np.int64))
        if n < n_rows:
            offsets[n : n_rows + 1] = offsets[n]
        n = _place(data, offsets, n_rows, table, *given, places)
        return Ids(data, offsets, n, table), places


def id_of(value: object) -> Texts:
    """One id, as ``ids_in`` would read it from a table."""
    text = _text(value)
    if not text or "+" in text or text.endswith(tuple(_PADDING)):
        try:
            return ids_in(pd.Series([text], name="id"))
        except DataError as error:
            raise DataError(error.problem) from None
    return Texts.one(text)


def ids_in(cells: pd.Series, may_lack: bool = False) -> Texts:
    """7, 7.0 and "7" are one id, and "007" is another."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    if cells.dtype.kind in "iu" or pd.api.types.infer_dtype(cells) == "string":
        texts = pa.array(cells, from_pandas=True).cast(pa.large_string())
    else:
        texts = pa.array(_each_text(cells), pa.large_string())
    texts = pc.utf8_trim_whitespace(texts).fill_null("")
    for ending, pattern in _PADDING.items():
        if pc.any(pc.ends_with(texts, ending)).as_py():
            texts = pc.replace_substring_regex(texts, pattern, r"\1")
    found = Texts.of(texts)
    if (found.data == ord("+")).any():
        row = pc.index(pc.match_substring_regex(texts, _ROUNDED), True).as_py()
        if row >= 0:
            raise DataError(f"The id {texts[row]} {_LOST_DIGITS}", row=row)
    if not may_lack and not (lengths := np.diff(found.offsets)).all():
        problem = f"{cells.name!r} is empty. Give the row an id, or give it separately without one."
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
) -> int:
    """Fill ``places``, appending each id that is new. Returns the number of rows."""
    # Hashing first lets the processor wait for several slots of the table at once.
    hashes, mask = np.empty(len(places), np.uint64), len(table) - 1
    for i in range(len(places)):
        value = _FNV_BASIS
        for at in range(starts[i], starts[i + 1]):
            value = (value ^ given[at]) * _FNV_PRIME
        hashes[i] = (value ^ value >> _HALF) * _GOLDEN >> _HALF
    for i in range(len(places)):
        start, length, row = starts[i], starts[i + 1] - starts[i], n
        slot = np.int64(hashes[i]) & mask
        while length and table[slot] and row == n:
            other = np.int64(table[slot] & np.uint64(0xFFFFFFFF)) - 1
            if table[slot] >> _HALF == hashes[i] and other < n:
                is_same = offsets[other + 1] - offsets[other] == length
                for k in range(length * is_same):
                    is_same &= data[offsets[other] + k] == given[start + k]
                row = other if is_same else n
            slot = (slot + 1) & mask
        places[i] = row
        if row == n:
            for k in range(length):
                data[offsets[n] + k] = given[start + k]
            offsets[n + 1], n = offsets[n] + length, n + 1
            if length:
                table[slot] = hashes[i] << _HALF | np.uint64(n)
    return n
