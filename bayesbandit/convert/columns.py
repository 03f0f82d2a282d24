"""A formula's terms as graphs of its columns, so that a plain row can be given as a context."""

import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from math import factorial
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy.interpolate import BSpline

from bayesbandit.errors import ModelError
from bayesbandit.model.reading.copying import data_like

_COMPARISONS = {operator.eq: pt.eq, operator.ne: pt.neq}
_NUMPY_NAMES = {"absolute": "abs", "fabs": "abs"}


class FormulaColumns:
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
            if not (names := self._names(component)) <= self.labels.keys():
                raise _opaque(component.name)
            own = self._lookup(names, component.eval_new_data(self._grid(names)).argmax(axis=1))
            index = own if index is None else index * len(component.levels) + own
        return index

    def component(self, component: Any) -> Variable:
        names = self._names(component)
        if names and names <= self.labels.keys():
            table = np.asarray(component.eval_new_data(self._grid(names)), dtype=float)
            return self._lookup(names, table)
        if component.kind == "categoric":
            raise _opaque(component.name)
        if not hasattr(component, "call"):
            return self.numbers(component.name)
        if not names and component.kind != "offset":
            raise _opaque(component.name)
        graph = pt.as_tensor(self.expression(component.call, component.env))
        return pt.atleast_1d(graph.astype("float64"))

    def expression(self, lazy: Any, env: Any) -> Any:
        """Of one of the lazy objects that the formula was parsed into."""
        from formulae.terms.call_resolver import LazyOperator, LazyVariable

        names = self._names(lazy)
        if not names and getattr(lazy, "callee", None) != "offset":
            return lazy.eval(self.frame, env)
        if names and names <= self.labels.keys():
            with suppress(TypeError, ValueError):
                return self._lookup(names, np.asarray(lazy.eval(self._grid(names), env), float))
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

    def _names(self, part: Any) -> set[str]:
        return columns_in(part, self.frame.columns)

    def _grid(self, names: Collection[str]) -> pd.DataFrame:
        """Every combination of these columns' levels."""
        order = sorted(names)
        grid = pd.MultiIndex.from_product([self.labels[name] for name in order], names=order)
        return grid.to_frame(index=False).astype(self.frame.dtypes[order].to_dict())

    def _lookup(self, names: Collection[str], table: np.ndarray) -> Variable:
        order = sorted(names)
        table = table.reshape(*(len(self.labels[name]) for name in order), *table.shape[1:])
        return pt.constant(table)[tuple(map(self.positions, order))]


def columns_in(part: Any, columns: Collection[str]) -> set[str]:
    """Those that a term's component, or a lazy part of one, uses."""
    part = getattr(part, "call", part)
    inner = [*getattr(part, "args", ()), *getattr(part, "kwargs", {}).values()]
    own = {part.name} if getattr(part, "name", None) in columns else set()
    return own.union(*(columns_in(argument, columns) for argument in inner))


def _called(lazy: Any, env: Any, arguments: list[Any], options: dict[str, Any]) -> Variable:
    from formulae import transforms
    from formulae.terms.call_resolver import get_function_from_module

    function, state = get_function_from_module(lazy.callee, env), lazy.stateful_transform
    x = arguments[0] if arguments else options.get("x")
    if function in (transforms.I, transforms.offset):
        return x
    match state:
        case transforms.Center():
            return x - state.mean
        case transforms.Scale():
            return (x - state.mean) / state.std
        case transforms.Polynomial():
            return _polynomials(x, state)
        case transforms.BSpline():
            return _splines(x, vars(state))
    name = getattr(function, "__name__", "")
    if getattr(np, name, None) is function:
        function = getattr(pt, _NUMPY_NAMES.get(name, name), None)
    # A user's function that is plain arithmetic takes a graph as it takes a column.
    with suppress(Exception):
        if isinstance(result := (state or function)(*arguments, **options), pt.TensorVariable):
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
