"""What the rest of the library asks of a posterior."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesbandit.inference.marginals import Marginals
from bayesbandit.problem.reading.model_graph import BanditModel


class Posterior(ABC):
    """The posteriors of several independent replications of one bandit. A live bandit has one.

    Every array has a leading replication axis. A table of ``contexts`` may have a single row,
    which then holds for all.
    """

    def __init__(self, model: BanditModel, replications: int) -> None:
        self.model = model
        self.replications = replications

    @abstractmethod
    def update(self, rows: np.ndarray) -> None:
        """Absorb observations, shaped (replication, row, column)."""

    @abstractmethod
    def fade(self, factor: float) -> None:
        """Raise the likelihood of everything seen so far to the power ``factor``."""

    @abstractmethod
    def draw_parameters(self, n: int) -> np.ndarray:
        """Joint draws to act on, shaped (replication, draw, parameter)."""

    @abstractmethod
    def peek(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """As ``draw_parameters``, but with no effect on later draws."""

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        """One joint draw of every arm's value, shaped (replication, arm)."""
        return self.model.values(self.draw_parameters(1), contexts)[:, 0]

    def marginals(self, contexts: np.ndarray) -> Marginals | None:
        """The exact distribution of each arm's value, where it is known."""
        return None

    @abstractmethod
    def snapshot(self) -> Any:
        """Whatever ``restore`` needs to undo the updates that follow."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None: ...

    @abstractmethod
    def get_state(self) -> dict[str, np.ndarray]:
        """Numeric arrays from which ``set_state`` continues exactly, given the generator."""

    @abstractmethod
    def set_state(self, state: Mapping[str, np.ndarray]) -> bool:
        """False, with nothing changed, if the state turns out to be another model's."""
