"""The file that ``Bandit.save`` writes: netCDF, with the history at its root.

The group ``sampler`` is only a cache. It is used if it was made by the same model and the same
``SAMPLER_VERSION``, and otherwise the posterior is rebuilt from the history.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from bayesbandit.agent import Agent
from bayesbandit.errors import DataError
from bayesbandit.files import replacing
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log.labelled import to_dataset
from bayesbandit.log.record import Log
from bayesbandit.policies import Policy
from bayesbandit.policies.serialization import policy_from_data, policy_to_data
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.reading.fingerprint import fingerprint
from bayesbandit.problem.rows import Rows

FORMAT = "bayesbandit"
FORMAT_VERSION = 1
SAMPLER_VERSION = 2


@dataclass(frozen=True)
class Resume:
    """What lets a bandit continue exactly. ``arrays`` is empty if its posterior must be rebuilt."""

    random_state: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]

    def apply(self, posterior: Posterior | None, rows: Rows, rng: np.random.Generator) -> bool:
        rng.bit_generator.state = self.random_state
        return (
            posterior is not None and bool(self.arrays) and posterior.set_state(self.arrays, rows)
        )


def write(
    path: str | os.PathLike[str],
    agent: Agent,
    log: Log,
    posterior: Posterior | None,
    seed: int,
    rng: np.random.Generator,
) -> None:
    root = to_dataset(log).assign_attrs(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        policy=json.dumps(policy_to_data(agent.policy)),
        context=json.dumps(agent.problem.declared_context),
        inference=agent.inference,
        discount=agent.discount,
        seed=str(seed),
        random_state=json.dumps(rng.bit_generator.state),
    )
    arrays = {} if posterior is None else posterior.get_state()
    sampler = xr.Dataset(
        {name: ([f"{name}_axis_{i}" for i in range(a.ndim)], a) for name, a in arrays.items()},
        attrs={"made_by": _maker(agent)},
    )
    groups = {"/": root, "/sampler": sampler}
    checksums = {
        group: {name: {"fletcher32": True} for name, array in dataset.items() if array.size}
        for group, dataset in groups.items()
    }
    with replacing(path) as draft:
        xr.DataTree.from_dict(groups).to_netcdf(draft, engine="h5netcdf", encoding=checksums)


@dataclass(frozen=True)
class Saved:
    history: xr.Dataset
    sampler: xr.Dataset
    policy: dict[str, Any]
    context: list[str] | None
    inference: str
    discount: float
    seed: int
    random_state: dict[str, Any]

    def agent(self, problem: Problem, policy: Policy | None) -> Agent:
        policy = policy_from_data(self.policy, problem.arms) if policy is None else policy
        return Agent.carried_over(problem, policy, self.inference, self.discount)

    def resume(self, agent: Agent) -> Resume:
        is_usable = self.sampler.attrs.get("made_by") == _maker(agent)
        arrays = {str(name): array.values for name, array in self.sampler.items()}
        return Resume(self.random_state, arrays if is_usable else {})


def read(path: str | os.PathLike[str]) -> Saved:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    damaged = DataError(
        f"{path} is not a whole netCDF file: it is cut short, damaged or of another kind."
    )
    try:
        with xr.open_datatree(path, engine="h5netcdf", phony_dims="sort") as tree:
            attrs = dict(tree.attrs)
            if is_ours := str(attrs.get("format")) == FORMAT:
                tree.load()
    except (OSError, ValueError, KeyError, RuntimeError):
        raise damaged from None
    if not is_ours:
        raise DataError(f"{path} was not written by Bandit.save.")
    try:
        if (version := int(attrs["format_version"])) <= FORMAT_VERSION:
            history = tree.to_dataset()
            _check_history(history)
            sampler = tree["sampler"].to_dataset() if "sampler" in tree.children else xr.Dataset()
            policy, context, state = (
                json.loads(attrs[name]) for name in ("policy", "context", "random_state")
            )
            np.random.PCG64().state = state
            return Saved(
                history,
                sampler,
                policy,
                context,
                attrs["inference"],
                float(attrs["discount"]),
                int(attrs["seed"]),
                state,
            )
    except (KeyError, ValueError, TypeError) as error:
        raise DataError(f"{path} is damaged: a part is missing or invalid ({error}).") from None
    raise DataError(
        f"{path} has format version {version}, and this release reads up to version "
        f"{FORMAT_VERSION}. Upgrade bayesbandit to open it."
    )


def _check_history(history: xr.Dataset) -> None:
    limits = {
        "arm_index": (0, history.sizes["arm"]),
        "repeats": (1, np.inf),
        "period": (0, history.attrs["periods"]),
    }
    for name, (least, beyond) in limits.items():
        values = history[name].values
        if values.dtype.kind != "i" or not np.all((least <= values) & (values < beyond)):
            raise KeyError(name)
    if history["reward"].dims != ("row",) or np.any(np.diff(history["period"].values) < 0):
        raise KeyError("the order of the history")


def _maker(agent: Agent) -> str:
    return f"{SAMPLER_VERSION} {agent.engine.inference} {fingerprint(agent.problem)}"
