"""The whole log posterior and its gradient at one point, compiled by PyTensor's Numba backend.

A chain evaluates this thousands of times on the same rows, so the work is split three ways. What
depends on the data alone is worked out once for each row, as its *features*. What depends on the
arm and the parameters alone is worked out once for each arm. Only the rest loops over the rows.
"""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba.core.errors import NumbaError
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Apply, FunctionGraph, Op, Variable, node_rewriter
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import toposort
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

from bayesbandit.compiling import boxed, exp, kernel, uninterrupted
from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import building_graphs, dependents, parts_in, static_shape
from bayesbandit.graph.program import compile_batched, exported, stabilised, survival_rewrites
from bayesbandit.graph.simplify import simplify
from bayesbandit.inference.density.coordinates import MixedCoordinates
from bayesbandit.model.likelihood import Likelihood
from bayesbandit.model.prior import Prior
from bayesbandit.model.problem import Problem, remembered
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.schema.fields import Layout
from bayesbandit.schema.rows import Rows

_BEFORE_FUSION = 47  # A position among PyTensor's rewrites.
_VECTOR = numba.float64[::1]
_RESULT = numba.types.UniTuple(_VECTOR, 1)
SIGNATURE = _RESULT(numba.types.Tuple((_VECTOR, _VECTOR, numba.int64[::1], _VECTOR, _VECTOR)))
"""From a point, a mask and ``Features``, to a vector of the gradient and then the log density.

PyTensor caches a function on disk in that form. A wrapper would take seconds to compile.
"""


class Features(NamedTuple):
    """Rows as the compiled density reads them.

    The first two hold one feature after another, each for all the rows. BLAS would otherwise
    copy a design matrix in every step.
    """

    integers: np.ndarray
    reals: np.ndarray
    weight: np.ndarray


class JointDensity:
    """``boxed`` has ``SIGNATURE`` for every model, so one compiled sampler serves them all."""

    def __init__(self, model: ModelGraph, prior: Prior, likelihood: Likelihood) -> None:
        self._model, self.prior, self.size = model, prior, prior.layout.size
        self._row = model.row_inputs
        with building_graphs():
            self.coordinates = MixedCoordinates(model, prior)
            self._function = _compiled(*self._graph(likelihood))
        self.boxed = boxed(self._function, numba.types.FunctionType(SIGNATURE))
        self._verify(np.zeros(self.size))
        if self.coordinates.changed:
            self._verify((self.coordinates.groups >= 0).astype(float))

    def __call__(
        self, point: np.ndarray, mask: np.ndarray, features: Features
    ) -> tuple[float, np.ndarray]:
        _evaluate(self.boxed, (point, mask, *features), result := np.empty(len(point) + 1))
        return result[-1], result[:-1]

    def features(self, rows: Rows) -> Features:
        parts = self._features(*self._model.row_columns(rows))
        flat = [np.empty(len(rows) * layout.size, dtype) for dtype, layout in self._layouts.items()]
        for array, layout in zip(flat, self._layouts.values(), strict=True):
            for i, column in zip(layout.shapes, _columns(array, layout, len(rows)), strict=True):
                column[...] = parts[int(i)]
        return Features(flat[0], flat[1], rows.weight.copy())

    def extended(self, features: Features, rows: Rows) -> Features:
        both, flat = (features, self.features(rows)), []
        for kind, layout in enumerate(self._layouts.values()):
            parts = [
                own[kind][len(own.weight) * where.start : len(own.weight) * where.stop]
                for where in layout.slices.values()
                for own in both
            ]
            flat.append(np.concatenate(parts) if parts else features[kind])
        return Features(flat[0], flat[1], np.concatenate([features.weight, rows.weight]))

    def _verify(self, mask: np.ndarray) -> None:
        probes, coordinates = self._model.probes, self.coordinates
        points, log_jacobian = coordinates.probed(mask)
        weight = 1.0 + np.arange(len(probes.arms))
        features = [self.features(probes.rows(i).with_weight(weight)) for i in range(len(probes))]
        ours = [self(x.copy(), mask, own)[0] for x, own in zip(points, features, strict=True)]
        self.prior.verify(np.array(ours) - log_jacobian, weight)

    def _graph(self, likelihood: Likelihood) -> tuple[list[Variable], list[Variable]]:
        model, coordinates = self._model, self.coordinates
        unknowns = [*self.prior.free, *coordinates.masks]
        log_prior = sum(term.sum() for part in coordinates.terms for term in part)
        terms = [log_prior, *simplify([likelihood.graph], coordinates.constrained)]
        stable = stabilised([*unknowns, *self._row], model.for_valid_rows(terms))
        survival_rewrites.rewrite(stable)
        log_prior, logp = stable.outputs

        by_arm = _frontier(logp, [model.arm], unknowns, self._row[1:])
        tables = vectorize_graph(by_arm, {model.arm: pt.constant(np.arange(len(model.arms)))})
        looked_up = {old: table[model.arm] for old, table in zip(by_arm, tables, strict=True)}
        [logp] = graph_replace([logp], looked_up) if by_arm else [logp]

        features = _frontier(logp, self._row, self._row, unknowns)
        self._features = compile_batched(dict.fromkeys(self._row, (None,)), features)
        point, mask, weight = pt.dvector("point"), pt.dvector("mask"), pt.dvector("weight")
        arrays, columns = [pt.lvector("integers"), pt.dvector("reals")], {}
        self._layouts: dict[str, Layout] = {}
        for array in arrays:
            own = {str(i): v for i, v in enumerate(features) if _is_real(v) == _is_real(array)}
            layout = self._layouts[array.dtype] = Layout({i: static_shape(own[i]) for i in own})
            for old, new in zip(own.values(), _columns(array, layout, weight.size), strict=True):
                columns[old] = new.astype(old.dtype)

        flat = [*parts_in(point, self.prior.layout), *parts_in(mask, self.prior.layout)]
        [total] = graph_replace(
            [log_prior + (weight * vectorize_graph(logp, columns)).sum()],
            dict(zip(unknowns, flat, strict=True)),
            strict=False,
        )
        [total] = exported([total])
        outputs = [pt.concatenate([pytensor.grad(total, point), total[None]])]
        return [point, mask, *arrays, weight], outputs


@kernel()
def _evaluate(density: Any, arguments: tuple[np.ndarray, ...], result: np.ndarray) -> None:
    for i, number in enumerate(density.item(arguments)[0]):
        result[i] = number


class JointTarget(NamedTuple):
    """The log posterior of some rows."""

    density: JointDensity
    features: Features

    def __call__(self, point: np.ndarray, mask: np.ndarray) -> tuple[float, np.ndarray]:
        return self.density(point, mask, self.features)


@remembered
def joint_density_of(problem: Problem) -> JointDensity | None:
    """None where the graph is beyond Numba, or its program disagrees with PyMC."""
    try:
        return JointDensity(problem.graph, problem.prior, problem.likelihood)
    except (ModelError, NumbaError, NullTypeGradError, NotImplementedError, UserWarning):
        return None


def _frontier(
    graph: Variable,
    first: Iterable[Variable],
    second: Iterable[Variable],
    others: Iterable[Variable],
) -> list[Variable]:
    """The last variables that depend on some of ``first``, some of ``second`` and no ``others``."""
    nodes = list(toposort([graph]))
    inside = dependents([graph], first) & dependents([graph], second) - dependents([graph], others)
    used = [v for node in nodes if node.outputs[0] not in inside for v in node.inputs]
    # An index may have become a scalar, which has no batched form.
    tensors = [
        v if isinstance(v, pt.TensorVariable) else v.owner.inputs[0]
        for v in [*used, graph]
        if v in inside
    ]
    return list(dict.fromkeys(tensors))


def _is_real(variable: Variable) -> bool:
    return variable.dtype.startswith("float")


def _columns(flat: Any, layout: Layout, n_rows: Any) -> list[Any]:
    """Each feature with a leading axis of rows, from an array or from its variable."""
    parts = [flat[n_rows * where.start : n_rows * where.stop] for where in layout.slices.values()]
    return [
        part.reshape((n_rows, *shape)) if shape else part
        for part, shape in zip(parts, layout.shapes.values(), strict=True)
    ]


class _Logistic(Op):
    """The sigmoid and the softplus of a vector, which are most of the work in a model of rates.

    In a loop of their own they run on whole vectors, four times as fast as in PyTensor's fused one.
    """

    __props__, itypes, otypes = (), [pt.dvector], [pt.dvector] * 2

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[Any]) -> None:
        outputs[0][0], outputs[1][0] = _logistic(*inputs)


def _logistic(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, sigmoid, softplus = np.ascontiguousarray(x), np.empty(len(x)), np.empty(len(x))
    for i in range(len(x)):
        small = exp(-abs(x[i]))
        # log(1 + y) is 2 artanh(y / (2 + y)), whose series gains a digit with each term.
        ratio, series = small / (2 + small), 0.0
        for n in range(29, 0, -2):
            series = series * ratio**2 + 2 / n
        sigmoid[i] = (1.0 if x[i] >= 0 else small) / (1 + small)
        softplus[i] = (0.0 if x[i] < 0 else x[i]) + ratio * series
    return sigmoid, softplus


register_funcify_default_op_cache_key(_Logistic)(
    lambda op, **options: numba.njit(_logistic, error_model="numpy", fastmath={"contract"})
)


@node_rewriter([pt.softplus])
def _by_logistic(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    """For a softplus with a number for each row, and the sigmoid that is its slope."""
    if (x := node.inputs[0]).type != pt.dvector:
        return None
    forms = dict(zip([pt.sigmoid, pt.softplus], _Logistic()(x), strict=True))
    return {own.out: forms[own.op] for own, _ in fgraph.clients[x] if own.op in forms}


def _compiled(inputs: list[Variable], outputs: list[Variable]) -> Any:
    mode = pytensor.compile.get_mode("NUMBA").excluding("local_greedy_distributor")
    mode = mode.register((in2out(_by_logistic), _BEFORE_FUSION))
    with uninterrupted(), warnings.catch_warnings():
        # An operation that would call back into Python is better left to the interpreter.
        warnings.filterwarnings("error", "Numba will use object mode")
        function = pytensor.function(inputs, outputs, mode, on_unused_input="ignore").vm.jit_fn
        function.compile(SIGNATURE.args)
    if function.nopython_signatures != [SIGNATURE]:
        raise NotImplementedError(f"PyTensor compiled {function.nopython_signatures}.")
    return function
