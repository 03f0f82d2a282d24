"""Read ids as text, so that each is the same in a call, a frame and a file."""

import re
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from numbers import Integral
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesbandit.errors import DataError
from bayesbandit.schema.cells import utf8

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


def id_of(value: object) -> str:
    """One id, as ``ids_in`` would read it from a table."""
    if not _MAY_NEED_CARE.search(text := _text(value)):
        return text
    try:
        return ids_in([pd.Series([text], name="id")])[0]
    except DataError as error:
        raise DataError(error.problem) from None


def ids_in(columns: Sequence[pd.Series], may_lack: bool = False) -> np.ndarray:
    """7, 7.0 and "7" are one id, and "007" is another. Several columns are joined by bars."""
    texts = [_canonical(cells, may_lack) for cells in columns]
    if len(texts) > 1:
        escaped = [pc.replace_substring_regex(own, r"[\\|]", r"\\\0") for own in texts]
        texts = [pc.binary_join_element_wise(*escaped, pa.scalar("|", pa.large_string()))]
    return texts[0].to_numpy(zero_copy_only=False)


def _canonical(cells: pd.Series, may_lack: bool) -> pa.Array | pa.ChunkedArray:
    """A pattern is tried only if some id could match it, since that costs as much as reading."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    if cells.dtype == float and ((cells % 1 == 0) & (cells.abs() < 2**53)).all():
        cells = cells.astype(np.int64)
    is_plain = cells.dtype.kind in "iu" or pd.api.types.infer_dtype(cells) == "string"
    texts = pa.array(cells if is_plain else _each_text(cells), from_pandas=True)
    texts = pc.utf8_trim_whitespace(texts.cast(pa.large_string())).fill_null("")
    for ending, pattern in _PADDING.items():
        if pc.any(pc.ends_with(texts, ending)).as_py():
            texts = pc.replace_substring_regex(texts, pattern, r"\1")
    data, offsets = utf8(texts)
    if not may_lack and not (lengths := np.diff(offsets)).all():
        problem = f"{cells.name!r} is empty. Give the row an id, or give it separately without one."
        raise DataError(problem, row=int(lengths.argmin()))
    # As signed bytes, NUL, the plus sign, the comma and all that is not ASCII are below a hyphen.
    if data.view(np.int8).min(initial=ord("-")) >= ord("-"):
        return texts
    for pattern, fault in _FAULTS.items():
        if (row := pc.index(pc.match_substring_regex(texts, pattern), True).as_py()) >= 0:
            raise DataError(f"The id {texts[row].as_py()!r} {fault}", row=row)
    digits = pc.replace_substring_regex(texts, _SEPARATOR, "")
    return pc.if_else(pc.match_substring_regex(texts, _GROUPED), digits, texts)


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
