"""Metropolis-Hastings kernels. Each leaves the target unchanged, and moves all particles at once.

- ``pcn`` is the preconditioned Crank-Nicolson step (Cotter, Roberts, Stuart and White 2013, "MCMC
  methods for functions") around a fitted Student-t. A full step is an independent draw from it.
- ``hmc`` is Hamiltonian Monte Carlo (Neal 2011, "MCMC using Hamiltonian dynamics").
- ``non_centred`` runs a kernel on the non-centred form of a hierarchy. Taking turns with the
  centred form is interweaving (Yu and Meng 2011, "To center or not to center").
- ``jump`` redraws a few coordinates, as far away as another mode if there is one.
- ``reflect`` swaps two modes of like shape, in any number of dimensions.
"""

from collections.abc import Callable
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from bayesbandit.inference.mcmc.metric import Metric
from bayesbandit.inference.mcmc.proposals import clusters, landmarks, propose
from bayesbandit.problem.density.blocks import Target

_DIVERGENT_ENERGY = 1000.0  # As in PyMC's NUTS.
_MOST_LEAPFROGS = 256  # It bounds the cost of a trajectory while the step size is poor.
_SHORT_SHARE, _SHORTEST = 0.06, 1 / 32  # A few take short steps, which work in a funnel's neck.
_STEP_JITTER = 0.3  # Varied steps cannot resonate with a period of the dynamics.
_WORTHWHILE = 0.3  # Independent draws that are accepted this often cost less than a trajectory.
_UNMOVED = 0.15  # They are repeated until at most this share of the particles has not moved.
_PCN_STEPS = 8  # Without gradients, so many small steps stand in for one trajectory.
_LARGEST_JUMP = 12  # A kernel density estimate is useless in more dimensions.


class State(NamedTuple):
    """Equally weighted particles, shaped (coordinate, particle), and what is known at them."""

    target: Target
    position: np.ndarray
    terms: np.ndarray
    gradient: np.ndarray | None = None
    metric: Metric | None = None

    @classmethod
    def at(cls, target: Target, position: np.ndarray) -> "State":
        return cls(target, position, target.terms(position))

    @property
    def log_density(self) -> np.ndarray:
        return self.terms.sum(axis=0)


class Settings(NamedTuple):
    """Lengths are in standard deviations. ``memory`` is what each coordinate has yet to forget."""

    step_size: float
    length: float
    memory: np.ndarray
    is_first_try: bool


class Info(NamedTuple):
    """What one proposal did. The log acceptance ratios, ``gains``, are shaped (site, particle)."""

    gains: np.ndarray
    is_accepted: np.ndarray
    acceptance: float
    step_size: float | None = None
    divergences: int = 0


type Moved = tuple[State, list[Info]]
type Kernel = Callable[[State, Settings, np.random.Generator], Moved]


def independent_or(local: Kernel) -> Kernel:
    """Draw from the fit, and go on to ``local`` unless that looks like being enough."""

    def kernel(state: State, settings: Settings, rng: np.random.Generator) -> Moved:
        state, info = _pcn_step(state, 1.0, rng)
        infos, is_worthwhile = [info], info.acceptance > _WORTHWHILE
        while is_worthwhile and (1 - info.acceptance) ** len(infos) > _UNMOVED:
            state, again = _pcn_step(state, 1.0, rng)
            infos.append(again)
        if is_worthwhile and settings.is_first_try:
            return state, infos
        state, more = local(state, settings, rng)
        return state, infos + more

    return kernel


def pcn(state: State, settings: Settings, rng: np.random.Generator) -> Moved:
    infos = []
    for _ in range(ceil(_PCN_STEPS * settings.length)):
        state, info = _pcn_step(state, settings.step_size, rng)
        infos.append(info._replace(step_size=settings.step_size))
    return state, infos


def hmc(state: State, settings: Settings, rng: np.random.Generator) -> Moved:
    n_steps = min(ceil(settings.length / settings.step_size), _MOST_LEAPFROGS)
    step_size = min(settings.step_size, settings.length / n_steps)
    level = rng.random(state.position.shape[1])
    is_short = level < _SHORT_SHARE
    usual = 1 + _STEP_JITTER * (2 * level - 1)
    steps = step_size * np.where(is_short, _SHORTEST ** (level / _SHORT_SHARE), usual)
    state, end, released, diverged = _leapfrog(state, steps, n_steps, rng)
    state, info = _metropolis(state, end, released, rng)
    # A shorter step would not avoid a wall, so those rejections must not tune it.
    hit_wall = np.isinf(end.log_density) & ~diverged
    counted = info.is_accepted[0, ~(is_short | hit_wall)]
    if len(counted):
        info = info._replace(acceptance=counted.mean(), step_size=step_size)
    return state, [info._replace(divergences=int(diverged.sum()))]


def diverges(state: State, step_size: float, rng: np.random.Generator) -> np.ndarray:
    """Where the posterior is too sharp even for the shortest steps that ``hmc`` takes."""
    return _leapfrog(state, np.full(state.position.shape[1], step_size * _SHORTEST), 3, rng)[3]


def non_centred(centred: Kernel) -> Kernel:
    def kernel(state: State, settings: Settings, rng: np.random.Generator) -> Moved:
        density, other = state.target.density, state.target.standardised()
        if other is None:
            return centred(state, settings, rng)
        moved, infos = centred(State.at(other, density.standardise(state.position)), settings, rng)
        back = State.at(state.target, density.centre(moved.position))
        return _merged(np.isfinite(back.log_density + moved.log_density), back, state), infos

    return kernel


def jump(state: State, settings: Settings, rng: np.random.Generator) -> Moved:
    """Redraw each arm's variables, then one shared coordinate, then a small block whole."""
    density, everything = state.target.density, np.arange(len(state.position))
    shared, plans = everything, []
    if density.local.size and state.target.is_separable:
        shared, local = np.split(everything, [density.shared.size])
        by_arm = local.reshape(density.local.size, -1)
        is_whole = len(by_arm) <= _LARGEST_JUMP and rng.random() < 0.5
        plans.append((by_arm[:, None] if is_whole else by_arm[None], True))
    if len(shared):
        plans.append((shared[None, :, None], False))
        if 1 < len(everything) <= _LARGEST_JUMP:
            plans.append((everything[:, None, None], False))
    infos = []
    for options, is_by_arm in plans:
        state, info = _redraw(state, options, is_by_arm, settings.memory, rng)
        infos.append(info)
    return state, infos


def reflect(state: State, settings: Settings, rng: np.random.Generator) -> Moved:
    """Mirror half the particles in the point midway between two clusters of the other half."""
    halves, position = np.split(state.position, 2, axis=1), state.position.copy()
    for own, other in zip(np.split(position, 2, axis=1), halves[::-1], strict=True):
        if (is_above := clusters(other)) is not None:
            sums = other[:, is_above].mean(axis=1) + other[:, ~is_above].mean(axis=1)
            np.copyto(own, sums[:, None] - own, where=rng.random(own.shape[1]) < 0.5)
    if np.array_equal(position, state.position):
        return state, []
    state, info = _metropolis(state, State.at(state.target, position), 0.0, rng)
    return state, [info]


def _redraw(
    state: State, options: np.ndarray, is_by_arm: bool, memory: np.ndarray, rng: np.random.Generator
) -> tuple[State, Info]:
    """``options`` is (coordinate, option, site). At each site, each particle redraws one option."""
    target, n, n_sites = state.target, state.position.shape[1], options.shape[2]
    ends = memory[options[0]].cumsum(axis=0)[..., None]
    option = (rng.random((n_sites, n)) * ends[-1] >= ends[:-1]).sum(axis=0)
    chosen, groups = (
        option * n_sites + np.arange(n_sites)[:, None],
        options.reshape(len(options), -1),
    )
    fixed, is_discrete = landmarks(target.density)[target.block], target.density.is_discrete
    new, log_ratio = propose(
        state.position[groups], fixed[groups], is_discrete[groups], chosen, rng
    )
    position, cells = state.position.copy(), (groups[:, chosen], np.arange(n))
    position[cells] = new
    proposal = State.at(target, position)
    if not is_by_arm:
        return _metropolis(state, proposal, log_ratio[0], rng)
    # Given the shared variables the arms are independent, so each is accepted on its own.
    info = _accept(proposal.terms[1:] - state.terms[1:] + log_ratio, rng)
    accepted = info.is_accepted
    position[cells] = np.where(accepted, new, state.position[cells])
    terms = np.vstack([state.terms[:1], np.where(accepted, proposal.terms[1:], state.terms[1:])])
    return State(target, position, terms, None, state.metric), info


def _pcn_step(state: State, step_size: float, rng: np.random.Generator) -> tuple[State, Info]:
    state, metric = _with_metric(state)
    smooth = state.target.density.smooth
    current = metric.whiten(state.position[smooth])
    (size, n), radius = current.shape, np.square(current).sum(axis=0)
    nu = 4.0 + 2 * size  # The tails must lighten with the dimension, or few draws are accepted.
    if step_size == 1:
        variance = nu / rng.chisquare(nu, n)
    else:
        variance = (nu + radius) / rng.chisquare(nu + size, n)
    noise = step_size * np.sqrt(variance) * rng.standard_normal(current.shape)
    proposed = sqrt(1 - step_size**2) * current + noise
    log_ratio = (nu + size) / 2 * np.log((nu + np.square(proposed).sum(axis=0)) / (nu + radius))
    position = state.position.copy()
    position[smooth] = metric.colour(proposed)
    return _metropolis(state, State.at(state.target, position), log_ratio, rng)


def _leapfrog(
    state: State, steps: np.ndarray, n_steps: int, rng: np.random.Generator
) -> tuple[State, State, np.ndarray, np.ndarray]:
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
    end = State(target, position, target.terms(position), gradient)
    fall = np.nan_to_num(state.log_density - end.log_density, posinf=0.0)
    return state, end, released, ~(fall - released < _DIVERGENT_ENERGY)


def _with_metric(state: State) -> tuple[State, Metric]:
    if state.metric is not None:
        return state, state.metric
    density, gradient = state.target.density, state.gradient
    if gradient is None and density.gradient is not None:
        gradient = state.target.gradient(state.position)
    slopes = None if gradient is None else gradient[density.smooth]
    metric = Metric(state.position[density.smooth], slopes)
    return state._replace(gradient=gradient, metric=metric), metric


def _metropolis(
    state: State, proposal: State, log_ratio: np.ndarray | float, rng: np.random.Generator
) -> tuple[State, Info]:
    info = _accept((proposal.log_density - state.log_density + log_ratio)[None], rng)
    return _merged(info.is_accepted, proposal, state), info


def _accept(gains: np.ndarray, rng: np.random.Generator) -> Info:
    is_accepted = gains > -rng.standard_exponential(gains.shape)
    return Info(gains, is_accepted, is_accepted.mean())


def _merged(is_new: np.ndarray, new: State, old: State) -> State:
    position, terms, gradient = (
        None if own is None or other is None else np.where(is_new, own, other)
        for own, other in zip(new[1:4], old[1:4], strict=True)
    )
    return State(old.target, position, terms, gradient, old.metric)  # type: ignore[arg-type]
