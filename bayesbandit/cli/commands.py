"""What each command does. Each returns the text to print."""

import inspect
import multiprocessing
import secrets
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayesbandit import models as catalogue
from bayesbandit.analysis.summary import measured_by
from bayesbandit.bandit.live import Bandit
from bayesbandit.cli.experiment import arm_named, assemble
from bayesbandit.cli.loading import UNDECLARED, is_formula, load_model, load_policy, settings
from bayesbandit.cli.output import Printout, as_json, as_text
from bayesbandit.errors import DataError, declaring_contexts, number_in, whole_number
from bayesbandit.log.job import Job
from bayesbandit.model.problem import Problem, data_among
from bayesbandit.output import check_destination, locked, write_whole
from bayesbandit.randomness import generator
from bayesbandit.schema.labels import plain
from bayesbandit.studies import play, simulate
from bayesbandit.studies.design import MAX_HORIZON
from bayesbandit.studies.world import draw_contexts

# The least of each option, and the most if there is one.
_WHOLE_NUMBERS = {
    "horizon": [1, MAX_HORIZON],
    "arms": [2, 100_000],
    "replications": [1],
    "workers": [1],
    "seed": [0],
}


def models(arguments: Namespace) -> str:
    lines = {
        name: (inspect.getdoc(getattr(catalogue, name)) or "").splitlines()[0]
        for name in catalogue.__all__
    }
    return "\n".join(f"{name:<24}{line}" for name, line in lines.items())


def run(arguments: Namespace) -> str:
    _check(arguments, arguments.output)
    horizon, n_arms = arguments.horizon, arguments.arms
    policies = {word: load_policy(word, horizon) for word in arguments.policy or ["thompson"]}
    model = world = load_model(arguments.model, n_arms, settings(arguments.set))
    if arguments.world or arguments.world_set:
        arms = model.coords.get("arm") or n_arms
        world = load_model(arguments.world or arguments.model, arms, settings(arguments.world_set))

    seed = _seed(arguments)
    source = vars(world).get("contexts", vars(model).get("contexts"))
    names = list(draw_contexts(source, generator(seed), horizon))
    if arguments.context not in ([], ["none"]):
        raise ValueError(
            "run draws its contexts: set model.contexts to a function (rng, n) in the model's file."
        )
    own = data_among(names, model) if names or arguments.context else None
    with declaring_contexts(UNDECLARED.format("set model.contexts to a function (rng, n)")):
        bandits = {
            word: Bandit(model, rule, context=own, inference=arguments.inference, random_seed=seed)
            for word, rule in policies.items()
        }
    options = {
        "horizon": horizon,
        "contexts": source,
        "random_seed": seed,
        "progressbar": not arguments.no_progress,
    }
    is_study = arguments.replications > 1 or len(bandits) > 1 or arguments.output
    study = _study(bandits, world, arguments, options) if is_study else None

    bandit = next(iter(bandits.values()))
    played = play(bandit, world, **options)
    bandit.update_from(played.rounds)
    report = Printout(
        bandit=bandit,
        view=bandit.view(),
        tolerance=arguments.tolerance,
        seed=seed,
        world=world,
        true_values=played.true_values,
        regret=played.regret,
        study=study,
    )
    return _report(report, arguments)


def advise(arguments: Namespace) -> str:
    _check(arguments, arguments.state)
    # A state that was seeded by default would give every server that loads it the same choices.
    seed = None if arguments.state and arguments.seed is None else _seed(arguments)
    is_saved = arguments.state and arguments.files
    # Other writers wait, since what a log adds depends on what the state holds.
    with locked(arguments.state) if is_saved else nullcontext():
        bandit, job = assemble(arguments, seed)
        if (view := bandit.view()).problem.contexts.needed and not view.log.pulls().any():
            raise DataError("There are no rounds yet, and so no context to report on.")
        if arguments.retire and not arguments.files:
            job.news.append(
                "With no LOG, the state is not changed: --retire holds for this report."
            )
        question = _question(view.problem, job, arguments)
        report = _report(
            Printout(bandit=bandit, view=view, seed=seed, job=job, **question), arguments
        )
        # Last, so that a run that fails leaves the state as it was.
        if is_saved:
            bandit.save(arguments.state)
    return report


def _question(problem: Problem, job: Job, arguments: Namespace) -> dict[str, Any]:
    """What the options ask of a report, in the model's names."""
    columns = {name: own[0] for name, own in job.named("context").items() if len(own) == 1}
    # A context goes by its own name, or else by its column's.
    names = {column: name for name, column in columns.items()} | {name: name for name in columns}
    words = [word.partition("=")[0].strip() for word in arguments.by]
    return {
        "tolerance": arguments.tolerance,
        "metric": _metric(problem, job, arguments.model),
        "control": next((arm for arm in problem.arms.labels if plain(arm) == "control"), None)
        if arguments.control is None
        else arm_named(problem.arms, arguments.control, "--control"),
        "by": [*dict.fromkeys(names.get(word, word) for word in words)],
        "columns": columns,
    }


def _metric(problem: Problem, job: Job, word: str) -> str:
    """The log's own name for what an arm's value is the mean of."""
    if is_formula(word):
        return f"the mean of {word.partition('~')[0].strip()}"
    measure, outcomes = measured_by(problem), problem.outcomes
    if measure is None or np.any(np.abs(measure[1].scale) != 1) or np.any(measure[1].shift):
        return "the model's expected_reward"
    if "mean" in job.reading:
        return str(job.reading["mean"][0])
    named = job.named("outcome")
    column = [c for n in outcomes.names for c in named.get(n, outcomes.columns(n))][measure[0]]
    is_rate = "trials" in job.reading and outcomes.is_scalar
    return f"{column} ÷ {job.reading['trials'][0]}" if is_rate else f"the mean of {column}"


def _seed(arguments: Namespace) -> int:
    return secrets.randbelow(1_000_000) if arguments.seed is None else arguments.seed


def _check(arguments: Namespace, output: str | None) -> None:
    """Before any work is done. No file that is written may replace another."""
    for name, limits in _WHOLE_NUMBERS.items():
        if (given := getattr(arguments, name, None)) is not None:
            whole_number(f"--{name}", given, *limits)
    if arguments.tolerance is not None:
        number_in("--tolerance", arguments.tolerance, "(0, inf)")
    logs = [Path(log).expanduser().resolve() for log in arguments.files]
    if (written := output and check_destination(output)) in logs:
        raise ValueError(f"--state needs a file of its own, not the log {output}.")
    if (report := arguments.report) and (
        check_destination(report) in [*logs, written]
        or Path(report).suffix.lower() not in (".html", ".htm")
    ):
        raise ValueError(f"--report needs a file of its own that ends in .html, not {report}.")


def _study(
    bandits: dict[str, Bandit], world: pm.Model, arguments: Namespace, options: dict[str, Any]
) -> xr.Dataset:
    worlds, n = {arguments.world or arguments.model: world}, arguments.replications
    spawn, workers = multiprocessing.get_context("spawn"), arguments.workers
    with ProcessPoolExecutor(workers, spawn) if workers > 1 else nullcontext() as executor:
        study = simulate(bandits, worlds, replications=n, executor=executor, **options)
    if arguments.output:
        write_whole(arguments.output, study.to_netcdf(engine="h5netcdf"))
    return study


def _report(report: Printout, arguments: Namespace) -> str:
    if arguments.report:
        from bayesbandit.cli.page import render_page

        write_whole(arguments.report, render_page(report).encode())
    return as_json(report) if arguments.json else as_text(report)
