"""Would the decision survive a reasonable doubt?

A doubt is reasonable if the log shows a sign of it. Each says what the draws of the arms' values
would be if it were granted, and one rule then judges them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from bayesbandit.analysis.datasets import beliefs_after, period_ends
from bayesbandit.analysis.population import rows_in
from bayesbandit.analysis.standing import Finding, Scorer, Standing, as_rounds, spread_of
from bayesbandit.analysis.wording import counted, number, sign_of, told_apart
from bayesbandit.log.propensities import contradiction
from bayesbandit.numerics import TINY
from bayesbandit.randomness import generator

# What each doubt is, and its remedy.
_DOUBTS = {
    "level": (
        "A level that all arms share moved between periods",
        "Use a model whose level moves, such as drifting_rates.",
    ),
    "scatter": (
        "Periods scatter more than the model allows",
        "Give each arm good and bad periods, as drifting_rates does with scatter=0.3.",
    ),
    "counts": (
        "The counts do not fit the logged propensities",
        "Find the rows that were lost or filtered out, or mend the propensities.",
    ),
    "narrow": (
        "The prior is too narrow",
        "Widen the priors, or put them on the scale of the data.",
    ),
    "alike": (
        "The arms are alike, and the lead is the prior's",
        "Give it more rounds, or a prior that fits the other arms, as a hierarchical model does.",
    ),
}
_FALSE_ALARM = 0.01  # Of each sign. Most of those that chance gives change no decision.
_WORSE = 2.0  # A loss that grows by less is within what a model's details would change.
_MOST_PERIODS = 20  # More are joined or, where parameters move, only the latest are read.
_PERIOD_DRAWS, _CENTRES = 512, 32
_FEW_ROUNDS = 5
_CHANCE = 4.0  # In standard errors of the draws.
_SLIGHT = 0.25  # A change of a smaller share of a posterior's spread is not worth a remark.
_FAINTEST = 0.25
_MOST_ROWS = 2000
# The default tolerance is a share of the leader's value, held between shares of a round's spread.
_LEAST_SHARE, _MOST_SHARE = 0.002, 0.01


class Doubt(NamedTuple):
    """What was seen, and the draws of the values if it is granted.

    A leader that ``is_unknown`` is never settled on, whatever the tolerance. A sign that
    ``is_faint`` comes often by chance, so it is heeded only where it could prevent a stop.
    """

    name: str
    seen: str
    values: np.ndarray
    is_unknown: bool = False
    is_faint: bool = False


@dataclass(frozen=True)
class Doubts:
    standing: Standing

    @cached_property
    @np.errstate(all="ignore")
    def raised(self) -> list[Doubt]:
        tests = {"counts": _counts, "scatter": self._periods, "alike": _alike, "narrow": _narrow}
        return [
            doubt
            for name, test in tests.items()
            if name not in self._untried
            for doubt in test(self.standing)
        ]

    @cached_property
    def default_tolerance(self) -> float:
        """It does not shrink as data grow, so a tie ends."""
        standing, (low, high) = self.standing, self.standing.view.problem.value_bounds
        value = np.median(standing.values[:, standing.leader])
        # A rate of 99.9% is told by its 0.1% of failures.
        size = _LEAST_SHARE * min(abs(value), value - low, high - value)
        if (spread := standing.spread_of_a_round) < np.inf:
            size = np.clip(size, _LEAST_SHARE * spread * (low < 0 < high), _MOST_SHARE * spread)
        # One digit shows that nothing hangs on the exact number.
        return float(f"{size if 0 < size < np.inf else _LEAST_SHARE:.0e}")

    def findings(self, tolerance: float | None) -> dict[str, Finding]:
        """Of the doubts that were raised, by name."""
        if not self.raised:
            return {}
        limit = tolerance or self.default_tolerance
        return {
            doubt.name: _judged(self.standing, doubt, limit)
            for doubt in self.raised
            if self.standing.loss < limit or not doubt.is_faint
        }

    def account(self, tolerance: float) -> dict[str, Finding]:
        """Every doubt in words, with its finding or the reason why it has none."""
        found = self.findings(tolerance)
        return {
            title: found.get(name, Finding(self._untried.get(name, "No sign of it."), False))
            for name, (title, _) in _DOUBTS.items()
        }

    @cached_property
    def _untried(self) -> dict[str, str]:
        view = self.standing.view
        if not view.log.pulls().any() or not len(self.standing.rivals):
            return dict.fromkeys(_DOUBTS, "Not tried: it takes some rounds, and two arms.")
        has_one_period = view.log.end[1] < 2 or self._cells.shape[2] < 2
        has_moving_wall = view.problem.moves and view.problem.outcomes.depends_on_parameters
        reasons = [
            ("counts", "propensity" not in view.log, "Not tried: the log has no propensities."),
            ("scatter", has_one_period, "Not tried: the log has one period."),
            # A wall gives a row's slope a mean, which moves with it.
            ("scatter", has_moving_wall, "Not tried: the possible rewards move."),
            ("level", has_one_period, "Not tried: the log has one period."),
            ("level", view.problem.moves, "The model allows for it."),
            ("narrow", view.problem.moves, "Not tried: parameters move."),
        ]
        return {name: reason for name, holds, reason in reasons if holds}

    @cached_property
    @np.errstate(all="ignore")
    def _cells(self) -> np.ndarray:
        """By arm and period: how far the rows put the value above the arm's own mean, the precision
        of that under the model, and its precision by the rows' own squares, if that is less."""
        rounds, slopes, squares, information = _sums_by_period(self.standing)
        total = rounds.sum(axis=1, keepdims=True)
        centre, information = (x.sum(axis=1, keepdims=True) / total for x in (slopes, information))
        squares = squares - 2 * centre * slopes + centre**2 * rounds
        # Stand-ins for totals show too little spread, and real rounds may show more than is due.
        variance = np.fmax(information, squares.sum(axis=1, keepdims=True) / total)
        information = np.where(information > 0, information, variance)
        weights = (information * rounds) ** 2 / [
            variance * rounds,
            np.fmax(variance * rounds, squares),
        ]
        cells = np.nan_to_num(
            [(slopes / rounds - centre) / information, *weights], posinf=0, neginf=0
        )
        return cells[..., cells[1].any(axis=0)]

    def _periods(self, standing: Standing) -> Iterator[Doubt]:
        """Compare the arms within periods, and see what the periods then leave unexplained."""
        (errors, weights, wary), problem = self._cells, standing.view.problem
        rng, is_seen = generator(standing.view.seed, "doubts"), weights > 0
        shares = weights / weights.sum(axis=1, keepdims=True).clip(TINY)
        scores, totals = (weights * errors).sum(axis=0), weights.sum(axis=0)
        # A wide prior on the levels stands in where the arms have no period in common.
        reach = 2 * np.sqrt(np.mean((scores / totals) ** 2 + 1 / totals))
        precision = np.diag(totals + reach**-2) - weights.T @ shares
        covariance = np.linalg.inv(precision)

        def fitted(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """The arms' effects, the periods' levels, and the squares that those leave."""
            means = (shares * errors).sum(axis=-1)
            levels = (weights * (errors - means[..., None])).sum(axis=-2) @ covariance
            effects = means - levels @ shares.T
            left = errors - effects[..., None] - levels[..., None, :]
            return effects, levels, np.sum(wary * left**2, axis=(-2, -1))

        effects, levels, misfit = fitted(errors)
        values, leader, n_draws = standing.values, standing.leader, len(standing.values)
        freedom = is_seen.sum() - is_seen.any(axis=1).sum() - len(levels) + 1
        if freedom > 0 and stats.chi2.sf(misfit, freedom) < _FALSE_ALARM:
            noise, _, left = fitted(rng.standard_normal((_PERIOD_DRAWS // 4, *errors.shape)))
            mixed = rng.standard_normal((n_draws, len(noise))) @ noise / np.sqrt(len(noise))
            excess = (
                (misfit - freedom) / left.mean() * freedom / rng.chisquare(freedom, (n_draws, 1))
            )
            values = values + np.sqrt(excess) * mixed
            yield Doubt(
                "scatter",
                f"The periods disagree: the gaps between arms vary {np.sqrt(misfit / freedom):.2g} "
                "times as much from one to the next as the model allows.",
                values + effects * (not problem.moves),
            )
        noise = (
            rng.multivariate_normal(0 * levels, covariance, n_draws, method="cholesky") @ shares.T
        )
        # The levels may show one by one, as a trend, or only in how much they change some gap.
        moved = np.nansum(scores**2 / np.nansum(weights**2 / wary, axis=0))
        trend = np.arange(len(levels)) - (len(levels) - 1) / 2
        rise = (trend @ scores) ** 2 / (trend @ precision @ trend)
        gaps, widths = effects - effects[leader], spread_of(values - values[:, [leader]])
        ratios = (noise - noise[:, [leader]]).std(axis=0) / widths
        surprise = np.nanmax(gaps**2 / widths**2 / (ratios**2 + _SLIGHT**2), initial=0)
        chances = stats.chi2.sf([moved, rise, surprise], [len(levels) - 1, 1, 1]) * [
            1,
            1,
            len(gaps) - 1,
        ]
        # The less the leader was played beside its rivals, the fainter the sign that is heeded.
        exposure = 1 + (2 * np.nanmax(ratios[standing.rivals], initial=0)) ** 4
        if not problem.moves and chances.min() < min(_FALSE_ALARM * exposure, _FAINTEST):
            path = sign_of(problem) * (
                np.median(standing.values[:, leader]) + effects[leader] + levels
            )
            low, high = told_apart(path.min(), path.max(), least_digits=2)
            yield Doubt(
                "level",
                f"A level that all arms share seems to have moved between periods, from {low} at "
                f"one extreme to {high} at the other.",
                values + effects + noise,
                is_faint=chances.min() * len(chances) >= _FALSE_ALARM,
            )


def _judged(standing: Standing, doubt: Doubt, tolerance: float) -> Finding:
    """It matters if the leader's loss doubles, and passes the tolerance or another arm leads."""
    before, after = map(standing.loss_under, (standing.values, doubt.values))
    gaps, labels = standing.shortfalls(doubt.values).mean(axis=0), standing.view.problem.arms.labels
    is_worse = after > _WORSE * before and (after > tolerance or gaps.max() > 0)
    if not (is_worse or (doubt.is_unknown and standing.loss < tolerance)):
        return Finding(f"{doubt.seen} That would not change the decision.", False)
    effect = (
        f"the lead goes to arm {labels[standing.rivals[gaps.argmax()]]!r}"
        if is_worse and gaps.max() > 0
        else f"the lead of arm {labels[standing.leader]!r} is in doubt"
    )
    return Finding(f"{doubt.seen} Allowing for that, {effect}. {_DOUBTS[doubt.name][1]}", True)


def _counts(standing: Standing) -> Iterator[Doubt]:
    """Missing rounds may be worse for the leader than the others, by a round's spread."""
    if (found := contradiction(standing.view.log)) is not None:
        spread, values = standing.spread_of_a_round, standing.values
        shifts = found.missing * (spread if spread < np.inf else np.abs(values).mean())
        shifts[standing.leader] *= -1
        yield Doubt(
            "counts",
            f"Rows seem to be missing, or their propensities are wrong: {found.seen}.",
            values + shifts,
        )


def _sums_by_period(standing: Standing) -> np.ndarray:
    """Where parameters move, each period is scored by the beliefs of its time."""
    view, log = standing.view, standing.view.log
    if view.problem.moves:
        beliefs = beliefs_after(view, period_ends(log, len(log))[-_MOST_PERIODS:])
        return np.dstack(
            [
                Scorer(standing, posterior.draw_parameters(_PERIOD_DRAWS)[0], _CENTRES).sums(
                    rows, np.zeros(len(rows), int)
                )
                for posterior, rows in beliefs
            ]
        )
    rows, periods = log.dated(log.take(slice(None)))
    periods, seen = pd.factorize(periods, sort=True)
    rows = rows.with_weight(rows.weight * (log.discount ** (seen[-1] - seen))[periods])
    if len(rounds := np.bincount(periods, rows.weight)) > _MOST_PERIODS:
        periods = (_MOST_PERIODS * (rounds.cumsum() - rounds) / rounds.sum()).astype(int)[periods]
    return standing.scorer.sums(rows, periods)


def _alike(standing: Standing) -> Iterator[Doubt]:
    """A prior that is wide for the arms may lift one with few rounds above all the others."""
    view, leader, log = standing.view, standing.leader, standing.view.log
    values, spreads = standing.values.copy(), spread_of(standing.values)
    label, middle = view.problem.arms.labels[leader], np.median(values[:, leader])
    is_sure = spreads <= standing.spread_of_a_round / np.sqrt(_FEW_ROUNDS)
    if not is_sure.all():
        if not view.problem.moves:
            here = rows_in(view, as_rounds(log, log.take(slice(None))), standing.population)
            is_sure |= np.bincount(here.arm, here.weight, len(is_sure)) >= _FEW_ROUNDS
        # Rounds in other contexts or periods count, if they have told much about this one. Steps
        # undo some of what any number of them can tell.
        narrow = spread_of(standing.prior_values) * (1 - _SLIGHT if view.problem.moves else 0.5)
        is_sure |= (spreads < narrow) & (log.pulls() >= _FEW_ROUNDS)
    if not is_sure[leader] and np.isfinite(standing.spread_of_a_round):
        known = np.median(values[:, standing.rivals[is_sure[standing.rivals]]], axis=0)
        values[:, leader] -= middle - (known.max() if len(known) else middle)
        yield Doubt(
            "alike",
            f"Arm {label!r} leads by its prior alone: less is known of it here than "
            f"{counted(_FEW_ROUNDS)} would tell.",
            values,
            is_unknown=True,
        )
    elif not view.problem.moves and (lift := _lift(standing)):
        values[:, leader] -= lift
        yield Doubt(
            "alike",
            f"Arm {label!r} leads by its prior, which adds {number(lift, 2)} to its lead.",
            values,
        )


def _lift(standing: Standing) -> float:
    """What the prior adds both to the leader's value and to its lead, if that is not slight.

    To first order, it is by how much those would fall if the rows counted twice.
    """
    view, values, leader = standing.view, standing.values, standing.leader
    rival = standing.rivals[np.median(standing.shortfalls(values), axis=0).argmax()]
    rows, gap = view.log.weighted(), values[:, leader] - values[:, rival]
    # So many rows of both have long outweighed any prior that is not in conflict with them.
    if min(np.sum(rows.arm == arm) for arm in (leader, rival)) > _MOST_ROWS:
        return 0.0
    sides = np.sign(values - np.median(values, axis=0))
    is_tied = np.abs(sides.T @ sides[:, [leader, rival]]).max(axis=1) > _CHANCE * np.sqrt(len(gap))
    rows = rows[is_tied[rows.arm]].merged()
    n = max(min(len(gap), _MOST_ROWS * _PERIOD_DRAWS // max(len(rows), 1)), _MOST_PERIODS)
    fit = view.problem.likelihood.pointwise(standing.parameters[:n], rows) @ rows.weight
    both = [(fit.mean() - fit) * (own - own.mean()) for own in (values[:n, leader], gap[:n])]
    terms = min(both, key=np.mean)
    is_clear = terms.mean() > max(_SLIGHT * spread_of(gap), _CHANCE * terms.std() / np.sqrt(n))
    return float(terms.mean()) if is_clear else 0.0


def _narrow(standing: Standing) -> Iterator[Doubt]:
    """The leader and each rival are taken as jointly Normal, before the data and after.

    Along the axes of that pair, it shows how far the data lie from the prior, and where a
    prior that is wide enough to reach them would leave the values.
    """
    pairs = np.column_stack([np.full(len(standing.rivals), standing.leader), standing.rivals])
    prior, values = standing.prior_values, standing.values.copy()
    before, after = ((own - own.mean(axis=0)).T[pairs] for own in (prior, values))
    if not np.isfinite(covariance := before @ before.mT / len(prior)).all():
        return
    variances, axes = np.linalg.eigh(covariance)
    root = axes * np.sqrt(variances.clip(0))[:, None]
    inverse = np.linalg.pinv(root, rtol=np.sqrt(np.finfo(float).eps))
    left, turn = np.linalg.eigh(inverse @ after @ after.mT @ inverse.mT / len(values))
    shift = (values.mean(axis=0) - prior.mean(axis=0))[pairs, None]
    before, after, moved = (turn.mT @ inverse @ own for own in (before, after, shift))
    learnt = 1 - left[..., None].clip(0, 1) * (1 - _CHANCE * np.sqrt(2 / len(values)))
    # A prior's tail may be longer than a Normal's, and a skewed posterior as wide as its prior.
    tail = np.quantile(np.sign(moved) * before, 1 - _FALSE_ALARM / 2, axis=2, keepdims=True)
    stretch = (tail / special.ndtri(1 - _FALSE_ALARM / 2)).clip(1)
    surprise = np.abs(moved) / stretch / np.sqrt(learnt.clip(_SLIGHT))
    if 2 * moved.size * special.ndtr(-surprise.max()) <= _FALSE_ALARM:
        distance = (np.abs(moved) / learnt).flat[surprise.argmax()]
        kept = 1 / (learnt + (1 - learnt) / distance**2)
        wider = root @ turn @ ((kept - 1) * moved + (np.sqrt(kept) - 1) * after)
        values[:, standing.rivals] += (wider[:, 1] - wider[:, 0]).T
        yield Doubt(
            "narrow",
            f"The data conflict with the prior: they put the arms' values {number(distance, 2)} of "
            "its standard deviations from where it expects them.",
            values,
        )
