"""Write a ``pymc.dims`` model with ordinary variables, which is how PyMC itself runs one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.model.fgraph import remove_view_rewrite
from pytensor.compile import SharedVariable, view_op
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Constant, FunctionGraph, Variable, ancestors
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.xtensor.basic import xtensor_from_tensor
from pytensor.xtensor.random.type import XRNGToRNG
from pytensor.xtensor.rewriting.utils import lower_aligned
from pytensor.xtensor.shape import Transpose
from pytensor.xtensor.type import XTensorVariable

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import static_shape
from bayesbandit.graph.pymc_internals import default_transform
from bayesbandit.model.reading.copying import Assembly, data_like, with_size
from bayesbandit.model.reading.refusals import working_on


def lowered(model: Any) -> Any:
    """Any other model, and whatever is no model, comes back as it is."""
    named = model.named_vars.values() if isinstance(model, pm.Model) else []
    if not any(isinstance(variable, XTensorVariable) for variable in ancestors(named)):
        return model
    with working_on("The model"):
        return _Lowering(model).assembly.model


class _Lowering:
    def __init__(self, source: pm.Model) -> None:
        self._source = source
        coords = {dim: labels for dim, labels in source.coords.items() if labels is not None}
        self.assembly = Assembly(source, coords)
        named = list(source.named_vars.values())
        self._tensors = {
            v: pt.constant(v.get_value())
            for v in ancestors(named)
            if isinstance(v, SharedVariable) and isinstance(v, pt.TensorVariable | XTensorVariable)
        }
        order = {v: i for i, node in enumerate(toposort(named), 1) for v in node.outputs}
        for variable in sorted(named, key=lambda variable: order.get(variable, 0)):
            self._tensors[variable] = self._lower(variable)
        for variable in named:
            self._add(variable)

    def _lower(self, variable: Variable) -> Variable:
        if variable in self._source.data_vars:
            is_fixed = isinstance(variable, Constant)
            return data_like(variable.data if is_fixed else variable.get_value())
        if variable in self._source.basic_RVs and isinstance(variable, XTensorVariable):
            return self._distribution(variable, variable.dims)
        graph = self._graph(variable)
        return graph if variable in self._source.basic_RVs else view_op(graph)

    def _add(self, variable: Variable) -> None:
        source, assembly, tensor = self._source, self.assembly, self._tensors[variable]
        if variable not in source.basic_RVs:
            assembly.add_like(variable, tensor)
            return
        name = variable.name
        dims = assembly.dims(name, tensor, source.named_vars_to_dims.get(name))
        observed = source.rvs_to_values[variable] if variable in source.observed_RVs else None
        observed = None if observed is None else self._graph(observed)
        if dims and isinstance(tensor.owner.op, DimShuffle):
            # An ordinary distribution has its own axes last.
            assembly.add_deterministic(name, tensor, dims)
            back = np.argsort(tensor.owner.op.new_order).tolist()
            name, tensor, dims = f"{name}_", tensor.owner.inputs[0], tuple(dims[a] for a in back)
            observed = None if observed is None else observed.transpose(back)
        transform = source.rvs_to_transforms.get(variable)
        if isinstance(variable, XTensorVariable) and observed is None:
            transform = self._transform(variable, tensor)
        assembly.add_random(name, tensor, dims, transform, observed)

    def _graph(self, variable: Variable) -> Variable:
        """The variable's values, in terms of the ordinary variables so far."""
        if variable in self._tensors:
            return self._tensors[variable]
        reached = set(ancestors([variable], blockers=self._tensors))
        stand_ins = {old: new.type() for old, new in self._tensors.items() if old in reached}
        typed = {
            old: xtensor_from_tensor(new, old.dims) if isinstance(old, XTensorVariable) else new
            for old, new in stand_ins.items()
        }
        graph = _tensor(graph_replace(variable, typed, strict=False))
        known = {new: self._tensors[old] for old, new in stand_ins.items()}
        return known[graph] if graph in known else graph_replace(graph, known, strict=False)

    def _distribution(self, rv: Variable, dims: Sequence[str]) -> Variable:
        """With its axes in the order of ``dims``."""
        while isinstance(rv.owner.op, Transpose):
            rv = rv.owner.inputs[0]
        if type(rv.owner.op).__name__ == "DimCensoredRV":
            base, *limits = rv.owner.inputs[:3]
            lower, upper = (self._aligned(limit, dims) for limit in limits)
            return pm.Censored.dist(self._distribution(base, dims), lower, upper)
        if isinstance(rv.owner.op, OpFromGraph):
            return self._custom(rv, dims)
        tensor, order = self._graph(rv), [rv.dims.index(dim) for dim in dims]
        node, op = tensor.owner, tensor.owner.op
        n_batch = op.batch_ndim(node)
        if order[n_batch:] != list(range(n_batch, len(dims))):
            return tensor.transpose(order)
        turned = {
            parameter: pt.atleast_Nd(parameter, n=n_batch + core).transpose(
                [*order[:n_batch], *range(n_batch, n_batch + core)]
            )
            for parameter, core in zip(op.dist_params(node), op.ndims_params, strict=True)
        }
        size = tuple(static_shape(tensor)[axis] for axis in order[:n_batch])
        return with_size(tensor, [turned.get(given, given) for given in node.inputs], size)

    def _aligned(self, variable: Variable, dims: Sequence[str]) -> Variable:
        if isinstance(variable, Constant) and not variable.ndim:
            return pt.constant(variable.data)
        return self._graph(lower_aligned(variable, dims))

    def _custom(self, rv: Variable, dims: Sequence[str]) -> Variable:
        op = rv.owner.op
        parameters = rv.owner.inputs[: op.n_params]
        cores = [[dim for dim in parameter.dims if dim not in dims] for parameter in parameters]
        layouts = [([*dims, *core], p.dims) for p, core in zip(parameters, cores, strict=True)]

        def rebuilt(tensors: Sequence[Variable], size: Variable) -> Variable:
            named = []
            for tensor, (every, own) in zip(tensors, layouts, strict=True):
                named.append(xtensor_from_tensor(tensor.dimshuffle([*map(every.index, own)]), own))
            extra = {dim: size[dims.index(dim)] for dim in op.extra_dims}
            return op.rv_op(*named, extra_dims=extra)[1]

        def dist(*inputs: Variable) -> Variable:
            drawn = inline_ofg_node(rebuilt(inputs[:-1], inputs[-1]).owner)[0]
            return _tensor(drawn.transpose(*dims))

        def logp(value: Variable, *tensors: Variable) -> Variable:
            stand_ins = [tensor.type() for tensor in (value, *tensors)]
            given = xtensor_from_tensor(stand_ins[0], dims)
            graph = pm.logp(rebuilt(stand_ins[1:], stand_ins[0].shape), given, warn_rvs=False)
            known = dict(zip(stand_ins, (value, *tensors), strict=True))
            return graph_replace(_tensor(lower_aligned(graph, dims)), known, strict=False)

        return pm.CustomDist.dist(
            *(self._aligned(p, every) for p, (every, _) in zip(parameters, layouts, strict=True)),
            dist=dist,
            logp=None if op.inline_logprob else logp,
            signature=",".join(f"({','.join(f'c{i}' for i in range(len(c)))})" for c in cores)
            + "->()",
            size=[int(self._source.dim_lengths[dim].get_value()) for dim in dims],
            class_name=type(op).__name__,
        )

    def _transform(self, variable: Variable, tensor: Variable) -> Any:
        given = self._source.rvs_to_transforms[variable]
        if (default := default_transform(tensor.owner.op, tensor)) or given is None:
            return default
        if given.name == "interval":
            limits = (self._aligned(end, variable.dims) for end in (given.lower, given.upper))
            return transforms.Interval(*limits)
        if given.name not in ("log", "logodds", "circular"):
            raise ModelError(
                f"The transform of {variable.name!r} has no ordinary form. Write that variable "
                "with pm and not pymc.dims, and wrap it in pymc.dims.as_xtensor."
            )
        return getattr(transforms, given.name)


def _tensor(variable: Variable) -> Variable:
    values = variable.values if isinstance(variable, XTensorVariable) else variable
    graph = FunctionGraph(outputs=[values], copy_inputs=False, copy_orphans=False)
    remove_view_rewrite.rewrite(graph)
    rewrite_graph(graph, include=["lower_xtensor"])
    generators = [node.outputs[0] for node in graph.apply_nodes if isinstance(node.op, XRNGToRNG)]
    graph.replace_all(
        [(v, pt.random.shared_rng(seed=None)) for v in generators], import_missing=True
    )
    if left := [v.owner.op for v in graph.variables if v.owner and isinstance(v, XTensorVariable)]:
        raise ModelError(f"{left[0]} has no ordinary form. Write that part without pymc.dims.")
    return graph.outputs[0]
