import gc
import os
from pathlib import Path

import matplotlib
import pytensor
import pytest
from threadpoolctl import threadpool_limits

from bayesbandit.inference import laplace, sampling
from bayesbandit.inference.posterior import Posterior

matplotlib.use("Agg")
# Neither a stack for each of PyTensor's variables, nor a sweep of every import, tests anything.
pytensor.config.traceback__limit = 0


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _one_thread_per_worker():
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("BAYESBANDIT_DATA")
    if not folder:
        pytest.skip("Set BAYESBANDIT_DATA to a folder with the files in docs/architecture.md.")
    return Path(folder)


@pytest.fixture
def nuts_costs_nothing(monkeypatch):
    """So that it takes over from the particles at their first tempering, even in a small model."""
    for name in "_COMPILING", "_WARM_UP":
        monkeypatch.setattr(sampling, name, 0)
    monkeypatch.setattr(laplace, "MOST_COORDINATES", 0)


@pytest.fixture
def count_twice(monkeypatch):
    """Plants that bug in every engine, when it is called."""
    observe = Posterior.observe

    def twice(self, rows, discount=1.0):
        observe(self, rows.with_weight(2 * rows.weight), discount)

    return lambda: monkeypatch.setattr(Posterior, "observe", twice)
