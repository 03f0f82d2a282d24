"""Send a model to another process."""

import cloudpickle
import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.logprob.abstract import _logcdf, _logprob
from pytensor.graph.traversal import toposort

_DISPATCHERS = (_logprob, _logcdf, _support_point, _change_dist_size)


def dump_model(model: pm.Model) -> bytes:
    # A CustomDist keeps its functions in PyMC's dispatch tables, which pickling would leave behind.
    ops = [node.op for node in toposort(model.basic_RVs)]
    kinds = dict.fromkeys(
        type(op) for op in ops if isinstance(op, CustomDistRV | CustomSymbolicDistRV)
    )
    entries = [
        (position, kind, dispatcher.registry[kind])
        for position, dispatcher in enumerate(_DISPATCHERS)
        for kind in kinds
        if kind in dispatcher.registry
    ]
    return cloudpickle.dumps((model, entries))


def load_model(dumped: bytes) -> pm.Model:
    model, entries = cloudpickle.loads(dumped)
    for position, kind, function in entries:
        _DISPATCHERS[position].register(kind, function)
    return model
