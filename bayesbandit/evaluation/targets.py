"""The probabilities that a policy under evaluation gives to the arms, round by round."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.agent.assignment import traffic_split
from bayesbandit.bandit.live import Bandit
from bayesbandit.errors import DataError
from bayesbandit.log.record import Log
from bayesbandit.policies import Policy
from bayesbandit.schema.labels import Arms, listing

type TargetPolicy = Hashable | Mapping[Hashable, float] | Callable[[pd.DataFrame], Any] | Bandit

# Probabilities that were rounded to three digits add up to one within this.
ROUNDING = 0.005
# Logs with so many rows alike are the same log.
_SAME_ROWS = 50


class Chances(NamedTuple):
    """Row ``i`` of the log has the probabilities ``table[which[i]]``."""

    table: np.ndarray
    which: np.ndarray


def chances_under(target: TargetPolicy, log: Log) -> Chances:
    arms = log.problem.arms
    if isinstance(target, Bandit):
        return _of_bandit(target, log)
    if isinstance(target, Policy):
        raise TypeError(
            f"{target!r} is a rule for learning, which a log cannot replay. Give a Bandit to "
            "evaluate its present traffic split, or compare rules with simulate."
        )
    if callable(target):
        return _of_answer(target(context_table(log)), arms, len(log))
    if hasattr(target, "to_series"):  # As from traffic_split.
        target = target.to_series()
    if isinstance(target, pd.Series):
        target = target.to_dict()
    if not isinstance(target, Hashable | Mapping):
        raise TypeError(
            "A policy is an arm's label, a dict of probabilities by arm, a function of a table of "
            f"contexts or a Bandit, not {type(target).__name__}."
        )
    return _of_answer(target, arms, len(log))


def context_table(log: Log) -> pd.DataFrame:
    """The history's columns of contexts, and nothing that was known only after the choice."""
    contexts = log.problem.contexts
    columns = [column for name in contexts.needed for column in contexts.columns(name)]
    return contexts.to_frame(log["contexts"])[columns]


def has_learnt_from(target: TargetPolicy, log: Log, first: int) -> bool:
    """Whether it has seen the log's rows from ``first`` onwards, with or without those before."""
    if not isinstance(target, Bandit):
        return False
    own = target.view().log
    ours = np.column_stack([log["arm"], log["outcomes"]])[first : first + _SAME_ROWS]
    theirs = np.column_stack([own["arm"], own["outcomes"]])
    return any(
        np.array_equal(ours, theirs[at : at + len(ours)], equal_nan=True) for at in (0, first)
    )


def _of_answer(answer: Any, arms: Arms, n_rows: int) -> Chances:
    if isinstance(answer, Mapping | pd.DataFrame):
        return _of_probabilities(answer, arms, n_rows)
    if isinstance(answer, Hashable):
        return _of_probabilities({answer: 1.0}, arms, n_rows)
    if np.shape(answer) == (n_rows, len(arms)):
        return _of_probabilities(
            dict(zip(arms.labels, np.transpose(answer), strict=True)), arms, n_rows
        )
    if np.shape(answer) != (n_rows,):
        raise DataError(
            f"The function gave the shape {np.shape(answer)}. Give an arm for each row, shaped "
            f"{(n_rows,)}, or the arms' probabilities, shaped {(n_rows, len(arms))}."
        )
    which, labels = pd.Series(_by_row(answer)).factorize(use_na_sentinel=False)
    table = np.zeros((len(labels), len(arms)))
    table[np.arange(len(labels)), [arms.position(label) for label in labels]] = 1
    return Chances(table, which)


def _by_row(values: Any) -> Any:
    """What pandas has sorted goes back to the order of the table that the function was given."""
    return values.sort_index().to_numpy() if isinstance(values, pd.Series) else values


def _of_probabilities(shares: Mapping[Any, Any] | pd.DataFrame, arms: Arms, n_rows: int) -> Chances:
    """From each arm's probability, or its column of them."""
    positions, columns = [arms.position(arm) for arm in shares], [shares[arm] for arm in shares]
    length = n_rows if any(map(np.ndim, columns)) else 1
    table = np.zeros((length, len(arms)))
    try:
        for position, column in zip(positions, columns, strict=True):
            table[:, position] = _by_row(column)
    except (TypeError, ValueError):
        raise DataError("Give each arm one probability, or one for each row of the log.") from None
    totals = table.sum(axis=1)
    if not (is_fine := (table >= 0).all(axis=1) & (abs(totals - 1) <= ROUNDING)).all():
        raise DataError(
            "Probabilities must be at least 0 and add up to 1, but these are "
            f"{listing(table[is_fine.argmin(), positions].tolist())}."
        )
    return Chances(table / totals[:, None], np.arange(n_rows) % length)


def _of_bandit(target: Bandit, log: Log) -> Chances:
    view, flat = target.view(), np.empty((len(log), 0))
    if view.problem.contexts:
        flat = view.problem.contexts.for_value(context_table(log), len(log))
    # Contexts that no choice depends on are NaN, which would make every row distinct.
    flat = np.broadcast_to(np.nan_to_num(flat), (len(log), flat.shape[1]))
    distinct, which = np.unique(flat, axis=0, return_inverse=True)
    splits = traffic_split(view, distinct, view.allowed())
    shares = {arm: own for arm, own in zip(target.arms, splits.T, strict=True) if own.any()}
    return Chances(_of_probabilities(shares, log.problem.arms, len(distinct)).table, which)
