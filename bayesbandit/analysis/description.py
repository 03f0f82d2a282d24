"""Every assumption that a bandit makes, in words."""

from bayesbandit.agent.view import View
from bayesbandit.model.export.printing import formulas
from bayesbandit.schema.arms import listing


def describe(view: View) -> dict[str, list[str]]:
    agent, problem = view.agent, view.problem
    if agent.inference != "auto" and not agent.engine.is_exact:
        reason = "as requested"
    else:
        reason = getattr(problem.conjugacy, "description", str(problem.conjugacy))
    prior, likelihood, value = formulas(problem.graph)
    retired = problem.arms.index[~view.active].tolist()
    facts = {
        "Arms": [listing(problem.arms.labels, most=10)],
        "Retired": [listing(retired, most=10)] if retired else [],
        "Prior": [*prior, "(drawn once)"],
        "Likelihood": [*likelihood.splitlines(), "(drawn each round)"],
        "Value": [value],
        "Context": [
            f"{name}, of shape {shape}" for name, shape in problem.contexts.layout.shapes.items()
        ],
        "Policy": [repr(agent.rule)],
        "Inference": [f"{agent.engine.inference}: {reason}"],
        "Sampler": [view.live.method] if view.live and view.live.method else [],
        "Discount": [f"{agent.discount:g} per update"] if agent.discount < 1 else [],
        "Rounds": [f"{view.log.pulls().sum():,}"],
    }
    return {name: lines for name, lines in facts.items() if lines}
