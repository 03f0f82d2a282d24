"""A block's posterior on a grid, whose cells are split wherever they might misstate its mass.

A grid is an array with a column for each node. Its rows are the block's coordinates, and then
``PLACE``, ``PRIOR``, ``LIKELIHOOD`` and ``MASS``. It has one *sheet* of nodes for each value of the
discrete coordinates, in order of the continuous one, of which ``PLACE`` is a copy. Two neighbours
bound a cell if the place rises between them, so the next sheet or a repeated node makes none.
Within a cell the log density is taken to be linear.
"""

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import InferenceError
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.landmarks import robust_spread
from bayesbandit.schema.rows import Rows

PLACE, PRIOR, LIKELIHOOD, MASS = range(-4, 0)
"""``PRIOR`` and ``LIKELIHOOD`` are logs. ``MASS`` is the share that lies before a node."""

MOST_DOUBT = 0.005
"""A Gaussian meets this with cells a quarter of a deviation wide. Its CDF is then right to 1e-4."""

HORIZON = 1e50
"""A prior that has mass beyond this is improper, or as good as improper."""

_AIM = MOST_DOUBT / 16  # A grid that is refined this far lasts until the rows are many times more.
_PARTS = np.arange(1, 4) / 4  # Quarters take half as many passes over the rows as halves.
_MOST_NODES = 100_000  # Only a density that is rough everywhere needs more.
_WALL = 50.0  # What a wall counts as a bend, so that its cell has under 1e-4 of the mass.
# A cluster of heavy-tailed rewards in a wide cell makes a spike that rises above its nodes by the
# log of their ratio of widths, times the bend that it shows. No one round adds over so many nats.
_SPIKE, _NATS_A_ROUND = 10.0, 100.0
_NEGLIGIBLE = -60.0  # In nats below the peak. A Cauchy's tail has 1e-13 of its mass beyond.
_ROUNDING = 1e-12  # The relative error of a sum of many log densities.
# Distances from the prior's centre in its own spreads: a third apart at first, and ever faster.
_SURVEY = np.sinh(4 * np.sinh(np.linspace(-3.4, 3.4, 84 * 200 + 1)))
_LADDER = np.concatenate([[-1e100], _SURVEY[::200], [1e100]])
_ZOOMS, _ZOOM = 16, np.linspace(0, 1, 33)  # Each is 16 times closer, so they exhaust a float.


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
    grid = np.hstack(parts)
    grid[PRIOR] = prior.log_density(grid[:PLACE])
    return grid


def refined(grid: np.ndarray, prior: Target, rows: Rows) -> np.ndarray:
    """With cells split until none is in doubt. ``LIKELIHOOD`` must be that of the rows."""
    target, rounds = Target(prior.density, prior.block, rows), rows.weight.sum()
    grid = grid.copy()
    if np.isinf(grid[LIKELIHOOD]).any():
        grid = _with_footholds(grid, prior, target)
    while grid.shape[1] < _MOST_NODES:
        weigh(grid, rounds, doubts := np.empty(grid.shape[1] - 1))
        cells = np.flatnonzero(doubts > _AIM)
        if not len(cells):
            return grid
        left, right = grid[PLACE, cells, None], grid[PLACE, cells + 1, None]
        places, cells = (left + (right - left) * _PARTS).ravel(), cells.repeat(len(_PARTS))
        new = _measured(_nodes(prior.density, grid[:PLACE, cells], places), prior, target)
        grid = np.ascontiguousarray(np.insert(grid, cells + 1, new, axis=1))
    raise InferenceError("The posterior is too rough for quadrature. Use inference='mcmc'.")


def log_likelihood(nodes: np.ndarray, target: Target) -> np.ndarray:
    values = target.log_likelihood(nodes[:PLACE])
    return np.where(values < np.inf, values, -np.inf)


def _nodes(density: Density, sheets: np.ndarray, places: np.ndarray) -> np.ndarray:
    nodes = np.zeros((density.block_size - PLACE, len(places)))
    nodes[:PLACE], nodes[PLACE] = np.where(density.is_discrete[:, None], sheets, places), places
    return nodes


def _measured(nodes: np.ndarray, prior: Target, target: Target) -> np.ndarray:
    nodes[PRIOR], nodes[LIKELIHOOD] = (
        prior.log_density(nodes[:PLACE]),
        log_likelihood(nodes, target),
    )
    return nodes


@np.errstate(invalid="ignore")
def _about_peaks(heights: np.ndarray) -> np.ndarray:
    """The positions of the local maxima and the edges of the support, and of their neighbours."""
    middle, sides = heights[1:-1], np.array([heights[:-2], heights[2:]])
    stands_out = middle - sides.min(axis=0) > _ROUNDING * (1 + np.abs(middle))
    is_extreme = (middle >= sides.max(axis=0)) | np.isinf(sides).any(axis=0)
    return (np.flatnonzero(stands_out & is_extreme)[:, None] + np.arange(3)).ravel()


def _with_footholds(grid: np.ndarray, prior: Target, target: Target) -> np.ndarray:
    """Where rows rule out all of a sheet's nodes, look between those that they come nearest to."""
    sheets = np.split(grid, np.flatnonzero(np.diff(grid[PLACE]) < 0) + 1, axis=1)
    for position, sheet in enumerate(sheets):
        nodes = sheet
        if prior.density.is_discrete.all() or np.isfinite(sheet[PRIOR] + sheet[LIKELIHOOD]).any():
            continue
        for _ in range(_ZOOMS):
            nearest = target.violation(nodes[:PLACE]).argmin()
            left, right = nodes[PLACE].take([nearest - 1, nearest + 1], mode="clip")
            nodes = _nodes(prior.density, sheet[:PLACE, :1], left + (right - left) * _ZOOM)
            if np.isfinite(_measured(nodes, prior, target)[PRIOR] + nodes[LIKELIHOOD]).any():
                both = np.hstack([sheet, nodes])
                sheets[position] = both[:, np.unique(both[PLACE], return_index=True)[1]]
                break
    return np.ascontiguousarray(np.hstack(sheets))


@kernel(error_model="numpy")
def weigh(grid: np.ndarray, rounds: float, doubts: np.ndarray) -> float:
    """Fill in ``MASS`` and each cell's doubt, and return the log of the whole mass.

    A cell's *bend* is the log density's curvature times the square of its width. Its doubt is
    its bend times the largest share of the mass that it might hold.
    """
    places, mass, n_cells = grid[PLACE], grid[MASS], len(doubts)
    heights = grid[PRIOR] + grid[LIKELIHOOD]
    # Cell i has slope i + 1, and its ends have curvatures i and i + 1.
    slopes, curvatures = np.full(n_cells + 2, np.nan), np.zeros(n_cells + 1)
    for i in range(n_cells):
        width = places[i + 1] - places[i]
        slopes[i + 1] = (heights[i + 1] - heights[i]) / width if width > 0 else np.nan
    for i in range(1, n_cells):
        curvature = 2 * (slopes[i] - slopes[i + 1]) / (places[i + 1] - places[i - 1])
        curvatures[i] = curvature if abs(curvature) < np.inf else 0.0
    top, total = heights.max(), 0.0
    for i in range(n_cells):
        mass[i], doubts[i] = total, 0.0
        width, high = places[i + 1] - places[i], max(heights[i], heights[i + 1])
        if not (width > 0 and high > -np.inf):
            continue
        before, slope, after = slopes[i], slopes[i + 1], slopes[i + 2]
        fall = abs(heights[i + 1] - heights[i])
        if fall == np.inf:
            bend, approach = _WALL, before if slope < 0 else -after
            rise = approach * width if 0 < approach < np.inf else 0.0
        else:
            bend = max(abs(curvatures[i]), abs(curvatures[i + 1])) * width**2
            rise = _SPIKE * max(max(curvatures[i], curvatures[i + 1]) * width**2 - 1, 0.0)
            if not (before >= 0 >= slope or slope >= 0 >= after):
                rise = min(rise, _NATS_A_ROUND * (1 + rounds))
        if high - top + rise < _NEGLIGIBLE:
            continue
        most = width * np.exp(high - top)
        arch = min(max((curvatures[i] + curvatures[i + 1]) / 2 * width**2, -1.0), 1.0)
        total += most * (1 + arch / 12) * (-np.expm1(-fall) / fall if fall else 1.0)
        if width > _ROUNDING * abs(places[i]) and (fall == np.inf or bend > _ROUNDING * abs(high)):
            doubts[i] = min(bend, _WALL) * (width * np.exp(high - top + rise) if rise else most)
    mass[-1] = total
    mass /= total
    doubts /= total
    return top + np.log(total)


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
    grids: np.ndarray, chosen: np.ndarray, rounds: np.ndarray, is_in_doubt: np.ndarray
) -> None:
    doubts = np.empty(grids.shape[2] - 1)
    for index in chosen:
        is_empty = not weigh(grids[index], rounds[index], doubts) > -np.inf
        is_in_doubt[index] |= is_empty or (doubts > MOST_DOUBT).any()


@kernel(error_model="numpy")
def quantiles(grids: np.ndarray, levels: np.ndarray, points: np.ndarray) -> None:
    """From levels shaped (replication, block, n), to (block, coordinate, replication, n)."""
    for replication, block, draw in np.ndindex(levels.shape):
        grid, level = grids[replication * len(points) + block], levels[replication, block, draw]
        i = np.searchsorted(grid[MASS], level, side="right") - 1
        share = (level - grid[MASS, i]) / (grid[MASS, i + 1] - grid[MASS, i])
        gain = grid[PRIOR, i + 1] + grid[LIKELIHOOD, i + 1] - grid[PRIOR, i] - grid[LIKELIHOOD, i]
        if gain:
            # Measured from the higher end, so that nothing overflows.
            share = np.log1p(share * np.expm1(-abs(gain))) / -abs(gain)
        start, end = (i + 1, i) if gain > 0 else (i, i + 1)
        for row in range(points.shape[1]):
            step = grid[row, end] - grid[row, start]
            points[block, row, replication, draw] = grid[row, start] + share * step
