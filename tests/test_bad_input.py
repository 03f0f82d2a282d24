"""Bad input names its cause and changes nothing."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, both_paths, build, log_of

import bayesbandit as bb


@pytest.fixture(params=both_paths)
def make(request):
    """Makes bandits, and at the end checks that each goes on as an untouched twin does."""
    pairs = []

    def make(model, **options):
        pair = [bb.Bandit(model, inference=request.param, random_seed=0, **options) for _ in "ab"]
        pairs.append(pair)
        return pair[0]

    yield make
    for bandit, twin in pairs:
        shapes = bandit.view().problem.contexts.layout.shapes
        context = {name: np.ones(shape) for name, shape in shapes.items()} or None
        assert bandit.history.empty
        assert [bandit.choose(context) for _ in range(30)] == [
            twin.choose(context) for _ in range(30)
        ]


@pytest.mark.parametrize(
    ("name", "reward"),
    [
        *[("gaussian", value) for value in (np.nan, np.inf, -np.inf, None, "1", [1.0], 1j, pd.NA)],
        *[("beta_bernoulli", value) for value in (0.7, 2, -1, np.nan)],
        *[("gamma_poisson", value) for value in (-5, 1.5)],
        ("beta_binomial", 11),
        ("beta_geometric", 0),
        ("gamma_exponential", -0.1),
        ("dirichlet_categorical", 5),
    ],
)
def test_bad_reward(make, name, reward):
    with pytest.raises(bb.DataError) as error:
        make(getattr(bb.models, name)(3)).update(0, reward)
    assert str(reward) in str(error.value)


@pytest.mark.parametrize("arm", ["D", -1, 0, None, ["A"]])
def test_unknown_arm(make, arm):
    bandit = make(bb.models.gaussian(list("ABC")))
    with pytest.raises(bb.DataError, match="The arms are 'A', 'B', 'C'"):
        bandit.update(arm, 1.0)
    with pytest.raises(bb.DataError, match="The arms are 'A', 'B', 'C'"):
        bandit.choose(available=["A", arm])


@pytest.mark.parametrize("repeats", [-1, 1.5, np.nan, "2", True])
def test_bad_repeats(make, repeats):
    with pytest.raises((ValueError, TypeError), match="repeats"):
        make(bb.models.gaussian(2)).update(0, 1.0, repeats=repeats)


@pytest.mark.parametrize(("column", "cell"), [("reward", 2), ("reward", None), ("arm", "Z")])
def test_one_bad_row(make, column, cell):
    log = log_of(A=[1, 0], B=[1, 1]).astype(object)
    log.loc[2, column] = cell
    with pytest.raises(bb.DataError, match="Row 2"):
        make(bb.models.beta_bernoulli(["A", "B"])).update_from(log)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (None, "'x' is missing"),
        ({}, "'x' is missing"),
        ({"X": [1, 2]}, "Unknown context 'X'"),
        ({"x": [1, 2], "y": 1}, "Unknown context 'y'"),
        ({"x": [1, np.nan]}, "'x' holds nan"),
        ({"x": np.array([1, np.inf])}, "'x' holds inf"),
        ({"x": [1, 2, 3]}, r"'x' must have shape \(2,\)"),
        ({"x": [[1, 2, 3]]}, "'x' must have shape"),
        ({"x": 1.0}, r"'x' must have shape \(2,\)"),
        ({"x": ["a", "b"]}, "'x' must hold numbers"),
        ({"x": pd.Series({"age": 1, "height": 2})}, "'x' is labelled"),
        ([1, 2], "must be a dict"),
    ],
)
def test_bad_context(make, context, message):
    bandit = make(bb.models.linear(2, ["age", "income"]), context=["x"])
    for call in (bandit.choose, bandit.prob_best, lambda c: bandit.update(0, 1.0, c)):
        with pytest.raises((bb.DataError, TypeError), match=message):
            call(context)


@pytest.mark.parametrize("segment", [-1, 3, 0.5])
def test_bad_index(make, segment):
    def body():
        means = pm.Normal("means", shape=(3, 2))
        pm.Normal("reward", means[pm.Data("segment", np.int64(0))], **ARM)

    with pytest.raises(bb.DataError, match="'segment'"):
        make(build(body, 2), context=["segment"]).update("A", 1.0, {"segment": segment})


def test_context_that_was_not_declared(make):
    with pytest.raises(bb.DataError, match="none was declared"):
        make(bb.models.gaussian(2)).choose({"x": 1})


@pytest.mark.parametrize("available", [[], "A"])
def test_bad_available(make, available):
    with pytest.raises((bb.DataError, TypeError), match="available"):
        make(bb.models.gaussian(["A", "B"])).choose(available=available)


@pytest.mark.parametrize(
    "options",
    [{"discount": 0}, {"discount": 1.1}, {"inference": "nuts"}, {"random_seed": -1}],
)
def test_bad_settings(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        bb.Bandit(bb.models.gaussian(2), **options)


def test_a_policy_class_is_not_a_policy():
    with pytest.raises(TypeError, match=r"Did you mean UCB\(\)"):
        bb.Bandit(bb.models.gaussian(2), bb.UCB)


def test_labelled_contexts_are_aligned():
    bandit = bb.Bandit(bb.models.linear(2, ["age", "income"]), context=["x"])
    bandit.update(0, 1.0, {"x": pd.Series({"income": 2.0, "age": 1.0})})
    bandit.update(0, 1.0, {"x": xr.DataArray([2.0, 1.0], {"feature": ["income", "age"]})})
    assert bandit.history[["age", "income"]].to_numpy().tolist() == [[1, 2], [1, 2]]


def test_labels_come_back_as_given():
    bandit = bb.Bandit(bb.models.beta_bernoulli([1, "b"]), random_seed=0)
    assert {(type(arm), arm) for arm in (bandit.choose() for _ in range(50))} == {
        (int, 1),
        (str, "b"),
    }
    assert set(bandit.assign(50)["arm"]) == set(bandit.summary().index) == {1, "b"}


def test_a_reward_that_earlier_data_rule_out():
    def window():
        centre = pm.Normal("centre", **ARM)
        pm.Uniform("reward", centre - 0.5, centre + 0.5, **ARM)

    bandit, twin = (bb.Bandit(build(window, 2), random_seed=0) for _ in "ab")
    for each in (bandit, twin):
        each.update("A", 0.0)
    with pytest.raises(bb.DataError, match="reward 3 for arm 'A' is impossible"):
        bandit.update("A", 3.0)
    assert [bandit.choose() for _ in range(50)] == [twin.choose() for _ in range(50)]


def test_a_model_with_nothing_to_learn_is_refused():
    with pytest.raises(bb.ModelError, match="no unknown parameter"):
        bb.Bandit(build(lambda: pm.Bernoulli("reward", [0.1, 0.2, 0.3], **ARM)))


def test_a_discount_is_refused_where_data_rule_parameters_out():
    model = build(lambda: pm.Uniform("reward", 0, pm.LogNormal("top", **ARM), **ARM))
    with pytest.raises(bb.ModelError, match="discount=1"):
        bb.Bandit(model, discount=0.9)
