"""A bandit's settings, log and random state, to a file and back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayesbandit.agent.settings import Agent
from bayesbandit.convert.sources import converted_like
from bayesbandit.log import saved
from bayesbandit.log.record import Log
from bayesbandit.log.stored import to_dataset
from bayesbandit.model.negation import is_minimized, minimized
from bayesbandit.model.problem import Problem, outcomes_of, read_model
from bayesbandit.policies import Policy, policy_from_data, policy_to_data
from bayesbandit.randomness import RandomSeed, root_seed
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

    def seeded(self, random_seed: RandomSeed) -> "Resume":
        """With a new seed, if one is given."""
        if random_seed is None:
            return self
        return Resume(root_seed(random_seed), True, None, self.caches)


def write(target: Path, agent: Agent, log: Log, resume: Resume, keep_old: bool) -> bytes:
    """To a path that is ``locked``. Returns the file's checksum."""
    root = to_dataset(log.history()).assign_attrs(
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
    return saved.write(target, {"/": root} | caches, keep_old)


def read(
    file: saved.Saved,
    model: pm.Model,
    policy: Policy | None,
    context: Sequence[str] | None,
    outcomes: Sequence[str] | None,
) -> tuple[Agent, Log, Resume]:
    path, history, attrs, groups = file
    with saved.naming_damage(path):
        policy_data, declared, random_state = (
            json.loads(attrs[name]) for name in ("policy", "context", "random_state")
        )
        converted = json.loads(attrs.get("converted", "{}"))
        np.random.PCG64().state = random_state
        seed, is_seeded = int(attrs["seed"]), bool(attrs["is_seeded"])
        inference, discount = attrs["inference"], float(attrs["discount"])
    context = declared if context is None else context
    problem = read_successor(model, context, outcomes, history.schema.outcomes.names, converted)
    problem = minimized(problem) if attrs.get("minimized") else problem
    policy = policy_from_data(policy_data, problem.arms) if policy is None else policy
    agent = Agent.carried_over(problem, policy, inference, discount)
    log = Log.of(history, problem, discount)
    # An exact posterior checks a cache against the log. A sampler's holds rows of its own, which
    # are stale if arms, features or segments have moved.
    caches = {
        group.strip("/"): {str(name): array.values for name, array in dataset.items()}
        for group, dataset in groups.items()
        if agent.engine.is_exact
        or (
            dataset.attrs.get("made_by") == _maker(agent)
            and to_dataset(log.history()).equals(to_dataset(history))
        )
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
