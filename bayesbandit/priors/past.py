"""Read a table of many past experiments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.log.reading import Table, read_table
from bayesbandit.log.sums import refuse_sums
from bayesbandit.log.tables import Naming, read_batch
from bayesbandit.log.totals import checked, stand_ins
from bayesbandit.model.problem import Problem
from bayesbandit.priors.hierarchy import Experiments
from bayesbandit.schema.cells import label_texts
from bayesbandit.schema.rows import rows_of


def read_past(
    table: Table,
    problem: Problem,
    takes_any_arms: bool,
    experiment: str,
    *,
    arm: str = "arm",
    reward: Any = None,
    context: Any = None,
    check_sums: bool = True,
    **others: str | None,
) -> Experiments:
    """If the model ``takes_any_arms``, all rows count as its first arm's, in cells of their own."""
    named = context if isinstance(context, Mapping) and context else None
    naming = Naming.of(problem, arm, reward, named, **others)
    if experiment in naming.required:
        raise DataError(f"The experiment needs a column of its own, not {experiment!r}.")
    sheet = read_table(table, [*naming.required, experiment], naming.optional)
    naming = naming.completed(sheet)
    if sheet.frame.empty:
        raise DataError("The table has no rows.")
    with sheet.naming_rows():
        experiments, labels = label_texts(sheet[experiment]), label_texts(sheet[arm])
        if takes_any_arms:
            frame = sheet.frame.copy(deep=False)
            frame.isetitem(sheet.position(arm), [problem.arms.labels[0]] * len(frame))
        else:
            frame, labels = sheet.frame, _known(sheet[arm], problem)
        batch = read_batch(replace(sheet, frame=frame), problem, naming)
        if check_sums:
            refuse_sums(sheet, arm, batch.totals, "check_sums=False", not takes_any_arms)
        columns = checked(problem, batch.given, batch.names)
    rows, source = rows_of(columns), np.flatnonzero(columns["repeats"])
    rows, source = (
        stand_ins(problem, columns, rows.weight) if "trials" in columns else (rows[source], source)
    )
    if not len(rows):
        raise DataError("The table has no rounds.")
    cell, cells = pd.MultiIndex.from_arrays([experiments[source], labels[source]]).factorize()
    arms = np.empty(len(cells), np.int64)
    arms[cell] = rows.arm
    merged = replace(rows, arm=cell).merged()
    by_cell = cells.get_level_values(0).factorize()[0]
    return Experiments(replace(merged, arm=arms[merged.arm]), merged.arm, by_cell)


def _known(cells: pd.Series, problem: Problem) -> np.ndarray:
    try:
        return problem.arms.positions(cells)
    except DataError as error:
        raise DataError(
            f"{error.problem} This model tells its arms apart, or ties them together, so it needs "
            "every arm of the past among its own.",
            error.row,
        ) from None
