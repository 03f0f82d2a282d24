"""H(P₀): the entropy of which arm is best under the prior."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pymc as pm
from cachetools import LRUCache
from scipy import special

from bayesbandit.inference.density.blocks import Target
from bayesbandit.inference.density.verification import density_of
from bayesbandit.inference.engine import TOLERANCE
from bayesbandit.inference.engines import choose_engine
from bayesbandit.inference.look import Audience, Look
from bayesbandit.inference.posterior import best_shares
from bayesbandit.model.problem import Problem, read_model, remembered
from bayesbandit.schema.contexts import Context

if TYPE_CHECKING:
    from bayesbandit.bandit.live import Bandit

# The entropy of n draws is low by about (K - 1) / 2n.
_DRAWS_PER_ARM = 200
_PARTICLES, _MOVES = 10_000, 40
_RARE = 0.01  # Draws are too few for a chance below this.
_NEVER = 1e-14  # No method resolves a smaller chance.


def problem_of(model: "pm.Model | Bandit") -> Problem | None:
    """A bandit's, which stands for its model here. Its history plays no part."""
    is_bandit = hasattr(model, "view") and not isinstance(model, pm.Model)
    return model.view().problem if is_bandit else None


class PriorBest(NamedTuple):
    """P₀(arm is best), its entropy, the entropy's standard error, and a value for bounds to use,
    which the entropy is all but sure not to exceed."""

    probabilities: np.ndarray
    entropy: float
    error: float
    most: float


@remembered
def _remembered(problem: Problem) -> LRUCache[bytes, PriorBest]:
    return LRUCache(maxsize=64)


def entropy_of(probabilities: np.ndarray) -> float:
    return max(float(special.entr(probabilities).sum()), 0.0)


def prior_entropy(model: "pm.Model | Bandit", context: Context | None = None) -> float:
    """H(P₀) in nats: the entropy of which arm is best under the prior, at most log K.

    It comes from quadrature for finite hypotheses and independent arms of one parameter. Otherwise
    it is estimated, to about 0.003 or, where one arm is nearly sure to be best, to about 10%.

    Parameters
    ----------
    model : pymc.Model or Bandit
        A bandit stands for its model. Its history plays no part.
    context : dict, optional
        The value of each context, or ``{}`` if every ``pm.Data`` is fixed.
    """
    if (reading := problem_of(model)) is None:
        if context is not None and not isinstance(context, Mapping):
            raise TypeError("context must give a value for each name, as in {'x': [0.0, 1.0]}.")
        reading = read_model(model, context)
    is_empty = isinstance(context, Mapping) and not context
    return prior_best(reading, reading.contexts.for_value(None if is_empty else context)).entropy


def prior_best(problem: Problem, context: Audience) -> PriorBest:
    if (key := context.tobytes()) not in (known := _remembered(problem)):
        known[key] = _prior_best(problem, context)
    return known[key]


def _prior_best(problem: Problem, context: Audience) -> PriorBest:
    look, n_arms = Look.at_prior(problem), len(problem.arms)
    marginals, error, unseen = look.marginals(context), 0.0, _NEVER
    p = marginals and marginals.prob_best(np.ones(n_arms, dtype=bool))
    # Over a population, each of very many points would need every context.
    if p is None and isinstance(context, np.ndarray):
        p = _on_grids(problem, context)
    if p is None:
        n = max(_DRAWS_PER_ARM * n_arms, _PARTICLES if look.is_independent else 0)
        p, error = look.prob_best(context, None, TOLERANCE / 2, n)
        # The delta method, with the number of draws that the error in P(best) implies.
        variance = max(p[p > 0] @ np.log(p[p > 0]) ** 2 - entropy_of(p) ** 2, 0.0)
        error = error and error * float(np.sqrt(variance / np.max(p * (1 - p))))
        unseen = -np.log(_RARE**2) / n
    # The last term is the most that a mass which the draws have missed could add.
    most = entropy_of(p) + 4 * error + unseen * (1 + np.log(n_arms / unseen))
    if unseen > _NEVER and p.max() > 1 - _RARE and isinstance(context, np.ndarray):
        p, relative_error = _rarely_best(problem, context, int(p.argmax()))
        error = relative_error * entropy_of(p)
    entropy, most = np.minimum([entropy_of(p), most], np.log(n_arms)).tolist()
    return PriorBest(p, entropy, error, max(most, entropy))


@np.errstate(all="ignore")
def _on_grids(problem: Problem, context: np.ndarray) -> np.ndarray | None:
    if (atoms := choose_engine(problem, is_still=True).prior_atoms()) is None:
        return None
    (points, masses), rng = atoms, np.random.default_rng(0)
    [values], is_held = problem.values(points[None], context), masses > 0
    if masses.shape[1] == 1:
        return masses[is_held] @ best_shares(values[is_held[:, 0]])
    # In order of value, each atom raises the CDF of the maximum, and that rise is its arm's.
    # An atom has many parts, so ties that are broken at random come out even.
    keys = np.stack([rng.random(values.shape), values])
    order = np.lexsort(keys, axis=0)
    masses = np.take_along_axis(masses, order, 0)
    is_held, keys = masses > 0, np.take_along_axis(keys, order[None], 1)
    falling = np.lexsort(keys[:, is_held])[::-1]
    shares = (masses / masses.cumsum(axis=0))[is_held][falling]
    below = np.exp(np.append(0, np.log1p(-shares[:-1]).cumsum()))
    return np.bincount(is_held.nonzero()[1][falling], shares * below, masses.shape[1])


def _rarely_best(problem: Problem, context: np.ndarray, leader: int) -> tuple[np.ndarray, float]:
    """P(best) and its relative error, where draws seldom show any arm but the leader as best.

    This is subset simulation (Au and Beck 2001): keep the particles in which its lead is least,
    copy and move them, and repeat until the lead is gone. No such path leads to a rare discrete
    value, so importance sampling looks there, and counts if it clearly finds more.
    """
    density, rng = density_of(problem), np.random.default_rng(0)

    def height(points: np.ndarray, bridge: float = 1.0) -> np.ndarray:
        targets = (Target(density, block, bridge=bridge) for block in range(len(points)))
        return sum(map(Target.log_density, targets, points), np.zeros(_PARTICLES))

    def values_at(points: np.ndarray) -> np.ndarray:
        return density.values(points, context.repeat(_PARTICLES, axis=0))

    def lead(points: np.ndarray) -> np.ndarray:
        values = values_at(points)
        return values[:, leader] - np.delete(values, leader, 1).max(axis=1, initial=-np.inf)

    free, log_weights = problem.prior.draw_rare(rng, _PARTICLES)
    rare = density.to_blocks(free)
    weights = special.softmax(np.fmax(log_weights + height(rare) - height(rare, 0.0), -np.inf))
    found = weights[:, None] * best_shares(values_at(rare))
    upsets = np.delete(found, leader, axis=1).sum(axis=1)

    points = density.draw_reference(_PARTICLES, rng)
    weights, size = special.softmax(height(points) - height(points, 0.0)), points[..., 0].size
    chance, level, variance = 1.0, np.inf, 0.0
    while True:
        points = points[..., rng.choice(_PARTICLES, _PARTICLES, p=weights)]
        heights = height(points)
        for _ in range(_MOVES):
            # Differential evolution, in anything from one coordinate to all.
            n_moved = size ** rng.random(_PARTICLES)
            steps = points[..., rng.permutation(_PARTICLES)] - np.roll(points, 1, axis=-1)
            steps *= (size * rng.random(points.shape) < n_moved) * rng.normal(0, n_moved**-0.5)
            proposed = height(moved := points + steps)
            is_taken = proposed - heights > -rng.exponential(size=_PARTICLES)
            is_taken &= lead(moved) <= level
            points, heights = (
                np.where(is_taken, moved, points),
                np.where(is_taken, proposed, heights),
            )
        leads = lead(points)
        if level == 0 or chance < _NEVER or not (leads < leads.max()).any():
            break
        # Short of the largest, so that a plateau is left behind.
        level = max(min(np.quantile(leads, 1 / 4), leads[leads < leads.max()].max()), 0)
        share = np.mean(leads <= level)
        weights = (leads <= level) / (share * _PARTICLES)
        chance, variance = chance * share, variance + 2 * (1 - share) / (share * _PARTICLES)
    p = chance * best_shares(values_at(points)).mean(axis=0)
    if upsets.sum() - 3 * np.linalg.norm(upsets) > np.delete(p, leader).sum():
        return found.sum(axis=0), float(np.linalg.norm(upsets) / upsets.sum())
    p[leader] += 1 - chance
    return p, float(np.sqrt(variance))
