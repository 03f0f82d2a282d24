"""Sort rows with ids into those that are new, those that amend a row, and those already known."""

import logging
from typing import NamedTuple

import numpy as np

from bayesbandit.log.columns import Batch, Columns, taken
from bayesbandit.log.index import Ids
from bayesbandit.log.record import Log

_log = logging.getLogger("bayesbandit")


class Change(NamedTuple):
    """The rows at ``places`` become ``amended``, and ``added`` follow the last.

    ``begins_period`` is False where every row was known, since then no time has passed.
    """

    places: np.ndarray
    amended: Columns
    added: Columns
    ids: Ids
    begins_period: bool


def change_to(log: Log, batch: Batch) -> Change:
    """What the batch would do to the log."""
    columns = batch.columns
    if batch.ids is None:
        return Change(np.empty(0, np.int64), {}, columns, log.ids, True)
    ids, places = log.ids.placed(batch.ids, len(log))
    if not np.all(places[:-1] < places[1:]):
        last = np.full(ids.n, -1)
        last[places] = np.arange(len(places))
        if n_repeated := len(places) - len(last := last[last >= 0]):
            _log.warning("%d rows are replaced by later rows with the same id.", n_repeated)
        columns, places = taken(columns, last), places[last]
    n_known = int(places.searchsorted(len(log)))
    places, added = places[:n_known], taken(columns, slice(n_known, None)) if n_known else columns
    old = log.take(slice(n_known) if n_known == len(log) else places)
    new = _completed(taken(columns, slice(n_known)), old)
    changed = np.flatnonzero(_differ(old, new))
    return Change(places[changed], taken(new, changed), added, ids, ids.n > len(log) or not n_known)


def _completed(new: Columns, old: Columns) -> Columns:
    """A late reward replaces the whole row, but need not tell again how its arm was chosen."""
    if "propensity" in old:
        kept = np.where(old["arm"] == new["arm"], old["propensity"], np.nan)
        given = new.get("propensity", kept)
        new = new | {"propensity": np.where(np.isnan(given), kept, given)}
    return new | {"period": old["period"]}


def _differ(old: Columns, new: Columns) -> np.ndarray:
    differ = np.zeros(len(old["arm"]), bool)
    for name in (old.keys() | new.keys()) - {"period", "amendment"}:
        before, after = old.get(name, np.nan), new.get(name, np.nan)
        # NaN alone is unequal to itself.
        unequal = (before != after) & ((before == before) | (after == after))
        differ |= np.any(unequal, axis=1) if np.ndim(unequal) > 1 else unequal
    return differ
