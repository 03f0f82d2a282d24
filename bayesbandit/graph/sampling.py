"""Draw from graphs with random variables, a batch at a time."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable, graph_inputs
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from scipy import special, stats

from bayesbandit.errors import ModelError
from bayesbandit.graph.algebra import Intervals, drop_settled_switches
from bayesbandit.graph.nodes import Function, Reference, static_shape
from bayesbandit.graph.program import compile_batched
from bayesbandit.graph.simplify import simplify
from bayesbandit.numerics import TINY

# These are drawn by shifting a standard Normal and by SciPy's quantiles. PyMC's quantiles of the
# second are NaN where only some limits are infinite.
_ALREADY_SMOOTH = (pm.Normal, pm.TruncatedNormal)


@np.errstate(invalid="ignore")
def _poisson_quantiles(levels: np.ndarray, mu: np.ndarray) -> np.ndarray:
    """SciPy's search would take most of a study, so Cornish and Fisher's guess is tried first."""
    z, mu = special.ndtri(levels), np.broadcast_to(mu, levels.shape)
    counts = np.array(np.rint(mu + z * np.sqrt(mu) + (z**2 - 1) / 6).clip(0))
    below, reached = special.gammaincc([counts, counts + 1], mu)
    is_off = ~((below < levels) & (levels <= reached))
    counts[is_off] = stats.poisson.ppf(levels[is_off], mu[is_off])
    return counts


_SCIPY_QUANTILES = {
    "poisson": _poisson_quantiles,
    "binomial": stats.binom.ppf,
    "negative_binomial": stats.nbinom.ppf,
    "geometric": stats.geom.ppf,
}


class _ByQuantileRV(RandomVariable):
    """For counts whose quantiles PyMC lacks, or gives as NaN, which no integer can hold."""

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        *parameters, size = arguments
        shape = np.broadcast_shapes(size or (), *map(np.shape, parameters))
        counts = _SCIPY_QUANTILES[self.name](rng.uniform(TINY, 1, shape), *parameters)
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
        outputs = _through_quantiles(outputs, RandomVariable if by_quantile else pm.Categorical)
        self.is_vectorised = all(
            isinstance(node.op, RandomVariable) and node.op.ndims_params
            for node in filter(_is_draw, toposort(outputs))
        )
        self._draw = (_all_at_once if self.is_vectorised else _one_at_a_time)(inputs, outputs)

    def __call__(self, rng: np.random.Generator, n: int, *inputs: np.ndarray) -> list[np.ndarray]:
        try:
            draws = self._draw(rng, n, *inputs)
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


def with_rare_values_raised(outputs: Sequence[Variable]) -> list[Variable]:
    """The outputs, and last the log of their importance weight.

    In each Bernoulli or Categorical variable, about one element is drawn evenly from its values.
    """
    replaced: dict[Variable, Variable] = {}
    log_weight = pt.zeros(())
    for node in filter(_is_draw, toposort(outputs)):
        new = simplify(node.outputs, replaced)
        if isinstance(node.op, pm.Bernoulli | pm.Categorical):
            rng, size, p = new[1].owner.inputs
            p = pt.stack([1 - p, p], axis=-1) if isinstance(node.op, pm.Bernoulli) else p
            share = 1 / (1 + prod(static_shape(new[1])))
            raised = (1 - share) * p + share * (p > 0) / (p > 0).sum(axis=-1, keepdims=True)
            new = pm.Categorical.rv_op.make_node(rng, size, raised).outputs
            is_drawn = pt.eq(new[1][..., None], np.arange(static_shape(p)[-1]))
            log_weight += pt.switch(is_drawn, pt.log(p / raised), 0).sum()
        replaced.update(zip(node.outputs, new, strict=True))
    return simplify([*outputs, log_weight], replaced | {v: v for v in replaced.values()})


def _is_draw(node: Apply) -> bool:
    return any(isinstance(variable.type, RandomType) for variable in node.inputs)


def _through_quantiles(outputs: Sequence[Variable], kind: type) -> list[Variable]:
    """Every draw is rebuilt just once, since each copy of one would be drawn by itself."""
    replaced: dict[Variable, Variable] = {}
    for node in filter(_is_draw, toposort(outputs)):
        replaced.update(zip(node.outputs, simplify(node.outputs, replaced), strict=True))
        if isinstance(node.op, kind) and not isinstance(node.op, _ALREADY_SMOOTH):
            with suppress(NotImplementedError):
                replaced.update(zip(node.outputs, _by_quantile(node, replaced), strict=True))
    return simplify(outputs, replaced)


def _by_quantile(node: Apply, replaced: dict[Variable, Variable]) -> list[Variable]:
    """The next generator, and the draw."""
    op, (rng, size, *parameters) = node.op, node.inputs
    if op.name in _SCIPY_QUANTILES:
        op = _ByQuantileRV(op.name, signature=op.signature, dtype=op.dtype)
        return op.make_node(*simplify(node.inputs, replaced)).outputs
    stand_ins = [p if isinstance(p, Constant) else p.type() for p in parameters]
    next_rng, level = _level.make_node(rng, static_shape(node.outputs[1]), 0.0).outputs
    quantile = quantile_of(op.make_node(rng, size, *stand_ins).outputs[1], level).astype(op.dtype)
    [quantile] = drop_settled_switches(
        simplify([quantile], {level: level}), Intervals({level: (TINY, np.nextafter(1, 0))})
    )
    given = dict(zip(stand_ins, simplify(parameters, replaced), strict=True))
    return simplify([next_rng, quantile], replaced | given)


def _all_at_once(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Function:
    # A variable with constant parameters would be drawn once for the whole batch.
    zero = pt.dscalar("zero")
    replaced = {v: v.type() for v in graph_inputs(outputs) if isinstance(v.type, RandomType)}
    generators = dict.fromkeys(replaced.values(), ())
    for node in toposort(outputs):
        if isinstance(node.op, RandomVariable):
            rng, size, first, *others = simplify(node.inputs, replaced)
            tied = node.op.make_node(rng, size, first + zero.astype(first.dtype), *others)
            replaced.update(zip(node.outputs, tied.outputs, strict=True))
    batches = {zero: (None,)} | generators | dict.fromkeys(inputs, (None,))
    program = compile_batched(batches, simplify(outputs, replaced))
    return lambda rng, n, *values: program(np.zeros(n), *[rng] * len(generators), *values)


def _one_at_a_time(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Function:
    """For graphs that loop over random draws, which PyTensor cannot vectorise."""
    reference = Reference(inputs, outputs)

    def draw(rng: np.random.Generator, n: int, *values: np.ndarray) -> list[np.ndarray]:
        rows = [reference(rng, *(given[row] for given in values)) for row in range(n)]
        return [np.array(draws, dtype=float) for draws in zip(*rows, strict=True)]

    return draw
