"""Read cells as numbers and as labels. What could be read two ways is refused."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesbandit.errors import DataError
from bayesbandit.schema.labels import UNKNOWN, Labels, factorized, in_order, tidy

TEXT = pd.ArrowDtype(pa.string())
_THOUSANDS = {".": "[, \xa0\u202f'’]", ",": "[. \xa0\u202f'’]"}
_NUMBER = r"[+-]?([1-9]\d?\d?({0}\d\d\d)+([{1}]\d*)?|\d+[{1}]?\d*|[{1}]\d+)(e[+-]?\d+)?"
_DOUBTFUL = r"[+-]?[1-9]\d?\d?[.,]\d\d\d"
_TWO_WAYS = "which may have thousands or decimals. Remove the separator, or add a fourth decimal."
# How R, NumPy, databases and advertising tools write a missing number.
_GAPS = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "\\N", "--"]
_TRUTH = {"true": "1", "false": "0", "t": "1", "f": "0"}
_HEAD = 1000  # The rows that are tried first, since a whole column would be slow to fail.

EMPTY_NUMBER = (
    "is empty (NaN). Exports often leave zeros blank: if that is the cause, write 0, and "
    "otherwise fill it in. Leaving such rows out would bias the result."
)


def numbers(
    cells: pd.Series, decimal: str, is_whole: bool | None = False, may_lack: bool = False
) -> np.ndarray:
    """A column as floats.

    Parameters
    ----------
    cells : Series
    decimal : str
        The file's usual mark, for a column that does not show its own.
    is_whole : bool or None
        Whether it holds counts. With None, a cell that may have thousands is never refused.
    may_lack : bool
        Whether an empty cell is NaN, or is refused.
    """
    is_gap = cells.isna().to_numpy()
    if may_lack and pd.api.types.is_string_dtype(cells.dtype):
        is_gap = is_gap | cells.isin(_GAPS).to_numpy(bool)
    if is_gap.any():
        if not may_lack:
            raise DataError(f"{cells.name!r} {EMPTY_NUMBER}", int(is_gap.argmax()))
        filled, values = np.flatnonzero(~is_gap), np.full(len(cells), np.nan)
        try:
            values[filled] = numbers(cells.iloc[filled], decimal, is_whole) if len(filled) else []
        except DataError as error:
            raise DataError(error.problem, filled[error.row or 0]) from None
        return values
    try:
        cast = cells if cells.dtype.kind in "fiub" else _cast(cells)
        values, is_whole = cast.to_numpy(float), is_whole and cast.dtype.kind == "f"
    except (ValueError, TypeError, NotImplementedError):
        values = _parse(cells, decimal, is_whole)
    if is_whole and (values != (whole := values.round())).any():
        # A count that was worked out from a rate is off in its last digits.
        return np.where(np.isclose(values, whole, rtol=1e-13, atol=0), whole, values)
    return values


def numbers_if_any(cells: pd.Series, decimal: str, limit: float = np.nan) -> np.ndarray | None:
    """None for a column that holds anything but gaps and numbers, or one that reaches ``limit``."""
    try:
        for part in cells.head(_HEAD), cells:
            if (abs(values := numbers(part, decimal, None, may_lack=True)) >= limit).any():
                return None
        return values
    except DataError:
        return None


def utf8(texts: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all the texts, and the offset at which each begins and the last ends."""
    array = pa.table([texts], ["text"])[0].cast(pa.large_string()).combine_chunks()
    _, offsets, data = array.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def _cast(cells: pd.Series) -> pd.Series:
    """The quick way, for integers and for decimals whose mark is clear from the first rows."""
    text = cells.astype(TEXT)
    mark = _decimal_mark(text.head(_HEAD))
    if mark == "," and not text.str.contains(r"\.").any():
        text = text.str.replace(",", ".")
    dtype = "double[pyarrow]" if mark else "int64[pyarrow]"
    text.head(_HEAD).astype(dtype)
    if mark:
        return text.astype(dtype)
    data, offsets = utf8(pa.array(text))
    if data.max(initial=0) > ord("9"):
        raise ValueError("Arrow would read 0x10 as 16.")
    # Clicks, the commonest rewards, are single digits, and need no parser.
    are_digits = data.min(initial=ord("0")) >= ord("0") and (np.diff(offsets) == 1).all()
    return pd.Series(data - ord("0")) if are_digits else text.astype(dtype)


def _parse(cells: pd.Series, decimal: str, is_whole: bool | None) -> np.ndarray:
    codes, distinct = factorized(cells)
    is_number = np.array([isinstance(cell, Real | Decimal | np.bool_) for cell in distinct])
    text = pd.Series(map(str, distinct), dtype=TEXT).mask(is_number, "0").str.lower()
    text = text.str.strip().replace(_TRUTH).str.replace("\N{MINUS SIGN}", "-")
    is_nothing = text.str.fullmatch(r"0+([.,]0+)?")  # It is written alike in any format.
    currency = "".join(c for c in text[is_nothing.argmin()] if unicodedata.category(c) == "Sc")
    if currency and (text.str.contains(currency, regex=False) | is_nothing).all():
        text = text.str.replace(rf"^(-?)[{currency}]\pZ?|\pZ?[{currency}]$", r"\1", regex=True)
    if (mark := _decimal_mark(text)) is None:
        mark, is_doubtful = decimal, text.str.fullmatch(_DOUBTFUL)
        # Counts and prices have no three decimals, and what writes 950 does not write 1.2 as 1.200.
        is_padded = (~is_doubtful & ~is_nothing).any() and text[is_doubtful].str.endswith("0").any()
        has_thousands = bool(is_whole or currency or is_padded)
        # The file's own mark says decimals, and the other one thousands. The two must agree.
        disagree = is_doubtful & (text.str.contains(decimal, regex=False) == has_thousands)
        _refuse(cells, codes, disagree & (is_whole is not None), _TWO_WAYS)
    fits = text.str.fullmatch(f"({_NUMBER.format(_THOUSANDS[mark], mark)}|[+-]?inf(inity)?)")
    _refuse(cells, codes, ~fits, f"which is not a plain number like 1234{mark}5.")
    text = text.str.replace(_THOUSANDS[mark], "", regex=True).str.replace(",", ".")
    values = text.astype("double[pyarrow]").to_numpy(float, copy=True)
    values[is_number] = [distinct[code] for code in np.flatnonzero(is_number)]
    return values[codes]


def _decimal_mark(text: pd.Series) -> str | None:
    """The mark that some cell shows to be the decimal one."""
    if not (has_mark := text.str.contains("[.,]")).any():
        return None
    sure = text[has_mark & ~text.str.fullmatch(_DOUBTFUL)].str
    return next((m for m in ".," if sure.fullmatch(_NUMBER.format(_THOUSANDS[m], m)).any()), None)


def label_texts(cells: pd.Series) -> np.ndarray:
    """Labels that no model has named yet."""
    codes, distinct = factorized(cells)
    texts = [tidy(int(c) if isinstance(c, float) and c.is_integer() else c) for c in distinct]
    _refuse(cells, codes, [not text for text in texts], "which is blank. Fill it in.")
    return np.array(texts, dtype=object)[codes]


def with_labels_of(cells: pd.Series, known: Sequence[str]) -> list[str]:
    """Known labels, and those that a column adds. None may look like a slip for another."""
    texts, old = label_texts(cells), Labels("label", known)
    first = {_look(label): label for label in known}
    new = [label for label in pd.unique(texts) if old.find(label) == UNKNOWN]
    for label in new:
        if (twin := first.setdefault(_look(label), label)) != label:
            problem = f"{label!r} looks like {twin!r}. Spell them alike, or rename one."
            raise DataError(problem, row=int(np.argmax(texts == label)))
    return in_order([*known, *new]) if new else list(known)


def _look(label: str) -> str:
    shown = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label).casefold()))
    return re.sub(r"\.0*$", "", shown)


def _refuse(cells: pd.Series, codes: np.ndarray, is_bad: Any, reason: str) -> None:
    if (is_bad := np.asarray(is_bad, bool)).any():
        row = int(is_bad[codes].argmax())
        raise DataError(f"{cells.name!r} holds {cells.iloc[row]!r}, {reason}", row=row)
