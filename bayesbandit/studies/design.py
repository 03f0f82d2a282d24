"""The design of a study: its rules of play, and its grid of agents by worlds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from math import prod
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from bayesbandit.agent.learner import View
from bayesbandit.bandit.live import Bandit
from bayesbandit.errors import whole_number
from bayesbandit.policies.base import Situation
from bayesbandit.policies.slates import Slate, Top, as_slate

MAX_HORIZON = 100_000_000
MAX_NUMBERS = 500_000_000
_CHECKPOINTS = 200

type Stop = Callable[[Situation], Any]
type Record = bool | Literal["rounds", "truth"]
_RECORDS: tuple[Record, ...] = (True, "rounds", "truth")


@dataclass(frozen=True)
class Schedule:
    """Choices see feedback every ``batch`` rounds.

    ``delay`` is how many rounds late each reward is, or the world's outcome that says so.
    """

    horizon: int
    batch: int = 1
    delay: int | str = 0
    record: tuple[Record, ...] = ()
    # A checkpoint knows a slate and a rule by what they do, since a repr may hold an address.
    slate: Slate | None = field(default=None, repr=False)
    episodes: int = 1
    stop: Stop | None = field(default=None, repr=False)

    @classmethod
    def checked(
        cls, horizon: Any, batch: Any, delay: Any, record: Any, slate: Any, episodes: Any, stop: Any
    ) -> "Schedule":
        wanted = list(record) if isinstance(record, list | tuple | set) else [record]
        if any(own not in (*_RECORDS, False, None) for own in wanted):
            raise ValueError(
                f"record must be True, False, 'rounds', 'truth' or a list of them, not {record!r}."
            )
        if stop is not None and not callable(stop):
            raise TypeError(
                f"stop must be a function, not {stop!r}. "
                "Try stop=lambda now: now.expected_loss().min(axis=1) < 0.001."
            )
        if slate is not None and True in wanted:
            raise ValueError(
                "record=True follows what an agent knows of the one best arm, which a slate does "
                "not play. Use record='rounds', or no slate."
            )
        horizon = whole_number("horizon", horizon, 1, MAX_HORIZON)
        return cls(
            horizon,
            whole_number("batch", batch),
            delay if isinstance(delay, str) else whole_number("delay", delay, 0),
            tuple(own for own in _RECORDS if own in wanted),
            None if slate is None else as_slate(slate),
            whole_number("episodes", episodes, 1, MAX_HORIZON // horizon),
            stop,
        )

    @property
    def checkpoints(self) -> np.ndarray:
        return np.union1d(1, -(-self.horizon * np.arange(1, _CHECKPOINTS + 1) // _CHECKPOINTS))

    @property
    def delay_outcome(self) -> str | None:
        return self.delay if isinstance(self.delay, str) else None

    @property
    def rounds_held(self) -> int:
        """The most rounds whose rows are in memory at once."""
        if isinstance(self.delay, str) or "rounds" in self.record:
            return self.horizon
        return min(self.batch + self.delay, self.horizon)

    @property
    def slots(self) -> int:
        """The arms in a round, as far as that is known beforehand."""
        return self.slate.k if isinstance(self.slate, Top) else 1


def check_size(numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"The study would hold {numbers:,} numbers at once; the limit is {MAX_NUMBERS:,}. "
            "Use fewer replications, agents, worlds or rounds, or run it in parts."
        )


class Sweep:
    """A model or a bandit at every point of a grid, to use as agents or as worlds.

    Parameters
    ----------
    function : callable
        Makes the model or bandit from one value of each keyword.
    **grid : list
        The values of each keyword. It becomes a dimension of the study, named ``agent_<keyword>``
        or ``world_<keyword>``.

    Examples
    --------
    >>> Sweep(functools.partial(models.gaussian, 10), mu=[-3, 0, 3], sigma=[0.1, 1, 10])
    """

    def __init__(self, function: Callable[..., Any], /, **grid: Iterable[Any]) -> None:
        if not callable(function) or not grid:
            raise TypeError(
                "Sweep takes a function and lists of its arguments, as in Sweep(f, sigma=[1, 2])."
            )
        self.function = function
        self.grid: dict[str, list[Any]] = {}
        for name, given in grid.items():
            values = (
                list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
            )
            if not values or len(set(map(repr, values))) < len(values):
                raise ValueError(
                    f"{name} must be a list of different values to sweep over, not {given!r}."
                )
            self.grid[name] = values


class Entry(NamedTuple):
    """One agent or world. It fills the cells at ``place``: all along a dimension it ignores.

    ``given`` is its ``model``, or the view of a bandit.
    """

    label: str
    place: dict[str, int]
    given: Any
    model: Any


class Side:
    """All the agents, or all the worlds, of a study."""

    def __init__(self, role: str, given: Any) -> None:
        self._role = role
        self._named = dict(given) if isinstance(given, Mapping) else {role: given}
        if not self._named:
            raise ValueError(f"Give at least one {role}.")
        self._grids: dict[str, list[Any]] = {}
        for sweep in (value for value in self._named.values() if isinstance(value, Sweep)):
            for name, values in sweep.grid.items():
                if repr(self._grids.setdefault(f"{role}_{name}", values)) != repr(values):
                    raise ValueError(
                        f"Two {role}s sweep {name!r} over different values. Use one list for both."
                    )
        self.coords = {role: _labels(list(self._named))} | {
            dim: _labels(v) for dim, v in self._grids.items()
        }
        self.size = prod(map(len, self.coords.values()))

    def entries(self) -> Iterator[Entry]:
        for position, (name, value) in enumerate(self._named.items()):
            grid = value.grid if isinstance(value, Sweep) else {}
            for point in product(*(enumerate(values) for values in grid.values())):
                arguments = {key: argument for key, (_, argument) in zip(grid, point, strict=True)}
                index = {f"{self._role}_{key}": i for key, (i, _) in zip(grid, point, strict=True)}
                made = value.function(**arguments) if grid else value
                label = f"{self._role} {name!r}" + (f" at {arguments}" if grid else "")
                given = made.view() if isinstance(made, Bandit) else made
                model = given.problem.graph.source if isinstance(given, View) else given
                yield Entry(label, {self._role: position} | index, given, model)


def _labels(values: list[Any]) -> np.ndarray:
    is_numeric = all(isinstance(value, Real) and not isinstance(value, bool) for value in values)
    return np.array(values if is_numeric else list(map(str, values)))
