"""Parts that any engine's state may have, and a state as bytes and back, with no code run."""

import json
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.numerics import HUGE
from bayesbandit.schema.rows import FORGOTTEN, Rows

_MOST_PARTS = 32  # Beyond this, joining them at each use would cost more than joining them once.
_LEAST_WAITING = 256  # Rows wait to be merged until they are so many, and a share of the others.


class Past(NamedTuple):
    """Each replication's rows. A round adds to it at a cost that does not grow with them.

    Attributes
    ----------
    merged : tuple of Rows
        For each replication, all but the latest.
    recent : tuple of Rows
        The latest, each shaped (replication, row).
    scale : float
        Every weight counts this many times, so that a discount need not touch them.
    is_normal : bool
        Whether the one outcome is Normal, so that rows may be ``condensed``.
    has_faded : bool
        Whether there has been a discount, which may have dropped rows too.
    """

    merged: tuple[Rows, ...]
    recent: tuple[Rows, ...] = ()
    n_recent: int = 0
    scale: float = 1.0
    is_normal: bool = False
    has_faded: bool = False

    def faded(self, discount: float) -> "Past":
        if discount == 1:
            return self
        scale = self.scale * discount
        past = Past(self.merged, self.recent, self.n_recent, scale, self.is_normal, has_faded=True)
        return past if past.scale > 1 / HUGE else past._flushed()

    def extended(self, rows: Rows) -> "Past":
        """With a copy of rows shaped (replication, row). A negative weight takes one back."""
        own = Rows(
            rows.arm.copy(), rows.outcomes.copy(), rows.contexts.copy(), rows.weight / self.scale
        )
        recent, n_recent = (*self.recent, own), self.n_recent + rows.shape[1]
        if len(recent) > _MOST_PARTS:
            recent = (Rows.concatenate(recent, axis=1),)
        past = Past(self.merged, recent, n_recent, self.scale, self.is_normal, self.has_faded)
        is_due = n_recent > max(_LEAST_WAITING, len(self.merged[0]) // 4)
        return past._flushed() if is_due else past

    def joined(self) -> "Past":
        """The same, and quicker to ask about many replications."""
        if len(self.recent) < 2:
            return self
        return self._replace(recent=(Rows.concatenate(self.recent, axis=1),))

    def of(self, replication: int = 0, arm: int | None = None) -> Rows:
        """Merged, and so in order of arm."""
        rows, *latest = self._parts(replication, arm)
        if latest:
            rows = Rows.concatenate([rows, *latest])
            rows = (condensed(rows) if self.is_normal else rows).merged()
        weight = self.scale * rows.weight
        counts = weight > FORGOTTEN
        return rows.with_weight(weight) if counts.all() else rows.with_weight(weight)[counts]

    def rounds(self, replication: int = 0, arm: int | None = None) -> float:
        """The summed weight, without the cost of merging."""
        return self.scale * sum(float(part.weight.sum()) for part in self._parts(replication, arm))

    def _parts(self, replication: int, arm: int | None) -> list[Rows]:
        merged, latest = (
            self.merged[replication],
            [own[replication] for own in self.joined().recent],
        )
        if arm is None:
            return [merged, *latest]
        span = slice(*merged.arm.searchsorted([arm, arm + 1]))
        return [merged[span], *(own[own.arm == arm] for own in latest)]

    def _flushed(self) -> "Past":
        merged = tuple(map(self.joined().of, range(len(self.merged))))
        return self._replace(merged=merged, recent=(), n_recent=0, scale=1.0)


def condensed(rows: Rows) -> Rows:
    """For each arm and context, two rows with the same count, mean and variance as all of its.

    A Normal likelihood cannot tell them apart, and then costs the same however long the log is.
    """
    if len(rows := rows[rows.weight != 0]) < 3:
        return rows
    order, starts = rows.runs()
    if 2 * len(starts) >= len(rows):
        return rows
    rows = rows[order]
    # Deviations are taken from near the mean, so that their squares keep their digits.
    gaps = rows.reward - rows.reward[starts].repeat(np.diff(starts, append=len(rows)))
    n, size, sums, squares = np.add.reduceat(
        [rows.weight, abs(rows.weight), rows.weight * gaps, rows.weight * gaps**2], starts, axis=1
    )
    is_left = n > FORGOTTEN * size
    mean, square = sums[is_left] / n[is_left], squares[is_left] / n[is_left]
    spread = np.sqrt((square - mean**2).clip(0))
    pairs = rows[starts[is_left].repeat(2)].with_weight(n[is_left].repeat(2) / 2)
    pairs.reward[:] += np.column_stack([mean - spread, mean + spread]).ravel()
    return pairs


class Memo(dict[Any, Any]):
    """What has been worked out from the rest of a state. It is left out of copies and files."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


def packed(state: Any) -> dict[str, np.ndarray]:
    """A ``tree`` in JSON, and the ``numbers`` of its arrays. What occurs twice is stored once."""
    nodes: list[Any] = []
    places: dict[int, tuple[Any, int]] = {}
    numbers = bytearray()

    def place(part: Any) -> Any:
        if not isinstance(part, np.ndarray | tuple | list | Rows | Memo):
            return part.item() if isinstance(part, np.generic) else part
        if id(part) not in places:
            if isinstance(part, np.ndarray):
                nodes.append([part.dtype.str, part.shape, len(numbers)])
                numbers.extend(part.tobytes())
            else:
                parts = part.columns if isinstance(part, Rows) else part
                inner = [] if isinstance(part, Memo) else [*map(place, parts)]
                nodes.append([_described(type(part)), inner])
            places[id(part)] = part, len(nodes) - 1
        return [places[id(part)][1]]

    place([state])
    arrays = {"tree": bytearray(json.dumps(nodes).encode()), "numbers": numbers}
    return {name: np.frombuffer(content, np.uint8) for name, content in arrays.items()}


def unpacked(tree: np.ndarray, numbers: np.ndarray) -> Any:
    """It makes nothing but arrays and plain containers, of types that are already imported.

    It is None if one of those has changed.
    """
    made: list[Any] = []
    for name, inner, *offset in json.loads(tree.tobytes()):
        if offset:
            made.append(np.frombuffer(numbers, name, np.prod(inner, dtype=int), *offset))
            made[-1] = made[-1].reshape(inner).copy()
            continue
        module, own, *_ = name.split()
        kind = getattr(sys.modules.get(module), own, None)
        if not isinstance(kind, type) or _described(kind) != name:
            return None
        parts = [made[part[0]] if isinstance(part, list) else part for part in inner]
        if kind in (Rows, Memo):
            made.append(kind(*parts))
        else:
            made.append(parts if kind is list else tuple.__new__(kind, parts))
    return made[-1][0]


def _described(kind: type) -> str:
    return " ".join([kind.__module__, kind.__name__, *getattr(kind, "_fields", ())])
