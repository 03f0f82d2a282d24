"""Keep a study's finished chunks in a folder, so that it can resume."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any
from zipfile import BadZipFile

import numpy as np

from bayesbandit import __version__
from bayesbandit.errors import DataError
from bayesbandit.files import replacing
from bayesbandit.policies import Policy
from bayesbandit.problem.reading.fingerprint import fingerprint, world_fingerprint
from bayesbandit.studies.trial import Trial

_MANIFEST = "study.json"


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser()
        self._manifest: dict[str, str] = {}
        if (manifest := self._folder / _MANIFEST).is_file():
            try:
                stored = json.loads(manifest.read_text(encoding="utf-8"))
                self._manifest = {"seed": str(int(stored["seed"])), "study": stored["study"]}
            except (ValueError, KeyError, TypeError):
                raise DataError(
                    f"{manifest} is not a study's manifest. Use another folder."
                ) from None
        elif self._folder.exists() and (self._folder.is_file() or any(self._folder.glob("[!.]*"))):
            raise DataError(
                f"{folder} holds other files. Give a new or empty folder as the checkpoint."
            )

    @property
    def seed(self) -> int | None:
        """The seed that the study began with, for a study that was given none."""
        return int(self._manifest["seed"]) if self._manifest else None

    def claim(self, trials: Sequence[Trial], replications: int, seed: int) -> None:
        described = repr([__version__, replications, *map(_identity, trials)])
        manifest = {"seed": str(seed), "study": hashlib.sha256(described.encode()).hexdigest()}
        if self._manifest and self._manifest != manifest:
            raise DataError(
                f"{self._folder} belongs to a different study: the agents, worlds, settings, seed "
                "or release differ. Use another folder, or delete this one."
            )
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._folder / _MANIFEST) as draft:
            draft.write_text(json.dumps(manifest), encoding="utf-8")

    def load(self, trial: int, chunk: range) -> dict[str, np.ndarray] | None:
        """None for a chunk that is missing or damaged, and so must be played again."""
        try:
            with self._path(trial, chunk).open("rb") as file, np.load(file) as stored:
                return dict(stored)
        except (OSError, ValueError, EOFError, BadZipFile):
            return None

    def save(self, trial: int, chunk: range, results: Mapping[str, Any]) -> None:
        with replacing(self._path(trial, chunk)) as draft, draft.open("wb") as file:
            np.savez(file, **results)

    def _path(self, trial: int, chunk: range) -> Path:
        return self._folder / f"trial-{trial}-from-{chunk.start}.npz"


def _identity(trial: Trial) -> list[Any]:
    """Functions cannot be compared, so contexts and black boxes are known by what they produce."""
    agent, world, first = trial.agent, trial.world, range(2)
    contexts = world.context_tables(first, trial.schedule.horizon, world.problem, agent.problem)
    stretch = next(world.stretches(first, trial.schedule.horizon, contexts[0]))
    tables = world.contexts.values() if isinstance(world.contexts, Mapping) else []
    arrays = [*trial.known.columns, *contexts, *tables, stretch.values, stretch.rewards]
    return [
        trial.label,
        trial.schedule,
        [fingerprint(agent.problem), world_fingerprint(world.problem)],
        [_settings(agent.rule), agent.engine.inference, agent.discount],
        [
            hashlib.sha256(np.asarray(array, dtype=np.float32).tobytes()).hexdigest()
            for array in arrays
        ],
    ]


def _settings(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, Policy):
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    methods = [m.__code__ for m in vars(type(value)).values() if isinstance(m, FunctionType)]
    code = [
        (m.co_code, m.co_names, [c for c in m.co_consts if isinstance(c, int | float)])
        for m in methods
    ]
    return (
        type(value).__qualname__,
        code,
        {name: _settings(own) for name, own in vars(value).items()},
    )
