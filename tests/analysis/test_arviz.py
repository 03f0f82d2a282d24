"""The DataTree, H(P₀) and the exported model, as ArviZ and PyMC read them."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, assert_mean, both_paths, build, draws_of, log_of
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.schema.rows import Rows


def tied():
    p = pm.Beta("p", 1, 1, **ARM)
    pm.Potential("tie", -20 * (p[1] - p[0] - 0.2) ** 2)
    pm.Bernoulli("reward", p, **ARM)


def ordered():
    z = pm.Normal("z", transform=pm.distributions.transforms.ordered, **ARM)
    pm.Normal("reward", z + np.array([1.6, 0.8, 0]), **ARM)


ENTROPIES = {
    "exchangeable": (lambda: bb.models.hierarchical(7), np.log(7)),
    "two Betas": (lambda: bb.models.beta_bernoulli(2, [2, 1]), 0.6365),
    "three Normals": (lambda: bb.models.gaussian(3, [0, 0.5, 1]), 0.9756),
    "small rates": (lambda: bb.models.beta_bernoulli(3, 1, [50, 100, 200]), 0.8960),
    "a sure thing": (
        lambda: build(lambda: pm.Normal("reward", pm.Normal("m") + np.array([0, 0.1]), **ARM), 2),
        0.0,
    ),
    "a Potential": (lambda: build(tied, 2), 0.370),
    "ordered": (lambda: build(ordered), 1.086),
    "many arms": (lambda: bb.models.student_t(300), np.log(300)),
}


@pytest.mark.parametrize("name", ENTROPIES)
def test_prior_entropy(name):
    make, expected = ENTROPIES[name]
    model = make()
    assert bb.prior_entropy(model) == pytest.approx(expected, abs=0.01)
    if name != "many arms":
        tree = bb.Bandit(model, random_seed=0).posterior()
        assert_mean(draws_of(tree, "prior_entropy", "prior"), expected, 2000)


def test_prior_entropy_depends_on_the_context():
    def body():
        shift = pm.Data("x", 0.0) * np.array([0, 1])
        pm.Normal("reward", pm.Normal("mean", **ARM) + shift, **ARM)

    p = stats.norm.cdf(1.5 / np.sqrt(2))
    expected = special.entr([p, 1 - p]).sum()
    assert bb.prior_entropy(build(body, 2), {"x": 1.5}) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("log", [log_of(), log_of(A=[1, 0, 1], B=[0])], ids=["no data", "data"])
def test_arviz_reads_the_tree(inference, log, tmp_path):
    bandit = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]), inference=inference, random_seed=0)
    bandit.update_from(log)
    tree = bandit.posterior(draws=500, chains=3)

    assert {"posterior", "prior", "observed_data", "sample_stats", "bandit"} <= set(tree.children)
    assert dict(tree["posterior"]["p"].sizes) == {"chain": 3, "draw": 500, "arm": 2}
    assert tree["observed_data"]["reward"].values.tolist() == log["reward"].tolist()
    assert tree["bandit"]["prior_entropy"] == pytest.approx(np.log(2))
    assert tree["bandit"]["entropy"] == bandit.entropy()
    assert az.summary(tree).index.tolist()[:2] == ["p[A]", "p[B]"]
    plt.close(az.plot_trace(tree).viz["figure"].item())
    tree.to_netcdf(tmp_path / "tree.nc")
    with xr.open_datatree(tmp_path / "tree.nc") as stored:
        assert stored["posterior"].equals(tree["posterior"])


def test_chains_share_no_draws():
    bandit = bb.Bandit(bb.models.hierarchical(3), random_seed=0)
    bandit.update(0, 1, repeats=30)
    chains = [set(chain) for chain in bandit.posterior()["posterior"]["level"].values]
    assert len(set.union(*chains)) == sum(map(len, chains))


def test_without_a_context_the_rest_is_still_reported():
    bandit = bb.Bandit(bb.models.logistic(2, ["age", "income"]), context=["x"], random_seed=0)
    bandit.update(0, 1, {"x": [1.0, 2.0]})
    assert list(bandit.posterior()["posterior"]) == ["weights"]
    assert bandit.posterior()["posterior"]["feature"].values.tolist() == ["age", "income"]
    assert "expected_reward" in bandit.posterior({"x": [1.0, 0.0]})["posterior"]
    assert bandit.diagnose().ok
    assert bandit.diagnose().entropy == bandit.entropy({"x": [1.0, 2.0]})


@pytest.mark.parametrize("inference", both_paths)
def test_looking_is_repeatable_and_changes_nothing(inference):
    model = bb.models.hierarchical_gaussian(3)
    watched, alone = (bb.Bandit(model, inference=inference, random_seed=4) for _ in "ab")
    for reward in (0.5, -1.0):
        for bandit in (watched, alone):
            bandit.update(bandit.choose(), reward)
        first = watched.prob_best()
        assert watched.summary().equals(watched.summary())
        assert watched.posterior().equals(watched.posterior())
        assert watched.diagnose() == watched.diagnose()
        assert watched.prob_best().equals(first)
    assert [watched.choose() for _ in range(50)] == [alone.choose() for _ in range(50)]


@pytest.mark.parametrize("inference", both_paths)
def test_diagnose_sees_a_live_posterior_gone_astray(inference):
    bandit = bb.Bandit(bb.models.gaussian(2), inference=inference, random_seed=0)
    bandit.update(0, 1.0)
    assert bandit.diagnose().ok
    bandit._learner.posterior.observe(
        Rows(np.array([0]), np.array([[3.0]]), np.empty((1, 0)), np.ones(1))[None]
    )
    bandit._learner.settled, bandit._view = bandit._learner.posterior.state, None
    assert "differs from a fresh fit" in repr(bandit.diagnose())
    assert not bandit.diagnose().ok


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("name", ["beta_bernoulli", "gaussian"])
def test_diagnose_sees_every_reward_counted_twice(name, inference, count_twice):
    def diagnosis():
        bandit = bb.Bandit(getattr(bb.models, name)(["A", "B"]), inference=inference, random_seed=0)
        bandit.update_from(log_of(A=[1, 1, 0, 1], B=[0, 1, 0]))
        return bandit.diagnose()

    assert diagnosis().ok
    count_twice()
    assert "does not follow from the history" in diagnosis().verdict


def log_likelihood(model, **point):
    terms = model.logp([model["reward"]])
    return model.compile_fn(
        terms, inputs=model.value_vars, mode="FAST_COMPILE", on_unused_input="ignore"
    )(point)


def test_to_pymc_observes_contexts():
    bandit = bb.Bandit(bb.models.logistic(2, 2), context=["x"])
    bandit.update(0, 1, {"x": [1.0, 2.0]}, repeats=2)
    bandit.update(1, 0, {"x": [0.5, -1.0]})
    weights = np.array([[0.3, -0.7], [1.0, 2.0]])
    expected = 2 * special.log_expit(-1.1) + special.log_expit(1.5)
    assert log_likelihood(bandit.to_pymc(), weights=weights) == pytest.approx(expected)


def test_to_pymc_observes_a_compound_reward():
    bandit = bb.Bandit(bb.models.hurdle_revenue(["A", "B"], noise=0.5))
    bandit.update_from(log_of(A=[0, 9.0], B=[0]))
    expected = np.log(0.8 * 0.2 * 0.7) + stats.lognorm.logpdf(9, 0.5, 0, np.exp(2))
    point = {"conversion_logodds__": special.logit([0.2, 0.3]), "log_spend": np.array([2.0, 1.0])}
    assert log_likelihood(bandit.to_pymc(), **point) == pytest.approx(expected)


@pytest.mark.parametrize(("repeats", "discount"), [(10**9, 1.0), (3, 0.5)])
def test_to_pymc_weights_repeated_and_discounted_rows(repeats, discount):
    bandit = bb.Bandit(bb.models.gaussian(2), discount=discount)
    bandit.update(0, 1.0, repeats=repeats)
    bandit.update(1, 2.0)
    expected = repeats * discount * stats.norm.logpdf(1) + stats.norm.logpdf(2)
    assert log_likelihood(bandit.to_pymc(), mean=np.zeros(2)) == pytest.approx(expected)


def test_pymc_can_start_from_an_ordered_prior():
    def body():
        ordered = pm.distributions.transforms.ordered
        pm.Normal("reward", pm.Normal("mean", transform=ordered, initval=[0, 1, 2], **ARM), **ARM)

    model = bb.Bandit(build(body)).to_pymc()
    assert np.all(np.isfinite(model.initial_point()["mean_ordered__"]))
