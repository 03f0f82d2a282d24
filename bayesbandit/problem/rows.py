"""The table in which observations travel: a float array with a row per distinct round.

Its columns are the arm's position, the reward, how many such rounds there were (fractional once
discounted), and then the flattened context.
"""

import numpy as np

ARM, REWARD, COUNT = 0, 1, 2
CONTEXT = slice(3, None)


def no_rows(context_size: int) -> np.ndarray:
    return np.empty((0, CONTEXT.start + context_size))


def scaled(rows: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    """The same rows with their counts multiplied."""
    rows = rows.copy()
    rows[:, COUNT] *= factor
    return rows


def merged(*tables: np.ndarray) -> np.ndarray:
    """One table in order of arm, with identical rounds counted in one row."""
    rows = np.concatenate(tables)
    if len(rows) < 2:
        return rows
    # Any key that tells most contexts apart will do: neighbours are then compared in full.
    context_key = rows[:, CONTEXT] @ np.sqrt(np.arange(2.0, rows.shape[1] - 1))
    rows = rows[np.lexsort((context_key, rows[:, REWARD], rows[:, ARM]))]
    differs = rows[1:] != rows[:-1]
    differs[:, COUNT] = False
    starts = np.flatnonzero(np.concatenate([[True], differs.any(axis=1)]))
    distinct = rows[starts]
    distinct[:, COUNT] = np.add.reduceat(rows[:, COUNT], starts)
    return distinct
