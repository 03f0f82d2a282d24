"""Small tools, and answers worked out without the library."""

from string import ascii_uppercase

import numpy as np
import pandas as pd
import pymc as pm

import bayesbandit as bb
from bayesbandit.inference.engines import choose_engine
from bayesbandit.inference.posterior import Posterior

ARM = {"dims": "arm"}
both_paths = ["conjugate", "mcmc"]


def build(body, arms=3, **coords):
    """The model that ``body`` writes, with arms A, B, C, ..."""
    labels = list(ascii_uppercase[:arms]) if isinstance(arms, int) else arms
    with pm.Model(coords={"arm": labels, **coords}) as model:
        body()
    return model


def log_of(**rewards):
    rows = [(arm, reward) for arm, values in rewards.items() for reward in values]
    return pd.DataFrame(rows, columns=["arm", "reward"])


def frequencies(bandit, n, **arguments):
    choices = [bandit.choose(**arguments) for _ in range(n)]
    return np.array([choices.count(arm) / n for arm in bandit.arms])


def grid_prob_best(log_densities):
    """P(best) of independent arms, from their log densities on one rising grid of values."""
    mass = np.exp(log_densities - np.max(log_densities, axis=1, keepdims=True))
    mass /= mass.sum(axis=1, keepdims=True)
    below = mass.cumsum(axis=1) - mass / 2
    p = [mass[a] @ np.delete(below, a, axis=0).prod(axis=0) for a in range(len(mass))]
    return np.array(p) / sum(p)


def assert_mean(samples, expected, effective=None):
    """The mean along the first axis is within 4.5 standard errors of ``expected``."""
    samples = np.asarray(samples, dtype=float)
    error = samples.std(axis=0) / np.sqrt(effective or len(samples))
    np.testing.assert_array_less(np.abs(samples.mean(axis=0) - expected), 4.5 * error + 1e-9)


def draws_of(tree, name, group="posterior"):
    values = tree[group][name].values
    return values.reshape(-1, *values.shape[2:])


def simulate(agents, worlds, **options):
    return bb.simulate(agents, worlds, **{"random_seed": 0, "progressbar": False} | options)


def prior_of(problem, inference, replications=1, seed=0):
    engine = choose_engine(problem, inference)
    return Posterior.prior(engine, replications, np.random.default_rng(seed))


def are_close(first, second):
    """For the states of exact posteriors."""
    return all(np.allclose(a, b, rtol=1e-7, atol=1e-8) for a, b in zip(first, second, strict=True))
