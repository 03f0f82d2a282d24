"""A live bandit's log, and the posterior that is kept in step with it."""

from collections.abc import Mapping

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.compiling import uninterrupted
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log.record import Change, Log
from bayesbandit.policies import Situation
from bayesbandit.schema.rows import Rows

type Caches = Mapping[str, Mapping[str, np.ndarray]]


class Learner:
    """Each change reaches both the log and the posterior or, after any error, neither.

    Attributes
    ----------
    posterior : Posterior or None
        The one that choices are drawn from, if the policy keeps one.
    settled : Posterior or None
        A fork of it as of the last update, once a choice may have moved a sampler.
    """

    def __init__(self, agent: Agent, log: Log, rng: np.random.Generator) -> None:
        self._agent, self.log, self._rng = agent, log, rng
        self._adopt(agent.start(1, rng))
        self.settled: Posterior | None = None

    def caches(self) -> Caches:
        return {
            name: {key: array.copy() for key, array in posterior.get_state().items()}
            for name, posterior in [("sampler", self.posterior), ("settled", self.settled)]
            if posterior is not None
        }

    def catch_up(self, caches: Caches) -> None:
        """Take the posterior from the prior to the log's, by the caches if they prove to be it."""
        if (posterior := self.posterior) is not None:
            rows = self.log.weighted()
            if not (caches.get("sampler") and posterior.set_state(caches["sampler"], rows)):
                posterior.observe(rows[None])
            elif "settled" in caches:
                self.settled = posterior.fork(self._rng)
                self.settled.set_state(caches["settled"], rows)

    def settle(self) -> None:
        """Choices may move a sampler, and a look must not depend on when it was first taken."""
        if self.settled is None and self.posterior is not None:
            self.settled = self.posterior.fork(self._rng)

    def posterior_to_draw_from(self) -> Posterior:
        """Under a policy that keeps none, one is fitted now and kept up from here on."""
        if self.posterior is None:
            posterior = self._agent.engine(self._agent.problem, 1, self._rng)
            posterior.observe(self.log.weighted()[None])
            self._adopt(posterior)
        assert self.posterior is not None
        if not self.posterior.is_exact:
            self.settle()
        return self.posterior

    def apply(self, change: Change) -> None:
        """Add the rows that are new, and amend those that are known."""
        log, period = self.log, self.log.end[1] - 1 + change.begins_period
        posterior, before = self.posterior, self._rng.bit_generator.state
        try:
            if posterior is not None and (change.begins_period or len(change.places)):
                new = log.weigh(change.added)
                if len(change.places):
                    new = Rows.concatenate([log.weigh(change.amended, period), new])
                old, discount = (
                    log.weigh(log.take(change.places)),
                    log.discount**change.begins_period,
                )
                if (posterior := self._amended(old, new, discount)) is None:
                    (after := log.copy()).apply(change)
                    posterior = self._fitted(after)
        except BaseException:
            self._rng.bit_generator.state = before
            raise
        with uninterrupted():
            log.apply(change)
            self._adopt(posterior)

    def replace(self, log: Log) -> None:
        """Go on with another log, such as this one merged with another writer's."""
        posterior, old = self.posterior, self.log.weighted()
        if posterior is not None:
            rows = Rows.concatenate([log.weighted(), old.with_weight(-old.weight)]).merged()
            gone = rows.with_weight(-rows.weight)[rows.weight < 0]
            posterior = self._amended(gone, rows[rows.weight > 0], 1.0) or self._fitted(log)
        with uninterrupted():
            self.log = log
            self._adopt(posterior)

    def absorb(self, rows: Rows, n_staged: int) -> None:
        """Begin a period with the staged rows, which ``rows`` are as the posterior counts them."""
        log, posterior = self.log, self.posterior
        end, settled, snapshot = log.end, self.settled, posterior and posterior.snapshot()
        try:
            if posterior is not None:
                posterior.observe(rows, log.discount)
            log.end, self.settled = (end[0] + n_staged, end[1] + 1), None
        except BaseException:
            log.end, self.settled = end, settled
            if posterior is not None:
                posterior.restore(snapshot)
            raise

    def _amended(self, old: Rows, new: Rows, discount: float) -> Posterior | None:
        assert self.posterior is not None
        posterior = self.posterior.fork(self._rng)
        if len(old) and not posterior.withdraw(old[None]):
            return None
        posterior.observe(new[None], discount)
        return posterior

    def _fitted(self, log: Log) -> Posterior:
        posterior = self._agent.engine(self._agent.problem, 1, self._rng)
        posterior.observe(log.weighted()[None])
        return posterior

    def _adopt(self, posterior: Posterior | None) -> None:
        self.posterior, self.settled = posterior, None
        self.situation = Situation(self._agent.problem, posterior, self.log.tally, self._rng)
