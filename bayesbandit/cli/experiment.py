"""Build the bandit that ``advise`` reports on, from a saved state and some logs."""

import json
from argparse import Namespace
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pymc as pm

from bayesbandit.agent.settings import Agent
from bayesbandit.analysis.wording import counted
from bayesbandit.bandit import saving
from bayesbandit.bandit.live import Bandit, restored
from bayesbandit.cli.loading import (
    UNDECLARED,
    formula_model,
    is_formula,
    load_model,
    load_policy,
    settings,
)
from bayesbandit.errors import DataError, declaring_contexts
from bayesbandit.log import saved
from bayesbandit.log.job import Job
from bayesbandit.log.provenance import Provenance
from bayesbandit.log.reading import Sheet
from bayesbandit.log.record import History, Log
from bayesbandit.model.problem import negated, read_model
from bayesbandit.policies import MinimumShare, Policy, Thompson, policy_from_data
from bayesbandit.randomness import root_seed
from bayesbandit.schema.cells import with_labels_of
from bayesbandit.schema.clock import Clock
from bayesbandit.schema.fields import TOTALS
from bayesbandit.schema.labels import UNKNOWN, Arms, listing


def assemble(arguments: Namespace, seed: int | None) -> tuple[Bandit, Job]:
    state = arguments.state
    file = saved.read(state) if state and Path(state).expanduser().exists() else None
    if (past := file and file.history) is None and not arguments.files:
        raise ValueError(f"Give a LOG{f', since there is no file {state} yet' if state else ''}.")
    _refuse_clashes(arguments)
    job = Job(past.provenance if past else Provenance(), _given(arguments, past))
    job.read(arguments.files)
    if past is None and not job.sheets:
        raise DataError(" ".join(job.news))

    known, trials = past.schema.arms.texts if past else [], None
    arms = _labels(known, job.sheets, job.reading["arm"][0])
    declared: list[str] | None
    if is_formula(arguments.model):
        model, declared, trials = formula_model(arguments, past, job)
    else:
        contexts = {} if arguments.context == ["none"] else job.named("context")
        model = _model(arguments, arms, contexts, past, job.sheets)
        declared = list(contexts) if contexts or arguments.context else None
        if job.named("outcome") and len(getattr(model, "outcomes", ())) < 2:
            model.outcomes = list(job.named("outcome"))
    if file and declared is None:
        declared = json.loads(file.attrs["context"])
    with declaring_contexts(UNDECLARED.format("give --context NAME=COLUMN,COLUMN")):
        if arguments.minimize or (file and file.attrs.get("minimized")):
            model = negated(read_model(model, declared))
        policy = _policy(arguments, file, job)
        if file:
            agent, log, resume = saving.read(file, model, policy, declared, None)
        else:
            agent = Agent.create(read_model(model, declared), policy, arguments.inference)
            log, resume = Log(agent.problem, 1.0), saving.Resume(root_seed(None), False)
    if arguments.period and (length := Clock.of(arguments.period).length) != log.clock.length:
        if log.clock.kind:
            raise DataError("The state has periods of another length. Leave out --period.")
        log.clock = Clock(length)

    if past and (new := [arm for arm in arms if arm not in known]):
        job.news.append(f"New in the experiment: arm{'s' * (len(new) > 1)} {listing(new)}.")
    log.retire(*(arm_named(log.problem.arms, word, "--retire") for word in arguments.retire))
    job.count(log, not arguments.no_check_sums, trials)
    if past and job.sheets:
        added = sum(count.added for count in job.counts)
        job.news.append(f"Since the last run: {counted(added, 'more round')}.")
    resume = replace(resume, states=None) if job.sheets else resume
    return restored(agent, log, resume.seeded(seed)), job


def arm_named(arms: Arms, word: str, option: str) -> Hashable:
    if (position := arms.find(word)) == UNKNOWN:
        raise DataError(f"{option} names {word!r}, but the arms are {listing(arms.labels)}.")
    return arms.labels[position]


def _named_columns(kind: str, option: str, words: Sequence[str]) -> dict[str, list[str]]:
    """From words like ``x=age,income``, or ``region`` for a column with that same name."""
    found = {}
    for word in words:
        name, has_columns, text = word.partition("=")
        columns = [column.strip() for column in (text if has_columns else name).split(",")]
        if not name or not all(columns) or (not has_columns and len(columns) > 1):
            raise ValueError(
                f"{option} takes NAME or NAME=COLUMN,COLUMN, not {word!r}. Repeat it for each name."
            )
        found[f"{kind} {name.strip()}"] = columns
    return found


def _refuse_clashes(arguments: Namespace) -> None:
    if arguments.family and not is_formula(arguments.model):
        raise ValueError("--family goes with a formula in place of MODEL, such as 'y ~ arm'.")
    own = ("reward", "outcome", "context", "set", *TOTALS)
    given = [name for name in own if getattr(arguments, name)]
    if given and is_formula(arguments.model):
        raise ValueError(
            f"A formula names its own columns, so leave out --{given[0]}. For totals of successes, "
            "write 'p(successes, trials) ~ arm' with --family binomial."
        )
    if len(given := [name for name in given if name in ("reward", "outcome", "mean")]) > 1:
        raise ValueError(f"Give either --{given[0]} or --{given[1]}.")
    if (arguments.mean or arguments.sd) and not (arguments.trials or arguments.state):
        raise ValueError("--mean and --sd need --trials, the column that counts the rounds.")


def _given(arguments: Namespace, past: History | None) -> dict[str, Any]:
    """How the options say that the logs are read, in a ``Job``'s terms."""
    given: dict[str, Any] = {
        key: [column]
        for key in ("arm", "reward", "time", *TOTALS)
        if (column := getattr(arguments, key))
    }
    if arguments.id:
        given["id"] = [column.strip() for column in arguments.id.split(",")]
    if arguments.logs:
        given["logs"] = arguments.logs
    if "reward" in given and past and len(names := past.schema.outcomes.names) == 1:
        given[f"outcome {names[0]}"] = given.pop("reward")
    given |= _named_columns("outcome", "--outcome", arguments.outcome)
    given |= _named_columns("context", "--context", [w for w in arguments.context if w != "none"])
    # What --by names is a context, whether or not --context says so.
    contexts = Job(past.provenance if past else Provenance(), given).named("context")
    named = {word for name, own in contexts.items() for word in (name, *own)}
    words = [] if is_formula(arguments.model) else [w for w in arguments.by if w not in named]
    return given | _named_columns("context", "--by", words)


def _labels(known: Sequence[str], sheets: Sequence[Sheet], column: str) -> list[str]:
    labels = list(known)
    for sheet in sheets:
        with sheet.naming_rows():
            labels = with_labels_of(sheet[column], labels)
    return labels


def _model(
    arguments: Namespace,
    arms: list[str],
    contexts: dict[str, list[str]],
    past: History | None,
    sheets: Sequence[Sheet],
) -> pm.Model:
    def segments(name: str) -> list[str]:
        levels = past and name in past.schema.contexts and past.schema.contexts[name].levels
        return _labels(levels.texts if levels else [], sheets, contexts[name][0])

    # A function that has a parameter such as "segments" is given the labels of that context.
    offers: dict[str, Any] = {f"{name}s": partial(segments, name) for name in contexts}
    if features := [column for own in contexts.values() for column in own]:
        # The state's rows know the features by their first names.
        axes = [axis for own in (past.schema.contexts if past else ()) for axis in own.axes if axis]
        is_known = len(axes) == 1 and len(axes[0]) == len(features)
        offers["features"] = lambda: axes[0].texts if is_known else features
    return load_model(arguments.model, arms, settings(arguments.set), offers)


def _policy(arguments: Namespace, file: saved.Saved | None, job: Job) -> Policy:
    """The rule and its floor are kept apart, and neither changes once a run has declared it."""
    data = json.loads(file.attrs["policy"]) if file else {}
    is_kept = file and not ("own" in data and arguments.policy)
    kept = policy_from_data(data, file.history.schema.arms) if file and is_kept else Thompson()
    old = (kept.policy, kept.share) if isinstance(kept, MinimumShare) else (kept, None)
    new = arguments.policy and load_policy(arguments.policy), arguments.min_share
    for key, before, now in zip(("policy", "min-share"), old, new, strict=True):
        if now not in (None, before) and job.reading.get(key) and arguments.files:
            raise DataError(
                f"The state's {key} is {before}, not {now}. Leave out --{key}. To change it, save "
                "bayesbandit.load(state, model, policy=...) in Python."
            )
        job.reading |= {} if now is None else {key: True}
    rule, share = new[0] or old[0], old[1] if new[1] is None else new[1]
    return rule if share is None else MinimumShare(rule, share)
