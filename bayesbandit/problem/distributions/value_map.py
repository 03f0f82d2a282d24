"""Find out whether an arm's value is a known multiple of its mean reward, plus a constant."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Variable, ancestors
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Prod, Sum
from pytensor.tensor.subtensor import Subtensor

from bayesbandit.problem.contexts import NO_CONTEXT
from bayesbandit.problem.distributions.families import is_discrete
from bayesbandit.problem.graph.nodes import core_op, depends_on
from bayesbandit.problem.prior import Prior
from bayesbandit.problem.reading.model_graph import ModelGraph

_PROBES = 256
# An affine map holds to the first of these, and a shift under the second is only rounding.
_FIT_ERROR, _SHIFT_ERROR = 1e-10, 1e-12
_ANALYTIC = (
    *(ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Reciprocal, ps.Sqr, ps.Pow, ps.Exp, ps.Log),
    *(ps.Sigmoid, ps.Expm1, ps.Log1p, ps.Cast),
    *(DimShuffle, Alloc, Sum, Prod, Dot, Join, MakeVector, Subtensor),
)


class ValueMap(NamedTuple):
    """value = scale × E[reward] + shift, with one scale and one shift per arm."""

    scale: np.ndarray
    shift: np.ndarray


def value_map(model: ModelGraph, prior: Prior) -> ValueMap | None:
    n_arms, mean = len(model.arms), model.mean
    if model.value is mean:
        return ValueMap(np.ones(n_arms), np.zeros(n_arms))
    if mean is None or model.contexts or any(map(is_discrete, model.latents)):
        return None
    # Analytic functions that agree at random points agree everywhere. A cap or a switch in the
    # value could lie beyond every probe, so it may have none that the mean lacks.
    if _kinks(model.value, model) - _kinks(mean, model):
        return None
    probes = prior.draw_parameters(np.random.default_rng(0), _PROBES)[None]
    outputs = model.evaluate(model.compile([mean, model.value]), probes, NO_CONTEXT)
    means, values = (np.broadcast_to(output, (1, _PROBES, n_arms))[0] for output in outputs)
    low, high = np.argsort(means, axis=0)[[_PROBES // 10, -_PROBES // 10]]
    arms = np.arange(n_arms)
    with np.errstate(all="ignore"):
        scale = (values[high, arms] - values[low, arms]) / (means[high, arms] - means[low, arms])
        shift = values[low, arms] - scale * means[low, arms]
        size = np.abs(scale * means) + np.abs(shift) + np.abs(values[high, arms])
        if not np.all(np.abs(values - scale * means - shift) <= _FIT_ERROR * size):
            return None
    return ValueMap(scale, np.where(np.abs(shift) < _SHIFT_ERROR * size.min(axis=0), 0.0, shift))


def _kinks(graph: Variable, model: ModelGraph) -> Counter[type]:
    ops = [core_op(v) for v in ancestors([graph]) if v.owner and depends_on([v], model.parameters)]
    return Counter(type(op) for op in ops if not isinstance(op, _ANALYTIC))
