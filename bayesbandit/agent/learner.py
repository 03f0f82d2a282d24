"""A live bandit's log with the posterior that is kept in step with it, and frozen views of them."""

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
from bayesbandit.schema.rows import Rows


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
        self._agent, self.log, self._rng = agent, log, rng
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

    def absorb(self, rows: Rows, n_staged: int) -> None:
        """Begin a period with the staged rows, which ``rows`` are as the posterior counts them."""
        log, posterior, (n_rows, periods) = self.log, self.posterior, self.log.end
        if posterior is None:
            log.end = n_rows + n_staged, periods + 1
            return
        live, settled = posterior.state, self.settled
        before = self._rng.bit_generator.state if self._draws_to_learn else None
        try:
            posterior.observe(rows, log.discount)
            self.settled, log.end = posterior.state, (n_rows + n_staged, periods + 1)
        except BaseException:
            posterior.state, self.settled, log.end = live, settled, (n_rows, periods)
            self._rng.bit_generator.state = before or self._rng.bit_generator.state
            raise

    def apply(self, change: Change) -> None:
        """Add the rows that are new, and amend those that are known."""
        log, period = self.log, self.log.end[1] - 1 + change.begins_period
        old, new = log.weigh(log.take(change.places)), log.weigh(change.added)
        if len(change.places):
            new = Rows.concatenate([log.weigh(change.amended, period), new])
        self._commit(old, new, log.discount**change.begins_period, log, change)

    def replace(self, log: Log) -> None:
        """Go on with another log, such as this one merged with another writer's."""
        old = self.log.weighted()
        rows = Rows.concatenate([log.weighted(), old.with_weight(-old.weight)]).merged()
        self._commit(
            rows.with_weight(-rows.weight)[rows.weight < 0], rows[rows.weight > 0], 1.0, log
        )

    def _commit(
        self, old: Rows, new: Rows, discount: float, log: Log, change: Change | None = None
    ) -> None:
        """The posterior exchanges old rows for new, or else is fitted to the changed log."""
        posterior, before = self.posterior, self._rng.bit_generator.state
        has_news = bool(len(old) or len(new) or discount < 1)
        try:
            if posterior is not None and has_news:
                posterior = Posterior(posterior.engine, posterior.state, posterior.stream)
                if not posterior.amend(old[None], new[None], discount):
                    after = log.copy()
                    if change is not None:
                        after.apply(change)
                    posterior = self._fitted(after)
            with uninterrupted():
                if change is not None:
                    log.apply(change)
                self.log = log
                self._adopt(posterior, None if has_news else self.settled)
        except BaseException:
            if self.posterior is not posterior:
                self._rng.bit_generator.state = before
            raise

    def _fitted(self, log: Log) -> Posterior:
        return Posterior.fitted(self._agent.engine, log.weighted(), self._rng)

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
    def posterior(self) -> Posterior:
        if self.live is not None:
            return self.live
        return Posterior.fitted(self.agent.engine, self.rows, generator(self.seed, "posterior"))

    @cached_property
    def look(self) -> Look:
        return Look.at(self.posterior, self.seed)

    @cached_property
    def refit(self) -> Refit:
        """A second opinion, fitted from the prior, with the evidence."""
        return self.posterior.refit(self.rows, derived_seed(self.seed, "refit"))
