"""Compare the density that a sampler is given with the one that PyMC would sample."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort

from bayesbandit.errors import ModelError
from bayesbandit.problem.density.blocks import Density, Target
from bayesbandit.problem.graph.simplify import conditions_of
from bayesbandit.problem.reading.contract import misread
from bayesbandit.problem.reading.verification import LOG_DENSITY_ERROR, verify_likelihood
from bayesbandit.problem.rows import Rows

# A transformed draw is kept this near the origin, where its inverse still has some digits.
_FURTHEST = 12.0


def verified(density: Density) -> Density:
    model, prior = density.model, density.prior
    source, probes = model.source, model.probes
    values = [source.rvs_to_values[rv] for rv in model.latents]
    outcome = pt.tensor(dtype="float64", shape=(len(model.arms),))
    for rv, logp in [*prior.logps.items(), (model.reward, model.scored(pm.logp, outcome))]:
        _check_parameters(density, rv, logp)

    free = []
    for rv in model.latents:
        drawn = np.nan_to_num(probes.evaluate(prior.forward(rv, rv)))
        free.append(drawn.clip(-_FURTHEST, _FURTHEST) if source.rvs_to_transforms[rv] else drawn)
    given = dict(zip(values, free, strict=True))
    blocks = density.to_blocks(prior.layout.join(free, (len(probes),)))

    no_rows = Rows.empty(model.contexts.layout.size)
    ours = np.vstack([Target(density, b, no_rows).terms(own) for b, own in enumerate(blocks)]).sum(
        axis=0
    )
    total = pt.add(*(logp.sum() for logp in prior.logps.values()))
    if case := probes.disagreement(total, ours, given, LOG_DENSITY_ERROR):
        raise misread("the prior", f"a log density of {case}")

    def likelihood(point: int, rows: Rows) -> np.ndarray:
        found = []
        for row, arm in enumerate(rows.arm):
            block = arm if density.arms_are_independent else 0
            target = Target(density, block, rows[row : row + 1])
            found.append(target.log_likelihood(blocks[block])[point])
        return np.array(found)

    constrained = [probes.evaluate(g, given) for g in source.replace_rvs_by_values(model.latents)]
    verify_likelihood(model, likelihood, probes.at(model.layout.join(constrained, (len(probes),))))
    return density


def _check_parameters(density: Density, rv: Variable, logp: Variable) -> None:
    """Refuse a check of PyMC's that fails whatever the parameters and contexts are."""
    for node in toposort([logp]):
        if isinstance(node.op, CheckParameterValue):
            conditions = [part for check in node.inputs[1:] for part in conditions_of(check)]
            conditions = density.model.plain(conditions, density.prior.values)
            if any(isinstance(c, Constant) and not c.data.all() for c in conditions):
                raise ModelError(f"{rv.name!r} has invalid parameters. It needs {node.op.msg}.")
