"""Find the rows of a table that only add up other rows, by their arithmetic.

In any long table some row equals a sum of others by chance. But whoever adds rows of sums also
marks them, with a word or a gap that other rows lack. So each word of each column is tried, and is
taken for a mark only if all of its rows add up: together to the rest of the table, or each to a
run of the rows beside it.

Single rounds add up by chance far too often for that. Among them, only a row that is the only one
of its arm is suspected, and only of being the sum of the rest.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from bayesbandit.errors import DataError
from bayesbandit.log.reading import Sheet
from bayesbandit.numerics import ROUNDING
from bayesbandit.schema.cells import TEXT

_MOST_LABELS = 20_000  # A column with more holds ids or measurements.
_MOST_ROWS_FOR_RUNS = 100_000  # Past this, looking for runs costs more than reading the table.
# The marked rows' sum as a multiple of the rest's, and the fewest other rows for each marked one:
# where the sums are given once, twice, and beside subtotals with another mark.
_MARGINS = {1: 2, 2: 1, 0.5: 3}


def refuse_sums(
    sheet: Sheet,
    arm: Hashable,
    columns: Mapping[Any, np.ndarray],
    option: str,
    are_arms_known: bool,
    are_totals: bool = True,
) -> None:
    """``columns`` holds the rewards, and the trials if there are any. A known arm is no mark."""
    if not columns:
        return
    taken = {sheet.position(column) for column in [arm, *columns]}
    labelled = [*sheet.frame.items(), *sheet.frame.index.to_frame().items()]
    markers = [] if are_arms_known else [sheet[arm]]
    markers += [cells for i, (_, cells) in enumerate(labelled) if i not in taken and are_totals]
    if not (worded := list(filter(None, map(_words, markers)))):
        return
    amounts = np.array([np.where(np.isfinite(values), values, 0) for values in columns.values()]).T
    codes, labels = sheet[arm].factorize()
    arms = np.argsort([str(label) for label in labels]).argsort()[codes]
    rows, parts = np.arange(len(arms)), np.zeros(len(arms), int)
    may_be_sum = (np.bincount(arms)[arms] == 1) | are_totals
    if are_totals and len(rows) <= _MOST_ROWS_FOR_RUNS:
        # Sorting by arm also puts "A Total" below the rows of "A".
        for order in (rows, rows[::-1], arms.argsort(kind="stable")):
            parts[order] = np.maximum(parts[order], _parts(amounts[order]))
    for codes, words in worded:
        for marked, multiple in _marked(codes, words, amounts, parts, len(labels)):
            own, rest = (pd.DataFrame(amounts[r]).groupby(arms[r]).sum() for r in (marked, ~marked))
            # Sums either make arms of their own, or repeat each arm's other rows.
            is_shared = own.index.isin(rest.index)
            are_new = not are_arms_known and not is_shared.any()
            agree = not multiple or np.allclose(own, multiple * rest.reindex(own.index))
            if may_be_sum[marked].all() and (are_new or (is_shared.all() and agree)):
                raise DataError(
                    "It is the sum of other rows, which would count twice. Remove the rows of "
                    f"sums or, if this is a coincidence, give {option}.",
                    row=int((marked & amounts.any(axis=1)).argmax()),
                )


def _words(cells: pd.Series) -> tuple[np.ndarray, pd.Series] | None:
    """Each row's label as a code, and each code's words. All numbers are one word."""
    if cells.dtype.kind not in "OU" and not (cells := cells.isna()).any():
        return None
    cells = cells if is_string_dtype(cells) else cells.astype(object).map(str)
    if cells.head(2 * _MOST_LABELS).nunique() > _MOST_LABELS:
        return None
    codes, labels = cells.factorize(use_na_sentinel=False)
    text = pd.Series(map(str, labels), dtype=TEXT).str.lower()
    merged, labels = text.str.replace(r"-?\d+([.,]\d+)?", "0", regex=True).factorize()
    words = pd.Series([sorted({label, *re.findall(r"[^\W_]+", label)}) for label in labels])
    return (merged[codes], words.explode()) if len(labels) > 1 else None


def _parts(amounts: np.ndarray) -> np.ndarray:
    """For each row, how many of the rows just before it add up to it, or 0 if none do."""
    before, slack = amounts.cumsum(axis=0) - amounts, ROUNDING * np.abs(amounts).sum(axis=0)
    start = np.searchsorted(before[:-1, -1], (before - amounts - slack)[:, -1])
    adds_up = (np.abs(before - before[start] - amounts) <= slack).all(axis=1)
    counted = np.append(0, amounts.any(axis=1).cumsum())
    return adds_up * (counted[:-1] - counted[start])


def _marked(
    codes: np.ndarray, words: pd.Series, amounts: np.ndarray, parts: np.ndarray, n_arms: int
) -> Iterator[tuple[np.ndarray, float]]:
    """The rows of each word that adds up, and their multiple of the rest, or 0 for runs."""

    def by_word(values: np.ndarray) -> pd.Series:
        return pd.Series(np.bincount(codes, values)[words.index]).groupby(words.to_numpy()).sum()

    is_counted = amounts.any(axis=1)
    n_rows, sums = by_word(is_counted), np.column_stack([by_word(column) for column in amounts.T])
    found = {}
    if parts.any():
        # A running sum hits a given number once in as many tries as its steps are long (in cents,
        # if not whole). The more words are tried, the longer those odds must be.
        steps = np.abs(amounts) * np.where(amounts % 1, 100, 1) / parts.clip(1)[:, None]
        log_odds = by_word((parts > 1) * np.log(steps.prod(axis=1).clip(1)))
        found[0.0] = (by_word(parts > 0) == n_rows) & (log_odds > 3 * np.log(len(n_rows)))
    for multiple, fewest in _MARGINS.items():
        adds_up = np.isclose(sums, multiple * (amounts.sum(axis=0) - sums), rtol=1e-9) & (sums != 0)
        is_few = n_rows * fewest <= is_counted.sum() - n_rows
        if amounts.shape[1] == 1:  # One column matches so easily that only plain totals count.
            is_few &= (multiple == 1) & (by_word(np.ones(len(codes))) <= n_arms)
        found[multiple] = adds_up.all(axis=1) & is_few
    for multiple, is_mark in found.items():
        for word in is_mark.index[is_mark]:
            yield np.isin(codes, words.index[words == word]), multiple
