"""The rounds of a log that a policy can be evaluated on."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.evaluation.earnings import Reward, as_stated, earned
from bayesbandit.evaluation.ordering import in_order
from bayesbandit.log.record import Log
from bayesbandit.problem.rows import Rows


@dataclass(frozen=True)
class Rounds:
    """In order of time, as far as that is known.

    Attributes
    ----------
    source : ndarray
        The row of the log that each of ``rows`` came from.
    starts : ndarray
        Where each step begins. A step may depend on those before it, but they do not depend on it.
    """

    rows: Rows
    source: np.ndarray
    propensity: np.ndarray
    earned: np.ndarray
    starts: np.ndarray


def read_rounds(log: Log, reward: Reward | None) -> Rounds:
    propensity = log["propensity"] if "propensity" in log else np.full(len(log), np.nan)
    source = np.flatnonzero((propensity > 0) & (log["repeats"] > 0))
    if not len(source):
        raise DataError(
            "The history has no propensities: the probabilities with which its arms were chosen. "
            "assign gives them. Pass them to update or update_from as propensity=, which is "
            "1 / the number of arms for an even split."
        )
    if log.is_total[source].any():
        raise DataError(
            "The history has totals, which do not show how single rewards are spread. Give "
            "update_from a row for each round, or for each distinct reward with repeats=."
        )
    rows = log.rows[source]
    amounts = earned(log.problem, rows) if reward is None else as_stated(reward, log)[source]
    row, count, starts = in_order(rows, propensity[source], log["period"][source])
    source = source[row]
    return Rounds(rows[row].with_weight(count), source, propensity[source], amounts[row], starts)
