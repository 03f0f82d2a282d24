"""The variables that are drawn each round, and the checks of what users pass for them.

PyMC itself would quietly read a Bernoulli's 0.7 as 0.
"""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph import Variable, ancestors

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError, refuse_rows
from bayesbandit.graph.nodes import all_ops, core_op, depends_on, static_shape
from bayesbandit.graph.program import compile_batched
from bayesbandit.model.distributions.families import (
    excludes_ends,
    family_name,
    is_discrete,
    support_of,
)
from bayesbandit.schema.fields import Field, Fields
from bayesbandit.schema.labels import listing
from bayesbandit.schema.rows import Rows

if TYPE_CHECKING:
    from bayesbandit.model.likelihood import Likelihood
    from bayesbandit.model.reading.model_graph import ModelGraph

LARGEST_REWARD = 1e150
"""Beyond this a square overflows."""
_SHARE_ROUNDING = 0.005  # Shares are often logged in whole percent.
_MOST_REMEMBERED = 1000
# With these, a row may be impossible under some parameters and not under others.
_THRESHOLDS = (ps.LogicalComparison, ps.Clip, ps.Maximum, ps.Minimum, ps.Floor, ps.Ceil)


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


class Outcomes(Fields):
    """What a round yields. In a flat row, NaN marks what was not seen.

    Attributes
    ----------
    is_scalar : bool
        Whether there is just one, and it is one number.
    needs : dict
        For each outcome, the names of those that it depends on.
    """

    def __init__(self, model: "ModelGraph", likelihood: "Likelihood") -> None:
        super().__init__(model.outcome_fields)
        self.is_scalar = model.has_scalar_outcome
        self.needs = {o.name: [other.name for other in o.needs] for o in model.outcomes}
        self.supports = {o.name: o.support for o in model.outcomes}
        self.depends_on_parameters = any(s.depends_on_parameters for s in self.supports.values())
        self._model, self._likelihood, self._first = model, likelihood, model.support
        self._tied = [o for o in model.outcomes_in_order if _can_be_impossible(model, o)]
        self._is_number = self.is_scalar and self[self.names[0]].levels is None
        self._are_apart = not any([*self.layout.shapes.values(), *self.needs.values()])
        self._passed: set[tuple[int, bytes, bytes]] = set()

    def one(self, arm: int, given: Any, context: np.ndarray) -> float | np.ndarray:
        """One round's outcomes, checked: a flat row, or in the usual case just its one float."""
        is_plain = self._is_number and (type(given) is float or type(given) is int)
        if is_plain and self._first.surely_holds(arm, given):
            return float(given)
        if self._is_number and isinstance(given, np.generic):
            return self.one(arm, self._first.as_number(given), context)
        flat, _ = self.flattened(given)
        pairs = zip(self.supports.values(), flat.tolist(), strict=False)
        is_settled = self._are_apart and all(own.surely_holds(arm, x) for own, x in pairs)
        # Rounds in which nothing happened come again and again, and need only one check.
        if not is_settled and (key := (arm, flat.tobytes(), context.tobytes())) not in self._passed:
            try:
                self.check(Rows(np.array([arm]), flat[None], context, np.ones(1)))
            except DataError as error:
                raise DataError(error.problem) from None
            if len(self._passed) >= _MOST_REMEMBERED:
                self._passed.clear()
            self._passed.add(key)
        return flat

    def flattened(self, given: Any) -> tuple[np.ndarray, list[int]]:
        """One round's outcomes, not yet checked, and the places of those that were given."""
        flat, places = np.full(self.layout.size, np.nan), []
        for name, value in self._by_name(given).items():
            field, where = self[name], self.layout.slices[name]
            if field.shape:
                values, own = self._elements(field, value)
                flat[where][own] = values
                places += (where.start + own).tolist()
            else:
                flat[where.start] = self._number(field, value)
                places.append(where.start)
        return flat, places

    def check(self, rows: Rows) -> None:
        """Refuse a row of a table whose outcomes the model cannot take."""
        if not self.is_scalar and (is_missing := np.isnan(rows.outcomes)).any():
            self._check_gaps(is_missing)
        for outcome in self._model.outcomes_in_order:
            outcome.support.check(rows)
        if self._tied:
            self._refuse_impossible(rows)

    def contains(self, other: "Outcomes", positions: np.ndarray) -> bool:
        """Whether every round of ``other``, with its arms at ``positions``, is possible here."""
        return not self._tied and all(
            other.layout.shapes.get(name) == self.layout.shapes[name]
            and support.contains(other.supports[name], positions)
            for name, support in self.supports.items()
        )

    def refuse_unknown(self, names: Iterable[Any]) -> None:
        if unknown := [name for name in names if name not in self.supports]:
            raise DataError(f"Unknown outcome {listing(unknown)}. They are {listing(self.names)}.")

    def _check_gaps(self, is_missing: np.ndarray) -> None:
        refuse_rows(
            is_missing.all(axis=1), f"There is no outcome. Give one of {listing(self.names)}."
        )
        gaps = {name: is_missing[:, where] for name, where in self.layout.slices.items()}
        for outcome in self._model.outcomes_in_order:
            name, is_seen = outcome.name, ~gaps[outcome.name].all(axis=1)
            if outcome.is_joint:
                refuse_rows(
                    is_seen & gaps[name].any(axis=1),
                    f"Part of {name!r} is missing, but this {outcome.support.family} likelihood "
                    "needs all of it. Give all or none, or make each element an outcome.",
                )
            for needed in self.needs[name]:
                refuse_rows(
                    is_seen & gaps[needed].any(axis=1),
                    f"{name!r} depends on {needed!r}, which is missing. Give both, or leave "
                    f"{name!r} out.",
                )

    def _refuse_impossible(self, rows: Rows) -> None:
        """Refuse what no parameters could explain, though each number lies within its own limits.

        Such are a purchase without a visit, and counts that do not add up to their total. Where
        the likelihood is smooth, it is zero under a few parameters only if it is under all. A draw
        of a vague prior may have underflowed, so its centre is tried too.
        """
        probes = self._model.probes
        [logps] = self._likelihood.pointwise(probes.parameters[:1], rows)
        if logps.min(initial=0.0) > -inf:
            return  # The usual case, which a live round waits for.
        points = np.vstack([probes.parameters, probes.centres])
        suspects = np.flatnonzero(~(logps > -inf))
        parts = self._likelihood.by_outcome(points, rows[suspects])
        for outcome in self._tied:
            if bad := suspects[~(parts[outcome.name] > -inf).any(axis=0)].tolist():
                raise DataError(_explanation(self._model, outcome, rows[bad[0]]), row=bad[0])

    def _by_name(self, given: Any) -> Mapping[str, Any]:
        if isinstance(given, pd.Series) and len(self) > 1:
            given = given.to_dict()
        # A dict may also hold the elements of a lone vector, by their labels.
        is_by_name = isinstance(given, Mapping) and (
            len(self) > 1 or self.is_scalar or self.names[0] in given
        )
        if is_by_name:
            self.refuse_unknown(given)
        elif len(self) > 1:
            example = ", ".join(f"{name!r}: ..." for name in self.names)
            raise DataError(
                f"The model has several outcomes, so give a dict like {{{example}}}, "
                f"not {given!r:.80}."
            )
        return given if is_by_name else {self.names[0]: given}

    def _number(self, field: Field, value: Any) -> float:
        if not self.is_scalar and (value is None or value is pd.NA):
            return np.nan
        if field.levels:
            return field.levels.position(value)
        return self.supports[field.name].as_number(value)

    def _elements(self, field: Field, value: Any) -> tuple[list[float], np.ndarray]:
        """Of an array, with their places. One that is labelled may leave some out."""
        value = pd.Series(value, dtype=object) if isinstance(value, Mapping) else value
        value, places = field.unlabelled(value, is_partial=True)
        cells = np.ma.filled(np.ma.array(value, dtype=object), np.nan)
        if not cells.shape and pd.isna(cells):
            cells = np.full(places.shape, np.nan)
        if cells.shape != places.shape:
            raise DataError(f"The {field} must have shape {field.shape}, not {cells.shape}.")
        return [self._number(field, cell) for cell in cells.flat], places.ravel()


def _can_be_impossible(model: "ModelGraph", outcome: Outcome) -> bool:
    """Whether its rows are tried here. Others need no such check, or are left to the sampler."""
    rv = outcome.rv
    if not (outcome.needs or outcome.is_joint) or outcome.support.depends_on_parameters:
        return False
    arguments = [v for v in rv.owner.inputs if isinstance(v, pt.TensorVariable)]
    known = [*model.latents, *(other.rv for other in outcome.needs)]
    steps = [v for v in ancestors(arguments, known) if isinstance(core_op(v), _THRESHOLDS)]
    return not (
        depends_on(model.plain(steps), model.parameters)
        or depends_on([rv], filter(is_discrete, model.latents))
        or any(isinstance(op, CustomDistRV | CustomSymbolicDistRV) for op in all_ops([rv]))
    )


def _explanation(model: "ModelGraph", outcome: Outcome, row: Rows) -> str:
    shown = {
        name: np.array2string(v, separator=", ", formatter={"float": "{:.15g}".format})
        for name, v in model.outcome_layout.named(row.outcomes).items()
    }
    given = " and ".join(f"{o.name} is {shown[o.name]}" for o in outcome.needs)
    remedy = "Correct the row, or leave out what was not seen."
    if isinstance(outcome.rv.owner.op, pm.Multinomial | pm.DirichletMultinomial):
        remedy = "Its counts must add up to n. If n varies, make it a context or an outcome."
    return (
        f"The {outcome.name} {shown[outcome.name]} is impossible for arm "
        f"{model.arms.labels[row.arm]!r}{given and f' when {given}'}, under this "
        f"{outcome.support.family} likelihood. {remedy}"
    )
