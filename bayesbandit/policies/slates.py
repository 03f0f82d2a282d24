"""Rounds in which a set of arms is played together.

A ``Slate`` is written for one replication. The functions at the end apply it to many, and pad the
shorter sets with ``NO_ARM``.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesbandit.errors import DataError, whole_number
from bayesbandit.inference.posterior import undefined_value

NO_ARM = -1
# An infinite index becomes this, which a solver can add up, and tell from an unavailable arm's.
_HUGE = 1e100


class Slate(ABC):
    """The sets of arms that can be played together. Subclass it, and write ``best``.

    Arms are known by their positions in the model's order.
    """

    @abstractmethod
    def best(self, values: np.ndarray) -> ArrayLike:
        """The positions of the set that is worth most. An unavailable arm's value is -inf."""

    def worth(self, values: np.ndarray, arms: np.ndarray) -> Any:
        """The set's expected reward: by default, the sum of its values.

        Parameters
        ----------
        values : ndarray
            The value of each of the model's arms.
        arms : ndarray of int
            The positions of the set that was played.
        """
        return np.take_along_axis(values, arms, axis=-1).sum(axis=-1)

    def seen(self, rewards: Any, arms: np.ndarray) -> ArrayLike:
        """True for each of ``arms`` whose reward is observed: by default, for all.

        Parameters
        ----------
        rewards : ndarray or dict
            This round's reward of each of the model's arms. With several outcomes, a dict of them.
        arms : ndarray of int
            The positions of the set that was played.
        """
        return np.ones(arms.shape, dtype=bool)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@dataclass(frozen=True)
class Top(Slate):
    """Any ``k`` arms, the best first. This is what ``slate=k`` stands for."""

    k: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number("A slate's size", self.k))

    def best(self, values: np.ndarray) -> np.ndarray:
        if (fewest := (values > -np.inf).sum(axis=-1).min()) < self.k:
            raise DataError(
                f"The slate needs {self.k} arms, but only {fewest} can be played. Make it smaller, "
                "or more arms available."
            )
        return np.argsort(-values, axis=-1)[..., : self.k]


class Cascade(Top):
    """A list of ``k`` arms that is read from the top, down to the first success.

    It is worth the chance of any success (Kveton et al. 2015, "Cascading bandits").
    """

    def worth(self, values: np.ndarray, arms: np.ndarray) -> Any:
        return 1 - np.take_along_axis(1 - values, arms, axis=-1).prod(axis=-1)

    def seen(self, rewards: Any, arms: np.ndarray) -> np.ndarray:
        successes = np.take_along_axis(rewards, arms, axis=-1)
        return successes.cumsum(axis=-1) == successes


def as_slate(slate: int | Slate) -> Slate:
    if isinstance(slate, Slate):
        return slate
    if isinstance(slate, bool) or not isinstance(slate, int | float | np.number):
        hint = f" Did you mean {slate.__name__}(...)?" if isinstance(slate, type) else ""
        raise TypeError(
            f"slate must be a number of arms, a Cascade or your own Slate, not {slate!r}.{hint}"
        )
    return Top(slate)


def is_built_in(slate: Slate) -> bool:
    """These treat all arms alike, and take a leading axis of replications."""
    return type(slate) in (Top, Cascade)


def best_sets(
    slate: Slate,
    values: np.ndarray,
    available: np.ndarray | bool = True,
    rng: np.random.Generator | None = None,
) -> np.ndarray:
    """Shaped (replication, slot). With ``rng``, a built-in slate breaks ties at random."""
    values = np.where(available, values.clip(-_HUGE, _HUGE), -np.inf)
    if np.isnan(values).any():
        raise undefined_value()
    if not is_built_in(slate):
        return _padded([_checked(slate, own) for own in values])
    arms = np.asarray(slate.best(values))
    top = np.take_along_axis(values, arms, axis=1)
    has_ties = (top[:, 1:] == top[:, :-1]).any() or (values == top[:, -1:]).sum() > len(top)
    if rng is None or not has_ties:
        return arms
    return np.lexsort((rng.random(values.shape), -values))[:, : arms.shape[1]]


def worths(slate: Slate, values: np.ndarray, arms: np.ndarray) -> np.ndarray:
    if is_built_in(slate):
        return slate.worth(values, arms)
    if type(slate).worth is Slate.worth:
        return np.take_along_axis(values, arms, axis=1).sum(axis=1, where=arms != NO_ARM)
    each = [slate.worth(v, own[own != NO_ARM]) for v, own in zip(values, arms, strict=True)]
    if (result := np.array(each, dtype=float)).ndim > 1 or not np.isfinite(result).all():
        raise ValueError(f"{slate!r}.worth must return one finite number.")
    return result


def seen_slots(slate: Slate, outcomes: Mapping[str, np.ndarray], arms: np.ndarray) -> np.ndarray:
    """Shaped like ``arms``, and false where those are padding."""
    first, *others = outcomes.values()
    if is_built_in(slate):
        return np.asarray(slate.seen(first, arms))
    is_seen = arms != NO_ARM
    for r in range(len(arms)) if type(slate).seen is not Slate.seen else ():
        own = arms[r, is_seen[r]]
        given = {name: values[r] for name, values in outcomes.items()} if others else first[r]
        if (mask := np.asarray(slate.seen(given, own))).shape != own.shape or (
            mask.size and mask.dtype != bool
        ):
            raise ValueError(f"{slate!r}.seen must return True or False for each of arms.")
        is_seen[r, : len(own)] = mask
    return is_seen


def _padded(sets: list[np.ndarray]) -> np.ndarray:
    result = np.full((len(sets), max(1, *map(len, sets))), NO_ARM)
    for row, own in zip(result, sets, strict=True):
        row[: len(own)] = own
    return result


def _checked(slate: Slate, values: np.ndarray) -> np.ndarray:
    is_available = values > -np.inf
    given = slate.best(values)
    arms = np.array(sorted(given) if isinstance(given, set | frozenset) else given)
    is_positions = arms.ndim == 1 and (arms.dtype.kind in "iu" or not arms.size)
    distinct = set(arms.tolist()) if is_positions else {NO_ARM}
    if len(distinct) != arms.size or not all(0 <= arm < len(values) for arm in distinct):
        raise ValueError(
            f"{slate!r}.best must return a list of different positions from 0 to "
            f"{len(values) - 1}, not {given!r:.80}."
        )
    if not is_available[arms := arms.astype(np.intp)].all():
        raise DataError(
            f"{slate!r}.best chose the arm at position {arms[is_available[arms].argmin()]}, which "
            "is not available. Leave out arms whose value is -inf, or make more arms available."
        )
    return arms
