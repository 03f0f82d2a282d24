"""Points that cover the prior, its rare modes and tails included.

Jumps are aimed at them and scouts stand on them, so that mass which no particle represents can
still be found. Where they lie affects how well that works, and never what the sampler targets.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from bayesbandit.inference.mcmc.geometry import robust_spread
from bayesbandit.problem.density.blocks import Density

N_SCOUTS = 32
_LANDMARKS = 256
_NEIGHBOURS = 20
_SURVEY_NUMBERS = 2_000_000


class Kernels(NamedTuple):
    """Centres and widths shaped (coordinate, group, landmark), and cumulative chances by group."""

    centres: np.ndarray
    widths: np.ndarray
    chances: np.ndarray


class Landmarks:
    """One block's points. Isolated ones are preferred, since they stand for the rare modes."""

    def __init__(self, points: np.ndarray) -> None:
        self._points = points
        self._kernels: dict[tuple[int, int, int], Kernels] = {}

    @cached_property
    def scouts(self) -> np.ndarray:
        chances = _survey(self._points)[1]
        return self._points[:, chances.searchsorted((np.arange(N_SCOUTS) + 0.5) / N_SCOUTS)]

    def kernels(self, start: int, stop: int, group_size: int) -> Kernels:
        """For jumps of these coordinates, in groups of this size."""
        if (key := (start, stop, group_size)) not in self._kernels:
            centres = self._points[start:stop].reshape(group_size, -1, _LANDMARKS)
            widths, chances = zip(*map(_survey, centres.swapaxes(0, 1)), strict=True)
            self._kernels[key] = Kernels(
                centres.copy(), np.stack(widths, axis=1), np.stack(chances)
            )
        return self._kernels[key]


def _survey(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point's width, from a varying number of neighbours, and its cumulative chance."""
    scaled = (points / (robust_spread(points)[1] + 1e-100)).T.clip(-1e100, 1e100)
    distances, neighbours = KDTree(scaled).query(scaled, _NEIGHBOURS)
    is_used = np.arange(_NEIGHBOURS) <= 3 + np.arange(_LANDMARKS)[:, None] % (_NEIGHBOURS - 3)
    widths = 2 * np.abs(points[:, neighbours] - points[..., None]).mean(axis=-1, where=is_used)
    isolation = distances[:, -1] + 1e-100
    chances = np.cumsum(isolation + isolation.mean())
    return widths, chances / chances[-1]


@lru_cache(maxsize=32)
def landmarks(density: Density) -> list[Landmarks]:
    """The landmarks of each block."""
    rng = np.random.default_rng(0)
    n = int(np.clip(_SURVEY_NUMBERS // max(density.prior.layout.size, 1), 2 * _LANDMARKS, 20_000))
    survey = density.prior.draw_free(rng, n)
    points = survey[:_LANDMARKS].copy()
    # Some coordinates are redrawn from the cube root of their density, which is far flatter.
    is_redrawn = rng.random(points.shape) < 0.5 / np.sqrt(max(density.local.size, 1))
    for coordinate, ordered in enumerate(np.sort(survey.T)):
        gaps = np.diff(ordered)
        ends = np.cumsum(np.minimum(gaps[1:], gaps[:-1]) ** (2 / 3))
        chosen = is_redrawn[:, coordinate]
        points[chosen, coordinate] = ordered[
            1 + ends.searchsorted(rng.random(chosen.sum()) * ends[-1])
        ]
    return [Landmarks(block) for block in density.to_blocks(points)]
