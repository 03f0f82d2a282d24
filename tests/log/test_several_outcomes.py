"""Several outcomes in calls, tables, the history and the saved file."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, assert_mean, build, draws_of

import bayesbandit as bb


def shop(options=("yes", "no")):
    def body():
        p, rate = pm.Beta("p", 1, 1, **ARM), pm.Gamma("rate", 2, 1, **ARM)
        pm.Bernoulli("bought", p, **ARM)
        pm.Poisson("calls", rate, **ARM)
        pm.Normal("votes", pm.Normal("mood", dims=("arm", "option")), dims=("arm", "option"))
        pm.Deterministic("expected_reward", p - 0.1 * rate, **ARM)

    return build(body, 2, option=options)


ALL = ["bought", "calls", "votes"]
HISTORY = pd.DataFrame(
    [["A", 1, np.nan, 0.5, -1], ["B", np.nan, 3, np.nan, np.nan], ["B", 0, np.nan, np.nan, np.nan]],
    columns=["arm", "bought", "calls", "votes_yes", "votes_no"],
)


def fed():
    bandit = bb.Bandit(shop(), bb.Uniform(), outcomes=ALL)
    bandit.update("A", {"bought": 1, "votes": [0.5, -1]})
    table = {"arm": "B", "Calls": ["3", "NA"], "conversion": [None, 0]}
    bandit.update_from(table, reward={"bought": "conversion"})
    return bandit


def test_they_survive_files_and_new_models(tmp_path):
    bandit, turned = fed(), shop(["no", "yes"])
    bandit.save(tmp_path / "bandit.nc")
    bandit.history.to_csv(tmp_path / "log.csv")
    (fresh := bb.Bandit(turned, bb.Uniform(), outcomes=ALL[::-1])).update_from(tmp_path / "log.csv")
    for own in (bandit, fresh, bb.load(tmp_path / "bandit.nc", turned), bandit.with_model(turned)):
        pd.testing.assert_frame_equal(own.history[HISTORY.columns], HISTORY)


def test_a_file_with_an_outcome_that_the_model_dropped_is_kept(tmp_path):
    def body():
        p = pm.Beta("p", 1, 1, **ARM)
        pm.Bernoulli("bought", p, **ARM)
        pm.Poisson("calls", p, **ARM)
        pm.Deterministic("expected_reward", p, **ARM)

    (bandit := fed()).save(path := tmp_path / "bandit.nc")
    bandit.with_model(build(body, 2)).save(path)
    assert "votes_no" in bb.load(tmp_path / "bandit.1.nc", shop()).history
    with pytest.raises(bb.DataError, match="history has the outcomes 'bought'"):
        bandit.with_model(bb.models.beta_bernoulli(["A", "B"]))


def test_unrelated_outcomes_take_totals():
    def body():
        p, rate = pm.Beta("p", 1, 1, **ARM), pm.Gamma("rate", 2, 1, **ARM)
        pm.Bernoulli("bought", p, **ARM)
        pm.Poisson("calls", rate, **ARM)
        pm.Deterministic("expected_reward", p - rate, **ARM)

    bandit = bb.Bandit(build(body, 2), outcomes=ALL[:2], random_seed=0)
    totals = {"arm": ["A", "B"], "n": [8, 3], "bought": [3, None], "calls": [13, 0]}
    bandit.update_from(totals, trials="n")
    tree = bandit.posterior()
    assert_mean(draws_of(tree, "p"), [4 / 10, 1 / 2], 1500)
    assert_mean(draws_of(tree, "rate"), [15 / 9, 2 / 4], 1500)


def test_outcomes_that_depend_on_each_other_do_not():
    bandit = bb.Bandit(bb.models.bought_then_spent(["A", "B"]))
    with pytest.raises(bb.DataError, match="'spend' depends on 'bought'"):
        bandit.update_from({"arm": ["A"], "n": 9, "bought": 2, "spend": 30.0}, trials="n")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"bought": [1, None], "calls": [0, None]}, {}, "Row 1: There is no outcome"),
        ({"bought": [1, 2]}, {}, "Row 1: The bought 2 is impossible"),
        ({"calls": [3], "n": [2]}, {"trials": "n"}, "'votes' is a vector"),
        ({"reward": [1]}, {}, "none of the columns 'bought'"),
        ({"sale": [1]}, {"reward": "sale"}, "reward={'bought': 'sale'}"),
        ({"sale": [1]}, {"reward": {"sold": "sale"}}, "Unknown outcome 'sold'"),
        ({"calls": [1]}, {"reward": {"bought": "sale"}}, "no column 'sale'"),
        ({"calls": [1]}, {"reward": {"bought": "calls"}}, "different columns"),
    ],
)
def test_a_bad_table_changes_nothing(table, options, message):
    bandit = fed()
    with pytest.raises(bb.DataError, match=message):
        bandit.update_from({"arm": "A"} | table, **options)
    assert len(bandit.history) == 3
