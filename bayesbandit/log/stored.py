"""A history as the variables of a netCDF file, and back."""

import json
import re
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import xarray as xr

from bayesbandit.log.provenance import KEYS, Provenance, Source
from bayesbandit.log.record import History
from bayesbandit.schema.fields import Field, Fields
from bayesbandit.schema.labels import Arms, Labels
from bayesbandit.schema.names import TOTALS
from bayesbandit.schema.rows import Columns
from bayesbandit.schema.schema import Schema

_ALONG_ROWS = {"arm": "arm_index"} | {
    name: name for name in ("repeats", "period", "id", "propensity", "amendment", *TOTALS)
}
_COUNTS = ("arm", "repeats", "period", "amendment", "trials")
# An outcome is stored under its own name, unless netCDF or the file itself has a use for that.
_FREE_NAME = re.compile(
    r"(?!(arm_index|amendment|retired|row|sampler|settled)$|(context|outcome)_\d|(writer|file)(_|$))"
    r"(?!.*_axis_\d)[A-Za-z]\w*",
    re.ASCII,
)


def to_dataset(history: History) -> xr.Dataset:
    schema, given = history.schema, history.given
    variables = [
        name if _FREE_NAME.fullmatch(name) else f"outcome_{position}"
        for position, name in enumerate(schema.outcomes.names)
    ]
    dataset = xr.Dataset(
        {
            stored: ("row", _narrowed(given[name]) if name in _COUNTS else given[name])
            for name, stored in _ALONG_ROWS.items()
            if name in given
        },
        {"arm": schema.arms.texts},
        {
            "periods": history.periods,
            "amendments": history.n_amendments,
            "outcomes": json.dumps(schema.outcomes.names),
            "outcome_variables": json.dumps(variables),
        },
    )
    if history.retired:
        flags = schema.arms.mask(history.retired)
        dataset["retired"] = "arm", flags.astype(np.int8)
    variables += [f"context_{position}" for position in range(len(schema.contexts))]
    arrays = schema.outcomes.layout.split(given["outcomes"])
    arrays += schema.contexts.layout.split(given["contexts"])
    fields = [*schema.outcomes, *schema.contexts]
    for variable, field, values in zip(variables, fields, arrays, strict=True):
        dims = [f"{variable}_axis_{axis}" for axis in range(len(field.shape))]
        coords = {dim: own.texts for dim, own in zip(dims, field.axes, strict=True) if own}
        attrs = {"name": field.name, "indexes": json.dumps([field.indexes, bool(field.levels)])}
        if field.kind == "outcome":
            values, attrs = _narrowed(values) if field.is_whole else values, {}
        dataset[variable] = xr.DataArray(values, coords, ["row", *dims], attrs=attrs)
    return with_provenance(dataset, history.provenance)


def from_dataset(dataset: xr.Dataset) -> History:
    """It raises KeyError, ValueError or TypeError if a part is missing or invalid."""
    names = json.loads(dataset.attrs["outcomes"])
    variables = json.loads(dataset.attrs.get("outcome_variables", dataset.attrs["outcomes"]))
    outcomes = {name: dataset[variable] for name, variable in zip(names, variables, strict=True)}
    contexts = {own.attrs["name"]: own for own in dataset.values() if "name" in own.attrs}
    schema = Schema(
        Arms(dataset["arm"].values), _fields("outcome", outcomes), _fields("context", contexts)
    )
    others = dataset.drop_vars(variables)
    given = {name: others[own].values for name, own in _ALONG_ROWS.items() if own in others}
    periods, amendments = int(dataset.attrs["periods"]), given.get("amendment", np.zeros(0, int))
    n_amendments = int(dataset.attrs.get("amendments", amendments.max(initial=0)))
    _check(given, {"arm": len(schema.arms), "repeats": np.inf, "period": periods})
    kinds = {"id": object} | dict.fromkeys(["arm", "period", "amendment"], np.int64)
    given = {name: values.astype(kinds.get(name, float)) for name, values in given.items()}
    for name, fields, arrays in [
        ("outcomes", schema.outcomes, outcomes),
        ("contexts", schema.contexts, contexts),
    ]:
        given[name] = fields.layout.join([a.values for a in arrays.values()], given["arm"].shape)
    flags = dataset["retired"].values if "retired" in others else np.empty(0)
    retired: list[Hashable] = [schema.arms.labels[i] for i in np.flatnonzero(flags)]
    return History(schema, given, periods, n_amendments, retired, _provenance(dataset))


def with_provenance(dataset: xr.Dataset, provenance: Provenance) -> xr.Dataset:
    moments, keys = zip(*provenance.runs, strict=True)
    rows, amendments = np.transpose(moments)
    names, digests, used = np.array(provenance.sources, str).reshape(-1, len(Source._fields)).T
    return dataset.assign(
        writer_start=("writer", rows),
        writer_amendment=("writer", amendments),
        writer_token=("writer", np.array([f"{key:x}" for key in keys], "S")),
        file_name=("file", np.strings.encode(names, errors="backslashreplace").astype("S")),
        file_digest=("file", digests.astype("S64")),
        file_used=("file", used.astype("S16")),
    ).assign_attrs(experiment=provenance.experiment, reading=json.dumps(provenance.reading))


def _provenance(dataset: xr.Dataset) -> Provenance:
    def texts(name: str) -> list[str]:
        values = dataset[name].values if name in dataset else [b""] * dataset.sizes["file"]
        return [value.decode() for value in values]

    rows = dataset["writer_start"]
    amendments = dataset.get("writer_amendment", 0 * rows)
    moments = zip(rows.values.tolist(), amendments.values.tolist(), strict=True)
    keys = [int(token.replace(" ", ""), 16) % KEYS for token in texts("writer_token")]
    sources = map(Source, texts("file_name"), texts("file_digest"), texts("file_used"))
    reading = json.loads(dataset.attrs.get("reading", "{}"))
    runs = tuple(zip(moments, keys, strict=True))
    return Provenance(dataset.attrs["experiment"], runs, tuple(sources), reading)


def _fields(kind: str, arrays: dict[str, xr.DataArray]) -> Fields:
    fields = []
    for name, array in arrays.items():
        if array.dims[0] != "row":
            raise KeyError(name)
        coords = {str(d): list(array.indexes[d]) if d in array.coords else None for d in array.dims}
        del coords["row"]
        indexes, is_certain = json.loads(array.attrs.get("indexes", "[{}, false]"))
        field = Field(kind, name, array.shape[1:], coords, indexes=indexes)
        levels = Labels(name, next(iter(indexes.values()))) if is_certain else None
        fields.append(replace(field, levels=levels))
    return Fields(fields)


def _check(given: Columns, limits: dict[str, float]) -> None:
    for name, beyond in limits.items():
        values = given[name]
        if values.dtype.kind != "i" or not np.all((values >= 0) & (values < beyond)):
            raise KeyError(name)
    if np.any(given["period"][1:] < given["period"][:-1]):
        raise KeyError("the order of the history")


def _narrowed(counts: np.ndarray) -> np.ndarray:
    """A file is built in memory, so a long log needs small integers. Those have no NaN."""
    largest = np.abs([counts.min(initial=0), counts.max(initial=0)]).max()
    return counts.astype(np.min_scalar_type(-1 - int(largest))) if largest < 2**53 else counts
