"""One step of an SMC sampler (Del Moral, Doucet and Jasra 2006, "Sequential Monte Carlo samplers").

Uneven weights are traded for copies by systematic resampling. Sweeps of kernels then move the
copies apart, until they have forgotten where they began and the population has stopped drifting.
The mean of the weights estimates the ratio of the new target's normalising constant to the old's.
"""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np

from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.engine import MOST_ITERATIONS
from bayesbandit.inference.reuse import normalised, systematic
from bayesbandit.inference.smc.kernels import Evaluated, Info, Kernel, Settings, pcn_proposal
from bayesbandit.inference.smc.proposals import PARTICLES_PER_DIMENSION, Whitening, clusters
from bayesbandit.inference.smc.tuning import Mixing, Tuning

FORGOTTEN = 0.3  # A memory that leaves under a tenth of the variance of the ancestors' error.
STUCK = 0.8  # A memory that, when it has stopped falling, shows a barrier.
# At equilibrium a proposal gains g nats with probability at most exp(-g), so a gain of this many
# shows mass that the particles did not represent.
DISCOVERY = 20.0
_MOST_JUMPS = 8  # In one sweep, by when they cost about as much as a trajectory.
_PATIENCE, _STALLED = 10, 0.9  # After 10 sweeps, give up unless the last 5 cut the memory by 10%.


class Kernels(NamedTuple):
    """The ``local`` ones take turns, and are tuned toward ``acceptance``. The ``routine`` ones
    follow in every sweep, and ``jumps`` where there are modes or the others are slow."""

    local: tuple[Kernel, ...]
    acceptance: float
    routine: tuple[Kernel, ...]
    jumps: tuple[Kernel, ...]
    landmarks: np.ndarray
    has_peaks: bool  # The watch's, between which a longer trajectory would not cross.
    dear: tuple[Kernel, ...] = ()  # For every other sweep.


class Particles(NamedTuple):
    """Particles as the last step left them, shaped (coordinate, particle).

    ``redundancy`` is by how much shared ancestry inflates the variance of an average, less one.
    ``is_multimodal`` is set for good once they or their ancestors may have stood in several modes.
    ``state`` saves evaluating the same target at them again.
    """

    position: np.ndarray
    tuning: Tuning
    is_multimodal: bool
    redundancy: float = 0.0
    state: Evaluated | None = None

    @property
    def size(self) -> int:
        return self.position.shape[1]


class Statistics(NamedTuple):
    """What some steps did. Evaluations are for each particle, and ``memory`` is the last step's."""

    log_evidence: float = 0.0
    tempering_steps: int = 0
    density_evaluations: int = 0
    gradient_evaluations: int = 0
    sweeps: int = 0
    proposals: int = 0
    accepted: float = 0.0
    divergences: int = 0
    discoveries: int = 0
    memory: float = 0.0
    is_settled: bool = True

    def then(self, later: "Statistics") -> "Statistics":
        totals = self._fields[: self._fields.index("memory")]
        return later._replace(**{n: getattr(self, n) + getattr(later, n) for n in totals})


type Result = tuple[Particles, Statistics]


@np.errstate(all="ignore")
def step(
    particles: Particles,
    log_weights: np.ndarray,
    target: Target,
    kernels: Kernels,
    rng: np.random.Generator,
    *,
    size: int | None = None,
    goal: float = FORGOTTEN,
    searches: int = 0,
) -> Result:
    """Resample to ``size``, jump ``searches`` times, and move until memory is below ``goal``."""
    _, log_mean, share = normalised(log_weights)
    (position, tuning, is_multimodal, redundancy, state), n = particles, len(log_weights)
    size, counts_before = size or n, target.evaluations.copy()
    if size != n or log_weights.any():
        # Shuffling first makes the two halves alike, and leaves copies side by side.
        order = rng.permutation(n)
        position = position[:, order[systematic(log_weights[order], size, rng)]]
    if state is None or state.target is not target or state.position is not position:
        state = Evaluated.at(target, position)

    mixing, total, memories = Mixing(state), Statistics(log_mean), list[float]()
    for sweep in range(MOST_ITERATIONS):
        turn = (tuning.first + sweep) % len(kernels.local)
        settings = Settings(
            tuning.step_sizes[turn], tuning.length, sweep < len(kernels.local), kernels.landmarks
        )
        state, infos = kernels.local[turn](state, settings, rng)
        tuning = tuning.after_kernel(turn, infos[-1], kernels.acceptance)
        repeats = min(is_multimodal + sweep // 2, _MOST_JUMPS) + (0 if sweep else searches)
        for jump in kernels.dear * (sweep % 2) + (kernels.jumps * repeats or kernels.routine):
            state, jumps = jump(state, settings, rng)
            infos += jumps
        total = total.then(_of_sweep(infos, *mixing.observe(state)))
        memories.append(total.memory)
        has_stalled = sweep >= _PATIENCE and total.memory > _STALLED * memories[-_PATIENCE // 2]
        if total.is_settled and (total.memory < goal or has_stalled):
            break
        state = state._replace(metric=None)
        if not (kernels.has_peaks or mixing.is_held_by_energy()):
            tuning = tuning.after_sweep(memories)

    counts, tuning = target.evaluations - counts_before, tuning.after_step(particles.tuning, turn)
    total = total._replace(
        density_evaluations=counts["density"], gradient_evaluations=counts["gradient"]
    )
    redundancy = total.memory**2 * max((redundancy + 1 / share) * size / n - 1, 0.0)
    is_multimodal = is_multimodal or total.memory > STUCK or clusters(state.position) is not None
    return Particles(state.position, tuning, is_multimodal, redundancy, state), total


def _of_sweep(infos: list[Info], memory: float, has_drifted: bool) -> Statistics:
    discoveries = sum(info.gain > DISCOVERY for info in infos)
    return Statistics(
        sweeps=1,
        proposals=len(infos),
        accepted=sum(info.acceptance for info in infos),
        divergences=sum(info.divergences for info in infos),
        discoveries=discoveries,
        memory=memory,
        is_settled=not (has_drifted or discoveries),
    )


_MOST_PROPOSALS = 12  # By then they have cost half as much as the whole sampler's move.
_LEAST_FITTED = 64  # Gradients cost most, and a fit that uses them needs few particles.


@np.errstate(all="ignore")
def move_together(
    targets: Sequence[Target],
    position: np.ndarray,
    log_density: np.ndarray,
    log_weights: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Resample many populations, and move them by independent draws from a fit to each.

    This is the cheapest move there is: a proposal costs one density, and an accepted one owes
    nothing to its ancestor (Chopin 2002). Returns the particles, their log densities, and whether
    each population has mixed. ``position`` is shaped (population, coordinate, particle).
    """
    (n_populations, size, n), order = position.shape, rng.permutation(position.shape[-1])
    weights = np.exp(log_weights[:, order]).cumsum(axis=1)
    levels = (np.arange(n) + rng.random((n_populations, 1))) / n
    kept = order[np.array([*map(np.searchsorted, weights[:, :-1] / weights[:, -1:], levels)])]
    position = np.take_along_axis(position, kept[:, None], axis=2)
    log_density = np.take_along_axis(log_density, kept, axis=1)

    n_fitted = min(max(2 * (PARTICLES_PER_DIMENSION + 1) * size, _LEAST_FITTED), n)
    some = position[..., ((np.arange(n_fitted) + 0.5) * n / n_fitted).astype(int)]
    metric = Whitening(
        some, np.array([t.gradient(own) for t, own in zip(targets, some, strict=True)])
    )
    has_stayed, has_mixed = np.ones(kept.shape, bool), np.zeros(n_populations, bool)
    active = np.arange(n_populations)
    for _ in range(_MOST_PROPOSALS):
        own, current = metric[active], position[active]
        proposed, log_ratio = pcn_proposal(own.whiten(current), 1.0, rng)
        proposed = own.colour(proposed)
        pairs = zip(active.tolist(), proposed, strict=True)
        new = np.array([targets[i].log_density(points) for i, points in pairs])
        gains = new - log_density[active] + log_ratio
        is_accepted = gains > -rng.standard_exponential(gains.shape)
        position[active] = np.where(is_accepted[:, None], proposed, current)
        log_density[active] = np.where(is_accepted, new, log_density[active])
        has_stayed[active] &= ~is_accepted
        is_usual = ~(gains > DISCOVERY).any(axis=1)
        # A particle in a tail is slow to accept, and √n copies of it would halve the ESS.
        heights, copies = np.sort(log_density[active]), isqrt(n)
        is_spread = (heights[:, copies:] > heights[:, :-copies]).all(axis=1)
        has_mixed[active] = is_usual & is_spread & (has_stayed[active].mean(axis=1) < FORGOTTEN)
        if not len(active := active[is_usual & ~has_mixed[active]]):
            break
    return position, log_density, has_mixed
