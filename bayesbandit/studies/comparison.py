"""Tables that compare the agents of a study."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from bayesbandit.arguments import number_in
from bayesbandit.schema.arms import listing


def final_regret(study: xr.Dataset) -> xr.DataArray:
    """At the horizon, summed over any episodes."""
    if not isinstance(study, xr.Dataset) or "regret" not in study:
        raise TypeError("Expected the Dataset that simulate returns.")
    regret = study["regret"]
    regret = regret.isel(t=-1, drop=True) if "t" in regret.dims else regret.drop_vars("t")
    regret = _over_episodes(regret).sum("episode")
    for dim in ("agent", "world"):
        regret = regret if dim in regret.dims else regret.expand_dims(dim)
    return regret.transpose("world", "agent", ...)


def _over_episodes(array: xr.DataArray) -> xr.DataArray:
    return array if "episode" in array.dims else array.expand_dims("episode")


def dims_of(role: str, array: xr.DataArray) -> list[Hashable]:
    """The dimension of agents or of worlds, with those of their sweeps."""
    return [dim for dim in array.dims if str(dim).partition("_")[0] == role]


def standard_error(array: xr.DataArray) -> xr.DataArray:
    n = array.sizes["replication"]
    spread = array.std("replication", ddof=1) if n > 1 else array.mean("replication") * np.nan
    return spread / np.sqrt(n)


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
    study: xr.Dataset, baseline: str | Mapping[str, Any] | None = None, ci_prob: float = 0.95
) -> pd.DataFrame:
    """Regret at the horizon, summed over any episodes, by world and agent.

    Parameters
    ----------
    baseline : str or dict, optional
        An agent's name, or its coordinates in a sweep, such as ``{"agent_sigma": 1}``. Each
        agent's ``difference`` from it is paired by replication, with a ``ci_prob`` interval.

    Returns
    -------
    DataFrame
        The mean ``regret`` and its ``se``, quantiles over replications, and ``wrong_arm``: the
        share of runs whose last tenth settled on an arm that is not the best.
    """
    ci_prob, regret = number_in("ci_prob", ci_prob, "(0, 1)"), final_regret(study)
    columns = {"regret": regret.mean("replication"), "se": standard_error(regret)}
    for level in (5, 50, 95):
        columns[f"q{level}"] = regret.quantile(level / 100, "replication").drop_vars("quantile")
    is_wrong = _over_episodes(study["settled_wrong"])
    columns["wrong_arm"] = is_wrong.mean(["replication", "episode"]).reset_coords(drop=True)
    if baseline is not None:
        difference = against(regret, baseline)
        mean = difference.mean("replication")
        width = stats.t.isf((1 - ci_prob) / 2, regret.sizes["replication"] - 1)
        for suffix, side in [("", 0), ("_lb", -1), ("_ub", 1)]:
            margin = side * width * standard_error(difference) if side else 0
            columns[f"difference{suffix}"] = mean + margin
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
