"""What a bandit knows at one moment, for everything that reports on it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.inference.engine import Refit
from bayesbandit.inference.look import Look
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log.record import Log
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import derived_seed, generator
from bayesbandit.schema.rows import Rows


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
