"""Tell whether two models are the same, across processes."""

import hashlib

from bayesbandit.model.bandit_model import BanditModel
from bayesbandit.model.graph.program import digest
from bayesbandit.model.likelihood import Likelihood
from bayesbandit.model.prior import Prior


def fingerprint(model: BanditModel) -> str:
    """A hash of the arms, the prior, the likelihood and the value. Context placeholders play no part."""
    prior, likelihood = model.derive(Prior), model.derive(Likelihood)
    reference, bridge = prior.terms
    inputs = [*prior.free, *model.inputs, model.arm, likelihood.reward]
    graphs = [*reference, *bridge, *prior.constrained.values(), likelihood.graph, model.value]
    parts = (
        list(model.arms.by_text),
        model.layout.shapes,
        model.contexts.layout.shapes,
        digest(inputs, graphs),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()
