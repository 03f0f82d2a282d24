"""How studies, logs and batches of assignments grow."""

from common import cpu_seconds, run, show, simulate  # isort: skip

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import bayesbandit as bb

MODEL = bb.models.beta_bernoulli(10)


def wall_seconds(horizon, replications, executor=None):
    start = time.perf_counter()
    simulate(MODEL, MODEL, horizon=horizon, replications=replications, executor=executor)
    return time.perf_counter() - start


def studies():
    sizes = [(1000, 1000), (1000, 10_000), (10_000, 1000)]
    base, wider, longer = np.min(
        [[wall_seconds(*size) for size in sizes] for _ in range(3)], axis=0
    )
    row = {"base s": base, "10× replications": wider / base, "10× horizon": longer / base}
    show("A study of 1,000 replications of 1,000 rounds, scaled up", [row])


def workers():
    alone = wall_seconds(10_000, 10_000)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        shared = wall_seconds(10_000, 10_000, pool)
    row = {"one core s": alone, "two workers s": shared, "speed-up": alone / shared}
    show("10,000 replications of 10,000 rounds, with the workers' start-up", [row])


def logs():
    rng, rows = np.random.default_rng(0), []
    for labels in (list(range(10)), [f"variant {i}" for i in range(10)]):
        model = bb.models.beta_bernoulli(labels)
        for n in (10**6, 10**7):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "log.csv"
                log = {"arm": rng.choice(labels, n), "reward": rng.integers(2, size=n)}
                pd.DataFrame(log).to_csv(path, index=False)
                jobs = [
                    lambda path=path: pd.read_csv(path),
                    lambda path=path, model=model: bb.Bandit(model).update_from(path),
                ]
                read, load = np.min([list(map(cpu_seconds, jobs)) for _ in range(4)], axis=0)
            rows.append(
                {
                    "labels": type(labels[0]).__name__,
                    "rows": n,
                    "pandas s": read,
                    "bayesbandit s": load,
                    "ratio": load / read,
                }
            )
    show("Loading a CSV into a conjugate bandit", rows)


def assignments():
    rows = []
    for name in ("beta_bernoulli", "hierarchical"):
        bandit, times = bb.Bandit(getattr(bb.models, name)(10), random_seed=0), []
        for arm in range(10):
            bandit.update(arm, 0, repeats=50)
            first = cpu_seconds(bandit.prob_best)
            bandit.update(arm, 1)
            times.append((first, cpu_seconds(lambda bandit=bandit: bandit.assign(100_000))))
        look, assign = 1e3 * np.median(times, axis=0)
        rows.append(
            {"model": name, "prob_best ms": look, "assign ms": assign, "ratio": assign / look}
        )
    show("100,000 assignments, each time after an update", rows)


def sampled_studies():
    """Run it on another release too, to compare them."""
    models = {
        "hierarchical": bb.models.hierarchical(10),
        "student_t": bb.models.student_t(10),
        "logistic": bb.models.logistic(5, 5),
    }
    row = {}
    for name, model in models.items():
        simulate(model, model, horizon=20, replications=2)
        work = partial(simulate, model, model, horizon=1000, replications=100)
        row[name] = cpu_seconds(work) * 1e6 / 100_000
    show("Microseconds a round, in 100 replications of 1,000 rounds on MCMC", [row])


def separable_studies():
    def microseconds(model, inference, replications):
        play = partial(simulate, bb.Bandit(model, inference=inference), model, horizon=1000)
        play(replications=1)
        return cpu_seconds(partial(play, replications=replications)) * 1e3 / replications

    rows = []
    for name in "mixture_prior", "spike_and_slab":
        model = getattr(bb.models, name)(10)
        grid, sampled = microseconds(model, "quadrature", 500), microseconds(model, "mcmc", 10)
        rows.append({"model": name, "quadrature": grid, "mcmc": sampled, "ratio": sampled / grid})
    show("Microseconds a round, in studies of 1,000 rounds", rows)


def stopping():
    """A rule that never fires is asked about every replication to the end."""

    def rule(level):
        return lambda now: now.prob_best().max(axis=1) > level

    rows = []
    for name, n_arms, batch in [
        *(("beta_bernoulli", 3, batch) for batch in (1, 10)),
        *((name, 10, 10) for name in ("beta_bernoulli", "gaussian", "mixture_prior")),
        *((name, 4, 10) for name in ("hierarchical_gaussian", "dirichlet_categorical")),
        ("hierarchical", 10, 10),
    ]:
        model = getattr(bb.models, name)(n_arms)
        play = partial(simulate, model, model, horizon=300, batch=batch)
        play(replications=2, stop=rule(1))
        play = partial(play, replications=50 if name == "hierarchical" else 1000)
        plain, *times = (cpu_seconds(partial(play, stop=s)) for s in (None, rule(0.95), rule(1)))
        ratios = {"at 95%": times[0] / plain, "never": times[1] / plain}
        rows.append({"model": name, "arms": n_arms, "batch": batch} | ratios)
    show("A study with a stopping rule, beside one without", rows)


def contexts():
    rng, row = np.random.default_rng(0), {}
    x, columns = rng.standard_normal((10_000, 5)), [f"x_{i}" for i in range(5)]
    log = pd.DataFrame(x[:500], columns=columns).assign(arm=np.arange(500) % 5)
    for name in "linear", "logistic":
        bandit = bb.Bandit(getattr(bb.models, name)(5, 5), context=["x"], random_seed=0)
        bandit.update_from(log.assign(reward=rng.integers(2, size=500)), context={"x": columns})
        bandit.assign(10, {"x": x[:10]})
        bandit.update(0, 1, {"x": x[0]})
        row[name] = cpu_seconds(partial(bandit.assign, len(x), {"x": x}))
    show("Seconds to assign 10,000 distinct contexts, after an update", [row])


if __name__ == "__main__":
    run(sampled_studies, separable_studies, stopping, contexts, studies, workers, logs, assignments)
