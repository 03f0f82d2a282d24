"""Parameters that move. A variable ``next_X`` is ``X`` one period later."""

import pymc as pm

from ._labels import Labels, labels


def drifting_gaussian(
    arms: Labels,
    mu: float = 0.0,
    sigma: float = 1.0,
    step: float = 0.1,
    noise: float = 1.0,
    persistence: float = 1.0,
) -> pm.Model:
    """Measurements whose means wander, each by itself and by a known amount.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    mu, sigma : float
        The Normal prior of each arm's mean in the first period.
    step : float
        The standard deviation of a mean's change in one period.
    noise : float
        The known standard deviation of a round.
    persistence : float
        The share of a mean's distance from ``mu`` that is left after a period.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        mean = pm.Normal("mean", mu, sigma, dims="arm")
        pm.Normal("next_mean", mu + persistence * (mean - mu), step, dims="arm")
        pm.Normal("reward", mean, noise, dims="arm")
    return model


def drifting_rates(
    arms: Labels,
    mu: float = -3.0,
    sigma: float = 1.5,
    spread: float = 0.5,
    step: float = 0.2,
    scatter: float = 0.0,
) -> pm.Model:
    """Conversion rates on a shared level that moves, with a lasting effect for each arm.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    mu, sigma : float
        The Normal prior of the level in the first period, as a logit.
    spread : float
        The prior standard deviation of each arm's effect on the logit.
    step : float
        The scale of the half-Normal prior of the size of the level's steps.
    scatter : float
        If positive, each arm also has good and bad periods, which are no part of its worth. This is
        the scale of the half-Normal prior of their size.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        level = pm.Normal("level", mu, sigma)
        pm.Normal("next_level", level, pm.HalfNormal("step", step))
        logit = level + pm.Normal("effect", 0, spread, dims="arm")
        if scatter:
            pm.Deterministic("expected_reward", pm.math.sigmoid(logit), dims="arm")
            size = pm.HalfNormal("scatter", scatter)
            logit += pm.Normal("luck", 0, size, dims="arm")
            pm.Normal("next_luck", 0, size, dims="arm")
        pm.Bernoulli("reward", logit_p=logit, dims="arm")
    return model
