"""A bandit's settings, log and random state, to a file and back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayesbandit.agent.learner import States
from bayesbandit.agent.settings import Agent
from bayesbandit.convert.sources import converted_like
from bayesbandit.inference.state import packed, unpacked
from bayesbandit.log import saved
from bayesbandit.log.record import Log
from bayesbandit.log.saved import to_dataset
from bayesbandit.model.problem import Problem, is_minimized, minimized, outcomes_of, read_model
from bayesbandit.model.reading.identity import model_digest
from bayesbandit.policies import Policy, policy_from_data, policy_to_data
from bayesbandit.randomness import RandomSeed, root_seed
from bayesbandit.schema.fields import DEFAULT_OUTCOME


@dataclass(frozen=True)
class Resume:
    """What lets a bandit go on exactly where it was. Without ``states``, it rebuilds from its log.

    Attributes
    ----------
    is_seeded : bool
        Whether the user chose the seed. If not, no two copies share their choices.
    """

    seed: int
    is_seeded: bool
    random_state: Mapping[str, Any] | None = None
    states: States | None = None

    def seeded(self, random_seed: RandomSeed) -> "Resume":
        """With a new seed, if one is given."""
        if random_seed is None:
            return self
        return Resume(root_seed(random_seed), True, None, self.states)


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
    arrays = {name: (name + "_byte", own) for name, own in packed(resume.states).items()}
    cache = xr.Dataset(arrays, attrs={"made_by": _maker(agent)})
    return saved.write(target, {"/": root, "/sampler": cache}, keep_old)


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
    cache, states = groups.get("/sampler", xr.Dataset()), None
    # A file that has no checksum may have been edited, which would leave its cache stale.
    if history.provenance.checksum and cache.attrs.get("made_by") == _maker(agent):
        with saved.naming_damage(path):
            states = unpacked(cache["tree"].values, cache["numbers"].values)
    return agent, log, Resume(seed, is_seeded, random_state, states)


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
    """A state is of use only to the very programs that made it."""
    releases = " ".join(map(version, ["bayesbandit", "pymc", "pytensor"]))
    return f"{releases} {agent.engine.inference} {model_digest(agent.problem)}"
