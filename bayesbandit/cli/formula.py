"""A Bambi formula in place of a model."""

import re
from argparse import Namespace
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pymc as pm

from bayesbandit.bandit.conversion import bambi_model
from bayesbandit.convert.sources import convert
from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.cells import label_texts, numbers
from bayesbandit.log.reading import Sheet

# Enough cells to tell a column of numbers with a slip in it from a column of labels.
_SAMPLE = 1000


def is_formula(word: str) -> bool:
    """A path may have a tilde too."""
    return "~" in word and not re.search(r"\.py:\w+$", word)


def formula_columns(formula: str, sheet: Sheet | pd.DataFrame) -> list[str]:
    words = [
        quoted or bare for quoted, bare in re.findall(r"`([^`]*)`|([\w.]+)(?![\w.(])", formula)
    ]
    return [word for word in dict.fromkeys(words) if not word[:1].isdigit() and word in sheet]


def formula_model(
    arguments: Namespace, past: pd.DataFrame | None, sheets: Sequence[Sheet]
) -> tuple[pm.Model, list[str]]:
    """The model of one round, with Bambi's priors for all rows so far, and its contexts."""
    if not arguments.family:
        raise ValueError("A formula needs --family, such as bernoulli, gaussian or poisson.")
    frames = [_typed(sheet, arguments.model, arguments.arm) for sheet in sheets]
    data = pd.concat([*([] if past is None else [past]), *frames], ignore_index=True)
    for name in data.columns.drop(arguments.arm, errors="ignore"):
        # A saved file has every label as text, and every count as a float.
        if not (values := pd.to_numeric(data[name], errors="coerce")).hasnans:
            data[name] = values.astype("int64") if (values % 1 == 0).all() else values
    response = formula_columns(arguments.model.partition("~")[0], data)
    if arguments.state and any(data[name].dtype.kind not in "if" for name in response):
        raise DataError(f"With --state, {response[0]!r} must hold numbers, such as 0 and 1.")
    try:
        converted = convert(bambi_model(arguments.model, data, arguments.family), arguments.arm)
    except ImportError as error:
        raise ModelError(str(error)) from None
    converted.model.outcomes = converted.problem.outcomes.names
    return converted.model, converted.problem.contexts.names


def _typed(sheet: Sheet, formula: str, arm: str) -> pd.DataFrame:
    columns = {}
    with sheet.naming_rows():
        for name in formula_columns(formula, sheet):
            cells = sheet[name]
            try:
                columns[name] = label_texts(cells) if name == arm else numbers(cells, sheet.decimal)
            except DataError:
                if _looks_numeric(cells) or cells.hasnans:
                    raise
                columns[name] = label_texts(cells)
    # The others stay, empty, so that a misspelt name is answered with all that the log has.
    return pd.DataFrame(dict.fromkeys(map(str, sheet.frame), np.nan) | columns)


def _looks_numeric(cells: pd.Series) -> bool:
    return cells.head(_SAMPLE).astype(str).str.fullmatch(r"[-+\d.,\s]+").mean() > 0.9
