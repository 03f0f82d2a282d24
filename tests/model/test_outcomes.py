"""Rounds with several outcomes, as the problem reads, checks, scores and draws them."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import ARM, assert_mean, build
from scipy import stats

import bayesbandit as bb
from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.density.joint import joint_density_of
from bayesbandit.inference.density.verification import density_of
from bayesbandit.model.export import observed_model
from bayesbandit.model.problem import read_model
from bayesbandit.model.reading.identity import same_model
from bayesbandit.schema.contexts import NO_CONTEXT
from bayesbandit.schema.rows import Rows

nan = np.nan
VECTOR = {"dims": ("arm", "k")}
COVARIANCE = np.array([[1.0, 0.6, 0.0], [0.6, 2.0, 0.3], [0.0, 0.3, 1.0]])


def worth(value):
    pm.Deterministic("expected_reward", value, **ARM)


def funnel():
    v, c = pm.Beta("v", 2, 2, **ARM), pm.Beta("c", 2, 2, **ARM)
    mu = pm.Normal("mu", **ARM)
    visit = pm.Bernoulli("visit", v, **ARM)
    bought = pm.Bernoulli("bought", pm.Deterministic("chance", visit * c, **ARM), **ARM)
    pm.HurdleLogNormal("spend", psi=bought, mu=mu, sigma=0.5, default_transform=None, **ARM)
    worth(v * c * pt.exp(mu + 0.125))


def funnel_logps(at, arm, y, x):
    spend = stats.lognorm.logpdf(y[0], 0.5, scale=np.exp(at["mu"][arm])) if y[0] else 0.0
    return [
        spend,
        stats.bernoulli.logpmf(y[1], at["v"][arm]),
        stats.bernoulli.logpmf(y[2], y[1] * at["c"][arm]),
    ]


def late():
    watched = pm.Data("x", 1.0)
    p, rate = pm.Beta("p", 2, 2, **ARM), pm.Gamma("rate", 4, 4)
    pm.Bernoulli("converted", -p * pt.expm1(-rate * watched), **ARM)
    pm.Truncated("delay", pm.Exponential.dist(rate), upper=watched, **ARM)
    worth(p)


def late_logps(at, arm, y, x):
    delay = stats.expon(scale=1 / at["rate"])
    converted = stats.bernoulli.logpmf(y[0], at["p"][arm] * delay.cdf(x[0]))
    return [converted, delay.logpdf(y[1]) - delay.logcdf(x[0])]


def votes():
    rate, p = pm.Gamma("rate", 6, 2, **ARM), pm.Dirichlet("p", np.ones(3), **VECTOR)
    pm.Multinomial("votes", pm.Poisson("voters", rate, **ARM), p, **VECTOR)
    worth(rate * p[:, 0])


def votes_logps(at, arm, y, x):
    split = stats.multinomial.logpmf(y[1:].astype(int), int(y[0]), at["p"][arm]) if y[1] >= 0 else 0
    return [stats.poisson.logpmf(y[0], at["rate"][arm]), split]


def correlated():
    mu = pm.Normal("mu", **VECTOR)
    pm.MvNormal("reward", mu, COVARIANCE, **VECTOR)
    worth(mu.sum(axis=1))


def panel():
    mu = pm.Normal("mu", **VECTOR)
    pm.Normal("reward", mu, 2.0, **VECTOR)
    worth(mu.sum(axis=1))


def looked_up():
    p, mu = pm.Beta("p", 2, 2, **ARM), pm.Normal("mu", **VECTOR)
    stage = pm.Binomial("stage", 2, p, **ARM)
    pm.Normal("score", mu[np.arange(2), stage], 1.0, **ARM)
    worth(p)


def degenerate():
    """Where ``total`` is missing, its features may be infinite."""
    x, mu, w = pm.Data("x", 1.0), pm.Normal("mu", **ARM), pm.Normal("w", **VECTOR)
    count = pm.Poisson("count", pt.exp(mu), **ARM)
    pm.Normal("total", pt.tanh(w @ pt.log(x * [1, 2, 3]) + mu * pt.log(count)), **ARM)
    worth(mu)


# A model, its outcomes, SciPy's terms, and rows of (arm, outcomes, context).
CASES = {
    "funnel": (
        *(funnel, ["spend", "visit", "bought"], funnel_logps),
        [(0, [0, 0, 0], []), (1, [3.5, 1, 1], []), (1, [nan, 1, 1], []), (0, [nan, 1, nan], [])],
    ),
    "late": (
        *(late, ["converted", "delay"], late_logps),
        [(0, [1, 0.5], [2]), (1, [0, nan], [3]), (1, [0, nan], [0]), (0, [1, nan], [0.2])],
    ),
    "votes": (
        *(votes, ["voters", "votes"], votes_logps),
        [(0, [4, 1, 0, 3], []), (1, [2, nan, nan, nan], []), (1, [1, 0, 1, 0], [])],
    ),
    "correlated": (
        *(correlated, ["reward"]),
        lambda at, arm, y, x: [stats.multivariate_normal.logpdf(y, at["mu"][arm], COVARIANCE)],
        [(0, [1, 2, -1], []), (1, [0.5, 0, 3], [])],
    ),
    "panel": (
        *(panel, ["reward"]),
        lambda at, arm, y, x: stats.norm.logpdf(y, at["mu"][arm], 2),
        [(0, [1, nan, -1], []), (1, [0.5, 0, 3], [])],
    ),
    "degenerate": (
        *(degenerate, ["count", "total"]),
        lambda at, arm, y, x: [
            stats.poisson.logpmf(y[0], np.exp(at["mu"][arm])),
            stats.norm.logpdf(
                y[1], np.tanh(at["w"][arm] @ np.log(x * [1, 2, 3]) + at["mu"][arm] * np.log(y[0]))
            ),
        ],
        [(0, [2, 0.3], [1]), (1, [0, nan], [1]), (1, [1, nan], [0])],
    ),
    "looked_up": (
        *(looked_up, ["stage", "score"]),
        lambda at, arm, y, x: [
            stats.binom.logpmf(y[0], 2, at["p"][arm]),
            stats.norm.logpdf(y[1], at["mu"][arm, int(y[0])]),
        ],
        [(0, [2, 0.3], []), (1, [0, -1], []), (1, [1, nan], [])],
    ),
}


@cache
def problem_of(name):
    body, outcomes, *_ = CASES[name]
    model = build(body, 2, k=["a", "b", "c"])
    return read_model(model, ["x"] if "x" in model else None, outcomes=outcomes)


def rows_of(table):
    arms, outcomes, contexts = zip(*sorted(table, key=lambda row: row[0]), strict=True)
    return Rows(
        np.array(arms), np.array(outcomes, float), np.array(contexts, float), np.ones(len(arms))
    )


@np.errstate(all="ignore")
def scipy_logps(name, point, rows):
    at, logps = problem_of(name).layout.named(point), CASES[name][2]
    return [np.nansum(logps(at, *row)) for row in zip(*rows.columns[:3], strict=True)]


@pytest.mark.parametrize("name", CASES)
def test_rows_score_as_in_scipy_and_what_is_missing_adds_nothing(name):
    problem, rows = problem_of(name), rows_of(CASES[name][3])
    problem.outcomes.check(rows)
    points = problem.prior.draw_parameters(np.random.default_rng(0), 3)
    expected = [scipy_logps(name, point, rows) for point in points]
    np.testing.assert_allclose(problem.likelihood.pointwise(points, rows), expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_particles_have_the_same_likelihood_and_its_slope(name):
    problem, rows = problem_of(name), rows_of(CASES[name][3])
    density = density_of(problem)
    blocks = density.draw_reference(3, np.random.default_rng(0))
    total = 0
    for block, particles in enumerate(blocks):
        target = Target(density, block, rows[np.isin(rows.arm, density.blocks[block])])
        total += target.log_likelihood(particles)
        steps = 1e-6 * np.eye(len(particles))[..., None]
        slopes = [target.terms(particles + s) - target.terms(particles - s) for s in steps]
        np.testing.assert_allclose(target.gradient(particles), np.sum(slopes, 1) / 2e-6, atol=1e-5)
    expected = [sum(scipy_logps(name, point, rows)) for point in density.parameters(blocks)]
    np.testing.assert_allclose(total, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["funnel", "late"])
def test_chains_have_the_same_likelihood_and_its_slope(name):
    problem, rows = problem_of(name), rows_of(CASES[name][3])
    joint, density = joint_density_of(problem), density_of(problem)
    [point] = free = problem.prior.draw_free(np.random.default_rng(0), 1)

    def likelihood(x):
        (after, slope), (before, old) = (
            joint(x, np.zeros_like(x), joint.features(part)) for part in (rows, rows[:0])
        )
        return after - before, slope - old

    [parameters] = density.parameters(density.to_blocks(free))
    assert likelihood(point)[0] == pytest.approx(sum(scipy_logps(name, parameters, rows)))
    steps = 1e-6 * np.eye(len(point))
    slopes = [(likelihood(point + s)[0] - likelihood(point - s)[0]) / 2e-6 for s in steps]
    np.testing.assert_allclose(likelihood(point)[1], slopes, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("weight", [1.0, 0.5])
def test_the_exported_model_has_the_same_likelihood(name, weight):
    problem, rows = problem_of(name), rows_of(CASES[name][3])
    model = observed_model(problem, rows.with_weight(rows.weight * weight))
    start = model.initial_point()
    terms = model.logp([model[outcome] for outcome in problem.outcomes.names])
    outputs = [terms, *model.replace_rvs_by_values([model[v] for v in problem.layout.shapes])]
    options = {"inputs": model.value_vars, "on_unused_input": "ignore", "mode": "FAST_COMPILE"}
    with np.errstate(all="ignore"):
        logp, *parts = model.compile_fn(outputs, **options)(start)
    point = problem.layout.join(parts, ())
    assert logp == pytest.approx(weight * sum(scipy_logps(name, point, rows)))


def test_outcomes_are_drawn_jointly():
    problem, rng = problem_of("funnel"), np.random.default_rng(0)
    point = np.array([[0.5, 0.8, 0.4, 0.1, 0.0, 1.0]])
    draws = problem.likelihood.draw(rng, point, NO_CONTEXT, 20_000)
    spend, visit, bought = draws.transpose(2, 0, 1)
    assert np.all(bought <= visit)
    np.testing.assert_array_equal(spend > 0, bought)
    assert_mean(visit, [0.5, 0.8])
    assert_mean(spend, [0.2, 0.08] * np.exp([0.125, 1.125]))

    rows = rows_of([(1, [0, 1, 0], []), (1, [9, 1, 1], [])] * 10)
    again = problem.likelihood.redraw("spend", rng, point[0], rows)
    np.testing.assert_array_equal(again > 0, rows.outcomes[:, 2])


@pytest.mark.parametrize("name", [name for name in CASES if name != "degenerate"])
def test_what_is_drawn_passes_the_checks(name):
    problem, rng = problem_of(name), np.random.default_rng(0)
    contexts = np.full((50, problem.contexts.layout.size), 2.0)
    draws = problem.likelihood.draw(rng, problem.prior.draw_parameters(rng, 50), contexts, 50)
    rows = Rows(np.ones(50, int), draws[:, 1], contexts, np.ones(50))
    problem.outcomes.check(rows)
    assert not np.isnan(draws).any()


@pytest.mark.parametrize(
    ("name", "given", "flat"),
    [
        ("funnel", {"visit": True, "bought": None}, [nan, 1, nan]),
        ("funnel", pd.Series({"bought": 1, "visit": 1, "spend": 2.5}), [2.5, 1, 1]),
        ("votes", {"voters": 3, "votes": {"c": 2, "a": 1, "b": 0}}, [3, 1, 0, 2]),
        ("votes", {"voters": 3, "votes": nan}, [3, nan, nan, nan]),
        ("correlated", [1, 2, 3], [1, 2, 3]),
        ("correlated", pd.Series([1, 2, 3], ["c", "b", "a"]), [3, 2, 1]),
        ("panel", {"b": 4}, [nan, 4, nan]),
        ("panel", {"reward": [None, 4, pd.NA]}, [nan, 4, nan]),
    ],
)
def test_one_round_is_flattened_by_name(name, given, flat):
    np.testing.assert_array_equal(problem_of(name).outcomes.one(0, given, NO_CONTEXT), flat)


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("funnel", 1, "give a dict like"),
        ("funnel", {}, "no outcome"),
        ("funnel", {"visit": nan}, "no outcome"),
        ("funnel", {"visits": 1}, "Unknown outcome 'visits'. They are 'spend', 'visit', 'bought'"),
        ("funnel", {"visit": "yes"}, "visit must be a number"),
        ("funnel", {"visit": 0.5}, "visit 0.5 is impossible for arm 'A'.*0 or 1"),
        ("funnel", {"bought": 1}, "'bought' depends on 'visit', which is missing"),
        ("funnel", {"visit": 0, "bought": 1}, "bought 1 is impossible .* when visit is 0"),
        ("funnel", {"visit": 1, "bought": 0, "spend": 3}, "spend 3 .* when bought is 0"),
        ("funnel", {"visit": 1, "bought": 1, "spend": 0}, "spend 0 .* when bought is 1"),
        ("late", {"converted": 1, "delay": 3}, "delay 3 is impossible .* from 0 to 2"),
        ("votes", {"voters": 3, "votes": [1, 1, 0]}, "must add up to n"),
        ("votes", {"voters": 3, "votes": [4, 0, -1]}, "from 0 to 3"),
        ("votes", {"voters": 3, "votes": [1, 2]}, r"shape \(3,\), not \(2,\)"),
        ("correlated", [1, nan, 3], "Part of 'reward' is missing"),
        ("correlated", {"a": 1, "z": 2}, "is labelled 'a', 'z'"),
        ("correlated", ["1", "2", "3"], "must be a number"),
        ("panel", [1, np.inf, 3], "finite number"),
    ],
)
def test_a_bad_round_is_refused_with_its_cause(name, given, cause):
    problem = problem_of(name)
    with pytest.raises(bb.DataError, match=cause):
        problem.outcomes.one(0, given, np.full((1, problem.contexts.layout.size), 2.0))


@pytest.mark.parametrize("bad", [[nan] * 3, [nan, 2, 0], [nan, 0, 1], [1, 1, nan], [-1, 1, 1]])
def test_a_table_names_the_bad_row(bad):
    rows = rows_of([(0, [nan, 1, nan], []), (0, [2, 1, 1], []), (1, bad, []), (1, [0, 0, 0], [])])
    with pytest.raises(bb.DataError, match=r"^Row 2"):
        problem_of("funnel").outcomes.check(rows)


@pytest.mark.parametrize(("name", "column"), [("funnel", 0), ("votes", 1), ("panel", None)])
def test_the_outcome_whose_mean_is_the_value_is_found(name, column):
    assert problem_of(name).valued_outcome == column


def test_a_negated_mean_is_seen_through_under_a_context():
    def body():
        mean = pm.Normal("w", **ARM) * pm.Data("x", 1.0)
        pm.Normal("reward", mean, **ARM)
        worth(-mean)

    np.testing.assert_array_equal(read_model(build(body), ["x"]).value_map, [[-1] * 3, [0] * 3])


def test_a_value_that_renames_a_deterministic_can_be_exported():
    def body():
        mean = pm.Deterministic("mean", 2 * pm.Normal("w", **ARM), **ARM)
        pm.Normal("reward", mean, **ARM)
        worth(mean)

    model = observed_model(read_model(build(body)), rows_of([(0, [1.0], [])]))
    assert {v.name for v in model.deterministics} == {"mean", "expected_reward"}


def test_shares_must_add_up_to_one():
    def body():
        concentration = pm.Gamma("a", 3, 1, **VECTOR)
        pm.Dirichlet("reward", concentration, **VECTOR)
        worth(concentration[:, 0])

    outcomes = read_model(build(body, k=range(3))).outcomes
    outcomes.one(0, [0.33, 0.33, 0.33], NO_CONTEXT)
    with pytest.raises(bb.DataError, match=r"add up to 1\.5"):
        outcomes.one(0, [0.5, 0.5, 0.5], NO_CONTEXT)


def pair(second, value=lambda p, first: p):
    def body():
        p = pm.Beta("p", 1, 1, **ARM)
        first = pm.Bernoulli("first", p, **ARM)
        pm.Normal("second", second(first), **ARM)
        if value:
            worth(value(p, first))

    return build(body)


@pytest.mark.parametrize(
    ("model", "outcomes", "cause"),
    [
        (lambda: pair(lambda y: y, None), ["first", "second"], "expected_reward"),
        (lambda: pair(lambda y: y.sum()), ["first", "second"], "'first' of other arms"),
        (lambda: pair(lambda y: y[::-1]), ["first", "second"], "'first' of other arms"),
        (lambda: pair(lambda y: y, lambda p, y: p * y), ["first", "second"], "cannot depend on"),
        (lambda: pair(lambda y: y), ["first"], "'second' cannot depend on 'first'"),
        (lambda: pair(lambda y: 0), ["first"], r"outcomes=\['first', 'second'\]"),
        (lambda: pair(lambda y: y), ["first", "third"], "a random variable named 'third'"),
        (lambda: pair(lambda y: y), [], "outcomes is empty"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(model, outcomes, cause):
    with pytest.raises(bb.ModelError, match=cause):
        read_model(model(), outcomes=outcomes)


def test_identity_and_pickling_cover_every_outcome():
    one, same, other = (
        read_model(pair(lambda y, k=k: k * y), outcomes=["first", "second"]) for k in (2, 2, 3)
    )
    assert same_model(one, same)
    assert not same_model(one, other)
    assert same_model(one, pickle.loads(pickle.dumps(one)))
