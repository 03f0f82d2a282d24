"""Shorter versions of benchmarks/reproduce.py: mean regret after 1,000 rounds."""

import numpy as np
import pytest
from helpers import simulate
from published import PAPERS, PLAIN, ROWS, measure

import bayesbandit as bb

COSTLY = {"IDS": 120, "BayesUCB": 1000}
QUICK = [PAPERS[0], PLAIN[0]]


def matches(row):
    mean, error = measure(row, 500 if row.setup == "linear" else COSTLY.get(row.name, 2000))
    return abs(mean - row.regret) < 4 * np.hypot(error, row.error)


@pytest.mark.parametrize(
    "row",
    [row if row in QUICK else pytest.param(row, marks=pytest.mark.slow) for row in ROWS],
    ids=lambda row: f"{row.setup}: {row.name}",
)
def test_regret_matches(row):
    assert matches(row)


@pytest.mark.parametrize("row", PAPERS[1:3], ids=lambda row: row.name)
def test_thompson_sampling_does_not_pass_for_a_better_policy(row):
    assert not matches(row._replace(policy=bb.Thompson()))


@pytest.mark.slow
def test_bayes_ucb_beats_thompson_sampling_on_the_same_gaussian_arms():
    # Their published regrets are too close to tell them apart without pairing.
    model = bb.models.gaussian(10)
    agents = {"Thompson": model, "BayesUCB": bb.Bandit(model, bb.BayesUCB())}
    study = simulate(agents, model, horizon=1000, replications=2000)
    assert bb.studies.summarize(study, "Thompson", ci_prob=0.999)["difference_ub"].iloc[1] < 0
