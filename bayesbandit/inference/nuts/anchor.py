"""Long chains at one point of the history, which serve the next few rounds by reweighting.

The draws depend on nothing but the anchor's own fields. So they are made only if someone asks, and
whether an earlier look has already paid for them changes no result.
"""

import threading
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayesbandit.inference.nuts import kernel
from bayesbandit.inference.nuts.chains import Chains
from bayesbandit.inference.nuts.warmup import settled
from bayesbandit.inference.posterior import Draws
from bayesbandit.problem.density.joint import Features
from bayesbandit.randomness import Stream, generator

BATCH = 128
_BLOCK = 32  # Averages of this many draws are nearly independent, even where NUTS mixes slowly.
_BURN_IN = 8  # Chains beyond the fourth share their start with another.


@dataclass(frozen=True)
class Anchor:
    chains: Chains
    features: Features
    seed: int
    _made: dict[int, list[tuple[np.ndarray, Draws]]] = field(default_factory=dict, init=False)
    _lock: threading.RLock = field(default_factory=threading.RLock, init=False)

    def batch(self, chain: int, position: int) -> Draws:
        with self._lock:
            made = self._made.setdefault(chain, [])
            while len(made) <= position:
                chains, skipped = self._tuned, 1 if made else 1 + _BURN_IN
                start = made[-1][0] if made else chains.points[chain % len(chains.points)]
                stream = Stream(generator(self.seed, chain, len(made)))
                points, _, stats = chains.run(self.features, start, BATCH + skipped - 1, stream)
                named = dict(zip(kernel.STATS, stats[skipped:].T, strict=True))
                named |= {
                    "diverging": named["diverging"] > 0,
                    "n_steps": named["n_steps"].astype(int),
                }
                parameters = chains.density.coordinates.parameters(points[skipped:], chains.mask)
                made.append((points[-1].copy(), Draws(parameters, named, block=_BLOCK)))
            return made[position][1]

    @cached_property
    def _tuned(self) -> Chains:
        stream = Stream(generator(self.seed, "tuning"))
        return settled(self.chains, self.features, stream).for_a_look(self.features, stream)


def resampled(draws: Draws, log_weights: np.ndarray, rng: np.random.Generator) -> Draws:
    """Systematic resampling keeps the order, so diagnostics see copies as autocorrelation."""
    ends = np.exp(log_weights - log_weights.max()).cumsum()
    kept = ends[:-1].searchsorted((np.arange(len(ends)) + rng.random()) / len(ends) * ends[-1])
    stats = {name: values[kept] for name, values in draws.stats.items()}
    stats["lp"] = stats["lp"] + log_weights[kept]
    return replace(draws, parameters=draws.parameters[kept], stats=stats)
