"""The MCMC path beside a Laplace approximation, and as the horizon and the arms grow."""

from common import Problem, cpu_seconds, data_file, run, show  # isort: skip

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


def play(name, horizon, seed, arms=None):
    """The bandit, the seconds of each round, and the regret."""
    problem = Problem(name, horizon, seed, arms)
    bandit = problem.bandit(seed)
    return bandit, *problem.play(bandit.choose, bandit.update)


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


def long_log():
    def cost(name, n):
        problem, arms = Problem(name, 3000 + n, 0, 3), np.arange(n) % 3
        table = {"arm": arms, "reward": np.array(problem.rewards)[3000 + np.arange(n), arms]}
        if problem.context_names:
            table |= {str(i): column for i, column in enumerate(problem.x[3000:].T)}
        (bandit := problem.bandit()).update_from(table)
        return 1e3 * problem.play(bandit.choose, bandit.update, 3000)[0].mean()

    rows = []
    for name in "student_t", "logistic":
        _, short, long = (cost(name, n) for n in (1000, 1000, 100_000))
        rows.append({"model": name, "1,000, ms": short, "100,000, ms": long, "ratio": long / short})
    show("A round after so many rows", rows)


def arms():
    play("mixture_prior", 500, 0)
    few = np.mean([play("mixture_prior", 1000, seed)[1].mean() for seed in range(5)])
    many = play("mixture_prior", 1000, 0, 1000)[1].mean()
    row = {"10 arms, ms": 1e3 * few, "1,000 arms, ms": 1e3 * many, "ratio": many / few}
    show("Independent arms with a mixture prior", [row])


def batch():
    log = pd.read_csv(data_file("obd_random.csv.gz"))
    totals, model = log.groupby("item_id")["click"].agg(["sum", "size"]), bb.models.hierarchical(80)

    def absorb():
        bandit = bb.Bandit(model, random_seed=0)
        bandit.update_from(log, arm="item_id", reward="click")
        bandit.summary()

    with pm.Model() as by_hand:
        logit = pm.Normal("level", -3, 1.5) + pm.HalfNormal("tau", 0.5) * pm.Normal("z", shape=80)
        pm.Binomial("clicks", totals["size"].to_numpy(), logit_p=logit, observed=totals["sum"])
    compiled = nutpie.compile_pymc_model(by_hand)
    absorb()
    peer_seconds = cpu_seconds(
        lambda: nutpie.sample(compiled, chains=4, cores=1, progress_bar=False)
    )
    row = {"bayesbandit s": cpu_seconds(absorb), "nutpie s": peer_seconds}
    show("80 hierarchical arms, 10,000 rows, both compiled beforehand", [row])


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
    run(laplace, horizon, long_log, arms, batch, startup, memory)
