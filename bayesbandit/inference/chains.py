"""Chains of draws to report on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from bayesbandit.randomness import generator


@dataclass(frozen=True)
class Draws:
    """A batch of draws from one chain.

    Attributes
    ----------
    parameters : ndarray
        Shaped (draw, parameter).
    redundancy : float
        By how much shared ancestry inflates the variance of an average, less one.
    """

    parameters: np.ndarray
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    redundancy: float = 0.0


class Chain(ABC):
    """Batches of draws, independent of every other chain's and the same whenever asked for.

    Draw ``i`` of one batch may be correlated with draw ``i`` of the next, and with no other.
    """

    @abstractmethod
    def __getitem__(self, batch: int) -> Draws: ...


class ExactChain(Chain):
    """Independent draws. Most are made again when needed, to save memory."""

    def __init__(
        self, draw: Callable[[np.random.Generator, int], np.ndarray], size: int, seed: int
    ) -> None:
        self._draw, self._seed = draw, seed
        self._n_draws = int(np.clip(500_000 // max(size, 1), 100, 20_000))
        self._kept: dict[int, Draws] = {}

    def __getitem__(self, batch: int) -> Draws:
        draws = self._kept.get(batch) or Draws(
            self._draw(generator(self._seed, batch), self._n_draws)
        )
        if batch < 4:
            self._kept[batch] = draws
        return draws
