"""Gather the chunks of a study into a labelled Dataset."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from bayesbandit.policies.slates import NO_ARM
from bayesbandit.studies.recording import OUTCOME, blank_for, pad_to
from bayesbandit.studies.sweep import Side
from bayesbandit.studies.trial import Trial
from bayesbandit.theory.bounds import BOUNDS, agent_bounds


class Collection:
    """Arrays are shaped (world, agent, sweeps..., replication, episode, ...)."""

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
        self._arms, self._schedule = trials[0].world.problem.arms, trials[0].schedule
        self._arrays: dict[str, np.ndarray] = {}

    def put(self, position: int, chunk: range, results: Mapping[str, np.ndarray]) -> None:
        own = self._trials[position].world.problem.arms.by_text
        order = np.array([own[label] for label in self._arms.by_text])
        where = (*self._places[position], slice(chunk.start, chunk.stop))
        for name, values in results.items():
            if _last_dims(name) == ["arm"]:
                values = values[..., order]
            elif name == "played":
                values = np.where(values == NO_ARM, NO_ARM, np.argsort(order)[values])
            if name not in self._arrays:
                shape = (*self._shape, self._replications, *values.shape[1:])
                self._arrays[name] = np.full(shape, blank_for(values), values.dtype)
            array = self._arrays[name] = pad_to(self._arrays[name], values.shape[-1])
            array[where] = pad_to(values, array.shape[-1])

    def dataset(self) -> xr.Dataset:
        schedule, t = self._schedule, self._schedule.checkpoints
        bounds = np.full((*self._shape, len(BOUNDS), len(t)), np.nan)
        for trial, place in zip(self._trials, self._places, strict=True):
            if trial.is_textbook:
                bounds[place] = agent_bounds(trial.agent, trial.world.problem, t)
        leading = [*self._grid, "replication", "episode"]
        arrays = {name: a for name, a in self._arrays.items() if not name.startswith(OUTCOME)}
        variables = {name: (leading + _last_dims(name), a) for name, a in arrays.items()}
        variables["regret_bound"] = [*self._grid, "bound", "t"], bounds
        coords = {"replication": np.arange(self._replications), "t": t}
        coords |= {"arm": self._arms.storable, "bound": np.array(list(BOUNDS))}
        coords["episode"] = np.arange(1, schedule.episodes + 1)
        lone = ["episode"] if schedule.episodes == 1 else []
        if schedule.record == "rounds":
            dims, played = variables["played"]
            columns = self._outcome_columns()
            rewards = [pad_to(self._arrays[OUTCOME + c], played.shape[-1]) for c in columns]
            variables["played"] = dims, self._labels(played)
            variables["reward"] = [*dims, "outcome"], np.stack(rewards, axis=-1)
            coords |= {"round": np.arange(1, schedule.horizon + 1), "outcome": np.array(columns)}
            lone += ["slot"] * (schedule.slate is None) + ["outcome"] * (len(columns) == 1)
        return xr.Dataset(variables, self._grid | coords).squeeze(lone, drop=True)

    def _outcome_columns(self) -> list[str]:
        """Of all worlds, in an order that does not depend on which finished first."""
        each = (trial.world.problem.outcomes for trial in self._trials)
        return list(dict.fromkeys(c for own in each for n in own.names for c in own.columns(n)))

    def _labels(self, played: np.ndarray) -> np.ndarray:
        """Text is held by reference, since a label may be long."""
        labels = self._arms.storable
        is_text = labels.dtype.kind == "U"
        if (played == NO_ARM).any():
            labels = np.append(labels, "" if is_text else np.nan)
        return (labels.astype(object) if is_text else labels)[played]


def _last_dims(name: str) -> list[str]:
    if name == "settled_wrong":
        return []
    if name == "played" or name.startswith(OUTCOME):
        return ["round", "slot"]
    return ["arm"] if name in ("pulls", "true_value", "rank") else ["t"]
