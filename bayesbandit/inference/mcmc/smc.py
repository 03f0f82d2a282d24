"""One step of an SMC sampler (Del Moral, Doucet and Jasra 2006, "Sequential Monte Carlo samplers").

Uneven weights are traded for copies by systematic resampling. Sweeps of kernels then move the
copies apart, until they have forgotten where they began and the population has stopped drifting.
The mean of the weights estimates the ratio of the new target's normalising constant to the old's.
"""

from math import log
from typing import NamedTuple

import numpy as np

from bayesbandit.inference.mcmc.kernels import Info, Kernel, Settings, State
from bayesbandit.inference.mcmc.mixing import Mixing
from bayesbandit.inference.mcmc.proposals import clusters
from bayesbandit.inference.mcmc.tuning import Tuning
from bayesbandit.problem.density.blocks import Target

FORGOTTEN = 0.3  # A memory that leaves under a tenth of the variance of the ancestors' error.
STUCK = 0.8  # A memory that, when it has stopped falling, shows a barrier.
_MOST_SWEEPS = 100  # Enough to drift to the end of the floats, where tied rewards send a scale.
_MOST_JUMPS = 8  # In one sweep, by when they cost about as much as a trajectory.
_PATIENCE, _STALLED = 10, 0.9  # After 10 sweeps, give up unless the last 5 cut the memory by 10%.


class Kernels(NamedTuple):
    """The ``local`` ones take turns, and are tuned toward ``acceptance``."""

    local: tuple[Kernel, ...]
    acceptance: float
    jumps: tuple[Kernel, ...]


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
    state: State | None = None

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
    unsettled_sweeps: int = 0
    proposals: int = 0
    accepted: float = 0.0
    divergences: int = 0
    discoveries: int = 0
    memory: float = 0.0
    is_settled: bool = True

    @classmethod
    def of_sweep(cls, infos: list[Info], mixing: Mixing) -> "Statistics":
        return cls(
            sweeps=1,
            unsettled_sweeps=not mixing.is_settled,
            proposals=len(infos),
            accepted=sum(info.acceptance for info in infos),
            divergences=sum(info.divergences for info in infos),
            discoveries=mixing.has_discovered,
            memory=mixing.memories[-1],
            is_settled=mixing.is_settled,
        )

    def then(self, later: "Statistics") -> "Statistics":
        totals = self._fields[: self._fields.index("memory")]
        return later._replace(**{n: getattr(self, n) + getattr(later, n) for n in totals})


type Result = tuple[Particles, Statistics]


def normalised(log_weights: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Weights that sum to one, the log of their former mean, and their ESS as a share."""
    top = log_weights.max()
    if not -np.inf < top < np.inf:
        return np.zeros(len(log_weights)), -np.inf, 0.0
    weights = np.exp(log_weights - top)
    total = weights.sum()
    return (
        weights / total,
        top + log(total / len(weights)),
        total**2 / (weights @ weights * len(weights)),
    )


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
    weights, log_mean, share = normalised(log_weights)
    (position, tuning, is_multimodal, redundancy, state), n = particles, len(weights)
    size, counts_before = size or n, target.evaluations.copy()
    if size != n or log_weights.any():
        # Shuffling first makes the two halves alike, and leaves copies side by side.
        order, levels = rng.permutation(n), (np.arange(size) + rng.random()) / size
        position = position[:, order[weights[order].cumsum()[:-1].searchsorted(levels, "right")]]
    if state is None or state.target is not target or state.position is not position:
        state = State.at(target, position)

    mixing, total = Mixing(state), Statistics(log_mean)
    memories, always_jumps = mixing.memories, is_multimodal or target.density.can_ignore_outliers
    for sweep in range(_MOST_SWEEPS):
        turn, is_first_try = (tuning.first + sweep) % len(kernels.local), sweep < len(kernels.local)
        memory = mixing.correlations**2
        settings = Settings(tuning.step_sizes[turn], tuning.length, memory, is_first_try)
        state, local = kernels.local[turn](state, settings, rng)
        tuning, jumps = tuning.after_kernel(turn, local[-1], kernels.acceptance), []
        repeats = min(always_jumps + sweep // 2, _MOST_JUMPS) + (0 if sweep else searches)
        for kernel in kernels.jumps * repeats:
            state, infos = kernel(state, settings, rng)
            jumps += infos
        mixing.observe(state, local, jumps)
        total = total.then(Statistics.of_sweep(local + jumps, mixing))
        has_stalled = sweep >= _PATIENCE and memories[-1] > _STALLED * memories[-_PATIENCE // 2]
        if mixing.is_settled and (memories[-1] < goal or has_stalled):
            break
        state, tuning = state._replace(metric=None), tuning.after_sweep(memories)

    counts, tuning = target.evaluations - counts_before, tuning.after_step(particles.tuning, turn)
    redundancy = memories[-1] ** 2 * max((redundancy + 1 / share) * size / n - 1, 0.0)
    is_multimodal = is_multimodal or memories[-1] > STUCK or clusters(state.position) is not None
    counted = Statistics(**counts).then(total)
    return Particles(state.position, tuning, is_multimodal, redundancy, state), counted
