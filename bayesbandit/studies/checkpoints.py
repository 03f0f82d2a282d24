"""Keep a study's finished chunks in a folder, so that it can resume."""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from bayesbandit import __version__
from bayesbandit.errors import DataError
from bayesbandit.model.reading.identity import model_digest
from bayesbandit.output import write_whole
from bayesbandit.studies.recording import Round
from bayesbandit.studies.trial import Trial

_MANIFEST = "study.json"
_REPLAYED = 4  # Replications, which are played side by side as the study's are.
_REPLAYED_TO_STOP = 64  # Each shows a rule for stopping only once.
_INSPECT_EVERY = 10


class Checkpoint:
    """``seed`` is the one that the study began with, or None for a new folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder, self.seed, self._study = Path(folder).expanduser(), None, None
        if (manifest := self._folder / _MANIFEST).is_file():
            try:
                stored = json.loads(manifest.read_text(encoding="utf-8"))
                self.seed, self._study = int(stored["seed"]), stored["study"]
            except (ValueError, KeyError, TypeError):
                raise DataError(
                    f"{manifest} is not a study's manifest. Use another folder."
                ) from None
        elif self._folder.exists() and (self._folder.is_file() or any(self._folder.glob("[!.]*"))):
            raise DataError(
                f"{folder} holds other files. Give a new or empty folder as the checkpoint."
            )

    def claim(
        self, trials: Sequence[Trial], replays: Sequence[str], replications: int, seed: int
    ) -> None:
        problems = [side.problem for trial in trials for side in (trial.agent, trial.world)]
        described = repr([__version__, replications, *map(cache(model_digest), problems), *replays])
        manifest = {"seed": str(seed), "study": hashlib.sha256(described.encode()).hexdigest()}
        if self.seed is not None and (self.seed, self._study) != (seed, manifest["study"]):
            raise DataError(
                f"{self._folder} belongs to a different study: the agents, worlds, settings, seed "
                "or release differ. Use another folder, or delete this one."
            )
        self._folder.mkdir(parents=True, exist_ok=True)
        write_whole(self._folder / _MANIFEST, json.dumps(manifest).encode())

    def load(self, trial: int, chunk: range) -> dict[str, np.ndarray] | None:
        """None for a chunk that is missing or damaged, and so must be played again."""
        try:
            with self._path(trial, chunk).open("rb") as file, np.load(file) as stored:
                return dict(stored)
        except (OSError, ValueError, EOFError, BadZipFile):
            return None

    def save(self, trial: int, chunk: range, results: Mapping[str, Any]) -> None:
        np.savez(content := io.BytesIO(), **results)
        write_whole(self._path(trial, chunk), content.getbuffer())

    def _path(self, trial: int, chunk: range) -> Path:
        return self._folder / f"trial-{trial}-from-{chunk.start}.npz"


def replay(trial: Trial) -> str:
    """A digest of a few replications, played to the horizon.

    The code of a policy or of contexts cannot be compared, but what it does can. Beliefs and
    scores go in beside the choices, as they show changes too small to alter any choice here.
    """
    digest, agent, world = hashlib.sha256(), trial.agent, trial.world
    replications = trial.chunks(_REPLAYED_TO_STOP if trial.schedule.stop else _REPLAYED)[0]
    inspected = set(trial.schedule.checkpoints[::-_INSPECT_EVERY].tolist())

    def add(results: Iterable[Any]) -> None:
        for result in results:
            # Single precision hides most of the rounding in which machines differ.
            digest.update(np.asarray(result, dtype=np.float32).tobytes())

    def note(this: Round) -> None:
        digest.update(this.rows.contexts.tobytes())
        results = [this.arms, this.drawn, this.rows.weight, this.truth]
        results += [] if this.available is None else [this.available]
        if this.t in inspected:
            now = this.seen(np.random.default_rng(this.t))
            results.append(getattr(agent.rule, "scores", agent.rule.probabilities)(now))
            results += [now.draw()] if this.player.posterior else []
        add(results)

    with np.errstate(over="ignore"):
        add(trial.watch(replications, note).values())
    tables = world.contexts.values() if isinstance(world.contexts, Mapping) else []
    known = [part for rows, gap in trial.known for part in (*rows.columns, gap)]
    for given in [*known, *trial.tally, *tables]:
        array = np.asarray(given)
        digest.update(array.astype(float if array.dtype.kind in "fiub" else str).tobytes())
    add([] if world.fitted is None else [world.fitted])
    digest.update(repr([trial.label, trial.schedule, agent.discount, world.shared]).encode())
    return digest.hexdigest()
