"""One self-contained HTML page of findings. It has no scripts, and fetches nothing."""

import base64
import io
from collections.abc import Iterator
from html import escape
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from bayesbandit import __version__, plots
from bayesbandit.cli.findings import Findings, number

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; line-height: 1.3; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin-top: 2rem; border-bottom: 1px solid #ddd }
img { max-width: 100% }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
  gap: 1rem; align-items: start }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums }
.dataframe th, .dataframe td { padding: 0.25rem 0.7rem; text-align: right;
  border-bottom: 1px solid #eee }
.words th, .words td, .dataframe tr > :first-child { text-align: left }
footer { color: #666; font-size: 0.85rem; margin-top: 2rem }
"""


def render_page(findings: Findings) -> str:
    bounds, vacuous = findings.bounds, "more than the worst arm would lose"
    bounds = bounds.assign(remark=bounds["reason"].mask(bounds["vacuous"], vacuous))
    sections = {
        "Arms": _table(findings.arms) + f"<p>{escape(findings.note)}</p>",
        "Model": f'<div class="scroll">{findings.bandit._repr_html_()}</div>',
        "Diagnostics": findings.diagnosis._repr_html_(),
        "H(P₀) and regret bounds": f"<p>{escape(findings.theory)}</p>"
        + _table(bounds[["value", "kind", "policy", "remark"]], "words"),
    }
    if findings.comparison is not None:
        sections = {findings.comparison_title: _table(findings.comparison)} | sections
    body = "".join(f"<h2>{escape(title)}</h2>{content}" for title, content in sections.items())
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>bayesbandit report</title><style>{_STYLE}</style></head><body>"
        f"<h1>{escape(findings.conclusion)}</h1>"
        f'<div class="plots">{"".join(_images(findings))}</div>{body}'
        f"<footer>bayesbandit {escape(__version__)}, seed {findings.seed}</footer></body></html>"
    )


def _table(frame: pd.DataFrame, style: str = "") -> str:
    with pd.option_context("display.max_colwidth", None):
        table = frame.reset_index().to_html(
            index=False, escape=True, float_format=number, na_rep="–", border=0, classes=style
        )
    return f'<div class="scroll">{table}</div>'


def _images(findings: Findings) -> Iterator[str]:
    bandit, context = findings.bandit, findings.context
    if findings.study is not None:
        yield _image(plots.regret(findings.study), "Regret over time")
    yield _image(
        plots.prior_posterior(bandit, context), "Each arm's value, before and after the data"
    )
    if findings.is_in_order:
        trajectory = bandit.trajectory(context)
        yield _image(
            plots.prob_best(trajectory), "The probability that each arm is best, over time"
        )
        yield _image(plots.allocation(trajectory), "Each arm's share of the rounds, over time")
        yield _image(plots.entropy(trajectory), "The entropy of the best arm, over time")


def _image(figure: Any, description: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120, bbox_inches="tight")
    plt.close(figure)
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{encoded}">'
