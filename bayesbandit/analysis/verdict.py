"""Whether to stop and on which arm, and the report of that in one context or by segment."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.agent.assignment import traffic_split
from bayesbandit.agent.learner import View
from bayesbandit.analysis.diagnosis import Checks, Diagnosis, diagnosed
from bayesbandit.analysis.population import audience, segments
from bayesbandit.analysis.standing import CONVINCING, SAFE, Finding, Standing
from bayesbandit.analysis.summary import pulls_in, summarize_arms
from bayesbandit.analysis.wording import chance, context_in_words, counted, is_share, told_apart
from bayesbandit.errors import number_in
from bayesbandit.model.problem import is_minimized

# A loss under this share of the tolerance is mostly the noise of a few draws.
_NOTHING = 0.02
# A context of measurements matches a round or two, whose mean would only mislead.
_LEAST_OBSERVED = 10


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
    kind : {"winner", "good_enough", "continue", "blocked", "unsafe"}
        The first two stop. An arm that is only good enough may be no better than another.
    """

    stop: bool
    arm: Hashable | None
    headline: str
    reason: str
    leader: Hashable
    tolerance: float
    kind: str

    def __bool__(self) -> bool:
        return self.stop

    def __str__(self) -> str:
        return f"{self.headline} {self.reason}"


def decide(checks: Checks, tolerance: float | None, diagnosis: Diagnosis | None = None) -> Verdict:
    """A ``diagnosis`` that is at hand spares the checks of the sampler."""
    standing, view = checks.standing, checks.standing.view
    limit = (
        checks.doubts.default_tolerance
        if tolerance is None
        else number_in("tolerance", tolerance, "(0, inf)")
    )
    leader, loss, table = view.problem.arms.labels[standing.leader], standing.loss, standing.table

    def verdict(kind: str, headline: str, reason: str) -> Verdict:
        stop = kind in ("winner", "good_enough")
        return Verdict(stop, leader if stop else None, headline, reason, leader, limit, kind)

    if not view.log.pulls().any():
        return verdict(
            "continue",
            "Keep going: there are no data yet.",
            "There are no rounds, so any lead is by the prior alone.",
        )
    found, _ = checks.findings(limit)
    if found := replace(diagnosis, model_problems=found).problems if diagnosis else found:
        return verdict("blocked", "No verdict: these numbers may mislead.", " ".join(found))
    if not standing.candidates.any():
        safest = table["prob_safe"][view.active]
        reason = f"The safest is arm {safest.idxmax()}, with probability {chance(safest.max())}."
        if safest.max() <= 1 - SAFE:
            return verdict("unsafe", "No verdict: every arm is probably unsafe.", reason)
        return verdict("continue", "Keep going: no arm is yet known to be safe.", reason)
    probability = chance(table["prob_best"].iloc[standing.leader])
    reason = _stakes(leader, loss, limit, is_share(view.problem))
    if not loss < limit:
        return verdict(
            "continue", f"Keep going: arm {leader} leads, with probability {probability}.", reason
        )
    # A sampler's checks take a second fit, so they wait until they could overturn a verdict.
    if diagnosis is None and not view.look.is_independent:
        return decide(checks, limit, diagnosed(checks, limit))
    granted = [standing.values, *(doubt.values for doubt in checks.doubts.raised)]
    leads = np.min([standing.leads(values) for values in granted], axis=0)
    if leads.min(initial=np.inf) >= CONVINCING:
        best = "best safe arm" if "prob_safe" in table else f"best, with probability {probability}"
        return verdict("winner", f"Stop: arm {leader} is the {best}.", reason)
    rival = view.problem.arms.labels[standing.rivals[leads.argmin()]]
    return verdict(
        "good_enough",
        f"Stop: arm {leader} is good enough, though it may be no better than arm {rival}.",
        reason,
    )


def _stakes(leader: Hashable, loss: float, tolerance: float, in_points: bool) -> str:
    if not np.isfinite(loss):
        return (
            "The values' tails are so heavy that no expected loss is finite. Gather more rounds, "
            "or use priors with lighter tails."
        )
    scale, unit = (100, " percentage points") if in_points else (1, "")
    lost, limit = told_apart(scale * loss, scale * tolerance, least_digits=2)
    cost = f"an expected {lost}{unit} a round" if loss > _NOTHING * tolerance else "next to nothing"
    return (
        f"Settling on arm {leader} now would lose {cost}, which is "
        f"{'within' if loss < tolerance else 'more than'} the tolerance of {limit}{unit}."
    )


class Decision(NamedTuple):
    """In one context. The ``table`` is the summary, with lift over the report's baseline, and
    the rounds in this very context as ``here``."""

    verdict: Verdict
    doubts: dict[str, Finding]
    table: pd.DataFrame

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
    by : list of str
        The contexts that name segments, each of which gets a decision of its own.
    metric, columns
        The log's own names: for what the values measure, and for each context that has one.
    true_values : ndarray, optional
        Known in a simulation, where they take the place of the next traffic split. They are for its
        last round, so the report is about that context. Otherwise it averages over the log's.
    """

    view: View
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
    def context(self) -> dict[str, Any] | None:
        """That of a simulation's last round, as far as the arms' values need it."""
        contexts, last = self.view.problem.contexts, self.view.log["contexts"][-1:]
        names = () if self.true_values is None else contexts.needed
        return {name: contexts.named(last[0].copy())[name] for name in names} or None

    @cached_property
    def rounds(self) -> int:
        return int(self.view.log.pulls().sum())

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnosed(self._checks, self.tolerance)

    @cached_property
    def decision(self) -> Decision:
        return self._decide(self._checks)

    @cached_property
    def segments(self) -> dict[tuple[Hashable, ...], Decision]:
        """They share the checks of the sampler, and each has its own checks of the model."""
        found = segments(self.view, self.by, None) if self.by else {}
        return {key: self._decide(Checks(Standing(self.view, own))) for key, own in found.items()}

    def segment_name(self, labels: tuple[Hashable, ...]) -> str:
        pairs = zip(self.by, labels, strict=True)
        return ", ".join(f"{self.columns.get(name, name)} = {label}" for name, label in pairs)

    @property
    def stop(self) -> bool:
        return all(own.verdict.stop for own in self.segments.values() or [self.decision])

    @property
    def ok(self) -> bool:
        return not any(
            own.verdict.kind in ("blocked", "unsafe")
            for own in self.segments.values() or [self.decision]
        )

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
        contexts, population = self.view.problem.contexts, self._checks.standing.population
        text = (
            f"The metric is {self.metric}, and "
            f"{'lower' if is_minimized(self.view.problem) else 'higher'} is better. "
            f"The log has {counted(self.rounds)}."
        )
        if self.context:
            where = context_in_words(contexts, population.contexts[0], self.columns)
            text += f" Values and chances are for the last round's context: {where}."
        elif set(contexts.needed) - set(self.by):
            text += " Values, chances and the split are averages over the log's contexts."
            if not self.by and (share := self._checks.standing.share_led_by_others()):
                text += f" In {chance(share)} of them, another arm leads."
        return text

    @cached_property
    def _checks(self) -> Checks:
        return Checks(Standing(self.view, audience(self.view, self.context)))

    def _decide(self, checks: Checks) -> Decision:
        view, problem, context = self.view, self.view.problem, checks.standing.audience
        table = summarize_arms(view, context, problem.arms.position(self.baseline), by=self.by)
        table["here"] = pulls_in(view, context, problem.contexts.needed)
        if not all(map(problem.contexts.segments, problem.contexts.needed)):
            table["observed"] = table["observed"].mask(table["here"] < _LEAST_OBSERVED)
        if self.true_values is None:
            contexts, weights, _ = checks.standing.population
            splits = traffic_split(view, contexts, view.allowed())
            table["next_share"] = np.average(splits, axis=0, weights=weights.clip(0))
        else:
            table["true_value"] = self.true_values
        verdict = decide(checks, self.tolerance, self.diagnosis)
        return Decision(verdict, checks.doubts.account(verdict.tolerance), table)
