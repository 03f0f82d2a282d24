"""Posterior predictive checks: could the model have produced the level and spread that were seen?

Each arm is checked as a whole and in slices of its contexts, and so are all arms together.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import special

from bayesbandit.agent.learner import View
from bayesbandit.analysis.replicates import Comparison, Replicates, for_spread
from bayesbandit.analysis.standing import Finding, Standing
from bayesbandit.analysis.wording import context_columns, counted, number, setting, told_apart
from bayesbandit.model.distributions.traits import Needs, needs_of
from bayesbandit.model.reading.outcome import Outcome
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Rows

# A bound on the chance of a false alarm, shared among all the tests of one outcome.
_FALSE_ALARM = 0.02
# A context with more distinct values is cut into fifths, unless the values are labels.
_MOST_VALUES, _PARTS = 12, 5
_MOST_JOINT_CONTEXTS = 64
# The exact test is slow, and is needed only for the most suspicious slices.
_MOST_TRIES = 6
# A level is wrong whatever the lead if it is off by this share of itself, or of a round's spread.
_GROSS_LEVEL = 0.25
# Ratios of the observed standard deviation to the model's.
_TOO_NARROW, _FAR_TOO_NARROW, _TOO_WIDE = 1.2, 2.0, 1 / 3
# A few rounds that happen to be alike, as before the first sale, do not show a model too wide.
_LEAST_ALIKE = 30
# A lead of this many standard deviations leaves a doubt of one in a thousand.
_SAFE_LEAD = 3.1
# An outlier is this many nats less likely than the least likely of thousands of replicates.
_OUTLYING, _OUTLIER_COPIES, _OUTLIER_DRAWS = 30.0, 4000, 16


@dataclass(frozen=True)
class _Slicing:
    """A division of contexts: each one's part, and the words for each part."""

    part: np.ndarray
    words: list[str]


@dataclass(frozen=True)
class _Slice:
    """Some groups of a comparison: those of one arm, or of all, in part of the contexts."""

    groups: np.ndarray
    arm: int | None
    where: str


type _Judge = Callable[[Comparison, Comparison, _Slice], Finding | None]


def check_fit(standing: Standing) -> Iterator[Finding]:
    view = standing.view
    rows = scattered = real = _active(view, standing.rows)
    if view.log.is_total.any():
        scattered = _active(view, for_spread(view.log))
        real = _active(view, view.log.weighted(rounds_only=True))
    if not len(rows):
        return
    if not view.problem.likelihood.can_draw:
        advice = "Give its CustomDist a dist= or random=."
        yield Finding(f"The likelihood cannot be drawn, so its fit is unchecked. {advice}", False)
        return
    rng = generator(view.seed, "fit")
    outcomes = view.problem.outcomes
    joint = Replicates.of(view.problem, standing.parameters, rows, rng)
    for outcome in view.problem.graph.outcomes:
        where = outcomes.layout.slices[name := outcome.name]
        replicates, is_seen = joint, ~np.isnan(real.outcomes[:, where]).all(axis=1)
        if outcomes.needs[name] and 0 < is_seen.sum() < len(real):
            # Whether it was recorded may depend on the outcomes that it needs.
            replicates = Replicates.of(view.problem, standing.parameters, real[is_seen], rng, name)
        slicings = list(_slicings(replicates))
        for column, word in enumerate(outcomes.columns(name), where.start):
            check = _OutcomeCheck(standing, replicates, slicings, outcome, column, word)
            yield from filter(None, check.findings(rows, scattered, real))


def _active(view: View, rows: Rows) -> Rows:
    return rows if view.active.all() else rows[view.active[rows.arm]]


@dataclass(frozen=True)
class _OutcomeCheck:
    standing: Standing
    replicates: Replicates
    slicings: list[_Slicing]
    outcome: Outcome
    column: int
    name: str

    def findings(self, rows: Rows, scattered: Rows, real: Rows) -> Iterator[Finding | None]:
        """The rows that tell of the level, those that tell of the spread, and the real rounds."""
        comparison = self.replicates.compared(rows, self.column)
        yield self._misfit(comparison, self._level_finding, is_squared=False)
        # The level of a success or failure settles its spread.
        support = self.outcome.support
        if not (support.is_discrete and np.all(support.upper - support.lower <= 1)):
            spreads, rounds = (
                comparison if own is rows else self.replicates.compared(own, self.column)
                for own in (scattered, real)
            )
            yield self._misfit(spreads, self._spread_finding, is_squared=True) or self._outlier(
                rounds, real
            )

    def _outlier(self, comparison: Comparison, rows: Rows) -> Finding | None:
        """One wild round proves nothing in a permutation test, though it may decide the leader."""
        if not len(own := comparison.group):
            return None
        distances = np.abs(comparison.seen - comparison.modelled[own])
        worst = int(distances.argmax())
        group, value = own[worst], comparison.seen[worst]
        if comparison.copies.min() <= value <= comparison.copies.max():
            return None
        arm, logp = comparison.arm[group], self._log_predictive
        picked = np.flatnonzero((rows.arm == arm) & (rows.outcomes[:, self.column] == value))[:1]
        real = rows[picked]
        same = np.flatnonzero(comparison.arm == arm)[:_OUTLIER_COPIES]
        settings = comparison.setting[same]
        outcomes = self.replicates.outcomes[settings, : _OUTLIER_COPIES // len(same), arm]
        n = outcomes.shape[0] * outcomes.shape[1]
        copies = Rows(
            np.full(n, arm),
            outcomes.reshape(n, -1),
            self.replicates.examples.contexts[settings].repeat(outcomes.shape[1], axis=0),
            np.ones(n),
        )
        if not logp(real)[0] < np.nanmin(logp(copies)) - _OUTLYING:
            return None
        error = np.sqrt(comparison.excess()[1][same].sum())
        label = self.standing.view.problem.arms.labels[arm]
        return Finding(
            f"Arm {label!r} had a {self.name} of {number(value)}, where the model expects "
            f"{number(comparison.modelled[group], 3)} ± "
            f"{number(np.sqrt(comparison.variance[group]), 2)}. Check that row. If it is real, "
            f"{self._next_likelihood}",
            bool(distances[worst] * comparison.weight[worst] > error),
        )

    def _log_predictive(self, rows: Rows) -> np.ndarray:
        parameters = self.standing.parameters
        draws = parameters[:: len(parameters) // _OUTLIER_DRAWS]
        logp = self.standing.view.problem.likelihood.by_outcome(draws, rows)[self.outcome.name]
        return special.logsumexp(np.fmax(logp, -np.inf), axis=0)

    def _misfit(self, raw: Comparison, judge: _Judge, is_squared: bool) -> Finding | None:
        """The first that matters, or else the first, among raw outcomes and then clipped ones."""
        remark = None
        for tested in (raw, raw.clipped) if len(raw.arm) else ():
            statistic = tested.squared() if is_squared else tested
            suspects, level = self._suspects(statistic)
            judged = [(finding, own) for own in suspects if (finding := judge(raw, tested, own))]
            for finding, own in sorted(judged, key=lambda pair: not pair[0].matters)[:_MOST_TRIES]:
                if (finding.matters or not remark) and statistic.is_surprising(own.groups, level):
                    if finding.matters:
                        return finding
                    remark = finding
        return remark

    def _suspects(self, tested: Comparison) -> tuple[list[_Slice], float]:
        """The slices that a Normal approximation rejects, worst first, and the level of a test."""
        excess, variance = tested.excess()
        n_arms, tables, n_tests = len(self.standing.view.problem.arms), [], 0
        # All arms together count as one more arm.
        groups = np.tile(np.arange(len(tested.arm)), 2)
        arms = np.append(tested.arm, np.full(len(tested.arm), n_arms))
        for slicing in self.slicings:
            which, cells = pd.factorize(slicing.part[tested.setting[groups]] * (n_arms + 1) + arms)
            total, spread = (np.bincount(which, x[groups]) for x in (excess, variance))
            tables.append((slicing, cells, which, np.nan_to_num(total**2 / spread / 2)))
            n_tests += len(cells)
        # Each slice is tested for level and for spread, raw and clipped.
        level, found = _FALSE_ALARM / (4 * n_tests), []
        for slicing, cells, which, surprise in tables:
            for cell in np.argsort(-surprise)[:_MOST_TRIES]:
                if surprise[cell] > -np.log(level):
                    part, arm = divmod(int(cells[cell]), n_arms + 1)
                    who = arm if arm < n_arms else None
                    own = _Slice(groups[which == cell], who, slicing.words[part])
                    found.append((surprise[cell], own))
        ranked = [own for _, own in sorted(found, key=lambda pair: -pair[0])]
        alone = [own for own in ranked if own.arm is not None]
        together = [own for own in ranked if own.arm is None]
        # One arm is easier to act on, but several together may be the only proof.
        half = _MOST_TRIES // 2
        return alone[:half] + together[:half] + alone[half : 2 * _MOST_TRIES], level

    def _level_finding(self, raw: Comparison, tested: Comparison, own: _Slice) -> Finding | None:
        mean = partial(np.average, weights=raw.rounds[own.groups], axis=0)
        sound = tested if raw.has_wild_copies(own.groups) else raw
        observed, modelled = mean(raw.observed[own.groups]), mean(sound.modelled[own.groups])
        miss = abs(observed - modelled)
        if miss < abs(mean((tested.observed - tested.modelled)[own.groups])) / 2:
            # Clipping has moved a mean that fits, so it is the shape that does not.
            return None
        scale = np.sqrt(mean(sound.variance[own.groups]))
        if raw.seen.min() >= 0:
            scale = min(scale, max(observed, modelled))
        if own.arm is None:
            # Contenders are picked by their luck, so they may weigh a misfit but not prove one.
            stake = raw.rounds[own.groups] * self.standing.contenders[raw.arm[own.groups]]
            theirs = stake @ (raw.observed - sound.modelled)[own.groups] / stake.sum()
            miss = min(miss, theirs * np.sign(observed - modelled)) if stake.any() else 0.0
        if own.where:
            remedy = "Add a term that can follow this: an intercept, an interaction or a curve."
        elif self.standing.view.problem.contexts.needed:
            remedy = "Add an intercept for each arm, or put the priors on the scale of the data."
        else:
            remedy = "Put the priors on the scale of the data."
        seen, expected = told_apart(observed, modelled)
        return Finding(
            f"The model misses the level of {self._subject(own)}: the mean {self.name} of "
            f"{counted(raw.rounds[own.groups].sum())} is {seen}, and the model expects "
            f"{expected}. {remedy} If that is done, {self._next_likelihood}",
            # Two such misses could swap two arms.
            bool(miss > _GROSS_LEVEL * scale or 2 * miss > self._least_gap(raw, own)),
        )

    def _least_gap(self, raw: Comparison, own: _Slice) -> float:
        """Between the modelled level of the slice's arm, or of any, and that of another arm."""
        means = self.replicates.outcomes[..., self.column].mean(axis=1)[raw.setting[own.groups]]
        levels = np.average(means, axis=0, weights=raw.rounds[own.groups])
        if own.arm is None:
            gaps = np.diff(np.sort(levels[self.standing.contenders]))
        else:
            gaps = np.abs(levels[self.standing.others(own.arm)] - levels[own.arm])
        return gaps.min(initial=np.inf)

    def _spread_finding(self, raw: Comparison, tested: Comparison, own: _Slice) -> Finding | None:
        is_wild = tested is not raw and raw.has_wild_copies(own.groups)
        observed, modelled = (raw.typical_scatter if is_wild else raw.scatter)(own.groups)
        ratio, (seen, expected) = observed / modelled, told_apart(observed, modelled)
        facts = (
            f"for {self._subject(own)}: the {self.name} has a {'median' if is_wild else 'standard'}"
            f" deviation of {seen} from the model's prediction, and the model expects {expected}"
        )
        view, lead = self.standing.view, self.standing.lead
        remedy = (
            "Let the spread be learnt, under a prior on the scale of the data. If it is, "
            + self._next_likelihood
        )
        # Counts that scatter too much have a likelihood of their own, unless they come as totals.
        is_bursty = self.outcome.support.is_discrete and ratio > 1 and "sd" not in view.log
        if needs_of(view.problem.graph, self.outcome) == Needs.SUM and not is_bursty:
            remedy = "Make the noise an unknown, as bayesbandit.models.normal_inverse_gamma does."
        if ratio > _TOO_NARROW:
            return Finding(
                f"The likelihood is too narrow {facts}, so it is too sure of every difference. "
                + remedy,
                bool(ratio > _FAR_TOO_NARROW or lead / ratio < _SAFE_LEAD),
            )
        if ratio < _TOO_WIDE and raw.rounds[own.groups].sum() >= _LEAST_ALIKE:
            return Finding(
                f"The likelihood is too wide {facts}, so it learns too slowly. {remedy}",
                lead < _SAFE_LEAD,
            )
        return None

    @cached_property
    def _next_likelihood(self) -> str:
        """The data alone decide which to try, and the order is fixed, so advice cannot circle."""
        log, support = self.standing.view.log, self.outcome.support
        if log.is_total.any():
            return "the catalogue has no other model for totals. Give one row per round."
        seen = log["outcomes"][:, self.column]
        middle, high = np.nanquantile(
            seen, [0.5, 0.9], weights=log["repeats"], method="inverted_cdf"
        )
        is_amount = np.nanmin(seen) >= 0
        ladder = [
            ("NegativeBinomial", "overdispersed_counts", is_amount and not (seen % 1 > 0).any()),
            # Amounts that are skewed, or mostly zero, are far from its shape.
            ("StudentT", "student_t", not is_amount or high < 2 * middle),
            ("HurdleLogNormal", "hurdle_revenue", is_amount),
        ]
        tried = {"NegativeBinomial": 1, "StudentT": 2, "LogNormal": 3, "Hurdle": 3}
        for family, model, suits in ladder[tried.get(support.family, 0) :]:
            if suits and np.isinf(support.upper).all():
                return f"use a {family} likelihood, as bayesbandit.models.{model} does."
        return "write a likelihood with other tails or shape: the catalogue has none left to try."

    def _subject(self, own: _Slice) -> str:
        labels = self.standing.view.problem.arms.labels
        who = "all arms together" if own.arm is None else f"arm {labels[own.arm]!r}"
        return f"{who} where {own.where}" if own.where else who


def _slicings(replicates: Replicates) -> Iterator[_Slicing]:
    contexts = replicates.examples.contexts
    columns = context_columns(replicates.problem.contexts)
    yield _Slicing(np.zeros(len(contexts), np.intp), [""])
    varying = np.flatnonzero((contexts != contexts[0]).any(axis=0))
    for j in varying:
        values, part = np.unique(contexts[:, j], return_inverse=True)
        if len(values) <= _MOST_VALUES or columns[j][1]:
            yield _Slicing(part, [setting(columns[j], value) for value in values])
        else:
            edges = np.quantile(contexts[:, j], np.linspace(0, 1, _PARTS + 1), method="nearest")
            ranges = [told_apart(low, high) for low, high in pairwise(edges)]
            words = [f"{columns[j][0]} is from {low} to {high}" for low, high in ranges]
            yield _Slicing(edges[1:-1].searchsorted(contexts[:, j]), words)
    if len(varying) > 1 and len(contexts) <= _MOST_JOINT_CONTEXTS:
        distinct, part = np.unique(contexts, axis=0, return_inverse=True)
        words = [" and ".join(setting(columns[j], row[j]) for j in varying) for row in distinct]
        yield _Slicing(part, words)
