"""A study gives the same numbers wherever it runs, and however often it is interrupted."""

import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pymc as pm
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from helpers import ARM, build, simulate

import bayesbandit as bb
from bayesbandit.studies.trial import Trial

MODEL = bb.models.beta_bernoulli(3)


def mixed_study(**options):
    def custom():
        mean = pm.Normal("mean", **ARM) * pm.Data("x", 0.0)
        pm.CustomDist("reward", mean, logp=lambda y, m: -abs(y - m), random=laplace, **ARM)
        pm.Deterministic("expected_reward", mean, **ARM)

    def laplace(mean, rng, size):
        return rng.laplace(mean, 1, size)

    class Greedy(bb.IndexPolicy):
        def scores(self, now):
            return now.mean()

    model = build(custom)
    return simulate(
        {"mcmc": model, "own": bb.Bandit(bb.models.gaussian(list("ABC")), Greedy())},
        model,
        contexts=lambda rng, n: {"x": rng.random(n)},
        horizon=30,
        replications=25,
        record=True,
        **options,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: ThreadPoolExecutor(3),
        lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    ],
    ids=["threads", "processes"],
)
def test_executor_gives_the_same_result(make):
    with make() as executor:
        xr.testing.assert_identical(mixed_study(executor=executor), mixed_study())


@pytest.mark.slow
def test_dask_survives_the_death_of_a_worker(tmp_path):
    options = {"horizon": 400, "replications": 5000}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as background,
    ):
        victim = min(client.run(os.getpid).values())
        study = background.submit(
            simulate, MODEL, MODEL, executor=client, checkpoint=tmp_path / "study", **options
        )
        while not (study.done() or list(tmp_path.glob("study/*.npz"))):
            time.sleep(0.01)
        psutil.Process(victim).kill()
        assert not study.done()
        xr.testing.assert_identical(study.result(300), simulate(MODEL, MODEL, **options))


STUDY = """
import sys, bayesbandit as bb
model = bb.models.beta_bernoulli(3)
bb.simulate(model, model, horizon=400, replications=5000, random_seed=0, checkpoint=sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_study_resumes(tmp_path, monkeypatch):
    with subprocess.Popen([sys.executable, "-c", STUDY, tmp_path]) as process:
        while process.poll() is None and len(list(tmp_path.glob("*.npz"))) < 3:
            time.sleep(0.005)
        process.kill()
    damaged, *kept = tmp_path.glob("*.npz")
    damaged.write_bytes(damaged.read_bytes()[:100])
    options = {"horizon": 400, "replications": 5000}
    expected, played, play = simulate(MODEL, MODEL, **options), [], Trial.play
    monkeypatch.setattr(Trial, "play", lambda *call: played.append(call) or play(*call))
    xr.testing.assert_identical(simulate(MODEL, MODEL, checkpoint=tmp_path, **options), expected)
    assert 1 < len(played) == 20 - len(kept)


def test_a_study_without_a_seed_resumes_with_its_first(tmp_path):
    options = {"horizon": 9, "replications": 3, "random_seed": None, "checkpoint": tmp_path}
    first = simulate(MODEL, MODEL, **options)
    next(tmp_path.glob("*.npz")).unlink()
    xr.testing.assert_identical(simulate(MODEL, MODEL, **options), first)


@pytest.mark.parametrize(
    "change",
    [
        {"horizon": 10},
        {"random_seed": 1},
        {"delay": 1},
        {"agents": bb.models.beta_bernoulli(3, 1.001)},
        {"agents": bb.Bandit(MODEL, bb.UCB1())},
        {"worlds": pm.do(MODEL, {"p": np.full(3, 0.5)})},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_studys_folder_is_refused(tmp_path, change):
    study = {"agents": MODEL, "worlds": MODEL, "horizon": 9, "replications": 3}
    simulate(**study, checkpoint=tmp_path)
    with pytest.raises(bb.DataError, match="different study"):
        simulate(**study | change, checkpoint=tmp_path)


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(bb.DataError, match="holds other files"):
        simulate(MODEL, MODEL, horizon=9, replications=3, checkpoint=tmp_path)
