"""A retired arm is out of every choice, and keeps its data."""

import copy
import pickle

import numpy as np
import pytest
from helpers import both_paths

import bayesbandit as bb

MODEL = bb.models.beta_bernoulli(["A", "B", "C"])


def with_leader_retired(**options):
    bandit = bb.Bandit(MODEL, random_seed=0, **options)
    bandit.update("A", 1, repeats=50)
    bandit.update("B", 1)
    bandit.prob_best()
    bandit.retire("A")
    return bandit


@pytest.mark.parametrize("inference", both_paths)
def test_it_is_out_of_choices_and_of_prob_best(inference):
    bandit = with_leader_retired(inference=inference)
    # Beta(2, 1) beats Beta(1, 1) two times in three.
    for chances in (bandit.prob_best(), bandit.traffic_split()):
        np.testing.assert_allclose(chances, [0, 2 / 3, 1 / 3], atol=0.018)
    assert {bandit.choose() for _ in range(60)} == set(bandit.assign(60)["arm"]) == {"B", "C"}
    assert bandit.choose(available=["A", "C"]) == "C"
    bandit.update("A", 0)
    assert bandit.view().log.pulls().tolist() == [51, 1, 0]


def test_it_survives_copies_files_and_new_models(tmp_path):
    bandit = with_leader_retired()
    bandit.save(path := tmp_path / "bandit.nc")
    wider = bb.models.beta_bernoulli(["D", "C", "B", "A"])
    others = [copy.copy(bandit), pickle.loads(pickle.dumps(bandit)), bb.load(path, wider)]
    assert [other.retired for other in [*others, bandit.with_model(wider)]] == [["A"]] * 4
    view = bandit.view()
    bandit.retire("B")
    assert (view.active.tolist(), others[0].retired) == ([False, True, True], ["A"])


def test_a_stale_save_does_not_bring_it_back(tmp_path):
    bandit, path = with_leader_retired(), tmp_path / "bandit.nc"
    stale = copy.copy(bandit)
    bandit.retire("C")
    bandit.save(path)
    stale.save(path)
    assert stale.retired == bandit.retired


def test_refusals_change_nothing():
    bandit = with_leader_retired()
    with pytest.raises(bb.DataError, match="Unknown arm 'Z'"):
        bandit.retire("B", "Z")
    with pytest.raises(bb.DataError, match="every arm"):
        bandit.retire("B", "C")
    with pytest.raises(bb.DataError, match=r"available arm is retired.*'B', 'C'"):
        bandit.choose(available=["A"])
    assert bandit.retired == ["A"]
