"""Regressions as their authors write them, on one small table."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

N = 90
DESIGNS, REGIONS = ["plain", "bold", "video"], ["north", "south", "west", "east"]
COORDS = {"design": DESIGNS, "region": REGIONS, "feature": ["age", "income"], "obs": range(N)}


def _table():
    rng = np.random.default_rng(5)
    shown, where, x = rng.integers(3, size=N), rng.integers(4, size=N), rng.normal(size=N)
    eta = np.array([0.0, 0.3, 0.2])[shown] + 0.2 * (where - 1.5) + 0.5 * x
    days, visits, time = rng.uniform(1, 3, N), rng.integers(5, 20, N), rng.exponential(np.exp(eta))
    bought = rng.binomial(1, 1 / (1 + np.exp(-eta)))
    grade = np.digitize(eta + rng.logistic(size=N), [-0.5, 0.8])
    return pd.DataFrame(
        {
            "shown": shown,
            "where": where,
            "design": np.array(DESIGNS)[shown],
            "region": np.array(REGIONS)[where],
            "year": 2020 + where,
            "price": np.array([5.0, 7.5, 10.0])[shown],
            "x": x,
            "z": rng.uniform(1, 9, N),
            "new": rng.random(N) < 0.5,
            "days": days,
            "visits": visits,
            "y": eta + rng.normal(size=N),
            "bought": bought,
            "answer": np.where(bought, "yes", "no"),
            "spend": bought * rng.lognormal(eta, 0.5),
            "count": rng.poisson(days * np.exp(eta)),
            "clicks": rng.binomial(visits, 1 / (1 + np.exp(1 - eta / 3))),
            "share": rng.beta(2 + np.exp(eta), 3),
            "time": np.minimum(time, days),
            "status": np.where(time > days, "right", "none"),
            "grade": grade,
            "rating": pd.Categorical.from_codes(grade, ["poor", "fair", "good"], ordered=True),
        }
    )


TABLE = _table()
PYMC = {}
"""For each name, a function that makes the model, what to convert it with, and its contexts."""


def data(*names):
    made = [pm.Data(name, TABLE[name].to_numpy(), dims="obs") for name in names]
    return made if len(made) > 1 else made[0]


def shape(*contexts, **settings):
    def register(body):
        def make():
            with pm.Model(coords=COORDS) as model:
                body()
            return model

        PYMC[body.__name__] = make, {"arm": "shown"} | settings, list(contexts)

    return register


def by_design(name="a", sigma=1):
    return pm.Normal(name, 0, sigma, dims="design")


@shape("x")
def filled_in_by_column():
    shown, x = data("shown", "x")
    parts = pt.empty((N, 2))[:, 0].set(by_design()[shown])[:, 1].set(x)
    pm.Normal("y", parts.sum(axis=1, keepdims=True), observed=TABLE[["y"]].to_numpy())


@shape()
def beta_bernoulli():
    p = pm.Beta("p", 1, 1, dims="design")
    pm.Bernoulli("bought", p[data("shown")], observed=TABLE["bought"], dims="obs")


@shape("where", "x")
def varying_intercepts_and_slopes():
    shown, where, x = data("shown", "where", "x")
    sigma_a, z = pm.HalfNormal("sigma_a"), pm.Normal("z", dims=("region", "design"))
    a = pm.Deterministic("a", by_design("mu_a") + sigma_a * z, dims=("region", "design"))
    mu = pm.Deterministic("mu", a[where, shown] + by_design("b")[shown] * x, dims="obs")
    pm.Normal("y", mu, pm.Exponential("sigma", 1), observed=TABLE["y"], dims="obs")


@shape("visits", expected_reward="revenue")
def demand_at_a_price():
    shown, visits = data("shown", "visits")
    price = pm.Data("price", [10.0, 9.5, 9.0], dims="design")
    logit = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 1) * (price[shown] - 9.5)
    p = pm.Deterministic("p", pm.math.invlogit(logit), dims="obs")
    pm.Deterministic("revenue", p * price[shown], dims="obs")
    pm.Binomial("clicks", visits, p, observed=TABLE["clicks"], shape=shown.shape)


@shape("X")
def robust_on_a_matrix():
    X = pm.Data("X", TABLE[["x", "z"]].to_numpy(), dims=("obs", "feature"))
    standard = (X - X.mean(axis=0)) / X.std(axis=0)
    mu = by_design()[data("shown")] + standard @ pm.Normal("b", dims="feature")
    nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("sigma", initval=1.0)
    pm.StudentT("y", nu, mu, sigma=sigma, observed=pm.Data("y_data", TABLE["y"], dims="obs"))


@shape(expected_reward="revenue")
def bought_then_spent():
    shown, buyers = data("shown"), np.flatnonzero(TABLE["bought"])
    p, mu = pm.Beta("p", 1, 1, dims="design"), by_design("mu")
    pm.Bernoulli("bought", p[shown], observed=TABLE["bought"])
    pm.LogNormal("spend", mu[shown[buyers]], 0.5, observed=TABLE["spend"][buyers])
    pm.Deterministic("revenue", p * pm.math.exp(mu + 0.125), dims="design")


@shape("days")
def censored_survival():
    shown, days = data("shown", "days")
    lifetime = pm.Weibull.dist(pm.Gamma("k", 4, 4), pm.math.exp(by_design()[shown]))
    pm.Censored("time", lifetime, lower=None, upper=days, observed=TABLE["time"])


@shape("where", "x")
def correlated_effects():
    shown, where, x = data("shown", "where", "x")
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    effects = pm.Deterministic("effects", (chol @ pm.Normal("z", shape=(2, 4))).T)
    lift = pm.ZeroSumNormal("lift", dims="design")
    mu = effects[where, 0] + effects[where, 1] * x + lift[shown]
    pm.Normal("y", mu, 1, observed=TABLE["y"])


@shape(arm="dummies")
def one_hot_arms():
    dummies = pm.Data("dummies", np.eye(3)[TABLE["shown"]], dims=("obs", "design"))
    pm.Normal("y", pm.math.dot(dummies, by_design()), 1, observed=TABLE["y"])


@shape("x", arm="treated")
def treated_or_not():
    treated, x = pm.Data("treated", (TABLE["shown"] > 0).astype(float)), data("x")
    design = pt.stack([pt.ones(N), treated, x, treated * x], axis=1)
    pm.Bernoulli("bought", logit_p=design @ pm.Normal("b", shape=4), observed=TABLE["bought"])


@shape("x", expected_reward={0: 0, 1: 1, 2: 3})
def ordinal():
    shown, x = data("shown", "x")
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", [-1, 1], transform=ordered, initval=[-1, 1])
    eta = by_design()[shown] + pm.Normal("b") * x
    pm.OrderedLogistic("grade", eta, cuts, observed=TABLE["grade"])


@shape("x", expected_reward={0: 0, 1: 1, 2: 3})
def softmax_with_a_pivot():
    shown, x = data("shown", "x")
    free = pm.Normal("a", shape=(3, 2))[shown] + x[:, None] * pm.Normal("b", shape=2)
    p = pm.math.softmax(pt.zeros((N, 3))[:, 1:].set(free), axis=1)
    pm.Categorical("grade", p, observed=TABLE["grade"])


@shape("x")
def every_arm_then_the_one_shown():
    shown, x = data("shown", "x")
    every = pm.Deterministic("every", pt.outer(x, by_design()), dims=("obs", "design"))
    pm.Normal("y", every[np.arange(N), shown], observed=TABLE["y"])


@shape("z", "x")
def dummies_set_by_hand_for_some_rows():
    shown, x, z = data("shown", "x", "z")
    dummies = pt.zeros((N, 3))[np.arange(N), shown].set(1.0)
    mu = dummies @ by_design() + pm.Normal("b") * z + x
    pm.Normal("y", mu[5:][::2], observed=TABLE["y"][5:][::2])


@shape("X")
def slopes_by_einsum():
    X = pm.Data("X", TABLE[["x", "z"]].to_numpy().T, dims=("feature", "obs"))
    slopes = pm.Normal("b", dims=("design", "feature"))[data("shown")]
    pm.Normal("y", pt.einsum("fi,if->i", X, slopes), observed=TABLE["y"])


@shape("days")
def zero_inflated():
    shown, days = data("shown", "days")
    mu, psi = pm.math.exp(by_design()[shown]) * days, pm.Beta("psi", 2, 2)
    pm.ZeroInflatedNegativeBinomial("count", psi, mu, alpha=2, observed=TABLE["count"])


@shape()
def hurdle_revenue():
    shown, psi = data("shown"), pm.Beta("psi", 2, 2, dims="design")
    pm.HurdleLogNormal("spend", psi[shown], by_design()[shown], 1, observed=TABLE["spend"])


@shape("x")
def mixture():
    shown, x = data("shown", "x")
    means = by_design()[shown, None] + x[:, None] * pm.Normal("b", shape=2)
    pm.NormalMixture("y", pm.Dirichlet("w", [1, 1]), means, 1, observed=TABLE["y"])


@shape()
def cut_short():
    rate = pm.Gamma("rate", 2, 1, dims="design")[data("shown")]
    pm.Truncated("time", pm.Exponential.dist(rate), upper=3, observed=TABLE["time"])


@shape(expected_reward="mu")
def custom():
    mu = pm.Deterministic("mu", by_design()[data("shown")])
    pm.CustomDist(
        "time",
        mu,
        dist=lambda m, size: pm.math.exp(pm.Normal.dist(m, size=size)),
        observed=TABLE["time"],
    )


@shape(expected_reward="a")
def custom_density():
    mu = by_design()[data("shown")]
    pm.CustomDist("y", mu, logp=lambda y, m: -abs(y - m) - np.log(2), observed=TABLE["y"])


@shape("x")
def missing_values():
    shown, x = data("shown", "x")
    seen = TABLE["y"].mask(TABLE["z"] > 7).to_numpy()
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", by_design()[shown] + x, pm.HalfNormal("s"), observed=seen, dims="obs")


@shape(expected_reward={"age": 1, "income": -0.5})
def two_correlated_outcomes():
    mu = pm.Normal("mu", dims=("design", "feature"))[data("shown")]
    pm.MvNormal(
        "both", mu, [[1, 0.3], [0.3, 2]], observed=TABLE[["y", "x"]], dims=("obs", "feature")
    )


@shape(expected_reward="count")
def one_outcome_from_another():
    shown, bought = data("shown"), pm.Data("bought_data", TABLE["bought"])
    pm.Bernoulli("bought", pm.Beta("p", 1, 1, dims="design")[shown], observed=bought)
    pm.Poisson(
        "count", pm.math.exp(by_design()[shown] + pm.Normal("b") * bought), observed=TABLE["count"]
    )


@shape("z")
def gaussian_process():
    shown, z = data("shown", "z")
    gp = pm.gp.HSGP([6], c=1.5, cov_func=pm.gp.cov.ExpQuad(1, pm.Gamma("ls", 4, 2)))
    pm.Normal("y", by_design()[shown] + gp.prior("f", z[:, None]), observed=TABLE["y"])


@shape()
def monotonic_with_side_evidence():
    shown, sigma = data("shown"), pm.HalfNormal("sigma", TABLE["y"].std())
    steps = pm.Dirichlet("steps", np.ones(3), dims="design")
    top = pm.Normal("top")
    pm.Normal("calibration", 0, sigma, observed=[0.3, -1.2, 0.8])
    pm.Potential("penalty", -(top**2))
    mu = pm.Deterministic("mu", top * steps.cumsum()[shown], dims="obs")
    y = pm.Normal("y", mu, sigma, observed=TABLE["y"], dims="obs")
    pm.Deterministic("residual", y - mu, dims="obs")
    pm.Deterministic("overall", mu.mean())
    pm.Normal("predicted", mu, sigma, dims="obs")


@shape("new")
def missing_lifetimes():
    shown, new = data("shown", "new")
    seen = TABLE["time"].mask(TABLE["z"] > 7)
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Weibull("time", 2, pm.math.exp(by_design()[shown] + new), observed=seen)


@shape("visits", expected_reward="revenue")
def a_row_for_each_arm():
    shown = pm.Data("shown", [2, 0, 1], dims="design")
    price, p = pm.Data("price", [1.0, 2, 3], dims="design"), pm.Beta("p", 1, 1, dims="design")
    pm.Deterministic("revenue", price * p, dims="design")
    pm.Binomial("clicks", pm.Data("visits", [30, 40, 20]), p[shown], observed=[3, 9, 4])


GRADES = {"expected_reward": {"poor": 0, "fair": 1, "good": 3}}
BAMBI = {
    "logistic": ("bought ~ design * new + scale(z) + (design | region)", "bernoulli", {}),
    "text response": ("answer['yes'] ~ design + x", "bernoulli", {}),
    "one level": ("rating['good'] ~ 0 + design:region", "bernoulli", {"link": "probit"}),
    "trials": ("p(clicks, visits) ~ design + C(year)", "binomial", {"link": "cloglog"}),
    "beta binomial": ("p(clicks, visits) ~ S(design) + (1 | year)", "beta_binomial", {}),
    "inflated trials": ("p(clicks, visits) ~ design", "zero_inflated_binomial", {}),
    "offset": ("count ~ design + offset(np.log(days))", "negativebinomial", {}),
    "fixed offset": ("count ~ design + offset(2)", "poisson", {}),
    "splines": ("y ~ design * bs(z, df=5) + poly(x, 3)", "gaussian", {}),
    "arithmetic": ("y ~ design:I(x ** 2) + log(z) + center(z):(x) + I(x > 0)", "laplace", {}),
    "raw": ("y ~ design + poly(x, 2, raw=True) + I((region == 'north') * z)", "gaussian", {}),
    "slopes": ("y ~ x + (x | design) + (1 | region:design) + (0 + poly(z, 2) | new)", "t", {}),
    "distributional": (("y ~ design + x", "sigma ~ design + (1 | region)"), "gaussian", {}),
    "gamma": ("time ~ design + x", "gamma", {"link": "log"}),
    "inverse": ("time ~ design", "gamma", {}),
    "wald": ("time ~ design", "wald", {"link": "log"}),
    "beta": (("share ~ design", "kappa ~ x"), "beta", {}),
    "hurdle": (("spend ~ design + x", "psi ~ design"), "hurdle_lognormal", {}),
    "hurdle counts": ("count ~ design + x", "hurdle_poisson", {}),
    "categorical": ("rating ~ design + x + (x | region)", "categorical", {}),
    "cumulative": ("rating ~ 0 + design + x", "cumulative", {}),
    "sratio": ("rating ~ 0 + design + x", "sratio", {}),
    "censored": ("censored(time, status) ~ design + x", "weibull", {"link": "log"}),
    "truncated": ("truncated(time, lb=0, ub=days + 1) ~ design", "gaussian", {}),
    "logged response": ("log(time) ~ design + new", "gaussian", {"center_predictors": False}),
    "multinomial": ("counts(clicks, count, bought) ~ design + x", "multinomial", {}),
}


def formula_model(formula, table=TABLE, family="gaussian", **options):
    bmb = pytest.importorskip("bambi")
    formula = bmb.Formula(*formula) if isinstance(formula, tuple) else formula
    # Bambi makes text categorical itself, in a way that pandas warns of.
    text = [name for name, column in table.items() if column.dtype == "str"]
    return bmb.Model(formula, table.astype(dict.fromkeys(text, "category")), family, **options)


def bambi_model(name, table=TABLE):
    formula, family, options = BAMBI[name]
    return formula_model(formula, table, family, **options)


def bambi_settings(name):
    if name == "multinomial":
        return {"arm": "design", "expected_reward": {"clicks": 1, "count": 0, "bought": 5}}
    return {"arm": "design"} | (
        GRADES if BAMBI[name][1] in ("categorical", "cumulative", "sratio") else {}
    )
