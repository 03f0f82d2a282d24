"""Turn a table into rows that are valid under a model."""

from collections.abc import Hashable

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.log.cells import arm_positions, label_texts, numbers, numbers_or_gaps
from bayesbandit.log.columns import Batch, Columns, File, columns_of, taken
from bayesbandit.log.ids import ids_in
from bayesbandit.log.naming import Naming
from bayesbandit.log.reading import Sheet, Table, read_table
from bayesbandit.log.sums import refuse_sums
from bayesbandit.log.totals import MOST_ROUNDS, from_totals
from bayesbandit.model.problem import Problem
from bayesbandit.schema.arms import listing
from bayesbandit.schema.contexts import Contexts
from bayesbandit.schema.rows import Rows


def read_batch(
    table: Table, problem: Problem, naming: Naming, has_ids: bool, check_sums: bool
) -> Batch:
    sheet = read_table(table, naming.required, naming.optional)
    if naming.outcomes and not any(column in sheet for column in naming.outcomes):
        raise DataError(
            f"The table has none of the columns {listing(naming.outcomes)}. Its columns are "
            f"{listing(list(sheet.frame))}. Name the outcomes' columns in reward=."
        )
    if sheet.frame.empty:
        return Batch(columns_of(Rows.empty(len(naming.contexts), problem.outcomes.layout.size)))
    naming = naming.completed(list(sheet.frame), has_ids)
    columns, others, ids = read_columns(sheet, problem, naming, check_sums), naming.others, None
    if "id" in others:
        with sheet.naming_rows():
            ids = ids_in(sheet[others["id"]], may_lack=naming.is_history)
    else:
        if _is_binary(problem) and "trials" in others and not others.keys() & {"mean", "sd"}:
            columns = _successes_and_failures(columns)
        if not columns["repeats"].all():
            columns = taken(columns, columns["repeats"] > 0)
    is_file = sheet.digest and len(columns["arm"])
    return Batch(columns, ids, File(str(sheet.file), str(sheet.digest)) if is_file else None)


def read_columns(sheet: Sheet, problem: Problem, naming: Naming, check_sums: bool) -> Columns:
    """Checked, with a row for each of the sheet's."""
    others = naming.others
    with sheet.naming_rows():
        rows = Rows(
            arm_positions(sheet[naming.arm], problem.arms),
            _outcomes(sheet, naming, problem),
            _contexts(sheet, naming.contexts, problem.contexts),
            _counts(sheet, others["repeats"]) if "repeats" in others else np.ones(len(sheet.frame)),
        )
        if "trials" in others:
            columns = _totals(sheet, naming, problem, rows, check_sums and not naming.is_history)
        else:
            _check_outcomes(rows, problem)
            columns = columns_of(rows)
        if "propensity" in others:
            columns["propensity"] = _propensities(sheet, others["propensity"])
    return columns


def _is_binary(problem: Problem) -> bool:
    return problem.outcomes.is_scalar and problem.support.family == "Bernoulli"


def _outcomes(sheet: Sheet, naming: Naming, problem: Problem) -> np.ndarray:
    outcomes = problem.outcomes
    values = np.full((len(sheet.frame), outcomes.layout.size), np.nan)
    read = numbers if outcomes.is_scalar and "trials" not in naming.others else numbers_or_gaps
    for name, where in outcomes.layout.slices.items():
        is_whole = outcomes.supports[name].is_discrete
        for position, column in enumerate(naming.outcomes[where], where.start):
            if name in problem.origin.levels and "trials" not in naming.others:
                labels = label_texts(sheet[column])
                values[:, position] = problem.origin.levels[name].positions(labels)
            elif column not in naming.optional or column in sheet:
                values[:, position] = read(sheet[column], sheet.decimal, is_whole)
    return values


def _contexts(sheet: Sheet, columns: list[Hashable], contexts: Contexts) -> np.ndarray:
    values = np.empty((len(sheet.frame), len(columns)))
    for name, where in contexts.layout.slices.items():
        for position, column in enumerate(columns[where], where.start):
            if contexts.segments(name):
                values[:, position] = contexts.positions(name, label_texts(sheet[column]))
            else:
                values[:, position] = numbers(sheet[column], sheet.decimal)
    return contexts.check(values)


def _counts(sheet: Sheet, column: Hashable) -> np.ndarray:
    counts = numbers(sheet[column], sheet.decimal, is_whole=True)
    if not (is_fine := (counts == counts.round()) & (counts >= 0) & (counts <= MOST_ROUNDS)).all():
        row = int(is_fine.argmin())
        problem = f"{column!r} holds {counts[row]:.15g}, but must be a whole number from 0 to 1e15."
        raise DataError(problem, row=row)
    return counts


def _propensities(sheet: Sheet, column: Hashable) -> np.ndarray:
    values = numbers_or_gaps(sheet[column], sheet.decimal)
    if (is_bad := (values <= 0) | (values > 1)).any():
        row = int(is_bad.argmax())
        raise DataError(
            f"{column!r} holds {values[row]:.15g}, but the chance with which an arm was played is "
            "above 0 and at most 1. Leave it empty where it is unknown.",
            row=row,
        )
    return values


def _check_outcomes(rows: Rows, problem: Problem) -> None:
    try:
        problem.outcomes.check(rows)
    except DataError as error:
        if _is_binary(problem) and rows.reward[error.row] > 1:
            raise DataError(
                f"{error.problem} For totals, name the column of trials.", error.row
            ) from None
        raise


def _totals(
    sheet: Sheet, naming: Naming, problem: Problem, rows: Rows, check_sums: bool
) -> Columns:
    others = naming.others
    trials = _counts(sheet, others["trials"])
    mean, sd = (
        numbers_or_gaps(sheet[others[key]], sheet.decimal) if key in others else None
        for key in ("mean", "sd")
    )
    if check_sums:
        # Means are left out, since they are rounded too far to add up.
        sums = {
            c: own for c, own in zip(naming.outcomes, rows.outcomes.T, strict=False) if c in sheet
        }
        amounts = sums | {others["trials"]: trials}
        refuse_sums(sheet, naming.arm, amounts, "check_sums=False", are_arms_known=True)
    names = [*(naming.outcomes or [others["mean"]]), others["trials"]]
    return from_totals(problem, rows, names, trials, mean, sd)


def _successes_and_failures(totals: Columns) -> Columns:
    """Bernoulli totals tell their rounds exactly. As two rows of repeats, they suit any model."""
    successes = np.round(totals["repeats"] * totals["outcomes"][:, 0])
    kept = {name: values for name, values in totals.items() if name not in ("trials", "sum", "sd")}
    return taken(kept, np.arange(len(successes)).repeat(2)) | {
        "outcomes": np.tile([1.0, 0.0], len(successes))[:, None],
        "repeats": np.column_stack([successes, totals["repeats"] - successes]).ravel(),
    }
