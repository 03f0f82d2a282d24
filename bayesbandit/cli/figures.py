"""The page's table of arms and its main plot, in HTML and CSS so that they fit any screen."""

from collections.abc import Callable, Iterator, Mapping
from html import escape

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from bayesbandit.analysis.summary import CI_PROB, interval_columns
from bayesbandit.analysis.wording import chance, counted, number
from bayesbandit.cli.decision import Decision

_SHOWN = 10
# More rows than this would make a page that no browser scrolls well. --json has them all.
_MOST_FOLDED = 1000
# An arm this many times as uncertain as the typical one would squash the rest, and runs off.
_OFF_SCALE = 8
_MOST_DECIMALS = 8

type Format = Callable[[float], str]


def arms_section(decision: Decision) -> str:
    """The leading arms, and the others folded away."""
    table = decision.table.assign(here=decision.rounds_in())
    if len(table) > _SHOWN:
        table = table.sort_values(["prob_best", "expected_loss"], ascending=[False, True])
    is_shown = (np.arange(len(table)) < _SHOWN) | (table.index == decision.baseline)
    top, rest = table[is_shown], table[~is_shown]
    show = _format(decision, top)
    html = _table(decision, top, show)
    if len(rest):
        title = counted(len(rest), "more arm")
        title += f", of which the first {_MOST_FOLDED:,}" if len(rest) > _MOST_FOLDED else ""
        folded = _table(decision, rest.iloc[:_MOST_FOLDED], show)
        html += f"<details><summary>{title}</summary>{folded}</details>"
    return html + _plot(decision, top, show)


def _format(decision: Decision, table: pd.DataFrame) -> Format:
    """With the decimals that show two digits of a typical interval's width."""
    low, high = table[interval_columns()].to_numpy().T
    scale, unit = (100, "%") if decision.is_share else (1, "")
    widths = scale * (high - low)[(high > low) & np.isfinite(high - low)]
    decimals = max(1 - int(np.floor(np.log10(np.median(widths)))), 0) if len(widths) else None

    def show(value: float) -> str:
        if np.isnan(value):
            return "–"
        if decimals is None or decimals > _MOST_DECIMALS or abs(value) > 1e15:
            return number(scale * value) + unit
        return f"{scale * value:z,.{decimals}f}{unit}"

    return show


def _table(decision: Decision, table: pd.DataFrame, show: Format) -> str:
    retired, body = set(decision.bandit.retired), ""
    has_observed, is_relative = decision.table[["observed", "lift"]].notna().any()
    base = {decision.baseline: "baseline" if decision.question.control is None else "control"}
    for label, row in zip(table.index, table.to_dict("records"), strict=True):
        cells = dict(_cells(row, show, has_observed, is_relative, base.get(label)))
        kind = "winner" if label == decision.verdict.arm else ""
        if label in retired:
            kind = cells["Chance of best"] = "retired"
        body += f'<tr class="{kind}"><td>{escape(str(label))}</td>'
        body += "".join(f'<td data-title="{title}">{cell}</td>' for title, cell in cells.items())
        body += "</tr>"
    head = "".join(f"<th>{title}</th>" for title in ["Arm", *cells])
    return f'<table class="arms"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _cells(
    row: Mapping[str, float], show: Format, has_observed: bool, is_relative: bool, role: str | None
) -> Iterator[tuple[str, str]]:
    """``role`` stands in place of the lift of the arm that lift is measured against."""
    yield "Rounds", f"{row['pulls']:,.0f}"
    if has_observed:
        count = f"in {counted(row['here'])}" if 0 < row["here"] < row["pulls"] else ""
        yield "Observed", _over(show(row["observed"]), count)
    interval = " to ".join(show(row[end]) for end in interval_columns())
    yield "Modelled", _over(show(row["mean"]), interval)
    if is_relative:
        interval = f"{_percent(row['lift_lb'])} to {_percent(row['lift_ub'])}"
        yield "Lift", role or _over(_percent(row["lift"]), interval)
    else:
        yield "Difference", role or ("+" if row["difference"] > 0 else "") + show(row["difference"])
    yield "Chance of best", chance(row["prob_best"])
    if "next_share" in row:
        yield "Next split", f"{row['next_share']:.1%}"
    else:
        yield "True value", show(row["true_value"])


def _over(main: str, small: str) -> str:
    return f"{main}<small>{small}</small>" if small else main


def _percent(share: float) -> str:
    return f"{share:+z,.0%}" if abs(share) >= 0.1 else f"{share:+z.{1 + (abs(share) < 0.01)}%}"


def _plot(decision: Decision, table: pd.DataFrame, show: Format) -> str:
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

    def place(value: float) -> float:
        return float(np.clip(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 0, 100))

    def mark(kind: str, value: float) -> str:
        is_within = ticks[0] <= value <= ticks[-1]
        return f'<i class="{kind}" style="left:{place(value):.2f}%"></i>' if is_within else ""

    lines = ""
    for (label, row), start, end in zip(table.iterrows(), low, high, strict=True):
        ends = f"left:{place(start):.2f}%;right:{100 - place(end):.2f}%"
        runs = " runs-left" * int(start < ticks[0]) + " runs-right" * int(end > ticks[-1])
        marks = f'<i class="range{runs}" style="{ends}"></i>'
        marks += mark("mean", row["mean"]) + mark("seen", row["observed"])
        lines += f'<div class="name">{escape(str(label))}</div><div class="track">{marks}</div>'
    axis = "".join(f'<span style="left:{place(tick):.2f}%">{show(tick)}</span>' for tick in ticks)
    seen = " A tick marks the observed mean." if table["observed"].notna().any() else ""
    return (
        f'<figure><div class="forest">{lines}<div></div><div class="axis">{axis}</div></div>'
        f"<figcaption>Each dot is an arm's modelled value, and its bar holds the true value with "
        f"probability {CI_PROB:.0%}, as do the ranges in the table.{seen} Lift is over arm "
        f"{escape(str(decision.baseline))}.</figcaption></figure>"
    )
