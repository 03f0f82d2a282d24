"""Carry location-scale variables along when their hyperparameters move.

In the funnel of a centred hierarchy, the spread can grow only if every arm moves with it. Holding
(θ - location) / scale fixed makes that one step, as if the model had been written non-centred.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesbandit.model.bandit_model import BanditModel
from bayesbandit.model.families import is_discrete, parameters_of
from bayesbandit.model.graph.program import compile_batched
from bayesbandit.model.graph.simplify import depends_on, simplify
from bayesbandit.model.prior import Prior

# Their last two parameters are the location and scale of the unconstrained variable.
_LOCATION_SCALE = (pm.Normal, pm.LogNormal, pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic)


class Rescaling:
    """``drivers`` marks the free coordinates that the carried variables hang on."""

    def __init__(self, model: BanditModel) -> None:
        prior = model.derive(Prior)
        self._layout = prior.layout
        proposed = [variable.type() for variable in prior.free]
        moved = dict(zip(prior.free, proposed, strict=True))
        log_jacobian, hung_on, carried = pt.constant(0.0, dtype="float64"), [], set()
        for rv, free in zip(model.latents, prior.free, strict=True):
            if not isinstance(rv.owner.op, _LOCATION_SCALE):
                continue
            location, scale = simplify(model.plain(parameters_of(rv)[-2:]), prior.constrained)
            if depends_on([location, scale], prior.free):
                new_location, new_scale = simplify([location, scale], moved)
                moved[free] = new_location + (free - location) * new_scale / scale
                log_jacobian += (pt.log(new_scale / scale) + np.zeros(free.type.shape)).sum()
                hung_on += [location, scale]
                carried.add(free)

        self.drivers = np.zeros(prior.layout.size, dtype=bool)
        for rv, free in zip(model.latents, prior.free, strict=True):
            is_driver = free not in carried and not is_discrete(rv) and depends_on(hung_on, [free])
            self.drivers[prior.layout.slices[rv.name]] = is_driver
        if self.drivers.any():
            inputs = dict.fromkeys([*prior.free, *proposed], (None,))
            self._program = compile_batched(inputs, simplify([log_jacobian, *moved.values()]))

    def __call__(self, current: np.ndarray, proposed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Complete a proposal, shaped (n, free coordinate). Also gives its log Jacobian."""
        split = self._layout.split
        log_jacobian, *moved = self._program(*split(current), *split(proposed))
        return self._layout.join(moved, (len(current),)), log_jacobian
