"""Has a policy learnt from the rows that judge it?

Rows of clicks are all much alike, so only an agreement that chance would not give is a proof.
"""

import numpy as np
import pandas as pd
from scipy import stats

from bayesbandit.bandit.live import Bandit
from bayesbandit.evaluation.rounds import context_table
from bayesbandit.log.record import Log

# Fewer rounds than this may agree by accident, and so may anything likelier than this.
_LEAST_ROUNDS, _ACCIDENT = 50, 1e-4


def has_learnt_from(target: object, log: Log) -> bool:
    """Whether it is a bandit whose history has some of the log's rows with a propensity."""
    if not (isinstance(target, Bandit) and len(own := target.view().log)):
        return False
    frame = log.to_frame().query("propensity > 0").drop(columns=["period", "propensity"])
    frames = [each.dropna(axis=1, how="all") for each in (frame, own.to_frame())]
    both, n = pd.concat(frames, join="inner"), len(frame)
    rows = _keys(both)
    # One is a stretch of the other.
    short, long = sorted([rows[:n], rows[n:]], key=len)
    if len(short) >= _LEAST_ROUNDS and long.tobytes().count(short.tobytes()) == 1:
        return True
    # Between unrelated logs, two rows that are alike are as often in one log as chance has it.
    first, second = _pairs(rows)
    n_split, chance = np.sum((first < n) & (second >= n)), 2 * n / len(rows) * (1 - n / len(rows))
    if stats.binom.sf(n_split - 1, len(first), chance) < _ACCIDENT:
        # The same people in another campaign agree in ids, times or contexts, but not in all else.
        known = both.drop(columns=both.columns.difference(["id", "time", *context_table(log)]))
        first, second = _pairs(_keys(known))
        return bool((rows[first] == rows[second])[(first < n) & (second >= n)].all())
    return _share_totals(log, own)


def _keys(frame: pd.DataFrame) -> np.ndarray:
    """A hash of each row. The extra column serves a frame that has none."""
    return pd.util.hash_pandas_object(frame.assign(_=0), index=False).to_numpy()


def _pairs(keys: np.ndarray) -> np.ndarray:
    """The first and the second place of each key that occurs just twice."""
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    last = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
    return np.array([first, last])[:, counts == 2]


def _share_totals(log: Log, other: Log) -> bool:
    """Whether one has, arm by arm, the rounds and outcomes of the other's start or end."""
    judged = log["repeats"] * (log["propensity"] > 0)
    size, totals = min(judged.sum(), other["repeats"].sum()), []
    for each, count in [(log, judged), (other, other["repeats"])]:
        arm = log.problem.arms.index.get_indexer(each.problem.arms.index)[each["arm"]] + 1
        ends = count.cumsum() <= size, count[::-1].cumsum()[::-1] <= size
        sums = count, count * np.nansum(each["outcomes"], axis=1)
        n_arms = len(log.problem.arms) + 1
        totals.append([[np.bincount(arm, end * x, n_arms) for x in sums] for end in ends])
    is_same = np.isclose(totals[0], totals[1]).all(axis=(1, 2)).any()
    return bool(is_same and size >= min(_LEAST_ROUNDS, judged.sum()))
