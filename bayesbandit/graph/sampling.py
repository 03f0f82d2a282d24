"""Draw from graphs with random variables, a batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from scipy import stats

from bayesbandit.errors import ModelError
from bayesbandit.graph.algebra import TINY, Intervals, drop_settled_switches
from bayesbandit.graph.nodes import Reference, static_shape
from bayesbandit.graph.program import Program, compile_batched
from bayesbandit.graph.simplify import simplify

# These are drawn by shifting a standard Normal and by SciPy's quantiles. PyMC's quantiles of the
# second are NaN where only some limits are infinite.
_ALREADY_SMOOTH = (pm.Normal, pm.TruncatedNormal)
_SCIPY_QUANTILES = {
    "poisson": stats.poisson,
    "binomial": stats.binom,
    "negative_binomial": stats.nbinom,
    "geometric": stats.geom,
}


class _ByQuantileRV(RandomVariable):
    """For counts whose quantiles PyMC lacks, or gives as NaN, which no integer can hold."""

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        *parameters, size = arguments
        shape = np.broadcast_shapes(size or (), *map(np.shape, parameters))
        counts = _SCIPY_QUANTILES[self.name].ppf(rng.uniform(TINY, 1, shape), *parameters)
        if not np.all(counts < np.iinfo(np.int64).max):
            raise ValueError(f"a {self.name} has invalid parameters, or counts too large to hold")
        return counts


class _LevelRV(RandomVariable):
    """Standard uniform. The parameter is unused: it is there to be given a batch."""

    def rng_fn(self, rng: np.random.Generator, unused: Any, size: Any) -> np.ndarray:
        return rng.random(size)


_level = _LevelRV("level", signature="()->()", dtype="float64")


def quantile_of(rv: Variable, level: Variable) -> Variable:
    """PyTensor draws a Categorical, and so every mixture, one element at a time."""
    if isinstance(rv.owner.op, pm.Categorical):
        ends = rv.owner.inputs[-1].cumsum(axis=-1)
        return (ends[..., :-1] <= level[..., None] * ends[..., -1:]).sum(axis=-1)
    return pm.icdf(rv, level, warn_rvs=False)


class ForwardSampler:
    """Draws plain-form ``outputs`` once for each row of the ``inputs``.

    With ``by_quantile``, variables are drawn through their quantile functions where PyMC has one.
    The same seed then gives nearby draws for nearby parameters.
    """

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], by_quantile: bool = False
    ) -> None:
        self._shapes = [static_shape(output) for output in outputs]
        if by_quantile:
            outputs = self._through_quantiles(outputs)
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._generators = [
            v for v in ancestors(outputs) if isinstance(v.type, RandomType) and v.owner is None
        ]
        nodes = toposort(outputs)
        random_nodes = [n for n in nodes if any(isinstance(v.type, RandomType) for v in n.inputs)]
        self._program: Program | None = None
        if all(isinstance(n.op, RandomVariable) and n.op.ndims_params for n in random_nodes):
            self._compile()
        else:
            self._reference = Reference(inputs, outputs)

    @property
    def is_vectorised(self) -> bool:
        return self._program is not None

    def __call__(self, rng: np.random.Generator, n: int, *inputs: np.ndarray) -> list[np.ndarray]:
        try:
            if self._program is None:
                return self._one_at_a_time(rng, n, inputs)
            draws = self._program(np.zeros(n), *[rng] * len(self._generators), *inputs)
        except ModelError:
            raise
        except ValueError as error:
            raise ModelError(
                f"A distribution of the model cannot be drawn from: {error}. Give its parameters "
                "priors that keep them valid, such as pm.HalfNormal for a scale."
            ) from error
        return [
            draw if draw.shape == (n, *shape) else np.broadcast_to(draw, (n, *shape))
            for draw, shape in zip(draws, self._shapes, strict=True)
        ]

    def _through_quantiles(self, outputs: Sequence[Variable]) -> list[Variable]:
        replaced: dict[Variable, Variable] = {}
        for node in toposort(outputs):
            if not isinstance(node.op, RandomVariable) or isinstance(node.op, _ALREADY_SMOOTH):
                continue
            if node.op.name in _SCIPY_QUANTILES:
                op = _ByQuantileRV(node.op.name, signature=node.op.signature, dtype=node.op.dtype)
                by_quantile = op.make_node(*simplify(node.inputs, replaced))
                replaced.update(zip(node.outputs, by_quantile.outputs, strict=True))
                continue
            rng, _, *parameters = node.inputs
            rv = node.default_output()
            stand_ins = [p if isinstance(p, Constant) else p.type() for p in parameters]
            next_rng, level = _level.make_node(rng, static_shape(rv), 0.0).outputs
            try:
                template = node.op.make_node(rng, node.inputs[1], *stand_ins).default_output()
                quantile = quantile_of(template, level).astype(rv.dtype)
            except NotImplementedError:
                continue
            [quantile] = drop_settled_switches(
                simplify([quantile], {level: level}), Intervals({level: (TINY, np.nextafter(1, 0))})
            )
            given = dict(zip(stand_ins, simplify(parameters, replaced), strict=True))
            replaced[rv], replaced[node.outputs[0]] = simplify(
                [quantile, next_rng], replaced | given
            )
        return simplify(outputs, replaced)

    def _compile(self) -> None:
        # A variable with constant parameters would be drawn once for the whole batch.
        zero = pt.dscalar("zero")
        replaced = {generator: generator.type() for generator in self._generators}
        generators = list(replaced.values())
        for node in toposort(self._outputs):
            if isinstance(node.op, RandomVariable):
                rng, size, first, *others = simplify(node.inputs, replaced)
                tied = node.op.make_node(rng, size, first + zero.astype(first.dtype), *others)
                replaced.update(zip(node.outputs, tied.outputs, strict=True))
        batches = (
            {zero: (None,)} | dict.fromkeys(generators, ()) | dict.fromkeys(self._inputs, (None,))
        )
        self._program = compile_batched(batches, simplify(self._outputs, replaced))

    def _one_at_a_time(
        self, rng: np.random.Generator, n: int, inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """For graphs that loop over random draws, which PyTensor cannot vectorise."""
        rows = [self._reference(rng, *(given[row] for given in inputs)) for row in range(n)]
        return [np.array(draws, dtype=float) for draws in zip(*rows, strict=True)]
