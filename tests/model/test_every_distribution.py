"""Each of PyMC's distributions, as a prior and as a reward, against PyMC's own functions."""

from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import ARM, build
from pytensor.compile import Mode
from scipy import integrate, stats

import bayesbandit as bb
from bayesbandit.inference.density.verification import density_of
from bayesbandit.model.problem import read_model
from bayesbandit.schema.rows import Rows

PYTHON = Mode("py", "fast_compile")
N = 3000
# Each comparison of two samples fails by chance this rarely.
FALSE_ALARM = 1e-6
# The distributions below vary with s, which differs by arm.
SCALES = np.array([0.8, 1.0, 1.3])
KNOTS, HEIGHTS = np.array([-1.0, 0.5, 3]), np.array([0.0, 1, 0.2])
CUTS = np.array([0.0, 1, 2])

SCALARS = {
    "AsymmetricLaplace": lambda s: {"kappa": 2, "mu": s, "b": 1},
    "Bernoulli": lambda s: {"p": s / 2},
    "Beta": lambda s: {"alpha": s / 2, "beta": 3},
    "BetaBinomial": lambda s: {"alpha": s, "beta": 2, "n": 200},
    "Binomial": lambda s: {"n": 12, "p": s / 2},
    "Categorical": lambda s: {"p": pt.stack([s / 4, s / 4, 0.8 - s / 2, 0.2 + 0 * s], axis=-1)},
    "Cauchy": lambda s: {"alpha": s, "beta": 2},
    "ChiSquared": lambda s: {"nu": s},
    "DiscreteUniform": lambda s: {"lower": -3, "upper": 90},
    "DiscreteWeibull": lambda s: {"q": 0.9, "beta": s / 2},
    "ExGaussian": lambda s: {"mu": s, "sigma": 1, "nu": 2},
    "Exponential": lambda s: {"lam": 1e-4 * s},
    "Gamma": lambda s: {"alpha": s / 5, "beta": 2},
    "Geometric": lambda s: {"p": s / 30},
    "Gumbel": lambda s: {"mu": s, "beta": 2},
    "HalfCauchy": lambda s: {"beta": s},
    "HalfNormal": lambda s: {"sigma": 1e-5 * s},
    "HalfStudentT": lambda s: {"nu": 3, "sigma": s},
    "HurdleGamma": lambda s: {"psi": s / 2, "alpha": 2, "beta": s},
    "HurdleLogNormal": lambda s: {"psi": s / 2, "mu": s, "sigma": 1},
    "HurdleNegativeBinomial": lambda s: {"psi": s / 2, "mu": 3 * s, "alpha": 2},
    "HurdlePoisson": lambda s: {"psi": s / 2, "mu": s},
    "HyperGeometric": lambda s: {"N": 40, "k": 25, "n": 20},
    "InverseGamma": lambda s: {"alpha": 2.5, "beta": s},
    "Kumaraswamy": lambda s: {"a": s / 2, "b": 2},
    "Laplace": lambda s: {"mu": s, "b": 2},
    "LogNormal": lambda s: {"mu": s, "sigma": 2},
    "Logistic": lambda s: {"mu": 1e4 + s, "s": 2},
    "LogitNormal": lambda s: {"mu": s, "sigma": 1},
    "Moyal": lambda s: {"mu": s, "sigma": 2},
    "NegativeBinomial": lambda s: {"mu": 100 * s, "alpha": 0.5},
    "Normal": lambda s: {"mu": s, "sigma": 2},
    "NormalMixture": lambda s: {"w": [0.3, 0.7], "mu": pt.stack([s, -3 * s], axis=-1), "sigma": 1},
    "OrderedLogistic": lambda s: {"eta": s, "cutpoints": CUTS},
    "OrderedProbit": lambda s: {"eta": s, "cutpoints": CUTS},
    "Pareto": lambda s: {"alpha": 2.5, "m": s},
    "Poisson": lambda s: {"mu": 40 * s},
    "Rice": lambda s: {"nu": s, "sigma": 2},
    "SkewNormal": lambda s: {"mu": s, "sigma": 2, "alpha": 3},
    "SkewStudentT": lambda s: {"a": 2, "b": 4, "mu": s, "sigma": 2},
    "StudentT": lambda s: {"nu": 2.5, "mu": s, "sigma": 2},
    "Triangular": lambda s: {"lower": -1, "c": s, "upper": 5},
    "TruncatedNormal": lambda s: {"mu": s, "sigma": 2, "lower": 0},
    "Uniform": lambda s: {"lower": -1, "upper": 3 * s},
    "VonMises": lambda s: {"mu": s, "kappa": 2},
    "Wald": lambda s: {"mu": s, "lam": 2, "alpha": 0.5},
    "Weibull": lambda s: {"alpha": s / 2, "beta": 2},
    "ZeroInflatedBinomial": lambda s: {"psi": s / 2, "n": 10, "p": 0.4},
    "ZeroInflatedNegativeBinomial": lambda s: {"psi": s / 2, "mu": 3 * s, "alpha": 2},
    "ZeroInflatedPoisson": lambda s: {"psi": s / 2, "mu": 3 * s},
}
WITHOUT_A_MEAN = {"Categorical", "OrderedLogistic", "OrderedProbit"}
WITHOUT_A_WHOLE_MEAN = {"Cauchy", "HalfCauchy", "LogitNormal", "VonMises"}
FORMS = ["plain", "truncated", "censored", "mixed"]
BUILT_FROM_OTHERS = ("ChiSquared", "Hurdle", "Ordered", "ZeroInflated")
QUICK = [
    *[("Poisson", "truncated"), ("Gamma", "truncated"), ("Geometric", "truncated")],
    *[("Poisson", "censored"), ("Laplace", "censored"), ("LogNormal", "mixed")],
    *[("Weibull", "plain"), ("HurdleGamma", "mixed"), ("Binomial", "mixed")],
]


def base(name, s, **options):
    return getattr(pm, name).dist(**SCALARS[name](pt.as_tensor(s)), **options)


def formed(name, form, s, lower, upper):
    rv = base(name, s, shape=3)
    if form == "mixed":
        point = pm.DiracDelta.dist(np.zeros((), rv.dtype))
        return pm.Mixture.dist([0.25, 0.75], [point, rv], shape=3)
    wrapper = {"truncated": pm.Truncated, "censored": pm.Censored}.get(form)
    return wrapper.dist(rv, lower, upper, shape=3) if wrapper else rv


def compiled(function, rv):
    value = pt.tensor(dtype=rv.dtype, shape=(None, 3))
    return pytensor.function([value], function(rv, value), mode=PYTHON, allow_input_downcast=True)


def exists(name, form):
    """Whether PyMC has a density for it."""
    with suppress(NotImplementedError, TypeError):
        pm.logp(rv := formed(name, form, SCALES, 1, 2), pt.zeros(3, rv.dtype))
        return True
    return False


def assert_same_law(found, expected):
    for own, other in zip(found.T, expected, strict=True):
        assert stats.ks_2samp(own, other, method="asymp").pvalue > FALSE_ALARM


def mean_between(name, lower, upper, sample):
    """By a sum, or by SciPy's quadrature in pieces between the sample's quantiles."""
    rv = base(name, SCALES, shape=3)
    logp = compiled(pm.logp, rv)
    if rv.dtype.startswith("int"):
        k = np.arange(-5.0, 4 * sample.max() + 50)[:, None].repeat(3, axis=1)
        mass = np.exp(logp(k)) * (lower <= k) * (k <= upper)
        return (k * mass).sum(axis=0) / mass.sum(axis=0)
    inner = np.quantile(sample, np.linspace(0, 1, 41), axis=0)
    reach = np.ptp(inner, axis=0) * 10.0 ** np.arange(-4, 6)[:, None]
    near_zero = np.ones(3) * 10.0 ** np.arange(-100, 0, 4)[:, None]
    cuts = np.vstack([inner, inner[0] - reach, inner[-1] + reach, near_zero, np.zeros(3), SCALES])
    cuts = np.sort(
        np.vstack([cuts, np.ones(3), -np.ones(3), 3 * SCALES]).clip(lower, upper), axis=0
    )

    def moment(power):
        def integrand(level):
            x = cuts[:-1] + level[:, None, None] * np.diff(cuts, axis=0)
            density = np.nan_to_num(np.exp(logp(x.reshape(-1, 3))).reshape(x.shape), posinf=0)
            return (x**power * density * np.diff(cuts, axis=0)).sum(axis=1).T

        return integrate.fixed_quad(integrand, 0, 1, n=60)[0]

    return moment(1) / moment(0) * (1 if "Hurdle" not in name else SCALES / 2)


@pytest.fixture(autouse=True)
def _nothing_is_compiled():
    with pytensor.config.change_flags(cxx=""), np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=[] if (name, form) in QUICK else [pytest.mark.slow])
        for name in SCALARS
        for form in FORMS
        if form == "plain" or (name, form) in QUICK or not name.startswith(BUILT_FROM_OTHERS)
    ],
)
@pytest.mark.filterwarnings("ignore::pymc.distributions.mixture.MixtureTransformWarning")
def test_scalar_distribution(name, form):
    if not exists(name, form):
        pytest.skip("PyMC has no such distribution.")
    rng = np.random.default_rng(0)
    sample = pm.draw(base(name, SCALES, shape=(N, 3)), random_seed=1, mode=PYTHON).astype(float)
    low, high = np.quantile(sample, [0.2, 0.8], axis=0, method="nearest")
    high = np.where(high > low, high, low + 1)
    lower, upper = np.array([-np.inf, *low[1:]]), np.array([high[0], np.inf, high[2]])
    if form in ("plain", "mixed"):
        lower, upper = np.full(3, -np.inf), np.full(3, np.inf)
    expected = {
        "truncated": [
            x[(a <= x) & (x <= b)] for x, a, b in zip(sample.T, lower, upper, strict=True)
        ],
        "mixed": (sample * (rng.random(sample.shape) < 0.75)).T,
    }.get(form, sample.clip(lower, upper).T)
    has_mean = form != "censored" and name not in WITHOUT_A_MEAN | WITHOUT_A_WHOLE_MEAN

    def model(with_value):
        # The reward's upper limit is a context, and the prior's is a constant.
        def body():
            model, s = pm.modelcontext(None), pm.Gamma("s", 2500, 2500 / SCALES, **ARM)
            cap = pm.Data("cap", np.zeros(3)) + np.where(upper < np.inf, 0, np.inf)
            w = model.register_rv(formed(name, form, SCALES, lower, upper), "w", **ARM)
            reward = formed(name, form, s + 1e-30 * pt.tanh(w.astype("float64")), lower, cap)
            model.register_rv(reward, "reward", **ARM)
            if with_value:
                pm.Deterministic("expected_reward", s, **ARM)

        return build(body)

    if not has_mean:
        with pytest.raises(bb.ModelError, match="expected_reward"):
            read_model(model(False), ["cap"], is_world=True)
    problem = read_model(model(not has_mean), ["cap"], is_world=True)
    if form == "truncated" and name in ("LogitNormal", "TruncatedNormal"):
        # PyMC's own draws of these fail where only some limits are infinite.
        with pytest.raises(bb.ModelError, match="cannot follow the draws"):
            problem.prior.draw_parameters(rng, N)
        return
    draws = problem.prior.draw_parameters(rng, N)
    point, context = draws[:1].copy(), np.nan_to_num(upper, posinf=0)[None]
    point[:, problem.layout.slices["s"]] = SCALES

    [w] = problem.graph.evaluate(
        problem.graph.compile(problem.graph.plain([problem.graph.source["w"]])),
        draws[None],
        context,
    )
    if problem.prior.is_reference:
        assert_same_law(w[0], expected)
    rewards = problem.likelihood.draw(rng, point, context, N)[..., 0]
    assert_same_law(rewards, expected)

    theirs = np.column_stack([x[:50] for x in expected])
    rows = rows_of(np.vstack([theirs, rewards[:50]]), context)
    problem.support.check(rows)
    if np.all(sample % 1 == 0) and form != "censored":  # The limit could be a fraction.
        with pytest.raises(bb.DataError, match=r"whole|0 or 1"):
            problem.support.check(rows_of(theirs + 0.5, context))

    tried = np.vstack([theirs, low, high, low - 1, high + 1, 0 * low, 0 * low - 1])
    if form == "mixed" and not problem.support.is_discrete:
        logp = np.log(0.75) + compiled(pm.logp, base(name, SCALES, shape=3))(tried)
        at_zero = np.logaddexp(np.log(0.25), logp) if "Hurdle" in name else np.log(0.25)
        logp = np.where(tried == 0, at_zero, logp)
    else:
        logp = compiled(pm.logp, formed(name, form, SCALES, lower, upper))(tried)
    found = problem.likelihood.pointwise(point, rows_of(tried, context))
    # PyMC's graph underflows unless it is rewritten, and is undefined at a pole.
    both = np.nan_to_num([found[0], logp.ravel()], nan=-700, posinf=-700).clip(-700)
    np.testing.assert_allclose(*both, 1e-5, 1e-5)

    if has_mean:
        mean = mean_between(name, lower, upper, sample) * (0.75 if form == "mixed" else 1)
        error = (problem.values(point[None], context)[0, 0] - mean) / (sample.std(axis=0) + 1e-9)
        np.testing.assert_allclose(error, 0, atol=3e-4)
    # Making the sampler's density compares it with PyMC's.
    assert density_of(problem).block_size


def rows_of(rewards, context):
    arms, n = np.tile(np.arange(3), len(rewards)), rewards.size
    return Rows(arms, rewards.reshape(n, 1), context.repeat(n, axis=0), np.ones(n))


COVARIANCE = np.array([[1, 0.6, 0], [0.6, 2, -0.5], [0, -0.5, 1]])
LINKS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])


def start():
    return pm.Normal.dist(1, 0.5)


def joint_start():
    return pm.MvNormal.dist(np.zeros(3), np.eye(3))


PRIORS_ONLY = {
    "AR": lambda: {"rho": [0.5], "sigma": 1.0, "init_dist": start(), "shape": 4},
    "Dirichlet": lambda: {"a": SCALES},
    "DirichletMultinomial": lambda: {"n": 6, "a": SCALES},
    "EulerMaruyama": lambda: {
        "dt": 0.5,
        "sde_fn": lambda x, k: (-k * x, 1.0),
        "sde_pars": (0.5,),
        "init_dist": start(),
        "shape": 4,
    },
    "GARCH11": lambda: {
        "omega": 1.0,
        "alpha_1": 0.3,
        "beta_1": 0.2,
        "initial_vol": 1.0,
        "shape": 4,
    },
    "GaussianRandomWalk": lambda: {"mu": 0.5, "init_dist": start(), "steps": 3},
    "Interpolated": lambda: {"x_points": KNOTS, "pdf_points": HEIGHTS, "shape": 2},
    "KroneckerNormal": lambda: {"mu": np.zeros(6), "covs": [COVARIANCE, COVARIANCE[:2, :2]]},
    "LKJCholeskyCov": lambda: {
        "n": 3,
        "eta": 2,
        "sd_dist": pm.HalfNormal.dist(),
        "compute_corr": False,
    },
    "LKJCorr": lambda: {"n": 3, "eta": 2},
    "MatrixNormal": lambda: {
        "mu": np.ones((3, 2)),
        "rowcov": COVARIANCE,
        "colcov": COVARIANCE[:2, :2],
    },
    "Multinomial": lambda: {"n": 6, "p": [0.2, 0.3, 0.5]},
    "MvGaussianRandomWalk": lambda: {
        "mu": SCALES,
        "cov": COVARIANCE,
        "init_dist": joint_start(),
        "steps": 1,
    },
    "MvNormal": lambda: {"mu": SCALES, "tau": COVARIANCE},
    "MvStudentT": lambda: {"nu": 4, "mu": SCALES, "scale": COVARIANCE},
    "MvStudentTRandomWalk": lambda: {
        "nu": 4,
        "mu": SCALES,
        "scale": COVARIANCE,
        "init_dist": joint_start(),
        "steps": 1,
    },
    "OrderedMultinomial": lambda: {"eta": 1.0, "cutpoints": CUTS, "n": 5, "compute_p": False},
    "RandomWalk": lambda: {
        "init_dist": start(),
        "innovation_dist": pm.Laplace.dist(0, 1),
        "steps": 3,
    },
    "StickBreakingWeights": lambda: {"alpha": 2, "K": 2},
    "Wishart": lambda: {"nu": 5, "V": COVARIANCE},
    "ZeroSumNormal": lambda: {"sigma": 2, "shape": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIORS_ONLY)
def test_prior(name):
    def body():
        w = getattr(pm, name)("w", **PRIORS_ONLY[name]())
        pm.Normal("reward", pt.tanh(w.astype("float64")).sum() * SCALES, **ARM)

    model, rng = build(body), np.random.default_rng(0)
    problem = read_model(model)
    assert density_of(problem).block_size
    expected = pm.draw(model["w"], 500, random_seed=1, mode=PYTHON).reshape(500, -1)
    if problem.prior.is_reference:
        # Random directions see the correlations too.
        directions = rng.normal(size=(expected.shape[1], 8))
        found = problem.prior.draw_parameters(rng, N)
        assert_same_law((found @ directions).round(9), (expected @ directions).round(9).T)


def test_the_mean_of_an_interpolated_reward():
    world = read_model(
        build(lambda: pm.Interpolated("reward", KNOTS, HEIGHTS, **ARM)), is_world=True
    )
    x = np.linspace(-1, 3, 100_001)
    mean = np.average(x, weights=np.interp(x, KNOTS, HEIGHTS))
    np.testing.assert_allclose(world.values(np.empty((1, 1, 0)), np.empty((1, 0))), mean, 1e-4)


def test_no_distribution_is_left_out():
    elsewhere = {
        *("Truncated", "Censored", "Mixture", "DiracDelta"),  # The forms above.
        *("CAR", "ICAR", "CustomDist"),  # PyMC has no right draws of these; see test_distributions.
        *("Flat", "HalfFlat"),  # Refused.
        *("Lognormal", "DensityDist", "WishartBartlett"),  # Other names.
        *("Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"),  # Base classes.
        "PolyaGamma",  # It needs another package.
        "Simulator",  # It has no density.
    }
    assert set(pm.distributions.__all__) == {*SCALARS, *PRIORS_ONLY, *elsewhere}
