"""Evaluate a graph just as it was written, by PyTensor's own code and with nothing compiled.

This is slow, and shares nothing with our interpreter, which is checked against it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.type import RandomType

from bayesbandit.graph.nodes import PYTENSOR_LOCK, core_op, inner_graph, performed

_ROUNDING = (ps.ScalarOp, Dot, Sum)
_EXACT = (ps.Switch, ps.Second, ps.Identity, ps.Clip, ps.Maximum, ps.Minimum)
# Enough units in the last place to stand out from the rounding that they mimic.
_JITTER_ULPS = 64


class Reference:
    """``outputs`` as a function of ``inputs``, which may be anywhere in the graph."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._steps = [(node, _step(node)) for node in toposort(outputs, blockers=inputs)]

    @np.errstate(all="ignore")
    def __call__(self, rng: np.random.Generator, *values: Any, jitter: bool = False) -> list[Any]:
        """With ``jitter``, rounding errors are exaggerated, to show how much they matter."""
        known = dict(zip(self._inputs, values, strict=True))
        for node, step in self._steps:
            arguments = [_value(variable, known, rng) for variable in node.inputs]
            if isinstance(step, Reference):
                results = step(rng, *arguments, jitter=jitter)
            else:
                results = step(*arguments) if len(node.outputs) > 1 else [step(*arguments)]
            for output, result in zip(node.outputs, results, strict=True):
                known.setdefault(
                    output, jittered(output, result, rng) if jitter and _rounds(output) else result
                )
        return [_value(output, known, rng) for output in self._outputs]


def _step(node: Apply) -> Any:
    if isinstance(node.op, OpFromGraph):
        return Reference(*inner_graph(node))
    if isinstance(node.op, IfElse):
        n = len(node.outputs)
        return lambda test, *both: (both[:n] if test else both[n:])[slice(None) if n > 1 else 0]
    if isinstance(node.op, CheckParameterValue):
        # One invalid parameter fails the whole array, which then says nothing of its elements.
        return lambda logp, *checks: logp if all(checks) else np.full(np.shape(logp), np.nan)
    if isinstance(node.op, Sum) and not node.inputs[0].ndim:
        return lambda x: x  # PyTensor counts on a rewrite to remove it.
    if isinstance(core_op(node.outputs[0]), HasInnerGraph):
        # A loop would compile its body to C.
        with PYTENSOR_LOCK, pytensor.config.change_flags(cxx=""):
            return performed(node)
    return performed(node)


def _value(variable: Variable, known: Mapping[Variable, Any], rng: np.random.Generator) -> Any:
    if variable in known:
        return known[variable]
    if isinstance(variable.type, RandomType):
        # A node draws from a copy of its generator, so each needs a new one.
        return np.random.default_rng(rng.integers(2**63))
    return variable.get_value() if isinstance(variable, SharedVariable) else variable.data


def _rounds(variable: Variable) -> bool:
    op = core_op(variable)
    return isinstance(op, _ROUNDING) and not isinstance(op, _EXACT)


def jittered(variable: Variable, value: Any, rng: np.random.Generator) -> Any:
    if "float" not in variable.dtype:
        return value
    # Towards zero, so that a probability that was rounded to 1 comes off it; likewise one at 0,
    # and an overflow.
    limits = np.finfo(variable.dtype)
    shrink = 1 - _JITTER_ULPS * float(limits.eps) * rng.uniform(0.5, 1, np.shape(value))
    return np.asarray(np.minimum(value, limits.max) * shrink + limits.tiny, variable.dtype)
