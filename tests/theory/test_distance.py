"""Distances between priors, against closed forms and quadrature, and their bound against regret."""

import re
from functools import partial
from itertools import permutations

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, build, simulate
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.theory import prior_distance

gaussian, bernoulli = bb.models.gaussian, bb.models.beta_bernoulli


def with_means(prior, *parameters):
    return build(lambda: pm.Normal("reward", prior("mean", *parameters, **ARM), **ARM), 2)


def hypotheses(second):
    rates = pt.as_tensor([[0.7, 0.5], [0.3, 0.5]])
    return build(lambda: pm.Bernoulli("reward", rates[pm.Bernoulli("h", second)], **ARM), 2)


@pytest.mark.parametrize(("arms", "shift"), [(4, 0.5), (60, 0.05), (3, 1e-5), (2, 30)])
def test_shifted_normals(arms, shift):
    found, gap = prior_distance(gaussian(arms), gaussian(arms, shift), 9), shift * np.sqrt(arms)
    assert found["total_variation"] == pytest.approx(2 * stats.norm.cdf(gap / 2) - 1, rel=1e-3)
    assert found["kl"] == pytest.approx(gap**2 / 2, rel=1e-3, abs=0)
    assert np.isnan(found["bound"])
    assert "known range" in found["reason"]


@pytest.mark.parametrize(
    ("true", "assumed", "first", "second"),
    [
        (bernoulli(2), bernoulli(2, 2, 2), stats.uniform(), stats.beta(2, 2)),
        (bernoulli(2, 0.5, 0.5), bernoulli(2), stats.beta(0.5, 0.5), stats.uniform()),
        (with_means(pm.Normal), with_means(pm.Cauchy, 1, 2), stats.norm(), stats.cauchy(1, 2)),
        (with_means(pm.Uniform, 0, 1), with_means(pm.Normal), stats.uniform(), stats.norm()),
    ],
)
def test_two_arms_match_quadrature(true, assumed, first, second):
    points = first.ppf((np.arange(3000) + 0.5) / 3000)
    ratios = second.pdf(points) / first.pdf(points)
    found = prior_distance(true, assumed)
    variation = (1 - np.outer(ratios, ratios)).clip(0).mean()
    assert found["total_variation"] == pytest.approx(variation, abs=5e-4)
    assert found["kl"] == pytest.approx(
        2 * (-first.entropy() - first.expect(second.logpdf)), rel=1e-4
    )


@pytest.mark.parametrize("true", [with_means(pm.Cauchy, 0, 1), with_means(pm.StudentT, 2)])
def test_the_divergence_from_a_much_thinner_tail_is_infinite(true):
    found = prior_distance(true, with_means(pm.Normal))
    assert found["kl"] == np.inf
    assert 0 < found["total_variation"] < 1


def test_a_divergence_that_grows_only_as_a_logarithm_at_an_edge_is_infinite():
    true = with_means(partial(pm.TruncatedNormal, lower=0, upper=3))
    assumed = with_means(pm.InverseGamma, 3, 2)
    assert prior_distance(true, assumed)["kl"] == np.inf


@pytest.mark.parametrize("share", [5e-4, 5e-6])
def test_a_part_too_narrow_for_quadrature_is_not_passed_off_as_nothing(share):
    spiked = with_means(pm.NormalMixture, [1 - share, share], [0, 30], [1, 0.001])
    found = prior_distance(spiked, with_means(pm.Normal))
    stated = re.findall(r"\d\.\d+", found["reason"])
    assert abs(found["total_variation"] - 2 * share) < (4 * float(stated[0]) if stated else 2e-5)
    assert found["kl"] < np.inf


def test_a_prior_that_rules_out_part_of_the_truth():
    found = prior_distance(with_means(pm.Uniform, 0, 2), with_means(pm.Uniform, 0, 1))
    assert found["total_variation"] == pytest.approx(0.75, abs=1e-3)
    assert found["kl"] == np.inf


@pytest.mark.parametrize(("own", "other"), [(0.5, 1e-5), (1e-5, 3e-5)])
def test_hypotheses_are_exact(own, other):
    found = prior_distance(hypotheses(own), hypotheses(other))
    assert found["total_variation"] == pytest.approx(abs(own - other))
    assert found["kl"] == pytest.approx(stats.entropy([own, 1 - own], [other, 1 - other]))


def test_a_gaussian_hierarchy_is_exact():
    true, assumed = (bb.models.hierarchical_gaussian(3, spread=s) for s in (1.0, 2.0))
    found, edge = prior_distance(true, assumed), 3 * np.log(4) / (1 - 1 / 4)
    assert found["kl"] == pytest.approx(3 * (np.log(2) + 1 / 8 - 1 / 2))
    assert found["total_variation"] == pytest.approx(
        -np.diff(stats.chi2.cdf([edge, edge / 4], 3))[0], rel=1e-3
    )


@pytest.mark.parametrize(("a", "b"), [(0.1, 0.1), (0.01, 0.01), (1, 0.05), (0.05, 1)])
def test_mass_that_rounds_to_the_end_of_its_range_keeps_a_finite_divergence(a, b):
    found = prior_distance(bernoulli(2, a, b), bernoulli(2))
    assert found["kl"] == pytest.approx(-2 * stats.beta.entropy(a, b), rel=1e-3)
    assert found["reason"] == "the bound needs a horizon"


def shifted_and_reordered():
    pm.Normal("reward", np.array([1, 0, 0]) + np.array([3, 1, 2]) * pm.Normal("z", **ARM), **ARM)


def correlated():
    pm.Normal("reward", pm.MvNormal("mean", np.arange(3.0), np.eye(3) + 0.5, **ARM), **ARM)


# Each with the mean and the covariance of arms A, B and C.
GAUSSIANS = [
    (gaussian(list("ABC"), 0.5), np.full(3, 0.5), np.eye(3)),
    (bb.models.hierarchical_gaussian(list("ABC"), 0, 2, 0.7), np.zeros(3), 0.49 * np.eye(3) + 4),
    (build(shifted_and_reordered, list("CAB")), np.array([0, 0, 1]), np.diag([1, 4, 9])),
    (build(correlated, list("BCA")), np.array([2, 0, 1]), np.eye(3) + 0.5),
]


@pytest.mark.parametrize(("true", "assumed"), [*permutations(GAUSSIANS, 2)])
def test_gaussian_priors_are_compared_however_they_are_written(true, assumed):
    first, second = (stats.multivariate_normal(*own[1:]) for own in (true, assumed))
    draws = first.rvs(100_000, np.random.default_rng(0))
    ratios, found = first.logpdf(draws) - second.logpdf(draws), prior_distance(true[0], assumed[0])
    for name, terms in {"kl": ratios, "total_variation": -np.expm1(-ratios.clip(0))}.items():
        assert abs(found[name] - terms.mean()) < 4.5 * stats.sem(terms)


def test_gaussian_arms_with_other_noise_are_not_compared():
    found = prior_distance(gaussian(3), bb.models.hierarchical_gaussian(3, noise=2))
    assert "differ in their likelihood" in found["reason"]


def test_other_dependent_priors_are_estimated_and_say_so():
    def model(shift):
        def body():
            logits = pm.Normal("logit", pm.Normal("level") + shift, 1, **ARM)
            pm.Bernoulli("reward", logit_p=logits, **ARM)

        return build(body, 4)

    found = prior_distance(model(0.0), model(0.5), 10)
    errors = np.array(re.findall(r"\d\.\d+", found["reason"]), dtype=float)
    exact = [special.erf(0.5 / np.sqrt(2)), 0.5]
    assert np.all(abs(found[["total_variation", "kl"]] - exact) < 4 * errors)


def test_the_bound_holds_and_is_never_above_the_worst_regret():
    true, assumed = hypotheses(0.5), hypotheses(0.45)
    gap = 0.7 - 0.3
    assert prior_distance(true, assumed, 5)["bound"] == pytest.approx(2 * 5**2 * gap * 0.05)
    assert prior_distance(true, assumed, 50)["bound"] == pytest.approx(50 * gap)
    assert prior_distance(true, true, 50).tolist() == [0, 0, 0, ""]
    true, assumed = hypotheses(0.001), hypotheses(0.1)
    study = simulate({"true": true, "assumed": assumed}, true, horizon=2, replications=4000)
    cost = bb.studies.summarize(study, "true")["difference_lb"].max()
    assert 0 < cost < prior_distance(true, assumed, 2)["bound"]


@pytest.mark.parametrize(
    ("true", "assumed", "reason"),
    [
        (gaussian(2), gaussian(2, noise=2), "likelihood"),
        (bernoulli(2), bernoulli(3), "arms"),
        (bb.models.drifting_rates(2), bb.models.drifting_rates(2), "move"),
        (bernoulli(2), bernoulli(2, 2), "horizon"),
    ],
)
def test_it_says_why_there_is_no_bound(true, assumed, reason):
    found = prior_distance(true, assumed)
    assert np.isnan(found["bound"])
    assert reason in found["reason"]
