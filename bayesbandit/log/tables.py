"""Turn a log into rows that are valid under a model."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.log.cells import arm_positions, numbers
from bayesbandit.log.reading import Log, Table, read_log
from bayesbandit.problem.arms import listing
from bayesbandit.problem.contexts import Contexts
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.rows import Rows

type ContextColumns = Mapping[str, str | Sequence[str]]

_MOST_TRIALS = 1e15


def rows_from(
    table: Table,
    problem: Problem,
    *,
    arm: str,
    reward: str,
    trials: str | None,
    context: ContextColumns | None,
) -> Rows:
    if trials is not None and problem.support.family != "Bernoulli":
        raise DataError(
            f"trials is for totals of Bernoulli rewards, and these are {problem.support.family}. "
            "Give one row per round."
        )
    outcome = [arm, reward] if trials is None else [arm, reward, trials]
    if len(set(outcome)) < len(outcome):
        raise DataError(
            f"The arm, reward and trials need different columns, not {listing(outcome)}."
        )
    features = _context_columns(problem.contexts, context)
    log = read_log(table, [*outcome, *features])
    try:
        return _checked_rows(log, problem, outcome, features)
    except DataError as error:
        raise log.locate(error) from None


def _checked_rows(log: Log, problem: Problem, outcome: list[str], features: list[Hashable]) -> Rows:
    cells, commas = log.cells, log.has_decimal_commas
    if not len(cells):
        return Rows.empty(len(features))
    rows = Rows(
        arm_positions(cells[outcome[0]], problem.arms).astype(np.int64),
        numbers(cells[outcome[1]], commas, problem.support.is_discrete).astype(float)[:, None],
        np.empty((len(cells), len(features))),
        np.ones(len(cells)),
    )
    for position, column in enumerate(features):
        rows.contexts[:, position] = numbers(cells[column], commas)
    problem.contexts.check(rows.contexts)
    if len(outcome) == 3:
        trials = numbers(cells[outcome[2]], commas, is_whole=True).astype(float)
        return _from_totals(rows, trials, *outcome[1:])
    try:
        problem.support.check(rows)
    except DataError as error:
        if problem.support.family == "Bernoulli" and rows.reward[error.row] > 1:
            raise DataError(
                f"{error.problem} For totals, name the column of trials.", error.row
            ) from None
        raise
    return rows


def _from_totals(rows: Rows, trials: np.ndarray, reward_name: str, trials_name: str) -> Rows:
    successes = rows.reward
    is_whole = (np.floor(successes) == successes) & (np.floor(trials) == trials)
    is_fine = is_whole & (successes >= 0) & (successes <= trials) & (trials <= _MOST_TRIALS)
    if not is_fine.all():
        row = int(is_fine.argmin())
        raise DataError(
            f"{successes[row]:.15g} {reward_name!r} out of {trials[row]:.15g} {trials_name!r} is "
            "impossible. Both must be whole numbers, with no more successes than trials.",
            row=row,
        )
    both = rows[np.arange(len(rows)).repeat(2)]
    both.outcomes[:, 0] = np.tile([1.0, 0.0], len(rows))
    both.weight[:] = np.column_stack([successes, trials - successes]).ravel()
    return both[both.weight > 0]


def _context_columns(contexts: Contexts, given: ContextColumns | None) -> list[Hashable]:
    """The columns of the flat context, in order. By default they have the contexts' own names."""
    if given is None:
        return [column for name in contexts.names for column in contexts.columns(name)]
    if not isinstance(given, Mapping) or set(given) != set(contexts.names):
        contexts.check_names(given)
    columns: list[Hashable] = []
    for name in contexts.names:
        named = np.asarray(given[name], dtype=object).ravel().tolist()
        own = contexts.columns(name)
        if len(named) != len(own):
            raise DataError(f"The context {name!r} needs {len(own)} columns, not {listing(named)}.")
        labels = [list(labels or ()) for labels in contexts.coords[name].values()]
        columns += labels[0] if len(labels) == 1 and set(named) == set(labels[0]) else named
    return columns
