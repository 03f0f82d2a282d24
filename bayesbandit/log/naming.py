"""Which column of a table holds what."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesbandit.errors import DataError
from bayesbandit.log import totals
from bayesbandit.log.cells import plain
from bayesbandit.model.problem import Problem
from bayesbandit.schema.arms import listing
from bayesbandit.schema.contexts import Contexts
from bayesbandit.schema.names import DEFAULT_OUTCOME
from bayesbandit.schema.outcomes import Outcomes

type Named = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class Naming:
    """``outcomes`` and ``contexts`` have a column for each element of a flat row.

    Attributes
    ----------
    others : dict
        The columns of those that are given among ``trials``, ``mean``, ``sd``, ``repeats``, ``id``
        and ``propensity``.
    optional : list
        The columns of the outcomes that a table may leave out.
    is_history : bool
        Whether the table is a bandit's ``history``, in which only some rows may have ids.
    """

    arm: Hashable
    outcomes: list[Hashable]
    contexts: list[Hashable]
    others: dict[str, Hashable]
    optional: list[Hashable]
    is_history: bool = False

    @classmethod
    def of(
        cls,
        problem: Problem,
        arm: str,
        reward: str | Sequence[str] | Named | None,
        context: Named | None,
        **given: str | None,
    ) -> "Naming":
        others: dict[str, Hashable] = {key: c for key, c in given.items() if c is not None}
        for key, column in {"arm": arm, **others}.items():
            if not isinstance(column, Hashable):
                raise TypeError(f"{key} must be the name of one column, not {column!r:.80}.")
        outcomes, optional = _outcome_columns(problem.outcomes, reward)
        if spread := [key for key in ("mean", "sd") if key in others]:
            if "trials" not in others:
                raise DataError(f"{spread[0]}= needs trials=, the column that counts the rounds.")
            if not problem.outcomes.is_scalar:
                raise DataError(f"{spread[0]}= is for a model with one outcome. Give sums.")
        if "mean" in others:
            if reward not in (None, DEFAULT_OUTCOME):
                raise DataError("Give either reward=, the column of sums, or mean=.")
            outcomes = []
        named = [arm, *outcomes, *others.values()]
        if len(set(named)) < len(named):
            roles = ", ".join(["arm", "reward", *others])
            raise DataError(f"The {roles} need different columns, not {listing(named)}.")
        return cls(arm, outcomes, _context_columns(problem.contexts, context), others, optional)

    @property
    def required(self) -> list[Hashable]:
        outcomes = [column for column in self.outcomes if column not in self.optional]
        return [self.arm, *outcomes, *self.others.values(), *self.contexts]

    def completed(self, header: Sequence[Hashable], has_ids: bool) -> "Naming":
        """With the columns that are taken by their own names.

        Many a table has an "id" that only numbers its lines. So that one is taken only from a
        history, or by a log that ``has_ids``.
        """
        unnamed = {*map(plain, header)} - {*map(plain, self.required + self.optional)}
        is_history = {"repeats", "period"} <= {*map(plain, header)}
        own = ["repeats", "propensity", *["id"] * (has_ids or is_history)]
        if is_history and "trials" in unnamed | self.others.keys():
            own += totals.NAMES
        others = {key: key for key in own if key in unnamed} | self.others
        return replace(self, others=others, is_history=is_history)


def _outcome_columns(outcomes: Outcomes, given: Any) -> tuple[list[Hashable], list[Hashable]]:
    """All of them, and those that may be absent."""
    if given is None:
        given = {}
    elif not isinstance(given, Mapping):
        if len(outcomes.names) > 1:
            raise DataError(
                f"The model has the outcomes {listing(outcomes.names)}. Say which one the column "
                f"holds, as in reward={{{outcomes.names[0]!r}: {given!r}}}."
            )
        given = {outcomes.names[0]: given}
    outcomes.refuse_unknown(given)
    columns: list[Hashable] = []
    optional: list[Hashable] = []
    for name in outcomes.names:
        own = outcomes.columns(name)
        if name in given:
            columns += _matched(f"outcome {name!r}", given[name], own, outcomes.coords[name])
        else:
            columns += own
            optional += own if len(outcomes.names) > 1 else []
    return columns, optional


def _context_columns(contexts: Contexts, given: Named | None) -> list[Hashable]:
    """The columns of the flat context, in order. By default they have the contexts' own names."""
    if given is None:
        return [column for name in contexts.names for column in contexts.columns(name)]
    if not isinstance(given, Mapping) or set(given) != set(contexts.names):
        contexts.check_names(given)
    return [
        column
        for name in contexts.names
        for column in _matched(
            f"context {name!r}", given[name], contexts.columns(name), contexts.coords[name]
        )
    ]


def _matched(what: str, given: Any, own: list[str], coords: Mapping[str, Any]) -> list[Hashable]:
    named = np.asarray(given, dtype=object).ravel().tolist()
    if len(named) != len(own):
        raise DataError(f"The {what} needs {len(own)} columns, not {listing(named)}.")
    labels = list(coords.values())
    if len(labels) != 1 or not labels[0]:
        return named
    return [*own] if set(named) == set(own) else _in_order(named, labels[0])


def _in_order(named: list[Hashable], features: Sequence[Hashable]) -> list[Hashable]:
    """Columns that all have the features' names are matched by name, and others by position."""
    for key in (str, plain):
        by_name, places = {key(c): c for c in named}, {key(f): i for i, f in enumerate(features)}
        if by_name.keys() == places.keys() and len(places) == len(features):
            return [by_name[name] for name in places]
    for column, feature in zip(named, features, strict=True):
        if plain(column) in places and plain(column) != plain(feature):
            raise DataError(
                f"The column {column!r} is in the place of the feature {feature!r}. Give the "
                f"columns in the order {listing(features)}, or rename them."
            )
    return named
