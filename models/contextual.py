"""Arms whose worth depends on a context. Declare it, as in Bandit(model, context=["x"])."""

from collections.abc import Hashable
from functools import partial

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from ._labels import Labels, labels


def linear(
    arms: Labels,
    features: Labels = 5,
    sigma: float = 1.0,
    noise: float | None = 1.0,
    intercept: bool = False,
) -> pm.Model:
    """A linear regression on x for each arm.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    features : int or list
        How many numbers the context ``x`` has, or their labels.
    sigma : float
        The standard deviation of each weight's Normal prior, around 0.
    noise : float or None
        The standard deviation of a round. With None it is learnt, as one for all arms.
    intercept : bool
        Give each arm one, with a prior ten times as wide as a weight's.
    """
    names = labels(features)
    with pm.Model(coords={"arm": labels(arms), "feature": names}) as model:
        x = pm.Data("x", np.zeros(len(names)), dims="feature")
        weights = pm.Normal("weights", 0.0, sigma, dims=("arm", "feature"))
        mean = weights @ x
        if intercept:
            mean += pm.Normal("intercept", 0.0, 10.0 * sigma, dims="arm")
        pm.Normal(
            "reward", mean, pm.LogNormal("noise", 0.0, 2.0) if noise is None else noise, dims="arm"
        )
    model.contexts = partial(normal_contexts, n_features=len(names))
    return model


def logistic(
    arms: Labels, features: Labels = 5, sigma: float = 1.0, intercept: bool = False
) -> pm.Model:
    """A logistic regression on x for each arm.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    features : int or list
        How many numbers the context ``x`` has, or their labels.
    sigma : float
        The standard deviation of each weight's Normal prior, around 0.
    intercept : bool
        Give each arm one, with the prior Normal(0, 2.5).
    """
    names = labels(features)
    with pm.Model(coords={"arm": labels(arms), "feature": names}) as model:
        x = pm.Data("x", np.zeros(len(names)), dims="feature")
        weights = pm.Normal("weights", 0.0, sigma, dims=("arm", "feature"))
        logit = weights @ x
        if intercept:
            logit += pm.Normal("intercept", 0.0, 2.5, dims="arm")
        pm.Bernoulli("reward", logit_p=logit, dims="arm")
    model.contexts = partial(normal_contexts, n_features=len(names))
    return model


def segmented(
    arms: Labels, segments: Labels = 3, alpha: ArrayLike = 1.0, beta: ArrayLike = 1.0
) -> pm.Model:
    """A conversion rate for each arm in each group of visitors. The context is ``segment``.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    segments : int or list
        How many groups, or their labels.
    alpha, beta : float or array
        The Beta prior of each rate.
    """
    names = labels(segments)
    with pm.Model(coords={"arm": labels(arms), "group": names}) as model:
        segment = pm.Data("segment", np.array(0))
        p = pm.Beta("p", alpha, beta, dims=("group", "arm"))
        pm.Bernoulli("reward", p[segment], dims="arm")
    model.contexts = partial(even_segments, names=names)
    return model


def even_segments(rng: np.random.Generator, n: int, names: list[Hashable]) -> dict[str, np.ndarray]:
    return {"segment": rng.choice(np.array(names), n)}


def normal_contexts(rng: np.random.Generator, n: int, n_features: int) -> dict[str, np.ndarray]:
    return {"x": rng.standard_normal((n, n_features))}
