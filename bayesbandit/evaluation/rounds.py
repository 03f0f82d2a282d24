"""The rounds of a log that a policy is evaluated on: rewards, order, and the policy's chances."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesbandit.agent.assignment import traffic_split
from bayesbandit.bandit.live import Bandit
from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.propensities import in_steps
from bayesbandit.log.record import Log
from bayesbandit.log.totals import stand_ins
from bayesbandit.model.problem import Problem
from bayesbandit.policies import Policy
from bayesbandit.schema.labels import Arms, listing
from bayesbandit.schema.rows import Rows

type Reward = str | Callable[[pd.DataFrame], Any]

_PROBES, NUMBERS_AT_ONCE = 16, 1_000_000
_FIT_ERROR = 1e-8
type TargetPolicy = Hashable | Mapping[Hashable, float] | Callable[[pd.DataFrame], Any] | Bandit
# Probabilities that were rounded to three digits add up to one within this.
_ROUNDING = 0.005
_ASK_FOR_REWARD = (
    "The arms' values are no multiple of one mean reward, so the model does not say what a single "
    "round earned. Say it with reward=: a column of the history, or a function of it, as in "
    "reward=lambda history: history['spend'].fillna(0)."
)


@dataclass(frozen=True)
class LoggedRounds:
    """In order of time, as far as that is known.

    Attributes
    ----------
    source : ndarray
        The row of the log that each of ``rows`` came from.
    starts : ndarray
        The rows before which the outcome model may learn from all that went before.
    earlier : ndarray
        The rows of the log that came before any propensity, and serve only to learn from.
    """

    rows: Rows
    source: np.ndarray
    propensity: np.ndarray
    earned: np.ndarray
    starts: np.ndarray
    earlier: np.ndarray


def read_rounds(log: Log, reward: Reward | None) -> LoggedRounds:
    propensity, by_time = log.column("propensity"), log.in_order()
    if not (is_judged := (propensity > 0) & (log["repeats"] > 0)).any():
        raise DataError(
            "The history has no propensities: the probabilities with which its arms were chosen. "
            "assign gives them. Pass them to update or update_from as propensity=, which is "
            "1 / the number of arms for an even split."
        )
    # A table may have been sorted, so that its first rows tell something of the later ones.
    source, step = in_steps(log, np.random.default_rng(0).permutation(np.flatnonzero(is_judged)))
    rows = log.rows[source]
    if log.is_total[source].any():
        rows, origin = _spread_out(log, source, reward)
        source, step = source[origin], step[origin]
    amounts = earned(log.problem, rows) if reward is None else as_stated(reward, log)[source]
    # Rounds that were grouped by their reward stay together until their step ends.
    starts = np.flatnonzero(np.diff(step, prepend=-1) | (log["repeats"][source].max() == 1))
    earlier = by_time[: is_judged[by_time].argmax()]
    return LoggedRounds(rows, source, propensity[source], amounts, starts, earlier)


def _spread_out(log: Log, source: np.ndarray, reward: Reward | None) -> tuple[Rows, np.ndarray]:
    """Rows with the same means and spreads as the totals, and which of ``source`` each is from."""
    columns, problem = log.take(source), log.problem
    has_spread = ~np.isnan(columns.get("sd", np.nan)) | ~log.is_total[source]
    is_known = problem.support.family == "Bernoulli" or (
        has_spread.all() and not problem.support.is_discrete
    )
    if reward is not None or not (is_known and problem.outcomes.is_scalar):
        raise DataError(
            "The history has totals that do not show how single rounds' rewards are spread. Give "
            "update_from a row for each round, or for each distinct reward with repeats=."
        )
    rows, origin = stand_ins(problem, columns, columns["repeats"])
    order = origin.argsort(kind="stable")
    return rows[order], origin[order]


def earned(problem: Problem, rows: Rows) -> np.ndarray:
    """Each reward, scaled and shifted as the value scales and shifts the mean reward."""
    if (mapping := problem.value_map) is not None:
        return mapping.scale[rows.arm] * rows.reward + mapping.shift[rows.arm]
    graph = problem.graph
    if graph.mean is None or not problem.outcomes.is_scalar:
        raise ModelError(_ASK_FOR_REWARD)
    program = graph.compile([graph.mean, graph.value])
    probes = problem.prior.draw_parameters(np.random.default_rng(0), _PROBES)
    step, parts = max(NUMBERS_AT_ONCE // (probes.size + _PROBES * len(problem.arms)), 1), []
    for part in (rows[start : start + step] for start in range(0, len(rows), step)):
        parameters = np.broadcast_to(probes, (len(part), *probes.shape))
        means, values = (
            np.broadcast_to(output, (len(part), _PROBES, len(problem.arms)))[
                np.arange(len(part)), :, part.arm
            ]
            for output in graph.evaluate(program, parameters, part.contexts)
        )
        parts.append(_mapped(part.reward, means, values))
    return np.concatenate(parts)


def _mapped(reward: np.ndarray, means: np.ndarray, values: np.ndarray) -> np.ndarray:
    """By the line through each row's means and values, which are shaped (row, probe)."""
    centre, level = means.mean(axis=1), values.mean(axis=1)
    across, up = means - centre[:, None], values - level[:, None]
    spread = (across**2).sum(axis=1)
    scale = np.divide((across * up).sum(axis=1), spread, np.ones(len(reward)), where=spread > 0)
    size = abs(values).max(axis=1, keepdims=True)
    if not np.all(abs(up - scale[:, None] * across) <= _FIT_ERROR * size):
        raise ModelError(_ASK_FOR_REWARD)
    return level + scale * (reward - centre)


def as_stated(reward: Reward, log: Log) -> np.ndarray:
    history = log.to_frame()
    if not (callable(reward) or reward in list(history)):
        raise DataError(f"The history has no column {reward!r}. It has {listing(list(history))}.")
    given = reward(history) if callable(reward) else history[reward]
    if isinstance(given, pd.Series):
        given = given.reindex(history.index)
    try:
        amounts = np.asarray(given, dtype=float).reshape(len(log))
    except (TypeError, ValueError):
        raise DataError(f"reward must give a number for each of the {len(log):,} rows.") from None
    if not (is_fine := np.isfinite(amounts)).all():
        raise DataError(
            f"The reward is {amounts[is_fine.argmin()]}. Give a function that says what such a "
            "round earned, as in reward=lambda history: history['spend'].fillna(0).",
            row=int(is_fine.argmin()),
        )
    return amounts


def chances_under(target: TargetPolicy, log: Log) -> np.ndarray:
    """Shaped (row of the log, arm)."""
    if isinstance(target, Bandit):
        return _of_bandit(target, log)
    if isinstance(target, Policy):
        raise TypeError(
            f"{target!r} is a rule for learning, which a log cannot replay. Give a Bandit to "
            "evaluate its present traffic split, or compare rules with simulate."
        )
    if callable(target):
        return _of_answer(target(context_table(log)), log.problem.arms, len(log))
    # traffic_split gives a DataArray.
    if isinstance(target, xr.DataArray | pd.Series):
        target = dict(target.to_series() if isinstance(target, xr.DataArray) else target)
    if not isinstance(target, Hashable | Mapping):
        raise TypeError(
            "A policy is an arm's label, a dict of probabilities by arm, a function of a table of "
            f"contexts or a Bandit, not {type(target).__name__}."
        )
    return _of_answer(target, log.problem.arms, len(log))


def context_table(log: Log) -> pd.DataFrame:
    """The history's columns of contexts, and nothing that was known only after the choice."""
    contexts = log.problem.contexts
    columns = [column for name in contexts.needed for column in contexts.columns(name)]
    return contexts.to_frame(log["contexts"])[columns]


def _of_answer(answer: Any, arms: Arms, n_rows: int) -> np.ndarray:
    """From an arm or the arms' probabilities, for all rows or for each."""
    if isinstance(answer, Mapping | pd.DataFrame):
        shares = answer
    elif isinstance(answer, Hashable):
        shares = {answer: 1.0}
    elif np.shape(answer) == (n_rows, len(arms)):
        shares = dict(zip(arms.labels, np.transpose(answer), strict=True))
    elif np.shape(answer) == (n_rows,):
        shares = pd.get_dummies(np.asarray(_by_row(answer), object), dummy_na=pd.isna(answer).any())
    else:
        raise DataError(
            f"The function gave the shape {np.shape(answer)}. Give an arm for each row, shaped "
            f"{(n_rows,)}, or the arms' probabilities, shaped {(n_rows, len(arms))}."
        )
    positions = [arms.position(arm) for arm in shares]
    table = np.zeros((n_rows if any(np.ndim(shares[arm]) for arm in shares) else 1, len(arms)))
    try:
        for position, arm in zip(positions, shares, strict=True):
            table[:, position] = _by_row(shares[arm])
    except (TypeError, ValueError):
        raise DataError("Give each arm one probability, or one for each row of the log.") from None
    totals = table.sum(axis=1)
    if not (is_fine := (table >= 0).all(axis=1) & (abs(totals - 1) <= _ROUNDING)).all():
        raise DataError(
            "Probabilities must be at least 0 and add up to 1, but these are "
            f"{listing(table[is_fine.argmin(), positions].tolist())}."
        )
    return np.broadcast_to(table / totals[:, None], (n_rows, len(arms)))


def _by_row(values: Any) -> Any:
    """What pandas has sorted goes back to the order of the table that the function was given."""
    return values.sort_index().to_numpy() if isinstance(values, pd.Series) else values


def _of_bandit(target: Bandit, log: Log) -> np.ndarray:
    view = target.view()
    flat = view.problem.contexts.for_value(
        context_table(log) if view.problem.contexts else None, len(log)
    )
    # Contexts that no choice depends on are NaN, which would make every row distinct.
    flat = np.broadcast_to(np.nan_to_num(flat), (len(log), flat.shape[1]))
    distinct, which = np.unique(flat, axis=0, return_inverse=True)
    splits = traffic_split(view, distinct, view.allowed())
    shares = {arm: own for arm, own in zip(target.arms, splits.T, strict=True) if own.any()}
    return _of_answer(shares, log.problem.arms, len(distinct))[which]
