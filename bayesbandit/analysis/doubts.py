"""Would the decision survive a reasonable doubt?

A doubt is reasonable if the log shows a sign of it. Each says what the draws of the arms' values
would be if it were granted, and one rule then judges them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from bayesbandit.analysis.datasets import beliefs_after, period_ends
from bayesbandit.analysis.population import rows_in
from bayesbandit.analysis.scores import Scorer
from bayesbandit.analysis.standing import Finding, Standing, spread_of
from bayesbandit.analysis.wording import counted, number, told_apart
from bayesbandit.log.propensities import contradiction
from bayesbandit.model.problem import is_minimized
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Rows

DOUBTS = {
    "level": "A level that all arms share moved between periods",
    "scatter": "Periods scatter more than the model allows",
    "counts": "The counts do not fit the logged propensities",
    "narrow": "The prior is too narrow",
    "alike": "The arms are alike, and the lead is the prior's",
}
_FALSE_ALARM = 0.01  # Of each sign. Most of those that chance gives change no decision.
_FAINTEST = 0.25
_WORSE = 2.0  # A loss that grows by less is within what a model's details would change.
_MOST_PERIODS = 20  # More are joined or, where parameters move, only the latest are read.
_PERIOD_DRAWS = 512
_FEW_ROUNDS = 5
_CHANCE = 4.0  # In standard errors of the draws.
_SLIGHT = 0.25  # A change of a smaller share of a posterior's spread is not worth a remark.
_MOST_ROWS = 2000
# The default tolerance is a share of the leader's value, held between shares of a round's spread.
_OF_VALUE, _LEAST_OF_SPREAD, _MOST_OF_SPREAD = 0.002, 0.002, 0.01
_HARMLESS = "That would not change the decision."
_MORE_ROUNDS = (
    "Give it more rounds, or a prior that fits the other arms, as a hierarchical model does."
)


class Doubt(NamedTuple):
    """What was seen, what to try, and the draws of the values if it is granted.

    A leader that ``is_unknown`` is never settled on, whatever the tolerance.
    """

    name: str
    seen: str
    remedy: str
    values: np.ndarray
    is_unknown: bool = False


class _Cells(NamedTuple):
    """Shaped (arm, period): how far the rows put the value above the arm's own mean, the precision
    of that under the model, and its precision by the rows' own squares, if that is less."""

    errors: np.ndarray
    weights: np.ndarray
    wary_weights: np.ndarray


@dataclass(frozen=True)
class Doubts:
    standing: Standing

    @cached_property
    def raised(self) -> list[Doubt]:
        if (
            self.standing.context is None
            or not len(self.standing.rows)
            or not len(self.standing.rivals)
        ):
            return []
        with np.errstate(all="ignore"):
            return [*self._counts(), *self._periods(), *self._alike(), *self._narrow()]

    @cached_property
    def default_tolerance(self) -> float:
        """It does not shrink as data grow, so a tie ends."""
        standing, spread = self.standing, self._round
        value = np.median(standing.values[:, standing.leader])
        low, high = standing.view.problem.value_bounds
        # A rate of 99.9% is told by its 0.1% of failures.
        size = _OF_VALUE * min(abs(value), value - low, high - value)
        if spread < np.inf:
            size = np.clip(
                size, _LEAST_OF_SPREAD * spread * (low < 0 < high), _MOST_OF_SPREAD * spread
            )
        # One digit shows that nothing hangs on the exact number.
        return float(f"{size if 0 < size < np.inf else _OF_VALUE:.0e}")

    def findings(self, tolerance: float | None) -> dict[str, Finding]:
        """A doubt matters if it doubles the leader's loss, and that passes the tolerance or another
        arm then leads."""
        standing, found = self.standing, {}
        for doubt in self.raised:
            limit, labels = tolerance or self.default_tolerance, standing.view.problem.arms.labels
            before, after = map(standing.loss_under, (standing.values, doubt.values))
            gaps = standing.shortfalls(doubt.values).mean(axis=0)
            is_worse = after > _WORSE * before and (after > _WORSE * limit or gaps.max() > 0)
            matters = bool(is_worse or (doubt.is_unknown and standing.loss < limit))
            effect = f"the lead of arm {labels[standing.leader]!r} is in doubt"
            if is_worse and gaps.max() > 0:
                effect = f"the lead goes to arm {labels[standing.rivals[gaps.argmax()]]!r}"
            ending = f"Allowing for that, {effect}. {doubt.remedy}" if matters else _HARMLESS
            found[doubt.name] = Finding(f"{doubt.seen} {ending}", matters)
        return found

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.standing, self.standing.leader)

    @cached_property
    def _round(self) -> float:
        return self._scorer.spread_of_a_round(self.standing.leader)

    def _shown(self, first: float, second: float) -> tuple[str, str]:
        sign = -1 if is_minimized(self.standing.view.problem) else 1
        return told_apart(sign * first, sign * second, least_digits=2)

    def _counts(self) -> Iterator[Doubt]:
        """Missing rounds may be worse for the leader than the others, by a round's spread."""
        standing = self.standing
        if (found := contradiction(standing.view.log)) is not None:
            spread = self._round if self._round < np.inf else np.abs(standing.values).mean()
            shifts = spread * found.missing
            shifts[standing.leader] *= -1
            yield Doubt(
                "counts",
                f"Rows seem to be missing, or their propensities are wrong: {found.seen}.",
                "Find the rows that were lost or filtered out, or mend the propensities.",
                standing.values + shifts,
            )

    def _periods(self) -> Iterator[Doubt]:
        """Compare the arms within periods, and see what the periods then leave unexplained."""
        standing, moves = self.standing, self.standing.view.problem.moves
        if (cells := self._cells()) is None:
            return
        errors, weights, wary = cells
        rng, is_seen = generator(standing.view.seed, "doubts"), weights > 0
        shares = weights / weights.sum(axis=1, keepdims=True).clip(np.finfo(float).tiny)
        pooled = (weights * errors).sum(axis=0) / weights.sum(axis=0)
        # A wide prior on the levels stands in where the arms have no period in common.
        reach = 2 * np.sqrt(np.mean(pooled**2 + 1 / weights.sum(axis=0)))
        precision = np.diag(weights.sum(axis=0) + reach**-2) - weights.T @ shares
        covariance = np.linalg.inv(precision)

        def fitted(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            means = (shares * errors).sum(axis=-1)
            levels = (weights * (errors - means[..., None])).sum(axis=-2) @ covariance
            effects = means - levels @ shares.T
            return effects, levels, errors - effects[..., None] - levels[..., None, :]

        effects, levels, residuals = fitted(errors)
        values, n_draws = standing.values, len(standing.values)
        freedom = is_seen.sum() - is_seen.any(axis=1).sum() - len(levels) + 1
        misfit = np.sum(wary * residuals**2)
        if freedom > 0 and stats.chi2.sf(misfit, freedom) < _FALSE_ALARM:
            noise, _, left = fitted(rng.standard_normal((_PERIOD_DRAWS // 4, *errors.shape)))
            size = np.sqrt((misfit - freedom) / np.mean(np.sum(wary * left**2, axis=(1, 2))))
            mixing = rng.standard_normal((n_draws, len(noise))) / np.sqrt(len(noise))
            values = values + size * np.sqrt(freedom / rng.chisquare(freedom, (n_draws, 1))) * (
                mixing @ noise
            )
            yield Doubt(
                "scatter",
                f"The periods disagree: the gaps between arms vary {np.sqrt(misfit / freedom):.2g} "
                "times as much from one to the next as the model allows.",
                "Give each arm good and bad periods, as drifting_rates does with scatter=0.3.",
                values + effects * (not moves),
            )
        noise = (
            rng.standard_normal((n_draws, len(levels)))
            @ np.linalg.cholesky(covariance).T
            @ shares.T
        )
        leader, trend = standing.leader, np.arange(len(levels)) - (len(levels) - 1) / 2
        # The levels may show one by one, as a trend, or only in how much they change some gap.
        scores, gaps = (weights * errors).sum(axis=0), effects - effects[leader]
        moved = np.nansum(scores**2 / np.nansum(weights**2 / wary, axis=0))
        rise = trend @ scores / np.sqrt(trend @ precision @ trend)
        widths = spread_of(values - values[:, [leader]])
        ratios = (noise - noise[:, [leader]]).std(axis=0) / widths
        surprise = np.nanmax(gaps**2 / widths**2 / (ratios**2 + _SLIGHT**2))
        chances = stats.chi2.sf([moved, rise**2, surprise], [len(levels) - 1, 1, 1]) * [
            1,
            1,
            len(gaps) - 1,
        ]
        # The less the leader was played beside its rivals, the fainter the sign that is heeded.
        exposure = 1 + (2 * np.nanmax(ratios[standing.rivals], initial=0)) ** 4
        if not moves and chances.min() < min(_FALSE_ALARM * exposure, _FAINTEST):
            path = np.median(standing.values[:, leader]) + effects[leader] + levels
            low, high = self._shown(path.min(), path.max())
            yield Doubt(
                "level",
                f"A level that all arms share seems to have moved between periods, from {low} at "
                f"one extreme to {high} at the other.",
                "Use a model whose level moves, such as drifting_rates.",
                values + effects + noise,
            )

    def _cells(self) -> _Cells | None:
        n_arms = len(self.standing.view.problem.arms)
        parts = list(self._rows_by_period())
        if (
            not parts
            or (n_periods := max(int(periods.max(initial=0)) for *_, periods in parts) + 1) < 2
        ):
            return None
        sums = np.zeros((4, n_arms, n_periods))
        for scorer, rows, periods in parts:
            # Small integers sort by radix, which is several times as fast.
            order = rows.arm.astype(np.min_scalar_type(n_arms)).argsort(kind="stable")
            arms = np.flatnonzero(counts := np.bincount(rows.arm))
            for arm, own in zip(
                arms.tolist(), np.split(order, counts[arms].cumsum()), strict=False
            ):
                part, when = rows[own], periods[own]
                slope, information = scorer.scores(arm, part)
                for total, terms in zip(sums, (1, slope, slope**2, information), strict=True):
                    total[arm] += np.bincount(when, part.weight * terms, n_periods)
        rounds, slopes, squares, information = sums
        centre, information = (
            own.sum(axis=1, keepdims=True) / rounds.sum(axis=1, keepdims=True)
            for own in (slopes, information)
        )
        squares = squares - 2 * centre * slopes + centre**2 * rounds
        # Stand-ins for totals show too little spread, and real rounds may show more than is due.
        variance = np.fmax(
            information, squares.sum(axis=1, keepdims=True) / rounds.sum(axis=1, keepdims=True)
        )
        information = np.where(information > 0, information, variance)
        precision = (information * rounds) ** 2
        cells = (
            (slopes / rounds - centre) / information,
            precision / (variance * rounds),
            precision / np.fmax(variance * rounds, squares),
        )
        errors, weights, wary = np.nan_to_num(cells, posinf=0, neginf=0)
        is_read = weights.any(axis=0)
        return (
            _Cells(errors[:, is_read], weights[:, is_read], wary[:, is_read])
            if is_read.sum() > 1
            else None
        )

    def _rows_by_period(self) -> Iterator[tuple[Scorer, Rows, np.ndarray]]:
        """Rows with what scores them, and their periods, numbered from 0."""
        view = self.standing.view
        if view.problem.moves:
            ends = period_ends(view.log, len(view.log))[-_MOST_PERIODS:]
            for position, (posterior, rows) in enumerate(beliefs_after(view, ends)):
                draws = posterior.draw_parameters(_PERIOD_DRAWS)[0]
                yield (
                    Scorer(replace(self.standing, draws=draws), self.standing.leader),
                    rows,
                    np.full(len(rows), position),
                )
        elif view.log.end[1] > 1:
            rows, periods = view.log.dated(view.log.take(slice(None)))
            if (discount := view.log.discount) < 1:
                rows = rows.with_weight(rows.weight * discount ** (periods.max() - periods))
            periods, _ = pd.factorize(periods, sort=True)
            if len(rounds := np.bincount(periods, rows.weight)) > _MOST_PERIODS:
                periods = (_MOST_PERIODS * (rounds.cumsum() - rounds) / rounds.sum()).astype(int)[
                    periods
                ]
            yield self._scorer, rows, periods

    def _alike(self) -> Iterator[Doubt]:
        """A prior that is wide for the arms may lift one with few rounds above all the others."""
        standing, view, leader = self.standing, self.standing.view, self.standing.leader
        values, spreads = standing.values.copy(), spread_of(standing.values)
        label, middle = view.problem.arms.labels[leader], np.median(values[:, leader])
        is_sure = spreads <= self._round / np.sqrt(_FEW_ROUNDS)
        if not view.problem.moves:
            here = rows_in(view, standing.rows, standing.population)
            is_sure |= np.bincount(here.arm, here.weight, len(is_sure)) >= _FEW_ROUNDS
            # Rounds in other contexts count, if they have told much about this one.
            is_told = spreads < spread_of(standing.prior_values) / 2
            is_sure |= is_told & (view.log.pulls() >= _FEW_ROUNDS)
        if not is_sure[leader] and np.isfinite(self._round):
            known = np.median(values[:, standing.rivals[is_sure[standing.rivals]]], axis=0)
            values[:, leader] -= middle - (known.max() if len(known) else middle)
            seen = (
                f"Arm {label!r} leads by its prior alone: less is known of it here than "
                f"{counted(_FEW_ROUNDS)} would tell."
            )
            yield Doubt("alike", seen, _MORE_ROUNDS, values, is_unknown=True)
        elif not view.problem.moves and (lift := self._lift()):
            values[:, leader] -= lift
            seen = f"Arm {label!r} leads by its prior, which adds {number(lift, 2)} to its lead."
            yield Doubt("alike", seen, _MORE_ROUNDS, values)

    def _lift(self) -> float:
        """What the prior adds both to the leader's value and to its lead, if that is not slight.

        To first order, it is by how much those would fall if the rows counted twice.
        """
        standing, values = self.standing, self.standing.values
        rival = standing.rivals[np.median(standing.shortfalls(values), axis=0).argmax()]
        gap = values[:, standing.leader] - values[:, rival]
        sides = np.sign(values - np.median(values, axis=0))
        is_tied = np.abs(sides.T @ sides[:, [standing.leader, rival]]).max(
            axis=1
        ) > _CHANCE * np.sqrt(len(gap))
        rows = standing.view.log.weighted()
        # So many rounds of both have long outweighed any prior that is not in conflict with them.
        if (
            np.bincount(rows.arm, minlength=len(is_tied))[[standing.leader, rival]].min()
            > _MOST_ROWS
        ):
            return 0.0
        rows = rows[is_tied[rows.arm]].merged()
        n = max(min(len(gap), _MOST_ROWS * _PERIOD_DRAWS // max(len(rows), 1)), _MOST_PERIODS)
        fit = (
            standing.view.problem.likelihood.pointwise(standing.parameters[:n], rows) @ rows.weight
        )
        own = np.array([values[:n, standing.leader], gap[:n]])
        terms = (fit.mean() - fit) * (own - own.mean(axis=1, keepdims=True))
        terms = terms[terms.mean(axis=1).argmin()]
        is_clear = terms.mean() > max(_SLIGHT * spread_of(gap), _CHANCE * terms.std() / np.sqrt(n))
        return float(terms.mean()) if is_clear else 0.0

    def _narrow(self) -> Iterator[Doubt]:
        """The leader and each rival are taken as jointly Normal, before the data and after.

        Along the axes of that pair, it shows how far the data lie from the prior, and where a
        prior that is wide enough to reach them would leave the values.
        """
        standing, leader = self.standing, self.standing.leader
        if standing.view.problem.moves:
            return
        pairs = np.column_stack([np.full(len(standing.rivals), leader), standing.rivals])
        before, after = (own.T[pairs] for own in (standing.prior_values, standing.values))
        start, centre = before.mean(axis=2, keepdims=True), after.mean(axis=2, keepdims=True)
        if not np.isfinite(
            covariance := (before - start) @ (before - start).mT / before.shape[2]
        ).all():
            return
        variances, axes = np.linalg.eigh(covariance)
        root = axes * np.sqrt(variances.clip(0))[:, None]
        inverse = np.linalg.pinv(root, rtol=np.sqrt(np.finfo(float).eps))
        standard = inverse @ (after - centre)
        left, turn = np.linalg.eigh(standard @ standard.mT / after.shape[2])
        learnt = 1 - left[..., None].clip(0, 1) * (1 - _CHANCE * np.sqrt(2 / after.shape[2]))
        moved = turn.mT @ inverse @ (centre - start)
        # A prior's tail may be longer than a Normal's, and a skewed posterior as wide as its prior.
        towards = np.sign(moved) * (turn.mT @ inverse @ (before - start))
        tail = np.quantile(towards, 1 - _FALSE_ALARM / 2, axis=2, keepdims=True)
        stretch = (tail / special.ndtri(1 - _FALSE_ALARM / 2)).clip(1)
        surprise = np.abs(moved) / stretch / np.sqrt(learnt.clip(_SLIGHT))
        if 2 * moved.size * special.ndtr(-surprise.max()) > _FALSE_ALARM:
            return
        distance = (np.abs(moved) / learnt).flat[surprise.argmax()]
        kept = 1 / (learnt + (1 - learnt) / distance**2)
        wider = root @ turn @ ((kept - 1) * moved + (np.sqrt(kept) - 1) * (turn.mT @ standard))
        values = standing.values.copy()
        values[:, standing.rivals] += (wider[:, 1] - wider[:, 0]).T
        yield Doubt(
            "narrow",
            f"The data conflict with the prior: they put the arms' values {number(distance, 2)} of "
            "its standard deviations from where it expects them.",
            "Widen the priors, or put them on the scale of the data.",
            values,
        )
