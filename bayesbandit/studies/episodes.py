"""What an agent takes from one episode into the next: its posterior of the shared parameters.

That is exact. Where it has no closed form, the agent's model is widened to all episodes at once,
with the number of the episode as a context, and its posterior simply goes on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesbandit.agent.settings import Agent
from bayesbandit.log.tally import Tally
from bayesbandit.model.sharing import split_shared, stack_episodes
from bayesbandit.studies.feedback import Feedback, Start


@dataclass(frozen=True)
class Memory:
    """``is_shared`` is a mask over the parameters of one episode."""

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
