"""Estimate several policies on one log, and withhold what the log cannot tell."""

import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from bayesbandit.bandit.live import Bandit
from bayesbandit.errors import DataError, number_in
from bayesbandit.evaluation.estimates import (
    Weights,
    predictions,
    self_normalised,
    stabilising_factors,
)
from bayesbandit.evaluation.rounds import (
    ROUNDING,
    Chances,
    LoggedRounds,
    Reward,
    TargetPolicy,
    chances_under,
    has_learnt_from,
    read_rounds,
)
from bayesbandit.log.record import Log
from bayesbandit.output import spinner

_METHODS = ["dr", "snips", "ips"]
_LEAST_EFFECTIVE_SIZE = 10
# The weights' mean is off if it is so many standard errors from one, and far off beyond this share.
_BEYOND_CHANCE, _FAR = 4.0, 0.05
# The stabilised rounds cover a policy better than the whole log if by so many standard errors.
_BETTER = 3.0
_UNCOVERED = "the log does not cover this policy, since {}. Log more of them, as MinimumShare does."


def evaluate(
    bandit: Bandit,
    policies: Mapping[Hashable, TargetPolicy],
    *,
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
    """
    if not isinstance(bandit, Bandit):
        raise TypeError(f"Expected a Bandit that has seen the log, not {type(bandit).__name__}.")
    if not isinstance(policies, Mapping):
        example = {f"always {bandit.arms[0]}": bandit.arms[0]}
        raise TypeError(f"policies must be a dict from names to policies, such as {example}.")
    if method not in _METHODS:
        raise ValueError(f"method must be one of {_METHODS}, not {method!r}.")
    ci_prob = number_in("ci_prob", ci_prob, "(0, 1)")
    view = bandit.view()
    limits = view.problem.value_bounds if reward is None else (-np.inf, np.inf)
    with spinner("Evaluating"):
        rounds = read_rounds(view.log, reward)
        targets = [_read(name, target, view.log) for name, target in policies.items()]
        modelled = predictions(view, rounds, targets) if method == "dr" else [()] * len(targets)

    results, notes = [], []
    if n_left_out := round(view.log["repeats"][rounds.first :].sum() - rounds.rows.weight.sum()):
        notes.append(f"{n_left_out:,} of the rounds have no propensity, and are left out.")
    for (name, policy), target, model in zip(policies.items(), targets, modelled, strict=True):
        chance = target.table[target.which[rounds.source], rounds.rows.arm]
        plain = weights = Weights(chance / rounds.propensity, rounds.rows.weight)
        # A discount says that rewards drift, so early rounds cannot stand in for late ones.
        if method == "dr" and view.agent.discount == 1:
            factors = stabilising_factors(plain.importance, plain.count, rounds.starts)
            weights = Weights(plain.importance, plain.count, factors)
        value, lb, ub, note = _judged(rounds, plain, weights, tuple(model), ci_prob, limits)
        if method == "ips" and not np.isnan(value):
            value = np.average(plain.importance * rounds.earned, weights=plain.count)
        lb, ub = np.clip([lb, ub], *limits)
        if method == "dr":
            value = np.clip(value, *limits)
        results.append([value, np.fmin(lb, value), np.fmax(ub, value), plain.effective_size])
        notes += [f"{name!r}: {note}"] if note else []
        if has_learnt_from(policy, view.log, rounds.first) and np.ptp(target.table) > 0:
            notes.append(
                f"{name!r} has learnt from these very rows, which flatters it. Evaluate it on rows "
                "that it has not seen."
            )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    index = pd.Index(list(policies), name="policy", tupleize_cols=False)
    return pd.DataFrame(results, index, ["value", "lb", "ub", "ess"], dtype=float)


def _read(name: Hashable, target: TargetPolicy, log: Log) -> Chances:
    try:
        return chances_under(target, log)
    except DataError as error:
        raise DataError(f"The policy {name!r}: {error}") from None


def _judged(
    rounds: LoggedRounds,
    plain: Weights,
    weights: Weights,
    model: tuple[np.ndarray, ...],
    ci_prob: float,
    limits: tuple[float, float],
) -> tuple[float, float, float, str]:
    """The value and its interval as far as the log supports them, and what the user should know."""
    unknown, rewards = (np.nan, -np.inf, np.inf), rounds.earned
    if (size := weights.effective_size) < _LEAST_EFFECTIVE_SIZE:
        return *unknown, _UNCOVERED.format(f"its choices count as only {size:.1f} rounds")
    missing, error = plain.shortfall
    if -missing > max(_BEYOND_CHANCE * error, _FAR):
        return *unknown, (
            f"the weights average {1 - missing:.2f} where they should average 1. Check that each "
            "propensity is the probability of the row's own arm, and that no rows were dropped."
        )
    value, lb, ub = self_normalised(weights, rewards, ci_prob, *model)
    if not np.ptp(rewards):
        # So large a share of other rewards could have gone unseen.
        unseen = 1 - ((1 - ci_prob) / 2) ** (1 / size)
        lb, ub = value + unseen * (np.array(limits) - value)
    if missing <= max(_BEYOND_CHANCE * error, ROUNDING):
        return value, lb, ub, ""

    gap = f"about {missing:.0%} of its choices had no real chance of being logged"
    left, left_error = weights.shortfall
    if missing > _FAR and left + _BETTER * left_error < missing:
        basis = "the part of the log that covers it, and assumes that rewards did not drift"
        return value, lb, ub, f"{gap}. The estimate rests on {basis}."
    # The choices that were not seen might have earned anything that any round did.
    if missing > _FAR:
        seen = Weights(plain.importance / (1 - missing), plain.count)
        _, lb, ub = self_normalised(seen, rewards, ci_prob)
    lb, ub = lb - missing * max(lb - rewards.min(), 0), ub + missing * max(rewards.max() - ub, 0)
    return (value, lb, ub, "") if missing <= _FAR else (np.nan, lb, ub, _UNCOVERED.format(gap))
