"""A Gamma prior on a rate."""

from typing import Any

import numpy as np
from scipy import special, stats

from bayesbandit.compiling import kernel
from bayesbandit.inference.conjugate.family import AdditiveFamily
from bayesbandit.inference.marginals import Marginals

# A Gamma variable of very small shape underflows, and its reciprocal must not divide by zero.
SMALLEST_DRAW = 1e-300


class GammaFamily(AdditiveFamily):
    """The state is (shape, rate): the prior's, plus events and exposure."""

    name = "Gamma"
    increments = {  # noqa: RUF012
        "Poisson": [[0, 1, 0, 0], [0, 0, 1, 0]],
        "Exponential": [[1, 0, 0, 0], [0, 0, 0, 1]],
    }

    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        _draw(hyper, boxed_rng, rates := np.empty((len(hyper), n, hyper.shape[1])))
        return rates if self.match.power == 1 else 1 / rates

    @np.errstate(divide="ignore")
    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals:
        shape, rate, exposure = hyper[..., 0], hyper[..., 1], known[..., 0]
        functions = _cdf, special.gammaincinv
        if self.match.likelihood == "Poisson":
            return Marginals(functions, (shape,), shape, exposure / rate)
        reciprocal_mean = 1 / (shape - 1).clip(0)
        return Marginals(functions, (shape,), reciprocal_mean, rate / exposure, is_reciprocal=True)

    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        rate = np.exp(tilt) * state[:, 0] / state[:, 1]
        prior, posterior = (gamma_logpdf(rate, *own.T) for own in (self.prior, state))
        return rate**self.match.power, np.sum(posterior - prior)


def gamma_logpdf(x: np.ndarray, shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return stats.gamma.logpdf(x, shape, scale=1 / rate)


def _cdf(shape: np.ndarray, x: np.ndarray) -> np.ndarray:
    return special.gammainc(shape, x.clip(0))


@kernel()
def _draw(state: np.ndarray, boxed_rng: Any, draws: np.ndarray) -> None:
    rng = boxed_rng.item
    for r, i, arm in np.ndindex(draws.shape):
        draws[r, i, arm] = max(
            rng.standard_gamma(state[r, arm, 0]) / state[r, arm, 1], SMALLEST_DRAW
        )
