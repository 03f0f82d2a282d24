"""A log by labels and names, free of any one problem's layout: to save, or to change models."""

import json

import numpy as np
import xarray as xr

from bayesbandit.errors import DataError
from bayesbandit.log.provenance import Provenance
from bayesbandit.log.record import OPTIONAL, Log, columns_of
from bayesbandit.problem.arms import listing
from bayesbandit.problem.contexts import Contexts
from bayesbandit.problem.indices import IndexLabels
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.rows import Rows

_CONTEXT_PREFIX = "context_"


def to_dataset(log: Log) -> xr.Dataset:
    problem = log.problem
    columns = {"arm_index": log["arm"].astype(np.int32)} | log.flat_columns()
    dataset = xr.Dataset(
        {name: ("row", values) for name, values in columns.items()},
        {"arm": list(problem.arms.by_text)},
        {"periods": log.end[1], "outcomes": json.dumps(problem.outcomes)},
    )
    dataset = with_provenance(dataset, log.provenance)
    if log.retired:
        dataset["retired"] = "arm", (~log.active).astype(np.int8)
    named = problem.contexts.layout.named(log["contexts"])
    for position, (name, values) in enumerate(named.items()):
        variable = f"{_CONTEXT_PREFIX}{position}"
        dims = [f"{variable}_axis_{axis}" for axis in range(values.ndim - 1)]
        labels = zip(dims, problem.contexts.coords[name].values(), strict=False)
        coords = {dim: list(map(str, given)) for dim, given in labels if given is not None}
        attrs = {"name": name, "indexes": json.dumps(problem.contexts.indexed[name])}
        dataset[variable] = xr.DataArray(values, coords, ["row", *dims], attrs=attrs)
    return dataset


def with_provenance(dataset: xr.Dataset, provenance: Provenance) -> xr.Dataset:
    return dataset.assign(
        writer_start=("writer", list(provenance.starts)),
        writer_token=("writer", np.array(provenance.writers, "S")),
        file_digest=("file", np.array(provenance.files, "S64")),
    ).assign_attrs(experiment=provenance.experiment)


def provenance_of(dataset: xr.Dataset) -> Provenance:
    return Provenance(
        dataset.attrs["experiment"],
        tuple(dataset["writer_start"].values.tolist()),
        tuple(dataset["writer_token"].values.astype(str).tolist()),
        tuple(dataset["file_digest"].values.astype(str).tolist()),
    )


def from_dataset(dataset: xr.Dataset, problem: Problem, discount: float) -> Log:
    """Check a log against a problem, which need not be the one that it was made under."""
    labels, seen = dataset["arm"].values.tolist(), dataset["arm_index"].values
    positions = np.array([problem.arms.by_text.get(label, -1) for label in labels])
    if lost := [labels[i] for i in np.unique(seen) if positions[i] < 0]:
        raise DataError(
            f"The history has rewards for the arms {listing(lost)}, which the model lacks. "
            "Keep them in the model, and call retire() to stop playing them."
        )
    contexts = [_context(dataset, name, problem.contexts) for name in problem.contexts.names]
    rows = Rows(
        positions[seen],
        np.column_stack([dataset[name].values for name in problem.outcomes]),
        problem.contexts.layout.join(contexts, seen.shape),
        dataset["repeats"].values.astype(float),
    )
    if len(rows):
        problem.contexts.check(rows.contexts)
        problem.support.check(rows)
    log = Log(problem, discount)
    others = {name: dataset[name].values for name in ("period", *OPTIONAL) if name in dataset}
    others |= {"id": others["id"].astype(object)} if "id" in others else {}
    log.stage(columns_of(rows) | others)
    known = [problem.arms.by_text.get(label) for label in retired_in(dataset)]
    log.retire(*(problem.arms.labels[position] for position in known if position is not None))
    log.end, log.provenance = (len(rows), int(dataset.attrs["periods"])), provenance_of(dataset)
    return log


def retired_in(dataset: xr.Dataset) -> list[str]:
    flags = dataset["retired"].values if "retired" in dataset else []
    return dataset["arm"].values[np.flatnonzero(flags)].tolist()


def stored_contexts(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    return {
        v.attrs["name"]: v for key, v in dataset.items() if str(key).startswith(_CONTEXT_PREFIX)
    }


def _context(dataset: xr.Dataset, name: str, contexts: Contexts) -> np.ndarray:
    shape = contexts.layout.shapes[name]
    if not dataset.sizes["row"]:
        return np.empty((0, *shape))
    if (values := stored_contexts(dataset).get(name)) is None:
        raise DataError(f"The model needs the context {name!r}, which the history did not record.")
    for dim, wanted in zip(values.dims[1:], contexts.coords[name].values(), strict=False):
        if wanted is not None and dim in values.coords:
            labels = list(map(str, wanted))
            if unknown := [label for label in labels if label not in values.indexes[dim]]:
                raise DataError(
                    f"The history has no values of the context {name!r} for {listing(unknown)}."
                )
            values = values.sel({dim: labels}) if len(labels) == values.sizes[dim] else values
    if values.shape[1:] != shape:
        raise DataError(
            f"The context {name!r} has shape {values.shape[1:]} in the history, "
            f"but {shape} in the model."
        )
    theirs = IndexLabels(*json.loads(values.attrs["indexes"]))
    return contexts.indexed[name].translate(name, values.values, theirs)
