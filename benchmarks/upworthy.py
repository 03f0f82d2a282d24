"""Which prior suits real headline tests? Priors are fitted to some tests and played on the rest.

Data: The Upworthy Research Archive (Matias, Munger, Aubin Le Quéré and Ebersole 2021, CC BY 4.0).
"""

from common import data_file, run, show, simulate  # isort: skip

import numpy as np
import pandas as pd
from scipy import special

import bayesbandit as bb

table = pd.read_csv(data_file("upworthy.csv"))
table = table[table.groupby("test_id")["arm"].transform("size") == 4]
table = table.assign(rate=table["clicks"] / table["impressions"])
is_past = table["test_id"].factorize()[0] % 2 == 0
past, future = table[is_past], table[~is_past]

rate = (past["clicks"] + 0.5) / (past["impressions"] + 1)
strength = rate.mean() * (1 - rate.mean()) / rate.var() - 1
alpha, beta = strength * rate.mean(), strength * (1 - rate.mean())
by_test = special.logit(rate).groupby(past["test_id"])
level, sigma, spread = by_test.mean().mean(), by_test.mean().std(), np.sqrt(by_test.var().mean())

flat, fitted = bb.models.beta_bernoulli(4), bb.models.beta_bernoulli(4, alpha, beta)
pooled = bb.models.hierarchical(4, level, sigma, spread)
observed, true = (
    bb.studies.world_from_table(future, experiment="test_id", **columns)
    for columns in [{"reward": "rate"}, {"reward": "clicks", "trials": "impressions"}]
)


def compare(agents, worlds, replications):
    options = {"horizon": 10_000, "replications": replications, "batch": 10}
    study = simulate({"flat": flat} | agents, worlds, **options)
    rows = bb.studies.summarize(study, "flat").drop(columns=["q5", "q50", "q95"])
    show(f"Clicks lost in 10,000 impressions, {replications:,} times", rows.reset_index())


def noise():
    print(f"{past['test_id'].nunique()} tests to fit, {future['test_id'].nunique()} to play")
    print(f"Beta({alpha:.2f}, {beta:.0f}); level N({level:.2f}, {sigma:.2f}), spread {spread:.2f}")
    study = simulate(flat, {"observed": observed, "true": true}, horizon=1, replications=20_000)
    before, after = study["true_value"].var("arm").mean("replication").values.ravel()
    print(f"{1 - after / before:.0%} of the variance within a test is noise")


def policies():
    others = {"KLUCB": bb.KLUCB(), "UCB": bb.UCB(), "even split": bb.Uniform()}
    compare({name: bb.Bandit(flat, policy) for name, policy in others.items()}, true, 1000)


def fitted_beta():
    compare({"fitted Beta": fitted}, {"observed rates": observed, "true rates": true}, 4000)


def hierarchy():
    agents = {
        "flat, 3 draws": bb.Bandit(flat, bb.Thompson(draws=3)),
        "hierarchical": pooled,
        "hierarchical, 3 draws": bb.Bandit(pooled, bb.Thompson(draws=3)),
    }
    for name, world in {"true rates": true, "the hierarchy itself": pooled}.items():
        compare(agents, {name: world}, 500)


if __name__ == "__main__":
    run(noise, policies, fitted_beta, hierarchy)
