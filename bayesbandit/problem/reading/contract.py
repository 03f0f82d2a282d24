"""What a model must say to be a bandit. Each refusal tells how to rewrite it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pymc as pm
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.custom import CustomSymbolicDistRV
from pytensor.graph import Apply, Variable, ancestors
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import ARange, Nonzero
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from bayesbandit.errors import ModelError, UndeclaredContextError
from bayesbandit.problem.distributions.point_masses import PointMassMixtureRV, is_atom, is_misread
from bayesbandit.problem.graph.nodes import all_ops, depends_on, static_shape
from bayesbandit.problem.graph.simplify import simplify

MAX_ARMS = 100_000
MAX_PARAMETERS = 1_000_000


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turn whatever PyMC or PyTensor raises on a part of a model into a refusal."""
    try:
        yield
    except (ModelError, MemoryError, Warning):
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


def check_outline(model: object) -> None:
    """The checks that need no look at the graph."""
    if not isinstance(model, pm.Model):
        hint = " Call the function to get one." if callable(model) else ""
        raise TypeError(f"Expected a pymc.Model, not {type(model).__name__}.{hint}")
    if model.coords.get("arm") is None:
        raise ModelError(
            "The model has no labels for the coordinate 'arm'. "
            "Create it as pm.Model(coords={'arm': [...]})."
        )
    if not 2 <= len(model.coords["arm"]) <= MAX_ARMS:
        raise ModelError(
            f"A bandit needs from 2 to {MAX_ARMS:,} arms, but the coordinate 'arm' "
            f"has {len(model.coords['arm']):,}."
        )
    if not all(isinstance(v, pt.TensorVariable) for v in model.named_vars.values()):
        raise ModelError(
            "Variables from pymc.dims are not supported. Write the model with the ordinary "
            "distributions, as in pm.Normal('mu', dims='arm')."
        )
    reward = model.named_vars.get("reward")
    if reward in model.observed_RVs:
        raise ModelError(
            "'reward' must not be observed: the model describes one round. Remove observed= "
            "and give the data to Bandit.update_from."
        )
    if reward not in model.free_RVs:
        raise ModelError(
            "The model needs a random variable named 'reward', such as "
            f"pm.Bernoulli('reward', p, dims='arm'). It has {_names(model.basic_RVs) or 'none'}."
        )
    if tuple(model.named_vars_to_dims.get("reward", ())) != ("arm",):
        raise ModelError("'reward' must have one value per arm. Give it dims='arm'.")
    if reward.owner.op.ndim_supp > 0:
        raise ModelError(
            "'reward' must have a scalar distribution, since one arm is seen each round. "
            "Put the correlation between arms in the prior."
        )


def check_graph(model: pm.Model, context: Sequence[str] | None, is_world: bool) -> None:
    """Check a snapshot: who depends on the reward, on the context, and on nothing."""
    reward = model["reward"]
    latents = [rv for rv in model.free_RVs if rv is not reward]
    evidence = [*model.observed_RVs, *model.potentials]
    value = model.named_vars.get("expected_reward")
    if value is not None and (value in model.basic_RVs or value in model.potentials):
        raise ModelError("'expected_reward' must be a pm.Deterministic of the parameters.")
    if value is not None and static_shape(value) != (len(model.coords["arm"]),):
        raise ModelError(
            f"'expected_reward' has shape {static_shape(value)}, but needs one value per arm. "
            "Broadcast it, and give it dims='arm'."
        )

    others = [*latents, *evidence, *model.deterministics]
    if after := [v for v in others if v is not reward and depends_on([v], [reward])]:
        raise ModelError(
            f"{_names(after)} cannot depend on 'reward', which is drawn anew each round. To value "
            "an arm by something other than its mean reward, write 'expected_reward' as a "
            "function of the parameters."
        )
    for rv in latents:
        if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat):
            raise ModelError(
                f"The prior of {rv.name!r} is improper, so there is nothing to draw the first "
                "choice from. Use a wide proper prior, such as pm.Normal or pm.HalfNormal."
            )

    if any(isinstance(op, MinibatchOp) for op in all_ops(model.named_vars.values())):
        raise ModelError(
            "The model uses pm.Minibatch, so its density is random. Give it the whole data."
        )
    if not is_world:
        _check_point_masses(reward, latents)

    outcomes = [reward] if value is None else [reward, value]
    used = set(ancestors([*outcomes, *evidence]))
    if not is_world and (unused := [rv for rv in latents if rv not in used]):
        raise ModelError(
            f"Nothing depends on {_names(unused)}. Only 'reward' is drawn each round: remove "
            "other outcomes, or fold them into 'reward' with a hurdle or mixture likelihood."
        )
    _check_context(model, context, [*latents, *evidence], outcomes)
    varying = [*latents, *(model[name] for name in context or ())]
    _check_shapes_are_fixed([*latents, *evidence, *outcomes], varying)
    for variable in [*model.potentials, *outcomes[1:]]:
        _check_not_random(variable, latents)


def _check_context(
    model: pm.Model, context: Sequence[str] | None, priors: list[Variable], outcomes: list[Variable]
) -> None:
    data = {variable.name: variable for variable in model.data_vars}
    if context is None:
        reached = set(ancestors(outcomes[:1], blockers=priors))
        if direct := [name for name, variable in data.items() if variable in reached]:
            raise UndeclaredContextError(
                f"'reward' depends on the pm.Data {_names(data[n] for n in direct)}. Say which of "
                f"them change each round, as in context={direct}, or that none does: context=[] "
                "(or {}, where values are passed)."
            )
        return
    for name in context:
        if name not in data:
            raise ModelError(
                f"The context {name!r} is not a pm.Data of the model, "
                f"which has {_names(data.values()) or 'none'}."
            )
        observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
        if depends_on([*priors, *observations], [data[name]]):
            raise ModelError(
                f"The context {name!r} feeds a prior, but parameters are drawn only once. "
                "Use it only in the parameters of 'reward' and in 'expected_reward'."
            )


def _check_point_masses(reward: Variable, latents: list[Variable]) -> None:
    own = [v for v in ancestors([reward], blockers=latents) if v.owner and v not in latents]
    inside = [op.inner_outputs for v in own if isinstance(op := v.owner.op, CustomSymbolicDistRV)]
    is_hidden = any(is_misread(node) for outputs in inside for node in toposort(outputs))
    is_moving = isinstance(reward.owner.op, PointMassMixtureRV) and _values_depend_on(
        is_atom(reward, pt.zeros(static_shape(reward))), latents
    )
    if is_hidden or is_moving:
        raise ModelError(
            f"{reward.name!r} mixes in a point mass that is "
            f"{'inside a CustomDist' if is_hidden else 'at an unknown place'}. Make it a "
            "pm.Mixture with a pm.DiracDelta at a known value, or a hurdle such as pm.HurdleGamma."
        )


def _values_depend_on(graph: Variable, latents: list[Variable]) -> bool:
    inputs = _inputs_for(latents)
    return depends_on(simplify([graph], inputs), inputs.values())


def _inputs_for(latents: list[Variable]) -> dict[Variable, Variable]:
    return {rv: pt.tensor(dtype=rv.dtype, shape=static_shape(rv)) for rv in latents}


def _check_shapes_are_fixed(graphs: list[Variable], varying: list[Variable]) -> None:
    """Draws and rows are evaluated many at a time, which takes arrays of one shape."""
    for node in toposort(graphs):
        if sizes := _sizes(node):
            used = set(ancestors(simplify(sizes, inputs := _inputs_for(varying))))
            if culprits := [v for v in varying if inputs[v] in used]:
                raise ModelError(
                    f"The shape of an array depends on the value of {_names(culprits)}. Keep its "
                    "full length and mask it, as in pt.where(np.arange(n) < k, w, 0)."
                )


def _sizes(node: Apply) -> list[Variable]:
    """The inputs whose values decide the shape of a node's output."""
    if isinstance(node.op, ARange | Nonzero):
        return node.inputs
    if isinstance(node.op, Subtensor | AdvancedSubtensor):
        indices = unflatten_index_variables(node.inputs[1:], node.op.idx_list)
        ends = [e for i in indices if isinstance(i, slice) for e in (i.start, i.stop, i.step)]
        masks = [i for i in indices if getattr(i, "dtype", None) == "bool"]
        return [size for size in ends + masks if isinstance(size, Variable)]
    return []


def _check_not_random(variable: Variable, latents: list[Variable]) -> None:
    [plain] = simplify([variable], _inputs_for(latents))
    for ancestor in ancestors([plain]):
        op = ancestor.owner and ancestor.owner.op
        if isinstance(op, RNGConsumerOp) and not isinstance(op, HasInnerGraph):
            raise ModelError(
                f"{variable.name!r} depends on a random draw that is not part of the model. "
                "Replace the .dist() call by a named variable."
            )


def _names(variables: Iterable[Variable]) -> str:
    return ", ".join(repr(variable.name) for variable in variables)
