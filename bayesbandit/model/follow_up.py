"""Find the context that says for how long a round has been watched."""

from collections.abc import Sequence

import pymc as pm
from pytensor.graph import ancestors
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.model.distributions.families import support_of
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.model.reading.snapshot import snapshot
from bayesbandit.schema.names import VALUE


def limits_on(model: pm.Model, outcomes: Sequence[str], delay: str) -> list[str]:
    """The scalar ``pm.Data`` at which a delay is cut off, apart from any that a value needs."""
    if model.named_vars.get(delay) not in model.free_RVs:
        return []
    op = model[delay].owner.op
    if isinstance(op, RandomVariable) and not isinstance(op, pm.TruncatedNormal):
        return []  # The end of, say, a Uniform is a parameter like any other.
    latents = [rv for rv in model.free_RVs if rv.name not in outcomes]
    values = [model[VALUE]] if VALUE in model.named_vars else []
    direct = set(ancestors([model[delay]], blockers=latents)) - set(ancestors([*values, *latents]))
    names = [data.name for data in model.data_vars if data in direct and data.ndim == 0]
    with working_on("The model"):
        source = snapshot(model, outcomes, names)
        upper = support_of(source[delay]).upper
    reached = set(ancestors([upper], blockers=source.free_RVs))
    return [name for name in names if source[name] in reached]
