"""Send a model to another process."""

import cloudpickle
import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV

from bayesbandit.graph.nodes import all_ops
from bayesbandit.graph.pymc_internals import DISPATCHERS


def dump_model(model: pm.Model) -> bytes:
    # A user's distribution keeps its functions in PyMC's tables, which pickling would leave behind.
    kinds = dict.fromkeys(
        type(op)
        for op in all_ops(model.named_vars.values())
        if isinstance(op, CustomDistRV | CustomSymbolicDistRV)
        or not type(op).__module__.startswith(("pymc.", "pytensor."))
    )
    entries = [
        (position, kind, dispatcher.registry[kind])
        for position, dispatcher in enumerate(DISPATCHERS)
        for kind in kinds
        if kind in dispatcher.registry
    ]
    return cloudpickle.dumps((model, entries))


def load_model(dumped: bytes) -> pm.Model:
    model, entries = cloudpickle.loads(dumped)
    for position, kind, function in entries:
        DISPATCHERS[position].register(kind, function)
    return model
