"""What a model must say to be a bandit. Each refusal tells how to rewrite it."""

from collections.abc import Iterable, Sequence

import pymc as pm
from pytensor.graph import Variable, ancestors

from bayesbandit.errors import ModelError, UndeclaredContextError
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.schema.names import RESERVED, VALUE

MAX_ARMS = 100_000
MAX_PARAMETERS = 1_000_000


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
    model: pm.Model, names: Sequence[str], context: Sequence[str] | None, is_world: bool
) -> None:
    """Check a snapshot: who depends on the outcomes, on the context, and on nothing."""
    outcomes = [model[name] for name in names]
    latents = [rv for rv in model.free_RVs if rv not in outcomes]
    evidence = [*model.observed_RVs, *model.potentials]
    value = model.named_vars.get(VALUE)
    if value is not None and (value in model.basic_RVs or value in model.potentials):
        raise ModelError(f"{VALUE!r} must be a pm.Deterministic of the parameters.")
    if value is not None and static_shape(value) != (len(model.coords["arm"]),):
        raise ModelError(
            f"{VALUE!r} has shape {static_shape(value)}, but needs one value per arm. "
            "Broadcast it, and give it dims='arm'."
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
        if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat):
            raise ModelError(
                f"The prior of {rv.name!r} is improper, so there is nothing to draw the first "
                "choice from. Use a wide proper prior, such as pm.Normal or pm.HalfNormal."
            )

    per_round = outcomes if value is None else [*outcomes, value]
    used = set(ancestors([*per_round, *evidence]))
    if not is_world and (unused := [rv for rv in latents if rv not in used]):
        raise ModelError(
            f"Nothing depends on {_names(unused)}. Remove it, or if it is seen each round, "
            f"say so with outcomes={[*names, *(rv.name for rv in unused)]}."
        )
    _check_context(model, context, [*latents, *evidence], outcomes)


def _check_context(
    model: pm.Model,
    context: Sequence[str] | None,
    priors: list[Variable],
    outcomes: list[Variable],
) -> None:
    outcome, data = _names(outcomes), {variable.name: variable for variable in model.data_vars}
    if context is None:
        reached = set(ancestors(outcomes, blockers=priors))
        if direct := [name for name, variable in data.items() if variable in reached]:
            raise UndeclaredContextError(
                f"{outcome} depends on the pm.Data {_names(data[n] for n in direct)}. Say which "
                f"of them change each round, as in context={direct}, or that none does: context=[] "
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
                f"Use it only in the parameters of {outcome} and in {VALUE!r}."
            )


def _names(variables: Iterable[Variable]) -> str:
    return ", ".join(repr(variable.name) for variable in variables)
