"""Signs of progress, on standard error."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

# The seconds that work may take before it shows itself.
_PATIENCE = 2.0
_display = threading.Lock()


@contextmanager
def progress_bar(description: str, total: int, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it."""
    with _claiming_display():
        if not is_shown:
            yield lambda steps: None
            return
        with _progress(Console(stderr=True)) as progress:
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
