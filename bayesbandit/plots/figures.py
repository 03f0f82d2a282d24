"""The plots: of one bandit, and then of a study."""

import warnings
from collections.abc import Mapping
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bayesbandit.analysis.population import audience
from bayesbandit.analysis.standing import Standing
from bayesbandit.analysis.summary import CI_PROB, values_by_period
from bayesbandit.analysis.wording import number, sign_of
from bayesbandit.bandit.live import Bandit
from bayesbandit.plots.style import COLOURS, GREY, combinations, panels, text, with_legend
from bayesbandit.schema.contexts import Context
from bayesbandit.studies.results import against, dims_of, final_regret, margin, summarize
from bayesbandit.theory.wrong_prior import check_ranks

# Nobody reads more arms in a plot, or more numbers in a heatmap.
_MOST_SHOWN = 100
# What is this many times smaller than its axis cannot be read: it is enlarged, or gets a log scale.
_DWARFED = 6
# An arm's prior is drawn this far above its label, and its posterior this far below.
_APART = 0.18
_LEVELS = (1 + np.array([-CI_PROB, -0.5, 0, 0.5, CI_PROB])) / 2
# A bound this many times above all the curves says nothing.
_VACUOUS = 30
_BAND: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}


def allocation(source: Bandit | xr.Dataset) -> Figure:
    """Each arm's share of the rounds so far, over time, from a bandit or its ``trajectory``."""
    trajectory = _trajectory(source, beliefs=False)
    if not len(pulls := trajectory["pulls"][1:]):
        raise ValueError("There is nothing to plot before the first update.")
    shares = (pulls / pulls.sum("arm")).values.T
    named, others = _named_arms(pulls.values[-1])
    figure, [ax] = panels(["Allocation"], "round", "share of rounds so far")
    ax.stackplot(
        pulls["t"], shares[named], labels=map(text, pulls["arm"].values[named]), colors=COLOURS
    )
    if len(others):
        ax.fill_between(
            pulls["t"], shares[named].sum(axis=0), 1, color=GREY, label=f"{len(others)} others"
        )
    ax.margins(0)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return with_legend(figure, "arm", reverse=True)


def prob_best(source: Bandit | xr.Dataset, context: Context | None = None) -> Figure:
    """The probability that each arm is best, over time.

    Parameters
    ----------
    source : Bandit or xarray.Dataset
        A bandit, or its ``trajectory`` to save replaying it.
    context : dict, optional
        For a bandit whose arms' values depend on one. By default, the log's own.
    """
    trajectory = _trajectory(source, context)
    chances, t = trajectory["prob_best"].values, trajectory["t"]
    named, others = _named_arms(chances[-1] + chances.mean(axis=0))
    figure, [ax] = panels(["Which arm is best?"], "round", "P(best)")
    for arm in named:
        ax.plot(t, chances[:, arm], label=text(trajectory["arm"].values[arm]), zorder=3)
    ax.plot(t, chances[:, others], "-", color=GREY, linewidth=1, label=f"{len(others)} others")
    ax.set_ylim(bottom=0)
    return with_legend(figure, "arm")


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
        figure = _curves(_recorded(data, "entropy"), "entropy of the best arm (nats)")
    else:
        figure, [ax] = panels(["Uncertainty about the best arm"], "round", "entropy (nats)")
        start = float(data["entropy"][0])
        ax.plot(data["t"], data["entropy"])
        ax.axhline(start, color="grey", linestyle="--", linewidth=1, label=f"H(P₀) = {start:.2f}")
    for ax in figure.axes:
        ax.set_ylim(bottom=0)
    return with_legend(figure)


def values(bandit: Bandit, context: Context | None = None) -> Figure:
    """Each arm's value by period, as it was known then, with its 89% band and the observed means.

    Parameters
    ----------
    bandit : Bandit
    context : dict or DataFrame, optional
        For a bandit whose arms' values depend on one. By default, the log's own.
    """
    view = _checked(bandit).view()
    if not len(view.log):
        raise ValueError("There is nothing to plot before the first update.")
    course = values_by_period(view, audience(view, context))
    named, others = _named_arms(view.log.pulls())
    some = f": the {len(named)} most played arms" * bool(len(others))
    label = "time" if view.log.clock.kind else "period"
    figure, [ax] = panels(
        [f"Values by period{some}"], label, "value (line) and observed mean (dots)"
    )
    t = course.indexes["period"]
    for arm, colour in zip(named, COLOURS, strict=False):
        low, middle, high = course["value"][..., arm].values.T
        ax.plot(
            t, middle, "-", color=colour, marker="_" * (len(t) == 1), label=text(bandit.arms[arm])
        )
        ax.fill_between(t, low, high, color=colour, **_BAND)
        ax.plot(t, course["observed"][:, arm], ".", color=colour)
    if isinstance(t, pd.DatetimeIndex):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    return with_legend(figure, "arm")


def prior_posterior(bandit: Bandit, context: Context | None = None) -> Figure:
    """Each arm's value under the prior and the posterior: median, and 50% and 89% intervals.

    Posteriors that are too narrow to read beside their priors get a second panel. Of over 100 arms,
    those with the best values are shown. Where parameters move, both are about the present.

    Parameters
    ----------
    bandit : Bandit
    context : dict, optional
        For a bandit whose arms' values depend on one. By default, the log's own.
    """
    view = _checked(bandit).view()
    standing = Standing(view, audience(view, context))
    prior, posterior = (
        np.quantile(draws, _LEVELS, axis=0) for draws in (standing.prior_values, standing.values)
    )
    shown = np.sort(np.lexsort([-posterior[2], ~view.active])[:_MOST_SHOWN])
    prior, posterior = (sign_of(view.problem) * own[:, shown] for own in (prior, posterior))
    is_zoomed = bool(_DWARFED * np.ptp(posterior) < np.ptp([prior, posterior]))
    some = f": top {len(shown)} of {len(view.active):,}" if len(shown) < len(view.active) else ""
    figure, axes = panels([f"Prior and posterior{some}", *["Enlarged"] * is_zoomed], "", "")
    figure.set_figheight(max(3, 1 + len(shown) / 4))
    places = np.arange(len(shown))
    _intervals(axes[0], prior, places - _APART, "grey", "prior")
    for ax in axes:
        _intervals(ax, posterior, places + _APART, COLOURS[0], "posterior")
        ax.locator_params("x", nbins=4)
        ax.set(yticks=[], ylim=(len(shown) - 0.5, -0.5))
    labels = [text(bandit.arms[arm]) + ("" if view.active[arm] else " (retired)") for arm in shown]
    axes[0].set_yticks(places, labels, fontsize="small")
    figure.supxlabel("value (median, 50% and 89% intervals)", fontsize="medium")
    return with_legend(figure)


def _checked(bandit: object) -> Bandit:
    if not isinstance(bandit, Bandit):
        raise TypeError("This plot is of a Bandit. For a study, use regret, heatmap or entropy.")
    return bandit


def _trajectory(source: Any, context: Context | None = None, beliefs: bool = True) -> xr.Dataset:
    is_given = isinstance(source, xr.Dataset) and "regret" not in source
    return source if is_given else _checked(source).trajectory(context, beliefs=beliefs)


def _intervals(
    ax: Axes, quantiles: np.ndarray, places: np.ndarray, colour: str, label: str
) -> None:
    """ArviZ's forest plot makes artists for each arm, which is slow for many."""
    ax.hlines(places, quantiles[0], quantiles[4], color=colour, linewidth=1)
    ax.hlines(places, quantiles[1], quantiles[3], color=colour, linewidth=3, label=label)
    ax.plot(quantiles[2], places, "o", color=colour, markerfacecolor="white", markersize=4)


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
    finals, curves = final_regret(study), study["regret"]
    if "episode" in curves.dims:
        if "t" in curves.dims:
            curves = curves.isel(t=-1, drop=True).cumsum("episode", skipna=False)
        curves, bounds = curves.assign_coords(episode=study["episode"]), False
    if baseline is not None:
        if log:
            raise ValueError("Differences may be negative, so baseline= cannot go with log=True.")
        name = (
            ", ".join(f"{dim.partition('_')[2]}={own}".lstrip("=") for dim, own in baseline.items())
            if isinstance(baseline, Mapping)
            else baseline
        )
        return with_legend(_curves(against(curves, baseline), f"regret minus that of {text(name)}"))
    figure, limits = _curves(curves, "cumulative regret"), study["regret_bound"]
    # A bound is for all the runs, and not for those that ``where`` has picked.
    limits = limits.mean({*limits.dims} & {"replication"}, skipna=False)
    for ax, (_, world) in zip(
        figure.axes, combinations(limits, dims_of("world", limits)), strict=True
    ):
        means, values = curves.isel(world).mean("replication"), study["true_value"].isel(world)
        worst = (values.max("arm") - values.min("arm")).mean() * study["t"].max()
        furthest, top = min(float(worst), _VACUOUS * float(means.max())), ax.get_ylim()[1]
        agents = combinations(limits, dims_of("agent", limits))
        for line, (_, agent) in zip(list(ax.lines), agents, strict=True):
            if "stopped_at" in study and "t" in curves.dims:
                stops = (
                    study["stopped_at"].fillna(np.inf).where(finals.notnull()).isel(world | agent)
                )
                times = np.nanquantile(stops, np.arange(1, 4) / 4, method="inverted_cdf")
                heights = np.interp(times, means["t"], means.isel(agent))
                ax.plot(times, heights, "o", color=line.get_color(), label="25%, 50%, 75% stopped")
            own = limits.isel(world | agent).dropna("bound")
            if bounds and own.size and (ends := own.values[:, -1]).min() <= furthest:
                tightest, top = own.isel(bound=int(ends.argmin())), max(top, ends.min())
                label = f"{tightest['bound'].item()} bound"
                ax.plot(own["t"], tightest, "--", color=line.get_color(), linewidth=1, label=label)
        if (top > _DWARFED * means.max() if log is None else log) and means.max() > 0:
            last = means.isel({_time_of(means): -1})
            ax.set_yscale("log")
            ax.set_ylim(bottom=float(last.where(last > 0).min()) / 10)
        else:
            ax.set_ylim(bottom=0)
    return with_legend(figure)


def _time_of(data: xr.DataArray) -> str:
    return "episode" if "episode" in data.dims else "t"


def _recorded(study: xr.Dataset, name: str) -> xr.DataArray:
    if name not in study:
        raise ValueError(f"The study has no {name}. Run simulate with record=True.")
    if "episode" in study.dims:
        raise ValueError("The study has several episodes. Pick one, as in study.sel(episode=1).")
    return study[name]


def _curves(data: xr.DataArray, y_label: str) -> Figure:
    """A panel for each world, and a line for each agent."""
    worlds = list(combinations(data, dims_of("world", data), "world"))
    time = _time_of(data)
    figure, axes = panels([title for title, _ in worlds], "round" if time == "t" else time, y_label)
    mean, margins = data.mean("replication"), margin(data)
    for ax, (_, world) in zip(axes, worlds, strict=True):
        for label, agent in combinations(data, dims_of("agent", data), "agent"):
            centre, width = mean.isel(world | agent), margins.isel(world | agent)
            [line] = ax.plot(data[time], centre, label=label or "mean")
            ax.fill_between(
                data[time], centre - width, centre + width, color=line.get_color(), **_BAND
            )
        ax.locator_params("x", integer=True)
    return figure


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

    episodes = f"{study.sizes['episode']:,} episodes of " if "episode" in study.dims else ""
    title = f"Mean {column} after {episodes}{int(study['t'].max()):,} rounds"
    figure, [ax] = panels([title], x_label, y_label)
    figure.set_size_inches(*np.minimum([4 + len(columns), 2 + len(rows) / 2], 16))
    norm = LogNorm() if grid.max() > _DWARFED * grid.min() > 0 else Normalize()
    figure.colorbar(ax.imshow(grid, cmap="cividis", norm=norm, aspect="auto"), label=column)
    ax.set_yticks(range(len(rows)), [label for label, _ in rows])
    ax.set_xticks(
        range(len(columns)),
        [label for label, _ in columns],
        rotation=30,
        ha="right",
        rotation_mode="anchor",
    )
    if grid.size <= _MOST_SHOWN:
        for (i, j), value in np.ndenumerate(grid):
            colour = "black" if norm(value) > 0.5 else "white"
            ax.text(j, i, number(value, 3), ha="center", va="center", color=colour)
    return figure


def ranks(study: xr.Dataset) -> Figure:
    """How far the ranks of the true values are from uniform, with ArviZ's test at the 1% level.

    A calibrated agent's line stays near zero. One arm is taken from each replication, in rotation,
    so that the ranks are independent.
    """
    check_ranks(study)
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
    size = 1 + 3 * n_columns, 3 * -(-len(cells) // n_columns)
    # ArviZ calls a method that xarray has deprecated, which users can do nothing about.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dataset.to_array is deprecated")
        collection = az.plot_ecdf_pit(
            xr.DataTree.from_dict({"prior_sbc": xr.Dataset(draws)}),
            envelope_prob=0.99,
            backend="matplotlib",
            col_wrap=n_columns,
            visuals={"ecdf_lines": {"color": COLOURS[0]}},
            figure_kwargs={"figsize": size, "layout": "constrained"},
        )
    figure = collection.viz["figure"].item()
    reach = 1.3 * max(
        0.1, *(abs(line.get_ydata()).max() for ax in figure.axes for line in ax.lines)
    )
    for ax, (label, _) in zip(figure.axes, cells, strict=False):
        ax.set(title=label, ylabel="", xlabel="", ylim=(-reach, reach))
        for p_value in ax.texts:
            p_value.set(position=(1, 1), transform=ax.transAxes, ha="right", va="top")
    figure.supxlabel("rank of the true value", fontsize="medium")
    figure.supylabel("ECDF minus uniform", fontsize="medium")
    return figure
