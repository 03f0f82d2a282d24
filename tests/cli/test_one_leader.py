"""The headline, the table, the JSON and Python name one leader, and give one verdict."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.cli import main

JOB = "advise beta_bernoulli log.csv --trials n --seed 0"
NAMED = r"(?:[Aa]rm '?(\w+)'? (?:leads|is )|Settling on arm (\w+))"


@pytest.fixture
def advise(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def advise(options):
        assert main([*JOB.split(), *options.split()]) == 0
        return capsys.readouterr().out

    return advise


def assert_one_leader(advise, log, options=""):
    pd.DataFrame(log).to_csv("log.csv", index=False)
    report = json.loads(advise(f"{options} --json --state s.nc"))
    leader, table = report["best_arm"], pd.DataFrame(report["arms"]).set_index("arm")
    assert {"".join(name) for name in re.findall(NAMED, report["conclusion"])} <= {leader}
    assert report["verdict"]["arm"] in (None, leader)
    assert table.loc[leader, "expected_loss"] == table["expected_loss"].min()
    means = table["mean"].drop(report["retired"])
    assert means[leader] == (means.min() if report["minimize"] else means.max())

    bandit = bb.load("s.nc", bb.models.beta_bernoulli(log["arm"]))
    verdict, summary = bandit.verdict(), bandit.summary()
    assert (vars(verdict), str(verdict)) == (report["verdict"], report["conclusion"])
    np.testing.assert_allclose(summary, table[summary.columns])
    return leader


def test_the_first_of_equal_arms_leads(advise):
    assert assert_one_leader(advise, {"arm": ["A", "B"], "reward": 0, "n": 1}) == "A"


def test_the_leader_need_not_be_the_likeliest_best(advise):
    log = {
        "arm": list("ABCDEFGHIJKLM"),
        "reward": [0] * 10 + [5, 5200, 5200],
        "n": [10_000] * 10 + [10, 10_000, 10_000],
    }
    assert assert_one_leader(advise, log) == "L"
    first, second = re.findall(r"^([A-M]) +\d+ ", advise(""), re.M)[:2]
    assert (first, second) == ("L", "K")


@pytest.mark.parametrize("seed", range(12))
def test_random_logs_with_ties_and_close_races(advise, seed):
    rng = np.random.default_rng(seed)
    arms = list("ABCDE"[: rng.integers(3, 6)])
    n = rng.choice(rng.choice([2, 40, 4000], 2), len(arms))
    log = {"arm": arms, "reward": n // 2 + rng.integers(-1, 2, len(arms)), "n": n}
    options = rng.choice(["", "--minimize"]) + rng.choice(["", " --retire A"])
    assert_one_leader(advise, log, options)
