"""Checks of the prior: whether the data contradict it, and whether it is what picks the leader.

Power-scaling, as in ArviZ's ``psense``, cannot do this. It sees nothing in a flat prior, which is
just what makes an untried arm the favourite among click rates of 1%. So an arm's draws are moved to
its observed mean instead, which is where ever wider priors would take them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bayesbandit.analysis.replicates import Comparison, Replicates
from bayesbandit.analysis.summary import Finding, Standing, measured_by, observed_values, spread_of
from bayesbandit.analysis.wording import arms_named, chance, counted, number, told_apart
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Rows

# A value with this many times the precision of its prior and its own rounds has learnt from others.
_BORROWED = 3.0
# A prior that moves no arm by this many standard deviations needs no closer look.
_SLIGHT = 0.15
# A gap with this share of its prior variance left has hardly been measured.
_UNMOVED = 0.8
# Before this many rounds, nobody takes the leader for a result.
_EARLY = 30
# Arms that lead by their priors are a problem once they hold this much of P(best).
_MOST_OF_IT = 0.6
# No arm with less of P(best) is worth the work of examining.
_CONTENDER = 0.02
# A lead rests on the prior if removing that costs it this many standard deviations, and leaves it
# under this chance.
_PROPPED, _CONVINCING = 0.5, 0.95
# Too few rounds for a lead that is unconvincing, convincing or certain. They count against an arm
# only if a rival has so many times more, and a posterior so many times narrower.
_THIN, _HANDFUL, _ANECDOTE, _CERTAIN = 100, 30, 5, 0.999
_FEWER, _WIDER = 10, 4
# A bound on how often chance pulls some rival's rounds so far above its posterior.
_FALSE_ALARM = 0.1
# A conflict lies beyond every draw of the prior, by this share of their reach. It matters if it
# moves the posterior by this many of its standard deviations.
_BEYOND, _PULL = 0.25, 0.5
_ASK_FOR_ROUNDS = (
    "Give it more rounds, or a prior that fits the other arms, as a hierarchical model does."
)


@dataclass(frozen=True)
class PriorChecks:
    standing: Standing

    def findings(self) -> Iterator[Finding]:
        standing, view = self.standing, self.standing.view
        if not len(standing.rows):
            return
        yield from self._conflict()
        if standing.context is None or self._all_rounds.sum() < _EARLY or not len(standing.rivals):
            return
        if cause := self._why_prior_leads(standing.leader):
            is_worth_it = (standing.prob_best > _CONTENDER) | (self._all_rounds == 0)
            contenders = np.flatnonzero(is_worth_it & (standing.prob_best > 0)).tolist()
            untried = self._is_unlearnt & (self._rounds == 0)
            led = [a for a in contenders if untried[a] or self._why_prior_leads(a)]
            if standing.prob_best[led].sum() > _MOST_OF_IT:
                others = [view.problem.arms.labels[a] for a in led if a != standing.leader]
                also = f" The same holds for {arms_named(others)}." if others else ""
                yield Finding(cause + also, True)
                return
        yield from self._held_back()

    @np.errstate(all="ignore")
    def why_not_settle_on(self, arm: int) -> str | None:
        """A verdict asks more than a diagnosis: however early or close, data must support it."""
        if cause := self._why_prior_leads(arm):
            return cause
        if not len(self.standing.rivals):
            return None
        labels, rival = self.standing.view.problem.arms.labels, self._runner_up(arm)
        if self._gap_left(arm, rival) > _UNMOVED:
            return (
                f"Arm {labels[arm]!r} is within the tolerance by the prior alone: the rounds so "
                "far say little about the gap to the next arm. Gather more."
            )
        is_no_better = self._observed[arm] <= self._observed[rival]
        if is_no_better and self._pull[arm] > 0 and self._rounds[arm] < self._rounds[rival]:
            return (
                f"Arm {labels[arm]!r} leads by its prior alone: it has done no better than arm "
                f"{labels[rival]!r}, in fewer rounds. Gather more."
            )
        return None

    def _why_prior_leads(self, arm: int) -> str | None:
        """Why this arm's lead is its prior's doing, and what to try. None if data support it."""
        values, rounds = self.standing.values, self._rounds
        others = self.standing.others(arm)
        if not len(others) or not self._prior_spread[arm] > 0:
            return None
        labels = self.standing.view.problem.arms.labels
        runner_up = self._runner_up(arm)
        alone = f"Arm {labels[arm]!r} leads by its prior alone"
        if self._all_rounds[arm] == 0 and (
            self._is_unlearnt[arm] or _BORROWED * self._gap_left(arm, runner_up) > 1
        ):
            return f"{alone}: it has no rounds. {_ASK_FOR_ROUNDS}"
        if rounds[arm] == 0 and self._is_unlearnt[arm]:
            return f"{alone}: its rounds say little about this context. {_ASK_FOR_ROUNDS}"
        for rival in (runner_up, others[self._all_rounds[others].argmax()]):
            lead = _chance_above(values[:, arm], values[:, rival])
            fair = _chance_above(
                values[:, arm] - self._pull[arm], values[:, rival] - max(self._pull[rival], 0)
            )
            is_propped = special.ndtri(lead) - special.ndtri(fair) > _PROPPED
            if lead > 0.5 and fair < _CONVINCING and is_propped and self._pull[arm] > 0:
                seen, modelled = told_apart(self._observed[arm], values[:, arm].mean())
                return (
                    f"Arm {labels[arm]!r} leads by its prior: its mean over "
                    f"{counted(rounds[arm])} is {seen}, which the prior lifts to {modelled}, "
                    f"against {number(values[:, rival].mean(), 3)} for arm {labels[rival]!r}. "
                    f"{_ASK_FOR_ROUNDS}"
                )
            if self._is_handful(arm, rival, lead):
                return (
                    f"Arm {labels[arm]!r} leads by its prior: it has only "
                    f"{counted(self._all_rounds[arm])}, and arm {labels[rival]!r} has "
                    f"{self._all_rounds[rival]:,.0f}. {_ASK_FOR_ROUNDS}"
                )
        return None

    def _is_handful(self, arm: int, rival: int, lead: float) -> bool:
        rounds, is_wide = self._all_rounds, self._spread[arm] > _WIDER * self._spread[rival]
        limit = _ANECDOTE if lead > _CERTAIN else _HANDFUL if lead > _CONVINCING else _THIN
        return bool(is_wide and rounds[arm] < min(limit, rounds[rival] / _FEWER))

    def _gap_left(self, arm: int, rival: int) -> float:
        """The share of the prior's variance that is left in the gap between two arms."""
        now, before = (
            spread_of(values[:, arm] - values[:, rival])
            for values in (self.standing.values, self.standing.prior_values)
        )
        return float(now / before) ** 2 if before > 0 else 0.0

    def _runner_up(self, arm: int) -> int:
        others = self.standing.others(arm)
        return int(others[self._medians[others].argmax()])

    @cached_property
    def _medians(self) -> np.ndarray:
        return np.median(self.standing.values, axis=0)

    def _held_back(self) -> Iterator[Finding]:
        """A rival whose rounds beat the leader's, and are too good for its own posterior."""
        standing, leader = self.standing, self.standing.leader
        if not self._pull.any() or (comparison := self._comparison) is None:
            return
        values, labels = standing.values, standing.view.problem.arms.labels
        unpulled = values.mean(axis=0) - self._pull
        for rival in standing.rivals[np.argsort(-unpulled[standing.rivals])]:
            if not unpulled[rival] > max(unpulled[leader], values[:, leader].mean()):
                return
            behind = _chance_above(values[:, leader], values[:, rival])
            groups = np.flatnonzero(comparison.arm == rival)
            level = _FALSE_ALARM / len(standing.rivals)
            if behind > _MOST_OF_IT and comparison.is_surprising(groups, level):
                seen, modelled = told_apart(self._observed[rival], values[:, rival].mean())
                yield Finding(
                    f"Under a wider prior, arm {labels[rival]!r} would overtake arm "
                    f"{labels[leader]!r}. Its mean over {counted(self._rounds[rival])} is {seen}, "
                    f"but the prior holds it at {modelled}, with a chance of {chance(1 - behind)} "
                    "of being ahead. Widen its prior, or give it more rounds.",
                    True,
                )
                return

    def _conflict(self) -> Iterator[Finding]:
        standing, problem = self.standing, self.standing.view.problem
        before, after = standing.prior_parameters, standing.parameters
        low, centre, high = np.quantile(before, [0, 0.5, 1], axis=0)
        found = np.median(after, axis=0)
        reach = np.where(found > centre, high - centre, centre - low)
        is_beyond = np.abs(found - centre) > (1 + _BEYOND) * reach
        if not (conflicts := np.flatnonzero(is_beyond & (reach > 0))).size:
            return
        # A Normal prior z of its deviations away moves a posterior by z times their ratio.
        distance, scale = np.abs(found - centre)[conflicts], spread_of(before[:, conflicts])
        pulls = np.nan_to_num(distance * spread_of(after[:, conflicts]) / scale**2)
        worst = conflicts[pulls.argmax()]
        name = next(n for n, where in problem.layout.slices.items() if worst < where.stop)
        # An arm that a wrong prior has written off is never played, and so never corrected.
        is_starved = (self._all_rounds < _ANECDOTE)[standing.view.active].any()
        ends = [number(end, 3) for end in np.quantile(before[:, worst], [0.005, 0.995])]
        yield Finding(
            f"The data conflict with the prior of {name!r}: it expects {ends[0]} to {ends[1]}, "
            f"and they pull it to {number(found[worst], 3)}. Put the priors on the scale of the "
            "data, or rescale the data.",
            bool(pulls.max() > _PULL or is_starved),
        )

    @cached_property
    def _all_rounds(self) -> np.ndarray:
        return self._count(self.standing.rows)

    @cached_property
    def _rounds(self) -> np.ndarray:
        """In this context."""
        return self._count(self.standing.rows_here)

    def _count(self, rows: Rows) -> np.ndarray:
        """Rounds that a discount has all but erased count as none."""
        return np.bincount(rows.arm, rows.weight, len(self.standing.view.problem.arms)).round()

    @cached_property
    def _spread(self) -> np.ndarray:
        return spread_of(self.standing.values)

    @cached_property
    def _prior_spread(self) -> np.ndarray:
        return spread_of(self.standing.prior_values)

    @cached_property
    def _is_unlearnt(self) -> np.ndarray:
        return _BORROWED * self._spread**2 > self._prior_spread**2

    @cached_property
    def _observed(self) -> np.ndarray:
        return observed_values(self.standing.view.problem, self.standing.rows_here)

    @cached_property
    def _comparison(self) -> Comparison | None:
        view, problem = self.standing.view, self.standing.view.problem
        measure = measured_by(problem)
        if measure is None or np.isnan(self._observed).all() or not problem.likelihood.can_draw:
            return None
        rng, rows = generator(view.seed, "pull"), self.standing.rows_here
        # Only the spread of a round is needed precisely, and a few thousand copies give that.
        few = rows.with_weight(rows.weight / self._rounds.max().clip(1))
        replicates = Replicates.of(problem, self.standing.parameters, few, rng)
        return replicates.compared(rows, measure[0])

    @cached_property
    def _pull(self) -> np.ndarray:
        """How far the prior lifts each value above its observed mean.

        It is 0 where that is unknown: for a value that also learns from other arms or contexts.
        """
        n_arms, measure = len(self._rounds), measured_by(self.standing.view.problem)
        lift = self.standing.values.mean(axis=0) - self._observed
        is_slight = not np.any(np.abs(lift) > _SLIGHT * self._spread)
        if is_slight or measure is None or (comparison := self._comparison) is None:
            return np.zeros(n_arms)
        own = np.bincount(comparison.arm, comparison.rounds / comparison.variance, n_arms)
        unaided = self._prior_spread**-2 + own / measure[1].scale ** 2
        is_own = self._spread**-2 < _BORROWED * unaided
        return np.where(is_own & np.isfinite(lift), lift, 0.0)


def _chance_above(first: np.ndarray, second: np.ndarray) -> float:
    """Half a draw either way keeps it from 0 and 1."""
    wins = np.sum(first > second) + np.sum(first == second) / 2
    return float((wins + 0.5) / (len(first) + 1))
