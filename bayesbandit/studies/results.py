"""A study's labelled Dataset, and the tables that compare its agents."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from bayesbandit.analysis.datasets import labelled
from bayesbandit.errors import number_in
from bayesbandit.policies.slates import NO_ARM
from bayesbandit.schema.labels import listing
from bayesbandit.studies.design import Side
from bayesbandit.studies.recording import OUTCOME, blank_for, pad_to
from bayesbandit.studies.trial import Trial
from bayesbandit.theory.bounds import BOUNDS, agent_bounds

_RUNS = ("replication", "episode")
_CI_PROB = 0.95


class StudyCollector:
    """Arrays are shaped (world, agent, sweeps..., replication, episode, ...)."""

    def __init__(self, sides: tuple[Side, Side], trials: list[Trial], replications: int) -> None:
        swept = sides[0].coords | sides[1].coords
        self._grid = {"world": swept.pop("world"), "agent": swept.pop("agent")} | swept
        self._cells = np.empty([*map(len, self._grid.values())], dtype=int)  # Each one's trial.
        for position, trial in enumerate(trials):
            self._cells[*(trial.place.get(dim, slice(None)) for dim in self._grid)] = position
        self._trials, self._replications = trials, replications
        self._arms, self._schedule = trials[0].world.problem.arms, trials[0].schedule
        self._arrays: dict[str, np.ndarray] = {}

    def put(self, position: int, chunk: range, results: Mapping[str, np.ndarray]) -> None:
        trial = self._trials[position]
        order = trial.order.argsort()[trial.world.problem.arms.places(self._arms.labels)]
        for name, values in results.items():
            if _last_dims(name) == ["arm"]:
                values = values[..., order]
            elif name in ("played", "recommended"):
                values = np.where(values == NO_ARM, NO_ARM, np.argsort(order)[values])
            if name not in self._arrays:
                shape = (*self._cells.shape, self._replications, *values.shape[1:])
                self._arrays[name] = np.full(shape, blank_for(values), values.dtype)
            array = self._arrays[name] = pad_to(self._arrays[name], values.shape[-1])
            array[self._cells == position, chunk.start : chunk.stop] = pad_to(
                values, array.shape[-1]
            )

    def dataset(self) -> xr.Dataset:
        schedule, t = self._schedule, self._schedule.checkpoints
        bounds = np.full((len(self._trials), len(BOUNDS), len(t)), np.nan)
        for own, trial in zip(bounds, self._trials, strict=True):
            if trial.is_textbook:
                own[:] = agent_bounds(trial.agent, trial.world.problem, t)
        leading = [*self._grid, *_RUNS]
        arrays = {name: a for name, a in self._arrays.items() if not name.startswith(OUTCOME)}
        variables = {name: (leading + _last_dims(name), a) for name, a in arrays.items()}
        variables["regret_bound"] = [*self._grid, "bound", "t"], bounds[self._cells]
        coords = {"replication": np.arange(self._replications), "t": t}
        coords |= {"arm": self._arms.storable, "bound": np.array(list(BOUNDS))}
        coords["episode"] = np.arange(1, schedule.episodes + 1)
        lone = ["episode"] if schedule.episodes == 1 else []
        variables["recommended"] = leading, self._labels(arrays["recommended"])
        if "rounds" in schedule.record:
            dims, played = variables["played"]
            # Of all worlds, in an order that does not depend on which finished first.
            each = (trial.world.problem.outcomes.all_columns for trial in self._trials)
            columns = list(dict.fromkeys(chain(*each)))
            rewards = [pad_to(self._arrays[OUTCOME + c], played.shape[-1]) for c in columns]
            variables["played"] = dims, self._labels(played)
            variables["reward"] = [*dims, "outcome"], np.stack(rewards, axis=-1)
            coords |= {"round": np.arange(1, schedule.horizon + 1), "outcome": np.array(columns)}
            lone += ["slot"] * (schedule.slate is None) + ["outcome"] * (len(columns) == 1)
        study = xr.Dataset(variables, self._grid | coords)
        truths = self._truths() if "truth" in schedule.record else {}
        return study.assign(truths).squeeze(lone, drop=True)

    def _truths(self) -> Mapping[Hashable, xr.DataArray]:
        """NaN where a world lacks a parameter, or some of its labels, that another has."""
        worlds, parts = list(dict.fromkeys(trial.world for trial in self._trials)), []
        which = np.array([worlds.index(trial.world) for trial in self._trials])[self._cells]
        for world in worlds:
            episodes = (replace(world, episode=i) for i in range(self._schedule.episodes))
            truths = np.stack([own.truths(range(self._replications)) for own in episodes], axis=1)
            named = labelled(world.problem, world.problem.layout.named(truths), _RUNS)
            parts.append(named.drop_vars(_RUNS, errors="ignore"))
        joined = xr.concat(parts, "truth", join="outer", data_vars="all", coords="minimal")
        taken = {*joined.dims} & {*self._grid, "t", "bound", "round", "slot", "outcome"}
        joined = joined.rename({dim: f"{dim}_of_truth" for dim in taken})
        by_cell = joined.isel(
            truth=xr.DataArray(which, dims=list(self._grid)), missing_dims="ignore"
        )
        return {f"truth_{name}": values for name, values in by_cell.items()}

    def _labels(self, played: np.ndarray) -> np.ndarray:
        """Text is held by reference, since a label may be long."""
        labels = self._arms.storable
        is_text = labels.dtype.kind == "U"
        if (played == NO_ARM).any():
            labels = np.append(labels, "" if is_text else np.nan)
        return (labels.astype(object) if is_text else labels)[played]


def _last_dims(name: str) -> list[str]:
    if name in ("settled_wrong", "recommended", "simple_regret", "stopped_at"):
        return []
    if name == "played" or name.startswith(OUTCOME):
        return ["round", "slot"]
    return ["arm"] if name in ("pulls", "true_value", "rank") else ["t"]


def final_regret(study: xr.Dataset) -> xr.DataArray:
    """At the horizon, summed over any episodes. A run that ``where`` has masked stays NaN."""
    if not isinstance(study, xr.Dataset) or "regret" not in study:
        raise TypeError("Expected the Dataset that simulate returns.")
    regret = study["regret"]
    regret = regret.isel(t=-1, drop=True) if "t" in regret.dims else regret.drop_vars("t")
    regret = _over_episodes(regret).sum("episode", skipna=False)
    for dim in ("agent", "world"):
        regret = regret if dim in regret.dims else regret.expand_dims(dim)
    return regret.transpose("world", "agent", ...)


def _over_episodes(array: xr.DataArray) -> xr.DataArray:
    return array if "episode" in array.dims else array.expand_dims("episode")


def dims_of(role: str, array: xr.DataArray) -> list[Hashable]:
    """The dimension of agents or of worlds, with those of their sweeps."""
    return [dim for dim in array.dims if str(dim).partition("_")[0] == role]


def _standard_error(array: xr.DataArray) -> xr.DataArray:
    """Of the mean over the replications that are not NaN."""
    n, squares = array.count("replication"), (array - array.mean("replication")) ** 2
    return (squares.sum("replication") / (n * (n - 1)).where(n > 1)) ** 0.5


def margin(array: xr.DataArray, ci_prob: float = _CI_PROB) -> xr.DataArray:
    """Half the width of Student's interval for the mean over replications."""
    freedom = array.count("replication") - 1
    return _standard_error(array) * stats.t.isf((1 - ci_prob) / 2, freedom)


def against(regret: xr.DataArray, baseline: str | Mapping[str, Any]) -> xr.DataArray:
    """Each agent's regret less the baseline's, paired by replication."""
    where = baseline if isinstance(baseline, Mapping) else {"agent": baseline}
    for dim, label in where.items():
        if dim not in regret.dims or label not in regret.indexes[dim]:
            choices = listing(
                regret[dim].values.tolist() if dim in regret.dims else dims_of("agent", regret)
            )
            raise ValueError(
                f"The baseline {dim}={label!r} is not in the study. Choose from {choices}."
            )
    return regret - regret.sel(where, drop=True)


def summarize(
    study: xr.Dataset, baseline: str | Mapping[str, Any] | None = None, ci_prob: float = _CI_PROB
) -> pd.DataFrame:
    """Regret at the horizon, summed over any episodes, by world and agent.

    Parameters
    ----------
    study : xarray.Dataset
        From ``simulate``.
    baseline : str or dict, optional
        An agent's name, or its coordinates in a sweep, such as ``{"agent_sigma": 1}``. Each
        agent's ``difference`` from it is paired by replication.
    ci_prob : float
        How often the interval of a difference should hold the truth.

    Returns
    -------
    DataFrame
        The mean ``regret`` and its ``se``, quantiles over replications, and ``wrong_arm``: the
        share of runs that recommend an arm which is not the best. Then the mean ``simple_regret``
        and, with ``stop``, the share that ``stopped`` and their mean ``stopped_at``.
    """
    ci_prob, regret = number_in("ci_prob", ci_prob, "(0, 1)"), final_regret(study)
    columns = {"regret": regret.mean("replication"), "se": _standard_error(regret)}
    for name, level in {"q5": 0.05, "q50": 0.5, "q95": 0.95}.items():
        columns[name] = regret.quantile(level, "replication").drop_vars("quantile")
    # A study that an earlier release saved has no recommendations.
    gaps = study.get("simple_regret", study["settled_wrong"])
    runs = {
        "wrong_arm": (gaps > 0).where(gaps.notnull()),
        "simple_regret": study.get("simple_regret"),
    }
    if "stopped_at" in study:
        has_stopped = study["stopped_at"].notnull().where(study["settled_wrong"].notnull())
        runs |= {"stopped": has_stopped, "stopped_at": study["stopped_at"]}
    for name, values in runs.items():
        if values is not None:
            values = _over_episodes(values).reset_coords(drop=True)
            columns[name] = values.mean(_RUNS)
            if name in study:
                columns[f"{name}_se"] = _standard_error(values.mean("episode"))
    if baseline is not None:
        difference = against(regret, baseline)
        mean, reach = difference.mean("replication"), margin(difference, ci_prob)
        columns.update(difference=mean, difference_lb=mean - reach, difference_ub=mean + reach)
    return xr.Dataset(columns).to_dataframe(dim_order=columns["regret"].dims)[list(columns)]


def rank_priors(study: xr.Dataset) -> pd.DataFrame:
    """The agents in order of their worst mean regret over the worlds, the safest first.

    ``worst_excess`` is the most that an agent loses, in any world, to the best agent there.
    """
    table, regret = summarize(study), final_regret(study)
    agents, worlds = dims_of("agent", regret), dims_of("world", regret)
    table["excess"] = table["regret"] - table.groupby(worlds)["regret"].transform("min")
    by_agent = table.groupby(agents, sort=False)
    worst = table.loc[by_agent["regret"].idxmax(), ["regret", "se"]].reset_index(worlds)
    worst["worst_excess"] = by_agent["excess"].max()
    ordered = worst[["regret", "se", *worlds, "worst_excess"]].sort_values("regret")
    return ordered.rename(columns={name: f"worst_{name}" for name in ["regret", *worlds]})
