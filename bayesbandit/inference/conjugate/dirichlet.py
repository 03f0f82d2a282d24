"""A Dirichlet prior on the probabilities of categories."""

from typing import Any

import numpy as np
from scipy import special

from bayesbandit.compiling import kernel
from bayesbandit.inference.conjugate.family import Family


class DirichletFamily(Family):
    """The state is the prior's concentration plus the count of each category."""

    name, is_additive = "Dirichlet", True

    def absorb(self, state: np.ndarray, *entries: np.ndarray) -> None:
        _count(state, *entries[:3])

    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        _draw(hyper, boxed_rng, draws := np.empty((len(hyper), n, *hyper.shape[1:])))
        return draws.reshape(len(hyper), n, -1)

    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        p = special.softmax(np.log(state) + np.linspace(0, tilt, state.shape[1]), 1)
        return p.ravel(), _logpdf(p, state) - _logpdf(p, self.prior)


def _logpdf(p: np.ndarray, concentration: np.ndarray) -> float:
    terms = special.xlogy(concentration - 1, p) - special.gammaln(concentration)
    return float(terms.sum() + special.gammaln(concentration.sum(axis=1)).sum())


@kernel()
def _count(state: np.ndarray, arms: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> None:
    for r, i in np.ndindex(arms.shape):
        if weights[r, i]:
            state[r, arms[r, i], int(outcomes[r, i, 0])] += weights[r, i]


@kernel()
def _draw(state: np.ndarray, boxed_rng: Any, draws: np.ndarray) -> None:
    rng = boxed_rng.item
    for r, i, arm in np.ndindex(draws.shape[:3]):
        p = draws[r, i, arm]
        for k, shape in enumerate(state[r, arm]):
            # Gamma(a) is Gamma(a + 1) · U^(1/a), whose log survives where a tiny shape underflows.
            p[k] = np.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential() / shape
        largest = p.max()
        for k in range(len(p)):
            p[k] = np.exp(p[k] - largest)
        p /= p.sum()
