"""A live bandit's log, and the posterior that is kept in step with it."""

from collections.abc import Mapping

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log.amending import Change, change_to
from bayesbandit.log.columns import Batch, columns_of
from bayesbandit.log.index import Ids, Texts
from bayesbandit.log.provenance import Provenance
from bayesbandit.log.record import Log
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

    def record(self, batch: Batch) -> None:
        """Add the rows that are new, and amend those whose ids are known."""
        log, provenance = self.log, self.log.provenance
        change = change_to(log, batch)
        n_added, amends = len(change.added["arm"]), len(change.places) > 0
        if batch.file:
            provenance = provenance.with_file(batch.file, n_added > 0, amends)
        if amends:
            self._amend(change, provenance)
        elif change.begins_period:
            log.stage(change.added)
            self.absorb(log.weigh(change.added)[None], n_added, change.ids, provenance)
        else:
            log.ids, log.provenance = change.ids, provenance

    def record_staged(self, row: Rows, others: Mapping[str, float] | None, id: Texts) -> None:
        """As ``record``, for the row of ``Log.stage_one``. It is quicker where the id is new."""
        ids, [place] = self.log.ids.placed(id, len(self.log))
        if place == len(self.log):
            self.absorb(row if row.weight[0, 0] else row[:, :0], 1, ids)
        else:
            extras = {name: np.array([value]) for name, value in (others or {}).items()}
            self.record(Batch(columns_of(row[0].copy()) | extras, id))

    def absorb(
        self, rows: Rows, n_staged: int, ids: Ids, provenance: Provenance | None = None
    ) -> None:
        """Begin a period with the staged rows, which ``rows`` are as the posterior counts them."""
        log, posterior = self.log, self.posterior
        end, known, before, settled = log.end, log.ids, log.provenance, self.settled
        snapshot = posterior and posterior.snapshot()
        try:
            if posterior is not None:
                posterior.observe(rows, log.discount)
            log.ids, log.provenance, self.settled = ids, provenance or before, None
            log.end = end[0] + n_staged, end[1] + 1
        except BaseException:
            log.end, log.ids, log.provenance, self.settled = end, known.copy(), before, settled
            if posterior is not None:
                posterior.restore(snapshot)
            raise

    def _amend(self, change: Change, provenance: Provenance) -> None:
        log, posterior, places = self.log, self.posterior, change.places
        old, settled = log.take(places), self.settled
        before = log.end, log.n_amendments, log.ids.copy(), log.provenance
        random_state, snapshot = self._rng.bit_generator.state, posterior and posterior.snapshot()
        withdrawn = log.weigh(old)
        try:
            log.n_amendments += 1
            number = np.full(len(places), log.n_amendments)
            log.overwrite(places, change.amended | {"amendment": number})
            log.stage(change.added)
            log.end = change.ids.n, log.end[1] + change.begins_period
            log.ids, log.provenance, self.settled = change.ids, provenance, None
            if posterior is not None and (
                not len(withdrawn) or posterior.withdraw(withdrawn[None])
            ):
                new = Rows.concatenate(map(log.weigh, [change.amended, change.added]))
                posterior.observe(new[None], log.discount**change.begins_period)
            elif posterior is not None:
                self._adopt(self._agent.start(1, self._rng))
                self.catch_up({})
        except BaseException:
            log.overwrite(places, old)
            log.end, log.n_amendments, log.ids, log.provenance = before
            self._adopt(posterior)
            if posterior is not None:
                posterior.restore(snapshot)
            self.settled, self._rng.bit_generator.state = settled, random_state
            raise

    def _adopt(self, posterior: Posterior | None) -> None:
        self.posterior = posterior
        self.situation = Situation(self._agent.problem, posterior, self.log.tally, self._rng)
