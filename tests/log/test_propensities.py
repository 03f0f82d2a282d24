"""The chance with which each arm was played stays with its row."""

import numpy as np
import pytest

import bayesbandit as bb

MODEL = bb.models.beta_bernoulli(["A", "B"])


def test_they_are_kept_from_calls_and_tables_and_saved(tmp_path):
    bandit = bb.Bandit(MODEL)
    bandit.update("A", 1)
    assert "propensity" not in bandit.history
    bandit.update("A", 1, propensity=0.25)
    bandit.update("B", 0)
    bandit.update_from(
        {"arm": ["B"], "reward": [1], "n": [3], "p": [1]}, trials="n", propensity="p"
    )
    bandit.update_from(bb.Bandit(MODEL, bb.Uniform()).assign(1).assign(reward=0))
    bandit.save(tmp_path / "bandit.nc")
    bb.load(tmp_path / "bandit.nc", MODEL).history.to_csv(tmp_path / "log.csv")
    (other := bb.Bandit(MODEL)).update_from(tmp_path / "log.csv")
    np.testing.assert_array_equal(other.history["propensity"], [np.nan, 0.25, np.nan, 1, 1, 0.5])


@pytest.mark.parametrize("bad", [-0.1, 25, np.inf])
def test_what_is_no_chance_is_refused(bad):
    bandit = bb.Bandit(MODEL)
    with pytest.raises(ValueError, match="propensity"):
        bandit.update("A", 1, propensity=bad)
    with pytest.raises(bb.DataError, match="Row 1: 'propensity' holds"):
        bandit.update_from({"arm": ["A", "B"], "reward": [1, 0], "propensity": [None, bad]})
    assert bandit.history.empty


def test_a_row_whose_propensity_was_rounded_to_zero_counts_without_it(tmp_path, caplog):
    (tmp_path / "log.csv").write_text("arm,reward,propensity\nA,1,0.00\nB,0,0.99\n")
    (bandit := bb.Bandit(MODEL)).update_from(tmp_path / "log.csv")
    np.testing.assert_array_equal(bandit.history["propensity"], [np.nan, 0.99])
    assert "rounded to 0 in 1 rows" in caplog.text


def test_only_the_exact_names_are_defaults():
    bandit = bb.Bandit(MODEL)
    bandit.update_from({"arm": ["A"], "reward": 1, "Repeats": 5, "Propensity": 0.5})
    assert bandit.history.to_dict("list") == {
        "arm": ["A"],
        "reward": [1],
        "repeats": [1],
        "period": [0],
    }
