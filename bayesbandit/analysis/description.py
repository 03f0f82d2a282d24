"""Every assumption that a bandit makes, in words."""

from bayesbandit.agent import Agent
from bayesbandit.log.record import History
from bayesbandit.problem.arms import listing
from bayesbandit.problem.export.printing import formulas
from bayesbandit.problem.rows import COUNT


def describe(agent: Agent, history: History) -> dict[str, list[str]]:
    model = agent.model
    prior, likelihood, value = model.derive(formulas)
    facts = {
        "Arms": [listing(model.arms.labels, most=10)],
        "Prior": [*prior, "(drawn once)"],
        "Likelihood": [likelihood, "(drawn each round)"],
        "Value": [value],
        "Context": [
            f"{name}, of shape {shape}" for name, shape in model.contexts.layout.shapes.items()
        ],
        "Policy": [repr(agent.rule)],
        "Inference": [f"{agent.path.name}: {agent.path.reason}"],
        "Discount": [f"{agent.discount:g} per update"] if agent.discount < 1 else [],
        "Rounds": [f"{history.rows[:, COUNT].sum():,.0f}"],
    }
    return {name: lines for name, lines in facts.items() if lines}
