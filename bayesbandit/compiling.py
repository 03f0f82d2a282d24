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
import numpy as np
from numba.experimental import structref
from numba.extending import register_jitable

from bayesbandit.numerics import LARGEST_EXPONENT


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


@register_jitable(fastmath={"contract"})
def exp(x: float) -> float:
    """For kernels: a loop that calls C's cannot run on whole vectors, and is six times slower.

    It is 2^k times a Taylor series, and right to 14 digits. It is zero for NaN, and never infinite.
    """
    power = min(x, LARGEST_EXPONENT) if x > -LARGEST_EXPONENT else 0.0
    k, series = np.floor(power / np.log(2) + 0.5), 1.0
    for n in range(12, 0, -1):
        series = 1 + series * ((power - k * np.log(2)) * (1 / n))
    bits = np.int64((np.int32(k) + 1023) << 52)
    return series * bits.view(np.float64) if x > -LARGEST_EXPONENT else 0.0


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


def pinned(dispatcher: Any, *example: Any) -> Callable[..., Any]:
    """A kernel for arguments of just these types and layouts, which it then takes on trust.

    Numba needs longer to tell the type of a box than to make a round's draws.
    """
    if numba.config.DISABLE_JIT:
        return dispatcher
    return dispatcher.compile(tuple(map(numba.typeof, example)))


@kernel()
def _box(item: Any) -> Box:
    return Box(item)
