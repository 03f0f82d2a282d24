"""A progress bar, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar(description: str, total: int, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it."""
    if not is_shown:
        yield lambda steps: None
        return
    with Progress(
        console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False
    ) as progress:
        yield partial(progress.advance, progress.add_task(description, total=total))
