"""Rows follow the labels of arms, features and segments, wherever a model puts them."""

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, both_paths, build, frequencies, simulate

import bayesbandit as bb


def by_file(bandit, model, folder):
    bandit.save(folder / "bandit.nc")
    return bb.load(folder / "bandit.nc", model)


MOVES = {"load": by_file, "with_model": lambda bandit, model, _: bandit.with_model(model)}


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("move", MOVES)
def test_features_and_arms_in_another_order(tmp_path, inference, move):
    model = bb.models.linear(["A", "B"], ["age", "income"])
    bandit = bb.Bandit(model, context=["x"], inference=inference, random_seed=0)
    bandit.update("A", 3.0, {"x": [1.0, 0.0]}, repeats=50)
    bandit.update("B", 3.0, {"x": [0.0, 1.0]}, repeats=50)
    for arms, features in [("AB", ["income", "age"]), ("BA", ["age", "income"])]:
        moved = MOVES[move](bandit, bb.models.linear(list(arms), features), tmp_path)
        aged = {"x": [float(feature == "age") for feature in features]}
        assert moved.prob_best(aged).sel(arm="A") > 0.98
        assert frequencies(moved, 200, context=aged)[arms.index("A")] > 0.95


def table(*dims):
    return pm.Normal("_".join(dims), dims=dims)


WAYS = {
    "rows": lambda s: table("country", "arm")[s],
    "columns": lambda s: table("arm", "country")[:, s],
    "transposed": lambda s: table("arm", "country").T[s],
    "a sum": lambda s: (table("device", "arm")[:, None] + table("country", "arm"))[1][s],
    "a product": lambda s: (table("country", "device") @ np.eye(2))[s],
    "from a float": lambda s: table("country", "arm")[s.astype("float64").astype("int64")],
}


def segmented(countries, way=WAYS["rows"]):
    def body():
        pm.Normal("reward", way(pm.Data("segment", np.int64(0))), **ARM)

    return build(body, 2, country=countries, device=["phone", "desktop"])


def trained(way=WAYS["rows"], **options):
    bandit = bb.Bandit(segmented(["DE", "US"], way), context=["segment"], random_seed=0, **options)
    for segment, arm in enumerate("AB"):
        bandit.update(arm, 5.0, {"segment": segment}, repeats=100)
    return bandit


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("move", MOVES)
def test_a_segment_keeps_its_data(tmp_path, way, move):
    bandit = trained(WAYS[way])
    moved = MOVES[move](bandit, segmented(["AT", "DE", "US"], WAYS[way]), tmp_path)
    assert moved.history["segment"].tolist() == ["DE", "US"]
    for old, new in [(0, 1), (1, 2)]:
        before, after = bandit.prob_best({"segment": old}), moved.prob_best({"segment": new})
        np.testing.assert_allclose(after, before, atol=4.5 * 0.004 * np.sqrt(2))


@pytest.mark.parametrize("as_file", [False, True])
def test_a_history_finds_its_segments_in_another_model(tmp_path, as_file):
    history = trained().history
    history.to_csv(tmp_path / "history.csv")
    other = bb.Bandit(segmented(["US", "AT", "DE"]), context=["segment"])
    other.update_from(tmp_path / "history.csv" if as_file else history)
    assert other.prob_best({"segment": 2}).sel(arm="A") > 0.99
    assert other.prob_best({"segment": "DE"}).equals(other.prob_best({"segment": 2}))
    with pytest.raises(bb.DataError, match=r"Row 1: Unknown segment 'FR'\. They are 'US', 'AT'"):
        other.update_from(history.replace("US", "FR"))


@pytest.mark.parametrize("features", [["age", "income"], ["period", "arm"]])
@pytest.mark.parametrize("n_contexts", [1, 2])
def test_a_history_finds_its_features_in_another_order(features, n_contexts):
    def made(order):
        def body():
            x, scale = pm.Data("x", np.zeros(2), dims="feature"), pm.Data("scale", 1.0)
            pm.Normal("reward", table("arm", "feature") @ x, scale, **ARM)

        return bb.Bandit(build(body, 2, feature=order), context=["x", "scale"][:n_contexts])

    first, second = made(features), made(features[::-1])
    first.update("A", 1.0, dict([("x", [3.0, 7.0]), ("scale", 2.0)][:n_contexts]))
    second.update_from(first.history)
    assert second.view().log["contexts"][0, :2].tolist() == [7, 3]


def test_swapped_segments_do_not_reuse_a_sampler(tmp_path):
    moved = by_file(trained(inference="mcmc"), segmented(["US", "DE"]), tmp_path)
    assert frequencies(moved, 200, context={"segment": 1})[0] > 0.95


def test_a_segment_with_rows_cannot_be_dropped():
    with pytest.raises(bb.DataError, match="rows for 'US', which the model's 'country' lacks"):
        trained().with_model(segmented(["AT", "DE"]))


def test_an_index_that_is_computed_takes_new_labels_only_at_the_end():
    def way(segment):
        return table("country", "arm")[1 - segment]

    with pytest.raises(bb.DataError, match="Begin 'country' with 'DE', 'US'"):
        trained(way).with_model(segmented(["AT", "DE", "US"], way))
    moved = trained(way).with_model(segmented(["DE", "US", "AT"], way))
    assert moved.history["segment"].tolist() == [0, 1]


def test_a_study_matches_segments_by_label():
    world = pm.do(segmented(["US", "DE"]), {"country_arm": np.array([[0.0, 5], [5, 0]])})
    contexts = {"segment": np.array([0, 1])}
    study = simulate(trained(), world, contexts=contexts, horizon=20, replications=5)
    assert study["regret"].max() == 0
