"""Whether a moving model's arms can be filtered one by one."""

import pymc as pm
from pytensor.graph import Variable

from bayesbandit.inference.density.terms import ArmSlices
from bayesbandit.inference.density.verification import density_of
from bayesbandit.model.problem import Problem, remembered


@remembered
def step_densities(problem: Problem) -> tuple[list[Variable], list[Variable]] | None:
    """For one of the density's blocks: inputs for the parameters and then for the next values of
    those that move, and the log density of each step. None if there is no such form."""
    model, density = problem.graph, density_of(problem)
    nexts = {
        step: model.parameters[model.latents.index(rv)].type(step.name)
        for rv, step in model.steps.items()
    }
    if not set(nexts) <= set(model.source.free_RVs):
        return None
    given = {step: value.astype(step.dtype) for step, value in nexts.items()}
    try:
        logps = [pm.logp(model.with_inputs(s, given), given[s], warn_rvs=False) for s in nexts]
    except NotImplementedError:
        return None
    inputs, logps = [*model.parameters, *nexts.values()], model.plain(logps)
    if not density.arms_are_independent:
        return inputs, logps
    local = ArmSlices(model, inputs)
    if any(logp.type.shape[:1] != (len(model.arms),) for logp in logps):
        return None
    logps = [*map(local.pick, logps)]
    return None if local.leaks(logps) else ([local.slices[own] for own in inputs], logps)
