"""Read cells as numbers and as arms. What could be read two ways is refused."""

import re
from collections import Counter
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.problem.arms import Arms, listing

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_TOTAL = re.compile(
    r"((grand |sub)?totals?|total (général|general|geral)|totale|totaal|sum|summe|gesamt\w*):?",
    re.I,
)
_TRUTH = {"true": 1.0, "false": 0.0}


def numbers(cells: pd.Series, has_decimal_commas: bool, is_whole: bool = False) -> np.ndarray:
    _refuse_empty(cells)
    if cells.dtype.kind in "fiub":
        return cells.to_numpy()
    codes, distinct = _factorize(cells)
    texts = [
        cell.strip().replace("\N{MINUS SIGN}", "-") if isinstance(cell, str) else cell
        for cell in distinct
    ]
    # A mark is the decimal one if some value has it where no thousands separator could stand.
    plain = [
        t
        for t in texts
        if isinstance(t, str) and _NUMBER.fullmatch(t) and not _GROUPED.fullmatch(t)
    ]
    marks = {mark for mark in ".," if any(mark in text for text in plain)}
    if not marks and not is_whole:
        marks = {"," if has_decimal_commas else "."}

    values = np.empty(len(texts))
    for code, text in enumerate(texts):
        if isinstance(text, Real | Decimal | np.bool_):
            values[code] = text
        elif isinstance(text, str) and text.lower() in _TRUTH:
            values[code] = _TRUTH[text.lower()]
        elif not (isinstance(text, str) and _NUMBER.fullmatch(text)):
            raise _at(codes, code, f"{cells.name!r} holds {text!r}, which is not a plain number.")
        elif _GROUPED.fullmatch(text) and marks != {text[-4]}:
            problem = (
                f"{cells.name!r} holds {text!r}, where {text[-4]!r} could mark thousands or "
                "decimals. Save the numbers without thousands separators."
            )
            raise _at(codes, code, problem)
        else:
            values[code] = float(text.replace(",", "."))
    return values[codes]


def arm_positions(cells: pd.Series, arms: Arms) -> np.ndarray:
    _refuse_empty(cells)
    codes, distinct = _factorize(cells)
    exact = {label: position for position, label in enumerate(arms.labels)}
    # A number in a cell can stand for a label of digits, but not if it could be "7" or "007".
    as_numbers = {
        position: float(text)
        for text, position in arms.by_text.items()
        if re.fullmatch(r"-?\d{1,15}", text)
    }
    counts = Counter(as_numbers.values())
    by_number = {number: position for position, number in as_numbers.items() if counts[number] == 1}
    positions = np.empty(len(distinct), dtype=np.min_scalar_type(len(arms)))
    for code, cell in enumerate(distinct):
        if isinstance(cell, str):
            forms = [cell, cell.strip(), _tidy(cell), re.sub(r"(?<=\d)\.0+$", "", cell.strip())]
            position = next((arms.by_text[form] for form in forms if form in arms.by_text), None)
        else:
            position = exact.get(cell, by_number.get(cell))
        if position is None:
            raise _at(codes, code, f"Unknown arm {cell!r}. The arms are {listing(arms.labels)}.")
        positions[code] = position
    return positions[codes]


def label_texts(cells: pd.Series) -> np.ndarray:
    """Labels that no model has named yet, so that a row of sums could pass for one."""
    _refuse_empty(cells)
    codes, distinct = _factorize(cells)
    texts = [_tidy(str(int(c) if isinstance(c, float) and c.is_integer() else c)) for c in distinct]
    for code, text in enumerate(texts):
        if _TOTAL.fullmatch(text) and np.count_nonzero(codes == code) == 1:
            raise _at(codes, code, f"{text!r} looks like a row of sums. Remove it, or rename it.")
    return np.array(texts, dtype=object)[codes]


def _tidy(label: str) -> str:
    return label.replace("\N{NO-BREAK SPACE}", " ").strip()


def ordered_labels(texts: np.ndarray | pd.Series) -> list[str]:
    """The distinct labels: in order of value if all are digits, and otherwise as they come."""
    labels = list(pd.unique(texts))
    return sorted(labels, key=int) if all(label.isdecimal() for label in labels) else labels


def _factorize(cells: pd.Series) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, distinct = cells.factorize()
    except TypeError:
        raise DataError(
            f"The cells of {cells.name!r} hold lists. Give each number a column."
        ) from None
    return codes, distinct.tolist()


def _refuse_empty(cells: pd.Series) -> None:
    if cells.hasnans:
        row = int(cells.isna().to_numpy().argmax())
        raise DataError(f"{cells.name!r} is empty (NaN). Fill it in, or remove the row.", row=row)


def _at(codes: np.ndarray, code: int, problem: str) -> DataError:
    return DataError(problem, row=int(np.argmax(codes == code)))
