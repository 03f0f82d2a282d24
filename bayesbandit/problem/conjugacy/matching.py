"""Recognise conjugate models from their graphs.

A wrong match would give wrong answers in silence, so each matcher proves its case and declines
otherwise. A model that is declined goes to MCMC, with the reason.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable

from bayesbandit.problem.conjugacy.known import Known, NotConjugateError
from bayesbandit.problem.conjugacy.linear_gaussian import GaussianMatch, match_gaussian
from bayesbandit.problem.density.terms import ArmSlices
from bayesbandit.problem.distributions.families import family_name, parameters_of
from bayesbandit.problem.graph.algebra import exponent
from bayesbandit.problem.graph.nodes import depends_on, static_shape
from bayesbandit.problem.graph.simplify import simplify
from bayesbandit.problem.prior import Prior
from bayesbandit.problem.reading.model_graph import ModelGraph

_GAMMAS = (pm.Gamma, pm.InverseGamma, pm.Exponential)


@dataclass(frozen=True)
class ArmMatch:
    """Independent arms, each with a conjugate prior.

    Attributes
    ----------
    prior : ndarray
        The hyperparameters, shaped (arm, hyperparameter).
    known : Known
        The likelihood's one known number: trials, exposure or relative noise.
    power : float
        The model's variable is the conjugate one (a rate or a precision) to this power.
    """

    family: str
    likelihood: str
    prior: np.ndarray
    known: Known
    power: float = 1.0

    @property
    def description(self) -> str:
        return f"{self.family} prior with {self.likelihood} rewards"


def recognise(model: ModelGraph, prior: Prior) -> ArmMatch | GaussianMatch | str:
    """The conjugate structure of a model, or the reason why it has none."""
    source, op = model.source, model.outcome.owner.op
    try:
        if not model.has_scalar_outcome:
            raise NotConjugateError("a round has several numbers")
        if source.potentials or source.observed_RVs:
            name = [*source.potentials, *source.observed_RVs][0].name
            raise NotConjugateError(f"{name!r} adds a term to the prior")
        if not prior.is_reference:
            raise NotConjugateError("a prior has a constraining transform or a custom density")
        for likelihoods, matcher in _MATCHERS:
            if isinstance(op, likelihoods):
                return _confirmed(model, matcher(model))
        raise NotConjugateError(f"no fast path covers {family_name(model.outcome)} rewards")
    except NotConjugateError as error:
        return str(error)
    except (NotImplementedError, TypeError) as error:
        return f"PyTensor cannot work out its exact form: {error!r:.100}"


def _confirmed(model: ModelGraph, match: ArmMatch | GaussianMatch) -> ArmMatch | GaussianMatch:
    """The match, if every distribution's parameters are PyMC's as it understands them."""
    known = match.known.for_arms(model.probes.contexts)
    with np.errstate(all="ignore"):
        if isinstance(match, GaussianMatch):
            given, claims = match.claims(model, known)
        else:
            given, claims = None, _claims(model, match, known[..., 0])
    for rv, parameters in claims.items():
        for graph, ours in zip(parameters_of(rv)[::-1], parameters[::-1], strict=False):
            if case := model.probes.disagreement(graph, ours, given):
                raise NotConjugateError(f"the exact form of {rv.name!r} has {case}")
    return match


def _claims(model: ModelGraph, match: ArmMatch, known: np.ndarray) -> dict[Variable, list[Any]]:
    """The last parameters of each distribution, at the probes."""
    rv, draws = model.latents[0], model.layout.split(model.probes.parameters)
    if match.family == "Dirichlet":
        return {rv: [match.prior], model.outcome: draws}
    if match.family == "Beta":
        prior = list(match.prior.T) if isinstance(rv.owner.op, pm.Beta) else []
        return {rv: prior, model.outcome: [known, *draws]}
    (*normal, shape, rate), gamma = match.prior.T, draws[0] ** match.power
    claims = {rv: [shape, rate**-match.power]}
    if match.family == "Gamma":
        sign = 1 if match.likelihood == "Poisson" else -1
        return claims | {model.outcome: [(known * gamma) ** sign]}
    return claims | {
        model.latents[1]: [normal[0], (normal[1] * gamma) ** -0.5],
        model.outcome: [draws[1], known * gamma**-0.5],
    }


def _match_beta(model: ModelGraph) -> ArmMatch:
    [rv] = _per_arm_latents(model, [(pm.Beta, pm.Uniform)])
    if isinstance(rv.owner.op, pm.Beta):
        prior = _hyperparameters(model, rv)
    elif np.all(_constants(model, rv) == [0, 1]):
        prior = np.ones((len(model.arms), 2))
    else:
        raise NotConjugateError(f"the prior of {rv.name!r} is Uniform, but not from 0 to 1")
    local, [own] = _arm_slices(model)
    *trials, p = _picked(model, local, model.outcome)
    if p is not own or depends_on(trials, [own]):
        raise NotConjugateError(f"the success probability is not {rv.name!r} itself")
    return ArmMatch(
        "Beta", family_name(model.outcome), prior, Known(model, trials or [pt.ones(())])
    )


def _match_gamma(model: ModelGraph) -> ArmMatch:
    [rv] = _per_arm_latents(model, [_GAMMAS])
    prior, power = _gamma_prior(model, rv)
    local, [own] = _arm_slices(model)
    [parameter] = _picked(model, local, model.outcome)
    # PyMC gives an Exponential its scale.
    rate = parameter if isinstance(model.outcome.owner.op, pm.Poisson) else 1 / parameter
    exposure = _coefficient(rate, own, power, f"the rate is not a multiple of {rv.name!r}")
    return ArmMatch("Gamma", family_name(model.outcome), prior, Known(model, [exposure]), power)


def _match_dirichlet(model: ModelGraph) -> ArmMatch:
    [rv] = _per_arm_latents(model, [(pm.Dirichlet,)], ndim=2)
    if model.plain(parameters_of(model.outcome)) != model.parameters:
        raise NotConjugateError(f"the category probabilities are not {rv.name!r} itself")
    prior = _hyperparameters(model, rv)[..., 0]
    return ArmMatch("Dirichlet", "Categorical", prior, Known(model, [pt.ones(())]))


def _match_normal(model: ModelGraph) -> ArmMatch | GaussianMatch:
    others = [rv for rv in model.latents if not isinstance(rv.owner.op, pm.Normal | pm.MvNormal)]
    if not others:
        return match_gaussian(model)
    if len(model.latents) != 2 or not isinstance(model.latents[1].owner.op, pm.Normal):
        raise NotConjugateError(
            f"the prior of {others[0].name!r} is {family_name(others[0])}, not Normal"
        )

    spread_rv, mean_rv = _per_arm_latents(model, [_GAMMAS, (pm.Normal,)])
    gamma, power = _gamma_prior(model, spread_rv)
    local, [spread, mean] = _arm_slices(model)
    centre, prior_sigma = _picked(model, local, mean_rv)
    reward_mean, reward_sigma = _picked(model, local, model.outcome)
    if (
        reward_mean is not mean
        or depends_on([centre], [spread])
        or depends_on([reward_sigma], [mean])
    ):
        raise NotConjugateError(
            f"the reward's mean is not {mean_rv.name!r} with a fixed prior mean"
        )
    problem = (
        f"the variances of {mean_rv.name!r} and the reward do not both follow {spread_rv.name!r}"
    )
    prior_scale, noise = (
        _coefficient(sigma, spread, -power / 2, problem) for sigma in (prior_sigma, reward_sigma)
    )
    scales, centres = Known(model, [prior_scale, centre], positive=True).fixed.T
    prior = np.column_stack([centres, scales**-2, gamma])
    known = Known(model, [noise], positive=True)
    return ArmMatch("Normal-inverse-gamma", "Normal", prior, known, power)


_MATCHERS: list[tuple[tuple[type, ...], Callable[[ModelGraph], ArmMatch | GaussianMatch]]] = [
    ((pm.Bernoulli, pm.Binomial, pm.Geometric, pm.NegativeBinomial), _match_beta),
    ((pm.Poisson, pm.Exponential), _match_gamma),
    ((pm.Categorical,), _match_dirichlet),
    ((pm.Normal,), _match_normal),
]


def _per_arm_latents(
    model: ModelGraph, families: Sequence[tuple[type, ...]], ndim: int = 1
) -> Sequence[Variable]:
    """The model's variables, if each is of its families and has one value for each arm."""
    if len(model.latents) != len(families):
        names = ", ".join(repr(rv.name) for rv in model.latents) or "no variable"
        raise NotConjugateError(f"no conjugate family has a joint prior on {names}")
    for rv, allowed in zip(model.latents, families, strict=True):
        if not isinstance(rv.owner.op, allowed):
            raise NotConjugateError(
                f"the prior of {rv.name!r} is {family_name(rv)}, not {allowed[0].__name__}"
            )
        if rv.ndim != ndim or static_shape(rv)[0] != len(model.arms):
            raise NotConjugateError(f"{rv.name!r} is not one parameter per arm")
    return model.latents


def _arm_slices(model: ModelGraph) -> tuple[ArmSlices, list[Variable]]:
    local = ArmSlices(model, model.parameters)
    return local, list(local.slices.values())


def _picked(model: ModelGraph, local: ArmSlices, rv: Variable) -> list[Variable]:
    """One arm's parameters of a distribution."""
    picked = [local.pick(parameter) for parameter in model.plain(parameters_of(rv))]
    if local.leaks(picked):
        raise NotConjugateError(f"{rv.name!r} of one arm depends on the parameters of others")
    return picked


def _constants(model: ModelGraph, rv: Variable) -> np.ndarray:
    """The parameters of a prior, along a last axis."""
    parameters = model.plain(parameters_of(rv))
    if not all(isinstance(parameter, Constant) for parameter in parameters):
        raise NotConjugateError(f"{rv.name!r} has a hyperprior")
    shape = static_shape(rv)
    return np.stack([np.broadcast_to(p.data, shape) for p in parameters], axis=-1).astype(float)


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
    return simplify([graph], {variable: pt.constant(1.0, dtype="float64")})[0]
