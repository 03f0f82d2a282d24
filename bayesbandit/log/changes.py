"""What a batch, or another writer's copy, does to a log: which rows are new, amended or known."""

import logging
from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import repeat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesbandit.errors import DataError
from bayesbandit.log import totals
from bayesbandit.log.provenance import Source, digest_of, name_of
from bayesbandit.log.reading import Sheet
from bayesbandit.log.record import BLANKS, Change, Log, column_of, differ
from bayesbandit.log.tables import Batch, Naming
from bayesbandit.model.problem import Problem
from bayesbandit.schema.clock import Clock, hull
from bayesbandit.schema.fields import RESERVED
from bayesbandit.schema.labels import UNKNOWN
from bayesbandit.schema.rows import Columns, taken

_log = logging.getLogger("bayesbandit")
_SMALL_BATCH = 20  # A log that is so many times longer is better searched by its lasting index.


def change_to(log: Log, batch: Batch, is_cumulative: bool = False) -> Change:
    """A batch that ``is_cumulative`` replaces all the rows that its ids do not tell apart."""
    change = _by_id(log, batch) if "id" in batch.given else _without_ids(log, batch)
    if is_cumulative:
        change = _replacing(log, change, has_ids="id" in batch.given)
    change = _dated(log, change, batch)
    if batch.source is None:
        return change
    after = len(log) + len(change.added["arm"]), log.n_amendments + bool(len(change.places))
    return change._replace(provenance=log.provenance.with_source(batch.source, log.moment, after))


def advance_to(log: Log, kind: str, time: float) -> Change:
    clock = started(log, kind, (time, time))
    clock, none = clock._replace(marks=hull(clock.marks, (time, time))), log.take(slice(0))
    return Change(np.empty(0, np.int64), none, none, clock.n_periods, log.provenance, clock)


def started(log: Log, kind: str, span: Sequence[float]) -> Clock:
    """The log's clock, with more times."""
    if not log.clock.kind:
        log.problem.schema.check_names([*RESERVED, "time"], DataError)
    return log.clock.including(kind, span, log.end[1])


def _dated(log: Log, change: Change, batch: Batch) -> Change:
    """With each row's period. Where there is a clock, a new row with no time is in the present."""
    added, amended, n_periods = dict(change.added), dict(change.amended), log.end[1]
    times = added.get("time", np.full(len(added["arm"]), np.nan))
    untimed = added["period"][np.isnan(times)] if "period" in added else np.empty(0, np.int64)
    if untimed.size and "period" in batch.given and not log.clock.kind:
        added["period"], n_periods = n_periods + added["period"], n_periods + int(untimed.max()) + 1
    else:
        added["period"] = np.full(len(times), n_periods)
    if not (batch.kind or log.clock.kind):
        return change._replace(added=added, n_periods=max(change.n_periods, n_periods))
    clock, others = started(log, batch.kind or log.clock.kind, (np.inf, -np.inf)), np.empty(0)
    clock = clock if log.clock.kind else clock._replace(n_before=n_periods)
    if "time" in amended:
        # A time that has been corrected no longer sets the first period, or the present.
        others = np.append(np.delete(log.column("time"), change.places), amended["time"])
        clock = clock._replace(span=clock.marks)
    if (known := (known := np.append(others, times))[~np.isnan(known)]).size:
        clock = clock._replace(span=hull(clock.span, (float(known.min()), float(known.max()))))
    elif not log.clock.kind:
        return change._replace(added=added)
    added["time"] = np.nan_to_num(times, nan=clock.span[1]) if log.clock.kind else times
    for own in added, amended:
        if "time" in own:
            periods = np.where(np.isnan(own["time"]), own["period"], clock.period_of(own["time"]))
            own["period"] = periods.astype(np.int64)
    return Change(change.places, amended, added, clock.n_periods, log.provenance, clock)


def from_table(log: Log, sheet: Sheet, naming: Naming, batch: Batch) -> Change:
    """As ``change_to``, but a file whose rows were read before may change nothing."""
    if not (sheet.file and len(sheet.frame)):
        return change_to(log, batch)
    name, used = name_of(sheet), digest_of(sheet, naming.required)
    # Under another name, a column that was not read may tell two days apart.
    is_all = sum(column not in (None, "") for column in sheet.frame) <= len(naming.required)
    digest = used if is_all else sheet.sha256 or used
    change = change_to(log, batch._replace(source=Source(name, digest, used)))
    names = [own.name for own in log.provenance.sources if own.used == used]
    is_named = not is_all and any(own.name == name for own in log.provenance.sources)
    whole = digest_of(sheet) if is_named else used
    if name in names or (names and is_all) or log.provenance.has_read(sheet, whole):
        remedy = "read it with pandas and pass the frame: a frame that is given twice counts twice"
        refuse_repeat(change, sheet.file, remedy)
    return change


def refuse_repeat(change: Change, file: str | None, remedy: str) -> None:
    """For a file whose rows were read before. It may be given again if that changes nothing."""
    given = f"A file with exactly the rows of {file} was given before"
    if len(change.places):
        raise DataError(f"{given}, and would undo later amendments. If that is meant, {remedy}.")
    if len(change.added["arm"]):
        raise DataError(f"{given}, and its rows are counted. If these are new rounds, {remedy}.")


def with_reading(change: Change, **reading: object) -> Change:
    provenance = change.provenance
    return change._replace(
        provenance=replace(provenance, reading={**provenance.reading, **reading})
    )


def places_of(log: Log, ids: np.ndarray) -> np.ndarray:
    """The row that has each id, or ``UNKNOWN``."""
    places, n = np.full(len(ids), UNKNOWN), len(log)
    if "id" not in log.names:
        return places
    if _SMALL_BATCH * len(ids) < n:
        return np.fromiter(map(log.places.get, ids.tolist(), repeat(UNKNOWN)), np.int64)
    # An export lists the known rows first and in their order, and those need no search.
    n *= np.array_equal(ids[:n], log["id"])
    places[:n] = np.arange(n)
    if n < len(ids):
        wanted, known = (pa.array(own, pa.large_string()) for own in (ids[n:], log["id"]))
        places[n:] = pc.index_in(wanted, known).fill_null(UNKNOWN)
    return np.where(ids != "", places, UNKNOWN)


def rows_differ(old: Columns, new: Columns) -> np.ndarray:
    names = (old.keys() | new.keys()) - {"period", "amendment", "id"}
    return np.any([differ(column_of(old, name), column_of(new, name)) for name in names], axis=0)


def _change(
    log: Log, places: np.ndarray, amended: Columns, added: Columns, begins_period: bool
) -> Change:
    """No period begins where every row was known, since then no time has passed."""
    return Change(places, amended, added, log.end[1] + begins_period, log.provenance, log.clock)


def _without_ids(log: Log, batch: Batch) -> Change:
    added = totals.checked(log.problem, batch.given, batch.names)
    if totals.is_binary(log.problem) and batch.given.keys() & {"trials", "mean", "sd"} == {
        "trials"
    }:
        added = totals.successes_and_failures(added)
    added = added if added["repeats"].all() else taken(added, added["repeats"] > 0)
    return _change(log, np.empty(0, np.int64), log.take(slice(0)), added, begins_period=True)


def _by_id(log: Log, batch: Batch) -> Change:
    ids = batch.given["id"]
    places = places_of(log, ids)
    columns = totals.checked(log.problem, _completed(log, batch, places), batch.names)
    # Sorted hashes rule out repeats several times faster than a set does.
    keys = places[places != UNKNOWN], np.fromiter(map(hash, ids[places == UNKNOWN]), np.int64)
    if any(len(own) > 1 and not np.diff(np.sort(own)).all() for own in keys):
        # An id keeps the place of its first row, and the contents of its last.
        order = np.arange(len(ids))
        last = pd.Series(order).groupby(np.where(ids == "", order, ids), sort=False).last()
        if n_repeated := len(ids) - len(last):
            _log.warning("%d rows are replaced by later rows with the same id.", n_repeated)
        columns, places = taken(columns, last.to_numpy()), places[last]
    is_known, others = places != UNKNOWN, columns.keys() - {"id"}
    added = taken(columns, ~is_known) if is_known.any() else columns
    old = {name: log[name][places[is_known]] for name in log.names - {"id"}}
    is_changed = np.flatnonzero(is_known)[
        rows_differ(old, {n: columns[n][is_known] for n in others})
    ]
    amended = taken(columns, is_changed) | {"period": log["period"][places[is_changed]]}
    begins_period = bool(len(added["arm"])) or not len(ids)
    return _change(log, places[is_changed], amended, added, begins_period)


def _completed(log: Log, batch: Batch, places: np.ndarray) -> Columns:
    """A known row keeps its time and outcomes if left out, and how its arm was chosen."""
    given, known = dict(batch.given), np.flatnonzero(places != UNKNOWN)
    if not (batch.left_out or log.names & {"propensity", "time"}):
        return given
    old = totals.as_given(log.take(places[known]))
    if "time" in old:
        given["time"] = times = given.get("time", np.full(len(places), np.nan)).copy()
        times[known] = np.where(np.isnan(times[known]), old["time"], times[known])
    if "propensity" in old:
        propensity = given.get("propensity", np.full(len(places), np.nan)).copy()
        is_kept = np.isnan(propensity[known]) & (old["arm"] == given["arm"][known])
        propensity[known[is_kept]] = old["propensity"][is_kept]
        given["propensity"] = propensity
    if left_out := list(batch.left_out):
        kept, trials = old["outcomes"][:, left_out], given.get("trials", np.ones(len(places)))
        if (is_stale := (old.get("trials", 1) != trials[known]) & ~np.isnan(kept).all(1)).any():
            raise DataError(
                "It has other trials than the row with its id, so the outcomes that it leaves out "
                "cannot be kept. Give them all.",
                int(known[is_stale][0]),
            )
        given["outcomes"] = given["outcomes"].copy()
        given["outcomes"][known[:, None], left_out] = kept
    return given


def _replacing(log: Log, change: Change, has_ids: bool) -> Change:
    """Old rounds that the new ones hold again stay in their periods. The others are withdrawn."""
    places = np.flatnonzero((log["repeats"] > 0) & ((log.column("id") == "") | (not has_ids)))
    if not len(places):
        return change
    old, added = log.take(places), change.added
    kept = np.zeros(len(places))
    if not has_ids:
        # A log that has old times again lists its periods. Otherwise it is a total as of its time.
        keys = {"time"} if np.isin(added.get("time", []), log.column("time")).any() else set[str]()
        kept, counted = _in_common(old, added, keys)
        added = added | {"repeats": added["repeats"] - counted}
        if "trials" in added and added["repeats"].any():
            rest = old | {"repeats": old["repeats"] - kept}
            left = np.flatnonzero(rest["repeats"])
            stays, added = _beyond(
                log.problem, taken(rest, left), taken(added, added["repeats"] > 0), keys
            )
            kept[left[stays]] = old["repeats"][left[stays]]
        added = taken(added, added["repeats"] > 0)
    is_changed = kept < old["repeats"]
    amended = _joined(change.amended, taken(old | {"repeats": kept}, is_changed))
    places = np.append(change.places, places[is_changed])
    return _change(log, places, amended, added, bool(len(added["arm"])))


def _in_common(old: Columns, new: Columns, keys: Set[str]) -> list[np.ndarray]:
    """For the rows of each, how many of their repeats the other has too. The first come first."""
    both = _joined(old, new)
    kind = _groups(both, both.keys() - {"repeats", "period", "time", "amendment", "id"} | keys)
    sides = [pd.Series(own["repeats"]) for own in (old, new)]
    pairs = list(zip(sides, np.split(kind, [len(sides[0])]), strict=True))
    common = np.minimum(*(np.bincount(kinds, own, len(kind)) for own, kinds in pairs))
    return [
        np.clip(common[kinds] - (own.groupby(kinds).cumsum() - own).to_numpy(), 0, own.to_numpy())
        for own, kinds in pairs
    ]


def _beyond(
    problem: Problem, old: Columns, new: Columns, keys: Set[str]
) -> tuple[np.ndarray, Columns]:
    """Running totals less the old rows, in each arm and context where that leaves a total.

    Returns which old rows stay, and the rows to add: those differences, and elsewhere the new.
    """
    both, n_old = _joined(old, new), len(old["arm"])
    cell = _groups(both, {"arm", "contexts", *keys})
    signs = np.where(np.arange(len(cell)) < n_old, -1, 1)
    differences, is_total, is_nothing = totals.pooled(problem, both, signs, cell)
    stays = is_total | is_nothing
    differences = totals.checked(problem, taken(differences, is_total))
    return stays[cell[:n_old]], _joined(differences, taken(new, ~stays[cell[n_old:]]))


def _groups(columns: Columns, names: Set[str]) -> np.ndarray:
    """A number for each row, the same where rows agree in those columns."""
    frame = pd.DataFrame(np.column_stack([columns[name] for name in sorted(names)]))
    return frame.groupby(list(frame), dropna=False, sort=False).ngroup().to_numpy()


def _joined(*parts: Columns) -> Columns:
    """The rows of each in turn, with blanks where one lacks a column."""
    like = {name: values for part in parts for name, values in part.items()}
    return {
        name: np.concatenate(
            [
                part[name]
                if name in part
                else np.full((len(part["arm"]), *own.shape[1:]), BLANKS.get(name, 0), own.dtype)
                for part in parts
            ]
        )
        for name, own in like.items()
    }


def merged(own: Log, saved: Log) -> Log:
    """The saved log, which is used up, followed by what only ``own`` has.

    Rows are the same if they have the same id or, without one, the same key. Of two versions of a
    row, the later is the one whose log has seen the other.
    """
    (keys, amendments), (their_keys, their_amendments) = (
        log.provenance.keys(log.moment) for log in (own, saved)
    )
    ids = own.column("id")
    places = np.where(ids == "", _places(keys, their_keys), places_of(saved, ids))
    shared, new = np.flatnonzero(places != UNKNOWN), np.flatnonzero(places == UNKNOWN)
    is_known, knows = _has_seen(saved, own)[shared], _has_seen(own, saved)[places[shared]]
    doubtful = shared[~is_known & ~knows]
    if (differs := rows_differ(own.take(doubtful), saved.take(places[doubtful]))).any():
        raise DataError(
            f"another writer has changed the row with the id {ids[doubtful[differs][0]]!r}, and "
            "this bandit has changed it differently. Give it the file's values, save, and then "
            "amend it again if need be"
        )

    sources = tuple(dict.fromkeys([*saved.provenance.sources, *own.provenance.sources]))
    reading = {**own.provenance.reading, **saved.provenance.reading}
    provenance = replace(saved.provenance, sources=sources, reading=reading)
    amendments = np.append(their_amendments, amendments[~np.isin(amendments, their_amendments)])
    numbers = np.append(0, 1 + _places(own.provenance.keys(own.moment)[1], amendments))
    columns = own.take(slice(None)) | {"amendment": numbers[own.column("amendment")]}
    later = shared[knows & ~is_known]
    saved.overwrite(
        places[later], taken(columns, later) | {"period": saved["period"][places[later]]}
    )

    # Periods without times follow each other. One with no rows has only its number to be known by.
    (n_own, untimed), (n_saved, theirs) = _untimed(own), _untimed(saved)
    is_new = ~np.isin(periods := np.arange(n_own), untimed)
    is_new &= (periods >= n_saved) | np.isin(periods, theirs)
    is_new[own["period"][new][np.isnan(own.column("time")[new])]] = True
    periods = np.append(n_saved + is_new.cumsum() - 1, 0)
    saved.stage(taken(columns | {"period": periods[own["period"].clip(max=n_own)]}, new))
    saved.end = len(saved) + len(new), n_saved + int(is_new.sum())
    if own.clock.kind or saved.clock.kind:
        _merge_clocks(saved, own.clock)
    saved.n_amendments = len(amendments)
    saved.provenance = provenance.with_keys(np.append(their_keys, keys[new]), amendments)
    saved.retire(*(own.problem.arms.labels[position] for position in own.retired))
    return saved


def _untimed(log: Log) -> tuple[int, np.ndarray]:
    """How many periods came before any time was given, and that of each row in them."""
    n_periods = log.clock.n_before if log.clock.kind else log.end[1]
    return n_periods, log["period"][np.isnan(log.column("time"))]


def _merge_clocks(log: Log, other: Clock) -> None:
    """The log has all the rows of both, and ends with the periods that had no times."""
    if other.length != log.clock.length:
        raise DataError("the file's periods are of another length")
    marks, times = hull(log.clock.marks, other.marks), log.column("time")
    span = hull(
        marks, (np.fmin.reduce(times, initial=np.inf), np.fmax.reduce(times, initial=-np.inf))
    )
    clock = log.clock.including(other.kind or log.clock.kind, span, 0)
    log.clock = clock._replace(n_before=log.end[1], span=span, marks=marks)
    log.end = len(log), log.clock.n_periods
    log.renumber()


def _places(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    order = np.append(among.argsort(kind="stable"), UNKNOWN)
    found = order[among.searchsorted(keys, sorter=order[:-1])]
    return np.where(np.append(among, UNKNOWN)[found] == keys, found, UNKNOWN)


def _has_seen(reader: Log, writer: Log) -> np.ndarray:
    """For each row of the writer, whether the reader has had that version of it."""
    keys, amendments = writer.provenance.keys(writer.moment)
    known_keys, known_amendments = reader.provenance.keys(reader.moment)
    number = writer.column("amendment")
    is_amended = np.append(False, np.isin(amendments, known_amendments))[number]
    return np.where(number > 0, is_amended, _places(keys, known_keys) != UNKNOWN)
