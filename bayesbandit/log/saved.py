"""The file that ``Bandit.save`` writes: netCDF, with the log at its root and caches in groups.

HDF5 has no checksum for text or attributes, and may crash on damage. So a SHA-256 of all its bytes
follows them, where readers of netCDF do not look.
"""

import hashlib
import io
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayesbandit import output
from bayesbandit.errors import DataError
from bayesbandit.log.merging import merged
from bayesbandit.log.provenance import KEYS, Provenance
from bayesbandit.log.record import History, Log
from bayesbandit.log.stored import from_dataset, with_provenance

FORMAT = "bayesbandit"
FORMAT_VERSION = 2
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
    root = groups["/"].assign_attrs(format=FORMAT, format_version=FORMAT_VERSION)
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
        for old in range(version, FORMAT_VERSION):
            root = _MIGRATIONS[old](root)
        history = from_dataset(root)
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
        return merged(log, Log.of(history, log.problem, log.discount)), not log.has_room_for(
            history
        )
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


_MIGRATIONS: dict[int, Callable[[xr.Dataset], xr.Dataset]] = {1: _from_version_1}
