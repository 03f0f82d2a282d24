"""Refuse a model that is no bandit, cannot be evaluated, or cannot be run in batches.

Each refusal tells how to rewrite it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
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

from bayesbandit.errors import DataError, ModelError, UndeclaredContextError
from bayesbandit.graph.nodes import (
    all_ops,
    building_graphs,
    core_op,
    depends_on,
    indices_of,
    static_shape,
)
from bayesbandit.graph.simplify import dense
from bayesbandit.model.distributions.custom import PointMassMixtureRV, is_atom, is_misread
from bayesbandit.model.distributions.families import can_draw, has_atoms, is_discrete, parameters_of
from bayesbandit.schema.fields import RESERVED, SAFETY, VALUE
from bayesbandit.schema.labels import listing

if TYPE_CHECKING:
    from bayesbandit.model.reading.model_graph import ModelGraph

# These take infinite limits, tend to a Poisson, or mean whatever their author wants.
_MAY_BE_INFINITE = (pm.TruncatedNormal, pm.NegativeBinomial, CustomDistRV)

MAX_ARMS = 100_000
MAX_PARAMETERS = 1_000_000
_NEXT = "next_"


@contextmanager
def working_on(subject: str) -> Iterator[None]:
    """Keep other threads out of PyTensor, and turn whatever it or PyMC raises into a refusal."""
    try:
        with building_graphs():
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


def check_outline(model: object, outcomes: Sequence[str]) -> None:
    """The checks that need no look at the graph."""
    if type(model).__module__.startswith("bambi."):
        raise TypeError("This is a Bambi model. Convert it with from_bambi(model, arm=...).")
    if not isinstance(model, pm.Model):
        hint = " Call the function to get one." if callable(model) else ""
        raise TypeError(f"Expected a pymc.Model, not {type(model).__name__}.{hint}")
    if model.coords.get("arm") is None:
        raise ModelError(
            "The model has no labels for the coordinate 'arm'. "
            f"Create it as pm.Model(coords={{'arm': [...]}}).{_conversion_hint(model)}"
        )
    if not 2 <= len(model.coords["arm"]) <= MAX_ARMS:
        raise ModelError(
            f"A bandit needs from 2 to {MAX_ARMS:,} arms, but the coordinate 'arm' "
            f"has {len(model.coords['arm']):,}."
        )
    if not outcomes:
        raise ModelError(f"outcomes is empty. Name some of {_names(model.free_RVs)}.")
    for name in outcomes:
        _check_outcome(model, name)


def _conversion_hint(model: pm.Model) -> str:
    hint = " To use a regression on rows of data as it is, call from_pymc(model, arm=...)."
    return hint if model.observed_RVs else ""


def _check_outcome(model: pm.Model, name: str) -> None:
    outcome = model.named_vars.get(name)
    if outcome in model.observed_RVs:
        raise ModelError(
            f"{name!r} must not be observed: the model describes one round. Remove observed= "
            f"and give the data to Bandit.update_from.{_conversion_hint(model)}"
        )
    if outcome not in model.free_RVs:
        raise ModelError(
            f"The model needs a random variable named {name!r}, such as "
            f"pm.Bernoulli({name!r}, p, dims='arm'). It has {_names(model.basic_RVs) or 'none'}. "
            "If what is drawn each round has other names, list them in outcomes=[...]. A copy "
            "of a model, such as pm.do makes, has lost its attribute `outcomes` that listed them."
            + _conversion_hint(model)
        )
    if name in (*RESERVED, VALUE):
        raise ModelError(f"An outcome cannot be named {name!r}, which has a use here. Rename it.")
    dims = tuple(model.named_vars_to_dims.get(name, ()))
    if dims[:1] != ("arm",) or "arm" in dims[1:]:
        raise ModelError(
            f"{name!r} must have one value per arm. Give it dims='arm', or for a vector "
            "dims=('arm', ...)."
        )
    if outcome.owner.op.ndim_supp >= outcome.ndim:
        raise ModelError(
            f"{name!r} must have a scalar distribution along 'arm', since one arm is seen each "
            "round. Put the correlation between arms in the prior."
        )


def check_graph(
    model: pm.Model,
    names: Sequence[str],
    context: Sequence[str] | None,
    is_world: bool,
    moves: Sequence[Variable],
) -> None:
    """Check a snapshot: who depends on the outcomes, on the context, and on nothing."""
    outcomes, per_arm = [model[name] for name in names], (len(model.coords["arm"]),)
    latents = [rv for rv in model.free_RVs if rv not in outcomes]
    evidence = [*model.observed_RVs, *model.potentials]
    value = model.named_vars.get(VALUE)
    if value is not None and (value in model.basic_RVs or value in model.potentials):
        raise ModelError(f"{VALUE!r} must be a pm.Deterministic of the parameters.")
    if value is not None and static_shape(value) != per_arm:
        raise ModelError(
            f"{VALUE!r} has shape {static_shape(value)}, but needs one value per arm. "
            "Broadcast it, and give it dims='arm'."
        )

    guards = [v for v in model.deterministics if v.name == SAFETY]
    if any(v.dtype != "bool" or static_shape(v) != per_arm for v in guards):
        raise ModelError(
            f"{SAFETY!r} must be True or False for each arm, as in "
            f"pm.Deterministic({SAFETY!r}, harm <= 0.3, dims='arm')."
        )

    steps = set(ancestors(outcomes)) - {value}
    others = [*latents, *evidence, *(v for v in model.deterministics if v not in steps)]
    for outcome in outcomes:
        if after := [v for v in others if depends_on([v], [outcome])]:
            raise ModelError(
                f"{_names(after)} cannot depend on {outcome.name!r}, which is drawn anew each "
                f"round. To value an arm by something other than its mean reward, write {VALUE!r} "
                "as a function of the parameters. Whatever else is drawn each round belongs in "
                "outcomes=[...]."
            )
    for rv in latents:
        if rv not in moves and depends_on([rv], moves):
            raise ModelError(
                f"{rv.name!r} is drawn once, so it cannot depend on a step, which is drawn each "
                "period. Let it depend on this period's parameters."
            )
        if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat):
            raise ModelError(
                f"The prior of {rv.name!r} is improper, so there is nothing to draw the first "
                "choice from. Use a wide proper prior, such as pm.Normal or pm.HalfNormal."
            )

    per_round = outcomes if value is None else [*outcomes, value]
    used = set(ancestors([*per_round, *evidence, *moves, *guards]))
    if not is_world and (unused := [rv for rv in latents if rv not in used]):
        raise ModelError(
            f"Nothing depends on {_names(unused)}. Remove it, or if it is seen each round, "
            f"say so with outcomes={[*names, *(rv.name for rv in unused)]}."
        )
    _check_context(model, context, [*latents, *evidence, *moves], outcomes)


def _check_context(
    model: pm.Model,
    context: Sequence[str] | None,
    priors: list[Variable],
    outcomes: list[Variable],
) -> None:
    outcome, data = _names(outcomes), {variable.name: variable for variable in model.data_vars}
    reached = set(ancestors(outcomes, blockers=priors))
    if context is None and (direct := [name for name in data if data[name] in reached]):
        raise UndeclaredContextError(
            f"{outcome} depends on the pm.Data {_names(data[n] for n in direct)}. Say which of "
            f"them change each round, as in context={direct}, or that none does: context=[] "
            "(or {}, where values are passed)."
        )
    for name in context or ():
        if name not in data:
            raise ModelError(
                f"The context {name!r} is not a pm.Data of the model, "
                f"which has {_names(data.values()) or 'none'}."
            )
        observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
        if depends_on([*priors, *observations], [data[name]]):
            raise ModelError(
                f"The context {name!r} feeds a prior or a step, which no round draws. "
                f"Use it only in the parameters of {outcome} and in {VALUE!r}."
            )


def steps_of(model: pm.Model, outcomes: Collection[str]) -> dict[Variable, Variable]:
    """Each parameter ``X`` that moves, with its step: ``next_X``, which is ``X`` one period later.

    A variable that a round uses, and that has no such ``X``, is only named like a step.
    """
    named = model.named_vars
    in_rounds = [named[name] for name in (*outcomes, VALUE) if name in named]
    used = set(ancestors([*in_rounds, *model.observed_RVs, *model.potentials]))
    steps = {}
    for step in (*model.free_RVs, *model.deterministics):
        name = step.name.removeprefix(_NEXT)
        is_plain = name not in named and (step in used or step not in model.free_RVs)
        if name != step.name and step.name not in outcomes and not is_plain:
            if fault := _fault_of_step(model, named.get(name), step, outcomes, step in used):
                raise ModelError(f"{step.name!r} would be {name!r} one period later, but {fault}.")
            steps[named[name]] = step
    return steps


def _fault_of_step(
    model: pm.Model, rv: Variable | None, step: Variable, outcomes: Collection[str], is_used: bool
) -> str | None:
    names = [v.name for v in model.free_RVs if not (v.name in outcomes or v.name.startswith(_NEXT))]
    if rv is None or rv.name not in names:
        remedy = "To fix where one starts, give it a narrow prior"
        return f"that is no parameter with a prior of its own. Those are {names}. {remedy}"
    dims = [tuple(model.named_vars_to_dims.get(v.name, ())) for v in (step, rv)]
    shapes = static_shape(step), static_shape(rv)
    seen = [name for name in outcomes if depends_on([step], [model[name]])]
    faults = {
        f"a round, a Potential or data depend on it. Use {rv.name!r} there, or rename it": is_used,
        f"it depends on the outcome {', '.join(map(repr, seen))}. Use parameters alone": seen,
        f"it has the shape {shapes[0]}, not {shapes[1]}. Give both the same dims": (
            shapes[0] != shapes[1]
        ),
        f"it has the dims {dims[0]}, not {dims[1]}. Give both the same": (
            all(dims) and dims[0] != dims[1]
        ),
        "only one of them is discrete. Make them alike": is_discrete(step) != is_discrete(rv),
        "that has a point mass in its prior. Move the mass to a parameter of its own": (
            has_atoms(rv)
        ),
        "it cannot be drawn. Give it random=": step in model.free_RVs and not can_draw(step),
    }
    return next((fault for fault, is_found in faults.items() if is_found), None)


def _names(variables: Iterable[Variable]) -> str:
    return ", ".join(repr(variable.name) for variable in variables)
