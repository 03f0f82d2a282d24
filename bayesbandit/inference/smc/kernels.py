"""Metropolis-Hastings kernels. Each leaves the target unchanged, and moves all particles at once.

- ``pcn`` is the preconditioned Crank-Nicolson step (Cotter, Roberts, Stuart and White 2013, "MCMC
  methods for functions") around a fitted Student-t. A full step is an independent draw from it.
- ``hmc`` is Hamiltonian Monte Carlo (Neal 2011, "MCMC using Hamiltonian dynamics").
- ``non_centred`` runs a kernel on the non-centred form of a hierarchy. Taking turns with the
  centred form is interweaving (Yu and Meng 2011, "To center or not to center").
- The jumps redraw a few coordinates, as far away as another mode if there is one.
- ``reflect`` swaps two modes that hold particles, in any number of dimensions, ``swap`` two that
  the watch has found, and ``relabel`` the parts of a mixture.
"""

from collections.abc import Callable
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesbandit.errors import ModelError
from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.density.modes import robust_spread
from bayesbandit.inference.nuts.kernel import DIVERGENT_ENERGY
from bayesbandit.inference.smc.proposals import Whitening, clusters, propose

_MOST_LEAPFROGS = 256  # It bounds the cost of a trajectory while the step size is poor.
_SHORT = 1 / 32  # Where steps this much shorter than usual diverge too, tuning is not to blame.
_STEP_JITTER = 0.3  # Varied steps cannot resonate with a period of the dynamics.
_WORTHWHILE = 0.3  # Independent draws that are accepted this often cost less than a trajectory.
_UNMOVED = _WORTHWHILE / 2  # They are repeated until at most this share has not moved.
_PCN_STEPS = 8  # Without gradients, so many small steps stand in for one trajectory.
_LARGEST_JUMP = 12  # A kernel density estimate is useless in more dimensions.
_CHANCE = 2.0  # The log ratio of two widths from n draws each is seldom off by this over √n.
_TRIES = 16  # Of so many draws, some fall in any part of a prior that a few arms could share.
_MOST_AT_ONCE = 12  # With more coordinates, few independent draws of them all are accepted.


class Evaluated(NamedTuple):
    """Equally weighted particles, shaped (coordinate, particle), and what is known at them."""

    target: Target
    position: np.ndarray
    terms: np.ndarray
    gradient: np.ndarray | None = None
    metric: Whitening | None = None

    @classmethod
    def at(cls, target: Target, position: np.ndarray) -> "Evaluated":
        return cls(target, position, target.terms(position))

    @property
    def log_density(self) -> np.ndarray:
        return self.terms.sum(axis=0)


class Settings(NamedTuple):
    """Lengths are in standard deviations. ``landmarks`` are shaped (coordinate, landmark)."""

    step_size: float
    length: float
    is_first_try: bool
    landmarks: np.ndarray | None


class Info(NamedTuple):
    """What one proposal did. ``gain`` is the largest log acceptance ratio."""

    gain: float
    is_accepted: np.ndarray
    acceptance: float
    step_size: float | None = None
    divergences: int = 0


type Moved = tuple[Evaluated, list[Info]]
type Kernel = Callable[[Evaluated, Settings, np.random.Generator], Moved]


def independent_or(local: Kernel) -> Kernel:
    """Draw from a fit, and go on to ``local`` unless that looks like being enough.

    Many arms are first drawn one by one, since few draws of them all would be accepted.
    """

    def kernel(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
        density, infos, unmoved, rate = state.target.density, list[Info](), 1.0, 1.0
        has_many_arms = density.local.size == 1 and density.block_size > _MOST_AT_ONCE
        is_by_arm = has_many_arms and state.target.is_separable and settings.is_first_try
        while rate > _WORTHWHILE and unmoved > _UNMOVED:
            state, more = (_in_turn if is_by_arm else _at_once)(state, settings, rng)
            rate, infos = min(info.acceptance for info in more), infos + more
            unmoved *= 1 - rate
        if rate > _WORTHWHILE and settings.is_first_try:
            return state, infos
        state, more = local(state, settings, rng)
        return state, infos + more

    return kernel


def _at_once(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    state, info = _pcn_step(state, 1.0, rng)
    return state, [info]


def _in_turn(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    """A sweep of Metropolis within Gibbs."""
    state, infos = jump_arms(state, near := settings._replace(landmarks=None), rng)
    state, more = jump_shared(state, near, rng)
    return state, infos + more


def pcn(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    infos = []
    for _ in range(ceil(_PCN_STEPS * settings.length)):
        state, info = _pcn_step(state, settings.step_size, rng)
        infos.append(info._replace(step_size=settings.step_size))
    return state, infos


def hmc(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    n_steps = min(ceil(settings.length / settings.step_size), _MOST_LEAPFROGS)
    step_size = min(settings.step_size, settings.length / n_steps)
    jitter = rng.uniform(-_STEP_JITTER, _STEP_JITTER, int(state.position.shape[1]))
    steps = step_size * (1 + jitter)
    state, end, released, diverged = _leapfrog(state, steps, n_steps, rng)
    state, info = _metropolis(state, end, released, rng)
    # A shorter step would not avoid a wall, so those rejections must not tune it.
    if len(counted := info.is_accepted[0, np.isfinite(end.log_density) | diverged]):
        info = info._replace(acceptance=counted.mean(), step_size=step_size)
    return state, [info._replace(divergences=int(diverged.sum()))]


def diverges(state: Evaluated, step_size: float, rng: np.random.Generator) -> np.ndarray:
    """Where the posterior is too sharp even for very short Hamiltonian steps."""
    return _leapfrog(state, np.full(state.position.shape[1], step_size * _SHORT), 3, rng)[3]


def non_centred(centred: Kernel) -> Kernel:
    def kernel(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
        density, other = state.target.density, state.target.standardised()
        if other is None:
            return centred(state, settings, rng)
        moved, infos = centred(
            Evaluated.at(other, density.standardise(state.position)), settings, rng
        )
        back = Evaluated.at(state.target, density.centre(moved.position))
        return _merged(np.isfinite(back.log_density + moved.log_density), back, state), infos

    return kernel


def jump_arms(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    """Redraw one or all of each arm's variables. Failing those, redraw any one coordinate."""
    density = state.target.density
    if not (density.local.size and state.target.is_separable):
        return _redraw(state, settings, np.arange(density.block_size)[None, :, None], False, rng)
    by_arm = np.arange(density.shared.size, density.block_size).reshape(density.local.size, -1)
    return _redraw(state, settings, _one_or_all(by_arm, rng), True, rng)


def jump_shared(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    shared = np.arange(state.target.density.shared.size)
    return (
        _redraw(state, settings, shared[None, :, None], False, rng) if len(shared) else (state, [])
    )


def jump_with_arms(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    """Redraw one or all shared variables, and give each arm one of some draws of its new prior.

    Their mean likelihood stands for the integral over the arm, so this moves as if the arms were
    summed out (Andrieu, Doucet and Holenstein 2010, "Particle Markov chain Monte Carlo methods").
    """
    target, density, n = state.target, state.target.density, state.position.shape[1]
    if not target.is_separable:
        return state, []
    shared = np.arange(n_shared := density.shared.size)[:, None]
    position, log_ratio, _ = _proposed(state, settings, _one_or_all(shared, rng), rng)
    try:
        starts = np.tile(np.hstack([position, state.position]), _TRIES)
        tries = density.with_arms_redrawn(starts, rng)
    except ModelError:  # A proposal is so far out that its arms cannot be drawn.
        return state, []
    tries[:, n : 2 * n] = state.position
    logs = target.log_likelihood_by_arm(tries).reshape(-1, _TRIES, 2, n)
    picks = (logs[:, :, 0] + rng.gumbel(size=logs[:, :, 0].shape)).argmax(axis=1)
    columns = np.tile(2 * n * picks + np.arange(n), (density.local.size, 1))
    position[n_shared:] = np.take_along_axis(tries[n_shared:], columns, axis=1)
    proposal, (new, old) = Evaluated.at(target, position), special.logsumexp(logs, axis=1).sum(0)
    info = _accept(proposal.terms[0] - state.terms[0] + new - old + log_ratio, rng)
    return _merged(info.is_accepted, proposal, state), [info]


def _one_or_all(coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Options for a jump, from an array shaped (coordinate, site)."""
    is_whole = len(coordinates) <= _LARGEST_JUMP and rng.random() < 0.5
    return coordinates[:, None] if is_whole else coordinates[None]


def jump_block(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    density = state.target.density
    if not (density.shared.size and 1 < density.block_size <= _LARGEST_JUMP):
        return state, []
    return _redraw(state, settings, np.arange(density.block_size)[:, None, None], False, rng)


def relabel(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    """Shuffle the parts of a mixture, which has a mode for each of their orders."""
    if not (labellings := state.target.density.labellings):
        return state, []
    n_parts, vectors, labels = labellings[rng.integers(len(labellings))]
    position = state.position.copy()
    order = rng.random((n_parts, position.shape[1])).argsort(axis=0)
    for own in (row for vector in vectors for row in vector.reshape(-1, vector.shape[-1])):
        # The free coordinates of a simplex leave out a last one, with which they sum to zero.
        parts = np.vstack([position[own], -position[own].sum(axis=0)])
        position[own] = np.take_along_axis(parts, order[: len(own)], axis=0)
    old = np.floor(position[labels] + 0.5).astype(int)
    position[labels] += np.take_along_axis(order.argsort(axis=0), old % n_parts, axis=0) - old
    state, info = _metropolis(state, Evaluated.at(state.target, position), 0.0, rng)
    return state, [info]


def reflect(state: Evaluated, settings: Settings, rng: np.random.Generator) -> Moved:
    """Mirror half the particles from one cluster of the other half to the second, and back."""
    position, log_ratio = state.position.copy(), np.zeros(state.position.shape[1])
    halves = np.split(np.arange(len(log_ratio)), 2)
    for own, other in zip(halves, (state.position[:, half] for half in halves[::-1]), strict=True):
        if (is_above := clusters(other)) is not None:
            parts, some = (other[:, is_above], other[:, ~is_above]), own[rng.random(len(own)) < 0.5]
            means, widths = np.stack([robust_spread(part) for part in parts], axis=1)
            # Widths that differ only by chance would spoil a true mirror image.
            chance = _CHANCE / sqrt(min(part.shape[1] for part in parts))
            widths[1] /= np.exp(np.log(widths[1] / widths[0]).clip(-chance, chance))
            position[:, some], log_ratio[some] = _exchanged(position[:, some], means, widths, -1)
    if np.array_equal(position, state.position):
        return state, []
    state, info = _metropolis(state, Evaluated.at(state.target, position), log_ratio, rng)
    return state, [info]


def swap(
    peaks: np.ndarray, state: Evaluated, settings: Settings, rng: np.random.Generator
) -> Moved:
    """Between the first of ``peaks`` and any other."""
    means, widths = peaks[..., [0, int(rng.integers(1, peaks.shape[2]))], None].swapaxes(1, 2)
    position, log_ratio = _exchanged(state.position, means, widths, 1)
    state, info = _metropolis(state, Evaluated.at(state.target, position), log_ratio, rng)
    return state, [info]


def _exchanged(
    points: np.ndarray, means: np.ndarray, widths: np.ndarray, sign: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each point mapped from the likelier of two Gaussians to the other, and the log Jacobian."""
    volumes = np.log(widths).sum(axis=1)

    def is_in_second(points: np.ndarray) -> np.ndarray:
        depths = np.square((points - means) / widths).sum(axis=1) / 2 + volumes
        return depths[1] < depths[0]

    there, back = means[::-1] + sign * widths[::-1] / widths * (points - means)
    position = np.where(goes_back := is_in_second(points), back, there)
    log_jacobian = np.where(goes_back, -1, 1) * (volumes[1] - volumes[0])
    return position, np.where(is_in_second(position) != goes_back, log_jacobian, -np.inf)


def _proposed(
    state: Evaluated, settings: Settings, options: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """``options`` is (coordinate, option, site). At each site, each particle redraws one option."""
    target, n, n_sites = state.target, state.position.shape[1], options.shape[2]
    chosen = (
        n_sites * rng.integers(options.shape[1], size=(n_sites, n)) + np.arange(n_sites)[:, None]
    )
    groups = options.reshape(len(options), -1)
    fixed = None if settings.landmarks is None else settings.landmarks[groups]
    is_discrete = target.density.is_discrete[groups]
    new, log_ratio = propose(state.position[groups], fixed, is_discrete, chosen, rng)
    position, cells = state.position.copy(), (groups[:, chosen], np.arange(n))
    position[cells] = new
    return position, log_ratio, cells


def _redraw(
    state: Evaluated,
    settings: Settings,
    options: np.ndarray,
    is_by_arm: bool,
    rng: np.random.Generator,
) -> Moved:
    position, log_ratio, cells = _proposed(state, settings, options, rng)
    proposal = Evaluated.at(target := state.target, position)
    if not is_by_arm:
        state, info = _metropolis(state, proposal, log_ratio[0], rng)
        return state, [info]
    # Given the shared variables the arms are independent, so each is accepted on its own.
    info = _accept(proposal.terms[1:] - state.terms[1:] + log_ratio, rng)
    accepted = info.is_accepted
    position[cells] = np.where(accepted, position[cells], state.position[cells])
    terms = np.vstack([state.terms[:1], np.where(accepted, proposal.terms[1:], state.terms[1:])])
    return Evaluated(target, position, terms, None, state.metric), [info]


def pcn_proposal(
    current: np.ndarray, step_size: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """From whitened points shaped (..., coordinate, particle), with the log Hastings ratio."""
    size, radius = current.shape[-2], np.square(current).sum(axis=-2)
    nu = 4.0 + 2 * size  # The tails must lighten with the dimension, or few draws are accepted.
    proposed = rng.standard_normal(current.shape)
    if step_size == 1:
        proposed *= np.sqrt(nu / rng.chisquare(nu, radius.shape))[..., None, :]
    else:
        variance = (nu + radius) / rng.chisquare(nu + size, radius.shape)
        proposed *= step_size * np.sqrt(variance)[..., None, :]
        proposed += sqrt(1 - step_size**2) * current
    new_radius = np.square(proposed).sum(axis=-2)
    return proposed, (nu + size) / 2 * np.log((nu + new_radius) / (nu + radius))


def _pcn_step(
    state: Evaluated, step_size: float, rng: np.random.Generator
) -> tuple[Evaluated, Info]:
    state, metric = _with_metric(state)
    smooth, position = state.target.density.smooth, state.position.copy()
    proposed, log_ratio = pcn_proposal(metric.whiten(position[smooth]), step_size, rng)
    position[smooth] = metric.colour(proposed)
    return _metropolis(state, Evaluated.at(state.target, position), log_ratio, rng)


def _leapfrog(
    state: Evaluated, steps: np.ndarray, n_steps: int, rng: np.random.Generator
) -> tuple[Evaluated, Evaluated, np.ndarray, np.ndarray]:
    """The start and the end with their gradients, the fall in kinetic energy, and divergences."""
    state, metric = _with_metric(state)
    target, position, smooth = state.target, state.position.copy(), state.target.density.smooth
    gradient = target.gradient(position) if state.gradient is None else state.gradient
    state, force = state._replace(gradient=gradient), metric.force(gradient[smooth])
    momentum = rng.standard_normal(force.shape)
    kinetic = np.square(momentum).sum(axis=0)
    for step in range(n_steps):
        momentum += (steps if step else steps / 2) * force
        position[smooth] += metric.velocity(steps * momentum)
        gradient = target.gradient(position)
        force = metric.force(gradient[smooth])
    released = (kinetic - np.square(momentum + steps / 2 * force).sum(axis=0)) / 2
    end = Evaluated(target, position, target.terms(position), gradient)
    fall = np.nan_to_num(state.log_density - end.log_density, posinf=0.0)
    return state, end, released, ~(fall - released < DIVERGENT_ENERGY)


def _with_metric(state: Evaluated) -> tuple[Evaluated, Whitening]:
    if state.metric is not None:
        return state, state.metric
    density, gradient = state.target.density, state.gradient
    if gradient is None and density.gradient is not None:
        gradient = state.target.gradient(state.position)
    slopes = None if gradient is None else gradient[density.smooth]
    metric = Whitening(state.position[density.smooth], slopes)
    return state._replace(gradient=gradient, metric=metric), metric


def _metropolis(
    state: Evaluated, proposal: Evaluated, log_ratio: np.ndarray | float, rng: np.random.Generator
) -> tuple[Evaluated, Info]:
    info = _accept((proposal.log_density - state.log_density + log_ratio)[None], rng)
    return _merged(info.is_accepted, proposal, state), info


def _accept(gains: np.ndarray, rng: np.random.Generator) -> Info:
    """For log acceptance ratios shaped (site, particle)."""
    is_accepted = gains > -rng.standard_exponential(gains.shape)
    return Info(np.fmax.reduce(gains, axis=None), is_accepted, is_accepted.mean())


def _merged(is_new: np.ndarray, new: Evaluated, old: Evaluated) -> Evaluated:
    gradient = None
    if new.gradient is not None and old.gradient is not None:
        gradient = np.where(is_new, new.gradient, old.gradient)
    position = np.where(is_new, new.position, old.position)
    return Evaluated(
        old.target, position, np.where(is_new, new.terms, old.terms), gradient, old.metric
    )
