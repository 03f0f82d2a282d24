"""Whether to stop, and on which arm."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesbandit.agent.view import View
from bayesbandit.analysis.diagnosis import Diagnosis, check_model, diagnosed
from bayesbandit.analysis.prior_checks import PriorChecks
from bayesbandit.analysis.summary import Standing, summarize_arms
from bayesbandit.analysis.wording import chance, told_apart
from bayesbandit.arguments import number_in


@dataclass(frozen=True)
class Verdict:
    """Whether to settle on an arm. It is true if so.

    Attributes
    ----------
    stop : bool
    arm : label or None
        The arm to settle on, and None unless ``stop``.
    reason : str
        Why, in words.
    """

    stop: bool
    arm: Hashable | None
    reason: str

    def __bool__(self) -> bool:
        return self.stop

    def __str__(self) -> str:
        return f"{f'Settle on arm {self.arm!r}' if self.stop else 'No verdict yet'}. {self.reason}"


def decide(
    view: View, tolerance: float, context: np.ndarray, diagnosis: Diagnosis | None = None
) -> Verdict:
    """``diagnosis`` is this view's in this context, if that is at hand."""
    tolerance = number_in("tolerance", tolerance, "(0, inf)")
    standing = Standing(view, context)
    if not len(standing.rows):
        return Verdict(False, None, "There are no rounds, so any lead is by the prior alone.")
    problems = check_model(standing)[0] if diagnosis is None else diagnosis.problems
    if problems:
        return Verdict(False, None, " ".join(problems))

    arms = summarize_arms(view, context)
    losses = arms["expected_loss"].to_numpy()
    if not np.isfinite(losses).any():
        reason = "The values' tails are so heavy that no expected loss is finite. Gather more "
        return Verdict(False, None, reason + "rounds, or use priors with lighter tails.")
    best = int(np.nanargmin(losses))
    label, facts = view.problem.arms.labels[best], _facts(arms.iloc[best], tolerance)
    if losses[best] >= tolerance:
        return Verdict(False, None, f"Arm {label!r} leads. {facts}")
    if objection := PriorChecks(standing).why_not_settle_on(best):
        return Verdict(False, None, objection)
    # A sampler's checks take a second fit, so they wait until they could overturn a verdict.
    if diagnosis is None and not view.agent.engine.is_exact:
        return decide(view, tolerance, context, diagnosed(view, context))
    return Verdict(True, label, facts)


def _facts(arm: pd.Series, tolerance: float) -> str:
    loss, limit = told_apart(arm["expected_loss"], tolerance, least_digits=2)
    cost = f"an expected {loss} a round" if arm["expected_loss"] else "next to nothing"
    relation = "under" if arm["expected_loss"] < tolerance else "over"
    return (
        f"It is the best with probability {chance(arm['prob_best'])}, and settling on it would "
        f"lose {cost}, which is {relation} the tolerance of {limit}."
    )
