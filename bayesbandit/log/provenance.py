"""Where a log's rows came from, so that none is counted twice or saved over.

Equal rows prove nothing: two servers may each see a click on the same arm. So every row, and every
call that amends rows, has a *key*. Each copy of a log counts up from a random key of its own, and
the rows of a file count up from one that the file fixes, whoever reads it.
"""

import re
import secrets
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.log.reading import EXACT, UNCODED, Sheet, numbers_in
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.cells import numbers_if_any, utf8
from bayesbandit.schema.labels import plain
from bayesbandit.schema.rows import ODD, stirred

type Moment = tuple[int, int]
"""A point in the life of a log: its numbers of rows and of amendments. Neither ever falls."""

KEYS = 2**62
_FORMAT = re.compile(r"(\.(csv|tsv|txt|xlsx|xlsm|parquet|pq|gz|bz2|xz|zip|zst))+$", re.IGNORECASE)
_MIDNIGHT = " 00:00:00"  # A workbook keeps a date as a time.
_AS_FRAME = "read it with pandas and pass the frame: a frame that is given twice counts twice"
_SPACE = ord(" ")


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
    return str(row_hashes(sheet, columns).sum())


def row_hashes(sheet: Sheet, columns: Iterable[Hashable] | None = None) -> np.ndarray:
    # A column with no name only numbers the rows.
    names = {at: plain(name) for at, name in enumerate(sheet.frame) if name not in (None, "")}
    positions = names.keys() & (names if columns is None else map(sheet.position, columns))
    hashes = np.zeros(len(sheet.frame), np.uint64)
    for position in sorted(positions, key=names.__getitem__):
        cells = sheet.frame.iloc[:, position]
        codes, values = sheet.parsed.get(position, (UNCODED, cells))
        if not isinstance(values, np.ndarray):
            # Labels are few, and seldom worth the try.
            may_be_numbers = not len(codes) or len(numbers_in(values)) == len(values)
            cells = pd.Series(values, dtype=cells.dtype)
            values = numbers_if_any(cells, sheet.decimal, EXACT) if may_be_numbers else None
            values = _text_hashes(cells) if values is None else values
        salt = np.uint64(derived_seed(0, names[position]) % KEYS)
        _stir_in(np.ascontiguousarray(values), codes, salt, hashes)
    return hashes


def _text_hashes(cells: pd.Series) -> np.ndarray:
    """As floats, with NaN for an empty cell."""
    cells = cells.map(str, na_action="ignore") if cells.dtype == object else cells
    texts = pa.array(cells.astype(str), pa.large_string(), from_pandas=True)
    if pc.any(pc.ends_with(texts, _MIDNIGHT)).as_py():
        texts = pc.replace_substring(texts, _MIDNIGHT, "")
    return hashes_of(texts.fill_null(""))


def hashes_of(texts: pa.Array) -> np.ndarray:
    """Texts that differ only in their spaces have the same."""
    _hash_texts(*utf8(texts), values := np.empty(len(texts)))
    return values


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

    experiment: str = field(default_factory=lambda: uuid4().hex)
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

    def with_file(
        self,
        sheet: Sheet,
        columns: Sequence[Hashable],
        before: Moment,
        after: Moment,
        has_times: bool,
    ) -> "Provenance":
        """As ``with_source``, but a file whose rows were read before must have changed nothing."""
        name, used = name_of(sheet), digest_of(sheet, columns)
        # Under another name, a column that was not read may tell two days apart.
        is_all = sum(column not in (None, "") for column in sheet.frame) <= len(columns)
        rivals = [own.used for own in self.sources if is_all or own.name == name]
        whole = digest_of(sheet) if rivals and not is_all else used
        if used in rivals or self.has_read(sheet, whole):
            refuse_repeat(sheet.file, before, after, _AS_FRAME)
        # Times have been hashed as they were read, and a job first sees them as they were written.
        digest = used if is_all and not has_times else sheet.sha256 or used
        return self.with_source(Source(name, digest, used), before, after)

    def with_reading(self, reading: Mapping[str, Any]) -> "Provenance":
        return replace(self, reading={**self.reading, **reading})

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


def refuse_repeat(file: str | None, before: Moment, after: Moment, remedy: str) -> None:
    """For a file whose rows were read before. It may be given again if that changes nothing."""
    given = f"A file with exactly the rows of {file} was given before"
    if after[1] > before[1]:
        raise DataError(f"{given}, and would undo later amendments. If that is meant, {remedy}.")
    if after[0] > before[0]:
        raise DataError(f"{given}, and its rows are counted. If these are new rounds, {remedy}.")


def _new_key() -> int:
    return secrets.randbelow(KEYS)


# pandas has such hashes, but it would take as long over them as over reading the file.
@kernel()
def _stir_in(values: np.ndarray, codes: np.ndarray, salt: np.uint64, hashes: np.ndarray) -> None:
    for i in range(len(hashes)):
        value = values[codes[i]] if len(codes) else values[i]
        if not np.isnan(value):
            # Formats differ in the last digits that they keep.
            rounded = value if value == np.floor(value) else np.float32(value)
            hashes[i] = stirred(hashes[i] ^ salt, rounded)


@kernel()
def _hash_texts(data: np.ndarray, offsets: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(values)):
        bits = ODD
        for at in range(np.uint64(offsets[i]), np.uint64(offsets[i + 1])):
            bits = bits if data[at] <= _SPACE else (bits ^ data[at]) * ODD
        values[i] = np.nan if bits == ODD else bits
