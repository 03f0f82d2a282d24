"""A bandit's settings, log and random state, to a file and back."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayesbandit.agent.settings import Agent
from bayesbandit.convert.sources import converted_like
from bayesbandit.log import saved
from bayesbandit.log.labelled import from_dataset, stored_outcomes, to_dataset
from bayesbandit.log.record import Log
from bayesbandit.model.negation import is_minimized, minimized
from bayesbandit.model.problem import Problem, outcomes_of, read_model
from bayesbandit.policies import Policy, policy_from_data, policy_to_data
from bayesbandit.schema.names import DEFAULT_OUTCOME

SAMPLER_VERSION = 4
"""Raise it when a sampler's state changes its form. Older files then rebuild from their log."""


@dataclass(frozen=True)
class Resume:
    """What lets a bandit go on exactly where it was. Without ``caches``, it rebuilds from its log.

    Attributes
    ----------
    is_seeded : bool
        Whether the user chose the seed. If not, no two copies share their choices.
    caches : dict
        The state of the posterior, ``sampler``, and as it was at the last update, ``settled``.
    """

    seed: int
    is_seeded: bool
    random_state: Mapping[str, Any] | None = None
    caches: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)


def write(
    path: str | os.PathLike[str], agent: Agent, log: Log, resume: Resume, overwrite: bool
) -> None:
    root = to_dataset(log).assign_attrs(
        policy=json.dumps(policy_to_data(agent.policy)),
        context=json.dumps(agent.problem.declared_context),
        converted=json.dumps(agent.problem.origin.settings),
        minimized=int(is_minimized(agent.problem)),
        inference=agent.inference,
        discount=agent.discount,
        seed=str(resume.seed),
        is_seeded=int(resume.is_seeded),
        random_state=json.dumps(resume.random_state),
    )
    caches = {
        f"/{group}": xr.Dataset(
            {name: ([f"{name}_axis_{i}" for i in range(a.ndim)], a) for name, a in arrays.items()},
            attrs={"made_by": _maker(agent)},
        )
        for group, arrays in resume.caches.items()
    }
    saved.write(path, {"/": root} | caches, overwrite)


def read(
    path: str | os.PathLike[str],
    model: pm.Model,
    policy: Policy | None,
    context: Sequence[str] | None,
    outcomes: Sequence[str] | None,
) -> tuple[Agent, Log, Resume]:
    groups = saved.read(path)
    root = groups.pop("/")
    with saved.naming_damage(path):
        policy_data, declared, random_state = (
            json.loads(root.attrs[name]) for name in ("policy", "context", "random_state")
        )
        converted = json.loads(root.attrs.get("converted", "{}"))
        np.random.PCG64().state = random_state
        seed, is_seeded = int(root.attrs["seed"]), bool(root.attrs["is_seeded"])
        inference, discount = root.attrs["inference"], float(root.attrs["discount"])
    context = declared if context is None else context
    problem = read_successor(model, context, outcomes, list(stored_outcomes(root)), converted)
    problem = minimized(problem) if root.attrs.get("minimized") else problem
    policy = policy_from_data(policy_data, problem.arms) if policy is None else policy
    agent = Agent.carried_over(problem, policy, inference, discount)
    log = from_dataset(root, problem, discount)
    # An exact posterior checks a cache against the log. A sampler's holds rows of its own, which
    # are stale if arms, features or segments have moved.
    caches = {
        group.strip("/"): {str(name): array.values for name, array in dataset.items()}
        for group, dataset in groups.items()
        if agent.engine.is_exact
        or (dataset.attrs.get("made_by") == _maker(agent) and to_dataset(log).equals(root))
    }
    return agent, log, Resume(seed, is_seeded, random_state, caches)


def read_successor(
    model: pm.Model,
    context: Sequence[str] | None,
    outcomes: Sequence[str] | None,
    old: list[str],
    converted: Mapping[str, Any],
) -> Problem:
    """Read a model for a history of ``old`` outcomes, which are also its own unless it says not."""
    if problem := converted_like(model, converted):
        return problem
    if outcomes is None and outcomes_of(model) == (DEFAULT_OUTCOME,):
        outcomes = [name for name in old if name in getattr(model, "named_vars", ())] or None
    return read_model(model, context, outcomes=outcomes)


def _maker(agent: Agent) -> str:
    return f"{SAMPLER_VERSION} {agent.engine.__name__}"
