"""One agent in one world: the unit of work that a study hands to an executor."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from bayesbandit.agent import Agent
from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.tally import Tally
from bayesbandit.policies.situation import Situation
from bayesbandit.problem.rows import Rows
from bayesbandit.randomness import generator
from bayesbandit.studies.recording import Recorder
from bayesbandit.studies.world import World

_NUMBERS_AT_ONCE = 4_000_000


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

    def chunks(self, replications: int) -> list[range]:
        """The replications that are played side by side. This depends on nothing but the trial."""
        problem, schedule = self.agent.problem, self.schedule
        columns = problem.contexts.layout.size + self.world.problem.contexts.layout.size
        waiting = min(schedule.batch + schedule.delay, schedule.horizon)
        size = (
            schedule.horizon * columns
            + 3 * waiting
            + min(problem.layout.size**2, 1000 * problem.layout.size)
        )
        most = max(
            min(
                10 if self.agent.runs_sampler else 250,
                _NUMBERS_AT_ONCE // size,
                25_000 // len(problem.arms),
            ),
            1,
        )
        return [
            range(start, min(start + most, replications)) for start in range(0, replications, most)
        ]

    def play(self, replications: range) -> dict[str, np.ndarray]:
        """Results with a leading axis of replications, and arms in the world's order."""
        try:
            return _Play(self, replications).run()
        except DataError as error:
            raise DataError(f"For {self.label}: {error.problem}") from None
        except ModelError as error:
            raise ModelError(f"For {self.label}: {error}") from None


class _Play:
    def __init__(self, trial: Trial, replications: range) -> None:
        self._trial, self._replications = trial, replications
        agent, world, n = trial.agent, trial.world, len(replications)
        self._to_world = np.array(
            [world.problem.arms.by_text[label] for label in agent.problem.arms.by_text]
        )
        self._is_contained = agent.problem.support.contains(world.problem.support, self._to_world)
        rng = generator(world.seed, "agent", replications.start)
        self._posterior = agent.start(n, rng)
        self._counts = _Counts(trial.tally.repeated(n), agent.discount)
        self._situation = Situation(agent.problem, self._posterior, self._counts.tally, rng)
        if self._posterior is not None:
            self._posterior.observe(trial.known[None][np.zeros(n, int)])
        self._recorder = None
        if trial.schedule.record:
            rng = generator(world.seed, "record", replications.start)
            self._recorder = Recorder(
                agent, self._posterior, self._counts.tally, trial.schedule.checkpoints, rng
            )

    def run(self) -> dict[str, np.ndarray]:
        world, schedule, n = self._trial.world, self._trial.schedule, len(self._replications)
        problems = world.problem, self._trial.agent.problem
        world_contexts, contexts = world.context_tables(
            self._replications, schedule.horizon, *problems
        )
        score = _Score(n, len(self._to_world), schedule, bool(world.problem.contexts))
        waiting: deque[Rows] = deque()
        first_cells, ones = np.arange(n) * len(self._to_world), np.ones((n, 1))
        for stretch in world.stretches(self._replications, schedule.horizon, world_contexts):
            played = np.empty(stretch.rewards.shape[:2], dtype=np.intp, order="F")
            for step in range(played.shape[1]):
                t = stretch.start + step
                if t % schedule.batch == 0 and (ready := len(waiting) - schedule.delay) > 0:
                    due = [waiting.popleft() for _ in range(ready)]
                    self._observe(Rows.concatenate(due, axis=1) if due[1:] else due[0])
                arms = self._trial.agent.rule.choose(self._situation.set(contexts[:, t]))
                played[:, step] = self._to_world[arms]
                if self._recorder:
                    self._recorder.note(
                        t + 1, contexts[:, t], arms, stretch.values[:, step, self._to_world]
                    )
                rewards = stretch.rewards[:, step].take(first_cells + played[:, step])
                row = Rows(arms[:, None], rewards[:, None, None], contexts[:, t : t + 1], ones)
                if not self._is_contained:
                    self._trial.agent.problem.support.check(row[:, 0])
                waiting.append(row)
            score.add(stretch.start, stretch.values, played)
        recorded = self._recorder.results(np.argsort(self._to_world)) if self._recorder else {}
        return score.results() | recorded

    def _observe(self, rows: Rows) -> None:
        if self._posterior is not None:
            self._posterior.observe(rows, self._trial.agent.discount)
        self._counts.add(rows)


class _Counts:
    """A tally that is brought up to date only now and then, or when a policy asks."""

    def __init__(self, tally: Tally, discount: float) -> None:
        self._tally, self._discount = tally, discount
        self._batches: list[Rows] = []

    def add(self, rows: Rows) -> None:
        self._batches.append(rows)
        if len(self._batches) >= 64:
            self.tally()

    def tally(self) -> Tally:
        if batches := self._batches:
            periods = np.repeat(np.arange(len(batches)), [rows.shape[1] for rows in batches])
            rows, self._batches = Rows.concatenate(batches, axis=1), []
            self._tally = self._tally.extended(rows, periods, len(batches), self._discount)
        return self._tally


class _Score:
    """Regret and pulls, and what the last tenth of the rounds settled on."""

    def __init__(self, n: int, n_arms: int, schedule: Schedule, has_context: bool) -> None:
        self._checkpoints, self._horizon, self._has_context = (
            schedule.checkpoints,
            schedule.horizon,
            has_context,
        )
        self._regret, self._total = np.empty((n, len(self._checkpoints))), np.zeros((n, 1))
        self._pulls, self._late_pulls, self._late_errors, self._values = np.zeros((4, n, n_arms))

    def add(self, start: int, values: np.ndarray, played: np.ndarray) -> None:
        distinct = values if self._has_context else values[:, :1]
        gaps = (
            distinct.max(axis=2) - np.take_along_axis(distinct, played[..., None], axis=2)[..., 0]
        )
        totals = self._total + gaps.cumsum(axis=1)
        self._total = totals[:, -1:]
        is_here = (start < self._checkpoints) & (self._checkpoints <= start + played.shape[1])
        self._regret[:, is_here] = totals[:, self._checkpoints[is_here] - start - 1]
        self._values += distinct.mean(axis=1) * played.shape[1] / self._horizon

        cells = played + np.arange(len(played))[:, None] * values.shape[2]
        late = slice(max(self._horizon * 9 // 10 - start, 0), None)
        self._pulls += self._count(cells)
        self._late_pulls += self._count(cells[:, late])
        self._late_errors += self._count(cells[:, late][gaps[:, late] > 0])

    def _count(self, cells: np.ndarray) -> np.ndarray:
        return np.bincount(cells.ravel(), minlength=self._pulls.size).reshape(self._pulls.shape)

    def results(self) -> dict[str, np.ndarray]:
        if self._has_context:
            is_wrong = 2 * self._late_errors.sum(axis=1) > self._late_pulls.sum(axis=1)
        else:
            is_wrong = (
                self._late_errors[np.arange(len(self._pulls)), self._late_pulls.argmax(axis=1)] > 0
            )
        return {
            "regret": self._regret,
            "pulls": self._pulls.astype(np.int64),
            "true_value": self._values,
            "settled_wrong": is_wrong,
        }
