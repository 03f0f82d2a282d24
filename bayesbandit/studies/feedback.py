"""What an agent hears of the rounds that it has played, when, and what it keeps between episodes.

Rows are shaped (replication, row). Where replications have different numbers of them, the rest are
padding, with weight zero. A round's *age* is the number of rounds that have been played since.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.errors import ModelError
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log.tally import RunningTally, Tally
from bayesbandit.model.problem import Problem
from bayesbandit.model.sharing import split_shared, stack_episodes
from bayesbandit.policies.base import Situation
from bayesbandit.schema.rows import FORGOTTEN, Rows


class Start(NamedTuple):
    """An agent as an episode begins."""

    agent: Agent
    posterior: Posterior | None
    tally: Tally
    rng: np.random.Generator


class Feedback(ABC):
    """An agent's posterior and counts in one episode, and the rows that it has yet to hear."""

    def __init__(self, start: Start) -> None:
        self._start, self._agent = start, start.agent
        self.stopped_at = np.full(len(start.tally.pulls), np.nan)
        self._believe(start.posterior, start.tally)

    @abstractmethod
    def send(self, t: int, rows: Rows, drawn: np.ndarray) -> None:
        """Take round ``t``, counted from 0, with all that the world has drawn for its rows."""

    @abstractmethod
    def deliver(self, t: int) -> None:
        """Begin a period, with what is known before round ``t``."""

    @abstractmethod
    def finish(self, horizon: int) -> None:
        """Deliver what the agent can take from this episode into the next."""

    def _believe(self, posterior: Posterior | None, tally: Tally) -> None:
        self.posterior, self.counts = posterior, RunningTally(tally, self._agent.discount)
        self.now = Situation(self._agent.problem, posterior, self.counts.tally, self._start.rng)

    def _hear(self, rows: Rows) -> None:
        self.counts.add(rows)
        if self.posterior is not None:
            self.posterior.observe(self._heeded(rows), self._agent.discount)

    def _heeded(self, rows: Rows) -> Rows:
        """A replication that has stopped learns no more. Its counts go on, to keep the time."""
        is_running = np.isnan(self.stopped_at)
        return rows if is_running.all() else rows.with_weight(rows.weight * is_running[:, None])


class FixedDelay(Feedback):
    """Every row arrives at the same age."""

    def __init__(self, delay: int, start: Start) -> None:
        super().__init__(start)
        self._delay, self._waiting = delay, deque[Rows]()

    def send(self, t: int, rows: Rows, drawn: np.ndarray) -> None:
        self._waiting.append(rows)

    def deliver(self, t: int) -> None:
        if (ready := len(self._waiting) - self._delay) > 0:
            due = [self._waiting.popleft() for _ in range(ready)]
            self._hear(Rows.concatenate(due, axis=1) if ready > 1 else due[0])

    def finish(self, horizon: int) -> None:
        self._delay = 0
        self.deliver(horizon)


class Filtering(FixedDelay):
    """For a moving agent, to which a row tells of the period that it was played in.

    Under a delay, its posterior stays with the latest rows, and a copy goes on to the present.
    """

    def __init__(self, delay: int, batch: int, start: Start) -> None:
        super().__init__(delay, start)
        self._batch, self._n_heard = batch, 0

    def deliver(self, t: int) -> None:
        posterior, batch = self._start.posterior, self._batch
        assert posterior is not None
        while (ready := min(len(self._waiting) - self._delay, batch - self._n_heard % batch)) > 0:
            due = [self._waiting.popleft() for _ in range(ready)]
            self.counts.add(rows := Rows.concatenate(due, axis=1) if ready > 1 else due[0])
            posterior.observe(self._heeded(rows))
            self._n_heard += ready
            posterior.advance(int(self._n_heard % batch == 0))
        if self._delay:
            ahead = posterior.fork(self._start.rng)
            ahead.advance(t // batch - self._n_heard // batch)
            self._believe(ahead, self.counts.tally())


class DrawnDelay(Feedback):
    """Each row arrives at the age that the world has drawn for it, in column ``delay``."""

    def __init__(self, delay: int, start: Start) -> None:
        super().__init__(start)
        self._delay = delay
        self._sent: list[tuple[Rows, np.ndarray]] = []

    def send(self, t: int, rows: Rows, drawn: np.ndarray) -> None:
        self._sent.append((rows, t + 1 + _delays(drawn, self._delay)))

    def deliver(self, t: float) -> None:
        if self._sent:
            parts, arrivals = zip(*self._sent, strict=True)
            rows, arrival = Rows.concatenate(parts, axis=1), np.hstack(arrivals)
            self._hear(_gathered(rows, arrival <= t)[0])
            waiting, places = _gathered(rows, arrival > t)
            self._sent = [(waiting, arrival[places])]

    def finish(self, horizon: int) -> None:
        self.deliver(np.inf)


class Censoring:
    """What a row shows until its event has happened: no event, as long as it has been watched.

    The events are the world's discrete outcomes, or all of them if it has none of those.
    """

    def __init__(
        self, agent: Problem, world: Problem, columns: np.ndarray, delay: str, follow_up: str | None
    ) -> None:
        outcomes = world.outcomes
        others = [name for name in outcomes.names if name != delay]
        events = [name for name in others if outcomes.supports[name].is_discrete] or others
        self._delay = outcomes.layout.slices[delay].start
        self._is_event = np.zeros(outcomes.layout.size, dtype=bool)
        for name in events:
            self._is_event[outcomes.layout.slices[name]] = True
        self._is_delay_alone = columns.tolist() == [self._delay]
        is_zero = (
            self._is_event[columns] if self._is_event[columns].any() else columns != self._delay
        )
        self._blank = np.where(is_zero, 0.0, np.nan)
        self._follow_up = None if follow_up is None else agent.contexts.layout.slices[follow_up]

    def waits(self, drawn: np.ndarray) -> np.ndarray:
        """The age at which each row's event happens, which may be never."""
        delays = _delays(drawn, self._delay)
        happens = drawn[..., self._is_event].any(axis=-1) | (not self._is_event.any())
        return np.where(happens, delays, np.inf)

    def at_age(self, rows: Rows, waits: np.ndarray, ages: np.ndarray) -> Rows:
        blank = ages[..., None] if self._is_delay_alone else self._blank
        shown = rows.copy()
        shown.outcomes = np.where((waits <= ages)[..., None], rows.outcomes, blank)
        if self._follow_up is not None:
            shown.contexts[..., self._follow_up] = ages[..., None]
        return shown


class FollowUp(Feedback):
    """Each period shows every row anew, as it stands at its age, and in its first period."""

    def __init__(self, censoring: Censoring, start: Start) -> None:
        super().__init__(start)
        self._censoring = censoring
        self._sent: list[tuple[Rows, np.ndarray, np.ndarray]] = []
        self._periods, self._n_periods = np.empty(0, np.int64), 0
        self._shown: Rows | None = None

    def send(self, t: int, rows: Rows, drawn: np.ndarray) -> None:
        waits = self._censoring.waits(drawn)
        self._sent.append((rows, waits, np.full(rows.shape[1], t)))
        # Both forms that a row can take: its first, and its last.
        for ages in np.ones_like(waits), np.where(np.isfinite(waits), waits + 1, 1.0):
            shown = self._censoring.at_age(rows, waits, ages)
            self._agent.problem.outcomes.check(shown[rows.weight > 0])

    def deliver(self, t: int) -> None:
        if t < 2:
            return  # A row that has been watched for no time says nothing.
        parts, all_waits, all_rounds = zip(*self._sent, strict=True)
        rows, waits = Rows.concatenate(parts, axis=1), np.hstack(all_waits)
        rounds = np.concatenate(all_rounds)
        self._sent, n = [(rows, waits, rounds)], int(np.sum(rounds < t - 1))
        ages = np.fmin(self.stopped_at, t)[:, None] - 1 - rounds[:n]
        shown = self._censoring.at_age(rows[:, :n], waits[:, :n], ages.clip(1))
        self._periods = np.append(self._periods, np.full(n - len(self._periods), self._n_periods))
        self._n_periods += 1
        discount = self._agent.discount
        tally = self._start.tally.extended(shown, self._periods, self._n_periods, discount)
        weight = (ages > 0) * shown.weight * discount ** (self._n_periods - 1 - self._periods)
        self._believe(self._amended(shown.with_weight(weight * (weight > FORGOTTEN))), tally)

    def finish(self, horizon: int) -> None:
        self.deliver(horizon + 1)

    def _amended(self, rows: Rows) -> Posterior | None:
        first, posterior, discount = self._start.posterior, self.posterior, self._agent.discount
        if first is None or posterior is None:
            return None
        old, self._shown = self._shown, rows
        if old is None or not posterior.amend(old, self._shown, discount):
            posterior = first.fork(self._start.rng)
            posterior.observe(self._shown, discount**self._n_periods)
        return posterior


def _delays(drawn: np.ndarray, column: int) -> np.ndarray:
    if (delays := drawn[..., column]).min() < 0:
        raise ModelError(
            f"The world drew a delay of {delays.min():g}. Give it a distribution that is never "
            "negative, such as pm.Exponential."
        )
    return delays


def _gathered(rows: Rows, is_wanted: np.ndarray) -> tuple[Rows, tuple[np.ndarray, np.ndarray]]:
    """The wanted rows of each replication with the least padding, and where they were."""
    is_wanted = is_wanted & (rows.weight > 0)
    order = np.argsort(~is_wanted, axis=1, kind="stable")[:, : is_wanted.sum(axis=1).max()]
    places = np.arange(len(rows))[:, None], order
    return rows.with_weight(rows.weight * is_wanted)[places], places


@dataclass(frozen=True)
class Memory:
    """What an agent takes into the next episode: its posterior of the shared parameters.

    That is exact. Where it has no closed form, the agent's model ``is_stacked``: widened to all
    episodes at once, with the number of the episode as a context, and its posterior simply goes on.
    ``is_shared`` is a mask over the parameters of one episode.
    """

    is_shared: np.ndarray
    is_stacked: bool = False

    def carry(self, start: Start, feedback: Feedback, horizon: int) -> Start:
        """The start of the next episode."""
        (n, n_arms), agent = start.tally.pulls.shape, start.agent
        tally = Tally.empty(n_arms).repeated(n)
        if not self.is_shared.any():
            return start._replace(posterior=agent.start(n, start.rng), tally=tally)
        feedback.finish(horizon)
        if self.is_shared.all():
            tally = feedback.counts.tally()
        elif (posterior := feedback.posterior) and not self.is_stacked:
            renew = agent.engine.renewal(self.is_shared)
            assert renew is not None
            posterior.state = renew(posterior.state)
        return start._replace(posterior=feedback.posterior, tally=tally)


def for_episodes(agent: Agent, shared: Sequence[str], episodes: int) -> tuple[Agent, Memory]:
    """The agent as it plays, given the shared variables that its model has."""
    problem = agent.problem
    nothing = Memory(np.zeros(problem.layout.size, dtype=bool))
    if not shared or episodes == 1:
        return agent, nothing
    if problem.moves:
        raise ModelError("A moving model cannot carry what is shared into another episode.")
    is_shared = (sharing := split_shared(problem, shared)).is_shared
    if is_shared.all():
        return agent, Memory(is_shared)
    if not agent.rule.uses_posterior:
        return agent, nothing
    # A discount fades each old row, which the summary of an episode no longer tells apart.
    if agent.discount == 1 and agent.engine.renewal(is_shared):
        return agent, Memory(is_shared)
    stacked = stack_episodes(problem, sharing, episodes)
    engine = Agent.carried_over(stacked, agent.policy, agent.inference, agent.discount).engine
    return replace(agent, problem=stacked, engine=engine), Memory(is_shared, is_stacked=True)
