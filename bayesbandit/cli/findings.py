"""Everything that a report says, whether it is printed, sent as JSON or shown as a page."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayesbandit.analysis.diagnosis import Diagnosis, check_model
from bayesbandit.analysis.summary import Standing, segment_contexts
from bayesbandit.analysis.wording import chance, context_in_words, counted, number
from bayesbandit.bandit.live import Bandit
from bayesbandit.cli.decision import Decision, Question
from bayesbandit.randomness import generator
from bayesbandit.schema.contexts import Context
from bayesbandit.studies import summarize
from bayesbandit.studies.simulation import Played
from bayesbandit.theory import regret_bounds

# Enough for a rough share of the contexts in which each arm leads.
_CONTEXTS, _DRAWS = 400, 200


@dataclass(frozen=True)
class Findings:
    """``world`` and ``played`` are there for a simulated run, and ``study`` for several.

    Attributes
    ----------
    why_context : str
        How the context was picked, to follow "for".
    is_in_order : bool
        Whether the history's rows are in order of time, as one log of totals is not.
    """

    bandit: Bandit
    model: pm.Model
    question: Question
    context: Context | None
    why_context: str
    seed: int | None
    news: Sequence[str] = ()
    world: pm.Model | None = None
    played: Played | None = None
    study: xr.Dataset | None = None
    is_in_order: bool = True

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return self.bandit.diagnose(self.context)

    @cached_property
    def decision(self) -> Decision:
        return Decision(self.bandit, self.question, self.context, self.diagnosis, self.played)

    @cached_property
    def segments(self) -> dict[tuple[Hashable, ...], Decision]:
        view, by, decisions = self.bandit.view(), self.question.by, {}
        rest = {name: value for name, value in (self.context or {}).items() if name not in by}
        for labels, context in (segment_contexts(view, by, rest) if by else {}).items():
            problems, _ = check_model(Standing(view, view.problem.contexts.for_value(context)))
            diagnosis = replace(self.diagnosis, model_problems=problems)
            decisions[labels] = Decision(self.bandit, self.question, context, diagnosis)
        return decisions

    def segment_name(self, labels: tuple[Hashable, ...]) -> str:
        pairs = zip(self.question.by, labels, strict=True)
        return ", ".join(f"{self.question.columns.get(n, n)} = {label}" for n, label in pairs)

    @cached_property
    def rounds(self) -> int:
        return int(self.bandit.view().log.pulls().sum())

    @cached_property
    def bounds(self) -> pd.DataFrame:
        names = self.bandit.view().problem.contexts.names
        return regret_bounds(self.model, max(self.rounds, 1), world=self.world, context=names)

    @property
    def headline(self) -> str:
        if not self.segments:
            headline = self.decision.headline
            return (
                headline.replace("Stop:", "Stop in this context:", 1) if self.context else headline
            )
        n_settled = sum(decision.verdict.stop for decision in self.segments.values())
        if n_settled == len(self.segments):
            return "Stop: every segment has its arm."
        trusted = all(decision.diagnosis.ok for decision in self.segments.values())
        start = "Keep going" if trusted else "No verdict"
        return f"{start}: {n_settled} of {counted(len(self.segments), 'segment')} settled."

    @property
    def conclusion(self) -> str:
        reason = "" if self.segments else self.decision.reason
        regret = f"The regret was {number(self.played.regret)}." if self.played else ""
        return " ".join(filter(None, [self.headline, reason, regret]))

    @property
    def scope(self) -> str:
        """What was measured, over how much, and in which context."""
        question, contexts = self.question, self.bandit.view().problem.contexts
        better = "lower" if question.minimize else "higher"
        text = f"The metric is {question.metric}, and {better} is better. "
        text += f"The log has {counted(self.rounds)}."
        if fixed := [name for name in contexts.needed if name not in question.by]:
            row = contexts.for_value(self.context)[0]
            where = context_in_words(contexts, row, fixed, question.columns)
            text += f" Values, chances and the split are for {self.why_context}: {where}."
            if not question.by and (share := self._share_led_by_others()):
                text += f" In {chance(share)} of the logged contexts, another arm leads."
        return text

    def _share_led_by_others(self) -> float:
        view = self.bandit.view()
        weights, rng = view.log["repeats"], generator(view.seed, "contexts")
        logged = view.log["contexts"][
            rng.choice(len(weights), _CONTEXTS, p=weights / weights.sum())
        ]
        draws = Standing(view, None).parameters
        draws = draws[:: len(draws) // _DRAWS]
        contexts = np.vstack([view.problem.contexts.for_value(self.context), logged])
        means = [view.problem.values(draws[None], row[None])[0].mean(axis=0) for row in contexts]
        leaders = np.where(view.active, means, -np.inf).argmax(axis=1)
        return float(np.mean(leaders[1:] != leaders[0]))

    @property
    def theory(self) -> str:
        entropy = f"H(P₀) = {self.diagnosis.prior_entropy:.3f} nats"
        bound = self.bounds.loc["entropy"]
        if not bound["applies"]:
            return f"{entropy}. The entropy bound does not apply: {bound['reason']}."
        weak = " That is more than the worst arm would lose." if bound["vacuous"] else ""
        return (
            f"{entropy}, so the entropy bound on Thompson sampling's Bayesian regret over "
            f"{counted(self.rounds)} is {bound['value']:,.1f}.{weak}"
        )

    @property
    def comparison(self) -> pd.DataFrame | None:
        if self.study is None:
            return None
        names = self.study["agent"].values.tolist()
        table = summarize(self.study, names[0] if names[1:] else None)
        return table.droplevel("world").rename_axis("policy")

    @property
    def comparison_title(self) -> str:
        assert self.study is not None
        horizon, replications = self.study.attrs["horizon"], self.study.sizes["replication"]
        return f"Regret after {horizon:,} rounds, over {replications:,} replications"


def typical_context(bandit: Bandit) -> Context | None:
    """The real row nearest to the average, since an average of categories is no context."""
    view = bandit.view()
    contexts, seen, weights = view.problem.contexts, view.log["contexts"], view.log["repeats"]
    if not contexts.needed:
        return None
    distances = np.zeros(len(seen))
    for name in contexts.needed:
        for column in seen[:, contexts.layout.slices[name]].T:
            if contexts.segments(name):
                distances += column != np.bincount(column.astype(int), weights).argmax()
            elif spread := column.std():
                distances += ((column - np.average(column, weights=weights)) / spread) ** 2
    return context_of(bandit, seen[distances.argmin()])


def context_of(bandit: Bandit, flat: np.ndarray) -> Context | None:
    contexts = bandit.view().problem.contexts
    named = contexts.named(flat.copy())
    return {name: named[name] for name in contexts.needed} or None
