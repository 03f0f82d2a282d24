"""Where the decision stands: what the checks of a model weigh their findings against."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesbandit.agent.view import View
from bayesbandit.analysis.samples import for_level
from bayesbandit.analysis.segments import rows_in
from bayesbandit.inference.look import FEW, Look
from bayesbandit.inference.posterior import best_shares
from bayesbandit.inference.reuse import N_CHAINS
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.rows import Rows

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
    """A few draws of the posterior and the prior. Values need a ``context``."""

    view: View
    context: np.ndarray | None

    @cached_property
    def rows(self) -> Rows:
        return for_level(self.view.log)

    @cached_property
    def parameters(self) -> np.ndarray:
        return self._draws(self.view.look)

    @cached_property
    def prior_parameters(self) -> np.ndarray:
        return self._draws(Look.at_prior(self.view.problem, derived_seed(self.view.seed, "prior")))

    @cached_property
    def values(self) -> np.ndarray:
        return self.view.problem.values(self.parameters[None], self._known_context)[0]

    @cached_property
    def prior_values(self) -> np.ndarray:
        return self.view.problem.values(self.prior_parameters[None], self._known_context)[0]

    @cached_property
    def rows_here(self) -> Rows:
        return rows_in(self.view.problem, self.rows, self._known_context)

    @cached_property
    def prob_best(self) -> np.ndarray:
        return best_shares(self.values, self.view.active).mean(axis=0)

    @cached_property
    def leader(self) -> int:
        return int(self.prob_best.argmax())

    @cached_property
    def contenders(self) -> np.ndarray:
        """True at each arm that may be the best, in this context or another."""
        if self.context is None or self.view.problem.contexts.needed:
            return self.view.active
        return self.prob_best > 0

    @cached_property
    def rivals(self) -> np.ndarray:
        return self.others(self.leader)

    def others(self, arm: int) -> np.ndarray:
        return np.setdiff1d(np.flatnonzero(self.view.active), arm)

    @cached_property
    def lead(self) -> float:
        """Over the closest rival, in standard deviations. With no context, none is certain."""
        if self.context is None:
            return 0.0
        gaps = self.values[:, [self.leader]] - self.values[:, self.rivals]
        return float(np.nan_to_num(np.median(gaps, axis=0) / spread_of(gaps)).min(initial=np.inf))

    @property
    def _known_context(self) -> np.ndarray:
        assert self.context is not None
        return self.context

    def _draws(self, look: Look) -> np.ndarray:
        size = self.view.problem.layout.size + len(self.view.problem.arms)
        n = int(np.clip(_MOST_NUMBERS // size, _LEAST_DRAWS, FEW))
        # A chain gives each particle's draws side by side, so a stride spans more of them.
        stride = 1 if self.view.agent.engine.is_exact else 2
        chains = [look.draws(chain, stride * n // N_CHAINS) for chain in range(N_CHAINS)]
        return np.concatenate([chain.parameters[::stride] for chain in chains])
