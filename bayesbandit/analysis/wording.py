"""Numbers and contexts as people read them."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from bayesbandit.schema.contexts import Contexts

_MOST_SETTINGS = 8


def number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def told_apart(first: float, second: float, least_digits: int = 3) -> tuple[str, str]:
    """With as many digits as it takes to show their difference."""
    size, gap = max(abs(first), abs(second)), abs(first - second)
    needed = np.ceil(np.log10(size / gap)) + 1 if 0 < gap < np.inf else 0
    digits = int(np.clip(needed, least_digits, 12))
    return number(first, digits), number(second, digits)


def chance(probability: float) -> str:
    """Never 0% or 100%, which no estimate can promise."""
    if probability > 0.99:
        return "over 99%"
    return "under 1%" if probability < 0.01 else f"{probability:.0%}"


def counted(count: float, noun: str = "round") -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def arms_named(labels: Sequence[Hashable], most: int = 3) -> str:
    names = [repr(label) for label in labels[:most]]
    if len(labels) > most:
        names.append(counted(len(labels) - most, "other"))
    return f"arms {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"arm {names[0]}"


def context_columns(contexts: Contexts) -> list[tuple[str, Sequence[Hashable]]]:
    """For each number of a flat context: its name, and the labels that it is a position among."""
    return [
        (column, contexts.segments(name))
        for name in contexts.names
        for column in contexts.columns(name)
    ]


def context_in_words(
    contexts: Contexts, row: np.ndarray, names: Sequence[str], renamed: Mapping[str, str]
) -> str:
    """Some contexts of a flat row."""
    columns = [(renamed.get(name, name), labels) for name, labels in context_columns(contexts)]
    places = [i for name in names for i in contexts.layout.positions()[name].ravel()]
    text = ", ".join(setting(columns[i], row[i]) for i in places[:_MOST_SETTINGS])
    return text + (f" and {len(places) - _MOST_SETTINGS:,} more" if places[_MOST_SETTINGS:] else "")


def setting(column: tuple[str, Sequence[Hashable]], value: float) -> str:
    name, labels = column
    return f"{name} = {labels[int(value)] if labels else number(value)}"
