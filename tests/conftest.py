import os
from pathlib import Path

import matplotlib
import pytest
from threadpoolctl import threadpool_limits

matplotlib.use("Agg")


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
