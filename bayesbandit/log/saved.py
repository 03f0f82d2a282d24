"""The file that ``Bandit.save`` writes: netCDF, with the log at its root and caches in groups.

HDF5 has no checksum for text or attributes, and may crash on damage. So a SHA-256 of all its bytes
follows them, where readers of netCDF do not look.
"""

import hashlib
import io
import json
import logging
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayesbandit import output
from bayesbandit.errors import DataError
from bayesbandit.log.changes import merge
from bayesbandit.log.provenance import KEYS, Provenance, Source
from bayesbandit.log.reading import EXACT
from bayesbandit.log.record import History, Log
from bayesbandit.schema.clock import Clock
from bayesbandit.schema.fields import TOTALS, Field, Fields
from bayesbandit.schema.labels import Arms, Labels
from bayesbandit.schema.schema import Schema

_ALONG_ROWS = {"arm": "arm_index"} | {
    name: name for name in ("repeats", "period", "time", "id", "propensity", "amendment", *TOTALS)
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
    if history.clock != Clock():
        dataset.attrs["clock"] = json.dumps(history.clock)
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
    for name, beyond in {"arm": len(schema.arms), "repeats": np.inf, "period": periods}.items():
        if given[name].dtype.kind != "i" or np.any((given[name] < 0) | (given[name] >= beyond)):
            raise KeyError(name)
    kinds = {"id": object} | dict.fromkeys(["arm", "period", "amendment"], np.int64)
    given = {name: values.astype(kinds.get(name, float)) for name, values in given.items()}
    for name, fields, arrays in [
        ("outcomes", schema.outcomes, outcomes),
        ("contexts", schema.contexts, contexts),
    ]:
        given[name] = fields.layout.join([a.values for a in arrays.values()], given["arm"].shape)
    flags = dataset["retired"].values if "retired" in others else np.empty(0)
    retired: list[Hashable] = [schema.arms.labels[i] for i in np.flatnonzero(flags)]
    parts = json.loads(dataset.attrs.get("clock", "[]"))
    clock = Clock(*(tuple(part) if isinstance(part, list) else part for part in parts))  # type: ignore[arg-type]
    if not clock.kind and np.any(given["period"][1:] < given["period"][:-1]):
        raise KeyError("the order of the history")
    return History(schema, given, periods, n_amendments, retired, _provenance(dataset), clock)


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
        file_used=("file", used.astype("S20")),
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
        levels = Labels(name, next(iter(indexes.values()))) if is_certain else None
        fields.append(Field(kind, name, array.shape[1:], coords, levels=levels, indexes=indexes))
    return Fields(fields)


def _narrowed(counts: np.ndarray) -> np.ndarray:
    """A file is built in memory, so a long log needs small integers. Those have no NaN."""
    largest = np.abs([counts.min(initial=0), counts.max(initial=0)]).max()
    return counts.astype(np.min_scalar_type(-1 - int(largest))) if largest < EXACT else counts


FORMAT = "bayesbandit"
FORMAT_VERSION = 3
_ROOM = 1.25  # A growing buffer takes an eighth more than it holds, and HDF5 adds its indexes.
_MARK = b"bayesbandit sha256 "
_TRAILER = len(_MARK) + hashlib.sha256().digest_size

_log = logging.getLogger("bayesbandit")


class Saved(NamedTuple):
    """A file's history, the attributes of its root, and its other groups by their paths."""

    path: Path
    history: History
    attrs: dict[str, Any]
    groups: dict[str, xr.Dataset]


def write(target: Path, groups: dict[str, xr.Dataset], keep_old: bool) -> bytes:
    """To a path that is ``locked``. Returns the checksum."""
    # Version 3 adds only the clock, so a file without one still opens in releases that know 2.
    version = FORMAT_VERSION - ("clock" not in groups["/"].attrs)
    root = groups["/"].assign_attrs(format=FORMAT, format_version=version)
    # HDF5 can crash the process when a write fails, so it only ever writes to memory.
    tree = xr.DataTree.from_dict(groups | {"/": root})
    np.empty(int(_ROOM * tree.nbytes), np.uint8)  # If that would run out, this raises instead.
    content = tree.to_netcdf(engine="h5netcdf")
    checksum = _checksum(content)
    if kept := output.replace(target, content, checksum, keep_old=keep_old):
        _log.warning("%s held other data, which is kept as %s.", target.name, kept.name)
    return checksum


def read(path: str | os.PathLike[str]) -> Saved:
    """In the present format."""
    if not (path := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    content = path.read_bytes()
    checksum = content[-_TRAILER:] if content[-_TRAILER:].startswith(_MARK) else b""
    try:
        if checksum and checksum != _checksum(memoryview(content)[:-_TRAILER]):
            raise ValueError
        with xr.open_datatree(io.BytesIO(content), engine="h5netcdf", phony_dims="sort") as tree:
            groups = {node.path: node.to_dataset(inherit=False).load() for node in tree.subtree}
    except (OSError, ValueError, KeyError, RuntimeError):
        raise DataError(
            f"{path} is not a whole netCDF file: it is cut short, damaged or of another kind."
        ) from None
    if str((root := groups.pop("/")).attrs.get("format")) != FORMAT:
        raise DataError(f"{path} was not written by Bandit.save.")
    with naming_damage(path):
        version = int(root.attrs["format_version"])
    if version > FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade bayesbandit to open it."
        )
    with naming_damage(path):
        # Each later version has only added parts.
        history = from_dataset(root := _from_version_1(root) if version == 1 else root)
    provenance = replace(history.provenance, checksum=checksum)
    return Saved(path, history._replace(provenance=provenance), root.attrs, groups)


def reconciled(target: Path, log: Log) -> tuple[Log, bool]:
    """The log with whatever the file holds beside it, and whether the file must be kept."""
    if not (target.exists() and target.stat().st_size):
        return log, False
    try:
        with target.open("rb") as file:
            file.seek(max(target.stat().st_size - _TRAILER, 0))
            if file.read() == log.provenance.checksum:
                return log, False
        history = read(target).history
    except (DataError, PermissionError):
        return log, True
    if history.provenance.experiment != log.provenance.experiment:
        return log, True
    try:
        merge(log, both := Log.of(history, log.problem, log.discount))
        return both, not log.has_room_for(history)
    except DataError as error:
        raise DataError(
            f"Nothing was saved, since this bandit cannot be merged with {target.name}: "
            f"{error.problem.rstrip('.')}. To discard what the file holds, pass overwrite=True."
        ) from None


@contextmanager
def naming_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, TypeError) as error:
        raise DataError(f"{path} is damaged: a part is missing or invalid ({error}).") from None


def _checksum(content: bytes | memoryview) -> bytes:
    return _MARK + hashlib.sha256(content).digest()


def _from_version_1(log: xr.Dataset) -> xr.Dataset:
    seed = log.attrs["seed"]
    # Nothing says which rows two such files share, so each is an experiment of its own.
    state = json.loads(log.attrs["random_state"])["state"]["state"]
    name = f"seed {seed} {state} {log.sizes['row']}"
    log = with_provenance(log, Provenance(name, (((0, 0), state % KEYS),)))
    # A seed that nobody chose had 128 random bits, and all but one in ten million have over 104.
    return log.assign_attrs(outcomes='["reward"]', is_seeded=int(int(seed).bit_length() <= 104))
