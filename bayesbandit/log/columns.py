"""Rows on their way into a log, or out of it: arrays by name, all of one length."""

from typing import Any, NamedTuple

import numpy as np

from bayesbandit.log.index import Texts
from bayesbandit.schema.rows import Rows

type Columns = dict[str, np.ndarray]

ROW_COLUMNS = ("arm", "outcomes", "contexts", "repeats")

OPTIONAL = ("propensity", "trials", "sum", "sd", "amendment")
"""The columns that exist only once some row has them. The other rows then hold NaN."""


class File(NamedTuple):
    name: str
    digest: str


class Batch(NamedTuple):
    """What one call gives: checked rows, their ids if they have any, and the file they were in."""

    columns: Columns
    ids: Texts | None = None
    file: File | None = None


def columns_of(rows: Rows) -> Columns:
    return dict(zip(ROW_COLUMNS, rows.columns, strict=True))


def rows_of(columns: Columns) -> Rows:
    return Rows(*(columns[name] for name in ROW_COLUMNS))


def taken(columns: Columns, index: Any) -> Columns:
    return {name: values[index] for name, values in columns.items()}
