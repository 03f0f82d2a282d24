"""Many independent choices at once, with the probabilities that they were drawn with."""

from functools import cached_property

import numpy as np
import pandas as pd

from bayesbandit.agent.learner import View
from bayesbandit.inference.engine import TOLERANCE
from bayesbandit.inference.look import FEW
from bayesbandit.inference.marginals import Marginals
from bayesbandit.inference.posterior import Belief, mean_best_shares
from bayesbandit.numerics import HELD, pieces
from bayesbandit.policies.base import Situation, propensities
from bayesbandit.randomness import generator

# The draws behind each context of a table, for a standard error of 0.011, and behind a lone one.
_TABLE_DRAWS, _LONE_DRAWS = FEW, 16_384
# A random policy is asked up to this often, in case it draws one number for all replications.
_MOST_CALLS = 256


class _Resampled(Belief):
    """A look's draws, dealt out to ``copies`` replications of each of some contexts."""

    def __init__(self, view: View, distinct: np.ndarray, is_table: bool) -> None:
        self.problem, self._view, self._distinct = view.problem, view, distinct
        self._is_table, self.rng = is_table, generator(view.seed, "split")
        self.n_drawn = self.n_replications = 0

    def draw_parameters(self, n: int) -> np.ndarray:
        pool, self.n_drawn = self._view.look.pool, self.n_drawn + n
        return pool[self.rng.integers(len(pool), size=(self.n_replications, n))]

    def sample_values(self, contexts: np.ndarray, n: int) -> np.ndarray:
        values, self.n_drawn = self._values, self.n_drawn + n
        own = np.arange(len(values)).repeat(len(contexts) // len(values))[:, None]
        return values[own, self.rng.integers(values.shape[1], size=(len(contexts), n))]

    def prob_best(self, contexts: np.ndarray, available: np.ndarray | None) -> np.ndarray:
        if self._is_table:
            chances = mean_best_shares(self._values, available)
        else:
            chances = self._view.look.prob_best(self._distinct, available, TOLERANCE)[0][None]
        return chances.repeat(len(contexts) // len(chances), axis=0)

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        return self._view.look.marginals(contexts)

    @cached_property
    def _values(self) -> np.ndarray:
        """Shaped (distinct context, draw, arm)."""
        look = self._view.look
        return self.problem.values_across(look.few if self._is_table else look.pool, self._distinct)


def traffic_split(
    view: View, contexts: np.ndarray, available: np.ndarray | None = None
) -> np.ndarray:
    """The policy's probabilities, shaped (context, arm). Like any look, it changes nothing."""
    parts = [
        _averaged(view, contexts[part], available, len(contexts) > 1)
        for part in pieces(len(contexts), _TABLE_DRAWS * len(view.problem.arms), HELD)
    ]
    return np.concatenate([np.empty((0, len(view.problem.arms))), *parts])


def _averaged(
    view: View, contexts: np.ndarray, available: np.ndarray | None, is_table: bool
) -> np.ndarray:
    """What repeated choices would do: a policy that draws is averaged over its randomness."""
    belief = _Resampled(view, contexts, is_table)

    def ask(copies: int) -> np.ndarray:
        repeated = contexts.repeat(copies, axis=0)
        tally, belief.n_replications = view.log.tally().repeated(len(repeated)), len(repeated)
        now = Situation(view.problem, belief, lambda: tally, belief.rng).set(repeated, available)
        chances = np.broadcast_to(propensities(view.agent.rule, now), tally.pulls.shape)
        return chances.reshape(len(contexts), copies, -1).mean(axis=1)

    before = belief.rng.bit_generator.state
    first = ask(1)
    if belief.rng.bit_generator.state == before:
        return first
    n_copies = -(-(_TABLE_DRAWS if is_table else _LONE_DRAWS) // max(belief.n_drawn, 1))
    n_calls = min(n_copies, _MOST_CALLS) if is_table else _MOST_CALLS
    return np.mean([ask(-(-n_copies // n_calls)) for _ in range(n_calls)], axis=0)


def assignments(
    view: View, n: int, contexts: np.ndarray, available: np.ndarray | None, rng: np.random.Generator
) -> pd.DataFrame:
    if len(contexts) == 1:
        [split] = traffic_split(view, contexts, available)
        # The same law as n separate draws, several times faster.
        arms = np.repeat(np.arange(len(split)), rng.multinomial(n, split))
        rng.shuffle(arms)
        chances = split[arms]
    else:
        # A context that no value needs may be left out, as NaN.
        _, first, which = np.unique(
            np.nan_to_num(contexts), axis=0, return_index=True, return_inverse=True
        )
        splits = traffic_split(view, contexts[first], available)[which]
        ends = splits.cumsum(axis=1)
        arms = (rng.random((n, 1)) * ends[:, -1:] >= ends[:, :-1]).sum(axis=1)
        chances = splits[np.arange(n), arms]
    return pd.DataFrame({"arm": view.problem.arms.index[arms], "propensity": chances}, copy=False)
