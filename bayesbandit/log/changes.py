"""What a batch, or another writer's copy, does to a log: which rows are new, amended or known."""

import logging
from collections.abc import Set
from dataclasses import replace
from functools import reduce
from itertools import repeat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesbandit.errors import DataError
from bayesbandit.log import totals
from bayesbandit.log.provenance import hashes_of
from bayesbandit.log.record import BLANKS, Log, column_of, differ, span_of
from bayesbandit.log.tables import Batch
from bayesbandit.model.problem import Problem
from bayesbandit.schema.labels import UNKNOWN
from bayesbandit.schema.rows import Columns, taken

_log = logging.getLogger("bayesbandit")
_SMALL_BATCH = 20  # A log that is so many times longer is better searched by its lasting index.
_BOOKKEEPING = {"period", "amendment", "id"}  # Rows that differ only in these say the same.


def enter(log: Log, batch: Batch, is_cumulative: bool = False) -> None:
    """Amend the rows that are known, and add the others. An error may leave this half done.

    A batch that ``is_cumulative`` replaces all the rows that its ids do not tell apart.
    """
    has_ids, start = "id" in batch.given, len(log)
    added = _amend_known(log, batch) if has_ids else _rounds(log.problem, batch)
    # An empty call is a period too. But where every row was known, no time has passed.
    is_empty = not len((batch.given if has_ids else added)["arm"])
    if is_cumulative:
        added = _withdraw_others(log, added)
    n_rows, times = len(added["arm"]), column_of(added, "time")
    n_periods = int(not batch.kind and (n_rows > 0 or is_empty))
    if "period" in added:
        last = added["period"].max(initial=-1, where=np.isnan(times))
        n_periods = max(n_periods, int(last) + 1)
    dates = {"period": np.full(n_rows, log.end[1] + added.get("period", 0))}
    if log.clock.kind:
        dates["time"] = np.nan_to_num(np.full(n_rows, times), nan=log.clock.span[1])
    log.stage(added | dates)
    log.end = start + n_rows, log.end[1] + n_periods
    if batch.kind or log.clock.kind:
        # Without an id, a time can never be corrected, and counts even if its row has no rounds.
        log.keep_time(batch.kind, start, span_of([] if has_ids else column_of(batch.given, "time")))


def places_of(log: Log, ids: np.ndarray) -> np.ndarray:
    """The row that has each id, or ``UNKNOWN``."""
    if "id" not in log.names:
        return np.full(len(ids), UNKNOWN)
    if _SMALL_BATCH * len(ids) < len(log):
        return np.fromiter(map(log.places.get, ids.tolist(), repeat(UNKNOWN)), np.int64)
    # An export lists the known rows first and in their order, and those need no search.
    places, n = np.arange(len(ids)), len(log) * np.array_equal(ids[: len(log)], log["id"])
    if n < len(ids):
        places[n:] = _positions(ids[n:], log["id"], pa.large_string())
    return np.where(ids != "", places, UNKNOWN)


def _positions(
    wanted: np.ndarray, known: np.ndarray, kind: pa.DataType | None = None
) -> np.ndarray:
    return pc.index_in(pa.array(wanted, kind), pa.array(known, kind)).fill_null(UNKNOWN).to_numpy()


def _differs(log: Log, places: np.ndarray, columns: Columns, rows: np.ndarray) -> np.ndarray:
    """Whether each of those ``rows`` says something else than the log's row at its place."""
    old = {name: log[name][places] for name in log.names - _BOOKKEEPING}
    new = {name: columns[name][rows] for name in columns.keys() - _BOOKKEEPING}
    return reduce(np.logical_or, [differ(column_of(old, n), column_of(new, n)) for n in old | new])


def _rounds(problem: Problem, batch: Batch) -> Columns:
    """Rows that have no ids are kept only for the rounds in them."""
    rows = totals.checked(problem, batch.given, batch.names)
    if totals.is_binary(problem) and batch.given.keys() & {"trials", "mean", "sd"} == {"trials"}:
        rows = totals.successes_and_failures(rows)
    return rows if rows["repeats"].all() else taken(rows, rows["repeats"] > 0)


def _amend_known(log: Log, batch: Batch) -> Columns:
    """Returns the rows whose ids are new."""
    ids = batch.given["id"]
    places = places_of(log, ids)
    columns = totals.checked(log.problem, _completed(log, batch, places), batch.names)
    if len(ids) > 1 and _may_repeat(ids, places):
        # An id keeps the place of its first row, and the contents of its last.
        order = np.arange(len(ids))
        last = pd.Series(order).groupby(np.where(ids == "", order, ids), sort=False).last()
        if n_repeated := len(ids) - len(last):
            _log.warning("%d rows are replaced by later rows with the same id.", n_repeated)
        columns, places = taken(columns, last.to_numpy()), places[last]
    [known] = (places != UNKNOWN).nonzero()
    if not known.size:
        return columns
    changed = known[_differs(log, places[known], columns, known)]
    log.amend(places[changed], taken(columns, changed), batch.kind)
    return taken(columns, places == UNKNOWN)


def _may_repeat(ids: np.ndarray, places: np.ndarray) -> bool:
    """Sorted hashes rule that out several times faster than a set does."""
    new = hashes_of(pa.array(ids[places == UNKNOWN], pa.large_string()))
    # A text with nothing to hash has NaN, which rules nothing out.
    return not all((np.diff(np.sort(own)) > 0).all() for own in (places[places != UNKNOWN], new))


def _completed(log: Log, batch: Batch, places: np.ndarray) -> Columns:
    """A known row keeps its time and outcomes if left out, and how its arm was chosen."""
    if not (batch.left_out or log.names & {"propensity", "time"}):
        return batch.given
    given, known = dict(batch.given), np.flatnonzero(places != UNKNOWN)
    old = totals.as_given(log.take(places[known]))
    for name, may_keep in {"time": True, "propensity": old["arm"] == given["arm"][known]}.items():
        if name in old:
            given[name] = new = np.full(len(places), column_of(given, name))
            new[known] = np.where(np.isnan(new[known]) & may_keep, old[name], new[known])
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


def _withdraw_others(log: Log, new: Columns) -> Columns:
    """Old rounds that the new rows hold again stay in their periods. Returns the rows to add."""
    has_ids = "id" in new
    places = np.flatnonzero((log["repeats"] > 0) & ((log.column("id") == "") | (not has_ids)))
    old = log.take(places)
    surplus = old["repeats"]
    if len(places) and not has_ids:
        # A log that has old times again lists its periods. Otherwise it is a total as of its time.
        keys = {"time"} if np.isin(new.get("time", []), log.column("time")).any() else set[str]()
        surplus, new = _difference(log.problem, old, new, keys)
    log.amend(places[surplus > 0], taken(old | {"repeats": old["repeats"] - surplus}, surplus > 0))
    return new


def _difference(
    problem: Problem, old: Columns, new: Columns, keys: Set[str]
) -> tuple[np.ndarray, Columns]:
    """The repeats to take from each old row, and the rows to add, to be left with the new ones."""
    both, n_old = _joined(old, new), len(old["arm"])
    repeats, is_old = both["repeats"], np.arange(len(both["arm"])) < n_old
    # Equal rows cancel, and the first do so first.
    kind = _groups(both, both.keys() - {"repeats", "time", *_BOOKKEEPING} | keys)
    common = np.minimum(np.bincount(kind, repeats * is_old), np.bincount(kind, repeats * ~is_old))
    so_far = pd.Series(repeats).groupby([kind, is_old]).cumsum().to_numpy()
    left, added = np.clip(so_far - common[kind], 0, repeats), []
    if "trials" in new and left[n_old:].any():
        # So do the rest of an arm and context, where running totals differ by a possible total.
        rest = taken(both | {"repeats": np.where(is_old, -left, left)}, left > 0)
        cell = _groups(rest, {"arm", "contexts", *keys})
        differences, is_total, is_nothing = totals.pooled(problem, rest, cell)
        left[left > 0] *= ~(is_total | is_nothing)[cell]
        added.append(totals.checked(problem, taken(differences, is_total)))
    added.append(taken(new | {"repeats": left[n_old:]}, left[n_old:] > 0))
    return left[:n_old], _joined(*added)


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


def merge(own: Log, saved: Log) -> None:
    """Add to the saved log what only ``own`` has.

    Rows are the same if they have the same id or, without one, the same key. Of two versions of a
    row, the later is the one whose log has seen the other.
    """
    (keys, amendments), (their_keys, their_amendments) = (
        log.provenance.keys(log.moment) for log in (own, saved)
    )
    ids = own.column("id")
    places = np.where(ids == "", _positions(keys, their_keys), places_of(saved, ids))
    shared, new = np.flatnonzero(places != UNKNOWN), np.flatnonzero(places == UNKNOWN)
    is_known, knows = _has_seen(saved, own)[shared], _has_seen(own, saved)[places[shared]]
    doubtful, later = shared[~is_known & ~knows], shared[~is_known & knows]
    every = np.append(their_amendments, amendments[~np.isin(amendments, their_amendments)])
    numbers = np.append(0, 1 + _positions(amendments, every))
    columns = own.take(slice(None)) | {"amendment": numbers[own.column("amendment")]}
    if (differs := _differs(saved, places[doubtful], columns, doubtful)).any():
        raise DataError(
            f"another writer has changed the row with the id {ids[doubtful[differs][0]]!r}, and "
            "this bandit has changed it differently. Give it the file's values, save, and then "
            "amend it again if need be"
        )
    periods = {"period": saved["period"][places[later]]}
    saved.overwrite(places[later], taken(columns, later) | periods)
    _append(saved, own, taken(columns, new))
    saved.n_amendments = len(every)
    saved.provenance = replace(
        saved.provenance.with_keys(np.append(their_keys, keys[new]), every),
        sources=tuple(dict.fromkeys(saved.provenance.sources + own.provenance.sources)),
        reading={**own.provenance.reading, **saved.provenance.reading},
    )
    saved.retire(*own.retired)


def _has_seen(reader: Log, writer: Log) -> np.ndarray:
    """For each row of the writer, whether the reader has had that version of it."""
    keys, amendments = writer.provenance.keys(writer.moment)
    known_keys, known_amendments = reader.provenance.keys(reader.moment)
    number = writer.column("amendment")
    is_amended = np.append(False, np.isin(amendments, known_amendments))[number]
    return np.where(number > 0, is_amended, _positions(keys, known_keys) != UNKNOWN)


def _append(saved: Log, own: Log, rows: Columns) -> None:
    """Some rows of ``own``. Its new periods without times follow those of the saved log."""
    (n_own, ours), (n_saved, theirs) = _untimed(own), _untimed(saved)
    # A period with no rows has only its number to be known by.
    periods = np.arange(n_own)
    is_new = ~np.isin(periods, ours) & ((periods >= n_saved) | np.isin(periods, theirs))
    is_new[rows["period"][np.isnan(column_of(rows, "time"))]] = True
    periods = np.append(n_saved + is_new.cumsum() - 1, 0)
    saved.stage(rows | {"period": periods[rows["period"].clip(max=n_own)]})
    saved.end = len(saved) + len(rows["arm"]), n_saved + int(is_new.sum())
    if own.clock.kind or saved.clock.kind:
        if own.clock.length != saved.clock.length:
            raise DataError("the file's periods are of another length")
        saved.clock = saved.clock._replace(n_before=saved.end[1])
        saved.keep_time(own.clock.kind, 0, own.clock.marks)


def _untimed(log: Log) -> tuple[int, np.ndarray]:
    """How many periods came before any time was given, and that of each row in them."""
    n_periods = log.clock.n_before if log.clock.kind else log.end[1]
    return n_periods, log["period"][np.isnan(log.column("time"))]
