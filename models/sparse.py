"""Priors under which most arms are ordinary and a few are not."""

from collections.abc import Sequence

import pymc as pm

from ._labels import Labels, labels


def mixture_prior(
    arms: Labels,
    weights: Sequence[float] = (0.8, 0.2),
    centres: Sequence[float] = (0.0, 2.0),
    sigma: float = 0.3,
    noise: float = 1.0,
) -> pm.Model:
    """Each arm belongs to one of a few kinds, such as duds and hits.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    weights, centres : list of float
        Each kind's share of the arms, and its typical mean.
    sigma : float
        The standard deviation of the means within a kind.
    noise : float
        The known standard deviation of a round.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        mean = pm.NormalMixture("mean", w=list(weights), mu=list(centres), sigma=sigma, dims="arm")
        pm.Normal("reward", mean, noise, dims="arm")
    return model


def spike_and_slab(
    arms: Labels, inclusion: float = 0.3, sigma: float = 1.0, noise: float = 1.0
) -> pm.Model:
    """Most arms have no effect at all.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    inclusion : float
        The prior chance that an arm has an effect.
    sigma : float
        The prior standard deviation of an effect, around 0.
    noise : float
        The known standard deviation of a round.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        is_active = pm.Bernoulli("is_active", inclusion, dims="arm")
        effect = pm.Normal("effect", 0.0, sigma, dims="arm")
        pm.Normal("reward", is_active * effect, noise, dims="arm")
    return model
