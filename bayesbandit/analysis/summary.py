"""The table of arms."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from bayesbandit.analysis.lift import against_control, interval_levels
from bayesbandit.analysis.segments import rows_in, segment_contexts
from bayesbandit.arguments import number_in
from bayesbandit.problem.contexts import Context
from bayesbandit.view import View

CI_PROB = 0.89


def summarize(
    view: View,
    context: Context | None = None,
    control: Hashable | None = None,
    ci_prob: float = CI_PROB,
    by: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """A row for each arm, or with ``by`` for each segment and arm."""
    problem, ci_prob = view.problem, number_in("ci_prob", ci_prob, "(0, 1)")
    position = None if control is None else problem.arms.position(control)
    names = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
    if not names:
        return summarize_arms(view, problem.contexts.one(context), position, ci_prob)
    tables = {}
    for labels, own in segment_contexts(view, names, context).items():
        flat = problem.contexts.one(own)
        rows = view.log.rows[rows_in(view, view.log["contexts"], flat, names)]
        pulls = np.bincount(rows.arm, rows.weight, len(problem.arms)).astype(np.int64)
        tables[labels] = summarize_arms(view, flat, position, ci_prob).assign(pulls=pulls)
    return pd.concat(tables, names=names)


@np.errstate(all="ignore")
def summarize_arms(
    view: View, context: np.ndarray, control: int | None = None, ci_prob: float = CI_PROB
) -> pd.DataFrame:
    """A mean is infinite where that is known, and NaN where draws are too wild to give one."""
    problem, look = view.problem, view.look
    values = look.values(context)
    losses = values.max(axis=1, keepdims=True) - values
    expected_loss = losses.mean(axis=0)
    levels = interval_levels(ci_prob)
    if (marginals := look.marginals(context)) is not None:
        mean, ends = marginals.mean()[0], marginals.quantile(levels[:, None, None])[:, 0]
        is_endless = ~(mean < np.inf)
        expected_loss[(is_endless.sum() > is_endless) | ~(mean > -np.inf)] = np.inf
    else:
        mean, ends = values.mean(axis=0), np.quantile(values.T.copy(), levels, axis=1)
        if not np.isfinite(problem.value_bounds).all():
            mean[_too_heavy(values)] = np.nan
            if np.isnan(mean).any():
                expected_loss[_too_heavy(losses)] = np.nan
    columns = {"pulls": view.log.pulls(), "observed": _observed(view, context), "mean": mean}
    columns |= dict(zip(interval_columns(ci_prob), ends, strict=True))
    columns |= {"prob_best": look.prob_best(context)[0], "expected_loss": expected_loss}
    if control is not None:
        columns |= against_control(values, mean, control, ci_prob)
    return pd.DataFrame(columns, index=problem.arms.index)


def interval_columns(ci_prob: float = CI_PROB) -> list[str]:
    """As ArviZ names them."""
    return [f"eti{100 * ci_prob:.10g}_{end}" for end in ("lb", "ub")]


def _observed(view: View, context: np.ndarray) -> np.ndarray:
    """The mean reward in this very context, in the units of a value, where it has such units."""
    problem, n_arms = view.problem, len(view.problem.arms)
    if (mapping := problem.value_map) is None:
        return np.full(n_arms, np.nan)
    rows = view.log.weighted()
    weight = rows.weight * rows_in(view, rows.contexts, context, problem.contexts.names)
    totals, counts = (np.bincount(rows.arm, w, n_arms) for w in (weight * rows.reward, weight))
    return mapping.scale * totals / counts + mapping.shift


def _too_heavy(draws: np.ndarray) -> np.ndarray:
    """Whether each column's tail is about as heavy as 1/x, or heavier, by Hill's look.

    The far tail must agree with the near one, since a small distant mode fools either alone.
    """
    n_near, n_far = int(2 * np.sqrt(len(draws))), 30
    sizes = np.abs(draws - np.median(draws, axis=0))
    logs = np.log(np.sort(np.partition(sizes, -n_near, axis=0)[-n_near:], axis=0))
    near, far = logs[1:].mean(axis=0) - logs[0], logs[-n_far:].mean(axis=0) - logs[-n_far - 1]
    return ((near > 0.75) & (far > 0.45)) | ~np.isfinite(sizes).all(axis=0)
