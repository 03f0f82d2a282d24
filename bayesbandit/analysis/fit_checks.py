"""Posterior predictive checks: could the model have produced the level and spread that were seen?

Each arm is checked as a whole and in slices of its contexts, and so are all arms together.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import special

from bayesbandit.analysis.datasets import beliefs_after
from bayesbandit.analysis.replicates import Comparison, Replicates
from bayesbandit.analysis.standing import CONVINCING, Finding, Standing, as_rounds
from bayesbandit.analysis.wording import context_columns, counted, number, setting, told_apart
from bayesbandit.inference.look import FEW
from bayesbandit.log.record import Log
from bayesbandit.model.distributions.traits import Needs, needs_of
from bayesbandit.model.reading.outcome import Outcome
from bayesbandit.randomness import generator
from bayesbandit.schema.contexts import Contexts
from bayesbandit.schema.rows import Columns, Rows, taken

# A bound on the chance of a false alarm, shared among all the tests of one outcome.
_FALSE_ALARM = 0.02
# A context with more distinct values is cut into fifths, unless the values are labels.
_MOST_VALUES, _PARTS = 12, 5
_MOST_JOINT_CONTEXTS = 64
# The exact test is slow, and is needed only for the most suspicious slices.
_MOST_TRIES = 4
# A level is wrong whatever the lead if it is off by this share of itself, or of a round's spread.
_GROSS_LEVEL = 0.25
# Ratios of the observed standard deviation to the model's.
_TOO_NARROW, _FAR_TOO_NARROW, _TOO_WIDE = 1.2, 2.0, 1 / 3
# A few rounds that happen to be alike, as before the first sale, do not show a model too wide.
_LEAST_ALIKE = 30
# An outlier is this many nats less likely than the least likely of thousands of replicates.
_OUTLYING, _OUTLIER_DRAWS = 30.0, 16

type _Judge = Callable[[Comparison, Comparison, int | None, str], Iterator[Finding]]
"""Of a slice: its raw and its tested numbers, its arm or None for all, and where it lies."""


def check_fit(standing: Standing) -> Iterator[Finding]:
    view, problem, log = standing.view, standing.view.problem, standing.view.log
    is_read = view.active[log["arm"]]
    if problem.moves and len(log):
        # Only the latest rows can be set beside parameters that move.
        is_read &= log["period"] == log["period"].max()
        [(posterior, _)] = beliefs_after(view, [len(log)])
        standing = replace(standing, draws=posterior.draw_parameters(FEW)[0])
    columns = log.take(slice(None) if is_read.all() else is_read)
    if not len(rows := as_rounds(log, columns)):
        return
    if not problem.likelihood.can_draw:
        yield Finding(
            "The likelihood cannot be drawn, so its fit is unchecked. Give its CustomDist a dist= "
            "or random=.",
            False,
        )
        return
    real, scattered = _apart_from_totals(log, columns) if "trials" in log else (rows, rows)
    replicate = partial(Replicates, problem, standing.parameters, rng=generator(view.seed, "fit"))
    joint = replicate(rows)
    for outcome in problem.graph.outcomes:
        where = problem.outcomes.layout.slices[outcome.name]
        is_seen = ~np.isnan(real.outcomes[:, where]).all(axis=1)
        # Whether it was recorded may depend on the outcomes that it needs.
        is_selected = outcome.needs and 0 < is_seen.sum() < len(real)
        replicates = replicate(real[is_seen], only=outcome.name) if is_selected else joint
        for column in range(where.start, where.stop):
            check = _OutcomeCheck(standing, replicates, outcome, column)
            yield from check.findings(rows, scattered, real)


def _apart_from_totals(log: Log, columns: Columns) -> tuple[Rows, Rows]:
    """The real rounds; and those with two more for each total with an sd, which have its spread."""
    real = as_rounds(log, taken(columns, np.isnan(columns["trials"])))
    totals = taken(columns, ~np.isnan(columns["sd"]))
    reach = (totals["sd"] * np.sqrt(1 - 1 / totals["trials"].clip(1)))[:, None]
    halves = [
        totals | {"outcomes": totals["outcomes"] + side * reach, "repeats": totals["repeats"] / 2}
        for side in (-1, 1)
    ]
    return real, Rows.concatenate([real, *(as_rounds(log, half) for half in halves)])


class _OutcomeCheck:
    def __init__(
        self, standing: Standing, replicates: Replicates, outcome: Outcome, column: int
    ) -> None:
        self.standing, self.replicates, problem = standing, replicates, standing.view.problem
        self.outcome, self.column, self.name = outcome, column, problem.outcomes.all_columns[column]
        divisions = _divisions(problem.contexts, replicates.examples.contexts)
        words = np.array([np.array(own, object)[part] for part, own in divisions])
        # For each division in turn, the part that each setting is in; and the words for each part.
        self.parts, self.words = pd.factorize(words.ravel())

    def findings(self, rows: Rows, scattered: Rows, real: Rows) -> Iterator[Finding]:
        """The rows that tell of the level, those that tell of the spread, and the real rounds."""
        levels = self.replicates.compared(rows, self.column)
        yield from self._misfit(levels, self._level_finding, is_squared=False)
        # The level of a success or failure settles its spread.
        support = self.outcome.support
        if not (support.is_discrete and np.all(support.upper - support.lower <= 1)):
            spreads, rounds = (
                levels if own is rows else self.replicates.compared(own, self.column)
                for own in (scattered, real)
            )
            misfit = self._misfit(spreads, self._spread_finding, is_squared=True)
            yield from misfit or self._outlier(rounds, real)

    def _misfit(self, raw: Comparison, judge: _Judge, is_squared: bool) -> list[Finding]:
        """The first that matters, or else the first, among raw outcomes and then clipped ones."""
        found: list[Finding] = []
        for tested in (raw, raw.clipped()) if len(raw.arm) else ():
            for groups, arm, where in self._surprises(tested.squared() if is_squared else tested):
                own = raw[groups]
                found += judge(own, own if tested is raw else tested[groups], arm, where)
        return sorted(found, key=lambda finding: not finding.matters)[:1]

    def _surprises(self, tested: Comparison) -> Iterator[tuple[np.ndarray, int | None, str]]:
        """The worst slices, as a Normal approximation ranks them, that the exact test rejects."""
        n_settings, _, n_arms, _ = self.replicates.outcomes.shape
        # All arms together count as one more arm.
        starts = self.parts.reshape(-1, n_settings)[:, tested.setting] * (n_arms + 1)
        cells = np.vstack([starts + tested.arm, starts + n_arms])
        which, slices = pd.factorize(cells.ravel())
        excess, variance = (
            np.bincount(which, np.tile(x, len(cells)))
            for x in (tested.excess, tested.excess_variance)
        )
        # Each slice is tested for level and for spread, raw and clipped.
        surprise, level = np.nan_to_num(excess**2 / variance / 2), _FALSE_ALARM / (4 * len(slices))
        worst = slices[np.argsort(-surprise, kind="stable")[: np.sum(surprise > -np.log(level))]]
        # One arm is easier to act on, but several together may be the only proof.
        is_alone = worst % (n_arms + 1) < n_arms
        for cell in [*worst[is_alone][:_MOST_TRIES], *worst[~is_alone][:_MOST_TRIES]]:
            part, arm = divmod(int(cell), n_arms + 1)
            if tested[groups := (cells == cell).any(axis=0)].is_surprising(level):
                yield groups, arm if arm < n_arms else None, self.words[part]

    def _level_finding(
        self, raw: Comparison, tested: Comparison, arm: int | None, where: str
    ) -> Iterator[Finding]:
        standing, mean = self.standing, partial(np.average, weights=raw.rounds, axis=0)
        sound = tested if raw.is_wild() else raw
        observed, modelled = mean(raw.observed), mean(sound.modelled)
        if (miss := abs(observed - modelled)) < abs(mean(tested.observed - tested.modelled)) / 2:
            # Clipping has moved a mean that fits, so it is the shape that does not.
            return
        size = max(observed, modelled) if raw.seen.min() >= 0 else np.inf
        scale = min(np.sqrt(mean(sound.variance)), size)
        levels = mean(self.replicates.outcomes[..., self.column].mean(axis=1)[raw.setting])
        if arm is not None:
            gaps = np.sort(np.abs(levels[standing.view.active] - levels[arm]))[1:]
        else:
            gaps = np.diff(np.sort(levels[standing.contenders]))
            # Contenders are picked by their luck, so they may weigh a misfit but not prove one.
            stake = raw.rounds * standing.contenders[raw.arm]
            theirs = stake @ (raw.observed - sound.modelled) / stake.sum()
            miss = min(miss, theirs * np.sign(observed - modelled)) if stake.any() else 0.0
        has_contexts = standing.view.problem.contexts.needed
        remedy = (
            "Add a term that can follow this: an intercept, an interaction or a curve."
            if where
            else f"{'Add an intercept for each arm, or put' if has_contexts else 'Put'} the priors "
            "on the scale of the data."
        )
        seen, expected = told_apart(observed, modelled)
        yield Finding(
            f"The model misses the level of {self._subject(arm, where)}: the mean {self.name} of "
            f"{counted(raw.rounds.sum())} is {seen}, and the model expects "
            f"{expected}. {remedy} If that is done, {self._next_likelihood}",
            # Two such misses could swap two arms.
            bool(miss > _GROSS_LEVEL * scale or 2 * miss > gaps.min(initial=np.inf)),
        )

    def _spread_finding(
        self, raw: Comparison, tested: Comparison, arm: int | None, where: str
    ) -> Iterator[Finding]:
        standing, is_wild = self.standing, tested is not raw and raw.is_wild()
        observed, modelled = raw.median_deviations() if is_wild else raw.standard_deviations()
        ratio, (seen, expected) = observed / modelled, told_apart(observed, modelled)
        facts = (
            f"for {self._subject(arm, where)}: the {self.name} has a "
            f"{'median' if is_wild else 'standard'} deviation of {seen} from the model's "
            f"prediction, and the model expects {expected}"
        )
        view, lead = standing.view, standing.leads(standing.values).min(initial=np.inf)
        # Counts that scatter too much have a likelihood of their own, unless they come as totals.
        is_bursty = self.outcome.support.is_discrete and ratio > 1 and "sd" not in view.log
        remedy = (
            "Make the noise an unknown, as bayesbandit.models.normal_inverse_gamma does."
            if needs_of(view.problem.graph, self.outcome) == Needs.SUM and not is_bursty
            else "Let the spread be learnt, under a prior on the scale of the data. If it is, "
            + self._next_likelihood
        )
        if ratio > _TOO_NARROW:
            yield Finding(
                f"The likelihood is too narrow {facts}, so it is too sure of every difference. "
                + remedy,
                bool(ratio > _FAR_TOO_NARROW or lead / ratio < CONVINCING),
            )
        if ratio < _TOO_WIDE and raw.rounds.sum() >= _LEAST_ALIKE:
            yield Finding(
                f"The likelihood is too wide {facts}, so it learns too slowly. {remedy}",
                bool(lead < CONVINCING),
            )

    def _outlier(self, raw: Comparison, rows: Rows) -> Iterator[Finding]:
        """One wild round proves nothing in a permutation test, though it may decide the leader."""
        lowest, highest = raw.copies.min(initial=np.inf), raw.copies.max(initial=-np.inf)
        if np.all((lowest <= raw.seen) & (raw.seen <= highest)):
            return
        worst = int((distances := np.abs(raw.seen - raw.modelled[raw.group])).argmax())
        group, value = raw.group[worst], raw.seen[worst]
        problem, draws, arm = self.standing.view.problem, self.standing.parameters, raw.arm[group]
        is_it = (rows.arm == arm) & (rows.outcomes[:, self.column] == value)
        # The round itself, and then its replicates.
        both = rows[np.full(n := len(draws), is_it.argmax())]
        both.outcomes[1:] = problem.likelihood.draw(
            generator(0), draws, both.contexts, n, by_quantile=False
        )[1:, arm]
        logp = problem.likelihood.by_outcome(draws[:: n // _OUTLIER_DRAWS], both)
        predictive = special.logsumexp(np.fmax(logp[self.outcome.name], -np.inf), axis=0)
        if predictive[0] < np.nanmin(predictive[1:]) - _OUTLYING:
            yield Finding(
                f"Arm {problem.arms.labels[arm]!r} had a {self.name} of {number(value)}, where the "
                f"model expects {number(raw.modelled[group], 3)} ± "
                f"{number(np.sqrt(raw.variance[group]), 2)}. Check that row. If it is real, "
                f"{self._next_likelihood}",
                bool(
                    distances[worst] * raw.weight[worst]
                    > np.sqrt(raw.excess_variance[raw.arm == arm].sum())
                ),
            )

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
        advice = (
            f"use a {family} likelihood, as bayesbandit.models.{model} does."
            for family, model, suits in ladder[tried.get(support.family, 0) :]
            if suits and np.isinf(support.upper).all()
        )
        return next(
            advice,
            "write a likelihood with other tails or shape: the catalogue has none left to try.",
        )

    def _subject(self, arm: int | None, where: str) -> str:
        labels = self.standing.view.problem.arms.labels
        who = "all arms together" if arm is None else f"arm {labels[arm]!r}"
        return f"{who} where {where}" if where else who


def _divisions(contexts: Contexts, table: np.ndarray) -> Iterator[tuple[np.ndarray, list[str]]]:
    """Ways to divide a table of contexts: the part of each row, and the words for each part."""
    yield np.zeros(len(table), np.intp), [""]
    columns, varying = context_columns(contexts), np.flatnonzero((table != table[0]).any(axis=0))
    for j in varying:
        values, part = np.unique(table[:, j], return_inverse=True)
        if len(values) <= _MOST_VALUES or columns[j][1]:
            yield part, [setting(*columns[j], value) for value in values]
        else:
            edges = np.quantile(table[:, j], np.linspace(0, 1, _PARTS + 1), method="nearest")
            ranges = [" to ".join(told_apart(low, high)) for low, high in pairwise(edges)]
            words = [f"{columns[j][0]} is from {own}" for own in ranges]
            yield edges[1:-1].searchsorted(table[:, j]), words
    if len(varying) > 1 and len(table) <= _MOST_JOINT_CONTEXTS:
        words = [" and ".join(setting(*columns[j], row[j]) for j in varying) for row in table]
        yield np.arange(len(table)), words
