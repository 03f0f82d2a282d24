"""Check rewards against the likelihood. PyMC itself would quietly read 0.7 as 0."""

from decimal import Decimal
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.problem.distributions.families import (
    excludes_ends,
    family_name,
    is_discrete,
    support_of,
)
from bayesbandit.problem.graph.nodes import depends_on
from bayesbandit.problem.graph.program import compile_batched
from bayesbandit.problem.rows import Rows

if TYPE_CHECKING:
    from bayesbandit.problem.reading.model_graph import ModelGraph

LARGEST_REWARD = 1e150
"""Beyond this a square overflows."""


class OutcomeSupport:
    """The rewards that are possible under some value of the parameters."""

    def __init__(self, model: "ModelGraph") -> None:
        self._arms, self._contexts = model.arms, model.contexts
        self.family = family_name(model.outcome)
        self.is_discrete = is_discrete(model.outcome)
        self._is_open = excludes_ends(model.outcome)
        ends = model.plain(support_of(model.outcome))
        self.depends_on_parameters = depends_on(ends, model.parameters)
        self.lower, self.upper = model.range_of(model.outcome)
        self._per_context = None
        if depends_on(ends, model.contexts.inputs) and not self.depends_on_parameters:
            self._per_context = compile_batched(dict.fromkeys(model.contexts.inputs, (None,)), ends)
        self._limits = list(
            zip(*(e.tolist() for e in self.closed(self.lower, self.upper)), strict=True)
        )

    def check_one(self, arm: int, reward: Any, context: np.ndarray) -> float:
        """The reward as a float. The usual case is settled without NumPy, for speed."""
        if type(reward) is not float and type(reward) is not int:
            reward = _as_number(reward)
        lower, upper = self._limits[arm]
        if (
            lower <= reward <= upper
            and not (self.is_discrete and reward % 1)
            and not self._per_context
        ):
            return float(reward)
        try:
            self.check(Rows(np.array([arm]), np.array([[float(reward)]]), context, np.ones(1)))
        except (DataError, OverflowError) as error:
            raise DataError(
                getattr(error, "problem", f"The reward {reward} is too large.")
            ) from None
        return float(reward)

    def check(self, rows: Rows) -> None:
        """Refuse the first row whose reward is impossible."""
        lower, upper = self.lower, self.upper
        if self._per_context:
            ends = self._per_context(*self._contexts.layout.split(rows.contexts))
            lower, upper = (np.broadcast_to(e, (len(rows), len(self._arms))) for e in ends)
        lower, upper = np.atleast_2d(lower, upper)
        row = _first_impossible(rows.arm, rows.reward, *self.closed(lower, upper), self.is_discrete)
        if row < len(rows):
            where = min(row, len(lower) - 1), int(rows.arm[row])
            raise DataError(
                f"The reward {rows.reward[row]:.15g} is impossible for arm "
                f"{self._arms.labels[where[1]]!r}: this {self.family} likelihood needs "
                f"{self._describe(lower[where], upper[where])}.",
                row=row,
            )

    def contains(self, other: "OutcomeSupport", positions: np.ndarray) -> bool:
        """Whether every reward of ``other``, with its arms at ``positions``, is possible here."""
        if self._per_context or self.is_discrete > other.is_discrete:
            return False
        lower, upper = self.closed(self.lower, self.upper)
        theirs = other.closed(other.lower[positions], other.upper[positions])
        # An open end is no guard against a draw that underflows onto it.
        return not self._is_open and bool(np.all((lower <= theirs[0]) & (theirs[1] <= upper)))

    def closed(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._is_open:
            lower, upper = np.nextafter(lower, inf), np.nextafter(upper, -inf)
        return np.maximum(lower, -LARGEST_REWARD), np.minimum(upper, LARGEST_REWARD)

    def _describe(self, lower: float, upper: float) -> str:
        if self.is_discrete and (lower, upper) == (0, 1):
            return "0 or 1"
        above, below = ("above", "below") if self._is_open else ("of at least", "of at most")
        limits = [
            f"{word} {end:g}" for word, end in [(above, lower), (below, upper)] if abs(end) < inf
        ]
        if len(limits) == 2 and not self._is_open:
            limits = [f"from {lower:g} to {upper:g}"]
        kind = "a whole number" if self.is_discrete else "a finite number"
        return f"{kind} {' and '.join(limits) or f'of size under {LARGEST_REWARD:g}'}"


@kernel()
def _first_impossible(
    arms: np.ndarray, rewards: np.ndarray, least: np.ndarray, most: np.ndarray, is_discrete: bool
) -> int:
    """The limits are shaped (row, arm), or (1, arm) where they hold for every row."""
    for i in range(len(arms)):
        where, reward = (min(i, len(least) - 1), arms[i]), rewards[i]
        if not least[where] <= reward <= most[where] or (
            is_discrete and np.floor(reward) != reward
        ):
            return i
    return len(arms)


def _as_number(reward: Any) -> float:
    if isinstance(reward, np.ndarray) and reward.ndim == 0 and not np.ma.is_masked(reward):
        reward = reward.item()
    if not isinstance(reward, Real | Decimal | np.bool_):
        raise DataError(f"The reward must be a number, not {reward!r:.80}.")
    return float(reward)
