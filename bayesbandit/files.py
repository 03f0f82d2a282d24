"""Write a file so that it is always either the old one or the new one, whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock


def check_destination(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist. Create it first.")
    return target


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields the resolved path, which other writers wait for until the outermost block ends."""
    target = check_destination(path)
    with (lock := FileLock(target.with_name(f".{target.name}.lock"), is_singleton=True)):
        try:
            yield target
        finally:
            # A waiting writer notices that its lock file has gone, and makes another.
            if lock.lock_counter == 1:
                with suppress(OSError):
                    os.unlink(lock.lock_file)


def replace(target: Path, *parts: bytes | memoryview, keep_old: bool = False) -> Path | None:
    """Write to a ``locked`` path. With ``keep_old``, returns where the old file was moved."""
    # Every writer uses the same name, so the next one clears what a killed one left.
    draft, kept = target.with_name(f".{target.name}.tmp"), None
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if keep_old:
            names = (target.with_stem(f"{target.stem}.{number}") for number in count(1))
            kept = target.rename(next(name for name in names if not os.path.lexists(name)))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return kept


def write_whole(path: str | os.PathLike[str], content: bytes | memoryview) -> None:
    with locked(path) as target:
        replace(target, content)
