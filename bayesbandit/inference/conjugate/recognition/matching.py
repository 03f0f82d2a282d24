"""Recognise conjugate models from their graphs.

A wrong match would give wrong answers in silence, so each matcher proves its case and declines
otherwise. A model that is declined goes to MCMC, with the reason.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable, ancestors

from bayesbandit.graph.algebra import exponent
from bayesbandit.graph.nodes import building_graphs, depends_on, positions_in, static_shape
from bayesbandit.graph.simplify import broadcast, simplify
from bayesbandit.inference.conjugate.recognition.feeds import Feed, OneCell
from bayesbandit.inference.conjugate.recognition.linear_gaussian import (
    GaussianMatch,
    Step,
    is_gaussian,
    linear_step,
    match_cell_by_cell,
    match_gaussian,
)
from bayesbandit.inference.conjugate.recognition.observations import (
    ONE,
    NotConjugateError,
    Observation,
    confirm,
    observations,
)
from bayesbandit.model.distributions.families import family_name, parameters_of
from bayesbandit.model.distributions.traits import fixed_parameters
from bayesbandit.model.problem import Problem, remembered
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.schema.labels import listing

_GAMMAS = (pm.Gamma, pm.InverseGamma, pm.Exponential)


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

    def __init__(self, family: str, prior: np.ndarray, feed: Feed, power: float = 1.0) -> None:
        self.family, self.prior, self.feed, self.power = family, prior, feed, power
        self.likelihood, self.known = feed.observation.family, feed.known
        self.description = f"{family} prior with {self.likelihood} rewards"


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


@remembered
def conjugacy(problem: Problem) -> Conjugacy | str:
    """The conjugate structure of a model, or the reason why it has none."""
    model = problem.graph
    if terms := [*model.source.potentials, *model.source.observed_RVs]:
        return f"{terms[0].name!r} adds a term to the prior"
    if not problem.prior.is_reference:
        return "a prior has a constraining transform or a custom density"
    try:
        with building_graphs():
            if not (found := observations(model)):
                return "the rewards depend on no parameters"
            groups = [(model.latents, found)] if model.steps else _independent_groups(model, found)
            step = linear_step(model, problem.motion) if model.steps else None
            return Conjugacy([_factor(model, *group, step) for group in groups])
    except NotConjugateError as error:
        return str(error)
    except (NotImplementedError, TypeError) as error:
        return f"PyTensor cannot work out its exact form: {error!r:.100}"


def direct_match(problem: Problem) -> ArmMatch | GaussianMatch | None:
    return None if problem.moves or isinstance(found := conjugacy(problem), str) else found.direct


def _factor(
    model: ModelGraph, latents: list[Variable], found: list[Observation], step: Step | None
) -> Factor:
    if len({observation.family for observation in found}) > 1:
        names = listing(list(dict.fromkeys(observation.outcome.name for observation in found)))
        raise NotConjugateError(f"likelihoods of different kinds share parameters in {names}")
    places = model.layout.positions()
    positions = np.concatenate([places[rv.name].ravel() for rv in latents])
    if found[0].family == "Normal" and all(is_gaussian(model, rv) for rv in latents):
        by_cell = None if step else match_cell_by_cell(model, latents, found)
        match = by_cell or match_gaussian(model, latents, found, step)
        return Factor(match, match.feeds, positions)
    if step:
        raise NotConjugateError("it moves, and its priors and rewards are not all Normal")
    matches = [_MATCHERS[o.family](model, latents, o) for o in found]
    return Factor(matches[0], [each.feed for each in matches], positions)


def _match_beta(model: ModelGraph, latents: list[Variable], found: Observation) -> ArmMatch:
    prior, _ = _prior(model, latents, (pm.Beta, pm.Uniform))
    cells = OneCell.of(model, found)
    trials = _trials(cells, latents[0], "the success probability is")
    feed = _feed(model, latents, found, cells, trials, lambda n, p: [n, p])
    return ArmMatch("Beta", prior, feed)


def _match_gamma(model: ModelGraph, latents: list[Variable], found: Observation) -> ArmMatch:
    prior, power = _prior(model, latents, _GAMMAS)
    [rv], cells = latents, OneCell.of(model, found)
    sign = 1 if found.family == "Poisson" else -1  # PyMC gives an Exponential its scale.
    rate = cells.graphs[0] if sign == 1 else 1 / cells.graphs[0]
    problem = f"the rate is not a multiple of {rv.name!r}"
    exposure = _coefficient(rate, cells.own[rv], power, problem)
    feed = _feed(model, latents, found, cells, exposure, lambda c, x: [(c * x**power) ** sign])
    return ArmMatch("Gamma", prior, feed, power)


def _match_dirichlet(model: ModelGraph, latents: list[Variable], found: Observation) -> ArmMatch:
    """A count goes to whichever element gave its category's probability."""
    prior, _ = _prior(model, latents, (pm.Dirichlet,))
    [rv], cells = latents, OneCell.of(model, found)
    _trials(cells, rv, "the category probabilities are")
    place, weight, n = cells.place, found.weight, static_shape(rv)[-1]
    if are_counts := found.family == "Multinomial":
        weight = weight * found.value
    else:
        chosen = pt.eq(np.arange(static_shape(place)[-1]), found.value[..., None])
        place = (place * chosen).sum(axis=-1)
    numbers = [broadcast(ONE, found.outcome.shape)]
    found = replace(found, value=place % n, weight=weight)
    feed = Feed(model, found, numbers, place // n, _is_by_arm(model, cells, rv))
    draws = model.probes.drawn[rv].reshape(len(model.probes), -1, n)
    feed.confirm(lambda _, p: [p[..., 0, :] if are_counts else p], draws)
    return ArmMatch("Dirichlet", prior.reshape(-1, n), feed)


@np.errstate(all="ignore")
def _match_normal(model: ModelGraph, latents: list[Variable], found: Observation) -> ArmMatch:
    if len(latents) != 2 or not isinstance(latents[1].owner.op, pm.Normal):
        other = next(rv for rv in latents if not is_gaussian(model, rv))
        raise NotConjugateError(f"the prior of {other.name!r} is {family_name(other)}, not Normal")
    gamma, power = _prior(model, latents[:1], _GAMMAS)
    (spread, rv), shape = latents, static_shape(latents[1])
    if static_shape(spread) != shape:
        raise NotConjugateError(f"{spread.name!r} and {rv.name!r} differ in shape")
    problem = f"the variances of {rv.name!r} and the reward do not both follow {spread.name!r}"
    centre, width = model.plain(parameters_of(rv))
    within, cells = OneCell(model, [broadcast(width, shape)], problem), OneCell.of(model, found)
    if not within.is_at(positions_in(rv)):
        raise NotConjugateError(problem)
    (mean, sigma), own = cells.graphs, cells.own[rv]
    if mean is not own or not isinstance(centre, Constant) or depends_on([sigma], [own]):
        raise NotConjugateError(f"the reward's mean is not {rv.name!r} with a fixed prior mean")
    k = -power / 2
    scale, noise = (_coefficient(c.graphs[-1], c.own[spread], k, problem) for c in (within, cells))
    centres, scales = (np.broadcast_to(v.data, shape) for v in (centre, scale))
    if not (np.all((scales > 0) & (scales < np.inf)) and np.isfinite(centres).all()):
        raise NotConjugateError("the model has an invalid parameter")
    confirm(model, rv.name, parameters_of(rv), [centres, scales * model.probes.drawn[spread] ** k])
    feed = _feed(model, latents, found, cells, noise, lambda c, x, mu: [mu, c * x**k])
    prior = np.column_stack([centres.ravel(), scales.ravel() ** -2.0, gamma])
    return ArmMatch("Normal-inverse-gamma", prior, feed, power)


_MATCHERS = {
    **dict.fromkeys(["Bernoulli", "Binomial", "Geometric", "NegativeBinomial"], _match_beta),
    **dict.fromkeys(["Poisson", "Exponential"], _match_gamma),
    **dict.fromkeys(["Categorical", "Multinomial"], _match_dirichlet),
    "Normal": _match_normal,
}


def _prior(
    model: ModelGraph, latents: list[Variable], families: tuple[type, ...]
) -> tuple[np.ndarray, float]:
    """Of a lone variable from one of these families: a match's ``prior`` and ``power``."""
    rv, op = latents[0], latents[0].owner.op
    if latents[1:]:
        names = listing([each.name for each in latents])
        raise NotConjugateError(f"no conjugate family has a joint prior on {names}")
    if not isinstance(op, families):
        raise NotConjugateError(
            f"the prior of {rv.name!r} is {family_name(rv)}, not {families[0].__name__}"
        )
    if (parameters := fixed_parameters(model, rv)) is None:
        raise NotConjugateError(f"{rv.name!r} has a hyperprior")
    confirm(model, rv.name, parameters_of(rv), parameters)
    numbers = np.column_stack([np.broadcast_to(p, static_shape(rv)).ravel() for p in parameters])
    if isinstance(op, pm.Uniform):
        if np.any(numbers != [0, 1]):
            raise NotConjugateError(f"the prior of {rv.name!r} is Uniform, but not from 0 to 1")
        numbers = np.ones_like(numbers)
    if not np.all((numbers > 0) & (numbers < np.inf)):
        raise NotConjugateError(f"the prior of {rv.name!r} has invalid parameters")
    if isinstance(op, pm.Gamma | pm.Exponential):
        # PyMC keeps a scale, and the families a shape and a rate.
        shape = numbers[:, 0] if isinstance(op, pm.Gamma) else np.ones(len(numbers))
        numbers = np.column_stack([shape, 1 / numbers[:, -1]])
    return numbers, -1.0 if isinstance(op, pm.InverseGamma) else 1.0


def _feed(
    model: ModelGraph,
    latents: list[Variable],
    found: Observation,
    cells: OneCell,
    number: Variable,
    claim: Callable[..., list[Any]],
) -> Feed:
    """``claim`` gives the likelihood's parameters from the number and a cell's ``latents``."""
    numbers = [broadcast(number, found.outcome.shape)]
    feed = Feed(model, found, numbers, cells.place, _is_by_arm(model, cells, latents[0]))
    draws = np.dstack([model.probes.drawn[rv].reshape(len(model.probes), -1) for rv in latents])
    feed.confirm(lambda known, own: claim(known[..., 0], *np.unstack(own, axis=-1)), draws)
    return feed


def _is_by_arm(model: ModelGraph, cells: OneCell, rv: Variable) -> bool:
    is_per_arm = static_shape(rv)[: rv.ndim - rv.owner.op.ndim_supp] == (len(model.arms),)
    return is_per_arm and cells.is_at(positions_in(rv)[model.arm])


def _trials(cells: OneCell, rv: Variable, subject: str) -> Variable:
    """Their number, if the likelihood's last parameter is the variable and no other uses it."""
    (*trials, p), own, problem = cells.graphs, cells.own[rv], f"{subject} not {rv.name!r} itself"
    factor = _coefficient(p, own, 1, problem)
    if getattr(factor, "unique_value", None) != 1 or depends_on(trials, [own]):
        raise NotConjugateError(problem)
    return trials[0] if trials else ONE


def _coefficient(graph: Variable, variable: Variable, power: float, problem: str) -> Variable:
    """``c``, where the graph is ``c * variable**power``."""
    if exponent(graph, variable) != power:
        raise NotConjugateError(problem)
    return simplify([graph], {variable: ONE})[0]


def _independent_groups(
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
