"""Every private name of PyMC's that we use, so that a new release breaks one file at most."""

from collections.abc import Mapping

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, default_not_implemented
from pymc.distributions.distribution import _support_point
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV
from pymc.distributions.shape_utils import _change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _icdf, _logccdf, _logcdf, _logprob
from pymc.model.fgraph import ModelFreeRV, model_from_fgraph
from pytensor.compile import SharedVariable
from pytensor.graph import FunctionGraph, Op, Variable
from pytensor.graph.replace import clone_replace

AnyMixtureRV, LKJCholeskyCovRV = _BaseMixtureRV, _LKJCholeskyCovRV

default_transform = _default_transform
register_logp = _logprob.register

DISPATCHERS = (
    *(_logprob, _logcdf, _logccdf, _icdf),
    *(_support_point, _change_dist_size, _default_transform),
)
"""The tables in which PyMC keeps a distribution's functions."""


def has_default_transform(model: pm.Model, rv: Variable) -> bool:
    """If so, its transform constrains it no more than its distribution does."""
    own, default = model.rvs_to_transforms[rv], default_transform(rv.owner.op, rv)
    codes = [getattr(getattr(t, "args_fn", None), "__code__", None) for t in (own, default)]
    return type(own) is type(default) and codes[0] == codes[1]


def print_name(op: Op) -> str:
    return str(op._print_name[0])


def lacks_random(op: Op) -> bool:
    """Whether this is a CustomDist that was given no way to draw."""
    name = getattr(op._random_fn, "__qualname__", "") if isinstance(op, CustomDistRV) else ""
    return name.startswith(default_not_implemented.__name__)


def model_with(graph: FunctionGraph, replacements: Mapping[Variable, Variable]) -> pm.Model:
    """The model that ``graph`` came from, rebuilt with replacements whose shapes are sharper."""
    outputs = clone_replace(graph.outputs, dict(replacements), rebuild_strict=False)
    rebuilt = FunctionGraph(outputs=outputs, clone=False)
    rebuilt._coords = graph._coords
    rebuilt._dim_lengths = {
        dim: pt.constant(length.get_value()) if isinstance(length, SharedVariable) else length
        for dim, length in graph._dim_lengths.items()
    }
    for node in [node for node in rebuilt.apply_nodes if isinstance(node.op, ModelFreeRV)]:
        (rv, value), transform = node.inputs, node.op.transform
        like = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
        rebuilt.replace(value, like.type(value.name), import_missing=True)
    return model_from_fgraph(rebuilt, mutate_fgraph=True)
