"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

A trajectory doubles, forwards or backwards at random, until some balanced part of it turns back on
itself. The next state is drawn from along it. A round has time for one such transition and no more,
which is far less than the overhead of a call to a general sampler, so the loop is compiled here.

Momenta are in whitened coordinates. The metric is a scale for each coordinate, and then a stretch
along a few orthonormal axes.

Any point of a trajectory, picked by its weight, is a draw of the posterior. So a look *recycles*
several from each (Nishimura and Dunson 2020), at no cost in gradients.
"""

from typing import Any

import numpy as np

from bayesbandit.compiling import kernel

STATS = ("lp", "acceptance_rate", "n_steps", "diverging", "energy", "step_size")
ACCEPTANCE, DIVERGENT_ENERGY = 0.8, 1000.0  # As in Stan and PyMC.
_JITTER = 0.2  # A varying step keeps trajectories from resonating with the posterior's period.
_FAST = {"reassoc", "contract"}
# The rows of a leaf. Its travel is its whitened distance from the start. The first two rows end
# with its log density, and the third with its log weight.
_POINT, _GRADIENT, _MOMENTUM, _TRAVEL = range(4)


@kernel(fastmath=_FAST)
def _stretch(vector: np.ndarray, axes: np.ndarray, stretch: np.ndarray) -> None:
    if len(axes):
        vector += np.dot(axes, vector) * (stretch - 1) @ axes


@kernel(fastmath=_FAST)
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@kernel(fastmath=_FAST)
def _turns(leaves: np.ndarray, first: int, inner: int, middle: int, last: int, way: int) -> bool:
    """Whether a tree turns back, or either half does with the nearest leaf of the other.

    Its halves go from ``first`` to ``inner``, and from ``middle`` to ``last``. Without the last two
    checks, a trajectory that comes full circle would go on.
    """
    for start, end in (first, last), (first, middle), (inner, last):
        at_start = at_end = 0.0
        for i in range(leaves.shape[2] - 1):
            gap = leaves[end, _TRAVEL, i] - leaves[start, _TRAVEL, i]
            at_start += gap * leaves[start, _MOMENTUM, i]
            at_end += gap * leaves[end, _MOMENTUM, i]
        if min(way * at_start, way * at_end) <= 0:
            return True
    return False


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
    """Fill in the points, gradients, ``STATS`` and recycled points of ``trace``, from its first.

    The last are shaped (draw, any number, coordinate and then log density). After each draw, the
    log step size moves by ``adaptation_rate`` times the excess acceptance.
    """
    (mask, integers, reals, weight), (scale, axes, stretch) = data, metric
    points, gradients, stats, recycled = trace
    function, rng, size = density.item, boxed_rng.item, len(scale)
    # In the order in which they are made, so that each subtree is a run of them.
    leaves = np.empty((2, 4, size + 1))
    forces, velocity = np.empty((2, size)), np.empty(size)
    _put(leaves[0, _POINT, :size], points[0])
    _put(leaves[0, _GRADIENT], function((points[0], mask, integers, reals, weight))[0])
    _put(gradients[0], leaves[0, _GRADIENT])
    stats[0, 0] = leaves[0, _POINT, size] = leaves[0, _GRADIENT, size]
    for draw in range(1, len(points)):
        leaves[0, _MOMENTUM:] = 0.0
        for i in range(size):
            leaves[0, _MOMENTUM, i] = rng.standard_normal()
            forces[0, i] = scale[i] * leaves[0, _GRADIENT, i]
        _stretch(forces[0], axes, stretch)
        _put(forces[1], forces[0])
        energy = _dot(leaves[0, _MOMENTUM], leaves[0, _MOMENTUM]) / 2 - leaves[0, _POINT, size]
        step = step_size * (1 + _JITTER * (2 * rng.random() - 1))
        log_weight, accepted, diverging, has_turned = 0.0, 0.0, False, False
        chosen = far = near = last = 0
        n_leaves, way = 1, 1

        while n_leaves < 1 << max_depth and not has_turned:
            if rng.random() < 0.5:
                far, near, way = near, far, -way
            if n_leaves == len(leaves):
                leaves = np.concatenate((leaves, leaves))
            force, signed, log_added, candidate = forces[int(way > 0)], step * way, -np.inf, 0
            for last in range(n_leaves, 2 * n_leaves):
                old, new = leaves[near if last == n_leaves else last - 1], leaves[last]
                point, momentum = new[_POINT, :size], new[_MOMENTUM, :size]
                for i in range(size):
                    velocity[i] = momentum[i] = old[_MOMENTUM, i] + signed / 2 * force[i]
                    new[_TRAVEL, i] = old[_TRAVEL, i] + signed * momentum[i]
                _stretch(velocity, axes, stretch)
                for i in range(size):
                    point[i] = old[_POINT, i] + signed * scale[i] * velocity[i]
                _put(new[_GRADIENT], function((point, mask, integers, reals, weight))[0])
                for i in range(size):
                    force[i] = scale[i] * new[_GRADIENT, i]
                _stretch(force, axes, stretch)
                for i in range(size):
                    momentum[i] += signed / 2 * force[i]
                lp = new[_POINT, size] = new[_GRADIENT, size]
                gain = new[_MOMENTUM, size] = energy + lp - _dot(momentum, momentum) / 2
                diverging = not np.isfinite(gain) or gain < -DIVERGENT_ENERGY
                if diverging:
                    break
                accepted += np.exp(min(gain, 0.0))
                log_added = np.logaddexp(log_added, gain)
                if rng.random() < np.exp(gain - log_added):
                    candidate = last
                # A subtree of 2, 4, 8, ... leaves closes at multiples of its length.
                half = 1
                while half < n_leaves and (last + 1) % (2 * half) == 0 and not has_turned:
                    middle = last + 1 - half
                    has_turned = _turns(leaves, middle - half, middle - 1, middle, last, way)
                    half *= 2
                if has_turned:
                    break
            if diverging or has_turned:
                break
            # Favouring the new half moves further than a draw in proportion would.
            if rng.random() < np.exp(log_added - log_weight):
                chosen = candidate
            log_weight = np.logaddexp(log_weight, log_added)
            has_turned = _turns(leaves, far, near, n_leaves, last, way)
            near, n_leaves = last, 2 * n_leaves

        # Systematic resampling, with the levels turned so that each by itself is uniform.
        ends = np.exp(leaves[: n_leaves - 1, _MOMENTUM, size] - log_weight).cumsum()
        level = rng.random()
        for j in range(recycled.shape[1]):
            leaf = np.searchsorted(ends, (level + j / recycled.shape[1]) % 1)
            _put(recycled[draw, j], leaves[leaf, _POINT])
        _put(leaves[0, _POINT], leaves[chosen, _POINT])
        _put(leaves[0, _GRADIENT], leaves[chosen, _GRADIENT])
        _put(points[draw], leaves[0, _POINT])
        _put(gradients[draw], leaves[0, _GRADIENT])
        step_size *= np.exp(adaptation_rate * (accepted / last - target_acceptance))
        lp = leaves[0, _POINT, size]
        stats[draw] = lp, accepted / last, float(last), 1.0 * diverging, energy, step_size
