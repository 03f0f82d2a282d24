"""The Gaussian at a posterior's mode: as a proposal for importance sampling, or as it stands."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bayesbandit.errors import InferenceError, ModelError
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.modes import robust_spread
from bayesbandit.inference.density.verification import density_of
from bayesbandit.inference.engine import MOST_ITERATIONS, SEPARATE, Engine
from bayesbandit.inference.reuse import LEAST_SHARE, normalised
from bayesbandit.inference.state import Past
from bayesbandit.inference.watch import N_DRAWS, survey
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import Stream
from bayesbandit.schema.rows import Rows

MOST_COORDINATES = 500  # A step of Newton's method takes a gradient for each.
_NUDGE = 1e-3  # For finite differences, in standard deviations.
_NEAR = 0.01  # A step that would gain fewer nats than this is the last.
_STRIDES = 0.5 ** np.arange(16)  # The shares of a step that are tried.
# With fewer rounds than this for each coordinate, a posterior is seldom near enough to a Gaussian.
_LEAST_ROUNDS = 10
# Below a Pareto k of 0.5, the weights have a finite variance (Vehtari et al. 2024, "Pareto smoothed
# importance sampling").
_LARGEST_K = 0.5


class Gaussian(NamedTuple):
    """The law of ``mode + root @ z``, for a standard normal z."""

    mode: np.ndarray
    root: np.ndarray

    @classmethod
    def around(cls, draws: np.ndarray) -> "Gaussian":
        """A start for Newton's method, from draws shaped (coordinate, draw)."""
        median, spread = robust_spread(draws)
        return cls(median[:, 0], np.diagflat(spread))

    def weighted(
        self, target: Target, n: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draws of a Student-t of this shape, their log densities, and their log weights."""
        nu, size = self._nu, len(self.mode)
        standard = rng.standard_normal((size, n)) * np.sqrt(nu / rng.chisquare(nu, n))
        log_density = target.log_density(points := self.mode[:, None] + self.root @ standard)
        return points, log_density, log_density - self.log_proposal(points)

    def log_proposal(self, points: np.ndarray) -> np.ndarray:
        nu, size = self._nu, len(self.mode)
        radius = np.square(np.linalg.solve(self.root, points - self.mode[:, None])).sum(axis=0)
        peak = special.gammaln([(nu + size) / 2, nu / 2]) @ [1, -1] - size / 2 * np.log(nu * np.pi)
        return peak - np.linalg.slogdet(self.root)[1] - (nu + size) / 2 * np.log1p(radius / nu)

    @property
    def _nu(self) -> int:
        """The tails must lighten with the dimension, or few draws would have weight."""
        return 4 + 2 * len(self.mode)


@np.errstate(all="ignore")
def at_mode(target: Target, start: Gaussian) -> Gaussian | None:
    """By Newton's method, in the coordinates that the last curvature whitens. None if it fails."""
    (point, root), size = start, len(start.mode)
    for _ in range(MOST_ITERATIONS):
        nudged = point[:, None] + np.column_stack([np.zeros(size), _NUDGE * root])
        slopes = root.T @ target.gradient(nudged)
        hessian = (slopes[:, :1] - slopes[:, 1:]) / _NUDGE
        if not np.isfinite(hessian).all():
            return None
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        whitening = axes / np.sqrt(np.abs(curvatures).clip(_NUDGE**2))
        root, step = root @ whitening, whitening.T @ slopes[:, 0]
        # Finite differences are right only once they are small beside the width that they find.
        if step @ step < 2 * _NEAR and _NUDGE < curvatures.min() <= curvatures.max() < 1 / _NUDGE:
            return Gaussian(point + root @ step, root)
        tried = point[:, None] + (root @ step)[:, None] * _STRIDES
        point = tried[:, target.log_density(tried).argmax()]
    return None


def proposal_for(
    density: Density, block: int, rows: Rows, draws: np.ndarray, rng: np.random.Generator
) -> Gaussian | None:
    """At the mode that some draws lead to, if the rows are many and scouts find no rival."""
    is_small = density.block_size <= min(rows.weight.sum() / _LEAST_ROUNDS, MOST_COORDINATES)
    if not (is_small and density.is_smooth):
        return None
    found = survey(density, block, rows, draws[:, :: -(-draws.shape[1] // N_DRAWS)], rng)
    start = Gaussian.around(draws)._replace(mode=found.peak)
    return None if found.peaks is not None else at_mode(Target(density, block, rows), start)


@np.errstate(all="ignore")
def is_vouched_for(log_weights: np.ndarray) -> bool:
    if normalised(log_weights)[2] < LEAST_SHARE:
        return False
    from arviz_stats.base import array_stats  # It takes half a second to import.

    k = array_stats.pareto_khat(log_weights[None], r_eff=1, tail="right", log_weights=True)
    return bool(k < _LARGEST_K)


class Approximation(NamedTuple):
    """A ``Gaussian`` for each block, with leading axes of replications and blocks."""

    modes: np.ndarray
    roots: np.ndarray
    past: Past


class LaplaceEngine(Engine[Approximation]):
    """The plain approximation, in PyMC's unconstrained coordinates, for studies of its cost.

    Each update climbs from the last mode, on all the rows of the blocks that it bears on.
    """

    inference, is_automatic, widest = "laplace", False, SEPARATE

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._density = density_of(problem)

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        density = density_of(problem)
        if density.gradient is None or density.is_discrete.any():
            return "it has a discrete parameter, or no gradient"
        is_large = density.block_size > MOST_COORDINATES
        return f"it has over {MOST_COORDINATES} coupled parameters" if is_large else None

    def init(self, replications: int, stream: Stream) -> Approximation:
        modes, roots = [], []
        for block, draws in enumerate(self._density.pilot):
            if (found := at_mode(Target(self._density, block), Gaussian.around(draws))) is None:
                raise ModelError("The prior has no smooth peak, which Laplace's method needs.")
            modes.append(found.mode)
            roots.append(found.root)
        past = Past((self.problem.no_rows,) * replications)
        return Approximation(
            np.array([modes] * replications), np.array([roots] * replications), past
        )

    def observe(
        self, state: Approximation, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> Approximation:
        density, past = self._density, state.past.faded(discount).extended(rows).joined()
        modes, roots = state.modes.copy(), state.roots.copy()
        is_stale = np.full(modes.shape[:2], discount < 1)
        is_stale[np.arange(len(rows))[:, None], rows.arm * density.arms_are_independent] = True
        for place in map(tuple, np.argwhere(is_stale).tolist()):
            own = past.of(place[0], density.arm_of(place[1]))
            found = at_mode(Target(density, place[1], own), Gaussian(modes[place], roots[place]))
            if found is None:
                raise InferenceError("The posterior has no smooth peak. Use inference='auto'.")
            modes[place], roots[place] = found
        return Approximation(modes, roots, past)

    def amend(
        self, state: Approximation, old: Rows, new: Rows, stream: Stream, discount: float
    ) -> Approximation:
        rows = Rows.concatenate([old.with_weight(-discount * old.weight), new], axis=1)
        return self.observe(state, rows, stream, discount, False)

    def draw(
        self, state: Approximation, n: int, stream: Stream, donate: bool
    ) -> tuple[Approximation, np.ndarray]:
        points = state.roots @ stream.rng.standard_normal((*state.modes.shape, n))
        by_block = (state.modes[..., None] + points).transpose(1, 2, 0, 3)
        parameters = self._density.parameters(by_block.reshape(*by_block.shape[:2], -1))
        return state, parameters.reshape(len(points), n, -1)

    def log_evidence(self, state: Approximation, rows: Rows) -> float:
        """Laplace's own estimate."""
        if not self.problem.prior.is_normalised:
            return np.nan
        density, roots = self._density, np.sqrt(2 * np.pi) * state.roots[0]
        total = np.linalg.slogdet(roots)[1].sum()
        for block, mode in enumerate(state.modes[0]):
            own = state.past.of(0, density.arm_of(block))
            total += Target(density, block, own).log_density(mode[:, None])[0]
        return float(total)
