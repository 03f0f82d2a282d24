"""Draws are dear, so they are kept, and serve a few more rounds by importance resampling."""

import threading
from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from bayesbandit.inference.engine import N_CHAINS, Chains, Draws
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import MOST_NUMBERS
from bayesbandit.schema.rows import Rows

DEAR_TOLERANCE = 0.01  # The standard error in P(best) that a look aims at, where draws are dear.
MOST_KEPT = 2 * MOST_NUMBERS  # Further draws than this are made again when they are needed.
LEAST_SHARE = 0.35  # With an ESS below this share of the draws, new ones are cheaper than weights.
# Reweighting by k of n rounds, with d parameters, loses about dk/n of the draws.
_LOSS, _MOST_PENDING = 0.25, 64
_LEAST_PENDING = 4  # New draws are so dear that this many rounds are always tried as weights.


def kept(chains: Chains) -> Chains:
    """The same chains, with each batch made only once. Threads may share them."""
    begun: dict[int, tuple[list[Draws], Iterator[Draws]]] = {}
    lock = threading.Lock()

    def batches(chain: int) -> Iterator[Draws]:
        for position in count():
            with lock:
                # It is put back only on success, since an interrupted iterator cannot go on.
                made, source = begun.pop(chain) if chain in begun else ([], chains.batches(chain))
                while len(made) <= position and (
                    N_CHAINS * sum(batch.parameters.size for batch in made) < MOST_KEPT
                ):
                    made.append(next(source))
                begun[chain] = made, source
            if position >= len(made):
                yield from islice(chains.batches(chain), position, None)
            yield made[position]

    return chains._replace(batches=batches)


def most_pending(problem: Problem, rounds: float) -> float:
    """How many new rounds the draws of a posterior may be reweighted by."""
    return min(max(_LOSS * rounds / problem.layout.size, _LEAST_PENDING), _MOST_PENDING)


def log_weights(problem: Problem, parameters: np.ndarray, rows: Rows) -> np.ndarray:
    gains = problem.likelihood.pointwise(parameters, rows) @ rows.weight
    return np.where(gains < np.inf, gains, -np.inf)


def can_serve(problem: Problem, old: Draws, rows: Rows, live: np.ndarray) -> bool:
    """Whether old draws, weighted by new rows, stand for the posterior that ``live`` is from.

    Even weights say nothing of a place where no old draw stands. Live ones there outweigh all.
    """
    gains = log_weights(problem, old.parameters, rows)
    is_even = normalised(gains)[2] > LEAST_SHARE
    return bool(is_even and np.median(log_weights(problem, live, rows)) <= gains.max())


def normalised(log_weights: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Weights that sum to one, the log of their former mean, and their ESS as a share."""
    top = log_weights.max()
    if not -np.inf < top < np.inf:
        return np.zeros(len(log_weights)), -np.inf, 0.0
    weights = np.exp(log_weights - top)
    total = weights.sum()
    share = total**2 / (weights @ weights * len(weights))
    return weights / total, top + np.log(total / len(weights)), share


def systematic(log_weights: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of ``n`` evenly weighted draws, in order."""
    ends = np.exp(log_weights - log_weights.max()).cumsum()
    return ends[:-1].searchsorted((np.arange(n) + rng.random()) / n * ends[-1], "right")


def redundancy(positions: np.ndarray) -> float:
    """By how much the copies among resampled draws inflate the variance of a mean, less one."""
    return np.square(np.bincount(positions)).sum() / len(positions) - 1


def resampled(draws: Draws, gains: np.ndarray, rng: np.random.Generator) -> Draws:
    """Systematic resampling keeps the order, so diagnostics see copies as autocorrelation."""
    chosen = systematic(gains, len(gains), rng)
    stats = {name: values[chosen] for name, values in draws.stats.items()}
    stats["lp"] = stats["lp"] + gains[chosen]
    # Copies within a block show in the spread of its average. Elsewhere they must be counted.
    inflation = (1 + draws.redundancy) * (1 + redundancy(chosen) * (draws.block == 1))
    return Draws(draws.parameters[chosen], stats, inflation - 1, draws.block, draws.stride)
