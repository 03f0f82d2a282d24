"""When each replication stops, and which arm it recommends. Asking changes no choice."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.inference.engine import Marginals
from bayesbandit.inference.posterior import Belief, Posterior
from bayesbandit.log.tally import Tally
from bayesbandit.policies.base import Policy, Situation
from bayesbandit.policies.slates import NO_ARM
from bayesbandit.studies.feedback import Feedback

type Stop = Callable[[Situation], Any]


class Watched(Agent):
    """A rule for stopping may read the posterior, even if the policy does not."""

    keeps_posterior = True


class _Running(Belief):
    """Some replications of a posterior. Where it has marginals, the others cost nothing."""

    def __init__(self, posterior: Posterior, contexts: np.ndarray, running: np.ndarray) -> None:
        self.problem, self._posterior = posterior.problem, posterior
        self._contexts, self._running = contexts, running

    def sample_values(self, contexts: np.ndarray, n: int) -> np.ndarray:
        return self._posterior.sample_values(self._contexts, n)[self._running]

    def prob_best(self, contexts: np.ndarray, available: np.ndarray | None) -> np.ndarray:
        offered = np.ones(len(self.problem.arms), dtype=bool) if available is None else available
        marginals = self.marginals(contexts)
        contest = marginals and marginals.contest(offered, is_rough=True)
        return contest[0] if contest else super().prob_best(contexts, available)

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        whole = self._posterior.marginals(self._contexts)
        return whole and whole.at(self._running)


class Decisions:
    """Of one episode. ``recommended`` is in the agent's order, and ``NO_ARM`` until it is made."""

    def __init__(
        self, agent: Agent, feedback: Feedback, stop: Stop | None, rng: np.random.Generator
    ) -> None:
        self._problem, self._feedback, self._stop, self._rng = agent.problem, feedback, stop, rng
        self.recommended = np.full(len(feedback.stopped_at), NO_ARM)

    def review(self, t: int, contexts: np.ndarray, available: np.ndarray | None) -> None:
        """Ask the rule about the replications that are still running after ``t`` rounds."""
        if not (t and self._stop and len(running := np.flatnonzero(self.recommended == NO_ARM))):
            return
        # Only retired arms can be missing, so all replications have the same.
        available = None if available is None else np.atleast_2d(available)[0]
        flags = np.asarray(self._stop(now := self._situation(running, contexts, available)))
        if flags.dtype != bool or flags.shape not in [(), running.shape]:
            raise TypeError(
                f"stop must give True or False for each replication, not {flags.dtype} shaped "
                f"{flags.shape}. Try stop=lambda now: now.prob_best().max(axis=1) > 0.95."
            )
        if (flags := np.broadcast_to(flags, running.shape)).any():
            self.recommended[running[flags]] = now.best(now.mean())[flags]
            self._feedback.stopped_at[running[flags]] = t

    def overrule(self, rule: Policy, now: Situation) -> np.ndarray:
        """The policy's choices, except where a replication has stopped."""
        if not self._stop:
            return rule.choose(now)
        is_running = self.recommended == NO_ARM
        return np.where(is_running, rule.choose(now) if is_running.any() else 0, self.recommended)

    def conclude(self, contexts: np.ndarray, available: np.ndarray | None) -> np.ndarray:
        """An agent with no posterior goes by its averages, if those mean anything."""
        now = self._situation(np.arange(len(contexts)), contexts, available)
        if self._feedback.posterior:
            means = now.mean()
        elif self._problem.value_map and not self._problem.contexts:
            means = np.where(now.pulls > 0, now.averages, -np.inf)
        else:
            return self.recommended
        return np.where(self.recommended == NO_ARM, now.best(means), self.recommended)

    def _situation(
        self, running: np.ndarray, contexts: np.ndarray, available: np.ndarray | None
    ) -> Situation:
        def tally() -> Tally:
            pulls, totals, observations = self._feedback.counts.tally()
            return Tally(pulls[running], totals[running], observations)

        posterior = self._feedback.posterior
        belief = posterior and _Running(posterior.fork(self._rng), contexts, running)
        return Situation(self._problem, belief, tally, self._rng).set(contexts[running], available)
