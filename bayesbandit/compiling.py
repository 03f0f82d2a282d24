"""Compile the small kernels that no model changes, and keep Ctrl-C out of Numba.

Python raises KeyboardInterrupt in whatever Python code runs next. If Numba has called that code,
it crashes, raises something else or carries on. So Numba runs Python only while ``uninterrupted``:
to compile, and to fill a ``Box``. Any other call runs none, provided that the kernel takes only
numbers, arrays and boxes, and returns only numbers.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numba
from numba.experimental import structref


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the end. It costs microseconds, which is too much for every round."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *call: held.append(call))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit``, cached on disk wherever Numba finds a folder that it may write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            dispatcher = numba.njit(cache=True, **options)(function)
        except RuntimeError:
            dispatcher = numba.njit(**options)(function)
        # With NUMBA_DISABLE_JIT it is the plain function.
        if dispatcher is not function:
            dispatcher.compile = uninterrupted()(dispatcher.compile)
        return dispatcher

    return decorate


class Box(structref.StructRefProxy):
    """A Generator or a compiled function, already unpacked, which a kernel reads as ``item``."""

    # The slot itself, in place of a property that would run Python at each call.
    _numba_type_ = structref.StructRefProxy._type  # noqa: SLF001


@structref.register
class _BoxType(numba.types.StructRef):
    pass


structref.define_proxy(Box, _BoxType, ["item"])


@uninterrupted()
def boxed(item: Any, kind: numba.types.Type | None = None) -> Any:
    """``kind`` is the item's type. Left to itself, Numba would compile a box for each function."""
    if numba.config.DISABLE_JIT:
        return SimpleNamespace(item=item)
    return (_box.compile((kind,)) if kind else _box)(item)


@kernel()
def _box(item: Any) -> Box:
    return Box(item)
