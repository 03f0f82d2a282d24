"""Run a study, here or on an executor, or play one of its replications round by round."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import closing
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from threadpoolctl import threadpool_limits

from bayesbandit import __version__
from bayesbandit.bandit.live import Bandit
from bayesbandit.errors import whole_number
from bayesbandit.log.record import Log
from bayesbandit.output import progress_bar
from bayesbandit.policies.slates import Slate
from bayesbandit.randomness import RandomSeed, root_seed
from bayesbandit.studies.checkpoints import Checkpoint, replay
from bayesbandit.studies.design import MAX_HORIZON, Record, Schedule, Side, Stop, check_size
from bayesbandit.studies.planning import Planner
from bayesbandit.studies.recording import OVER_TIME, Round
from bayesbandit.studies.results import StudyCollector
from bayesbandit.studies.trial import Trial
from bayesbandit.studies.world import ArmSource, ContextSource

# The position of a trial, and any further arguments of the work.
type Task = tuple[int, *tuple[Any, ...]]


def simulate(
    agents: Mapping[str, Any] | Any,
    worlds: Mapping[str, Any] | Any,
    *,
    horizon: int,
    replications: int,
    contexts: ContextSource | None = None,
    outcomes: Sequence[str] | None = None,
    available: ArmSource | None = None,
    slate: int | Slate | None = None,
    batch: int = 1,
    delay: int | str = 0,
    episodes: int = 1,
    shared: Sequence[str] | None = None,
    stop: Stop | None = None,
    record: Record | Sequence[Record] = False,
    random_seed: RandomSeed = None,
    executor: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Play every agent in every world. All meet the same θ*, contexts and reward noise.

    Parameters
    ----------
    agents : dict
        By name: a ``Bandit``, which is left untouched; a model, for Thompson sampling on it; or a
        ``Sweep`` of either.
    worlds : dict
        By name: a model, from whose prior each replication draws θ*; a ``Bandit``, from whose
        posterior it does; or a ``Sweep`` of either.
    horizon : int
        The rounds in each run.
    replications : int
        The runs of each agent in each world.
    contexts : function, dict or DataFrame, optional
        ``contexts(rng, n)`` gives a table with a row for each round, in order. From a table, rows
        are drawn at random. The default is the models' own ``contexts``, or a bandit's history.
    outcomes : list of str, optional
        What the models draw each round. By default, what they or the bandits name themselves.
    available : function, table or list, optional
        A mask shaped (round, arm), or a list of arms for each round, or a function
        ``available(rng, n)`` that draws either. One list of arms holds in every round.
    slate : int or Slate, optional
        Each round plays a set of arms, and regret is measured against the best set.
    batch : int
        Agents update every ``batch`` rounds.
    delay : int or str
        How many rounds late a reward arrives, or the name of the world's outcome that says so.
    episodes, shared : int, list of str
        Play so many experiments in a row, each of ``horizon`` rounds. The world keeps the
        variables in ``shared`` and redraws the rest, and agents keep what they learnt of them.
    stop : function, optional
        After each batch it gets a policy's ``now`` for the replications that are still running,
        and gives a flag for each. One that stops plays its recommended arm, and learns no more.
    record : bool, "rounds", "truth", or a list of them
        True also records what the agents knew: entropy, information ratio, intervals and ranks.
        "rounds" keeps the arm that each round ``played``, and its ``reward``. "truth" keeps each
        of the world's parameters, as ``truth_NAME``.
    random_seed : int or numpy.random.Generator, optional
        Makes the result repeatable.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        The result does not depend on it.
    checkpoint : path, optional
        A folder that keeps finished work. Call again with the same arguments to resume.
    progressbar : bool
        Show one on standard error.

    Returns
    -------
    xarray.Dataset
        ``regret(world, agent, replication, t)``, ``pulls(world, agent, replication, arm)``,
        ``true_value``, ``recommended``, ``simple_regret``, ``settled_wrong``, ``regret_bound``
        where a bound covers the agent, and with ``stop``, ``stopped_at``.
    """
    schedule = Schedule.checked(horizon, batch, delay, record, slate, episodes, stop)
    replications, executor = whole_number("replications", replications), as_executor(executor)
    sides = Side("world", worlds), Side("agent", agents)
    runs = sides[0].size * sides[1].size * replications * schedule.episodes
    check_size(runs * len(schedule.checkpoints) * (1 + len(OVER_TIME) * (True in schedule.record)))
    store = None if checkpoint is None else Checkpoint(checkpoint)
    seed = root_seed(store.seed if store and random_seed is None else random_seed)

    available = list(available) if isinstance(available, Iterator) else available
    names = _names("outcomes", outcomes), _names("shared", shared)
    trials = Planner(*sides, schedule, seed, replications, contexts, available, *names).trials()
    for trial in trials:
        world = trial.world.problem
        size = 3 * len(world.arms) + ("truth" in schedule.record) * world.layout.size
        if "rounds" in schedule.record:
            size += schedule.horizon * schedule.slots * (1 + 2 * world.outcomes.layout.size)
        check_size(max(runs * size, schedule.horizon * trial.numbers_per_round))
    if store:
        replays = sorted(run_all(replay, trials, [(i,) for i in range(len(trials))], executor))
        store.claim(trials, [digest for _, digest in replays], replications, seed)
    study = StudyCollector(sides, trials, replications)
    with progress_bar("Simulating", len(trials) * replications, progressbar) as advance:
        tasks: list[Task] = []
        for position, trial in enumerate(trials):
            for chunk in trial.chunks(replications):
                if store and (results := store.load(position, chunk)):
                    study.put(position, chunk, results)
                    advance(len(chunk))
                else:
                    tasks.append((position, chunk))
        with closing(run_all(Trial.play, trials, tasks, executor)) as finished:
            for (position, chunk), results in finished:
                if store:
                    store.save(position, chunk, results)
                study.put(position, chunk, results)
                advance(len(chunk))
    settings = {"horizon": schedule.horizon, "batch": schedule.batch, "delay": schedule.delay}
    settings |= {} if slate is None else {"slate": repr(schedule.slate)}
    return study.dataset().assign_attrs(
        settings, random_seed=str(seed), bayesbandit_version=__version__
    )


def _names(argument: str, given: Any) -> list[str]:
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of the variables' names, not {given!r}.")
    return names


class Played(NamedTuple):
    """``rounds`` suits ``update_from``. ``true_values`` are the arms' in the last round."""

    rounds: pd.DataFrame
    regret: float
    true_values: np.ndarray


def play(
    bandit: Bandit,
    world: pm.Model | Bandit,
    *,
    horizon: int,
    contexts: ContextSource | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> Played:
    """One replication of ``simulate``, with its log. The bandit is left untouched.

    Parameters
    ----------
    bandit : Bandit
        The agent, which starts from what it has seen.
    world : pymc.Model or Bandit
        θ* is drawn from a model's prior, or from a bandit's posterior.
    horizon : int
        The rounds to play.
    contexts, random_seed, progressbar
        As for ``simulate``.
    """
    schedule = Schedule(whole_number("horizon", horizon, 1, MAX_HORIZON))
    sides = Side("world", world), Side("agent", bandit)
    [trial] = Planner(*sides, schedule, root_seed(random_seed), contexts=contexts).trials()
    log, true_values = Log(trial.agent.problem, 1.0), np.empty(len(bandit.arms))
    with progress_bar("Playing", horizon, progressbar) as advance:

        def note(this: Round) -> None:
            log.stage_one(this.arms[0, 0], this.rows.outcomes[0, 0], 1, this.rows.contexts[0])
            log.end, true_values[:] = (this.t, this.t), this.truth[0]
            advance(1)

        regret = trial.watch(range(1), note)["regret"]
    return Played(log.to_frame(), float(regret[0, 0, -1]), true_values)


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
    with threadpool_limits(1):
        return work(cloudpickle.loads(dumped), *arguments)
