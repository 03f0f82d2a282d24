"""Follow the axis of rows down a graph, and rebuild the graph with a row for each arm.

A round is a data set with one row for each arm, all in the same context. So every operation can
stay as it is, provided that it keeps rows apart. Where nothing but the context matters, the axis
has length 1 and broadcasts.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV, SymbolicRandomVariable
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile import SharedVariable, ViewOp, view_op
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, Constant, Variable, ancestors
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
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.reading.copying import Copier, data_like, evaluated, with_size

_EVERYTHING = slice(None)


class Resized(NamedTuple):
    """A graph with a row for each arm, and the rows of the data that the original had, if any."""

    graph: Variable
    rows: np.ndarray | None = None


class ContextData(NamedTuple):
    """The ``pm.Data`` of one round that stands for one with an ``axis`` of rows."""

    data: Variable
    axis: int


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
    columns : dict
        For each ``pm.Data`` that was met along the rows, other than those above.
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
        self.columns: dict[Variable, ContextData] = {}
        self.shared: list[tuple[Variable, str]] = []
        self.done = {(arm, 0): Resized(pt.constant(arm_rows), np.arange(self.n_rows))}
        self._path: list[Variable] = []
        self._named = set(self._source.named_vars.values())

    def __call__(self, variable: Variable, axis: int) -> Resized:
        if (variable, axis) not in self.done:
            self._path.append(variable)
            try:
                graph, rows = self._resized(variable, axis)
            finally:
                self._path.pop()
            is_deterministic = variable in self._source.deterministics
            self.done[variable, axis] = Resized(view_op(graph) if is_deterministic else graph, rows)
        return self.done[variable, axis]

    def for_each_arm(self, graph: Variable, axis: int) -> Variable:
        """With the axis at its full length."""
        shape = _with_length(static_shape(graph), axis, self._n_arms)
        return graph if shape == static_shape(graph) else pt.alloc(graph, *shape)

    @property
    def _user(self) -> str:
        """The nearest named variable that is being worked on."""
        named = [v for v in self._path if v in self._named and v.owner]
        return next((v.name for v in reversed(named) if v not in self._source.free_RVs), "")

    def _resized(self, variable: Variable, axis: int) -> Resized:
        if variable in self._source.free_RVs:
            raise self._per_row(variable)
        if variable in self._outcomes:
            return self._outcome(variable, axis)
        if variable in self._source.data_vars:
            return self._column(variable, axis)
        if variable.owner is None:
            return self._constant(variable, axis)
        node, op = variable.owner, variable.owner.op
        if isinstance(op, PartialObservedRV) and node.inputs[0].ndim == 1:
            (graph, rows), is_missing = self(node.inputs[0], 0), self._numbers(node.inputs[1])
            return Resized(graph, None if rows is None else rows[~is_missing])
        if isinstance(op, RandomVariable | SymbolicRandomVariable):
            return self._distribution(variable, axis)
        if isinstance(op, OpFromGraph):
            return self(inline_ofg_node(node)[variable.index], axis)
        if isinstance(op, Subtensor | AdvancedSubtensor):
            return self._lookup(node, axis)
        if isinstance(op, IncSubtensor | AdvancedIncSubtensor):
            return self._assignment(node, axis)
        if isinstance(op, Reshape | JoinDims | SplitDims):
            return self._reshaped(variable, axis)
        if isinstance(op, Alloc | AllocEmpty) or isinstance(core_op(variable), ps.Second):
            return self._filled(variable, axis)
        if isinstance(op, SpecifyShape | ViewOp | CheckAndRaise):
            return self(node.inputs[0], axis)
        if (axes := source_axes(node, axis)) is None:
            raise self._mixing(f"uses {op} along the rows")
        inputs, rows = self._inputs(node.inputs, [*map(axes.get, range(node.nin))])
        if isinstance(op, Join):
            inputs = [self.for_each_arm(graph, axis) for graph in inputs]
        return Resized(op.make_node(*inputs).outputs[variable.index], rows)

    def _inputs(
        self, inputs: Sequence[Variable], axes: Sequence[int | None]
    ) -> tuple[list[Variable], Any]:
        """Each resized along its axis of rows, or left whole where that is None."""
        parts = [
            Resized(self._whole(variable)) if axis is None else self(variable, axis)
            for variable, axis in zip(inputs, axes, strict=True)
        ]
        return [part.graph for part in parts], self._same_rows([part.rows for part in parts])

    def _same_rows(self, selections: Sequence[np.ndarray | None]) -> np.ndarray | None:
        known = [rows for rows in selections if rows is not None]
        if not all(np.array_equal(rows, known[0]) for rows in known[1:]):
            raise self._mixing("pairs each row with another")
        return known[0] if known else None

    def _whole(self, variable: Any) -> Any:
        """A copy of an input that all rows share, or of a slice of such."""
        if isinstance(variable, slice):
            return slice(*map(self._whole, (variable.start, variable.stop, variable.step)))
        if not isinstance(variable, Variable):
            return variable
        self.shared.append((self._copy(variable), self._user))
        return self._copy(variable)

    def _outcome(self, data: Variable, axis: int) -> Resized:
        if (rv := self._outcomes[data]) in self._path or axis:
            raise ModelError(
                f"The distribution of {rv.name!r} uses its own data, {data.name!r}, so a new round "
                "could not be drawn. Give whatever it needs, such as a limit of censoring, a "
                "pm.Data of its own."
            )
        graph, rows = self(rv, 0)
        return Resized(graph.astype(data.dtype), rows)

    def _column(self, data: Variable, axis: int) -> Resized:
        shape = self._copy.shape(data)
        blank = np.zeros(shape[:axis] + shape[axis + 1 :], data.dtype)
        column = self.columns.setdefault(data, ContextData(data_like(blank), axis))
        if column.axis != axis or data is self._arm:
            raise self._mixing(f"uses {data.name!r} along two axes")
        if shape[axis] != self.n_rows:
            raise ModelError(
                f"{data.name!r} has {shape[axis]:,} rows, but {self._arm.name!r} has "
                f"{self.n_rows:,}. Give it a value for every row, and pick out those of "
                f"{self._user!r} as in {data.name}[rows]."
            )
        return Resized(pt.expand_dims(column.data, axis), np.arange(self.n_rows))

    def _constant(self, variable: Variable, axis: int) -> Resized:
        values = evaluated(variable)
        if values.shape[axis] and np.all(values == (first := values.take([0], axis))):
            return Resized(pt.constant(first))
        start = np.array2string(values.ravel()[:3], precision=3, separator=", ")[:-1]
        kind = "numbers" if "float" in variable.dtype else "integers"
        raise ModelError(
            f"{self._user!r} uses {values.shape[axis]:,} rows of {kind}, {start}, ...], that are "
            "baked in as a constant, so a new row could not give its own. Wrap them, as in "
            "x = pm.Data('x', x)."
        )

    def _distribution(self, rv: Variable, axis: int) -> Resized:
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
        axes = [
            _aligned(parameter, axis, batch_ndim + core)
            for parameter, core in zip(parameters, cores, strict=True)
        ]
        resized, rows = self._inputs(parameters, axes)
        replaced = dict(zip(parameters, resized, strict=True))
        inputs = [replaced[v] if v in replaced else self._copy(v) for v in node.inputs]
        size = _with_length(self._copy.shape(rv)[:batch_ndim], axis, self._n_arms)
        return Resized(with_size(rv, inputs, size), rows)

    def _filled(self, variable: Variable, axis: int) -> Resized:
        op, inputs = variable.owner.op, variable.owner.inputs
        value = inputs[-1] if isinstance(op, Elemwise) else inputs[0]
        if isinstance(op, AllocEmpty):
            value = pt.constant(0, dtype=variable.dtype)
        source = _aligned(value, axis, variable.ndim)
        [graph], rows = self._inputs([value], [source])
        length = 1 if source is None else static_shape(graph)[source]
        return Resized(
            pt.alloc(graph, *_with_length(self._copy.shape(variable), axis, length)), rows
        )

    def _reshaped(self, variable: Variable, axis: int) -> Resized:
        given = variable.owner.inputs[0]
        before, after = self._copy.shape(given), self._copy.shape(variable)
        for source, length in enumerate(before):
            if length == after[axis] and prod(before[:source]) == prod(after[:axis]):
                graph, rows = self(given, source)
                shape = _with_length(after, axis, static_shape(graph)[source])
                return Resized(graph.reshape(shape), rows)
        raise self._mixing("reshapes the rows into another axis")

    def _lookup(self, node: Apply, axis: int) -> Resized:
        table, indices = node.inputs[0], indices_of(node)
        source, place = _result_axes(indices)[axis]
        arrays = [at for at, index in enumerate(indices) if getattr(index, "ndim", 0)]
        if source is None and len(arrays) == 1 and self._picks_rows(table, indices, arrays[0]):
            source = arrays[0]
        if source is not None:
            graph, rows = self(table, source)
            picked = [self._whole(index) for index in _with_length(indices, source, _EVERYTHING)]
            if rows is not None:
                rows = rows[self._numbers(indices[source])]
            moved = _result_axes(picked).index((source, 0))
            return Resized(pt.moveaxis(graph[tuple(picked)], moved, axis), rows)

        picked, own, rows = self._row_indices(table, indices, place)
        [graph], table_rows = self._inputs([table], [own])
        graph = graph if own is None else self.for_each_arm(graph, own)
        return Resized(_plainly_indexed(graph, picked, axis), self._same_rows([rows, table_rows]))

    def _assignment(self, node: Apply, axis: int) -> Resized:
        (target, value), indices = node.inputs[:2], indices_of(node, 2)
        axes, rows = _result_axes(indices), None
        if isinstance(indices[axis], slice) and indices[axis] == _EVERYTHING:
            picked, result_axis = [self._whole(index) for index in indices], axes.index((axis, 0))
        else:
            picked, own, rows = self._row_indices(target, indices, 0)
            if own != axis:
                raise self._mixing("sets some of the rows, and not others")
            result_axis = axes.index((None, 0))
        (target, value), more = self._inputs(
            [target, value], [axis, _aligned(value, result_axis, len(axes))]
        )
        part = self.for_each_arm(target, axis)[tuple(picked)]
        graph = pt.inc_subtensor(part, value, set_instead_of_inc=node.op.set_instead_of_inc)
        return Resized(graph, self._same_rows([rows, more]))

    def _row_indices(
        self, table: Variable, indices: list[Any], place: int
    ) -> tuple[list[Any], int | None, np.ndarray | None]:
        """Indices with rows at ``place`` of their broadcast, and any axis that they count off."""
        ndim = max(getattr(index, "ndim", 0) for index in indices)
        picked, own, selections = [], None, []
        for at, index in enumerate(indices):
            axis = _aligned(index, place, ndim) if isinstance(index, pt.TensorVariable) else None
            if axis is None:
                picked.append(self._whole(index))
            elif self._counts_rows(index) and self._copy.shape(table)[at] == self.n_rows:
                shape = _with_length([1] * index.ndim, axis, self._n_arms)
                picked.append(pt.constant(np.arange(self._n_arms).reshape(shape)))
                own = at
            else:
                picked.append(self(index, axis).graph)
                selections.append(self(index, axis).rows)
        return picked, own, self._same_rows(selections)

    def _picks_rows(self, table: Variable, indices: list[Any], at: int) -> bool:
        """Whether the index selects among rows, as in ``mu[buyers]``, and is no column itself."""
        index, copy = indices[at], self._copy(indices[at])
        if index.ndim != 1 or self._copy.shape(table)[at] != self.n_rows or self._is_random(index):
            return False
        if index.dtype == "bool" or isinstance(core_op(index), Nonzero):
            return True
        is_column = any(isinstance(v, SharedVariable) for v in ancestors([copy]))
        is_column &= len(evaluated(copy)) == self.n_rows
        return not is_column and not depends_on([copy], [self._copy(self._arm)])

    def _counts_rows(self, index: Variable) -> bool:
        leaves = ancestors([self._copy(index)])
        if any(isinstance(v, SharedVariable) for v in leaves):
            return False
        return np.array_equal(self._numbers(index).ravel(), np.arange(self.n_rows))

    def _is_random(self, variable: Variable) -> bool:
        return depends_on([self._copy(variable)], map(self._copy, self._source.free_RVs))

    def _numbers(self, index: Any) -> Any:
        if isinstance(index, slice):
            return slice(*map(self._numbers, (index.start, index.stop, index.step)))
        return evaluated(self._copy(index)) if isinstance(index, Variable) else index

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


def _plainly_indexed(table: Variable, indices: list[Any], axis: int) -> Variable:
    """``p[arm, segment]`` as ``p[:, segment]``, which is how conjugacy is recognised."""
    plain, own = list(indices), None
    for at, index in enumerate(indices):
        if not getattr(index, "ndim", 0):
            continue
        if index.type.shape == (1,):
            plain[at] = index.squeeze(0)
            continue
        [folded] = simplify([index])
        every = np.arange(static_shape(table)[at])
        if (
            own is not None
            or not isinstance(folded, Constant)
            or not np.array_equal(folded.data, every)
        ):
            return table[tuple(indices)]
        plain[at], own = _EVERYTHING, at
    if own is None:
        return pt.expand_dims(table[tuple(plain)], axis)
    is_whole = all(isinstance(index, slice) and index == _EVERYTHING for index in plain)
    graph = table if is_whole else table[tuple(plain)]
    return pt.moveaxis(graph, _result_axes(plain).index((own, 0)), axis)
