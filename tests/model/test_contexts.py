"""Contexts that only an update needs, infinite ones, segments by label, and rows of frames."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import bayesbandit as bb
from bayesbandit.model.problem import read_model
from bayesbandit.schema.labels import Labels

ARM = {"dims": "arm"}


def segmented(labels):
    with pm.Model(coords={"arm": ["A", "B"], "region": labels}) as model:
        mu = pm.Normal("mu", dims=("region", "arm"))
        pm.Normal("reward", mu[pm.Data("where", np.int64(0))] + pm.Data("x", 0.0), **ARM)
    return read_model(model, ["where", "x"]).contexts


@pytest.mark.parametrize(
    ("labels", "given", "positions", "unknown"),
    [
        (["DE", "US"], ["US", "DE", 1, 0.0, "1"], [1, 0, 1, 0, 1], ["us", 2, -1, 0.5]),
        ([2021, 1, 0], [0, 1, 2021, "2021", 1.0, "1.0"], [2, 1, 0, 0, 1, 1], [2]),
        ([10, 20], [20, 10], [1, 0], [0, 1]),
        (["1", "2", "3"], ["3", 3, 1], [2, 2, 0], [0, "03"]),
        (["02134", "10001"], ["10001", 2134, 1], [1, 0, 1], ["2134"]),
        (["7", "07"], ["07", "7", 1], [1, 0, 1], ["007"]),
        ([True, False], [False, True, "TRUE", 0], [1, 0, 0, 1], [2]),
        ([0.5, 2.5], [2.5, "0.5", 1], [1, 0, 1], [1.5]),
        (
            list(pd.date_range("2020", periods=2)),
            [pd.Timestamp("2020-01-02"), "2020-01-01"],
            [1, 0],
            [],
        ),
    ],
)
def test_labels_and_positions(labels, given, positions, unknown):
    segments = Labels("region", labels, takes_positions=True)
    assert segments.positions(given).tolist() == positions
    assert [segments.positions(value) for value in given] == positions
    assert segments.positions(segments.at(positions)).tolist() == positions
    for value in unknown:
        with pytest.raises(bb.DataError, match="Row 1: Unknown region") as caught:
            segments.positions([labels[0], value])
        assert all(repr(label) in str(caught.value) for label in labels)


def test_a_context_can_be_a_dict_a_row_or_a_frame():
    contexts = segmented([2021, 2020])
    frame = pd.DataFrame({"x": [0.5, 2.0], "note": "n", "where": [2020, 2021]}, index=[7, 3])
    for row in ({"where": 2020, "x": 0.5}, frame.iloc[0], frame.head(1)):
        assert contexts.one(row).tolist() == [[1, 0.5]]
    table = contexts.table(frame, 2)
    assert table.tolist() == [[1, 0.5], [0, 2]]
    assert contexts.row_labels(frame).tolist() == [7, 3]
    assert contexts.to_frame(table).equals(frame[["where", "x"]].reset_index(drop=True))
    with pytest.raises(bb.DataError, match="has 2 rows, but needs 1"):
        contexts.one(frame)
    with pytest.raises(bb.DataError, match="one column for 'x'"):
        contexts.table(frame.drop(columns="x"), 2)
    with pytest.raises(bb.DataError, match=r"^Unknown where 0\. They are 2021, 2020\."):
        contexts.one({"where": 0, "x": 1.0})


@pytest.mark.parametrize("x", [0.5, np.float64(0.5), np.array(0.5)])
def test_a_lone_float_is_read_and_checked_like_any_context(x):
    with pm.Model(coords={"arm": ["A", "B"]}) as model:
        pm.Normal("reward", pm.Normal("slope", **ARM) * pm.Data("x", 0.0), **ARM)
    contexts = read_model(model, ["x"]).contexts
    assert contexts.one({"x": x}).tolist() == [[0.5]]
    for unfit in {"x": np.nan * x}, {"x": np.inf * x}, {"y": x}:
        with pytest.raises(bb.DataError, match=r"'[xy]'"):
            contexts.one(unfit)


def watching():
    """Conversions come after an Exponential delay, and the value is the chance of one at last."""
    with pm.Model(coords={"arm": ["A", "B"]}) as model:
        p, rate = pm.Beta("p", 1, 1, **ARM), pm.Gamma("rate", 2, 4)
        so_far = pm.Deterministic("so_far", 1 - pm.math.exp(-rate * pm.Data("watched", 1.0)))
        pm.Bernoulli("reward", p * so_far, **ARM)
        pm.Deterministic("expected_reward", p, **ARM)
    return bb.Bandit(model, context=["watched"], random_seed=0)


def per_unit(likelihood):
    with pm.Model(coords={"arm": ["A", "B"]}) as model:
        rate = pm.Gamma("rate", 2, 1, **ARM)
        likelihood(rate, pm.Data("t", 1.0), pm.Data("x", 1.0))
        pm.Deterministic("expected_reward", rate * model["x"], **ARM)
    return bb.Bandit(model, context=["t", "x"], random_seed=0)


def poisson(rate, t, x):
    pm.Poisson("reward", rate * t * x, **ARM)


def test_only_an_update_needs_what_no_value_depends_on():
    bandit = per_unit(poisson)
    bandit.update("A", 30, {"t": 10.0, "x": 1.0})
    assert bandit.choose({"x": 2.0}) in "AB"
    assert len(bandit.assign(3, {"x": [1.0, 2.0, 2.0]})) == 3
    assert bandit.summary({"x": 2.0})["mean"].tolist() == pytest.approx([64 / 11, 4], rel=0.03)
    assert bandit.prob_best({"x": 2.0}).equals(bandit.prob_best({"x": 2.0, "t": 5.0}))
    with pytest.raises(bb.DataError, match=r"'t' is missing\. A choice does without it"):
        bandit.update("A", 1, {"x": 1.0})
    with pytest.raises(bb.DataError, match="'x' is missing"):
        bandit.choose({"t": 1.0})


@pytest.mark.slow
def test_rows_watched_for_ever_count_as_plain_trials():
    bandit = watching()
    bandit.update("A", 1, {"watched": np.inf}, repeats=30)
    log = pd.DataFrame({"arm": ["A"], "reward": 0, "watched": np.inf, "repeats": 70})
    bandit.update_from(log)
    assert bandit.choose() in "AB"
    assert bandit.history["watched"].tolist() == [np.inf, np.inf]
    draws = bandit.posterior().posterior
    assert "so_far" not in draws
    # Beta(31, 71) has a standard deviation of 0.045, and over 400 of the draws are effective.
    assert draws["p"].sel(arm="A").mean() == pytest.approx(31 / 102, abs=4 * 0.045 / 20)
    exported = bandit.to_pymc()
    assert np.isfinite(exported.compile_dlogp(mode="FAST_COMPILE")(exported.initial_point())).all()


@pytest.mark.parametrize(
    ("likelihood", "context", "cause"),
    [
        (poisson, {"t": np.inf, "x": 1}, "'t' holds inf, but .* has no limit"),
        (poisson, {"t": 1, "x": np.inf}, "'x' holds inf, but .* value depends on it"),
        (poisson, {"t": np.nan, "x": 1}, "'t' holds nan"),
        (lambda r, t, x: pm.Normal("reward", r, t, **ARM), {"t": np.inf, "x": 1}, "no limit"),
    ],
)
def test_an_infinity_with_no_meaning_is_refused(likelihood, context, cause):
    bandit = per_unit(likelihood)
    with pytest.raises(bb.DataError, match=cause):
        bandit.update("A", 1, context)
    assert bandit.history.empty


def test_a_limit_of_censoring_may_be_infinite_on_its_own_side():
    bandit = per_unit(
        lambda r, t, x: pm.Censored("reward", pm.Normal.dist(r), lower=None, upper=t, **ARM)
    )
    bandit.update("A", 1.0, {"t": np.inf, "x": 1})
    with pytest.raises(bb.DataError, match="holds -inf"):
        bandit.update("A", 1.0, {"t": -np.inf, "x": 1})


@pytest.mark.parametrize("is_left", [True, False])
def test_a_segment_is_followed_through_either_factor_of_a_product(is_left):
    with pm.Model(coords={"arm": ["A", "B"], "country": ["DE", "US"], "feature": [0, 1]}) as model:
        x, region = np.array([[1.0, 2.0]]), pm.Data("region", np.int64(0))
        w = pm.Normal("w", dims=("country", "arm", "feature"))
        product = pt.matmul(w, x.T).mT if is_left else pt.matmul(x, w.mT)
        pm.Normal("reward", product[region, 0], dims="arm")
    bandit = bb.Bandit(model, context=["region"])
    bandit.update("A", 1.0, {"region": "US"})
    assert bandit.history["region"].tolist() == ["US"]
