"""Turn a table into rows that are valid under a model."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.log.cells import arm_positions, label_texts, numbers, numbers_or_gaps, plain
from bayesbandit.log.reading import Sheet, Table, read_table
from bayesbandit.log.record import Columns, columns_of
from bayesbandit.log.sums import refuse_sums
from bayesbandit.problem.arms import listing
from bayesbandit.problem.contexts import Contexts
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.rows import Rows

type ContextColumns = Mapping[str, str | Sequence[str]]

_MOST_ROUNDS = 1e15


def rows_from(
    table: Table,
    problem: Problem,
    arm: str,
    reward: str,
    trials: str | None,
    context: ContextColumns | None,
    repeats: str | None,
    propensity: str | None,
    check_sums: bool,
) -> Columns:
    if trials is not None and problem.support.family != "Bernoulli":
        raise DataError(
            f"trials is for totals of Bernoulli rewards, and these are {problem.support.family}. "
            "Give one row per round."
        )
    named = [column for column in (arm, reward, trials, repeats, propensity) if column is not None]
    if len(set(named)) < len(named):
        raise DataError(
            f"The arm, reward, trials and repeats need different columns, not {listing(named)}."
        )
    features = _context_columns(problem.contexts, context)
    sheet = read_table(table, [*named, *features])
    if sheet.frame.empty:
        return columns_of(Rows.empty(len(features)))
    unnamed = {*map(plain, sheet.frame)} - {*map(plain, named + features)}
    if repeats is None and "repeats" in unnamed:
        repeats = "repeats"
    if propensity is None and "propensity" in unnamed:
        propensity = "propensity"
    with sheet.naming_rows():
        others = {} if propensity is None else {"propensity": _propensities(sheet, propensity)}
        rows = Rows(
            arm_positions(sheet[arm], problem.arms),
            numbers(sheet[reward], sheet.decimal, problem.support.is_discrete)[:, None],
            np.empty((len(sheet.frame), len(features))),
            np.ones(len(sheet.frame)) if repeats is None else _counts(sheet, repeats),
        )
        for name, where in problem.contexts.layout.slices.items():
            for position, column in enumerate(features[where], where.start):
                rows.contexts[:, position] = _context(sheet, column, name, problem.contexts)
        problem.contexts.check(rows.contexts)
        if trials is None:
            _check_rewards(rows, problem)
        else:
            totals = {reward: rows.reward, trials: _counts(sheet, trials)}
            if check_sums:
                refuse_sums(sheet, arm, totals, "check_sums=False", are_arms_known=True)
            rows = _from_totals(rows, totals[trials], reward, trials)
            others = {name: values.repeat(2) for name, values in others.items()}
    columns = columns_of(rows) | others
    return columns if rows.weight.all() else {n: c[rows.weight > 0] for n, c in columns.items()}


def _propensities(sheet: Sheet, column: str) -> np.ndarray:
    values = numbers_or_gaps(sheet[column], sheet.decimal)
    if (is_bad := (values <= 0) | (values > 1)).any():
        row = int(is_bad.argmax())
        raise DataError(
            f"{column!r} holds {values[row]:.15g}, but the chance with which an arm was played is "
            "above 0 and at most 1. Leave it empty where it is unknown.",
            row=row,
        )
    return values


def _context(sheet: Sheet, column: Hashable, name: str, contexts: Contexts) -> np.ndarray:
    cells = sheet[column]
    if contexts.segments(name):
        return contexts.positions(name, label_texts(cells))
    return numbers(cells, sheet.decimal)


def _counts(sheet: Sheet, column: str) -> np.ndarray:
    counts = numbers(sheet[column], sheet.decimal, is_whole=True)
    if not (is_fine := (counts == counts.round()) & (counts >= 0) & (counts <= _MOST_ROUNDS)).all():
        row = int(is_fine.argmin())
        problem = f"{column!r} holds {counts[row]:.15g}, but must be a whole number from 0 to 1e15."
        raise DataError(problem, row=row)
    return counts


def _check_rewards(rows: Rows, problem: Problem) -> None:
    try:
        problem.support.check(rows)
    except DataError as error:
        if problem.support.family == "Bernoulli" and rows.reward[error.row] > 1:
            raise DataError(
                f"{error.problem} For totals, name the column of trials.", error.row
            ) from None
        raise


def _from_totals(rows: Rows, trials: np.ndarray, reward_name: str, trials_name: str) -> Rows:
    successes = rows.reward
    is_fine = (successes == successes.round()) & (successes >= 0) & (successes <= trials)
    if not is_fine.all():
        row = int(is_fine.argmin())
        raise DataError(
            f"{successes[row]:.15g} {reward_name!r} out of {trials[row]:.15g} {trials_name!r} is "
            "impossible. Both must be whole numbers, with no more successes than trials.",
            row=row,
        )
    both = rows[np.arange(len(rows)).repeat(2)]
    both.outcomes[:, 0] = np.tile([1.0, 0.0], len(rows))
    both.weight *= np.column_stack([successes, trials - successes]).ravel()
    return both


def _context_columns(contexts: Contexts, given: ContextColumns | None) -> list[Hashable]:
    """The columns of the flat context, in order. By default they have the contexts' own names."""
    if given is None:
        return [column for name in contexts.names for column in contexts.columns(name)]
    if not isinstance(given, Mapping) or set(given) != set(contexts.names):
        contexts.check_names(given)
    columns: list[Hashable] = []
    for name in contexts.names:
        named = np.asarray(given[name], dtype=object).ravel().tolist()
        if len(named) != (size := len(contexts.columns(name))):
            raise DataError(f"The context {name!r} needs {size} columns, not {listing(named)}.")
        coords = list(contexts.coords[name].values())
        columns += _in_order(named, coords[0]) if len(coords) == 1 and coords[0] else named
    return columns


def _in_order(named: list[Hashable], features: Sequence[Hashable]) -> list[Hashable]:
    """Columns that all have the features' names are matched by name, and others by position."""
    for key in (str, plain):
        by_name, places = {key(c): c for c in named}, {key(f): i for i, f in enumerate(features)}
        if by_name.keys() == places.keys() and len(places) == len(features):
            return [by_name[name] for name in places]
    for column, feature in zip(named, features, strict=True):
        if plain(column) in places and plain(column) != plain(feature):
            raise DataError(
                f"The column {column!r} is in the place of the feature {feature!r}. Give the "
                f"columns in the order {listing(features)}, or rename them."
            )
    return named
