"""A Beta prior on a success probability."""

from typing import Any

import numpy as np
from scipy import special, stats

from bayesbandit.compiling import kernel
from bayesbandit.inference.conjugate.family import AdditiveFamily
from bayesbandit.inference.marginals import Marginals


class BetaFamily(AdditiveFamily):
    """The state is (α, β): the prior's, plus successes and failures."""

    name = "Beta"
    increments = {  # noqa: RUF012
        "Bernoulli": [[0, 1, 0, 0], [1, -1, 0, 0]],
        "Binomial": [[0, 1, 0, 0], [0, -1, 1, 0]],
        "Geometric": [[1, 0, 0, 0], [-1, 1, 0, 0]],
        "NegativeBinomial": [[0, 0, 1, 0], [0, 1, 0, 0]],
    }

    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        _draw(hyper, boxed_rng, draws := np.empty((len(hyper), n, hyper.shape[1])))
        return draws

    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals:
        shapes = alpha, beta = hyper[..., 0], hyper[..., 1]
        trials = known[..., 0]
        functions = _cdf, special.betaincinv
        if self.match.likelihood in ("Bernoulli", "Binomial"):
            return Marginals(functions, shapes, alpha / (alpha + beta), trials)
        # The wait for n successes is n / p, and a NegativeBinomial counts only the failures.
        with np.errstate(divide="ignore", invalid="ignore"):
            reciprocal_mean = np.where(alpha > 1, (alpha + beta - 1) / (alpha - 1), np.inf)
        shift = -trials if self.match.likelihood == "NegativeBinomial" else 0.0
        return Marginals(functions, shapes, reciprocal_mean, trials, shift, is_reciprocal=True)

    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        p = special.expit(np.log(state[:, 0] / state[:, 1]) + tilt)
        prior, posterior = (stats.beta.logpdf(p, *s.T) for s in (self.prior, state))
        return p, np.sum(posterior - prior)


def _cdf(alpha: np.ndarray, beta: np.ndarray, x: np.ndarray) -> np.ndarray:
    return special.betainc(alpha, beta, x.clip(0, 1))


@kernel(error_model="numpy")
def _draw(state: np.ndarray, boxed_rng: Any, draws: np.ndarray) -> None:
    """It fills ``draws``, since returning an array would take Numba as long as the draws do."""
    rng, n = boxed_rng.item, draws.shape[1]
    for r in range(len(state)):
        for arm in range(state.shape[1]):
            alpha, beta = state[r, arm, 0], state[r, arm, 1]
            for i in range(n):
                if alpha < 1 or beta < 1:
                    draws[r, i, arm] = rng.beta(alpha, beta)
                else:
                    # Twice as fast as rng.beta, where a study spends most of its time.
                    successes = _gamma(rng, alpha)
                    draws[r, i, arm] = successes / (successes + _gamma(rng, beta))


@kernel(inline="always")
def _gamma(rng: np.random.Generator, shape: float) -> float:
    """Marsaglia and Tsang's method, for a shape of at least 1."""
    d = shape - 1 / 3
    c = 1 / np.sqrt(9 * d)
    while True:
        x, u = rng.standard_normal(), rng.random()
        root = 1 + c * x
        v = root**3
        # Taylor's remainder bounds the test below, and spares its logarithms more often than the
        # usual squeeze does.
        if x**4 < 108 * d * (1 - u) * min(root, 1.0):
            return d * v
        if v > 0 and np.log(u) < x**2 / 2 + d * (1 - v + np.log(v)):
            return d * v
