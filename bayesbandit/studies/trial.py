"""One agent in one world: the unit of work that a study hands to an executor."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesbandit.agent import Agent
from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.tally import RunningTally, Tally
from bayesbandit.policies.situation import Situation
from bayesbandit.problem.rows import Rows
from bayesbandit.randomness import generator
from bayesbandit.studies.recording import Recorder, Round
from bayesbandit.studies.score import Score
from bayesbandit.studies.world import World

# A chunk is long enough to be worth sending to a worker, and small enough for its memory and cache.
_EXACT_CHUNK, _SAMPLED_CHUNK = 250, 10
_NUMBERS_AT_ONCE, _ARMS_AT_ONCE = 4_000_000, 25_000


@dataclass(frozen=True)
class Schedule:
    """Choices see feedback every ``batch`` rounds, each reward ``delay`` rounds late."""

    horizon: int
    batch: int
    delay: int
    record: bool

    @property
    def checkpoints(self) -> np.ndarray:
        return np.union1d(1, -(-self.horizon * np.arange(1, 201) // 200))


@dataclass(frozen=True)
class Trial:
    """``known`` and ``tally`` hold what the agent has seen before the study starts."""

    label: str
    agent: Agent
    known: Rows
    tally: Tally
    world: World
    schedule: Schedule

    @property
    def n_context_columns(self) -> int:
        return self.agent.problem.contexts.layout.size + self.world.problem.contexts.layout.size

    def chunks(self, replications: int) -> list[range]:
        """The replications that are played side by side. This depends on nothing but the trial."""
        problem, schedule = self.agent.problem, self.schedule
        waiting = min(schedule.batch + schedule.delay, schedule.horizon)
        state = problem.layout.size * min(problem.layout.size, 1000)
        size = schedule.horizon * self.n_context_columns + 3 * waiting + state
        widest = _SAMPLED_CHUNK if self.agent.runs_sampler else _EXACT_CHUNK
        most = max(min(widest, _NUMBERS_AT_ONCE // size, _ARMS_AT_ONCE // len(problem.arms)), 1)
        return [
            range(start, min(start + most, replications)) for start in range(0, replications, most)
        ]

    def play(self, replications: range) -> dict[str, np.ndarray]:
        """Results with a leading axis of replications, and arms in the world's order."""
        if not self.schedule.record:
            return self.watch(replications, None)
        rng = generator(self.world.seed, "record", replications.start)
        recorder = Recorder(self.agent, len(replications), self.schedule.checkpoints, rng)
        return self.watch(replications, recorder.note) | recorder.results(np.argsort(self._order))

    def watch(
        self, replications: range, watcher: Callable[[Round], object] | None
    ) -> dict[str, np.ndarray]:
        """Play, and show each round to the watcher before the agent hears its reward."""
        try:
            return self._loop(replications, watcher)
        except DataError as error:
            raise DataError(f"For {self.label}: {error.problem}") from None
        except ModelError as error:
            raise ModelError(f"For {self.label}: {error}") from None

    @property
    def _order(self) -> np.ndarray:
        """The world's position of each of the agent's arms."""
        return np.array(
            [self.world.problem.arms.by_text[a] for a in self.agent.problem.arms.by_text]
        )

    def _loop(
        self, replications: range, watcher: Callable[[Round], object] | None
    ) -> dict[str, np.ndarray]:
        agent, world, schedule, order = self.agent, self.world, self.schedule, self._order
        n, rng = len(replications), generator(world.seed, "agent", replications.start)
        if (posterior := agent.start(n, rng)) is not None:
            posterior.observe(self.known[None][np.zeros(n, int)])
        counts = RunningTally(self.tally.repeated(n), agent.discount)
        now = Situation(agent.problem, posterior, counts.tally, rng)
        world_contexts, contexts = world.context_tables(
            replications, schedule.horizon, world.problem, agent.problem
        )
        is_contained = agent.problem.support.contains(world.problem.support, order)
        score = Score(n, len(order), schedule.checkpoints, bool(world.problem.contexts))
        waiting: deque[Rows] = deque()
        first_cells, ones = np.arange(n) * len(order), np.ones((n, 1))
        for stretch in world.stretches(replications, schedule.horizon, world_contexts):
            played = np.empty(stretch.rewards.shape[:2], dtype=np.intp, order="F")
            for step in range(played.shape[1]):
                t = stretch.start + step
                if t % schedule.batch == 0 and (ready := len(waiting) - schedule.delay) > 0:
                    due = [waiting.popleft() for _ in range(ready)]
                    rows = Rows.concatenate(due, axis=1) if ready > 1 else due[0]
                    counts.add(rows)
                    if posterior is not None:
                        posterior.observe(rows, agent.discount)
                arms = agent.rule.choose(now.set(contexts[:, t]))
                played[:, step] = order[arms]
                rewards = stretch.rewards[:, step].take(first_cells + played[:, step])
                row = Rows(arms[:, None], rewards[:, None, None], contexts[:, t : t + 1], ones)
                if not is_contained:
                    agent.problem.support.check(row[:, 0])
                if watcher:
                    truth = stretch.values[:, step, order]
                    watcher(Round(t + 1, row[:, 0], truth, posterior, counts.tally))
                waiting.append(row)
            score.add(stretch.start, stretch.values, played)
        return score.results()
