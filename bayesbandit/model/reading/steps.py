"""Find the moving parameters: a variable ``next_X`` is the parameter ``X`` one period later."""

from collections.abc import Collection

import pymc as pm
from pytensor.graph import Variable, ancestors

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.model.distributions.families import can_draw, has_atoms, is_discrete
from bayesbandit.schema.fields import VALUE

NEXT = "next_"


def steps_of(model: pm.Model, outcomes: Collection[str]) -> dict[Variable, Variable]:
    """Each parameter that moves, with its step. One that a round uses is only named like a step."""
    named = model.named_vars
    in_rounds = [named[name] for name in (*outcomes, VALUE) if name in named]
    used = set(ancestors([*in_rounds, *model.observed_RVs, *model.potentials]))
    steps = {}
    for step in (*model.free_RVs, *model.deterministics):
        name = step.name.removeprefix(NEXT)
        is_plain = name not in named and (step in used or step not in model.free_RVs)
        if name != step.name and step.name not in outcomes and not is_plain:
            if fault := _fault(model, named.get(name), step, outcomes, step in used):
                raise ModelError(f"{step.name!r} would be {name!r} one period later, but {fault}.")
            steps[named[name]] = step
    return steps


def _fault(
    model: pm.Model, rv: Variable, step: Variable, outcomes: Collection[str], is_used: bool
) -> str | None:
    if rv not in model.free_RVs or rv.name in outcomes or rv.name.startswith(NEXT):
        names = [v.name for v in model.free_RVs if not v.name.startswith(NEXT)]
        names = [name for name in names if name not in outcomes]
        return f"that is no parameter with a prior of its own. Those are {names}"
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
