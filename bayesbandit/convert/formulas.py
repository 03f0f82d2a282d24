"""From a Bambi model to an ordinary one with a ``pm.Data`` for each column.

Bambi's own PyMC model has its design matrices as constants. Its priors, links and likelihood are
kept as they are, and each linear predictor is written again in terms of the columns.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import view_op
from pytensor.graph import Variable

from bayesbandit.convert.columns import FormulaColumns, columns_in
from bayesbandit.convert.ordinary import check_is_choice
from bayesbandit.convert.worth import trials_of
from bayesbandit.errors import DataError, ModelError
from bayesbandit.model.distributions.custom import censored_by_status
from bayesbandit.model.distributions.families import family_name, is_discrete
from bayesbandit.model.reading.copying import Assembly, Copier, data_like, evaluated, with_size
from bayesbandit.model.reading.fields import Origin
from bayesbandit.schema.labels import Labels, listing

_ROWS = "__obs__"
_SIDES = {"none": 0, "left": -1, "right": 1}
_ENCODINGS = ("C", "S", "T")


class Rewritten(NamedTuple):
    """``arm`` names the arm's ``pm.Data``, and ``names`` leads from ``model`` to ``original``."""

    model: pm.Model
    arm: str
    origin: Origin
    original: pm.Model
    names: dict[str, str]


def with_data(spec: Any, arm: str, has_worth: bool) -> Rewritten:
    """``spec`` is a ``bambi.Model``, and ``has_worth`` says that a value was given for it."""
    if any(parameter.hsgp_terms for parameter in spec.conditional_parameters.values()):
        raise ModelError(
            "Bambi 0.21 cannot build hsgp() under PyMC 6.5. Use a spline, as in bs(x, df=5), or "
            "write the model with pm.gp.HSGP and give it to from_pymc."
        )
    if not spec.built:
        spec.build()
    original, response = spec.backend.model, spec.response_term
    [observed] = original.observed_RVs
    if flat := [
        rv.name for rv in original.free_RVs if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat)
    ]:
        raise ModelError(
            f"The prior of {listing(flat)} is flat, so there is nothing to draw the first choice "
            "from. Leave auto_scale=True, or give it a proper one in priors=."
        )
    copy, columns = Copier(original), _columns(spec, arm)
    _refuse_unscaled(spec, columns)
    intercepts: dict[Variable, Variable] = {}
    for name, parameter in spec.conditional_parameters.items():
        predictor = _Predictor(spec, parameter, copy, columns)
        if predictor.graph is not None:
            copy.copies[spec.backend.components[name].output] = predictor.graph
        intercepts |= predictor.uncentred
    rv, outcome = _response(response, observed, copy, columns)

    contexts = [name for name in columns.data if name != arm]
    coords = {f"{name}_level": columns.labels[name] for name in columns.codes}
    assembly = Assembly(original, coords, [*contexts, outcome])
    names = {outcome: observed.name}
    for name, data in columns.data.items():
        own = f"{arm}_index" if name == arm else name
        assembly.add_data(own, data, assembly.dims(own, data, [_ROWS]))
    for name, table in columns.codes.items():
        assembly.add_data(f"{name}_code", table, (f"{name}_level",))
    renamed = {}
    for variable in original.named_vars.values():
        if variable in intercepts:
            dims = original.named_vars_to_dims.get(variable.name)
            centred = f"{variable.name}_centered"
            assembly.add_like(variable, copy(variable), name=centred)
            assembly.add_deterministic(variable.name, view_op(intercepts[variable]), dims)
        elif variable is not observed:
            assembly.add_like(variable, copy(variable))
            renamed[copy(variable).name] = variable.name
        if variable is not observed:
            names[copy(variable).name] = variable.name
    dims = assembly.dims(outcome, rv, original.named_vars_to_dims[observed.name])
    assembly.add_random(outcome, rv, dims, observed=evaluated(original.rvs_to_values[observed]))
    if response.term.kind == "numeric" and not (response.is_censored or response.is_truncated):
        refuse_fractions(outcome, observed, response.data)

    levels = _levels(outcome, response, columns.frame, rv, has_worth)
    renamed = {own: theirs for own, theirs in renamed.items() if own != theirs}
    origin = Origin(columns=frozenset(spec.data.columns), levels=levels, renamed=renamed)
    return Rewritten(assembly.model, f"{arm}_index", origin, original, names)


def propensities(spec: Any) -> pd.Series | None:
    """Those of the rows that Bambi kept, if the data have a column of them, as a log may."""
    used = [name for own in spec.conditional_parameters.values() for name in own.design.data]
    return spec.data.dropna(subset=used).reset_index(drop=True).get("propensity")


def refuse_fractions(name: str, rv: Variable, given: np.ndarray) -> None:
    """PyMC cuts what a discrete variable observes to whole numbers, and says nothing."""
    if is_discrete(rv) and len(places := np.argwhere(given % 1 > 0)):
        raise DataError(
            f"The {name} {given[tuple(places[0])]:.15g} is impossible: this {family_name(rv)} "
            "likelihood needs a whole number. Correct it, or use a family for measurements.",
            int(places[0, 0]),
        )


def _refuse_unscaled(spec: Any, columns: FormulaColumns) -> None:
    """Bambi divides a prior's scale by its predictor's spread, which a level with no rows lacks."""
    terms = [t for own in spec.conditional_parameters.values() for t in own.common_terms.values()]
    scales = [term.prior.args.get("sigma") for term in terms]
    if any(isinstance(own, np.ndarray) and not np.isfinite(own).all() for own in scales):
        for name, labels in columns.labels.items():
            if empty := [label for label in labels if label not in set(columns.frame[name])]:
                raise ModelError(
                    f"The level {listing(empty)} of {name!r} has no rows, so Bambi cannot scale a "
                    "prior to it. Give that term and the Intercept priors in priors=, or remove "
                    "the level."
                )


def _columns(spec: Any, arm: str) -> FormulaColumns:
    designs = [parameter.design.data for parameter in spec.conditional_parameters.values()]
    frame = pd.concat([design.reset_index(drop=True) for design in designs], axis=1)
    frame = frame.loc[:, ~frame.columns.duplicated()]
    used, categorical = set(), {arm}
    for component, is_factor in _components(spec):
        used |= (names := columns_in(component, frame.columns))
        call = getattr(component, "call", None)
        is_encoded = call and call.callee in _ENCODINGS and hasattr(call.args[0], "name")
        categorical |= names if is_encoded or (is_factor and call is None) else set()
    if arm not in used:
        raise ModelError(
            f"arm is {arm!r}, but must be one of the formula's predictors: {listing(sorted(used))}."
        )
    labels = {
        str(name): _labels(column)
        for name, column in frame.items()
        if name in categorical or column.dtype.kind not in "iuf"
    }
    if frame[arm].dtype.kind in "iuf":
        check_is_choice(arm, len(labels[arm]), len(frame))
    if spec.response_term.is_censored:
        status = str(spec.response_term.term.components[0].call.args[-1])
        labels |= {status: list(_SIDES)} if status in frame and status not in used else {}
    return FormulaColumns(frame, labels)


def _components(spec: Any) -> Iterator[tuple[Any, bool]]:
    """The parts of every term, each with whether it says which group a row is in."""
    for parameter in spec.conditional_parameters.values():
        for term in (own.term for own in parameter.terms.values()):
            for part in [term.expr, term.factor] if hasattr(term, "factor") else [term]:
                for component in getattr(part, "components", ()):
                    yield component, part is getattr(term, "factor", None)


def _labels(column: pd.Series) -> list[Hashable]:
    """As Bambi has them: an ordered column keeps levels that have no rows."""
    if getattr(column.dtype, "ordered", False):
        return list(column.cat.categories)
    return sorted(column.drop_duplicates().tolist())


class _Predictor:
    """One linear predictor. Its ``graph`` is None where it uses no column.

    Attributes
    ----------
    uncentred : dict
        For an intercept that belongs to centred predictors, the one that Bambi reports.
    """

    def __init__(self, spec: Any, parameter: Any, copy: Copier, columns: FormulaColumns) -> None:
        self._copy, self._columns = copy, columns
        # A categorical response has a coefficient for each of its levels.
        self._levels = tuple(len(labels) for labels in spec.response_term.coords.values())
        self.uncentred: dict[Variable, Variable] = {}
        intercept = parameter.intercept_term
        parts = [
            self._by_level(columns.term(t.term)[:, 0]) for t in parameter.offset_terms.values()
        ]
        if common := list(parameter.common_terms.values()):
            parts.append(self._common(common, intercept if spec.center_predictors else None))
        parts += map(self._group_specific, parameter.group_specific_terms.values())
        if parts and intercept:
            parts.insert(0, copy(self._variable(intercept)))
        self.graph = pt.add(*parts) if parts else None

    def _variable(self, term: Any) -> Variable:
        return self._copy.source[term.alias or term.name]

    def _by_level(self, graph: Variable) -> Variable:
        return pt.shape_padright(graph, len(self._levels))

    def _common(self, terms: Sequence[Any], centred: Any) -> Variable:
        design = pt.concatenate([self._columns.term(term.term) for term in terms], axis=1)
        slopes = [self._copy(self._variable(term)) for term in terms]
        slopes = [s if s.ndim > len(self._levels) else s[None] for s in slopes]
        slope = pt.concatenate(slopes)
        if centred:
            means, intercept = (
                np.column_stack([t.data for t in terms]).mean(0),
                self._variable(centred),
            )
            self.uncentred[intercept] = self._copy(intercept) - pt.dot(means, slope)
            design -= means
        return pt.dot(design, slope)

    def _group_specific(self, term: Any) -> Variable:
        effects = self._copy(self._variable(term))[self._columns.group(term.term.factor)]
        if term.kind == "intercept":
            return effects
        design = self._by_level(self._columns.term(term.term.expr))
        return (
            (effects * design).sum(axis=1)
            if effects.ndim == design.ndim
            else effects * design[:, 0]
        )


def _response(
    response: Any, rv: Variable, copy: Copier, columns: FormulaColumns
) -> tuple[Variable, str]:
    """The likelihood with its trials and limits taken from columns, and the outcome's name."""
    [component] = response.term.components
    call: Any = getattr(component, "call", None)
    name = component.name
    if response.is_weighted:
        raise ModelError(
            "A weighted response has no meaning for a new round. If the weights count identical "
            "rows, remove weighted(), and repeat them: data.loc[data.index.repeat(data['weight'])]."
        )
    if response.is_censored:
        if len(call.args) != 2 or str(call.args[1]) not in columns.labels:
            raise ModelError(
                "Write a censored response as censored(value, status), with a column of "
                f"{listing(list(_SIDES))}."
            )
        status = str(call.args[1])
        sides = pt.constant([_SIDES[str(label)] for label in columns.labels[status]])
        uncensored = copy(rv.owner.inputs[0])
        return censored_by_status(uncensored, sides[columns.positions(status)]), str(call.args[0])
    if response.is_truncated or response.is_constrained:
        inputs = [copy(given) for given in rv.owner.inputs]
        limits = dict(zip(["x", "lb", "ub"], call.args, strict=False)) | call.kwargs
        for place, limit in ((-2, limits.get("lb")), (-1, limits.get("ub"))):
            if limit and columns_in(limit, columns.frame.columns):
                inputs[place] = columns.expression(limit, component.env)
        return with_size(rv, inputs, copy.shape(rv)), str(limits["x"])
    if rv.ndim == 2:
        name = call.callee if call else name
        columns.data["total"] = trials = data_like(response.data.sum(axis=1).astype("int64"))
    elif component.kind == "proportion":
        name, given = str(call.args[0]), str(call.args[1])
        if given not in columns.frame:
            return copy(rv), name
        trials = columns.numbers(given, "int64")
    else:
        return copy(rv), name
    copy.copies |= {n: trials.astype(n.dtype) for n in trials_of(rv)}
    return copy(rv), name


def _levels(
    name: str, response: Any, frame: pd.DataFrame, rv: Variable, has_worth: bool
) -> dict[str, Labels]:
    """The labels of a categorical response, in the order of the numbers that stand for them."""
    if rv.ndim == 2 or not response.categorical:
        return {}
    labels = {str(v): v for v in (_labels(frame[name]) if name in frame else response.levels)}
    if isinstance(rv.owner.op, pm.Categorical):
        return {name: Labels(name, [labels[str(level)] for level in response.levels])}
    success = labels.pop(str(response.success))
    others = list(labels.values())
    is_chosen = getattr(response.term.components[0], "reference", None) is not None
    if not (is_chosen or has_worth):
        raise ModelError(
            f"Bambi models the chance that {name!r} is {success!r}, only since that level comes "
            f"first. Name the one that you want in the formula, as in {name}[{str(others[-1])!r}]."
        )
    failure = others[0] if len(others) == 1 else f"not {success}"
    # A 1 can stand for a success only where the user has said what that is.
    return {name: Labels(name, [failure, success], dict.fromkeys(others, 0), is_chosen)}
