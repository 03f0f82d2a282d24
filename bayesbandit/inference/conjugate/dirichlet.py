"""A Dirichlet prior on the probabilities of categories."""

from typing import Any

import numba
import numpy as np
from scipy import special

from bayesbandit.inference.conjugate.base import ConjugatePosterior
from bayesbandit.problem.conjugacy.matching import ArmMatch
from bayesbandit.problem.reading.model_graph import BanditModel
from bayesbandit.problem.rows import ARM, COUNT, REWARD


class DirichletPosterior(ConjugatePosterior):
    """The state is the prior's concentration plus the count of each category."""

    def __init__(
        self, model: BanditModel, match: ArmMatch, replications: int, rng: np.random.Generator
    ) -> None:
        super().__init__(model, match.prior, replications, rng)

    def update(self, rows: np.ndarray) -> None:
        _count(self.state, rows)

    def _draw(self, boxed_rng: Any, n: int) -> np.ndarray:
        return _draw(self.state, boxed_rng, n).reshape(self.replications, n, -1)

    def _mean_rewards(self, contexts: np.ndarray) -> None:
        return None

    def _log_prior_over_posterior(self) -> tuple[np.ndarray, float]:
        p = self.state[0] / self.state[0].sum(axis=1, keepdims=True)
        return p.ravel(), _logpdf(p, self.prior) - _logpdf(p, self.state[0])


def _logpdf(p: np.ndarray, concentration: np.ndarray) -> float:
    terms = special.xlogy(concentration - 1, p) - special.gammaln(concentration)
    return float(terms.sum() + special.gammaln(concentration.sum(axis=1)).sum())


@numba.njit(cache=True)
def _count(state: np.ndarray, rows: np.ndarray) -> None:
    for r, i in np.ndindex(rows.shape[:2]):
        state[r, int(rows[r, i, ARM]), int(rows[r, i, REWARD])] += rows[r, i, COUNT]


@numba.njit(cache=True)
def _draw(state: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
    rng = boxed_rng[0]
    draws = np.empty((len(state), n, *state.shape[1:]))
    for r, i, arm in np.ndindex(draws.shape[:3]):
        p = draws[r, i, arm]
        for k, shape in enumerate(state[r, arm]):
            # Gamma(a) is Gamma(a + 1) · U^(1/a), whose log survives where a tiny shape underflows.
            p[k] = np.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential() / shape
        largest = p.max()
        for k in range(len(p)):
            p[k] = np.exp(p[k] - largest)
        p /= p.sum()
    return draws
