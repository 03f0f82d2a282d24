"""Set-ups whose mean regret after 1,000 rounds is known from elsewhere.

PAPERS has figures from Russo and Van Roy, "Learning to Optimize via Information-Directed Sampling"
(2014 preprint, Table 1 and §9.2) and "Learning to Optimize via Posterior Sampling" (2014, §8).
PLAIN has what plain.py prints, which does not use the library, and is in no paper.
"""

from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import stats

import bayesbandit as bb

RARE = [50, 100, 200]


class Row(NamedTuple):
    setup: str
    name: str
    regret: float
    error: float
    policy: bb.Policy = bb.Thompson()
    prior: tuple = ()


PAPERS = [
    Row("Bernoulli", "Thompson", 28.5, 0.46),
    Row("Bernoulli", "BayesUCB", 23.1, 0.43, bb.BayesUCB()),
    Row("Bernoulli", "IDS", 18.2, 0.55, bb.IDS()),
    Row("Bernoulli", "UCB1", 131.3, 0.61, bb.UCB1()),
    Row("Gaussian", "Thompson", 66.8, 0.97),
    Row("Gaussian", "BayesUCB", 62.3, 0.97, bb.BayesUCB()),
    # No error was published, so four of these allow 3%.
    Row("linear", "Thompson", 97.5, 0.03 * 97.5 / 4),
]
PLAIN = [
    Row("Gaussian", "UCB", 118.4, 0.57, bb.UCB(0.05, 1)),
    Row("Gaussian", "HoeffdingUCB", 191.0, 0.60, bb.HoeffdingUCB(0.05, 1)),
    Row("Gaussian", "prior N(0, 0.1²)", 155.0, 3.4, prior=(0, 0.1)),
    Row("Gaussian", "prior N(0, 10²)", 76.1, 0.46, prior=(0, 10)),
    Row("Gaussian", "prior N(-3, 1)", 530.9, 8.7, prior=(-3, 1)),
    Row("Gaussian", "prior N(3, 1)", 105.6, 0.42, prior=(3, 1)),
    Row("Gaussian", "true prior", 68.5, 0.51),
    Row("rare clicks", "true priors", 2.78, 0.04, prior=(1, RARE)),
    Row("rare clicks", "uniform priors", 5.20, 0.05),
]
ROWS = PAPERS + PLAIN


def linear(rng):
    features = rng.uniform(-1, 1, (100, 10)) / np.sqrt(10)
    with pm.Model(coords={"arm": range(100)}) as model:
        pm.Normal("reward", features @ pm.Normal("theta", 0, np.sqrt(10), shape=10), dims="arm")
    return model


def final_regret(agent, world, replications, seed):
    study = bb.simulate(
        agent, world, horizon=1000, replications=replications, random_seed=seed, progressbar=False
    )
    return study["regret"].values[0, 0, :, -1]


def measure(row, replications):
    """Our mean regret, and its standard error."""
    if row.setup == "linear":
        models = [linear(np.random.default_rng(seed)) for seed in range(replications // 25)]
        regret = [final_regret(m, m, 25, seed).mean() for seed, m in enumerate(models)]
    else:
        make = bb.models.gaussian if row.setup == "Gaussian" else bb.models.beta_bernoulli
        world = make(3, 1, RARE) if row.setup == "rare clicks" else make(10)
        agent = bb.Bandit(make(len(world.coords["arm"]), *row.prior), row.policy)
        regret = final_regret(agent, world, replications, 0)
    return np.mean(regret), stats.sem(regret)
