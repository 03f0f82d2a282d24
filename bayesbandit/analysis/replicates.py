"""Replicate a log from the posterior, and measure how surprising the real one is among the copies.

A real round and its replicates share an arm and a context, and if the model is right nothing else
tells them apart. So each check is a permutation test within such groups. Its tail comes from
Chernoff's bound, which holds for rare events and heavy tails, and needs no permutations. The
posterior was fitted to these same rounds, which can only make a test more cautious.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from bayesbandit.log.record import Log
from bayesbandit.model.problem import Problem
from bayesbandit.schema.rows import Columns, Rows, taken

# The numbers that one replication may draw, and the rounds if they are drawn one at a time.
_MOST_NUMBERS, _MOST_SLOW_ROUNDS = 1_500_000, 2000
# Copying a parameter costs about this share of drawing an outcome.
_PARAMETER_COST = 0.1
# So many copies of a round leave the copies' own noise at a twentieth of the variance.
_AMPLE_COPIES, _LEAST_COPIES = 20, 8
# These show a level to a two-hundredth of a round's spread.
_MOST_COPIES = 40_000
# Settings are looked for among this many rows.
_MOST_SAMPLED = 32_000
_LEAST_ROUNDS, _AMPLE_ROUNDS = 64, 4000
# Chernoff's bound is tried at these multiples of the tilt that would be best for a Normal.
_TILTS = 2.0 ** np.array([0, -1, 1, -2, 2, -0.5, 0.5, 3, -3, 4, 6])
# A clipped comparison keeps this share of the replicates as they are.
_UNCLIPPED = 0.9
# Of thousands of copies, one has this share of the variance only if the tails are very heavy.
_WILD = 0.1


@dataclass(frozen=True)
class Replicates:
    """Every arm's outcomes, drawn again in the contexts of some rows.

    Attributes
    ----------
    examples : Rows
        A row for each distinct setting, or for a sample of them if they are many. A setting is a
        context, and the columns of outcomes that are ``given``.
    outcomes : ndarray
        Shaped (setting, copy, arm, outcome).
    """

    problem: Problem
    examples: Rows
    given: list[int]
    outcomes: np.ndarray

    @classmethod
    def of(
        cls,
        problem: Problem,
        parameters: np.ndarray,
        rows: Rows,
        rng: np.random.Generator,
        only: str | None = None,
    ) -> "Replicates":
        """``only`` names one outcome to draw, given each row's own of those that it needs."""
        outcomes, n_arms = problem.outcomes, len(problem.arms)
        places = outcomes.layout.positions()
        given = [i for name in outcomes.needs.get(only, ()) for i in places[name].ravel().tolist()]
        cost = n_arms * outcomes.layout.size + _PARAMETER_COST * problem.layout.size
        most = max(int(_MOST_NUMBERS / cost / (n_arms if only else 1)), _LEAST_ROUNDS)
        most = most if problem.likelihood.draws_in_bulk else min(most, _MOST_SLOW_ROUNDS)
        examples, busiest = _settings(rows, given, most // _LEAST_COPIES, rng)
        wanted = max(_AMPLE_COPIES * busiest, _AMPLE_ROUNDS / len(examples))
        copies = int(min(wanted, most // len(examples), _MOST_COPIES))
        rounds = examples[np.arange(len(examples)).repeat(copies)]
        parameters, n = parameters[rng.integers(len(parameters), size=len(rounds))], len(rounds)
        if only is None:
            drawn = problem.likelihood.draw(rng, parameters, rounds.contexts, n, by_quantile=False)
        else:
            drawn = rounds.outcomes[:, None].repeat(n_arms, axis=1)
            for arm in range(n_arms):
                again = problem.likelihood.redraw(
                    only, rng, parameters, replace(rounds, arm=np.full(n, arm))
                )
                drawn[:, arm, outcomes.layout.slices[only]] = again.reshape(n, -1)
        return cls(problem, examples, given, drawn.reshape(len(examples), copies, n_arms, -1))

    def compared(self, rows: Rows, column: int) -> "Comparison":
        """Those of the rows that have this outcome and one of these settings."""
        where = pd.Index(_keys(self.examples, self.given)).get_indexer(_keys(rows, self.given))
        is_used = (where >= 0) & ~np.isnan(rows.outcomes[:, column]) & (rows.weight > 0)
        if not is_used.all():
            where, rows = where[is_used], rows[is_used]
        group, pairs = pd.factorize(where * (n_arms := len(self.problem.arms)) + rows.arm)
        setting, arm = np.divmod(pairs, n_arms)
        copies = self.outcomes[setting, :, arm, column]
        return Comparison(setting, arm, copies, group, rows.outcomes[:, column], rows.weight)


@dataclass(frozen=True)
class Comparison:
    """One number from each real round, beside its replicates.

    Attributes
    ----------
    setting, arm : ndarray
        Of each group.
    copies : ndarray
        Shaped (group, copy).
    group, seen, weight : ndarray
        Of each real row.
    """

    setting: np.ndarray
    arm: np.ndarray
    copies: np.ndarray
    group: np.ndarray
    seen: np.ndarray
    weight: np.ndarray

    @cached_property
    def rounds(self) -> np.ndarray:
        return self.total(1.0)

    @cached_property
    def observed(self) -> np.ndarray:
        return self.total(self.seen) / self.rounds

    @cached_property
    def modelled(self) -> np.ndarray:
        return self.copies.mean(axis=1)

    @cached_property
    def variance(self) -> np.ndarray:
        return self.copies.var(axis=1, ddof=1)

    @cached_property
    def _pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """Each group's share of real rounds, and its mean over real rounds and copies."""
        real = self.rounds / (self.rounds + self.copies.shape[1])
        return real, self.modelled + real * (self.observed - self.modelled)

    def total(self, values: np.ndarray | float) -> np.ndarray:
        """The sum over each group's real rounds."""
        return np.bincount(self.group, self.weight * values, len(self.arm))

    def squared(self) -> "Comparison":
        """Of squared deviations, from a centre that favours neither real rounds nor copies."""
        centre = self._pooled[1]
        seen, copies = self.seen - centre[self.group], self.copies - centre[:, None]
        return replace(self, seen=seen**2, copies=copies**2)

    @cached_property
    def clipped(self) -> "Comparison":
        """Without the extremes, which under heavy tails would drown everything else."""
        sample = self.copies[:, :_AMPLE_ROUNDS]
        centre = np.median(sample, axis=1)
        reach = np.quantile(np.abs(sample - centre[:, None]), _UNCLIPPED)
        low, high = centre - reach, centre + reach
        seen = self.seen.clip(low[self.group], high[self.group])
        return replace(self, seen=seen, copies=self.copies.clip(low[:, None], high[:, None]))

    def has_wild_copies(self, groups: np.ndarray) -> bool:
        """Whether one copy makes so much of these groups' variance that moments mean nothing."""
        squares = (self.copies[groups] - self.modelled[groups, None]) ** 2
        return not squares.max() < _WILD * squares.sum()

    def scatter(self, groups: np.ndarray) -> tuple[float, float]:
        """The standard deviation around the model's prediction: of real rounds, and of copies."""
        rounds = self.rounds[groups]
        squares = self.total((self.seen - self.modelled[self.group]) ** 2)[groups].sum()
        # The copies' own mean is a little off, which adds to each deviation from it.
        variances = squares / (1 + 1 / self.copies.shape[1]), rounds @ self.variance[groups]
        return tuple(np.sqrt(variances / rounds.sum()))

    def typical_scatter(self, groups: np.ndarray) -> tuple[float, float]:
        """As ``scatter``, but the median distance from the model's median."""
        centre, is_in = np.median(self.copies, axis=1), np.isin(self.group, groups)
        real = np.abs(self.seen - centre[self.group])[is_in]
        return (
            np.quantile(real, 0.5, weights=self.weight[is_in], method="inverted_cdf"),
            np.median(np.abs(self.copies[groups] - centre[groups, None])),
        )

    def excess(self) -> tuple[np.ndarray, np.ndarray]:
        """By how much each group's real total exceeds its due, and the variance of that."""
        real, centre = self._pooled
        return self.rounds * (self.observed - centre), self.rounds * (1 - real) * self.variance

    def is_surprising(self, groups: np.ndarray, level: float) -> bool:
        """Whether chance would give these groups such an excess less often than ``level``."""
        real, centre = self._pooled
        excess = self.excess()[0][groups].sum()
        is_in = np.isin(self.group, groups)
        own, weight = self.group[is_in], self.weight[is_in]
        seen, copies = self.seen[is_in] - centre[own], self.copies[groups] - centre[groups, None]
        spread = real * (1 - real)
        variance = (weight * spread[own]) @ seen**2 + spread[groups] @ (copies**2).sum(axis=1)
        if not 0 < variance < np.inf:
            return False

        def cumulant(tilted: np.ndarray, share: np.ndarray) -> np.ndarray:
            return np.logaddexp(np.log1p(-share), np.log(share) + tilted)

        # Taking each number as real independently understates a small group's variance by this.
        correction = 1 - 1 / (self.copies.shape[1] + 1)
        for tilt in _TILTS * excess / variance:
            cumulants = weight @ cumulant(tilt * seen, real[own])
            cumulants += cumulant(tilt * copies, real[groups, None]).sum()
            if correction * (tilt * excess - cumulants) > -np.log(level):
                return True
        return False


def _settings(
    rows: Rows, given: list[int], most: int, rng: np.random.Generator
) -> tuple[Rows, float]:
    """An example of up to ``most`` settings, and about the most rounds that an arm has in any."""
    totals = np.bincount(rows.arm, rows.weight)
    if not given and not rows.contexts.size:
        return rows[:1], totals.max()
    # Sampling by each arm's share keeps the few settings of an arm that was seldom played.
    turns = rng.exponential(size=len(rows)) * totals[rows.arm] / rows.weight
    first = np.argpartition(turns, min(_MOST_SAMPLED, len(rows)) - 1)[:_MOST_SAMPLED]
    rows = rows[first[turns[first].argsort()]]
    codes, _ = pd.factorize(_keys(rows, given))
    examples = np.flatnonzero(~pd.Series(codes).duplicated())[:most]
    counts = np.bincount(pd.factorize(codes * len(totals) + rows.arm)[0], rows.weight)
    return rows[examples], counts.max() * totals.sum() / counts.sum()


def _keys(rows: Rows, given: list[int]) -> np.ndarray:
    """A hash of each row's setting. Sorting a million rows to find equal ones takes seconds."""
    table = np.hstack([rows.contexts, rows.outcomes[:, given]]) if given else rows.contexts
    if not table.size:
        return np.zeros(len(rows), np.uint64)
    return pd.util.hash_pandas_object(pd.DataFrame(table, copy=False), index=False).to_numpy()


def for_level(log: Log) -> Rows:
    """Discounted rows, with each total as its mean."""
    return _as_rounds(log, log.take(slice(None)))


def for_spread(log: Log) -> Rows:
    """The real rounds, and for each total that has an sd, two rows with its mean and variance."""
    rounds = log.weighted(rounds_only=True)
    if "sd" not in log:
        return rounds
    totals = taken(log.take(slice(None)), ~np.isnan(log["sd"]))
    reach = (totals["sd"] * np.sqrt(1 - 1 / totals["trials"].clip(1)))[:, None]
    halves = [
        totals | {"outcomes": totals["outcomes"] + side * reach, "repeats": totals["repeats"] / 2}
        for side in (-1, 1)
    ]
    return Rows.concatenate([rounds, *(_as_rounds(log, half) for half in halves)])


def _as_rounds(log: Log, columns: Columns) -> Rows:
    return log.weigh({name: values for name, values in columns.items() if name != "trials"})
