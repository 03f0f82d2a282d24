"""A block's posterior on a grid, whose cells are split wherever they might misstate its mass.

A grid is an array with a column for each node. Its rows are the block's coordinates, and then
``PLACE``, ``PRIOR``, ``LIKELIHOOD`` and ``MASS``. It has one *sheet* of nodes for each value of the
discrete coordinates, in order of the continuous one, of which ``PLACE`` is a copy. Two neighbours
bound a cell if the place rises between them, so the next sheet or a repeated node makes none.
Within a cell the log density is taken to be linear.
"""

import numpy as np
from numba.extending import register_jitable

from bayesbandit.compiling import exp, kernel
from bayesbandit.errors import InferenceError
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.modes import robust_spread
from bayesbandit.numerics import HALF_DIGITS, HUGE, ROUNDING

PLACE, PRIOR, LIKELIHOOD, MASS = range(-4, 0)
"""``PRIOR`` and ``LIKELIHOOD`` are logs. ``MASS`` is the share that lies before a node."""

MOST_DOUBT = 0.03
"""A Gaussian meets this with cells 0.4 deviations wide. Its CDF is then right to 0.001."""

# Cells that are four times narrower than they need be last until the rows are many times more.
_AIM = MOST_DOUBT / 4**3
_ENOUGH = MOST_DOUBT / 4  # Another pass over the rows is not worth making for less.
_MOST_PARTS = 8  # A cell in great doubt says little about where in it the nodes are needed.
_MOST_NODES = 100_000  # Only a density that is rough everywhere needs more.
_WALL = 300.0  # What a wall counts as a bend, so that its cell has under 1e-4 of the mass.
# A cluster of heavy-tailed rewards in a wide cell makes a spike that rises above its nodes by the
# log of their ratio of widths, times the bend that it shows. No one round adds over so many nats.
_SPIKE, _NATS_A_ROUND = 8.0, 100.0
_MARGIN = 2.0  # Refining is so many times as cautious as checking, or each round would call for it.
_WIDEST = 1 / ROUNDING  # A heavy tail is hollow for ever, so wider cells must bulge to be split.
_NEGLIGIBLE = -60.0  # In nats below the peak. A Cauchy's tail has 1e-13 of its mass beyond.
# Distances from the prior's centre in its own spreads, out to 1e26. The nodes of an outline are a
# third apart at first, and the survey for the prior's peaks is 200 times finer.
_RUNGS, _FINER = 84, 200
_SURVEY = np.sinh(4 * np.sinh(3.4 * np.linspace(-1, 1, _RUNGS * _FINER + 1)))
_LADDER = np.concatenate([[-(HUGE**2)], _SURVEY[::_FINER], [HUGE**2]])
_ZOOM = 16  # A search looks so many times closer, so many times over, which exhausts a float.


def outline(density: Density, block: int, sheets: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Nodes that span any posterior, and stand on each of the prior's peaks, however rare.

    ``sheets`` are the columns of discrete values, and ``draws`` are of the block's prior.
    """
    prior, is_continuous = Target(density, block), ~density.is_discrete
    parts = []
    for sheet in sheets.T:
        places = np.array([0.0, 1.0])
        if is_continuous.any():
            centre, spread = robust_spread(own := draws[is_continuous][0])
            survey = np.union1d(own, centre + spread * _SURVEY)
            heights = prior.log_density(_nodes(density, sheet[:, None], survey)[:PLACE])
            places = np.union1d(centre + spread * _LADDER, survey[_about_peaks(heights)])
        parts.append(_nodes(density, sheet[:, None], places))
    return measured(np.hstack(parts), prior)


def refined(grid: np.ndarray, target: Target) -> np.ndarray:
    """With cells split until none is in doubt. ``LIKELIHOOD`` must be the target's."""
    wariness = _MARGIN * caution(target.density)
    rounds = wariness * (1 + sum(rows.weight.sum() for rows in target.tables))
    grid = _with_footholds(grid, target) if np.isinf(grid[LIKELIHOOD]).any() else grid.copy()
    while grid.shape[1] < _MOST_NODES:
        weigh(grid, rounds, wariness, doubts := np.empty(grid.shape[1] - 1))
        if not (doubts > _ENOUGH).any():
            return grid
        # Doubt falls as the cube of the width.
        parts = np.ceil(np.cbrt(np.fmax(doubts, _AIM)) / np.cbrt(_AIM)).clip(max=_MOST_PARTS)
        grid = _split(grid, parts.astype(int), target)
    raise InferenceError("The posterior is too rough for quadrature. Use inference='mcmc'.")


def caution(density: Density) -> float:
    """How many times its bend a peak within a cell might rise. A parabola rises by an eighth."""
    return _SPIKE if density.can_ignore_outliers else 1.0


def measured(nodes: np.ndarray, target: Target) -> np.ndarray:
    """With ``PRIOR`` and ``LIKELIHOOD`` filled in."""
    likelihood = target.log_likelihood(nodes[:PLACE])
    nodes[LIKELIHOOD] = np.where(likelihood < np.inf, likelihood, -np.inf)
    nodes[PRIOR] = Target(target.density, target.block).log_density(nodes[:PLACE])
    return nodes


def _nodes(density: Density, sheets: np.ndarray, places: np.ndarray) -> np.ndarray:
    nodes = np.zeros((density.block_size - PLACE, len(places)))
    nodes[:PLACE], nodes[PLACE] = np.where(density.is_discrete[:, None], sheets, places), places
    return nodes


def _split(grid: np.ndarray, parts: np.ndarray, target: Target) -> np.ndarray:
    """With each cell divided into so many equal parts."""
    finer, old = grid.repeat(np.append(parts, 1), axis=1), np.append(0, parts.cumsum())
    new = np.delete(np.arange(finer.shape[1]), old)
    nodes = _nodes(target.density, finer[:PLACE, new], np.interp(new, old, grid[PLACE]))
    finer[:, new] = measured(nodes, target)
    return finer


@np.errstate(invalid="ignore")
def _about_peaks(heights: np.ndarray) -> np.ndarray:
    """The positions of the local maxima and the edges of the support, and of their neighbours."""
    middle, sides = heights[1:-1], np.array([heights[:-2], heights[2:]])
    stands_out = middle - sides.min(axis=0) > ROUNDING * (1 + np.abs(middle))
    is_extreme = (middle >= sides.max(axis=0)) | np.isinf(sides).any(axis=0)
    return (np.flatnonzero(stands_out & is_extreme)[:, None] + np.arange(3)).ravel()


def _is_alive(nodes: np.ndarray) -> bool:
    return bool(np.isfinite(nodes[PRIOR] + nodes[LIKELIHOOD]).any())


def _with_footholds(grid: np.ndarray, target: Target) -> np.ndarray:
    """Where rows rule out all of a sheet's nodes, look between those that they come nearest to."""
    sheets = np.split(grid, np.flatnonzero(np.diff(grid[PLACE]) < 0) + 1, axis=1)
    for position, sheet in enumerate(sheets):
        nodes = sheet
        if target.density.is_discrete.all() or _is_alive(sheet):
            continue
        for _ in range(_ZOOM):
            nearest = target.violation(nodes[:PLACE]).argmin()
            left, right = nodes[PLACE].take([nearest - 1, nearest + 1], mode="clip")
            nodes = _nodes(
                target.density, sheet[:PLACE, :1], np.linspace(left, right, 2 * _ZOOM + 1)
            )
            if _is_alive(measured(nodes, target)):
                both = np.hstack([sheet, nodes])
                sheets[position] = both[:, np.unique(both[PLACE], return_index=True)[1]]
                break
    return np.ascontiguousarray(np.hstack(sheets))


@kernel(error_model="numpy", fastmath={"contract"})
def weigh(grid: np.ndarray, rounds: float, caution: float, doubts: np.ndarray) -> float:
    """Fill in ``MASS`` and each cell's doubt, and return the log of the whole mass.

    A cell's doubt is its bend times the largest share of the mass that it might hold.
    """
    mass, size = grid[MASS], grid.shape[1]
    while grid[PLACE, size - 1] == grid[PLACE, size - 2]:
        size -= 1
    places, heights = grid[PLACE, :size], grid[PRIOR, :size] + grid[LIKELIHOOD, :size]
    # To spare memory, these turn into each cell's doubt, its mass and its highest possible point.
    bends, arches, rises = _shapes(places, heights, rounds, caution)
    top, first, last, total = -np.inf, size, 0, 0.0
    for i in range(size):
        top = max(top, heights[i])
    for i in range(size - 1):
        rises[i] += max(heights[i], heights[i + 1]) - top
        counts = rises[i] > _NEGLIGIBLE
        first, last = min(first, i if counts else size), max(last, i + 1 if counts else 0)
    mass[:], doubts[:] = 0.0, 0.0
    # Most cells lie beyond all that count. Unsigned positions let the others run on whole vectors.
    for i in range(np.uint64(first), np.uint64(last)):
        j = i + np.uint64(1)
        width, gain = places[j] - places[i], heights[j] - heights[i]
        left, right = exp(heights[i] - top), exp(heights[j] - top)
        mean = (right - left) / gain if abs(gain) > HALF_DIGITS else (left + right) / 2
        counts = (rises[i] > _NEGLIGIBLE) & (width > 0)
        arches[i] = width * mean * arches[i] if counts else 0.0
        bends[i] = width * exp(rises[i]) * bends[i] if counts else 0.0
    for i in range(first, last):
        mass[i], total = total, total + arches[i]
    for i in range(first, last):
        mass[i], doubts[i] = mass[i] / total, bends[i] / total
    mass[last:] = 1.0 if total else np.nan
    return top + np.log(total)


@register_jitable(error_model="numpy")
def _shapes(
    places: np.ndarray, heights: np.ndarray, rounds: float, caution: float
) -> tuple[np.ndarray, ...]:
    """Three numbers for each cell, from loops without branches, which run on whole vectors.

    Its *bend* is the log density's curvature times the square of its width, or zero if rounding
    hides that. Its *arch* is the factor by which the curvature adds to its mass. Its *rise* is
    how far a hidden peak might stand above its nodes.
    """
    n_cells, most_rise = len(places) - 1, _NATS_A_ROUND * (1 + rounds)
    # Cell i has slope i + 1, and its ends have curvatures i and i + 1.
    slopes, curvatures = np.full(n_cells + 2, np.nan), np.zeros(n_cells + 1)
    for i in range(n_cells):
        width = places[i + 1] - places[i]
        slopes[i + 1] = (heights[i + 1] - heights[i]) / width if width > 0 else np.nan
    for i in range(n_cells - 1):
        curvature = 2 * (slopes[i + 1] - slopes[i + 2]) / (places[i + 2] - places[i])
        curvatures[i + 1] = curvature if abs(curvature) < np.inf else 0.0
    bends, arches, rises = np.empty(n_cells), np.empty(n_cells), np.empty(n_cells)
    for i in range(n_cells):
        before, slope, after = slopes[i], slopes[i + 1], slopes[i + 2]
        width, is_wall = places[i + 1] - places[i], abs(slope) == np.inf
        left, right = curvatures[i] * width * width, curvatures[i + 1] * width * width
        bend = _WALL if is_wall else min(max(abs(left), abs(right)), _WALL)
        is_clear = is_wall | (max(abs(left), abs(right)) > ROUNDING * abs(heights[i]))
        bends[i] = bend if is_clear & (width > ROUNDING * abs(places[i])) else 0.0
        arches[i] = 1 + min(max((left + right) / 2, -1.0), 1.0) / 12
        # The flank of one spike is hollow, and may mask the next.
        hint = max(abs(left), abs(right)) if width < _WIDEST else max(left, right)
        spike = caution * max(hint - 1, 0.0)
        is_at_peak = ((before >= 0) & (slope <= 0)) | ((slope >= 0) & (after <= 0))
        approach = (before if slope < 0 else -after) * width
        rise = approach if is_wall else spike if is_at_peak else min(spike, most_rise)
        rises[i] = rise if (rise > 0) & (bends[i] > 0) else 0.0
    return bends, arches, rises


@kernel(error_model="numpy")
def add_rows(grids: np.ndarray, owners: np.ndarray, gains: np.ndarray, is_cut: np.ndarray) -> None:
    """Add each row of log likelihoods to its grid, and note the grids that lose a node by it."""
    for row, owner in enumerate(owners):
        likelihood, n_lost = grids[owner, LIKELIHOOD], 0
        for i in range(len(likelihood)):
            after = likelihood[i] + gains[row, i]
            n_lost += (not after > -np.inf) & (likelihood[i] > -np.inf)
            likelihood[i] = after if after < np.inf else -np.inf
        is_cut[owner] |= n_lost > 0


@kernel(error_model="numpy")
def weigh_all(
    grids: np.ndarray,
    chosen: np.ndarray,
    rounds: np.ndarray,
    caution: float,
    is_in_doubt: np.ndarray,
) -> None:
    """Weigh the chosen grids, and note those that must be refined."""
    doubts = np.empty(grids.shape[2] - 1)
    for index in chosen:
        is_empty = not weigh(grids[index], rounds[index], caution, doubts) > -np.inf
        is_in_doubt[index] |= is_empty or (doubts > MOST_DOUBT).any()


@kernel(error_model="numpy")
def quantiles(grids: np.ndarray, levels: np.ndarray, points: np.ndarray) -> None:
    """From levels shaped (replication, block, n), to (block, coordinate, replication, n)."""
    cells = _cells(grids, levels.reshape(len(grids), -1))
    for replication, block in np.ndindex(levels.shape[:2]):
        index = replication * len(points) + block
        grid = grids[index]
        for draw, level in enumerate(levels[replication, block]):
            i, j = np.uint64(cells[index, draw]), cells[index, draw] + np.uint64(1)
            share = (level - grid[MASS, i]) / (grid[MASS, j] - grid[MASS, i])
            gain = grid[PRIOR, j] + grid[LIKELIHOOD, j] - grid[PRIOR, i] - grid[LIKELIHOOD, i]
            if abs(gain) > HALF_DIGITS:
                # Measured from the higher end, so that nothing overflows.
                share = np.log(1 + share * (np.exp(-abs(gain)) - 1)) / -abs(gain)
            start, end = (j, i) if gain > 0 else (i, j)
            for row in range(points.shape[1]):
                step = grid[row, end] - grid[row, start]
                points[block, row, replication, draw] = grid[row, start] + share * step


@register_jitable
def _cells(grids: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Where each level falls. The bisections go in step, so that they wait for memory together."""
    cells, span = np.zeros(levels.shape, np.uint32), grids.shape[2]
    while span > 1:
        half = span // 2
        span -= half
        for index in range(len(grids)):
            for draw in range(levels.shape[1]):
                middle = cells[index, draw] + np.uint32(half)
                cells[index, draw] += half * (grids[index, MASS, middle] <= levels[index, draw])
    return cells
