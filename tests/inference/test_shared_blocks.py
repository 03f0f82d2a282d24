"""Gaussian hierarchies keep a small block for each arm, and agree with the dense closed form."""

import numpy as np
import pymc as pm
import pytest
from helpers import ARM, assert_mean, build, draws_of, simulate
from scipy import stats

import bayesbandit as bb

K = 40
SPREAD = np.array([0.5, 0.2])


def varying_lines():
    line = pm.Normal("line", pm.Normal("centre", 1, 2, shape=2), SPREAD, shape=(K, 2))
    pm.Normal("reward", line @ pm.Data("x", np.zeros(2)), 0.7, **ARM)


@pytest.mark.parametrize("discount", [1, 0.9])
def test_varying_lines_against_the_dense_posterior(discount, tmp_path):
    model, rng = build(varying_lines, range(K)), np.random.default_rng(0)
    bandit = bb.Bandit(model, context=["x"], discount=discount, random_seed=0)
    assert bandit.view().posterior.state[0].size < 30 * K
    arms, x, y = rng.integers(K, size=90), rng.normal(size=(90, 2)), rng.normal(size=90)
    bandit.update_from({"arm": arms[:70], "reward": y[:70], "x_0": x[:70, 0], "x_1": x[:70, 1]})
    for row in range(70, 90):
        bandit.update(arms[row], y[row], {"x": x[row]})

    prior = np.kron(np.ones((K, K)), 4 * np.eye(2)) + np.diag(np.tile(SPREAD**2, K))
    design = (np.eye(K)[arms][:, :, None] * x[:, None]).reshape(90, -1)
    weight = discount ** np.minimum(np.arange(90)[::-1], 20)
    predictive = design @ prior @ design.T + np.diag(0.49 / weight)
    gain = np.linalg.solve(predictive, design @ prior).T
    mean, covariance = 1 + gain @ (y - design.sum(axis=1)), prior - gain @ design @ prior

    bandit.save(tmp_path / "bandit.nc")
    for own in (bandit, bb.load(tmp_path / "bandit.nc", model)):
        table = own.summary({"x": [1.0, 0.0]})
        np.testing.assert_allclose(table["mean"], mean[::2], rtol=1e-9, atol=1e-12)
        width = 2 * stats.norm.ppf(0.945) * np.sqrt(np.diag(covariance)[::2])
        np.testing.assert_allclose(table["eti89_ub"] - table["eti89_lb"], width)
    draws = draws_of(bandit.posterior(), "line").reshape(4000, -1) - mean
    assert_mean(draws[:, ::2].mean(axis=1) ** 2, covariance[::2, ::2].mean())
    report = bandit.diagnose()
    assert report.likelihood_mismatch < 1e-6
    if discount == 1:
        evidence = stats.multivariate_normal(design.sum(axis=1), predictive).logpdf(y)
        assert report.log_evidence == pytest.approx(evidence)


def test_a_hierarchy_of_many_arms_stays_exact_and_small():
    bandit = bb.Bandit(bb.models.hierarchical_gaussian(20_000), discount=0.99, random_seed=0)
    bandit.update(7, 9.0, repeats=1000)
    means = bandit.view().look.marginals(np.empty((1, 0))).mean()[0]
    np.testing.assert_allclose(means[6:8], 9 * np.array([1, 1.25]) / 1.251)
    assert bandit.view().posterior.state[0].size == 9 * 20_000


@pytest.mark.slow
def test_replications_share_nothing():
    model = bb.models.hierarchical_gaussian(K)
    study = simulate(model, model, horizon=15, replications=200, record=True)
    assert bb.theory.calibration(study, alpha=0.001)["verdict"].item() == "calibrated"


def test_the_density_ratio_of_two_hierarchies():
    true, assumed = (bb.models.hierarchical_gaussian(K, sigma=sigma) for sigma in (1, 3))
    assert bb.theory.wrong_prior_bound(true, assumed)["density_ratio"] == pytest.approx(3)
