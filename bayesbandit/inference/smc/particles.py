"""The posterior of a model with no closed form: a population for each block."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.posterior import Draws, Posterior, Refit
from bayesbandit.inference.smc.chains import Chain, blocks_to_fit, chain_from
from bayesbandit.inference.smc.population import LEAST_ESS, Population, n_particles
from bayesbandit.inference.smc.sampler import Sampler
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.rows import Rows

CHEAP_ROWS = 512  # Beyond so many rows, a round uses particles up less as a move costs more.
BULK = 32  # Draws made at once are averaged, so this many count as one.
FADING = 4 * LEAST_ESS  # Weights cannot widen a population, so losing 1/4 of the data uses it up.
# Taking rows back divides by their likelihood. Those weights have a finite variance only if the
# rows hold under half of the information in any direction, and their ESS does not show it. A share
# h gives their log likelihood a variance of at least h²/2, so this limit keeps h under a third.
_SLIGHT = 0.05
_REFITS = 4  # Their spread gives the error of the evidence.


class ParticlePosterior(Posterior):
    """Even weights do not keep particles fresh: an arm that none of them favours would starve.

    So a population is also moved once it has served half as many draws as it has particles.
    ``_budgets`` has the draws that each has left, and ``_prices`` what a round takes from that.
    """

    inference, is_exact = "mcmc", False

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        super().__init__(problem, replications, rng)
        self._rng, self._no_rows = rng, problem.no_rows
        self._density = density = problem.density
        self._populations = []
        for _ in range(replications):
            for block, draws in enumerate(density.draw_reference(n_particles(density), rng)):
                particles, _info = Sampler(density, block, LEAST_ESS, rng).fit(self._no_rows, draws)
                self._populations.append(Population.of(density, block, particles, self._no_rows))
        self._budgets, self._prices = self._full_budgets(), np.ones(len(self._populations))
        self._has_drawn = False

    def update(self, rows: Rows) -> None:
        n_blocks, self._has_drawn = len(self._density.blocks), False
        self._budgets = self._budgets - self._rounds_in(rows) * self._prices
        for replication in range(len(rows)):
            for block, own in self._by_block(rows[replication]).items():
                index = replication * n_blocks + block
                self._put(index, self._populations[index].updated(own, self._rng))

    def withdraw(self, rows: Rows) -> bool:
        for block, own in self._by_block(rows[0]).items():
            population = self._populations[block]
            fits = Target(self._density, block, own).log_likelihood(population.particles.position)
            weights = np.diff(population.cumulative_weights, prepend=0, append=1)
            with np.errstate(all="ignore"):
                influence = weights @ (fits - weights @ fits) ** 2
            if not influence < _SLIGHT:
                return False
            self._budgets = self._budgets.copy()
            self._budgets[block] -= FADING * influence
            self._put(block, population.updated(own.with_weight(-own.weight), self._rng))
        return True

    def rows(self) -> Rows:
        """All that the first replication has absorbed."""
        blocks = self._first()
        return Rows.concatenate(population.all_rows() for population in blocks)

    def fade(self, factor: float) -> None:
        self._budgets = self._budgets - FADING * (1 - factor)
        for index, population in enumerate(self._populations):
            self._put(index, population.faded(factor, self._rng))

    def draw_parameters(self, n: int) -> np.ndarray:
        return self._density.parameters(self._draw(n)).reshape(self.replications, n, -1)

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        if len(contexts) != self.replications:
            contexts = np.broadcast_to(contexts, (self.replications, contexts.shape[1]))
        return self._density.values(self._draw(1), contexts)

    def fork(self, rng: np.random.Generator) -> Self:
        twin: Self = copy.copy(self)
        twin._rng, twin._populations = rng, self._populations.copy()
        # Its budgets are full, so that a few draws from it move nothing.
        twin._budgets, twin._has_drawn = self._full_budgets(), False
        return twin

    def chain(self, index: int, seed: int) -> Iterator[Draws]:
        return chain_from(self.problem, self._first(), index, seed)

    def refit(self, rows: Rows, seed: int) -> Refit:
        by_block = blocks_to_fit(self.problem, self._by_block(rows))
        fits = [Chain(self._density, by_block, [], derived_seed(seed, i)) for i in range(_REFITS)]
        logs = np.array([fit.log_evidence for fit in fits], dtype=float)
        return Refit(
            np.concatenate([next(fit).parameters for fit in fits]),
            float(logs.max() + np.log(np.exp(logs - logs.max()).mean())),
            float(logs.std(ddof=1) / np.sqrt(_REFITS)),
        )

    def absorbed_likelihood(self) -> tuple[np.ndarray, np.ndarray]:
        blocks = self._first()
        points = np.array([p.points[:, : p.size : p.size // 4] for p in blocks])[..., :4]
        total = sum(
            Target(self._density, p.block, p.all_rows()).log_likelihood(own)
            for p, own in zip(blocks, points, strict=True)
        )
        return self._density.parameters(points), np.asarray(total)

    def _first(self) -> list[Population]:
        """The first replication's populations."""
        return self._populations[: len(self._density.blocks)]

    def _rounds_in(self, rows: Rows) -> np.ndarray | int:
        """For each population. A study pads its replications' rows with some of weight zero."""
        if self.replications == 1:
            return rows.shape[1]
        return np.sign(rows.weight).sum(axis=1).clip(0).repeat(len(self._density.blocks))

    def _by_block(self, rows: Rows) -> dict[int, Rows]:
        """Merged copies. Blocks with no rows are left out."""
        rows = rows.merged()
        rows = rows if rows.weight.all() else rows[rows.weight != 0]
        if len(rows) == 1 or not self._density.arms_are_independent:
            return (
                {int(rows.arm[0]) * self._density.arms_are_independent: rows} if len(rows) else {}
            )
        arms, starts = np.unique(rows.arm, return_index=True)
        ends = [*starts[1:], len(rows)]
        return {int(arm): rows[a:b] for arm, a, b in zip(arms, starts, ends, strict=False)}

    def _full_budgets(self) -> np.ndarray:
        return np.array([population.size / 2 for population in self._populations])

    def _draw(self, n: int) -> np.ndarray:
        """Shaped (block, coordinate, replication and draw)."""
        populations, rng, size = self._populations, self._rng, self._density.block_size
        if self._has_drawn:  # The first draw after an update was paid for with it.
            self._budgets = self._budgets - max(n / BULK, 1)
        self._has_drawn = True
        for index in (self._budgets <= 0).nonzero()[0].tolist():
            self._put(index, populations[index].moved(rng))
        levels = (
            rng.random(len(populations)).tolist() if n == 1 else rng.random((len(populations), n))
        )
        drawn = [
            population.points[:, population.cumulative_weights.searchsorted(level, "right")]
            for population, level in zip(populations, levels, strict=True)
        ]
        by_block = np.array(drawn).reshape(self.replications, -1, size, n).transpose(1, 2, 0, 3)
        return by_block.reshape(-1, size, self.replications * n)

    def _put(self, index: int, population: Population) -> None:
        if population.points is not self._populations[index].points:
            self._budgets, self._prices = self._budgets.copy(), self._prices.copy()
            self._budgets[index] = population.size / 2
            self._prices[index] = 1 / max(len(population.rows) / CHEAP_ROWS, 1)
        self._populations[index] = population

    def snapshot(self) -> Any:
        use = self._budgets, self._prices, self._has_drawn
        return self._populations.copy(), *use, self._rng.bit_generator.state

    def restore(self, snapshot: Any) -> None:
        self._populations, self._budgets, self._prices, self._has_drawn, random_state = snapshot
        self._rng.bit_generator.state = random_state

    def get_state(self) -> dict[str, np.ndarray]:
        use = np.array([*self._budgets, *self._prices, self._has_drawn])
        return {"use": use} | self._packed(self._populations)

    def set_state(self, state: Mapping[str, np.ndarray], rows: Rows) -> bool:
        use = (state := dict(state)).pop("use", np.empty(0))
        if len(use) != 2 * len(self._budgets) + 1 or not (found := self._unpacked(state, rows)):
            return False
        self._populations, self._has_drawn = found, bool(use[-1])
        self._budgets, self._prices = use[:-1].reshape(2, -1)
        return True

    @staticmethod
    def _packed(populations: list[Population]) -> dict[str, np.ndarray]:
        """Each of the populations' arrays, joined along its first axis, with their lengths."""
        state, arrays = {}, [population.to_arrays() for population in populations]
        for name in arrays[0]:
            state[name] = np.concatenate([own[name] for own in arrays])
            state[f"{name}_lengths"] = np.array([len(own[name]) for own in arrays])
        return state

    def _unpacked(self, state: Mapping[str, np.ndarray], rows: Rows) -> list[Population] | None:
        """None unless they are this problem's populations for these rows."""
        own = self._packed(self._populations)
        if state.keys() != own.keys() or any(state[k].shape[1:] != own[k].shape[1:] for k in own):
            return None
        names = [name for name in state if f"{name}_lengths" in state]
        parts = [np.split(state[name], state[f"{name}_lengths"].cumsum()[:-1]) for name in names]
        by_block, populations = self._by_block(rows), []
        for block, arrays in enumerate(zip(*parts, strict=True)):
            saved = dict(zip(names, arrays, strict=True))
            populations.append(population := Population.from_arrays(self._density, block, saved))
            # Both the rows that it holds and those of the log must give the density that it had.
            for held in population.all_rows(), by_block.get(block, self._no_rows):
                if not np.allclose(population.log_density(held), saved["log_density"], rtol=1e-9):
                    return None
        return populations if len(populations) == len(self._populations) else None
