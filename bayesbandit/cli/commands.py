"""What each command does. Each returns the text to print."""

import inspect
import multiprocessing
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayesbandit import models as catalogue
from bayesbandit.arguments import whole_number
from bayesbandit.bandit import Bandit
from bayesbandit.cli.findings import Findings
from bayesbandit.cli.loading import context_columns, load_model, load_policy, settings
from bayesbandit.cli.output import as_json, as_text
from bayesbandit.errors import DataError, ModelError, UndeclaredContextError
from bayesbandit.files import check_destination, write_whole
from bayesbandit.log.cells import arms_in, numbers
from bayesbandit.log.reading import read_table
from bayesbandit.log.sums import refuse_sums
from bayesbandit.policies import MinimumShare, Policy
from bayesbandit.problem.problem import data_among
from bayesbandit.randomness import generator
from bayesbandit.studies import play, simulate
from bayesbandit.studies.simulation import MAX_HORIZON
from bayesbandit.studies.world import draw_contexts


def models(arguments: Namespace) -> str:
    lines = {
        name: (inspect.getdoc(getattr(catalogue, name)) or "").splitlines()[0]
        for name in catalogue.__all__
    }
    return "\n".join(f"{name:<24}{line}" for name, line in lines.items())


def run(arguments: Namespace) -> str:
    _check_outputs(arguments.report, arguments.output)
    horizon = whole_number("--horizon", arguments.horizon, 1, MAX_HORIZON)
    n_arms = whole_number("--arms", arguments.arms, 2, 100_000)
    for name in ("replications", "workers"):
        whole_number(f"--{name}", getattr(arguments, name))
    policies = {word: load_policy(word) for word in arguments.policy or ["thompson"]}
    model = world = load_model(arguments.model, n_arms, settings(arguments.set))
    if arguments.world or arguments.world_set:
        arms = model.coords.get("arm") or n_arms
        world = load_model(arguments.world or arguments.model, arms, settings(arguments.world_set))

    seed = _seed(arguments)
    source = vars(world).get("contexts", vars(model).get("contexts"))
    names = list(draw_contexts(source, generator(seed), horizon))
    if context_columns(arguments.context):
        raise ValueError(
            "run draws its contexts: set model.contexts to a function (rng, n) in the model's file."
        )
    own = data_among(names, model) if names or arguments.context else None
    bandits = {
        word: _bandit(model, policy, own, arguments, seed) for word, policy in policies.items()
    }
    options = {"horizon": horizon, "contexts": source, "random_seed": seed}
    options["progressbar"] = not arguments.no_progress
    is_study = arguments.replications > 1 or len(bandits) > 1 or arguments.output
    study = _study(bandits, world, arguments, options) if is_study else None

    bandit = next(iter(bandits.values()))
    played = play(bandit, world, **options)
    bandit.update_from(played.rounds)
    context = _as_context(bandit, bandit.view().log["contexts"][-1])
    note = "Values, P(best) and H(P₀) are for the last round's context." if context else ""
    return _report(Findings(bandit, model, context, seed, note, world, played, study), arguments)


def advise(arguments: Namespace) -> str:
    _check_outputs(arguments.report, arguments.log)
    columns = context_columns(arguments.context)
    features = [column for named in (columns or {}).values() for column in named]
    amounts = [arguments.reward, *([arguments.trials] if arguments.trials else [])]
    log = read_table(arguments.log, [arguments.arm, *amounts, *features])
    if log.frame.empty:
        raise DataError(f"{log.file} has no rows.")
    with log.naming_rows():
        arms = arms_in(log[arguments.arm])
        if not arguments.no_check_sums:
            totals = {c: numbers(log[c], log.decimal, bool(arguments.trials)) for c in amounts}
            refuse_sums(log, arguments.arm, totals, "--no-check-sums", are_arms_known=False)

    model = load_model(arguments.model, arms, settings(arguments.set), features)
    seed, policy = _seed(arguments), load_policy(arguments.policy)
    policy = policy if arguments.min_share is None else MinimumShare(policy, arguments.min_share)
    bandit = _bandit(model, policy, None if columns is None else list(columns), arguments, seed)
    named = {name: getattr(arguments, name) for name in ("arm", "reward", "trials")}
    bandit.update_from(log, **named, context=columns or None, check_sums=False)
    context, note = None, ""
    if columns:
        # The nearest real row, since an average of indices or of categories need not be a context.
        seen = bandit.view().log["contexts"]
        if not len(seen):
            raise DataError(f"{log.file} has no trials.")
        distances = (((seen - seen.mean(axis=0)) / seen.std(axis=0).clip(1e-300)) ** 2).sum(axis=1)
        context = _as_context(bandit, seen[distances.argmin()])
        note = "Values, P(best) and the split are for the logged context nearest to the average."
    findings = Findings(bandit, model, context, seed, note, is_in_order=not arguments.trials)
    return _report(findings, arguments)


def _seed(arguments: Namespace) -> int:
    if arguments.seed is None:
        return int(np.random.default_rng().integers(1_000_000))
    return whole_number("--seed", arguments.seed, 0)


def _check_outputs(report: str | None, other: str | None) -> None:
    """Before any work is done. ``other`` is a file that the report must not replace."""
    paths = [check_destination(path) for path in (report, other) if path]
    if len(set(paths)) < len(paths) or (
        report and Path(report).suffix.lower() not in (".html", ".htm")
    ):
        raise ValueError(f"--report needs a file of its own that ends in .html, not {report}.")


def _bandit(
    model: pm.Model, policy: Policy, context: list[str] | None, arguments: Namespace, seed: int
) -> Bandit:
    try:
        return Bandit(
            model, policy, context=context, inference=arguments.inference, random_seed=seed
        )
    except UndeclaredContextError as error:
        remedy = "give --context NAME=COLUMN,COLUMN"
        if arguments.command == "run":
            remedy = "set model.contexts to a function (rng, n)"
        cause = str(error).partition(". Say")[0]
        raise ModelError(
            f"{cause}. If it is a context, {remedy}; if it is fixed, give --context none."
        ) from None


def _as_context(bandit: Bandit, flat: np.ndarray) -> dict[str, np.ndarray] | None:
    return bandit.view().problem.contexts.layout.named(flat.copy()) or None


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


def _report(findings: Findings, arguments: Namespace) -> str:
    if arguments.report:
        from bayesbandit.cli.page import render_page

        write_whole(arguments.report, render_page(findings).encode())
    return as_json(findings) if arguments.json else as_text(findings)
