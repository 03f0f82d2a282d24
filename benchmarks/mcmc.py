"""The MCMC path beside refitting each round, and as the horizon and the arms grow."""

from common import Problem, cpu_seconds, data_file, run, show, simulate  # isort: skip

import resource
import subprocess
import sys
import time

import bayesianbandits as peer
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
from scipy import stats

import bayesbandit as bb

MODELS = ["hierarchical", "student_t", "logistic"]
QUIET = {"quiet": True, "cores": 1, "random_seed": 0}


def play(name, horizon, seed, arms=None):
    """The bandit, the seconds of each round, and the regret."""
    problem = Problem(name, horizon, seed, arms)
    bandit = problem.bandit(seed)
    return bandit, *problem.play(bandit.choose, bandit.update)


def by_hand(name, history):
    """The model with its data, as someone who refits would write it."""
    arm, reward = history["arm"].to_numpy(), history["reward"].to_numpy()
    with pm.Model() as model:
        if name == "hierarchical":
            level, tau = pm.Normal("level", -3, 1.5), pm.HalfNormal("tau", 0.5)
            p = pm.math.sigmoid(level + tau * pm.Normal("z", shape=10))
            pm.Bernoulli("reward", p[arm], observed=reward)
        elif name == "student_t":
            mean, scale = pm.Normal("mean", shape=10), pm.InverseGamma("scale", 3, 2)
            pm.StudentT("reward", nu=4, mu=mean[arm], sigma=scale, observed=reward)
        else:
            weights, x = pm.Normal("weights", shape=(5, 5)), history.iloc[:, -5:].to_numpy()
            pm.Bernoulli("reward", logit_p=(weights[arm] * x).sum(axis=1), observed=reward)
    return model


def refitting():
    rows = []
    for name in MODELS:
        first, again = (cpu_seconds(lambda name=name: play(name, 200, 0)) for _ in range(2))
        model = by_hand(name, play(name, 500, 0)[0].history)
        compiled = nutpie.compile_pymc_model(model)
        refits = {
            "pm.sample": lambda m=model: pm.sample(model=m, nuts_sampler="pymc", chains=1, **QUIET),
            "nutpie": lambda c=compiled: nutpie.sample(c, chains=1, cores=1, progress_bar=False),
        }
        own, times = [], {label: [] for label in refits}
        for seed in range(20):
            own.append(play(name, 1000, seed)[1].mean())
            for label, refit in refits.items():
                times[label] += [cpu_seconds(refit)] if seed % 4 == 0 else []
        row = {"model": name, "compile s": first - again, "ms a round": 1e3 * np.mean(own)}
        for label, seconds in times.items():
            row |= {
                f"{label} ms": 1e3 * np.median(seconds),
                f"÷ {label}": np.median(seconds) / np.mean(own),
            }
        rows.append(row)
    show("20 worlds of 1,000 rounds, beside one-chain refits at 500 rows", rows)


def laplace():
    play("logistic", 200, 0)
    own, other = [], []
    for seed in range(60):
        own.append(play("logistic", 1000, seed)[1:])
        arms = [peer.Arm(a, learner=peer.BayesianGLM(alpha=1.0, link="logit")) for a in range(5)]
        agent = peer.ContextualAgent(arms, peer.ThompsonSampling(), seed)
        other.append(
            Problem("logistic", 1000, seed).play(
                lambda c, agent=agent: agent.pull(c["x"][None])[0],
                lambda _, r, c, agent=agent: agent.update(c["x"][None], np.array([r])),
            )
        )
    rows = []
    for label, runs in [("bayesbandit", own), ("bayesianbandits (Laplace)", other)]:
        times, regret = zip(*runs, strict=True)
        rows.append(
            {
                "library": label,
                "ms a round": 1e3 * np.mean(times),
                "regret": np.mean(regret),
                "se": stats.sem(regret),
            }
        )
    show("Logistic, the same 60 worlds of 1,000 rounds", rows)


def horizon():
    rows = []
    for name in MODELS:
        play(name, 200, 0)
        times = 1e3 * np.array([play(name, 10_000, seed)[1] for seed in range(5)])
        early, whole = times[:, :1000].mean(), times.mean()
        rows.append(
            {
                "model": name,
                "ms at 1,000": early,
                "ms at 10,000": whole,
                "ratio": whole / early,
                "slowest ms": times.max(),
            }
        )
    show("Cost of a round as the horizon grows, 5 worlds", rows)


def in_a_study():
    rows = []
    for name in MODELS:
        model = Problem(name, 1, 0).model
        simulate(model, model, horizon=200, replications=2)
        live = np.mean([play(name, 1000, seed)[1].mean() for seed in range(20)])
        study = cpu_seconds(lambda m=model: simulate(m, m, horizon=1000, replications=20)) / 20_000
        rows.append(
            {"model": name, "live ms": 1e3 * live, "study ms": 1e3 * study, "ratio": study / live}
        )
    show("A round in a study beside one in the live loop", rows)


def arms():
    play("mixture_prior", 500, 0)
    few = np.mean([play("mixture_prior", 1000, seed)[1].mean() for seed in range(5)])
    many = play("mixture_prior", 1000, 0, 1000)[1].mean()
    row = {"10 arms, ms": 1e3 * few, "1,000 arms, ms": 1e3 * many, "ratio": many / few}
    show("Independent arms with a mixture prior", [row])


def batch():
    log = pd.read_csv(data_file("obd_random.csv.gz"))
    model = bb.models.hierarchical(80)

    def absorb():
        bandit = bb.Bandit(model, random_seed=0)
        bandit.update_from(log, arm="item_id", reward="click")
        return bandit

    observed = absorb().to_pymc()
    row = {"bayesbandit s": cpu_seconds(absorb)}
    for sampler in ("pymc", "nutpie"):
        options = QUIET | {"nuts_sampler": sampler, "model": observed}
        pm.sample(10, tune=10, compute_convergence_checks=False, **options)
        row[f"pm.sample ({sampler}) s"] = cpu_seconds(lambda o=options: pm.sample(**o))
    show("80 hierarchical arms, 10,000 rows", [row])


def startup():
    prelude = "import pymc as pm, bayesbandit as bb; model = bb.models.hierarchical(10); "
    jobs = {
        "first choice": "bb.Bandit(model).choose()",
        "first choice after 100 rounds": "b = bb.Bandit(model); "
        "[b.update(b.choose(), i % 9 == 0) for i in range(100)]",
        "pm.sample": "pm.sample(model=pm.observe(model, {'reward': [0, 1] * 5}), quiet=True)",
    }

    def seconds(job):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", prelude + job], check=True, capture_output=True)
        return time.perf_counter() - start

    rows = [{"job": name, "s": min(seconds(job) for _ in range(3))} for name, job in jobs.items()]
    show("From a new process, with warm caches", rows)


def memory():
    """Of whatever ran before it, peers included."""
    show("Peak memory", [{"MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}])


if __name__ == "__main__":
    run(refitting, laplace, horizon, in_a_study, arms, batch, startup, memory)
