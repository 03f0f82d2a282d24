"""What an arm is worth, how that follows from its mean reward, and how widely it can range."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable, ancestors
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Prod, Sum
from pytensor.tensor.subtensor import Subtensor

from bayesbandit.graph.algebra import ANYTHING, Interval, is_affine
from bayesbandit.graph.nodes import core_op, depends_on
from bayesbandit.graph.program import structure
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import (
    family_name,
    has_heavy_tails,
    is_discrete,
    parameters_of,
)
from bayesbandit.model.distributions.means import Mean, NoMeanError
from bayesbandit.model.reading.refusals import ask_for_value
from bayesbandit.schema.contexts import NO_CONTEXT
from bayesbandit.schema.fields import VALUE

if TYPE_CHECKING:
    from bayesbandit.model.prior import Prior
    from bayesbandit.model.reading.model_graph import ModelGraph
    from bayesbandit.model.reading.outcome import Outcome

_PROBES = 256
# An affine map holds to the first of these, and a shift under the second is only rounding.
_FIT_ERROR, _SHIFT_ERROR = 1e-10, 1e-12
_ANALYTIC = (
    *(ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Reciprocal, ps.Sqr, ps.Pow, ps.Exp, ps.Log),
    *(ps.Sigmoid, ps.Expm1, ps.Log1p, ps.Cast),
    *(DimShuffle, Alloc, Sum, Prod, Dot, Join, MakeVector, Subtensor),
)


class ValueGraphs(NamedTuple):
    """Plain-form graphs with an element for each arm.

    Attributes
    ----------
    mean : Variable or None
        The outcome's mean, if it has one.
    written : Variable or None
        The value as the model or PyMC wrote it, or None where the formula is ours.
    """

    value: Variable
    mean: Variable | None
    written: Variable | None


def read_worth(model: "ModelGraph") -> ValueGraphs:
    mean, obstacle = None, None
    try:
        if not model.has_scalar_outcome:
            raise NoMeanError("has several numbers, which could be traded off in any way")
        found = Mean(model.with_inputs(model.outcome))
        if not all(_exceeds_one(model, index) for index in model.plain(found.tail_indices)):
            raise NoMeanError(
                f"is {family_name(model.outcome)} with tails that can be too heavy for a mean"
            )
        [mean] = model.plain([found.graph.astype("float64")])
        if found.is_ambiguous:
            obstacle = "is a category, whose number need not be its worth"
    except NoMeanError as error:
        obstacle = str(error)

    if (written := model.source.named_vars.get(VALUE)) is not None:
        return ValueGraphs(model.plain([written.astype("float64")])[0], mean, written)
    if obstacle:
        raise ask_for_value("round" if model.outcomes[1:] else model.outcome.name, obstacle)
    return ValueGraphs(mean, mean, found.graph if found.is_from_pymc else None)


def _exceeds_one(model: "ModelGraph", variable: Variable) -> bool:
    low, high = model.bounds[variable]
    if low != 1:
        return low > 1
    # A continuous parameter, as in 1 + Exponential, reaches its bound with probability zero.
    reached = set(ancestors([variable]))
    pairs = zip(model.parameters, model.latents, strict=True)
    is_smooth = not any(v.dtype != "float64" for v in reached if v.owner)
    return high > 1 and is_smooth and any(v in reached and not is_discrete(rv) for v, rv in pairs)


class ValueMap(NamedTuple):
    """value = scale × E[reward] + shift, with one scale and one shift per arm."""

    scale: np.ndarray
    shift: np.ndarray


def value_map(model: "ModelGraph", prior: "Prior") -> ValueMap | None:
    n_arms, mean = len(model.arms), model.mean
    if model.value is mean:
        return ValueMap(np.ones(n_arms), np.zeros(n_arms))
    for sign, graph in [(1.0, mean), (-1.0, -mean)] if mean is not None else []:
        if structure(model.inputs, [graph]) == structure(model.inputs, [model.value]):
            return ValueMap(np.full(n_arms, sign), np.zeros(n_arms))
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


def valued_outcome(model: "ModelGraph", prior: "Prior") -> int | None:
    """Found at random points, which is good enough to set a sample mean beside a value."""
    points = prior.draw_parameters(np.random.default_rng(0), _PROBES)
    points, contexts = points.reshape(len(model.probes), -1, points.shape[1]), model.probes.contexts
    values = model.values(points, contexts)
    for outcome, mean in _marginal_means(model).items():
        [means] = model.evaluate(model.compile([mean]), points, contexts)
        means = np.broadcast_to(means, values.shape + outcome.shape).reshape(*values.shape, -1)
        is_value = np.isclose(means, values[..., None], _FIT_ERROR, 0, equal_nan=True)
        if (found := np.flatnonzero(is_value.all(axis=(0, 1, 2)))).size:
            return int(model.outcome_layout.slices[outcome.name].start + found[0])
    return None


def _marginal_means(model: "ModelGraph") -> dict["Outcome", Variable]:
    """Of those outcomes whose mean is known, and needs at most the mean of one other."""
    means: dict[Outcome, Variable] = {}
    for outcome in model.outcomes_in_order:
        try:
            [mean] = simplify([Mean(model.with_inputs(outcome.rv)).graph.astype("float64")])
        except NoMeanError:
            continue
        match outcome.needs:
            case []:
                means[outcome] = mean
            case [other] if other in means and not other.shape:
                # A function of 0 or 1 is affine, whatever its form.
                if other.support.is_binary or _is_affine_in(mean, other):
                    at_zero, at_one = (simplify([mean], other.fixed_at(x))[0] for x in (0, 1))
                    share = pt.shape_padright(means[other], len(outcome.shape))
                    [means[outcome]] = simplify([at_zero + share * (at_one - at_zero)])
    return means


def _is_affine_in(graph: Variable, outcome: "Outcome") -> bool:
    """A whole number enters a graph through a cast, which is then exact."""
    casts = [v for v in ancestors([graph]) if isinstance(core_op(v), ps.Cast)]
    whole = [v for v in casts if v.owner.inputs[0] is outcome.every_arm]
    stand_ins = {v: v.type() for v in whole if outcome.support.is_discrete}
    return is_affine(simplify([graph], stand_ins)[0], [outcome.every_arm, *stand_ins.values()])


def _kinks(graph: Variable, model: "ModelGraph") -> Counter[type]:
    ops = [core_op(v) for v in ancestors([graph]) if v.owner and depends_on([v], model.parameters)]
    return Counter(type(op) for op in ops if not isinstance(op, _ANALYTIC))


@dataclass(frozen=True)
class Scales:
    """Each is infinite where the model gives no bound.

    Attributes
    ----------
    rewards : Interval
        Holds every reward, once transformed as the value transforms the mean reward.
    values : Interval
        Holds every arm's value.
    sigma : float
        The sub-Gaussian scale of a transformed reward around its arm's value.
    """

    rewards: Interval
    values: Interval
    sigma: float
    has_heavy_tails: bool
    """Whether the rewards are known not to be sub-Gaussian at any scale."""


def read_scales(model: "ModelGraph", mapping: ValueMap | None) -> Scales:
    values = model.bounds[model.value]
    if mapping is None:
        return Scales(ANYTHING, values, np.inf, False)
    scale, shift = mapping
    with np.errstate(invalid="ignore"):
        ends = np.where(scale, scale * [model.support.lower, model.support.upper], 0.0) + shift
    sigmas = np.abs(ends[1] - ends[0]) / 2
    if isinstance(model.outcome.owner.op, pm.Normal | pm.TruncatedNormal):
        [noise] = model.plain([pt.abs(parameters_of(model.outcome)[1])])
        largest = noise.data if isinstance(noise, Constant) else model.bounds[noise][1]
        with np.errstate(invalid="ignore"):
            sigmas = np.fmin(sigmas, np.abs(scale) * largest)
    # Twelve digits hide the rounding in a scale that was found numerically.
    low, high, sigma = (float(f"{x:.12g}") for x in (ends.min(), ends.max(), sigmas.max()))
    is_heavy = sigma == np.inf and has_heavy_tails(model.outcome)
    return Scales((low, high), (max(low, values[0]), min(high, values[1])), sigma, is_heavy)
