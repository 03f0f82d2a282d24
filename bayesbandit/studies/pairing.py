"""Match an agent's arms and outcomes with a world's, by their labels."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.errors import DataError, ModelError
from bayesbandit.model.problem import Problem
from bayesbandit.schema.labels import listing


@dataclass(frozen=True)
class Pairing:
    """Where the world has each of the agent's ``arms``, and each of its ``outcomes``' elements."""

    arms: np.ndarray
    outcomes: np.ndarray

    @classmethod
    def of(cls, agent: Problem, world: Problem, delay: str | None) -> "Pairing":
        if (arms := world.arms.order(agent.arms.labels)) is None:
            raise ModelError(
                f"the agent has the arms {listing(agent.arms.labels)}, "
                f"and the world {listing(world.arms.labels)}. Use the same labels."
            )
        own, theirs = agent.outcomes, world.outcomes
        offered = [name for name in theirs.names if name != delay]
        is_only_one = len(own.names) == len(offered) == 1 and own.names[0] not in theirs.names
        names = offered if is_only_one else own.names
        if missing := [name for name in names if name not in theirs.names]:
            raise ModelError(
                f"the agent sees {listing(missing)}, but the world draws {listing(theirs.names)}. "
                "Use the same names, and list them in outcomes=."
            )
        try:
            places = [
                theirs.layout.slices[name].start + field.sources_in(theirs[name])
                for field, name in zip(own, names, strict=True)
            ]
        except DataError as error:
            raise ModelError(f"the world does not fit the agent. {error}") from None
        return cls(arms, np.concatenate(places))
