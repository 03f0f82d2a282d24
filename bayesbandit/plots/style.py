"""What the plots share: colours, axes, and labels that stay text."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import matplotlib.pyplot as plt
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"]
GREY = "#BBBBBB"
_DASHES = ["-", "-.", (0, (1, 1))]
_LABEL_START, _LABEL_END = 30, 10


def text(label: object) -> str:
    """Matplotlib would typeset what stands between two dollar signs."""
    shown = " ".join(str(label).split())
    if len(shown) > _LABEL_START + _LABEL_END:
        shown = f"{shown[: _LABEL_START - 1]}…{shown[-_LABEL_END:]}"
    return shown.replace("$", r"\$")


@contextmanager
def quiet_arviz() -> Iterator[None]:
    """ArviZ calls a method that xarray has deprecated, which users can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dataset.to_array is deprecated")
        yield


def line_style(position: int) -> dict[str, Any]:
    return {
        "color": COLOURS[position % len(COLOURS)],
        "linestyle": _DASHES[position // len(COLOURS) % len(_DASHES)],
    }


def panels(titles: Sequence[str], x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    n_columns = min(len(titles), 2 if len(titles) == 4 else 3)
    n_rows = -(-len(titles) // n_columns)
    size = (7, 3.8) if len(titles) == 1 else (2.2 + 3.3 * n_columns, 0.5 + 2.8 * n_rows)
    figure, grid = plt.subplots(
        n_rows, n_columns, figsize=size, layout="constrained", squeeze=False
    )
    axes = list(grid.ravel())
    for unused in axes[len(titles) :]:
        unused.remove()
    for position, (ax, title) in enumerate(zip(axes, titles, strict=False)):
        ax.set(title=title, xlabel=x_label, ylabel="" if position % n_columns else y_label)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes[: len(titles)]


def legend(figure: Figure, entries: Sequence[tuple[Any, str]], title: str | None = None) -> None:
    handles, labels = zip(*entries, strict=True)
    figure.legend(
        handles, labels, title=title, loc="outside right center", frameon=False, fontsize="small"
    )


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
