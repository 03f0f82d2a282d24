"""What a round consists of: from the columns of a table to rows, and back."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError, ModelError
from bayesbandit.schema.fields import RESERVED, Fields
from bayesbandit.schema.labels import UNKNOWN, Arms, Labels, listing
from bayesbandit.schema.rows import Rows


class Cells(Protocol):
    """The columns of a table: as they are, or as ``cells.numbers`` reads them."""

    def positions(self, column: Hashable, labels: Labels) -> np.ndarray: ...

    def numbers(self, column: Hashable, is_whole: bool, may_lack: bool) -> np.ndarray: ...


@dataclass(frozen=True)
class Schema:
    """That of a model, or of a saved file."""

    arms: Arms
    outcomes: Fields
    contexts: Fields

    def check_names(self, reserved: Sequence[str] = RESERVED, error: type = ModelError) -> None:
        """Each column of a history needs a name of its own."""
        names = pd.Index([*reserved, *self.outcomes.all_columns, *self.contexts.all_columns])
        if names.has_duplicates:
            raise error(
                f"The history needs the name {names[names.duplicated()][0]!r} for another column. "
                "Rename the model's outcome, context or feature."
            )

    def rows(
        self,
        table: Cells,
        arm: Hashable,
        outcomes: Sequence[Hashable | None],
        contexts: Sequence[Hashable],
        are_sums: bool = False,
    ) -> Rows:
        """From the columns of those names, one for each element. An outcome's may be None."""
        arms = table.positions(arm, self.arms)
        may_lack, flats = are_sums or self.outcomes.layout.size > 1, []
        for fields, names in (self.outcomes, outcomes), (self.contexts, contexts):
            flats.append(flat := np.empty((len(arms), fields.layout.size)))
            for field in fields:
                where, is_outcome = fields.layout.slices[field.name], fields is self.outcomes
                for place, name in enumerate(names[where], where.start):
                    if name is None:
                        flat[:, place] = np.nan
                    elif field.levels and not (is_outcome and are_sums):
                        flat[:, place] = table.positions(name, field.levels)
                    else:
                        flat[:, place] = table.numbers(
                            name, field.is_whole, is_outcome and may_lack
                        )
        return Rows(arms, flats[0], flats[1], np.ones(len(arms)))

    def frame(self, rows: Rows, others: dict[str, np.ndarray]) -> pd.DataFrame:
        """The inverse of ``rows``, with other columns between the outcomes and the contexts."""
        are_sums = "trials" in others  # Those are no labels.
        outcomes = pd.DataFrame(rows.outcomes, columns=self.outcomes.all_columns)
        parts = [
            pd.DataFrame({"arm": self.arms.index[rows.arm]}),
            outcomes if are_sums else self.outcomes.to_frame(rows.outcomes),
            pd.DataFrame(others),
            self.contexts.to_frame(rows.contexts),
        ]
        return pd.concat(parts, axis=1)

    def translated(self, rows: Rows, other: "Schema") -> Rows:
        """Rows of another schema as rows of this one. An outcome that it lacks is missing."""
        arms = self.arms.places(other.arms.labels)[rows.arm]
        if lost := [other.arms.labels[i] for i in np.unique(rows.arm[arms == UNKNOWN])]:
            raise DataError(
                f"The history has rewards for the arms {listing(lost)}, which the model lacks. "
                "Keep them in the model, and call retire() to stop playing them."
            )
        if set(self.outcomes.names).isdisjoint(other.outcomes.names):
            raise DataError(
                f"The history has the outcomes {listing(other.outcomes.names)}, and the model has "
                f"{listing(self.outcomes.names)}. Name them alike, or give the history to a new "
                "bandit's update_from, with the columns named in reward=."
            )
        for field in self.contexts:
            if field.name not in other.contexts:
                raise DataError(f"The model needs the {field}, which the history did not record.")
        outcomes = self.outcomes.translated(rows.outcomes, other.outcomes)
        contexts = self.contexts.translated(rows.contexts, other.contexts)
        return Rows(arms, outcomes, contexts, rows.weight)
