"""The exact distribution of each arm's value, and which of independent arms is best."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesbandit.compiling import kernel

# The normal scores at which a contest reads each arm's quantiles. They give P(best) to 0.00001, or
# roughly, to 0.003. A crowd of arms takes every fourth of the fine ones.
_FINE, _ROUGH, _CROWD = np.linspace(-8, 8, 801), np.linspace(-4, 4, 65), 500
_TIED = 1e-4  # If more of an arm's mass falls on the same floats, only draws can break its ties.
# On these scales a quantile is nearly a cubic in its score, so four of them give all rough ones.
_SCALES = {
    special.betaincinv: (special.logit, special.expit),
    special.gammaincinv: (np.log, np.exp),
}
_FOUR = special.roots_hermitenorm(4)[0]
_CUBIC = np.linalg.solve(np.vander(_FOUR).T, np.vander(_ROUGH, 4).T)


class Marginals(NamedTuple):
    """Each value is ``shift + scale * X``, or ``shift + scale / X`` if ``is_reciprocal``.

    Attributes
    ----------
    quantile_of
        SciPy's function for X, which takes ``shapes`` and then the level.
    expectation : ndarray
        E[X], or E[1/X]. It may be infinite, or NaN where it is undefined.
    """

    quantile_of: Any
    shapes: tuple[np.ndarray, ...]
    expectation: np.ndarray
    scale: np.ndarray
    shift: np.ndarray | float = 0.0
    is_reciprocal: bool = False
    are_independent: bool = True

    def transformed(self, scale: np.ndarray, shift: np.ndarray) -> "Marginals":
        return self._replace(scale=scale * self.scale, shift=scale * self.shift + shift)

    @np.errstate(invalid="ignore")
    def mean(self) -> np.ndarray:
        return self.shift + np.where(self.scale == 0, 0.0, self.scale * self.expectation)

    def at(self, index: Any) -> "Marginals":
        """With each array indexed so."""
        arrays = np.broadcast_arrays(self.expectation, self.scale, self.shift, *self.shapes)
        expectation, scale, shift, *shapes = (array[index] for array in arrays)
        return self._replace(expectation=expectation, scale=scale, shift=shift, shapes=(*shapes,))

    @np.errstate(all="ignore")
    def value(self, x: np.ndarray) -> np.ndarray:
        spread = self.scale / x if self.is_reciprocal else self.scale * x
        return self.shift + np.where(self.scale == 0, 0.0, spread)

    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        levels = np.where((self.scale > 0) != self.is_reciprocal, level, 1 - level)
        return self.value(self.quantile_of(*self.shapes, levels))

    def prob_best(self, available: np.ndarray) -> np.ndarray | None:
        """For one replication; None where quadrature cannot be trusted."""
        contest = self.contest(available, is_rough=False)
        return contest[0][0] if contest else None

    @np.errstate(all="ignore")
    def contest(self, available: np.ndarray, is_rough: bool) -> tuple[np.ndarray, ...] | None:
        """P(best) and expected loss, shaped (replication, arm). None if arms tie or are dependent.

        Quantiles are what costs, so arms with the same posterior share a row of a table of them.
        """
        if not self.are_independent:
            return None
        firsts, rows = _distinct(self.scale, self.shift, *self.shapes)
        distinct = self.at(np.unravel_index(firsts[:, None], rows.shape))
        # Many differ only in scale and shift.
        firsts, kinds = _distinct(np.zeros(distinct.scale.shape), *distinct.shapes)
        shapes = [shape[firsts] for shape in distinct.shapes]

        levels = special.ndtr(_ROUGH if is_rough else _FINE[:: 4 if rows.size > _CROWD else 1])
        if (quantile := self.quantile_of) in _SCALES and is_rough:
            there, back = _SCALES[quantile]
            x = back(there(quantile(*shapes, special.ndtr(_FOUR))) @ _CUBIC)
        else:
            x = np.atleast_2d(quantile(*shapes, levels))
        if not np.isfinite(table := distinct.value(x[kinds[:, 0]])).all():
            return None
        if not (table[:, 1:] > table[:, :-1]).all():
            table.sort()
            if ((np.diff(table) == 0) @ np.diff(levels)).max() > _TIED:
                return None

        leaders = np.where(available, table[rows, len(levels) // 2], -np.inf).argmax(axis=1)
        chances, losses, means = np.zeros(rows.shape), np.zeros((len(rows), 1)), self.mean()
        logs = np.log(levels / levels[-1])
        _sweep(table, logs, rows, np.flatnonzero(available), leaders, chances, losses)
        losses = losses + (np.take_along_axis(means, leaders[:, None], axis=1) - means)
        return chances / chances.sum(axis=1, keepdims=True), np.where(available, losses, np.inf)


def _distinct(*arrays: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """A flat position for each different combination of elements, and which each element has."""
    keys = np.array(np.broadcast_arrays(*arrays))
    order = np.lexsort(flat := keys.reshape(len(keys), -1))
    is_new = np.diff(flat[:, order], prepend=np.nan).any(axis=0)
    (kinds := np.empty(keys.shape[1:], np.int64)).flat[order] = is_new.cumsum() - 1
    return order[is_new], kinds


@kernel(error_model="numpy")
def _sweep(
    table: np.ndarray,
    logs: np.ndarray,
    rows: np.ndarray,
    arms: np.ndarray,
    leaders: np.ndarray,
    chances: np.ndarray,
    losses: np.ndarray,
) -> None:
    """Go up from the leader's lowest quantile, in cells in which no arm passes more than two.

    A cell holds a known share of the law of the maximum. That is divided among the arms by how much
    each raises the log of its CDF there, which treats equal arms equally. The leader's loss is the
    area between its CDF and the maximum's.
    """
    last, one = np.uint64(len(logs) - 1), np.uint64(1)
    places, (heights, rises) = np.empty(len(arms), np.uint64), np.empty((2, len(arms)))
    for r, leader in enumerate(leaders):
        places[:], heights[:] = 0, 0.0
        x = before = table[rows[r, leader], 0]
        law = gap = own = 0.0
        while x < np.inf:
            following, rise, total = np.inf, 0.0, 0.0
            for k in range(len(arms)):
                row, j = np.uint64(rows[r, np.uint64(arms[k])]), places[k]
                # The usual two steps are taken without a branch, which could not be predicted.
                for _ in range(2):
                    j = min(j + np.uint64(table[row, j + one] <= x), last - one)
                while j + one < last and table[row, j + one] <= x:
                    j += one
                low, high, end = table[row, j], table[row, j + one], min(j + one + one, last)
                share = 1.0 if x >= high else max(x - low, 0.0) / (high - low)
                height = logs[j] + share * (logs[j + one] - logs[j])
                following = min(following, float(table[row, end]) if x < high else np.inf)
                places[k], rises[k], heights[k] = j, height - heights[k], height
                rise, total = rise + float(rises[k]), total + height
                own = height if arms[k] == leader else own
            mass, law = np.exp(total) - law, np.exp(total)
            if x > before and rise > 0:
                for k in range(len(arms)):
                    chances[r, np.uint64(arms[k])] += mass / rise * rises[k]
            losses[r, 0] += (x - before) * (gap + np.exp(own) - law) / 2
            before, x, gap = x, following, np.exp(own) - law
