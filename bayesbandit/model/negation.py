"""Turn a model of a cost into a model in which more is better."""

import pymc as pm
from pymc.model.fgraph import clone_model

from bayesbandit.model.distributions.means import Mean
from bayesbandit.model.problem import Problem, read_model
from bayesbandit.model.reading.copying import copying
from bayesbandit.schema.names import VALUE

_COST = "minimized_metric"


def is_minimized(problem: Problem) -> bool:
    """Whether its model was made by ``negated``."""
    return _COST in problem.graph.source.named_vars


def minimized(problem: Problem) -> Problem:
    """The same problem with lower values better, unless that is so already."""
    if is_minimized(problem):
        return problem
    return read_model(negated(problem), problem.declared_context)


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
        mean = Mean(model[problem.outcomes.names[0]]).graph
        cost = pm.Deterministic(_COST, mean, model=model, dims="arm")
    pm.Deterministic(VALUE, -cost, model=model, dims="arm")
    return model
