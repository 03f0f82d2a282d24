"""One agent in one world: the unit of work that a study hands to an executor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.errors import DataError, ModelError
from bayesbandit.inference.engine import Engine
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log.tally import Tally
from bayesbandit.model.sharing import EPISODE
from bayesbandit.policies.slates import best_sets, seen_slots
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Rows, Timeline
from bayesbandit.studies.design import Record, Schedule
from bayesbandit.studies.player import DrawnDelay, Filtering, FollowUp, Player
from bayesbandit.studies.recording import Recorder, Round, RoundKeeper, Score, stack_padded
from bayesbandit.studies.world import World, playable

type Watcher = Callable[[Round], object]
type Results = dict[str, np.ndarray]

# A chunk is long enough to be worth sending to a worker, and small enough for its memory and cache.
_NUMBERS_AT_ONCE, _ARMS_AT_ONCE = 4_000_000, 25_000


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
    """Everything that a worker needs. It plays, and reports, with arms in the agent's order.

    Attributes
    ----------
    place : dict
        Its cells in the study's grid: all along a dimension that it ignores.
    known, tally, active
        What the agent has seen before the study starts, and its arms, unless none is retired.
    follow_up : str or None
        The agent's context for how long a round has been watched.
    is_shared : ndarray of bool
        The parameters of one episode whose posterior the agent takes into the next.
    order, columns : ndarray
        Where the world has each of the agent's arms, and each element of its outcomes.
    """

    label: str
    place: dict[str, int]
    agent: Agent
    known: Timeline
    tally: Tally
    active: np.ndarray | None
    follow_up: str | None
    is_shared: np.ndarray
    world: World
    order: np.ndarray
    columns: np.ndarray
    schedule: Schedule

    @property
    def numbers_per_round(self) -> int:
        """In the tables of contexts and available arms, which are drawn whole."""
        masks = 0 if self._has_every_arm else len(self.order) // 4 + 1
        return masks + sum(side.problem.contexts.layout.size for side in (self.agent, self.world))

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
        widest = (self.agent.engine if self.agent.keeps_posterior else Engine).widest
        most = max(min(widest, _NUMBERS_AT_ONCE // size, _ARMS_AT_ONCE // len(problem.arms)), 1)
        return [range(replications)[start:][:most] for start in range(0, replications, most)]

    def play(self, replications: range) -> Results:
        """Results with leading axes of replications and episodes."""
        return self.watch(replications, record=self.schedule.record)

    def watch(
        self, replications: range, *watchers: Watcher, record: tuple[Record, ...] = ()
    ) -> Results:
        """Play, and show each round to the watchers before the agent hears its reward."""
        schedule, n, parts = self.schedule, len(replications), []
        rng = generator(self.world.seed, "agent", replications.start)
        aside = generator(self.world.seed, "record", replications.start)
        with concerning(f"For {self.label}"):
            posterior, tally = self.agent.start(n, rng), self.tally.repeated(n)
            if posterior:
                posterior.follow(self.known, n)
            for episode in range(schedule.episodes):
                world = replace(self.world, episode=episode)
                player = self._kind_of_player(self, posterior, tally, rng)
                keepers: list[Recorder | RoundKeeper] = []
                if True in record:
                    keepers.append(Recorder(self.agent, n, schedule.checkpoints, aside))
                if "rounds" in record:
                    keepers.append(RoundKeeper(world.problem))
                parts.append(self._loop(world, player, replications, [*watchers, *keepers]))
                for keeper in keepers:
                    parts[-1] |= keeper.results
                if episode + 1 < schedule.episodes:
                    posterior, tally = self._carried(player, n, rng)
        return {name: stack_padded([part[name] for part in parts]) for name in parts[0]}

    @property
    def _kind_of_player(self) -> type[Player]:
        if self.schedule.delay_outcome:
            return FollowUp if self.follow_up or self.world.follow_up else DrawnDelay
        return Filtering if self.agent.problem.moves else Player

    def _carried(
        self, player: Player, n: int, rng: np.random.Generator
    ) -> tuple[Posterior | None, Tally]:
        """Into the next episode. The posterior of a model of all episodes simply goes on."""
        blank = Tally.empty(len(self.order)).repeated(n)
        if not self.is_shared.any():
            return self.agent.start(n, rng), blank
        player.finish(self.schedule.horizon)
        if self.is_shared.all():
            return player.posterior, player.counts.tally()
        is_stacked = EPISODE in self.agent.problem.contexts
        if (
            player.posterior
            and not is_stacked
            and (renew := self.agent.engine.renewal(self.is_shared))
        ):
            player.posterior.state = renew(player.posterior.state)
        return player.posterior, blank

    def _loop(
        self, world: World, player: Player, replications: range, watchers: list[Watcher]
    ) -> Results:
        schedule, problem, rule = self.schedule, self.agent.problem, self.agent.rule
        n, slate = len(replications), schedule.slate
        # A slice spares the usual study a copy of every stretch.
        order = slice(None) if (np.diff(self.order) > 0).all() else self.order
        world_contexts, contexts = world.context_tables(
            replications, schedule.horizon, problem, self.follow_up
        )
        offered = masks = world.masks(replications, schedule.horizon)
        if offered is not None:
            masks = playable(offered := offered[..., order], self.active)
        is_checked = isinstance(player, FollowUp) or problem.outcomes.contains(
            world.problem.outcomes, self.order
        )
        score, layout = Score(n, len(self.order), schedule), world.problem.outcomes.layout
        rng = generator(world.seed, "stop", replications.start, world.episode)
        choose = player.choose_unless_stopped if schedule.stop else rule.choose
        each, weight = np.arange(n)[:, None], np.ones((n, 1))
        for rounds, values, outcomes in world.stretches(
            replications, schedule.horizon, schedule.batch, world_contexts
        ):
            values, played = values[..., order], []
            for t, by_arm in zip(rounds, outcomes[:, :, order], strict=True):
                mask, present = self.active if masks is None else masks[:, t], contexts[:, t]
                if t % schedule.batch == 0:
                    player.deliver(t)
                    if schedule.stop:
                        player.review(t, present, mask, rng)
                now, context = player.now.set(present, mask), present[:, None]
                if slate is None:
                    chosen = arms = choose(now)[:, None]
                else:
                    chosen = best_sets(slate, rule.slate_scores(now), now.available, now.rng)
                    arms, context = chosen.clip(0), context.repeat(chosen.shape[1], axis=1)
                    weight = 1.0 * seen_slots(slate, layout.named(by_arm), chosen)
                drawn = by_arm[each, arms]
                rows = Rows(arms, drawn.take(self.columns, axis=2), context, weight)
                if not is_checked:
                    problem.outcomes.check(rows[weight > 0])
                for watcher in watchers:
                    truth = values[:, min(t - rounds.start, values.shape[1] - 1)]
                    watcher(Round(t + 1, chosen, rows, drawn, truth, mask, player))
                player.send(t, rows, drawn)
                played.append(chosen)
            sets = np.array(played).swapaxes(0, 1) if slate is None else stack_padded(played)
            score.add(rounds, values, sets, offered)
        player.deliver(schedule.horizon)
        player.review(schedule.horizon, present, mask, rng)
        varies = (
            slate or offered is not None or world.problem.contexts.needed or world.problem.moves
        )
        results = score.results(player.conclude(player.aside(rng).set(present, mask)), not varies)
        return results | ({"stopped_at": player.stopped_at} if schedule.stop else {})
