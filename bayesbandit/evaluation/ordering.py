"""Say which rounds of a log came before which.

Rows are in order of time if they came one by one, and often if they came as a table. But a table
may have been sorted or grouped, and "earlier" rows would then tell something of the later ones'
rewards. Rounds whose order is lost are dealt out at random instead.
"""

from typing import NamedTuple

import numpy as np

from bayesbandit.schema.rows import Rows

_PARTS = 16
# A run of one arm is no accident if the whole log had less than this chance of holding one.
_ACCIDENT = 1e-4


class Order(NamedTuple):
    """Rows in steps, each of which may depend on those before it.

    Attributes
    ----------
    row, rounds : ndarray
        The position of each row as it was given, and how many of its rounds stand here.
    starts : ndarray
        Where each step begins.
    """

    row: np.ndarray
    rounds: np.ndarray
    starts: np.ndarray


def in_order(rows: Rows, propensity: np.ndarray, period: np.ndarray) -> Order:
    """The finest order that can be one of time: of the rows, of the periods, or none."""
    every = np.arange(len(rows))
    surprise = -rows.weight * np.log(propensity)
    if not (_is_sorted(rows, period) or _has_long_run(rows.arm, surprise, every)):
        return Order(every, rows.weight, every)
    if _has_long_run(rows.arm, surprise, _starts(period)):
        period = np.zeros_like(period)
    shares = np.full(_PARTS, 1 / _PARTS)
    counts = np.ceil(rows.weight).astype(np.int64)
    rng, is_single = np.random.default_rng(0), counts == 1
    dealt = rng.multinomial(counts[~is_single], shares)
    which, part = dealt.nonzero()
    row = np.concatenate([every[is_single], every[~is_single][which]])
    count = np.concatenate([counts[is_single], dealt[which, part]])
    step = period[row] * _PARTS + np.append(rng.integers(_PARTS, size=is_single.sum()), part)
    order = step.argsort(kind="stable")
    return Order(row[order], (count * (rows.weight / counts)[row])[order], _starts(step[order]))


def _starts(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(labels, prepend=labels[0] - 1))


def _is_sorted(rows: Rows, period: np.ndarray) -> bool:
    """Whether the rows of each period are grouped, or sorted by an outcome or a context."""
    is_within = np.diff(period) == 0
    changes = (np.diff(column)[is_within] for column in (*rows.outcomes.T, *rows.contexts.T))
    return any((c > 0).any() != (c < 0).any() for c in changes) or rows.weight.max() > 1


def _has_long_run(arm: np.ndarray, surprise: np.ndarray, starts: np.ndarray) -> bool:
    """Whether steps in a row hold one arm alone for longer than its propensities would allow."""
    least, most = np.minimum.reduceat(arm, starts), np.maximum.reduceat(arm, starts)
    only = np.where(least == most, least, -1)
    runs = _starts(only)
    # Some arm begins each run, however unlikely.
    totals = np.add.reduceat(surprise, starts[runs])
    totals -= np.minimum(surprise[starts[runs]], np.log(len(arm)))
    return bool((totals[only[runs] >= 0] > np.log(len(arm) / _ACCIDENT)).any())
