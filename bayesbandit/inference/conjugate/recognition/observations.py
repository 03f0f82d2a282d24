"""Split a row's likelihood into factors of plain families, which may have conjugate priors.

A hurdle is a Bernoulli trial and, after a success, an amount. A LogNormal is a Normal in the log, a
Gamma of known shape is that many Exponentials, and an MvNormal with known covariance is independent
Normals once it is whitened. An outcome such as ``Bernoulli(visit * p)`` is a ``Bernoulli(p)`` in
rows with a visit, and says nothing in the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.distribution import DiracDeltaRV
from pytensor.graph import Constant, Variable, ancestors

from bayesbandit.graph.axes import Picker
from bayesbandit.graph.nodes import core_op, depends_on
from bayesbandit.graph.pymc_internals import AnyMixtureRV
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import family_name, is_discrete, parameters_of
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcome
from bayesbandit.model.reading.probes import Points

_FAMILIES = (
    *(pm.Bernoulli, pm.Binomial, pm.Geometric, pm.NegativeBinomial),
    *(pm.Poisson, pm.Exponential, pm.Categorical, pm.Multinomial, pm.Normal),
)
ONE = pt.constant(1.0, dtype="float64")


class NotConjugateError(Exception):
    """Why a model takes no fast path."""


def confirm(
    model: ModelGraph,
    name: str,
    graphs: list[Variable],
    claimed: list[Any],
    given: Points | None = None,
) -> None:
    """Decline unless the last of a distribution's parameters are, at the probes, as claimed."""
    for graph, ours in zip(graphs[::-1], claimed[::-1], strict=False):
        if case := model.probes.disagreement(graph, ours, given):
            raise NotConjugateError(f"the exact form of {name!r} has {case}")


@dataclass(frozen=True)
class Observation:
    """``value ~ family(*parameters)``, with its likelihood raised to the power ``weight``.

    Attributes
    ----------
    written, parameters : list of Variable
        With an element for each arm: as the model has them, and in plain form.
    value, weight : Variable
        Graphs of one row, with the outcome's shape.
    is_outcome : bool
        Whether it is the model's one scalar outcome, just as the model has it.
    gates : tuple of Outcome
        Those that must be 1 for the row to count. ``parameters`` takes them to be so.
    """

    outcome: Outcome
    family: str
    written: list[Variable]
    parameters: list[Variable]
    value: Variable
    weight: Variable = ONE
    is_outcome: bool = False
    gates: tuple[Outcome, ...] = ()


def observations(model: ModelGraph) -> list[Observation]:
    """Those that bear on some parameter."""
    found = [
        _gated(model, observation)
        for outcome in model.outcomes_in_order
        for observation in _split(model, outcome, outcome.rv, ONE)
    ]
    return [o for o in found if depends_on(o.parameters, model.parameters)]


def _split(
    model: ModelGraph, outcome: Outcome, rv: Variable, weight: Variable
) -> Iterator[Observation]:
    op, value = rv.owner.op, outcome.seen
    if not depends_on(model.plain([model.drawn_afresh(rv)]), model.parameters):
        return
    if rv is outcome.rv and (amount := _amount_of_hurdle(model, rv)) is not None:
        yield _trial_of_hurdle(model, outcome, amount)
        yield from _split(model, outcome, rv.owner.inputs[2 + amount], pt.neq(value, 0))
        return
    if isinstance(op, pm.LogNormal):
        family, written, value = "Normal", parameters_of(rv), pt.log(value)
    elif isinstance(op, pm.Gamma):
        family, (shape, *written) = "Exponential", parameters_of(rv)
        [shape] = model.plain([shape])
        if depends_on([shape], model.parameters):
            raise NotConjugateError(f"the shape of {outcome.name!r} is not known")
        shape = model.of_arm(shape)
        value = pt.switch(shape > 0, value / shape, np.nan)
        weight = weight * pt.switch(shape > 0, shape, 1.0)
    elif isinstance(op, pm.MvNormal):
        mean, covariance = parameters_of(rv)
        whitener = _whitener(model, outcome, covariance)
        family, value = "Normal", pt.matvec(model.of_arm(whitener), value)
        noise = pt.sqrt(pt.diagonal(whitener @ covariance @ whitener.mT, axis1=-2, axis2=-1))
        written = [(whitener * mean[..., None, :]).sum(axis=-1), noise]
    elif kinds := [kind for kind in _FAMILIES if isinstance(op, kind)]:
        family, written = kinds[0].__name__, parameters_of(rv)
    else:
        raise NotConjugateError(f"no fast path covers {family_name(rv)} rewards")
    is_outcome = model.has_scalar_outcome and rv is outcome.rv and value is outcome.seen
    yield Observation(outcome, family, written, model.plain(written), value, weight, is_outcome)


def _amount_of_hurdle(model: ModelGraph, rv: Variable) -> int | None:
    """Which of a mixture's two parts is continuous, if the other is a point mass at zero."""
    parts = rv.owner.inputs[2:] if isinstance(rv.owner.op, AnyMixtureRV) else []
    for point, amount in [(0, 1), (1, 0)] if len(parts) == 2 else []:
        if isinstance(parts[point].owner.op, DiracDeltaRV) and not is_discrete(parts[amount]):
            [place] = model.plain(parts[point].owner.inputs[-1:])
            return amount if _is_zero(place) else None
    return None


def _trial_of_hurdle(model: ModelGraph, outcome: Outcome, amount: int) -> Observation:
    """One of the weights is written as 1 minus the other, which is the simpler graph."""
    weights = pt.atleast_Nd(outcome.rv.owner.inputs[1], n=outcome.rv.ndim + 1)
    [plain] = model.plain([weights])
    chances = simplify([Picker(pt.constant(i), {})(plain, plain.ndim - 1) for i in range(2)])
    part = min(range(2), key=lambda i: len(list(ancestors([chances[i]]))))
    value = (pt.neq if part == amount else pt.eq)(outcome.seen, 0)
    return Observation(outcome, "Bernoulli", [weights[..., part]], [chances[part]], value)


def _whitener(model: ModelGraph, outcome: Outcome, covariance: Variable) -> Constant:
    [known] = model.plain([covariance])
    if not isinstance(known, Constant):
        raise NotConjugateError(f"the covariance of {outcome.name!r} is not known")
    try:
        return pt.constant(np.linalg.inv(np.linalg.cholesky(known.data.astype(float))))
    except np.linalg.LinAlgError:
        raise NotConjugateError(
            f"the covariance of {outcome.name!r} is not positive definite"
        ) from None


def _gated(model: ModelGraph, observation: Observation) -> Observation:
    for gate in observation.outcome.needs:
        if gate.support.is_binary and not gate.shape:
            shut, opened = (simplify(observation.parameters, gate.fixed_at(x)) for x in (0, 1))
            if not _bears_on(shut, model.parameters):
                weight, gates = observation.weight * gate.seen, (*observation.gates, gate)
                observation = replace(observation, parameters=opened, weight=weight, gates=gates)
    return observation


def _bears_on(graphs: list[Variable], parameters: list[Variable]) -> bool:
    """Whether the graphs use a parameter, other than in a product with zero."""
    zeros = [
        v
        for v in ancestors(graphs)
        if isinstance(core_op(v), ps.Mul) and any(map(_is_zero, v.owner.inputs))
    ]
    return not set(parameters).isdisjoint(ancestors(graphs, blockers=zeros))


def _is_zero(variable: Variable) -> bool:
    return isinstance(variable, Constant) and not np.any(variable.data)
