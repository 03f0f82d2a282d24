"""Seeds, and a random generator that compiled kernels can use cheaply."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from bayesbandit.compiling import boxed

type RandomSeed = int | Sequence[int] | np.random.Generator | np.random.SeedSequence | None

_SEED_BYTES = 16


def root_seed(random_seed: RandomSeed) -> int:
    """One integer from which all of an object's streams derive. A Generator is advanced."""
    if isinstance(random_seed, Integral) and random_seed >= 0:
        return int(random_seed)
    try:
        return int.from_bytes(np.random.default_rng(random_seed).bytes(_SEED_BYTES))
    except (TypeError, ValueError):
        raise TypeError(
            "random_seed must be None, an integer of at least 0 or a numpy Generator, "
            f"not {random_seed!r}."
        ) from None


def derived_seed(seed: int, *purpose: str | int) -> int:
    """The seed of an independent stream. It depends on nothing but the arguments."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:_SEED_BYTES])


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derived_seed(seed, *purpose))


def new_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(np.iinfo(np.int64).max))


class Stream:
    """A Generator, ``rng``, and the same one in a box, ``boxed``.

    Numba takes ten microseconds to unpack a bare Generator at each call, and runs Python to do so.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    @cached_property
    def boxed(self) -> Any:
        return boxed(self.rng)
