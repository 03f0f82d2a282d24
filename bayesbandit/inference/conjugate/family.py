"""What the conjugate families have in common, and those whose state is a sum over rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
from scipy import special, stats

from bayesbandit.compiling import boxed, kernel, pinned
from bayesbandit.inference.marginals import Marginals
from bayesbandit.numerics import TINY


class Family(ABC):
    """One family's posterior, as functions of a state shaped (replication, cell or block, ...).

    It knows only the parameters of its ``match``.
    """

    name: ClassVar[str]
    is_additive = False  # Whether the state is positive, and each row adds to it.

    def __init__(self, match: Any) -> None:
        self.match = match

    @cached_property
    def prior(self) -> np.ndarray:
        """The state of one replication before any rows."""
        return self.match.prior

    @property
    @abstractmethod
    def absorb(self) -> Callable[..., None]:
        """A kernel of a state, which it changes, and of the parts of an ``Entries``.

        One without weight may hold anything.
        """

    def fade(self, state: np.ndarray, factor: float) -> None:
        """In place."""
        state[:] = self.prior + factor * (state - self.prior)

    def hyperparameters(self, state: np.ndarray) -> np.ndarray:
        return state

    @abstractmethod
    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        """Shaped (replication, draw, parameter), for these cells' hyperparameters in C order."""

    def _pinned(self, draw: Any, *settings: Any) -> Callable[..., Any]:
        """For a kernel that takes settings, and then hyperparameters, a generator and the draws."""
        example = self.prior[None].copy(), boxed(np.random.default_rng()), np.empty((0, 0, 0))
        return partial(pinned(draw, *settings, *example), *settings)

    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals | None:
        """From each arm's hyperparameters and known numbers."""
        return None

    @abstractmethod
    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        """For one replication: a point ``tilt`` from its centre, and that log ratio there."""


class AdditiveFamily(Family):
    """Two hyperparameters per arm, to which each round adds.

    ``increments[likelihood]`` has a row for each, of coefficients on (1, y, c, c·y), where y is the
    reward and c the likelihood's known number.
    """

    increments: Mapping[str, list[list[int]]]
    is_additive = True

    @cached_property
    def absorb(self) -> Callable[..., None]:
        return partial(_add, np.array(self.increments[self.match.likelihood], dtype=float))


@kernel()
def known_for(known: np.ndarray, replication: int, row: int, arm: int) -> np.ndarray:
    """One round's numbers, from the table that ``Known.for_rows`` gives."""
    return known[0, 0, arm] if known.shape[2] > 1 else known[replication, row, 0]


@kernel()
def _add(
    steps: np.ndarray,
    state: np.ndarray,
    arms: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    known: np.ndarray,
) -> None:
    for r in range(arms.shape[0]):
        for i in range(arms.shape[1]):
            if not weights[r, i]:
                continue
            arm, y = arms[r, i], outcomes[r, i, 0]
            c = known_for(known, r, i, arm)[0]
            for j in range(2):
                step = steps[j, 0] + steps[j, 1] * y + c * (steps[j, 2] + steps[j, 3] * y)
                state[r, arm, j] += weights[r, i] * step


class BetaFamily(AdditiveFamily):
    """The state is (α, β): the prior's, plus successes and failures."""

    name = "Beta"
    increments = {  # noqa: RUF012
        "Bernoulli": [[0, 1, 0, 0], [1, -1, 0, 0]],
        "Binomial": [[0, 1, 0, 0], [0, -1, 1, 0]],
        "Geometric": [[1, 0, 0, 0], [-1, 1, 0, 0]],
        "NegativeBinomial": [[0, 0, 1, 0], [0, 1, 0, 0]],
    }

    @cached_property
    def _draw(self) -> Callable[..., None]:
        return self._pinned(_draw_beta)

    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        self._draw(hyper, boxed_rng, draws := np.empty((len(hyper), n, hyper.shape[1])))
        return draws

    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals:
        shapes = alpha, beta = hyper[..., 0], hyper[..., 1]
        trials = known[..., 0]
        if self.match.likelihood in ("Bernoulli", "Binomial"):
            return Marginals(special.betaincinv, shapes, alpha / (alpha + beta), trials)
        # The wait for n successes is n / p, and a NegativeBinomial counts only the failures.
        with np.errstate(divide="ignore", invalid="ignore"):
            reciprocal_mean = np.where(alpha > 1, (alpha + beta - 1) / (alpha - 1), np.inf)
        shift = -trials if self.match.likelihood == "NegativeBinomial" else 0.0
        return Marginals(
            special.betaincinv, shapes, reciprocal_mean, trials, shift, is_reciprocal=True
        )

    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        p = special.expit(np.log(state[:, 0] / state[:, 1]) + tilt)
        prior, posterior = (stats.beta.logpdf(p, *s.T) for s in (self.prior, state))
        return p, np.sum(posterior - prior)


@kernel(error_model="numpy")
def _draw_beta(state: np.ndarray, boxed_rng: Any, draws: np.ndarray) -> None:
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
                    successes = _standard_gamma(rng, alpha)
                    draws[r, i, arm] = successes / (successes + _standard_gamma(rng, beta))


@kernel(inline="always")
def _standard_gamma(rng: np.random.Generator, shape: float) -> float:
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


class GammaFamily(AdditiveFamily):
    """The state is (shape, rate): the prior's, plus events and exposure."""

    name = "Gamma"
    increments = {  # noqa: RUF012
        "Poisson": [[0, 1, 0, 0], [0, 0, 1, 0]],
        "Exponential": [[1, 0, 0, 0], [0, 0, 0, 1]],
    }

    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        _draw_gamma(hyper, boxed_rng, rates := np.empty((len(hyper), n, hyper.shape[1])))
        return rates if self.match.power == 1 else 1 / rates

    @np.errstate(divide="ignore")
    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals:
        shape, rate, exposure = hyper[..., 0], hyper[..., 1], known[..., 0]
        if self.match.likelihood == "Poisson":
            return Marginals(special.gammaincinv, (shape,), shape, exposure / rate)
        reciprocal_mean = 1 / (shape - 1).clip(0)
        return Marginals(
            special.gammaincinv, (shape,), reciprocal_mean, rate / exposure, is_reciprocal=True
        )

    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        rate = np.exp(tilt) * state[:, 0] / state[:, 1]
        prior, posterior = (gamma_logpdf(rate, *own.T) for own in (self.prior, state))
        return rate**self.match.power, np.sum(posterior - prior)


def gamma_logpdf(x: np.ndarray, shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return stats.gamma.logpdf(x, shape, scale=1 / rate)


@kernel()
def _draw_gamma(state: np.ndarray, boxed_rng: Any, draws: np.ndarray) -> None:
    rng = boxed_rng.item
    for r, i, arm in np.ndindex(draws.shape):
        # A variable of very small shape underflows, and its reciprocal must not divide by zero.
        draws[r, i, arm] = max(rng.standard_gamma(state[r, arm, 0]) / state[r, arm, 1], TINY)


class DirichletFamily(Family):
    """The state is the prior's concentration plus the count of each category."""

    name, is_additive = "Dirichlet", True

    @property
    def absorb(self) -> Callable[..., None]:
        return _count

    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        _draw_dirichlet(hyper, boxed_rng, draws := np.empty((len(hyper), n, *hyper.shape[1:])))
        return draws.reshape(len(hyper), n, -1)

    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        p = special.softmax(np.log(state) + np.linspace(0, tilt, state.shape[1]), 1)
        return p.ravel(), _dirichlet_logpdf(p, state) - _dirichlet_logpdf(p, self.prior)


def _dirichlet_logpdf(p: np.ndarray, concentration: np.ndarray) -> float:
    terms = special.xlogy(concentration - 1, p) - special.gammaln(concentration)
    return float(terms.sum() + special.gammaln(concentration.sum(axis=1)).sum())


@kernel()
def _count(
    state: np.ndarray,
    arms: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    known: np.ndarray,
) -> None:
    for r, i in np.ndindex(arms.shape):
        if weights[r, i]:
            state[r, arms[r, i], int(outcomes[r, i, 0])] += weights[r, i]


@kernel()
def _draw_dirichlet(state: np.ndarray, boxed_rng: Any, draws: np.ndarray) -> None:
    rng, logs = boxed_rng.item, np.empty(state.shape[2])
    for r, arm, i in np.ndindex(len(state), state.shape[1], draws.shape[1]):
        top, total = -np.inf, 0.0
        for k in range(len(logs)):
            # Gamma(a) is Gamma(a + 1) · U^(1/a), whose log survives where a tiny shape underflows.
            shape = state[r, arm, k]
            draws[r, i, arm, k] = _standard_gamma(rng, shape + (shape < 1))
            logs[k] = -rng.standard_exponential() / shape if shape < 1 else 0.0
            top = max(top, logs[k])
        for k in range(len(logs)):
            draws[r, i, arm, k] *= np.exp(logs[k] - top) if logs[k] < top else 1.0
            total += draws[r, i, arm, k]
        for k in range(len(logs)):
            draws[r, i, arm, k] /= total
