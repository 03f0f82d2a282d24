"""Refuse a model that cannot be evaluated, has no fixed meaning, or cannot be run in batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph import Apply, Variable, ancestors
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Nonzero
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesbandit.errors import DataError, ModelError
from bayesbandit.graph.nodes import (
    PYTENSOR_LOCK,
    all_ops,
    core_op,
    depends_on,
    indices_of,
    static_shape,
)
from bayesbandit.graph.simplify import dense
from bayesbandit.model.distributions.custom import PointMassMixtureRV, is_atom, is_misread
from bayesbandit.model.distributions.families import parameters_of
from bayesbandit.schema.labels import listing
from bayesbandit.schema.names import VALUE

if TYPE_CHECKING:
    from bayesbandit.model.reading.model_graph import ModelGraph

# These take infinite limits, tend to a Poisson, or mean whatever their author wants.
_MAY_BE_INFINITE = (pm.TruncatedNormal, pm.NegativeBinomial, CustomDistRV)


@contextmanager
def working_on(subject: str) -> Iterator[None]:
    """Keep other threads out of PyTensor, and turn whatever it or PyMC raises into a refusal."""
    try:
        with PYTENSOR_LOCK:
            yield
    except (ModelError, DataError, MemoryError, Warning):
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        raise ModelError(
            f"{subject} cannot be evaluated ({type(error).__name__}: {cause}). Check that its "
            "parameters are valid, and that its shapes fit its dims; model.debug() helps."
        ) from error


def misread(subject: str, case: str) -> ModelError:
    """For a model on which our evaluation and PyMC's differ."""
    return ModelError(
        f"bayesbandit cannot follow {subject}: it finds {case}. Write that part with other "
        "operations, and please report the model."
    )


def ask_for_value(outcome: str, obstacle: str) -> ModelError:
    return ModelError(
        f"The {outcome} {obstacle}. Say what an arm is worth with "
        f"pm.Deterministic({VALUE!r}, ..., dims='arm')."
    )


def refuse_unsupported(model: "ModelGraph", is_world: bool) -> None:
    source = model.source
    terms = [*source.potentials, *(v for v in source.deterministics if v.name == VALUE)]
    refuse_minibatches(source)
    for node in toposort([*source.basic_RVs, *terms]):
        _check_shape_is_fixed(model, node)
    for term in terms:
        _check_not_random(term.name, model.plain([term]))
    for rv in source.basic_RVs:
        if isinstance(rv.owner.op, RandomVariable):
            _check_parameters(model, rv)
    for outcome in [] if is_world else model.outcomes:
        _check_point_masses(model, outcome.rv)


def refuse_minibatches(model: pm.Model) -> None:
    if any(isinstance(op, MinibatchOp) for op in all_ops(model.named_vars.values())):
        raise ModelError(
            "The model uses pm.Minibatch, so its density is random. Give it the whole data."
        )


def _check_shape_is_fixed(model: "ModelGraph", node: Apply) -> None:
    sizes = node.inputs if isinstance(node.op, ARange | Nonzero | AllocEmpty) else []
    if isinstance(node.op, Alloc):
        sizes = node.inputs[1:]
    if isinstance(node.op, Subtensor | AdvancedSubtensor):
        indices = indices_of(node)
        sizes = [e for i in indices if isinstance(i, slice) for e in (i.start, i.stop, i.step)]
        sizes += [i for i in indices if getattr(i, "dtype", None) == "bool"]
    sizes = model.plain(size for size in sizes if isinstance(size, Variable))
    if culprits := [
        v.name for v in [*model.parameters, *model.round_inputs] if sizes and depends_on(sizes, [v])
    ]:
        raise ModelError(
            f"The shape of an array depends on the value of {listing(culprits)}. Keep its full "
            "length and mask it, as in pt.where(np.arange(n) < k, w, 0)."
        )


def _check_not_random(name: str, graphs: list[Variable]) -> None:
    for op in map(core_op, ancestors(graphs)):
        if isinstance(op, RNGConsumerOp) and not isinstance(op, HasInnerGraph):
            raise ModelError(
                f"{name!r} depends on a random draw that is not part of the model. Replace the "
                ".dist() call by a named variable, or use a mixture."
            )


def _check_parameters(model: "ModelGraph", rv: Variable) -> None:
    with working_on(repr(rv.name)):
        parameters = model.plain(parameters_of(rv))
    _check_not_random(rv.name, parameters)
    constants = [dense(p).data for p in parameters if isinstance(p, pt.TensorConstant)]
    is_finite = all(np.isfinite(constant).all() for constant in constants)
    if not (is_finite or isinstance(rv.owner.op, _MAY_BE_INFINITE)):
        raise ModelError(
            f"A parameter of {rv.name!r} is infinite or NaN, as a precision of zero makes it. "
            "Give it a finite scale."
        )
    for parameter in parameters if rv.name in model.outcome_layout.shapes else []:
        if (length := static_shape(parameter)[0]) not in (1, len(model.arms)):
            raise ModelError(
                f"A parameter of {rv.name!r} has {length} values for {len(model.arms)} arms. "
                "Give the per-arm variables dims='arm'."
            )


def _check_point_masses(model: "ModelGraph", rv: Variable) -> None:
    ops = [node.op for node in toposort([rv], blockers=set(model.source.free_RVs) - {rv})]
    insides = [op.inner_outputs for op in ops if isinstance(op, CustomSymbolicDistRV)]
    is_hidden = any(is_misread(node) for inside in insides for node in toposort(inside))
    is_moving = isinstance(rv.owner.op, PointMassMixtureRV) and depends_on(
        model.plain([is_atom(rv, pt.zeros(static_shape(rv)))]), model.parameters
    )
    if is_hidden or is_moving:
        raise ModelError(
            f"{rv.name!r} mixes in a point mass that is "
            f"{'inside a CustomDist' if is_hidden else 'at an unknown place'}. Make it a "
            "pm.Mixture with a pm.DiracDelta at a known value, or a hurdle such as pm.HurdleGamma."
        )
