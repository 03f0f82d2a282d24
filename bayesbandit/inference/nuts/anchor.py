"""Long chains at one point of the history, which serve the next few rounds by reweighting.

The draws depend on nothing but the anchor's own fields. So they are made only if someone asks, and
whether an earlier look has already paid for them changes no result.
"""

import threading
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bayesbandit.inference.density.joint import Features
from bayesbandit.inference.nuts import kernel
from bayesbandit.inference.nuts.chains import Chains
from bayesbandit.inference.nuts.warmup import settled
from bayesbandit.inference.posterior import Draws
from bayesbandit.randomness import Stream, generator

BATCH = 64
_BLOCK = 32  # Averages of this many draws are nearly independent, even where NUTS mixes slowly.
_BURN_IN = 8  # Chains beyond the fourth share their start with another.

type _Batch = tuple[Chains, np.ndarray, Draws]
"""The tuning that made some draws, where they ended, and the draws."""


@dataclass(frozen=True)
class Anchor:
    chains: Chains
    features: Features
    seed: int
    _made: dict[int, list[_Batch]] = field(default_factory=dict, init=False)
    _lock: threading.RLock = field(default_factory=threading.RLock, init=False)

    def batch(self, chain: int, position: int) -> Draws:
        """A chain that diverges takes that batch again with shorter steps, and keeps to them."""
        with self._lock:
            made = self._made.setdefault(chain, [])
            while len(made) <= position:
                stream = Stream(generator(self.seed, chain, len(made)))
                if made:
                    chains, start, skipped = *made[-1][:2], 0
                else:
                    chains = self._tuned
                    start, skipped = chains.points[chain % len(chains.points)], _BURN_IN
                end, draws = self._run(chains, start, skipped, stream)
                if chains is self._tuned and draws.stats["diverging"].any():
                    end, draws = self._run(chains := self._careful, start, skipped, stream)
                made.append((chains, end, draws))
            return made[position][2]

    def _run(
        self, chains: Chains, start: np.ndarray, skipped: int, stream: Stream
    ) -> tuple[np.ndarray, Draws]:
        points, _, stats = chains.run(self.features, start, BATCH + skipped, stream)
        named = dict(zip(kernel.STATS, stats[-BATCH:].T, strict=True))
        named |= {"diverging": named["diverging"] > 0, "n_steps": named["n_steps"].astype(int)}
        parameters = chains.density.coordinates.parameters(points[-BATCH:], chains.mask)
        return points[-1].copy(), Draws(parameters, named, block=_BLOCK)

    @cached_property
    def _tuned(self) -> Chains:
        return settled(self.chains, self.features, Stream(generator(self.seed, "tuning")))

    @cached_property
    def _careful(self) -> Chains:
        return self._tuned.careful(self.features, Stream(generator(self.seed, "careful")))
