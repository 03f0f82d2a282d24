"""Where a log's rows came from, so that none is counted twice or saved over.

Equal rows prove nothing: two servers may each see a click on the same arm. So every row, and every
call that amends rows, has a *key*. Each copy of a log counts up from a random key of its own, and
the rows of a file count up from one that the file fixes, whoever reads it.
"""

import re
import secrets
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_string_dtype

from bayesbandit.compiling import kernel
from bayesbandit.log.reading import Sheet
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.cells import numbers_if_any, utf8
from bayesbandit.schema.labels import plain

type Moment = tuple[int, int]
"""A point in the life of a log: its numbers of rows and of amendments. Neither ever falls."""

KEYS = 2**62
_FORMAT = re.compile(r"(\.(csv|tsv|txt|xlsx|xlsm|parquet|pq|gz|bz2|xz|zip|zst))+$", re.IGNORECASE)
_MIDNIGHT = " 00:00:00"  # A workbook keeps a date as a time.
_ODD, _HALF, _SPACE = np.uint64(0x9E3779B97F4A7C15), np.uint64(32), ord(" ")


class Source(NamedTuple):
    """A file that was read, as it is in any format and with its rows in any order.

    Attributes
    ----------
    name : str
        Without its folder and its format. Files of format 2 may lack it, and ``used``.
    digest : str
        Of all of its columns or, where that would take too long, the SHA-256 of its bytes.
    used : str
        Of the columns that were read.
    """

    name: str
    digest: str
    used: str


def name_of(sheet: Sheet) -> str:
    return _FORMAT.sub("", sheet.file or "")


def digest_of(sheet: Sheet, columns: Iterable[Hashable] | None = None) -> str:
    """Of some columns, or of all. As a sum over rows, it does not depend on their order."""
    return f"{row_hashes(sheet, columns).sum():x}"


def row_hashes(sheet: Sheet, columns: Iterable[Hashable] | None = None) -> np.ndarray:
    # A column with no name only numbers the rows.
    named = {position for position, name in enumerate(sheet.frame) if name not in (None, "")}
    totals = np.zeros(len(sheet.frame), np.uint64)
    for position in named if columns is None else named & {*map(sheet.position, columns)}:
        cells = sheet.frame.iloc[:, position]
        if position in sheet.coded:
            codes, distinct = sheet.coded[position]
            hashes = np.zeros(len(distinct), np.uint64)
            _add_column(pd.Series(distinct, None, cells.dtype, cells.name), None, sheet, hashes)
            _add_coded(hashes, codes, totals)
        else:
            _add_column(cells, sheet.parsed.get(position), sheet, totals)
    _mix_each(totals)
    return totals


def _add_column(
    cells: pd.Series, values: np.ndarray | None, sheet: Sheet, totals: np.ndarray
) -> None:
    values = numbers_if_any(cells, sheet.decimal) if values is None else values
    salt = np.uint64(derived_seed(0, plain(cells.name)) % KEYS)
    if values is not None and np.fmax.reduce(np.abs(values), initial=0) < 2**53:
        return _add_numbers(np.ascontiguousarray(values), salt, totals)
    texts = pa.array(cells if is_string_dtype(cells) else cells.astype(str), from_pandas=True)
    if pc.any(pc.ends_with(texts, _MIDNIGHT)).as_py():
        texts = pc.replace_substring(texts, _MIDNIGHT, "")
    return _add_texts(*utf8(texts.fill_null("")), salt, totals)


@dataclass(frozen=True)
class Provenance:
    """It is replaced and never changed.

    Attributes
    ----------
    runs : tuple
        Each has a moment, and the key from which rows and amendments count up after it.
    reading : dict
        How logs are read: what later ones may leave out, and must not contradict. It fits in JSON.
    checksum : bytes
        That of a saved file of which this log is known to hold everything.
    """

    experiment: str = field(default_factory=partial(secrets.token_hex, 16))
    runs: tuple[tuple[Moment, int], ...] = field(default_factory=lambda: (((0, 0), _new_key()),))
    sources: tuple[Source, ...] = ()
    reading: Mapping[str, Any] = field(default_factory=dict)
    checksum: bytes = b""

    def branched(self, now: Moment, key: int | None = None) -> "Provenance":
        """With a new run from now on, as for a copy that goes its own way."""
        runs = self.runs[:-1] if self.runs[-1][0] == now else self.runs
        return replace(self, runs=(*runs, (now, _new_key() if key is None else key)))

    def with_source(self, source: Source, before: Moment, after: Moment) -> "Provenance":
        key = derived_seed(after[0] - before[0], source.name, source.used) % KEYS
        sources = tuple(dict.fromkeys([*self.sources, source]))
        return replace(self.branched(before, key).branched(after), sources=sources)

    def has_read(self, sheet: Sheet, digest: str, name: str | None = None) -> bool:
        """Whether a sheet with that digest was read before: under a name, if one is given."""
        return any(
            own.digest in (digest, sheet.sha256) and (name is None or own.name in (name, ""))
            for own in self.sources
        )

    def keys(self, now: Moment) -> list[np.ndarray]:
        """Of each row, and of each amendment."""
        moments, firsts = zip(*self.runs, strict=True)
        return [
            np.arange(ends[-1]) + np.repeat(firsts - ends[:-1], np.diff(ends))
            for ends in np.transpose([*moments, now])
        ]

    def with_keys(self, rows: np.ndarray, amendments: np.ndarray) -> "Provenance":
        """The inverse of ``keys``."""
        row_starts, starts = (
            np.flatnonzero(np.diff(keys, prepend=keys[:1]) != 1).tolist()
            for keys in (rows, amendments)
        )
        runs = [((start, 0), int(rows[start])) for start in row_starts]
        runs += [((len(rows), start), int(amendments[start])) for start in starts]
        return replace(self, runs=(*runs, ((len(rows), len(amendments)), _new_key())))


def _new_key() -> int:
    return secrets.randbelow(KEYS)


# pandas has such hashes, but it would take as long over them as over reading the file.
@kernel()
def _add_numbers(values: np.ndarray, salt: np.uint64, totals: np.ndarray) -> None:
    for i, value in enumerate(values):
        if not np.isnan(value):
            # Formats differ in the last digits that they keep.
            rounded = value if value == np.floor(value) else np.float32(value)
            totals[i] += _mixed(np.float64(rounded + 0.0).view(np.uint64) ^ salt)


@kernel()
def _add_texts(data: np.ndarray, offsets: np.ndarray, salt: np.uint64, totals: np.ndarray) -> None:
    for i in range(len(totals)):
        value = salt
        for at in range(np.uint64(offsets[i]), np.uint64(offsets[i + 1])):
            value = value if data[at] <= _SPACE else (value ^ data[at]) * _ODD
        totals[i] += _mixed(value) * np.uint64(value != salt)


@kernel()
def _add_coded(hashes: np.ndarray, codes: np.ndarray, totals: np.ndarray) -> None:
    for i, code in enumerate(codes):
        totals[i] += hashes[code]


@kernel()
def _mix_each(values: np.ndarray) -> None:
    for i, value in enumerate(values):
        values[i] = _mixed(value)


@kernel(inline="always")
def _mixed(value: np.uint64) -> np.uint64:
    for _ in range(3):
        value = (value ^ value >> _HALF) * _ODD
    return value ^ value >> _HALF
