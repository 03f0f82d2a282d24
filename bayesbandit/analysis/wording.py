"""Numbers, contexts and a bandit's assumptions as people read them, in text and in HTML."""

from collections.abc import Hashable, Mapping, Sequence
from html import escape

import numpy as np

from bayesbandit.agent.learner import View
from bayesbandit.inference.engines import why_chosen
from bayesbandit.model.export import formulas
from bayesbandit.model.problem import Problem, is_minimized
from bayesbandit.schema.contexts import Contexts
from bayesbandit.schema.labels import listing

_MOST_LISTED = 10


def number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def told_apart(first: float, second: float, least_digits: int = 3) -> tuple[str, str]:
    """With as many digits as it takes to show their difference."""
    size, gap = max(abs(first), abs(second)), abs(first - second)
    needed = np.ceil(np.log10(size / gap)) + 1 if 0 < gap < np.inf else 0
    digits = int(np.clip(needed, least_digits, 12))
    return number(first, digits), number(second, digits)


def chance(probability: float) -> str:
    """Never 0% or 100%, which no estimate can promise."""
    if probability > 0.99:
        return "over 99%"
    return "under 1%" if probability < 0.01 else f"{probability:.0%}"


def sign_of(problem: Problem) -> int:
    """What turns a value into the amount that people see: a cost is shown as the cost it is."""
    return -1 if is_minimized(problem) else 1


def is_share(problem: Problem) -> bool:
    """Whether its values read best as percentages."""
    return all(0 <= sign_of(problem) * bound <= 1 for bound in problem.value_bounds)


def counted(count: float, noun: str = "round") -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def context_columns(contexts: Contexts) -> list[tuple[str, Sequence[Hashable]]]:
    """For each number of a flat context: its name, and the labels that it is a position among."""
    return [
        (column, contexts.segments(name))
        for name in contexts.names
        for column in contexts.columns(name)
    ]


def context_in_words(contexts: Contexts, row: np.ndarray, renamed: Mapping[str, str]) -> str:
    """Those of a flat row that the values need."""
    columns = [(renamed.get(name, name), labels) for name, labels in context_columns(contexts)]
    places = [i for name in contexts.needed for i in contexts.layout.positions()[name].ravel()]
    text = ", ".join(setting(*columns[int(i)], row[i]) for i in places[:_MOST_LISTED])
    return text + (f" and {len(places) - _MOST_LISTED:,} more" if places[_MOST_LISTED:] else "")


def setting(name: str, labels: Sequence[Hashable], value: float) -> str:
    return f"{name} = {labels[int(value)] if labels else number(value)}"


def titled_facts(title: str, facts: Mapping[str, Sequence[str]], is_ok: bool | None = None) -> str:
    """As HTML for notebooks and the report, with every piece of text escaped."""
    mark = {
        None: "",
        True: '<span style="color:#009E73">✓</span> ',
        False: '<span style="color:#D55E00">✗</span> ',
    }
    cell = "text-align:left;vertical-align:top;padding:0.2em 1em 0.2em 0"
    rows = "".join(
        f'<tr><th style="{cell}">{escape(name)}</th>'
        f'<td style="{cell}"><code style="background:none">'
        f"{'<br>'.join(map(escape, lines))}</code></td></tr>"
        for name, lines in facts.items()
    )
    # Notebooks would otherwise typeset whatever stands between two dollar signs.
    return (
        f"<div><strong>{mark[is_ok]}{escape(title)}</strong>"
        f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table></div>'
    )


def describe(view: View) -> dict[str, list[str]]:
    agent, problem, clock = view.agent, view.problem, view.log.clock
    prior, likelihood, value = formulas(problem.graph)
    retired = problem.arms.index[~view.active].tolist()
    facts = {
        "Arms": [listing(problem.arms.labels, _MOST_LISTED)],
        "Retired": [listing(retired, _MOST_LISTED)] if retired else [],
        "Prior": [*prior, f"(drawn once{', and next_ each period' * problem.moves})"],
        "Likelihood": [*likelihood.splitlines(), "(drawn each round)"],
        "Value": [value],
        "Context": [
            f"{name}, of shape {shape}" for name, shape in problem.contexts.layout.shapes.items()
        ],
        "Policy": [repr(agent.rule)],
        "Inference": [f"{agent.engine.inference}: {why_chosen(agent.engine, agent.inference)}"],
        "Sampler": [view.live.method] if view.live and view.live.method else [],
        "Discount": [f"{agent.discount:g} per period"] if agent.discount < 1 else [],
        "Present": [str(clock.shown(np.array(clock.span))[1])] if clock.kind else [],
        "Rounds": [f"{view.log.pulls().sum():,}"],
    }
    return {name: lines for name, lines in facts.items() if lines}
