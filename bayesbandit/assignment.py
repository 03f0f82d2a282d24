"""Many independent choices at once, with the probabilities that they were drawn with."""

import numpy as np
import pandas as pd

from bayesbandit.agent import Agent
from bayesbandit.inference.estimate import Estimate
from bayesbandit.policies.base import propensities
from bayesbandit.policies.situation import PreciseSituation, Tally
from bayesbandit.randomness import generator

MAX_ASSIGNMENTS = 100_000_000


def traffic_split(
    agent: Agent,
    estimate: Estimate,
    tally: Tally,
    contexts: np.ndarray,
    available: np.ndarray | None = None,
) -> np.ndarray:
    """The policy's probabilities, shaped (context, arm). Like any look, it changes nothing."""
    situation = PreciseSituation(estimate, tally, generator(estimate.seed, "split"))
    if len(contexts) == 1:
        return propensities(agent.rule, situation.set(contexts, available)).mean(
            axis=0, keepdims=True
        )
    n_arms = len(agent.model.arms)
    split = np.empty((len(contexts), n_arms))
    step = max(200 // n_arms, 2)
    for start in range(0, len(contexts), step):
        part = propensities(agent.rule, situation.set(contexts[start : start + step], available))
        split[start : start + step] = part if start + 1 < len(contexts) else part.mean(axis=0)
    return split


def assignments(
    agent: Agent,
    estimate: Estimate,
    tally: Tally,
    n: int,
    contexts: np.ndarray,
    available: np.ndarray | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    if len(contexts) == 1:
        [split] = traffic_split(agent, estimate, tally, contexts, available)
        # The same law as n separate draws, several times faster.
        arms = np.repeat(np.arange(len(split)), rng.multinomial(n, split))
        rng.shuffle(arms)
        chances = split[arms]
    else:
        distinct, which = np.unique(contexts, axis=0, return_inverse=True)
        splits = traffic_split(agent, estimate, tally, distinct, available)[which]
        ends = splits.cumsum(axis=1)
        arms = (rng.random((n, 1)) * ends[:, -1:] >= ends[:, :-1]).sum(axis=1)
        chances = splits[np.arange(n), arms]
    return pd.DataFrame({"arm": agent.model.arms.index[arms], "propensity": chances}, copy=False)
