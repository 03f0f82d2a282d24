"""Draw from a truncated distribution by rejection, without the Scan that PyMC would use.

A Scan over random draws cannot be vectorised, and one draw at a time is a hundred times slower.
"""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Op
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.errors import ModelError
from bayesbandit.graph.reference import Reference

# About a tenth of a second of draws, which is also as many as are held at once.
_MOST_TRIES = 1_000_000


def is_drawn_by_rejection(op: Op) -> bool:
    return isinstance(op, TruncatedRV) and any(
        isinstance(node.op, Scan) for node in op.fgraph.apply_nodes
    )


class RejectionRV(RandomVariable):
    """Takes the parameters of ``base``, and then the lower and upper limits."""

    __props__ = (*RandomVariable.__props__, "base")

    def __init__(self, base: Op, **properties: Any) -> None:
        self.base = base
        signature = ",".join(["()"] * (len(base.ndims_params) + 2)) + "->()"
        super().__init__(**{"name": "truncated", "signature": signature} | properties)

    @staticmethod
    def suits(base: Op) -> bool:
        return not (isinstance(base, CustomSymbolicDistRV) or any(base.ndims_params))

    @cached_property
    def _draw(self) -> Callable[..., np.ndarray]:
        """One draw of the base for each element of its parameters, which are vectors."""
        if isinstance(self.base, RandomVariable):
            return lambda rng, size, *parameters: self.base.rng_fn(rng, *parameters, (size,))
        inputs = [pt.dvector() for _ in self.base.ndims_params]
        reference = Reference(inputs, [self.base.rv_op(*inputs)])
        return lambda rng, size, *parameters: reference(rng, *np.array(parameters, float))[0]

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        *given, size = arguments
        shape = np.broadcast_shapes(size or (), *map(np.shape, given))
        *parameters, lower, upper = (np.broadcast_to(value, shape).ravel() for value in given)
        draws, waiting, tries = np.empty(len(lower)), np.arange(len(lower)), 1
        in_vain = 0
        while len(waiting):
            if in_vain > _MOST_TRIES:
                raise ModelError(
                    "A truncated distribution keeps too little of its mass to be drawn. "
                    "Widen its limits."
                )
            batch = (max(min(tries, _MOST_TRIES // len(waiting)), 1), len(waiting))
            tried = self._draw(
                rng, prod(batch), *(np.tile(p[waiting], batch[0]) for p in parameters)
            ).reshape(batch)
            fits = (lower[waiting] <= tried) & (tried <= upper[waiting])
            draws[waiting] = tried[fits.argmax(axis=0), np.arange(len(waiting))]
            waiting, tries = waiting[~fits.any(axis=0)], tries + batch[0]
            in_vain = 0 if fits.any() else in_vain + fits.size
        return draws.reshape(shape)
