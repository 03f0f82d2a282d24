"""Which totals of an outcome tell all that its rounds would, whatever the prior.

If the unknowns meet an outcome y in the log likelihood only through y, or y and y², then rounds of
one arm in one context matter only through their number and the sums of those (the Fisher-Neyman
factorisation). Truncation at known ends adds a term with no y in it, and so changes nothing.
"""

from enum import IntEnum

import numpy as np
import pymc as pm
from pymc.distributions.truncated import TruncatedRV

from bayesbandit.graph.nodes import PYTENSOR_LOCK, depends_on
from bayesbandit.model.distributions.families import parameters_of, untruncated
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcome


class Needs(IntEnum):
    """The least that must be known of some rounds, beside their number."""

    SUM = 1
    SUM_AND_SPREAD = 2
    EVERY_ROUND = 3


# For each family, the positions of the parameters that must be known for that much to be enough.
_KNOWN: dict[Needs, dict[type, tuple[int, ...]]] = {
    Needs.SUM: {
        pm.Poisson: (),
        pm.Geometric: (),
        pm.Exponential: (),
        pm.Binomial: (0,),
        pm.NegativeBinomial: (0,),
        pm.Gamma: (0,),
        pm.Wald: (1, 2),
        pm.Normal: (1,),
        pm.TruncatedNormal: (1,),
    },
    Needs.SUM_AND_SPREAD: {pm.Normal: (), pm.TruncatedNormal: (), pm.HalfNormal: ()},
}


def needs_of(model: ModelGraph, outcome: Outcome) -> Needs:
    """For an outcome that is one number, and that no other is tied to."""
    support, rv = outcome.support, outcome.rv
    if support.depends_on_parameters:
        return Needs.EVERY_ROUND
    if _has_two_values(outcome):
        return Needs.SUM  # It tells how many rounds had each of the two values.
    with PYTENSOR_LOCK:
        rv = untruncated(rv) if isinstance(rv.owner.op, TruncatedRV) else rv
        for needs, families in _KNOWN.items():
            for family, known in families.items():
                if isinstance(rv.owner.op, family):
                    parameters = model.plain(parameters_of(rv))
                    if not depends_on([parameters[i] for i in known], model.parameters):
                        return needs
    return Needs.EVERY_ROUND


def tells_evidence(outcome: Outcome, has_spread: bool) -> bool:
    """Whether totals also give the factor of the likelihood that has no unknown in it."""
    op = outcome.rv.owner.op
    return (
        _has_two_values(outcome)
        or isinstance(op, pm.Exponential | pm.Geometric)
        or (has_spread and isinstance(op, tuple(_KNOWN[Needs.SUM_AND_SPREAD])))
    )


def _has_two_values(outcome: Outcome) -> bool:
    support = outcome.support
    return support.is_discrete and bool(np.all(support.upper - support.lower <= 1))
