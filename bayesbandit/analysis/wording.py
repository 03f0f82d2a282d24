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

_MOST_SETTINGS = 8
_CELL = "text-align:left;vertical-align:top;padding:0.2em 1em 0.2em 0"
_MARK = '<span style="color:{}">{}</span> '
# Notebooks would otherwise typeset whatever stands between two dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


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


def is_share(problem: Problem) -> bool:
    """Whether its values read best as percentages."""
    sign = -1 if is_minimized(problem) else 1
    return all(0 <= sign * bound <= 1 for bound in problem.value_bounds)


def counted(count: float, noun: str = "round") -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def arms_named(labels: Sequence[Hashable], most: int = 3) -> str:
    names = [repr(label) for label in labels[:most]]
    if len(labels) > most:
        names.append(counted(len(labels) - most, "other"))
    return f"arms {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"arm {names[0]}"


def context_columns(contexts: Contexts) -> list[tuple[str, Sequence[Hashable]]]:
    """For each number of a flat context: its name, and the labels that it is a position among."""
    return [
        (column, contexts.segments(name))
        for name in contexts.names
        for column in contexts.columns(name)
    ]


def context_in_words(
    contexts: Contexts, row: np.ndarray, names: Sequence[str], renamed: Mapping[str, str]
) -> str:
    """Some contexts of a flat row."""
    columns = [(renamed.get(name, name), labels) for name, labels in context_columns(contexts)]
    places = [i for name in names for i in contexts.layout.positions()[name].ravel()]
    text = ", ".join(setting(columns[i], row[i]) for i in places[:_MOST_SETTINGS])
    return text + (f" and {len(places) - _MOST_SETTINGS:,} more" if places[_MOST_SETTINGS:] else "")


def setting(column: tuple[str, Sequence[Hashable]], value: float) -> str:
    name, labels = column
    return f"{name} = {labels[int(value)] if labels else number(value)}"


def titled_facts(title: str, facts: Mapping[str, Sequence[str]], is_ok: bool | None = None) -> str:
    """As HTML for notebooks and the report, with every piece of text escaped."""
    mark = {None: "", True: _MARK.format("#009E73", "✓"), False: _MARK.format("#D55E00", "✗")}
    rows = "".join(
        f'<tr><th style="{_CELL}">{escape(name)}</th>'
        f'<td style="{_CELL}"><code style="background:none">'
        f"{'<br>'.join(map(escape, lines))}</code></td></tr>"
        for name, lines in facts.items()
    )
    return (
        f"<div><strong>{mark[is_ok]}{escape(title)}</strong>"
        f'<table class="{_NO_MATH}">{rows}</table></div>'
    )


def describe(view: View) -> dict[str, list[str]]:
    agent, problem, clock = view.agent, view.problem, view.log.clock
    prior, likelihood, value = formulas(problem.graph)
    retired = problem.arms.index[~view.active].tolist()
    facts = {
        "Arms": [listing(problem.arms.labels, most=10)],
        "Retired": [listing(retired, most=10)] if retired else [],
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
