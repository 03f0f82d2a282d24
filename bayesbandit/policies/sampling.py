"""Policies that act on posterior draws: Thompson sampling, top-two and information-directed."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import number_in, whole_number
from bayesbandit.numerics import NEGLIGIBLE
from bayesbandit.policies.base import Policy, Situation
from bayesbandit.policies.slates import Slate

_NEAR_CERTAIN = 1e-3
# The mean of so many is all but the posterior mean, which EpsilonGreedy(0) plays.
_MOST_DRAWS = 1000


@dataclass(frozen=True)
class Thompson(Policy):
    """Draw from the joint posterior, and play the arm that is best under that draw.

    With ``draws`` above one it plays by the mean of so many, and so explores less.
    """

    draws: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "draws", whole_number("draws", self.draws, 1, _MOST_DRAWS))

    def choose(self, now: Situation) -> np.ndarray:
        return now.best(now.draw() if self.draws == 1 else self.slate_scores(now))

    def probabilities(self, now: Situation) -> np.ndarray:
        if self.draws == 1:
            return now.prob_best()
        totals = np.array(now.sample())
        for _ in range(self.draws - 1):
            totals += now.sample()
        return now.split(totals).mean(axis=1)

    def can_play(self, slate: Slate) -> bool:
        return True

    def slate_scores(self, now: Situation) -> np.ndarray:
        return now.draw() if self.draws == 1 else now.sample(self.draws).mean(axis=1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.draws == 1 else f'draws={self.draws}'})"


@dataclass(frozen=True)
class TopTwo(Policy):
    """Play Thompson's choice with probability ``beta``, and otherwise a challenger to it.

    It gives up some reward to identify the best arm sooner.
    """

    beta: float = 0.5

    def __post_init__(self) -> None:
        number_in("beta", self.beta, "[0, 1]")

    def probabilities(self, now: Situation) -> np.ndarray:
        p = now.prob_best()
        if (is_alone := now.available.sum(axis=-1, keepdims=True) == 1).all():
            return p
        odds = p / np.maximum(1 - p, _NEAR_CERTAIN)
        challenger = p * (odds.sum(axis=1, keepdims=True) - odds)
        is_leader = p > 1 - _NEAR_CERTAIN
        if is_leader.any():
            # Too little is known of where else the best could be: take the likeliest runner-up.
            second = now.split(np.where(is_leader[:, None], -np.inf, now.sample())).mean(axis=1)
            challenger = np.where(
                is_leader.any(axis=1, keepdims=True), now.split(second), challenger
            )
        return np.where(is_alone, p, self.beta * p + (1 - self.beta) * challenger)


@dataclass(frozen=True)
class IDS(Policy):
    """Minimise expected regret squared over the information gained about the best arm.

    This is information-directed sampling (Russo and Van Roy). With one outcome it takes the
    variance-based form, and with several the mutual information of them all.
    """

    def probabilities(self, now: Situation) -> np.ndarray:
        values, told = now.values_and_information() or (now.sample(), None)
        regret, explained = regret_and_information(values, now.split(values))
        information = explained if told is None else told
        # In a fixed order, the first of several equal arms would always be the one played.
        arms = now.rng.permutation(values.shape[2])
        available = np.broadcast_to(now.available, regret.shape).copy()
        starts = now.rng.integers(available.sum(axis=1))
        _best_mixture(regret, information, arms, available, starts, shares := np.zeros_like(regret))
        return shares


def regret_and_information(
    values: np.ndarray, is_best: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From draws shaped (replication, draw, arm): each arm's expected regret, and how much its
    expected value varies with which arm is best."""
    n, means = values.shape[1], values.mean(axis=1)
    regret = np.einsum("rda,rda->r", is_best, values)[:, None] / n - means
    contenders = is_best[..., is_best.any(axis=(0, 1))]
    wins = contenders.sum(axis=1)[..., None]
    deviations = contenders.mT @ (values - means[:, None])
    return regret.clip(0), (deviations**2 / wins.clip(NEGLIGIBLE)).sum(axis=1) / n


@kernel(error_model="numpy")
def _best_mixture(
    regret: np.ndarray,
    information: np.ndarray,
    order: np.ndarray,
    available: np.ndarray,
    starts: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """The optimum mixes at most two arms, and for each pair has a closed form."""
    for r in range(len(regret)):
        arms = np.roll(order[available[r][order]], starts[r])
        cost, gain = regret[r], information[r]
        safest = arms[np.argmin(cost[arms])]
        least, first, second, share = np.inf, safest, safest, 0.0
        if cost[safest] > NEGLIGIBLE * cost[arms].max():
            for i in arms:
                for j in arms:
                    q = 0.0
                    if cost[j] > cost[i] and gain[j] > gain[i]:
                        q = cost[i] / (cost[j] - cost[i]) - 2 * gain[i] / (gain[j] - gain[i])
                        q = min(max(q, 0.0), 1.0)
                    ratio = (cost[i] + q * (cost[j] - cost[i])) ** 2 / (
                        gain[i] + q * (gain[j] - gain[i])
                    )
                    if ratio < least:
                        least, first, second, share = ratio, i, j, q
        probabilities[r, first] += 1 - share
        probabilities[r, second] += share
