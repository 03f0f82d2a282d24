"""A live bandit's log with the posterior that is kept in step with it, and frozen views of them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.inference.engine import Refit
from bayesbandit.inference.look import Look
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log.record import Log
from bayesbandit.model.problem import Problem
from bayesbandit.policies import Situation
from bayesbandit.randomness import derived_seed, generator
from bayesbandit.schema.clock import Clock
from bayesbandit.schema.rows import Rows, Timeline, timeline_of


class States(NamedTuple):
    """A posterior's state now, and as of the last update.

    Choices may move a sampler, and a look must not depend on when it was first taken.
    """

    live: Any
    settled: Any


class Learner:
    """Each change reaches both the log and the posterior or, after any error, neither.

    Attributes
    ----------
    posterior : Posterior or None
        The one that choices are drawn from, if the policy keeps one.
    settled
        Its state as of the last update.
    """

    settled: Any

    def __init__(
        self, agent: Agent, log: Log, rng: np.random.Generator, states: States | None
    ) -> None:
        self._agent, self.log, self._rng, self._moves = agent, log, rng, agent.problem.moves
        self._draws_to_learn = not agent.engine.draws_are_independent
        self._adopt(states and Posterior(agent.engine, states.live, rng), states and states.settled)
        if agent.keeps_posterior:
            self.posterior_to_draw_from()

    @property
    def states(self) -> States | None:
        return None if self.posterior is None else States(self.posterior.state, self.settled)

    def posterior_to_draw_from(self) -> Posterior:
        """Under a policy that keeps none, one is fitted now and kept up from here on."""
        if self.posterior is None:
            self._adopt(posterior := self._fitted(), posterior.state)
        assert self.posterior is not None
        return self.posterior

    def absorb(self, rows: Rows, clock: Clock | None) -> None:
        """Take the staged row, as a period of its own or in the latest of a ``clock``."""
        log, posterior, (n_rows, periods) = self.log, self.posterior, self.log.end
        end, old = (n_rows + 1, clock.n_periods if clock else periods + 1), log.clock
        if posterior is None:
            log.end, log.clock = end, clock or old
            return
        states = posterior.state, self.settled
        random_state = self._rng.bit_generator.state if self._draws_to_learn else None
        try:
            if clock:
                posterior.advance(end[1] - 1 - log.present)
                posterior.observe(rows, log.discount ** (end[1] - periods))
                log.clock = clock
            else:
                posterior.observe(rows, log.discount)
                if self._moves:
                    posterior.advance(1)
            self.settled, log.end = posterior.state, end
        except BaseException:
            log.end, log.clock = (n_rows, periods), old
            self._roll_back(states, random_state)
            raise

    def apply(self, edit: Callable[[Log], None]) -> None:
        """Make any change to the log, and let the posterior follow."""
        before, states = self.log.snapshot(), self.states
        random_state = self._rng.bit_generator.state
        try:
            edit(self.log)
            if self.posterior:
                self._follow(self.posterior, before)
        except BaseException:
            self.log.restore(before)
            self._roll_back(states, random_state)
            raise

    def _follow(self, posterior: Posterior, before: Log) -> None:
        """Learn the rows that were amended or added, or else fit them all again."""
        log, (places, old), live = self.log, self.log.replaced, posterior.state
        start, elapsed = len(before), log.end[1] - before.end[1]
        index = np.append(places, np.arange(start, len(log))) if len(places) else np.s_[start:]
        new = log.take(index)
        is_renumbered = before.clock.kind and before.clock.period_of(0) != log.clock.period_of(0)
        if (is_renumbered or elapsed < 0) and (self._moves or log.discount < 1):
            is_done = False
        elif self._moves:
            timeline = timeline_of(*log.dated(new), before.present, log.present)
            is_late = timeline[0][1] < 0
            is_done = not (len(places) or is_late) and posterior.follow(timeline)
        else:
            discount = log.discount**elapsed
            is_done = posterior.amend(before.weigh(old)[None], log.weigh(new)[None], discount)
        if not is_done:
            posterior.state = self._fitted().state
        if posterior.state is not live:
            self.settled = posterior.state

    def _roll_back(self, states: tuple[Any, Any] | None, random_state: Any) -> None:
        if self.posterior and states:
            self.posterior.state, self.settled = states
        self._rng.bit_generator.state = random_state or self._rng.bit_generator.state

    def successor(self, log: Log) -> "Learner":
        """For another log, such as this one merged with another writer's."""
        posterior, states = copy.copy(self.posterior), None
        if posterior and not self._moves:
            old = self.log.weighted()
            rows = Rows.concatenate([log.weighted(), old.with_weight(-old.weight)]).merged()
            old, new = rows.with_weight(-rows.weight)[rows.weight < 0], rows[rows.weight > 0]
            if posterior.amend(old[None], new[None]):
                states = States(posterior.state, posterior.state if len(rows) else self.settled)
        return Learner(self._agent, log, self._rng, states)

    def _fitted(self) -> Posterior:
        return Posterior.fitted(self._agent.engine, self.log.timeline(), self._rng)

    def _adopt(self, posterior: Posterior | None, settled: Any) -> None:
        self.posterior, self.settled = posterior, settled
        self.situation = Situation(self._agent.problem, posterior, self.log.tally, self._rng)


@dataclass(frozen=True)
class View:
    """A frozen view of a bandit. Later updates leave it alone, and it leaves the bandit alone.

    Attributes
    ----------
    agent : Agent
        The problem, policy, engine and discount.
    log : Log
        Every row so far, in read-only columns.
    seed : int
        The source of all randomness in what is worked out from this view.
    live : Posterior or None
        A fork of the posterior that choices are drawn from, if the policy keeps one.
    """

    agent: Agent
    log: Log
    seed: int
    live: Posterior | None = field(repr=False)

    @property
    def problem(self) -> Problem:
        return self.agent.problem

    @property
    def active(self) -> np.ndarray:
        """True at each arm that has not been retired."""
        return self.log.active

    def allowed(self, available: np.ndarray | None = None) -> np.ndarray | None:
        """The available arms that are not retired, or None if nothing limits the choice."""
        return self.log.allowed(available)

    @cached_property
    def rows(self) -> Rows:
        """The log as the posterior counts it: discounted, and merged."""
        return self.log.weighted().merged()

    @cached_property
    def timeline(self) -> Timeline:
        return self.log.timeline() if self.problem.moves else [(self.rows, 0)]

    @cached_property
    def posterior(self) -> Posterior:
        if self.live is not None:
            return self.live
        return Posterior.fitted(self.agent.engine, self.timeline, generator(self.seed, "posterior"))

    @cached_property
    def look(self) -> Look:
        return Look.at(self.posterior, self.seed)

    @cached_property
    def prior_look(self) -> Look:
        """What the model would expect of the present without any rows."""
        seed = derived_seed(self.seed, "prior")
        if not self.problem.moves:
            return Look.at_prior(self.problem, seed)
        unseen = [(rows[:0], periods) for rows, periods in self.timeline]
        return Look.at(Posterior.fitted(self.agent.engine, unseen, generator(seed)), seed)

    @cached_property
    def refit(self) -> Refit:
        """A second opinion, fitted from the prior, with the evidence."""
        return self.posterior.refit(self.timeline, derived_seed(self.seed, "refit"))
