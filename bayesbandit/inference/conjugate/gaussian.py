"""The linear-Gaussian posterior, as a square-root information filter (Bierman 1977).

Each block's ε has precision RᵀR with R upper triangular, and mean R⁻¹z. A row is absorbed by
Givens rotations, as in a QR factorisation of the whole design. Those work on each column at its
own scale, so the result does not depend on the units of a feature or the width of a prior. Only
columns that nearly repeat earlier ones lose digits, and how many can be read off R.

Where arms share a few ε, as in a hierarchy, those come last in every arm's block. The last rows of
R are then their marginal, the same in all blocks, and a round's cost is linear in the arms.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import linalg, special

from bayesbandit.compiling import kernel
from bayesbandit.errors import ModelError
from bayesbandit.inference.conjugate.family import Family, known_for
from bayesbandit.inference.marginals import Marginals
from bayesbandit.schema.rows import Rows

# Rounding moves the posterior by about 1e-16 deviations times a column's length over its pivot.
_LARGEST_CANCELLATION = 1e11
# From this size, BLAS solves faster than a plain loop even though it is called from Python.
_LARGE_BLOCK = 64
_SIDE_BY_SIDE = 16  # Triangular systems, which keep a processor's pipelines full.
_REASSOCIATE = {"reassoc", "contract"}


class GaussianFamily(Family):
    """A block's state has the rows of [R z], and then the squared length of each column of R.

    Its last corner is the largest loss of digits so far in taking an offset from an outcome.
    """

    name = "Gaussian"

    @cached_property
    def prior(self) -> np.ndarray:
        n_blocks, size = self.match.positions.shape
        state = np.tile(np.eye(size + 1), (n_blocks, 1, 1))
        state[:, -1] = [*[1.0] * size, 0.0]
        return state

    @cached_property
    def absorb(self) -> Callable[..., None]:
        return partial(_absorb, self.match.n_shared)

    @cached_property
    def _draw(self) -> Callable[..., bool]:
        match = self.match
        return self._pinned(
            _draw, match.positions, match.centre, match.packed_factor, match.n_shared
        )

    def fade(self, state: np.ndarray, factor: float) -> None:
        _fade(state, factor, self.match.n_shared)

    def draw(self, hyper: np.ndarray, boxed_rng: Any, n: int) -> np.ndarray:
        draws = np.empty((len(hyper), n, self.match.n_parameters))
        if not self._draw(hyper, boxed_rng, draws):
            raise _imprecise()
        return draws

    def mean_rewards(self, hyper: np.ndarray, known: np.ndarray) -> Marginals:
        if not _is_precise(hyper):
            raise _imprecise()
        # A design d has mean (d R⁻¹) z and standard deviation |d R⁻¹|.
        shape = (len(known), hyper.shape[1], -1, known.shape[-1] - 2)
        spread = _over_root(known[..., 2:].reshape(shape), hyper)
        mean = np.matvec(spread, hyper[..., :-1, -1]).reshape(len(hyper), -1)
        return Marginals(
            special.ndtri,
            (),
            np.zeros(mean.shape),
            np.sqrt(np.vecdot(spread, spread)).reshape(mean.shape),
            known[..., 1] + mean,
            are_independent=self.match.arms_are_independent,
        )

    def log_posterior_over_prior(self, state: np.ndarray, tilt: float) -> tuple[np.ndarray, float]:
        root, pulled = state[:, :-1, :-1], state[:, :-1, -1:]
        point = np.linalg.solve(root, pulled + tilt)[..., 0]
        parameters = np.empty(self.match.positions.max() + 1)
        parameters[self.match.positions] = self.match.centre + np.matvec(self.match.factor, point)
        terms = (point**2 - tilt**2) / 2 + np.log(np.diagonal(root, axis1=1, axis2=2))
        return parameters, terms[0].sum() + terms[1:, : len(terms.T) - self.match.n_shared].sum()

    def can_renew(self, is_kept: np.ndarray) -> bool:
        """Not if arms keep ε of their own and lose one that they share, which would couple them."""
        kept = is_kept[self.match.positions[0]]
        n_local = len(kept) - self.match.n_shared
        return bool(kept[n_local:].all() or not kept[:n_local].any())

    def renewed(self, state: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
        """Each parameter is a function of its own ε and its parents', and a kept one has only kept
        parents. So the kept ε keep their marginal, and the others are standard normal again.

        With the kept columns last, the last rows of a triangular root are their marginal's.
        """
        in_block = is_kept[self.match.positions[0]]
        kept, lost = np.flatnonzero(in_block), np.flatnonzero(~in_block)
        with_z = np.append(kept, len(in_block))
        root = np.linalg.qr(state[..., :-1, np.append(lost, with_z)], mode="r")
        root = root[..., len(lost) :, len(lost) :]
        renewed = np.broadcast_to(self.prior, state.shape).copy()
        signs = np.sign(np.diagonal(root, axis1=-2, axis2=-1))
        renewed[..., kept[:, None], with_z] = signs[..., None] * root
        renewed[..., -1, with_z] = state[..., -1, with_z]
        return renewed


def _imprecise() -> ModelError:
    return ModelError(
        "The posterior cannot be held in double precision: features nearly repeat each other, or "
        "a prior lies far from the rewards, on a scale over 1e11 times the noise. Centre and scale "
        "the features or narrow the prior; with_model keeps the history."
    )


def _over_root(designs: np.ndarray, state: np.ndarray) -> np.ndarray:
    """d R⁻¹ for designs shaped (replication or 1, block, design, ε)."""
    spread = designs.repeat(len(state) // len(designs), axis=0)
    if spread.shape[-1] < _LARGE_BLOCK:
        _substitute(spread, state)
        return spread
    return linalg.solve_triangular(state[..., :-1, :-1], spread.mT, "T", check_finite=False).mT


def averaged_by_arm(rows: Rows) -> Rows:
    """Without a context, an arm's rewards matter only through their number and mean."""
    counts = np.bincount(rows.arm, rows.weight)
    totals = np.bincount(rows.arm, np.where(rows.weight, rows.weight * rows.reward, 0.0))
    seen = np.flatnonzero(counts)
    return Rows(
        seen, (totals[seen] / counts[seen])[:, None], np.empty((len(seen), 0)), counts[seen]
    )


# Inner loops count unsigned, since Numba cannot vectorise over an index that might be negative.
@kernel(fastmath=_REASSOCIATE, error_model="numpy")
def _absorb(
    n_shared: int,
    state: np.ndarray,
    arms: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    known: np.ndarray,
) -> None:
    size = state.shape[3] - 1
    row = np.empty(size + 1)
    for r, i in np.ndindex(arms.shape):
        numbers = known_for(known, r, i, arms[r, i])
        block = state[r, min(arms[r, i], state.shape[1] - 1)]
        if n_shared and i:
            _share(state, r, arms[r, i - 1], arms[r, i], arms[r, i] + 1, n_shared)
        if weights[r, i]:
            scale = np.sqrt(weights[r, i]) / numbers[0]
            outcome, offset = outcomes[r, i, 0], numbers[1]
            for j in range(size):
                row[j] = scale * numbers[2 + j]
                block[size, j] += row[j] ** 2
            row[size] = scale * (outcome - offset)
            block[size, size] = max(block[size, size], scale * (abs(offset) - 2 * abs(outcome)))
            _rotate_in(block, row, 0)
        if n_shared and i == arms.shape[1] - 1:
            _share(state, r, arms[r, i], 0, state.shape[1], n_shared)


@kernel(inline="always")
def _share(state: np.ndarray, r: int, source: int, start: int, stop: int, n_shared: int) -> None:
    """Copy the shared rows of one block to a range of blocks."""
    end = state.shape[3]
    for j in range(end - 1 - n_shared, end):
        for k in range(end - 1 - n_shared, end):
            value = state[r, source, j, k]
            for b in range(np.uint64(start), np.uint64(stop)):
                state[r, b, j, k] = value


@kernel(inline="always")
def _rotate_in(block: np.ndarray, row: np.ndarray, first: int) -> None:
    """Add a row of [design outcome] that is zero before ``first``. The row is used up."""
    for j in range(first, len(row) - 1):
        if row[j] != 0:
            pivot = np.sqrt(block[j, j] ** 2 + row[j] ** 2)
            cosine, sine = block[j, j] / pivot, row[j] / pivot
            block[j, j] = pivot
            for k in range(np.uint64(j + 1), np.uint64(len(row))):
                old, new = block[j, k], row[k]
                block[j, k], row[k] = cosine * old + sine * new, cosine * new - sine * old


@kernel(fastmath=_REASSOCIATE, error_model="numpy")
def _fade(state: np.ndarray, factor: float, n_shared: int) -> None:
    """Fade the whole precision, and then make the prior's part up again."""
    size = state.shape[3] - 1
    row = np.empty(size + 1)
    for r, b in np.ndindex(state.shape[:2]):
        block = state[r, b]
        block[:size] *= np.sqrt(factor)
        block[size, size] *= np.sqrt(factor)
        if b and n_shared:
            _share(state, r, b - 1, b, b + 1, n_shared)
        for j in range(size - n_shared if b else size):
            block[size, j] = factor * block[size, j] + (1 - factor)
            row[:] = 0.0
            row[j] = np.sqrt(1 - factor)
            _rotate_in(block, row, j)
        if n_shared and b == state.shape[1] - 1:
            _share(state, r, b, 0, state.shape[1], n_shared)


@kernel(inline="always")
def _is_precise(state: np.ndarray) -> bool:
    size = state.shape[3] - 1
    is_precise = True
    for r in range(state.shape[0]):
        for b in range(state.shape[1]):
            is_precise &= state[r, b, size, size] < _LARGEST_CANCELLATION
            for j in range(size):
                longest = (_LARGEST_CANCELLATION * state[r, b, j, j]) ** 2
                is_precise &= state[r, b, size, j] < longest
    return is_precise


@kernel(fastmath=_REASSOCIATE, error_model="numpy")
def _substitute(designs: np.ndarray, state: np.ndarray) -> None:
    """In place, from d to d R⁻¹."""
    size = designs.shape[3]
    for r, b, a in np.ndindex(designs.shape[:3]):
        design = designs[r, b, a]
        for j in range(size):
            design[j] /= state[r, b, j, j]
            for k in range(np.uint64(j + 1), np.uint64(size)):
                design[k] -= design[j] * state[r, b, j, k]


@kernel(fastmath=_REASSOCIATE, error_model="numpy")
def _draw(
    positions: np.ndarray,
    centre: np.ndarray,
    factor: np.ndarray,
    n_shared: int,
    state: np.ndarray,
    boxed_rng: Any,
    draws: np.ndarray,
) -> bool:
    """Fill ``draws``, unless the state has lost its precision."""
    if not _is_precise(state):
        return False
    rng, (n_blocks, size), n = boxed_rng.item, positions.shape, draws.shape[1]
    flat, width = draws.reshape(-1, draws.shape[2]), max(_SIDE_BY_SIDE // n_blocks, 1)
    noise, owners = np.empty((width, n_blocks, size)), np.empty(width, np.uint64)
    for start in range(0, len(flat), width):
        some = min(width, len(flat) - start)
        for i in range(some):
            owners[i] = (start + i) // n
            for j in range(size - 1, -1, -1):
                for b in range(n_blocks):
                    is_shared = b and j >= size - n_shared
                    noise[i, b, j] = noise[i, 0, j] if is_shared else rng.standard_normal()
        # ε = R⁻¹(z + standard normals), by back substitution. Draws and blocks take turns, so that
        # no step waits for the one before.
        for j in range(size - 1, -1, -1):
            for i in range(some):
                r = owners[i]
                for b in range(n_blocks):
                    total = state[r, b, j, size] + noise[i, b, j]
                    for k in range(np.uint64(j + 1), np.uint64(size)):
                        total -= state[r, b, j, k] * noise[i, b, k]
                    noise[i, b, j] = total / state[r, b, j, j]
        for i in range(some):
            for b in range(n_blocks):
                for j in range(size):
                    if factor.shape[2] == 1:
                        total = factor[b, j, 0] * noise[i, b, j]
                    else:
                        total = 0.0
                        for k in range(size):
                            total += factor[b, j, k] * noise[i, b, k]
                    flat[start + i, np.uint64(positions[b, j])] = centre[b, j] + total
    return True
