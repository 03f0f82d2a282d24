"""Check rewards against the likelihood. PyMC itself would quietly read 0.7 as 0."""

from decimal import Decimal
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from pytensor.graph import Constant

from bayesbandit.errors import DataError
from bayesbandit.model.families import excludes_ends, family_name, is_discrete, support_of
from bayesbandit.model.graph.program import compile_batched
from bayesbandit.model.graph.simplify import depends_on
from bayesbandit.rows import ARM, CONTEXT, REWARD

if TYPE_CHECKING:
    from bayesbandit.model.bandit_model import BanditModel

LARGEST_REWARD = 1e150
"""Beyond this a square overflows."""


class RewardSupport:
    """The rewards that are possible under some value of the parameters."""

    def __init__(self, model: "BanditModel") -> None:
        self._arms, self._contexts = model.arms, model.contexts
        self.family = family_name(model.reward)
        self.is_discrete = is_discrete(model.reward)
        self._is_open = excludes_ends(model.reward)
        ends = model.plain(support_of(model.reward))
        self.depends_on_parameters = depends_on(ends, model.parameters)
        self.lower, self.upper = (
            end.data
            if isinstance(end, Constant)
            else np.full(len(model.arms), model.bounds[end][i])
            for i, end in enumerate(ends)
        )
        self._per_context = None
        if depends_on(ends, model.contexts.inputs) and not self.depends_on_parameters:
            self._per_context = compile_batched(dict.fromkeys(model.contexts.inputs, (None,)), ends)
        self._limits = list(
            zip(*(e.tolist() for e in self._closed(self.lower, self.upper)), strict=True)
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
            self.check(np.array([[arm, min(reward, inf), 1.0, *context[0]]], dtype=float))
        except (DataError, OverflowError) as error:
            raise DataError(
                getattr(error, "problem", f"The reward {reward} is too large.")
            ) from None
        return float(reward)

    def check(self, rows: np.ndarray) -> None:
        """Refuse the first row whose reward is impossible."""
        arms, rewards = rows[:, ARM].astype(np.intp), rows[:, REWARD]
        if self._per_context:
            ends = self._per_context(*self._contexts.layout.split(rows[:, CONTEXT]))
            shape = (len(rows), len(self._arms))
            lower, upper = (np.broadcast_to(e, shape)[np.arange(len(rows)), arms] for e in ends)
        else:
            lower, upper = self.lower[arms], self.upper[arms]
        least, most = self._closed(lower, upper)
        is_fine = (least <= rewards) & (rewards <= most)
        if self.is_discrete:
            is_fine &= np.floor(rewards) == rewards
        if not is_fine.all():
            row = int(is_fine.argmin())
            raise DataError(
                f"The reward {rewards[row]:.15g} is impossible for arm "
                f"{self._arms.labels[arms[row]]!r}: this {self.family} likelihood needs "
                f"{self._describe(lower[row], upper[row])}.",
                row=row,
            )

    def contains(self, other: "RewardSupport", positions: np.ndarray) -> bool:
        """Whether every reward of ``other``, with its arms at ``positions``, is possible here."""
        if self._per_context or self.is_discrete > other.is_discrete:
            return False
        lower, upper = self._closed(self.lower, self.upper)
        theirs = other._closed(other.lower[positions], other.upper[positions])
        # An open end is no guard against a draw that underflows onto it.
        return not self._is_open and bool(np.all((lower <= theirs[0]) & (theirs[1] <= upper)))

    def _closed(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


def _as_number(reward: Any) -> float:
    if isinstance(reward, np.ndarray) and reward.ndim == 0 and not np.ma.is_masked(reward):
        reward = reward.item()
    if not isinstance(reward, Real | Decimal | np.bool_):
        raise DataError(f"The reward must be a number, not {reward!r:.80}.")
    return float(reward)
