"""Read a table of many past experiments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.log.cells import arm_positions, label_texts, numbers_or_gaps
from bayesbandit.log.columns import rows_of
from bayesbandit.log.naming import Naming
from bayesbandit.log.reading import Table, read_table
from bayesbandit.log.sums import refuse_sums
from bayesbandit.log.tables import read_columns
from bayesbandit.log.totals import stand_ins
from bayesbandit.model.problem import Problem
from bayesbandit.priors.hierarchy import Past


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
) -> Past:
    """If the model ``takes_any_arms``, all rows count as its first arm's, in cells of their own."""
    named = context if isinstance(context, Mapping) and context else None
    naming = Naming.of(problem, arm, reward, named, **others)
    if experiment in naming.required:
        raise DataError(f"The experiment needs a column of its own, not {experiment!r}.")
    sheet = read_table(table, [*naming.required, experiment], naming.optional)
    naming = naming.completed(list(sheet.frame), has_ids=False)
    if sheet.frame.empty:
        raise DataError("The table has no rows.")
    with sheet.naming_rows():
        experiments, labels = label_texts(sheet[experiment]), label_texts(sheet[arm])
        if check_sums and "trials" in naming.others:
            summed = [c for c in (*naming.outcomes, naming.others["trials"]) if c in sheet]
            amounts = {c: numbers_or_gaps(sheet[c], sheet.decimal) for c in summed}
            refuse_sums(sheet, arm, amounts, "check_sums=False", are_arms_known=not takes_any_arms)
        if takes_any_arms:
            frame = sheet.frame.copy(deep=False)
            frame.isetitem(sheet.position(arm), [problem.arms.labels[0]] * len(frame))
            sheet = replace(sheet, frame=frame)
        else:
            try:
                labels = arm_positions(sheet[arm], problem.arms)
            except DataError as error:
                raise DataError(
                    f"{error.problem} This model tells its arms apart, or ties them together, so "
                    "it needs every arm of the past among its own.",
                    error.row,
                ) from None
    columns = read_columns(sheet, problem, naming, check_sums=False)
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
    return Past(replace(merged, arm=arms[merged.arm]), merged.arm, by_cell)
