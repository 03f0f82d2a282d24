"""`fit_prior` on every Upworthy test, beside nutpie on the same hierarchy written by hand.

Both compile and then draw as many chains of the same length. A number on the command line limits
the tests. Data: The Upworthy Research Archive (Matias, Munger, Aubin Le Quéré and Ebersole 2021,
CC BY 4.0).
"""

from common import data_file, show  # isort: skip

import sys
import time

import arviz as az
import nutpie
import pandas as pd
import pymc as pm

import bayesbandit as bb

SHARED, SAMPLER = ["mu", "sigma", "tau"], {"draws": 500, "chains": 2}

table = pd.read_csv(data_file("upworthy.csv"))
table = table[table["test_id"].factorize()[0] < int(sys.argv[1] if sys.argv[1:] else len(table))]
test, tests = table["test_id"].factorize()


def hyperpriors():
    return pm.Normal("mu", -4, 2), pm.HalfNormal("sigma", 1), pm.HalfNormal("tau", 1)


def ours():
    with pm.Model(coords={"arm": range(4)}) as model:
        mu, sigma, tau = hyperpriors()
        logit = pm.Normal("logit", pm.Normal("level", mu, sigma), tau, dims="arm")
        pm.Bernoulli("reward", logit_p=logit, dims="arm")
    columns = {"experiment": "test_id", "reward": "clicks", "trials": "impressions"}
    return bb.fit_prior(model, table, shared=SHARED, random_seed=0, **columns, **SAMPLER).idata


def by_hand():
    with pm.Model() as model:
        mu, sigma, tau = hyperpriors()
        level = pm.Normal("level", mu, sigma, shape=len(tests))
        logit = pm.Normal("logit", level[test], tau)
        n, clicks = table["impressions"].to_numpy(), table["clicks"].to_numpy()
        pm.Binomial("clicks", n, logit_p=logit, observed=clicks)
    compiled = nutpie.compile_pymc_model(model, var_names=SHARED)
    return nutpie.sample(compiled, seed=0, progress_bar=False, save_warmup=False, **SAMPLER)


rows = []
for name, fit in {"nutpie, by hand": by_hand, "fit_prior": ours}.items():
    start, cpu = time.perf_counter(), time.process_time()
    idata = fit()
    row = {"fit": name, "seconds": time.perf_counter() - start, "CPU s": time.process_time() - cpu}
    row["ratio"] = row["seconds"] / (rows[0] if rows else row)["seconds"]
    summary = az.summary(idata, var_names=SHARED, round_to="none")
    rows.append(row | summary["mean"].to_dict() | {"least ESS": summary["ess_bulk"].min()})
show(f"{len(tests):,} tests with {len(table):,} headlines; the target is a ratio of 2", rows)
