"""Which arm leads, and the draws that checks and doubts weigh against it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from bayesbandit.agent.learner import View
from bayesbandit.analysis.replicates import for_level
from bayesbandit.analysis.summary import safeties, summarize_arms
from bayesbandit.inference.look import FEW, Audience, Look, Population
from bayesbandit.inference.posterior import best_shares
from bayesbandit.inference.reuse import N_CHAINS
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.rows import Rows

SAFE = 0.95
"""An arm may be settled on if it is safe with this probability."""

# Wide models get fewer draws, so that they hold about this many numbers.
_MOST_NUMBERS, _LEAST_DRAWS = 2_000_000, 200


class Finding(NamedTuple):
    """What a check saw and what to try, and whether it could change the decision."""

    text: str
    matters: bool


def spread_of(draws: np.ndarray) -> np.ndarray:
    """A Normal's standard deviation, from quantiles, which heavy tails leave finite."""
    low, high = np.quantile(draws, special.ndtr([-1, 1]), axis=0)
    return (high - low) / 2


@dataclass(frozen=True)
class Standing:
    """Whatever involves the arms' values needs a ``context``. ``draws`` stand in for a look's."""

    view: View
    context: Audience | None
    draws: np.ndarray | None = field(default=None, repr=False)

    @cached_property
    def rows(self) -> Rows:
        return for_level(self.view.log)

    @cached_property
    def parameters(self) -> np.ndarray:
        return self._draws(self.view.look) if self.draws is None else self.draws

    @cached_property
    def population(self) -> Population:
        assert self.context is not None
        return Population.of(self.context)

    @cached_property
    def values(self) -> np.ndarray:
        return self.population.values(self.view.problem, self.parameters)

    @cached_property
    def prior_values(self) -> np.ndarray:
        look = Look.at_prior(self.view.problem, derived_seed(self.view.seed, "prior"))
        return self.population.values(self.view.problem, self._draws(look))

    @cached_property
    def table(self) -> pd.DataFrame:
        assert self.context is not None
        return summarize_arms(self.view, self.context)

    @cached_property
    def candidates(self) -> np.ndarray:
        """True at each arm that may be settled on: it is not retired, and is probably safe."""
        return self.view.active & (np.asarray(self.table.get("prob_safe", 1.0)) >= SAFE)

    @cached_property
    def leader(self) -> int:
        """The candidate with the least expected loss, which is that with the best posterior mean.

        Where losses tie or none is finite, it is the likeliest to be best, and then the first.
        """
        keys = [-self.table["prob_best"], self.table["expected_loss"], ~self.candidates]
        return int(np.lexsort(keys)[0])

    @cached_property
    def loss(self) -> float:
        """The leader's expected loss, against the arms that are safe."""
        if "prob_safe" in self.table:
            return self.loss_under(self.values)
        return float(self.table["expected_loss"].iloc[self.leader])

    def loss_under(self, values: np.ndarray) -> float:
        """The same, were these the draws of the values."""
        return float((self.shortfalls(values).max(axis=1, initial=0)).mean())

    def shortfalls(self, values: np.ndarray) -> np.ndarray:
        """By how much each rival beats the leader, in each draw. An unsafe one never does."""
        gaps = values[:, self.rivals] - values[:, [self.leader]]
        return np.where(self._is_safe[:, self.rivals], gaps, -np.abs(gaps))

    @cached_property
    def contenders(self) -> np.ndarray:
        """True at each arm that may be the best, in this context or another."""
        if self.context is None or self.view.problem.contexts.needed:
            return self.view.active
        return best_shares(self.values, self.view.active).any(axis=0)

    @cached_property
    def rivals(self) -> np.ndarray:
        return self.others(self.leader)

    def others(self, arm: int) -> np.ndarray:
        return np.setdiff1d(np.flatnonzero(self.view.active), arm)

    @cached_property
    def lead(self) -> float:
        """Over the closest rival, in standard deviations. With no context, none is certain."""
        return 0.0 if self.context is None else float(self.leads(self.values).min(initial=np.inf))

    @np.errstate(all="ignore")
    def leads(self, values: np.ndarray) -> np.ndarray:
        """Over each rival, in deviations of the side on which the rival would catch up."""
        middle, far = np.quantile(self.shortfalls(values), special.ndtr([0, 2]), axis=0)
        return np.nan_to_num(-2 * middle / (far - middle))

    @cached_property
    def _is_safe(self) -> np.ndarray:
        return safeties(self.view.problem, self.parameters, self.population) >= SAFE

    def _draws(self, look: Look) -> np.ndarray:
        size = self.view.problem.layout.size + len(self.view.problem.arms)
        n = int(np.clip(_MOST_NUMBERS // size, _LEAST_DRAWS, FEW))
        # A chain gives each particle's draws side by side, so a stride spans more of them.
        stride = 1 if look.is_independent else 2
        chains = [look.draws(chain, stride * n // N_CHAINS) for chain in range(N_CHAINS)]
        return np.concatenate([chain.parameters[::stride] for chain in chains])
