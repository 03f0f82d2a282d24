"""Totals from a warehouse: one row for many rounds of one arm in one context.

A log holds such a row as its mean, repeated once for each round, beside the ``trials``, ``sum`` and
``sd`` that were given. A posterior gets stand-ins: two weighted rows with the same count, sum and
spread. Where those are sufficient, no engine could tell them from the rounds themselves.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError, refuse_rows
from bayesbandit.model.distributions.traits import Needs, needs_of
from bayesbandit.model.problem import Problem
from bayesbandit.model.reading.outcome import OutcomeSupport
from bayesbandit.numerics import ROUNDING
from bayesbandit.schema.cells import EMPTY_NUMBER
from bayesbandit.schema.fields import RESERVED, TOTALS
from bayesbandit.schema.rows import Columns, Rows, columns_of, rows_of, taken

MOST_ROUNDS = 10**15
"""In one row. Floats count exactly this far."""


def checked(problem: Problem, given: Columns, names: Sequence[Hashable] = ()) -> Columns:
    """Columns as a history has them, as a log holds them. Every table and file comes this way.

    ``names`` are those of the outcomes' columns, and last of the trials', for messages.
    """
    rows = rows_of(given)
    problem.contexts.check(rows.contexts)
    if "trials" in given:
        names = names or [*problem.outcomes.names, "trials"]
        others = {name: values for name, values in given.items() if name != "mean"}
        return others | _from_totals(problem, given, names)
    try:
        problem.outcomes.check(rows)
    except DataError as error:
        if is_binary(problem) and rows.reward[error.row] > 1:
            hint = "For totals, name the column of trials."
            raise DataError(f"{error.problem} {hint}", error.row) from None
        raise
    return given


def is_binary(problem: Problem) -> bool:
    return problem.outcomes.is_scalar and problem.support.family == "Bernoulli"


def successes_and_failures(totals: Columns) -> Columns:
    """Bernoulli totals tell their rounds exactly. As two rows of repeats, they suit any model."""
    successes = np.round(totals["repeats"] * totals["outcomes"][:, 0])
    kept = {name: values for name, values in totals.items() if name not in ("trials", "sum", "sd")}
    return taken(kept, np.arange(len(successes)).repeat(2)) | {
        "outcomes": np.tile([1.0, 0.0], len(successes))[:, None],
        "repeats": np.column_stack([successes, totals["repeats"] - successes]).ravel(),
    }


@np.errstate(all="ignore")
def _from_totals(problem: Problem, given: Columns, names: Sequence[Hashable]) -> Columns:
    """The outcomes are sums, or NaN where there is a ``mean`` instead."""
    rows, trials = rows_of(given), given["trials"]
    blank, is_total, sums = np.full(len(rows), np.nan), trials != 1, rows.outcomes
    mean, sd = given.get("mean", blank), given.get("sd", blank)
    means = np.where(np.isnan(sums), mean[:, None], sums / trials[:, None])
    _check_sufficient(problem, means, trials, sd)

    def refuse(is_bad: np.ndarray, reason: str) -> None:
        if is_bad.any():
            row = int(is_bad.argmax())
            told = _told(names, sums[row], mean[row], sd[row], trials[row])
            raise DataError(f"{told} {reason}", row)

    is_discrete = [support.is_discrete for support in problem.outcomes.supports.values()]
    refuse((sums % 1 > 0) @ is_discrete, "is impossible. Each round gives a whole number.")
    refuse((trials == 0) & (np.abs(sums) > 0).any(axis=1), "is impossible.")
    refuse_rows((trials > 0) & np.isnan(means).all(axis=1), f"{names[0]!r} {EMPTY_NUMBER}")
    refuse((sd < 0) | np.isinf(sd) | ((sd > 0) & (trials < 2)), "is impossible.")
    refuse(rows.weight * trials > MOST_ROUNDS, f"is repeated to over {MOST_ROUNDS:.0e} rounds.")
    columns = columns_of(Rows(rows.arm, means, rows.contexts, rows.weight * trials))
    columns["outcomes"][trials == 0] = 0.0
    for name, values in {"trials": trials, "sum": sums, "sd": sd}.items():
        columns[name] = np.where(is_total, values.T, np.nan).T
    standing, sources = stand_ins(problem, columns, trials)
    try:
        problem.outcomes.check(standing)
    except DataError as error:
        is_cause = np.arange(len(rows)) == sources[error.row]
        refuse(
            is_cause & is_total, f"is impossible: a round would be out of range. {error.problem}"
        )
        raise DataError(error.problem, int(sources[error.row])) from None
    return columns


@np.errstate(all="ignore")
def pooled(
    problem: Problem, columns: Columns, cell: np.ndarray
) -> tuple[Columns, np.ndarray, np.ndarray]:
    """Each cell's rows as one total in a history's columns. Negative repeats are subtracted.

    Also returns where that could be a total of some rounds, and where it comes to nothing.
    """
    rounds, supports = columns["repeats"], problem.outcomes.supports.values()

    def summed(values: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(cell, own) for own in rounds * values.T])

    last = taken(columns, pd.Series(cell).groupby(cell).tail(1).sort_values().index.to_numpy())
    # Deviations are taken from near the mean, so that their squares keep their digits.
    gaps, centre = columns["outcomes"] - last["outcomes"][cell], last["outcomes"]
    variance = np.where(columns["trials"] > 1, columns["sd"] ** 2 * (1 - 1 / columns["trials"]), 0)
    trials, excess = np.bincount(cell, rounds)[:, None], summed(gaps)
    squares = summed(gaps**2 + variance[:, None]) - np.nan_to_num(excess**2 / trials, posinf=0)
    sums, has_sd = excess + trials * centre, ~np.isnan(last["sd"])
    is_whole = [support.is_discrete for support in supports]
    whole = np.where(is_whole, sums.round(), sums)
    slack = ROUNDING * np.bincount(cell, abs(rounds))[:, None] * (abs(centre) + centre**2)
    lower, upper = (
        np.array([own.closed(own.lower, own.upper) for own in supports])
        .T[last["arm"]]
        .swapaxes(0, 1)
    )
    is_in_range = (
        (lower <= whole / trials) & (whole / trials <= upper) & (abs(whole - sums) <= slack)
    )
    is_total = (is_in_range & (trials > 1) & (~has_sd[:, None] | (squares >= 0))).all(axis=1)
    is_nothing = (trials == 0) & (abs(sums) <= slack) & (~has_sd[:, None] | (abs(squares) <= slack))
    total = columns_of(Rows(last["arm"], whole, last["contexts"], np.ones(len(whole))))
    sd = np.where(has_sd, np.sqrt(squares / (trials - 1))[:, 0], np.nan)
    total |= {name: last[name] for name in last.keys() & {"time"}}
    return total | {"trials": trials[:, 0], "sd": sd}, is_total, is_nothing.all(axis=1)


def as_given(columns: Columns) -> Columns:
    """The inverse of ``checked``."""
    given = {name: own for name, own in columns.items() if name not in ("trials", "sum", "sd")}
    if "trials" not in columns or not (is_total := ~np.isnan(columns["trials"])).any():
        return given
    trials = np.where(is_total, columns["trials"], 1)
    sums = np.where(is_total[:, None], columns["sum"], columns["outcomes"])
    has_mean = (trials > 0) & np.isnan(sums).all(axis=1)
    spread = {"mean": np.where(has_mean, columns["outcomes"][:, 0], np.nan), "sd": columns["sd"]}
    given |= {"outcomes": sums, "repeats": columns["repeats"] / trials.clip(1), "trials": trials}
    return given | {name: own for name, own in spread.items() if not np.isnan(own).all()}


@np.errstate(all="ignore")
def stand_ins(problem: Problem, columns: Columns, weight: np.ndarray) -> tuple[Rows, np.ndarray]:
    """Rows for a posterior, of which totals share out their ``weight``, and the source of each."""
    rows = rows_of(columns).with_weight(weight)
    if "trials" not in columns:
        return rows if weight.all() else rows[weight != 0], np.flatnonzero(weight)
    is_total = ~np.isnan(columns["trials"])
    parts, sources = [rows[~is_total]], [np.flatnonzero(~is_total)]
    for position, support in enumerate(problem.outcomes.supports.values()):
        where = np.flatnonzero(is_total & ~np.isnan(rows.outcomes[:, position]))
        totals = taken(columns, where)
        low, high, share = _two_points(support, totals, position)
        for value, own in [(low, 1 - share), (high, share)]:
            part = rows[where]
            part.outcomes[:], part.outcomes[:, position] = np.nan, value
            parts.append(part.with_weight(part.weight * own))
            sources.append(where)
    standing = Rows.concatenate(parts)
    counts = standing.weight != 0
    return standing[counts], np.concatenate(sources)[counts]


def _two_points(
    support: OutcomeSupport, totals: Columns, position: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two possible values, and the share of the higher that gives the totals' mean and spread."""
    mean, trials = totals["outcomes"][:, position], totals["trials"]
    if support.is_discrete:
        low, given = np.floor(mean), totals["sum"][:, position]
        share = np.where(np.isnan(given), mean - low, (given - low * trials) / trials)
        return low, low + 1, np.nan_to_num(share, posinf=0, neginf=0).clip(0, 1)
    # The gaps below and above the mean have the variance as their product.
    variance = np.nan_to_num(totals["sd"] ** 2 * (trials - 1) / trials)
    room_below, room_above = (
        mean - support.lower[totals["arm"]],
        support.upper[totals["arm"]] - mean,
    )
    even, least = np.sqrt(variance), variance / room_above
    uneven = np.minimum((least + room_below) / 2, 2 * (even + least))
    below = np.where((least < even) & (even < room_below), even, uneven)
    below, above = np.where(variance > 0, [below, variance / below], 0)
    return mean - below, mean + above, np.where(variance > 0, below / (below + above), 0)


def _check_sufficient(
    problem: Problem, means: np.ndarray, trials: np.ndarray, sd: np.ndarray
) -> None:
    problem.schema.check_names([*RESERVED, *TOTALS], DataError)
    for outcome in problem.graph.outcomes:
        if outcome.shape or outcome.needs:
            what = "is a vector" if outcome.shape else f"depends on {outcome.needs[0].name!r}"
            raise DataError(
                f"Totals are taken only for outcomes that are single, unrelated numbers, and "
                f"{outcome.name!r} {what}. Give one row per round, or count equal rows in repeats=."
            )
    for position, outcome in enumerate(problem.graph.outcomes):
        needs, support = needs_of(problem.graph, outcome), outcome.support
        is_summed = ~np.isnan(means[:, position]) & (trials > 1)
        lacks_spread = is_summed & np.isnan(sd)
        if needs == Needs.EVERY_ROUND and is_summed.any():
            example = (
                "gamma_poisson, which takes a count and a sum"
                if support.is_discrete and lacks_spread.any()
                else "normal_inverse_gamma, which takes a count, a mean and an sd"
            )
            raise DataError(
                f"Totals are not sufficient for the {support.family} likelihood of "
                f"{outcome.name!r} in this model: its posterior depends on more than they tell. "
                "Give one row per round. If that cannot be had, use a model such as "
                f"bayesbandit.models.{example}."
            )
        if needs == Needs.SUM_AND_SPREAD and lacks_spread.any():
            raise DataError(
                f"A count and a sum are not sufficient for the {support.family} likelihood of "
                f"{outcome.name!r}, whose spread is unknown. Give mean= and sd= with trials=. "
                "If you know the sd of a round, give it to the model as a fixed noise instead.",
                None if np.isnan(sd).all() else int(lacks_spread.argmax()),
            )


def _told(
    names: Sequence[Hashable], sums: np.ndarray, mean: float, sd: float, trials: float
) -> str:
    pairs = zip(sums, names, strict=False)
    level = " and ".join(f"{value:.15g} {name!r}" for value, name in pairs if not np.isnan(value))
    spread = "" if np.isnan(sd) else f" with an sd of {sd:g}"
    return f"{level or f'A mean of {mean:g}'}{spread} out of {trials:.15g} {names[-1]!r}"
