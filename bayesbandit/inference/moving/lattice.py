"""The forward algorithm, for blocks of one moving parameter, on evenly spaced nodes.

All blocks share the nodes, so a step is one matrix product. Whenever the nodes prove too few, they
are doubled and the rows are gone over again. Where that would take too many, particles take over.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import depends_on
from bayesbandit.graph.program import BatchShape, compile_batched
from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.density.modes import robust_spread
from bayesbandit.inference.density.steps import step_densities
from bayesbandit.inference.density.verification import density_of, stacked_likelihood
from bayesbandit.inference.engine import STACKED, Engine, Refit, engine_of
from bayesbandit.inference.moving.course import Course, flattened
from bayesbandit.inference.moving.filtering import Filtered, ParticleFilterEngine
from bayesbandit.model.distributions.families import has_atoms
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import HALF_DIGITS, TINY, pieces
from bayesbandit.randomness import Stream
from bayesbandit.schema.rows import Rows, Timeline

_FIRST_SIZE, _FIRST_REACH = 96, 6.0  # So many nodes span so many of the prior's spreads each way.
# In the matrices of a step, or in the masses. More cost more than particles.
_MOST_NUMBERS = 6_000_000
_MOST_SHARE = 0.16  # Of one node, which a Gaussian meets with nodes 0.4 deviations apart.
_RIM, _MOST_AT_RIM = 32, 1e-5  # The outer nodes, one in so many, may hold this share.
_MOST_LOST = 1e-3  # In a step that is too narrow for the nodes. Its variance is then right to 2%.
_FLOOR = TINY**0.5  # Products of two such masses are not denormal, which would be very slow.


class Nodes(NamedTuple):
    """In PyMC's unconstrained coordinate."""

    first: float
    spacing: float
    size: int

    @property
    def places(self) -> np.ndarray:
        return self.first + self.spacing * np.arange(self.size)


class Masses(NamedTuple):
    """``mass`` is shaped (replication, block, node). The evidence is summed over replications."""

    nodes: Nodes
    mass: np.ndarray
    log_evidence: float
    course: Course


class _TooFewNodesError(Exception):
    """Its argument is more of them."""


def _or_particles(method: Callable[..., Any]) -> Callable[..., Any]:
    """A state that the particles have taken over goes to their method of the same name."""

    @wraps(method)
    def dispatched(self: "LatticeEngine", state: Masses | Filtered, *arguments: Any) -> Any:
        if isinstance(state, Filtered):
            return getattr(self.particles, method.__name__)(state, *arguments)
        return method(self, state, *arguments)

    return dispatched


class LatticeEngine(Engine[Masses | Filtered]):
    inference, moves, widest = "quadrature", True, STACKED

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._density, model = density_of(problem), problem.graph
        self.particles = engine_of(problem, ParticleFilterEngine)
        (now, later), [logp] = step_densities(problem)  # type: ignore[misc]
        inputs: dict[object, BatchShape] = {now: (None, 1), later: (1, None), model.arm: ()}
        self._logp = compile_batched(inputs, [logp])
        self._n_kinds = len(self._density.blocks) if depends_on([logp], [model.arm]) else 1
        self._has_atoms = has_atoms(*model.steps.values())
        self._step = lru_cache(maxsize=2)(self._transition)
        self._is_discrete, self._is_fresh = bool(self._density.is_discrete.all()), False
        centre, spread = robust_spread(self._density.pilot[:, 0])
        low, high = (centre - _FIRST_REACH * spread).min(), (centre + _FIRST_REACH * spread).max()
        self._nodes = Nodes(float(low), float(high - low) / _FIRST_SIZE, _FIRST_SIZE + 1)
        if self._is_discrete:
            low, high = np.clip(model.bounds[model.parameters[0]], -_MOST_NUMBERS, _MOST_NUMBERS)
            self._nodes = Nodes(float(low), 1.0, int(high - low) + 1)
        elif self._has_atoms:
            # A change point draws anew, wherever it stood, so one row of its matrix serves for all.
            moves = self._transition(self._nodes)[1]
            self._is_fresh = np.allclose(moves, moves[:, :1], atol=0)
        self.trial = self._replayed(Course.start(problem, 1).advanced(1), self._nodes)

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        try:
            form = density_of(problem).block_size == 1 and step_densities(problem)
            if not form or [own.ndim for own in form[0]] != [0, 0]:
                return "it has parameters that must be inferred together, or a step with no density"
            if engine_of(problem, cls).trial is None:
                return "its prior and its step differ too much in width, or have too heavy tails"
        except ModelError as error:
            return str(error).rstrip(".")
        return None

    @property
    def reason(self) -> str:
        whose = "each arm has" if self._density.arms_are_independent else "the model has"
        return f"{whose} one parameter, which moves"

    def method(self, state: Masses | Filtered) -> str:
        is_filtered = isinstance(state, Filtered)
        return "a particle filter, since a grid would take too many nodes" * is_filtered

    def init(self, replications: int, stream: Stream) -> Masses | Filtered:
        assert self.trial is not None
        return self._rebuilt(Course.start(self.problem, replications), self.trial.nodes, stream)

    @_or_particles
    def observe(
        self, state: Masses, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> Masses | Filtered:
        course, mass = state.course.extended(rows), state.mass if donate else state.mass.copy()
        try:
            gain = self._absorb(state.nodes, mass, *flattened(rows))
        except _TooFewNodesError as error:
            return self._rebuilt(course, error.args[0], stream)
        return Masses(state.nodes, mass, state.log_evidence + gain, course)

    @_or_particles
    def advance(
        self, state: Masses, periods: int, stream: Stream, donate: bool
    ) -> Masses | Filtered:
        course = state.course.advanced(periods)
        try:
            mass = self._moved(state.nodes, state.mass, periods)
        except _TooFewNodesError as error:
            return self._rebuilt(course, error.args[0], stream)
        return Masses(state.nodes, mass, state.log_evidence, course)

    @_or_particles
    def draw(
        self, state: Masses, n: int, stream: Stream, donate: bool
    ) -> tuple[Masses, np.ndarray]:
        (first, spacing, size), (replications, n_blocks, _) = state.nodes, state.mass.shape
        # Each block's masses add up to one, so in a running sum they begin at whole numbers.
        starts = np.arange(replications * n_blocks)[:, None]
        chosen = state.mass.cumsum().searchsorted(starts + stream.rng.random((len(starts), n)))
        places = (chosen - size * starts).clip(0, size - 1) + stream.rng.uniform(
            -0.5, 0.5, chosen.shape
        )
        places = (first + spacing * places).reshape(replications, n_blocks, n).swapaxes(0, 1)
        parameters = self._density.parameters(places.reshape(n_blocks, 1, -1))
        return state, parameters.reshape(replications, n, -1)

    chains = _or_particles(Engine.chains)

    @_or_particles
    def refit(self, state: Masses, timeline: Timeline, seed: int) -> Refit:
        return super().refit(state, timeline, seed)._replace(log_evidence=state.log_evidence)

    def _rebuilt(self, course: Course, nodes: Nodes, stream: Stream) -> Masses | Filtered:
        return self._replayed(course, nodes) or self.particles.replayed(course, stream)

    def _replayed(self, course: Course, nodes: Nodes) -> Masses | None:
        periods, blocks = course.periods(), range(len(self._density.blocks))
        while (
            nodes.size * max(len(blocks), self._n_kinds * nodes.size ** (not self._is_fresh))
            < _MOST_NUMBERS
        ):
            prior = np.array(
                [Target(self._density, b).log_density(nodes.places[None]) for b in blocks]
            )
            mass, log_evidence = np.tile(_weighed(prior)[0], (course.replications, 1, 1)), 0.0
            try:
                self._check(nodes, mass)
                for rows, owners, gap in periods:
                    log_evidence += self._absorb(nodes, mass, rows, owners)
                    mass = self._moved(nodes, mass, gap)
                return Masses(nodes, mass, log_evidence, course)
            except _TooFewNodesError as error:
                nodes = error.args[0]
        return None

    def _absorb(self, nodes: Nodes, mass: np.ndarray, rows: Rows, owners: np.ndarray) -> float:
        """In place. Returns the log probability of the rows."""
        flat, density = mass.reshape(-1, nodes.size), self._density
        blocks = owners * mass.shape[1] + rows.arm * density.arms_are_independent
        changed, which = np.unique(blocks, return_inverse=True)
        heights = np.log(flat[changed])
        points = np.broadcast_to(nodes.places, (len(changed), 1, nodes.size))
        for some in pieces(len(rows), nodes.size):
            gains = stacked_likelihood(density)(points, which[some], rows[some])
            np.add.at(heights, which[some], gains)
        flat[changed], log_sums = _weighed(heights)
        self._check(nodes, flat[changed])
        return float(log_sums.sum())

    def _moved(self, nodes: Nodes, mass: np.ndarray, periods: int) -> np.ndarray:
        for _ in range(periods):
            stay, moves, error = self._step(nodes)
            by_kind = mass.reshape(-1, self._n_kinds, nodes.size).swapaxes(0, 1)
            leaving = by_kind.sum(axis=2, keepdims=True) if self._is_fresh else by_kind
            after = (leaving @ moves + stay * by_kind).clip(_FLOOR)
            self._check(nodes, after, float((by_kind @ error).max()))
            mass = np.ascontiguousarray(after.swapaxes(0, 1)).reshape(mass.shape)
        return mass

    @np.errstate(all="ignore")
    def _transition(self, nodes: Nodes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By kind of block: each node's chance of staying, of each move, and their sum's error."""
        # The nudge gives a derivative, and steps off a point mass.
        blocks, nudge = len(self._density.blocks), HALF_DIGITS * nodes.spacing
        here, beside = (
            self._density.parameters(np.tile(nodes.places + shift, (blocks, 1, 1))).T
            for shift in (0, nudge)
        )
        stay, moves = np.zeros((self._n_kinds, 1, nodes.size)), []
        for kind in range(self._n_kinds):
            sources = here[kind, [nodes.size // 2]] if self._is_fresh else here[kind]
            [logp] = self._logp(sources[:, None], beside[None, kind], np.array(kind))
            widths = 1 if self._is_discrete else abs(beside[kind] - here[kind]) / HALF_DIGITS
            moves.append(np.broadcast_to(np.exp(logp) * widths, (len(sources), nodes.size)))
            if self._has_atoms:
                [logp] = self._logp(sources[:, None], sources[None], np.array(kind))
                stay[kind] = np.exp(logp.diagonal())
        matrix = np.nan_to_num(moves, posinf=0.0).clip(_FLOOR)
        leaves, total = 1 - stay.mT[:, : matrix.shape[1]], matrix.sum(axis=2, keepdims=True)
        error = np.broadcast_to(abs(total / leaves - 1), stay.mT.shape)
        return stay, (matrix * leaves / total).clip(_FLOOR), error

    def _check(self, nodes: Nodes, mass: np.ndarray, lost: float = 0.0) -> None:
        (first, spacing, size), rim = nodes, nodes.size // _RIM
        if self._is_discrete:
            if np.isnan(mass).any():
                raise _TooFewNodesError(nodes._replace(size=_MOST_NUMBERS))
            return
        below, above = (
            size // 2 * bool(end.sum(axis=-1).max(initial=0) > _MOST_AT_RIM)
            for end in (mass[..., :rim], mass[..., -rim:])
        )
        if below or above:
            raise _TooFewNodesError(Nodes(first - below * spacing, spacing, size + below + above))
        if not (mass.max(initial=0) < _MOST_SHARE and lost < _MOST_LOST):
            raise _TooFewNodesError(Nodes(first, spacing / 2, 2 * size - 1))


@np.errstate(invalid="ignore")
def _weighed(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masses from their logs, and the log of each sum."""
    heights = np.where(heights < np.inf, heights, -np.inf)
    mass = np.exp(heights - (top := heights.max(axis=-1, keepdims=True)))
    return (mass / (total := mass.sum(axis=-1, keepdims=True))).clip(_FLOOR), top + np.log(total)
