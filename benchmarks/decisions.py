"""How often the checks of a prior and the stopping rule are right."""

from common import run, show, simulate  # isort: skip

import numpy as np
from scipy import stats

import bayesbandit as bb
from bayesbandit.theory import calibration, compare_models, prior_conflict

BATCH, BUDGET, EXPERIMENTS = 2000, 200_000, 250
TOLERANCES = (1e-3, 1e-4)
PRIORS = {
    "true": (0, 1),
    "N(0, 0.1²)": (0, 0.1),
    "N(0, 10²)": (0, 10),
    "N(-3, 1)": (-3, 1),
    "N(3, 1)": (3, 1),
}
MODELS = {name: bb.models.gaussian(10, *prior) for name, prior in PRIORS.items()}


def study_verdicts():
    rows = []
    for name, model in MODELS.items():
        n_studies = 200 if name == "true" else 40
        study = simulate(
            model, MODELS["true"], horizon=50, replications=50 * n_studies, record=True
        )
        parts = [study.isel(replication=slice(i, None, n_studies)) for i in range(n_studies)]
        alarms = [calibration(part)["verdict"].item() == "miscalibrated" for part in parts]
        rows.append({"prior": name, "studies": n_studies, "miscalibrated": np.mean(alarms)})
    show("calibration, on studies of 50 replications of 50 rounds", rows)


def history_verdicts():
    rows = []
    for name, model in MODELS.items():
        conflicts, rejections = [], []
        for seed in range(400 if name == "true" else 100):
            rng, bandit = np.random.default_rng(seed), bb.Bandit(model, random_seed=seed)
            means = rng.standard_normal(10)
            for _ in range(1000):
                bandit.update(arm := bandit.choose(), rng.normal(means[arm]))
            conflicts.append(prior_conflict(bandit)["verdict"] == "conflict")
            rejections.append(compare_models(bandit, MODELS).loc[name, "verdict"] == "rejected")
        rows.append(
            {
                "prior": name,
                "histories": len(conflicts),
                "conflict": np.mean(conflicts),
                "rejected": np.mean(rejections),
            }
        )
    show("prior_conflict and compare_models, on histories of 1,000 rounds", rows)


def stops(bandit, rates, rng):
    """For each tolerance: the loss of the arm settled on, the visitors, and the looks refused."""
    found, refused = {}, dict.fromkeys(TOLERANCES, 0)
    for visitors in range(BATCH, BUDGET + 1, BATCH):
        n = rng.multinomial(BATCH, bandit.traffic_split())
        totals = {"arm": range(4), "reward": rng.binomial(n, rates), "n": n}
        bandit.update_from(totals, trials="n", check_sums=False)
        losses = bandit.summary()["expected_loss"]
        # No verdict stops above its tolerance, so the checks are spared until then.
        for tolerance in [t for t in TOLERANCES if t not in found and losses.min() < t]:
            if verdict := bandit.verdict(tolerance):
                found[tolerance] = rates.max() - rates[verdict.arm], visitors
            refused[tolerance] += not verdict
        if len(found) == len(TOLERANCES):
            break
    forced = rates.max() - rates[losses.idxmin()], BUDGET
    return [(*found.get(tolerance, forced), refused[tolerance]) for tolerance in TOLERANCES]


def stopping():
    rows, rng = [], np.random.default_rng(0)
    for name, prior in {"true, Beta(20, 380)": (20, 380), "flat": (1, 1)}.items():
        model = bb.models.beta_bernoulli(4, *prior)
        runs = [
            stops(bb.Bandit(model, random_seed=rng), rng.beta(20, 380, 4), rng)
            for _ in range(EXPERIMENTS)
        ]
        for tolerance, results in zip(TOLERANCES, np.transpose(runs, (1, 2, 0)), strict=True):
            loss, visitors, refused = results
            rows.append(
                {
                    "prior": name,
                    "tolerance": tolerance,
                    "mean loss": loss.mean(),
                    "se": stats.sem(loss),
                    "wrong arm": np.mean(loss > 0),
                    "loss over 0.005": np.mean(loss > 0.005),
                    "median visitors": np.median(visitors),
                    "out of budget": np.mean(visitors == BUDGET),
                    "delayed by a check": np.mean(refused > 0),
                }
            )
    show(f"Stopping at a verdict, {EXPERIMENTS} experiments each", rows)


if __name__ == "__main__":
    run(study_verdicts, history_verdicts, stopping)
