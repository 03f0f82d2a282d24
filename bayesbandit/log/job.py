"""A daily job counts what is proven new, skips what is proven counted, and otherwise asks."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.log.changes import enter, places_of
from bayesbandit.log.provenance import (
    Moment,
    Provenance,
    Source,
    digest_of,
    name_of,
    refuse_repeat,
    row_hashes,
)
from bayesbandit.log.reading import Sheet, read_table
from bayesbandit.log.record import Log
from bayesbandit.log.sums import refuse_sums
from bayesbandit.log.tables import Batch, Naming, read_batch
from bayesbandit.model.problem import Problem
from bayesbandit.schema.fields import DEFAULT_OUTCOME, TOTALS
from bayesbandit.schema.labels import UNKNOWN, listing, plain

_ASK = (
    "Say which with --logs new, if each log holds only new rounds; with --logs cumulative, if "
    "each holds all so far; or with --id COLUMN, if rows have had ids from the start."
)


class Count(NamedTuple):
    """What one log did, in rounds."""

    file: str
    added: int
    replaced: int
    repeated: int


class Job:
    """One run: some logs, and how they are read.

    Parameters
    ----------
    provenance : Provenance
        That of the state so far, which remembers how its logs are read.
    given : dict
        What this run says of that. ``logs`` is "new" or "cumulative". Each of ``arm``, ``id``,
        ``time``, ``trials``, ``mean``, ``sd``, ``outcome NAME`` and ``context NAME`` has a list of
        columns, and so has ``reward``, for a lone outcome whose name is not yet known.

    Attributes
    ----------
    reading : dict
        What is remembered, with what is given.
    sheets : list of Sheet
        The logs that are not yet counted.
    news : list of str
        A line for each thing that the reader might not expect.
    """

    def __init__(self, provenance: Provenance, given: Mapping[str, Any]) -> None:
        self._before, self._identities = provenance, list[tuple[str, str]]()
        self.reading = {"arm": ["arm"], **provenance.reading, **given}
        self.sheets: list[Sheet] = []
        self.news: list[str] = []
        self.counts: list[Count] = []

    def named(self, kind: str) -> dict[str, list[str]]:
        """The columns of each outcome or context."""
        keys = [key for key in self.reading if key.startswith(f"{kind} ")]
        return {key.partition(" ")[2]: self.reading[key] for key in keys}

    @property
    def columns(self) -> dict[str, list[str]]:
        return {key: own for key, own in self.reading.items() if isinstance(own, list)}

    def read(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        """Read each log once, and skip a retry: the same name and the same rows."""
        hints = [DEFAULT_OUTCOME, *(column for own in self.columns.values() for column in own)]
        for path in paths:
            sheet = read_table(path, self.reading["arm"], hints)
            name, digest = name_of(sheet), digest_of(sheet)
            if sheet.frame.empty:
                self.news.append(f"{sheet.file} has no rows.")
            elif (name, digest) in self._identities or self._before.has_read(sheet, digest, name):
                self.news.append(f"{sheet.file} is already counted, and was skipped.")
            else:
                self.sheets.append(sheet)
                self._identities.append((name, digest))
        for key, old in self._before.reading.items():
            self._refuse_contradiction(key, old, self.reading[key])

    def count(self, log: Log, check_sums: bool, trials: str | None = None) -> None:
        """Add the sheets to a log. ``trials`` is a context that makes its rows totals."""
        for sheet, identity in zip(self.sheets, self._identities, strict=True):
            naming = self._naming(log.problem)
            sheet = read_table(sheet, naming.required)
            naming = naming.completed(sheet, moves=log.problem.moves)
            with sheet.naming_rows():
                batch = read_batch(sheet, log.problem, naming)
                if check_sums and not naming.is_history:
                    _refuse_sums(log, sheet, naming, batch, trials)
                before, source = log.copy(), Source(*identity, digest_of(sheet, naming.required))
                enter(log, batch, self.reading.get("logs") == "cumulative")
                self._prove(before, log.moment, batch, source, sheet, naming)
            log.provenance = log.provenance.with_source(source, before.moment, log.moment)
            self.counts.append(_counted(before, log, batch, str(sheet.file)))
            self.news += [f"{sheet.file}: {note}" for note in batch.notes]
            self._remember(log.problem, naming)
        # Columns that no log has shown yet may still be corrected.
        kept = {k: v for k, v in self.reading.items() if self.sheets or k not in self.columns}
        log.provenance = log.provenance.with_reading(kept)

    def _refuse_contradiction(self, key: str, old: Any, new: Any) -> None:
        """Another column may be named only where the old one has gone, and so was renamed."""
        if not isinstance(old, list) and old != new:
            raise DataError(
                f"The state's logs are {old}, not {new}. Leave out --{key}, or start a new state."
            )
        if isinstance(old, list) and [*map(plain, old)] != [*map(plain, new)]:
            gone = {*map(plain, old)} - {*map(plain, new)}
            is_renamed = self.sheets and gone and len(old) == len(new)
            if not is_renamed or any(name in sheet for sheet in self.sheets for name in gone):
                raise DataError(
                    f"The state reads its {key} from {listing(old)}, not {listing(new)}. Leave "
                    "that option out, or start a new state. A column that was renamed can be "
                    "declared with the first log that lacks the old name."
                )
            self.news.append(f"The {key} is now read from {listing(new)}, not {listing(old)}.")

    def _naming(self, problem: Problem) -> Naming:
        reading = self.reading
        outcomes = {n: own for n, own in self.named("outcome").items() if n in problem.outcomes}
        contexts = {
            name: reading.get(f"context {name}", problem.contexts.columns(name))
            for name in problem.contexts.names
        }
        others = {key: reading[key][0] for key in (*TOTALS, "repeats", "time") if key in reading}
        rewards = reading.get("reward") or outcomes or None
        return Naming.of(problem, reading["arm"][0], rewards, contexts, reading.get("id"), **others)

    def _remember(self, problem: Problem, naming: Naming) -> None:
        """The columns that were used, even by default, so that none goes missing unnoticed."""
        used: dict[str, Any] = {key: [column] for key, column in naming.others.items()}
        used |= {"id": naming.id} if naming.id else {}
        for fields, columns in (
            (problem.outcomes, naming.outcomes),
            (problem.contexts, naming.contexts),
        ):
            for field in fields:
                if None not in (own := columns[fields.layout.slices[field.name]]):
                    used[f"{field.kind} {field.name}"] = own
        for key in ("reward", "propensity"):
            self.reading.pop(key, None)
        # A history's own columns say nothing of the logs that will follow it.
        self.reading |= {} if naming.is_history else used

    def _prove(
        self, log: Log, after: Moment, batch: Batch, source: Source, sheet: Sheet, naming: Naming
    ) -> None:
        """That the batch, which took the log to ``after``, counts no round twice."""
        logs, has_ids = self.reading.get("logs"), "id" in batch.given
        if has_ids:
            _refuse_other_arms(log, batch)
        if logs is None and (doubt := _doubt(log, batch, source)):
            raise DataError(f"{sheet.file} may hold rounds that are counted: {doubt}. {_ASK}")
        if logs == "cumulative" and not has_ids:
            _refuse_shrinking(log, batch, sheet)
        if logs == "new" and not has_ids:
            _refuse_continuation(log, source, sheet, naming)
        elif log.provenance.has_read(sheet, source.digest):
            refuse_repeat(sheet.file, log.moment, after, "give it a column with today's date")


def _refuse_continuation(log: Log, source: Source, sheet: Sheet, naming: Naming) -> None:
    sources = log.provenance.sources
    earlier = [np.uint64(own.used) for own in sources if own.name == source.name and own.used]
    if earlier and np.isin(earlier, row_hashes(sheet, naming.required).cumsum()).any():
        raise DataError(
            f"{sheet.file} begins with all the rounds of an earlier log of that name, which "
            "would count twice. Leave those out or, if all are new, give it a name of its own."
        )


def _doubt(log: Log, batch: Batch, source: Source) -> str | None:
    """Why a log of which nothing was declared could be a repeat or a running total."""
    has_id = (log.column("id") != "")[log["repeats"] > 0]
    if "id" in batch.given and batch.given["id"].all():
        return None if has_id.all() else "it has ids, and those have none"
    if has_id.any():
        return "those have ids, and it has none"
    if any(own.name == source.name for own in log.provenance.sources):
        return "a log of that name was given before, with other rows"
    if any(own.used == source.used for own in log.provenance.sources):
        return "a log of another name had the same rounds"
    rounds, held = _pulls(log, batch), log.pulls()
    if held.any() and rounds.any() and not ((rounds > 0) & (rounds < held)).any():
        return "each of its arms has at least the rounds so far, as a running total would"
    return None


def _refuse_shrinking(log: Log, batch: Batch, sheet: Sheet) -> None:
    rounds, held = _pulls(log, batch), log.pulls()
    if (is_less := rounds < held).any():
        arm = int(is_less.argmax())
        raise DataError(
            f"{sheet.file} has {rounds[arm]:,.0f} rounds of arm {log.problem.arms.labels[arm]!r}, "
            f"but {held[arm]:,} are counted, so it is not a later running total. Give a log of all "
            "rounds so far or, if some were removed on purpose, start a new state with it."
        )


def _refuse_other_arms(log: Log, batch: Batch) -> None:
    """An id that changes its arm is one that does not tell rows apart."""
    ids, arms = batch.given["id"], batch.given["arm"]
    places = places_of(log, ids)
    first = pd.Series(arms).groupby(ids, sort=False).transform("first").to_numpy()
    before = np.where(places == UNKNOWN, first, np.append(log["arm"], UNKNOWN)[places])
    if (is_moved := (before != arms) & (ids != "")).any():
        row, labels = int(is_moved.argmax()), log.problem.arms.labels
        raise DataError(
            f"The id {ids[row]!r} has the arm {labels[arms[row]]!r}, but had "
            f"{labels[before[row]]!r}, so these ids do not tell rows apart. Start a state with "
            "columns that do together, as in --id day,row.",
            row,
        )


def _refuse_sums(log: Log, sheet: Sheet, naming: Naming, batch: Batch, trials: str | None) -> None:
    """The model has whatever arms the logs name, so one that is new may be a row of sums."""
    outcomes = zip(naming.outcomes, batch.given["outcomes"].T, strict=True)
    amounts: dict[Hashable, np.ndarray] = batch.totals or {c: own for c, own in outcomes if c}
    amounts |= {trials: sheet.numbers(trials, is_whole=True)} if trials else {}
    are_known = bool(log.pulls()[batch.given["arm"]].all())
    are_totals = bool(batch.totals or trials)
    refuse_sums(sheet, naming.arm, amounts, "--no-check-sums", are_known, are_totals)


def _pulls(log: Log, batch: Batch) -> np.ndarray:
    given = batch.given
    return np.bincount(
        given["arm"], given["repeats"] * given.get("trials", 1), len(log.problem.arms)
    )


def _counted(before: Log, after: Log, batch: Batch, file: str) -> Count:
    places = np.flatnonzero(after.column("amendment") > before.n_amendments)
    # A row with an id is replaced whole, and any other only as far as it is withdrawn.
    kept = after["repeats"][places] * (after.column("id")[places] == "")
    replaced = (before["repeats"][places] - kept).sum()
    added = after["repeats"].sum() - before["repeats"].sum()
    repeated = max(_pulls(after, batch).sum() - added - replaced, 0)
    return Count(file, int(added), int(replaced), int(repeated))
