"""Any prior and any scalar reward, against importance sampling written with SciPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, build, draws_of, log_of, simulate
from pytensor.compile.ops import wrap_py
from scipy import sparse, special, stats

import bayesbandit as bb
from bayesbandit.graph.sampling import _poisson_quantiles
from bayesbandit.model.problem import read_model
from bayesbandit.model.reading.identity import same_model

N = 200_000


def assert_matches(bandit, values, log_weights):
    """The bandit's posterior of the arms' values against weighted draws of them."""
    weights = special.softmax(log_weights)
    effective = 1 / (weights @ weights + 1 / 1500)
    is_best = values == values.max(axis=1, keepdims=True)
    expected = weights @ (is_best / is_best.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(bandit.prob_best(), expected, atol=0.02)
    assert_mean(draws_of(bandit.posterior(), "expected_reward"), weights @ values, effective)
    assert bandit.choose() in bandit.arms


def censored(x):
    pm.Censored("reward", pm.Normal.dist(x, 1), lower=None, upper=1.0, **ARM)
    pm.Deterministic("expected_reward", x, **ARM)


def ordinal(x):
    pm.OrderedLogistic("reward", eta=x, cutpoints=np.array([-1.0, 1]), compute_p=False, **ARM)
    pm.Deterministic("expected_reward", x, **ARM)


def custom_density(x):
    pm.CustomDist("reward", x, logp=lambda y, x: -pt.abs(y - x) - np.log(2), **ARM)
    pm.Deterministic("expected_reward", x, **ARM)


def custom_graph(x):
    def shifted(x, size):
        return x + pm.Logistic.dist(size=size)

    pm.CustomDist("reward", x, dist=shifted, **ARM)
    pm.Deterministic("expected_reward", x, **ARM)


def cauchy(x):
    pm.Cauchy("reward", x, 1, **ARM)
    pm.Deterministic("expected_reward", x, **ARM)


def black_box(x):
    outside = wrap_py([pt.dvector], [pt.dvector])(np.sinh)
    pm.Normal("reward", pt.specify_shape(outside(x), 2), 1, **ARM)


def truncated_gamma_mean(x):
    return 2 * np.exp(x) * special.gammainc(3, 4 / np.exp(x)) / special.gammainc(2, 4 / np.exp(x))


# Each has: the reward given a standard normal x, data for two arms, the log likelihood, the value.
REWARDS = {
    "truncated Normal": (
        lambda x: pm.TruncatedNormal("reward", x, 1, lower=0, **ARM),
        [[0.2, 1.5], [0.9]],
        lambda y, x: stats.norm.logpdf(y, x) - special.log_ndtr(x),
        lambda x: x + stats.norm.pdf(x) / special.ndtr(x),
    ),
    "truncated Gamma": (
        lambda x: pm.Truncated("reward", pm.Gamma.dist(2, pt.exp(-x)), upper=4, **ARM),
        [[0.5, 3.5], [2.0]],
        lambda y, x: (
            stats.gamma.logpdf(y, 2, 0, np.exp(x)) - stats.gamma.logcdf(4, 2, 0, np.exp(x))
        ),
        truncated_gamma_mean,
    ),
    "truncated Poisson": (
        lambda x: pm.Truncated("reward", pm.Poisson.dist(pt.exp(x)), lower=1, **ARM),
        [[1, 3], [2]],
        lambda y, x: stats.poisson.logpmf(y, np.exp(x)) - np.log(-np.expm1(-np.exp(x))),
        lambda x: np.exp(x) / -np.expm1(-np.exp(x)),
    ),
    "censored": (
        censored,
        [[1.0, 1.0, 0.2], [0.9]],
        lambda y, x: stats.norm.logsf(1, x) if y == 1 else stats.norm.logpdf(y, x),
        lambda x: x,
    ),
    "zero-inflated": (
        lambda x: pm.ZeroInflatedPoisson("reward", 0.6, pt.exp(x), **ARM),
        [[0, 0, 3], [2, 0]],
        lambda y, x: np.log(0.4 * (y == 0) + 0.6 * stats.poisson.pmf(y, np.exp(x)) + 1e-300),
        lambda x: 0.6 * np.exp(x),
    ),
    "hurdle Poisson": (
        lambda x: pm.HurdlePoisson("reward", pm.math.sigmoid(x), 2.0, **ARM),
        [[0, 0, 3], [2, 0]],
        lambda y, x: special.log_expit(x if y else -x),
        lambda x: special.expit(x) * 2 / -np.expm1(-2),
    ),
    "hurdle Gamma": (
        lambda x: pm.HurdleGamma("reward", 0.3, 2, pt.exp(-x), default_transform=None, **ARM),
        [[0, 3.0], [1.5, 0, 2.5]],
        lambda y, x: stats.gamma.logpdf(y, 2, 0, np.exp(x)) if y else 0 * x,
        lambda x: 0.6 * np.exp(x),
    ),
    "mixture": (
        lambda x: pm.Mixture(
            "reward", [0.8, 0.2], [pm.Normal.dist(x, 0.5), pm.Normal.dist(1, 4)], **ARM
        ),
        [[0.3, 7], [0.6]],
        lambda y, x: np.log(0.8 * stats.norm.pdf(y, x, 0.5) + 0.2 * stats.norm.pdf(y, 1, 4)),
        lambda x: 0.8 * x + 0.2,
    ),
    "ordinal": (
        ordinal,
        [[2, 1], [0, 2, 2]],
        lambda y, x: np.log(
            special.expit([-1, 1, np.inf][y] - x) - special.expit([-np.inf, -1, 1][y] - x)
        ),
        lambda x: x,
    ),
    "Weibull": (
        lambda x: pm.Weibull("reward", 2, pt.exp(x), **ARM),
        [[1.0, 2.0], [1.8]],
        lambda y, x: stats.weibull_min.logpdf(y, 2, 0, np.exp(x)),
        lambda x: np.exp(x) * special.gamma(1.5),
    ),
    "Beta": (
        lambda x: pm.Beta("reward", mu=pm.math.sigmoid(x), nu=5, **ARM),
        [[0.2, 0.7], [0.55]],
        lambda y, x: stats.beta.logpdf(y, 5 * special.expit(x), 5 * special.expit(-x)),
        special.expit,
    ),
    "Cauchy": (cauchy, [[0.1, 40], [0.5]], stats.cauchy.logpdf, lambda x: x),
    "CustomDist by logp": (custom_density, [[0.1, 2], [0.5]], stats.laplace.logpdf, lambda x: x),
    "CustomDist by dist": (custom_graph, [[0.1, 2], [0.5]], stats.logistic.logpdf, lambda x: x),
    "a black box": (
        black_box,
        [[0.1, 2], [0.5]],
        lambda y, x: stats.norm.logpdf(y, np.sinh(x)),
        np.sinh,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REWARDS)
def test_reward(name):
    write, data, log_likelihood, value = REWARDS[name]
    bandit = bb.Bandit(build(lambda: write(pm.Normal("x", **ARM)), 2), random_seed=0)
    bandit.update_from(log_of(A=data[0], B=data[1]))
    x = np.random.default_rng(0).standard_normal((N, 2))
    log_weights = sum(log_likelihood(y, x[:, arm]) for arm in (0, 1) for y in data[arm])
    assert_matches(bandit, value(x), log_weights)


def lkj():
    chol, _, _ = pm.LKJCholeskyCov("cov", n=3, eta=2, sd_dist=pm.HalfNormal.dist(1))
    return pm.MvNormal("mean", np.zeros(3), chol=chol, **ARM)


def lkj_correlations():
    return pm.LKJCorr("factor", n=3, eta=2) @ pm.Normal("z", **ARM) * pm.HalfNormal("sd", **ARM)


def draw_lkj(rng):
    # By partial correlations (Lewandowski, Kurowicka and Joe 2009).
    a, b, c = (2 * rng.beta(shape, shape, N) - 1 for shape in (2.5, 2.5, 2))
    z = rng.standard_normal((3, N))
    third = b * z[0] + np.sqrt(1 - b**2) * (c * z[1] + np.sqrt(1 - c**2) * z[2])
    standard = np.column_stack([z[0], a * z[0] + np.sqrt(1 - a**2) * z[1], third])
    return standard * np.abs(rng.standard_normal((N, 3)))


def side_data():
    mean = pm.Normal("mean", **ARM)
    pm.Normal("earlier", mean[0], 1, observed=[2.0])
    return mean


def constrained():
    mean = pm.Normal("mean", **ARM)
    pm.Potential("first_is_ahead", pt.switch(mean[0] > mean[2], 0, -np.inf))
    return mean


def normals(rng):
    return rng.standard_normal((N, 3))


def draw_constrained(rng):
    draws = normals(rng)
    return draws[draws[:, 0] > draws[:, 2]]


def draw_spatial(rng, precision):
    return rng.multivariate_normal(np.zeros(3), np.linalg.inv(precision), N)


def draw_sticks(rng):
    first, second = rng.beta(1, 2, (2, N))
    return np.column_stack([first, (1 - first) * second, (1 - first) * (1 - second)])


LINKS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
DEGREES = np.diag(LINKS.sum(axis=0))
OFFSETS = np.array([1.6, 0.8, 0])
# Each has the arms' means in PyMC, and draws of them made without it.
PRIORS = {
    "simplex": (
        lambda: 4 * pm.Dirichlet("share", [1.0, 2, 0.5], **ARM),
        lambda rng: 4 * rng.dirichlet([1, 2, 0.5], N),
    ),
    "ordered": (
        lambda: pm.Normal("z", transform=pm.distributions.transforms.ordered, **ARM) + OFFSETS,
        lambda rng: np.sort(normals(rng)) + OFFSETS,
    ),
    "LKJ": (lkj, draw_lkj),
    "LKJ correlations": (lkj_correlations, draw_lkj),
    "zero-sum": (
        lambda: pm.ZeroSumNormal("mean", **ARM),
        lambda rng: (z := normals(rng)) - z.mean(axis=1, keepdims=True),
    ),
    "truncated": (
        lambda: pm.Truncated("mean", pm.Gamma.dist(2, 1), lower=0.5, upper=2, **ARM),
        lambda rng: (z := rng.gamma(2, 1, 9 * N))[(z > 0.5) & (z < 2)][: 3 * N].reshape(N, 3),
    ),
    "censored": (
        lambda: pm.Censored("mean", pm.Normal.dist(), lower=0, upper=None, **ARM),
        lambda rng: normals(rng).clip(0),
    ),
    "circular": (
        lambda: pm.VonMises("mean", 3, 1, **ARM),
        lambda rng: rng.vonmises(3, 1, (N, 3)),
    ),
    "random walk": (
        lambda: pm.GaussianRandomWalk(
            "mean", sigma=pm.HalfNormal("step"), init_dist=pm.Normal.dist(), **ARM
        ),
        lambda rng: (normals(rng) * np.abs(rng.normal(size=(N, 1))) ** [0, 1, 1]).cumsum(axis=1),
    ),
    "CAR": (
        lambda: pm.CAR("mean", OFFSETS, LINKS, 0.8, pm.Gamma("tau", 4, 2), **ARM),
        lambda rng: (
            OFFSETS + draw_spatial(rng, DEGREES - 0.8 * LINKS) / rng.gamma(4, 0.5, (N, 1)) ** 0.5
        ),
    ),
    "sparse CAR": (
        lambda: pm.CAR("mean", np.zeros(3), sparse.csr_matrix(LINKS), 0.8, 2.0, **ARM),
        lambda rng: draw_spatial(rng, 2 * (DEGREES - 0.8 * LINKS)),
    ),
    "ICAR": (
        lambda: pm.ICAR("mean", LINKS, **ARM),
        lambda rng: draw_spatial(rng, DEGREES - LINKS + 1 / 0.003**2),
    ),
    "interpolated": (
        lambda: pm.Interpolated("mean", np.array([-1.0, 0.5, 3]), np.array([0.0, 1, 0]), **ARM),
        lambda rng: rng.triangular(-1, 0.5, 3, (N, 3)),
    ),
    "stick-breaking": (
        lambda: 4 * pm.StickBreakingWeights("share", 2, 2, **ARM),
        lambda rng: 4 * draw_sticks(rng),
    ),
    "which arm is special": (
        lambda: 2.0 * pt.eq(pm.Categorical("special", [0.2, 0.3, 0.5]), np.arange(3)),
        lambda rng: 2 * np.eye(3)[rng.choice(3, N, p=[0.2, 0.3, 0.5])],
    ),
    "a density alone": (
        lambda: pm.CustomDist("mean", logp=lambda x: -pt.abs(x - 1), **ARM),
        lambda rng: rng.laplace(1, 1, (N, 3)),
    ),
    "side data": (side_data, lambda rng: normals(rng) * [0.5**0.5, 1, 1] + [1, 0, 0]),
    "a hard constraint": (constrained, draw_constrained),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith("LKJ")) for n in PRIORS]
)
def test_prior(name):
    write, draw = PRIORS[name]
    bandit = bb.Bandit(build(lambda: pm.Normal("reward", write(), 1, **ARM)), random_seed=0)
    bandit.update_from(log_of(A=[0.5], B=[1.0, 1.4], C=[0.8]))
    assert "reward ~ Normal" in repr(bandit)
    means = draw(np.random.default_rng(0))
    log_weights = stats.norm.logpdf([0.5, 1.0, 1.4, 0.8], means[:, [0, 1, 1, 2]]).sum(axis=1)
    assert_matches(bandit, means, log_weights)
    prior = draws_of(bandit.posterior(), "expected_reward", "prior")
    assert_mean(prior, means.mean(axis=0), 1500)
    own, expected = prior - means.mean(axis=0), np.cov(means.T)
    assert_mean(own[:, :, None] * own[:, None], expected, 1500)


@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_written_again_is_the_same_model(name):
    first, second = (
        read_model(build(lambda: pm.Normal("reward", PRIORS[name][0](), 1, **ARM))) for _ in "ab"
    )
    # Nothing shows that two Python functions are the same.
    assert same_model(first, second) == (name != "a density alone")


def test_a_gaussian_process_exports_quietly():
    def body():
        process = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, ls=1.0))
        pm.Bernoulli("reward", logit_p=process.prior("f", np.arange(3.0)[:, None], **ARM), **ARM)

    bandit = bb.Bandit(build(body))
    bandit.update("A", 1)
    assert [rv.name for rv in bandit.to_pymc().observed_RVs] == ["reward"]


@pytest.mark.slow
@pytest.mark.parametrize("name", bb.models.__all__)
def test_catalogue_model_learns_in_its_own_world(name):
    model = getattr(bb.models, name)(4)
    uniform = bb.Bandit(model, bb.Uniform(), context=[v.name for v in model.data_vars])
    study = bb.simulate(
        {"thompson": model, "uniform": uniform},
        {"own": model},
        horizon=300,
        replications=6,
        random_seed=0,
        progressbar=False,
    )
    thompson, baseline = study["regret"].isel(world=0, t=-1).mean("replication")
    assert 0 <= thompson < baseline < np.inf


@pytest.mark.parametrize(
    "parent",
    [
        lambda: pm.Normal("parent", 50, 5),
        lambda: pm.TruncatedNormal("parent", 50, 5, lower=30),
        lambda: pm.Wald("parent", mu=50, lam=5000),
        lambda: pm.NormalMixture("parent", [0.5, 0.5], [45, 55], 2),
        lambda: pm.GaussianRandomWalk("parent", 0, 3, init_dist=pm.Normal.dist(50), shape=4)[-1],
    ],
    ids=["normal", "truncated", "no quantiles", "mixture", "walk"],
)
def test_a_world_draws_a_child_around_the_parent_that_it_reports(parent):
    model = build(lambda: pm.Normal("reward", pm.Laplace("mean", parent(), 0.1, **ARM), 1, **ARM))
    study = simulate(
        bb.models.gaussian(list("ABC")), model, horizon=1, replications=200, record="truth"
    )
    parents = study["truth_parent"].values.reshape(200, -1)[:, -1:]
    gaps = study["true_value"].values.reshape(200, -1) - parents
    assert_mean(gaps.ravel() ** 2, 2 * 0.1**2)


def test_poisson_quantiles_are_scipys():
    rng = np.random.default_rng(0)
    levels = special.expit(rng.normal(0, 8, 20_000))
    mu = np.append([0, -1, np.nan], np.exp(rng.uniform(-12, 12, len(levels) - 3)))
    np.testing.assert_array_equal(_poisson_quantiles(levels, mu), stats.poisson.ppf(levels, mu))
    assert _poisson_quantiles(np.array(0.5), np.array(3.0)) == 3


@pytest.mark.slow
def test_a_censored_part_of_a_mixture_has_its_atoms():
    def body():
        mean = pm.Normal("mean", **ARM)
        parts = pm.Normal.dist(mean), pm.Normal.dist(mean + 1, 2)
        parts = pm.Censored.dist(parts[0], 0, 3), pm.Censored.dist(parts[1], -1, 3)
        pm.Mixture("reward", [0.4, 0.6], parts, **ARM)
        pm.Deterministic("expected_reward", mean, **ARM)

    bandit, grid = bb.Bandit(build(body, 2), random_seed=0), np.linspace(-6, 6, 4001)
    bandit.update_from(log_of(A=[0, 0, -1, -0.5, 3]))
    first, second = stats.norm(grid), stats.norm(grid + 1, 2)
    mass = stats.norm.pdf(grid) * first.cdf(0) ** 2 * second.cdf(-1) * second.pdf(-0.5)
    mass *= 0.4 * first.sf(3) + 0.6 * second.sf(3)
    assert_mean(draws_of(bandit.posterior(), "mean")[:, 0], np.average(grid, weights=mass))
