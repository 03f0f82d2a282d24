"""Small pieces of HTML, for notebooks and the report. Every piece of text is escaped here."""

from collections.abc import Mapping, Sequence
from html import escape

_CELL = "text-align:left;vertical-align:top;padding:0.2em 1em 0.2em 0"
# Notebooks would otherwise typeset whatever stands between two dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def facts_table(facts: Mapping[str, Sequence[str]]) -> str:
    rows = "".join(
        f'<tr><th style="{_CELL}">{escape(name)}</th>'
        f'<td style="{_CELL}"><code style="background:none">'
        f"{'<br>'.join(map(escape, lines))}</code></td></tr>"
        for name, lines in facts.items()
    )
    return f'<table class="{_NO_MATH}">{rows}</table>'


def bandit_html(facts: Mapping[str, Sequence[str]]) -> str:
    return f"<div><strong>Bandit</strong>{facts_table(facts)}</div>"


def diagnosis_html(verdict: str, is_ok: bool, facts: Mapping[str, str]) -> str:
    mark, colour = ("✓", "#009E73") if is_ok else ("✗", "#D55E00")
    table = facts_table({name: [text] for name, text in facts.items()})
    heading = f'<span style="color:{colour}">{mark}</span> {escape(verdict)}'
    return f"<div><strong>{heading}</strong>{table}</div>"
