"""Bounds against their published values and against regret, and the checks of a prior."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, assert_mean, build, simulate
from scipy import stats

import bayesbandit as bb
from bayesbandit.theory import (
    calibration,
    compare_models,
    prior_conflict,
    tail_bound,
    wrong_prior_bound,
)

BERNOULLI, GAUSSIAN = bb.models.beta_bernoulli(10), bb.models.gaussian(10)


def test_values_for_bernoulli_arms():
    bounds = bb.regret_bounds(BERNOULLI, 1000)
    widths, failure = 0.5 * np.sqrt(10_000 * np.log(1000 / 0.05)), np.pi**2 / 3 * 10 * 0.05**2
    expected = {
        "entropy": 107.3,
        "entropy_simple": np.sqrt(10_000 * np.log(10)),
        "ucb": 8 * widths + 9,
        "posterior_sampling": 16 * widths + 10 + 2000 * failure,
        "prior_free": 1400,
    }
    assert bounds["value"].dropna().to_dict() == pytest.approx(expected, abs=0.05)
    assert bounds.index[bounds["vacuous"]].tolist() == ["ucb", "posterior_sampling", "prior_free"]
    assert bounds.loc["ucb", "confidence"] == pytest.approx(1 - failure)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_entropy_bound_scales_with_gaussian_rewards(scale):
    bounds = bb.regret_bounds(bb.models.gaussian(10, 0, scale, scale), 1000)
    assert bounds.loc["entropy", "value"] == pytest.approx(303.5 * scale, rel=2e-4)
    assert bounds.index[bounds["applies"]].tolist() == ["entropy", "ucb"]


def test_a_linear_mean_counts_its_parameters_not_its_arms():
    features = np.random.default_rng(0).normal(size=(20, 2))
    model = build(lambda: pm.Normal("reward", features @ pm.Normal("w", shape=2), **ARM), 20)
    ratio = 2 * 2 * ((features**2).sum(axis=1).max() + 1)
    expected = np.sqrt(ratio * bb.prior_entropy(model) * 100)
    # H(P₀) is estimated, so the bound takes it about 0.02 higher.
    assert expected < bb.regret_bounds(model, 100).loc["entropy", "value"] < 1.01 * expected


def test_bounds_at_a_fixed_truth():
    model = bb.models.beta_bernoulli(2)
    bounds = bb.regret_bounds(model, 1000, world=pm.do(model, {"p": [0.9, 0.8]}))["value"]
    divergence = stats.entropy([0.8, 0.2], [0.9, 0.1])
    assert bounds["lai_robbins"] == pytest.approx(0.1 * np.log(1000) / divergence)
    assert bounds["gap_dependent"] == pytest.approx(0.25 * np.log(1000) / 0.1)
    assert np.isnan(bounds["entropy"])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("student_t", "not sub-Gaussian"),
        ("gamma_poisson", "not sub-Gaussian"),
        ("hurdle_revenue", "not sub-Gaussian"),
        ("normal_inverse_gamma", "no limit"),
        ("logistic", "context"),
        ("spike_and_slab", "neither Gaussian nor bounded"),
        ("mixture_prior", "neither Gaussian nor bounded"),
    ],
)
def test_no_number_where_a_condition_fails(name, reason):
    bounds = bb.regret_bounds(getattr(bb.models, name)(3), 1000)
    assert reason in bounds.loc["entropy", "reason"]
    assert (bounds["value"].notna() == bounds["applies"]).all()
    assert not bounds["applies"].drop("ucb").any()


@pytest.mark.slow
def test_a_bound_is_attached_only_where_it_holds():
    agents = {"true": GAUSSIAN, "wrong": bb.models.gaussian(10, 1)}
    agents |= {
        "ucb": bb.Bandit(GAUSSIAN, bb.HoeffdingUCB()),
        "bayes": bb.Bandit(GAUSSIAN, bb.BayesUCB()),
    }
    agents |= {"fading": bb.Bandit(GAUSSIAN, discount=0.9)}
    bounds = simulate(agents, GAUSSIAN, horizon=1000, replications=1)["regret_bound"]
    attached = bounds.isel(world=0, t=-1).to_series().dropna()
    assert attached.index.tolist() == [("true", "entropy"), ("ucb", "ucb")]
    assert attached["true", "entropy"] == pytest.approx(303.5, abs=0.05)
    for late in ({"delay": 1}, {"batch": 2}):
        study = simulate(agents, GAUSSIAN, horizon=9, replications=1, **late)
        assert study["regret_bound"].isnull().all()


def test_the_tree_carries_the_bound():
    bandit = bb.Bandit(BERNOULLI)
    bandit.update(0, 1, repeats=1000)
    bound = bandit.posterior()["bandit"]["regret_bound"].sel(bound="entropy")
    assert bound == pytest.approx(107.3, abs=0.05)


def generated_model(seed):
    rng = np.random.default_rng(seed)
    n_arms, scale = int(rng.integers(2, 7)), 10 ** rng.uniform(-2, 2)
    noise, prices = scale * 10 ** rng.uniform(-0.7, 0.7), scale * rng.uniform(0.2, 1, n_arms)

    def priced(p):
        pm.Bernoulli("reward", p, **ARM)
        pm.Deterministic("expected_reward", prices * p - scale / 3, **ARM)

    def normal(mean):
        pm.Normal("reward", scale * mean, noise, **ARM)

    def beta():
        return pm.Beta("p", *rng.uniform(0.3, 4, (2, n_arms)), **ARM)

    kinds = [
        lambda: pm.Bernoulli("reward", beta(), **ARM),
        lambda: priced(beta()),
        lambda: normal(pm.Normal("m", rng.normal(size=n_arms), rng.uniform(0.1, 2, n_arms), **ARM)),
        lambda: normal(rng.normal(size=(n_arms, 2)) @ pm.Normal("w", shape=2)),
        lambda: priced(pm.math.sigmoid(pm.Normal("a") + pm.Normal("z", **ARM))),
        lambda: normal(beta()),
        lambda: normal(pm.Bernoulli("on", 0.05, **ARM) * pm.Normal("e", 0, 20, **ARM)),
        lambda: normal(pm.Bernoulli("on", 0.2, **ARM) * beta()),
    ]
    return build(kinds[seed % len(kinds)], n_arms)


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))]
)
def test_no_bound_that_applies_is_exceeded(seed):
    model = generated_model(seed)
    thompson = bb.Bandit(model)
    n = 300 if thompson.inference == "conjugate" else 30
    agents = {"thompson": thompson, "ucb": bb.Bandit(model, bb.HoeffdingUCB())}
    study = simulate(agents, model, horizon=150, replications=n, random_seed=seed).isel(world=0)
    regret, bounds = study["regret"], study["regret_bound"]
    least_mean = regret.mean("replication") - 4 * regret.std("replication") / np.sqrt(n)
    assert not (least_mean > bounds).sel(agent="thompson").any()

    table = bb.regret_bounds(model, 150)
    np.testing.assert_allclose(bounds.isel(t=-1).max("agent"), table["value"])
    exceeded = int((regret > bounds).sel(agent="ucb", bound="ucb").any("t").sum())
    allowed = 1 - table.loc["ucb", "confidence"]
    assert stats.binomtest(exceeded, n, allowed, "greater").pvalue > 0.001


@pytest.fixture(scope="module", params=["beta_bernoulli", "gaussian"])
def recorded(request):
    model = getattr(bb.models, request.param)(4)
    policies = {"thompson": bb.Thompson(), "ids": bb.IDS(), "ucb": bb.UCB(0.2)}
    policies["hoeffding"] = bb.HoeffdingUCB(0.1)
    agents = {name: bb.Bandit(model, policy) for name, policy in policies.items()}
    options = {"horizon": 60, "replications": 200}
    return (
        simulate(agents, model, record=True, **options),
        simulate(agents, model, **options),
        model,
    )


@pytest.mark.slow
def test_what_the_agents_knew(recorded):
    study, plain, model = recorded
    assert study["regret"].equals(plain["regret"])
    assert "entropy" not in plain
    study = study.isel(world=0)
    thompson, final = study.sel(agent="thompson"), study.isel(t=-1)

    entropy = thompson["entropy"].mean("replication")
    assert entropy[0] == pytest.approx(np.log(4), abs=0.01)
    assert entropy[-1] < entropy[20] < entropy[0]
    assert_mean(thompson["sampled_minus_true"][:, -1], 0)
    ceiling = bb.regret_bounds(model, 1).loc["entropy", "value"] ** 2 / np.log(4)
    ratios = study["information_ratio"].sel(agent=["thompson", "ids"])
    assert 0 < ratios.mean("replication").max() <= ceiling
    assert ratios[1].mean() < ratios[0].mean()

    for name, failure in [("ucb", 0.2), ("hoeffding", np.pi**2 / 3 * 4 * 0.1**2)]:
        own, start = final.sel(agent=name), study["regret"].sel(agent=name, t=4)
        regret, held = own["regret"] - start, own["intervals_held"] == 1
        np.testing.assert_allclose(
            own["upper_minus_played"] + own["best_minus_upper"], regret, atol=1e-9
        )
        assert held.mean() >= 1 - failure
        assert (own["best_minus_upper"][held] <= 0).all()
        assert (regret[held] <= own["interval_width"][held]).all()

    tails = tail_bound(plain)
    assert (tails["observed"] <= tails["bound"]).all()


def test_records_that_have_closed_forms():
    model = bb.models.gaussian(2)
    agents = {"thompson": model, "ucb": bb.Bandit(model, bb.HoeffdingUCB(0.1, sigma=0.3))}
    study = simulate(agents, model, horizon=3, replications=1000, record=True).isel(world=0)
    # The regret is 1/√π, and the best arm explains 1/π of a reward's variance of 2.
    ratios = study["information_ratio"].sel(agent="thompson", t=1)
    assert ratios.mean() == pytest.approx((1 / np.pi) / (1 / np.pi / (2 * 2)), rel=0.02)
    covered = 2 * stats.norm.cdf(0.3 * np.sqrt(4 * np.log(3 / 0.1))) - 1
    assert_mean(study["intervals_held"].sel(agent="ucb", t=3), covered**2)


@pytest.mark.parametrize(
    ("model", "variance"),
    [
        (bb.models.beta_bernoulli(30), 1 / 4),
        (bb.models.beta_bernoulli(100), 1 / 4),
        (bb.models.gaussian(100), 2),
        (bb.models.beta_bernoulli(3, 1, 49), 0.02 * 0.98),
    ],
)
def test_the_information_ratio_of_exchangeable_arms(model, variance):
    study = simulate(model, model, horizon=1, replications=30, record=True).squeeze()
    n_arms = study.sizes["arm"]
    for name, exact in [
        ("information_ratio", 2 * variance * (n_arms - 1)),
        ("entropy", np.log(n_arms)),
    ]:
        # Each estimate's own error is what counts, and the bias must be well within it.
        assert abs(study[name].mean() - exact) < max(study[name].std(), 0.002)
        assert study[name].std() < 0.4 * exact


@pytest.mark.parametrize(
    ("model", "variance"),
    [
        (bb.models.beta_bernoulli(2, 1, 999), 0.001 * 0.999),
        (bb.models.gamma_poisson(2, 1, 200), 1 / 200 + 1 / 200**2),
    ],
)
def test_the_information_ratio_of_rare_rewards(model, variance):
    study = simulate(model, model, horizon=1, replications=100, record=True)
    ratios = study["information_ratio"].squeeze()
    assert ratios.count() > 95
    assert abs(ratios.mean() - 2 * variance) < ratios.std()


def test_what_the_draws_cannot_tell_is_nan():
    rare = bb.models.gamma_poisson(2, 1, 2000)
    study = simulate(rare, rare, horizon=1, replications=50, record=True)
    assert study["information_ratio"].isnull().all()
    crowd, settled = bb.models.gaussian(1000), bb.models.gaussian(2, mu=[0, 9])
    study = simulate(crowd, crowd, horizon=1, replications=2, record=True)
    assert study[["entropy", "information_ratio"]].to_dataarray().isnull().all()
    study = simulate(settled, settled, horizon=1, replications=2, record=True)
    assert study["information_ratio"].isnull().all()
    assert (study["entropy"] == 0).all()


def test_thompsons_bounds_do_not_cover_an_approximate_posterior():
    model = bb.models.beta_bernoulli(2)
    agents = {"exact": model, "laplace": bb.Bandit(model, inference="laplace")}
    bounds = simulate(agents, model, horizon=2, replications=1)["regret_bound"]
    assert bounds.notnull().any(["world", "bound", "t"]).values.tolist() == [True, False]


def test_tail_bound_by_hand():
    regret = np.array([0, 0, 0, 0, 0, 0, 1, 2, 5, 12.0]).reshape(1, 1, -1, 1)
    study = xr.Dataset({"regret": (("world", "agent", "replication", "t"), regret)})
    table = tail_bound(study, [0.5, 0.2])
    assert table[["threshold", "observed"]].to_numpy().tolist() == [[4, 0.2], [10, 0.1]]


def test_calibration_raises_false_alarms_at_its_stated_rate():
    rng, dims = np.random.default_rng(0), ("world", "agent", "replication")
    study = xr.Dataset(
        {
            "rank": ((*dims, "arm"), rng.random((1, 3000, 200, 5))),
            "sampled_minus_true": ((*dims, "t"), rng.normal(size=(1, 3000, 200, 1))),
        },
        {"t": [25]},
    )
    assert_mean(calibration(study)["verdict"] == "miscalibrated", 1 - (1 - 0.05 / 3) ** 3)


WRONG = {"narrow": (0, 0.1), "wide": (0, 10), "low": (-3, 1), "high": (3, 1)}


@pytest.mark.slow
def test_calibration_tells_wrong_priors_from_the_true_one():
    agents = {name: bb.models.gaussian(10, *prior) for name, prior in WRONG.items()}
    agents["true"] = GAUSSIAN
    study = simulate(agents, GAUSSIAN, horizon=50, replications=100, record=True)
    verdicts = calibration(study, alpha=0.001)["verdict"].tolist()
    assert verdicts == ["miscalibrated"] * 4 + ["calibrated"]
    with pytest.raises(ValueError, match="record=True"):
        calibration(study[["regret"]])


def played(model, seed):
    rng, bandit = np.random.default_rng(seed), bb.Bandit(model, random_seed=seed)
    means = rng.standard_normal(10)
    for step in range(300):
        arm = step % 10 if step < 100 else bandit.choose()
        bandit.update(arm, rng.normal(means[arm]))
    return bandit


def test_prior_conflict_where_the_means_are_known():
    means, bandit = np.linspace(-1.2, 2.2, 10), bb.Bandit(GAUSSIAN, random_seed=0)
    for arm, mean in enumerate(means):
        bandit.update(arm, mean, repeats=10**6)
    expected = {
        "location": 2 * stats.norm.sf(means.mean() * np.sqrt(10)),
        "spread": 2 * stats.chi2.sf(means @ means, 10),
        "extreme": 1 - (2 * stats.norm.cdf(2.2) - 1) ** 10,
    }
    expected["p_value"] = 3 * min(expected.values())
    # The null distribution is itself simulated, from a few thousand draws.
    assert prior_conflict(bandit).drop("verdict").to_dict() == pytest.approx(expected, rel=0.3)


@pytest.mark.slow
def test_prior_conflict():
    alarms = sum(prior_conflict(played(GAUSSIAN, s))["verdict"] == "conflict" for s in range(40))
    assert stats.binomtest(alarms, 40, 0.05, "greater").pvalue > 0.001
    for name in ("wide", "low", "high"):
        bandit = played(bb.models.gaussian(10, *WRONG[name]), 0)
        assert prior_conflict(bandit)["verdict"] == "conflict"


@pytest.mark.parametrize(("reward", "verdict"), [(20.0, "no conflict"), (0.0, "conflict")])
def test_a_moving_prior_is_judged_by_what_it_expects_of_the_present(reward, verdict):
    def body():
        pm.Normal("next_mean", (mean := pm.Normal("mean", **ARM)) + 1, 0.1, **ARM)
        pm.Normal("reward", mean, **ARM)

    bandit = bb.Bandit(build(body, 2), random_seed=0)
    bandit.advance(0)
    bandit.update_from(
        {"arm": ["A", "B"] * 50, "reward": [0.5, -0.5] * 50 + np.array(reward), "day": 20},
        time="day",
    )
    assert prior_conflict(bandit)["verdict"] == verdict


def test_evidence_picks_the_true_prior():
    candidates = {name: bb.models.gaussian(10, *prior) for name, prior in WRONG.items()}
    table = compare_models(played(GAUSSIAN, 0), candidates | {"true": GAUSSIAN})
    assert table.index[0] == "true"
    assert table["verdict"].tolist() == ["plausible"] + ["rejected"] * 4


def test_model_probabilities_by_hand():
    bandit = bb.Bandit(BERNOULLI)
    bandit.update(0, 1, repeats=2)
    table = compare_models(bandit, {"flat": BERNOULLI, "low": bb.models.beta_bernoulli(10, 1, 3)})
    evidence = np.array([1 / 2 * 2 / 3, 1 / 4 * 2 / 5])
    np.testing.assert_allclose(table["probability"], evidence / evidence.sum())


def test_probabilities_are_not_compared_with_densities():
    with pytest.raises(bb.ModelError, match="cannot be compared"):
        compare_models(bb.Bandit(BERNOULLI), {"counts": BERNOULLI, "real": GAUSSIAN})


def test_the_rate_for_waiting_times():
    model, waits = bb.models.beta_geometric(2), np.arange(1, 400)
    bounds = bb.regret_bounds(model, 1000, world=pm.do(model, {"p": [0.2, 0.3]}))["value"]
    divergence = stats.entropy(stats.geom.pmf(waits, 0.3), stats.geom.pmf(waits, 0.2))
    assert bounds["lai_robbins"] == pytest.approx((1 / 0.2 - 1 / 0.3) * np.log(1000) / divergence)


def test_density_ratio_with_unknown_noise():
    def model(centre, worth, shape, scale):
        def body():
            noise = pm.InverseGamma("variance", shape, scale, **ARM) ** 0.5
            pm.Normal("reward", pm.Normal("mean", centre, noise / worth**0.5, **ARM), noise, **ARM)

        return build(body, 2)

    true, assumed = (0.3, 2, 4, 5), (0, 1, 2, 1)
    grid = np.linspace(-2, 3, 501), np.linspace(0.5, 6, 551)[:, None]
    logs = [stats.normal_inverse_gamma.logpdf(*grid, *own) for own in (true, assumed)]
    result = wrong_prior_bound(model(*true), model(*assumed), horizon=100)
    assert result["density_ratio"] == pytest.approx(np.exp(2 * np.max(logs[0] - logs[1])), 1e-3)
    assert (np.isnan(result["bound"]), "give regret=" in result["reason"]) == (True, True)


def heavy(arms):
    return build(
        lambda: pm.Normal("reward", pm.StudentT("mean", 3, 0, sigma=0.5, **ARM), **ARM), range(arms)
    )


@pytest.mark.parametrize(
    ("true", "assumed", "densities"),
    [
        (bb.models.gaussian(2), bb.models.gaussian(2, 1, 2), (stats.norm(), stats.norm(1, 2))),
        (
            bb.models.beta_bernoulli(2, 3, 5),
            bb.models.beta_bernoulli(2, 2, 1),
            (stats.beta(3, 5), stats.beta(2, 1)),
        ),
        (
            bb.models.gamma_poisson(2, 4, 3),
            bb.models.gamma_poisson(2, 2, 1),
            (stats.gamma(4, 0, 1 / 3), stats.gamma(2)),
        ),
        (bb.models.gaussian(2, 1), heavy(2), (stats.norm(1), stats.t(3, 0, 0.5))),
    ],
)
def test_density_ratio_matches_a_fine_grid(true, assumed, densities):
    grid = np.linspace(*densities[0].interval(1 - 1e-9), 200_001)
    largest = np.max(densities[0].pdf(grid) / densities[1].pdf(grid))
    result = wrong_prior_bound(true, assumed, regret=10)
    assert result["bound"] == pytest.approx(10 * largest**2, rel=1e-6)


@pytest.mark.parametrize(
    ("true", "assumed"),
    [
        (GAUSSIAN, bb.models.gaussian(10, 0.1)),
        (GAUSSIAN, bb.models.gaussian(10, 0, 0.9)),
        (BERNOULLI, bb.models.beta_bernoulli(10, 2, 2)),
        (heavy(10), bb.models.gaussian(10, 0, 100)),
    ],
)
def test_density_ratio_is_infinite_for_a_thinner_tail(true, assumed):
    assert wrong_prior_bound(true, assumed, horizon=100)["bound"] == np.inf


@pytest.mark.parametrize(
    ("assumed", "reason"),
    [(bb.models.gaussian(10, noise=2), "likelihood"), (bb.models.mixture_prior(10), "closed form")],
)
def test_density_ratio_says_where_it_cannot_be_had(assumed, reason):
    result = wrong_prior_bound(GAUSSIAN, assumed)
    assert np.isnan(result["density_ratio"])
    assert reason in result["reason"]


def test_density_ratio_is_not_given_for_a_moving_model():
    moving = bb.models.drifting_gaussian(2)
    result = wrong_prior_bound(moving, moving, regret=10)
    assert np.isnan(result["bound"])
    assert "move" in result["reason"]


def test_a_bandit_stands_for_its_model():
    model = bb.models.beta_bernoulli(3, [1, 2, 3])
    (bandit := bb.Bandit(model)).update(0, 1)
    assert bb.prior_entropy(bandit) == bb.prior_entropy(model)
    assert bb.regret_bounds(bandit, 100).equals(bb.regret_bounds(model, 100))
    late = bb.Bandit(bb.models.delayed_conversion(2), context=["watched"])
    assert bb.prior_entropy(late) == pytest.approx(np.log(2), abs=0.01)


def test_no_bound_is_claimed_for_the_mean_of_several_draws():
    model = bb.models.gaussian(3)
    study = simulate(bb.Bandit(model, bb.Thompson(draws=3)), model, horizon=9, replications=2)
    assert study["regret_bound"].isnull().all()
