"""Turn the words on a command line into policies and models, a Bambi formula among them."""

import ast
import inspect
import re
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from bayesbandit import models
from bayesbandit.bandit.conversion import bambi_model
from bayesbandit.convert.sources import convert
from bayesbandit.errors import DataError, ModelError
from bayesbandit.log.job import Job
from bayesbandit.log.reading import Sheet
from bayesbandit.log.record import History
from bayesbandit.policies import BUILT_IN, Gittins, Policy
from bayesbandit.schema.cells import label_texts, numbers, numbers_if_any
from bayesbandit.schema.rows import rows_of

# Enough cells to tell a column of numbers with a slip in it from a column of labels.
_SAMPLE, _MOSTLY = 1000, 0.9
UNDECLARED = "If it is a context, {}; if it is fixed, give --context none."
_ARITHMETIC = re.compile(r"(np\.)?(log|log1p|log10|sqrt|exp|I)\(.*\)")


def settings(pairs: Iterable[str]) -> dict[str, Any]:
    """From words like ``sigma=2`` or ``alpha=[1,2]``."""
    found = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        try:
            found[name.strip()] = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError):
            raise ValueError(
                f"Expected NAME=VALUE with a number or a list, not {pair!r}."
            ) from None
    return found


def load_policy(word: str, horizon: int | None = None) -> Policy:
    """A policy that needs a horizon has that of the run, unless the word gives one."""
    name, _, options = word.partition(":")
    kinds = {name.lower(): kind for name, kind in BUILT_IN.items() if name != "MinimumShare"}
    kind = kinds.get(name.lower().replace("-", "").replace("_", ""))
    if kind is None:
        raise ValueError(f"Unknown policy {name!r}. The policies are {', '.join(kinds)}.")
    given = settings(options.split(",") if options else [])
    if kind is Gittins and given.setdefault("horizon", horizon) is None:
        raise ValueError("gittins needs the rounds that there will be, as in gittins:horizon=1000.")
    return kind(**given)


def load_model(
    word: str,
    arms: int | Sequence[Any],
    arguments: dict[str, Any],
    offers: Mapping[str, Callable[[], Any]] | None = None,
) -> pm.Model:
    """The function gets ``arms`` if it takes them, and likewise what each offer gives."""
    source = _find(word)
    if isinstance(source, pm.Model) and not arguments:
        return source
    if not callable(source):
        raise ModelError(f"{word} must be a function that returns a pymc.Model.")
    parameters = inspect.signature(source).parameters
    offered = {
        name: offer()
        for name, offer in (offers or {}).items()
        if name in parameters and name not in arguments
    }
    first = next(iter(parameters.values()), None)
    if first is not None and (first.name == "arms" or first.default is first.empty):
        offered.setdefault(first.name, list(range(arms) if isinstance(arms, int) else arms))
    with _running(word):
        model = source(**offered | arguments)
    if not isinstance(model, pm.Model):
        raise ModelError(f"{word} returned {type(model).__name__}. It must return the pymc.Model.")
    return model


def _find(word: str) -> Any:
    if word.replace("-", "_") in models.__all__:
        return getattr(models, word.replace("-", "_"))
    file, _, name = word.rpartition(":")
    if not file.endswith(".py"):
        raise ModelError(
            f"Unknown model {word!r}. Give file.py:function, or one of {', '.join(models.__all__)}."
        )
    if not (path := Path(file).expanduser()).is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    sys.path.append(str(path.resolve().parent))
    with _running(file):
        namespace = runpy.run_path(str(path))
    if name not in namespace:
        raise ModelError(f"{file} defines no {name!r}.")
    return namespace[name]


@contextmanager
def _running(what: str) -> Iterator[None]:
    """Users' code may fail in any way, and must not print into a JSON report."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        raise ModelError(f"{what} failed with {type(error).__name__}: {cause}") from error


def is_formula(word: str) -> bool:
    """A path may have a tilde too."""
    return "~" in word and not re.search(r"\.py:\w+$", word)


def formula_model(
    arguments: Namespace, past: History | None, job: Job
) -> tuple[pm.Model, list[str], str | None]:
    """The model of one round, with Bambi's priors for all rows so far.

    Also returns its contexts, and the column of trials if the response has one.
    """
    if not arguments.family:
        raise ValueError("A formula needs --family, such as bernoulli, gaussian or poisson.")
    response, _, predictors = (part.strip() for part in arguments.model.partition("~"))
    if _ARITHMETIC.fullmatch(response):
        job.sheets[:] = [_with_response(sheet, response) for sheet in job.sheets]
        response = f"`{response}`"
    formula, [arm] = f"{response} ~ {predictors}", job.reading["arm"]
    data = _data(formula, arm, past, job.sheets)
    counted = _columns(response, data)
    if arguments.state and any(data[name].dtype.kind not in "if" for name in counted):
        raise DataError(f"With --state, {counted[0]!r} must hold numbers, such as 0 and 1.")
    try:
        converted = convert(bambi_model(formula, data, arguments.family), arm)
    except ImportError as error:
        raise ModelError(str(error)) from None
    converted.model.outcomes = converted.problem.outcomes.names
    has_trials = re.match(r"(p|prop|proportion)\(", response) and len(counted) > 1
    return converted.model, converted.problem.contexts.names, counted[1] if has_trials else None


def _columns(formula: str, sheet: Sheet | pd.DataFrame) -> list[str]:
    words = [
        quoted or bare for quoted, bare in re.findall(r"`([^`]*)`|([\w.]+)(?![\w.(])", formula)
    ]
    return [word for word in dict.fromkeys(words) if not word[:1].isdigit() and word in sheet]


@np.errstate(all="ignore")
def _with_response(sheet: Sheet, response: str) -> Sheet:
    """The outcome of ``log(spend) ~ ...`` is that logarithm, so each log gets a column of it."""
    with sheet.naming_rows():
        given = {name: sheet.numbers(name) for name in _columns(response, sheet)}
        try:
            values = pd.DataFrame(given).eval(re.sub(r"\bnp\.|\bI(?=\()", "", response)).to_numpy()
        except Exception as error:
            raise DataError(
                f"{response} cannot be worked out from {sheet.file}: {error}."
            ) from None
        if not (is_finite := np.isfinite(values)).all():
            raise DataError(
                f"{response} is {values[~is_finite][0]}. Use a family that allows that, such "
                "as hurdle_lognormal, since leaving them out would bias the result.",
                int(is_finite.argmin()),
            )
    return replace(sheet, frame=sheet.frame.assign(**{response: values}))


def _data(formula: str, arm: str, past: History | None, sheets: Sequence[Sheet]) -> pd.DataFrame:
    """The state's rows and the logs', for the levels and for the scales of the priors."""
    frames, labelled = [], {arm}
    if past is not None:
        if wide := [own for own in (*past.schema.outcomes, *past.schema.contexts) if own.shape]:
            raise DataError(f"--state cannot take a formula whose {wide[0]} has several columns.")
        frames.append(past.schema.frame(rows_of(past.given), {}).rename(columns={"arm": arm}))
        labelled |= {name for name, own in frames[0].items() if own.dtype.kind not in "if"}
    labelled |= {n for sheet in sheets for n in _columns(formula, sheet) if _holds_labels(sheet, n)}
    for sheet in sheets:
        with sheet.naming_rows():
            columns = {
                name: label_texts(sheet[name])
                if name in labelled
                else numbers(sheet[name], sheet.decimal, None)
                for name in _columns(formula, sheet)
            }
        # The others stay, empty, so that a misspelt name is answered with all that the log has.
        frames.append(pd.DataFrame(dict.fromkeys(map(str, sheet.frame), np.nan) | columns))
    data = pd.concat(frames, ignore_index=True)
    for name in data.columns.drop(arm, errors="ignore"):
        # A saved file has every label as text, and every count as a float.
        if not (values := pd.to_numeric(data[name], errors="coerce")).hasnans:
            data[name] = values.astype("int64") if (values % 1 == 0).all() else values
    return data


def _holds_labels(sheet: Sheet, name: str) -> bool:
    cells = sheet[name].dropna()
    looks_numeric = cells.head(_SAMPLE).astype(str).str.fullmatch(r"[-+\d.,\s]+").mean() > _MOSTLY
    return not looks_numeric and numbers_if_any(cells, sheet.decimal) is None
