"""Exact posteriors for several outcomes, hurdles, vectors and segments."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, are_close, assert_mean, build, prior_of
from scipy import special, stats

from bayesbandit.inference.conjugate.recognition.matching import conjugacy
from bayesbandit.inference.engines import choose_engine
from bayesbandit.model.problem import read_model
from bayesbandit.schema.rows import Rows

BY_SEGMENT, VECTOR = {"dims": ("segment", "arm")}, {"dims": ("arm", "k")}
MIXED = {"default_transform": None, **ARM}
COVARIANCE = np.array([[3.0, 2.0, 0.0], [2.0, 4.0, 1.0], [0.0, 1.0, 3.0]])
UNEVEN = np.array([[2.0, 3.0], [4.0, 2.5], [3.0, 5.0]])
CASES, NEAR_MISSES = {}, {}


def case(table, *outcomes):
    def register(body):
        table[body.__name__] = body, outcomes or ("reward",)

    return register


def exact(*outcomes):
    return case(CASES, *outcomes)


def near_miss(*outcomes):
    return case(NEAR_MISSES, *outcomes)


def beta(name="p", **dims):
    return pm.Beta(name, 3, 2, **(dims or ARM))


def segment():
    return pm.Data("x", np.array(0))


def normal_inverse_gamma(**dims):
    sd = pt.sqrt(pm.InverseGamma("variance", 6, 5, **dims))
    return pm.Normal("mu", [0.0, 1.0], 0.7 * sd, **dims), sd


@exact("cured", "events", "score")
def unrelated():
    mu, rate = pm.Normal("mu", **ARM), pm.Gamma("rate", 6, 2, **ARM)
    pm.Bernoulli("cured", beta(), **ARM)
    pm.Poisson("events", rate, **ARM)
    pm.Normal("score", mu, 2, **ARM)


@exact("visit", "bought", "spend")
def funnel():
    visit = pm.Bernoulli("visit", beta("v"), **ARM)
    bought = pm.Bernoulli("bought", visit * beta("c"), **ARM)
    pm.HurdleLogNormal("spend", bought, *normal_inverse_gamma(**ARM), **MIXED)


@exact("first", "second")
def gated_by_a_switch():
    first = pm.Bernoulli("first", beta("v"), **ARM)
    pm.Binomial("second", 3, pt.where(first, beta("c"), 0), **ARM)


@exact("first", "second")
def indexed_by_an_outcome():
    first = pm.Bernoulli("first", beta("v"), **ARM)
    pm.Bernoulli("second", beta("c", **BY_SEGMENT)[first, np.arange(2)], **ARM)


@exact("visits", "orders", "score")
def counts_of_counts():
    visits = pm.Poisson("visits", pm.Gamma("rate", 6, 3, **ARM), **ARM)
    pm.Binomial("orders", visits, beta(), **ARM)
    pm.Normal("score", pm.Normal("mu", **ARM) + pm.Normal("slope") * visits, 4, **ARM)


@exact("first", "second")
def one_probability_twice():
    p = beta()
    pm.Bernoulli("first", p, **ARM)
    pm.Bernoulli("second", p[::-1], **ARM)


@exact("first", "second")
def one_hierarchy_twice():
    mu = pm.Normal("mu", pm.Normal("level"), **ARM)
    pm.Normal("first", mu, 3, **ARM)
    pm.LogNormal("second", 1 - mu / 2, 2, **ARM)


@exact()
def hurdle():
    pm.HurdleLogNormal("reward", beta(), pm.Normal("mu", **ARM), 1.5, **MIXED)


@exact()
def nothing_or_an_amount():
    p, rate = beta(), pm.Gamma("rate", 4, 4, **ARM)
    parts = [pm.Exponential.dist(rate), pm.DiracDelta.dist(0.0)]
    pm.Mixture("reward", pt.stack([1 - p, p], axis=-1), parts, **MIXED)


@exact()
def hurdle_gamma():
    mean = pm.InverseGamma("mean", 5, 4, **ARM)
    pm.HurdleGamma("reward", beta(), alpha=[0.5, 2.0], beta=np.array([0.5, 2.0]) / mean, **MIXED)


@exact()
def many_normal_segments():
    mu = pm.Normal("mu", np.linspace(0, 1, 40)[:, None], [1.0, 0.5], shape=(40, 2))
    pm.Normal("reward", 1 - 2 * mu[segment()], 3, **ARM)


@exact()
def log_normal():
    pm.LogNormal("reward", *normal_inverse_gamma(**ARM), **ARM)


@exact()
def multinomial():
    pm.Multinomial("reward", 2, pm.Dirichlet("p", 2 * UNEVEN.T, **VECTOR)[::-1], **VECTOR)


@exact()
def correlated():
    pm.MvNormal("reward", pm.Normal("mu", 0, 0.5, **VECTOR), COVARIANCE, **VECTOR)


@exact()
def vector_of_trials():
    pm.Bernoulli("reward", pm.Beta("p", 2 * UNEVEN.T, 6, **VECTOR), **VECTOR)


@exact()
def arms_in_common():
    pm.Bernoulli("reward", beta()[[1, 1]], **ARM)


@exact()
def beta_by_segment():
    pm.Binomial("reward", [2, 3], pm.Beta("p", UNEVEN, 2, **BY_SEGMENT)[segment()], **ARM)


@exact()
def gamma_by_segment():
    rate = pm.Gamma("rate", UNEVEN.T, 2, dims=("arm", "segment"))
    pm.Poisson("reward", (UNEVEN.T / 4 * rate)[:, segment()], **ARM)


@exact()
def dirichlet_by_segment():
    p = pm.Dirichlet("p", [1, 2, 3], dims=("segment", "arm", "k"))
    pm.Categorical("reward", p[segment()], **ARM)


@exact()
def normal_by_segment():
    (mu, sd), x = normal_inverse_gamma(**BY_SEGMENT), segment()
    pm.Normal("reward", mu[x], sd[x], **ARM)


@exact()
def hurdle_by_segment():
    p, mu, x = beta(**BY_SEGMENT), pm.Normal("mu", **BY_SEGMENT), segment()
    pm.HurdleLogNormal("reward", p[x], mu[x], 1.5, **MIXED)


@near_miss("first", "second")
def a_rate_that_is_also_a_probability():
    p = beta()
    pm.Bernoulli("first", p, **ARM)
    pm.Poisson("second", p, **ARM)


@near_miss("first", "second")
def a_gate_that_leaks():
    first = pm.Bernoulli("first", beta("v"), **ARM)
    pm.Bernoulli("second", (0.1 + 0.9 * first) * beta("c"), **ARM)


@near_miss("first", "second")
def a_gate_that_is_a_count():
    first = pm.Binomial("first", 2, beta("v"), **ARM)
    pm.Bernoulli("second", first / 2 * beta("c"), **ARM)


@near_miss()
def a_hurdle_whose_parts_are_tied():
    p = beta()
    pm.HurdleLogNormal("reward", p, pm.Normal("mu", p, **ARM), 1, **MIXED)


@near_miss()
def an_unknown_shape():
    rate = pm.Gamma("rate", 2, 2, **ARM)
    pm.Gamma("reward", rate, rate, **ARM)


@near_miss()
def a_truncated_count():
    pm.HurdlePoisson("reward", beta(), pm.Gamma("rate", 2, 2, **ARM), **ARM)


@near_miss()
def a_variance_of_another_segment():
    (mu, sd), x = normal_inverse_gamma(**BY_SEGMENT), segment()
    pm.Normal("reward", mu[x], sd[0], **ARM)


@near_miss()
def a_prior_variance_of_another_arm():
    sd = pt.sqrt(pm.InverseGamma("variance", 6, 5, **ARM))
    pm.Normal("reward", pm.Normal("mu", 0, sd[::-1], **ARM), sd, **ARM)


@near_miss()
def an_unknown_covariance():
    covariance = pm.HalfNormal("scale") * COVARIANCE
    pm.MvNormal("reward", pm.Normal("mu", **VECTOR), covariance, **VECTOR)


@cache
def problem_of(name):
    body, outcomes = (CASES | NEAR_MISSES)[name]
    with build(body, 2, segment=["x", "y", "z"], k=["a", "b", "c"]) as model:
        if outcomes != ("reward",) or model["reward"].ndim > 1 or "dirichlet" in name:
            pm.Deterministic("expected_reward", model.free_RVs[0].sum() + np.zeros(2), **ARM)
    return read_model(model, ["x"] if "x" in model else None, outcomes=outcomes)


def some_rows(problem, n, rng):
    """Drawn from the model, with uneven weights. Some lack their last number, if they may."""
    arms, contexts = np.arange(n) % 2, rng.integers(3, size=(n, problem.contexts.layout.size)) * 1.0
    truth = problem.prior.draw_parameters(rng, 1)
    outcomes = problem.likelihood.draw(rng, truth, contexts, n)[np.arange(n), arms]
    if problem.graph.outcomes[-1].may_be_missing:
        outcomes[::3, -1] = np.nan
    rows = Rows(arms, outcomes, contexts, rng.choice([0.5, 1.0], n))
    problem.outcomes.check(rows)
    return rows


def posterior_of(problem, rows, replications=1):
    posterior = prior_of(problem, "conjugate", replications)
    posterior.observe(rows)
    return posterior


QUICK = ["funnel", "multinomial", "beta_by_segment"]
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]


@pytest.mark.parametrize("name", EVERY)
def test_the_posterior_is_the_prior_weighted_by_the_likelihood(name):
    problem, rng, n = problem_of(name), np.random.default_rng(1), 40_000
    assert choose_engine(problem).inference == "conjugate", conjugacy(problem)
    rows = some_rows(problem, 10, rng)
    points = problem.prior.draw_parameters(rng, n)
    log_weights = problem.likelihood.pointwise(points, rows) @ rows.weight
    weights = special.softmax(log_weights)
    posterior = posterior_of(problem, rows[None])
    [draws] = posterior.draw_parameters(n)
    for moment in (np.tanh, lambda x: np.tanh(x) ** 2):
        mean = weights @ moment(points)
        variance = weights**2 @ (moment(points) - mean) ** 2 + moment(draws).var(axis=0) / n
        np.testing.assert_array_less(abs(moment(draws).mean(axis=0) - mean), 4.5 * variance**0.5)
    evidence, error = special.logsumexp(log_weights, b=1 / n), np.linalg.norm(weights)
    assert posterior.refit([(rows, 0)], 0).log_evidence == pytest.approx(evidence, abs=4.5 * error)


@pytest.mark.parametrize("name", EVERY)
def test_rows_count_alike_one_by_one_in_a_batch_and_beside_other_replications(name):
    problem, rng = problem_of(name), np.random.default_rng(2)
    rows, others = some_rows(problem, 12, rng), some_rows(problem, 12, rng)
    whole = posterior_of(problem, rows[None])
    stepwise = posterior_of(problem, rows[None, :1])
    for i in range(1, 12):
        stepwise.observe(rows[None, i : i + 1])
    assert are_close(whole.state, stepwise.state)
    both = posterior_of(problem, Rows.concatenate([others[None], rows[None]]), 2)
    assert are_close(whole.state, [own[1:] for own in both.state])
    assert not are_close(whole.state, [own[:1] for own in both.state])

    stepwise.observe(rows[None, :0], 0.5)
    assert are_close(
        posterior_of(problem, rows.with_weight(rows.weight / 2)[None]).state, stepwise.state
    )
    padding = Rows(rows.arm, rows.outcomes * np.nan, rows.contexts, rows.weight * 0)
    assert are_close(
        whole.state, posterior_of(problem, Rows.concatenate([padding, rows])[None]).state
    )


def test_a_segment_has_exact_marginals():
    problem = problem_of("beta_by_segment")
    rows = Rows(np.array([1, 0]), np.array([[3.0], [0.0]]), np.array([[2.0], [1.0]]), np.ones(2))
    marginals = posterior_of(problem, rows[None]).marginals(np.array([[2.0]]))
    np.testing.assert_allclose(marginals.quantile(0.9), [[2, 3] * stats.beta.ppf(0.9, [3, 8], 2)])
    assert marginals.are_independent


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["beta_by_segment", "gamma_by_segment", "normal_by_segment", "many_normal_segments"]
)
def test_drawing_only_the_present_segment_gives_its_values(name):
    problem, rng, contexts = problem_of(name), np.random.default_rng(0), np.array([[2.0], [0.0]])
    rows = Rows.concatenate([some_rows(problem, 12, rng)[None] for _ in range(2)])
    posterior = posterior_of(problem, rows, 2)
    values = posterior.sample_values(contexts, 5000).swapaxes(0, 1)
    marginals = posterior.marginals(contexts)
    assert_mean(values, problem.values(posterior.draw_parameters(200_000), contexts).mean(axis=1))
    assert_mean(values < marginals.quantile(0.2), 0.2)


def test_arms_that_share_a_cell_are_not_taken_for_independent():
    posterior = prior_of(problem_of("arms_in_common"), "conjugate")
    assert not posterior.marginals(np.empty((1, 0))).are_independent


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_declined_by_its_structure(name):
    reason = conjugacy(problem_of(name))
    assert isinstance(reason, str)
    assert "PyMC" not in reason
    assert "PyTensor" not in reason
