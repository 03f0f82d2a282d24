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
from bayesbandit.log.labelled import provenance_of, stored_contexts, with_provenance
from bayesbandit.log.provenance import Provenance

FORMAT = "bayesbandit"
FORMAT_VERSION = 2
# The format has these, and a posterior that ignored them would be wrong.
_NOT_YET_READ = ("sd",)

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
    if unread := [name for name in _NOT_YET_READ if name in groups["/"]]:
        raise DataError(f"{path} uses {unread}, which this release lacks. Upgrade bayesbandit.")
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
            theirs, n_rows = provenance_of(old), old.sizes["row"]
    except (DataError, PermissionError):
        return False
    if theirs.experiment != (own := provenance_of(log)).experiment:
        return False
    if (shared := own.rows_in_common(log.sizes["row"], theirs, n_rows)) < n_rows:
        raise DataError(
            f"{target.name} holds {n_rows - shared:,} rows that this bandit lacks, so nothing was "
            "saved. To merge them: merged = bayesbandit.load(path, model); "
            f"merged.update_from(bandit.history[{shared}:]); merged.save(path); and go on with "
            "merged. To discard them, pass overwrite=True."
        )
    # A new model may have dropped a context.
    return not n_rows or stored_contexts(old).keys() <= stored_contexts(log).keys()


def _check(log: xr.Dataset) -> None:
    limits = {
        "arm_index": (0, log.sizes["arm"]),
        "repeats": (1, np.inf),
        "period": (0, log.attrs["periods"]),
    }
    for name, (least, beyond) in limits.items():
        values = log[name].values
        if values.dtype.kind != "i" or not np.all((least <= values) & (values < beyond)):
            raise KeyError(name)
    outcomes = [log[name] for name in json.loads(log.attrs["outcomes"])]
    if any(o.dims[:1] != ("row",) for o in outcomes) or np.any(np.diff(log["period"].values) < 0):
        raise KeyError("the order of the history")
    provenance_of(log)


def _from_version_1(log: xr.Dataset) -> xr.Dataset:
    seed = log.attrs["seed"]
    # Only its seed names the experiment, and only the random state tells two saves of it apart.
    state = json.loads(log.attrs["random_state"]).get("state", {}).get("state")
    log = with_provenance(log, Provenance(f"seed {seed}", (0,), (f"{state} {log.sizes['row']}",)))
    for context in stored_contexts(log).values():
        context.attrs["indexes"] = json.dumps([{}, False])
    # A seed that nobody chose had 128 random bits, and all but one in ten million have over 104.
    return log.assign_attrs(outcomes='["reward"]', is_seeded=int(int(seed).bit_length() <= 104))


_MIGRATIONS: dict[int, Callable[[xr.Dataset], xr.Dataset]] = {1: _from_version_1}
