"""Arms that teach us about each other."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from ._labels import Labels, labels


def hierarchical(
    arms: Labels, mu: float = -3.0, sigma: float = 1.5, spread: float = 0.5
) -> pm.Model:
    """Conversion rates that scatter, on the logit scale, around an unknown common level.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    mu, sigma : float
        The Normal prior of the common level, as a logit.
    spread : float
        The scale of the half-Normal prior of the arms' standard deviation around it.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        level = pm.Normal("level", mu, sigma)
        tau = pm.HalfNormal("tau", spread)
        z = pm.Normal("z", dims="arm")
        pm.Bernoulli("reward", logit_p=level + tau * z, dims="arm")
    return model


def hierarchical_gaussian(
    arms: Labels, mu: float = 0.0, sigma: float = 1.0, spread: float = 0.5, noise: float = 1.0
) -> pm.Model:
    """Measurements that scatter, by a known amount, around an unknown common level.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    mu, sigma : float
        The Normal prior of the common level.
    spread : float
        The standard deviation of the arms' means around it.
    noise : float
        The known standard deviation of a round.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        level = pm.Normal("level", mu, sigma)
        mean = pm.Normal("mean", level, spread, dims="arm")
        pm.Normal("reward", mean, noise, dims="arm")
    return model


def gaussian_process(
    arms: Labels,
    positions: ArrayLike | None = None,
    length_scale: float = 0.3,
    amplitude: float = 1.0,
    noise: float = 1.0,
) -> pm.Model:
    """Arms along a line, such as doses or prices, where neighbours are alike.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    positions : array, optional
        Where each arm lies. By default they are evenly spaced from 0 to 1.
    length_scale : float
        Of the squared-exponential kernel, in the units of ``positions``.
    amplitude : float
        The prior standard deviation of each arm's mean, around 0.
    noise : float
        The known standard deviation of a round.
    """
    names = labels(arms)
    points = (
        np.linspace(0, 1, len(names)) if positions is None else np.asarray(positions, dtype=float)
    )
    correlation = np.exp(-0.5 * (np.subtract.outer(points, points) / length_scale) ** 2)
    with pm.Model(coords={"arm": names}) as model:
        covariance = amplitude**2 * (correlation + 1e-6 * np.eye(len(names)))
        mean = pm.MvNormal("mean", np.zeros(len(names)), covariance, dims="arm")
        pm.Normal("reward", mean, noise, dims="arm")
    return model
