"""Small pieces of HTML, for notebooks and the report. Every piece of text is escaped here."""

from collections.abc import Mapping, Sequence
from html import escape

_CELL = "text-align:left;vertical-align:top;padding:0.2em 1em 0.2em 0"
_MARK = '<span style="color:{}">{}</span> '
# Notebooks would otherwise typeset whatever stands between two dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def _table(facts: Mapping[str, Sequence[str]]) -> str:
    rows = "".join(
        f'<tr><th style="{_CELL}">{escape(name)}</th>'
        f'<td style="{_CELL}"><code style="background:none">'
        f"{'<br>'.join(map(escape, lines))}</code></td></tr>"
        for name, lines in facts.items()
    )
    return f'<table class="{_NO_MATH}">{rows}</table>'


def titled_facts(title: str, facts: Mapping[str, Sequence[str]], is_ok: bool | None = None) -> str:
    mark = {None: "", True: _MARK.format("#009E73", "✓"), False: _MARK.format("#D55E00", "✗")}
    return f"<div><strong>{mark[is_ok]}{escape(title)}</strong>{_table(facts)}</div>"
