"""The plots: of one bandit, and then of a study."""

from collections.abc import Mapping
from typing import Any

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from bayesbandit.analysis.population import audience
from bayesbandit.analysis.standing import Standing
from bayesbandit.analysis.summary import CI_PROB, values_by_period
from bayesbandit.analysis.wording import number
from bayesbandit.bandit.live import Bandit
from bayesbandit.model.problem import is_minimized
from bayesbandit.plots.style import (
    COLOURS,
    GREY,
    combinations,
    legend,
    line_style,
    panels,
    quiet_arviz,
    text,
)
from bayesbandit.schema.contexts import Context
from bayesbandit.studies.results import against, dims_of, final_regret, margin, summarize

# More arms than this would make a plot taller than anyone reads.
_MOST_ARMS = 100
# A posterior within this share of the axis cannot be read beside its prior.
_ZOOM = 0.2
# An arm's prior is drawn this far above its label, and its posterior this far below.
_APART = 0.18
_LEVELS = (1 + np.array([-CI_PROB, -0.5, 0, 0.5, CI_PROB])) / 2
_MOST_ANNOTATED = 150
# A bound this many times above all the curves would flatten them, and one far above says nothing.
_FLATTENING, _VACUOUS = 6, 30


def allocation(source: Bandit | xr.Dataset) -> Figure:
    """Each arm's share of the rounds so far, over time, from a bandit or its ``trajectory``."""
    pulls = (
        source.trajectory(points=200, beliefs=False) if isinstance(source, Bandit) else source
    )["pulls"][1:]
    if not len(pulls):
        raise ValueError("There is nothing to plot before the first update.")
    shares = (pulls / pulls.sum("arm")).values.T
    named, others = _named_arms(pulls.values[-1])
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
    """The probability that each arm is best, over time.

    Parameters
    ----------
    source : Bandit or xarray.Dataset
        A bandit, or its ``trajectory`` to save replaying it.
    context : dict, optional
        For a bandit whose arms' values depend on one. By default, the log's own.
    """
    trajectory = source.trajectory(context) if isinstance(source, Bandit) else source
    chances, t = trajectory["prob_best"].values, trajectory["t"]
    named, others = _named_arms(chances[-1] + chances.mean(axis=0))
    figure, [ax] = panels(["Which arm is best?"], "round", "P(best)")
    rest = ax.plot(t, chances[:, others], color=GREY, linewidth=0.7) if len(others) else []
    entries = [
        (ax.plot(t, chances[:, arm], color=colour)[0], text(trajectory["arm"].values[arm]))
        for arm, colour in zip(named, COLOURS, strict=False)
    ]
    ax.set_ylim(bottom=0)
    legend(figure, entries + [(line, f"{len(others)} others") for line in rest[:1]], "arm")
    return figure


def entropy(source: Bandit | xr.Dataset, context: Context | None = None) -> Figure:
    """The entropy of the best arm as it falls from H(P₀), for a bandit or a recorded study.

    Parameters
    ----------
    source : Bandit or xarray.Dataset
        A bandit, its ``trajectory``, or a study with ``record=True``.
    context : dict, optional
        For a bandit whose arms' values depend on one. By default, the log's own.
    """
    data = source.trajectory(context) if isinstance(source, Bandit) else source
    if "regret" in data:
        return _study_entropy(data)
    figure, [ax] = panels(["Uncertainty about the best arm"], "round", "entropy (nats)")
    start = float(data["entropy"][0])
    ax.plot(data["t"], data["entropy"], color=COLOURS[0])
    line = ax.axhline(start, color="#666666", linestyle="--", linewidth=1)
    ax.set_ylim(bottom=0)
    legend(figure, [(line, f"H(P₀) = {start:.2f}")])
    return figure


def values(bandit: Bandit, context: Context | None = None) -> Figure:
    """Each arm's value by period, as it was known then, with its 89% band and the observed means.

    Parameters
    ----------
    bandit : Bandit
    context : dict or DataFrame, optional
        For a bandit whose arms' values depend on one. By default, the log's own.
    """
    view = bandit.view()
    if not len(view.log):
        raise ValueError("There is nothing to plot before the first update.")
    course = values_by_period(view, audience(view, context))
    named, others = _named_arms(view.log.pulls())
    some = f": the {len(named)} most played arms" * bool(len(others))
    label = "time" if view.log.clock.kind else "period"
    figure, [ax] = panels(
        [f"Values by period{some}"], label, "value (line) and observed mean (dots)"
    )
    entries, t = [], course.indexes["period"]
    for arm, colour in zip(named, COLOURS, strict=False):
        low, middle, high = course["value"][..., arm].values.T
        [line] = ax.plot(t, middle, color=colour, marker="_" * (len(t) == 1))
        ax.fill_between(t, low, high, color=colour, alpha=0.2, linewidth=0)
        ax.scatter(t, course["observed"][:, arm], s=12, color=colour)
        entries.append((line, text(view.problem.arms.labels[arm])))
    if isinstance(t, pd.DatetimeIndex):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    legend(figure, entries, "arm")
    return figure


def prior_posterior(bandit: Bandit, context: Context | None = None) -> Figure:
    """Each arm's value under the prior and the posterior: median, and 50% and 89% intervals.

    Posteriors that are too narrow to read beside their priors get a second panel. Of over 100 arms,
    those with the best values are shown.

    Parameters
    ----------
    bandit : Bandit
    context : dict, optional
        For a bandit whose arms' values depend on one. By default, the log's own.
    """
    view = bandit.view()
    standing = Standing(view, audience(view, context))
    prior, posterior = (
        np.quantile(draws, _LEVELS, axis=0) for draws in (standing.prior_values, standing.values)
    )
    shown = np.sort(np.lexsort([-posterior[2], ~view.active])[:_MOST_ARMS])
    sign, places = -1 if is_minimized(view.problem) else 1, np.arange(len(shown))
    prior, posterior = sign * prior[:, shown], sign * posterior[:, shown]
    is_zoomed = np.ptp(posterior) < _ZOOM * np.ptp([prior, posterior])
    size = (7 + 2 * is_zoomed, max(2.6, 1.2 + 0.19 * len(shown)))
    figure, [axes] = plt.subplots(
        1, 1 + is_zoomed, sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    colours = {"prior": "#999999", "posterior": COLOURS[0]}
    _intervals(axes[0], prior, places - _APART, colours["prior"])
    for ax in axes:
        _intervals(ax, posterior, places + _APART, colours["posterior"])
        ax.spines[["top", "right"]].set_visible(False)
    labels = [text(arm) for arm in view.problem.arms.labels]
    labels = [labels[arm] + ("" if view.active[arm] else " (retired)") for arm in shown]
    axes[0].set_yticks(places, labels, fontsize="small")
    axes[0].set_ylim(len(shown) - 0.5, -0.5)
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


def _named_arms(interest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arms that get a colour, in the model's order, and the rest."""
    order = np.argsort(-interest, kind="stable")
    n_named = len(order) if len(order) <= len(COLOURS) else len(COLOURS) - 1
    return np.sort(order[:n_named]), order[n_named:]


def regret(
    study: xr.Dataset,
    *,
    baseline: str | Mapping[str, Any] | None = None,
    bounds: bool = True,
    log: bool | None = None,
) -> Figure:
    """Mean regret over time with a 95% band, and each agent's tightest bound where one applies.

    Parameters
    ----------
    study : xarray.Dataset
        From ``simulate``.
    baseline : str or dict, optional
        Draw each agent's difference from this one, paired by replication, and no bounds.
    bounds : bool
        Whether to draw the bounds.
    log : bool, optional
        By default, the axis is logarithmic if a bound would otherwise flatten the curves.

    Notes
    -----
    A bound is left out if the worst arm alone would lose less, or if it is over 30 times every
    agent's regret. With episodes, regret adds up across them. Otherwise, in a study with ``stop``,
    dots mark the rounds by which a quarter, half and three quarters of the runs had stopped.
    """
    final_regret(study)  # It refuses what is not a study.
    curves = study["regret"]
    if "episode" in curves.dims:
        curves = curves.isel(t=-1, drop=True).cumsum("episode") if "t" in curves.dims else curves
        curves, bounds = curves.assign_coords(episode=study["episode"]), False
    if baseline is not None:
        if log:
            raise ValueError("Differences may be negative, so baseline= cannot go with log=True.")
        return _differences(curves, baseline)
    figure, axes, entries = _curves(curves, "cumulative regret")
    limits, drawn = study["regret_bound"], {}
    marks: list[Line2D] = []
    for ax, (_, world) in zip(axes, combinations(limits, dims_of("world", limits)), strict=True):
        means, top = curves.isel(world).mean("replication"), ax.get_ylim()[1]
        values = study["true_value"].isel(world)
        worst = (values.max("arm") - values.min("arm")).mean() * study["t"].max()
        furthest = min(float(worst), _VACUOUS * float(means.max()))
        for position, (_, agent) in enumerate(combinations(limits, dims_of("agent", limits))):
            if "stopped_at" in study and "t" in curves.dims:
                stops = study["stopped_at"].isel(world | agent).fillna(np.inf)
                times = np.quantile(stops, np.arange(1, 4) / 4, method="inverted_cdf")
                heights = np.interp(times, means["t"], means.isel(agent))
                marks[:] = ax.plot(times, heights, "o", color=line_style(position)["color"])
            own = limits.isel(world | agent).dropna("bound")
            if bounds and own.size and (ends := own.values[:, -1]).min() <= furthest:
                tightest = own.isel(bound=int(ends.argmin()))
                style: dict[str, Any] = line_style(position) | {"linestyle": "--", "linewidth": 1}
                [line] = ax.plot(own["t"], tightest, **style)
                drawn[position, tightest["bound"].item()] = line
                top = max(top, ends.min())
        if (top > _FLATTENING * means.max() if log is None else log) and means.max() > 0:
            ax.set_yscale("log")
            finals = means.isel({_time_of(means): -1})
            ax.set_ylim(bottom=float(finals.where(finals > 0).min()) / 10)
        else:
            ax.set_ylim(bottom=0)
    entries += [(mark, "25%, 50%, 75% stopped") for mark in marks]
    legend(figure, entries + [(line, f"{name} bound") for (_, name), line in drawn.items()])
    return figure


def _differences(curves: xr.DataArray, baseline: str | Mapping[str, Any]) -> Figure:
    where = baseline if isinstance(baseline, Mapping) else {"": baseline}
    name = ", ".join(
        "=".join(filter(None, [dim.partition("_")[2], text(label)])) for dim, label in where.items()
    )
    figure, _, entries = _curves(against(curves, baseline), f"regret minus that of {name}")
    legend(figure, entries)
    return figure


def _time_of(data: xr.DataArray) -> str:
    return "episode" if "episode" in data.dims else "t"


def _study_entropy(study: xr.Dataset) -> Figure:
    figure, axes, entries = _curves(_recorded(study, "entropy"), "entropy of the best arm (nats)")
    for ax in axes:
        ax.set_ylim(bottom=0)
    legend(figure, entries)
    return figure


def _recorded(study: xr.Dataset, name: str) -> xr.DataArray:
    if name not in study:
        raise ValueError(f"The study has no {name}. Run simulate with record=True.")
    if "episode" in study.dims:
        raise ValueError("The study has several episodes. Pick one, as in study.sel(episode=1).")
    return study[name]


def _curves(data: xr.DataArray, y_label: str) -> tuple[Figure, list[Axes], list[tuple[Any, str]]]:
    """A panel for each world, and a line for each agent."""
    worlds = list(combinations(data, dims_of("world", data), "world"))
    time = _time_of(data)
    figure, axes = panels([title for title, _ in worlds], "round" if time == "t" else time, y_label)
    mean, margins = data.mean("replication"), margin(data)
    agents, t = list(combinations(data, dims_of("agent", data), "agent")), data[time]
    for ax, (_, world) in zip(axes, worlds, strict=True):
        entries = []
        for position, (label, agent) in enumerate(agents):
            centre, width = mean.isel(world | agent), margins.isel(world | agent)
            [line] = ax.plot(t, centre, **line_style(position))
            band: dict[str, Any] = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
            ax.fill_between(t, centre - width, centre + width, **band)
            entries.append((line, label or "mean"))
        ax.locator_params("x", integer=True)
    return figure, axes, entries


def heatmap(study: xr.Dataset, column: str = "regret") -> Figure:
    """Final mean regret by agent and world, or by two swept parameters if only they vary.

    Parameters
    ----------
    study : xarray.Dataset
        From ``simulate``.
    column : str
        Any other of ``summarize``, such as "wrong_arm" or "stopped_at".
    """
    means, table = final_regret(study).mean("replication"), summarize(study)
    if column not in table:
        raise ValueError(f"The study has no {column!r}. Choose from {list(table)}.")
    means.values = table[column].to_numpy().reshape(means.shape)
    row_dims, column_dims = dims_of("agent", means), dims_of("world", means)
    if len(varying := [dim for dim in means.dims if means.sizes[dim] > 1]) == 2:
        row_dims, column_dims = ([dim] for dim in sorted(varying, key=lambda d: d not in row_dims))
    y_label, x_label = (str(dims[0]).partition("_")[0] for dims in (row_dims, column_dims))
    rows, columns = list(combinations(means, row_dims)), list(combinations(means, column_dims))
    grid = np.array([[means.isel(row | where).item() for _, where in columns] for _, row in rows])

    size = (min(4 + 0.8 * len(columns), 16), min(1.8 + 0.45 * len(rows), 16))
    figure, ax = plt.subplots(figsize=size, layout="constrained")
    norm = LogNorm() if grid.max() > 10 * grid.min() > 0 else Normalize()
    image = ax.imshow(grid, cmap="cividis", norm=norm, aspect="auto")
    ax.set_yticks(range(len(rows)), [label for label, _ in rows])
    slanted: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(columns)), [label for label, _ in columns], **slanted)
    episodes = f"{study.sizes['episode']:,} episodes of " if "episode" in study.dims else ""
    title = f"Mean {column} after {episodes}{int(study['t'].max()):,} rounds"
    ax.set(ylabel=y_label, xlabel=x_label, title=title)
    figure.colorbar(image, label=column)
    if grid.size <= _MOST_ANNOTATED:
        for (i, j), value in np.ndenumerate(grid):
            colour = "black" if norm(value) > 0.5 else "white"
            ax.text(j, i, number(value, 3), ha="center", va="center", color=colour)
    return figure


@quiet_arviz()
def ranks(study: xr.Dataset) -> Figure:
    """How far the ranks of the true values are from uniform, with ArviZ's test at the 1% level.

    A calibrated agent's line stays near zero. One arm is taken from each replication, in rotation,
    so that the ranks are independent.
    """
    recorded = _recorded(study, "rank")
    in_rotation = xr.DataArray(
        np.arange(recorded.sizes["replication"]) % recorded.sizes["arm"], dims="replication"
    )
    chosen = recorded.isel(arm=in_rotation)
    dims = dims_of("agent", chosen) + dims_of("world", chosen)
    cells = [
        (label, values)
        for label, where in combinations(chosen, dims, "agent")
        if (values := chosen.isel(where)).notnull().all()
    ]
    if not cells:
        raise ValueError("No agent in the study kept a posterior, so there are no ranks.")
    draws = {f"cell_{i}": (("chain", "draw"), v.values[None]) for i, (_, v) in enumerate(cells)}
    n_columns = min(len(cells), 3)
    size = 1 + 3.2 * n_columns, 2.8 * -(-len(cells) // n_columns)
    collection = az.plot_ecdf_pit(
        xr.DataTree.from_dict({"prior_sbc": xr.Dataset(draws)}),
        envelope_prob=0.99,
        backend="matplotlib",
        col_wrap=n_columns,
        visuals={"ecdf_lines": {"color": COLOURS[0]}},
        figure_kwargs={"figsize": size, "layout": "constrained"},
    )
    figure = collection.viz["figure"].item()
    reach = max(np.abs(line.get_ydata()).max() for ax in figure.axes for line in ax.lines)
    for ax, (label, _) in zip(figure.axes, cells, strict=False):
        ax.set(title=label, ylabel="", xlabel="", ylim=np.array([-1.1, 1.3]) * max(reach, 0.1))
        for p_value in ax.texts:
            p_value.set(position=(0.97, 0.97), transform=ax.transAxes, ha="right", va="top")
    figure.supxlabel("rank of the true value", fontsize="medium")
    figure.supylabel("ECDF minus uniform", fontsize="medium")
    return figure
