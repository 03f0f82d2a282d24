"""Columns are matched by name, and one bandit's history is another's log."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, build

import bayesbandit as bb


def contexts_of(features, columns):
    bandit = bb.Bandit(bb.models.linear(2, features), context=["x"])
    table = {"arm": [0], "reward": [1]} | {name: [i] for i, name in enumerate(columns)}
    bandit.update_from(table, context={"x": columns})
    return bandit.history[features].iloc[0].tolist()


@pytest.mark.parametrize("columns", [["Net Income", "Age"], [" net_income", "AGE "]])
def test_context_columns_are_matched_by_name(columns):
    assert contexts_of(["age", "net_income"], columns) == [1, 0]


def test_other_names_are_taken_in_order_unless_one_says_otherwise():
    assert contexts_of(["age", "income"], ["years", "Income"]) == [0, 1]
    assert contexts_of(["a", "A"], ["A", "a"]) == [1, 0]
    with pytest.raises(bb.DataError, match="'Income' is in the place of the feature 'age'"):
        contexts_of(["age", "income"], ["Income", "years"])


def assert_round_trips(make, bandit, folder):
    bandit.history.to_csv(folder / "history.csv")
    for table in (bandit.history, folder / "history.csv"):
        other = make()
        other.update_from(table)
        pd.testing.assert_frame_equal(
            *(each.history.drop(columns="period") for each in (other, bandit)), check_exact=True
        )


@pytest.mark.parametrize(
    "arms",
    [
        ["A", "B"],
        ["007", "7"],
        ["NA", "nan"],
        [" A", "A"],
        ['9" wide, red', "two\nlines"],
        [1.1, 2],
        [1, "b"],
        [True, False],
        [(1, "a"), (1, "b")],
        [2**60, 2**60 + 1],
        list(pd.date_range("2024-03-01", periods=2)),
    ],
    ids=str,
)
def test_totals_round_trip(arms, tmp_path):
    def make():
        return bb.Bandit(bb.models.beta_bernoulli(arms))

    bandit = make()
    bandit.update_from({"arm": arms, "reward": [30, 90], "n": 1000}, trials="n")
    assert bandit.summary()["pulls"].tolist() == [1000, 1000]
    assert_round_trips(make, bandit, tmp_path)


def test_several_contexts_round_trip(tmp_path):
    def body():
        x, price = pm.Data("x", np.zeros(2), dims="feature"), pm.Data("price", 1.0)
        grid = pm.Data("grid", np.zeros((2, 2)))
        mean = (pm.Normal("w", dims=("arm", "feature")) + grid) @ x + price
        pm.Normal("reward", mean, **ARM)

    def make():
        return bb.Bandit(build(body, 2, feature=["age", "income"]), context=["x", "price", "grid"])

    bandit, rng = make(), np.random.default_rng(0)
    for repeats in (1, 4, 2):
        context = {"x": rng.normal(size=2), "price": 1.234, "grid": rng.normal(size=(2, 2))}
        bandit.update(bandit.choose(context), rng.normal(), context, repeats=repeats)
    assert_round_trips(make, bandit, tmp_path)


def test_another_column_of_repeats():
    bandit = bb.Bandit(bb.models.gaussian(["A", "B"]))
    table = {"arm": ["A", "B", "B"], "reward": 1.5, "times": [3, 0, 2], "repeats": 9}
    bandit.update_from(table, repeats="times")
    assert bandit.history["repeats"].tolist() == [3, 2]
    for bad in (-1, 0.5, np.inf):
        with pytest.raises(bb.DataError, match=r"Row 1: 'times' .* whole number"):
            bandit.update_from(table | {"times": [1, bad, 1]}, repeats="times")


def test_a_column_of_trials_named_repeats_counts_once():
    bandit = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]))
    bandit.update_from({"arm": ["A"], "reward": [3], "Repeats": [10]}, trials="repeats")
    assert bandit.history["repeats"].tolist() == [3, 7]


@pytest.mark.parametrize("largest", [127, 128, 2**31, 10**15])
def test_counts_come_back_whole_from_the_narrowest_integers(tmp_path, largest):
    bandit = bb.Bandit(model := bb.models.gamma_poisson(200))
    bandit.update(199, largest, repeats=largest)
    bandit.save(tmp_path / "bandit.nc")
    pd.testing.assert_frame_equal(bb.load(tmp_path / "bandit.nc", model).history, bandit.history)
