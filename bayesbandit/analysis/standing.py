"""Which arm leads, the draws that checks and doubts weigh against it, and what rows tell of it."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from scipy import special

from bayesbandit.agent.learner import View
from bayesbandit.analysis.summary import safeties, summarize_arms
from bayesbandit.compiling import kernel
from bayesbandit.inference.engine import N_CHAINS
from bayesbandit.inference.look import FEW, Audience, Look, Population
from bayesbandit.inference.posterior import best_shares
from bayesbandit.log.record import Log
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import IN_CACHE, pieces
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Columns, Rows

SAFE = 0.95
"""An arm may be settled on if it is safe with this probability."""

CONVINCING = 3.0
"""A lead, in standard deviations. Someone who gave even odds to no difference, and otherwise
expected one of three deviations, would then give 95% to a difference."""

# Wide models get fewer draws, so that they hold about this many numbers.
_MOST_NUMBERS, _LEAST_DRAWS = 2_000_000, 200
_STEP = 0.02  # Of the posterior's own width.


class Finding(NamedTuple):
    """What a check saw and what to try, and whether it could change the decision."""

    text: str
    matters: bool


def as_rounds(log: Log, columns: Columns) -> Rows:
    """Discounted rows, with each total as its mean."""
    return log.weigh({name: values for name, values in columns.items() if name != "trials"})


def spread_of(draws: np.ndarray) -> np.ndarray:
    """A Normal's standard deviation, from quantiles, which heavy tails leave finite."""
    return np.ptp(np.quantile(draws, special.ndtr([-1, 1]), axis=0), axis=0) / 2


@dataclass(frozen=True)
class Standing:
    """Whatever involves the arms' values needs a ``context``. ``draws`` stand in for a look's."""

    view: View
    context: Audience | None
    draws: np.ndarray | None = field(default=None, repr=False)

    @cached_property
    def parameters(self) -> np.ndarray:
        return self._draws(self.view.look) if self.draws is None else self.draws

    @property
    def audience(self) -> Audience:
        return cast(Audience, self.context)

    @cached_property
    def population(self) -> Population:
        return Population.of(self.audience)

    @cached_property
    def values(self) -> np.ndarray:
        return self.population.values(self.view.problem, self.parameters)

    @cached_property
    def prior_values(self) -> np.ndarray:
        return self.population.values(self.view.problem, self._draws(self.view.prior_look))

    @cached_property
    def table(self) -> pd.DataFrame:
        return summarize_arms(self.view, self.audience)

    @cached_property
    def candidates(self) -> np.ndarray:
        """True at each arm that may be settled on: it is not retired, and is probably safe."""
        return self.view.active & (np.asarray(self.table.get("prob_safe", 1.0)) >= SAFE)

    @cached_property
    def leader(self) -> int:
        """The candidate with the least expected loss, which is that with the best posterior mean.

        Where losses tie or none is finite, it is the likeliest to be best, and then the first.
        """
        keys = [-self.table["prob_best"], self.table["expected_loss"], ~self.candidates]
        return int(np.lexsort(keys)[0])

    @cached_property
    def loss(self) -> float:
        """The leader's expected loss, against the arms that are safe."""
        unguarded = float(self.table["expected_loss"].iloc[self.leader])
        return self.loss_under(self.values) if "prob_safe" in self.table else unguarded

    def loss_under(self, values: np.ndarray) -> float:
        """The same, were these the draws of the values."""
        return float((self.shortfalls(values).max(axis=1, initial=0)).mean())

    def shortfalls(self, values: np.ndarray) -> np.ndarray:
        """By how much each rival beats the leader, in each draw. An unsafe one never does."""
        gaps = values[:, self.rivals] - values[:, [self.leader]]
        return np.where(self._is_safe, gaps, -np.abs(gaps))

    @cached_property
    def contenders(self) -> np.ndarray:
        """True at each arm that may be the best, in this context or another."""
        active, has_contexts = self.view.active, self.view.problem.contexts.needed
        return active if has_contexts else best_shares(self.values, active).any(axis=0)

    def share_led_by_others(self) -> float:
        """Of the population, where each context is taken alone."""
        problem, (contexts, weights, _) = self.view.problem, self.population
        means = [
            problem.values(self.parameters[None], row[None])[0].mean(axis=0) for row in contexts
        ]
        leaders = np.where(self.view.active, means, -np.inf).argmax(axis=1)
        return float(np.average(leaders != self.leader, weights=weights.clip(0)))

    @cached_property
    def rivals(self) -> np.ndarray:
        return np.setdiff1d(np.flatnonzero(self.view.active), self.leader)

    @np.errstate(all="ignore")
    def leads(self, values: np.ndarray) -> np.ndarray:
        """Over each rival, in deviations of the side on which the rival would catch up."""
        middle, far = np.quantile(self.shortfalls(values), special.ndtr([0, 2]), axis=0)
        return np.nan_to_num(-2 * middle / (far - middle))

    @cached_property
    def _is_safe(self) -> np.ndarray | bool:
        """Of each rival in each draw."""
        return "prob_safe" not in self.table or (
            safeties(self.view.problem, self.parameters, self.population)[:, self.rivals] >= SAFE
        )

    @cached_property
    @np.errstate(divide="ignore")
    def spread_of_a_round(self) -> float:
        """How unsure one round would leave the leader's value, by the slopes of simulated ones.

        It is infinite where they have none, or cannot be drawn.
        """
        problem, log, (table, weights, _) = self.view.problem, self.view.log, self.population
        if not problem.likelihood.can_draw or not len(log):
            return np.inf
        rng, arm = generator(0), self.leader
        n = _affordable(problem) if problem.likelihood.draws_in_bulk else _LEAST_DRAWS
        contexts = table[rng.choice(len(table), n, p=weights.clip(0) / weights.clip(0).sum())]
        for name in problem.contexts.update_only:
            where = problem.contexts.layout.slices[name]
            contexts[:, where] = log["contexts"][rng.integers(len(log), size=n), where]
        drawn = problem.likelihood.draw(rng, self.scorer.centres, contexts, n, by_quantile=False)
        slope, _ = self.scorer.scores(
            arm, Rows(np.full(n, arm), drawn[:, arm], contexts, np.ones(n))
        )
        return float(np.mean(slope**2) ** -0.5)

    @cached_property
    def scorer(self) -> "Scorer":
        return Scorer(self, self.parameters)

    def _draws(self, look: Look) -> np.ndarray:
        # A chain gives each particle's draws side by side, so a stride spans more of them.
        stride, n = 1 if look.is_independent else 2, _affordable(look.problem)
        chains = [look.draws(chain, stride * n // N_CHAINS) for chain in range(N_CHAINS)]
        return np.concatenate([chain.parameters[::stride] for chain in chains])


def _affordable(problem: Problem) -> int:
    return int(
        np.clip(_MOST_NUMBERS // (problem.layout.size + len(problem.arms)), _LEAST_DRAWS, FEW)
    )


class Scorer:
    """What rows say about an arm's value, in any model: the slope of their log likelihood in it.

    From the draw in which the leader's value has its median, the parameters are moved a little
    along the line on which a value rises in the posterior. A row's slope is then its surprise in
    the units of that value, times its information.

    The other arms' values are off by chance in any one draw. Scores by different posteriors can
    be compared only as means over several such ``centres``.
    """

    def __init__(self, standing: Standing, draws: np.ndarray, n_centres: int = 1) -> None:
        self._problem = problem = standing.view.problem
        self._values = partial(standing.population.values, problem)
        order = self._values(draws)[:, standing.leader].argsort()
        self.centres = draws[order[len(draws) // 2 - n_centres // 2 :][:n_centres]]
        is_real = [np.array(not is_discrete(rv)) for rv in problem.graph.latents]
        self._moves = _STEP * (draws - draws.mean(axis=0)) * problem.layout.join(is_real, (1,))
        nearby = self._values(self.centres[0] + self._moves)
        self._sides = np.nan_to_num(np.sign(nearby - np.nanmedian(nearby, axis=0)))

    @np.errstate(all="ignore")
    def scores(self, arm: int, rows: Rows) -> np.ndarray:
        """For one round of each row: the slope, and the information. Both are 0 if unknown."""
        direction = self._sides[:, arm] @ self._moves / len(self._moves)
        points = [self.centres + sign * direction for sign in (-1, 0, 1)]
        step = np.mean(self._values(points[2]) - self._values(points[0]), axis=0)[arm] / 2
        # One at a time, since NumPy is slow over a short last axis.
        low, middle, high = (self._problem.likelihood.pointwise(p, rows).mean(0) for p in points)
        slope, information = (high - low) / (2 * step), (2 * middle - low - high) / step**2
        return np.where(np.isfinite(slope + information), [slope, information], 0.0)

    def sums(self, rows: Rows, periods: np.ndarray) -> np.ndarray:
        """Of the rounds, their slopes, those squared, and their information, by arm and period."""
        sums = np.zeros((4, len(self._problem.arms), periods.max(initial=0) + 1))
        for arm, places in pd.Series(rows.arm).groupby(rows.arm).indices.items():
            for some in pieces(len(places), 1, 2 * IN_CACHE):
                slope, information = self.scores(arm, part := rows[places[some]])
                _add_by_period(sums[:, arm], periods[places[some]], part.weight, slope, information)
        return sums


@kernel()
def _add_by_period(
    sums: np.ndarray,
    periods: np.ndarray,
    weight: np.ndarray,
    slope: np.ndarray,
    information: np.ndarray,
) -> None:
    for i, period in enumerate(periods):
        for kind, term in enumerate((1.0, slope[i], slope[i] ** 2, information[i])):
            sums[kind, period] += weight[i] * term
