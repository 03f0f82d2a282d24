"""Build the bandit that ``advise`` reports on, from a saved state and some logs."""

import json
from argparse import Namespace
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayesbandit.analysis.wording import arms_named, counted
from bayesbandit.bandit.live import Bandit, load
from bayesbandit.cli.formula import formula_columns, formula_model, is_formula
from bayesbandit.cli.loading import declaring_contexts, load_model, load_policy, settings
from bayesbandit.cli.options import context_columns, named_columns
from bayesbandit.errors import DataError
from bayesbandit.log import saved
from bayesbandit.log.cells import arms_in, numbers, tidy
from bayesbandit.log.labelled import stored_contexts, stored_outcomes
from bayesbandit.log.reading import Sheet, read_table
from bayesbandit.log.record import Log
from bayesbandit.log.sums import refuse_sums
from bayesbandit.model.negation import negated
from bayesbandit.model.problem import read_model
from bayesbandit.policies import MinimumShare, Policy
from bayesbandit.schema.arms import listing

type Columns = dict[str, list[str]]

# Two logs whose outcomes change in the same rows this often are one log.
_NO_COINCIDENCE = 20


@dataclass(frozen=True)
class Experiment:
    """``news`` has a line for each change that the reader might not expect."""

    bandit: Bandit
    model: pm.Model
    outcomes: Columns
    contexts: Columns
    news: list[str] = field(default_factory=list)


def assemble(arguments: Namespace, seed: int | None) -> Experiment:
    past = _past(arguments.state)
    if past is None and not arguments.logs:
        missing = f", since there is no file {arguments.state} yet" if arguments.state else ""
        raise ValueError(f"Give a LOG{missing}.")
    _refuse_clashes(arguments)
    outcomes = named_columns("--outcome", arguments.outcome)
    contexts = None if is_formula(arguments.model) else _contexts(arguments)
    sheets, news = _read(arguments, past, outcomes, contexts or {})
    known = [] if past is None else past["arm"].values.tolist()
    arms = _labels(known, sheets, arguments.arm)

    declared: list[str] | None
    if is_formula(arguments.model):
        frame = None if past is None else _frame(past, arguments.arm)
        model, declared = formula_model(arguments, frame, sheets)
    else:
        model = _model(arguments, arms, contexts or {}, past, sheets)
        declared = None if contexts is None else list(contexts)
        if outcomes:
            model.outcomes = list(outcomes)
    if past is not None and declared is None:
        declared = json.loads(past.attrs["context"])
    with declaring_contexts("give --context NAME=COLUMN,COLUMN"):
        if arguments.minimize or (past is not None and past.attrs.get("minimized")):
            model = negated(read_model(model, declared))
        bandit = _bandit(arguments, model, declared, past is not None, seed)

    if past is not None and (new := [a for a in bandit.arms if str(a) not in set(known)]):
        news.append(f"New in the experiment: {arms_named(new, most=20)}.")
    bandit.retire(*(arm_named(bandit, word, "--retire") for word in arguments.retire))
    others = {name: getattr(arguments, name) for name in ("arm", "trials", "mean", "sd", "id")}
    for sheet in sheets:
        reward = arguments.reward or outcomes or None
        bandit.update_from(
            sheet, **others, reward=reward, context=contexts or None, check_sums=False
        )
        if not (arguments.id or arguments.no_check_sums):
            _refuse_repetition(bandit.view().log, sheet)
    if sheets and past is not None:
        added = bandit.view().log.pulls().sum() - int(past["repeats"].sum())
        news.append(f"Since the last run: {counted(added, 'more round')}.")
    return Experiment(bandit, model, outcomes, contexts or {}, news)


def arm_named(bandit: Bandit, word: str, option: str) -> Hashable:
    by_text = {tidy(label): label for label in bandit.arms}
    if tidy(word) not in by_text:
        raise DataError(f"{option} names {word!r}, but the arms are {listing(bandit.arms)}.")
    return by_text[tidy(word)]


def _past(state: str | None) -> xr.Dataset | None:
    return saved.read(state)["/"] if state and Path(state).expanduser().exists() else None


def _refuse_clashes(arguments: Namespace) -> None:
    if arguments.family and not is_formula(arguments.model):
        raise ValueError("--family goes with a formula in place of MODEL, such as 'y ~ arm'.")
    own = ("reward", "outcome", "context", "set", "trials", "mean", "sd")
    given = [name for name in own if getattr(arguments, name)]
    if given and is_formula(arguments.model):
        raise ValueError(
            f"A formula names its own columns, so leave out --{given[0]}. For totals of successes, "
            "write 'p(successes, trials) ~ arm' with --family binomial."
        )
    if len(given := [name for name in given if name in ("reward", "outcome", "mean")]) > 1:
        raise ValueError(f"Give either --{given[0]} or --{given[1]}.")
    if (arguments.mean or arguments.sd) and not arguments.trials:
        raise ValueError("--mean and --sd need --trials, the column that counts the rounds.")


def _contexts(arguments: Namespace) -> Columns | None:
    """What ``--by`` names is a context, whether or not ``--context`` says so."""
    contexts = context_columns(arguments.context)
    named = {word for name, own in (contexts or {}).items() for word in (name, *own)}
    extra = named_columns("--by", [word for word in arguments.by if word not in named])
    return (contexts or {}) | extra if extra else contexts


def _read(
    arguments: Namespace, past: xr.Dataset | None, outcomes: Columns, contexts: Columns
) -> tuple[list[Sheet], list[str]]:
    """The logs that are not yet counted, and a line for each of the others."""
    named = [getattr(arguments, name) for name in ("arm", "reward", "trials", "mean", "sd", "id")]
    named += [column for own in (*outcomes.values(), *contexts.values()) for column in own]
    counted_before = set() if past is None else set(past["file_digest"].values.astype(str))
    sheets, news = [], []
    for path in arguments.logs:
        sheet = read_table(path, list(filter(None, named)))
        if sheet.frame.empty:
            if past is None and len(arguments.logs) == 1:
                raise DataError(f"{sheet.file} has no rows.")
            news.append(f"{sheet.file} has no rows.")
        elif sheet.digest in counted_before:
            news.append(f"{sheet.file} is already counted, and was skipped.")
        else:
            counted_before.add(sheet.digest)
            sheets.append(sheet)
            if not arguments.no_check_sums:
                _refuse_sums(sheet, arguments, outcomes)
    if past is None and not sheets:
        raise DataError(" ".join(news))
    return sheets, news


def _refuse_sums(sheet: Sheet, arguments: Namespace, outcomes: Columns) -> None:
    """Here rather than in ``update_from``, by when "Total" would have become an arm."""
    named = [column for own in outcomes.values() for column in own]
    named = named or [arguments.reward or "reward"]
    if is_formula(arguments.model):
        named = formula_columns(arguments.model.partition("~")[0], sheet)
    totals = {}
    with sheet.naming_rows():
        for column in filter(None, [*named, arguments.trials]):
            # A bad cell is refused later, by the model that knows what the column may hold.
            with suppress(DataError):
                totals[column] = numbers(sheet[column], sheet.decimal, column == arguments.trials)
        if totals:
            refuse_sums(sheet, arguments.arm, totals, "--no-check-sums", are_arms_known=False)


def _refuse_repetition(log: Log, sheet: Sheet) -> None:
    """The log's last period is this sheet. A cumulative export begins with the one before."""
    starts = log["period"].searchsorted([log.end[1] - 2, log.end[1] - 1])
    before, now = log.rows[starts[0] : starts[1]], log.rows[starts[1] :]
    pairs = zip(before.columns, now[: len(before)].columns, strict=True)
    if all(np.array_equal(old, new, equal_nan=True) for old, new in pairs):
        outcomes = np.nan_to_num(before.outcomes)
        if (outcomes[1:] != outcomes[:-1]).any(axis=1).sum() >= _NO_COINCIDENCE:
            raise DataError(
                f"{sheet.file} begins with all the rows of the log before it, which would count "
                "twice. Give only new rows, or start a new state with --id COLUMN. If they are "
                "new rounds, give --no-check-sums."
            )


def _labels(known: Sequence[str], sheets: Sequence[Sheet], column: str) -> list[str]:
    """Those known, then those that each log adds. None may look like a slip for another."""
    labels = list(known)
    for sheet in sheets:
        with sheet.naming_rows():
            own, before = arms_in(sheet[column]), set(map(tidy, labels))
            new = [label for label in own if label not in before]
            if labels and new:
                try:
                    arms_in(pd.Series([*labels, *new]))
                except DataError as error:
                    raise DataError(f"{sheet.file}: {error.problem}") from None
        labels += new
    return labels


def _model(
    arguments: Namespace,
    arms: list[str],
    contexts: Columns,
    past: xr.Dataset | None,
    sheets: Sequence[Sheet],
) -> pm.Model:
    stored = {} if past is None else stored_contexts(past)
    features = [column for own in contexts.values() for column in own]

    def segments(name: str) -> list[str]:
        known = _stored_labels(stored[name]) if name in stored else []
        return _labels(known, sheets, contexts[name][0])

    # A function that has a parameter such as "segments" is given the labels of that context.
    offers: dict[str, Any] = {f"{name}s": partial(segments, name) for name in contexts}
    offers |= {"features": lambda: features} if features else {}
    return load_model(arguments.model, arms, settings(arguments.set), offers)


def _stored_labels(context: xr.DataArray) -> list[str]:
    by_dim, is_certain = json.loads(context.attrs["indexes"])
    return next(iter(by_dim.values())) if is_certain else []


def _frame(past: xr.Dataset, arm: str) -> pd.DataFrame:
    """The saved rows, for a formula's levels and for the scales of its priors."""
    columns = {arm: past["arm"].values[past["arm_index"].values]}
    stored: Mapping[str, xr.DataArray] = stored_outcomes(past) | stored_contexts(past)
    for name, values in stored.items():
        if values.ndim > 1:
            raise DataError(f"--state cannot take a formula in which {name!r} has several columns.")
        labels = _stored_labels(values) if "indexes" in values.attrs else []
        columns[name] = np.array(labels)[values.values.astype(int)] if labels else values.values
    return pd.DataFrame(columns)


def _bandit(
    arguments: Namespace,
    model: pm.Model,
    context: list[str] | None,
    is_saved: bool,
    seed: int | None,
) -> Bandit:
    policy: Policy | None = None
    if arguments.policy or arguments.min_share is not None or not is_saved:
        policy = load_policy(arguments.policy or "thompson")
        policy = (
            policy if arguments.min_share is None else MinimumShare(policy, arguments.min_share)
        )
    if is_saved:
        return load(arguments.state, model, policy=policy, context=context, random_seed=seed)
    assert policy is not None
    return Bandit(model, policy, context=context, inference=arguments.inference, random_seed=seed)
