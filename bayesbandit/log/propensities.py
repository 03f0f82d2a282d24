"""Could the arms have been played so often, if the logged propensities were right?

Count each of an arm's rounds as one over its propensity. Whatever the policy, that sum is expected
to be the number of rounds in which the arm had a chance. It falls short on many honest logs, as
when an arm came late or was seldom tried. But only chance can put it above the number of all
rounds, so the test looks for an excess: rows that one arm has lost show as too many of the others.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.log.record import Log

# A bound on the chance of a false alarm. The chance itself is under a tenth of that.
_FALSE_ALARM = 0.01
# Time, and a context with many values, are cut into so many parts.
_PARTS = 8


class Contradiction(NamedTuple):
    """What was seen, and the share of its rounds that each arm lacks beyond the rest."""

    seen: str
    missing: np.ndarray


def contradiction(log: Log, allowance: float = 0.0) -> Contradiction | None:
    """An arm with too many rounds, by over the share ``allowance``: overall, or in some part."""
    period, propensity = log["period"], log.column("propensity")
    is_known = propensity > 0
    source = np.flatnonzero(np.isin(period, period[is_known]) & (log["repeats"] > 0))
    if not len(source):
        return None
    source, step = in_steps(log, source)
    arm, count, n_arms = log["arm"][source], log["repeats"][source], len(log.problem.arms)
    # A propensity is taken at the most that it could be, which is 1 where a row lacks it.
    weight = 1 / np.fmin(propensity[source] + _rounding(propensity[is_known]), 1)
    slicings = list(_slicings(log, source, step))
    for where, part in slicings:
        cell, shape = part * n_arms + arm, (part.max() + 1, n_arms)
        rounds, sums, squares = (
            np.bincount(cell, own, np.prod(shape)).reshape(shape)
            for own in (count, count * weight, count * weight**2)
        )
        due = rounds.sum(axis=1, keepdims=True)
        n_tests = len(slicings) * int(np.count_nonzero(rounds))
        if (is_over := is_excessive(due, sums, squares, allowance, n_tests)).any():
            ratio = np.where(is_over, sums / due.clip(1), 0).max(axis=0)
            seen = (
                f"arm {log.problem.arms.labels[ratio.argmax()]!r} has {ratio.max():.2f} times the "
                f"rounds that its propensities would give it{where}"
            )
            return Contradiction(seen, _missing(rounds, sums, arm, count, step, part))
    return None


@np.errstate(all="ignore")
def is_excessive(
    n: np.ndarray, sums: np.ndarray, squares: np.ndarray, allowance: float, n_tests: int
) -> np.ndarray:
    """Whether ``n`` weights, none negative, are beyond chance for a mean of 1 + ``allowance``.

    The bound is on a martingale by its own squares, so one rare, huge weight proves nothing.
    """
    mean = 1 + allowance
    excess, spread = sums / mean - n, squares / mean**2 - 2 * sums / mean + n
    surprise = excess - spread * np.log1p(excess / spread)
    return (excess > 0) & (surprise > np.log(n_tests / _FALSE_ALARM))


def in_steps(log: Log, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These rows by period, and the step of time of each. Order within a step means nothing.

    A step is a period. But where one arm alone fills periods for longer than is likely, its rounds
    may have been grouped, with a call for each arm. Such periods join their neighbours.
    """
    source = source[log["period"][source].argsort(kind="stable")]
    period, arm = log["period"][source], log["arm"][source]
    is_first = np.diff(period, prepend=period[0] - 1) > 0
    starts = np.flatnonzero(is_first)
    least, most = np.minimum.reduceat(arm, starts), np.maximum.reduceat(arm, starts)
    run = np.cumsum(np.diff(np.where(least == most, least, -1), prepend=-1) != 0)
    chance = log["repeats"][source] * np.log(np.fmin(log.column("propensity")[source], 1))
    chance = np.bincount(run, np.add.reduceat(chance, starts) * (least == most))
    is_apart = chance[run] > np.log(_FALSE_ALARM)
    is_first[starts[1:]] = is_apart[1:] & is_apart[:-1]
    return source, is_first.cumsum() - 1


def _rounding(propensity: np.ndarray) -> float:
    """Half of the last digit. Splits such as 0.5 and 0.1 were chosen, and not rounded."""
    for digits in (1, 2, 3, 4):
        if np.allclose(propensity, propensity.round(digits), atol=0):
            return (digits > 1) * 0.5 / 10**digits
    return 0.0


def _slicings(log: Log, source: np.ndarray, step: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Divisions of the rows by what was known before their arms were chosen."""
    yield "", np.zeros_like(step)
    if step[-1]:
        rounds = np.bincount(step, log["repeats"][source])
        before = (rounds.cumsum() - rounds) / rounds.sum()
        yield ", in one stretch of time", (_PARTS * before).astype(np.intp)[step]
    contexts = log.problem.contexts
    for name in contexts.needed:
        for values in log["contexts"][source, contexts.layout.slices[name]].T:
            part, distinct = pd.factorize(values, use_na_sentinel=False)
            # A value that many rows share, such as a label, is a part of its own.
            if len(distinct) ** 2 > len(values):
                part = np.quantile(values, np.arange(1, _PARTS) / _PARTS).searchsorted(values)
            yield f", for some values of {name!r}", part


def _missing(
    rounds: np.ndarray,
    sums: np.ndarray,
    arm: np.ndarray,
    count: np.ndarray,
    step: np.ndarray,
    part: np.ndarray,
) -> np.ndarray:
    """``rounds`` and ``sums`` are shaped (part, arm), and the rest are by row."""
    # An arm is due nothing before its first step or after its last.
    due = np.ones_like(sums)
    for position, (first, last) in pd.Series(step).groupby(arm).agg(["min", "max"]).iterrows():
        due[:, position] = np.bincount(part, count * ((first <= step) & (step <= last)))
    kept = np.where(rounds > 0, sums / due.clip(1), np.nan)
    whole = np.nansum(rounds * np.fmax.reduce(kept, axis=1, keepdims=True) / kept, axis=0)
    shares = np.divide(rounds.sum(axis=0), whole, np.zeros_like(whole), where=whole > 0)
    return np.where(whole > 0, 1 - shares / shares.max(), 0)
