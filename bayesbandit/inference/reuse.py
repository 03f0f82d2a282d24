"""Draws are dear, so they are kept, and serve a few more rounds by importance resampling."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np

from bayesbandit.inference.posterior import Draws
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.rows import Rows

N_CHAINS = 4
MOST_KEPT = 20_000_000  # Further draws than so many numbers are made again when they are needed.
LEAST_EFFECTIVE = 0.4  # Below this share of the draws, new ones are cheaper than more weights.
# Reweighting by k of n rounds, with d parameters, loses about dk/n of the draws.
_LOSS, _MOST_PENDING = 0.25, 64


class Batches:
    """Each chain's batches, made once. Threads may share them."""

    def __init__(self, chain: Callable[[int, int], Iterator[Draws]], seed: int) -> None:
        self._chain, self._seed, self._lock = chain, seed, threading.Lock()
        self._begun: dict[int, tuple[list[Draws], Iterator[Draws]]] = {}

    def __call__(self, chain: int) -> Iterator[Draws]:
        seed = derived_seed(self._seed, chain)
        for position in count():
            with self._lock:
                # It is put back only on success, since an interrupted iterator cannot go on.
                kept, source = (
                    self._begun.pop(chain)
                    if chain in self._begun
                    else ([], self._chain(chain, seed))
                )
                while len(kept) <= position and (
                    N_CHAINS * sum(batch.parameters.size for batch in kept) < MOST_KEPT
                ):
                    kept.append(next(source))
                self._begun[chain] = kept, source
            if position >= len(kept):
                yield from islice(self._chain(chain, seed), position, None)
            yield kept[position]


def most_pending(problem: Problem, rounds: float) -> float:
    """How many new rounds the draws of a posterior can be reweighted by."""
    return min(_LOSS * rounds / problem.layout.size, _MOST_PENDING)


def log_weights(problem: Problem, parameters: np.ndarray, pending: tuple[Rows, ...]) -> np.ndarray:
    if not pending:
        return np.zeros(len(parameters))
    rows = Rows.concatenate(pending)
    gains = problem.likelihood.pointwise(parameters, rows) @ rows.weight
    return np.where(gains < np.inf, gains, -np.inf)


def resampled(draws: Draws, gains: np.ndarray, rng: np.random.Generator) -> Draws:
    """Systematic resampling keeps the order, so diagnostics see copies as autocorrelation."""
    ends = np.exp(gains - gains.max()).cumsum()
    kept = ends[:-1].searchsorted((np.arange(len(ends)) + rng.random()) / len(ends) * ends[-1])
    stats = {name: values[kept] for name, values in draws.stats.items()}
    stats["lp"] = stats["lp"] + gains[kept]
    # Copies within a block show in the spread of its average. Elsewhere they must be counted.
    inflation = np.square(np.bincount(kept)).sum() / len(kept) if draws.block == 1 else 1.0
    redundancy = (1 + draws.redundancy) * inflation - 1
    return replace(draws, parameters=draws.parameters[kept], stats=stats, redundancy=redundancy)
