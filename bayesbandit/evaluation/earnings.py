"""What each round of a log earned, in the units of the arms' values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.record import Log
from bayesbandit.model.problem import Problem
from bayesbandit.schema.arms import listing
from bayesbandit.schema.rows import Rows

type Reward = str | Callable[[pd.DataFrame], Any]

_PROBES, _NUMBERS_AT_ONCE = 16, 1_000_000
_FIT_ERROR = 1e-8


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
