"""The table of arms and the verdict in one context, in the units that the reader thinks in."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from bayesbandit.analysis.diagnosis import Diagnosis
from bayesbandit.analysis.summary import CI_PROB, interval_columns, relative_lift, rows_in
from bayesbandit.analysis.verdict import Verdict, decide
from bayesbandit.analysis.wording import chance, told_apart
from bayesbandit.bandit.live import Bandit
from bayesbandit.schema.contexts import Context
from bayesbandit.studies.simulation import Played

LIFT_COLUMNS = ["lift", "lift_lb", "lift_ub", "difference", "prob_beats_control"]
_CLEAR_LEAD = 0.95
# A context of measurements matches a round or two, whose mean would only mislead.
_LEAST_OBSERVED = 10
# A loss under this share of the tolerance is mostly the noise of a few draws.
_NOTHING = 0.02
# The default tolerance is the less of these shares of the leader's value and of its interval. The
# second is about the expected loss of a clear lead, and guards values that lie far from zero.
_OF_VALUE, _OF_INTERVAL = 0.002, 0.01


@dataclass(frozen=True)
class Question:
    """What the reader asked. ``columns`` has the log's name for each context that has one."""

    metric: str = "the expected reward"
    minimize: bool = False
    control: Hashable | None = None
    tolerance: float | None = None
    by: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    bandit: Bandit
    question: Question
    context: Context | None
    diagnosis: Diagnosis
    played: Played | None = None

    @property
    def baseline(self) -> Hashable:
        """What lift is measured against: the control, or else the first arm."""
        return self.bandit.arms[0] if self.question.control is None else self.question.control

    @cached_property
    def table(self) -> pd.DataFrame:
        """With lift over the baseline. A cost that is minimised is shown as the cost it is."""
        view, table = self.bandit.view(), self.bandit.summary(self.context, control=self.baseline)
        if self.question.by:
            table["pulls"] = self.rounds_in(self.question.by)
        contexts = view.problem.contexts
        if not all(map(contexts.segments, contexts.needed)):
            table["observed"] = table["observed"].mask(self.rounds_in() < _LEAST_OBSERVED)
        if self.question.minimize:
            ends, signed = interval_columns(), ["observed", "mean", "difference"]
            table[signed + ends] = 0.0 - table[signed + ends[::-1]].to_numpy()
            control = view.problem.arms.position(self.baseline)
            table = table.assign(**relative_lift(-view.look.values(self._flat), control, CI_PROB))
        if self.played:
            return table.assign(true_value=self.played.true_values)
        return table.assign(next_share=self.bandit.traffic_split(self.context).values)

    @property
    def arms(self) -> pd.DataFrame:
        """With lift only if there is a control."""
        return self.table.drop(columns=LIFT_COLUMNS if self.question.control is None else [])

    def rounds_in(self, names: Sequence[str] | None = None) -> np.ndarray:
        """Each arm's rounds that agree with this context: by default, in all that values need."""
        view = self.bandit.view()
        rows = rows_in(view.problem, view.log.rows, self._flat, names)
        return np.bincount(rows.arm, rows.weight, len(view.problem.arms)).astype(np.int64)

    @cached_property
    def tolerance(self) -> float:
        if self.question.tolerance is not None:
            return self.question.tolerance
        two = self.table.nlargest(2, "prob_best")
        low, high = two[interval_columns()].to_numpy().T
        value = np.abs(low + high).max() / 2
        sizes = [_OF_VALUE * value, _OF_INTERVAL * (high - low).max()]
        # One digit shows that nothing hangs on the exact number.
        return float(f"{min((size for size in sizes if 0 < size < np.inf), default=1.0):.0e}")

    @cached_property
    def verdict(self) -> Verdict:
        return decide(self.bandit.view(), self.tolerance, self._flat, self.diagnosis)

    @property
    def headline(self) -> str:
        if self.verdict.stop:
            arm, probability = self.verdict.arm, self._chance_of(self.verdict.arm)
            if probability < _CLEAR_LEAD:
                return f"Stop: arm {arm} is good enough to settle on."
            return f"Stop: arm {arm} is the best, with probability {chance(probability)}."
        if not self.diagnosis.ok:
            return "No verdict: a check failed, so these numbers may mislead."
        if not self._is_only_early:
            return "No verdict: the data cannot decide yet."
        arm = self.table["expected_loss"].idxmin()
        return f"Keep going: arm {arm} leads, with probability {chance(self._chance_of(arm))}."

    @property
    def reason(self) -> str:
        """The verdict's own, except where that would repeat the headline."""
        if not (self.verdict.stop or self._is_only_early):
            return self.verdict.reason
        scale, unit = (100, " percentage points") if self.is_share else (1, "")
        least = self.table["expected_loss"].min()
        loss, limit = told_apart(scale * least, scale * self.tolerance, least_digits=2)
        cost = (
            f"an expected {loss}{unit}" if least > _NOTHING * self.tolerance else "next to nothing"
        )
        return (
            f"Settling on it now would lose {cost} in the metric, which is "
            f"{'within' if self.verdict.stop else 'more than'} the tolerance of {limit}{unit}."
        )

    @property
    def is_share(self) -> bool:
        """Whether values read best as percentages."""
        low, high = self.bandit.view().problem.value_bounds
        low, high = (-high, -low) if self.question.minimize else (low, high)
        return 0 <= low <= high <= 1

    @property
    def _is_only_early(self) -> bool:
        return self.diagnosis.ok and self.tolerance <= self.table["expected_loss"].min() < np.inf

    def _chance_of(self, arm: Hashable) -> float:
        return self.table["prob_best"].iloc[self.bandit.view().problem.arms.position(arm)]

    @cached_property
    def _flat(self) -> np.ndarray:
        return self.bandit.view().problem.contexts.for_value(self.context)
