"""Plots of one bandit. Those over time take it, or its ``trajectory`` to save replaying it."""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from bayesbandit.analysis.standing import Standing
from bayesbandit.bandit.live import Bandit
from bayesbandit.plots.studies import study_entropy
from bayesbandit.plots.style import COLOURS, GREY, legend, panels, text
from bayesbandit.schema.contexts import Context

# More arms than this would make a plot taller than anyone reads.
_MOST_ARMS = 100
# A posterior within this share of the axis cannot be read beside its prior.
_ZOOM = 0.2
_LEVELS = [0.055, 0.25, 0.5, 0.75, 0.945]


def allocation(source: Bandit | xr.Dataset) -> Figure:
    """Each arm's share of the rounds so far, over time."""
    pulls = (
        source.trajectory(points=200, beliefs=False) if isinstance(source, Bandit) else source
    )["pulls"][1:]
    if not len(pulls):
        raise ValueError("There is nothing to plot before the first update.")
    shares = (pulls / pulls.sum("arm")).values.T
    named, others = _leaders(pulls.values[-1])
    layers, labels = list(shares[named]), [text(arm) for arm in pulls["arm"].values[named]]
    if len(others):
        layers.append(shares[others].sum(axis=0))
        labels.append(f"{len(others)} others")
    figure, [ax] = panels(["Allocation"], "round", "share of rounds so far")
    areas = ax.stackplot(
        pulls["t"], layers, colors=[*COLOURS[: len(named)], GREY], edgecolor="white", linewidth=0.3
    )
    ax.set_ylim(0, 1)
    ax.margins(x=0)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    legend(figure, list(zip(areas, labels, strict=True))[::-1], "arm")
    return figure


def prob_best(source: Bandit | xr.Dataset, context: Context | None = None) -> Figure:
    """The probability that each arm is best, over time."""
    trajectory = source.trajectory(context) if isinstance(source, Bandit) else source
    chances, t = trajectory["prob_best"].values, trajectory["t"]
    named, others = _leaders(trajectory["pulls"].values[-1], chances[-1] + chances.mean(axis=0))
    figure, [ax] = panels(["Which arm is best?"], "round", "P(best)")
    rest = ax.plot(t, chances[:, others], color=GREY, linewidth=0.7) if len(others) else []
    entries = [
        (ax.plot(t, chances[:, arm], color=colour)[0], text(trajectory["arm"].values[arm]))
        for arm, colour in zip(named, COLOURS, strict=False)
    ]
    ax.set_ylim(0, min(1.02, 1.15 * chances.max()))
    legend(figure, entries + [(line, f"{len(others)} others") for line in rest[:1]], "arm")
    return figure


def entropy(source: Bandit | xr.Dataset, context: Context | None = None) -> Figure:
    """The entropy of the best arm as it falls from H(P₀), for a bandit or a recorded study."""
    data = source.trajectory(context) if isinstance(source, Bandit) else source
    if "regret" in data:
        return study_entropy(data)
    figure, [ax] = panels(["Uncertainty about the best arm"], "round", "entropy (nats)")
    start = float(data["entropy"][0])
    ax.plot(data["t"], data["entropy"], color=COLOURS[0])
    ax.axhline(start, color="#666666", linestyle="--", linewidth=1)
    label, corner = f"H(P₀) = {start:.2f}", ("axes fraction", "data")
    ax.annotate(label, (1, start), (0, 3), corner, "offset points", ha="right")
    ax.set_ylim(0, 1.15 * max(float(data["entropy"].max()), 0.01))
    return figure


def prior_posterior(bandit: Bandit, context: Context | None = None) -> Figure:
    """Each arm's value under the prior and the posterior: median, and 50% and 89% intervals.

    Posteriors that are too narrow to read beside their priors get a second panel. Of over 100 arms,
    those with the highest values are shown.
    """
    view = bandit.view()
    standing = Standing(view, view.problem.contexts.for_value(context))
    prior, posterior = (
        np.quantile(draws, _LEVELS, axis=0) for draws in (standing.prior_values, standing.values)
    )
    shown = np.sort(np.lexsort([-posterior[2], ~view.active])[:_MOST_ARMS])
    prior, posterior, places = prior[:, shown], posterior[:, shown], np.arange(len(shown))
    is_zoomed = np.ptp(posterior) < _ZOOM * np.ptp([prior, posterior])
    size = (7 + 2 * is_zoomed, max(2.6, 1.2 + 0.19 * len(shown)))
    figure, [axes] = plt.subplots(
        1, 1 + is_zoomed, sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    colours = {"prior": "#999999", "posterior": COLOURS[0]}
    _intervals(axes[0], prior, places - 0.18, colours["prior"])
    for ax in axes:
        _intervals(ax, posterior, places + 0.18, colours["posterior"])
        ax.spines[["top", "right"]].set_visible(False)
    labels = [text(arm) for arm in view.problem.arms.labels]
    labels = [labels[arm] + ("" if view.active[arm] else " (retired)") for arm in shown]
    axes[0].set_yticks(places, labels, fontsize="small" if len(shown) > 12 else "medium")
    axes[0].set_ylim(len(shown) - 0.4, -0.6)
    some = f": top {len(shown)} of {len(view.active):,}" if len(shown) < len(view.active) else ""
    axes[-1].set_title("Enlarged")
    axes[0].set_title(f"Prior and posterior{some}")
    figure.supxlabel("value (median, 50% and 89% intervals)", fontsize="medium")
    legend(figure, [(Line2D([], [], color=c, linewidth=3), name) for name, c in colours.items()])
    return figure


def _intervals(ax: Axes, quantiles: np.ndarray, places: np.ndarray, colour: str) -> None:
    """ArviZ's forest plot makes artists for each arm, which is slow for many."""
    ax.hlines(places, quantiles[0], quantiles[4], color=colour, linewidth=1)
    ax.hlines(places, quantiles[1], quantiles[3], color=colour, linewidth=3)
    ax.scatter(quantiles[2], places, s=14, color="white", edgecolors=colour, zorder=3)


def _leaders(
    pulls: np.ndarray, interest: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The arms that get a colour, in the model's order, and the rest."""
    order = np.argsort(-(pulls if interest is None else interest), kind="stable")
    n_named = len(order) if len(order) <= len(COLOURS) else len(COLOURS) - 1
    return np.sort(order[:n_named]), order[n_named:]
