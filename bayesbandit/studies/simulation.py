"""A grid of agents by worlds, as a labelled Dataset."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
import xarray as xr

from bayesbandit import __version__
from bayesbandit.arguments import whole_number
from bayesbandit.progress import progress_bar
from bayesbandit.randomness import RandomSeed, root_seed
from bayesbandit.studies.checkpoints import Checkpoint, replay
from bayesbandit.studies.execution import Task, as_executor, run_all
from bayesbandit.studies.planning import plan
from bayesbandit.studies.recording import OVER_TIME
from bayesbandit.studies.sweep import Side
from bayesbandit.studies.trial import Schedule, Trial
from bayesbandit.studies.world import ContextSource
from bayesbandit.theory.bounds import BOUNDS, agent_bounds

MAX_HORIZON = 100_000_000
MAX_NUMBERS = 500_000_000


def simulate(
    agents: Mapping[str, Any] | Any,
    worlds: Mapping[str, Any] | Any,
    *,
    horizon: int,
    replications: int,
    contexts: ContextSource | None = None,
    batch: int = 1,
    delay: int = 0,
    record: bool = False,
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
        By name: a model, from whose prior each replication draws θ*, or a ``Sweep`` of models.
    contexts : function or dict, optional
        ``contexts(rng, n)`` gives a dict of arrays with a row for each round, in order. From a
        dict of arrays, rows are drawn at random. The default is the models' own ``contexts``.
    batch, delay : int
        Agents update every ``batch`` rounds, and a reward arrives ``delay`` rounds late.
    record : bool
        Also record what the agents knew: entropy, information ratio, intervals and ranks.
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
    horizon, batch = whole_number("horizon", horizon, 1, MAX_HORIZON), whole_number("batch", batch)
    schedule = Schedule(horizon, batch, whole_number("delay", delay, 0), bool(record))
    replications, executor = whole_number("replications", replications), as_executor(executor)
    sides = Side("world", worlds), Side("agent", agents)
    runs = sides[0].size * sides[1].size * replications
    _check_size(runs * len(schedule.checkpoints) * (1 + len(OVER_TIME) * schedule.record))
    store = None if checkpoint is None else Checkpoint(checkpoint)
    seed = root_seed(store.seed if store and random_seed is None else random_seed)

    trials, places = plan(*sides, contexts, schedule, seed)
    _check_size(runs * len(trials[0].world.problem.arms) * 3)
    _check_size(schedule.horizon * max(trial.n_context_columns for trial in trials))
    if store:
        replays = sorted(run_all(replay, trials, [(i,) for i in range(len(trials))], executor))
        store.claim([digest for _, digest in replays], replications, seed)
    study = _Results(sides, trials, places, replications)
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
    return study.dataset().assign_attrs(
        settings, random_seed=str(seed), bayesbandit_version=__version__
    )


def _check_size(numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"The study would hold {numbers:,} numbers at once; the limit is {MAX_NUMBERS:,}. "
            "Use fewer replications, agents, worlds or context rows, or run it in parts."
        )


class _Results:
    def __init__(
        self,
        sides: tuple[Side, Side],
        trials: list[Trial],
        places: list[dict[str, int]],
        replications: int,
    ) -> None:
        swept = sides[0].coords | sides[1].coords
        self._grid = {"world": swept.pop("world"), "agent": swept.pop("agent")} | swept
        self._shape = tuple(map(len, self._grid.values()))
        self._places = [tuple(p.get(dim, slice(None)) for dim in self._grid) for p in places]
        self._trials, self._replications = trials, replications
        self._arms = trials[0].world.problem.arms
        self._arrays: dict[str, np.ndarray] = {}

    def put(self, position: int, chunk: range, results: Mapping[str, np.ndarray]) -> None:
        own = self._trials[position].world.problem.arms.by_text
        order = [own[label] for label in self._arms.by_text]
        for name, values in results.items():
            if name not in self._arrays:
                shape = (*self._shape, self._replications, *values.shape[1:])
                self._arrays[name] = np.empty(shape, values.dtype)
            where = (*self._places[position], slice(chunk.start, chunk.stop))
            self._arrays[name][where] = values[:, order] if _last_dim(name) == ["arm"] else values

    def dataset(self) -> xr.Dataset:
        t = self._trials[0].schedule.checkpoints
        bounds = np.full((*self._shape, len(BOUNDS), len(t)), np.nan)
        for trial, place in zip(self._trials, self._places, strict=True):
            if (trial.schedule.batch, trial.schedule.delay, len(trial.known)) == (1, 0, 0):
                bounds[place] = agent_bounds(trial.agent, trial.world.problem, t)
        leading = [*self._grid, "replication"]
        variables = {name: (leading + _last_dim(name), a) for name, a in self._arrays.items()}
        variables["regret_bound"] = [*self._grid, "bound", "t"], bounds
        coords = {"replication": np.arange(self._replications), "t": t}
        coords |= {"arm": self._arms.storable, "bound": np.array(list(BOUNDS))}
        return xr.Dataset(variables, self._grid | coords)


def _last_dim(name: str) -> list[str]:
    if name == "settled_wrong":
        return []
    return ["arm"] if name in ("pulls", "true_value", "rank") else ["t"]
