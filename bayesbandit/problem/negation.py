"""Turn a model of a cost into a model in which more is better."""

import pymc as pm
from pymc.model.fgraph import clone_model

from bayesbandit.problem.distributions.means import Mean
from bayesbandit.problem.names import VALUE
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.reading.snapshot import copying

_COST = "expected_cost"


def negated(problem: Problem) -> pm.Model:
    """A copy of the problem's model, in which each arm's value has the opposite sign."""
    source = problem.graph.source
    with copying():
        model = clone_model(source)
    vars(model).update({name: own for name, own in vars(source).items() if name not in vars(model)})
    model.outcomes = problem.outcomes.names
    if VALUE in model.named_vars:
        cost = model.named_vars[_COST] = model.named_vars.pop(VALUE)
        model.named_vars_to_dims[_COST] = model.named_vars_to_dims.pop(VALUE, ("arm",))
        cost.name = _COST
    else:
        cost = Mean(model[problem.outcomes.names[0]]).graph
    pm.Deterministic(VALUE, -cost, model=model, dims="arm")
    return model
