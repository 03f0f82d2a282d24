"""The file that ``Bandit.save`` writes: netCDF, with the log at its root and caches in groups."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xarray as xr

from bayesbandit.errors import DataError
from bayesbandit.files import locked, replace
from bayesbandit.log.labelled import (
    amendments_in,
    moment_of,
    provenance_of,
    retired_in,
    stored_contexts,
    stored_outcomes,
    with_provenance,
)
from bayesbandit.log.provenance import Provenance
from bayesbandit.log.record import changed_since
from bayesbandit.schema.arms import listing

FORMAT = "bayesbandit"
FORMAT_VERSION = 2
_ROOM = 1.25  # A growing buffer takes an eighth more than it holds, and HDF5 adds its indexes.

_log = logging.getLogger("bayesbandit")


def write(path: str | os.PathLike[str], groups: dict[str, xr.Dataset], overwrite: bool) -> None:
    log = groups["/"].assign_attrs(format=FORMAT, format_version=FORMAT_VERSION)
    # HDF5 has no checksum for what is empty, or for text of varying length.
    checksums = {
        group: {n: {"fletcher32": True} for n, a in data.items() if a.size and a.dtype != object}
        for group, data in groups.items()
    }
    # HDF5 can crash the process when a write fails, so it only ever writes to memory.
    tree = xr.DataTree.from_dict(groups | {"/": log})
    np.empty(int(_ROOM * tree.nbytes), np.uint8)  # If that would run out, this raises instead.
    content = tree.to_netcdf(engine="h5netcdf", encoding=checksums)
    with locked(path) as target:
        is_at_stake = not overwrite and target.exists() and target.stat().st_size > 0
        if kept := replace(target, content, is_at_stake and not _is_superseded(target, log)):
            _log.warning("%s held other data, which is kept as %s.", target.name, kept.name)


def read(path: str | os.PathLike[str]) -> dict[str, xr.Dataset]:
    """The groups by their paths, in the present format."""
    path = Path(path).expanduser()
    with _opened(path) as groups:
        groups = {name: dataset.load() for name, dataset in groups.items()}
    with naming_damage(path):
        _check(groups["/"])
    return groups


@contextmanager
def naming_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, TypeError) as error:
        raise DataError(f"{path} is damaged: a part is missing or invalid ({error}).") from None


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, xr.Dataset]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with path.open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf", phony_dims="sort") as tree:
                if str(tree.attrs.get("format")) != FORMAT:
                    raise DataError(f"{path} was not written by Bandit.save.")
                if (version := int(tree.attrs["format_version"])) > FORMAT_VERSION:
                    raise DataError(
                        f"{path} has format version {version}, and this release reads up to "
                        f"version {FORMAT_VERSION}. Upgrade bayesbandit to open it."
                    )
                groups = {node.path: node.to_dataset(inherit=False) for node in tree.subtree}
                for old in range(version, FORMAT_VERSION):
                    groups["/"] = _MIGRATIONS[old](groups["/"])
                yield groups
        except DataError:
            raise
        except (OSError, ValueError, KeyError, RuntimeError):
            raise DataError(
                f"{path} is not a whole netCDF file: it is cut short, damaged or of another kind."
            ) from None


def _is_superseded(target: Path, log: xr.Dataset) -> bool:
    """Whether the log holds all that the file does. Raises if the two have parted ways."""
    try:
        with _opened(target) as groups:
            old = groups["/"]
            theirs, amendments, retired = provenance_of(old), amendments_in(old), retired_in(old)
            end, parts = moment_of(old), _parts(old)
    except (DataError, PermissionError):
        return False
    if theirs.experiment != (own := provenance_of(log)).experiment:
        return False
    shared = own.last_in_common(moment_of(log), theirs, end)
    if n_lacking := changed_since(shared, amendments).sum():
        new = f"history[{shared[0]}:]"
        if moment_of(log)[1] > shared[1]:
            new = f"view().log.to_frame(since={shared})"
        raise DataError(
            f"{target.name} holds {n_lacking:,} rows that this bandit lacks, so nothing was "
            "saved. To merge them: merged = bayesbandit.load(path, model); "
            f"merged.update_from(bandit.{new}); merged.retire(*bandit.retired); merged.save(path); "
            "and go on with merged. To discard them, pass overwrite=True."
        )
    if revived := sorted(
        set(retired).intersection(log["arm"].values.tolist()) - set(retired_in(log))
    ):
        raise DataError(
            f"{target.name} has retired {listing(revived)}, which this bandit still plays, so "
            "nothing was saved. Call retire() here too or, to undo that, pass overwrite=True."
        )
    # A new model may have dropped a context or an outcome.
    return not end[0] or parts <= _parts(log)


def _parts(log: xr.Dataset) -> set[str]:
    return {*stored_contexts(log), *stored_outcomes(log)}


def _check(log: xr.Dataset) -> None:
    limits = {
        "arm_index": (0, log.sizes["arm"]),
        "repeats": (0, np.inf),
        "period": (0, log.attrs["periods"]),
    }
    for name, (least, beyond) in limits.items():
        values = log[name].values
        if values.dtype.kind != "i" or not np.all((least <= values) & (values < beyond)):
            raise KeyError(name)
    outcomes = stored_outcomes(log).values()
    if any(o.dims[:1] != ("row",) for o in outcomes) or np.any(np.diff(log["period"].values) < 0):
        raise KeyError("the order of the history")
    provenance_of(log)


def _from_version_1(log: xr.Dataset) -> xr.Dataset:
    seed = log.attrs["seed"]
    # Only its seed names the experiment, and only the random state tells two saves of it apart.
    state = json.loads(log.attrs["random_state"]).get("state", {}).get("state")
    log = with_provenance(
        log, Provenance(f"seed {seed}", ((0, 0),), (f"{state} {log.sizes['row']}",))
    )
    for context in stored_contexts(log).values():
        context.attrs["indexes"] = json.dumps([{}, False])
    # A seed that nobody chose had 128 random bits, and all but one in ten million have over 104.
    return log.assign_attrs(outcomes='["reward"]', is_seeded=int(int(seed).bit_length() <= 104))


_MIGRATIONS: dict[int, Callable[[xr.Dataset], xr.Dataset]] = {1: _from_version_1}
