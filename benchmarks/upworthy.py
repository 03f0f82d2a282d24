"""Which prior suits real headline tests? Priors are fitted to some tests and played on the rest.

Data: The Upworthy Research Archive (Matias, Munger, Aubin Le Quéré and Ebersole 2021, CC BY 4.0).
"""

from common import data_file, show, simulate  # isort: skip

import numpy as np
import pandas as pd
from scipy import special

import bayesbandit as bb

table = pd.read_csv(data_file("upworthy.csv"))
table = table[table.groupby("test_id")["arm"].transform("size") == 4]
is_past = table["test_id"].factorize()[0] % 2 == 0
past, future = table[is_past], table[~is_past]

rate = (past["clicks"] + 0.5) / (past["impressions"] + 1)
strength = rate.mean() * (1 - rate.mean()) / rate.var() - 1
alpha, beta = strength * rate.mean(), strength * (1 - rate.mean())
by_test = special.logit(rate).groupby(past["test_id"])
level, sigma, spread = by_test.mean().mean(), by_test.mean().std(), np.sqrt(by_test.var().mean())

flat = bb.models.beta_bernoulli(4)
agents = {
    "flat": flat,
    "fitted Beta": bb.models.beta_bernoulli(4, alpha, beta),
    "hierarchical": bb.models.hierarchical(4, level, sigma, spread),
    "UCB": bb.Bandit(flat, bb.UCB()),
    "KLUCB": bb.Bandit(flat, bb.KLUCB()),
    "even split": bb.Bandit(flat, bb.Uniform()),
}
world = bb.studies.world_from_table(
    future, experiment="test_id", reward="clicks", trials="impressions"
)
study = simulate(agents, world, horizon=10_000, replications=400, batch=10)

print(f"{past['test_id'].nunique()} tests to fit, {future['test_id'].nunique()} to play")
print(f"Beta({alpha:.2f}, {beta:.0f}); level N({level:.2f}, {sigma:.2f}), spread {spread:.2f}")
show(
    "Clicks lost in 10,000 impressions",
    bb.studies.summarize(study, "flat").droplevel("world").reset_index(),
)
