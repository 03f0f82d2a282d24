"""Independent arms with conjugate priors. A hyperparameter is one number, or one per arm."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from ._labels import Labels, labels


def beta_bernoulli(arms: Labels, alpha: ArrayLike = 1.0, beta: ArrayLike = 1.0) -> pm.Model:
    """Clicks or conversions: each round is a success or a failure.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    alpha, beta : float or array
        The Beta prior of each arm's rate.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        p = pm.Beta("p", alpha, beta, dims="arm")
        pm.Bernoulli("reward", p, dims="arm")
    return model


def beta_binomial(
    arms: Labels, n: ArrayLike = 10, alpha: ArrayLike = 1.0, beta: ArrayLike = 1.0
) -> pm.Model:
    """Successes out of n trials a round.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    n : int or array
        The trials in a round.
    alpha, beta : float or array
        The Beta prior of each arm's rate.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        p = pm.Beta("p", alpha, beta, dims="arm")
        pm.Binomial("reward", n, p, dims="arm")
    return model


def beta_geometric(arms: Labels, alpha: ArrayLike = 3.0, beta: ArrayLike = 3.0) -> pm.Model:
    """Periods until a customer leaves, with chance p in each.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    alpha, beta : float or array
        The Beta prior of each arm's p.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        p = pm.Beta("p", alpha, beta, dims="arm")
        pm.Geometric("reward", p, dims="arm")
    return model


def beta_negative_binomial(
    arms: Labels, n: ArrayLike = 3, alpha: ArrayLike = 3.0, beta: ArrayLike = 3.0
) -> pm.Model:
    """Counts with a known dispersion: failures before the nth success.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    n : float or array
        The dispersion. The larger it is, the nearer the counts are to a Poisson's.
    alpha, beta : float or array
        The Beta prior of each arm's chance of a success.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        p = pm.Beta("p", alpha, beta, dims="arm")
        pm.NegativeBinomial("reward", n=n, p=p, dims="arm")
    return model


def gamma_poisson(arms: Labels, alpha: ArrayLike = 2.0, beta: ArrayLike = 1.0) -> pm.Model:
    """Counts of events.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    alpha, beta : float or array
        The shape and rate of the Gamma prior of each arm's mean count.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        rate = pm.Gamma("rate", alpha, beta, dims="arm")
        pm.Poisson("reward", rate, dims="arm")
    return model


def gamma_exponential(arms: Labels, alpha: ArrayLike = 3.0, beta: ArrayLike = 2.0) -> pm.Model:
    """Durations, where longer is better.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    alpha, beta : float or array
        The shape and rate of the Gamma prior of one over each arm's mean duration.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        rate = pm.Gamma("rate", alpha, beta, dims="arm")
        pm.Exponential("reward", rate, dims="arm")
    return model


def dirichlet_categorical(
    arms: Labels, worth: Sequence[float] = (1, 2, 3, 4, 5), concentration: float = 1.0
) -> pm.Model:
    """Ratings: a reward is the number of a category, from 0, and each category has a worth.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    worth : list of float
        What each category is worth.
    concentration : float
        The Dirichlet prior's count for each category.
    """
    with pm.Model(coords={"arm": labels(arms), "category": range(len(worth))}) as model:
        p = pm.Dirichlet("p", np.full(len(worth), concentration), dims=("arm", "category"))
        pm.Categorical("reward", p, dims="arm")
        pm.Deterministic("expected_reward", p @ np.array(worth, dtype=float), dims="arm")
    return model


def gaussian(
    arms: Labels, mu: ArrayLike = 0.0, sigma: ArrayLike = 1.0, noise: ArrayLike = 1.0
) -> pm.Model:
    """Measurements with known noise.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    mu, sigma : float or array
        The Normal prior of each arm's mean.
    noise : float or array
        The known standard deviation of a round.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        mean = pm.Normal("mean", mu, sigma, dims="arm")
        pm.Normal("reward", mean, noise, dims="arm")
    return model


def normal_inverse_gamma(
    arms: Labels,
    mu: ArrayLike = 0.0,
    kappa: ArrayLike = 1.0,
    alpha: ArrayLike = 3.0,
    beta: ArrayLike = 2.0,
) -> pm.Model:
    """Measurements with unknown noise.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    mu, kappa : float or array
        The prior mean of each arm, and how many rounds that is worth.
    alpha, beta : float or array
        The inverse-gamma prior of each arm's variance.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        variance = pm.InverseGamma("variance", alpha, beta, dims="arm")
        mean = pm.Normal("mean", mu, pm.math.sqrt(variance / kappa), dims="arm")
        pm.Normal("reward", mean, pm.math.sqrt(variance), dims="arm")
    return model
