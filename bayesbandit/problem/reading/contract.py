"""What a model must say to be a bandit. Each refusal tells how to rewrite it."""

from collections.abc import Iterable, Sequence

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.random.op import RNGConsumerOp

from bayesbandit.errors import ModelError, UndeclaredContextError
from bayesbandit.problem.graph.simplify import depends_on, simplify, static_shape

MAX_ARMS = 100_000
MAX_PARAMETERS = 1_000_000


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

    outcomes = [reward] if value is None else [reward, value]
    used = set(ancestors([*outcomes, *evidence]))
    if not is_world and (unused := [rv for rv in latents if rv not in used]):
        raise ModelError(
            f"Nothing depends on {_names(unused)}. Only 'reward' is drawn each round: remove "
            "other outcomes, or fold them into 'reward' with a hurdle or mixture likelihood."
        )
    _check_context(model, context, [*latents, *evidence], outcomes)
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


def _check_not_random(variable: Variable, latents: list[Variable]) -> None:
    [plain] = simplify(
        [variable], {rv: pt.tensor(dtype=rv.dtype, shape=static_shape(rv)) for rv in latents}
    )
    for ancestor in ancestors([plain]):
        op = ancestor.owner and ancestor.owner.op
        if isinstance(op, RNGConsumerOp) and not isinstance(op, HasInnerGraph):
            raise ModelError(
                f"{variable.name!r} depends on a random draw that is not part of the model. "
                "Replace the .dist() call by a named variable."
            )


def _names(variables: Iterable[Variable]) -> str:
    return ", ".join(repr(variable.name) for variable in variables)
