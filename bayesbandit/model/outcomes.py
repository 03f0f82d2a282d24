"""Check the outcomes that users pass against what the model can yield."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph import ancestors

from bayesbandit.errors import DataError
from bayesbandit.graph.nodes import all_ops, core_op, depends_on
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.likelihood import Likelihood
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcome
from bayesbandit.schema.fields import Field, Fields
from bayesbandit.schema.labels import listing
from bayesbandit.schema.rows import Rows

_MOST_REMEMBERED = 1000
# With these, a row may be impossible under some parameters and not under others.
_THRESHOLDS = (ps.LogicalComparison, ps.Clip, ps.Maximum, ps.Minimum, ps.Floor, ps.Ceil)


class Outcomes(Fields):
    """What a round yields. In a flat row, NaN marks what was not seen.

    Attributes
    ----------
    is_scalar : bool
        Whether there is just one, and it is one number.
    needs : dict
        For each outcome, the names of those that it depends on.
    """

    def __init__(self, model: ModelGraph, likelihood: Likelihood) -> None:
        super().__init__(model.outcome_fields)
        self.is_scalar = model.has_scalar_outcome
        self.needs = {o.name: [other.name for other in o.needs] for o in model.outcomes}
        self.supports = {o.name: o.support for o in model.outcomes}
        self.depends_on_parameters = any(s.depends_on_parameters for s in self.supports.values())
        self._in_order, self._first = model.outcomes_in_order, model.support
        self._tied = [o for o in self._in_order if _can_be_impossible(model, o)]
        self._refuse_impossible = partial(_refuse_impossible, model, likelihood, self._tied)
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
        if not self.is_scalar and np.isnan(rows.outcomes).any():
            self._check_gaps(np.isnan(rows.outcomes))
        for outcome in self._in_order:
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
        _refuse(is_missing.all(axis=1), f"There is no outcome. Give one of {listing(self.names)}.")
        gaps = {name: is_missing[:, where] for name, where in self.layout.slices.items()}
        for outcome in self._in_order:
            name, is_seen = outcome.name, ~gaps[outcome.name].all(axis=1)
            if outcome.is_joint:
                _refuse(
                    is_seen & gaps[name].any(axis=1),
                    f"Part of {name!r} is missing, but this {outcome.support.family} likelihood "
                    "needs all of it. Give all or none, or make each element an outcome.",
                )
            for needed in self.needs[name]:
                _refuse(
                    is_seen & gaps[needed].any(axis=1),
                    f"{name!r} depends on {needed!r}, which is missing. Give both, or leave "
                    f"{name!r} out.",
                )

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


def _refuse(is_bad: np.ndarray, problem: str) -> None:
    if is_bad.any():
        raise DataError(problem, row=int(is_bad.argmax()))


def _can_be_impossible(model: ModelGraph, outcome: Outcome) -> bool:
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


def _refuse_impossible(
    model: ModelGraph, likelihood: Likelihood, outcomes: list[Outcome], rows: Rows
) -> None:
    """Refuse what no parameters could explain, though each number lies within its own limits.

    Such are a purchase without a visit, and counts that do not add up to their total. Where the
    likelihood is smooth, it is zero under a few parameters only if it is under all. A draw of a
    vague prior may have underflowed, so its centre is tried too.
    """
    if likelihood.pointwise(model.probes.parameters[:1], rows).min(initial=0.0) > -np.inf:
        return  # The usual case, which a live round waits for.
    suspects, is_impossible = np.arange(len(rows)), np.ones((len(outcomes), len(rows)), dtype=bool)
    for point in [*model.probes.parameters, *model.probes.centres]:
        part = rows if len(suspects) == len(rows) else rows[suspects]
        logps = likelihood.by_outcome(point[None], part)
        is_impossible &= ~(np.vstack([logps[outcome.name] for outcome in outcomes]) > -np.inf)
        if not (is_left := is_impossible.any(axis=0)).any():
            return
        suspects, is_impossible = suspects[is_left], is_impossible[:, is_left]
    which, first = np.argwhere(is_impossible)[0]
    row = int(suspects[first])
    raise DataError(_explanation(model, outcomes[which], rows[row]), row=row)


def _explanation(model: ModelGraph, outcome: Outcome, row: Rows) -> str:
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
