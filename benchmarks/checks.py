"""How often the checks of a model raise a false alarm, and what they cost."""

from common import cpu_seconds, data_file, run, show  # isort: skip

from functools import partial

import numpy as np
import pandas as pd

import bayesbandit as bb
from bayesbandit.analysis.diagnosis import Checks
from bayesbandit.analysis.standing import Standing

catalogue = bb.models
EXACT = {
    "Beta(1, 1), 2 arms": catalogue.beta_bernoulli(2),
    "Beta(1, 1), 50 arms": catalogue.beta_bernoulli(50),
    "Beta(20, 380), 4 arms": catalogue.beta_bernoulli(4, 20, 380),
    "Beta(2, 8), 300 arms": catalogue.beta_bernoulli(300, 2, 8),
    "gaussian": catalogue.gaussian(5),
    "normal_inverse_gamma": catalogue.normal_inverse_gamma(5),
    "gamma_poisson": catalogue.gamma_poisson(5),
    "gamma_exponential": catalogue.gamma_exponential(5),
    "hierarchical_gaussian": catalogue.hierarchical_gaussian(10),
    "gaussian_process": catalogue.gaussian_process(20),
    "linear": catalogue.linear(4, 3),
    "hurdle_revenue": catalogue.hurdle_revenue(3, noise=0.5),
    "bought_then_spent": catalogue.bought_then_spent(3, noise=0.5),
    "segmented": catalogue.segmented(3, 4),
}
SAMPLED = {
    "hierarchical": catalogue.hierarchical(5),
    "student_t": catalogue.student_t(4),
    "overdispersed_counts": catalogue.overdispersed_counts(3),
    "logistic": catalogue.logistic(3, 3),
}
UPWORTHY_TESTS = 1000


def problems(bandit, context=None):
    view = bandit.view()
    return Checks(Standing(view, view.problem.contexts.for_value(context))).findings()[0]


def alarm(model, horizon, seed, discount=1.0):
    """After Thompson sampling in a world drawn from the model's own prior, in 20 periods."""
    contexts, context = getattr(model, "contexts", None), None
    if contexts:
        context = {name: own[0] for name, own in contexts(np.random.default_rng(seed), 1).items()}
    bandit = bb.Bandit(model, context=context and [*context], discount=discount, random_seed=seed)
    options = {"contexts": contexts, "random_seed": seed, "progressbar": False}
    rounds = bb.studies.play(bandit, model, horizon=horizon, **options).rounds
    for batch in np.array_split(np.arange(horizon), 20):
        bandit.update_from(rounds.iloc[batch])
    return bool(problems(bandit, context))


def rates(models, horizons, n):
    rows = [
        {"model": name}
        | {t: np.mean([alarm(model, t, t + seed) for seed in range(n)]) for t in horizons}
        for name, model in models.items()
    ]
    return [*rows, {"model": "all"} | {t: np.mean([row[t] for row in rows]) for t in horizons}]


def exact():
    show("False alarms by rounds, 50 histories each", rates(EXACT, (50, 1000), 50))


def discounted():
    models = {name: EXACT[name] for name in ("Beta(1, 1), 2 arms", "gaussian", "linear")}
    rows = [
        {"model": name, "flagged": np.mean([alarm(model, 500, seed, 0.9) for seed in range(50)])}
        for name, model in models.items()
    ]
    show("False alarms with a discount of 0.9 for each of 20 batches, 50 histories each", rows)


def sampled():
    show("False alarms by rounds, 15 histories each", rates(SAMPLED, (300,), 15))


def upworthy():
    tests = [test for _, test in pd.read_csv(data_file("upworthy.csv")).groupby("test_id")]
    models, alarms = {}, []
    for index in np.random.default_rng(0).choice(len(tests), UPWORTHY_TESTS, replace=False):
        test = tests[index].assign(arm=range(len(tests[index])))
        if len(test) not in models:
            models[len(test)] = catalogue.beta_bernoulli(len(test))
        bandit = bb.Bandit(models[len(test)], random_seed=0)
        bandit.update_from(test, reward="clicks", trials="impressions", check_sums=False)
        alarms.append(bool(problems(bandit)))
    show("Upworthy tests under Beta(1, 1)", [{"tests": len(alarms), "flagged": np.mean(alarms)}])


def cost():
    """Beside the fit: reading the model, learning from a log of 14 days, and one summary."""
    rng, rows = np.random.default_rng(0), []
    cases = [
        ("beta_bernoulli", catalogue.beta_bernoulli, 10_000, lambda n: rng.random(n) < 0.05),
        ("gaussian", catalogue.gaussian, 1_000_000, rng.standard_normal),
        ("linear", partial(catalogue.linear, features=3), 1_000_000, rng.standard_normal),
        ("hierarchical", catalogue.hierarchical, 10_000, lambda n: rng.random(n) < 0.05),
        ("student_t", catalogue.student_t, 2000, partial(rng.standard_t, 4)),
        ("logistic", partial(catalogue.logistic, features=3), 5000, lambda n: rng.random(n) < 0.5),
    ]
    for name, make, n, draw in cases:
        log = pd.DataFrame(rng.standard_normal((n, 3)), columns=["0", "1", "2"])
        log = log.assign(
            arm=rng.integers(4, size=n), reward=1.0 * draw(n), day=14 * np.arange(n) // n
        )
        context = {"x": np.ones(3)} if isinstance(make, partial) else None
        # The first pass pays for loading compiled kernels.
        times = [seconds(make(4), part, context) for part in (log[:50], log, log, log)]
        fit, doubts, checks = np.median(times[1:], axis=0)
        ratios = {"doubts": doubts / fit, "all checks": checks / fit}
        rows.append({"model": name, "rows": n, "fit": fit} | ratios)
    show("CPU seconds of the fit, and the checks' time over that", rows)


def seconds(model, log, context):
    bandits = []

    def fit():
        bandits.append(bb.Bandit(model, context=context and ["x"], random_seed=0))
        bandits[0].update_from(log, time="day")
        bandits[0].summary(context)

    fitting, view = cpu_seconds(fit), bandits[0].view()
    checks = Checks(Standing(view, view.problem.contexts.for_value(context)))
    _ = checks.standing.table  # The summary again, which the fit has paid for.
    doubting = cpu_seconds(lambda: checks.doubts.findings(None))
    return fitting, doubting, doubting + cpu_seconds(checks.findings)


if __name__ == "__main__":
    run(exact, discounted, sampled, upworthy, cost)
