"""How widely rewards and values can range, in the units of an arm's value."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant

from bayesbandit.graph.intervals import ANYTHING, Interval
from bayesbandit.model.distributions.families import has_heavy_tails, parameters_of
from bayesbandit.model.distributions.value_map import ValueMap
from bayesbandit.model.reading.model_graph import ModelGraph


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


def read_scales(model: ModelGraph, mapping: ValueMap | None) -> Scales:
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
