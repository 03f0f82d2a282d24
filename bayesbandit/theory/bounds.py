"""Regret bounds, each given as a number only where its conditions hold."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import isfinite, pi
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

from bayesbandit.agent.settings import Agent
from bayesbandit.errors import UndeclaredContextError, whole_number
from bayesbandit.inference.conjugate.recognition.linear_gaussian import GaussianMatch
from bayesbandit.inference.conjugate.recognition.matching import direct_match
from bayesbandit.inference.density.verification import density_of
from bayesbandit.inference.look import Look
from bayesbandit.model.distributions.traits import fixed_parameters, is_fixed, linear_dimension
from bayesbandit.model.problem import Problem, data_among, read_model
from bayesbandit.model.reading.identity import same_model
from bayesbandit.numerics import NEGLIGIBLE
from bayesbandit.policies import HoeffdingUCB, Thompson
from bayesbandit.schema.contexts import NO_CONTEXT
from bayesbandit.theory.entropy import prior_best, problem_of

if TYPE_CHECKING:
    from bayesbandit.bandit.live import Bandit

# Where the first pulls' gaps have no limit, they are taken at this quantile of the prior.
_GAP_RISK = 0.001


class UnmetError(Exception):
    """A condition of a bound fails."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnmetError(reason)


class _Setting:
    """An agent's model in a world. Each property raises ``UnmetError`` if it does not exist."""

    def __init__(self, problem: Problem, world: Problem, ucb: HoeffdingUCB) -> None:
        self.problem, self.world, self.delta, self._sigma = problem, world, ucb.delta, ucb.sigma
        self.n_arms, self.scales = len(world.arms), world.scales
        self.scale, self.shift = np.array(world.value_map or (np.nan, np.nan))
        self.failure = pi**2 / 3 * self.n_arms * ucb.delta**2
        self.value_range = self.scales.values[1] - self.scales.values[0]

    def bound(self, name: str, t: np.ndarray) -> tuple[np.ndarray, str]:
        """Its values, or NaN and the reason. All bounds need the first three conditions."""
        problem, world = self.problem, self.world
        try:
            require(not (problem.moves or world.moves), "parameters move, so no arm stays best")
            require(not (problem.contexts or world.contexts), "the model has a context")
            require(world.value_map, "the value is not a known affine function of a mean reward")
            return BOUNDS[name].formula(self, t.astype(float)), ""
        except UnmetError as error:
            return np.full(len(t), np.nan), str(error)

    @property
    def sigma(self) -> float:
        own, family = self.scales.sigma, self.world.support.family
        require(not self.scales.has_heavy_tails, f"{family} rewards are not sub-Gaussian")
        if self._sigma is None:
            require(isfinite(own), "the noise scale has no limit in the model: give sigma=")
            return own
        require(
            not isfinite(own) or self._sigma >= own, f"sigma is below the rewards' scale, {own:g}"
        )
        return self._sigma

    @cached_property
    def gaps(self) -> np.ndarray:
        """Shaped (draw of the world's prior, arm)."""
        values = self.world.values(Look.at_prior(self.world).pool[None], NO_CONTEXT)[0]
        return values.max(axis=1, keepdims=True) - values

    @property
    def fixed_gaps(self) -> np.ndarray:
        require(is_fixed(self.world.graph), "it needs a fixed θ*: give world=pm.do(model, {...})")
        return self.gaps[0]

    @property
    def worst_gap(self) -> float:
        """The most that a round can lose, on average."""
        return self.value_range if isfinite(self.value_range) else self.gaps.max(axis=1).mean()

    def require_true_prior(self) -> None:
        require(self._is_own_prior, "the world is not drawn from the model's own prior")

    @cached_property
    def _is_own_prior(self) -> bool:
        return same_model(self.problem, self.world)

    def require_unit_rewards(self) -> None:
        self.require_true_prior()
        low, high = self.scales.rewards
        require(0 <= low <= high <= 1, "rewards do not lie in [0, 1]")


def _predictive_variance(s: _Setting) -> float:
    """s²: the least known limit on a reward's predictive scale, under every posterior."""
    low, high = s.scales.rewards
    if isinstance(match := direct_match(s.problem), GaussianMatch):
        noise, design = match.known.fixed[:, 0], match.known.fixed[:, 2:]
        variance = np.max(s.scale**2 * (np.sum(design**2, axis=1) + noise**2))
        return min(variance, (high - low) ** 2 / 4)
    if isfinite(high - low):
        return (high - low) ** 2 / 4
    variance = min(s.sigma, s.scales.sigma) ** 2 + s.value_range**2 / 4
    reason = "the predictive scale has no limit: the prior is neither Gaussian nor bounded"
    require(isfinite(variance), reason)
    return variance


def _entropy(s: _Setting, t: np.ndarray) -> np.ndarray:
    s.require_true_prior()
    information_ratio = 2 * linear_dimension(s.problem.graph) * _predictive_variance(s)
    return np.sqrt(information_ratio * prior_best(s.problem, NO_CONTEXT).most * t)


def _entropy_simple(s: _Setting, t: np.ndarray) -> np.ndarray:
    s.require_unit_rewards()
    return np.sqrt(s.n_arms * t * prior_best(s.problem, NO_CONTEXT).most)


def _ucb(s: _Setting, t: np.ndarray) -> np.ndarray:
    widths = 8 * s.sigma * np.sqrt(s.n_arms * t * np.log(t / s.delta))
    require(same_values(s.problem, s.world), "the agent values rewards differently from the world")
    require(
        s.failure + _GAP_RISK < 1, "with this many arms it may fail with probability 1: lower delta"
    )
    if isfinite(s.value_range) and not is_fixed(s.world.graph):
        return widths + (s.n_arms - 1) * s.value_range
    return widths + np.quantile(s.gaps.sum(axis=1), 1 - _GAP_RISK)


def _posterior_sampling(s: _Setting, t: np.ndarray) -> np.ndarray:
    s.require_true_prior()
    widths = 16 * s.sigma * np.sqrt(s.n_arms * t * np.log(t / s.delta))
    require(isfinite(s.value_range), "the arms' values have no known range")
    return widths + s.value_range * (s.n_arms + 2 * t * s.failure)


def _prior_free(s: _Setting, t: np.ndarray) -> np.ndarray:
    s.require_unit_rewards()
    return 14 * np.sqrt(s.n_arms * t)


def _lai_robbins(s: _Setting, t: np.ndarray) -> np.ndarray:
    gaps, family = s.fixed_gaps, s.world.support.family
    parameters = fixed_parameters(s.world.graph, s.world.graph.outcome)
    if family not in _DIVERGENCES or not parameters:
        raise UnmetError(f"the divergence of {family} rewards is not known")
    require(s.problem.support.family == family, "the model's likelihood is not the world's")
    if not is_fixed(s.problem.graph):
        density = density_of(s.problem)
        is_simple = density.arms_are_independent and density.block_size == 1
        require(is_simple, "arms are not independent, with one parameter each")
    values = s.world.values(np.zeros((1, 1, s.world.layout.size)), NO_CONTEXT)[0, 0]
    with np.errstate(all="ignore"):
        # How hard it is to tell each arm from a version of it that would be the best.
        divergences = _DIVERGENCES[family](
            (values - s.shift) / s.scale, (values.max() - s.shift) / s.scale, parameters
        )
        return np.nansum((gaps / divergences)[gaps > 0]) * np.log(t)


def _gap_dependent(s: _Setting, t: np.ndarray) -> np.ndarray:
    gaps = s.fixed_gaps
    return np.minimum(
        s.sigma * np.sqrt(s.n_arms * t), s.sigma**2 * np.sum(1 / gaps[gaps > 0]) * np.log(t)
    )


class Bound(NamedTuple):
    formula: Callable[[_Setting, np.ndarray], np.ndarray]
    kind: str
    policy: str
    regret: str
    source: str


_ON_THOMPSON = "expectation", "Thompson", "Bayesian"
BOUNDS = {
    "entropy": Bound(_entropy, *_ON_THOMPSON, "Russo and Van Roy 2016"),
    "entropy_simple": Bound(_entropy_simple, *_ON_THOMPSON, "Russo and Van Roy 2016"),
    "ucb": Bound(
        _ucb,
        "high-probability",
        "HoeffdingUCB",
        "frequentist",
        "Hoeffding's inequality, a union bound",
    ),
    "posterior_sampling": Bound(_posterior_sampling, *_ON_THOMPSON, "Russo and Van Roy 2014"),
    "prior_free": Bound(_prior_free, *_ON_THOMPSON, "Bubeck and Liu 2013"),
    "lai_robbins": Bound(
        _lai_robbins, "asymptotic", "any consistent", "frequentist", "Lai and Robbins 1985"
    ),
    "gap_dependent": Bound(
        _gap_dependent,
        "order",
        "UCB, Thompson",
        "frequentist",
        "the analysis of UCB, without constants",
    ),
}


def _binomial(mean: np.ndarray, rival: np.ndarray, n: np.ndarray | float) -> np.ndarray:
    return special.rel_entr(mean, rival) + special.rel_entr(n - mean, n - rival)


def _negative_binomial(mean: np.ndarray, rival: np.ndarray, n: np.ndarray | float) -> np.ndarray:
    return special.rel_entr(mean, rival) - special.rel_entr(mean + n, rival + n)


_DIVERGENCES: dict[str, Callable[[np.ndarray, np.ndarray, list[np.ndarray]], np.ndarray]] = {
    "Bernoulli": lambda mean, rival, _: _binomial(mean, rival, 1),
    "Binomial": lambda mean, rival, p: _binomial(mean, rival, p[0]),
    "Geometric": lambda mean, rival, _: _negative_binomial(mean - 1, rival - 1, 1),
    "NegativeBinomial": lambda mean, rival, p: _negative_binomial(mean, rival, p[0]),
    "Poisson": lambda mean, rival, _: special.kl_div(mean, rival),
    "Exponential": lambda mean, rival, _: mean / rival - 1 - np.log(mean / rival),
    "Normal": lambda mean, rival, p: (mean - rival) ** 2 / (2 * p[1] ** 2),
}


def same_values(problem: Problem, world: Problem) -> bool:
    own, other = problem.value_map, world.value_map
    if own is None or other is None or (order := problem.arms.order(world.arms.labels)) is None:
        return False
    return bool(np.allclose(np.array(own)[:, order], other, rtol=NEGLIGIBLE, atol=0))


def regret_bounds(
    model: "pm.Model | Bandit",
    horizon: int,
    *,
    world: pm.Model | None = None,
    sigma: float | None = None,
    delta: float = 0.05,
    context: Sequence[str] | None = None,
) -> pd.DataFrame:
    """What theory promises for a model after ``horizon`` rounds, with a row for each bound.

    Parameters
    ----------
    model : pymc.Model or Bandit
        A bandit stands for its model. Its history plays no part.
    horizon : int
    world : pymc.Model, optional
        Where the rewards come from, if not from the model's own prior. ``pm.do`` fixes θ*.
    sigma : float, optional
        The rewards' sub-Gaussian scale, where it cannot be read from the model.
    delta : float
        The ``delta`` of ``HoeffdingUCB``, whose intervals two of the bounds use.
    context : list of str, optional
        Which ``pm.Data`` are contexts; ``[]`` for none. No bound covers a context.

    Returns
    -------
    DataFrame
        ``value`` is NaN where ``applies`` is False, and ``reason`` says why. ``vacuous`` marks a
        bound above the regret of always playing the worst arm. ``confidence`` is the probability
        with which a high-probability bound holds.
    """
    horizon, ucb = whole_number("horizon", horizon), HoeffdingUCB(delta, sigma)
    doubt = ""
    reading = (given := problem_of(model)) or read_model(model, context or (), is_world=True)
    if given is None and not is_fixed(reading.graph):
        try:
            reading = read_model(model, context)
        except UndeclaredContextError:
            doubt = "a pm.Data may be a context; if all are fixed, say so with context=[]"
    truth = reading
    if world is not None:
        truth = read_model(world, data_among(reading.contexts.names, world), is_world=True)
    if reading.arms.order(truth.arms.labels) is None:
        raise ValueError("The model and the world must have the same arms.")
    s, rows = _Setting(reading, truth, ucb), {}
    confidence = 1 - s.failure - (0 if isfinite(s.value_range) else _GAP_RISK)
    for name, bound in BOUNDS.items():
        [value], reason = ([np.nan], doubt) if doubt else s.bound(name, np.array([horizon]))
        rows[name] = {
            "value": value,
            "kind": bound.kind,
            "applies": not reason,
            "reason": reason,
            "vacuous": not reason and bool(value > horizon * s.worst_gap),
            "confidence": confidence if name == "ucb" and not reason else np.nan,
            "policy": bound.policy,
            "regret": bound.regret,
            "source": bound.source,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("bound")


def agent_bounds(agent: Agent, world: Problem, t: np.ndarray) -> np.ndarray:
    """The bounds on this agent in this world, shaped (bound, t); NaN where none covers it.

    Feedback is taken to be immediate. The rate and the order are left out, as they limit nothing.
    """
    result, rule = np.full((len(BOUNDS), len(t)), np.nan), agent.rule
    # The policy's own sigma may be a guess, so the world must vouch for it.
    is_ucb = type(rule) is HoeffdingUCB and isfinite(world.scales.sigma)
    is_thompson = rule == Thompson() and agent.engine.inference != "laplace"
    if agent.discount == 1 and (is_ucb or is_thompson):
        s = _Setting(agent.problem, world, rule if type(rule) is HoeffdingUCB else HoeffdingUCB())
        for row, (name, bound) in zip(result, BOUNDS.items(), strict=True):
            if bound.policy == type(rule).__name__:
                row[:] = s.bound(name, t)[0]
    return result
