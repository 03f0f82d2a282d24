"""One of the variables that are drawn each round: its inputs, and the values that it can take.

PyMC itself would quietly read a Bernoulli's 0.7 as 0.
"""

from decimal import Decimal
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.program import compile_batched
from bayesbandit.model.distributions.families import (
    excludes_ends,
    family_name,
    is_discrete,
    support_of,
)
from bayesbandit.schema.rows import Rows

if TYPE_CHECKING:
    from bayesbandit.model.reading.model_graph import ModelGraph

LARGEST_REWARD = 1e150
"""Beyond this a square overflows."""
_SHARE_ROUNDING = 0.005  # Shares are often logged in whole percent.


class Outcome:
    """An outcome's place in a ``ModelGraph``, which fills in ``needs`` and ``support``.

    Attributes
    ----------
    rv : Variable
        PyMC's variable, with an element for each arm.
    every_arm : Variable
        The input that stands for ``rv`` in the plain graphs of outcomes that depend on it.
    seen : Variable
        An input for what one row holds of it. NaN is missing.
    is_joint : bool
        Whether its elements have one density together, and so are seen all or not at all.
    """

    needs: list["Outcome"]
    support: "OutcomeSupport"

    def __init__(self, rv: Variable, is_alone: bool) -> None:
        self.rv, self.name, self.shape = rv, rv.name, static_shape(rv)[1:]
        self.every_arm = pt.TensorType("float64", static_shape(rv))(rv.name)
        self.seen = pt.TensorType("float64", self.shape)(rv.name)
        self.is_joint = rv.owner.op.ndim_supp > 0
        self.may_be_missing = not is_alone or len(self.shape) > rv.owner.op.ndim_supp

    def typed(self, value: Variable) -> Variable:
        return value.astype("int64") if is_discrete(self.rv) else value

    def fixed_at(self, number: float) -> dict[Variable, Variable]:
        """A replacement that gives it this value everywhere."""
        return {self.every_arm: pt.constant(np.full(static_shape(self.rv), number, dtype=float))}

    @property
    def harmless(self) -> Variable:
        """A value to score in place of a missing one, at which a density has a finite slope."""
        lower, upper = self.support.lower.max(), self.support.upper.min()
        if self.support.is_discrete or lower < 1 < upper:
            number = np.clip(1.0, lower, upper)
        else:
            number = (max(lower, upper - 2) + upper) / 2 if upper < np.inf else lower + 1
        return pt.constant(np.full(self.shape, number, dtype=float))


class OutcomeSupport:
    """The values of one outcome that are possible under some value of the parameters."""

    def __init__(self, model: "ModelGraph", outcome: "Outcome") -> None:
        self._model, self._outcome, rv = model, outcome, outcome.rv
        self.family = family_name(rv)
        self.is_discrete = is_discrete(rv)
        self._is_open = excludes_ends(rv)
        ends = model.plain(support_of(rv))
        self.depends_on_parameters = depends_on(ends, model.parameters)
        self.lower, self.upper = model.range_of(rv)
        self.is_binary = self.is_discrete and self.lower.min() >= 0 and self.upper.max() <= 1
        self._per_row = None
        if depends_on(ends, model.round_inputs) and not self.depends_on_parameters:
            inputs = dict.fromkeys(model.row_inputs, (None,))
            self._per_row = compile_batched(inputs, [model.of_arm(end) for end in ends])
        self._limits = list(
            zip(*(e.tolist() for e in self.closed(self.lower, self.upper)), strict=True)
        )

    def as_number(self, value: Any) -> float:
        if type(value) is float:
            return value
        if isinstance(value, np.ndarray) and value.ndim == 0 and not np.ma.is_masked(value):
            value = value.item()
        if not isinstance(value, int | Real | Decimal | np.bool_):
            raise DataError(f"The {self._outcome.name} must be a number, not {value!r:.80}.")
        try:
            return float(value)
        except OverflowError:
            raise DataError(f"The {self._outcome.name} {value} is too large.") from None

    def surely_holds(self, arm: int, number: float) -> bool:
        """For a scalar outcome. It settles the usual case without NumPy, for speed."""
        lower, upper = self._limits[arm]
        return (
            lower <= number <= upper and not (self.is_discrete and number % 1) and not self._per_row
        )

    def check(self, rows: Rows) -> None:
        """Refuse the first row in which the outcome is impossible. Those it needs must be valid."""
        model, outcome, places = self._model, self._outcome, rows.arm
        values = rows.outcomes[:, model.outcome_layout.slices[outcome.name]]
        ends = [self.lower, self.upper]
        if self._per_row:
            is_seen = ~np.isnan(values).all(axis=1) | (not outcome.may_be_missing)
            seen, places = rows[is_seen], np.cumsum(is_seen) - 1
            if not len(seen):
                return
            ends = self._per_row(*model.row_columns(seen))
            ends = [np.broadcast_to(end, (len(seen), *outcome.shape)) for end in ends]
        lower, upper = (end.reshape(len(end), -1) for end in ends)
        row, element = _first_impossible(
            places, values, *self.closed(lower, upper), self.is_discrete, outcome.may_be_missing
        )
        if row < len(rows):
            where, number = (places[row], element), values[row, element]
            is_filler = outcome.may_be_missing and number == 0
            raise DataError(
                f"The {outcome.name} {number:.15g} is impossible for arm "
                f"{model.arms.labels[rows.arm[row]]!r}: this {self.family} likelihood needs "
                f"{self._describe(lower[where], upper[where])}."
                f"{' Leave it empty where it was not seen.' if is_filler else ''}",
                row=row,
            )
        if isinstance(outcome.rv.owner.op, pm.Dirichlet):
            self._check_shares(values.reshape(len(rows), *outcome.shape))

    def _check_shares(self, shares: np.ndarray) -> None:
        """PyMC's density takes any numbers between 0 and 1."""
        totals = shares.sum(axis=-1, keepdims=True)
        if (is_off := np.abs(totals - 1) > _SHARE_ROUNDING * shares.shape[-1]).any():
            raise DataError(
                f"The shares in {self._outcome.name!r} add up to {totals[is_off][0]:.6g}, but a "
                "Dirichlet likelihood needs 1. Divide them by their sum.",
                row=int(np.argwhere(is_off)[0, 0]),
            )

    def contains(self, other: "OutcomeSupport", positions: np.ndarray) -> bool:
        """Whether every reward of ``other``, with its arms at ``positions``, is possible here."""
        if self._per_row or self.is_discrete > other.is_discrete:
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
    places: np.ndarray,
    values: np.ndarray,
    least: np.ndarray,
    most: np.ndarray,
    is_discrete: bool,
    may_be_missing: bool,
) -> tuple[int, int]:
    """A row and an element of ``values``. Each row has its place among the rows of limits."""
    for i in range(len(places)):
        for j in range(values.shape[1]):
            value = values[i, j]
            if may_be_missing and np.isnan(value):
                continue
            if not least[places[i], j] <= value <= most[places[i], j] or (
                is_discrete and np.floor(value) != value
            ):
                return i, j
    return len(places), 0
