"""Draws for a look: a population that is grown, and then moved again for each batch.

A chain forks the live population, and forgets it with a random stream of its own. That is right
only if the live one has all the mass. Where it may lack a mode, or the moves cannot be shown to
mix, the chain is a fit from the prior instead.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayesbandit.inference.density.blocks import Density
from bayesbandit.inference.posterior import Draws, prior_chain
from bayesbandit.inference.smc.kernels import State, diverges
from bayesbandit.inference.smc.population import Population
from bayesbandit.inference.smc.sampler import Sampler
from bayesbandit.inference.smc.smc import Particles, Result, Statistics
from bayesbandit.inference.smc.tempering import HALF_FORGOTTEN, CollapseError
from bayesbandit.model.problem import Problem
from bayesbandit.schema.rows import Rows

_BATCH = 1000  # Four chains then give a first estimate of P(best) to within 0.008.
_LARGE_BLOCK = 60  # Up to here half a batch is enough for tempering, which is most of a fit's work.
_COUNTS = "sweeps", "tempering_steps", "divergences", "density_evaluations", "gradient_evaluations"
_MOST_SWEEPS = 8  # For every particle to leave its ancestor. Four cost as much as one batch.
_LEAST_ESS = 250  # Four independent fits then weigh even stuck modes to within 0.016.


class Chain(Iterator[Draws]):
    """For each block's rows, a fork of its population in ``live``, or a fit from the prior."""

    def __init__(
        self, density: Density, rows: dict[int, Rows], live: list[Population], seed: int
    ) -> None:
        self._density, self._rng = density, np.random.default_rng(seed)
        self._blocks: dict[int, Result] = {}
        self._has_begun, self._starts = False, None
        for block, own in rows.items():
            sampler = Sampler(density, block, _LEAST_ESS, self._rng)
            if not (found := live and _fork(live[block], sampler, own)):
                if self._starts is None:
                    n = _BATCH if density.block_size > _LARGE_BLOCK else _BATCH // 2
                    self._starts = density.draw_reference(n, self._rng)
                found = sampler.fit(own, self._starts[block], _BATCH)
            self._blocks[block] = found
        self.log_evidence = sum(info.log_evidence for _, info in self._blocks.values())

    @np.errstate(all="ignore")
    def __next__(self) -> Draws:
        density, total, ess = self._density, Statistics(), float(_BATCH)
        position = np.empty((len(density.blocks), density.block_size, _BATCH))
        if len(self._blocks) < len(position):
            position = density.draw_reference(_BATCH, self._rng)
        log_density, diverging = np.zeros(_BATCH), np.zeros(_BATCH, dtype=bool)
        for block, (particles, info) in self._blocks.items():
            if self._has_begun and particles.state:
                sampler = Sampler(density, block, _LEAST_ESS, self._rng)
                moved = sampler.step(particles, np.zeros(particles.size), particles.state.target)
                particles, info = self._blocks[block] = moved
            assert particles.state is not None
            thinned = slice(None, None, particles.size // _BATCH)
            position[block] = particles.position[:, thinned]
            log_density += particles.state.log_density[thinned]
            if info.divergences:
                diverging |= self._diverges(particles.state, particles.tuning.step_sizes)[thinned]
            total = total.then(info)
            ess = min(ess, _BATCH / (1 + particles.redundancy / thinned.step))
        self._has_begun = True
        stats = {
            "acceptance_rate": total.accepted / max(total.proposals, 1),
            "ess": ess,
            "from_prior": self._starts is not None,
            **{name: getattr(total, name) for name in _COUNTS},
        }
        by_draw = {name: np.full(_BATCH, value) for name, value in stats.items()}
        by_draw |= {"lp": log_density, "diverging": diverging}
        return Draws(density.parameters(position), by_draw, _BATCH / ess - 1)

    def _diverges(self, state: State, step_sizes: tuple[float, ...]) -> np.ndarray:
        """Where even very short steps diverge, in both forms if the model has two."""
        diverging = diverges(state, step_sizes[0], self._rng)
        if diverging.any() and (other := state.target.standardised()):
            state = State.at(other, self._density.standardise(state.position))
            diverging &= diverges(state, step_sizes[1], self._rng)
        return diverging


def chain_from(problem: Problem, live: list[Population], index: int, seed: int) -> Iterator[Draws]:
    rows = blocks_to_fit(problem, {p.block: own for p in live if len(own := p.all_rows())})
    return Chain(problem.density, rows, live, seed) if rows else prior_chain(problem, index, seed)


def blocks_to_fit(problem: Problem, rows: dict[int, Rows]) -> dict[int, Rows]:
    """A block without rows needs a sampler only if its prior cannot be drawn from."""
    blocks = rows if problem.prior.is_reference else range(len(problem.density.blocks))
    return {block: rows.get(block, problem.no_rows) for block in blocks}


def _fork(live: Population, sampler: Sampler, rows: Rows) -> Result | None:
    if live.may_lack_mass(rows):
        return None

    def has_ancestors(particles: Particles) -> bool:
        return bool(np.isin(particles.position[0], live.points[0]).any())

    with suppress(CollapseError):
        # Every fork has the same ancestors. Leaving them is cheaper before the fork has grown.
        small = replace(sampler, least_ess=0)
        particles, total = small.move(live.particles, live.log_weights, rows)
        while total.sweeps < _MOST_SWEEPS and has_ancestors(particles):
            # Independent draws are cheapest, but slowest to move a particle out in a tail.
            small = replace(small, is_local=total.sweeps >= _MOST_SWEEPS / 2)
            particles, info = small.move(particles, np.zeros(particles.size), rows)
            total = total.then(info)
        particles, info = sampler.search(particles, np.zeros(particles.size), rows, _BATCH)
        has_mixed, total = max(total.memory, info.memory) < HALF_FORGOTTEN, total.then(info)
        if has_mixed and not (
            total.discoveries or particles.is_multimodal or has_ancestors(particles)
        ):
            return particles, total
    return None
