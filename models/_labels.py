"""Labels for a coordinate."""

from collections.abc import Hashable, Iterable
from numbers import Integral

type Labels = int | Iterable[Hashable]


def labels(given: Labels) -> list[Hashable]:
    """The labels as they are given, or 0, 1, 2, ... for a count."""
    return list(range(given) if isinstance(given, int | Integral) else given)
