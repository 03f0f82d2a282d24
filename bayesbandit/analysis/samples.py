"""The log as samples of rounds. A total tells of their level, and with its sd of their spread."""

import numpy as np

from bayesbandit.log.columns import Columns, taken
from bayesbandit.log.record import Log
from bayesbandit.schema.rows import Rows


def for_level(log: Log) -> Rows:
    """Discounted rows, with each total as its mean."""
    return _as_rounds(log, log.take(slice(None)))


def for_spread(log: Log) -> Rows:
    """The real rounds, and for each total that has an sd, two rows with its mean and variance."""
    rounds = log.weighted(rounds_only=True)
    if "sd" not in log:
        return rounds
    totals = taken(log.take(slice(None)), ~np.isnan(log["sd"]))
    reach = (totals["sd"] * np.sqrt(1 - 1 / totals["trials"].clip(1)))[:, None]
    halves = [
        totals | {"outcomes": totals["outcomes"] + side * reach, "repeats": totals["repeats"] / 2}
        for side in (-1, 1)
    ]
    return Rows.concatenate([rounds, *(_as_rounds(log, half) for half in halves)])


def _as_rounds(log: Log, columns: Columns) -> Rows:
    return log.weigh({name: values for name, values in columns.items() if name != "trials"})
