"""Whether to stop, and on which arm."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from bayesbandit.analysis.diagnosis import check_model, diagnosed
from bayesbandit.analysis.prior_checks import PriorChecks
from bayesbandit.analysis.summary import Standing, interval_columns
from bayesbandit.analysis.wording import chance, is_share, told_apart
from bayesbandit.errors import number_in

_CLEAR_LEAD = 0.95
# A loss under this share of the tolerance is mostly the noise of a few draws.
_NOTHING = 0.02
# The default tolerance is the less of these shares of the leader's value and of its interval. The
# second is about the expected loss of a clear lead, and guards values that lie far from zero.
_OF_VALUE, _OF_INTERVAL = 0.002, 0.01
_FAILED = "No verdict: a check failed, so these numbers may mislead."
_UNDECIDED = "No verdict: the data cannot decide yet."


@dataclass(frozen=True)
class Verdict:
    """Whether to settle on an arm. It is true if so.

    Attributes
    ----------
    stop : bool
    arm : label or None
        The arm to settle on, and None unless ``stop``.
    headline, reason : str
        The answer and its grounds, in words.
    leader : label
        The arm with the least expected loss, whether or not it is time to settle on it.
    tolerance : float
        The one that was given, or else the default.
    """

    stop: bool
    arm: Hashable | None
    headline: str
    reason: str
    leader: Hashable
    tolerance: float

    def __bool__(self) -> bool:
        return self.stop

    def __str__(self) -> str:
        return f"{self.headline} {self.reason}"


def decide(
    standing: Standing, tolerance: float | None, problems: Sequence[str] | None = None
) -> Verdict:
    """``problems`` are those of the diagnosis, if that is at hand."""
    view = standing.view
    if tolerance is None:
        tolerance = _default_tolerance(standing.table)
    tolerance = number_in("tolerance", tolerance, "(0, inf)")
    leader = view.problem.arms.labels[standing.leader]
    no_stop = partial(Verdict, False, None, leader=leader, tolerance=tolerance)
    if not len(standing.rows):
        return no_stop(_UNDECIDED, "There are no rounds, so any lead is by the prior alone.")
    if found := check_model(standing)[0] if problems is None else problems:
        return no_stop(_FAILED, " ".join(found))

    loss, probability = standing.table[["expected_loss", "prob_best"]].iloc[standing.leader]
    if not np.isfinite(loss):
        return no_stop(
            _UNDECIDED,
            "The values' tails are so heavy that no expected loss is finite. Gather more rounds, "
            "or use priors with lighter tails.",
        )
    reason = f"Settling on arm {leader} now {_stakes(loss, tolerance, is_share(view.problem))}."
    if loss >= tolerance:
        return no_stop(
            f"Keep going: arm {leader} leads, with probability {chance(probability)}.", reason
        )
    if objection := PriorChecks(standing).why_not_settle_on(standing.leader):
        return no_stop(_UNDECIDED, objection)
    # A sampler's checks take a second fit, so they wait until they could overturn a verdict.
    if problems is None and not view.look.is_independent:
        return decide(standing, tolerance, diagnosed(view, standing.context).problems)
    claim = f"the best, with probability {chance(probability)}"
    if probability < _CLEAR_LEAD:
        claim = "good enough to settle on"
    return Verdict(True, leader, f"Stop: arm {leader} is {claim}.", reason, leader, tolerance)


def _default_tolerance(table: pd.DataFrame) -> float:
    low, high = table.nlargest(2, "prob_best")[interval_columns()].to_numpy().T
    sizes = [_OF_VALUE * np.abs(low + high).max() / 2, _OF_INTERVAL * (high - low).max()]
    # One digit shows that nothing hangs on the exact number.
    return float(f"{min((size for size in sizes if 0 < size < np.inf), default=1.0):.0e}")


def _stakes(loss: float, tolerance: float, in_points: bool) -> str:
    scale, unit = (100, " percentage points") if in_points else (1, "")
    lost, limit = told_apart(scale * loss, scale * tolerance, least_digits=2)
    cost = f"an expected {lost}{unit} a round" if loss > _NOTHING * tolerance else "next to nothing"
    relation = "within" if loss < tolerance else "more than"
    return f"would lose {cost}, which is {relation} the tolerance of {limit}{unit}"
