"""A fault in what we derive from a model is caught, and a sound model passes."""

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from helpers import ARM, build, simulate
from pytensor.graph import Apply, Op
from pytensor.link.c.basic import CLinker

import bayesbandit as bb
from bayesbandit.graph import axes, nodes, numpy_ops, program
from bayesbandit.inference.conjugate.recognition import feeds, linear_gaussian, matching
from bayesbandit.inference.conjugate.recognition.matching import conjugacy
from bayesbandit.inference.density import coordinates, joint
from bayesbandit.inference.density.joint import joint_density_of
from bayesbandit.inference.density.verification import density_of, stacked_likelihood
from bayesbandit.model.distributions import families, means
from bayesbandit.model.problem import read_model
from bayesbandit.model.sharing import split_shared
from bayesbandit.priors import hierarchy


@pytest.fixture
def plant(monkeypatch):
    """Replaces a function by ``fault(original, *arguments)``, with no plan cached either side."""
    monkeypatch.setattr(program, "_plans", {})

    def replace(owner, name, fault):
        is_table = isinstance(owner, dict)
        original = owner[name] if is_table else getattr(owner, name)
        setter = monkeypatch.setitem if is_table else monkeypatch.setattr
        setter(owner, name, lambda *a, **k: fault(original, *a, **k))

    return replace


def normal():
    return pm.Normal("w", **ARM)


def in_the_value():
    gaussian = pm.Normal("reward", w := normal(), **ARM)
    pm.Deterministic("expected_reward", pt.softplus(w), **ARM)
    return gaussian


def in_the_likelihood():
    pm.Normal("reward", normal(), pt.softplus(pm.Normal("s", **ARM)), **ARM)


def in_the_prior():
    pm.Normal("reward", w := normal(), **ARM)
    pm.Potential("tilt", pt.softplus(w[0]))


def away_from_the_placeholder():
    w = normal()
    pm.Laplace("reward", w, 1 + pt.softplus(w * pm.Data("x", 0.0)), **ARM)


@pytest.mark.parametrize(
    ("body", "part"),
    [
        (in_the_value, "what an arm is worth"),
        (in_the_likelihood, "the likelihood"),
        (in_the_prior, "the prior"),
        (away_from_the_placeholder, "the likelihood"),
    ],
)
def test_a_wrong_operation_is_refused(plant, body, part):
    plant(numpy_ops._SCALAR_FUNCTIONS, ps.Softplus, lambda f, x: f(1.001 * x))
    model = build(body)
    with pytest.raises(bb.ModelError, match=f"cannot follow {part}"):
        bb.Bandit(model, context=["x"] if "x" in model.named_vars else None)


def centred_hierarchy():
    w = pm.Normal("w", pm.Normal("top"), pm.HalfNormal("spread"), **ARM)
    pm.Bernoulli("reward", logit_p=w, **ARM)


def test_a_wrong_stacked_likelihood_is_refused(plant):
    density = density_of(read_model(build(centred_hierarchy)))
    plant(numpy_ops._SCALAR_FUNCTIONS, ps.Softplus, lambda f, x: f(1.001 * x))
    with pytest.raises(bb.ModelError, match="cannot follow the likelihood"):
        stacked_likelihood(density)


def with_wrong_inverse(original, *inputs):
    change = original(*inputs)
    return change._replace(standard=1.001 * change.standard)


@pytest.mark.parametrize(
    "program",
    [
        lambda problem: density_of(problem).standardised,
        pytest.param(joint_density_of, marks=pytest.mark.slow),
    ],
    ids=["particles", "chains"],
)
def test_a_wrong_non_centred_form_is_dropped(plant, program):
    assert program(read_model(build(centred_hierarchy)))
    plant(coordinates, "_shift_and_scale", with_wrong_inverse)
    assert program(read_model(build(centred_hierarchy))) is None


@pytest.mark.slow
def test_a_wrong_prior_of_the_chains_is_dropped(plant):
    plant(joint, "stabilised", lambda f, inputs, terms: f(inputs, [1.001 * terms[0], terms[1]]))
    assert joint_density_of(read_model(build(centred_hierarchy))) is None


def test_a_change_of_variable_adds_its_log_jacobian():
    def body():
        scale, start = pm.HalfNormal("scale"), pm.Normal.dist()
        root, *_ = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        mean = pm.MvNormal("v", np.zeros(3), chol=root) + pm.ZeroSumNormal("z", scale, **ARM)
        mean += pm.GaussianRandomWalk("walk", sigma=scale, init_dist=start, **ARM)
        pm.Normal("reward", pm.Normal("w", mean, scale, **ARM), **ARM)

    problem = read_model(build(body))
    form = coordinates.StandardisedPrior(problem.graph, problem.prior)
    steps = 1e-6 * np.eye(form.layout.size)
    assert len(form.changed) == 5
    for point, log_jacobian in zip(*form.probed(), strict=True):
        slopes = (form.centre(point + steps) - form.centre(point - steps)) / 2e-6
        assert np.linalg.slogdet(slopes)[1] == pytest.approx(log_jacobian, abs=1e-4)


@pytest.mark.parametrize("part", ["_total", "log_likelihood"])
def test_a_wrong_density_of_many_experiments_is_refused(plant, part):
    problem = read_model(build(centred_hierarchy))
    sharing = split_shared(problem, ["top", "spread"])
    assert hierarchy.Hierarchy(problem, sharing, problem.prior)
    plant(hierarchy, part, lambda f, *inputs: 1.001 * f(*inputs))
    with pytest.raises(bb.ModelError, match="cannot follow the posterior"):
        hierarchy.Hierarchy(problem, sharing, problem.prior)


def test_rows_are_not_judged_by_a_wrong_likelihood(plant):
    def body():
        visit = pm.Bernoulli("visit", p := pm.Beta("p", 2, 2, **ARM), **ARM)
        pm.Bernoulli("buy", visit * p, **ARM)
        pm.Deterministic("expected_reward", p, **ARM)

    problem = read_model(build(body), outcomes=["visit", "buy"])
    plant(type(problem.graph), "row_logp", lambda f, *inputs: 1.001 * f(*inputs))
    with pytest.raises(bb.ModelError, match="cannot follow the likelihood"):
        problem.outcomes.check(problem.graph.probes.rows(0))


def test_a_wrong_deterministic_is_refused(plant):
    plant(numpy_ops._SCALAR_FUNCTIONS, ps.Softplus, lambda f, x: f(1.001 * x))
    model = build(
        lambda: (pm.Normal("reward", w := normal(), **ARM), pm.Deterministic("d", pt.softplus(w)))
    )
    with pytest.raises(bb.ModelError, match="cannot follow 'd'"):
        bb.Bandit(model).posterior()


def test_a_wrong_arm_is_refused(plant):
    plant(axes.Picker, "_take", lambda f, self, v, axis: f(self, pt.flip(v, axis) * 1, axis))
    with pytest.raises(bb.ModelError, match="cannot follow"):
        bb.Bandit(build(lambda: pm.Laplace("reward", normal(), [1, 2, 3], **ARM)))


def test_draws_outside_the_support_are_refused(plant):
    def body():
        pm.Censored("reward", pm.Normal.dist(w := normal()), lower=0, upper=None, **ARM)
        pm.Deterministic("expected_reward", w, **ARM)

    plant(numpy_ops._SCALAR_FUNCTIONS, ps.Clip, lambda f, *inputs: np.clip(*inputs))
    with pytest.raises(bb.ModelError, match="cannot follow the draws"):
        simulate(bb.models.gaussian(["A", "B", "C"]), build(body), horizon=5, replications=2)


def test_a_wrong_support_is_refused(plant):
    plant(families, "_ends", lambda f, rv: (0.0, np.inf))
    with pytest.raises(bb.ModelError, match="cannot follow the support"):
        bb.Bandit(build(lambda: pm.Normal("reward", normal(), **ARM)))


@pytest.mark.parametrize(
    ("rule", "base"), [("summed_mean", pm.Poisson), ("integrated_mean", pm.Exponential)]
)
def test_a_wrong_mean_asks_for_the_value(plant, rule, base):
    def body(with_value):
        rate = pm.Gamma("rate", 20, 10, **ARM)
        pm.Truncated("reward", base.dist(rate), lower=1, upper=6, **ARM)
        if with_value:
            pm.Deterministic("expected_reward", rate, **ARM)

    plant(means, rule, lambda f, *inputs: f(*inputs) * np.array([1, 1.05, 1]))
    with pytest.raises(bb.ModelError, match="expected_reward"):
        bb.Bandit(build(lambda: body(False)))
    assert bb.Bandit(build(lambda: body(True))).choose() in "ABC"


def contextual(prior, likelihood):
    return lambda: likelihood(prior(), pm.Data("x", 1.0))


CONJUGATE = {
    "Beta": contextual(
        lambda: pm.Beta("p", 2, 3, **ARM),
        lambda p, x: pm.NegativeBinomial("reward", n=1 + x**2, p=p, **ARM),
    ),
    "Gamma": contextual(
        lambda: pm.Gamma("rate", 2, 3, **ARM),
        lambda rate, x: pm.Poisson("reward", rate * pt.exp(x), **ARM),
    ),
    "Normal-inverse-gamma": contextual(
        lambda: pt.sqrt(pm.InverseGamma("variance", 3, 2, **ARM)),
        lambda sd, x: pm.Normal("reward", pm.Normal("w", 0, sd, **ARM), sd * pt.exp(x), **ARM),
    ),
    "Gaussian": contextual(normal, lambda w, x: pm.Normal("reward", w * x, **ARM)),
}


@pytest.mark.parametrize("part", ["likelihood", "prior"])
@pytest.mark.parametrize("family", CONJUGATE)
def test_a_wrong_exact_form_is_declined(plant, family, part):
    assert conjugacy(read_model(build(CONJUGATE[family]), ["x"])).direct.family == family
    if part == "likelihood":
        plant(feeds.Known, "unchecked", lambda f, *inputs: 1.001 * f(*inputs))
    else:
        plant(matching, "fixed_parameters", lambda f, *inputs: [1.001 * p for p in f(*inputs)])
        plant(linear_gaussian, "_root", lambda f, *inputs: 1.001 * f(*inputs))
    assert "where PyMC has" in conjugacy(read_model(build(CONJUGATE[family]), ["x"]))


def test_a_graph_that_is_wrongly_taken_for_affine_is_declined(plant):
    plant(linear_gaussian, "is_affine", lambda *inputs: True)
    bandit = bb.Bandit(build(lambda: pm.Normal("reward", pt.sin(normal()), **ARM)))
    assert bandit.inference == "quadrature"


def test_a_product_over_an_axis_is_not_affine():
    model = build(lambda: pm.Normal("reward", pm.Normal("w", shape=(3, 2)).prod(axis=1), **ARM))
    assert "not affine" in conjugacy(read_model(model))


@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_a_wrong_gradient_is_dropped(monkeypatch, plant, factor):
    monkeypatch.setitem(numpy_ops._SCALAR_FUNCTIONS, ps.Cos, lambda x: factor * np.cos(x))
    model = build(lambda: pm.Normal("reward", pt.sin(normal()), 0.1, **ARM))
    assert (density_of(read_model(model)).gradient is None) == (factor != 1)


class Scale(Op):
    """It wrongly calls itself equal to any other."""

    __props__ = ()

    def __init__(self, factor):
        self.factor = factor

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = self.factor * inputs[0]


def test_models_with_operations_of_their_own_share_no_plan():
    for factor in (2.0, 3.0):
        problem = read_model(build(lambda f=factor: pm.Normal("reward", Scale(f)(normal()), **ARM)))
        assert np.all(problem.values(np.ones((1, 1, 3)), np.empty((1, 0))) == factor)


def test_a_point_mass_that_cannot_be_scored_is_refused():
    def mixed(place, size=None):
        parts = [pm.DiracDelta.dist(place), pm.Normal.dist(1)]
        return pm.Mixture.dist([0.5, 0.5], parts, size=size)

    def moving():
        pm.modelcontext(None).register_rv(mixed(normal()), "reward", default_transform=None, **ARM)

    def hidden():
        pm.CustomDist("reward", w := normal(), dist=lambda w, size: w + mixed(0.0, size), **ARM)
        pm.Deterministic("expected_reward", w, **ARM)

    for body in (moving, hidden):
        with pytest.raises(bb.ModelError, match="mixes in a point mass"):
            bb.Bandit(build(body))


def test_a_world_whose_counts_overflow_is_refused():
    world = build(lambda: pm.Poisson("reward", pt.exp(pm.Normal("w", 80, **ARM)), **ARM))
    with pytest.raises(bb.ModelError, match="too large"):
        simulate(bb.models.gaussian(["A", "B", "C"]), world, horizon=5, replications=2)


def test_a_context_that_pymc_cannot_take_is_not_tried():
    def body():
        bonus = pt.zeros(2)[pm.Data("x", 0).astype("int64")].set(1.0)
        pm.Laplace("reward", normal() + bonus[0], 1, **ARM)

    assert bb.Bandit(build(body), context=["x"]).choose({"x": 1}) in "ABC"


def vague(name="w", **options):
    return pm.Normal(name, 0, 1000, **options | ARM)


def smooth_process():
    x = np.linspace(0, 1, 3)[:, None]
    covariance = pm.gp.cov.ExpQuad(1, ls=pm.LogNormal("length", 5, 1))
    return pm.gp.Latent(cov_func=covariance).prior(
        "f", x, reparameterize=False, jitter=1e-12, **ARM
    )


def with_side_data():
    pm.Bernoulli("earlier", logit_p=(w := pm.Normal("w", 0, 30, **ARM)), observed=[0, 1, 0])
    pm.Bernoulli("reward", logit_p=w, **ARM)


# PyMC's graphs overflow, underflow or cancel at many draws of these.
EXTREME = {
    "logit": lambda: pm.Bernoulli("reward", logit_p=vague(), **ARM),
    "log": lambda: pm.NegativeBinomial(
        "reward", mu=pt.exp(vague() / 30), alpha=pm.HalfCauchy("a", 50), **ARM
    ),
    "side data": with_side_data,
    "Gamma": lambda: pm.Poisson("reward", pm.Gamma("w", 0.001, 0.001, **ARM), **ARM),
    "Beta": lambda: pm.Binomial("reward", 10**6, pm.Beta("w", 0.01, 0.01, **ARM), **ARM),
    "whole numbers": lambda: pm.Binomial("reward", 100, pm.Beta("w", 3000, 7000, **ARM), **ARM),
    "hurdle": lambda: pm.HurdlePoisson("reward", 0.5, pm.Gamma("w", 0.05, 0.01, **ARM), **ARM),
    "skewed hurdle": lambda: pm.HurdleLogNormal(
        "reward", 0.01, vague() / 100, pm.HalfCauchy("s", 5), default_transform=None, **ARM
    ),
    "far tail": lambda: pm.Truncated("reward", pm.LogNormal.dist(vague() / 100, 1), 5, 6, **ARM),
    "far Normal tail": lambda: pm.TruncatedNormal("reward", vague() / 10, 1, lower=0, **ARM),
    "sometimes invalid": lambda: pm.Poisson("reward", pm.Normal("w", 1, 2, **ARM), **ARM),
    "nearly singular": lambda: pm.Bernoulli("reward", logit_p=smooth_process(), **ARM),
    "overflowing": lambda: pm.Normal(
        "reward", pm.Normal("w", 0, pm.InverseGamma("s", 0.001, 0.001), **ARM), **ARM
    ),
    "cancelling": lambda: pm.Normal("reward", (vague() + 1e12) - 1e12, 1e-3, **ARM),
}


@pytest.mark.parametrize(
    "name",
    [
        n if n in ("logit", "side data") else pytest.param(n, marks=pytest.mark.slow)
        for n in EXTREME
    ],
)
def test_rounding_is_not_taken_for_a_fault(monkeypatch, name):
    seeded = np.random.default_rng
    for seed in range(4):
        monkeypatch.setattr(
            np.random, "default_rng", lambda given=0, s=seed: seeded(s if given == 0 else given)
        )
        problem = read_model(build(EXTREME[name]))
        assert density_of(problem).block_size
        assert "where PyMC has" not in str(conjugacy(problem))


@pytest.mark.parametrize("arms", [3, 100_000])
def test_checking_a_conjugate_model_takes_a_few_steps(plant, arms):
    steps = []
    plant(CLinker, "make_thunk", lambda *inputs, **options: pytest.fail("C was compiled."))
    plant(nodes, "performed", lambda f, node: steps.append(node) or f(node))
    assert bb.Bandit(bb.models.beta_bernoulli(arms)).inference == "conjugate"
    assert 0 < len(steps) < 40


def test_a_model_is_read_though_some_contexts_make_it_invalid():
    with pm.Model(coords={"arm": ["A", "B"]}) as model:
        pm.Geometric("reward", pm.Beta("p", 2, 2, dims="arm") / pm.Data("x", 2.0), dims="arm")
    problem = bb.Bandit(model, context=["x"]).view().problem
    rng, parameters = np.random.default_rng(0), np.full((1, 2), 0.5)
    assert problem.likelihood.draw(rng, parameters, np.array([[2.0]]), 100).min() >= 0
    with pytest.raises(bb.ModelError, match="cannot be drawn from"):
        problem.likelihood.draw(rng, parameters, np.array([[-1.0]]), 100)
