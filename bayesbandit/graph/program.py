"""Turn the graph of one case into a NumPy function of a batch of cases.

PyTensor stabilises, vectorises and differentiates. That work is cached by the structure of the
graph with its numbers left out, so models that differ only in hyperparameters share it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from cachetools import LRUCache
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Constant, FunctionGraph, Variable, ancestors, node_rewriter
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.graph.nodes import PYTENSOR_LOCK, Function, core_op
from bayesbandit.graph.numpy_ops import is_vectorised, numpy_function
from bayesbandit.graph.rewrites import batch_rewrites, switch_rewrites

type Batch = tuple[int | None, ...]
"""The leading axes of an input: None for one that varies, 1 for one that broadcasts."""

# Rewrites such as log(1 - sigmoid(x)) -> -softplus(x) have to see these numbers.
_STRUCTURAL_NUMBERS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, np.inf, -np.inf)
_UNWANTED_REWRITES = (
    "local_greedy_distributor",  # It turns (a - 1) * log(0) into inf - inf.
    *("inplace", "cxx_only", "BlasOpt", "local_pow_to_nested_squaring"),
    *("specialize_matmul_to_batched_dot", "local_batched_matmul_to_core_matmul_with_reshape"),
)

TRUSTED = ("pytensor.", "pymc.", "bayesbandit.")

_plans: LRUCache[tuple[Any, ...], "_Plan | None"] = LRUCache(maxsize=1024)


class Program:
    """A batched function. An output has length 1, or no axis, where it does not vary."""

    def __init__(self, plan: "_Plan", numbers: Sequence[np.ndarray]) -> None:
        self._registers = registers = list(plan.registers)
        registers[plan.n_inputs : plan.n_inputs + len(numbers)] = numbers
        self._n_inputs, self._outputs, self._steps = plan.n_inputs, plan.outputs, plan.steps
        self._run(plan.setup, registers)

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        registers = self._registers.copy()
        registers[: self._n_inputs] = inputs
        if self._steps:
            self._run(self._steps, registers)
        return [registers[output] for output in self._outputs]

    @staticmethod
    @np.errstate(all="ignore")
    def _run(steps: Sequence["_Step"], registers: list[Any]) -> None:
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


def compile_batched(inputs: Mapping[Variable, Batch], outputs: Sequence[Variable]) -> Program:
    """Compile plain-form ``outputs``. The function takes ``inputs`` in order, batch axes first."""
    program = _compile(inputs, outputs, ())
    assert program is not None
    return program


def compile_gradient(
    inputs: Mapping[Variable, Batch], output: Variable, wrt: Sequence[Variable]
) -> Program | None:
    """Compile the gradient of ``output`` summed over the batch, or None if it has no usable one."""
    return _compile(inputs, [output], wrt)


def _compile(
    inputs: Mapping[Variable, Batch], outputs: Sequence[Variable], wrt: Sequence[Variable]
) -> Program | None:
    numbers = [variable for variable in ancestors(outputs) if _is_incidental(variable)]
    roles = [(batch, variable in wrt) for variable, batch in inputs.items()]
    key = structure([*inputs, *numbers], outputs), tuple(roles)
    with PYTENSOR_LOCK:
        if key not in _plans:
            graph = _batched_graph({**inputs, **dict.fromkeys(numbers, ())}, outputs, wrt)
            _plans[key] = None if graph is None else _Plan.of(graph, len(inputs))
        plan = _plans[key]
    return None if plan is None else Program(plan, [number.data for number in numbers])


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


def rewrite(graph: FunctionGraph, *phases: str) -> None:
    rewrite_graph(graph, include=phases, exclude=_UNWANTED_REWRITES)
    in2out(_inline, ignore_newtrees=False).rewrite(graph)


@pytensor.config.change_flags(cxx="", on_opt_error="ignore")
def _batched_graph(
    inputs: Mapping[Variable, Batch], outputs: Sequence[Variable], wrt: Sequence[Variable]
) -> FunctionGraph | None:
    core = {variable: variable.type() for variable in inputs}
    graph = FunctionGraph(list(core.values()), graph_replace(outputs, core, strict=False))
    rewrite(graph, "canonicalize", "stabilize")
    switch_rewrites.rewrite(graph)

    batched = [
        pt.tensor(dtype=variable.dtype, shape=batch + variable.type.shape) if batch else variable
        for variable, batch in zip(graph.inputs, inputs.values(), strict=True)
    ]
    results = vectorize_graph(graph.outputs, dict(zip(graph.inputs, batched, strict=True)))
    graph = FunctionGraph(batched, results)
    batch_rewrites.rewrite(graph)
    if wrt:
        targets = [new for old, new in zip(inputs, graph.inputs, strict=True) if old in wrt]
        try:
            slopes = pytensor.grad(graph.outputs[0].sum(), targets, disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError):
            return None
        graph = FunctionGraph(graph.inputs, slopes)
    phases = ["ShapeOpt", "canonicalize", "stabilize", "specialize", "merge"]
    rewrite(graph, *phases, "local_useless_unbatched_blockwise")
    batch_rewrites.rewrite(graph)
    return None if wrt and not all(map(is_vectorised, graph.apply_nodes)) else graph


type _Step = tuple[Function, list[int], int | slice, list[int]]
"""A function, the registers that it reads, those it writes, and those never read again."""


@dataclass(frozen=True)
class _Plan:
    n_inputs: int
    registers: list[Any]
    setup: list[_Step]
    steps: list[_Step]
    outputs: list[int]

    @classmethod
    def of(cls, graph: FunctionGraph, n_inputs: int) -> "_Plan":
        """Steps that read only the model's numbers run once, as setup."""
        nodes = list(toposort(graph.outputs))
        constants = [v for v in ancestors(graph.outputs) if isinstance(v, Constant)]
        variables = [*graph.inputs, *constants, *(v for node in nodes for v in node.outputs)]
        slot = {variable: position for position, variable in enumerate(variables)}
        varying = set(graph.inputs[:n_inputs])
        last_reader = {variable: node for node in nodes for variable in node.inputs}
        setup: list[_Step] = []
        steps: list[_Step] = []
        for node in nodes:
            first = slot[node.outputs[0]]
            target = first if len(node.outputs) == 1 else slice(first, first + len(node.outputs))
            step = (numpy_function(node), [slot[v] for v in node.inputs], target)
            if varying.isdisjoint(node.inputs) and not isinstance(node.op, RandomVariable):
                setup.append((*step, []))
                continue
            varying.update(node.outputs)
            spent = {v for v in node.inputs if last_reader[v] is node and v not in graph.outputs}
            steps.append((*step, [slot[variable] for variable in spent]))
        registers = [getattr(variable, "data", None) for variable in variables]
        return cls(n_inputs, registers, setup, steps, [slot[v] for v in graph.outputs])
