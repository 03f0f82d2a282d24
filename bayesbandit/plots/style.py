"""What the plots share: colours, axes, and labels that stay text."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import product

import matplotlib.pyplot as plt
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"]
GREY = "#BBBBBB"
_LONGEST = 40


def text(label: object) -> str:
    """Matplotlib would typeset what stands between dollar signs, and hide what begins with "_"."""
    shown = " ".join(str(label).split())
    if len(shown) > _LONGEST:
        shown = f"{shown[: _LONGEST // 2]}…{shown[1 - _LONGEST // 2 :]}"
    return " " * shown.startswith("_") + shown.replace("$", r"\$")


def panels(titles: Sequence[str], x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    """Each gives its lines the colours in turn, and then again with other dashes."""
    n_columns = min(len(titles), 2 if len(titles) == 4 else 3)
    n_rows = -(-len(titles) // n_columns)
    figure = plt.figure(figsize=(4 + 3 * n_columns, 1 + 3 * n_rows), layout="constrained")
    for position, title in enumerate(titles):
        ax = figure.add_subplot(n_rows, n_columns, position + 1, title=title, xlabel=x_label)
        ax.set_ylabel("" if position % n_columns else y_label)
        ax.set_prop_cycle(cycler(linestyle=["-", "-.", ":"]) * cycler(color=COLOURS))
        ax.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def with_legend(figure: Figure, title: str | None = None, reverse: bool = False) -> Figure:
    """One for all panels, with each label once."""
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(),
        entries,
        title=title,
        reverse=reverse,
        loc="outside right center",
        frameon=False,
        fontsize="small",
    )
    return figure


def combinations(
    data: xr.DataArray | xr.Dataset, dims: Sequence[Hashable], *roles: str
) -> Iterator[tuple[str, dict[Hashable, int]]]:
    """Each agent, or each world, of a study: a label, and where it is.

    Where one of ``roles`` was picked out with ``sel``, its name is the label.
    """
    picked = [data[role].item() for role in roles if role in data.coords and not data[role].ndim]
    for positions in product(*(range(data.sizes[dim]) for dim in dims)):
        parts = []
        for dim, position in zip(dims, positions, strict=True):
            label, parameter = data[dim].values[position], str(dim).partition("_")[2]
            if parameter:
                parts.append(
                    f"{parameter}={label:g}" if isinstance(label, float) else f"{parameter}={label}"
                )
            elif data.sizes[dim] > 1 or label != dim:
                parts.append(str(label))
        yield ", ".join(map(text, parts or picked)), dict(zip(dims, positions, strict=True))
