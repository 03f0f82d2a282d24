"""The linear-Gaussian posterior, with the time update of a square-root Kalman filter."""

from functools import lru_cache

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import DataError
from bayesbandit.inference.conjugate.engine import ConjugateEngine, Hyperparameters
from bayesbandit.inference.engine import REFIT_DRAWS, Refit
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import Stream
from bayesbandit.schema.rows import Timeline


class KalmanEngine(ConjugateEngine):
    """A step is [M N b] for each block: its ε become M ε + b, plus N times standard normals."""

    moves = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._over = lru_cache(self._composed)

    @property
    def reason(self) -> str:
        return f"{super().reason}, and a Kalman filter"

    def advance(
        self, state: Hyperparameters, periods: int, stream: Stream, donate: bool
    ) -> Hyperparameters:
        own = state[0] if donate else state[0].copy()
        if not _predict(own, self._over(periods)):
            raise DataError(
                f"Over {periods:,} periods, the steps take a parameter's spread to zero or to "
                "infinity. Check the times, or use longer periods."
            )
        return [own]

    def refit(self, state: Hyperparameters, timeline: Timeline, seed: int) -> Refit:
        """Bayes' rule, solved for its denominator, holds at any one point in each period."""
        state, total = self.init(1, stream := Stream(np.random.default_rng(seed))), 0.0
        for rows, periods in timeline:
            before, state = state[0][0], self.observe(state, rows[None], stream, 1.0, False)
            root, pulled = state[0][0, :, :-1, :-1], state[0][0, :, :-1, -1:]
            point = np.linalg.solve(root, pulled)[..., 0]
            terms = (np.matvec(before[:, :-1, :-1], point) - before[:, :-1, -1]) ** 2 / 2
            terms += np.log(np.diagonal(root, 0, 1, 2) / np.diagonal(before, 0, 1, 2)[:, :-1])
            parameters, _ = self._log_posterior_over_prior(state, 0.0)
            total += self.problem.likelihood.pointwise(parameters[None], rows)[0] @ rows.weight
            total -= terms[0].sum() + terms[1:, : len(terms.T) - self._first.match.n_shared].sum()
            state = self.advance(state, periods, stream, False) if periods else state
        return Refit(self.draw(state, REFIT_DRAWS, stream, False)[1][0], float(total), 0.0)

    @np.errstate(all="ignore")
    def _composed(self, periods: int) -> np.ndarray:
        """By repeated squaring, so that a long gap costs little."""
        if periods == 1:
            return self._first.match.step
        first, second = self._over(periods // 2), self._over(periods - periods // 2)
        size = first.shape[1]
        both = second[..., :size] @ first
        noise = np.concatenate([both[..., size:-1], second[..., size:-1]], axis=-1)
        both[..., size:-1] = np.linalg.qr(noise.mT, mode="r").mT
        both[..., -1] += second[..., -1]
        return both


@kernel(error_model="numpy")
def _predict(state: np.ndarray, step: np.ndarray) -> bool:
    """With S = R⁻¹, the new covariance has the root [M S, N]. Rotations make that triangular."""
    size = state.shape[3] - 1
    work, mean, is_sound = np.empty((size, 2 * size)), np.empty(size), True
    for r in range(state.shape[0]):
        for b in range(state.shape[1]):
            for i in range(size):
                mean[i] = step[b, i, 2 * size]
                for j in range(size):
                    total = step[b, i, j]
                    for k in range(j):
                        total -= work[i, k] * state[r, b, k, j]
                    work[i, j], work[i, size + j] = total / state[r, b, j, j], step[b, i, size + j]
                    mean[i] += work[i, j] * state[r, b, j, size]
            for i in range(size - 1, -1, -1):
                for j in range(2 * size):
                    if (j < i or j >= size) and work[i, j] != 0:
                        pivot = np.sqrt(work[i, i] ** 2 + work[i, j] ** 2)
                        cosine, sine = work[i, i] / pivot, work[i, j] / pivot
                        for k in range(i + 1):
                            own, other = work[k, i], work[k, j]
                            work[k, i] = cosine * own + sine * other
                            work[k, j] = cosine * other - sine * own
                state[r, b, size, i] = 0.0
            # Back to [R z], by substitution. A row's sign is free, and makes its pivot positive.
            for i in range(size):
                state[r, b, i, size] = 0.0
                for j in range(i, size):
                    total = np.sign(work[i, i]) * (i == j)
                    for k in range(i, j):
                        total -= state[r, b, i, k] * work[k, j]
                    state[r, b, i, j] = total = total / work[j, j]
                    state[r, b, i, size] += total * mean[j]
                    state[r, b, size, j] += total**2
                is_sound &= 0 < state[r, b, i, i] < np.inf and abs(state[r, b, i, size]) < np.inf
    return is_sound
