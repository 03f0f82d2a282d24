"""The Gaussian at the mode, against a posterior that is Gaussian and one that is not."""

import numpy as np
import pytest
from helpers import assert_mean, draws_of, log_of

import bayesbandit as bb


def fed(model, inference, **options):
    bandit = bb.Bandit(model, inference=inference, random_seed=0, **options)
    bandit.update_from(log_of(A=[1, 0, 1], B=[0, 1]).assign(id=range(5)), id="id")
    bandit.update("B", 0, id=4)
    bandit.update("A", 1)
    return bandit


@pytest.mark.parametrize("discount", [1, 0.5])
@pytest.mark.parametrize("name", ["gaussian", "hierarchical_gaussian"])
def test_it_is_exact_for_a_gaussian_posterior(name, discount):
    model = getattr(bb.models, name)(["A", "B"])
    plain, exact = (fed(model, word, discount=discount) for word in ("laplace", "conjugate"))
    np.testing.assert_allclose(plain.prob_best(), exact.prob_best(), atol=4.5 * np.sqrt(2) * 0.004)
    assert plain.view().refit.log_evidence == pytest.approx(exact.view().refit.log_evidence)


def test_a_beta_becomes_a_gaussian_in_the_logit():
    """Beta(a, b) has its mode there at log(a / b), with a variance of 1/a + 1/b."""
    p = draws_of(fed(bb.models.beta_bernoulli(["A", "B"]), "laplace").posterior(), "p")
    a, b = np.array([[4, 1], [2, 3]])
    scores = (np.log(p / (1 - p)) - np.log(a / b)) / np.sqrt(1 / a + 1 / b)
    assert_mean(scores, 0)
    assert_mean(scores**2, 1)
