"""Read cells as numbers and as arms. What could be read two ways is refused."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesbandit.errors import DataError
from bayesbandit.schema.arms import Arms, listing

TEXT = pd.ArrowDtype(pa.string())
_THOUSANDS = {".": "[, \xa0\u202f'’]", ",": "[. \xa0\u202f'’]"}
_NUMBER = r"[+-]?([1-9]\d?\d?({0}\d\d\d)+([{1}]\d*)?|\d+[{1}]?\d*|[{1}]\d+)(e[+-]?\d+)?"
_DOUBTFUL = r"[+-]?[1-9]\d?\d?[.,]\d\d\d"
_TWO_WAYS = "which may have thousands or decimals. Remove the separator, or add a fourth decimal."
# How R, NumPy and databases write a missing number.
_GAPS = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "\\N"]
_TRUTH = {"true": "1", "false": "0"}


def tidy(label: object) -> str:
    """Without the differences that nobody can see."""
    return unicodedata.normalize("NFC", " ".join(str(label).split()))


def plain(name: object) -> str:
    return tidy(str(name).replace("_", " ")).casefold()


def numbers(cells: pd.Series, decimal: str, is_whole: bool = False) -> np.ndarray:
    """``decimal`` is the file's usual mark, for a column that does not show its own."""
    _refuse_empty(cells)
    try:
        values = (cells if cells.dtype.kind in "fiub" else _cast(cells)).to_numpy(float)
    except (ValueError, TypeError, NotImplementedError):
        values = _parse(cells, decimal, is_whole)
    if is_whole and (values != (whole := values.round())).any():
        # A count that was worked out from a rate is off in its last digits.
        return np.where(np.isclose(values, whole, rtol=1e-13, atol=0), whole, values)
    return values


def numbers_or_gaps(cells: pd.Series, decimal: str, is_whole: bool = False) -> np.ndarray:
    """With NaN for each empty cell."""
    is_gap = cells.isna()
    if pd.api.types.is_string_dtype(cells.dtype):
        is_gap |= cells.isin(_GAPS)
    if not is_gap.any():
        return numbers(cells, decimal, is_whole)
    filled, values = np.flatnonzero(~is_gap), np.full(len(cells), np.nan)
    try:
        values[filled] = numbers(cells.iloc[filled], decimal, is_whole) if len(filled) else []
    except DataError as error:
        raise DataError(error.problem, None if error.row is None else filled[error.row]) from None
    return values


def _cast(cells: pd.Series) -> pd.Series:
    """The quick way, for integers and for decimals whose mark is clear from the first rows."""
    text = cells.astype(TEXT)
    mark = _decimal_mark(text.head(1000))
    if mark == "," and not text.str.contains(r"\.").any():
        text = text.str.replace(",", ".")
    dtype = "double[pyarrow]" if mark else "int64[pyarrow]"
    text.head(1000).astype(dtype)  # The whole column would be slow to fail.
    return text.astype(dtype)


def _parse(cells: pd.Series, decimal: str, is_whole: bool) -> np.ndarray:
    codes, distinct = _factorize(cells)
    is_number = np.array([isinstance(cell, Real | Decimal | np.bool_) for cell in distinct])
    text = pd.Series(map(str, distinct), dtype=TEXT).mask(is_number, "0").str.lower()
    text = text.str.strip().replace(_TRUTH).str.replace("\N{MINUS SIGN}", "-")
    currency = "".join(c for c in text[0] if unicodedata.category(c) == "Sc")
    if currency and text.str.contains(currency, regex=False).all():
        text = text.str.replace(rf"^(-?)[{currency}]\pZ?|\pZ?[{currency}]$", r"\1", regex=True)
    if (mark := _decimal_mark(text)) is None:
        is_doubtful = text.str.fullmatch(_DOUBTFUL)
        # Counts and prices have no three decimals, and what writes 950 does not write 1.2 as 1.200.
        is_padded = not is_doubtful.all() and text[is_doubtful].str.endswith("0").any()
        if not (is_whole or currency or is_padded):
            is_doubtful &= ~text.str.contains(decimal, regex=False)
        _refuse(cells, codes, is_doubtful, _TWO_WAYS)
        mark = decimal
    fits = text.str.fullmatch(f"({_NUMBER.format(_THOUSANDS[mark], mark)}|[+-]?inf(inity)?)")
    _refuse(cells, codes, ~fits, f"which is not a plain number like 1234{mark}5.")
    text = text.str.replace(_THOUSANDS[mark], "", regex=True).str.replace(",", ".")
    values = text.astype("double[pyarrow]").to_numpy(float, copy=True)
    values[is_number] = [distinct[code] for code in np.flatnonzero(is_number)]
    return values[codes]


def _decimal_mark(text: pd.Series) -> str | None:
    """The mark that some cell shows to be the decimal one."""
    sure = text[text.str.contains("[.,]") & ~text.str.fullmatch(_DOUBTFUL)].str
    return next((m for m in ".," if sure.fullmatch(_NUMBER.format(_THOUSANDS[m], m)).any()), None)


def arm_positions(cells: pd.Series, arms: Arms) -> np.ndarray:
    """A cell names the arm that it spells, or else the only one that it could stand for."""
    codes, distinct = _factorize(cells)
    exact = arms.by_text | {label: position for position, label in enumerate(arms.labels)}
    found = [[exact[cell]] if cell in exact else [] for cell in distinct]
    if not all(found):
        by_text, by_value = defaultdict(list), defaultdict(list)
        for position, label in enumerate(arms.labels):
            by_text[tidy(label)].append(position)
            by_value[_value(label)].append(position)
        for cell, positions in zip(distinct, found, strict=True):
            alike = by_value[_value(cell)]
            if isinstance(cell, str):  # The text "1.10" can be the number 1.1, but not other text.
                alike = by_text[tidy(cell)] or [i for i in alike if type(arms.labels[i]) is not str]
                alike = alike or by_text[re.sub(r"(?<=\d)\.0+$", "", tidy(cell))]
            positions[:] = positions or alike
    if (is_unknown := np.array([len(positions) != 1 for positions in found])).any():
        row = int(is_unknown[codes].argmax())
        problem = f"Unknown arm {distinct[codes[row]]!r}. The arms are {listing(arms.labels)}."
        raise DataError(problem, row=row)
    return np.ravel(found)[codes]


def _value(label: object) -> Hashable:
    """The number or time that a label stands for, however it is written."""
    text = _TRUTH.get(plain(label), tidy(label)).removesuffix(" 00:00:00")
    with suppress(ArithmeticError):
        return +Decimal(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return text


def label_texts(cells: pd.Series) -> np.ndarray:
    """Labels that no model has named yet."""
    codes, distinct = _factorize(cells)
    texts = [tidy(int(c) if isinstance(c, float) and c.is_integer() else c) for c in distinct]
    _refuse(cells, codes, [not text for text in texts], "which is blank. Fill it in.")
    return np.array(texts, dtype=object)[codes]


def ordered_labels(texts: np.ndarray | pd.Series) -> list[str]:
    """The distinct labels: in order of value if all are digits, and otherwise as they come."""
    labels = list(pd.unique(texts))
    return sorted(labels, key=int) if all(label.isdecimal() for label in labels) else labels


def arms_in(cells: pd.Series) -> list[str]:
    """The arms of a log, of which no two differ only as a slip in typing would make them."""
    texts = label_texts(cells)
    first: dict[str, str] = {}
    for label in (labels := ordered_labels(texts)):
        key = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label).casefold()))
        if (twin := first.setdefault(re.sub(r"\.0*$", "", key), label)) != label:
            problem = f"{label!r} looks like {twin!r}. Spell them alike, or rename one."
            raise DataError(problem, row=int(np.argmax(texts == label)))
    return labels


def _factorize(cells: pd.Series) -> tuple[np.ndarray, list[Any]]:
    _refuse_empty(cells)
    try:
        codes, distinct = cells.factorize()
    except (TypeError, NotImplementedError):
        raise DataError(f"{cells.name!r} holds lists. Give each number a column.") from None
    return codes, distinct.tolist()


def _refuse_empty(cells: pd.Series) -> None:
    if cells.hasnans:
        row = int(cells.isna().to_numpy().argmax())
        raise DataError(f"{cells.name!r} is empty (NaN). Fill it in, or remove the row.", row=row)


def _refuse(cells: pd.Series, codes: np.ndarray, is_bad: Any, reason: str) -> None:
    if (is_bad := np.asarray(is_bad, bool)).any():
        row = int(is_bad[codes].argmax())
        raise DataError(f"{cells.name!r} holds {cells.iloc[row]!r}, {reason}", row=row)
