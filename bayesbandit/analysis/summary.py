"""The table of arms."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from bayesbandit.agent.view import View
from bayesbandit.analysis.lift import against_control, interval_levels
from bayesbandit.analysis.segments import rows_in, segment_contexts
from bayesbandit.arguments import number_in
from bayesbandit.model.distributions.value_map import ValueMap
from bayesbandit.model.problem import Problem
from bayesbandit.schema.contexts import Context
from bayesbandit.schema.rows import Rows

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
        return summarize_arms(view, problem.contexts.for_value(context), position, ci_prob)
    tables = {}
    for labels, own in segment_contexts(view, names, context).items():
        flat = problem.contexts.for_value(own)
        rows = rows_in(problem, view.log.rows, flat, names)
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
    losses = values[:, view.active].max(axis=1, keepdims=True) - values
    expected_loss = losses.mean(axis=0)
    levels = interval_levels(ci_prob)
    if (marginals := look.marginals(context)) is not None:
        mean, ends = marginals.mean()[0], marginals.quantile(levels[:, None, None])[:, 0]
        is_endless = ~(mean < np.inf) & view.active
        expected_loss[(is_endless.sum() > is_endless) | ~(mean > -np.inf)] = np.inf
    else:
        mean, ends = values.mean(axis=0), np.quantile(values.T.copy(), levels, axis=1)
        if not np.isfinite(problem.value_bounds).all():
            mean[_too_heavy(values)] = np.nan
            if np.isnan(mean).any():
                expected_loss[_too_heavy(losses)] = np.nan
    expected_loss[~view.active] = np.nan
    observed = observed_values(problem, rows_in(problem, view.log.weighted(), context))
    columns = {"pulls": view.log.pulls(), "observed": observed, "mean": mean}
    columns |= dict(zip(interval_columns(ci_prob), ends, strict=True))
    columns |= {"prob_best": look.prob_best(context, view.allowed())[0]}
    columns |= {"expected_loss": expected_loss}
    if control is not None:
        columns |= against_control(values, mean, control, ci_prob)
    return pd.DataFrame(columns, index=problem.arms.index)


def interval_columns(ci_prob: float = CI_PROB) -> list[str]:
    """As ArviZ names them."""
    return [f"eti{100 * ci_prob:.10g}_{end}" for end in ("lb", "ub")]


def measured_by(problem: Problem) -> tuple[int, ValueMap] | None:
    """The column of outcomes whose mean gives an arm's value, and how, if there is one."""
    if problem.value_map is not None:
        return 0, problem.value_map
    n_arms, column = len(problem.arms), problem.valued_outcome
    return None if column is None else (column, ValueMap(np.ones(n_arms), np.zeros(n_arms)))


@np.errstate(invalid="ignore")
def observed_means(problem: Problem, rows: Rows, column: int) -> np.ndarray:
    """Each arm's mean of one outcome, over the rows that have it."""
    seen = rows.outcomes[:, column]
    if (is_missing := np.isnan(seen)).any():
        rows, seen = rows[~is_missing], seen[~is_missing]
    n_arms = len(problem.arms)
    totals = np.bincount(rows.arm, rows.weight * seen, n_arms)
    return totals / np.bincount(rows.arm, rows.weight, n_arms)


def observed_values(problem: Problem, rows: Rows) -> np.ndarray:
    """Each arm's mean outcome in the units of its value. NaN where the two are not comparable."""
    if (measure := measured_by(problem)) is None:
        return np.full(len(problem.arms), np.nan)
    column, (scale, shift) = measure
    outcomes = problem.outcomes
    name = next(n for n, where in outcomes.layout.slices.items() if column < where.stop)
    if outcomes.needs[name] and np.isnan(rows.outcomes[:, column]).any():
        # Spend that is given only for buyers is no sample of everyone's spend.
        return np.full(len(problem.arms), np.nan)
    return scale * observed_means(problem, rows, column) + shift


def _too_heavy(draws: np.ndarray) -> np.ndarray:
    """Whether each column's tail is about as heavy as 1/x, or heavier, by Hill's look.

    The far tail must agree with the near one, since a small distant mode fools either alone.
    """
    n_near, n_far = int(2 * np.sqrt(len(draws))), 30
    sizes = np.abs(draws - np.median(draws, axis=0))
    logs = np.log(np.sort(np.partition(sizes, -n_near, axis=0)[-n_near:], axis=0))
    near, far = logs[1:].mean(axis=0) - logs[0], logs[-n_far:].mean(axis=0) - logs[-n_far - 1]
    return ((near > 0.75) & (far > 0.45)) | ~np.isfinite(sizes).all(axis=0)
