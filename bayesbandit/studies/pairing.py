"""Match an agent's arms and outcomes with a world's, by their labels."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.errors import ModelError
from bayesbandit.model.problem import Problem
from bayesbandit.schema.arms import listing
from bayesbandit.schema.outcomes import Outcomes


@dataclass(frozen=True)
class Pairing:
    """Where the world has each of the agent's ``arms``, and each of its ``outcomes``' elements."""

    arms: np.ndarray
    outcomes: np.ndarray

    @classmethod
    def of(cls, agent: Problem, world: Problem, delay: str | None) -> "Pairing":
        if set(agent.arms.by_text) != set(world.arms.by_text):
            raise ModelError(
                f"the agent has the arms {listing(agent.arms.labels)}, "
                f"and the world {listing(world.arms.labels)}. Use the same labels."
            )
        arms = [world.arms.by_text[label] for label in agent.arms.by_text]
        own, theirs = agent.outcomes, world.outcomes
        offered = [name for name in theirs.names if name != delay]
        is_only_one = len(own.names) == len(offered) == 1 and own.names[0] not in theirs.names
        names = offered if is_only_one else own.names
        if missing := [name for name in names if name not in theirs.names]:
            raise ModelError(
                f"the agent sees {listing(missing)}, but the world draws {listing(theirs.names)}. "
                "Use the same names, and list them in outcomes=."
            )
        pairs = zip(own.names, names, strict=True)
        return cls(np.array(arms), np.concatenate([_places(own, a, theirs, b) for a, b in pairs]))


def _places(own: Outcomes, name: str, theirs: Outcomes, their_name: str) -> np.ndarray:
    places = theirs.layout.positions()[their_name]
    if places.shape != own.layout.shapes[name]:
        raise ModelError(
            f"the agent's {name!r} has shape {own.layout.shapes[name]} for each arm, and the "
            f"world's {places.shape}. Give them the same."
        )
    axes = zip(own.coords[name].values(), theirs.coords[their_name].values(), strict=False)
    for axis, (wanted, given) in enumerate(axes):
        if wanted is not None and given is not None:
            if set(wanted) != set(given):
                raise ModelError(
                    f"the agent's {name!r} is labelled {listing(wanted)}, and the world's "
                    f"{listing(given)}. Use the same labels."
                )
            places = places.take([given.index(label) for label in wanted], axis)
    return places.ravel()
