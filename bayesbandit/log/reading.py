"""Get a table out of a frame or a file, with no row lost and no cell retyped."""

import csv
import hashlib
import io
import os
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, combinations, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
from pandas.io.common import get_handle, infer_compression

from bayesbandit.errors import DataError
from bayesbandit.schema.cells import TEXT, numbers
from bayesbandit.schema.clock import times_in
from bayesbandit.schema.labels import UNKNOWN, Labels, factorized, listing, plain, tidy

type Table = pd.DataFrame | str | os.PathLike[str] | Any

MAX_ROWS = 100_000_000
_GIB = 2**30
MAX_FILE_BYTES = 8 * _GIB
EXACT = 2**53
"""From here on, floats lack the last digits of whole numbers."""
UNCODED = np.empty(0, np.intp)
_HEADER_WITHIN = 30
_KINDS = {".parquet": "Parquet", ".pq": "Parquet", ".xlsx": "a workbook", ".xlsm": "a workbook"}
_NUMBER = re.compile(r"\W*\d([\d\s.,'’]|e[+-]?\d)*\W*|true|false|t|f")
_TOO_LONG = "It has more cells than the header. Put quotes, in pairs, around values with a {!r}."
_STRAY_QUOTE = (
    "A quote opens here and swallows the rows below. Remove it or, if they are lines of one "
    "cell, put them on one line."
)
_ABOVE = "It looks like data, above the header. Move the header up or, if it is a title, delete it."


@dataclass(frozen=True)
class Sheet:
    """Every column of a table, indexed as the user counts rows.

    Attributes
    ----------
    decimal : str
        The usual decimal mark of such a file.
    content : bytes
        Those that were read.
    titles : list
        The rows above the header.
    faults : dict
        For each column with a broken cell, what reading it raises.
    parsed : dict
        Each column that has been read: as codes with their labels, or ``UNCODED`` with its numbers.
    """

    frame: pd.DataFrame
    file: str | None = None
    decimal: str = "."
    content: bytes = field(default=b"", repr=False)
    titles: Sequence[Sequence[Any]] = ()
    faults: Mapping[int, DataError] = field(default_factory=dict)
    parsed: dict[int, tuple[np.ndarray, Any]] = field(default_factory=dict, init=False)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest() if self.content else ""

    def __contains__(self, column: Hashable) -> bool:
        return plain(column) in self._header[1]

    def __getitem__(self, column: Hashable) -> pd.Series:
        if (position := self.position(column)) in self.faults:
            raise self.faults[position]
        return self.frame.iloc[:, position].rename(column)

    def numbers(
        self, column: Hashable, is_whole: bool = False, may_lack: bool = False
    ) -> np.ndarray:
        values = numbers(self[column], self.decimal, is_whole, may_lack)
        self.parsed[self.position(column)] = UNCODED, values
        return values

    def times(self, column: Hashable, may_lack: bool) -> tuple[str, np.ndarray]:
        """Their kind, if there are any, and their numbers."""
        cells = self[column]
        times, is_read = np.full(len(cells), np.nan), cells.notna().to_numpy() | (not may_lack)
        kind, times[is_read] = times_in(cells[is_read], self.decimal) if is_read.any() else ("", [])
        self.parsed[self.position(column)] = UNCODED, times
        return kind, times

    def positions(self, column: Hashable, labels: Labels) -> np.ndarray:
        self.parsed[self.position(column)] = coded = factorized(cells := self[column])
        return labels.positions(cells, coded)

    def position(self, column: Hashable) -> int:
        """An exact name wins. Otherwise case and spacing do not matter."""
        header, by_plain = self._header
        alike = by_plain.get(plain(column), [])
        found = [i for i in alike if header[i] == column] or alike
        if len(found) > 1:
            raise DataError(f"The table has {len(found)} columns named {column!r}. Keep one.")
        if not found:
            raise DataError(
                f"The table has no column {column!r}. Its columns are {listing(header)}."
            )
        return found[0]

    @cached_property
    def _header(self) -> tuple[list[Hashable], dict[str, list[int]]]:
        """The names, and the positions of each plain one. A table may have thousands."""
        header, by_plain = self.frame.columns.tolist(), dict[str, list[int]]()
        for position, name in enumerate(header):
            by_plain.setdefault(plain(name), []).append(position)
        return header, by_plain

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if error.row is None:
                raise
            raise _in_row(self.frame.index[error.row], self.file, error.problem) from None


def read_table(
    table: Table,
    columns: Sequence[Hashable],
    optional: Sequence[Hashable] = (),
    arms: Labels | None = None,
) -> Sheet:
    """Read a table once.

    Parameters
    ----------
    table : DataFrame or path
    columns, optional : list
        Those that it must have, the arm's first, and those that it may. They tell the header.
    arms : Labels, optional
        The arms, if they are known. A title that names none of them is no row of data.
    """
    if isinstance(table, str | os.PathLike):
        table = _read_file(Path(table).expanduser(), columns, optional)
    elif not isinstance(table, Sheet):
        table = _read_frame(table, [*columns, *optional])
    if len(table.frame) > MAX_ROWS:
        raise DataError(f"The table has more than {MAX_ROWS:,} rows. Give it in parts.")
    if [column for column in columns if table[column].hasnans]:
        table = replace(table, frame=table.frame.dropna(how="all"))
    at = table.position(columns[0])
    first = [*table.frame.head(1).to_numpy(object).flat] if table.titles else []
    for row, cells in enumerate(table.titles, start=1):
        may_be_arm = len(cells) > at and cells[at] not in (None, "")
        may_be_arm = may_be_arm and (arms is None or arms.find(cells[at]) != UNKNOWN)
        if may_be_arm and len(cells) > 1 and numbers_in(cells) & numbers_in(first):
            raise _in_row(row, table.file, _ABOVE)
    return table


def _read_frame(table: Any, columns: Sequence[Hashable]) -> Sheet:
    if isinstance(table, Mapping):
        table = pd.DataFrame(table)
    elif hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Expected a DataFrame or a path, not {type(table).__name__}.")
    if levels := [name for name in table.index.names if name in columns and name not in table]:
        table = table.assign(**{name: table.index.get_level_values(name) for name in levels})
    return Sheet(table)


def _read_file(path: Path, columns: Sequence[Hashable], optional: Sequence[Hashable]) -> Sheet:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    _check_size(path.name, sum(part.stat().st_size for part in [path, *path.rglob("*")]))
    kind = _KINDS.get(path.suffix.lower(), "Parquet" if path.is_dir() else "UTF-8 text")
    # A file that is still being written must be known by the very bytes that were counted.
    content, wanted = b"" if path.is_dir() else path.read_bytes(), [*columns, *optional]
    try:
        if kind == "Parquet":
            source = io.BytesIO(content) if content else path
            # The file has the arms as codes, which are quicker to keep than to find again.
            sheet = _read_frame(pd.read_parquet(source, read_dictionary=[str(wanted[0])]), wanted)
        else:
            sheet = (_read_workbook if kind == "a workbook" else _read_text)(content, wanted, path)
    except (DataError, PermissionError, MemoryError):
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise DataError(
            f"{path.name} cannot be read: it is damaged, or not {kind} ({tidy(error)}). "
            "Save it again as 'CSV UTF-8', xlsx or Parquet, with that suffix."
        ) from error
    return replace(sheet, file=path.absolute().name, content=content)


def _check_size(name: str, n_bytes: int) -> None:
    if n_bytes > MAX_FILE_BYTES:
        raise DataError(f"{name} is larger than {MAX_FILE_BYTES // _GIB} GiB. Give it in parts.")


def _read_text(content: bytes, wanted: Sequence[Hashable], path: Path) -> Sheet:
    compression = infer_compression(path.name.lower(), "infer")
    with get_handle(io.BytesIO(content), "rb", compression=compression, is_text=False) as opened:
        data = b""
        while part := opened.handle.read(max(len(content), len(data))):
            _check_size(path.name, len(data := data + part))
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    lines = list(islice(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig"), _HEADER_WITHIN))
    if re.match(r'[\s\[]*\{\s*"', "".join(lines)):
        raise DataError(f"{path.name} holds JSON. Read it with pandas.read_json first.")
    heads = {d: list(csv.reader(lines, delimiter=d, skipinitialspace=True)) for d in ",;\t|"}
    (delimiter, number), *_ = _headers(heads, wanted, path)
    try:
        frame = pd.read_csv(
            io.BytesIO(data),
            sep=delimiter,
            skiprows=number,
            header=None,  # Read as a row, it sets the length that no other may exceed.
            dtype=TEXT,
            keep_default_na=False,
            na_values=["", " "],
            skip_blank_lines=False,
            skipinitialspace=f"{delimiter} " in lines[number],
        )
    except pd.errors.ParserError as error:
        if found := re.search(r"fields in line (\d+)", str(error)):
            raise _in_row(found[1], path.name, _TOO_LONG.format(delimiter)) from None
        if found := re.search(r"string starting at row (\d+)", str(error)):
            raise _in_row(int(found[1]) + 1, path.name, _STRAY_QUOTE) from None
        raise
    if frame.iloc[:, -1].hasnans:
        frame[0] = frame[0].mask(frame[0].str.isspace().fillna(False))
    sheet = _below_header(heads[delimiter][: number + 1], frame.iloc[1:])
    if b'"' in data and data.count(b"\n", 0, -1) >= number + len(frame):
        _refuse_swallowed_rows(sheet.frame, delimiter, path)
    return replace(sheet, decimal="," if delimiter == ";" else ".")


def _refuse_swallowed_rows(frame: pd.DataFrame, delimiter: str, path: Path) -> None:
    """Two stray quotes make one cell of all that lies between them.

    That shows where two lines of a row could each be a whole row, with numbers in like places.
    """
    breaks = [cells.str.contains("\n", regex=False, na=False) for _, cells in frame.items()]
    for row, *cells in frame[np.any(breaks, axis=0)].fillna("").itertuples():
        lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n")]
        shapes = [numbers_in(line) for line in lines if len(line) >= len(cells)]
        if any(one & other or one == other for one, other in combinations(shapes, 2)):
            raise _in_row(row, path.name, _STRAY_QUOTE)


def _read_workbook(content: bytes, wanted: Sequence[Hashable], path: Path) -> Sheet:
    stored = _worksheets(content, data_only=True)
    values = {name: [[cell.value for cell in row] for row in rows] for name, rows in stored.items()}
    (name, number), *others = _headers(values, wanted, path)
    frame = pd.DataFrame(dict(enumerate(zip_longest(*values[name]))), dtype=object)
    frame = frame.where(frame != "").iloc[number + 1 :]
    sheet = _below_header(values[name][: number + 1], frame)
    sheet.position(wanted[0])
    if rivals := [other for other, _ in others if other != name]:
        raise DataError(f"The sheets {name!r} and {rivals[0]!r} both look like the log. Keep one.")
    # A formula with no stored value is read as an empty cell, unless formulas are asked for.
    written = _worksheets(content, data_only=False) if frame.isna().any(axis=None) else stored
    faults: dict[int, DataError] = {}
    for cell, formula in zip(chain(*stored[name]), chain(*written[name]), strict=True):
        is_unstored = (formula.data_type, cell.data_type, cell.value) == ("f", "n", None)
        if (is_unstored or cell.data_type == "e") and cell.row > number:
            fault = f"It holds {cell.value or 'a formula with no stored value'}."
            error = _in_row(cell.row, path.name, f"{fault} Mend or recalculate it.")
            faults.setdefault(cell.column - 1, error)
    return replace(sheet, faults=faults)


def _worksheets(content: bytes, data_only: bool) -> dict[str, list[Any]]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        file = io.BytesIO(content)
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=data_only).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # Some writers state too few rows.
        return {sheet.title: list(sheet.rows) for sheet in sheets}


def _headers(heads: dict[str, Any], columns: Sequence[Hashable], path: Path) -> list[Any]:
    """The rows that name the most of the wanted columns, each as its key and its number."""
    wanted = set(map(plain, columns))
    scores = {
        (key, number): (len(wanted.intersection(map(plain, row))), len(row) > 1)
        for key, rows in heads.items()
        for number, row in enumerate(rows[:_HEADER_WITHIN])
        if any(row)
    }
    if not scores:
        raise DataError(f"{path.name} is empty.")
    best = max(scores.values())
    return [place for place, score in scores.items() if score == best]


def _below_header(head: Any, frame: pd.DataFrame) -> Sheet:
    *titles, header = head
    frame = frame.rename(columns=dict(enumerate(header)))
    return Sheet(frame.set_axis(range(len(head) + 1, len(head) + 1 + len(frame))), titles=titles)


def numbers_in(cells: Sequence[object]) -> set[int]:
    """The positions of those that look like numbers."""
    return {position for position, cell in enumerate(cells) if _NUMBER.fullmatch(plain(cell))}


def _in_row(row: object, file: str | None, problem: str) -> DataError:
    return DataError(f"Row {row}{f' of {file}' if file else ''}: {problem}")
