"""Rewards that a Normal or a Poisson describes badly."""

from typing import Any

import pymc as pm

from ._labels import Labels, labels


def student_t(
    arms: Labels, mu: float = 0.0, sigma: float = 1.0, nu: float = 4.0, noise: float = 1.0
) -> pm.Model:
    """Measurements with outliers, and an unknown scale that all arms share.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    mu, sigma : float
        The Normal prior of each arm's mean.
    nu : float
        The degrees of freedom. Fewer allow wilder outliers.
    noise : float
        The prior mean of the scale.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        mean = pm.Normal("mean", mu, sigma, dims="arm")
        # Under a prior with mass near zero, tied rewards would leave no proper posterior.
        scale = pm.InverseGamma("scale", 3.0, 2.0 * noise)
        pm.StudentT("reward", nu=nu, mu=mean, sigma=scale, dims="arm")
    return model


def hurdle_revenue(
    arms: Labels,
    alpha: float = 1.0,
    beta: float = 9.0,
    mu: float = 2.0,
    sigma: float = 1.0,
    noise: float | None = None,
) -> pm.Model:
    """Revenue per visitor: most spend nothing, and the rest a log-normal amount.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    alpha, beta : float
        The Beta prior of each arm's chance of a purchase.
    mu, sigma : float
        The Normal prior of the mean of an amount's log.
    noise : float, optional
        The standard deviation of an amount's log. By default each arm learns its own.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        conversion = pm.Beta("conversion", alpha, beta, dims="arm")
        log_spend, spread = log_amounts(mu, sigma, noise)
        # The reward is never sampled by MCMC, and PyMC warns if it must find it a transform.
        pm.HurdleLogNormal(
            "reward", psi=conversion, mu=log_spend, sigma=spread, dims="arm", default_transform=None
        )
    return model


def log_amounts(mu: float, sigma: float, noise: float | None) -> tuple[Any, Any]:
    """Each arm's mean and standard deviation of the log of an amount."""
    log_spend = pm.Normal("log_spend", mu, sigma, dims="arm")
    if noise is not None:
        return log_spend, noise
    # It vanishes at zero, as tied amounts need, and has a limit, or their mean would be infinite.
    return log_spend, pm.Truncated("spread", pm.InverseGamma.dist(5.0, 2.5), upper=3.0, dims="arm")


def overdispersed_counts(arms: Labels, mu: float = 1.0, sigma: float = 1.0) -> pm.Model:
    """Counts that vary more than a Poisson allows, by an unknown amount.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    mu, sigma : float
        The Normal prior of the log of each arm's mean count.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        mean = pm.LogNormal("mean", mu, sigma, dims="arm")
        dispersion = pm.Gamma("dispersion", 2.0, 0.5)
        pm.NegativeBinomial("reward", mu=mean, alpha=dispersion, dims="arm")
    return model
