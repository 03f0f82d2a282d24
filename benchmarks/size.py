"""Very wide models beside nutpie. Each fit has a process of its own, for its peak memory."""

from common import cpu_seconds, data_file, run, show  # isort: skip

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import nutpie
import pandas as pd
import pymc as pm

import bayesbandit as bb


def pooled_logistic(is_peer, n_arms=100, n_features=100):
    rng, n = np.random.default_rng(0), 50 * n_arms
    x, arms = rng.standard_normal((n, n_features)) / n_features**0.5, rng.integers(n_arms, size=n)
    truth = rng.normal(size=n_features) + rng.normal(0, 0.5, (n_arms, n_features))
    clicks = (rng.logistic(size=n) < np.vecdot(truth[arms], x)).astype(int)
    with pm.Model(coords={"arm": range(n_arms)}) as model:
        offsets = pm.HalfNormal("tau", 0.5) * pm.Normal("z", shape=truth.shape)
        weights = pm.Normal("common", shape=n_features) + offsets
        if is_peer:
            pm.Bernoulli("y", logit_p=(weights[arms] * x).sum(axis=1), observed=clicks)
            return by_nutpie(model)
        pm.Bernoulli("reward", logit_p=weights @ pm.Data("x", x[0]), dims="arm")
    bandit = bb.Bandit(model, context=["x"], random_seed=0)
    bandit.update_from(pd.DataFrame(x).add_prefix("x_").assign(arm=arms, reward=clicks))
    return bandit.summary({"x": x[0]})


def upworthy_hierarchy(is_peer, n_tests=None):
    table = pd.read_csv(data_file("upworthy.csv"))
    tests = pd.factorize(table["test_id"])[0]
    table, tests = (a[tests < (n_tests or len(tests))] for a in (table, tests))
    with pm.Model(coords={"arm": range(len(table))}) as model:
        level, spread = pm.Normal("level", -4, 1), pm.HalfNormal("spread", 1)
        by_test = pm.Normal("by_test", level, spread, shape=len(set(tests)))
        logit = pm.Normal("logit", by_test[tests], pm.HalfNormal("tau", 0.5), dims="arm")
        if is_peer:
            pm.Binomial("y", table["impressions"], logit_p=logit, observed=table["clicks"])
            return by_nutpie(model)
        pm.Bernoulli("reward", logit_p=logit, dims="arm")
    bandit = bb.Bandit(model, random_seed=0)
    bandit.update_from(table.assign(arm=range(len(table))), reward="clicks", trials="impressions")
    return bandit.summary()


def by_nutpie(model):
    compiled = nutpie.compile_pymc_model(model)
    return nutpie.sample(compiled, chains=4, cores=1, save_warmup=False, progress_bar=False)


def measured(job):
    return cpu_seconds(job), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def compare(fit, **tenth):
    row = {}
    jobs = {"a tenth": partial(fit, False, **tenth), "ours": partial(fit, False)}
    for name, job in (jobs | {"nutpie": partial(fit, True)}).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row[f"{name} s"], row[f"{name} GB"] = pool.submit(measured, job).result()
    show(f"{fit.__name__}, from the model to a summary", [row])


def logistic():
    compare(pooled_logistic, n_arms=10)


def upworthy():
    compare(upworthy_hierarchy, n_tests=382)


def gaussian():
    rows = []
    for n_arms in 100, 1000, 10_000:
        rows.append({"arms": n_arms})
        for discount in 1, 0.99:
            bandit = bb.Bandit(bb.models.hierarchical_gaussian(n_arms), discount=discount)

            def play(bandit=bandit):
                for _ in range(200):
                    bandit.update(bandit.choose(), 0.5)

            play()
            rows[-1][f"discount {discount}, ms"] = cpu_seconds(play) / 200 * 1e3
    show("A round of hierarchical_gaussian", rows)


if __name__ == "__main__":
    run(logistic, upworthy, gaussian)
