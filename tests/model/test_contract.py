"""What a model must say, and what happens to one that does not."""

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, both_paths, build

import bayesbandit as bb


def mean():
    return pm.Normal("mean", **ARM)


def gaussian():
    return pm.Normal("reward", mean(), **ARM)


def with_data():
    pm.Normal("reward", mean() * pm.Data("x", 1.0), **ARM)


REFUSED = {
    "named 'reward'": lambda: pm.Normal("y", mean(), **ARM),
    "must not be observed": lambda: pm.Normal("reward", mean(), observed=[1, 2, 3], **ARM),
    "dims='arm'": lambda: pm.Normal("reward", mean()),
    "scalar distribution": lambda: pm.MvNormal("reward", mean(), np.eye(3), **ARM),
    "Nothing depends on 'spend'": lambda: (gaussian(), pm.LogNormal("spend", **ARM)),
    "cannot depend on 'reward'": lambda: pm.Deterministic("expected_reward", gaussian(), **ARM),
    "improper": lambda: pm.Normal("reward", pm.Flat("mean", **ARM), **ARM),
    "no mean": lambda: pm.Cauchy("reward", mean(), 1, **ARM),
    "too heavy": lambda: pm.StudentT("reward", nu=pm.Gamma("nu", 2, 0.1), mu=mean(), **ARM),
    "censored": lambda: pm.Censored("reward", pm.Normal.dist(mean()), 0, None, **ARM),
    "an angle": lambda: pm.VonMises("reward", mean(), 1, **ARM),
    "a category": lambda: pm.OrderedLogistic("reward", mean(), np.array([0.0, 1]), **ARM),
    "one value per arm": lambda: (gaussian(), pm.Deterministic("expected_reward", pm.Data("c", 1))),
    "context=\\['x'\\]": with_data,
    "not part of the model": lambda: pm.Normal("reward", mean() + pm.Normal.dist(), **ARM),
    "shapes|values for 3 arms": lambda: pm.Normal("reward", pm.Normal("mean", shape=4), **ARM),
}


@pytest.mark.parametrize("message", REFUSED)
def test_model_outside_the_contract_is_refused(message):
    with pytest.raises(bb.ModelError, match=message):
        bb.Bandit(build(REFUSED[message]))


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        (["A"], "from 2 to"),
        (range(100_001), "from 2 to"),
        (["A", "A"], "told apart"),
        ([1, "1"], "told apart"),
        (["A", None], "cannot label"),
    ],
)
def test_bad_arms_are_refused(arms, message):
    with pytest.raises(bb.ModelError, match=message):
        bb.Bandit(build(gaussian, arms))


def test_a_function_is_not_a_model():
    with pytest.raises(TypeError, match="Call the function"):
        bb.Bandit(bb.models.gaussian)


def test_degrees_of_freedom_above_one_need_no_expected_reward():
    model = build(lambda: pm.StudentT("reward", nu=1 + pm.Gamma("nu", 2, 0.1), mu=mean(), **ARM))
    assert bb.Bandit(model).choose() in "ABC"


def test_a_context_cannot_feed_a_prior():
    model = build(lambda: pm.Normal("reward", pm.Normal("m", pm.Data("x", 0.0), **ARM), **ARM))
    with pytest.raises(bb.ModelError, match="feeds a prior"):
        bb.Bandit(model, context=["x"])


def test_a_context_must_be_data():
    with pytest.raises(bb.ModelError, match=r"'z' is not a pm\.Data"):
        bb.Bandit(build(with_data), context=["z"])


@pytest.mark.parametrize("inference", both_paths)
def test_model_and_bandit_leave_each_other_alone(inference):
    model = build(lambda: pm.Normal("reward", mean() + pm.Data("bonus", [0.0, 0, 50]), **ARM))
    names = list(model.named_vars)
    bandit = bb.Bandit(model, context=[], inference=inference, random_seed=0)
    bandit.update("A", 0.0)
    bandit.to_pymc()
    assert list(model.named_vars) == names
    model.set_data("bonus", [50.0, 0, 0])
    assert bandit.choose() == "C"
    assert bb.Bandit(model, context=[]).choose() == "A"


def test_initial_values_are_allowed():
    model = build(
        lambda: pm.Bernoulli("reward", pm.Beta("p", 1, 1, initval=[0.5] * 3, **ARM), **ARM)
    )
    assert bb.Bandit(model).inference == "conjugate"


def test_repr_shows_every_assumption():
    shown = repr(bb.Bandit(bb.models.hierarchical(["A", "B"]), bb.BayesUCB()))
    lines = ["level ~ Normal(-3, 1.5)", "tau ~ HalfNormal", "z ~ Normal(0, 1)", "drawn once"]
    lines += ["reward ~ Bernoulli(sigmoid(level + tau * z))", "each round", "BayesUCB()", "mcmc: "]
    positions = [shown.index(line) for line in lines]
    assert positions == sorted(positions)


def test_repr_brackets_a_formula_as_python_does():
    model = build(lambda: pm.Normal("reward", (-(m := mean())) ** 2 - (m - 1), **ARM))
    assert "reward ~ Normal((-mean) ** 2 - (mean - 1), 1)" in repr(bb.Bandit(model, bb.Uniform()))


@pytest.mark.parametrize("inference", both_paths)
def test_variables_may_be_named_like_dtypes(inference):
    model = build(
        lambda: pm.Normal("reward", pm.Normal("half", **ARM) * pm.Data("double", 1.0), **ARM)
    )
    bandit = bb.Bandit(model, context=["double"], inference=inference, random_seed=0)
    bandit.update("C", 9.0, {"double": 1.0}, repeats=20)
    assert bandit.choose({"double": 1.0}) == "C"


def test_a_regression_is_pointed_to_from_pymc():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", shape=2)[pm.Data("variant", [0, 1])], observed=[0.1, 0.4])
    with pytest.raises(bb.ModelError, match="from_pymc"):
        bb.Bandit(model)
    assert bb.from_pymc(model, arm="variant").arms == [0, 1]
