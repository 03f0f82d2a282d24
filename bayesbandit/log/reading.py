"""Get a table out of a frame or a file, with no row lost and no cell retyped."""

import csv
import gzip
import hashlib
import io
import os
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.log.cells import TEXT, plain, tidy
from bayesbandit.schema.arms import listing

type Table = pd.DataFrame | str | os.PathLike[str] | Any

MAX_ROWS = 100_000_000
MAX_FILE_BYTES = 8 * 2**30
_HEADER_WITHIN = 30
_KINDS = {".parquet": "Parquet", ".pq": "Parquet", ".xlsx": "a workbook", ".xlsm": "a workbook"}
_TOO_LONG = "It has more cells than the header. Put quotes, in pairs, around values with a {!r}."
_STRAY_QUOTE = "A quote opens here and swallows the rows below. Remove it."


@dataclass(frozen=True)
class Sheet:
    """Every column of a table, indexed as the user counts rows. ``digest`` is its file's."""

    frame: pd.DataFrame
    file: str | None = None
    decimal: str = "."
    digest: str | None = None

    def __contains__(self, column: Hashable) -> bool:
        return bool(_present([column], list(self.frame)))

    def __getitem__(self, column: Hashable) -> pd.Series:
        return self.frame.iloc[:, self.position(column)].rename(column)

    def position(self, column: Hashable) -> int:
        return _position(column, list(self.frame))

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if error.row is None:
                raise
            raise _in_row(self.frame.index[error.row], self.file, error.problem) from None


def read_table(
    table: Table, columns: Sequence[Hashable], optional: Sequence[Hashable] = ()
) -> Sheet:
    """``columns``, of which the arm's comes first, tell the header from a title.

    So do the ``optional`` ones, which the table may lack.
    """
    if isinstance(table, Sheet):
        return table
    if isinstance(table, str | os.PathLike):
        sheet = _read_file(path := Path(table).expanduser(), columns, optional)
        with path.open("rb") as file:
            return replace(sheet, digest=hashlib.file_digest(file, "sha256").hexdigest())
    if isinstance(table, Mapping):
        table = pd.DataFrame(table)
    elif hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Expected a DataFrame or a path, not {type(table).__name__}.")
    if levels := [n for n in table.index.names if n in [*columns, *optional] and n not in table]:
        table = table.assign(**{name: table.index.get_level_values(name) for name in levels})
    return _without_blank_rows(Sheet(table), columns)


def _present(columns: Sequence[Hashable], header: Sequence[object]) -> list[Hashable]:
    names = set(map(plain, header))
    return [column for column in columns if plain(column) in names]


def _position(column: Hashable, header: Sequence[object]) -> int:
    """An exact name wins. Otherwise case and spacing do not matter."""
    found = [i for i, name in enumerate(header) if name == column]
    found = found or [i for i, name in enumerate(header) if plain(name) == plain(column)]
    if len(found) > 1:
        raise DataError(f"The table has {len(found)} columns named {column!r}. Keep one.")
    if not found:
        raise DataError(f"The table has no column {column!r}. Its columns are {listing(header)}.")
    return found[0]


def _without_blank_rows(sheet: Sheet, columns: Sequence[Hashable]) -> Sheet:
    if len(sheet.frame) > MAX_ROWS:
        raise DataError(f"The table has more than {MAX_ROWS:,} rows. Give it in parts.")
    has_gaps = [sheet[column].hasnans for column in columns]
    return replace(sheet, frame=sheet.frame.dropna(how="all")) if any(has_gaps) else sheet


def _read_file(path: Path, columns: Sequence[Hashable], optional: Sequence[Hashable]) -> Sheet:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path.name} is larger than {MAX_FILE_BYTES >> 30} GiB. Give it in parts.")
    kind = _KINDS.get(path.suffix.lower(), "UTF-8 text")
    try:
        if kind == "Parquet":
            return replace(read_table(pd.read_parquet(path), columns, optional), file=path.name)
        read = _read_workbook if kind == "a workbook" else _read_text
        return _without_blank_rows(read(path, columns, optional), columns)
    except (DataError, PermissionError, MemoryError):
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise DataError(
            f"{path.name} cannot be read: it is damaged, or not {kind} ({tidy(error)}). "
            "Save it again as 'CSV UTF-8', xlsx or Parquet, with that suffix."
        ) from error


def _read_text(path: Path, columns: Sequence[Hashable], optional: Sequence[Hashable]) -> Sheet:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        lines = list(islice(file, _HEADER_WITHIN))
        data = "".join([*lines, file.read()]).encode()
    if re.match(rb'[\s\[]*\{\s*"', data):
        raise DataError(f"{path.name} holds JSON. Read it with pandas.read_json first.")
    heads = {d: list(csv.reader(lines, delimiter=d, skipinitialspace=True)) for d in ",;\t|"}
    (delimiter, number), *_ = _headers(heads, [*columns, *optional], path)
    columns = [*columns, *_present(optional, heads[delimiter][number])]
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
    sheet = _below_header(heads[delimiter][: number + 1], frame.iloc[1:], columns, path)
    if b'"' in data and data.count(b"\n", 0, -1) >= number + len(frame):
        _refuse_swallowed_rows(sheet, delimiter, columns)
    return replace(sheet, decimal="," if delimiter == ";" else ".")


def _refuse_swallowed_rows(sheet: Sheet, delimiter: str, columns: Sequence[Hashable]) -> None:
    """Two stray quotes make one cell of all that lies between them."""
    frame = sheet.frame
    positions = [sheet.position(column) for column in columns]
    breaks = [cells.str.contains("\n", regex=False, na=False) for _, cells in frame.items()]
    for row, *cells in frame[np.any(breaks, axis=0)].fillna("").itertuples():
        lines = delimiter.join(cells).split("\n")
        if sum(_is_data(line.split(delimiter), positions) for line in lines) > 1:
            raise _in_row(row, sheet.file, _STRAY_QUOTE)


def _read_workbook(path: Path, columns: Sequence[Hashable], optional: Sequence[Hashable]) -> Sheet:
    stored = _worksheets(path, data_only=True)
    values = {name: [[cell.value for cell in row] for row in rows] for name, rows in stored.items()}
    (name, number), *others = _headers(values, [*columns, *optional], path)
    columns = [*columns, *_present(optional, values[name][number])]
    frame = pd.DataFrame(dict(enumerate(zip_longest(*values[name]))), dtype=object)
    frame = frame.where(frame != "").iloc[number + 1 :]
    sheet = _below_header(values[name][: number + 1], frame, columns, path)
    if rivals := [other for other, _ in others if other != name]:
        raise DataError(f"The sheets {name!r} and {rivals[0]!r} both look like the log. Keep one.")
    wanted = [sheet.position(column) for column in columns]
    # A formula with no stored value is read as an empty cell, unless formulas are asked for.
    written = _worksheets(path, data_only=False) if frame[wanted].isna().any(axis=None) else stored
    for cell, formula in zip(chain(*stored[name]), chain(*written[name]), strict=True):
        is_unstored = (formula.data_type, cell.data_type, cell.value) == ("f", "n", None)
        is_broken = is_unstored or cell.data_type == "e"
        if is_broken and cell.row > number and cell.column - 1 in wanted:
            fault = cell.value or "a formula with no stored value"
            raise _in_row(cell.row, path.name, f"It holds {fault}. Mend or recalculate it.")
    return sheet


def _worksheets(path: Path, data_only: bool) -> dict[str, list[Any]]:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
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


def _below_header(head: Any, frame: pd.DataFrame, columns: Sequence[Hashable], path: Path) -> Sheet:
    *titles, header = head
    positions = [_position(column, header) for column in columns]
    for row, cells in enumerate(titles, start=1):
        if _is_data(cells, positions) and (frame[positions[0]] == cells[positions[0]]).any():
            raise _in_row(row, path.name, "It is data, above the header. Move the header up.")
    frame = frame.rename(columns=dict(enumerate(header)))
    return Sheet(frame.set_axis(range(len(head) + 1, len(head) + 1 + len(frame))), path.name)


def _is_data(cells: Sequence[object], positions: list[int]) -> bool:
    return len(cells) > max(positions) and any(
        re.fullmatch(r"\W*\d[\de\W]*|true|false", plain(cells[i])) for i in positions[1:]
    )


def _in_row(row: object, file: str | None, problem: str) -> DataError:
    return DataError(f"Row {row}{f' of {file}' if file else ''}: {problem}")
