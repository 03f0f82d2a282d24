"""Turn the words on a command line into models and policies."""

import ast
import inspect
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import pymc as pm

from bayesbandit import models
from bayesbandit.errors import ModelError, UndeclaredContextError
from bayesbandit.policies import BUILT_IN, Policy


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


@contextmanager
def declaring_contexts(remedy: str) -> Iterator[None]:
    """The library's remedy is an argument, which the command line does not have."""
    try:
        yield
    except UndeclaredContextError as error:
        cause = str(error).partition(". Say")[0]
        raise ModelError(
            f"{cause}. If it is a context, {remedy}; if it is fixed, give --context none."
        ) from None


def load_policy(word: str) -> Policy:
    name, _, options = word.partition(":")
    kinds = {name.lower(): kind for name, kind in BUILT_IN.items() if name != "MinimumShare"}
    kind = kinds.get(name.lower().replace("-", "").replace("_", ""))
    if kind is None:
        raise ValueError(f"Unknown policy {name!r}. The policies are {', '.join(kinds)}.")
    return kind(**settings(options.split(",") if options else []))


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
    wanted = (offers or {}).keys() & parameters.keys() - arguments.keys()
    arguments = {
        name: offer() for name, offer in (offers or {}).items() if name in wanted
    } | arguments
    labels = list(range(arms)) if isinstance(arms, int) else list(arms)
    first = next(iter(parameters.values()), None)
    if (
        first is not None
        and first.name not in arguments
        and (first.name == "arms" or first.default is first.empty)
    ):
        arguments = {first.name: labels} | arguments
    with _running(word):
        model = source(**arguments)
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
