"""The posterior of a model with no closed form: a population for each block."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from bayesbandit.inference.mcmc.fitting import FreshChain, draw_reference, rows_by_block
from bayesbandit.inference.mcmc.population import Population
from bayesbandit.inference.posterior import Draws, Posterior, Refit, prior_chain
from bayesbandit.problem.density.blocks import Target
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.rows import Rows
from bayesbandit.randomness import derived_seed

_LEAST_PARTICLES, _MOST_PARTICLES = 256, 1024
# Up to this many distinct rows, a population is moved after a fixed number of rounds. Beyond it
# the interval grows with the cost of a move.
_CHEAP_ROWS = 512
_REFITS = 4


class ParticlePosterior(Posterior):
    """Even weights do not keep particles fresh: an arm that none of them favours would starve.

    So a population also wears with use, and is moved once it has served half as many draws as it
    has particles. ``_clock`` counts updates, and draws beyond the first after each.
    """

    inference, is_exact = "mcmc", False

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        super().__init__(problem, replications, rng)
        self._rng = rng
        self._density = density = problem.density
        n = int(np.clip(8 * density.block_size, _LEAST_PARTICLES, _MOST_PARTICLES))
        empty = Rows.empty(problem.contexts.layout.size)
        self._populations = [
            Population.from_prior(density, block, draws, empty, rng)
            for _ in range(replications)
            for block, draws in enumerate(draw_reference(density, n, rng))
        ]
        self._clock = (0, 0.0)
        self._moved_at = [self._clock] * len(self._populations)
        self._has_drawn = False

    def update(self, rows: Rows) -> None:
        n_blocks = len(self._density.blocks)
        self._clock, self._has_drawn = (self._clock[0] + rows.shape[1], self._clock[1]), False
        for replication in range(len(rows)):
            table = rows[replication]
            if len(table) == 1:
                by_block = {int(table.arm[0]) if n_blocks > 1 else 0: table.copy()}
            else:
                by_block = rows_by_block(self._density, table.merged())
            for block, own in by_block.items():
                index = replication * n_blocks + block
                self._put(index, self._populations[index].updated(own, self._rng))

    def fade(self, factor: float) -> None:
        # Weights cannot widen a population beyond its furthest particle, so fading wears it too.
        self._clock = self._clock[0], self._clock[1] + 2 * _LEAST_PARTICLES * (1 - factor)
        for index, population in enumerate(self._populations):
            self._put(index, population.faded(factor, self._rng))

    def draw_parameters(self, n: int) -> np.ndarray:
        self._wear(n)
        return self._density.parameters(self._pick(self._rng, n)).reshape(self.replications, n, -1)

    def fork(self, rng: np.random.Generator) -> Self:
        twin = copy.copy(self)
        twin._rng, twin._populations = rng, self._populations.copy()
        # It starts unworn, so that a few draws from it move nothing.
        twin._moved_at, twin._has_drawn = [self._clock] * len(self._populations), False
        return twin

    def chain(self, seed: int) -> Iterator[Draws]:
        rows = self._rows()
        if self.problem.prior.is_reference and not len(rows):
            return prior_chain(self.problem, seed)
        return FreshChain(self._density, rows, seed)

    def refit(self, rows: Rows, seed: int) -> Refit:
        fits = [FreshChain(self._density, rows, derived_seed(seed, i)) for i in range(_REFITS)]
        logs = np.array([fit.log_evidence for fit in fits], dtype=float)
        return Refit(
            np.concatenate([next(fit).parameters for fit in fits]),
            float(np.logaddexp.reduce(logs) - np.log(_REFITS)),
            float(logs.std(ddof=1) / np.sqrt(_REFITS)),
        )

    def absorbed_likelihood(self) -> tuple[np.ndarray, np.ndarray]:
        blocks = self._populations[: len(self._density.blocks)]
        points = np.array([p.points[:, : p.size : p.size // 4] for p in blocks])[..., :4]
        total = sum(
            Target(self._density, p.block, p.all_rows()).log_likelihood(own)
            for p, own in zip(blocks, points, strict=True)
        )
        return self._density.parameters(points), np.asarray(total)

    def _rows(self) -> Rows:
        return Rows.concatenate(
            p.all_rows() for p in self._populations[: len(self._density.blocks)]
        )

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        self._wear(1)
        if len(contexts) != self.replications:
            contexts = np.broadcast_to(contexts, (self.replications, contexts.shape[1]))
        return self._density.values(self._pick(self._rng, 1), contexts)

    def _wear(self, n_draws: int) -> None:
        rounds, extra = self._clock[0], self._clock[1] + self._has_drawn * max(n_draws / 32, 1)
        self._clock, self._has_drawn = (rounds, extra), True
        for index, population in enumerate(self._populations):
            moved_at = self._moved_at[index]
            if rounds - moved_at[0] + extra - moved_at[1] < _LEAST_PARTICLES // 2:
                continue
            wear = (
                (rounds - moved_at[0]) / max(len(population.rows) / _CHEAP_ROWS, 1)
                + extra
                - moved_at[1]
            )
            if 2 * wear >= population.size:
                self._put(index, population.refreshed(self._rng))

    def _pick(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Shaped (block, coordinate, replication and draw)."""
        populations, size = self._populations, self._density.block_size
        levels = (
            rng.random(len(populations)).tolist() if n == 1 else rng.random((len(populations), n))
        )
        drawn = np.array(
            [
                population.points[:, population.cumulative_weights.searchsorted(level, "right")]
                for population, level in zip(populations, levels, strict=True)
            ]
        )
        n_blocks = len(self._density.blocks)
        by_block = drawn.reshape(self.replications, n_blocks, size, n).transpose(1, 2, 0, 3)
        return by_block.reshape(n_blocks, size, self.replications * n)

    def _put(self, index: int, population: Population) -> None:
        if population.points is not self._populations[index].points:
            self._moved_at[index] = self._clock
        self._populations[index] = population

    def snapshot(self) -> Any:
        clocks = self._clock, self._has_drawn, self._moved_at.copy()
        return self._populations.copy(), clocks, self._rng.bit_generator.state

    def restore(self, snapshot: Any) -> None:
        self._populations, clocks, self._rng.bit_generator.state = snapshot
        self._clock, self._has_drawn, self._moved_at = clocks

    def get_state(self) -> dict[str, np.ndarray]:
        """Each of the populations' arrays, joined along its first axis, with their lengths."""
        state = {
            "clock": np.array([*self._clock, self._has_drawn]),
            "moved_at": np.array(self._moved_at),
        }
        arrays = [population.to_arrays() for population in self._populations]
        for name in arrays[0]:
            state[name] = np.concatenate([own[name] for own in arrays])
            state[f"{name}_lengths"] = np.array([len(own[name]) for own in arrays])
        return state

    def set_state(self, state: Mapping[str, np.ndarray], rows: Rows) -> bool:
        names = [name for name in state if f"{name}_lengths" in state]
        parts = {
            name: np.split(state[name], state[f"{name}_lengths"].cumsum()[:-1]) for name in names
        }
        populations = [
            Population.from_arrays(
                self._density, block, {name: parts[name][block] for name in names}
            )
            for block in range(len(self._populations))
        ]
        if None in populations:
            return False
        self._populations = [population for population in populations if population]
        self._moved_at = [(int(rounds), extra) for rounds, extra in state["moved_at"].tolist()]
        rounds, extra, has_drawn = state["clock"].tolist()
        self._clock, self._has_drawn = (int(rounds), extra), bool(has_drawn)
        return True
