"""What the benchmark scripts share. Import it first: it holds every library to one thread."""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", RAYON_NUM_THREADS="1")

import logging
import platform
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesbandit as bb

logging.getLogger("pymc").setLevel(logging.ERROR)


def data_file(name):
    if "BAYESBANDIT_DATA" not in os.environ:
        raise SystemExit(f"Set BAYESBANDIT_DATA to a folder that holds {name}.")
    return Path(os.environ["BAYESBANDIT_DATA"]) / name


def run(*parts):
    """The parts that the command line names, or all of them."""
    for part in [own for own in parts if own.__name__ in sys.argv] or parts:
        part()


def simulate(agents, worlds, **options):
    return bb.simulate(agents, worlds, **{"random_seed": 0, "progressbar": False} | options)


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def show(title, rows):
    print(f"\n{title} ({platform.machine()}, Python {platform.python_version()})")
    print(
        pd.DataFrame(rows).to_string(
            index=False, float_format=lambda x: f"{x:,.4g}" if x < 1e3 else f"{x:,.0f}"
        ),
        flush=True,
    )


class Problem:
    """A model, and a world drawn from its prior with every reward worked out beforehand."""

    def __init__(self, name, horizon, seed, arms=None):
        rng = np.random.default_rng(seed)
        n_arms = arms or (5 if name == "logistic" else 10)
        self.contexts = [None] * horizon
        self.context_names = ["x"] if name in ("logistic", "linear") else None
        self.model = (
            bb.models.linear(n_arms, 10) if name == "linear" else getattr(bb.models, name)(n_arms)
        )
        if self.context_names:
            self.x = self.model.contexts(rng, horizon)["x"]
            self.contexts = [{"x": row} for row in self.x]
            means = self.x @ rng.standard_normal((self.x.shape[1], n_arms))
        elif name == "hierarchical":
            means = rng.normal(-3, 1.5) + abs(rng.normal(0, 0.5)) * rng.standard_normal(n_arms)
        elif name == "mixture_prior":
            means = rng.normal(2.0 * (rng.random(n_arms) < 0.2), 0.3)
        else:
            means = rng.random(n_arms) if name == "beta_bernoulli" else rng.standard_normal(n_arms)
        means = expit(means) if name in ("hierarchical", "logistic") else means
        self.means = means = np.broadcast_to(means, (horizon, n_arms))
        if name == "student_t":
            rewards = means + 2 / rng.gamma(3) * rng.standard_t(4, (horizon, 1))
        elif name in ("linear", "mixture_prior"):
            rewards = means + rng.standard_normal((horizon, 1))
        else:
            rewards = 1.0 * (rng.random((horizon, 1)) < means)
        self.rewards = rewards.tolist()

    def bandit(self, seed=0):
        return bb.Bandit(self.model, context=self.context_names, random_seed=seed)

    def play(self, choose, update, horizon=None):
        """The CPU seconds of each round, and the regret."""
        stamps, arms = [time.process_time()], []
        for context, rewards in zip(self.contexts[:horizon], self.rewards, strict=False):
            arms.append(arm := choose(context))
            update(arm, rewards[arm], context)
            stamps.append(time.process_time())
        means = self.means[: len(arms)]
        return np.diff(stamps), float(np.sum(means.max(axis=1) - means[np.arange(len(arms)), arms]))

    def seconds_per_round(self, choose, update):
        """For rounds too short to time one by one."""

        def loop():
            for context, rewards in zip(self.contexts, self.rewards, strict=True):
                arm = choose(context)
                update(arm, rewards[arm], context)

        return cpu_seconds(loop) / len(self.rewards)
