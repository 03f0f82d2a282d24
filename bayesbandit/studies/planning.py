"""From the agents and worlds that a user names, to the trials that a study plays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from bayesbandit.agent.learner import View
from bayesbandit.agent.settings import Agent
from bayesbandit.errors import DataError, ModelError, declaring_contexts
from bayesbandit.log.record import Log
from bayesbandit.model.problem import Problem, data_among, outcomes_of, read_model
from bayesbandit.model.reading.fields import limits_on
from bayesbandit.model.reading.refusals import check_outline
from bayesbandit.model.sharing import own_sampler, parameters_among
from bayesbandit.policies import Cascade, Thompson
from bayesbandit.policies.base import check_slate
from bayesbandit.policies.slates import is_built_in
from bayesbandit.randomness import generator
from bayesbandit.schema.labels import listing
from bayesbandit.studies.design import Entry, Schedule, Side, check_size
from bayesbandit.studies.feedback import for_episodes
from bayesbandit.studies.stopping import Watched
from bayesbandit.studies.trial import Trial, concerning
from bayesbandit.studies.world import (
    ArmSource,
    ContextSource,
    World,
    by_name,
    data_value,
    draw_contexts,
    from_history,
)

_MOST_PROBED = 1_000_000  # Rounds of contexts that are drawn only to learn their names.
_GIVE_CONTEXTS = (
    "Give it in contexts=. A copy of a model, such as pm.do makes, has lost the attribute "
    "`contexts` that drew it, so pass contexts=original.contexts."
)


@dataclass(frozen=True)
class Request:
    """The arguments of a study that bear on how its models are read."""

    schedule: Schedule
    seed: int
    replications: int = 1
    contexts: ContextSource | None = None
    available: ArmSource | None = None
    outcomes: Sequence[str] | None = None
    shared: Sequence[str] = ()


def plan(worlds: Side, agents: Side, request: Request) -> tuple[list[Trial], list[dict[str, int]]]:
    """A trial for each world and agent, and where in the grid it belongs."""
    entries = list(worlds.entries()), list(agents.entries())
    reader = _Reader(*entries, request)
    trials, places = [], []
    for world_entry in entries[0]:
        with concerning(f"In {world_entry.label}"):
            world, names = reader.world(world_entry.given)
        for entry in entries[1]:
            with concerning(f"In {entry.label}"):
                agent, log = reader.agent(entry.given, world, names)
            label = f"{entry.label} in {world_entry.label}"
            with concerning(f"For {label}"):
                trials.append(reader.trial(label, agent, log, world, names))
            places.append(world_entry.place | entry.place)
    _check_use(trials, request, names)
    return trials, places


class _Reader:
    """Reads each model in the light of the others, which may name its contexts and outcomes."""

    def __init__(self, worlds: list[Entry], agents: list[Entry], request: Request) -> None:
        self._request, self._delay = request, request.schedule.delay_outcome
        made = [entry.given for entry in worlds + agents]
        models = [m for m in made if isinstance(m, pm.Model)]
        problems = [view.problem for view in made if isinstance(view, View)]
        self._models = [m.problem.graph.source if isinstance(m, View) else m for m in made]
        self._agents = self._models[len(worlds) :]
        self._default = next((m.contexts for m in models if "contexts" in vars(m)), None)
        named = [*(problem.outcomes.names for problem in problems), *map(outcomes_of, models)]
        self._outcomes = [name for names in named for name in names]
        self._limits: list[str] = []
        self._follow_ups: list[str] = []
        if self._delay:
            for entry, model in zip(worlds + agents, self._models, strict=True):
                with concerning(f"In {entry.label}"):
                    check_outline(model, outcomes := self._outcomes_of(model))
                    self._limits += limits_on(model, outcomes, self._delay)
            self._follow_ups = self._limits + [n for p in problems for n in p.contexts.update_only]

    def world(self, given: Any) -> tuple[World, list[str]]:
        """The world, and the names of the contexts that it draws."""
        request, source = self._request, self._request.contexts
        if source is None and isinstance(given, View):
            source = from_history(given.log)
        if source is None:
            source = getattr(given, "__dict__", {}).get("contexts", self._default)
        source = None if source is None else by_name(source, self._models)
        n_rounds = min(request.schedule.horizon, _MOST_PROBED)
        names = list(draw_contexts(source, generator(request.seed, "names"), n_rounds))
        if request.contexts is None:
            names = [name for name in names if name not in self._limits]
        problem = given.problem if isinstance(given, View) else self._read(given, names, True)
        if source is None and not isinstance(given, View) and self._may_hide_context(problem):
            self._read(given, names, is_world=True, is_declared=False)
        _check_world(problem, request.schedule)
        if shared := self._shared_in(problem):
            own_sampler(problem, shared)
        follow_up = self._follow_up(problem, names)
        world = World(problem, source, request.seed, request.available, follow_up, shared)
        if isinstance(given, View):
            check_size(request.replications * problem.layout.size)
            world = world.fitted_to(given, request.replications)
        return world, names

    def agent(self, made: Any, world: World, names: list[str]) -> tuple[Agent, Log]:
        if isinstance(made, View):
            return made.agent, made.log
        problem = self._read(made, names, is_world=False, is_declared=world.contexts is not None)
        return Agent.create(problem, Thompson()), Log(problem, 1.0)

    def trial(self, label: str, agent: Agent, log: Log, world: World, names: list[str]) -> Trial:
        schedule, problem = self._request.schedule, agent.problem
        pairing = _paired(problem, world.problem, self._delay)
        follow_up = self._follow_up(problem, names)
        known = [(rows.merged(), gap) for rows, gap in log.timeline()]
        if problem.moves and self._delay:
            raise ModelError("A moving agent hears its rows in order. Give delay= a number.")
        if schedule.slate is not None:
            check_slate(agent.rule, schedule.slate)
        agent, memory = for_episodes(agent, self._shared_in(problem), schedule.episodes)
        if memory.is_stacked:
            [(rows, _)] = known
            rows.contexts = np.column_stack([rows.contexts, np.zeros(len(rows))])
        if schedule.stop:
            if schedule.slate or problem.contexts.needed or world.available is not None:
                raise ModelError(
                    "stop= settles on one arm for all later rounds, so it cannot go with a slate, "
                    "available=, or an agent whose best arm depends on a context. Leave one out."
                )
            agent = Watched(**vars(agent))
        start = known, log.tally(), log.allowed(None)
        return Trial(label, agent, *start, follow_up, memory, world, *pairing, schedule)

    def _read(
        self, model: Any, names: list[str], is_world: bool, is_declared: bool = True
    ) -> Problem:
        own = data_among([*names, *self._follow_ups], model)
        context = own if own or is_declared else None
        with declaring_contexts(f"Is it a context? {_GIVE_CONTEXTS} If not, give contexts={{}}."):
            return read_model(model, context, outcomes=self._outcomes_of(model), is_world=is_world)

    def _may_hide_context(self, world: Problem) -> bool:
        """Whether it has a ``pm.Data`` of zeros, the usual placeholder, that no agent speaks for.

        Other values raise no question: a parameter that ``pm.do`` has fixed looks just the same.
        """
        blank = [data.name for data in world.graph.source.data_vars if not np.any(data_value(data))]
        return bool(set(blank).difference(*(data_among(blank, agent) for agent in self._agents)))

    def _outcomes_of(self, model: Any) -> Sequence[str]:
        """Those that it has of the names given, or else of its own, or else of the others'."""
        free = [rv.name for rv in getattr(model, "free_RVs", ())]
        choices = [self._request.outcomes or (), outcomes_of(model), self._outcomes]
        if "outcomes" not in getattr(model, "__dict__", ()) and not self._request.outcomes:
            choices = [[*outcomes_of(model), *self._outcomes]]
        found = next((own for names in choices if (own := [n for n in names if n in free])), [])
        found += [name for name in free if name == self._delay]
        return found or self._request.outcomes or outcomes_of(model)

    def _follow_up(self, problem: Problem, names: list[str]) -> str | None:
        """The one context that is not drawn, where there are delays for it to measure."""
        contexts = problem.contexts
        missing = [name for name in contexts.names if name not in names]
        late = [n for n in missing if n in contexts.update_only and not contexts.layout.shapes[n]]
        if missing and not (self._delay and missing == late[:1]):
            hint = " For a follow-up time, name the delay's outcome in delay=." if late else ""
            raise DataError(f"the context {listing(missing)} is missing. {_GIVE_CONTEXTS}{hint}")
        return missing[0] if missing else None

    def _shared_in(self, problem: Problem) -> tuple[str, ...]:
        return tuple(parameters_among(problem, self._request.shared))


def _paired(agent: Problem, world: Problem, delay: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Where the world has each of the agent's arms, and each element of its outcomes."""
    if (arms := world.arms.order(agent.arms.labels)) is None:
        raise ModelError(
            f"the agent has the arms {listing(agent.arms.labels)}, "
            f"and the world {listing(world.arms.labels)}. Use the same labels."
        )
    own, theirs = agent.outcomes, world.outcomes
    offered = [name for name in theirs.names if name != delay]
    is_only_one = len(own.names) == len(offered) == 1 and own.names[0] not in theirs.names
    names = offered if is_only_one else own.names
    if missing := [name for name in names if name not in theirs.names]:
        raise ModelError(
            f"the agent sees {listing(missing)}, but the world draws {listing(theirs.names)}. "
            "Use the same names, and list them in outcomes=."
        )
    try:
        places = [
            theirs.layout.slices[name].start + field.sources_in(theirs[name])
            for field, name in zip(own, names, strict=True)
        ]
    except DataError as error:
        raise ModelError(f"the world does not fit the agent. {error}") from None
    return arms, np.concatenate(places)


def _check_world(problem: Problem, schedule: Schedule) -> None:
    outcomes, delay = problem.outcomes, schedule.delay_outcome
    if delay and outcomes.layout.shapes.get(delay) != ():
        raise ModelError(
            f"delay={delay!r} must name an outcome with one number for each arm, but the world "
            f"draws {listing(outcomes.names)}. Add it, or give delay a number of rounds."
        )
    if type(schedule.slate) is Cascade:
        mapping, support = problem.value_map, problem.support
        is_chance = mapping is not None and np.allclose([mapping.scale - 1, mapping.shift], 0)
        is_binary = support.is_discrete and support.lower.min() >= 0 and support.upper.max() <= 1
        if not (is_chance and is_binary):
            raise ModelError(
                "A Cascade needs one reward, of 0 or 1, whose chance is the arm's value. Use a "
                "Bernoulli reward with no expected_reward, or subclass Cascade."
            )


def _check_use(trials: Sequence[Trial], request: Request, names: Iterable[str]) -> None:
    """A name that no model has is a slip, and so is a position that means two arms."""
    problems = [side.problem for trial in trials for side in (trial.agent, trial.world)]
    used = {name for problem in problems for name in problem.contexts.names}
    if request.contexts is not None and (unused := [name for name in names if name not in used]):
        raise DataError(
            f"No agent or world has a pm.Data named {listing(unused)}. Check contexts=."
        )
    drawn = {name for problem in problems for name in problem.outcomes.names}
    if unused := [name for name in request.outcomes or () if name not in drawn]:
        raise ModelError(f"No agent or world draws {listing(unused)}. Check outcomes=.")
    found = {name for problem in problems for name in parameters_among(problem, request.shared)}
    if unused := [name for name in request.shared if name not in found]:
        choices = listing(list(trials[0].world.problem.layout.shapes))
        raise ModelError(
            f"No agent or world has a parameter {listing(unused)} to share. Try {choices}."
        )
    slate, orders = request.schedule.slate, {tuple(p.arms.texts) for p in problems}
    if slate is not None and not is_built_in(slate) and len(orders) > 1:
        raise ModelError(
            f"{slate!r} knows arms by their positions, but the models order them differently. "
            "List the arms in one order."
        )
