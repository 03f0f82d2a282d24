"""Whom a look is about: one context, or a population over which each arm's value is averaged."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from bayesbandit.agent.learner import View
from bayesbandit.errors import DataError
from bayesbandit.inference.look import Audience, Population
from bayesbandit.inference.reuse import systematic
from bayesbandit.numerics import TINY
from bayesbandit.randomness import generator
from bayesbandit.schema.contexts import Context, numbers_of
from bayesbandit.schema.labels import listing
from bayesbandit.schema.rows import Rows, keys_of

# Each segment takes a look of its own, and nobody reads a longer table.
MAX_SEGMENTS = 1000
_MOST_CONTEXTS = 256  # A larger population is stood for by a sample of so many.
_CORRECTING_DRAWS = 32


def audience(view: View, context: Context | None) -> Audience:
    """The context or the table of them that was given, or else the log's own."""
    return segments(view, (), context)[()]


def segments(
    view: View, by: Sequence[str], context: Context | None
) -> dict[tuple[Hashable, ...], Audience]:
    """For each combination of the labels of ``by``, those of the contexts that have them.

    A segment that has none is given all the others, with its own labels in place of theirs.
    """
    contexts, log = view.problem.contexts, view.log
    labels = [_labels(view, name, context) for name in by]
    if (n := np.prod([len(own) for own in labels], dtype=float)) > MAX_SEGMENTS:
        raise DataError(
            f"{listing(by)} would make {n:,.0f} segments; the limit is {MAX_SEGMENTS:,}. "
            "Ask for one context at a time."
        )
    table, weights = log["contexts"], log["repeats"]
    if context is not None or not (by or contexts.needed) or not weights.any():
        if by and isinstance(context, Mapping | None):
            context = {**(context or {}), **{n: own[0] for n, own in zip(by, labels, strict=True)}}
        if (length := contexts.length_of(context)) == 0:
            raise DataError("The table of contexts is empty. Give it a row, or leave it out.")
        weights = np.ones(len(table := contexts.for_value(context, length)))
    columns, found = [contexts.layout.slices[name].start for name in by], {}
    for key in product(*labels):
        codes = [
            numbers_of(contexts[n], label, None).item() for n, label in zip(by, key, strict=True)
        ]
        is_in = (table[:, columns] == codes).all(axis=1) & (weights > 0)
        own = table[is_in := is_in if is_in.any() else weights > 0]
        own[:, columns] = codes
        found[key] = _population(view, own, weights[is_in])
    return found


def rows_in(view: View, rows: Rows, context: Audience, names: Sequence[str] | None = None) -> Rows:
    """Those that agree with it in each of ``names`` that it fixes: by default, in every context."""
    contexts, table = view.problem.contexts, Population.of(context).contexts
    for name in contexts.needed if names is None else names:
        own = table[:, where := contexts.layout.slices[name]]
        if (own == own[0]).all():
            rows = rows[(rows.contexts[:, where] == own[0]).all(axis=1)]
    return rows


def _population(view: View, table: np.ndarray, weights: np.ndarray) -> Audience:
    if len(table) == 1:
        return table
    codes, _ = pd.factorize(keys_of(table := view.problem.contexts.for_choice(table)))
    table, weights = table[~pd.Series(codes).duplicated()], np.bincount(codes, weights)
    whole = Population(table, weights / weights.sum())
    if len(table) <= _MOST_CONTEXTS:
        return whole if len(table) > 1 else table
    sample = table[systematic(np.log(weights), _MOST_CONTEXTS, generator(0))]
    # Weights that match the population's means are right for any value that is linear in them.
    terms = np.nan_to_num(np.vstack([sample, whole.weights @ table]))
    terms = (terms - terms[:-1].mean(axis=0)) / np.ptp(terms, axis=0).clip(TINY)
    part = Population(sample, 1 / len(sample) + np.linalg.lstsq(terms[:-1].T, terms[-1])[0])
    # What the sample still misses changes little from draw to draw.
    draws = view.look.draws(0, 4 * _CORRECTING_DRAWS).parameters[::4]
    missed = whole.values(view.problem, draws) - part.values(view.problem, draws)
    return part._replace(offset=missed.mean(axis=0))


def _labels(view: View, name: str, context: Context | None) -> Sequence[Hashable]:
    """The model's labels, or else the numbers that the log has."""
    contexts = view.problem.contexts
    if name not in contexts.names:
        known = f"Its contexts are {listing(contexts.names)}" if contexts else "It has none"
        raise DataError(f"by={name!r} is not a context of the model. {known}.")
    if isinstance(context, Mapping) and name in context:
        raise DataError(f"by={name!r} covers all its values, so leave it out of the context.")
    if contexts.layout.shapes[name]:
        raise DataError(f"by={name!r} holds several numbers. Name a context that holds one.")
    if labels := contexts.segments(name):
        return labels
    seen = np.unique(view.log["contexts"][:, contexts.layout.slices[name]]).tolist()
    if not seen:
        raise DataError(f"{name!r} has no labels, and no rounds to take its values from.")
    return [int(value) if value.is_integer() else value for value in seen]
