"""What rows say about an arm's value, in any model: the slope of their log likelihood in it.

The parameters are moved a little along the line on which that value rises in the posterior. A
row's slope is then its surprise in the units of the value, times its information.
"""

import numpy as np

from bayesbandit.analysis.standing import Standing
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Rows

_STEP = 0.02  # Of the posterior's own width.
# The first tell the spread of a round to a few percent. Fewer are drawn where they are dear.
_ROUNDS, _SLOW_ROUNDS, _MOST_NUMBERS = 2000, 200, 1_000_000


class Scorer:
    """At the draw in which one arm's value has its median."""

    def __init__(self, standing: Standing, arm: int) -> None:
        self._problem, self._population = problem, population = (
            standing.view.problem,
            standing.population,
        )
        self._log, draws = standing.view.log, standing.parameters
        self._centre = draws[standing.values[:, arm].argsort()[len(draws) // 2]]
        is_real = [np.array(not is_discrete(rv)) for rv in problem.graph.latents]
        self._moves = _STEP * (draws - draws.mean(axis=0)) * problem.layout.join(is_real, (1,))
        nearby = population.values(problem, self._centre + self._moves)
        self._sides = np.nan_to_num(np.sign(nearby - np.nanmedian(nearby, axis=0)))

    @np.errstate(all="ignore")
    def scores(self, arm: int, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """For one round of each row: the slope, and the information. Both are 0 if unknown."""
        direction = self._sides[:, arm] @ self._moves / len(self._moves)
        points = self._centre + np.outer([-1, 0, 1], direction)
        step = np.diff(self._population.values(self._problem, points[::2])[:, arm]) / 2
        low, middle, high = self._problem.likelihood.pointwise(points, rows)
        slope, information = (high - low) / (2 * step), (2 * middle - low - high) / step**2
        is_known = np.isfinite(slope + information)
        return np.where(is_known, slope, 0.0), np.where(is_known, information, 0.0)

    @np.errstate(divide="ignore")
    def spread_of_a_round(self, arm: int) -> float:
        """How unsure one round would leave the value, from the information in simulated ones.

        It is infinite where they have none, or cannot be drawn.
        """
        problem, log, (table, weights, _) = self._problem, self._log, self._population
        if not problem.likelihood.can_draw or not len(log):
            return np.inf
        rng, n = generator(0), min(_ROUNDS, _MOST_NUMBERS // len(problem.arms))
        n = n if problem.likelihood.draws_in_bulk else min(n, _SLOW_ROUNDS)
        contexts = table[rng.choice(len(table), n, p=weights.clip(0) / weights.clip(0).sum())]
        for name in problem.contexts.update_only:
            where = problem.contexts.layout.slices[name]
            contexts[:, where] = log["contexts"][rng.integers(len(log), size=n), where]
        outcomes = problem.likelihood.draw(rng, self._centre[None], contexts, n, by_quantile=False)
        slope, _ = self.scores(arm, Rows(np.full(n, arm), outcomes[:, arm], contexts, np.ones(n)))
        return float(np.mean(slope**2) ** -0.5)
