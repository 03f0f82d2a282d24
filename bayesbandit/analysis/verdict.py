"""Whether to stop and on which arm, and the report of that in one context or by segment."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.agent.assignment import traffic_split
from bayesbandit.agent.learner import View
from bayesbandit.analysis.diagnosis import Diagnosis, check_model, diagnosed
from bayesbandit.analysis.prior_checks import PriorChecks
from bayesbandit.analysis.summary import (
    Standing,
    interval_columns,
    pulls_in,
    segment_contexts,
    summarize_arms,
)
from bayesbandit.analysis.wording import chance, context_in_words, counted, is_share, told_apart
from bayesbandit.errors import number_in
from bayesbandit.model.problem import is_minimized
from bayesbandit.randomness import generator

_CLEAR_LEAD = 0.95
# A loss under this share of the tolerance is mostly the noise of a few draws.
_NOTHING = 0.02
# The default tolerance is the less of these shares of the leader's value and of its interval. The
# second is about the expected loss of a clear lead, and guards values that lie far from zero.
_OF_VALUE, _OF_INTERVAL = 0.002, 0.01
_FAILED = "No verdict: a check failed, so these numbers may mislead."
_UNDECIDED = "No verdict: the data cannot decide yet."
# A context of measurements matches a round or two, whose mean would only mislead.
_LEAST_OBSERVED = 10
# Enough contexts, and draws in each, for a rough share of those in which another arm leads.
_SAMPLE = 400


@dataclass(frozen=True)
class Verdict:
    """Whether to settle on an arm. It is true if so.

    Attributes
    ----------
    stop : bool
    arm : label or None
        The arm to settle on, and None unless ``stop``.
    headline, reason : str
        The answer and its grounds, in words.
    leader : label
        The arm with the least expected loss, whether or not it is time to settle on it.
    tolerance : float
        The one that was given, or else the default.
    """

    stop: bool
    arm: Hashable | None
    headline: str
    reason: str
    leader: Hashable
    tolerance: float

    def __bool__(self) -> bool:
        return self.stop

    def __str__(self) -> str:
        return f"{self.headline} {self.reason}"


def decide(
    standing: Standing, tolerance: float | None, problems: Sequence[str] | None = None
) -> Verdict:
    """``problems`` are those of the diagnosis, if that is at hand."""
    view = standing.view
    if tolerance is None:
        tolerance = _default_tolerance(standing.table)
    tolerance = number_in("tolerance", tolerance, "(0, inf)")
    leader = view.problem.arms.labels[standing.leader]
    no_stop = partial(Verdict, False, None, leader=leader, tolerance=tolerance)
    if not len(standing.rows):
        return no_stop(_UNDECIDED, "There are no rounds, so any lead is by the prior alone.")
    if found := check_model(standing)[0] if problems is None else problems:
        return no_stop(_FAILED, " ".join(found))

    loss, probability = standing.table[["expected_loss", "prob_best"]].iloc[standing.leader]
    if not np.isfinite(loss):
        return no_stop(
            _UNDECIDED,
            "The values' tails are so heavy that no expected loss is finite. Gather more rounds, "
            "or use priors with lighter tails.",
        )
    reason = f"Settling on arm {leader} now {_stakes(loss, tolerance, is_share(view.problem))}."
    if loss >= tolerance:
        return no_stop(
            f"Keep going: arm {leader} leads, with probability {chance(probability)}.", reason
        )
    if objection := PriorChecks(standing).why_not_settle_on(standing.leader):
        return no_stop(_UNDECIDED, objection)
    # A sampler's checks take a second fit, so they wait until they could overturn a verdict.
    if problems is None and not view.look.is_independent:
        return decide(standing, tolerance, diagnosed(view, standing.context).problems)
    claim = f"the best, with probability {chance(probability)}"
    if probability < _CLEAR_LEAD:
        claim = "good enough to settle on"
    return Verdict(True, leader, f"Stop: arm {leader} is {claim}.", reason, leader, tolerance)


def _default_tolerance(table: pd.DataFrame) -> float:
    low, high = table.nlargest(2, "prob_best")[interval_columns()].to_numpy().T
    sizes = [_OF_VALUE * np.abs(low + high).max() / 2, _OF_INTERVAL * (high - low).max()]
    # One digit shows that nothing hangs on the exact number.
    return float(f"{min((size for size in sizes if 0 < size < np.inf), default=1.0):.0e}")


def _stakes(loss: float, tolerance: float, in_points: bool) -> str:
    scale, unit = (100, " percentage points") if in_points else (1, "")
    lost, limit = told_apart(scale * loss, scale * tolerance, least_digits=2)
    cost = f"an expected {lost}{unit} a round" if loss > _NOTHING * tolerance else "next to nothing"
    relation = "within" if loss < tolerance else "more than"
    return f"would lose {cost}, which is {relation} the tolerance of {limit}{unit}"


class Decision(NamedTuple):
    """In one context. The ``table`` is the summary, with lift over the report's baseline."""

    verdict: Verdict
    problems: list[str]
    table: pd.DataFrame
    rounds_here: pd.Series

    @property
    def ranked(self) -> pd.DataFrame:
        """The table with the leader first, and then the arms that are likeliest to be best."""
        table = self.table.sort_values(["prob_best", "expected_loss"], ascending=[False, True])
        return table.sort_index(key=lambda arms: ~arms.isin([self.verdict.leader]), kind="stable")


@dataclass(frozen=True, kw_only=True)
class Report:
    """Each part is worked out when it is first read.

    Attributes
    ----------
    why_context : str
        How the context was picked, to follow "for".
    by : list of str
        The contexts that name segments, each of which gets a decision of its own.
    metric, columns
        The log's own names: for what the values measure, and for each context that has one.
    true_values : ndarray, optional
        Known in a simulation, where they take the place of the next traffic split.
    """

    view: View
    context: dict[str, Any] | None
    why_context: str
    tolerance: float | None = None
    control: Hashable | None = None
    by: Sequence[str] = ()
    metric: str = "the expected reward"
    columns: Mapping[str, str] = field(default_factory=dict)
    true_values: np.ndarray | None = None

    @property
    def baseline(self) -> Hashable:
        """What lift is measured against: the control, or else the first arm."""
        return self.view.problem.arms.labels[0] if self.control is None else self.control

    @cached_property
    def rounds(self) -> int:
        return int(self.view.log.pulls().sum())

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnosed(self.view, self._row)

    @cached_property
    def decision(self) -> Decision:
        return self._decide(Standing(self.view, self._row), self.diagnosis)

    @cached_property
    def segments(self) -> dict[tuple[Hashable, ...], Decision]:
        """They share the checks of the sampler, and each has its own checks of the model."""
        view, by, decisions = self.view, self.by, {}
        rest = {name: value for name, value in (self.context or {}).items() if name not in by}
        for labels, row in (segment_contexts(view, by, rest) if by else {}).items():
            standing = Standing(view, row)
            diagnosis = replace(self.diagnosis, model_problems=check_model(standing)[0])
            decisions[labels] = self._decide(standing, diagnosis)
        return decisions

    def segment_name(self, labels: tuple[Hashable, ...]) -> str:
        pairs = zip(self.by, labels, strict=True)
        return ", ".join(f"{self.columns.get(name, name)} = {label}" for name, label in pairs)

    @property
    def stop(self) -> bool:
        return all(own.verdict.stop for own in self.segments.values() or [self.decision])

    @property
    def ok(self) -> bool:
        return not any(own.problems for own in self.segments.values() or [self.decision])

    @property
    def headline(self) -> str:
        if not self.segments:
            headline = self.decision.verdict.headline
            return re.sub("^Stop", "Stop in this context", headline) if self.context else headline
        if self.stop:
            return "Stop: every segment has its arm."
        n_settled = sum(own.verdict.stop for own in self.segments.values())
        start = "Keep going" if self.ok else "No verdict"
        return f"{start}: {n_settled} of {counted(len(self.segments), 'segment')} settled."

    @property
    def scope(self) -> str:
        """What was measured, over how much, and in which context."""
        contexts = self.view.problem.contexts
        better = "lower" if is_minimized(self.view.problem) else "higher"
        text = f"The metric is {self.metric}, and {better} is better. "
        text += f"The log has {counted(self.rounds)}."
        if fixed := [name for name in contexts.needed if name not in self.by]:
            where = context_in_words(contexts, self._row[0], fixed, self.columns)
            text += f" Values, chances and the split are for {self.why_context}: {where}."
            if not self.by and (share := self._share_led_by_others()):
                text += f" In {chance(share)} of the logged contexts, another arm leads."
        return text

    @cached_property
    def _row(self) -> np.ndarray:
        return self.view.problem.contexts.for_value(self.context)

    def _decide(self, standing: Standing, diagnosis: Diagnosis) -> Decision:
        view, problem, row = self.view, self.view.problem, standing.row
        table = summarize_arms(view, row, problem.arms.position(self.baseline), by=self.by)
        here = pd.Series(pulls_in(view, row, problem.contexts.needed), table.index)
        if not all(map(problem.contexts.segments, problem.contexts.needed)):
            table["observed"] = table["observed"].mask(here < _LEAST_OBSERVED)
        if self.true_values is None:
            table["next_share"] = traffic_split(view, row, view.allowed())[0]
        else:
            table["true_value"] = self.true_values
        verdict = decide(standing, self.tolerance, diagnosis.problems)
        return Decision(verdict, diagnosis.problems, table, here)

    def _share_led_by_others(self) -> float:
        view, weights = self.view, self.view.log["repeats"]
        rng = generator(view.seed, "contexts")
        logged = rng.choice(view.log["contexts"], _SAMPLE, p=weights / weights.sum())
        draws = Standing(view, None).parameters
        draws = draws[:: max(len(draws) // _SAMPLE, 1)]
        # The same draws serve the report's own context, so their noise makes no other leader.
        rows = np.vstack([self._row, logged])
        means = [view.problem.values(draws[None], row[None])[0].mean(axis=0) for row in rows]
        leaders = np.where(view.active, means, -np.inf).argmax(axis=1)
        return float(np.mean(leaders[1:] != leaders[0]))


def typical_context(view: View) -> dict[str, Any] | None:
    """The real row nearest to the average, since an average of categories is no context."""
    contexts, seen, weights = view.problem.contexts, view.log["contexts"], view.log["repeats"]
    distances = np.zeros(len(seen))
    for name in contexts.needed:
        for column in seen[:, contexts.layout.slices[name]].T:
            if contexts.segments(name):
                distances += column != np.bincount(column.astype(int), weights).argmax()
            elif spread := column.std():
                distances += ((column - np.average(column, weights=weights)) / spread) ** 2
    return logged_context(view, int(distances.argmin())) if contexts.needed else None


def logged_context(view: View, position: int) -> dict[str, Any] | None:
    """That of one row of the log, as far as the arms' values need it."""
    named = view.problem.contexts.named(view.log["contexts"][position].copy())
    return {name: named[name] for name in view.problem.contexts.needed} or None
