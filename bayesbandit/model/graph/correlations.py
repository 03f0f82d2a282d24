"""Draw LKJ factors without the Scan that PyMC would use, so that they can be drawn in bulk."""

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.multivariate import LKJCorrRV, _LKJCholeskyCovRV
from pytensor.graph import Apply, Variable

LKJ = LKJCorrRV | _LKJCholeskyCovRV


def draw_lkj(node: Apply, inputs: list[Variable], shape: tuple[int, ...]) -> list[Variable]:
    """What the node gives for these inputs: the next generator, and a draw of this shape."""
    if isinstance(node.op, LKJCorrRV):
        return _correlation_factor(inputs[0], inputs[-1].squeeze(), shape)
    rng, n, eta, deviations = inputs
    n = n.data.item()
    rng, factor = _correlation_factor(rng, eta.squeeze(), (*shape[:-1], n, n))
    return [rng, (deviations[..., None] * factor)[..., *np.tril_indices(n)]]


def _correlation_factor(rng: Variable, eta: Variable, shape: tuple[int, ...]) -> list[Variable]:
    """Row i is i standard normals and then a χ with 2η + n - 1 - i degrees, scaled to length 1."""
    n = shape[-1]
    rng, below = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
    degrees = 2 * eta + np.arange(n - 1.0, -1, -1)
    rng, squares = pt.random.gamma(
        degrees / 2, scale=2.0, size=shape[:-1], rng=rng, return_next_rng=True
    )
    rows = below * np.tri(n, k=-1) + pt.sqrt(squares)[..., None] * np.eye(n)
    return [rng, rows / pt.sqrt((rows**2).sum(axis=-1, keepdims=True))]
