"""What a converted model remembers of the model that it was made from."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pymc as pm

from bayesbandit.schema.labels import Labels


@dataclass(frozen=True)
class Origin:
    """The default stands for a model that was written as one round.

    Attributes
    ----------
    settings : dict
        ``arm`` and ``expected_reward``, to convert the source again, and ``levels`` as text.
        They fit in JSON.
    columns : frozenset
        All that a row of the source's data has. A context may carry those that it does not need.
    levels : dict
        The labels of each outcome that has some. A flat row holds their positions.
    renamed : dict
        The source's name for each variable that had to give it up to a context.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    columns: frozenset[Hashable] = frozenset()
    levels: Mapping[str, Labels] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def arm_column(self) -> str:
        """What the source's own data call the arms."""
        return str(self.settings["arm"]) if self.columns else "arm"


def origin_of(model: pm.Model) -> Origin:
    found = vars(model).get("converted_from")
    return found if isinstance(found, Origin) else Origin()
