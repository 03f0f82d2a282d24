"""What moving parameters cost: beside a model that stands still, beside nutpie, and over time."""

from common import cpu_seconds, run, show, simulate  # isort: skip

from itertools import product

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

import bayesbandit as bb

ARMS, DAYS, VISITORS, LAST_DAYS = 5, 60, 2000, 8


def play(bandit, rewards, times=None):
    for i, reward in enumerate(rewards):
        bandit.update(bandit.choose(), reward, time=times and times[i])


def kalman():
    rows, rewards = [], np.random.default_rng(0).normal(size=20_000).tolist()
    for arms in (3, 10, 100):
        models = bb.models.drifting_gaussian(arms), bb.models.gaussian(arms)
        jobs = {
            "live": lambda m: play(bb.Bandit(m), rewards),
            "live, with times": lambda m: play(bb.Bandit(m), rewards, range(len(rewards))),
            "study": lambda m: simulate(m, m, horizon=1000, replications=500),
        }
        for name, job in jobs.items():
            moving, still = (min(cpu_seconds(lambda: job(m)) for _ in range(2)) for m in models)  # noqa: B023
            rows.append({"arms": arms, "job": name, "seconds": moving, "ratio": moving / still})
    show("A Kalman filter's time over that of the same model standing still", rows)


def walk(step):
    with pm.Model(coords={"arm": range(ARMS)}) as model:
        logit = pm.Normal("logit", -1, 1, dims="arm")
        pm.Normal("next_logit", logit, step(), dims="arm")
        pm.Bernoulli("reward", logit_p=logit, dims="arm")
    return model


def late():
    """Periods 51 to 150 and 951 to 1,050, over ten runs."""
    rows, rng = [], np.random.default_rng(0)
    models = {
        "drifting_gaussian": bb.models.drifting_gaussian(ARMS),
        "a logit walk": walk(lambda: 0.1),
        "the same with an unknown step": walk(lambda: pm.HalfNormal("step", 0.1)),
        "drifting_rates": bb.models.drifting_rates(ARMS, mu=-1),
    }
    for name, model in models.items():
        seconds = np.zeros(4)
        for _ in range(10):
            bandit = bb.Bandit(model, random_seed=rng)
            for part, n in enumerate([50, 100, 800, 100]):
                rewards = (rng.random(n) < 0.3).tolist()
                seconds[part] += cpu_seconds(lambda: play(bandit, rewards))  # noqa: B023
        facts = {
            "ms at 100": seconds[1],
            "ms at 1,000": seconds[3],
            "ratio": seconds[3] / seconds[1],
        }
        rows.append({"model": name, "engine": bandit.inference} | facts)
    show("A round in period 100 and in period 1,000", rows)


def daily():
    """nutpie has the model from ``to_pymc``, and by hand in its centred and non-centred forms."""
    rng = np.random.default_rng(0)
    logits = -3 + rng.normal(0, 0.08, (DAYS, 1)).cumsum(axis=0) + rng.normal(0, 0.02, ARMS)
    wins, bandit = (
        rng.binomial(VISITORS, expit(logits)),
        bb.Bandit(bb.models.drifting_rates(ARMS), random_seed=0),
    )

    def add(day):
        log = pd.DataFrame({"arm": range(ARMS), "reward": wins[day], "n": VISITORS, "day": day})
        bandit.update_from(log, trials="n", time="day")

    for day in range(DAYS - LAST_DAYS):
        add(day)
    first = cpu_seconds(bandit.summary)
    ours = [
        cpu_seconds(lambda d=d: (add(d), bandit.summary())) for d in range(DAYS - LAST_DAYS, DAYS)
    ]
    rows = []
    for form in "to_pymc", "centred", "non-centred":
        with pm.Model() as model:
            step, start = pm.HalfNormal("step", 0.2), pm.Normal.dist(-3, 1.5)
            if form == "centred":
                level = pm.GaussianRandomWalk("level", 0, step, init_dist=start, shape=DAYS)
            else:
                moves = step * pm.Normal("z", shape=DAYS - 1)
                level = pt.concatenate([pm.Normal("first", -3, 1.5, shape=1), moves]).cumsum()
            logit = level[:, None] + pm.Normal("effect", 0, 0.5, shape=ARMS)
            pm.Binomial("wins", VISITORS, logit_p=logit, observed=wins)
        compiled = nutpie.compile_pymc_model(bandit.to_pymc() if form == "to_pymc" else model)
        theirs = cpu_seconds(
            lambda c=compiled: nutpie.sample(c, chains=4, cores=1, progress_bar=False, seed=0)
        )
        rows.append(
            {
                "form": form,
                "nutpie": theirs,
                "first look": first,
                "a day": np.mean(ours),
                "slowest day": max(ours),
                "times as fast": theirs / np.mean(ours),
            }
        )
    show(
        f"drifting_rates: CPU seconds to add each of the last {LAST_DAYS} days and summarise", rows
    )


def choices():
    """The largest gap, over the arms, between a filter's choices and a look by NUTS."""
    rows, rng = [], np.random.default_rng(0)
    models = {
        "drifting_rates": bb.models.drifting_rates(ARMS, mu=-1),
        "the same with scatter": bb.models.drifting_rates(ARMS, mu=-1, scatter=0.2),
        "a logit walk with an unknown step": walk(lambda: pm.HalfNormal("step", 0.1)),
    }
    for (name, model), visitors in product(models.items(), [3, 30, 300]):
        gaps = []
        for _ in range(8):
            bandit, days = bb.Bandit(model, random_seed=rng), np.arange(30).repeat(ARMS)
            logits = rng.normal(0, 0.1, (30, 1)).cumsum(axis=0) + rng.normal(0, 0.02, (30, ARMS))
            logits += rng.normal(-1, 0.5 / np.sqrt(visitors), ARMS)
            wins = rng.binomial(visitors, expit(logits)).ravel()
            log = {"arm": [*range(ARMS)] * 30, "reward": wins, "n": visitors, "day": days}
            for _, day in pd.DataFrame(log).groupby("day"):
                bandit.update_from(day, trials="n", time="day")
                bandit.choose()
            shares = np.bincount([bandit.choose() for _ in range(5000)], minlength=ARMS) / 5000
            gaps.append(np.abs(shares - bandit.prob_best().values).max())
        rows.append({"model": name, "a day": visitors, "mean": np.mean(gaps), "worst": max(gaps)})
    show("How far choices are from P(best), after 30 days", rows)


if __name__ == "__main__":
    run(kalman, late, daily, choices)
