"""A live bandit's log with the posterior that is kept in step with it, and frozen views of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.compiling import uninterrupted
from bayesbandit.inference.engine import Refit
from bayesbandit.inference.look import Look
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log.record import Change, Log
from bayesbandit.model.problem import Problem
from bayesbandit.policies import Situation
from bayesbandit.randomness import derived_seed, generator
from bayesbandit.schema.clock import Clock
from bayesbandit.schema.rows import Rows, Timeline, timeline_of

type Revision = Callable[[Posterior], bool]
"""Brings a posterior up to date, or is False if that must be fitted again."""


def _exchange(old: Rows, new: Rows, discount: float) -> Revision:
    return lambda posterior: posterior.amend(old[None], new[None], discount)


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

    def __init__(
        self, agent: Agent, log: Log, rng: np.random.Generator, states: States | None
    ) -> None:
        self._agent, self.log, self._rng, self._moves = agent, log, rng, agent.problem.moves
        if states is None:
            self._adopt(self._fitted(log) if agent.keeps_posterior else None)
        else:
            self._adopt(Posterior(agent.engine, states.live, rng))
            self.settled = states.settled

    @property
    def states(self) -> States | None:
        return None if self.posterior is None else States(self.posterior.state, self.settled)

    def posterior_to_draw_from(self) -> Posterior:
        """Under a policy that keeps none, one is fitted now and kept up from here on."""
        if self.posterior is None:
            self._adopt(self._fitted(self.log))
        assert self.posterior is not None
        return self.posterior

    def absorb(self, rows: Rows, n_staged: int, clock: Clock | None = None) -> None:
        """Take the staged rows, which ``rows`` are as the posterior counts them.

        They make a period of their own, or else are in the last of a ``clock`` that has gone on.
        """
        log, posterior, (n_rows, periods) = self.log, self.posterior, self.log.end
        end, old = (n_rows + n_staged, clock.n_periods if clock else periods + 1), log.clock
        if posterior is None:
            log.end, log.clock = end, clock or old
            return
        live, settled = posterior.state, self.settled
        before = self._rng.bit_generator.state if self._draws_to_learn else None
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
            posterior.state, self.settled = live, settled
            log.end, log.clock = (n_rows, periods), old
            self._rng.bit_generator.state = before or self._rng.bit_generator.state
            raise

    def apply(self, change: Change) -> None:
        """Add the rows that are new, and amend those that are known."""
        log, (places, amended, added, n_periods, _, clock) = self.log, change
        is_rewound = log.is_renumbered_by(clock) or n_periods < log.end[1]
        if self._moves:
            present = n_periods - bool(clock.kind)
            timeline = timeline_of(*log.dated(added), log.present, present)
            if is_rewound or len(places) or timeline[0][1] < 0:
                return self._commit(lambda posterior: False, log, change)
            return self._commit(lambda posterior: posterior.follow(timeline), log, change)
        old, new = log.weigh(log.take(places)), log.weigh(added, n_periods - 1)
        if len(places):
            new = Rows.concatenate([log.weigh(amended, n_periods - 1), new])
        if is_rewound and log.discount < 1:
            return self._commit(lambda posterior: False, log, change)
        discount = log.discount ** (n_periods - log.end[1])
        return self._commit(_exchange(old, new, discount), log, change)

    def replace(self, log: Log) -> None:
        """Go on with another log, such as this one merged with another writer's."""
        old = self.log.weighted()
        rows = Rows.concatenate([log.weighted(), old.with_weight(-old.weight)]).merged()
        old, new = rows.with_weight(-rows.weight)[rows.weight < 0], rows[rows.weight > 0]
        self._commit((lambda posterior: False) if self._moves else _exchange(old, new, 1.0), log)

    def _commit(self, revise: Revision, log: Log, change: Change | None = None) -> None:
        posterior, before = self.posterior, self._rng.bit_generator.state
        try:
            if posterior is not None:
                posterior = Posterior(posterior.engine, state := posterior.state, posterior.stream)
                if not revise(posterior):
                    after = log.copy()
                    if change is not None:
                        after.apply(change)
                    posterior = self._fitted(after)
            with uninterrupted():
                if change is not None:
                    log.apply(change)
                self.log = log
                self._adopt(
                    posterior, self.settled if posterior and posterior.state is state else None
                )
        except BaseException:
            if self.posterior is not posterior:
                self._rng.bit_generator.state = before
            raise

    def _fitted(self, log: Log) -> Posterior:
        return Posterior.fitted(self._agent.engine, log.timeline(), self._rng)

    def _adopt(self, posterior: Posterior | None, settled: Any = None) -> None:
        self.posterior = posterior
        self.settled = posterior.state if posterior and settled is None else settled
        self._draws_to_learn = not self._agent.engine.draws_are_independent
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
    def refit(self) -> Refit:
        """A second opinion, fitted from the prior, with the evidence."""
        return self.posterior.refit(self.timeline, derived_seed(self.seed, "refit"))
