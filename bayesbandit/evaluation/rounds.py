"""The rounds of a log that a policy can be evaluated on: what each earned, and their order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.record import Log
from bayesbandit.log.totals import stand_ins
from bayesbandit.model.problem import Problem
from bayesbandit.schema.labels import listing
from bayesbandit.schema.rows import Rows

type Reward = str | Callable[[pd.DataFrame], Any]

_PROBES, _NUMBERS_AT_ONCE = 16, 1_000_000
_FIT_ERROR = 1e-8
# Rounds whose order is lost are dealt into so many steps for each period.
_PARTS = 16
# A run of one arm is no accident if the whole log had less than this chance of holding one.
_ACCIDENT = 1e-4


@dataclass(frozen=True)
class LoggedRounds:
    """In order of time, as far as that is known.

    Attributes
    ----------
    source : ndarray
        The row of the log that each of ``rows`` came from.
    starts : ndarray
        Where each step begins. A step may depend on those before it, but they do not depend on it.
    """

    rows: Rows
    source: np.ndarray
    propensity: np.ndarray
    earned: np.ndarray
    starts: np.ndarray

    @property
    def first(self) -> int:
        """The rows of the log before this one have no propensity, and serve only to learn from."""
        return int(self.source.min())


def read_rounds(log: Log, reward: Reward | None) -> LoggedRounds:
    propensity = log["propensity"] if "propensity" in log else np.full(len(log), np.nan)
    source = np.flatnonzero((propensity > 0) & (log["repeats"] > 0))
    if not len(source):
        raise DataError(
            "The history has no propensities: the probabilities with which its arms were chosen. "
            "assign gives them. Pass them to update or update_from as propensity=, which is "
            "1 / the number of arms for an even split."
        )
    rows = log.rows[source]
    if log.is_total[source].any():
        rows, origin = _spread_out(log, source, reward)
        source = source[origin]
    amounts = earned(log.problem, rows) if reward is None else as_stated(reward, log)[source]
    row, count, starts = in_order(rows, propensity[source], log["period"][source])
    source = source[row]
    return LoggedRounds(
        rows[row].with_weight(count), source, propensity[source], amounts[row], starts
    )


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
        raise _ask_for_reward()
    program = graph.compile([graph.mean, graph.value])
    probes = problem.prior.draw_parameters(np.random.default_rng(0), _PROBES)
    step, parts = max(_NUMBERS_AT_ONCE // (probes.size + _PROBES * len(problem.arms)), 1), []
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
        raise _ask_for_reward()
    return level + scale * (reward - centre)


def _ask_for_reward() -> ModelError:
    return ModelError(
        "The arms' values are no multiple of one mean reward, so the model does not say what a "
        "single round earned. Say it with reward=: a column of the history, or a function of it, "
        "as in reward=lambda history: history['spend'].fillna(0)."
    )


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


def in_order(rows: Rows, propensity: np.ndarray, period: np.ndarray) -> tuple[np.ndarray, ...]:
    """The finest order that can be one of time: of the rows, of the periods, or none.

    Rows are in order of time if they came one by one, and often if they came as a table. But a
    table may have been sorted or grouped, and "earlier" rows would then tell something of the later
    ones' rewards. Rounds whose order is lost are dealt out at random instead.

    Returns the position of each row as it was given, how many of its rounds stand here, and where
    each step begins.
    """
    every = np.arange(len(rows))
    surprise = -rows.weight * np.log(propensity)
    if not (_is_sorted(rows, period) or _has_long_run(rows.arm, surprise, every)):
        return every, rows.weight, every
    if _has_long_run(rows.arm, surprise, _starts(period)):
        period = np.zeros_like(period)
    shares = np.full(_PARTS, 1 / _PARTS)
    counts = np.ceil(rows.weight).astype(np.int64)
    rng, is_single = np.random.default_rng(0), counts == 1
    dealt = rng.multinomial(counts[~is_single], shares)
    which, part = dealt.nonzero()
    row = np.concatenate([every[is_single], every[~is_single][which]])
    count = np.concatenate([counts[is_single], dealt[which, part]])
    step = period[row] * _PARTS + np.append(rng.integers(_PARTS, size=is_single.sum()), part)
    order = step.argsort(kind="stable")
    return row[order], (count * (rows.weight / counts)[row])[order], _starts(step[order])


def _starts(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(labels, prepend=labels[0] - 1))


def _is_sorted(rows: Rows, period: np.ndarray) -> bool:
    """Whether the rows of each period are grouped, or sorted by an outcome or a context."""
    is_within = np.diff(period) == 0
    changes = (np.diff(column)[is_within] for column in (*rows.outcomes.T, *rows.contexts.T))
    return any((c > 0).any() != (c < 0).any() for c in changes) or rows.weight.max() > 1


def _has_long_run(arm: np.ndarray, surprise: np.ndarray, starts: np.ndarray) -> bool:
    """Whether steps in a row hold one arm alone for longer than its propensities would allow."""
    least, most = np.minimum.reduceat(arm, starts), np.maximum.reduceat(arm, starts)
    only = np.where(least == most, least, -1)
    runs = _starts(only)
    # Some arm begins each run, however unlikely.
    totals = np.add.reduceat(surprise, starts[runs])
    totals -= np.minimum(surprise[starts[runs]], np.log(len(arm)))
    return bool((totals[only[runs] >= 0] > np.log(len(arm) / _ACCIDENT)).any())
