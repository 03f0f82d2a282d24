"""From the agents and worlds that a user names, to the trials that a study plays."""

from collections.abc import Sequence
from dataclasses import replace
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
from bayesbandit.model.sharing import own_sampler, parameters_among, split_shared, stack_episodes
from bayesbandit.policies import Cascade, Thompson
from bayesbandit.policies.base import check_slate
from bayesbandit.policies.slates import is_built_in
from bayesbandit.randomness import generator
from bayesbandit.schema.labels import listing
from bayesbandit.studies.design import Entry, Schedule, Side, check_size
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


class _Watched(Agent):
    """A rule for stopping may read the posterior, even if the policy does not."""

    keeps_posterior = True


class Planner:
    """Reads each model in the light of the others, which may name its contexts and outcomes."""

    def __init__(
        self,
        worlds: Side,
        agents: Side,
        schedule: Schedule,
        seed: int,
        replications: int = 1,
        contexts: ContextSource | None = None,
        available: ArmSource | None = None,
        outcomes: Sequence[str] = (),
        shared: Sequence[str] = (),
    ) -> None:
        self._schedule, self._seed, self._replications = schedule, seed, replications
        self._contexts, self._available = contexts, available
        self._outcomes, self._shared, self._delay = outcomes, shared, schedule.delay_outcome
        self._worlds, self._agents = list(worlds.entries()), list(agents.entries())
        entries = self._worlds + self._agents
        models = [entry.given for entry in entries if isinstance(entry.given, pm.Model)]
        problems = [entry.given.problem for entry in entries if isinstance(entry.given, View)]
        self._default = next((m.contexts for m in models if "contexts" in vars(m)), None)
        named = [*(problem.outcomes.names for problem in problems), *map(outcomes_of, models)]
        self._all_outcomes = [name for names in named for name in names]
        self._limits: list[str] = []
        self._follow_ups: list[str] = []
        if self._delay:
            for entry in entries:
                with concerning(f"In {entry.label}"):
                    check_outline(entry.model, own := self._outcomes_of(entry.model))
                    self._limits += limits_on(entry.model, own, self._delay)
            self._follow_ups = self._limits + [n for p in problems for n in p.contexts.update_only]

    def trials(self) -> list[Trial]:
        """One for each world and agent."""
        trials = []
        for entry in self._worlds:
            with concerning(f"In {entry.label}"):
                world, names = self._world(entry.given)
            trials += [self._trial(agent, entry, world, names) for agent in self._agents]
        self._check_use([side.problem for t in trials for side in (t.world, t.agent)], names)
        return trials

    def _world(self, given: Any) -> tuple[World, list[str]]:
        """The world, and the names of the contexts that it draws."""
        source, is_fitted = self._contexts, isinstance(given, View)
        if source is None and is_fitted:
            source = from_history(given.log)
        if source is None:
            source = getattr(given, "__dict__", {}).get("contexts", self._default)
        source = by_name(source, [entry.model for entry in self._worlds + self._agents])
        n_rounds = min(self._schedule.horizon, _MOST_PROBED)
        names = list(draw_contexts(source, generator(self._seed, "names"), n_rounds))
        if self._contexts is None:
            names = [name for name in names if name not in self._limits]
        problem = given.problem if is_fitted else self._read(given, names, is_world=True)
        if source is None and not is_fitted and self._may_hide_context(problem):
            self._read(given, names, is_world=True, is_declared=False)
        _check_world(problem, self._schedule)
        if shared := tuple(parameters_among(problem, self._shared)):
            own_sampler(problem, shared)
        follow_up = self._follow_up(problem, names)
        world = World(problem, source, self._seed, self._available, follow_up, shared)
        if is_fitted:
            check_size(self._replications * problem.layout.size)
            world = world.fitted_to(given, self._replications)
        return world, names

    def _trial(self, entry: Entry, world_entry: Entry, world: World, names: list[str]) -> Trial:
        schedule, label = self._schedule, f"{entry.label} in {world_entry.label}"
        with concerning(f"In {entry.label}"):
            if isinstance(given := entry.given, View):
                agent, log, problem = given.agent, given.log, given.problem
            else:
                problem = self._read(given, names, False, is_declared=world.contexts is not None)
                agent, log = Agent.create(problem, Thompson()), Log(problem, 1.0)
        with concerning(f"For {label}"):
            pairing = _paired(problem, world.problem, self._delay)
            follow_up = self._follow_up(problem, names)
            if problem.moves and self._delay:
                raise ModelError("A moving agent hears its rows in order. Give delay= a number.")
            if schedule.slate is not None:
                check_slate(agent.rule, schedule.slate)
            agent, is_shared = self._for_episodes(agent)
            if schedule.stop and (
                schedule.slate or problem.contexts.needed or world.available is not None
            ):
                raise ModelError(
                    "stop= settles on one arm for all later rounds, so it cannot go with a slate, "
                    "available=, or an agent whose best arm depends on a context. Leave one out."
                )
        known = [(rows.merged(), gap) for rows, gap in log.timeline()]
        for rows, _ in known if agent.problem is not problem else ():
            # The history belongs to the first episode.
            rows.contexts = np.column_stack([rows.contexts, np.zeros(len(rows))])
        agent = _Watched(**vars(agent)) if schedule.stop else agent
        start = agent, known, log.tally(), log.allowed(None), follow_up, is_shared
        return Trial(label, world_entry.place | entry.place, *start, world, *pairing, schedule)

    def _for_episodes(self, agent: Agent) -> tuple[Agent, np.ndarray]:
        """The agent as it plays, and the parameters whose exact posterior it keeps.

        Where that has no closed form, its model is widened to all episodes at once, with the number
        of the episode as a context.
        """
        problem, episodes = agent.problem, self._schedule.episodes
        if episodes == 1 or not (shared := parameters_among(problem, self._shared)):
            return agent, np.zeros(problem.layout.size, dtype=bool)
        if problem.moves:
            raise ModelError("A moving model cannot carry what is shared into another episode.")
        is_shared = (sharing := split_shared(problem, shared)).is_shared
        if not (is_shared.all() or agent.rule.uses_posterior):
            return agent, np.zeros_like(is_shared)
        # A discount fades each old row, which the summary of an episode no longer tells apart.
        if is_shared.all() or (agent.discount == 1 and agent.engine.renewal(is_shared)):
            return agent, is_shared
        stacked = stack_episodes(problem, sharing, episodes)
        engine = Agent.carried_over(stacked, agent.policy, agent.inference, agent.discount).engine
        return replace(agent, problem=stacked, engine=engine), is_shared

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
        return bool(set(blank).difference(*(data_among(blank, a.model) for a in self._agents)))

    def _outcomes_of(self, model: Any) -> Sequence[str]:
        """Those that it has of the names given, or else of its own, or else of the others'."""
        free = [rv.name for rv in getattr(model, "free_RVs", ())]
        choices = [self._outcomes, outcomes_of(model), self._all_outcomes]
        if "outcomes" not in getattr(model, "__dict__", ()) and not self._outcomes:
            choices = [[*outcomes_of(model), *self._all_outcomes]]
        found = next((own for names in choices if (own := [n for n in names if n in free])), [])
        found += [name for name in free if name == self._delay]
        return found or self._outcomes or outcomes_of(model)

    def _follow_up(self, problem: Problem, names: list[str]) -> str | None:
        """The one context that is not drawn, where there are delays for it to measure."""
        contexts = problem.contexts
        missing = [name for name in contexts.names if name not in names]
        late = [n for n in missing if n in contexts.update_only and not contexts.layout.shapes[n]]
        if missing and not (self._delay and missing == late[:1]):
            hint = " For a follow-up time, name the delay's outcome in delay=." if late else ""
            raise DataError(f"the context {listing(missing)} is missing. {_GIVE_CONTEXTS}{hint}")
        return missing[0] if missing else None

    def _check_use(self, problems: list[Problem], names: list[str]) -> None:
        """A name that no model has is a slip, and so is a position that means two arms."""
        used = {name for problem in problems for name in problem.contexts.names}
        if self._contexts is not None and (unused := [name for name in names if name not in used]):
            raise DataError(
                f"No agent or world has a pm.Data named {listing(unused)}. Check contexts=."
            )
        if unused := [n for n in self._outcomes if not any(n in p.outcomes for p in problems)]:
            raise ModelError(f"No agent or world draws {listing(unused)}. Check outcomes=.")
        if unused := [
            n for n in self._shared if not any(parameters_among(p, [n]) for p in problems)
        ]:
            raise ModelError(
                f"No agent or world has a parameter {listing(unused)} to share. "
                f"Try {listing(list(problems[0].layout.shapes))}."
            )
        slate, orders = self._schedule.slate, {tuple(p.arms.texts) for p in problems}
        if slate is not None and not is_built_in(slate) and len(orders) > 1:
            raise ModelError(
                f"{slate!r} knows arms by their positions, but the models order them differently. "
                "List the arms in one order."
            )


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
        mapping = problem.value_map
        is_chance = mapping is not None and np.allclose([mapping.scale - 1, mapping.shift], 0)
        if not (is_chance and problem.support.is_binary):
            raise ModelError(
                "A Cascade needs one reward, of 0 or 1, whose chance is the arm's value. Use a "
                "Bernoulli reward with no expected_reward, or subclass Cascade."
            )
