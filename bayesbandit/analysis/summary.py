"""The arms' table in a context, a population or each segment, and their values by period."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from bayesbandit.agent.learner import View
from bayesbandit.analysis.datasets import period_ends, values_after
from bayesbandit.analysis.population import rows_in, segments
from bayesbandit.analysis.wording import sign_of
from bayesbandit.errors import number_in
from bayesbandit.graph.nodes import depends_on
from bayesbandit.inference.look import Audience, Population
from bayesbandit.model.export import named_draws
from bayesbandit.model.problem import Problem
from bayesbandit.model.value import ValueMap
from bayesbandit.schema.contexts import Context
from bayesbandit.schema.fields import SAFETY
from bayesbandit.schema.rows import Rows

CI_PROB = 0.89
CONTROL_COLUMNS = ["lift", "lift_lb", "lift_ub", "difference", "prob_beats_control"]
# A ratio means little if its denominator has more than this chance of being zero or less.
_NOT_POSITIVE = 0.001
_MOST_POINTS = 100  # Of a plot by period.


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
    tables = {
        labels: summarize_arms(view, row, position, ci_prob, names)
        for labels, row in segments(view, names, context).items()
    }
    return pd.concat(tables, names=names) if names else tables[()]


@np.errstate(all="ignore")
def summarize_arms(
    view: View,
    context: Audience,
    control: int | None = None,
    ci_prob: float = CI_PROB,
    by: Sequence[str] = (),
) -> pd.DataFrame:
    """A mean is infinite where that is known, and NaN where draws are too wild to give one."""
    problem, look = view.problem, view.look
    values = look.values(context)
    losses = values[:, view.active].max(axis=1, keepdims=True) - values
    expected_loss, levels = losses.mean(axis=0), np.array([1 - ci_prob, 1 + ci_prob]) / 2
    if (marginals := look.marginals(context)) is not None:
        mean, ends = marginals.mean()[0], marginals.quantile(levels[:, None, None])[:, 0]
        # Losses differ exactly as means do, so the noise of draws cannot put them in another order.
        top = np.where(view.active, mean, -np.inf).argmax()
        expected_loss = expected_loss[top] + np.where(mean == mean[top], 0, mean[top] - mean)
        is_endless = ~(mean < np.inf) & view.active
        expected_loss[(is_endless.sum() > is_endless) | ~(mean > -np.inf)] = np.inf
    else:
        mean, ends = values.mean(axis=0), np.quantile(values.T.copy(), levels, axis=1)
        if not np.isfinite(problem.value_bounds).all():
            mean[_too_heavy(values)] = np.nan
            if np.isnan(mean).any():
                expected_loss[_too_heavy(losses)] = np.nan
    observed = observed_values(problem, rows_in(view, view.log.weighted(), context))
    # Adding zero leaves no -0.
    sign = sign_of(problem)
    amounts, observed, mean, ends = (sign * x + 0 for x in (values, observed, mean, ends[::sign]))
    columns = {
        "pulls": pulls_in(view, context, by),
        "observed": observed,
        "mean": mean,
        **dict(zip(interval_columns(ci_prob), ends, strict=True)),
        "prob_best": look.prob_best(context, view.allowed())[0],
        "expected_loss": np.where(view.active, expected_loss, np.nan),
    }
    if SAFETY in problem.graph.source.named_vars:
        columns["prob_safe"] = safeties(problem, look.pool, Population.of(context)).mean(axis=0)
    if control is not None:
        difference, beats = mean - mean[control], (values > values[:, [control]]).mean(axis=0)
        difference[control], beats[control] = 0.0, np.nan
        lift = _lift(amounts, amounts[:, control], [0.5, *levels])
        columns |= dict(zip(CONTROL_COLUMNS, [*lift, difference, beats], strict=True))
    return pd.DataFrame(columns, index=problem.arms.index)


def safeties(problem: Problem, parameters: np.ndarray, population: Population) -> np.ndarray:
    """The share of the population for whom each arm is safe, shaped (draw, arm)."""
    model, (contexts, weights, _) = problem.graph, population
    if not depends_on([model.source[SAFETY]], model.context_data):
        contexts, weights = contexts[:1], np.ones(1)
    each = (named_draws(model, parameters[None], row[None])[SAFETY][0] for row in contexts)
    return np.clip(sum(map(np.multiply, weights, each)), 0, 1)


def values_by_period(view: View, context: Audience) -> xr.Dataset:
    """Quantiles of each arm's ``value`` as it was known then, and the ``observed`` mean since the
    point before. Neighbouring periods are joined if they are many. An arm begins with its rows."""
    problem, log, order = view.problem, view.log, view.log.in_order()
    ends, levels = period_ends(log, _MOST_POINTS), np.array([1 - CI_PROB, 1, 1 + CI_PROB]) / 2
    periods, first = log["period"][order[ends - 1]], np.full(len(problem.arms), log["period"].max())
    np.minimum.at(first, log["arm"], log["period"])
    values = [
        np.where(period >= first, np.quantile(draws, levels, axis=0), np.nan)
        for period, draws in zip(periods, values_after(view, context, ends), strict=True)
    ]
    observed = [
        observed_values(problem, rows_in(view, log.rows[places], context))
        for places in np.split(order, ends[:-1])
    ]
    return sign_of(problem) * xr.Dataset(
        {"value": (("period", "level", "arm"), values), "observed": (("period", "arm"), observed)},
        {"period": log.clock.starts(periods)},
    )


def _lift(amounts: np.ndarray, base: np.ndarray, levels: list[float]) -> np.ndarray:
    """Quantiles of each arm's ratio to the control, less one, from draws shaped (draw, arm)."""
    if np.mean(base <= 0) > _NOT_POSITIVE:
        return np.full((len(levels), amounts.shape[1]), np.nan)
    return np.quantile(amounts[base > 0].T / base[base > 0], levels, axis=1) - 1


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
def observed_values(problem: Problem, rows: Rows) -> np.ndarray:
    """Each arm's mean outcome in the units of its value. NaN where the two are not comparable."""
    outcomes, n_arms = problem.outcomes, len(problem.arms)
    if (measure := measured_by(problem)) is None:
        return np.full(n_arms, np.nan)
    column, (scale, shift) = measure
    is_seen = ~np.isnan(rows.outcomes[:, column])
    name = next(n for n, where in outcomes.layout.slices.items() if column < where.stop)
    # Spend that is given only for buyers is no sample of everyone's spend.
    weight = rows.weight * is_seen * (is_seen.all() or not outcomes.needs[name])
    totals = np.bincount(rows.arm, weight * np.where(is_seen, rows.outcomes[:, column], 0), n_arms)
    return scale * (totals / np.bincount(rows.arm, weight, n_arms)) + shift


def _too_heavy(draws: np.ndarray) -> np.ndarray:
    """Whether each column's tail is about as heavy as 1/x, or heavier, by Hill's estimator.

    The far tail must agree with the near one, since a small distant mode fools either alone.
    """
    n_near, n_far = int(2 * np.sqrt(len(draws))), 30
    sizes = np.abs(draws - np.median(draws, axis=0))
    logs = np.log(np.sort(np.partition(sizes, -n_near, axis=0)[-n_near:], axis=0))
    near, far = logs[1:].mean(axis=0) - logs[0], logs[-n_far:].mean(axis=0) - logs[-n_far - 1]
    return ((near > 0.75) & (far > 0.45)) | ~np.isfinite(sizes).all(axis=0)


def pulls_in(view: View, context: Audience, names: Sequence[str]) -> np.ndarray:
    """Each arm's rounds that agree with ``context`` in each of ``names``, not discounted."""
    rows = rows_in(view, view.log.rows, context, names)
    return np.bincount(rows.arm, rows.weight, len(view.problem.arms)).astype(np.int64)
