"""Arms whose worth depends on a vector of features, x. Declare it: Bandit(model, context=["x"])."""

from functools import partial

import numpy as np
import pymc as pm

from ._labels import Labels, labels


def linear(arms: Labels, features: Labels = 5, sigma: float = 1.0, noise: float = 1.0) -> pm.Model:
    """A linear regression for each arm, with known noise."""
    names = labels(features)
    with pm.Model(coords={"arm": labels(arms), "feature": names}) as model:
        x = pm.Data("x", np.zeros(len(names)), dims="feature")
        weights = pm.Normal("weights", 0.0, sigma, dims=("arm", "feature"))
        pm.Normal("reward", weights @ x, noise, dims="arm")
    model.contexts = partial(normal_contexts, n_features=len(names))
    return model


def logistic(arms: Labels, features: Labels = 5, sigma: float = 1.0) -> pm.Model:
    """A logistic regression for each arm."""
    names = labels(features)
    with pm.Model(coords={"arm": labels(arms), "feature": names}) as model:
        x = pm.Data("x", np.zeros(len(names)), dims="feature")
        weights = pm.Normal("weights", 0.0, sigma, dims=("arm", "feature"))
        pm.Bernoulli("reward", logit_p=weights @ x, dims="arm")
    model.contexts = partial(normal_contexts, n_features=len(names))
    return model


def normal_contexts(rng: np.random.Generator, n: int, n_features: int) -> dict[str, np.ndarray]:
    return {"x": rng.standard_normal((n, n_features))}
