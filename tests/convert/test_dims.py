"""A ``pymc.dims`` model means what its ordinary twin does."""

import pickle

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from shapes import COORDS, DESIGNS, TABLE

import bayesbandit as bb
from bayesbandit.convert.sources import convert
from bayesbandit.inference.conjugate.recognition.matching import conjugacy
from bayesbandit.model.reading.dims import lowered

ROUND = {"arm": ["A", "B", "C"], "region": ["north", "south"], "feature": ["age", "income"]}
ROUND |= {"feature_": ["age", "income"], "level": [1, 2, 3, 4]}
ARM = {"dims": ("arm",)}


def built(body, coords=ROUND):
    with pm.Model(coords=coords) as model:
        body()
    return model


def beta_bernoulli():
    pmd.Bernoulli("reward", pmd.Beta("p", 1, 1, **ARM))


def linear():
    x = pmd.Data("x", np.zeros(2), dims=("feature",))
    pmd.Normal("reward", pmd.Normal("w", dims=("feature", "arm")).dot(x), 1)


def segments():
    rate = pmd.Gamma("rate", 2, 1, dims=("region", "arm"))
    pmd.Poisson("reward", rate.isel(region=pmd.Data("where", np.int64(0), dims=())))


def turned_axes():
    centre = pmd.Normal("centre", pmd.as_xtensor([1.0, 2, 3], **ARM))
    mu = pmd.Normal("mu", centre, pmd.HalfNormal("s", dims=("region",)), dims=("region", "arm"))
    pmd.StudentT("reward", 4, pmd.Deterministic("m", mu.sum("region")), sigma=1)


def vectors():
    lift = pmd.ZeroSumNormal("lift", core_dims="arm")
    ones = pmd.as_xtensor(np.arange(1.0, 5), dims=("level",))
    shares = pmd.Dirichlet("shares", ones, core_dims="level", dims=("level", "arm"))
    cov = pmd.as_xtensor([[1, 0.5], [0.5, 2]], dims=("feature", "feature_"))
    mean = pmd.as_xtensor([0.0, 1], dims=("feature",))
    w = pmd.MvNormal("w", mean, cov, core_dims=("feature", "feature_"))
    pmd.Normal("reward", lift + shares.isel(level=0) + w.sum(), pmd.Uniform("s", 0.5, 2))


def mixed_with_ordinary():
    mu = pmd.as_xtensor(pm.Normal("mu", dims="arm"), **ARM)
    scale = pmd.Normal("scale", transform=pmd.transforms.log_transform, initval=1.0)
    pmd.Potential("penalty", -(mu**2).sum())
    pm.Normal("reward", mu.values, scale.values, dims="arm")


def censored():
    mu = pmd.Normal("mu", **ARM)
    pmd.Censored("reward", pmd.Normal.dist(mu, 1), lower=0)
    pmd.Deterministic("expected_reward", mu)


def custom():
    def dist(mu, extra_dims):
        return pmd.math.exp(pmd.Normal.dist(mu, 1, dim_lengths=extra_dims))

    mu = pmd.Normal("mu", **ARM)
    pmd.CustomDist("reward", mu, dist=dist)
    pmd.Deterministic("expected_reward", mu)


def custom_density():
    mu = pmd.Normal("mu", **ARM)
    pmd.CustomDist("reward", mu, logp=lambda y, m: -abs(y - m) - np.log(2))
    pmd.Deterministic("expected_reward", mu)


@pytest.mark.parametrize(
    ("body", "context"),
    [(beta_bernoulli, None), (linear, {"x": [1.0, 2.0]}), (segments, {"where": "south"})],
)
def test_conjugacy_is_found(body, context):
    model = built(body)
    bandit = bb.Bandit(model, context=list(context or ()), random_seed=0)
    bandit.update("B", 1, context, repeats=20)
    assert bandit.inference == "conjugate"
    exact = {beta_bernoulli: 21 / 22, linear: 100 / 101, segments: 22 / 21}[body]
    assert bandit.summary(context).loc["B", "mean"] == pytest.approx(exact, abs=0.01)
    assert pickle.loads(pickle.dumps(bandit)).choose(context) == bandit.choose(context)


@pytest.mark.parametrize(
    "body", [turned_axes, vectors, mixed_with_ordinary, censored, custom, custom_density]
)
def test_the_density_is_the_originals(body):
    model, rng = built(body), np.random.default_rng(0)
    twin = lowered(model)

    def shape(name):
        return [len(ROUND[dim]) for dim in model.named_vars_to_dims.get(name, ())]

    values = {rv.name: rng.uniform(0.6, 1, shape(rv.name)) for rv in model.free_RVs}
    if body is vectors:
        values["lift"] -= values["lift"].mean()
        values["shares"] /= values["shares"].sum(axis=0)
        values["shares_"] = values["shares"].T

    def logp(model):
        given = {rv: rv.type() for rv in model.free_RVs}
        point = {value: values[rv.name] for rv, value in given.items()}
        terms = pm.logprob.conditional_logp(given).values()
        return sum(
            term.eval(point, mode="FAST_COMPILE", on_unused_input="ignore").sum() for term in terms
        )

    assert logp(twin) == pytest.approx(logp(model))
    bandit = bb.Bandit(model, bb.Uniform())
    bandit.update("A", 0.5)
    problem = bandit.view().problem
    assert np.isfinite(
        problem.likelihood.pointwise(problem.graph.probes.parameters, bandit.view().rows)
    ).any()


def test_a_regression_converts():
    def body():
        shown, where, x, y = (
            pmd.Data(name, TABLE[name].to_numpy(), dims=("obs",))
            for name in ("shown", "where", "x", "y")
        )
        a, b = pmd.Normal("a", dims=("region", "design")), pmd.Normal("b", dims=("design",))
        mu = pmd.Deterministic("mu", a.isel(design=shown, region=where) + b[shown] * x)
        pmd.Normal("sales", mu, 1, observed=y)

    problem = convert(built(body, COORDS), "shown").problem
    assert list(problem.arms.labels) == DESIGNS
    assert problem.contexts.segments("where") == COORDS["region"]
    assert not isinstance(conjugacy(problem), str)


def test_a_world():
    model = built(beta_bernoulli)
    twin = bb.models.beta_bernoulli(ROUND["arm"])
    options = {"horizon": 20, "replications": 10, "random_seed": 0, "progressbar": False}
    ours, theirs = (bb.simulate(m, m, **options)["regret"].values for m in (model, twin))
    assert ours == pytest.approx(theirs)
