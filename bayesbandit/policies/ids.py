"""Information-directed sampling (Russo and Van Roy), in its variance-based form."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.policies.base import Policy, Situation


@dataclass(frozen=True)
class IDS(Policy):
    """Minimise expected regret squared over the information gained about the best arm."""

    def probabilities(self, now: Situation) -> np.ndarray:
        values = now.sample()
        regret, information = regret_and_information(values, now.split(values))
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
    return regret.clip(0), (deviations**2 / wins.clip(1e-9)).sum(axis=1) / n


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
        if cost[safest] > 1e-12 * cost[arms].max():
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
