"""Draws for a look, block by block: from the mode, from the live particles, or from the prior.

Importance sampling at the mode is cheapest, where it is vouched for. Otherwise a chain forks the
live population, forgets it with a random stream of its own, and is moved again for each batch. That
is right only if the live one has all the mass. Where it may lack a mode, or the moves cannot be
shown to mix, the chain is a fit from the prior instead.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesbandit.inference import laplace
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.engine import CHAIN_DRAWS, N_CHAINS, TOLERANCE, Chains, Draws, Refit
from bayesbandit.inference.reuse import DEAR_TOLERANCE, redundancy, systematic
from bayesbandit.inference.smc.kernels import Evaluated, diverges
from bayesbandit.inference.smc.particles import CHEAP_ROWS, Cloud, by_block, n_particles, weighted
from bayesbandit.inference.smc.sampler import HALF_FORGOTTEN, CollapseError, Sampler
from bayesbandit.inference.smc.smc import Particles, Result, Statistics
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Rows

_BATCH = CHAIN_DRAWS  # Four chains then give a first estimate of P(best) to within 0.008.
_COUNTS = "sweeps", "tempering_steps", "divergences", "density_evaluations", "gradient_evaluations"
_MOST_SWEEPS = 8  # For every particle to leave its ancestor. Four cost as much as one batch.
_LEAST_ESS = _BATCH // 4  # Four independent fits then weigh even stuck modes to within 0.016.
_HEAVIEST = 5  # The mean weight of the posterior's own draws, were the proposal to miss no mass.


class _Part(NamedTuple):
    """One block's share of a batch."""

    position: np.ndarray
    log_density: np.ndarray
    redundancy: float
    info: Statistics
    diverging: np.ndarray | bool = False
    from_prior: bool = False


class _Proposal(NamedTuple):
    """A Gaussian at the mode, with the first batch of weighted draws, which vouched for it."""

    gaussian: laplace.Gaussian
    first: tuple[np.ndarray, np.ndarray, np.ndarray]


def chains_of(density: Density, cloud: Cloud | None, rows: Rows, seed: int) -> Chains:
    """For one replication and its rows. Without a cloud, each chain starts from the prior."""
    blocks = by_block(density, rows)
    if not density.prior.is_reference:
        blocks = {block: blocks.get(block, rows[:0]) for block in range(len(density.blocks))}
    rng = generator(seed, "proposals")
    proposals = {block: _proposal(density, cloud, block, own, rng) for block, own in blocks.items()}

    def batches(chain: int) -> Iterator[Draws]:
        rng, parts = generator(seed, chain), {}
        for block, own in blocks.items():
            if proposal := proposals[block]:
                parts[block] = _weighed(Target(density, block, own), proposal, chain, rng)
            else:
                peaks = cloud.populations[block].peaks if cloud else None
                parts[block] = _moved(
                    Sampler(density, block, _LEAST_ESS, rng, peaks=peaks), cloud, own
                )
        while True:
            yield _joined(density, {block: next(own) for block, own in parts.items()}, rng)

    return Chains(batches, TOLERANCE if len(rows) <= CHEAP_ROWS else DEAR_TOLERANCE)


def refit(density: Density, rows: Rows, seed: int) -> Refit:
    batches = chains_of(density, None, rows, seed).batches
    fits = [next(batches(chain)) for chain in range(N_CHAINS)]
    return Refit.pooled([f.parameters for f in fits], [f.stats["log_evidence"][0] for f in fits])


def may_have_modes(density: Density, cloud: Cloud, block: int) -> bool:
    population = cloud.populations[block]
    return density.may_have_modes or population.is_in_doubt or population.particles.is_multimodal


def _proposal(
    density: Density, cloud: Cloud | None, block: int, rows: Rows, rng: np.random.Generator
) -> _Proposal | None:
    if cloud is None:
        # Only here is the evidence read, for which the prior's constant must be known.
        draws = (
            density.draw_reference(_LEAST_ESS, rng)[block] if density.prior.is_normalised else None
        )
    else:
        is_plain = not (cloud.populations[block].particles.is_multimodal)
        draws = cloud.some(block, _LEAST_ESS) if is_plain else None
    if draws is None or not (gaussian := laplace.proposal_for(density, block, rows, draws, rng)):
        return None
    first = gaussian.weighted(Target(density, block, rows), _BATCH, rng)
    if cloud is not None:
        # Weights say nothing of where the proposal never goes. The live particles have been there.
        n = cloud.log_density.shape[1]
        own = cloud.log_density[block] - gaussian.log_proposal(cloud.points[block, :, :n])
        excess = special.logsumexp(own + cloud.scores[block, :n]) - special.logsumexp(first[2])
        if not excess < np.log(_HEAVIEST * n / _BATCH):
            return None
    return _Proposal(gaussian, first) if laplace.is_vouched_for(first[2]) else None


def _weighed(
    target: Target, proposal: _Proposal, chain: int, rng: np.random.Generator
) -> Iterator[_Part]:
    for position in count():
        points, log_density, log_weights = (
            proposal.gaussian.weighted(target, _BATCH, rng) if chain or position else proposal.first
        )
        chosen = systematic(log_weights, _BATCH, rng)
        info = Statistics(special.logsumexp(log_weights, b=1 / _BATCH), density_evaluations=1)
        yield _Part(points[:, chosen], log_density[chosen], redundancy(chosen), info)


def _moved(sampler: Sampler, cloud: Cloud | None, rows: Rows) -> Iterator[_Part]:
    density, rng = sampler.density, sampler.rng
    found = _fork(cloud, sampler, rows) if cloud else None
    if from_prior := found is None:
        # Tempering is most of a fit's work, and can as a rule do with half a batch.
        n = int(np.clip(n_particles(density), _BATCH // 2, _BATCH))
        found = sampler.fit(rows, sampler.draw_reference(n), _BATCH)
    assert found is not None
    particles, info = found
    while True:
        state, thinned = particles.state, slice(None, None, particles.size // _BATCH)
        assert state is not None
        diverging = np.zeros(_BATCH, bool)
        if info.divergences:
            diverging = _diverges(state, particles.tuning.step_sizes, rng)[thinned]
        position, log_density = particles.position[:, thinned], state.log_density[thinned]
        excess = particles.redundancy / thinned.step
        yield _Part(position, log_density, excess, info, diverging, from_prior)
        # What a particle remembers from batch to batch shows in the look's own error.
        even = np.zeros(particles.size)
        try:
            particles, info = sampler.step(particles, even, state.target, goal=HALF_FORGOTTEN)
        except CollapseError:
            yield from _moved(sampler, None, rows)


def _joined(density: Density, parts: dict[int, _Part], rng: np.random.Generator) -> Draws:
    """A block with no rows has draws of its prior."""
    position, total = np.empty((len(density.blocks), density.block_size, _BATCH)), Statistics()
    if len(parts) < len(position):
        position = density.draw_reference(_BATCH, rng)
    for block, part in parts.items():
        position[block], total = part.position, total.then(part.info)
    excess = max((part.redundancy for part in parts.values()), default=0.0)
    stats = {
        "lp": sum(part.log_density for part in parts.values()),
        "diverging": np.any(
            [part.diverging | np.zeros(_BATCH, bool) for part in parts.values()], 0
        ),
        "acceptance_rate": total.accepted / max(total.proposals, 1),
        "ess": _BATCH / (1 + excess),
        "from_prior": any(part.from_prior for part in parts.values()),
        **{name: getattr(total, name) for name in ("log_evidence", *_COUNTS)},
    }
    by_draw = {name: np.full(_BATCH, value) for name, value in stats.items()}
    return Draws(density.parameters(position), by_draw, excess)


@np.errstate(all="ignore")
def _diverges(
    state: Evaluated, step_sizes: tuple[float, ...], rng: np.random.Generator
) -> np.ndarray:
    """Where even very short steps diverge, in both forms if the model has two."""
    diverging = diverges(state, step_sizes[0], rng)
    if diverging.any() and (other := state.target.standardised()):
        state = Evaluated.at(other, state.target.density.standardise(state.position))
        diverging &= diverges(state, step_sizes[1], rng)
    return diverging


def _fork(cloud: Cloud, sampler: Sampler, rows: Rows) -> Result | None:
    density, population = sampler.density, cloud.populations[sampler.block]
    # Jumps can weigh the modes that the watch has found, and those of single numbers.
    can_weigh = sampler.peaks is not None and not density.may_have_modes
    can_weigh |= density.has_modes_by_arm and not population.is_in_doubt
    if may_have_modes(density, cloud, sampler.block) and not can_weigh:
        return None
    live, log_weights = weighted(density, cloud, sampler.block, rows)

    def has_ancestors(particles: Particles) -> bool:
        return bool(np.isin(particles.position[0], live.position[0]).any())

    with suppress(CollapseError):
        # Every fork has the same ancestors. Leaving them is cheaper before the fork has grown.
        small = replace(sampler, least_ess=0)
        particles, total = small.move(live, log_weights, rows)
        while total.sweeps < _MOST_SWEEPS and has_ancestors(particles):
            # Independent draws are cheapest, but slowest to move a particle out in a tail.
            small = replace(small, is_local=total.sweeps >= _MOST_SWEEPS / 2)
            particles, info = small.move(particles, np.zeros(particles.size), rows)
            total = total.then(info)
        particles = small.among_peaks(particles, rows) if particles.is_multimodal else particles
        particles, info = sampler.search(particles, np.zeros(particles.size), rows, _BATCH)
        has_mixed, total = max(total.memory, info.memory) < HALF_FORGOTTEN, total.then(info)
        has_news = sampler.peaks is None and (
            total.discoveries or particles.is_multimodal > can_weigh
        )
        if has_mixed and not (has_news or has_ancestors(particles)):
            return particles, total
    return None
