"""The limits of floats and of memory, and the few habits that respect them."""

from collections.abc import Iterator

HUGE = 1e50
"""Numbers are clipped here so that their squares can be summed."""

TINY = HUGE**-6
"""It stands for zero where a logarithm or a reciprocal must stay finite."""

LARGEST_EXPONENT = 700.0
"""exp overflows a little above this."""

ROUNDING = 1e-12
"""The relative error of a long sum."""

NEGLIGIBLE = 1e-9
"""Results that differ by a smaller share than this are taken to be equal."""

HALF_DIGITS = ROUNDING**0.5
"""A relative change that keeps half of the digits: the step of a finite difference, and the least
that a subtraction may leave."""

IN_CACHE, AT_ONCE, HELD = 16_000, 250_000, 2_000_000
"""Numbers in an array: for each temporary of a program, for a piece of a long job, and for a
working set. The first stay in the processor's nearest caches, and the last in its furthest."""

MOST_NUMBERS = 10_000_000
"""No array grows beyond this for the sake of precision."""


def pieces(length: int, width: int, most: int = AT_ONCE) -> Iterator[slice]:
    """Slices that cover an axis, each with about ``most`` numbers if an item has ``width``."""
    step = max(most // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, length, step))
