"""Regret beside figures from elsewhere, and MCMC's regret beside the exact path's."""

from common import run, show, simulate  # isort: skip

import numpy as np
from published import PAPERS, ROWS, measure
from scipy import stats

import bayesbandit as bb


def published():
    rows = []
    for row in ROWS:
        mean, error = measure(row, 1000 if row.name == "IDS" else 4000)
        z = (mean - row.regret) / np.hypot(error, row.error)
        rows.append(
            {
                "set-up": row.setup,
                "agent": row.name,
                "source": "paper" if row in PAPERS else "plain.py",
                "theirs": row.regret,
                "ours": mean,
                "se": error,
                "z": z,
            }
        )
    show("Mean regret after 1,000 rounds", rows)


def forced_mcmc():
    rows = []
    for name in ("beta_bernoulli", "gaussian"):
        model = getattr(bb.models, name)(10)
        sampled, exact = (
            simulate(agent, model, horizon=1000, replications=n)["regret"].values[0, 0, :, -1]
            for agent, n in [(bb.Bandit(model, inference="mcmc"), 500), (model, 20_000)]
        )
        starved = np.sum(sampled > np.quantile(exact, 0.99))
        rows.append(
            {
                "model": name,
                "exact": exact.mean(),
                "mcmc": sampled.mean(),
                "se": stats.sem(sampled),
                "above the 99th percentile": starved,
                "p": stats.binomtest(starved, 500, 0.01, "greater").pvalue,
            }
        )
    show("500 runs of 1,000 rounds forced onto MCMC", rows)


if __name__ == "__main__":
    run(published, forced_mcmc)
