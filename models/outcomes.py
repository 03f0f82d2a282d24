"""Rounds that yield several numbers. Each model lists its own in the attribute ``outcomes``."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from ._labels import Labels, labels
from .robust import log_amounts


def efficacy_toxicity(
    arms: Labels, limit: float = 0.3, alpha: ArrayLike = 1.0, beta: ArrayLike = 1.0
) -> pm.Model:
    """A goal with a guardrail: the most effective arm whose rate of harm is within the limit.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    limit : float
        The highest rate of harm that is safe. That rate has a uniform prior.
    alpha, beta : float or array
        The Beta prior of each arm's rate of response.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        efficacy = pm.Beta("efficacy", alpha, beta, dims="arm")
        toxicity = pm.Beta("toxicity", 1.0, 1.0, dims="arm")
        pm.Bernoulli("response", efficacy, dims="arm")
        pm.Bernoulli("harm", toxicity, dims="arm")
        is_safe = pm.Deterministic("is_safe", toxicity <= limit, dims="arm")
        # Any safe arm beats any unsafe one, and if none is safe the least harmful is best.
        worth = pm.math.where(is_safe, efficacy, limit - toxicity)
        pm.Deterministic("expected_reward", worth, dims="arm")
    model.outcomes = ["response", "harm"]
    return model


def bought_then_spent(
    arms: Labels,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 9.0,
    mu: float = 2.0,
    sigma: float = 1.0,
    noise: float | None = None,
) -> pm.Model:
    """Revenue in two steps, so that a purchase counts before its amount is known.

    Without a purchase, ``spend`` is 0 or left out.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    alpha, beta : float or array
        The Beta prior of each arm's chance of a purchase.
    mu, sigma : float
        The Normal prior of the mean of an amount's log.
    noise : float, optional
        The standard deviation of an amount's log. By default each arm learns its own.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        conversion = pm.Beta("conversion", alpha, beta, dims="arm")
        log_spend, spread = log_amounts(mu, sigma, noise)
        bought = pm.Bernoulli("bought", conversion, dims="arm")
        pm.HurdleLogNormal(
            "spend", psi=bought, mu=log_spend, sigma=spread, dims="arm", default_transform=None
        )
        revenue = conversion * pm.math.exp(log_spend + spread**2 / 2)
        pm.Deterministic("expected_reward", revenue, dims="arm")
    model.outcomes = ["bought", "spend"]
    return model


def delayed_conversion(
    arms: Labels,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    typical_delay: float = 2.0,
    same_delays: bool = False,
) -> pm.Model:
    """Conversions that come after an exponential delay. An arm is worth its final rate.

    A row says whether a visitor has ``converted`` in the time for which they have been ``watched``,
    and if so after what ``delay``. Declare the context: Bandit(model, context=["watched"]).

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    alpha, beta : float or array
        The Beta prior of each arm's final rate.
    typical_delay : float
        The prior's guess at the mean delay, in the units of ``watched``.
    same_delays : bool
        Whether all arms share one mean delay. Where that is untrue, it favours the quickest arm.
    """
    with pm.Model(coords={"arm": labels(arms)}) as model:
        watched = pm.Data("watched", 1.0)
        p = pm.Beta("p", alpha, beta, dims="arm")
        rate = pm.Gamma("rate", 2.0, 2.0 * typical_delay, dims=None if same_delays else "arm")
        converted = pm.Bernoulli("converted", p * -pm.math.expm1(-rate * watched), dims="arm")
        # Without a conversion, whatever a log has put for the delay must teach nothing.
        wait = pm.Exponential.dist(pm.math.where(converted, rate, 1.0))
        pm.Truncated("delay", wait, upper=pm.math.where(converted, watched, np.inf), dims="arm")
        pm.Deterministic("expected_reward", p, dims="arm")
    model.outcomes = ["converted", "delay"]
    model.contexts = watched_to_the_end
    return model


def watched_to_the_end(rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
    return {"watched": np.full(n, np.inf)}


def dirichlet_multinomial(
    arms: Labels, n: int = 10, worth: Sequence[float] = (1, 2, 3, 4, 5), concentration: float = 1.0
) -> pm.Model:
    """A round of n ratings: a reward is the count in each category, and each has a worth.

    Parameters
    ----------
    arms : int or list
        How many, or their labels.
    n : int
        The ratings in a round.
    worth : list of float
        What each category is worth.
    concentration : float
        The Dirichlet prior's count for each category.
    """
    with pm.Model(coords={"arm": labels(arms), "category": range(len(worth))}) as model:
        p = pm.Dirichlet("p", np.full(len(worth), concentration), dims=("arm", "category"))
        pm.Multinomial("reward", n, p, dims=("arm", "category"))
        pm.Deterministic("expected_reward", p @ np.array(worth, dtype=float), dims="arm")
    return model
