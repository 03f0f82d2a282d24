"""A grid of agents by worlds, as a labelled Dataset."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import xarray as xr

from bayesbandit import __version__
from bayesbandit.arguments import whole_number
from bayesbandit.policies.slates import Slate
from bayesbandit.progress import progress_bar
from bayesbandit.randomness import RandomSeed, root_seed
from bayesbandit.studies.checkpoints import Checkpoint, replay
from bayesbandit.studies.execution import Task, as_executor, run_all
from bayesbandit.studies.planning import Request, plan
from bayesbandit.studies.recording import OVER_TIME
from bayesbandit.studies.results import Collection
from bayesbandit.studies.schedule import Record, Schedule, check_size
from bayesbandit.studies.sources import ArmSource, ContextSource
from bayesbandit.studies.sweep import Side
from bayesbandit.studies.trial import Trial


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
    record: Record = False,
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
    record : bool or "rounds"
        True also records what the agents knew: entropy, information ratio, intervals and ranks.
        "rounds" keeps the arm that each round ``played``, and its ``reward``.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        The result does not depend on it.
    checkpoint : path, optional
        A folder that keeps finished work. Call again with the same arguments to resume.

    Returns
    -------
    xarray.Dataset
        ``regret(world, agent, replication, t)``, ``pulls(world, agent, replication, arm)``,
        ``true_value``, ``settled_wrong``, and ``regret_bound`` where a bound covers the agent.
    """
    schedule = Schedule.checked(horizon, batch, delay, record, slate, episodes)
    replications, executor = whole_number("replications", replications), as_executor(executor)
    sides = Side("world", worlds), Side("agent", agents)
    runs = sides[0].size * sides[1].size * replications * schedule.episodes
    check_size(runs * len(schedule.checkpoints) * (1 + len(OVER_TIME) * (schedule.record is True)))
    store = None if checkpoint is None else Checkpoint(checkpoint)
    seed = root_seed(store.seed if store and random_seed is None else random_seed)

    if isinstance(available, Iterator):
        available = list(available)
    names = _names("outcomes", outcomes), _names("shared", shared)
    request = Request(schedule, seed, replications, contexts, available, *names)
    trials, places = plan(*sides, request)
    check_size(runs * len(trials[0].world.problem.arms) * 3)
    check_size(schedule.horizon * max(trial.numbers_per_round for trial in trials))
    if schedule.record == "rounds":
        per_slot = 1 + 2 * max(trial.world.problem.outcomes.layout.size for trial in trials)
        check_size(runs * schedule.horizon * schedule.slots * per_slot)
    if store:
        replays = sorted(run_all(replay, trials, [(i,) for i in range(len(trials))], executor))
        store.claim(trials, [digest for _, digest in replays], replications, seed)
    study = Collection(sides, trials, places, replications)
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
