"""A log by labels and names, free of any one problem's layout: to save, or to change models."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xarray as xr

from bayesbandit.errors import DataError
from bayesbandit.log import totals
from bayesbandit.log.columns import Columns, columns_of
from bayesbandit.log.index import Texts
from bayesbandit.log.provenance import Moment, Provenance
from bayesbandit.log.record import Log
from bayesbandit.model.context_uses import IndexLabels
from bayesbandit.model.problem import Problem
from bayesbandit.schema.arms import listing
from bayesbandit.schema.contexts import Contexts
from bayesbandit.schema.rows import Rows

_CONTEXT_PREFIX = "context_"


def to_dataset(log: Log) -> xr.Dataset:
    problem, (outcomes, others) = log.problem, log.as_given()
    columns = {"arm_index": log["arm"]} | others
    columns |= {name: _narrowed(columns[name]) for name in ("arm_index", "repeats", "period")}
    if log.n_amendments:
        columns["amendment"] = np.nan_to_num(log["amendment"]).astype(np.int64)
    dataset = xr.Dataset(
        {name: ("row", values) for name, values in columns.items()},
        {"arm": list(problem.arms.by_text)},
        {"periods": log.end[1], "outcomes": json.dumps(problem.outcomes.names)},
    )
    dataset = with_provenance(dataset, log.provenance)
    if log.retired:
        dataset["retired"] = "arm", (~log.active).astype(np.int8)
    for name, values in problem.outcomes.layout.named(outcomes).items():
        is_whole = problem.outcomes.supports[name].is_discrete
        values = _narrowed(values) if is_whole else values
        dataset[name] = _along_rows(name, values, problem.outcomes.coords[name])
    named = problem.contexts.layout.named(log["contexts"])
    for position, (name, values) in enumerate(named.items()):
        variable = f"{_CONTEXT_PREFIX}{position}"
        attrs = {"name": name, "indexes": json.dumps(problem.contexts.indexed[name])}
        array = _along_rows(variable, values, problem.contexts.coords[name])
        dataset[variable] = array.assign_attrs(attrs)
    return dataset


def _narrowed(counts: np.ndarray) -> np.ndarray:
    """A file is built in memory, so a long log needs small integers. Those have no NaN."""
    largest = np.abs([counts.min(initial=0), counts.max(initial=0)]).max()
    return counts.astype(np.min_scalar_type(-1 - int(largest))) if largest < 2**53 else counts


def _along_rows(variable: str, values: np.ndarray, coords: Mapping[str, Any]) -> xr.DataArray:
    dims = [f"{variable}_axis_{axis}" for axis in range(values.ndim - 1)]
    labels = zip(dims, coords.values(), strict=False)
    texts = {dim: list(map(str, given)) for dim, given in labels if given is not None}
    return xr.DataArray(values, texts, ["row", *dims])


def with_provenance(dataset: xr.Dataset, provenance: Provenance) -> xr.Dataset:
    rows, amendments = np.transpose(provenance.starts)
    if amendments.any():
        dataset = dataset.assign(writer_amendment=("writer", amendments))
    return dataset.assign(
        writer_start=("writer", rows),
        writer_token=("writer", np.array(provenance.writers, "S")),
        file_digest=("file", np.array(provenance.files, "S64")),
    ).assign_attrs(experiment=provenance.experiment)


def provenance_of(dataset: xr.Dataset) -> Provenance:
    rows = dataset["writer_start"]
    amendments = dataset.get("writer_amendment", 0 * rows)
    return Provenance(
        dataset.attrs["experiment"],
        tuple(zip(rows.values.tolist(), amendments.values.tolist(), strict=True)),
        tuple(dataset["writer_token"].values.astype(str).tolist()),
        tuple(dataset["file_digest"].values.astype(str).tolist()),
    )


def amendments_in(dataset: xr.Dataset) -> np.ndarray:
    """The number of the last amendment to each row, or 0."""
    if "amendment" in dataset:
        return dataset["amendment"].values
    return np.broadcast_to(0, dataset.sizes["row"])


def moment_of(dataset: xr.Dataset) -> Moment:
    return dataset.sizes["row"], int(amendments_in(dataset).max(initial=0))


def retired_in(dataset: xr.Dataset) -> list[str]:
    flags = dataset["retired"].values if "retired" in dataset else np.empty(0)
    return dataset["arm"].values[np.flatnonzero(flags)].tolist()


def stored_outcomes(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    return {name: dataset[name] for name in json.loads(dataset.attrs["outcomes"])}


def stored_contexts(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    return {v.attrs["name"]: v for v in dataset.values() if "name" in v.attrs}


def from_dataset(dataset: xr.Dataset, problem: Problem, discount: float) -> Log:
    """Check a log against a problem, which need not be the one that it was made under."""
    log, (n_rows, n_amendments) = Log(problem, discount), moment_of(dataset)
    if n_rows:
        columns = _columns(dataset, problem)
        columns["period"] = dataset["period"].values.astype(np.int64)
        if "propensity" in dataset:
            columns["propensity"] = dataset["propensity"].values
        if n_amendments:
            columns["amendment"] = amendments_in(dataset).astype(float)
        log.stage(columns)
    if "id" in dataset:
        log.ids, _ = log.ids.placed(Texts.of(pa.array(dataset["id"].values, pa.large_string())), 0)
        if log.ids.n < n_rows:
            raise DataError("The history is damaged: two of its rows have one id.")
    known = [problem.arms.by_text.get(label) for label in retired_in(dataset)]
    log.retire(*(problem.arms.labels[position] for position in known if position is not None))
    log.end, log.n_amendments = (n_rows, int(dataset.attrs["periods"])), n_amendments
    log.provenance = provenance_of(dataset)
    return log


def _columns(dataset: xr.Dataset, problem: Problem) -> Columns:
    labels, seen = dataset["arm"].values.tolist(), dataset["arm_index"].values
    positions = np.array([problem.arms.by_text.get(label, -1) for label in labels])
    if lost := [labels[i] for i in np.flatnonzero(np.bincount(seen)) if positions[i] < 0]:
        raise DataError(
            f"The history has rewards for the arms {listing(lost)}, which the model lacks. "
            "Keep them in the model, and call retire() to stop playing them."
        )
    contexts = [_context(dataset, name, problem.contexts) for name in problem.contexts.names]
    rows = Rows(
        positions[seen],
        _outcomes(dataset, problem),
        problem.contexts.check(problem.contexts.layout.join(contexts, seen.shape)),
        dataset["repeats"].values.astype(float),
    )
    others = dataset.drop_vars(list(stored_outcomes(dataset)))
    if "trials" in others:
        given = {name: others[name].values.astype(float) for name in totals.NAMES if name in others}
        return totals.from_totals(problem, rows, [*problem.outcomes.names, "trials"], **given)
    problem.outcomes.check(rows)
    return columns_of(rows)


def _outcomes(dataset: xr.Dataset, problem: Problem) -> np.ndarray:
    """One that the history never had is missing in every row."""
    outcomes, stored = problem.outcomes, stored_outcomes(dataset)
    if stored.keys().isdisjoint(outcomes.names):
        raise DataError(
            f"The history has the outcomes {listing(list(stored))}, and the model has "
            f"{listing(outcomes.names)}. Name them alike, or give the history to a new bandit's "
            "update_from, with the columns named in reward=."
        )
    arrays = [
        _aligned(f"outcome {name!r}", stored[name], outcomes.coords[name], shape)
        if name in stored
        else np.array(np.nan)
        for name, shape in outcomes.layout.shapes.items()
    ]
    return outcomes.layout.join(arrays, (dataset.sizes["row"],))


def _context(dataset: xr.Dataset, name: str, contexts: Contexts) -> np.ndarray:
    if (stored := stored_contexts(dataset).get(name)) is None:
        raise DataError(f"The model needs the context {name!r}, which the history did not record.")
    values = _aligned(
        f"context {name!r}", stored, contexts.coords[name], contexts.layout.shapes[name]
    )
    theirs = IndexLabels(*json.loads(stored.attrs["indexes"]))
    return contexts.indexed[name].translate(name, values, theirs)


def _aligned(
    what: str, values: xr.DataArray, coords: Mapping[str, Any], shape: tuple[int, ...]
) -> np.ndarray:
    """With its labels in the model's order."""
    for dim, wanted in zip(values.dims[1:], coords.values(), strict=False):
        if wanted is not None and dim in values.coords:
            labels = list(map(str, wanted))
            if unknown := [label for label in labels if label not in values.indexes[dim]]:
                raise DataError(f"The history has no values of the {what} for {listing(unknown)}.")
            values = values.sel({dim: labels}) if len(labels) == values.sizes[dim] else values
    if values.shape[1:] != shape:
        raise DataError(
            f"The {what} has shape {values.shape[1:]} in the history, but {shape} in the model."
        )
    return values.values
