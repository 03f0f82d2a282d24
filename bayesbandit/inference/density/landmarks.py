"""Fixed points that cover a prior with its rare modes and tails, to find a lost mode from."""

from functools import lru_cache

import numpy as np

from bayesbandit.inference.density.blocks import Density

_LANDMARKS = 64  # Enough to put a few in a mode that has a thousandth of the mass.
_FLATTENING = 0.1  # At this power of the density, that mode has a third of the mass.
_SURVEY_DRAWS, _MOST_NUMBERS = 20_000, 2_000_000  # The second bounds the size of any array here.
HUGE = 1e50  # Numbers are clipped here so that their squares can be summed.


def robust_spread(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median and about one standard deviation along the last axis, whatever the tails."""
    ordered, n = np.sort(points, axis=-1), points.shape[-1]
    median, spread = ordered[..., n // 2], (ordered[..., -1 - n // 6] - ordered[..., n // 6]) / 2
    if not spread.all():
        spread = np.where(spread > 0, spread, (ordered[..., -1] - ordered[..., 0]) / 4)
    return median[..., None], np.maximum(spread, resolution(median))[..., None]


def resolution(points: np.ndarray) -> np.ndarray:
    """A distance from each point that is safely more than rounding error."""
    return 1e-13 * np.abs(points) + HUGE**-2


@lru_cache(maxsize=32)
def landmarks(density: Density) -> np.ndarray:
    """Shaped (block, coordinate, landmark)."""
    rng, half = np.random.default_rng(0), _LANDMARKS // 2
    n = np.clip(_MOST_NUMBERS // max(density.prior.layout.size, 1), _LANDMARKS, _SURVEY_DRAWS)
    survey = density.draw_reference(int(n), rng).clip(-HUGE, HUGE)
    chosen = np.empty((*survey.shape[:2], _LANDMARKS))
    # Half are quantiles of each coordinate's flattened density.
    for index in np.ndindex(survey.shape[:2]):
        gaps = np.diff(ordered := np.sort(survey[index]))
        ends = np.cumsum(np.minimum(gaps[1:], gaps[:-1]) ** (1 - _FLATTENING))
        levels = (rng.permutation(half) + 0.5) / half
        chosen[index][:half] = ordered[1 + ends.searchsorted(levels * ends[-1])]
    # The others are whole draws, each the furthest from those before it.
    median, spread = robust_spread(survey)
    tamed, distances = np.arcsinh((survey - median) / spread), np.full((len(survey), n), np.inf)
    for landmark in range(half, _LANDMARKS):
        furthest = np.arange(len(survey)), slice(None), distances.argmax(axis=1)
        chosen[..., landmark] = survey[furthest]
        distances = np.minimum(distances, np.square(tamed - tamed[furthest][..., None]).sum(axis=1))
    return chosen
