"""Play chunks of trials, here or on an executor."""

from collections.abc import Generator, Sequence
from concurrent.futures import Executor, as_completed
from functools import lru_cache
from typing import Any

import cloudpickle
import numpy as np
from threadpoolctl import threadpool_limits

from bayesbandit.studies.trial import Trial

type Task = tuple[int, range]
"""The position of a trial, and the replications to play."""


def as_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):  # A Dask Client.
        return executor.get_executor(pure=False)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures executor or a Dask Client, not {executor!r}."
        )
    return executor


def play_all(
    trials: Sequence[Trial], tasks: Sequence[Task], executor: Executor | None
) -> Generator[tuple[Task, dict[str, np.ndarray]]]:
    """Yield each task with its results, in the order in which they finish."""
    # More threads would only compete with the workers, and could change the order of sums.
    with threadpool_limits(1):
        if executor is None:
            for position, chunk in tasks:
                yield (position, chunk), trials[position].play(chunk)
            return
        # cloudpickle also carries the lambdas and classes that are defined in a notebook.
        dumped = [cloudpickle.dumps(trial) for trial in trials]
        futures = {
            executor.submit(_play, dumped[position], chunk): (position, chunk)
            for position, chunk in tasks
        }
        try:
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        finally:
            for future in futures:
                future.cancel()


def _play(dumped: bytes, chunk: range) -> dict[str, np.ndarray]:
    trial = _loaded(dumped)
    with threadpool_limits(1):
        return trial.play(chunk)


@lru_cache(maxsize=8)
def _loaded(dumped: bytes) -> Trial:
    return cloudpickle.loads(dumped)
