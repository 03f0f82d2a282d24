"""One posterior behind choices and looks, what it reports, and data that it struggles with."""

import copy
from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, build, draws_of, frequencies, log_of
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.inference import laplace
from bayesbandit.inference.posterior import Posterior


def played(model, rounds, **options):
    bandit, rng = (
        bb.Bandit(model, inference="mcmc", random_seed=0, **options),
        np.random.default_rng(0),
    )
    for _ in range(rounds):
        bandit.update(bandit.choose(), rng.standard_t(4))
    return bandit


def two_mode_prior():
    pm.Normal("reward", pm.NormalMixture("theta", [0.5, 0.5], [-2, 2], 0.3, **ARM), 3, **ARM)


def test_a_look_forks_the_live_particles_for_far_less_than_a_fit(monkeypatch):
    monkeypatch.setattr(laplace, "MOST_COORDINATES", 0)
    model = bb.models.student_t(10)
    bandit = played(model, 200)
    forked = bandit.posterior()["sample_stats"]
    assert not forked["from_prior"].any()
    assert (forked["tempering_steps"] == 0).all()
    assert (forked["sweeps"] >= 1).all()
    assert 0.3 < forked["acceptance_rate"].mean() < 1
    assert (forked["ess"] > 800).all()

    # A Potential that changes nothing might have made modes, so this model's looks are fits.
    with model:
        pm.Potential("nothing", 0 * pt.tanh(model.free_RVs[0]).sum())
    fitted = bandit.with_model(model).posterior()["sample_stats"]
    assert fitted["from_prior"].all()
    assert (fitted["tempering_steps"] > 3).all()
    assert 0 < 2 * forked["density_evaluations"].mean() < fitted["density_evaluations"].mean()
    assert 0 < forked["gradient_evaluations"].mean() < fitted["gradient_evaluations"].mean()
    # How the work divides between the two kinds of call turns on rounding.
    calls = [own["density_evaluations"] + own["gradient_evaluations"] for own in (forked, fitted)]
    assert 0 < 2 * calls[0].mean() < calls[1].mean()


@pytest.mark.parametrize("model", [bb.models.student_t(3), build(two_mode_prior)])
def test_looking_is_repeatable_and_changes_no_choice(model):
    bandit, twin = played(model, 20), played(model, 20)
    first = bandit.prob_best()
    assert [bandit.choose() for _ in range(300)] == [twin.choose() for _ in range(300)]
    np.testing.assert_array_equal(bandit.prob_best(), first)
    np.testing.assert_array_equal(twin.prob_best(), first)


@pytest.mark.parametrize("discount", [1.0, 0.9])
@pytest.mark.parametrize("model", [bb.models.student_t(3), build(two_mode_prior)])
def test_a_copy_continues_exactly_from_any_round(model, discount):
    bandit = bb.Bandit(model, inference="mcmc", discount=discount, random_seed=0)
    twin = copy.deepcopy(bandit)
    for t, reward in enumerate(np.random.default_rng(0).standard_t(2, 150)):
        twin = copy.deepcopy(twin) if t % 7 == 0 else twin
        arm = bandit.choose()
        assert twin.choose() == arm
        for each in bandit, twin:
            each.update(arm, reward)
    np.testing.assert_array_equal(bandit.prob_best(), twin.prob_best())


def student(centre=0.0, nu=4, arms=3, shape=None):
    def body():
        mean = pm.Normal(
            "mean", centre, shape=(len(pm.modelcontext(None).coords["arm"]), shape or 1)
        )
        pm.StudentT("reward", nu=nu, mu=mean.sum(axis=1), **ARM)

    return build(body, arms)


@pytest.mark.parametrize(
    ("model", "is_same"),
    [
        (student(), True),
        (student(centre=0.01), False),
        (student(nu=5), False),
        (student(arms=4), False),
        (student(arms=["B", "A", "C"]), False),
        (student(shape=2), False),
    ],
)
def test_a_state_is_taken_over_only_by_its_own_posterior(model, is_same, tmp_path):
    played(student(), 30).save(tmp_path / "bandit.nc")
    with mock.patch.object(Posterior, "fitted", wraps=Posterior.fitted) as fitted:
        bb.load(tmp_path / "bandit.nc", model).choose()
    assert fitted.called != is_same


def test_a_discount_fades_rows_whose_contexts_are_easily_confused():
    """Three periods fade 781 rows to 6.25, which leaves their weight an sd of 0.371."""

    def body():
        value = pm.Normal("w", shape=7) @ pm.Data("x", np.zeros(7))
        pm.Normal("reward", pt.stack([value, pt.constant(0.371, dtype="float64")]), 1, **ARM)

    bandit = bb.Bandit(build(body, 2), context=["x"], inference="mcmc", discount=0.2, random_seed=0)
    axes, columns = np.eye(7), list("abcdefg")
    table = pd.DataFrame([2 * axes[0], axes[6]] * 781, columns=columns).assign(arm="A", reward=0.0)
    bandit.update_from(table, context={"x": columns})
    for _ in range(3):
        bandit.update("B", 0.0, {"x": axes[1]})
    assert draws_of(bandit.posterior(), "w")[:, 6].std() == pytest.approx(0.371, rel=0.05)
    chosen = frequencies(bandit, 4000, context={"x": axes[6]})
    assert chosen[0] == pytest.approx(stats.norm.sf(1), abs=0.04)


@pytest.mark.parametrize("reward", [2.0, 20.0, 200.0])
def test_the_evidence_of_distant_data_is_right_or_nan(reward):
    model = build(lambda: pm.Normal("reward", pm.Normal("mean", **ARM), 1, **ARM), 2)
    bandit = bb.Bandit(model, inference="mcmc", random_seed=0)
    bandit.update("A", reward, repeats=10)
    exact = stats.multivariate_normal(cov=np.eye(10) + 1).logpdf(np.full(10, reward))
    report = bandit.diagnose()
    if reward < 100 or not np.isnan(report.log_evidence):
        # The error is estimated from four fits, so this is a t interval.
        limit = stats.t(3).ppf(0.999) * report.log_evidence_error
        assert abs(report.log_evidence - exact) < limit < 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_reward_is_accepted_after_ties_have_collapsed_a_scale(seed):
    def body():
        pm.Normal("reward", pm.Normal("mean", 0, 10, **ARM), pm.HalfNormal("sd", 2, **ARM), **ARM)

    bandit, rewards = bb.Bandit(build(body, 2), inference="mcmc", random_seed=seed), [4] * 5 + [3]
    for reward in rewards:
        bandit.choose()
        bandit.update("A", reward)
    mean, sd = np.mgrid[-2:10:601j, 0.01:8:800j]
    log_mass = stats.norm.logpdf(mean, 0, 10) + stats.norm.logpdf(sd, 0, 2)
    mass = special.softmax(log_mass + sum(stats.norm.logpdf(y, mean, sd) for y in rewards))
    tree = bandit.posterior()
    for name, grid in ("mean", mean), ("sd", sd):
        assert_mean(draws_of(tree, name)[:, 0], (mass * grid).sum(), effective=2000)


def test_a_prior_whose_draws_underflow():
    model = build(lambda: pm.Poisson("reward", pm.Gamma("rate", 0.001, 0.001, **ARM), **ARM))
    bandit = bb.Bandit(model, inference="mcmc", random_seed=0)
    bandit.update_from(log_of(A=[0]))
    # The log of such a Gamma is all but exponential, and a zero shifts it down by log(1001).
    first = np.exp(-0.002 * np.log(1001)) / 3
    expected = [first, (1 - first) / 2, (1 - first) / 2]
    np.testing.assert_allclose(bandit.prob_best(), expected, atol=0.02)
    np.testing.assert_allclose(frequencies(bandit, 4000), expected, atol=0.04)


def beta_hierarchy(power):
    a, b = pm.HalfNormal("a", 10), pm.HalfNormal("b", 10)
    pm.Potential("tilt", power * pt.log(a + b))
    pm.Bernoulli("reward", pm.Beta("p", a, b, **ARM), **ARM)


def tilted(potential):
    mean = pm.Normal("mean", **ARM)
    pm.Potential("tilt", potential(mean))
    pm.StudentT("reward", nu=4, mu=mean, **ARM)


@pytest.mark.parametrize("body", [lambda: beta_hierarchy(-2.5), lambda: tilted(pt.square)])
def test_an_improper_prior_is_refused(body):
    with pytest.raises(bb.ModelError, match="improper"):
        bb.Bandit(build(body))


@pytest.mark.parametrize("body", [lambda: beta_hierarchy(-0.5), lambda: tilted(lambda x: 300 * x)])
def test_an_unbounded_potential_can_be_proper(body):
    assert bb.Bandit(build(body), random_seed=0).choose() in "ABC"


def test_a_look_reweights_the_last_ones_draws_and_still_follows_each_round():
    model = bb.models.gaussian(2)
    sampled, exact = bb.Bandit(model, inference="mcmc", random_seed=0), bb.Bandit(model)
    for arm in 0, 1:
        sampled.update(arm, 0.0, repeats=40), exact.update(arm, 0.0, repeats=40)
    first = draws_of(sampled.posterior(), "mean")
    for _ in range(2):
        sampled.update(0, 2.0), exact.update(0, 2.0)
        np.testing.assert_allclose(sampled.prob_best(), exact.prob_best(), atol=4 * 0.004)
    assert exact.prob_best()[0] > 0.65
    assert np.isin(draws_of(sampled.posterior(), "mean"), first).all()
    np.testing.assert_array_equal(copy.deepcopy(sampled).prob_best(), sampled.prob_best())


def test_old_draws_are_not_reused_once_the_posterior_has_left_them():
    model = build(lambda: pm.StudentT("reward", 4, mu=pm.Normal("mu", 0, 100, **ARM), **ARM), 2)
    bandit = bb.Bandit(model, inference="mcmc", random_seed=0)
    bandit.update("A", 150.0)
    bandit.update("B", 20.0, repeats=90)
    assert bandit.prob_best()[0] > 0.99
    bandit.update("A", 0.0, repeats=4)
    assert bandit.prob_best()[0] < 0.01


@pytest.mark.slow
def test_a_hierarchy_whose_prior_draws_overflow():
    """Eight schools under the textbook's vague prior. Given the precision, it is Gaussian."""
    seen, errors = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18.0]])

    def body():
        level, precision = pm.Normal("level", 0, 100), pm.Gamma("precision", 0.001, 0.001)
        pm.Normal("reward", pm.Normal("effect", level, tau=precision, **ARM), errors, **ARM)

    bandit, rng = bb.Bandit(build(body, 8), random_seed=0), np.random.default_rng(0)
    bandit.update_from({"arm": bandit.arms, "reward": seen})
    logs, chances = np.linspace(-12, 10, 111), []
    priors = [100**2 + np.eye(8) / precision for precision in np.exp(logs)]
    fits = [stats.multivariate_normal.logpdf(seen, cov=own + np.diag(errors**2)) for own in priors]
    for own in priors:
        gain = own @ np.linalg.inv(own + np.diag(errors**2))
        draws = rng.multivariate_normal(gain @ seen, gain * errors**2, 10_000, check_valid="ignore")
        chances.append(np.bincount(draws.argmax(axis=1), minlength=8) / len(draws))
    exact = special.softmax(fits + 0.001 * (logs - np.exp(logs))) @ chances
    np.testing.assert_allclose(bandit.prob_best(), exact, atol=4 * 0.004)
    assert bandit.diagnose().ok
    assert np.isfinite(bandit.posterior()["prior"]["effect"]).all()
