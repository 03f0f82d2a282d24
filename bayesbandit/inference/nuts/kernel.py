"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

A trajectory doubles, forwards or backwards at random, until some balanced part of it turns back on
itself. The next state is drawn from along it. A round has time for one such transition and no more,
which is far less than the overhead of a call to a general sampler, so the loop is compiled here.

Momenta are in whitened coordinates. The metric is a scale for each coordinate, and then a stretch
along a few orthonormal axes.
"""

from typing import Any

import numpy as np

from bayesbandit.compiling import kernel

STATS = ("lp", "acceptance_rate", "n_steps", "diverging", "energy", "step_size")
_DIVERGENT_ENERGY = 1000.0  # As in Stan and PyMC.
_JITTER = 0.2  # A varying step keeps trajectories from resonating with the posterior's period.
_FAST = {"reassoc", "contract"}


@kernel(fastmath=_FAST)
def _stretch(vector: np.ndarray, axes: np.ndarray, stretch: np.ndarray) -> None:
    for k in range(len(axes)):
        along = 0.0
        for i in range(len(vector)):
            along += axes[k, i] * vector[i]
        along *= stretch[k] - 1
        for i in range(len(vector)):
            vector[i] += along * axes[k, i]


@kernel(fastmath=_FAST)
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@kernel(fastmath=_FAST)
def _turns(
    first: np.ndarray, before: np.ndarray, middle: np.ndarray, last: np.ndarray, after: np.ndarray
) -> bool:
    """Whether a tree turns back, or either half does with the nearest leaf of the other.

    ``before`` and ``after`` are the running sums of momenta around it, and ``middle`` marks its
    second half. Without the last two checks, a trajectory that comes full circle would go on.
    """
    a = b = c = d = e = f = 0.0
    for i in range(len(first)):
        whole = after[i] - before[i]
        left = middle[2, i] - before[i] + middle[1, i]
        right = after[i] - middle[2, i] + middle[0, i]
        a, b = a + whole * first[i], b + whole * last[i]
        c, d = c + left * first[i], d + left * middle[1, i]
        e, f = e + right * middle[0, i], f + right * last[i]
    return min(a, b, c, d, e, f) <= 0


@kernel()
def _put(target: np.ndarray, source: np.ndarray) -> None:
    """Slice assignment, without its checks for overlap and broadcasting."""
    for i in range(len(target)):
        target[i] = source[i]


@kernel(error_model="numpy")
def sample(
    density: Any,
    data: tuple[np.ndarray, ...],
    metric: tuple[np.ndarray, ...],
    trace: tuple[np.ndarray, ...],
    step_size: float,
    target_acceptance: float,
    adaptation_rate: float,
    max_depth: int,
    boxed_rng: Any,
) -> None:
    """Fill in the points, gradients and ``STATS`` of ``trace``, from its first point.

    After each draw, the log step size moves by ``adaptation_rate`` times the excess acceptance.
    """
    (mask, integers, reals, weight), (scale, axes, stretch) = data, metric
    points, gradients, stats = trace
    function, rng, size = density.item, boxed_rng.item, len(scale)
    gradient = function((points[0], mask, integers, reals, weight))[0]
    stats[0, 0] = gradient[size]
    _put(gradients[0], gradient)
    stats[0, 5] = step_size

    ends, momenta, forces = np.empty((2, size)), np.empty((2, size)), np.empty((2, size))
    # For each open subtree: the momentum before it and its own first, and the sum before it.
    marks = np.empty((max_depth + 1, 3, size))
    total, added, velocity = np.empty(size), np.empty(size), np.empty(size)
    candidate, candidate_gradient = np.empty(size), np.empty(size)
    for draw in range(1, len(points)):
        _put(points[draw], points[draw - 1])
        _put(gradients[draw], gradients[draw - 1])
        lp = candidate_lp = stats[draw - 1, 0]
        for i in range(size):
            total[i] = momenta[0, i] = momenta[1, i] = rng.standard_normal()
            ends[0, i] = ends[1, i] = points[draw, i]
            forces[0, i] = scale[i] * gradients[draw, i]
        _stretch(forces[0], axes, stretch)
        _put(forces[1], forces[0])
        energy = _dot(total, total) / 2 - lp
        step = step_size * (1 + _JITTER * (2 * rng.random() - 1))
        log_weight, n_steps, accepted, diverging, has_turned = 0.0, 0, 0.0, False, False

        for depth in range(max_depth):
            side = int(rng.random() < 0.5)
            point, momentum, force = ends[side], momenta[side], forces[side]
            signed, log_added = step * (2 * side - 1), -np.inf
            added[:] = 0.0
            for leaf in range(1 << depth):
                # A subtree of 1, 2, 4, ... leaves opens and closes at multiples of its length.
                n_opening = 0
                while n_opening <= depth and leaf % (1 << n_opening) == 0:
                    _put(marks[n_opening, 0], momentum)
                    _put(marks[n_opening, 2], added)
                    n_opening += 1
                for i in range(size):
                    momentum[i] += signed / 2 * force[i]
                    velocity[i] = momentum[i]
                _stretch(velocity, axes, stretch)
                for i in range(size):
                    point[i] += signed * scale[i] * velocity[i]
                gradient = function((point, mask, integers, reals, weight))[0]
                new_lp = gradient[size]
                for i in range(size):
                    force[i] = scale[i] * gradient[i]
                _stretch(force, axes, stretch)
                for i in range(size):
                    momentum[i] += signed / 2 * force[i]
                gain, n_steps = energy + new_lp - _dot(momentum, momentum) / 2, n_steps + 1
                if not np.isfinite(gain) or gain < -_DIVERGENT_ENERGY:
                    diverging = True
                    break
                accepted += np.exp(min(gain, 0.0))
                log_added = np.logaddexp(log_added, gain)
                if rng.random() < np.exp(gain - log_added):
                    candidate_lp = new_lp
                    _put(candidate, point)
                    _put(candidate_gradient, gradient)

                for level in range(n_opening):
                    _put(marks[level, 1], momentum)
                for i in range(size):
                    added[i] += momentum[i]
                for level in range(1, depth + 1):
                    if (leaf + 1) % (1 << level):
                        break
                    first, before = marks[level, 1], marks[level, 2]
                    has_turned |= _turns(first, before, marks[level - 1], momentum, added)
                if has_turned:
                    break
            if diverging or has_turned:
                break
            # Favouring the new half moves further than a draw in proportion would.
            if rng.random() < np.exp(log_added - log_weight):
                lp = candidate_lp
                _put(points[draw], candidate)
                _put(gradients[draw], candidate_gradient)
            log_weight = np.logaddexp(log_weight, log_added)
            for i in range(size):
                velocity[i] = -total[i]
                total[i] += added[i]
            if _turns(momenta[1 - side], velocity, marks[depth], momentum, added):
                break

        step_size *= np.exp(adaptation_rate * (accepted / n_steps - target_acceptance))
        stats[draw] = lp, accepted / n_steps, float(n_steps), 1.0 * diverging, energy, step_size
