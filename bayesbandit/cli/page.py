"""One self-contained HTML page of a report. It has no scripts, and fetches nothing."""

import base64
import io
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from bayesbandit import __version__, plots
from bayesbandit.analysis.summary import CI_PROB, interval_columns
from bayesbandit.analysis.verdict import Decision
from bayesbandit.analysis.wording import chance, counted, is_share, number
from bayesbandit.cli.output import Printout, comparison

# A replay draws every arm at each point, so many arms get fewer points.
_MOST_POINTS, _POINTS_TIMES_ARMS = 50, 5000
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 58rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; line-height: 1.3; margin: 0 0 .4rem }
h2 { font-size: 1.15rem; margin-top: 2.2rem; border-bottom: 1px solid #ddd }
header { padding: .9rem 1rem; border-left: 6px solid #0072B2; background: #eef5fa }
header.stop { border-color: #009E73; background: #ebf7f3 }
header.failed { border-color: #D55E00; background: #fcf1e9 }
header p, header ul { margin: .3rem 0 0 }
header ul { padding-left: 1.2rem }
img { width: 100%; max-width: 40rem }
dt { font-weight: 600; margin-top: .6rem }
dt.failed { color: #b34e00 }
dd { margin: 0; color: #444 }
summary { cursor: pointer; padding: .6rem 0; color: #005a8d }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
  gap: 1rem; align-items: start }
.scroll { overflow-x: auto; overflow-wrap: normal }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
.dataframe th, .dataframe td, .arms th, .arms td { padding: .3rem .7rem; text-align: right;
  vertical-align: top; border-bottom: 1px solid #e6e6e6 }
.words th, .words td, .dataframe tr > :first-child, .arms tr > :first-child { text-align: left }
.arms { width: 100%; font-size: 1rem }
.arms th { font-size: .85rem; color: #555 }
.arms th, .arms td + td { white-space: nowrap }
.arms td:first-child { font-weight: 600; width: 30% }
.arms small { display: block; color: #666; font-size: .8rem }
.winner { background: #ebf7f3 }
.retired { color: #777 }
figure { margin: 1.5rem 0 }
figcaption, footer { color: #666; font-size: .85rem; margin-top: .6rem }
.forest { display: grid; grid-template-columns: fit-content(30%) 1fr; gap: 0 1.2rem;
  align-items: center; padding-right: 1.6rem }
.name { font-size: .9rem; line-height: 1.2; text-align: right }
.track, .axis { position: relative; height: 1.9rem }
.track { background: linear-gradient(#eee, #eee) center / 100% 1px no-repeat }
.track i { position: absolute; top: 50%; transform: translate(-50%, -50%);
  print-color-adjust: exact }
.track .range { height: 8px; min-width: 2px; background: #8fc1dd; transform: translateY(-50%) }
.runs-right::after, .runs-left::before { position: absolute; top: 50%; color: #0072B2;
  font-style: normal; transform: translateY(-54%) }
.runs-right::after { content: "→"; left: 100% }
.runs-left::before { content: "←"; right: 100% }
.mean { width: 12px; height: 12px; border-radius: 50%; background: #0072B2 }
.seen { width: 2px; height: 22px; background: #222 }
.axis { border-top: 1px solid #999 }
.axis span { position: absolute; transform: translateX(-50%); font-size: .8rem; color: #555;
  white-space: nowrap }
footer { margin-top: 2rem }
@media (max-width: 46rem) {
  h1 { font-size: 1.25rem }
  .arms thead { display: none }
  .arms tr { display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); padding: .4rem 0;
    border-bottom: 1px solid #ddd }
  .arms td, .arms td + td { border: 0; padding: .15rem .3rem; text-align: left;
    white-space: normal }
  .arms td:first-child { grid-column: 1 / -1; width: auto }
  .arms td[data-title]::before { content: attr(data-title); display: block; font-size: .72rem;
    color: #666 }
  .arms small { font-size: .72rem }
  .axis span:nth-child(even) { display: none }
}
"""
_SHOWN = 10
# More rows than this would make a page that no browser scrolls well. --json has them all.
_MOST_FOLDED = 1000
# An arm this many times as uncertain as the typical one would squash the rest, and runs off.
_OFF_SCALE = 8
_MOST_DECIMALS = 8

type Format = Callable[[float], str]


def render_page(report: Printout) -> str:
    """What the person who decides needs comes first, and what an analyst needs is folded away."""
    kind = "stop" if report.stop else "" if report.ok else "failed"
    reasons = [
        f"{report.segment_name(k)}. {own.verdict.headline}" for k, own in report.segments.items()
    ]
    reasons = reasons or report.diagnosis.problems or [report.decision.verdict.reason]
    header = f'<header class="{kind}"><h1>{escape(report.headline)}</h1>{_points(reasons)}</header>'
    scope = " ".join(filter(None, [report.scope, *report.news, report.regret_in_words]))
    arms = "" if report.segments else _arms(report, report.decision)
    body, folded = (
        "".join(f"<h2>{escape(title)}</h2>{html}" for title, html in sections(report))
        for sections in (_sections, _background)
    )
    body += f"<details><summary>The model, diagnostics and theory</summary>{folded}</details>"
    seed = "" if report.seed is None else f", seed {report.seed}"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>bayesbandit report</title><style>{_STYLE}</style></head><body>{header}"
        f"{_paragraph(scope)}{arms}{body}"
        f"<footer>bayesbandit {escape(__version__)}{seed}</footer></body></html>"
    )


def _sections(report: Printout) -> Iterator[tuple[str, str]]:
    for labels, own in report.segments.items():
        verdict = f"<p><strong>{escape(own.verdict.headline)}</strong></p>"
        yield (
            report.segment_name(labels),
            verdict + _paragraph(own.verdict.reason) + _arms(report, own) + _doubts(own),
        )
    if not report.segments and report.rounds:
        if report.view.log.end[1] > 1:
            yield (
                "Values by period",
                _image(
                    plots.values(report.bandit, report.context),
                    "Each arm's value and observed mean, by period",
                ),
            )
        yield "Would the decision survive a doubt?", _doubts(report.decision)
    if report.study is not None:
        title, regrets = comparison(report.study)
        yield title, _table(regrets)


def _doubts(decision: Decision) -> str:
    items = "".join(
        f'<dt class="{"failed" * matters}">{escape(doubt)}</dt><dd>{escape(text)}</dd>'
        for doubt, (text, matters) in decision.doubts.items()
    )
    return f"<dl>{items}</dl>"


def _background(report: Printout) -> Iterator[tuple[str, str]]:
    if images := "".join(_images(report)):
        yield "How beliefs moved", f'<div class="plots">{images}</div>'
    yield "Model", f'<div class="scroll">{report.bandit._repr_html_()}</div>'
    yield "Diagnostics", report.diagnosis._repr_html_()
    bounds = report.bounds[report.bounds["applies"]]
    remarks = bounds["reason"].mask(bounds["vacuous"], "more than the worst arm would lose")
    table = bounds[["value", "kind", "policy"]].assign(remark=remarks)
    yield (
        "Regret bounds",
        _paragraph(report.theory) + (_table(table, "words") if len(table) else ""),
    )


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _points(texts: Sequence[str]) -> str:
    items = "".join(f"<li>{escape(text)}</li>" for text in texts)
    return f"<ul>{items}</ul>" if len(texts) > 1 else _paragraph(texts[0])


def _table(frame: pd.DataFrame, style: str = "") -> str:
    table = frame.reset_index().to_html(
        index=False, float_format=number, na_rep="–", border=0, classes=style
    )
    return f'<div class="scroll">{table}</div>'


def _images(report: Printout) -> Iterator[str]:
    bandit, context = report.bandit, report.context
    if report.study is not None:
        yield _image(plots.regret(report.study), "Regret over time")
    if report.segments:
        return
    yield _image(
        plots.prior_posterior(bandit, context), "Each arm's value, before and after the data"
    )
    if report.view.log.end[1] > 1 or report.view.log["repeats"].max(initial=0) == 1:
        points = min(4 + _POINTS_TIMES_ARMS // len(bandit.arms), _MOST_POINTS)
        trajectory = bandit.trajectory(context, points=points)
        yield _image(
            plots.prob_best(trajectory), "The probability that each arm is best, over time"
        )
        yield _image(plots.allocation(trajectory), "Each arm's share of the rounds, over time")
        yield _image(plots.entropy(trajectory), "The entropy of the best arm, over time")


def _image(figure: Any, description: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", bbox_inches="tight")
    plt.close(figure)
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{encoded}">'


def _arms(report: Printout, decision: Decision) -> str:
    """The leading arms, and the others folded away. HTML and CSS fit any screen."""
    table = decision.ranked if len(decision.table) > _SHOWN else decision.table
    is_shown = (np.arange(len(table)) < _SHOWN) | (table.index == report.baseline)
    top, rest = table[is_shown], table[~is_shown]
    show = _format(top, is_share(report.view.problem))
    html = _arms_table(report, decision, top, show)
    if len(rest):
        some = f", of which the first {_MOST_FOLDED:,}" if len(rest) > _MOST_FOLDED else ""
        folded = _arms_table(report, decision, rest.iloc[:_MOST_FOLDED], show)
        html += (
            f"<details><summary>{counted(len(rest), 'more arm')}{some}</summary>{folded}</details>"
        )
    return html + _plot(top, show, report.baseline)


def _format(table: pd.DataFrame, as_percent: bool) -> Format:
    """With the decimals that show two digits of a typical interval's width."""
    low, high = table[interval_columns()].to_numpy().T
    scale, unit = (100, "%") if as_percent else (1, "")
    widths = scale * (high - low)[(high > low) & np.isfinite(high - low)]
    decimals = max(1 - np.floor(np.log10(np.median(widths))), 0) if len(widths) else np.inf

    def show(value: float) -> str:
        if np.isnan(value):
            return "–"
        if decimals > _MOST_DECIMALS or abs(value) > 1e15:
            return number(scale * value) + unit
        return f"{scale * value:z,.{decimals:.0f}f}{unit}"

    return show


def _arms_table(report: Printout, decision: Decision, table: pd.DataFrame, show: Format) -> str:
    kinds = {decision.verdict.arm: "winner"} | dict.fromkeys(report.bandit.retired, "retired")
    base = {report.baseline: "baseline" if report.control is None else "control"}
    known, body = decision.table.columns[decision.table.notna().any()], ""
    for label, row in zip(table.index, table.to_dict("records"), strict=True):
        cells = _cells(row, show, known, base.get(label), kinds.get(label) == "retired")
        texts = "".join(f'<td data-title="{title}">{cell}</td>' for title, cell in cells.items())
        body += f'<tr class="{kinds.get(label, "")}"><td>{escape(str(label))}</td>{texts}</tr>'
    head = "".join(f"<th>{title}</th>" for title in ["Arm", *cells])
    return f'<table class="arms"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _cells(
    row: Mapping[str, float], show: Format, known: pd.Index, role: str | None, is_retired: bool
) -> dict[str, str]:
    """Of the columns that are ``known`` for some arm. ``role`` takes the place of the lift of the
    arm that lift is measured against."""
    here = f"in {counted(row['here'])}" if 0 < row["here"] < row["pulls"] else ""
    cells = {
        "Rounds": f"{row['pulls']:,.0f}",
        "Observed": "observed" in known and _over(show(row["observed"]), here),
        "Modelled": _over(show(row["mean"]), *(show(row[end]) for end in interval_columns())),
        "Lift": "lift" in known
        and (role or _over(*(_percent(row[n]) for n in ("lift", "lift_lb", "lift_ub")))),
        "Difference": "lift" not in known
        and (role or "+" * (row["difference"] > 0) + show(row["difference"])),
        "Chance of best": "retired" if is_retired else chance(row["prob_best"]),
        "Chance of safe": "prob_safe" in row and chance(row["prob_safe"]),
        "Next split": "next_share" in row and f"{row['next_share']:.1%}",
        "True value": "true_value" in row and show(row["true_value"]),
    }
    return {title: cell for title, cell in cells.items() if cell}


def _over(main: str, *ends: str) -> str:
    return f"{main}<small>{' to '.join(ends)}</small>" if any(ends) else main


def _percent(share: float) -> str:
    return f"{share:+z,.0%}" if abs(share) >= 0.1 else f"{share:+z.{1 + (abs(share) < 0.01)}%}"


def _plot(table: pd.DataFrame, show: Format, baseline: Hashable) -> str:
    """Scaled to the posteriors, which a vague prior would shrink to dots."""
    low, high = table[interval_columns()].to_numpy().T
    widths = high - low
    is_scaled = np.isfinite(widths) & (
        widths <= _OFF_SCALE * np.quantile(widths, 0.5, method="lower")
    )
    is_scaled = is_scaled if is_scaled.sum() > 1 else np.isfinite(widths)
    if not is_scaled.any():
        return ""
    ticks = MaxNLocator(4).tick_values(low[is_scaled].min(), high[is_scaled].max())

    # Each number becomes its share of the way along the axis.
    places = (table[[*interval_columns(), "mean", "observed"]] - ticks[0]) / np.ptp(ticks)
    lines = "".join(_track(*row) for row in places.itertuples())
    axis = "".join(
        f'<span style="left:{i / (len(ticks) - 1):.2%}">{show(tick)}</span>'
        for i, tick in enumerate(ticks)
    )
    seen = " A tick marks the observed mean." if table["observed"].notna().any() else ""
    return (
        f'<figure><div class="forest">{lines}<div></div><div class="axis">{axis}</div></div>'
        f"<figcaption>Each dot is an arm's modelled value, and its bar holds the true value with "
        f"probability {CI_PROB:.0%}, as do the ranges in the table.{seen} Lift is over arm "
        f"{escape(str(baseline))}.</figcaption></figure>"
    )


def _track(label: Hashable, low: float, high: float, mean: float, seen: float) -> str:
    runs = " runs-left" * (low < 0) + " runs-right" * (high > 1)
    left, right = np.clip([low, 1 - high], 0, 1)
    marks = f'<i class="range{runs}" style="left:{left:.2%};right:{right:.2%}"></i>' + "".join(
        f'<i class="{kind}" style="left:{place:.2%}"></i>'
        for kind, place in [("mean", mean), ("seen", seen)]
        if 0 <= place <= 1
    )
    return f'<div class="name">{escape(str(label))}</div><div class="track">{marks}</div>'
