"""The finite-horizon Gittins index, for Beta and Gaussian arms.

An index is the arm's posterior mean plus a *bonus* of so many posterior deviations. The bonus is
solved by backward induction on a binary tree of posterior means, at the nodes of a table that all
bandits share, and interpolated between them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from math import prod

import numpy as np

from bayesbandit.compiling import kernel
from bayesbandit.errors import ModelError, whole_number
from bayesbandit.inference.conjugate.recognition.linear_gaussian import GaussianMatch
from bayesbandit.inference.conjugate.recognition.matching import ArmMatch, direct_match
from bayesbandit.model.problem import Problem
from bayesbandit.policies.base import IndexPolicy, Policy, Situation

_COUNTS = "Bernoulli", "Binomial"
_DEPTH = 1024  # Of a tree. It takes a few milliseconds.
_NODES = 128  # Along each axis of a table, two to a doubling, from 2⁻³² to 2³².
_NEARLY_NORMAL = 64  # A Beta's parameter may be scaled down to this, with little change of shape.


@dataclass(frozen=True)
class Gittins(IndexPolicy):
    """Play the arm with the highest finite-horizon Gittins index, which is nearly Bayes-optimal.

    The index is the sure reward for each remaining round that is worth just as much as playing
    the arm, with the right to switch to that reward at any time.

    Parameters
    ----------
    horizon : int
        The rounds that there will be in all, those of any history included. From the last on,
        it plays the highest posterior mean.
    """

    horizon: int
    # Each arm's prior mean, how many rounds that is worth, and its noise; or for a Beta arm, the
    # values of no success and of no failure, and a round's trials.
    _arms: tuple[tuple[float, ...], ...] = field(default=(), repr=False, init=False)

    uses_posterior = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "horizon", whole_number("horizon", self.horizon))

    def for_model(self, problem: Problem) -> Policy:
        mapping = problem.value_map
        match = None if problem.contexts or problem.moves else direct_match(problem)
        if mapping and isinstance(match, GaussianMatch) and match.arms_are_independent:
            noise, mean, *design = match.known.fixed.T
            rounds = noise**2 / np.square(design).sum(axis=0)
            arms = [mapping.scale * mean + mapping.shift, rounds, np.abs(mapping.scale) * noise]
        elif mapping and isinstance(match, ArmMatch) and match.likelihood in _COUNTS:
            (alpha, beta), [trials] = match.prior.T, match.known.fixed.T
            scale, shift = trials * mapping.scale, mapping.shift
            ends = np.sort([shift, shift + scale], axis=0)
            arms = [scale * alpha / (alpha + beta) + shift, (alpha + beta) / trials, *ends, trials]
        else:
            raise ModelError(
                "Gittins needs independent Beta arms with Bernoulli or Binomial rewards, or Normal "
                "arms with known noise, with no context, no moving parameter, and a value that is "
                "affine in the mean reward. Use BayesUCB or Thompson."
            )
        object.__setattr__(rule := replace(self), "_arms", tuple(map(tuple, arms)))
        return rule

    def scores(self, now: Situation) -> np.ndarray:
        prior_mean, prior_rounds, *scales = np.array(self._arms)
        rounds, left = prior_rounds + now.pulls, max(self.horizon - now.t + 1, 1)
        mean = prior_mean + (now.averages - prior_mean) * now.pulls / rounds
        if len(scales) == 1:
            return mean + scales[0] / np.sqrt(rounds) * _looked_up(_normal_bonus, rounds, left)
        low, high, trials = scales
        p, n = np.clip((mean - low) / np.where(high > low, high - low, 1), 0, 1), rounds * trials
        bonus = np.empty_like(p)
        for own in set(trials):
            shapes = ((n * share)[:, trials == own] for share in (p, 1 - p))
            bonus[:, trials == own] = _looked_up(_beta_bonus, *shapes, left, trials=own)
        return mean + (high - low) * np.sqrt(p * (1 - p) / (n + 1)) * bonus


@cache
def _table(bonus: Callable[..., float], n_axes: int, **fixed: float) -> tuple[np.ndarray, ...]:
    """The nodes, and which are solved. Zeros take no memory until they are written to."""
    return np.zeros(_NODES**n_axes), np.zeros(_NODES**n_axes, dtype=bool)


@np.errstate(divide="ignore")
def _looked_up(
    bonus: Callable[..., float], *arguments: np.ndarray | float, **fixed: float
) -> np.ndarray:
    """Linear in the logs of the arguments. A node is solved when it is first needed."""
    table, is_solved = _table(bonus, len(arguments), **fixed)
    shape = (_NODES,) * len(arguments)
    places = [np.clip(2 * np.log2(argument) + _NODES / 2, 0, _NODES - 2) for argument in arguments]
    sides = [[(x.astype(int), 1 - x % 1), (x.astype(int) + 1, x % 1)] for x in places]
    result = np.zeros(np.shape(arguments[0]))
    for corner in product(*sides):
        indices, weights = zip(*corner, strict=True)
        nodes = np.ravel_multi_index(indices, shape)
        for node in set(nodes[~is_solved[nodes]]):
            place = np.array(np.unravel_index(node, shape))
            table[node] = bonus(*2 ** (place / 2 - _NODES / 4), **fixed)
            is_solved[node] = True
        result += table[nodes] * prod(weights)
    return result


def _beta_bonus(alpha: float, beta: float, left: float, trials: float) -> float:
    """Exact within the tree's depth, which has a level for each trial. Beyond it, all counts are
    scaled down alike, as far as the shape allows, and the last level stands for all the rest."""
    shapes = np.array([alpha, beta])
    shapes = np.maximum(shapes * min(_DEPTH / left / trials, 1), shapes.clip(max=_NEARLY_NORMAL))
    n, p = shapes.sum(), shapes[0] / shapes.sum()
    per_round = trials * (n / (alpha + beta))
    levels = np.arange(min(np.ceil(left * per_round), _DEPTH))
    steps, played = 1 / (n + levels), np.minimum(np.ceil((levels[:-1] + 1) / per_round), left)
    index = _index(shapes[0] * steps, steps, np.diff(played, prepend=0, append=left), True)
    # The share of all that the rounds would resolve which the tree's levels do.
    resolved = min((1 + n / (left * per_round)) / (1 + n / _DEPTH), 1)
    return (index - p) / np.sqrt(resolved * p * (1 - p) / (n + 1))


def _normal_bonus(n: float, left: float) -> float:
    """The posterior is worth ``n`` rounds. Each level resolves an equal share of its variance."""
    levels, share = np.arange(_DEPTH), left / (n + left) / _DEPTH
    resolved = share * (levels + 0.5)
    played = np.minimum(np.floor(n * resolved / (1 - resolved)) + 1, left)
    played[-1], step = left, np.sqrt(share)
    return _index(-step * levels, np.full(_DEPTH, 2 * step), np.diff(played, prepend=0), False)


@kernel(error_model="numpy")
def _index(lowest: np.ndarray, steps: np.ndarray, rounds: np.ndarray, is_chance: bool) -> float:
    """The most reward per round under any rule for stopping, by Dinkelbach's iteration.

    After ``i`` rises, level ``j`` has the mean ``lowest[j] + i * steps[j]``. That is paid for
    ``rounds[j]`` rounds, and then rises with a chance that is the mean, or else a half.
    """
    index = lowest[0]
    while True:
        gain, time = np.zeros(len(rounds) + 1), np.zeros(len(rounds) + 1)
        for j in range(len(rounds) - 1, -1, -1):
            start, step, paid, may_stop = lowest[j], steps[j], rounds[j], j > 0 and rounds[j] > 0
            for i in range(j + 1):
                mean = start + i * step
                up = mean if is_chance else 0.5
                more = paid * (mean - index) + gain[i] + up * (gain[i + 1] - gain[i])
                longer = paid + time[i] + up * (time[i + 1] - time[i])
                stops = may_stop & (more < 0)
                gain[i], time[i] = 0.0 if stops else more, 0.0 if stops else longer
        index += gain[0] / time[0]
        if not gain[0] / time[0] > abs(index - lowest[0]) / _DEPTH:
            return index
