"""Where the arms stand in a context or in each segment: their table, and which of them leads."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from bayesbandit.agent.learner import View
from bayesbandit.analysis.datasets import beliefs_after, period_ends
from bayesbandit.analysis.replicates import for_level
from bayesbandit.errors import DataError, number_in
from bayesbandit.inference.look import FEW, Look
from bayesbandit.inference.posterior import best_shares
from bayesbandit.inference.reuse import N_CHAINS
from bayesbandit.model.problem import Problem, is_minimized
from bayesbandit.model.value import ValueMap
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.contexts import Context
from bayesbandit.schema.labels import listing
from bayesbandit.schema.rows import Rows

CI_PROB = 0.89
CONTROL_COLUMNS = ["lift", "lift_lb", "lift_ub", "difference", "prob_beats_control"]
# A ratio means little if its denominator has more than this chance of being zero or less.
_NOT_POSITIVE = 0.001
# Each segment takes a look of its own, and nobody reads a longer table.
MAX_SEGMENTS = 1000
_MOST_POINTS = 100  # Of a plot by period.
# Wide models get fewer draws, so that they hold about this many numbers.
_MOST_NUMBERS, _LEAST_DRAWS = 2_000_000, 200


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
    tables = {
        labels: summarize_arms(view, row, position, ci_prob, names)
        for labels, row in segment_contexts(view, names, context).items()
    }
    return pd.concat(tables, names=names)


@np.errstate(all="ignore")
def summarize_arms(
    view: View,
    context: np.ndarray,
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
    observed = observed_values(problem, rows_in(problem, view.log.weighted(), context))
    amounts = values
    if is_minimized(problem):
        # A cost is shown as the cost it is. Subtracting from zero leaves no -0.
        amounts, observed, mean, ends = (0 - x for x in (values, observed, mean, ends[::-1]))
    columns = {
        "pulls": pulls_in(view, context, by),
        "observed": observed,
        "mean": mean,
        **dict(zip(interval_columns(ci_prob), ends, strict=True)),
        "prob_best": look.prob_best(context, view.allowed())[0],
        "expected_loss": np.where(view.active, expected_loss, np.nan),
    }
    if control is not None:
        difference, beats = mean - mean[control], (values > values[:, [control]]).mean(axis=0)
        difference[control], beats[control] = 0.0, np.nan
        lift = _lift(amounts, amounts[:, control], [0.5, *levels])
        columns |= dict(zip(CONTROL_COLUMNS, [*lift, difference, beats], strict=True))
    return pd.DataFrame(columns, index=problem.arms.index)


def values_by_period(view: View, context: np.ndarray) -> xr.Dataset:
    """Quantiles of each arm's ``value`` as it was known then, and the ``observed`` mean since the
    point before. Neighbouring periods are joined if they are many. An arm begins with its rows."""
    problem, log, order = view.problem, view.log, view.log.in_order()
    ends, levels = period_ends(log, _MOST_POINTS), np.array([1 - CI_PROB, 1, 1 + CI_PROB]) / 2
    periods, values, observed = log["period"][order[ends - 1]], [], []
    for places, (posterior, _) in zip(
        np.split(order, ends[:-1]), beliefs_after(view, ends), strict=True
    ):
        values.append(np.quantile(posterior.sample_values(context, FEW)[0], levels, axis=0))
        observed.append(observed_values(problem, rows_in(problem, log.rows[places], context)))
    first = np.full(len(problem.arms), periods[-1])
    np.minimum.at(first, log["arm"], log["period"])
    values = [
        np.where(period >= first, own, np.nan) for period, own in zip(periods, values, strict=True)
    ]
    sign = -1 if is_minimized(problem) else 1
    variables = {
        "value": (("period", "level", "arm"), sign * np.array(values)),
        "observed": (("period", "arm"), sign * np.array(observed)),
    }
    return xr.Dataset(variables, {"period": log.clock.starts(periods)})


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
    if (is_missing := np.isnan(rows.outcomes[:, column])).any():
        name = next(n for n, where in outcomes.layout.slices.items() if column < where.stop)
        if outcomes.needs[name]:
            # Spend that is given only for buyers is no sample of everyone's spend.
            return np.full(n_arms, np.nan)
        rows = rows[~is_missing]
    totals = np.bincount(rows.arm, rows.weight * rows.outcomes[:, column], n_arms)
    return scale * (totals / np.bincount(rows.arm, rows.weight, n_arms)) + shift


def _too_heavy(draws: np.ndarray) -> np.ndarray:
    """Whether each column's tail is about as heavy as 1/x, or heavier, by Hill's estimator.

    The far tail must agree with the near one, since a small distant mode fools either alone.
    """
    n_near, n_far = int(2 * np.sqrt(len(draws))), 30
    sizes = np.abs(draws - np.median(draws, axis=0))
    logs = np.log(np.sort(np.partition(sizes, -n_near, axis=0)[-n_near:], axis=0))
    near, far = logs[1:].mean(axis=0) - logs[0], logs[-n_far:].mean(axis=0) - logs[-n_far - 1]
    return ((near > 0.75) & (far > 0.45)) | ~np.isfinite(sizes).all(axis=0)


def segment_contexts(
    view: View, by: Sequence[str], context: Context | None
) -> dict[tuple[Hashable, ...], np.ndarray]:
    """For each combination of the labels of ``by``, the flat context that has them."""
    contexts = view.problem.contexts
    if isinstance(context, pd.Series | pd.DataFrame):
        # A row has a value in every column, so those of ``by`` are passed over.
        named = contexts.named(contexts.for_value(context)[0])
        context = {name: named[name] for name in contexts.needed if name not in by}
    elif context is not None and not isinstance(context, Mapping):
        contexts.check_names(context)
    for name in by:
        if name not in contexts.names:
            known = f"Its contexts are {listing(contexts.names)}" if contexts else "It has none"
            raise DataError(f"by={name!r} is not a context of the model. {known}.")
        if name in (context or {}):
            raise DataError(f"by={name!r} covers all its values, so leave it out of the context.")
    labels = [_labels(view, name) for name in by]
    if (n := np.prod([len(own) for own in labels], dtype=float)) > MAX_SEGMENTS:
        raise DataError(
            f"{listing(by)} would make {n:,.0f} segments; the limit is {MAX_SEGMENTS:,}. "
            "Ask for one context at a time."
        )
    return {
        key: contexts.for_value({**(context or {}), **dict(zip(by, key, strict=True))})
        for key in product(*labels)
    }


def rows_in(
    problem: Problem, rows: Rows, context: np.ndarray, names: Sequence[str] | None = None
) -> Rows:
    """Those that agree with ``context`` in each of ``names``: by default, all that values need."""
    agrees = np.ones(len(rows), dtype=bool)
    for name in problem.contexts.needed if names is None else names:
        where = problem.contexts.layout.slices[name]
        agrees &= (rows.contexts[:, where] == context[:, where]).all(axis=1)
    return rows if agrees.all() else rows[agrees]


def pulls_in(view: View, context: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each arm's rounds that agree with ``context`` in each of ``names``, not discounted."""
    rows = rows_in(view.problem, view.log.rows, context, names)
    return np.bincount(rows.arm, rows.weight, len(view.problem.arms)).astype(np.int64)


def _labels(view: View, name: str) -> Sequence[Hashable]:
    """The model's labels, or else the numbers that the log has."""
    contexts = view.problem.contexts
    if contexts.layout.shapes[name]:
        raise DataError(f"by={name!r} holds several numbers. Name a context that holds one.")
    if labels := contexts.segments(name):
        return labels
    seen = np.unique(view.log["contexts"][:, contexts.layout.slices[name]]).tolist()
    if not seen:
        raise DataError(f"{name!r} has no labels, and no rounds to take its values from.")
    return [int(value) if value.is_integer() else value for value in seen]


class Finding(NamedTuple):
    """What a check saw and what to try, and whether it could change the decision."""

    text: str
    matters: bool


def spread_of(draws: np.ndarray) -> np.ndarray:
    """A Normal's standard deviation, from quantiles, which heavy tails leave finite."""
    low, high = np.quantile(draws, special.ndtr([-1, 1]), axis=0)
    return (high - low) / 2


@dataclass(frozen=True)
class Standing:
    """The leader, and a few draws of the posterior and the prior for checks to weigh against it.

    Whatever involves the arms' values needs a ``context``.
    """

    view: View
    context: np.ndarray | None

    @cached_property
    def rows(self) -> Rows:
        return for_level(self.view.log)

    @cached_property
    def parameters(self) -> np.ndarray:
        return self._draws(self.view.look)

    @cached_property
    def prior_parameters(self) -> np.ndarray:
        return self._draws(Look.at_prior(self.view.problem, derived_seed(self.view.seed, "prior")))

    @cached_property
    def values(self) -> np.ndarray:
        return self.view.problem.values(self.parameters[None], self.row)[0]

    @cached_property
    def prior_values(self) -> np.ndarray:
        return self.view.problem.values(self.prior_parameters[None], self.row)[0]

    @cached_property
    def rows_here(self) -> Rows:
        return rows_in(self.view.problem, self.rows, self.row)

    @cached_property
    def prob_best(self) -> np.ndarray:
        return best_shares(self.values, self.view.active).mean(axis=0)

    @cached_property
    def table(self) -> pd.DataFrame:
        return summarize_arms(self.view, self.row)

    @cached_property
    def leader(self) -> int:
        """The arm with the least expected loss, which is that with the best posterior mean.

        Where losses tie or none is finite, it is the likeliest to be best, and then the first.
        """
        return int(np.lexsort([-self.table["prob_best"], self.table["expected_loss"]])[0])

    @cached_property
    def contenders(self) -> np.ndarray:
        """True at each arm that may be the best, in this context or another."""
        if self.context is None or self.view.problem.contexts.needed:
            return self.view.active
        return self.prob_best > 0

    @cached_property
    def rivals(self) -> np.ndarray:
        return self.others(self.leader)

    def others(self, arm: int) -> np.ndarray:
        return np.setdiff1d(np.flatnonzero(self.view.active), arm)

    @cached_property
    def lead(self) -> float:
        """Over the closest rival, in standard deviations. With no context, none is certain."""
        if self.context is None:
            return 0.0
        gaps = self.values[:, [self.leader]] - self.values[:, self.rivals]
        return float(np.nan_to_num(np.median(gaps, axis=0) / spread_of(gaps)).min(initial=np.inf))

    @property
    def row(self) -> np.ndarray:
        assert self.context is not None
        return self.context

    def _draws(self, look: Look) -> np.ndarray:
        size = self.view.problem.layout.size + len(self.view.problem.arms)
        n = int(np.clip(_MOST_NUMBERS // size, _LEAST_DRAWS, FEW))
        # A chain gives each particle's draws side by side, so a stride spans more of them.
        stride = 1 if look.is_independent else 2
        chains = [look.draws(chain, stride * n // N_CHAINS) for chain in range(N_CHAINS)]
        return np.concatenate([chain.parameters[::stride] for chain in chains])
