"""What leaves the process: files, and signs of progress on standard error.

A file is always either the old one or the new one, whole.
"""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

# The seconds that work may take before it shows itself.
_PATIENCE = 2.0
_display = threading.Lock()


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


@contextmanager
def progress_bar(description: str, total: int, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it."""
    progress = _progress(Console(stderr=True))
    with _claiming_display(), progress if is_shown else nullcontext():
        yield partial(progress.advance, progress.add_task(description, total=total))


@contextmanager
def spinner(description: str) -> Iterator[None]:
    """Shown in a terminal or a notebook while work of unknown length drags on, and then removed."""
    console = Console(stderr=True)
    can_redraw = find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    with _claiming_display() as is_free:
        if not (can_redraw and is_free):
            yield
            return
        columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
        progress = _progress(console, *columns, transient=True)
        progress.add_task(description)
        (timer := threading.Timer(_PATIENCE, progress.start)).start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if progress.live.is_started:
                progress.stop()


@contextmanager
def _claiming_display() -> Iterator[bool]:
    """Work within other work shows nothing of its own."""
    is_free = _display.acquire(blocking=False)
    try:
        yield is_free
    finally:
        if is_free:
            _display.release()


def _progress(console: Console, *columns: Any, transient: bool = False) -> Progress:
    return Progress(
        *columns, console=console, transient=transient, redirect_stdout=False, redirect_stderr=False
    )
