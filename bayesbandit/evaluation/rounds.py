"""The rounds of a log that a policy can be evaluated on."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.evaluation.earnings import Reward, as_stated, earned
from bayesbandit.evaluation.ordering import in_order
from bayesbandit.log.record import Log
from bayesbandit.log.totals import stand_ins
from bayesbandit.schema.rows import Rows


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

    @property
    def first(self) -> int:
        """The rows of the log before this one have no propensity, and serve only to learn from."""
        return int(self.source.min())


def read_rounds(log: Log, reward: Reward | None) -> Rounds:
    propensity = log["propensity"] if "propensity" in log else np.full(len(log), np.nan)
    source = np.flatnonzero((propensity > 0) & (log["repeats"] > 0))
    if not len(source):
        raise DataError(
            "The history has no propensities: the probabilities with which its arms were chosen. "
            "assign gives them. Pass them to update or update_from as propensity=, which is "
            "1 / the number of arms for an even split."
        )
    rows = log.rows[source]
    if log.is_total[source].any():
        rows, origin = _spread_out(log, source, reward)
        source = source[origin]
    amounts = earned(log.problem, rows) if reward is None else as_stated(reward, log)[source]
    row, count, starts = in_order(rows, propensity[source], log["period"][source])
    source = source[row]
    return Rounds(rows[row].with_weight(count), source, propensity[source], amounts[row], starts)


def _spread_out(log: Log, source: np.ndarray, reward: Reward | None) -> tuple[Rows, np.ndarray]:
    """Rows with the same means and spreads as the totals, and which of ``source`` each is from."""
    columns, problem = log.take(source), log.problem
    has_spread = ~np.isnan(columns.get("sd", np.nan)) | ~log.is_total[source]
    is_known = problem.support.family == "Bernoulli" or (
        has_spread.all() and not problem.support.is_discrete
    )
    if reward is not None or not (is_known and problem.outcomes.is_scalar):
        raise DataError(
            "The history has totals that do not show how single rounds' rewards are spread. Give "
            "update_from a row for each round, or for each distinct reward with repeats=."
        )
    rows, origin = stand_ins(problem, columns, columns["repeats"])
    order = origin.argsort(kind="stable")
    return rows[order], origin[order]
