"""The rounds of a log that a policy is evaluated on: rewards, order, and the policy's chances."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.agent.assignment import traffic_split
from bayesbandit.bandit.live import Bandit
from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.record import Log
from bayesbandit.log.totals import stand_ins
from bayesbandit.model.problem import Problem
from bayesbandit.policies import Policy
from bayesbandit.schema.labels import Arms, listing
from bayesbandit.schema.rows import Rows

type Reward = str | Callable[[pd.DataFrame], Any]

_PROBES, _NUMBERS_AT_ONCE = 16, 1_000_000
_FIT_ERROR = 1e-8
# Rounds whose order is lost are dealt into so many steps for each period.
_PARTS = 16
# A run of one arm is no accident if the whole log had less than this chance of holding one.
_ACCIDENT = 1e-4
type TargetPolicy = Hashable | Mapping[Hashable, float] | Callable[[pd.DataFrame], Any] | Bandit
# Probabilities that were rounded to three digits add up to one within this.
ROUNDING = 0.005
# Logs with so many rows alike are the same log.
_SAME_ROWS = 50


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
