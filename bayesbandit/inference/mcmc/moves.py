"""Metropolis-Hastings moves. Each leaves the target unchanged and acts on all particles at once."""

from math import log, sqrt
from typing import Protocol

import numpy as np

from bayesbandit.inference.mcmc import kernel_density
from bayesbandit.inference.mcmc.geometry import Geometry
from bayesbandit.inference.mcmc.landmarks import Landmarks
from bayesbandit.problem.density.blocks import Density

DIVERGENT_ENERGY = 1000.0
SHORTEST_STEP = 1 / 32
# At equilibrium a gain of g has probability at most exp(-g).
_DISCOVERY_GAIN = 20.0
_STEEP = 2.5


class LogDensity(Protocol):
    density: Density
    is_separable: bool
    """Whether each arm's term depends on no other arm's local variables."""

    def terms(self, particles: np.ndarray) -> np.ndarray: ...

    def gradient(self, particles: np.ndarray) -> np.ndarray: ...

    def standardised(self) -> "LogDensity | None": ...


class Cloud:
    """Equally weighted particles being moved, shaped (coordinate, particle).

    ``has_discovered`` is set when a move finds mass that the particles did not represent.
    """

    def __init__(
        self,
        target: LogDensity,
        particles: np.ndarray,
        landmarks: Landmarks,
        rng: np.random.Generator,
    ) -> None:
        self._target, self._landmarks, self._rng = target, landmarks, rng
        self._density = density = target.density
        self.particles = particles.copy()
        self.terms = target.terms(particles)
        self.has_discovered = False
        self._climbs: list[tuple[np.ndarray, np.ndarray]] = []
        self.has_gradient = density.gradient is not None
        self._gradient: np.ndarray | None = None
        self._n = particles.shape[1]
        has_discrete = self.has_gradient and density.is_discrete.any()
        self._smooth = ~density.is_discrete if has_discrete else slice(None)

    @property
    def log_density(self) -> np.ndarray:
        return self.terms.sum(axis=0)

    def is_climbing(self) -> bool:
        """Whether the latest steep moves went mostly one way. At equilibrium they balance."""
        climbs, self._climbs = self._climbs, []
        for n_groups in {len(up) for up, _ in climbs}:
            up, down = np.sum([pair for pair in climbs if len(pair[0]) == n_groups], axis=0)
            if np.any(up - down > sqrt(5 + 2 * log(n_groups)) * np.sqrt(up + down)):
                return True
        return False

    def geometry(self) -> Geometry:
        slopes = self._slopes() if self.has_gradient else None
        return Geometry(self.particles[self._smooth], slopes)

    def leap(self, geometry: Geometry, reach: float = 1.0) -> float:
        """Draw from a Student-t around the fit, or with ``reach`` below 1 step part of the way.

        The partial step is Crank-Nicolson's, which leaves that Student-t unchanged.
        """
        current = geometry.whiten(self.particles[self._smooth])
        size, radius = len(current), np.square(current).sum(axis=0)
        nu = 4.0 + 2 * size
        if reach == 1:
            variance = nu / self._rng.chisquare(nu, self._n)
        else:
            variance = (nu + radius) / self._rng.chisquare(nu + size, self._n)
        proposed = self._rng.standard_normal(current.shape) * (reach * np.sqrt(variance))
        if reach < 1:
            proposed += np.sqrt(1 - reach**2) * current
        log_ratio = (nu + size) / 2 * np.log((nu + np.square(proposed).sum(axis=0)) / (nu + radius))
        proposal = self.particles.copy()
        proposal[self._smooth] = geometry.colour(proposed)
        return float(self._settle(proposal, log_ratio).mean())

    def hamiltonian(self, geometry: Geometry, step_size: float, n_steps: int) -> float:
        """One trajectory each. Returns the acceptance rate, walls aside."""
        # A few particles take much shorter steps, which work where the posterior is sharpest.
        jitter = self._rng.random(self._n)
        is_short = jitter < 0.06
        steps = step_size * np.where(is_short, SHORTEST_STEP ** (jitter / 0.06), 0.7 + 0.6 * jitter)
        proposal, gradient, released = self._trajectory(geometry, steps, n_steps)
        kept = self._gradient
        assert kept is not None
        terms = self._target.terms(proposal)
        hit_wall = np.isinf(terms.sum(axis=0)) & (released > -DIVERGENT_ENERGY)
        accepted = self._settle(proposal, released, terms)
        self._gradient = np.where(accepted, gradient, kept)
        counted = ~(is_short | hit_wall)
        return float((accepted[counted].sum() + 0.75) / (counted.sum() + 1))

    def diverging(self, step_size: float) -> np.ndarray:
        """Where the posterior is too sharp even for the shortest Hamiltonian steps."""
        if not self.has_gradient:
            return np.zeros(self._n, dtype=bool)
        steps = np.full(self._n, step_size * SHORTEST_STEP)
        proposal, _, released = self._trajectory(self.geometry(), steps, 3)
        fall = self.log_density - self._target.terms(proposal).sum(axis=0)
        return ~(np.where(np.isinf(fall), 0.0, fall) - released < DIVERGENT_ENERGY)

    def jump_arms(self, urgency: np.ndarray | None = None) -> None:
        """Redraw every arm's local variables, each arm accepted on its own.

        With ``urgency``, each arm redraws one coordinate, drawn in proportion to it.
        """
        start, size = self._density.shared.size, self._density.local.size
        local = self.particles[start:].reshape(size, -1, self._n)
        if urgency is None:
            proposed, log_ratio = self._redraw(slice(start, None), size)
        else:
            proposed, log_ratio = self._redraw(slice(start, None), 1)
            chosen = self._choose(urgency[start:].reshape(size, -1))
            proposed = np.where(chosen, proposed.reshape(local.shape), local)
            log_ratio = np.where(chosen, log_ratio.reshape(local.shape), 0.0).sum(axis=0)
        proposal = np.concatenate([self.particles[:start], proposed.reshape(-1, self._n)])
        terms = self._target.terms(proposal)
        accepted = self._accept(terms[1:] - self.terms[1:] + log_ratio)
        np.copyto(local, proposed, where=accepted)
        np.copyto(self.terms[1:], terms[1:], where=accepted)

    def jump_one(self, count: int, urgency: np.ndarray) -> None:
        """Redraw one of the first ``count`` coordinates, drawn in proportion to its urgency."""
        proposed, log_ratio = self._redraw(slice(count), 1)
        chosen = self._choose(urgency[:count, None])[:, 0]
        proposal = self.particles.copy()
        np.copyto(proposal[:count], proposed[0], where=chosen)
        self._settle(proposal, np.where(chosen, log_ratio, 0.0).sum(axis=0))

    def jump_all(self) -> None:
        proposed, log_ratio = self._redraw(slice(None), len(self.particles))
        self._settle(proposed[:, 0], log_ratio[0])

    def standardised(self) -> "Cloud | None":
        """These particles in non-centred coordinates, if the model has any."""
        if (target := self._target.standardised()) is None:
            return None
        return Cloud(target, self._density.standardise(self.particles), self._landmarks, self._rng)

    def follow(self, standardised: "Cloud") -> None:
        """Take over the moves that were made in non-centred coordinates."""
        particles = self._density.centre(standardised.particles)
        terms = self._target.terms(particles)
        is_sound = np.isfinite(terms.sum(axis=0) + standardised.log_density)
        np.copyto(self.particles, particles, where=is_sound)
        np.copyto(self.terms, terms, where=is_sound)
        self.has_discovered |= standardised.has_discovered
        self._gradient = None

    def _slopes(self) -> np.ndarray:
        if self._gradient is None:
            self._gradient = self._target.gradient(self.particles)
        return self._gradient[self._smooth]

    def _trajectory(
        self, geometry: Geometry, steps: np.ndarray, n_steps: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Leapfrog. Returns the end, the gradient there, and the fall in kinetic energy."""
        position, force = self.particles.copy(), geometry.force(self._slopes())
        momentum = self._rng.standard_normal(force.shape)
        kinetic = np.square(momentum).sum(axis=0)
        for step in range(n_steps):
            momentum += (steps if step else steps / 2) * force
            position[self._smooth] += geometry.velocity(steps * momentum)
            gradient = self._target.gradient(position)
            force = geometry.force(gradient[self._smooth])
        momentum += steps / 2 * force
        return position, gradient, (kinetic - np.square(momentum).sum(axis=0)) / 2

    def _redraw(self, rows: slice, group_size: int) -> tuple[np.ndarray, np.ndarray]:
        return kernel_density.propose(
            self.particles[rows].reshape(group_size, -1, self._n),
            self._landmarks.kernels(*rows.indices(len(self.particles))[:2], group_size),
            self._density.is_discrete[rows].reshape(group_size, -1),
            self._rng,
        )

    def _choose(self, weights: np.ndarray) -> np.ndarray:
        """For weights shaped (option, group), mark one option per group and particle."""
        ends = weights.cumsum(axis=0)[..., None]
        picks = (self._rng.random((weights.shape[1], self._n)) * ends[-1] >= ends[:-1]).sum(axis=0)
        return picks == np.arange(len(weights))[:, None, None]

    def _accept(self, gain: np.ndarray) -> np.ndarray:
        accepted = gain > -self._rng.standard_exponential(gain.shape)
        self.has_discovered |= bool((gain > _DISCOVERY_GAIN).any())
        self._gradient = None
        self._climbs.append(
            (
                np.atleast_2d(gain > _STEEP).sum(axis=1),
                np.atleast_2d(accepted & (gain < -_STEEP)).sum(axis=1),
            )
        )
        return accepted

    def _settle(
        self, proposal: np.ndarray, log_ratio: np.ndarray, terms: np.ndarray | None = None
    ) -> np.ndarray:
        terms = self._target.terms(proposal) if terms is None else terms
        accepted = self._accept(terms.sum(axis=0) - self.log_density + log_ratio)
        np.copyto(self.particles, proposal, where=accepted)
        np.copyto(self.terms, terms, where=accepted)
        return accepted
