"""Models that are easy to misread, each with an answer worked out by hand."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, build, draws_of, frequencies, log_of, simulate
from scipy import special, stats

import bayesbandit as bb


def means(bandit, context=None):
    return bandit.summary(context)["mean"].to_numpy()


def known_values(reward, context=None):
    """The arms' values, where ``reward`` multiplies its parameters by an unknown that is 1."""
    model = build(lambda: reward(pm.Uniform("one", 1, 1 + 1e-9)), 2)
    drawn = []

    class Spy(bb.IndexPolicy):
        def scores(self, now):
            drawn.append(now.draw())
            return drawn[-1]

    bb.Bandit(model, Spy(), context=list(context or []), random_seed=0).choose(context)
    return drawn[-1][0]


def test_a_world_censored_from_below():
    def body():
        mu = pt.as_tensor([-1.0, 0.0])
        pm.Censored("reward", pm.Normal.dist(mu, 1), lower=0, upper=None, **ARM)
        pm.Deterministic("expected_reward", mu, **ARM)

    seen = []

    class InTurn(bb.IndexPolicy):
        def scores(self, now):
            seen.append(now.averages.copy())
            return -now.pulls

    agent = bb.Bandit(bb.models.gaussian(["A", "B"]), InTurn())
    simulate(agent, build(body, 2), horizon=200, replications=50)
    mu = np.array([-1, 0])
    assert_mean(seen[-1], mu * special.ndtr(mu) + stats.norm.pdf(mu))


def test_a_prior_censored_from_below():
    def body():
        count = pm.Censored("count", pm.Poisson.dist(1), lower=2, upper=None, **ARM)
        pm.Normal("reward", count, **ARM)

    draws = draws_of(bb.Bandit(build(body), random_seed=0).posterior(), "count", "prior")
    assert_mean(draws, 1 + 3 / np.e, 1000)


TRUNCATED = {
    "lower limits by arm": (lambda one: pm.Poisson.dist(one * [1, 0.5]), [0, 1], None, [1, 1.2707]),
    "an infinite limit": (
        lambda one: pm.Poisson.dist(one * [5, 3]),
        None,
        [2, np.inf],
        [1.6216, 3],
    ),
    "Geometric": (lambda one: pm.Geometric.dist(one * [0.3, 0.7]), 2, 6, [3.3232, 2.4164]),
    "a pole": (lambda one: pm.Gamma.dist(0.01 * one, 1), None, 5, [0.009931] * 2),
}


@pytest.mark.parametrize("name", TRUNCATED)
def test_truncated_mean(name):
    base, lower, upper, expected = TRUNCATED[name]
    values = known_values(lambda one: pm.Truncated("reward", base(one), lower, upper, **ARM))
    np.testing.assert_allclose(values, expected, rtol=1e-4)


def test_a_truncated_geometric_reward_is_whole():
    def body():
        pm.Truncated("reward", pm.Geometric.dist(pm.Beta("p", 2, 2, **ARM)), 2, 6, **ARM)

    with pytest.raises(bb.DataError, match="a whole number from 2 to 6"):
        bb.Bandit(build(body)).update("A", 2.5)


@pytest.mark.parametrize("placeholder", [0, 10, 0.0, np.inf])
def test_a_limit_that_is_a_context(placeholder):
    def reward(one):
        cap = pm.Data("cap", placeholder)
        pm.Truncated("reward", pm.Poisson.dist(one * [20.7, 150]), lower=0, upper=cap, **ARM)

    mass = stats.poisson.pmf(np.arange(101), [[20.7], [150]])
    expected = mass @ np.arange(101) / mass.sum(axis=1)
    np.testing.assert_allclose(known_values(reward, {"cap": 100}), expected, rtol=1e-5)


def centred_lkj():
    chol, _, _ = pm.LKJCholeskyCov("cov", n=3, eta=2, sd_dist=pm.HalfNormal.dist(1))
    return pm.MvNormal("w", pt.zeros(3), chol=chol, **ARM)


def random_walk():
    return pm.GaussianRandomWalk("w", sigma=pm.HalfNormal("s"), init_dist=pm.Normal.dist(), **ARM)


BESIDE_A_CONSTANT = {
    "MvNormal": (0.0, lambda: pm.MvNormal("w", pt.zeros(3), np.eye(3), **ARM)),
    "random walk": (0.0, random_walk),
    "LKJ": (0.0, centred_lkj),
    "Dirichlet": (1.0, lambda: pm.Dirichlet("w", pt.ones(3), **ARM)),
}


@pytest.mark.parametrize("name", BESIDE_A_CONSTANT)
def test_a_placeholder_changes_nothing(name):
    equal, prior = BESIDE_A_CONSTANT[name]

    def play(placeholder):
        def body():
            x = pm.Data("x", placeholder)
            pm.Bernoulli("reward", logit_p=prior() * x, **ARM)

        bandit = bb.Bandit(build(body), context=["x"], random_seed=0)
        bandit.update("B", 1.0, {"x": 2.0})
        return repr(bandit), [bandit.choose({"x": 0.5}) for _ in range(30)]

    assert play(equal) == play(7.5)


def test_a_prior_may_take_its_shape_from_a_context():
    def body():
        x = pm.Data("x", np.zeros(2), dims="feature")
        pm.Normal("reward", pm.Normal("w", dims=("arm", "feature")) @ x, **ARM)

    bandit = bb.Bandit(build(body), context=["x"])
    bandit.update("B", 3.0, {"x": [1.0, 1.0]})
    np.testing.assert_allclose(means(bandit, {"x": [1.0, 0.0]}), [0, 1, 0], atol=1e-9)
    assert bandit.to_pymc()["w"].type.shape == (3, 2)


@pytest.mark.parametrize("unit", [1, pytest.param(100, marks=pytest.mark.slow)])
def test_a_point_mass_in_a_mixture_of_rewards(unit):
    def body():
        p, rate = pm.Beta("p", 1, 1, **ARM), pm.Gamma("rate", 2, 2 * unit, **ARM)
        parts = [pm.DiracDelta.dist(0.0), pm.Exponential.dist(rate)]
        pm.Mixture("reward", pt.stack([1 - p, p], axis=-1), parts, default_transform=None, **ARM)

    bandit = bb.Bandit(build(body, 2), random_seed=0)
    bandit.update_from(
        log_of(A=[0.0] * 850 + [0.8 * unit] * 150, B=[0.0] * 970 + [3.0 * unit] * 30)
    )
    assert_mean(draws_of(bandit.posterior(), "p"), np.array([151, 31]) / 1002, 1000)
    rng, n = np.random.default_rng(0), (100_000, 2)
    values = rng.beta([151, 31], [851, 971], n) / rng.gamma([152, 32], [1 / 122, 1 / 92], n)
    assert bandit.prob_best().sel(arm="A") == pytest.approx(
        np.mean(values[:, 0] > values[:, 1]), abs=0.02
    )


def test_a_conversion_that_is_drawn_once_is_named():
    def body():
        converted = pm.Bernoulli("converted", pm.Beta("p", 1, 1, **ARM), **ARM)
        pm.Normal("reward", converted * pm.Normal("spend", 20, 5, **ARM), 1, **ARM)

    bandit = bb.Bandit(build(body, 2), random_seed=0)
    try:
        bandit.update_from(log_of(A=[0.0, 20, 0, 0, 20, 0] * 5, B=[0.0, 0, 0, 20, 0, 0] * 5))
        said = str(bandit.diagnose())
    except ValueError as error:
        said = str(error)
    assert "'converted' is drawn once" in said


@pytest.mark.parametrize("inference", ["conjugate", "mcmc"])
def test_an_element_that_is_set_twice(inference):
    def body():
        pm.Normal("reward", pt.zeros(3)[[0, 0, 1]].set(pm.Normal("w", shape=3)), 0.1, **ARM)

    bandit = bb.Bandit(build(body), inference=inference, random_seed=0)
    bandit.update("A", 2.0)
    assert_mean(draws_of(bandit.posterior(), "w"), [0, 2 / 1.01, 0], 1000)


def exact_line(times, rewards, prior_sd, at):
    """The mean and variance of a + b·at under unit noise, in fractions."""
    times, rewards = ([Fraction(x) for x in column] for column in (times, rewards))
    ridge = Fraction(1, prior_sd**2)
    a, b, c = len(times) + ridge, sum(times), sum(t * t for t in times) + ridge
    first, second = (c - b * at) / (a * c - b * b), (a * at - b) / (a * c - b * b)
    mean = first * sum(rewards) + second * sum(t * y for t, y in zip(times, rewards, strict=True))
    return float(mean), float(first + second * at)


def test_a_timestamp_as_a_feature():
    def body():
        w = pm.Normal("w", 0, 10_000, dims=("arm", "feature"))
        pm.Normal("reward", w @ pm.Data("x", np.zeros(2), dims="feature"), 1, **ARM)

    times = 1_700_000_000_000 + 60_000 * np.arange(200)
    rewards = np.random.default_rng(0).normal(size=200) + [0, 0.3] * 100
    log = pd.DataFrame({"arm": ["A", "B"] * 100, "reward": rewards, "one": 1.0, "time": times})
    bandit = bb.Bandit(build(body, 2, feature=["one", "time"]), context=["x"], random_seed=0)
    bandit.update_from(log, context={"x": ["one", "time"]})
    now = int(times[-1])
    (a, a_var), (b, b_var) = (
        exact_line(times[i::2].tolist(), rewards[i::2], 10_000, now) for i in (0, 1)
    )
    context = {"x": [1.0, now]}
    np.testing.assert_allclose(means(bandit, context), [a, b], atol=1e-3)
    expected = special.ndtr((b - a) / np.sqrt(a_var + b_var))
    assert bandit.prob_best(context).sel(arm="B") == pytest.approx(expected, abs=1e-3)


def test_a_vast_prior_with_tiny_noise():
    model = build(lambda: pm.Normal("reward", pm.Normal("w", 0, 1e9, **ARM), 1e-9, **ARM))
    bandit = bb.Bandit(model, random_seed=0)
    bandit.update_from(log_of(A=[1e-9], B=[1e-9], C=[1e-9]))
    assert_mean((draws_of(bandit.posterior(), "w") * 1e9 - 1) ** 2, 1)
    np.testing.assert_allclose(bandit.prob_best(), 1 / 3, atol=1e-3)


def test_arms_that_are_one_and_the_same():
    def body():
        pm.Normal("reward", pm.MvNormal("w", np.zeros(3), np.ones((3, 3)), **ARM), **ARM)

    bandit = bb.Bandit(build(body), random_seed=0)
    bandit.update("A", 1.0)
    np.testing.assert_allclose(bandit.prob_best(), 1 / 3, atol=0.02)
    np.testing.assert_allclose(frequencies(bandit, 2000), 1 / 3, atol=0.05)


def scanned(w):
    return pytensor.scan(
        lambda x, total: x + total / 2, w, pt.zeros((), "float64"), return_updates=False
    )


# Each has a function of the parameters, and the same in NumPy over draws.
OPERATIONS = {
    "median": (lambda w: w - pt.median(w), lambda w: w - np.median(w, axis=1, keepdims=True)),
    "ifelse": (
        lambda w: pytensor.ifelse(w[0] > 0, w, -2 * w),
        lambda w: np.where(w[:, :1] > 0, w, -2 * w),
    ),
    "a row of indices": (lambda w: w[np.arange(3)[None]][0] ** 3, lambda w: w**3),
    "a column of indices": (lambda w: w[np.arange(3)[None]].sum(axis=0) ** 3, lambda w: w**3),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    write, compute = OPERATIONS[name]
    model = build(lambda: pm.Normal("reward", write(pm.Normal("w", **ARM)), **ARM))
    bandit = bb.Bandit(model, random_seed=0)
    bandit.update("A", 1.0)
    w = np.random.default_rng(0).standard_normal((100_000, 3))
    expected = special.softmax(stats.norm.logpdf(1, compute(w)[:, 0])) @ compute(w)
    assert_mean(draws_of(bandit.posterior(), "expected_reward"), expected, 1000)


@pytest.mark.parametrize("mixed", [False, True])
def test_export_in_single_precision(mixed):
    def body():
        mean = pm.Normal("w", **ARM) * pm.Data("x", 0.0)
        if mixed:
            pm.NormalMixture("reward", [0.5, 0.5], pt.stack([mean, mean], axis=-1), 1, **ARM)
        else:
            pm.Normal("reward", mean, **ARM)

    with pytensor.config.change_flags(floatX="float32"):
        bandit = bb.Bandit(build(body), context=["x"], random_seed=0)
        bandit.update("B", 1.5, {"x": 2.0})
        logp = bandit.to_pymc().compile_logp(mode="FAST_COMPILE")({"w": np.ones(3, "float32")})
    assert logp == pytest.approx(stats.norm.logpdf([1, 1, 1, 0.5]).sum(), rel=1e-5)


@pytest.mark.slow
def test_a_scan_in_two_threads():
    model = build(lambda: pm.Normal("reward", scanned(pm.Normal("w", **ARM)), **ARM))

    def play(seed):
        bandit = bb.Bandit(model, random_seed=seed)
        for _ in range(10):
            bandit.update(bandit.choose(), 0.1)
        return bandit.history["arm"].tolist()

    alone, interval = [play(0), play(1)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(play, [0, 1])) == alone
    finally:
        sys.setswitchinterval(interval)


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.slow
def test_a_truncated_custom_distribution_in_another_process(tmp_path):
    def body():
        w = pm.Normal("w", **ARM)
        base = pm.CustomDist.dist(
            w,
            logp=lambda y, w: pm.logp(pm.Logistic.dist(w), y),
            logcdf=lambda y, w: pm.logcdf(pm.Logistic.dist(w), y),
            random=lambda w, rng, size: rng.logistic(w, size=size),
        )
        pm.Truncated("reward", base, lower=0, **ARM)
        pm.Deterministic("expected_reward", w, **ARM)

    bandit = bb.Bandit(build(body), random_seed=0)
    (tmp_path / "sent").write_bytes(cloudpickle.dumps(bandit))
    code = (
        "import pickle, sys; bandit = pickle.load(open(sys.argv[1], 'rb'));"
        "bandit.update('B', 9.0, repeats=30); print(bandit.choose())"
    )
    assert run_python(code, tmp_path / "sent") == "B"


def minibatch():
    w = pm.Normal("w", **ARM)
    batch = pm.Minibatch(np.arange(10.0), batch_size=2)
    pm.Normal("earlier", w[0], observed=batch, total_size=10)
    pm.Normal("reward", w, **ARM)


def singular_precision():
    pm.Normal("reward", pm.MvNormal("w", np.zeros(3), tau=np.ones((3, 3)), **ARM), **ARM)


def slice_by_context():
    w, length = pm.Normal("w", shape=(3, 4)), pm.Data("x", np.array(2, "int32"))
    pm.Normal("reward", w[:, :length].sum(axis=1), **ARM)


def with_prior(prior, reward=pm.Normal):
    return lambda: reward("reward", prior(), **ARM)


REFUSED = {
    "Minibatch": (minibatch, "Minibatch"),
    "no precision": (with_prior(lambda: pm.Normal("w", tau=0, **ARM)), "'w'"),
    "no precision in the noise": (
        lambda: pm.Normal("reward", pm.Normal("w", **ARM), tau=0, **ARM),
        "'reward'",
    ),
    "a negative scale": (with_prior(lambda: pm.Laplace("w", 0, -1, **ARM)), "'w'"),
    "a singular precision": (singular_precision, "'w'"),
    "too few alphas": (with_prior(lambda: pm.Beta("w", [1, 2], 1, **ARM), pm.Bernoulli), "shape"),
    "too few shares": (with_prior(lambda: pm.Dirichlet("w", [1, 2], **ARM)), "shape|values"),
    "a slice by a context": (slice_by_context, "shape.*'x'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_faulty_model_is_refused_at_once(name):
    body, message = REFUSED[name]
    model = build(body)
    with pytest.raises(bb.ModelError, match=message):
        bb.Bandit(model, context=["x"] if "x" in model.named_vars else None)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_number_that_changes_later(is_shared):
    centre = pytensor.shared(0.0) if is_shared else np.zeros(3)
    bandit = bb.Bandit(build(with_prior(lambda: pm.Normal("w", centre, **ARM))))
    (centre.set_value if is_shared else centre.fill)(100.0)
    logp = bandit.to_pymc().compile_logp(mode="FAST_COMPILE")({"w": np.zeros(3)})
    assert logp == pytest.approx(3 * stats.norm.logpdf(0))


@pytest.mark.parametrize("role", ["prior", "reward"])
def test_models_that_differ_only_in_a_density(role):
    def model(scale):
        def custom(name, centre):
            return pm.CustomDist(
                name,
                centre,
                dist=lambda centre, size: pm.Normal.dist(centre, size=size),
                logp=lambda y, centre: pm.logp(pm.Normal.dist(centre, scale), y),
                **ARM,
            )

        def body():
            w = custom("w", 0.0) if role == "prior" else pm.Normal("w", **ARM)
            (custom if role == "reward" else lambda *a: pm.Normal(*a, **ARM))("reward", w)
            pm.Deterministic("expected_reward", w, **ARM)

        return build(body)

    assert np.isnan(bb.theory.wrong_prior_bound(model(1.0), model(5.0))["density_ratio"])
    assert bb.theory.wrong_prior_bound(model(1.0), model(1.0))["density_ratio"] == 1


@pytest.mark.slow
def test_an_install_where_nothing_can_be_cached():
    # Permissions do not bind root, so Numba is left one place to try, and none is named.
    code = (
        "import bayesbandit as bb; bandit = bb.Bandit(bb.models.beta_bernoulli(['A', 'B']));"
        "bandit.update('B', 1, repeats=99); bandit.update('A', 0, repeats=99);"
        "print(bandit.choose())"
    )
    places = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    assert run_python(code, **places) == "B"
