"""Replicate a log from the posterior, and measure how surprising the real one is among the copies.

A real round and its replicates share an arm and a context, and if the model is right nothing else
tells them apart. So each check is a permutation test within such groups. Its tail comes from
Chernoff's bound, which holds for rare events and heavy tails, and needs no permutations. The
posterior was fitted to these same rounds, which can only make a test more cautious.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayesbandit.model.problem import Problem
from bayesbandit.schema.rows import Rows, keys_of

# The numbers that one replication may draw, and the rounds if they are drawn one at a time.
_MOST_NUMBERS, _MOST_SLOW_ROUNDS = 1_500_000, 2000
# Copying a parameter costs about this share of drawing an outcome.
_PARAMETER_COST = 0.1
# So many copies of a round leave the copies' own noise at a twentieth of the variance.
_AMPLE_COPIES, _LEAST_COPIES = 20, 8
# Settings are looked for among so many rows, and more copies than this would tell little more.
_MOST_SAMPLED = 32_000
_LEAST_ROUNDS, _AMPLE_ROUNDS = 64, 4000
# Chernoff's bound is tried at these multiples of the tilt that would be best for a Normal.
_TILTS = 2.0 ** np.array([0, -1, 1, -2, 2, -0.5, 0.5, 3, -3, 4, 6])
# A clipped comparison keeps this share of the replicates as they are.
_UNCLIPPED = 0.9
# Of thousands of copies, one has this share of the variance only if the tails are very heavy.
_WILD = 0.1


class Replicates:
    """Every arm's outcomes, drawn again in the settings of some rows.

    ``only`` names one outcome to draw, given each row's own of those that it needs. A setting is a
    context, with those given outcomes.

    Attributes
    ----------
    examples : Rows
        A row for each distinct setting, or for a sample of them if they are many.
    outcomes : ndarray
        Shaped (setting, copy, arm, outcome).
    """

    def __init__(
        self,
        problem: Problem,
        parameters: np.ndarray,
        rows: Rows,
        rng: np.random.Generator,
        only: str | None = None,
    ) -> None:
        likelihood, layout, n_arms = problem.likelihood, problem.outcomes.layout, len(problem.arms)
        needed = problem.outcomes.needs.get(only, ())
        self._given = [i for name in needed for i in layout.positions()[name].flat]
        cost = n_arms * layout.size + _PARAMETER_COST * problem.layout.size
        most = max(int(_MOST_NUMBERS / cost / (n_arms if only else 1)), _LEAST_ROUNDS)
        most = most if likelihood.draws_in_bulk else min(most, _MOST_SLOW_ROUNDS)
        self.examples, busiest = self._settings(rows, most // _LEAST_COPIES, rng)
        wanted = max(_AMPLE_COPIES * busiest, _AMPLE_ROUNDS / len(self.examples))
        copies = int(min(wanted, most // len(self.examples), _MOST_SAMPLED))
        rounds = self.examples[np.arange(len(self.examples)).repeat(copies)]
        parameters, n = parameters[rng.integers(len(parameters), size=len(rounds))], len(rounds)
        if only is None:
            drawn = likelihood.draw(rng, parameters, rounds.contexts, n, by_quantile=False)
        else:
            drawn = rounds.outcomes[:, None].repeat(n_arms, axis=1)
            for arm in range(n_arms):
                drawn[:, arm, layout.slices[only]] = likelihood.redraw(
                    only, rng, parameters, replace(rounds, arm=np.full(n, arm))
                ).reshape(n, -1)
        self.outcomes = drawn.reshape(len(self.examples), copies, n_arms, -1)

    def compared(self, rows: Rows, column: int) -> "Comparison":
        """Those of the rows that have this outcome and one of these settings."""
        where = pd.Index(self._keys(self.examples)).get_indexer(self._keys(rows))
        is_used = (where >= 0) & ~np.isnan(rows.outcomes[:, column])
        group, pairs = pd.factorize((where * self.outcomes.shape[2] + rows.arm)[is_used])
        setting, arm = np.divmod(pairs, self.outcomes.shape[2])
        copies, seen = self.outcomes[setting, :, arm, column], rows.outcomes[is_used, column]
        return Comparison(setting, arm, copies, group, seen, rows.weight[is_used])

    def _settings(self, rows: Rows, most: int, rng: np.random.Generator) -> tuple[Rows, float]:
        """An example of up to ``most`` of them, and about the most rounds of an arm in any."""
        totals = np.bincount(rows.arm, rows.weight)
        if not self._given and not rows.contexts.size:
            return rows[:1], totals.max()
        # Sampling by each arm's share keeps the few settings of an arm that was seldom played.
        turns = rng.exponential(size=len(rows)) * totals[rows.arm] / rows.weight
        rows = rows[pd.Series(turns).nsmallest(_MOST_SAMPLED).index.to_numpy()]
        keys = pd.Series(self._keys(rows))
        counts = pd.Series(rows.weight).groupby([keys, rows.arm]).sum()
        examples = rows[np.flatnonzero(~keys.duplicated())[:most]]
        return examples, counts.max() * totals.sum() / counts.sum()

    def _keys(self, rows: Rows) -> np.ndarray:
        return keys_of(rows.contexts, rows.outcomes[:, self._given])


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
    rounds, observed, modelled, variance : ndarray
        Each group's real rounds and their mean, and the mean and variance of its copies.
    excess, excess_variance : ndarray
        By how much each group's real total exceeds its due, and the variance of that.
    """

    def __init__(
        self,
        setting: np.ndarray,
        arm: np.ndarray,
        copies: np.ndarray,
        group: np.ndarray,
        seen: np.ndarray,
        weight: np.ndarray,
    ) -> None:
        self.setting, self.arm, self.copies = setting, arm, copies
        self.group, self.seen, self.weight = group, seen, weight
        self.rounds = np.bincount(group, weight)
        self.observed = np.bincount(group, weight * seen) / self.rounds
        self.modelled, self.variance = copies.mean(axis=1), copies.var(axis=1, ddof=1)
        # Each group's share of real rounds, and its mean over real rounds and copies.
        self._real = self.rounds / (self.rounds + copies.shape[1])
        self._centre = self.modelled + self._real * (self.observed - self.modelled)
        self.excess = self.rounds * (self.observed - self._centre)
        self.excess_variance = self.rounds * (1 - self._real) * self.variance

    def __getitem__(self, is_kept: np.ndarray) -> "Comparison":
        """Of the groups at which ``is_kept`` is true."""
        is_in = is_kept[self.group]
        groups = self.setting[is_kept], self.arm[is_kept], self.copies[is_kept]
        group = (is_kept.cumsum() - 1)[self.group[is_in]]
        return Comparison(*groups, group, self.seen[is_in], self.weight[is_in])

    def _around(self, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The real rounds and the copies, less their group's ``centre``."""
        return self.seen - centre[self.group], self.copies - centre[:, None]

    def squared(self) -> "Comparison":
        """Of squared deviations, from a centre that favours neither real rounds nor copies."""
        seen, copies = self._around(self._centre)
        return Comparison(self.setting, self.arm, copies**2, self.group, seen**2, self.weight)

    def clipped(self) -> "Comparison":
        """Without the extremes, which under heavy tails would drown everything else."""
        sample = self.copies[:, :_AMPLE_ROUNDS]
        centre = np.median(sample, axis=1)
        reach = np.quantile(np.abs(sample - centre[:, None]), _UNCLIPPED)
        seen, copies = (own.clip(-reach, reach) for own in self._around(centre))
        return Comparison(
            self.setting,
            self.arm,
            copies + centre[:, None],
            self.group,
            seen + centre[self.group],
            self.weight,
        )

    def is_wild(self) -> bool:
        """Whether one copy makes so much of the variance that moments mean nothing."""
        squares = (self.copies - self.modelled[:, None]) ** 2
        return not squares.max() < _WILD * squares.sum()

    def standard_deviations(self) -> np.ndarray:
        """Around the model's prediction: of real rounds, and of copies."""
        squares = self.weight @ (self.seen - self.modelled[self.group]) ** 2
        # The copies' own mean is a little off, which adds to each deviation from it.
        sums = squares / (1 + 1 / self.copies.shape[1]), self.rounds @ self.variance
        return np.sqrt(np.array(sums) / self.rounds.sum())

    def median_deviations(self) -> np.ndarray:
        """Likewise, from the model's median."""
        seen, copies = map(np.abs, self._around(np.median(self.copies, axis=1)))
        middle = np.quantile(seen, 0.5, weights=self.weight, method="inverted_cdf")
        return np.array([middle, np.median(copies)])

    def is_surprising(self, level: float) -> bool:
        """Whether chance would give such an excess, in all groups, less often than ``level``."""
        numbers, excess = np.append(*self._around(self._centre)), self.excess.sum()
        weight = np.append(self.weight, np.ones(self.copies.size))
        share = np.append(self._real[self.group], self._real.repeat(self.copies.shape[1]))
        if_copy, if_real = np.log1p(-share), np.log(share)
        # Taking each number as real independently understates a small group's variance by this.
        needed = -np.log(level) * (1 + 1 / self.copies.shape[1])
        return any(
            tilt * excess - weight @ np.logaddexp(if_copy, if_real + tilt * numbers) > needed
            for tilt in _TILTS * excess / (weight @ (share * (1 - share) * numbers**2))
        )
