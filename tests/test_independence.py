"""Unseeded copies choose independently, and seeded ones exactly alike."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_mean, both_paths

import bayesbandit as bb

MODEL = bb.models.beta_bernoulli(2)
CLONES = {
    "load": lambda bandit, path: bb.load(path, MODEL),
    "copy": lambda bandit, path: copy.copy(bandit),
    "deepcopy": lambda bandit, path: copy.deepcopy(bandit),
    "pickle": lambda bandit, path: pickle.loads(pickle.dumps(bandit)),
    "with_model": lambda bandit, path: bandit.with_model(MODEL),
}


def choices(bandit):
    return (*(bandit.choose() for _ in range(64)), *bandit.assign(64)["arm"])


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("way", CLONES)
@pytest.mark.parametrize("random_seed", [None, 0])
def test_copies_share_their_choices_only_if_seeded(tmp_path, inference, way, random_seed):
    bandit = bb.Bandit(MODEL, inference=inference, random_seed=random_seed)
    bandit.save(path := tmp_path / "bandit.nc")
    distinct = {choices(CLONES[way](bandit, path)) for _ in range(3)}
    assert len(distinct) == (3 if random_seed is None else 1)


def test_a_stateless_server_splits_its_traffic(tmp_path):
    bb.Bandit(MODEL).save(path := tmp_path / "bandit.nc")
    assert {bb.load(path, MODEL).choose() for _ in range(40)} == {0, 1}


def test_load_takes_a_new_seed(tmp_path):
    bandit = bb.Bandit(MODEL, random_seed=0)
    bandit.update(0, 1)
    bandit.save(path := tmp_path / "bandit.nc")
    first, again, other = (choices(bb.load(path, MODEL, random_seed=s)) for s in (1, 1, 2))
    assert again == first not in (other, choices(bandit))
    assert_mean([bb.load(path, MODEL, random_seed=s).choose() for s in range(60)], 1 / 3)


FORKING = """
import os, bayesbandit as bb
model = bb.models.beta_bernoulli(2)
bandits = [
    bb.Bandit(model, inference=inference, random_seed=seed)
    for inference in ("conjugate", "mcmc") for seed in (None, 0)
]
for bandit in bandits:
    bandit.choose()
for _ in range(3):
    if not os.fork():
        print(*("".join(str(b.choose()) for _ in range(64)) for b in bandits), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_forked_workers_choose_independently_unless_seeded():
    printed = subprocess.check_output([sys.executable, "-W", "ignore", "-c", FORKING], text=True)
    by_bandit = np.array([line.split() for line in printed.splitlines()]).T
    assert [len(set(choices)) for choices in by_bandit] == [3, 1, 3, 1]


def test_a_look_changes_no_later_assignment_even_across_a_save(tmp_path):
    """Many choices move a sampler, so the moment of a first look could matter."""
    looker, twin = (bb.Bandit(MODEL, inference="mcmc", random_seed=0) for _ in "ab")
    for bandit in (looker, twin):
        bandit.update(0, 1)
    before = looker.prob_best()
    assert [looker.choose() for _ in range(600)] == [twin.choose() for _ in range(600)]
    twin.save(tmp_path / "bandit.nc")
    assigned = [b.assign(50) for b in (looker, twin, bb.load(tmp_path / "bandit.nc", MODEL))]
    assert all(frame.equals(assigned[0]) for frame in assigned)
    assert before.equals(looker.prob_best())
