"""Upper confidence bounds: play the arm that could plausibly be best."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from math import isfinite, log

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import ModelError, number_in
from bayesbandit.model.problem import Problem
from bayesbandit.model.value import Scales
from bayesbandit.numerics import NEGLIGIBLE
from bayesbandit.policies.base import IndexPolicy, Policy, Situation


@dataclass(frozen=True)
class BayesUCB(IndexPolicy):
    """Play the highest posterior quantile of level 1 - 1/t."""

    def scores(self, now: Situation) -> np.ndarray:
        return now.quantile(1 - 1 / now.t)

    def interval(self, now: Situation) -> tuple[np.ndarray, np.ndarray]:
        return now.quantile(1 / now.t), self.scores(now)


class CountingUCB(IndexPolicy):
    """Plays each arm once, and then the highest upper limit of an interval around its average."""

    uses_posterior = False

    @abstractmethod
    def _limit(self, averages: np.ndarray, pulls: np.ndarray, t: float, side: float) -> np.ndarray:
        """The upper limit if ``side`` is 1, and the lower if it is -1."""

    def scores(self, now: Situation) -> np.ndarray:
        return self._limits(now, 1.0)

    def interval(self, now: Situation) -> tuple[np.ndarray, np.ndarray]:
        return self._limits(now, -1.0), self._limits(now, 1.0)

    def _limits(self, now: Situation, side: float) -> np.ndarray:
        is_seen = now.pulls > 1e-100
        limits = self._limit(now.averages, np.where(is_seen, now.pulls, 1.0), now.t, side)
        return np.where(is_seen, limits, side * np.inf)

    def _scales(self, problem: Problem) -> Scales:
        name = type(self).__name__
        if problem.contexts:
            raise ModelError(
                f"{name} averages each arm's rewards, and so cannot use a context. "
                "Use BayesUCB or Thompson."
            )
        if problem.value_map is None:
            raise ModelError(
                f"{name} averages rewards, but this expected_reward is not a known multiple "
                "of the mean reward plus a constant. Use BayesUCB or Thompson."
            )
        return problem.scales


@dataclass(frozen=True)
class _SubGaussianUCB(CountingUCB):
    delta: float = 0.05
    sigma: float | None = None

    def __post_init__(self) -> None:
        number_in("delta", self.delta, "(0, 1)")
        if self.sigma is not None:
            number_in("sigma", self.sigma, "(0, inf)")

    def for_model(self, problem: Problem) -> Policy:
        sigma = self._scales(problem).sigma
        if self.sigma is None and not isfinite(sigma):
            raise ModelError(
                f"The noise scale of these {problem.support.family} rewards cannot be read from "
                f"the model. Give it, as in {type(self).__name__}(sigma=1.0), or use BayesUCB."
            )
        return replace(self, sigma=self.sigma or sigma)

    def _limit(self, averages: np.ndarray, pulls: np.ndarray, t: float, side: float) -> np.ndarray:
        assert self.sigma is not None
        return averages + side * self.sigma * np.sqrt(self._confidence(pulls, t) / pulls)

    @abstractmethod
    def _confidence(self, pulls: np.ndarray, t: float) -> np.ndarray | float: ...


class UCB(_SubGaussianUCB):
    """The index is m + σ·sqrt(2·log(4K·n²/δ) / n), for an arm with average m after n pulls.

    With probability 1 - ``delta``, every arm's value stays below its index at all times.

    Parameters
    ----------
    delta : float in (0, 1)
        The δ of the index. A smaller one explores more.
    sigma : float, optional
        The rewards' sub-Gaussian scale. By default it is read from the model.
    """

    def _confidence(self, pulls: np.ndarray, t: float) -> np.ndarray:
        return 2 * np.log(4 * pulls.shape[1] * np.maximum(pulls, 1) ** 2 / self.delta)


class HoeffdingUCB(_SubGaussianUCB):
    """The index is m + σ·sqrt(4·log(t/δ) / n), for an arm with average m after n pulls.

    All two-sided intervals hold at all times, except with probability (π²/3)·K·δ².

    Parameters
    ----------
    delta : float in (0, 1)
        The δ of the index. A smaller one explores more.
    sigma : float, optional
        The rewards' sub-Gaussian scale. By default it is read from the model.
    """

    def _confidence(self, pulls: np.ndarray, t: float) -> float:
        return 4 * log(t / self.delta)


@dataclass(frozen=True)
class _BoundedUCB(CountingUCB):
    """Rewards in a known range beyond [0, 1] are scaled into it."""

    _range: tuple[float, float] = field(default=(0.0, 1.0), repr=False, kw_only=True)

    def for_model(self, problem: Problem) -> Policy:
        low, high = self._scales(problem).rewards
        if not isfinite(high - low):
            raise ModelError(
                f"{type(self).__name__} needs bounded rewards, and these {problem.support.family} "
                "rewards are unbounded. Use UCB, BayesUCB or Thompson."
            )
        return self if 0 <= low <= high <= 1 else replace(self, _range=(low, high))

    def _limit(self, averages: np.ndarray, pulls: np.ndarray, t: float, side: float) -> np.ndarray:
        low, high = self._range
        return low + (high - low) * self._unit_limit(
            (averages - low) / (high - low), log(t) / pulls, side
        )

    @abstractmethod
    def _unit_limit(self, averages: np.ndarray, budget: np.ndarray, side: float) -> np.ndarray: ...


class UCB1(_BoundedUCB):
    """The index is m + sqrt(2·log t / n), for rewards in [0, 1] or scaled to it."""

    def _unit_limit(self, averages: np.ndarray, budget: np.ndarray, side: float) -> np.ndarray:
        return averages + side * np.sqrt(2 * budget)


class KLUCB(_BoundedUCB):
    """The index is the largest q with n·KL(m, q) ≤ log t, for rewards in [0, 1] or scaled to it."""

    def _unit_limit(self, averages: np.ndarray, budget: np.ndarray, side: float) -> np.ndarray:
        _kl_upper(averages if side > 0 else 1 - averages, budget, limits := np.ones_like(averages))
        return limits if side > 0 else 1 - limits


@kernel(error_model="numpy")
def _kl_upper(averages: np.ndarray, budget: np.ndarray, limits: np.ndarray) -> None:
    """Newton's method in u = -log(1 - q), where KL is convex, from a point above the root."""
    for index in np.ndindex(averages.shape):
        m = max(float(averages[index]), 1e-15)
        if m >= 1:
            continue
        allowed = budget[index] - m * np.log(m) - (1 - m) * np.log1p(-m)
        u = allowed / (1 - m)
        while True:
            q = -np.expm1(-u)
            step = ((1 - m) * u - m * np.log(q) - allowed) / (1 - m / q)
            if not NEGLIGIBLE * u < step < u:
                break
            u -= step
        limits[index] = -np.expm1(-u)
