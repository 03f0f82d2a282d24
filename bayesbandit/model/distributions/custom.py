"""Two likelihoods that PyMC lacks: mixtures with point masses, and censoring by a status."""

from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pymc.logprob.basic import logccdf
from pytensor.graph import Apply, Variable

from bayesbandit.graph.nodes import inner_graph
from bayesbandit.graph.pymc_internals import AnyMixtureRV, register_logp
from bayesbandit.model.distributions.families import has_atoms, is_discrete

# A value at which every density has a finite formula, even where it is out of the support.
_HARMLESS = 0.5

_NAME = "CensoredByStatus"


class PointMassMixtureRV(MixtureRV):
    """A mixture such as "nothing, or else a positive amount", which is drawn as PyMC's is.

    PyMC adds a point mass to the other parts' densities, so the result turns on the units of the
    data. A value at a point mass came from it with certainty, and here it is scored that way.
    """


def is_misread(node: Apply) -> bool:
    return type(node.op) is MixtureRV and has_atoms(node.default_output())


def reread(node: Apply) -> list[Variable]:
    inputs, outputs = inner_graph(node)
    op = PointMassMixtureRV(inputs, outputs, extended_signature=node.op.extended_signature)
    return op.make_node(*node.inputs).outputs


def is_atom(rv: Variable, value: Variable) -> Variable:
    """Whether the distribution has a point mass at ``value``."""
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, DiracDeltaRV):
        return pt.eq(value, inputs[-1])
    if isinstance(op, CensoredRV):
        return pt.eq(value, inputs[1]) | pt.eq(value, inputs[2]) | is_atom(inputs[0], value)
    if isinstance(op, AnyMixtureRV):
        if len(inputs[2:]) == 1:
            return is_atom(inputs[2], value[..., None]).any(axis=-1)
        return reduce(pt.or_, (is_atom(part, value) for part in inputs[2:]))
    return pt.eq(value, pt.floor(value)) if is_discrete(rv) else pt.zeros_like(value, "bool")


@register_logp(PointMassMixtureRV)
def _(
    op: MixtureRV, values: list[Variable], rng: Any, weights: Variable, *parts: Variable, **_: Any
) -> Variable:
    value = values[0][..., None] if len(parts) == 1 else values[0]
    atoms = [is_atom(part, value) for part in parts]
    at_atom = atoms[0].any(axis=-1, keepdims=True) if len(parts) == 1 else reduce(pt.or_, atoms)
    logps = []
    for part, is_own in zip(parts, atoms, strict=True):
        # A density may be undefined at the point mass, which would spoil the gradient.
        is_out = at_atom & ~is_own
        logp = pm.logp(part, pt.switch(is_out, _HARMLESS, value), warn_rvs=False)
        logps.append(pt.switch(is_out, -np.inf, logp))
    stacked = logps[0] if len(parts) == 1 else pt.stack(logps, axis=-1)
    return check_parameters(
        pt.logsumexp(pt.log(weights) + stacked, axis=-1),
        weights >= 0,
        pt.isclose(weights.sum(axis=-1), 1),
        msg="0 <= weights, sum(weights) == 1",
    )


def censored_by_status(uncensored: Variable, side: Variable) -> Variable:
    """The true value is at most the row's where ``side`` is -1, and at least it where that is 1."""
    rv = pm.CustomDist.dist(
        uncensored, side, dist=_draw, logp=_logp, class_name=_NAME, size=uncensored.shape
    )
    type(rv.owner.op).why_not_drawn = (
        "The data say which rows were censored, but not when a new one would be. For a world, "
        "write it with pm.Censored, and the time that a row is watched as a context."
    )
    return rv


def is_censored_by_status(rv: Variable) -> bool:
    return type(rv.owner.op).__name__ == _NAME


def _draw(uncensored: Variable, side: Variable, size: Variable) -> Variable:
    return uncensored.copy()


def _logp(value: Variable, uncensored: Variable, side: Variable) -> Variable:
    below = pm.logcdf(uncensored, value, warn_rvs=False)
    least = value if "float" in uncensored.dtype else value - 1
    above = logccdf(uncensored, least, warn_rvs=False)
    exact = pm.logp(uncensored, value, warn_rvs=False)
    return pt.switch(side < 0, below, pt.switch(side > 0, above, exact))
