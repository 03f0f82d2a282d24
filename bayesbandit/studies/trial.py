"""One agent in one world: the unit of work that a study hands to an executor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.tally import Tally
from bayesbandit.model.sharing import EPISODE
from bayesbandit.policies.base import choose_slate
from bayesbandit.policies.slates import NO_ARM, seen_slots
from bayesbandit.randomness import generator
from bayesbandit.schema.contexts import INFINITE
from bayesbandit.schema.rows import Rows, Timeline
from bayesbandit.studies.design import Record, Schedule
from bayesbandit.studies.feedback import (
    Censoring,
    DrawnDelay,
    Feedback,
    Filtering,
    FixedDelay,
    FollowUp,
    Memory,
    Start,
)
from bayesbandit.studies.recording import Recorder, Round, RoundKeeper, Score, stack_padded
from bayesbandit.studies.stopping import Decisions
from bayesbandit.studies.world import World, playable

type Watcher = Callable[[Round], object]
type Results = dict[str, np.ndarray]

# A chunk is long enough to be worth sending to a worker, and small enough for its memory and cache.
_WIDEST, _NUMBERS_AT_ONCE, _ARMS_AT_ONCE = 250, 4_000_000, 25_000


@contextmanager
def concerning(part: str) -> Iterator[None]:
    """Say which part of a study a refusal is about. The number of a drawn row would mislead."""
    try:
        yield
    except (DataError, ModelError, TypeError) as error:
        error.args = (f"{part}: {getattr(error, 'problem', error)}",)
        raise


@dataclass(frozen=True)
class Trial:
    """Everything that a worker needs.

    Attributes
    ----------
    known, tally, active
        What the agent has seen before the study starts, and its arms, unless none is retired.
    follow_up : str or None
        The agent's context for how long a round has been watched.
    order, columns : ndarray
        Where the world has each of the agent's arms, and each element of its outcomes.
    """

    label: str
    agent: Agent
    known: Timeline
    tally: Tally
    active: np.ndarray | None
    follow_up: str | None
    memory: Memory
    world: World
    order: np.ndarray
    columns: np.ndarray
    schedule: Schedule

    @property
    def numbers_per_round(self) -> int:
        """In the tables of contexts and available arms, which are drawn whole."""
        problems = self.agent.problem, self.world.problem
        masks = 0 if self._has_every_arm else len(self.order) // 4 + 1
        return sum(problem.contexts.layout.size for problem in problems) + masks

    @property
    def is_textbook(self) -> bool:
        """Whether it is the setting that the bounds on regret are proved for."""
        is_plain = replace(self.schedule, record=()) == Schedule(self.schedule.horizon)
        is_fresh = not any(len(rows) for rows, _ in self.known) and self.world.fitted is None
        return is_plain and self._has_every_arm and is_fresh

    @property
    def _has_every_arm(self) -> bool:
        return self.active is None and self.world.active is None and self.world.available is None

    def chunks(self, replications: int) -> list[range]:
        """The replications that are played side by side. This depends on nothing but the trial."""
        problem, schedule = self.agent.problem, self.schedule
        size = schedule.horizon * self.numbers_per_round + 3 * schedule.rounds_held * schedule.slots
        size += problem.layout.size * min(problem.layout.size, 1000)
        size += sum(column.size for rows, _ in self.known for column in rows.columns)
        widest = self.agent.engine.widest if self.agent.keeps_posterior else _WIDEST
        most = max(min(widest, _NUMBERS_AT_ONCE // size, _ARMS_AT_ONCE // len(problem.arms)), 1)
        return [
            range(start, min(start + most, replications)) for start in range(0, replications, most)
        ]

    def play(self, replications: range) -> Results:
        """Results with leading axes of replications and episodes, and arms in the world's order."""
        schedule, n = self.schedule, len(replications)
        rng = generator(self.world.seed, "record", replications.start)
        episodes = range(schedule.episodes)
        kinds: dict[Record, Callable[[], RoundKeeper | Recorder]] = {
            True: lambda: Recorder(self.agent, n, schedule.checkpoints, self.order, rng),
            "rounds": lambda: RoundKeeper(self.world.problem, self.order),
        }
        keepers = [[kinds[kind]() for _ in episodes] for kind in schedule.record if kind in kinds]

        def note(this: Round) -> None:
            for own in keepers:
                own[this.episode].note(this)

        results = self.watch(replications, note if keepers else None)
        for own in keepers:
            results |= _by_episode([keeper.results() for keeper in own])
        return results

    def watch(self, replications: range, watcher: Watcher | None) -> Results:
        """Play, and show each round to the watcher before the agent hears its reward."""
        n, rng = len(replications), generator(self.world.seed, "agent", replications.start)
        with concerning(f"For {self.label}"):
            if (posterior := self.agent.start(n, rng)) is not None:
                posterior.follow(self.known, n)
            start, results = Start(self.agent, posterior, self.tally.repeated(n), rng), []
            for episode in range(self.schedule.episodes):
                world, feedback = replace(self.world, episode=episode), self._feedback(start)
                results.append(self._loop(world, feedback, replications, watcher))
                if episode + 1 < self.schedule.episodes:
                    start = self.memory.carry(start, feedback, self.schedule.horizon)
        return _by_episode(results)

    def _feedback(self, start: Start) -> Feedback:
        delay, world = self.schedule.delay, self.world.problem
        if not isinstance(delay, str) and self.agent.problem.moves:
            return Filtering(delay, self.schedule.batch, start)
        if not isinstance(delay, str):
            return FixedDelay(delay, start)
        if self.follow_up is None and self.world.follow_up is None:
            return DrawnDelay(world.outcomes.layout.slices[delay].start, start)
        censoring = Censoring(self.agent.problem, world, self.columns, delay, self.follow_up)
        return FollowUp(censoring, start)

    def _contexts(self, world: World, replications: range) -> list[np.ndarray]:
        """The world's and the agent's. Feedback fills in the agent's follow-up times."""
        fixed = {name: 1.0 for name in (self.follow_up, world.follow_up) if name}
        fixed |= {EPISODE: world.episode} if self.memory.is_stacked else {}
        problems = world.problem, self.agent.problem
        tables = world.context_tables(replications, self.schedule.horizon, *problems, fixed=fixed)
        if world.follow_up:
            tables[0][..., world.problem.contexts.layout.slices[world.follow_up]] = INFINITE
        return tables

    def _loop(
        self, world: World, feedback: Feedback, replications: range, watcher: Watcher | None
    ) -> Results:
        agent, schedule, slate = self.agent, self.schedule, self.schedule.slate
        n, order, columns = len(replications), self.order, self.columns
        world_contexts, contexts = self._contexts(world, replications)
        offered = world.masks(replications, schedule.horizon)
        masks = None if offered is None else playable(offered[..., order], self.active)
        outcomes, layout = agent.problem.outcomes, world.problem.outcomes.layout
        is_checked = isinstance(feedback, FollowUp) or outcomes.contains(
            world.problem.outcomes, order
        )
        has_one_best = slate is None and offered is None
        has_one_best &= not (world.problem.contexts.needed or world.problem.moves)
        score = Score(n, len(order), schedule, has_one_best)
        rng = generator(world.seed, "stop", replications.start, world.episode)
        decisions = Decisions(agent, feedback, schedule.stop, rng)
        first_cells, weight = np.arange(n)[:, None] * len(order), np.ones((n, 1))
        for stretch in world.stretches(
            replications, schedule.horizon, schedule.batch, world_contexts
        ):
            rounds = slice(stretch.start, stretch.start + stretch.outcomes.shape[1])
            by_round = stretch.outcomes.swapaxes(0, 1).reshape(-1, n * len(order), layout.size)
            played = []
            for step, t in enumerate(range(rounds.start, rounds.stop)):
                mask = self.active if masks is None else masks[:, t]
                if t % schedule.batch == 0:
                    feedback.deliver(t)
                    decisions.review(t, contexts[:, t], mask)
                now, context = feedback.now.set(contexts[:, t], mask), contexts[:, t : t + 1]
                if slate is None:
                    chosen = arms = decisions.overrule(agent.rule, now)[:, None]
                    played.append(theirs := order[arms])
                else:
                    chosen = choose_slate(agent.rule, now, slate)
                    arms, context = chosen.clip(0), context.repeat(chosen.shape[1], axis=1)
                    played.append(np.where(chosen == NO_ARM, NO_ARM, theirs := order[arms]))
                    named = layout.named(stretch.outcomes[:, step])
                    weight = 1.0 * seen_slots(slate, named, played[-1])
                drawn = by_round[step].take(first_cells + theirs, axis=0)
                rows = Rows(arms, drawn.take(columns, axis=2), context, weight)
                if not is_checked:
                    outcomes.check(rows[weight > 0])
                if watcher:
                    truth = stretch.values[:, min(step, stretch.values.shape[1] - 1), order]
                    belief = feedback.posterior, feedback.counts.tally
                    watcher(Round(world.episode, t + 1, chosen, rows, drawn, truth, mask, *belief))
                feedback.send(t, rows, drawn)
            sets = np.array(played).swapaxes(0, 1) if slate is None else stack_padded(played)
            score.add(stretch, sets, None if offered is None else offered[:, rounds])
        feedback.deliver(schedule.horizon)
        decisions.review(schedule.horizon, contexts[:, -1], mask)
        advice = decisions.conclude(contexts[:, -1], mask)
        results = score.results(np.append(order, NO_ARM)[advice])
        return results | ({"stopped_at": feedback.stopped_at} if schedule.stop else {})


def _by_episode(parts: Sequence[Results]) -> Results:
    return {name: stack_padded([part[name] for part in parts]) for name in parts[0]}
