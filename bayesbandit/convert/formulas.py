"""From a Bambi model to an ordinary one with a ``pm.Data`` for each column.

Bambi's own PyMC model has its design matrices as constants. Its priors, links and likelihood are
kept as they are, and each linear predictor is written again in terms of the columns.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from math import factorial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import view_op
from pytensor.graph import Variable
from scipy.interpolate import BSpline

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
_COMPARISONS = {operator.eq: pt.eq, operator.ne: pt.neq}
_NUMPY_NAMES = {"absolute": "abs", "fabs": "abs"}


def with_data(spec: Any, arm: str, has_worth: bool) -> tuple[pm.Model, Origin, dict[str, str]]:
    """The ordinary model, with the arm in ``{arm}_index``, and Bambi's name for each variable.

    ``spec`` is a ``bambi.Model``, and ``has_worth`` says that a value was given for it.
    """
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
    for name in spec.conditional_parameters:
        intercepts |= _rewrite_predictor(spec, name, copy, columns)
    rv, outcome = _response(response, observed, copy, columns)

    contexts = [name for name in columns.data if name != arm]
    coords = {f"{name}_level": columns.labels[name] for name in columns.codes}
    assembly = Assembly(original, coords, [*contexts, outcome])
    for name, data in columns.data.items():
        own = f"{arm}_index" if name == arm else name
        assembly.add_data(own, data, assembly.dims(own, data, [_ROWS]))
    for name, table in columns.codes.items():
        assembly.add_data(f"{name}_code", table, (f"{name}_level",))
    # Bambi adds these first, in the order of a set, which would make a seed's draws differ by run.
    auxiliary = sorted(own.alias or own.name for own in spec.marginal_parameters.values())
    order = dict.fromkeys(map(original.named_vars.get, [*auxiliary, *original.named_vars]))
    kept = [variable for variable in order if variable not in (None, observed)]
    for variable in kept:
        if variable in intercepts:
            dims = original.named_vars_to_dims.get(variable.name)
            assembly.add_like(variable, copy(variable), name=f"{variable.name}_centered")
            assembly.add_deterministic(variable.name, view_op(intercepts[variable]), dims)
        else:
            assembly.add_like(variable, copy(variable))
    dims = assembly.dims(outcome, rv, original.named_vars_to_dims[observed.name])
    assembly.add_random(outcome, rv, dims, observed=evaluated(original.rvs_to_values[observed]))
    if response.term.kind == "numeric" and not (response.is_censored or response.is_truncated):
        refuse_fractions(outcome, observed, response.data)

    levels = _levels(outcome, response, columns.frame, rv, has_worth)
    names = {copy(variable).name: variable.name for variable in kept}
    renamed = {copy(v).name: v.name for v in kept if copy(v).name != v.name and v not in intercepts}
    origin = Origin(columns=frozenset(spec.data.columns), levels=levels, renamed=renamed)
    return assembly.model, origin, names | {outcome: observed.name}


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


def _refuse_unscaled(spec: Any, columns: "_Columns") -> None:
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


def _columns(spec: Any, arm: str) -> "_Columns":
    designs = [parameter.design.data for parameter in spec.conditional_parameters.values()]
    frame = pd.concat([design.reset_index(drop=True) for design in designs], axis=1)
    frame = frame.loc[:, ~frame.columns.duplicated()]
    components = _components(spec)
    used = set().union(*(_names_in(component, frame) for component in components))
    categorical = {arm}.union(*(_names_in(c, frame) for c in components if _has_levels(c)))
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
    return _Columns(frame, labels)


def _components(spec: Any) -> list[Any]:
    """The parts of every term, with those that say which group a row is in."""
    terms = [t.term for own in spec.conditional_parameters.values() for t in own.terms.values()]
    sides = [side for t in terms for side in ([t.expr, t.factor] if hasattr(t, "factor") else [t])]
    return [component for side in sides for component in getattr(side, "components", ())]


def _has_levels(component: Any) -> bool:
    """Whether it takes a column's own values as levels, even if they are numbers."""
    if call := getattr(component, "call", None):
        return call.callee in _ENCODINGS and hasattr(call.args[0], "name")
    return component.kind == "categoric"


def _labels(column: pd.Series) -> list[Hashable]:
    """As Bambi has them: an ordered column keeps levels that have no rows."""
    if getattr(column.dtype, "ordered", False):
        return list(column.cat.categories)
    return sorted(column.drop_duplicates().tolist())


def _rewrite_predictor(
    spec: Any, name: str, copy: Copier, columns: "_Columns"
) -> dict[Variable, Variable]:
    """Have ``copy`` put one linear predictor in terms of the columns, if it uses any.

    Returns, for an intercept that belongs to centred predictors, the one that Bambi reports.
    """
    parameter, uncentred = spec.conditional_parameters[name], {}
    # A categorical response has a coefficient for each of its levels.
    level_ndim = len(spec.response_term.coords)
    rvs = {
        term: copy.source.named_vars.get(term.alias or term.name)
        for term in parameter.terms.values()
    }
    intercept = rvs.get(parameter.intercept_term)
    offsets = [columns.term(term.term)[:, 0] for term in parameter.offset_terms.values()]
    parts = [pt.shape_padright(offset, level_ndim) for offset in offsets]
    if common := parameter.common_terms.values():
        design = pt.concatenate([columns.term(term.term) for term in common], axis=1)
        slopes = pt.concatenate([pt.atleast_Nd(copy(rvs[t]), n=level_ndim + 1) for t in common])
        if intercept is not None and spec.center_predictors:
            means = np.column_stack([term.data for term in common]).mean(0)
            uncentred[intercept] = copy(intercept) - pt.dot(means, slopes)
            design -= means
        parts.append(pt.dot(design, slopes))
    for term in parameter.group_specific_terms.values():
        effects = copy(rvs[term])[columns.group(term.term.factor)]
        if term.kind != "intercept":
            design = pt.shape_padright(columns.term(term.term.expr), level_ndim)
            is_several = effects.ndim == design.ndim
            effects = (effects * design).sum(axis=1) if is_several else effects * design[:, 0]
        parts.append(effects)
    if parts:
        constant = [] if intercept is None else [copy(intercept)]
        copy.copies[spec.backend.components[name].output] = pt.add(*constant, *parts)
    return uncentred


def _response(
    response: Any, rv: Variable, copy: Copier, columns: "_Columns"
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
            if limit and _names_in(limit, columns.frame):
                inputs[place] = columns.expression(limit, component.env)
        return with_size(rv, inputs, copy.shape(rv)), str(limits["x"])
    trials = None
    if rv.ndim == 2:
        name = call.callee if call else name
        columns.data["total"] = trials = data_like(response.data.sum(axis=1).astype("int64"))
    elif component.kind == "proportion":
        name, given = str(call.args[0]), str(call.args[1])
        trials = columns.numbers(given, "int64") if given in columns.frame else None
    if trials is not None:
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


class _Columns:
    """Makes a ``pm.Data`` of each column that is used, and graphs with a leading axis of rows.

    Parameters
    ----------
    labels : dict
        The levels of each categorical column. Its ``pm.Data`` holds their positions.

    Attributes
    ----------
    codes : dict
        For each of those, a table from position to position. Its dim carries the labels.
    """

    def __init__(self, frame: pd.DataFrame, labels: Mapping[str, Sequence[Hashable]]) -> None:
        self.frame, self.labels = frame, labels
        self.data: dict[str, Variable] = {}
        self.codes: dict[str, Variable] = {}

    def term(self, term: Any) -> Variable:
        """Shaped (row, column), as in the design matrix."""
        parts = [self.component(component) for component in term.components]
        return reduce(
            lambda left, right: pt.join_dims(left[:, :, None] * right[:, None, :], 1, 2),
            [part if part.ndim == 2 else part[:, None] for part in parts],
        )

    def group(self, factor: Any) -> Variable:
        """Each row's position among the combinations of a factor's levels."""
        index = None
        for component in factor.components:
            if not self._is_categorical(component):
                raise _opaque(component.name)
            own = self._looked_up(
                component, lambda grid, c=component: c.eval_new_data(grid).argmax(1)
            )
            index = own if index is None else index * len(component.levels) + own
        return index

    def component(self, component: Any) -> Variable:
        if self._is_categorical(component):
            return self._looked_up(
                component, lambda grid: np.asarray(component.eval_new_data(grid), float)
            )
        if component.kind == "offset":
            [lazy] = _arguments(component.call)
            return pt.atleast_1d(pt.cast(self.expression(lazy, component.env), "float64"))
        if component.kind == "categoric" or not _names_in(component, self.frame):
            raise _opaque(component.name)
        if not hasattr(component, "call"):
            return self.numbers(component.name)
        return self.expression(component.call, component.env).astype("float64")

    def expression(self, lazy: Any, env: Any) -> Any:
        """Of one of the lazy objects that the formula was parsed into."""
        from formulae.terms.call_resolver import LazyOperator, LazyVariable

        if not _names_in(lazy, self.frame):
            return lazy.eval(self.frame, env)
        if self._is_categorical(lazy):
            with suppress(TypeError, ValueError):
                return self._looked_up(lazy, lambda grid: np.asarray(lazy.eval(grid, env), float))
            raise _opaque(lazy)
        if isinstance(lazy, LazyVariable):
            return self.numbers(lazy.name)
        arguments = [self.expression(argument, env) for argument in lazy.args]
        if isinstance(lazy, LazyOperator):
            return _COMPARISONS.get(lazy.op, lazy.op)(*arguments)
        options = {name: self.expression(given, env) for name, given in lazy.kwargs.items()}
        return _called(lazy, env, arguments, options)

    def numbers(self, name: str, dtype: str = "float64") -> Variable:
        if name not in self.data:
            self.data[name] = data_like(self.frame[name].to_numpy(dtype))
        return self.data[name]

    def positions(self, name: str) -> Variable:
        if name not in self.data:
            labels = pd.Index(self.labels[name], dtype=object)
            self.data[name] = data_like(labels.get_indexer(self.frame[name].astype(object)))
            self.codes[name] = data_like(np.arange(len(labels)))
        return self.codes[name][self.data[name]]

    def _is_categorical(self, part: Any) -> bool:
        """Whether it uses some columns, and only those with levels."""
        return set() < _names_in(part, self.frame) <= self.labels.keys()

    def _looked_up(self, part: Any, evaluate: Callable[..., np.ndarray]) -> Variable:
        """From a table of its value at every combination of its columns' levels."""
        names = sorted(_names_in(part, self.frame))
        levels = [self.labels[name] for name in names]
        grid = pd.MultiIndex.from_product(levels, names=names).to_frame(index=False)
        table = evaluate(grid.astype(self.frame.dtypes[names].to_dict()))
        table = table.reshape(*map(len, levels), *table.shape[1:])
        return pt.constant(table)[tuple(map(self.positions, names))]


def _names_in(part: Any, frame: pd.DataFrame) -> set[str]:
    """The columns that a term's component, or a lazy part of one, uses."""
    part = getattr(part, "call", part)
    own = {part.name} if getattr(part, "name", None) in frame else set()
    return own.union(*(_names_in(argument, frame) for argument in _arguments(part)))


def _arguments(lazy: Any) -> list[Any]:
    return [*getattr(lazy, "args", ()), *getattr(lazy, "kwargs", {}).values()]


def _called(lazy: Any, env: Any, arguments: list[Any], options: dict[str, Any]) -> Variable:
    from formulae import transforms
    from formulae.terms.call_resolver import get_function_from_module

    x = arguments[0] if arguments else options.get("x")
    match function := lazy.stateful_transform or get_function_from_module(lazy.callee, env):
        case transforms.Polynomial():
            return _polynomials(x, function)
        case transforms.BSpline():
            return _splines(x, vars(function))
    name = getattr(function, "__name__", "")
    if getattr(np, name, None) is function:
        function = getattr(pt, _NUMPY_NAMES.get(name, name), None)
    # Plain arithmetic, such as scale() or a user's function, takes a graph as it takes a column.
    with suppress(Exception):
        if isinstance(result := function(*arguments, **options), pt.TensorVariable):
            return result
    raise _opaque(lazy)


def _polynomials(x: Variable, state: Any) -> Variable:
    """By the three-term recurrence, with the coefficients that made them orthogonal on the data."""
    if state.raw:
        return pt.stack([x**k for k in range(1, state.degree + 1)], axis=1)
    norms, terms = state.norms2, [1.0, x - state.alpha[0]]
    for k in range(1, state.degree):
        terms.append((x - state.alpha[k]) * terms[k] - norms[k] / norms[k - 1] * terms[k - 1])
    return pt.stack([terms[k] / np.sqrt(norms[k]) for k in range(1, len(terms))], axis=1)


def _splines(x: Variable, state: Mapping[str, Any]) -> Variable:
    """Each basis function is a polynomial on each piece, and the outer pieces go on for ever."""
    knots, degree = state["_knots"], state["_degree"]
    starts = np.unique(knots)[:-1]
    basis = BSpline(
        knots, np.eye(len(knots) - degree - 1)[:, int(not state["_intercept"]) :], degree
    )
    piece = (x[:, None] >= starts[1:]).sum(axis=1)
    along = (x - pt.constant(starts)[piece])[:, None]
    taylor = [pt.constant(basis(starts, k) / factorial(k))[piece] for k in range(degree, -1, -1)]
    return reduce(lambda total, coefficient: total * along + coefficient, taylor)


def _opaque(term: object) -> ModelError:
    return ModelError(
        f"The term {str(term)!r} cannot be worked out for a new row alone. Add it to the data as "
        "a column, and use that in the formula."
    )
