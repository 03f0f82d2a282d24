"""Follow the axis of rows down a graph, and rebuild the graph with a row for each arm.

A round is a data set with one row for each arm, all in the same context. So every operation can
stay as it is, provided that it keeps rows apart. Where nothing but the context matters, the axis
has length 1 and broadcasts.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV, SymbolicRandomVariable
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile import SharedVariable, ViewOp, view_op
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, Variable, ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocEmpty, Join, Nonzero
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from bayesbandit.errors import ModelError
from bayesbandit.graph.axes import source_axes
from bayesbandit.graph.nodes import core_op, depends_on, indices_of, static_shape
from bayesbandit.model.reading.copying import Copier, data_like, evaluated, with_size

_EVERYTHING = slice(None)


class RowAxis:
    """Resizes graphs of one model.

    Parameters
    ----------
    arm, arm_rows : Variable, ndarray
        The ``pm.Data`` that gives each row's arm, and what it would hold for each arm in turn.
    outcomes : dict
        The observed variable that a ``pm.Data`` holds the values of.

    Attributes
    ----------
    done, rows : dict
        For each variable and axis that was met, the resized graph, and the rows of the data that
        the original has along that axis, if it has any.
    columns : dict
        For each other ``pm.Data`` that was met along the rows, that of one round, and the axis.
    shared : list
        What was met with no axis of rows, each with the name of a variable that uses it.
    """

    def __init__(
        self,
        copy: Copier,
        arm: Variable,
        arm_rows: np.ndarray,
        outcomes: Mapping[Variable, Variable],
    ) -> None:
        self._copy, self._source, self._arm, self._outcomes = copy, copy.source, arm, outcomes
        self._n_arms, self.n_rows = len(arm_rows), copy.shape(arm)[0]
        self.done = {(arm, 0): pt.constant(arm_rows)}
        self.rows = {(arm, 0): np.arange(self.n_rows)}
        self.columns: dict[Variable, tuple[Variable, int]] = {}
        self.shared: list[tuple[Variable, str]] = []
        self._path: list[tuple[Variable, int]] = []
        self._named = {v for v in self._source.named_vars.values() if v.owner}

    def __call__(self, variable: Variable, axis: int | None) -> Variable:
        """Resized along its axis of rows, or left whole where that is None."""
        if axis is None:
            return self._whole(variable)
        if (key := (variable, axis)) not in self.done:
            self._path.append(key)
            try:
                graph = self._resized(variable, axis)
            finally:
                self._path.pop()
            self.done[key] = view_op(graph) if variable in self._source.deterministics else graph
        # Whatever is being built from it has the same rows, and so must its other parts.
        rows = self.rows.get(key) if self._path else None
        if rows is not None and not np.array_equal(
            self.rows.setdefault(self._path[-1], rows), rows
        ):
            raise self._mixing("pairs each row with another")
        return self.done[key]

    def for_each_arm(self, graph: Variable, axis: int) -> Variable:
        """With the axis at its full length."""
        shape = _with_length(static_shape(graph), axis, self._n_arms)
        return graph if shape == static_shape(graph) else pt.alloc(graph, *shape)

    @property
    def _user(self) -> str:
        """The nearest named variable that is being worked on."""
        named = [v for v, _ in self._path if v in self._named and v not in self._source.free_RVs]
        return named[-1].name if named else ""

    def _resized(self, variable: Variable, axis: int) -> Variable:
        node = variable.owner
        match op := node and node.op:
            case _ if variable in self._source.free_RVs:
                raise self._per_row(variable)
            case _ if variable in self._outcomes:
                return self._outcome(variable, axis)
            case _ if variable in self._source.data_vars:
                return self._column(variable, axis)
            case None:
                return self._constant(variable, axis)
            case PartialObservedRV() if node.inputs[0].ndim == 1:
                return self._selected(node.inputs[0], 0, ~node.inputs[1])
            case RandomVariable() | SymbolicRandomVariable():
                return self._distribution(variable, axis)
            case OpFromGraph():
                return self(inline_ofg_node(node)[variable.index], axis)
            case Subtensor() | AdvancedSubtensor():
                return self._lookup(node, axis)
            case IncSubtensor() | AdvancedIncSubtensor():
                return self._assignment(node, axis)
            case Reshape() | JoinDims() | SplitDims():
                return self._reshaped(variable, axis)
            case Alloc():
                return self._filled(variable, axis, node.inputs[0])
            case AllocEmpty():
                return self._filled(variable, axis, pt.constant(0, dtype=variable.dtype))
            case Elemwise(scalar_op=ps.Second()):
                return self._filled(variable, axis, node.inputs[1])
            case SpecifyShape() | ViewOp() | CheckAndRaise():
                return self(node.inputs[0], axis)
        if (axes := source_axes(node, axis)) is None:
            raise self._mixing(f"uses {op} along the rows")
        inputs = [self(given, axes.get(i)) for i, given in enumerate(node.inputs)]
        if isinstance(op, Join):
            inputs = [self.for_each_arm(graph, axis) for graph in inputs]
        return op.make_node(*inputs).outputs[variable.index]

    def _whole(self, variable: Any) -> Any:
        """A copy of an input that all rows share, or of a slice of such."""
        if isinstance(variable, slice):
            return slice(*map(self._whole, (variable.start, variable.stop, variable.step)))
        if not isinstance(variable, Variable):
            return variable
        self.shared.append((self._copy(variable), self._user))
        return self._copy(variable)

    def _selected(self, variable: Variable, axis: int, index: Any) -> Variable:
        """A choice among rows leaves the graph as it is, and changes only which rows it has."""
        graph = self(variable, axis)
        if (rows := self.rows.get((variable, axis))) is not None:
            self.rows[self._path[-1]] = evaluated(self._copy(pt.constant(rows)[index]))
        return graph

    def _outcome(self, data: Variable, axis: int) -> Variable:
        if (rv := self._outcomes[data]) in dict(self._path) or axis:
            raise ModelError(
                f"The distribution of {rv.name!r} uses its own data, {data.name!r}, so a new round "
                "could not be drawn. Give whatever it needs, such as a limit of censoring, a "
                "pm.Data of its own."
            )
        return self(rv, 0).astype(data.dtype)

    def _column(self, data: Variable, axis: int) -> Variable:
        shape = self._copy.shape(data)
        blank = data_like(np.zeros(shape[:axis] + shape[axis + 1 :], data.dtype))
        context, first_axis = self.columns.setdefault(data, (blank, axis))
        if first_axis != axis or data is self._arm:
            raise self._mixing(f"uses {data.name!r} along two axes")
        if shape[axis] != self.n_rows:
            raise ModelError(
                f"{data.name!r} has {shape[axis]:,} rows, but {self._arm.name!r} has "
                f"{self.n_rows:,}. Give it a value for every row, and pick out those of "
                f"{self._user!r} as in {data.name}[rows]."
            )
        self.rows[data, axis] = np.arange(self.n_rows)
        return pt.expand_dims(context, axis)

    def _constant(self, variable: Variable, axis: int) -> Variable:
        values = evaluated(variable)
        if values.shape[axis] and np.all(values == (first := values.take([0], axis))):
            return pt.constant(first)
        start = np.array2string(values.ravel()[:3], precision=3, separator=", ")[:-1]
        kind = "numbers" if "float" in variable.dtype else "integers"
        raise ModelError(
            f"{self._user!r} uses {values.shape[axis]:,} rows of {kind}, {start}, ...], that are "
            "baked in as a constant, so a new row could not give its own. Wrap them, as in "
            "x = pm.Data('x', x)."
        )

    def _distribution(self, rv: Variable, axis: int) -> Variable:
        node, op = rv.owner, rv.owner.op
        if axis >= (batch_ndim := op.batch_ndim(node)):
            raise self._mixing("is one distribution across all rows")
        if isinstance(op, TruncatedRV):
            cores = [*op.base_rv_op.ndims_params, 0, 0]
            parameters = node.inputs[-len(cores) :]
        elif op.ndims_params is None:
            raise self._mixing(f"is a {type(op).__name__}, whose rows cannot be told apart")
        else:
            cores, parameters = op.ndims_params, op.dist_params(node)
        resized = {
            parameter: self(parameter, _aligned(parameter, axis, batch_ndim + core))
            for parameter, core in zip(parameters, cores, strict=True)
        }
        inputs = [resized[v] if v in resized else self._copy(v) for v in node.inputs]
        size = _with_length(self._copy.shape(rv)[:batch_ndim], axis, self._n_arms)
        return with_size(rv, inputs, size)

    def _filled(self, variable: Variable, axis: int, value: Variable) -> Variable:
        graph = self(value, source := _aligned(value, axis, variable.ndim))
        length = 1 if source is None else static_shape(graph)[source]
        return pt.alloc(graph, *_with_length(self._copy.shape(variable), axis, length))

    def _reshaped(self, variable: Variable, axis: int) -> Variable:
        given = variable.owner.inputs[0]
        before, after = self._copy.shape(given), self._copy.shape(variable)
        for source, length in enumerate(before):
            if length == after[axis] and prod(before[:source]) == prod(after[:axis]):
                graph = self(given, source)
                return graph.reshape(_with_length(after, axis, static_shape(graph)[source]))
        raise self._mixing("reshapes the rows into another axis")

    def _lookup(self, node: Apply, axis: int) -> Variable:
        table, indices = node.inputs[0], indices_of(node)
        source, place = _result_axes(indices)[axis]
        arrays = _arrays_in(indices)
        if source is None and len(arrays) == 1 and self._picks_rows(table, indices, *arrays):
            [source] = arrays
        if source is not None:
            graph = self._selected(table, source, indices[source])
            picked = [self._whole(index) for index in _with_length(indices, source, _EVERYTHING)]
            return pt.moveaxis(graph[tuple(picked)], _result_axes(picked).index((source, 0)), axis)
        picked, own = self._row_indices(table, indices, place)
        graph = self._whole(table) if own is None else self.for_each_arm(self(table, own), own)
        return _plainly_indexed(graph, picked, axis)

    def _assignment(self, node: Apply, axis: int) -> Variable:
        (target, value), indices = node.inputs[:2], indices_of(node, 2)
        axes = _result_axes(indices)
        if _is_everything(indices[axis]):
            picked, result_axis = [self._whole(index) for index in indices], axes.index((axis, 0))
        else:
            picked, own = self._row_indices(target, indices, 0)
            if own != axis:
                raise self._mixing("sets some of the rows, and not others")
            result_axis = axes.index((None, 0))
        part = self.for_each_arm(self(target, axis), axis)[tuple(picked)]
        value = self(value, _aligned(value, result_axis, len(axes)))
        return pt.inc_subtensor(part, value, set_instead_of_inc=node.op.set_instead_of_inc)

    def _row_indices(
        self, table: Variable, indices: list[Any], place: int
    ) -> tuple[list[Any], int | None]:
        """Indices with rows at ``place`` of their broadcast, and any axis that they count off."""
        ndim = max(getattr(index, "ndim", 0) for index in indices)
        picked, own = [], None
        for at, (index, length) in enumerate(zip(indices, self._copy.shape(table), strict=True)):
            axis = _aligned(index, place, ndim) if isinstance(index, pt.TensorVariable) else None
            if axis is not None and length == self.n_rows and _counts(self._copy(index), length):
                shape = _with_length([1] * index.ndim, axis, self._n_arms)
                picked.append(pt.constant(np.arange(self._n_arms).reshape(shape)))
                own = at
            else:
                picked.append(self(index, axis))
        return picked, own

    def _picks_rows(self, table: Variable, indices: list[Any], at: int) -> bool:
        """Whether the index selects among rows, as in ``mu[buyers]``, and is no column itself."""
        index = self._copy(indices[at])
        is_random = depends_on([index], map(self._copy, self._source.free_RVs))
        if index.ndim != 1 or self._copy.shape(table)[at] != self.n_rows or is_random:
            return False
        if index.dtype == "bool" or isinstance(core_op(index), Nonzero):
            return True
        is_column = _has_data(index) and len(evaluated(index)) == self.n_rows
        return not is_column and not depends_on([index], [self._copy(self._arm)])

    def _per_row(self, rv: Variable) -> ModelError:
        if self._copy.shape(rv)[:1] == (self._n_arms,) == (self.n_rows,):
            remedy = f"If it has one for each arm, index it: {rv.name}[{self._arm.name}]."
        elif rv.name.endswith("_unobserved"):
            remedy = "Fill in or drop the missing values of whatever others depend on."
        else:
            remedy = (
                "Integrate it out, as a NegativeBinomial does for a Poisson's noise, a Mixture for "
                "a row's class, and pm.gp.HSGP for a Gaussian process."
            )
        return ModelError(
            f"{self._user!r} takes an element of {rv.name!r} for each row, but parameters are "
            f"drawn only once, so a new row would have none. {remedy}"
        )

    def _mixing(self, what: str) -> ModelError:
        return rows_depend(self._user, what)


def rows_depend(name: str, what: str) -> ModelError:
    return ModelError(
        f"The rows of {name!r} depend on each other: it {what}. Each round must stand alone, so "
        "work out lags, totals and positions beforehand, and pass them as pm.Data."
    )


def _with_length(shape: Sequence[Any], axis: int, length: Any) -> tuple[Any, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _aligned(variable: Variable, axis: int, ndim: int) -> int | None:
    """The variable's axis that broadcasting puts at ``axis`` of ``ndim``, if it has that one."""
    axis -= ndim - variable.ndim
    return None if axis < 0 or variable.type.broadcastable[axis] else axis


def _result_axes(indices: Sequence[Any]) -> list[tuple[int | None, int]]:
    """NumPy's rule: (a, 0) for the slice of axis a, and (None, k) for axis k of the arrays."""
    ndim = max(getattr(index, "ndim", 0) for index in indices)
    taken = [at for at, index in enumerate(indices) if not isinstance(index, slice)]
    axes: list[tuple[int | None, int]] = [(a, 0) for a in range(len(indices)) if a not in taken]
    start = taken[0] if taken and taken[-1] - taken[0] < len(taken) else 0
    axes[start:start] = [(None, k) for k in range(ndim)]
    return axes


def _has_data(graph: Variable) -> bool:
    return any(isinstance(variable, SharedVariable) for variable in ancestors([graph]))


def _counts(index: Variable, length: int) -> bool:
    """Whether it is ``arange(length)``, whatever the data."""
    return not _has_data(index) and np.array_equal(evaluated(index).ravel(), np.arange(length))


def _is_everything(index: Any) -> bool:
    return isinstance(index, slice) and index == _EVERYTHING


def _arrays_in(indices: Sequence[Any]) -> list[int]:
    return [at for at, index in enumerate(indices) if getattr(index, "ndim", 0)]


def _plainly_indexed(table: Variable, indices: list[Any], axis: int) -> Variable:
    """``p[arm, segment]`` as ``p[:, segment]``, which is how conjugacy is recognised."""
    plain = [i.squeeze(0) if getattr(i, "broadcastable", ()) == (True,) else i for i in indices]
    match _arrays_in(plain):
        case []:
            return pt.expand_dims(table[tuple(plain)], axis)
        case [own] if plain[own].ndim == 1 and _counts(plain[own], static_shape(table)[own]):
            plain[own] = _EVERYTHING
            graph = table if all(map(_is_everything, plain)) else table[tuple(plain)]
            return pt.moveaxis(graph, _result_axes(plain).index((own, 0)), axis)
    return table[tuple(indices)]
