"""From the agents and worlds that a user names, to the trials that a study plays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pymc as pm

from bayesbandit.agent import Agent
from bayesbandit.bandit import Bandit
from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.record import Log
from bayesbandit.policies import Thompson
from bayesbandit.problem.arms import listing
from bayesbandit.problem.problem import data_among, read_model
from bayesbandit.randomness import generator
from bayesbandit.studies.sweep import Entry, Side
from bayesbandit.studies.trial import Schedule, Trial
from bayesbandit.studies.world import ContextSource, World, draw_contexts


@contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except (ModelError, TypeError) as error:
        raise type(error)(f"In {entry.label}: {error}") from None


def plan(
    worlds: Side, agents: Side, contexts: ContextSource | None, schedule: Schedule, seed: int
) -> tuple[list[Trial], list[dict[str, int]]]:
    """A trial for each world and agent, and where in the grid it belongs."""
    made_worlds = [(entry, entry.make()) for entry in worlds.entries()]
    made_agents = [(entry, entry.make()) for entry in agents.entries()]
    models = [made for _, made in made_worlds + made_agents if isinstance(made, pm.Model)]
    default = next((model.contexts for model in models if "contexts" in vars(model)), None)
    trials, places = [], []
    for world_entry, model in made_worlds:
        own = vars(model).get("contexts", default) if isinstance(model, pm.Model) else None
        source, rng = own if contexts is None else contexts, generator(seed, "names")
        names = list(draw_contexts(source, rng, min(schedule.horizon, 1_000_000)))
        with _naming(world_entry):
            world = World(read_model(model, data_among(names, model), is_world=True), source, seed)
        for entry, made in made_agents:
            with _naming(entry):
                agent, log = _agent(made, None if source is None else names)
            label = f"{entry.label} in {world_entry.label}"
            if set(agent.problem.arms.by_text) != set(world.problem.arms.by_text):
                raise ModelError(
                    f"For {label}: the agent has the arms {listing(agent.problem.arms.labels)}, "
                    f"and the world {listing(world.problem.arms.labels)}. Use the same labels."
                )
            if missing := [name for name in agent.problem.contexts.names if name not in names]:
                raise DataError(
                    f"For {label}: the context {listing(missing)} is missing. Give it in contexts=."
                )
            trials.append(Trial(label, agent, log.weighted(), log.tally(), world, schedule))
            places.append(world_entry.index | entry.index)
    problems = [side.problem for trial in trials for side in (trial.agent, trial.world)]
    used = {name for problem in problems for name in problem.contexts.names}
    if contexts is not None and (unused := [name for name in names if name not in used]):
        raise DataError(
            f"No agent or world has a pm.Data named {listing(unused)}. Check contexts=."
        )
    return trials, places


def _agent(made: Any, context_names: list[str] | None) -> tuple[Agent, Log]:
    if isinstance(made, Bandit):
        view = made.view()
        return view.agent, view.log
    problem = read_model(made, None if context_names is None else data_among(context_names, made))
    return Agent.create(problem, Thompson()), Log(problem, 1.0)
