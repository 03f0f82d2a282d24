"""Exact distributions of the arms' values, and P(best) from them by quadrature."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

_LEVELS = special.ndtr(np.linspace(-6, 6, 241))
_MOST_NODES = 4000


@dataclass(frozen=True)
class Marginals:
    """Each value is ``shift + scale * X``, or ``shift + scale / X`` if ``is_reciprocal``.

    Attributes
    ----------
    cdf_and_quantile
        SciPy's functions for X, which take ``shapes`` and then the point or level.
    expectation : ndarray
        E[X], or E[1/X]. It may be infinite, or NaN where it is undefined.
    """

    cdf_and_quantile: tuple[Any, Any]
    shapes: tuple[np.ndarray, ...]
    expectation: np.ndarray
    scale: np.ndarray
    shift: np.ndarray | float = 0.0
    is_reciprocal: bool = False
    are_independent: bool = True

    def transformed(self, scale: np.ndarray, shift: np.ndarray) -> "Marginals":
        return replace(self, scale=scale * self.scale, shift=scale * self.shift + shift)

    @np.errstate(invalid="ignore")
    def mean(self) -> np.ndarray:
        return self.shift + np.where(self.scale == 0, 0.0, self.scale * self.expectation)

    @np.errstate(all="ignore")
    def quantile(self, level: np.ndarray | float) -> np.ndarray:
        x = self.cdf_and_quantile[1](*self.shapes, np.where(self._is_rising, level, 1 - level))
        spread = self.scale / x if self.is_reciprocal else self.scale * x
        return self.shift + np.where(self.scale == 0, 0.0, spread)

    @np.errstate(all="ignore")
    def cdf(self, value: np.ndarray) -> np.ndarray:
        x = (value - self.shift) / self.scale
        below = self.cdf_and_quantile[0](*self.shapes, 1 / x.clip(0) if self.is_reciprocal else x)
        return np.where(self._is_rising, below, 1 - below)

    @property
    def _is_rising(self) -> np.ndarray:
        return (self.scale > 0) != self.is_reciprocal

    def prob_best(self, available: np.ndarray) -> np.ndarray | None:
        """For one replication of independent arms; None where quadrature cannot be trusted.

        Each cell of a grid holds a known share of the law of the maximum. That share is divided
        among the arms by how much each raises the log of its CDF there, which sums to one and
        treats equal arms equally.
        """
        if not self.are_independent or np.any(self.scale == 0):
            return None
        levels = _LEVELS if len(available) <= 500 else _LEVELS[::8]
        quantiles = self.quantile(levels[:, None, None])[:, 0, available]
        if not np.all(np.diff(quantiles[(levels > 1e-4) & (levels < 1 - 1e-4)], axis=0) > 0):
            return None
        nodes = np.unique(quantiles[quantiles >= quantiles[0].max()])
        most = min(_MOST_NODES, max(4_000_000 // len(available), 200))
        if len(nodes) > most:
            # Keep the nodes that divide the law of the maximum, and a spread of the others.
            coarse = nodes[:: len(nodes) // (most // 2)]
            law = self.cdf(coarse[:, None, None])[:, 0, available].prod(axis=1)
            nodes = np.union1d(coarse, np.interp(np.linspace(0, 1, most // 2), law, coarse))
        cdf = self.cdf(nodes[:, None, None])[:, 0, available]
        log_cdf = np.log(np.vstack([cdf, np.ones(cdf.shape[1])]).clip(1e-300))
        rises = np.diff(log_cdf, axis=0).clip(0)
        shares = rises / rises.sum(axis=1, keepdims=True).clip(1e-300)
        result = np.zeros(len(available))
        result[available] = np.diff(np.exp(log_cdf.sum(axis=1))).clip(0) @ shares
        return result / result.sum()
