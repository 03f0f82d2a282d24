"""The kinds of refusal, and checks on plain numbers. A refusal leaves the bandit as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from numbers import Real
from typing import Any

import numpy as np


class ModelError(ValueError):
    """A model breaks the contract, or does not suit what was asked of it."""


class DataError(ValueError):
    """An arm, reward, context, table or file cannot be used.

    Parameters
    ----------
    problem : str
        The cause and its remedy.
    row : int, optional
        Where the cause lies in one row of a table, its position, counted from 0.
    """

    def __init__(self, problem: str, row: int | None = None) -> None:
        super().__init__(problem if row is None else f"Row {row}: {problem}")
        self.problem = problem
        self.row = row


class InferenceError(ValueError):
    """The sampler cannot represent the posterior, even at its greatest effort."""


class UndeclaredContextError(ModelError):
    """The reward depends on a ``pm.Data``, and nobody has said whether that is a context."""


@contextmanager
def declaring_contexts(remedy: str) -> Iterator[None]:
    """For a caller that has no argument ``context``, which is the remedy that the error names."""
    try:
        yield
    except UndeclaredContextError as error:
        raise ModelError(f"{str(error).partition('. Say')[0]}. {remedy}") from None


def refuse_rows(is_bad: Any, problem: str) -> None:
    """If any row is bad, raise a ``DataError`` about the first."""
    if np.any(is_bad):
        raise DataError(problem, int(np.argmax(is_bad)))


def whole_number(name: str, value: Any, least: int = 1, most: float = inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    number: Any = value
    if not least <= number < inf or number > most or number % 1:
        limits = f"of at least {least}" if most == inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(number)


def number_in(name: str, value: Any, interval: str) -> float:
    """``interval`` is written as in mathematics, such as "(0, 1]"."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number in {interval}, not {value!r}.")
    number = float(value)
    low, high = map(float, interval[1:-1].split(","))
    is_excluded_end = (number, interval[0]) == (low, "(") or (number, interval[-1]) == (high, ")")
    if not low <= number <= high or is_excluded_end:
        raise ValueError(f"{name} must lie in {interval}, not {value!r}.")
    return number
