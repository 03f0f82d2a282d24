"""Join two copies of one log that have each gone their own way."""

from dataclasses import replace

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.log.changes import places_of, rows_differ
from bayesbandit.log.record import Log
from bayesbandit.schema.labels import UNKNOWN
from bayesbandit.schema.rows import taken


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

    # A period with no rows has only its number to be known by.
    is_new = ~np.isin(periods := np.arange(own.end[1]), own["period"])
    is_new &= (periods >= saved.end[1]) | np.isin(periods, saved["period"])
    is_new[own["period"][new]] = True
    periods = saved.end[1] + is_new.cumsum() - 1
    saved.stage(taken(columns | {"period": periods[own["period"]]}, new))
    saved.end = len(saved) + len(new), saved.end[1] + int(is_new.sum())
    saved.n_amendments = len(amendments)
    saved.provenance = provenance.with_keys(np.append(their_keys, keys[new]), amendments)
    saved.retire(*(own.problem.arms.labels[position] for position in own.retired))
    return saved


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
