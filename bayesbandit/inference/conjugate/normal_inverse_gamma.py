"""Normal rewards with unknown mean and variance: τ ~ Gamma(α, β) and μ ~ Normal(m, 1/(κτ))."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special, stats

from bayesbandit.compiling import kernel
from bayesbandit.inference.conjugate.family import Family, gamma_logpdf, known_for
from bayesbandit.inference.marginals import Marginals
from bayesbandit.numerics import TINY


class NormalInverseGammaFamily(Family):
    """The state is the data's count, weight, mean and sum of squared deviations.

    Keeping deviations, not raw squares, stays accurate for rewards far from zero.
    """

    name = "Normal-inverse-gamma"

    @cached_property
    def prior(self) -> np.ndarray:
        return np.zeros((len(self.match.prior), 4))

    @property
    def absorb(self) -> Callable[..., None]:
        return _accumulate

    def fade(self, state: np.ndarray, factor: float) -> None:
        state *= [factor, factor, 1.0, factor]

    def hyperparameters(self, state: np.ndarray) -> np.ndarray:
        _combine(self.match.prior, state, posterior := np.empty_like(state))
        return posterior

    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        draws = np.empty((len(hyper), n, 2 * hyper.shape[1]))
        _draw(hyper, self.match.power, boxed_rng, draws)
        return draws

    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals:
        centre, kappa, alpha, beta = np.moveaxis(hyper, -1, 0)
        scale = np.sqrt(beta / (alpha * kappa))
        expectation = np.where(2 * alpha > 1, 0.0, np.nan)
        return Marginals(special.stdtrit, (2 * alpha,), expectation, scale, centre)

    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        posterior = self.hyperparameters(state[None])[0]
        precision = np.exp(tilt) * posterior[:, 2] / posterior[:, 3]
        mean = posterior[:, 0] + tilt / np.sqrt(precision)

        def logpdf(centre: np.ndarray, kappa: np.ndarray, *gamma: np.ndarray) -> float:
            normal = stats.norm.logpdf(mean, centre, (kappa * precision) ** -0.5)
            return float(np.sum(normal + gamma_logpdf(precision, *gamma)))

        parameters = np.concatenate([precision**self.match.power, mean])
        return parameters, logpdf(*posterior.T) - logpdf(*self.match.prior.T)


@kernel()
def _accumulate(
    state: np.ndarray,
    arms: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    known: np.ndarray,
) -> None:
    for r, i in np.ndindex(arms.shape):
        if not weights[r, i]:
            continue
        arm = arms[r, i]
        count, weight, mean, squares = state[r, arm]
        added = weights[r, i] / known_for(known, r, i, arm)[0] ** 2
        gap = outcomes[r, i, 0] - mean
        share = added / (weight + added)
        state[r, arm, 0] = count + weights[r, i]
        state[r, arm, 1] = weight + added
        state[r, arm, 2] = mean + share * gap
        state[r, arm, 3] = squares + weight * share * gap**2


@kernel()
def _combine(prior: np.ndarray, state: np.ndarray, posterior: np.ndarray) -> None:
    """Fill in the posterior's (m, κ, α, β)."""
    for r, arm in np.ndindex(state.shape[:2]):
        centre, kappa, alpha, beta = prior[arm]
        count, weight, mean, squares = state[r, arm]
        share = weight / (kappa + weight)
        posterior[r, arm, 0] = centre + share * (mean - centre)
        posterior[r, arm, 1] = kappa + weight
        posterior[r, arm, 2] = alpha + count / 2
        posterior[r, arm, 3] = beta + (squares + kappa * share * (mean - centre) ** 2) / 2


@kernel()
def _draw(posterior: np.ndarray, power: float, boxed_rng: Any, draws: np.ndarray) -> None:
    rng, n_arms = boxed_rng.item, posterior.shape[1]
    for r, i, arm in np.ndindex(len(posterior), draws.shape[1], n_arms):
        centre, kappa, alpha, beta = posterior[r, arm]
        precision = max(rng.standard_gamma(alpha) / beta, TINY)
        draws[r, i, arm] = precision if power == 1 else 1 / precision
        draws[r, i, n_arms + arm] = centre + rng.standard_normal() / np.sqrt(kappa * precision)
