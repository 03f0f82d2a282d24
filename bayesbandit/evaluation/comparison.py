"""Estimate several policies on one log, and withhold what the log cannot tell."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple
from warnings import warn

import numpy as np
import pandas as pd

from bayesbandit.bandit.live import Bandit
from bayesbandit.errors import DataError, number_in
from bayesbandit.evaluation.estimates import Weights, margins, predictions, self_normalised
from bayesbandit.evaluation.overlap import has_learnt_from
from bayesbandit.evaluation.rounds import (
    LoggedRounds,
    Reward,
    TargetPolicy,
    chances_under,
    read_rounds,
)
from bayesbandit.log.propensities import contradiction, is_excessive
from bayesbandit.log.record import Log
from bayesbandit.output import spinner
from bayesbandit.schema.labels import listing

_METHODS = ["dr", "snips", "ips"]
_LEAST_EFFECTIVE_SIZE = 10
# A value is given while the weights' mean may be within this of one.
_FAR = 0.05
_UNCOVERED = (
    "{!r}: the log does not cover this policy, since {}. Log more of them, as MinimumShare does."
)
_CONTRADICTED = (
    "The log contradicts its propensities: {}. Check that each is the probability of the row's own "
    "arm, in that row's context and at that time, and that no rows were dropped."
)


class _Estimate(NamedTuple):
    """A value and its interval, which is built around ``centre`` from each row's ``errors``."""

    value: float
    lb: float
    ub: float
    ess: float
    centre: float = np.nan
    errors: np.ndarray | None = None


def evaluate(
    bandit: Bandit,
    policies: Mapping[Hashable, TargetPolicy],
    *,
    baseline: Hashable | None = None,
    method: str = "dr",
    ci_prob: float = 0.95,
    reward: Reward | None = None,
) -> pd.DataFrame:
    """What each policy would have earned per round on a bandit's history.

    Parameters
    ----------
    bandit : Bandit
        Its history needs propensities.
    policies : dict
        From names to an arm's label, a dict of probabilities by arm, a ``Bandit`` (its present
        traffic split), or a function from a table of contexts to each row's arm or probabilities.
    baseline : optional
        The name of one of the policies, with which each is compared on the same rounds.
    method : {"dr", "snips", "ips"}
        Doubly robust, with the posterior given earlier rows as the outcome model; self-normalised
        inverse propensity scoring; or plain inverse propensity scoring.
    ci_prob : float
        How often the interval should hold the truth.
    reward : str or function, optional
        What each round earned: a column of the history, or a function of the history. It is needed
        where the arms' values are no multiple of the mean reward, as with several outcomes.

    Returns
    -------
    pandas.DataFrame
        By policy: ``value``, the interval from ``lb`` to ``ub``, and ``ess``, the effective number
        of rounds. Where the log does not cover a policy, its value is NaN and a warning says why.
        With a baseline, also ``difference``, ``difference_lb`` and ``difference_ub``.

    Raises
    ------
    DataError
        If the history has no propensities, or contradicts them.
    """
    if not isinstance(bandit, Bandit):
        raise TypeError(f"Expected a Bandit that has seen the log, not {type(bandit).__name__}.")
    if not isinstance(policies, Mapping):
        example = {f"always {bandit.arms[0]}": bandit.arms[0]}
        raise TypeError(f"policies must be a dict from names to policies, such as {example}.")
    if baseline is not None and baseline not in list(policies):
        raise ValueError(f"baseline must name one of the policies: {listing(list(policies))}.")
    if method not in _METHODS:
        raise ValueError(f"method must be one of {_METHODS}, not {method!r}.")
    ci_prob = number_in("ci_prob", ci_prob, "(0, 1)")
    view = bandit.view()
    limits = view.problem.value_bounds if reward is None else (-np.inf, np.inf)
    with spinner("Evaluating"):
        rounds = read_rounds(view.log, reward)
        if found := contradiction(view.log, _FAR):
            raise DataError(_CONTRADICTED.format(found.seen))
        targets = {name: _read(name, target, view.log) for name, target in policies.items()}
        # A few fits cannot follow parameters that move each period.
        has_model = method == "dr" and not view.problem.moves
        modelled = predictions(view, rounds, targets) if has_model else {}

    count, estimates = rounds.rows.weight, {}
    if n_left_out := round(np.delete(view.log["repeats"], rounds.earlier).sum() - count.sum()):
        warn(f"{n_left_out:,} of the rounds have no propensity, and are left out.", stacklevel=2)
    for name, target in targets.items():
        weights = Weights(target[rounds.source, rounds.rows.arm] / rounds.propensity, count)
        estimates[name] = _judged(
            name, rounds, weights, modelled.get(name, ()), method, ci_prob, limits
        )
        if np.ptp(target) and has_learnt_from(policies[name], view.log):
            warn(
                f"{name!r} has learnt from these very rows, which flatters it. Evaluate it on rows "
                "that it has not seen.",
                stacklevel=2,
            )
    index = pd.Index(list(policies), name="policy", tupleize_cols=False)
    table = pd.DataFrame(
        [own[:4] for own in estimates.values()], index, _Estimate._fields[:4], float
    )
    if baseline is not None:
        table[["difference", "difference_lb", "difference_ub"]] = [
            _difference(
                rounds,
                own,
                estimates[baseline],
                (targets[name] - targets[baseline])[rounds.source],
                ci_prob,
            )
            for name, own in estimates.items()
        ]
    return table


def _read(name: Hashable, target: TargetPolicy, log: Log) -> np.ndarray:
    try:
        return chances_under(target, log)
    except DataError as error:
        raise DataError(f"The policy {name!r}: {error}") from None


def _judged(
    name: Hashable,
    rounds: LoggedRounds,
    weights: Weights,
    model: Iterable[np.ndarray],
    method: str,
    ci_prob: float,
    limits: tuple[float, float],
) -> _Estimate:
    """As far as the log supports it, with a warning of why it goes no further."""
    rewards, size = rounds.earned, weights.effective_size
    if size < _LEAST_EFFECTIVE_SIZE:
        warn(_UNCOVERED.format(name, f"its choices count as only {size:.1f} rounds"), stacklevel=3)
        return _Estimate(np.nan, *limits, size)
    # A policy may single out contexts in a way that the test of the whole log did not.
    n, total, squares = (weights.count @ weights.importance**k for k in (0, 1, 2))
    if is_excessive(n, total, squares, _FAR, 1):
        seen = f"the weights of {name!r} average {total / n:.2f}, where they should average 1"
        raise DataError(_CONTRADICTED.format(seen))
    is_covered = weights.gap <= _FAR
    centre, errors = self_normalised(weights, rewards, *(model if is_covered else ()))
    ends = centre + margins(errors, {1: weights}, rewards, ci_prob)
    if not np.ptp(rewards):
        # So large a share of other rewards could have gone unseen.
        ends = centre + (1 - ((1 - ci_prob) / 2) ** (1 / size)) * (np.array(limits) - centre)
    lb, ub = ends.clip(*limits)
    if not is_covered:
        gap = f"about {weights.gap:.0%} of its choices had no real chance of being logged"
        warn(_UNCOVERED.format(name, gap), stacklevel=3)
        return _Estimate(np.nan, lb, ub, size)
    value = {"dr": np.clip(centre, *limits), "snips": centre, "ips": centre * total / n}[method]
    return _Estimate(value, min(lb, value), max(ub, value), size, centre, errors)


def _difference(
    rounds: LoggedRounds, own: _Estimate, other: _Estimate, more: np.ndarray, ci_prob: float
) -> list[float]:
    """``more`` is one policy's chances less the other's. What they choose alike adds no width."""
    value, count = own.value - other.value, rounds.rows.weight
    if not more.any():
        return [0.0, 0.0, 0.0]
    if own.errors is None or other.errors is None or not np.ptp(rounds.earned):
        return [value, own.lb - other.ub, own.ub - other.lb]
    signed = more[np.arange(len(more)), rounds.rows.arm] / rounds.propensity
    due = np.average(more.clip(0).sum(axis=1), weights=count)
    parts = {sign: Weights((sign * signed).clip(0), count, due) for sign in (1, -1)}
    ends = (
        own.centre
        - other.centre
        + margins(own.errors - other.errors, parts, rounds.earned, ci_prob)
    )
    return [value, min(ends[0], value), max(ends[1], value)]
