"""Which column of a table holds what, and the rows and ids that it gives."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from numbers import Integral
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesbandit.errors import DataError
from bayesbandit.log.reading import EXACT, Sheet
from bayesbandit.log.totals import MOST_ROUNDS
from bayesbandit.model.problem import Problem
from bayesbandit.schema.cells import utf8
from bayesbandit.schema.fields import DEFAULT_OUTCOME, TOTALS, Fields
from bayesbandit.schema.labels import listing, plain, tidy
from bayesbandit.schema.rows import Columns, columns_of

# What pandas adds to a whole number in a column of floats, and to a date in a column of times.
_PADDING = {".0": r"^(0|-?[1-9]\d*)\.0$", " 00:00:00": r"^(\d{4}-\d\d-\d\d) 00:00:00$"}
_SEPARATOR = "[,\xa0\u202f]"  # Between thousands, as a spreadsheet may show a number.
_GROUPED = rf"^[1-9]\d?\d?({_SEPARATOR}\d\d\d)+$"
_MAY_NEED_CARE = re.compile(rf"^$|[+\0]|{_SEPARATOR}|[.:]0+$")
_LOST_DIGITS = "has been rounded, as long numbers are in floats. Keep ids as text or as integers."
_FAULTS = {
    r"^-?\d\.\d+[eE]\+\d+$": _LOST_DIGITS,
    r"\x00": "holds a NUL character, which cannot be saved. Remove it.",
}


def id_of(value: object) -> str:
    """One id, as ``ids_in`` would read it from a table."""
    if not _MAY_NEED_CARE.search(text := _text(value)):
        return text
    try:
        return ids_in([pd.Series([text], name="id")])[0]
    except DataError as error:
        raise DataError(error.problem) from None


def ids_in(columns: Sequence[pd.Series], may_lack: bool = False) -> np.ndarray:
    """7, 7.0 and "7" are one id, and "007" is another. Several columns are joined by bars."""
    texts = [_canonical(cells, may_lack) for cells in columns]
    if len(texts) > 1:
        escaped = [pc.replace_substring_regex(own, r"[\\|]", r"\\\0") for own in texts]
        texts = [pc.binary_join_element_wise(*escaped, pa.scalar("|", pa.large_string()))]
    return texts[0].to_numpy(zero_copy_only=False)


def _canonical(cells: pd.Series, may_lack: bool) -> pa.Array | pa.ChunkedArray:
    """A pattern is tried only if some id could match it, since that costs as much as reading."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    if cells.dtype == float and ((cells % 1 == 0) & (cells.abs() < EXACT)).all():
        cells = cells.astype(np.int64)
    is_plain = cells.dtype.kind in "iu" or pd.api.types.infer_dtype(cells) == "string"
    texts = pa.array(cells if is_plain else _each_text(cells), from_pandas=True)
    texts = pc.utf8_trim_whitespace(texts.cast(pa.large_string())).fill_null("")
    for ending, pattern in _PADDING.items():
        if pc.any(pc.ends_with(texts, ending)).as_py():
            texts = pc.replace_substring_regex(texts, pattern, r"\1")
    data, offsets = utf8(texts)
    if not may_lack and not (lengths := np.diff(offsets)).all():
        problem = f"{cells.name!r} is empty. Give the row an id, or give it separately without one."
        raise DataError(problem, row=int(lengths.argmin()))
    # As signed bytes, NUL, the plus sign, the comma and all that is not ASCII are below a hyphen.
    if data.view(np.int8).min(initial=ord("-")) >= ord("-"):
        return texts
    for pattern, fault in _FAULTS.items():
        if (row := pc.index(pc.match_substring_regex(texts, pattern), True).as_py()) >= 0:
            raise DataError(f"The id {texts[row].as_py()!r} {fault}", row=row)
    digits = pc.replace_substring_regex(texts, _SEPARATOR, "")
    return pc.if_else(pc.match_substring_regex(texts, _GROUPED), digits, texts)


def _each_text(cells: pd.Series) -> list[str]:
    each = enumerate(zip(cells.array, cells.isna(), strict=True))
    return ["" if is_empty else _text(cell, row) for row, (cell, is_empty) in each]


def _text(value: object, row: int | None = None) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, Integral | UUID) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float | np.floating) and np.isfinite(value):
        if abs(np.spacing(value)) > 1:
            raise DataError(f"The id {value} {_LOST_DIGITS}", row)
        return str(int(value)) if value.is_integer() else str(value)
    if isinstance(value, Decimal) and value.is_finite():
        return f"{value:f}"
    if isinstance(value, date) and value is not pd.NaT:
        return str(value)
    raise DataError(f"{value!r:.80} cannot be an id. Use text or an integer.", row)


type Named = Mapping[str, str | Sequence[str]]


class Batch(NamedTuple):
    """What one call gives.

    Attributes
    ----------
    given : dict
        Columns as a history has them. The model has yet to check them.
    left_out : list of int
        The elements of the outcomes of which nothing was said.
    names : list
        What messages call the outcomes' columns, and last the trials'.
    notes : list of str
        What the user should be told.
    kind : str
        That of its times, if it has any.
    """

    given: Columns
    left_out: Sequence[int] = ()
    names: Sequence[Hashable] = ()
    notes: Sequence[str] = ()
    kind: str = ""

    @property
    def totals(self) -> dict[Hashable, np.ndarray]:
        """The sums and the trials, by column. Means are rounded too far to add up."""
        if "trials" not in self.given:
            return {}
        columns = zip(self.names, [*self.given["outcomes"].T, self.given["trials"]], strict=True)
        return {name: values for name, values in columns if not np.isnan(values).all()}


@dataclass(frozen=True)
class Naming:
    """``outcomes`` and ``contexts`` have a column for each element of a flat row.

    Attributes
    ----------
    others : dict
        The columns of those that are given among ``trials``, ``mean``, ``sd``, ``repeats``,
        ``propensity`` and ``time``.
    optional : list
        The columns of the outcomes that a table may leave out.
    is_history : bool
        Whether the table is a bandit's ``history``, in which only some rows may have ids.
    """

    arm: Hashable
    outcomes: list[Hashable | None]
    contexts: list[Hashable]
    id: list[Hashable]
    others: dict[str, Hashable]
    optional: list[Hashable]
    is_history: bool = False

    @classmethod
    def of(
        cls,
        problem: Problem,
        arm: str,
        reward: str | Sequence[str] | Named | None = None,
        context: Named | None = None,
        id: str | Sequence[str] | None = None,
        **given: str | None,
    ) -> "Naming":
        others: dict[str, Hashable] = {key: c for key, c in given.items() if c is not None}
        for key, column in {"arm": arm, **others}.items():
            if not isinstance(column, Hashable):
                raise TypeError(f"{key} must be the name of one column, not {column!r:.80}.")
        outcomes, rewards = problem.outcomes, _by_outcome(problem.outcomes, reward)
        outcomes.refuse_unknown(rewards)
        columns: list[Any] = _columns(outcomes, rewards)
        unnamed = [name for name in outcomes.names if name not in rewards and len(outcomes) > 1]
        if spread := [key for key in ("mean", "sd") if key in others]:
            if "trials" not in others:
                raise DataError(f"{spread[0]}= needs trials=, the column that counts the rounds.")
            if not outcomes.is_scalar:
                raise DataError(f"{spread[0]}= is for a model with one outcome. Give sums.")
        if "mean" in others:
            if reward not in (None, DEFAULT_OUTCOME):
                raise DataError("Give either reward=, the column of sums, or mean=.")
            columns = [None]
        if len(set(named := [arm, *columns, *others.values()])) < len(named):
            roles = ", ".join(["arm", "reward", *others])
            raise DataError(f"The {roles} need different columns, not {listing(named)}.")
        if context is not None and (context or problem.contexts):
            problem.contexts.check_names(context)
        ids = [] if id is None else [*id] if isinstance(id, list | tuple) else [id]
        optional: list[Hashable] = [c for name in unnamed for c in outcomes.columns(name)]
        return cls(arm, columns, _columns(problem.contexts, context or {}), ids, others, optional)

    @property
    def required(self) -> list[Hashable]:
        outcomes = [c for c in self.outcomes if c is not None and c not in self.optional]
        return [self.arm, *outcomes, *self.others.values(), *self.contexts, *self.id]

    def completed(self, sheet: Sheet, id: Sequence[Hashable] = (), moves: bool = False) -> "Naming":
        """With just the columns that a sheet has, and those that are taken by their exact names.

        Many a table has an "id" that only numbers its lines. So ids are taken only from a history,
        or from the ``id`` columns that they came from before. So are times, and periods count only
        beside times or for a model that ``moves``.
        """
        outcomes = [None if c in self.optional and c not in sheet else c for c in self.outcomes]
        if self.optional and outcomes.count(None) == len(outcomes):
            raise DataError(
                f"The table has none of the columns {listing(self.optional)}. Its columns are "
                f"{listing(list(sheet.frame))}. Name the outcomes' columns in reward=."
            )
        header, named = {*map(tidy, sheet.frame)}, {*map(plain, self.required + self.optional)}
        unnamed, is_history = header - named, {"repeats", "period"} <= header
        own = ["repeats", "propensity", *TOTALS * (is_history and "trials" in header)]
        own += ["time", *["period"] * (moves or "time" in unnamed)] * is_history
        others = {key: key for key in own if key in unnamed} | self.others
        id = self.id or (["id"] if is_history else id)
        if not self.id and not all(column in sheet for column in id):
            if "id" in unnamed:
                raise DataError(
                    f"Ids have come from {listing(id)}, which this table lacks, and it has a "
                    "column 'id'. If that holds them now, give id='id', and otherwise drop it."
                )
            id = []
        changes = {"outcomes": outcomes, "id": [*id], "others": others, "optional": []}
        return replace(self, is_history=is_history, **changes)  # type: ignore[arg-type]


def read_batch(sheet: Sheet, problem: Problem, naming: Naming) -> Batch:
    """With a row for each of the sheet's, to which an error refers. The naming is completed."""
    others, notes, kind = dict(naming.others), [], ""
    named = naming.arm, naming.outcomes, naming.contexts
    given = columns_of(problem.schema.rows(sheet, *named, are_sums="trials" in others))
    if (column := others.pop("time", None)) is not None:
        # A history has none for its rows that came before any time was given.
        kind, given["time"] = sheet.times(column, may_lack=naming.is_history)
    for key, column in others.items():
        is_count = key in ("trials", "repeats", "period")
        given[key] = values = sheet.numbers(column, is_count, not is_count).copy()
        if is_count:
            is_fine = (values == values.round()) & (values >= 0) & (values <= MOST_ROUNDS)
            _refuse(column, values, ~is_fine, "must be a whole number from 0 to 1e15")
        elif key == "propensity":
            rule = "a chance is from 0 to 1. Leave it empty where it is unknown"
            _refuse(column, values, (values < 0) | (values > 1), rule)
            if n_zeros := np.count_nonzero(values == 0):
                given[key] = np.where(values == 0, np.nan, values)
                notes.append(
                    f"{column!r} has been rounded to 0 in {n_zeros:,} rows. They count, but "
                    "without a propensity. Export it with more digits."
                )
    given |= {key: given[key].astype(np.int64) for key in given.keys() & {"period"}}
    if naming.id:
        given["id"] = ids_in([sheet[column] for column in naming.id], may_lack=naming.is_history)
    left_out = [i for i, c in enumerate(naming.outcomes) if c is None and "mean" not in others]
    names = [*(c or others.get("mean") for c in naming.outcomes), others.get("trials")]
    return Batch(given, left_out, names, notes, kind)


def _refuse(column: Hashable, values: np.ndarray, is_bad: np.ndarray, rule: str) -> None:
    if is_bad.any():
        row = int(is_bad.argmax())
        raise DataError(f"{column!r} holds {values[row]:.15g}, but {rule}.", row)


def _by_outcome(outcomes: Fields, given: Any) -> Mapping[str, Any]:
    if given is None or isinstance(given, Mapping):
        return given or {}
    if len(outcomes) > 1:
        raise DataError(
            f"The model has the outcomes {listing(outcomes.names)}. Say which one the column "
            f"holds, as in reward={{{outcomes.names[0]!r}: {given!r}}}."
        )
    return {outcomes.names[0]: given}


def _columns(fields: Fields, given: Mapping[str, Any]) -> list[Hashable]:
    """Those of a flat row, in order. By default they have the fields' own names."""
    columns = []
    for field in fields:
        own = fields.columns(field.name)
        named = np.asarray(given.get(field.name, own), dtype=object).ravel().tolist()
        if len(named) != len(own):
            raise DataError(f"The {field} needs {len(own)} columns, not {listing(named)}.")
        if set(named) == set(own):
            named = own
        elif len(field.axes) == 1 and (features := field.axes[0]):
            named = _in_order(named, features.labels)
        columns += named
    return columns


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
