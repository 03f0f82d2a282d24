"""Recognise conjugate models from their graphs.

A wrong match would give wrong answers in silence, so each matcher proves its case and declines
otherwise. A model that is declined goes to MCMC, with the reason.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable, ancestors

from bayesbandit.graph.algebra import exponent
from bayesbandit.graph.nodes import PYTENSOR_LOCK, depends_on, positions_in, static_shape
from bayesbandit.graph.simplify import broadcast, simplify
from bayesbandit.inference.conjugate.recognition.feeds import Feed, Known, OneCell
from bayesbandit.inference.conjugate.recognition.linear_gaussian import (
    GaussianMatch,
    Step,
    is_gaussian,
    linear_step,
    match_cell_by_cell,
    match_gaussian,
)
from bayesbandit.inference.conjugate.recognition.observations import (
    NotConjugateError,
    Observation,
    observations,
)
from bayesbandit.model.distributions.families import family_name, parameters_of
from bayesbandit.model.distributions.traits import fixed_parameters
from bayesbandit.model.motion import Motion
from bayesbandit.model.prior import Prior
from bayesbandit.model.problem import Problem, per_problem
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.probes import Points
from bayesbandit.schema.labels import listing

_GAMMAS = (pm.Gamma, pm.InverseGamma, pm.Exponential)
_ONE = pt.constant(1.0, dtype="float64")


@dataclass(frozen=True)
class ArmMatch:
    """Independent cells, each with a conjugate prior. Outside a product, the cells are the arms.

    Attributes
    ----------
    prior : ndarray
        The hyperparameters, shaped (cell, hyperparameter).
    feed : Feed
        It has the likelihood's one known number: trials, exposure or relative noise.
    power : float
        The model's variable is the conjugate one (a rate or a precision) to this power.
    """

    family: str
    prior: np.ndarray
    feed: Feed
    power: float = 1.0

    @property
    def likelihood(self) -> str:
        return self.feed.observation.family

    @cached_property
    def known(self) -> Known:
        return self.feed.known

    @property
    def description(self) -> str:
        return f"{self.family} prior with {self.likelihood} rewards"


@dataclass(frozen=True)
class Factor:
    """One family's match, the ways by which rows reach it, and where its parameters belong."""

    match: Any
    feeds: list[Feed]
    positions: np.ndarray


@dataclass(frozen=True)
class Conjugacy:
    """A product of conjugate posteriors, over parameters that share no factor."""

    factors: list[Factor]

    @property
    def direct(self) -> ArmMatch | GaussianMatch | None:
        """The one family, if it reads rows just as they are."""
        return self.factors[0].match if self.factors[0].feeds[0].is_direct else None

    @property
    def description(self) -> str:
        texts = [factor.match.description for factor in self.factors]
        names = [
            ", ".join(dict.fromkeys(feed.observation.outcome.name for feed in factor.feeds))
            for factor in self.factors
        ]
        if len(set(names)) > 1:
            texts = [f"{text} ({name})" for text, name in zip(texts, names, strict=True)]
        return "; ".join(texts)


@per_problem
def conjugacy(problem: Problem) -> Conjugacy | str:
    """The conjugate structure of a model, or the reason why it has none."""
    with PYTENSOR_LOCK:
        return _recognised(problem.graph, problem.prior, problem.motion)


def direct_match(problem: Problem) -> ArmMatch | GaussianMatch | None:
    return None if problem.moves or isinstance(found := conjugacy(problem), str) else found.direct


def _recognised(model: ModelGraph, prior: Prior, motion: Motion) -> Conjugacy | str:
    source = model.source
    try:
        if source.potentials or source.observed_RVs:
            name = [*source.potentials, *source.observed_RVs][0].name
            raise NotConjugateError(f"{name!r} adds a term to the prior")
        if not prior.is_reference:
            raise NotConjugateError("a prior has a constraining transform or a custom density")
        if not (found := observations(model)):
            raise NotConjugateError("the rewards depend on no parameters")
        groups = [(model.latents, found)] if model.steps else independent_groups(model, found)
        step = linear_step(model, motion) if model.steps else None
        factors = [_factor(model, *group, step) for group in groups]
    except NotConjugateError as error:
        return str(error)
    except (NotImplementedError, TypeError) as error:
        return f"PyTensor cannot work out its exact form: {error!r:.100}"
    return Conjugacy(factors)


def _factor(
    model: ModelGraph, latents: list[Variable], found: list[Observation], step: Step | None
) -> Factor:
    """The match of one group, if every distribution's parameters are PyMC's as it has them."""
    if len({observation.family for observation in found}) > 1:
        names = listing(list(dict.fromkeys(observation.outcome.name for observation in found)))
        raise NotConjugateError(f"likelihoods of different kinds share parameters in {names}")
    places = model.layout.positions()
    positions = np.concatenate([places[rv.name].ravel() for rv in latents])
    points = model.probes.parameters.copy()
    if found[0].family == "Normal" and all(is_gaussian(model, rv) for rv in latents):
        by_cell = None if step else match_cell_by_cell(model, latents, found)
        match: Any = by_cell or match_gaussian(model, latents, found, step)
        feeds = match.feeds
        points[:, positions], priors, likelihood = match.claims(model, latents)
    elif step:
        raise NotConjugateError("it moves, and its priors and rewards are not all Normal")
    else:
        matches = [_MATCHERS[o.family](model, latents, o) for o in found]
        match, feeds = matches[0], [each.feed for each in matches]
        numbers, likelihood = _claims(model, match, latents)
        priors = {rv: (parameters_of(rv), claimed) for rv, claimed in numbers.items()}

    given = model.probes.at(points)
    for rv, (graphs, claimed) in priors.items():
        _confirm(model, rv.name, graphs, claimed, given)
    for feed in feeds:
        observation, outcomes = feed.observation, model.probes.outcomes.copy()
        opened = dict(given)
        for gate in observation.gates:
            outcomes[..., model.outcome_layout.slices[gate.name]] = 1.0
            opened[gate.rv] = np.ones(outcomes.shape[:2])
        with np.errstate(all="ignore"):
            claimed = likelihood(*feed.for_arms(model.probes.contexts, outcomes))
        _confirm(model, observation.outcome.name, observation.written, claimed, opened)
    return Factor(match, feeds, positions)


def _confirm(
    model: ModelGraph, name: str, graphs: list[Variable], claimed: list[Any], given: Points
) -> None:
    """The claims are of the last of a distribution's parameters."""
    for graph, ours in zip(graphs[::-1], claimed[::-1], strict=False):
        if case := model.probes.disagreement(graph, ours, given):
            raise NotConjugateError(f"the exact form of {name!r} has {case}")


@np.errstate(all="ignore")
def _claims(
    model: ModelGraph, match: ArmMatch, latents: list[Variable]
) -> tuple[dict[Variable, list[Any]], Callable[[np.ndarray, np.ndarray], list[Any]]]:
    """At the probes: the priors' parameters, and the likelihood's from its numbers and cells."""
    rv, shape = latents[0], static_shape(latents[0])
    named = model.layout.named(model.probes.parameters)
    draws = [named[each.name] for each in latents]

    def likelihood(numbers: np.ndarray, cells: np.ndarray) -> list[Any]:
        known, points = numbers[..., 0], np.arange(len(draws[0]))
        points = points.reshape(-1, *[1] * (cells.ndim - 1))
        if match.family == "Dirichlet":
            cells = cells[..., 0] if match.likelihood == "Multinomial" else cells
            by_cell = draws[0].reshape(len(points), -1, shape[-1])
            return [by_cell[points.reshape(points.shape[: cells.ndim]), cells]]
        first, *mean = (draw.reshape(len(points), -1)[points, cells] for draw in draws)
        if match.family == "Beta":
            return [known, first]
        if match.family == "Gamma":
            return [(known * first**match.power) ** (1 if match.likelihood == "Poisson" else -1)]
        return [*mean, known * first ** (-match.power / 2)]

    if match.family == "Dirichlet":
        return {rv: [match.prior.reshape(shape)]}, likelihood
    prior = list(match.prior.T.reshape(-1, *shape))
    if match.family == "Beta":
        return {rv: prior if isinstance(rv.owner.op, pm.Beta) else []}, likelihood
    claims = {rv: [prior[-2], prior[-1] ** -match.power]}
    if latents[1:]:
        claims[latents[1]] = [prior[0], (prior[1] * draws[0] ** match.power) ** -0.5]
    return claims, likelihood


def _match_beta(model: ModelGraph, latents: list[Variable], found: Observation) -> ArmMatch:
    [rv] = _of_families(latents, [(pm.Beta, pm.Uniform)])
    if isinstance(rv.owner.op, pm.Beta):
        prior = _hyperparameters(model, rv)
    elif np.all((prior := _constants(model, rv)) == [0, 1]):
        prior = np.ones_like(prior)
    else:
        raise NotConjugateError(f"the prior of {rv.name!r} is Uniform, but not from 0 to 1")
    cells = OneCell.of(model, found)
    if not _is_chance(cells, rv):
        raise NotConjugateError(f"the success probability is not {rv.name!r} itself")
    trials = cells.graphs[0] if cells.graphs[1:] else _ONE
    return ArmMatch("Beta", prior, _feed(model, found, cells, rv, trials))


def _match_gamma(model: ModelGraph, latents: list[Variable], found: Observation) -> ArmMatch:
    [rv] = _of_families(latents, [_GAMMAS])
    prior, power = _gamma_prior(model, rv)
    cells = OneCell.of(model, found)
    # PyMC gives an Exponential its scale.
    rate = cells.graphs[0] if found.family == "Poisson" else 1 / cells.graphs[0]
    problem = f"the rate is not a multiple of {rv.name!r}"
    exposure = _coefficient(rate, cells.own[rv], power, problem)
    return ArmMatch("Gamma", prior, _feed(model, found, cells, rv, exposure), power)


def _match_dirichlet(model: ModelGraph, latents: list[Variable], found: Observation) -> ArmMatch:
    """A count goes to whichever element gave its category's probability."""
    [rv] = _of_families(latents, [(pm.Dirichlet,)])
    cells, n = OneCell.of(model, found), static_shape(rv)[-1]
    if not _is_chance(cells, rv):
        raise NotConjugateError(f"the category probabilities are not {rv.name!r} itself")
    shape, place, weight = found.outcome.shape, cells.place, found.weight
    if found.family == "Multinomial":
        weight = weight * found.value
    else:
        chosen = pt.eq(np.arange(static_shape(place)[-1]), found.value[..., None])
        place = (place * chosen).sum(axis=-1)
    numbers, is_by_arm = [broadcast(_ONE, shape)], _is_by_arm(model, cells, rv)
    feed = Feed(model, found, numbers, place // n, place % n, weight, is_by_arm)
    return ArmMatch("Dirichlet", _hyperparameters(model, rv).reshape(-1, n), feed)


def _match_normal(model: ModelGraph, latents: list[Variable], found: Observation) -> ArmMatch:
    if len(latents) != 2 or not isinstance(latents[1].owner.op, pm.Normal):
        other = next(rv for rv in latents if not is_gaussian(model, rv))
        raise NotConjugateError(f"the prior of {other.name!r} is {family_name(other)}, not Normal")
    spread_rv, mean_rv = _of_families(latents, [_GAMMAS, (pm.Normal,)])
    gamma, power = _gamma_prior(model, spread_rv)
    shape, problem = static_shape(mean_rv), f"the variances of {mean_rv.name!r} and the reward"
    problem += f" do not both follow {spread_rv.name!r}"
    if static_shape(spread_rv) != shape:
        raise NotConjugateError(f"{spread_rv.name!r} and {mean_rv.name!r} differ in shape")
    centre, prior_sigma = model.plain(parameters_of(mean_rv))
    if not depends_on([prior_sigma], model.parameters):
        raise NotConjugateError(problem)
    within, cells = (
        OneCell(model, mean_rv.name, [broadcast(prior_sigma, shape)]),
        OneCell.of(model, found),
    )
    (mean, sigma), own = cells.graphs, cells.own[mean_rv]
    if mean is not own or not isinstance(centre, Constant) or depends_on([sigma], [own]):
        raise NotConjugateError(
            f"the reward's mean is not {mean_rv.name!r} with a fixed prior mean"
        )
    scale, noise = (
        _coefficient(graph, each.own[spread_rv], -power / 2, problem)
        for graph, each in [(within.graphs[0], within), (sigma, cells)]
    )
    if not within.is_at(positions_in(mean_rv)):
        raise NotConjugateError(problem)
    centres, scales = (np.broadcast_to(v.data, shape).ravel() for v in (centre, scale))
    if not (np.all((scales > 0) & (scales < np.inf)) and np.isfinite(centres).all()):
        raise NotConjugateError("the model has an invalid parameter")
    prior = np.column_stack([centres, scales**-2.0, gamma])
    feed = _feed(model, found, cells, mean_rv, noise, positive=True)
    return ArmMatch("Normal-inverse-gamma", prior, feed, power)


_MATCHERS = {
    **dict.fromkeys(["Bernoulli", "Binomial", "Geometric", "NegativeBinomial"], _match_beta),
    **dict.fromkeys(["Poisson", "Exponential"], _match_gamma),
    **dict.fromkeys(["Categorical", "Multinomial"], _match_dirichlet),
    "Normal": _match_normal,
}


def _of_families(latents: list[Variable], families: Sequence[tuple[type, ...]]) -> list[Variable]:
    if len(latents) != len(families):
        names = listing([rv.name for rv in latents])
        raise NotConjugateError(f"no conjugate family has a joint prior on {names}")
    for rv, allowed in zip(latents, families, strict=True):
        if not isinstance(rv.owner.op, allowed):
            raise NotConjugateError(
                f"the prior of {rv.name!r} is {family_name(rv)}, not {allowed[0].__name__}"
            )
    return latents


def _is_by_arm(model: ModelGraph, cells: OneCell, rv: Variable) -> bool:
    is_per_arm = static_shape(rv)[: rv.ndim - rv.owner.op.ndim_supp] == (len(model.arms),)
    return is_per_arm and cells.is_at(positions_in(rv)[model.arm])


def _feed(
    model: ModelGraph,
    found: Observation,
    cells: OneCell,
    rv: Variable,
    number: Variable,
    positive: bool = False,
) -> Feed:
    numbers, is_by_arm = [broadcast(number, found.outcome.shape)], _is_by_arm(model, cells, rv)
    return Feed(model, found, numbers, cells.place, found.value, found.weight, is_by_arm, positive)


def _is_chance(cells: OneCell, rv: Variable) -> bool:
    """Whether the likelihood's last parameter is the variable itself, and no other uses it."""
    (*trials, p), own = cells.graphs, cells.own[rv]
    [factor] = simplify([p], {own: _ONE})
    is_itself = exponent(p, own) == 1 and getattr(factor, "unique_value", None) == 1
    return is_itself and not depends_on(trials, [own])


def _constants(model: ModelGraph, rv: Variable) -> np.ndarray:
    """The parameters of a prior, shaped (element, parameter)."""
    if (parameters := fixed_parameters(model, rv)) is None:
        raise NotConjugateError(f"{rv.name!r} has a hyperprior")
    return np.column_stack([np.broadcast_to(p, static_shape(rv)).ravel() for p in parameters])


def _hyperparameters(model: ModelGraph, rv: Variable) -> np.ndarray:
    numbers = _constants(model, rv)
    if not np.all((numbers > 0) & (numbers < np.inf)):
        raise NotConjugateError(f"the prior of {rv.name!r} has invalid parameters")
    return numbers


def _gamma_prior(model: ModelGraph, rv: Variable) -> tuple[np.ndarray, float]:
    """The shape and rate of a Gamma variable, and which power of it ``rv`` is."""
    op = rv.owner.op
    if isinstance(op, pm.InverseGamma):
        return _hyperparameters(model, rv), -1.0
    numbers = _hyperparameters(model, rv)
    shape = numbers[:, 0] if isinstance(op, pm.Gamma) else np.ones(len(numbers))
    return np.column_stack([shape, 1 / numbers[:, -1]]), 1.0


def _coefficient(graph: Variable, variable: Variable, power: float, problem: str) -> Variable:
    """``c``, where the graph is ``c * variable**power``."""
    if exponent(graph, variable) != power:
        raise NotConjugateError(problem)
    return simplify([graph], {variable: _ONE})[0]


def independent_groups(
    model: ModelGraph, observations: Sequence[Observation]
) -> list[tuple[list[Variable], list[Observation]]]:
    """Latent variables and observations, in groups that no prior or likelihood ties together.

    Variables that no observation bears on join a Gaussian group, which alone can hold them.
    """
    by_input = dict(zip(model.parameters, model.latents, strict=True))

    def with_parents(graphs: list[Variable]) -> set[Variable]:
        used = [by_input[v] for v in ancestors(graphs) if v in by_input]
        return set(ancestors(used)).intersection(model.latents)

    groups: list[set[Variable]] = []
    uses = [with_parents(observation.parameters) for observation in observations]
    for tied in [*uses, *(with_parents([parameter]) for parameter in model.parameters)]:
        groups = [g for g in groups if not g & tied] + [
            tied.union(*(g for g in groups if g & tied))
        ]
    found = [
        (group, [o for o, used in zip(observations, uses, strict=True) if used & group])
        for group in groups
    ]
    observed = [pair for pair in found if pair[1]]
    host, _ = max(observed, key=lambda pair: pair[1][0].family == "Normal")
    host.update(*(group for group, own in found if not own))
    return [([rv for rv in model.latents if rv in group], own) for group, own in observed]
