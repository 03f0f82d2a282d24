"""Plots of one bandit. Those over time take it, or its ``trajectory`` to save replaying it."""

import arviz as az
import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from bayesbandit.bandit import Bandit
from bayesbandit.plots.studies import study_entropy
from bayesbandit.plots.style import COLOURS, GREY, legend, panels, quiet_arviz, text
from bayesbandit.problem.contexts import Context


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


@quiet_arviz()
def prior_posterior(bandit: Bandit, context: Context | None = None) -> Figure:
    """Each arm's value under the prior and the posterior: median, and 50% and 89% intervals."""
    bandit.view().problem.contexts.one(context)
    tree = bandit.posterior(context)
    n_arms, colours = len(bandit.arms), {"prior": "#999999", "posterior": COLOURS[0]}
    groups = {
        n: tree[n].dataset[["expected_reward"]].assign_coords(arm=range(n_arms)) for n in colours
    }
    collection = az.plot_forest(
        groups,
        combined=True,
        labels=["arm"],
        point_estimate="median",
        ci_kind="eti",
        ci_probs=(0.5, 0.89),
        backend="matplotlib",
        color=list(colours.values()),
        figure_kwargs={"figsize": (7, max(3.8, 1.2 + 0.19 * n_arms)), "layout": "constrained"},
    )
    figure = collection.viz["figure"].item()
    names, ax = figure.axes
    for label, arm in zip(names.texts, bandit.arms, strict=True):
        label.set(text=text(arm), fontsize="small" if n_arms > 12 else "medium")
    names.set_axis_off()
    ax.margins(y=0.4 / n_arms)
    ax.set(title="Prior and posterior", xlabel="value (median, 50% and 89% intervals)")
    legend(figure, [(Line2D([], [], color=c, linewidth=3), name) for name, c in colours.items()])
    return figure


def _leaders(
    pulls: np.ndarray, interest: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The arms that get a colour, in the model's order, and the rest."""
    order = np.argsort(-(pulls if interest is None else interest), kind="stable")
    n_named = len(order) if len(order) <= len(COLOURS) else len(COLOURS) - 1
    return np.sort(order[:n_named]), order[n_named:]
