"""Turn the graph of one case into a NumPy function of a batch of cases.

PyTensor stabilises, vectorises and differentiates. That work is cached by the structure of the
graph with its numbers left out, so models that differ only in hyperparameters share it.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from cachetools import LRUCache
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, ancestors, node_rewriter
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.rewriting.basic import EquilibriumGraphRewriter, in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.rewriting.blockwise import blockwise_of
from pytensor.tensor.rewriting.math import is_neg
from pytensor.tensor.rewriting.subtensor import local_blockwise_inc_subtensor
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from bayesbandit.graph.nodes import Function, building_graphs, core_op, dependents
from bayesbandit.graph.numpy_ops import is_vectorised, numpy_function

type BatchShape = tuple[int | None, ...]
"""The leading axes of an input: None for one that varies, 1 for one that broadcasts."""

# Rewrites such as log(1 - sigmoid(x)) -> -softplus(x) have to see these numbers.
_STRUCTURAL_NUMBERS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, np.inf, -np.inf)
_UNWANTED_REWRITES = (
    "local_greedy_distributor",  # It turns (a - 1) * log(0) into inf - inf.
    *("inplace", "cxx_only", "BlasOpt", "local_pow_to_nested_squaring"),
    *("specialize_matmul_to_batched_dot", "local_batched_matmul_to_core_matmul_with_reshape"),
)

TRUSTED = ("pytensor.", "pymc.", "bayesbandit.")

_plans: LRUCache[tuple[Any, ...], "Program | None"] = LRUCache(maxsize=1024)

type _Instruction = tuple[Function, list[int], int | slice, list[int]]
"""A function, the registers that it reads, those it writes, and those never read again."""


class Program:
    """A batched function. An output has length 1, or no axis, where it does not vary.

    The graph takes ``n_inputs`` inputs, and then a model's numbers. Until it is ``given`` those,
    the program is only a plan.
    """

    def __init__(self, graph: FunctionGraph, n_inputs: int) -> None:
        # What reads only the model's numbers comes first, and runs once.
        varying = dependents(graph.outputs, graph.inputs[:n_inputs])
        nodes = sorted(toposort(graph.outputs), key=lambda node: node.outputs[0] in varying)
        constants = [v for v in ancestors(graph.outputs) if isinstance(v, Constant)]
        variables = [*graph.inputs, *constants, *(v for node in nodes for v in node.outputs)]
        slot = {variable: position for position, variable in enumerate(variables)}
        last_reader = {v: node for node in nodes for v in node.inputs if v not in graph.outputs}

        def instruction(node: Apply) -> _Instruction:
            first = slot[node.outputs[0]]
            target = first if node.nout == 1 else slice(first, first + node.nout)
            spent = [slot[v] for v in set(node.inputs) if last_reader.get(v) is node]
            return numpy_function(node), [slot[v] for v in node.inputs], target, spent

        self._setup = [instruction(node) for node in nodes if node.outputs[0] not in varying]
        self._steps = [instruction(node) for node in nodes[len(self._setup) :]]
        self._registers: list[Any] = [getattr(variable, "data", None) for variable in variables]
        self._n_inputs, self._outputs = n_inputs, [slot[v] for v in graph.outputs]

    def given(self, numbers: Sequence[np.ndarray]) -> Self:
        program: Self = copy(self)
        program._registers = self._registers.copy()
        program._registers[self._n_inputs : self._n_inputs + len(numbers)] = numbers
        _run(self._setup, program._registers)
        return program

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        registers = self._registers.copy()
        registers[: self._n_inputs] = inputs
        if self._steps:
            _run(self._steps, registers)
        return [registers[output] for output in self._outputs]


@np.errstate(all="ignore")
def _run(steps: Sequence[_Instruction], registers: list[Any]) -> None:
    for function, sources, target, spent in steps:
        if len(sources) == 1:
            registers[target] = function(registers[sources[0]])
        elif len(sources) == 2:
            registers[target] = function(registers[sources[0]], registers[sources[1]])
        else:
            registers[target] = function(*[registers[source] for source in sources])
        # Freed memory is reused while it is still in the processor's cache.
        for source in spent:
            registers[source] = None


def compile_batched(inputs: Mapping[Variable, BatchShape], outputs: Sequence[Variable]) -> Program:
    """Compile plain-form ``outputs``. The function takes ``inputs`` in order, batch axes first."""
    program = _compile(inputs, outputs, ())
    assert program is not None
    return program


def compile_gradient(
    inputs: Mapping[Variable, BatchShape], output: Variable, wrt: Sequence[Variable]
) -> Program | None:
    """Compile the gradient of ``output`` summed over the batch, or None if it has no usable one."""
    return _compile(inputs, [output], wrt)


def _compile(
    inputs: Mapping[Variable, BatchShape], outputs: Sequence[Variable], wrt: Sequence[Variable]
) -> Program | None:
    numbers = [variable for variable in ancestors(outputs) if _is_incidental(variable)]
    roles = [(batch, variable in wrt) for variable, batch in inputs.items()]
    key = structure([*inputs, *numbers], outputs), tuple(roles)
    with building_graphs():
        if key not in _plans:
            graph = _batched_graph({**inputs, **dict.fromkeys(numbers, ())}, outputs, wrt)
            _plans[key] = None if graph is None else Program(graph, len(inputs))
        plan = _plans[key]
    return None if plan is None else plan.given([number.data for number in numbers])


def _is_incidental(variable: Variable) -> bool:
    is_real = isinstance(variable, pt.TensorConstant) and variable.dtype == "float64"
    return is_real and variable.unique_value not in _STRUCTURAL_NUMBERS


def structure(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> tuple[Any, ...]:
    """Equal for two plain-form graphs only if they compute the same."""
    names: dict[Variable, Any] = {v: (i, str(v.type)) for i, v in enumerate(inputs)}

    def name(variable: Variable) -> Any:
        if variable in names:
            return names[variable]
        data = getattr(variable, "data", None)
        if data is None:
            return str(variable.type)
        return str(variable.type), np.asarray(data).tobytes()

    steps = []
    for position, node in enumerate(toposort(outputs, blockers=inputs)):
        op = core_op(node.outputs[0])
        # A user's operation may call itself equal to one that holds other data.
        identity = None if type(op).__module__.startswith(TRUSTED) else id(op)
        steps.append((node.op, identity, *map(name, node.inputs)))
        names.update({output: (position, output.index) for output in node.outputs})
    return tuple(map(name, inputs)), tuple(steps), tuple(map(name, outputs))


@node_rewriter([OpFromGraph])
def _inline(fgraph: FunctionGraph, node: Any) -> list[Variable]:
    return inline_ofg_node(node)


def _rewrite(graph: FunctionGraph, *phases: str) -> None:
    rewrite_graph(graph, include=phases, exclude=_UNWANTED_REWRITES)
    in2out(_inline, ignore_newtrees=False).rewrite(graph)


def stabilised(inputs: Sequence[Variable] | None, outputs: Sequence[Variable]) -> FunctionGraph:
    """A copy of graphs of one case, on the same inputs, in the form that every program computes."""
    graph = FunctionGraph(inputs, outputs, copy_inputs=False)
    _rewrite(graph, "canonicalize", "stabilize")
    _switch_rewrites.rewrite(graph)
    return graph


def exported(outputs: Sequence[Variable]) -> list[Variable]:
    """Vectorised graphs, in a form that PyTensor's own backends run without a loop over rows."""
    graph = FunctionGraph(outputs=outputs, copy_inputs=False)
    _export_rewrites.rewrite(graph)
    return graph.outputs


def _batched_graph(
    inputs: Mapping[Variable, BatchShape], outputs: Sequence[Variable], wrt: Sequence[Variable]
) -> FunctionGraph | None:
    core = {variable: variable.type() for variable in inputs}
    graph = stabilised(list(core.values()), graph_replace(outputs, core, strict=False))

    batched = [
        pt.tensor(dtype=variable.dtype, shape=batch + variable.type.shape) if batch else variable
        for variable, batch in zip(graph.inputs, inputs.values(), strict=True)
    ]
    results = vectorize_graph(graph.outputs, dict(zip(graph.inputs, batched, strict=True)))
    graph = FunctionGraph(batched, results)
    _batch_rewrites.rewrite(graph)
    if wrt:
        targets = [new for old, new in zip(inputs, graph.inputs, strict=True) if old in wrt]
        try:
            slopes = pytensor.grad(graph.outputs[0].sum(), targets, disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError):
            return None
        graph = FunctionGraph(graph.inputs, slopes)
    phases = ["ShapeOpt", "canonicalize", "stabilize", "specialize", "merge"]
    _rewrite(graph, *phases, "local_useless_unbatched_blockwise")
    _batch_rewrites.rewrite(graph)
    return None if wrt and not all(map(is_vectorised, graph.apply_nodes)) else graph


@node_rewriter([pt.switch])
def _share_branches(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """``switch(c, f(a), f(b))`` is ``f(switch(c, a, b))``, at half the cost: a logit's logp."""
    condition, first, second = node.inputs
    if first.type != second.type or first.dtype != "float64":
        return None
    if (a := is_neg(first)) is second:
        return [second * pt.switch(condition, -1.0, 1.0)]
    if (b := is_neg(second)) is first:
        return [first * pt.switch(condition, 1.0, -1.0)]
    if a is not None and b is not None:
        return [-pt.switch(condition, a, b)]
    match first.owner:
        case Apply(op=Elemwise() as op, inputs=[a]) if second.owner and second.owner.op == op:
            return [op(pt.switch(condition, a, *second.owner.inputs))]
    return None


@node_rewriter([pt.switch])
def _indicator(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A choice between 0 and 1 is a cast, which has no branch to mispredict: a Bernoulli draw."""
    condition, *branches = node.inputs
    values = [getattr(branch, "unique_value", None) for branch in branches]
    [output] = node.outputs
    is_mask = condition.dtype == "bool" and condition.type.shape == output.type.shape
    if is_mask and values in ([0, 1], [1, 0]):
        return [(condition if values[0] else ~condition).astype(output.dtype)]
    return None


@node_rewriter([pt.log1mexp])
def _survival(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """PyMC writes a log survival function as the complement of its guarded complement."""

    def complement(variable: Variable) -> Variable | None:
        match core_op(variable):
            case ps.Log1mexp():
                return variable.owner.inputs[0]
            case ps.Switch():
                condition, *branches = variable.owner.inputs
                found = [pt.log1mexp(b) if b.owner is None else complement(b) for b in branches]
                return None if None in found else pt.switch(condition, *found)
        return None

    result = complement(node.inputs[0])
    return [result] if result is not None and result.type == node.outputs[0].type else None


@node_rewriter([blockwise_of(Subtensor | AdvancedSubtensor)])
def _gather(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Index by a batched index in one step. PyTensor would loop over the batch."""
    source, *flat_indices = node.inputs
    n_batch = node.op.batch_ndim(node)
    indices = unflatten_index_variables(flat_indices, node.op.core_op.idx_list)
    arrays = {axis: i for axis, i in enumerate(indices) if not isinstance(i, slice)}
    slices = [index for index in indices if isinstance(index, slice)]
    if any(s != slice(None) for s in slices) or any(a.dtype == "bool" for a in arrays.values()):
        return None

    ndim = max(array.ndim for array in arrays.values())
    selectors = [
        pt.arange(source.shape[axis]).dimshuffle([0 if i == axis else "x" for i in range(ndim)])
        if not source.type.broadcastable[axis]
        else np.zeros((1,) * ndim, dtype="int64")
        for axis in range(n_batch)
    ]
    selectors += [
        pt.expand_dims(array, tuple(range(n_batch, n_batch + ndim - array.ndim)))
        for array in arrays.values()
    ]
    axes = list(arrays)
    source = pt.moveaxis(source, [n_batch + a for a in axes], range(n_batch, n_batch + len(axes)))
    gathered = source[tuple(selectors)]
    # NumPy leaves the axes of adjacent indices in place, and puts the others first.
    if axes[-1] - axes[0] == len(axes) - 1:
        made = np.arange(n_batch, ndim)
        gathered = pt.moveaxis(gathered, made.tolist(), (made + axes[0]).tolist())
    return [gathered]


@node_rewriter([blockwise_of(Dot)])
def _outer_matmul(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Every row's features times every particle's weights is a single matrix product."""
    if node.op.batch_ndim(node) != 2:
        return None
    left, right = node.inputs
    if left.type.broadcastable[2] and right.type.broadcastable[3]:
        for rows, particles in [(left[:, :, 0], right[..., 0]), (right[..., 0], left[:, :, 0])]:
            if rows.type.broadcastable[1] and particles.type.broadcastable[0]:
                return [(rows[:, 0] @ particles[0].T)[:, :, None, None]]
    elif [x.type.broadcastable[:2] for x in (left, right)] == [(True, False), (False, True)]:
        product = pt.tensordot(right[:, 0], left[0], ([1], [2])).transpose(0, 2, 3, 1)
        return [pt.specify_shape(product, node.outputs[0].type.shape)]
    return None


@node_rewriter([blockwise_of(Dot)])
def _sum_products(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Compiled code would call BLAS once for each row's tiny inner product."""
    if not all(node.outputs[0].type.broadcastable[-2:]):
        return None
    left, right = node.inputs
    return [(left[..., 0, :] * right[..., 0]).sum(axis=-1)[..., None, None]]


_rewriter = partial(EquilibriumGraphRewriter, max_use_ratio=10)
_export_rewrites = _rewriter([_gather, _sum_products])
_switch_rewrites = _rewriter([_share_branches, _indicator])
# It is finite further out than PyMC's own form, which only a chain gains from.
survival_rewrites = _rewriter([_survival])
_batch_rewrites = _rewriter([_gather, _outer_matmul, local_blockwise_inc_subtensor])
