"""The rules of play that all of a study's agents and worlds share."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from bayesbandit.arguments import whole_number
from bayesbandit.policies.slates import Slate, Top, as_slate

MAX_HORIZON = 100_000_000
MAX_NUMBERS = 500_000_000
_CHECKPOINTS = 200

type Record = bool | Literal["rounds"]


@dataclass(frozen=True)
class Schedule:
    """Choices see feedback every ``batch`` rounds.

    ``delay`` is how many rounds late each reward is, or the world's outcome that says so.
    """

    horizon: int
    batch: int = 1
    delay: int | str = 0
    record: Record = False
    # A checkpoint knows a slate by what it does, since its repr may hold an address.
    slate: Slate | None = field(default=None, repr=False)
    episodes: int = 1

    @classmethod
    def checked(
        cls, horizon: Any, batch: Any, delay: Any, record: Any, slate: Any, episodes: Any
    ) -> "Schedule":
        if isinstance(record, str) and record != "rounds":
            raise ValueError(f"record must be True, False or 'rounds', not {record!r}.")
        if slate is not None and record and record != "rounds":
            raise ValueError(
                "record=True follows what an agent knows of the one best arm, which a slate does "
                "not play. Use record='rounds', or no slate."
            )
        horizon = whole_number("horizon", horizon, 1, MAX_HORIZON)
        return cls(
            horizon,
            whole_number("batch", batch),
            delay if isinstance(delay, str) else whole_number("delay", delay, 0),
            "rounds" if record == "rounds" else bool(record),
            None if slate is None else as_slate(slate),
            whole_number("episodes", episodes, 1, MAX_HORIZON // horizon),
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
        if isinstance(self.delay, str) or self.record == "rounds":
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
