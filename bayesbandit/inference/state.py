"""Any engine's state as two arrays of bytes, and back, with no code run."""

import json
import sys
import threading
from typing import Any

import numpy as np

from bayesbandit.schema.rows import Rows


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
                nodes.append([f"{type(part).__module__}:{type(part).__name__}", inner])
            places[id(part)] = part, len(nodes) - 1
        return [places[id(part)][1]]

    place([state])
    arrays = {"tree": bytearray(json.dumps(nodes).encode()), "numbers": numbers}
    return {name: np.frombuffer(content, np.uint8) for name, content in arrays.items()}


def unpacked(tree: np.ndarray, numbers: np.ndarray) -> Any:
    """It makes nothing but arrays and plain containers, of types that are already imported."""
    made: list[Any] = []
    for name, inner, *offset in json.loads(tree.tobytes()):
        if offset:
            made.append(np.frombuffer(numbers, name, np.prod(inner, dtype=int), *offset))
            made[-1] = made[-1].reshape(inner).copy()
            continue
        module, _, name = name.partition(":")
        kind = vars(sys.modules[module])[name]
        parts = [made[part[0]] if isinstance(part, list) else part for part in inner]
        if kind in (Rows, Memo):
            made.append(kind(*parts))
        else:
            made.append(parts if kind is list else tuple.__new__(kind, parts))
    return made[-1][0]
