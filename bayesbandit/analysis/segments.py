"""The contexts that a report covers: one for each segment, and the rows that belong to each."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from bayesbandit.agent.view import View
from bayesbandit.errors import DataError
from bayesbandit.model.problem import Problem
from bayesbandit.schema.arms import listing
from bayesbandit.schema.contexts import Context
from bayesbandit.schema.rows import Rows

# Each segment takes a look of its own, and nobody reads a longer table.
MAX_SEGMENTS = 1000


def segment_contexts(
    view: View, by: Sequence[str], context: Context | None
) -> dict[tuple[Hashable, ...], Context]:
    """For each combination of the labels of ``by``, the context with those labels filled in."""
    contexts = view.problem.contexts
    if isinstance(context, pd.Series | pd.DataFrame):
        # A row has a value in every column, so those of ``by`` are passed over.
        named = contexts.named(contexts.for_value(context)[0])
        context = {name: named[name] for name in contexts.needed if name not in by}
    elif context is not None and not isinstance(context, Mapping):
        contexts.check_names(context)
    for name in by:
        if name not in contexts.names:
            known = f"Its contexts are {listing(contexts.names)}" if contexts else "It has none"
            raise DataError(f"by={name!r} is not a context of the model. {known}.")
        if name in (context or {}):
            raise DataError(f"by={name!r} covers all its values, so leave it out of the context.")
    labels = [_labels(view, name) for name in by]
    if (n := np.prod([len(own) for own in labels], dtype=float)) > MAX_SEGMENTS:
        raise DataError(
            f"{listing(by)} would make {n:,.0f} segments; the limit is {MAX_SEGMENTS:,}. "
            "Ask for one context at a time."
        )
    return {key: {**(context or {}), **dict(zip(by, key, strict=True))} for key in product(*labels)}


def rows_in(
    problem: Problem, rows: Rows, context: np.ndarray, names: Sequence[str] | None = None
) -> Rows:
    """Those that agree with ``context`` in each of ``names``: by default, all that values need."""
    agrees = np.ones(len(rows), dtype=bool)
    for name in problem.contexts.needed if names is None else names:
        where = problem.contexts.layout.slices[name]
        agrees &= (rows.contexts[:, where] == context[:, where]).all(axis=1)
    return rows if agrees.all() else rows[agrees]


def _labels(view: View, name: str) -> Sequence[Hashable]:
    """The model's labels, or else the numbers that the log has."""
    contexts = view.problem.contexts
    if contexts.layout.shapes[name]:
        raise DataError(f"by={name!r} holds several numbers. Name a context that holds one.")
    if labels := contexts.segments(name):
        return labels
    seen = np.unique(view.log["contexts"][:, contexts.layout.slices[name]]).tolist()
    if not seen:
        raise DataError(f"{name!r} has no labels, and no rounds to take its values from.")
    return [int(value) if value.is_integer() else value for value in seen]
