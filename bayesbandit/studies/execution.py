"""Work on trials, here or on an executor."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, as_completed
from functools import lru_cache
from typing import Any

import cloudpickle
from threadpoolctl import threadpool_limits

from bayesbandit.studies.trial import Trial

type Task = tuple[int, *tuple[Any, ...]]
"""The position of a trial, and any further arguments of the work."""


def as_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):  # A Dask Client.
        return executor.get_executor(pure=False)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures executor or a Dask Client, not {executor!r}."
        )
    return executor


def run_all[T](
    work: Callable[..., T],
    trials: Sequence[Trial],
    tasks: Sequence[Task],
    executor: Executor | None,
) -> Generator[tuple[Task, T]]:
    """Yield each task with its result, in the order in which they finish."""
    # More threads would only compete with the workers, and could change the order of sums.
    with threadpool_limits(1):
        if executor is None:
            for task in tasks:
                yield task, work(trials[task[0]], *task[1:])
            return
        # cloudpickle also carries the lambdas and classes that are defined in a notebook.
        dumped = [cloudpickle.dumps(trial) for trial in trials]
        futures = {executor.submit(_run, work, dumped[task[0]], *task[1:]): task for task in tasks}
        try:
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        finally:
            for future in futures:
                future.cancel()


def _run[T](work: Callable[..., T], dumped: bytes, *arguments: Any) -> T:
    trial = _loaded(dumped)
    with threadpool_limits(1):
        return work(trial, *arguments)


@lru_cache(maxsize=8)
def _loaded(dumped: bytes) -> Trial:
    return cloudpickle.loads(dumped)
