"""Get the wanted columns out of a frame or a file, retyping nothing."""

import csv
import gzip
import os
import warnings
import zipfile
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from bayesbandit.errors import DataError
from bayesbandit.problem.arms import listing

type Table = pd.DataFrame | str | os.PathLike[str] | Any

MAX_ROWS = 100_000_000
MAX_FILE_BYTES = 8 * 2**30
_HEADER_WITHIN = 30
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Log:
    """The wanted columns by the names that were asked for, indexed as the user counts rows."""

    cells: pd.DataFrame
    file: str | None = None
    has_decimal_commas: bool = False

    def locate(self, error: DataError) -> DataError:
        """The error, with the row named as the user sees it."""
        if error.row is None:
            return error
        where = f" of {self.file}" if self.file else ""
        return DataError(f"Row {self.cells.index[error.row]}{where}: {error.problem}")


def read_log(table: Table, columns: Sequence[Hashable], n_text: int = 1) -> Log:
    """The first ``n_text`` of ``columns`` hold labels, which in a text file stay text."""
    if isinstance(table, Log):
        return table
    if isinstance(table, str | os.PathLike):
        return _read_file(Path(table).expanduser(), columns, n_text)
    if isinstance(table, Mapping):
        table = pd.DataFrame(table)
    elif hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame):
        raise TypeError(
            f"Expected a pandas or Polars DataFrame or a path, not {type(table).__name__}."
        )
    return Log(_from_frame(table, columns))


def _from_frame(frame: pd.DataFrame, columns: Sequence[Hashable]) -> pd.DataFrame:
    if len(frame) > MAX_ROWS:
        raise DataError(
            f"The table has {len(frame):,} rows; the limit is {MAX_ROWS:,}. Give it in parts."
        )
    if levels := [name for name in frame.index.names if name in columns and name not in frame]:
        frame = frame.assign(**{name: frame.index.get_level_values(name) for name in levels})
    return _select(frame, _positions(list(frame.columns), columns))


def _select(frame: pd.DataFrame, positions: Mapping[Hashable, int]) -> pd.DataFrame:
    if frame.iloc[:, next(iter(positions.values()))].hasnans:
        frame = frame.dropna(how="all")
    return frame.iloc[:, list(positions.values())].set_axis(list(positions), axis=1)


def _plain(name: object) -> str:
    return " ".join(str(name).replace("_", " ").split()).casefold()


def _positions(header: Sequence[object], columns: Sequence[Hashable]) -> dict[Hashable, int]:
    """An exact name wins. Otherwise case and spacing do not matter."""
    positions = {}
    for column in columns:
        found = [i for i, name in enumerate(header) if name == column]
        found = found or [i for i, name in enumerate(header) if _plain(name) == _plain(column)]
        if len(found) > 1:
            raise DataError(
                f"The table has {len(found)} columns named {column!r}. Rename all but one."
            )
        if not found:
            raise DataError(
                f"The table has no column {column!r}. Its columns are {listing(header)}."
            )
        positions[column] = found[0]
    return positions


def _matches(header: Iterable[object], columns: Sequence[Hashable]) -> int:
    return len({_plain(name) for name in header} & {_plain(column) for column in columns})


def _read_file(path: Path, columns: Sequence[Hashable], n_text: int) -> Log:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path.name} is larger than {MAX_FILE_BYTES >> 30} GiB. Give it in parts.")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".zip", ".json"):
        raise DataError(f"{suffix} files are not read. Save {path.name} as CSV, xlsx or Parquet.")
    try:
        if suffix in (".parquet", ".pq"):
            return Log(_from_frame(pd.read_parquet(path), columns), path.name)
        if suffix in (".xlsx", ".xlsm"):
            return _read_workbook(path, columns)
        return _read_text(path, columns, n_text)
    except UnicodeError:
        raise DataError(f"{path.name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except DataError:
        raise
    except (
        ValueError,
        EOFError,
        csv.Error,
        gzip.BadGzipFile,
        zlib.error,
        zipfile.BadZipFile,
    ) as error:
        cause = str(error).removeprefix("Error tokenizing data. C error: ").strip()
        raise DataError(f"{path.name} cannot be read: {cause}.") from None


def _read_text(path: Path, columns: Sequence[Hashable], n_text: int) -> Log:
    is_gzipped = path.suffix.lower() == ".gz"
    opener: Any = gzip.open if is_gzipped else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        lines = list(islice(file, _HEADER_WITHIN))
    candidates = [
        (number, delimiter, header)
        for delimiter in _DELIMITERS
        for number, header in enumerate(
            csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        )
    ]
    if not any(header for _, _, header in candidates):
        raise DataError(f"{path.name} is empty.")
    # The header is the first row that names the most of the wanted columns.
    number, delimiter, header = max(
        candidates, key=lambda c: (_matches(c[2], columns), len(c[2]) > 1, -c[0], len(c[2]))
    )
    positions = _positions(header, columns)
    as_text = list(positions.values())[: None if delimiter == ";" else n_text]
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        try:
            frame = pd.read_csv(
                path,
                sep=delimiter,
                names=range(len(header)),
                skiprows=number + 1,
                index_col=False,
                dtype=dict.fromkeys(as_text, pd.ArrowDtype(pa.string())),
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                encoding="utf-8-sig",
                compression="gzip" if is_gzipped else None,
            )
        except pd.errors.ParserWarning:
            raise DataError(
                f"Row {number + 2} of {path.name} has more cells than the header. "
                f"Put quotes around values that hold a {delimiter!r}."
            ) from None
    frame.index += number + 2
    return Log(_select(frame, positions), path.name, has_decimal_commas=delimiter == ";")


def _read_workbook(path: Path, columns: Sequence[Hashable]) -> Log:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        sheets = pd.read_excel(
            path,
            None,
            header=None,
            dtype=object,
            keep_default_na=False,
            na_values=[""],
            engine="openpyxl",
        )
    scores = {
        (name, number): _matches(sheet.iloc[number], columns)
        for name, sheet in sheets.items()
        for number in range(min(len(sheet), _HEADER_WITHIN))
    }
    if not scores:
        raise DataError(f"{path.name} is empty.")
    name, number = max(scores, key=scores.__getitem__)
    positions = _positions(list(sheets[name].iloc[number]), columns)
    holders = list(
        dict.fromkeys(
            sheet for (sheet, _), score in scores.items() if score == scores[name, number]
        )
    )
    if len(holders) > 1:
        raise DataError(
            f"The sheets {listing(holders)} of {path.name} all look like the log. Keep one."
        )
    frame = sheets[name].iloc[number + 1 :]
    return Log(_select(frame.set_axis(frame.index + 1), positions), path.name)
