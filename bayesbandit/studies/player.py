"""The agent's side of an episode: what it hears of its rounds and when, and when it stops.

Rows are shaped (replication, row). Where replications have different numbers of them, the rest are
padding, with weight zero. A round's *age* is the number of rounds that have been played since.
"""

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesbandit.errors import ModelError
from bayesbandit.inference.marginals import Marginals
from bayesbandit.inference.posterior import Belief, Posterior
from bayesbandit.log.tally import RunningTally, Tally
from bayesbandit.policies.base import Situation
from bayesbandit.policies.slates import NO_ARM
from bayesbandit.schema.rows import FORGOTTEN, Rows

if TYPE_CHECKING:
    from bayesbandit.studies.trial import Trial


class Player:
    """An agent that hears every row at the same age. Asking it whether to stop changes no choice.

    It chooses by ``now``. ``recommended`` is ``NO_ARM`` for a replication that is still running.
    """

    def __init__(
        self, trial: "Trial", posterior: Posterior | None, tally: Tally, rng: np.random.Generator
    ) -> None:
        self.agent, self._trial, self._stop = trial.agent, trial, trial.schedule.stop
        self._first, self._first_tally, self._rng = posterior, tally, rng
        self._delay: Any = trial.schedule.delay
        self._waiting = deque[Any]()
        self.stopped_at = np.full(len(tally.pulls), np.nan)
        self.recommended = np.full(len(tally.pulls), NO_ARM)
        self._believe(posterior, tally)

    def send(self, t: int, rows: Rows, drawn: np.ndarray) -> None:
        """Take round ``t``, counted from 0, with all that the world has drawn for its rows."""
        self._waiting.append(rows)

    def deliver(self, t: int) -> None:
        """Begin a period, with what is known before round ``t``."""
        if (ready := len(self._waiting) - self._delay) > 0:
            self._hear([self._waiting.popleft() for _ in range(ready)])

    def finish(self, horizon: int) -> None:
        """Deliver what the agent can take from this episode into the next."""
        self._delay = 0
        self.deliver(horizon + 1)

    def aside(self, rng: np.random.Generator) -> Situation:
        """As ``now``, but on a fork, so that drawing from it leaves no trace."""
        fork = self.posterior and self.posterior.fork(rng)
        return Situation(self.agent.problem, fork, self.counts.tally, rng)

    def review(
        self, t: int, contexts: np.ndarray, available: np.ndarray | None, rng: np.random.Generator
    ) -> None:
        """Ask the rule for stopping about the replications that still run after ``t`` rounds."""
        if not (t and self._stop and len(running := np.flatnonzero(self.recommended == NO_ARM))):
            return
        fork = self.posterior and self.posterior.fork(rng)
        # Only retired arms can be missing, so all replications have the same.
        offered = None if available is None else np.atleast_2d(available)[0]

        def situation(some: np.ndarray) -> Situation:
            def tally() -> Tally:
                pulls, totals, observations = self.counts.tally()
                return Tally(pulls[some], totals[some], observations)

            now = Situation(self.agent.problem, fork and _Among(fork, contexts, some), tally, rng)
            return now.set(contexts[some], offered)

        flags = np.asarray(self._stop(situation(running)))
        if flags.dtype != bool or flags.shape not in [(), running.shape]:
            raise TypeError(
                f"stop must give True or False for each replication, not {flags.dtype} shaped "
                f"{flags.shape}. Try stop=lambda now: now.prob_best().max(axis=1) > 0.95."
            )
        if flags.any():
            now = situation(ending := running[np.broadcast_to(flags, running.shape)])
            self.recommended[ending], self.stopped_at[ending] = now.best(now.mean()), t

    def choose_unless_stopped(self, now: Situation) -> np.ndarray:
        if not (is_running := self.recommended == NO_ARM).any():
            return self.recommended
        return np.where(is_running, self.agent.rule.choose(now), self.recommended)

    def conclude(self, now: Situation) -> np.ndarray:
        """Recommend an arm. Without a posterior, go by the averages, if those mean anything."""
        problem = self.agent.problem
        if not (self.posterior or (problem.value_map and not problem.contexts)):
            return self.recommended
        means = now.mean() if self.posterior else np.where(now.pulls > 0, now.averages, -np.inf)
        return np.where(self.recommended == NO_ARM, now.best(means), self.recommended)

    def _believe(self, posterior: Posterior | None, tally: Tally) -> None:
        self.posterior, self.counts = posterior, RunningTally(tally, self.agent.discount)
        self.now = Situation(self.agent.problem, posterior, self.counts.tally, self._rng)

    def _hear(self, due: list[Rows]) -> None:
        """A replication that has stopped learns no more. Its counts go on, to keep the time."""
        self.counts.add(rows := Rows.concatenate(due, axis=1) if len(due) > 1 else due[0])
        if self._stop:
            rows = rows.with_weight(rows.weight * np.isnan(self.stopped_at)[:, None])
        if self.posterior is not None:
            self.posterior.observe(rows, self.agent.discount)

    def _delays(self, drawn: np.ndarray) -> np.ndarray:
        delays = self._trial.world.problem.outcomes.layout.named(drawn)[self._delay]
        if delays.min() < 0:
            raise ModelError(
                f"The world drew a delay of {delays.min():g}. Give it a distribution that is never "
                "negative, such as pm.Exponential."
            )
        return delays

    def _joined(self) -> tuple[Any, ...]:
        """Where rows wait with some arrays about them: all the rows, and each array whole."""
        parts, *arrays = zip(*self._waiting, strict=True)
        self._waiting = deque([(Rows.concatenate(parts, axis=1), *map(np.hstack, arrays))])
        return self._waiting[0]


class _Among(Belief):
    """Some replications of a posterior. Unless it is sampled, the others cost nothing."""

    def __init__(self, whole: Posterior, contexts: np.ndarray, some: np.ndarray) -> None:
        self.problem, self._posterior, self._contexts = whole.problem, whole, contexts
        self._some: np.ndarray | slice = some
        if (state := whole.engine.among(whole.state, some)) is not None:
            self._posterior = Posterior(whole.engine, state, whole.stream)
            self._contexts, self._some = contexts[some], slice(None)
        self._marginals = (own := self._posterior.marginals(self._contexts)) and own.at(self._some)

    def sample_values(self, contexts: np.ndarray, n: int) -> np.ndarray:
        return self._posterior.sample_values(self._contexts, n)[self._some]

    def prob_best(self, contexts: np.ndarray, available: np.ndarray | None) -> np.ndarray:
        offered = np.ones(len(self.problem.arms), dtype=bool) if available is None else available
        contest = self._marginals and self._marginals.contest(offered, is_rough=True)
        return contest[0] if contest else super().prob_best(contexts, available)

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        return self._marginals


class Filtering(Player):
    """A moving agent, to which a row tells of the period that it was played in.

    Under a delay, its posterior stays with the latest rows, and a copy goes on to the present.
    """

    _n_heard = 0

    def deliver(self, t: int) -> None:
        assert self._first is not None
        self.posterior, batch = self._first, self._trial.schedule.batch
        while (ready := min(len(self._waiting) - self._delay, batch - self._n_heard % batch)) > 0:
            self._hear([self._waiting.popleft() for _ in range(ready)])
            self._n_heard += ready
            self.posterior.advance(int(self._n_heard % batch == 0))
        if self._delay:
            self._believe(ahead := self.posterior.fork(self._rng), self.counts.tally())
            ahead.advance(t // batch - self._n_heard // batch)


class DrawnDelay(Player):
    """It hears each row at the age that the world has drawn for it."""

    def send(self, t: int, rows: Rows, drawn: np.ndarray) -> None:
        self._waiting.append((rows, t + 1 + self._delays(drawn)))

    def deliver(self, t: float) -> None:
        if self._waiting:
            rows, arrival = self._joined()
            self._hear([_gathered(rows, arrival <= t)[0]])
            later, places = _gathered(rows, arrival > t)
            self._waiting[0] = later, arrival[places]

    def finish(self, horizon: int) -> None:
        self.deliver(np.inf)


def _gathered(rows: Rows, is_wanted: np.ndarray) -> tuple[Rows, tuple[np.ndarray, np.ndarray]]:
    """The wanted rows of each replication with the least padding, and where they were."""
    is_wanted = is_wanted & (rows.weight > 0)
    order = np.argsort(~is_wanted, axis=1, kind="stable")[:, : is_wanted.sum(axis=1).max()]
    places = np.arange(len(rows))[:, None], order
    return rows.with_weight(rows.weight * is_wanted)[places], places


class FollowUp(Player):
    """Each period shows it every row anew, as that stands at its age, and in its first period.

    Until its event has happened, a row shows no event, for as long as it has been watched. The
    events are the world's discrete outcomes, or all of them if it has none of those.
    """

    _shown: Rows | None = None

    def __init__(self, trial: "Trial", *start: Any) -> None:
        super().__init__(trial, *start)
        outcomes = trial.world.problem.outcomes
        others = [name for name in outcomes.names if name != self._delay]
        events = [name for name in others if outcomes.supports[name].is_discrete] or others
        names = np.array([own.name for own in outcomes for _ in own.columns])
        self._is_event, is_delay = np.isin(names, events), names[trial.columns] == self._delay
        is_zero = self._is_event[trial.columns]
        self._blank = np.where(is_zero if is_zero.any() else ~is_delay, 0.0, np.nan)
        self._is_delay_alone, self._deliveries = is_delay.all(), list[int]()

    def send(self, t: int, rows: Rows, drawn: np.ndarray) -> None:
        happens = drawn[..., self._is_event].any(axis=-1) | (not self._is_event.any())
        waits = np.where(happens, self._delays(drawn), np.inf)
        self._waiting.append((rows, waits, np.full(rows.shape[1], t + 1)))
        # Both forms that a row can take: its first, and its last.
        for ages in np.ones_like(waits), np.where(happens, waits + 1, 1.0):
            self.agent.problem.outcomes.check(self._at_age(rows, waits, ages)[rows.weight > 0])

    def deliver(self, t: int) -> None:
        if t < 2:
            return  # A row that has been watched for no time says nothing.
        self._deliveries.append(t)
        rows, waits, rounds = self._joined()
        n, n_periods, discount = np.sum(rounds < t), len(self._deliveries), self.agent.discount
        ages = np.fmin(self.stopped_at, t)[:, None] - rounds[:n]
        shown = self._at_age(rows[:, :n], waits[:, :n], ages.clip(1))
        periods = np.searchsorted(self._deliveries, rounds[:n], "right")
        tally = self._first_tally.extended(shown, periods, n_periods, discount)
        weight = (ages > 0) * shown.weight * discount ** (n_periods - 1 - periods)
        old, self._shown = self._shown, shown.with_weight(weight * (weight > FORGOTTEN))
        posterior = self.posterior
        if self._first and not (old and posterior and posterior.amend(old, self._shown, discount)):
            posterior = self._first.fork(self._rng)
            posterior.observe(self._shown, discount**n_periods)
        self._believe(posterior, tally)

    def _at_age(self, rows: Rows, waits: np.ndarray, ages: np.ndarray) -> Rows:
        shown, blank = rows.copy(), ages[..., None] if self._is_delay_alone else self._blank
        shown.outcomes = np.where((waits <= ages)[..., None], rows.outcomes, blank)
        if name := self._trial.follow_up:
            shown.contexts[..., self.agent.problem.contexts.layout.slices[name]] = ages[..., None]
        return shown
