"""H(P₀): the entropy of which arm is best under the prior."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
from cachetools import LRUCache
from scipy import special

from bayesbandit.inference.look import Audience, Look
from bayesbandit.model.problem import Problem, read_model
from bayesbandit.schema.contexts import Context

if TYPE_CHECKING:
    from bayesbandit.bandit.live import Bandit

_TOLERANCE = 0.002
# The entropy of n draws is low by about (K - 1) / 2n.
_DRAWS_PER_ARM = 200


def problem_of(model: "pm.Model | Bandit") -> Problem | None:
    """A bandit's, which stands for its model here. Its history plays no part."""
    is_bandit = hasattr(model, "view") and not isinstance(model, pm.Model)
    return model.view().problem if is_bandit else None


class PriorBest(NamedTuple):
    """P₀(arm is best), its entropy, and the entropy's standard error: 0 from quadrature."""

    probabilities: np.ndarray
    entropy: float
    error: float


_remembered: WeakKeyDictionary[Problem, LRUCache[bytes, PriorBest]] = WeakKeyDictionary()


def entropy_of(probabilities: np.ndarray) -> float:
    return max(float(special.entr(probabilities).sum()), 0.0)


def prior_entropy(model: "pm.Model | Bandit", context: Context | None = None) -> float:
    """H(P₀) in nats: the entropy of which arm is best under the prior, at most log K.

    It comes from quadrature for independent conjugate arms, and otherwise from joint draws, with a
    standard error of about 0.003.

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
    known = _remembered.setdefault(problem, LRUCache(maxsize=64))
    if (key := context.tobytes()) not in known:
        look = Look.at_prior(problem)
        p, error = look.prob_best(context, None, _TOLERANCE, _DRAWS_PER_ARM * len(problem.arms))
        entropy = min(entropy_of(p), float(np.log(len(p))))
        # The delta method, with the number of draws that the error in P(best) implies.
        variance = max(p[p > 0] @ np.log(p[p > 0]) ** 2 - entropy**2, 0.0)
        known[key] = PriorBest(
            p, entropy, error and error * float(np.sqrt(variance / np.max(p * (1 - p))))
        )
    return known[key]
