"""Turn a log into rows that are valid under a model."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.log.cells import arm_positions, numbers
from bayesbandit.log.reading import Log, Table, read_log
from bayesbandit.problem.arms import listing
from bayesbandit.problem.contexts import Contexts
from bayesbandit.problem.reading.model_graph import BanditModel
from bayesbandit.problem.rows import ARM, CONTEXT, COUNT, REWARD

type ContextColumns = Mapping[str, str | Sequence[str]]

_MOST_TRIALS = 1e15


def rows_from(
    table: Table,
    model: BanditModel,
    *,
    arm: str,
    reward: str,
    trials: str | None,
    context: ContextColumns | None,
) -> np.ndarray:
    if trials is not None and model.support.family != "Bernoulli":
        raise DataError(
            f"trials is for totals of Bernoulli rewards, and these are {model.support.family}. "
            "Give one row per round."
        )
    outcome = [arm, reward] if trials is None else [arm, reward, trials]
    if len(set(outcome)) < len(outcome):
        raise DataError(
            f"The arm, reward and trials need different columns, not {listing(outcome)}."
        )
    features = _context_columns(model.contexts, context)
    log = read_log(table, [*outcome, *features])
    try:
        return _checked_rows(log, model, outcome, features)
    except DataError as error:
        raise log.locate(error) from None


def _checked_rows(
    log: Log, model: BanditModel, outcome: list[str], features: list[Hashable]
) -> np.ndarray:
    cells, commas = log.cells, log.has_decimal_commas
    rows = np.empty((len(cells), CONTEXT.start + len(features)))
    if not len(rows):
        return rows
    rows[:, ARM] = arm_positions(cells[outcome[0]], model.arms)
    rows[:, REWARD] = numbers(cells[outcome[1]], commas, model.support.is_discrete)
    rows[:, COUNT] = 1.0
    for position, column in enumerate(features, start=CONTEXT.start):
        rows[:, position] = numbers(cells[column], commas)
    model.contexts.check(rows[:, CONTEXT])
    if len(outcome) == 3:
        trials = numbers(cells[outcome[2]], commas, is_whole=True).astype(float)
        return _from_totals(rows, trials, *outcome[1:])
    try:
        model.support.check(rows)
    except DataError as error:
        if model.support.family == "Bernoulli" and rows[error.row, REWARD] > 1:
            raise DataError(
                f"{error.problem} For totals, name the column of trials.", error.row
            ) from None
        raise
    return rows


def _from_totals(
    rows: np.ndarray, trials: np.ndarray, reward_name: str, trials_name: str
) -> np.ndarray:
    successes = rows[:, REWARD]
    is_whole = (np.floor(successes) == successes) & (np.floor(trials) == trials)
    is_fine = is_whole & (successes >= 0) & (successes <= trials) & (trials <= _MOST_TRIALS)
    if not is_fine.all():
        row = int(is_fine.argmin())
        raise DataError(
            f"{successes[row]:.15g} {reward_name!r} out of {trials[row]:.15g} {trials_name!r} is "
            "impossible. Both must be whole numbers, with no more successes than trials.",
            row=row,
        )
    both = np.repeat(rows, 2, axis=0)
    both[:, REWARD] = np.tile([1.0, 0.0], len(rows))
    both[:, COUNT] = np.column_stack([successes, trials - successes]).ravel()
    return both[both[:, COUNT] > 0]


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
