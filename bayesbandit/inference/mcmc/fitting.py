"""Fit a block from scratch, with as many particles as it turns out to need."""

import numpy as np

from bayesbandit.errors import DataError, InferenceError, ModelError
from bayesbandit.inference.mcmc.rejuvenation import THOROUGH, diverges
from bayesbandit.inference.mcmc.tempering import CollapseError, Run, UnreachableError
from bayesbandit.inference.posterior import Draws
from bayesbandit.problem.density.blocks import Density
from bayesbandit.problem.rows import Rows

_GROWTH = 4
_MOST_PARTICLES = 16_384
_MOST_NUMBERS = 10_000_000
_CHAIN_PARTICLES = 1000


def draw_reference(density: Density, n: int, rng: np.random.Generator) -> np.ndarray:
    """Shaped (block, coordinate, particle)."""
    return density.to_blocks(density.prior.draw_free(rng, n))


def rows_by_block(density: Density, rows: Rows) -> dict[int, Rows]:
    """For rows in order of arm. Blocks with none are left out."""
    if not density.arms_are_independent:
        return {0: rows} if len(rows) else {}
    arms, starts = np.unique(rows.arm, return_index=True)
    ends = [*starts[1:], len(rows)]
    return {int(arm): rows[a:b] for arm, a, b in zip(arms, starts, ends, strict=False)}


def fit(
    density: Density,
    block: int,
    rows: Rows,
    start: np.ndarray,
    least_effective: float,
    rng: np.random.Generator,
) -> Run:
    """Temper from ``start``, draws of the reference, and try again with more if that fails."""
    while True:
        run = Run(
            density,
            block,
            start,
            rows[:0],
            rng,
            least_effective,
        )
        try:
            run.fit(rows)
        except UnreachableError:
            raise impossible(density, rows) from None
        except CollapseError as error:
            n = start.shape[1]
            if _GROWTH * n > min(_MOST_PARTICLES, _MOST_NUMBERS // len(start)):
                raise InferenceError(
                    f"The sampler cannot represent this posterior: with {n:,} particles, {error}. "
                    "Nothing was changed. Check that the priors cover the data and keep scales "
                    "away from zero where rewards can be tied, or reparametrise the model."
                ) from None
            start = more_draws(density, block, _GROWTH * n, rng)
        else:
            return run


def more_draws(density: Density, block: int, n: int, rng: np.random.Generator) -> np.ndarray:
    parts = [
        draw_reference(density, min(n - done, 1024), rng)[block].copy()
        for done in range(0, n, 1024)
    ]
    return np.hstack(parts)


def impossible(density: Density, rows: Rows) -> ValueError:
    if not len(rows):
        return ModelError(
            "The prior has no point of positive density. Check its Potentials and data."
        )
    what = "These rewards are"
    if len(rows) == 1:
        label = density.model.arms.labels[int(rows.arm[0])]
        what = f"The reward {rows.reward[0]:.15g} for arm {label!r} is"
    return DataError(
        f"{what} impossible under every value of the parameters that could be found, given the "
        "earlier data. Check the data, or widen the support of the likelihood or the priors."
    )


class FreshChain:
    """A population fitted from the prior. Each later batch is the same one, moved again."""

    def __init__(self, density: Density, rows: Rows, seed: int) -> None:
        self._density, self._rng = density, np.random.default_rng(seed)
        by_block = rows_by_block(density, rows)
        # Half the particles are enough for tempering, which takes most of the time.
        n = 1000 if density.block_size > 60 else 500
        start = draw_reference(density, n, self._rng)
        self._blocks = start.repeat(_CHAIN_PARTICLES // n, axis=2)
        blocks = by_block if density.prior.is_reference else range(len(self._blocks))
        self._runs = {
            block: fit(
                density, block, by_block.get(block, rows[:0]), start[block], n / 2, self._rng
            )
            for block in blocks
        }
        self.log_evidence = sum(run.log_evidence for run in self._runs.values())
        self._has_begun = False

    def __iter__(self) -> "FreshChain":
        return self

    @np.errstate(all="ignore")
    def __next__(self) -> Draws:
        n = self._blocks.shape[-1]
        if len(self._runs) < len(self._blocks):
            self._blocks = draw_reference(self._density, n, self._rng)
        log_density, diverging, redundancy = np.zeros(n), np.zeros(n, dtype=bool), 0.0
        for block, run in self._runs.items():
            if run.particles.shape[1] < n:
                run.double()
            run.refresh(least_sweeps=1 if self._has_begun else THOROUGH)
            assert run.cloud is not None
            thinned = slice(None, None, run.particles.shape[1] // n)
            self._blocks[block] = run.particles[:, thinned]
            log_density += run.cloud.log_density[thinned]
            diverging |= diverges(run.cloud, run.tuning)[thinned]
            redundancy = max(redundancy, run.redundancy / thinned.step)
        self._has_begun = True
        stats = {"lp": log_density, "diverging": diverging}
        return Draws(self._density.parameters(self._blocks), stats, redundancy)
