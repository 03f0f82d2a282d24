"""A problem given back: as a PyMC model with observed data, as formulas and as named draws."""

import ast
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import MeasurableOp
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pytensor.compile import ViewOp
from pytensor.graph import Constant, Variable, ancestors
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.tensor.basic import Alloc, Join, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type_other import NoneTypeT

from bayesbandit.graph.nodes import core_op, depends_on, parts_in, static_shape
from bayesbandit.graph.program import Program, exported
from bayesbandit.graph.pymc_internals import default_transform
from bayesbandit.graph.simplify import dense
from bayesbandit.model.distributions.families import (
    family_name,
    is_discrete,
    parameters_of,
    untruncated,
)
from bayesbandit.model.problem import Problem
from bayesbandit.model.reading.copying import copying
from bayesbandit.model.reading.fields import unwrapped
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcome
from bayesbandit.model.reading.refusals import misread, working_on
from bayesbandit.schema.fields import VALUE
from bayesbandit.schema.rows import Rows

OBSERVATION = "observation"
# Beyond this many rounds, an observation for each would make the exported model slow.
_MOST_EXPANDED = 200_000

_INFIX = {
    ps.Add: ast.Add(),
    ps.Sub: ast.Sub(),
    ps.Mul: ast.Mult(),
    ps.TrueDiv: ast.Div(),
    ps.Pow: ast.Pow(),
    Dot: ast.MatMult(),
}
_UNSEEN = DimShuffle, SpecifyShape, Alloc, ViewOp, ScalarFromTensor, ps.Cast, ps.Identity
# A formula longer or deeper than this does not help, and is shown as f(its parents).
_LONGEST, _DEEPEST = 60, 12
_MOST_SHOWN = 6  # Of an array's numbers.


def observations(rows: Rows) -> Rows:
    """A row for each round. Where there are too many, or they are discounted, rows keep counts."""
    counts = rows.weight
    if np.all(counts == 1):
        return rows
    if counts.sum() > _MOST_EXPANDED or np.any(counts % 1):
        return rows.merged()
    rows = rows[np.repeat(np.arange(len(rows)), counts.astype(np.intp))]
    return rows.with_weight(np.ones(len(rows)))


def observed_model(problem: Problem, rows: Rows, are_rounds: bool = True) -> pm.Model:
    """Rows that only stand in for totals are no observations, and so become Potentials."""
    with prior_only(problem) as result:
        parameters = {own: result[own.name].astype("float64") for own in problem.graph.parameters}
        add_rows(problem, observations(rows) if are_rounds else rows, parameters, are_rounds, {})
    return result


def add_rows(
    problem: Problem,
    rows: Rows,
    parameters: dict[Variable, Variable],
    are_rounds: bool,
    by_row: dict[Variable, Variable],
) -> None:
    """To the model that is being built. ``by_row`` has the parameters that differ between rows."""
    model, result = problem.graph, pm.modelcontext(None)
    if not problem.prior.is_reference:
        _mend_start(problem, result)
    if VALUE not in result.named_vars and not depends_on([model.value], model.context_inputs):
        pm.Deterministic(VALUE, _batched([model.value], {}, parameters)[0], dims="arm")
    if len(rows):
        result.add_coord(OBSERVATION, np.arange(len(rows)))
        for outcome in model.outcomes:
            _observe(problem, outcome, rows, parameters, are_rounds, by_row)


def first_name(problem: Problem, name: str) -> str:
    """Of the variable that has a parameter's prior, in an exported model."""
    return "first_" * (name in problem.motion.names) + name


def _mend_start(problem: Problem, result: pm.Model) -> None:
    """PyMC's own start may break a constraint, as equal values break an order."""
    start, prior = result.initial_point(), problem.prior
    [origin] = prior.parameters(np.zeros((1, prior.layout.size)))
    for name, value in problem.layout.named(origin).items():
        rv = result[first_name(problem, name)]
        if not np.isfinite(start[result.rvs_to_values[rv].name]).all():
            result.set_initval(rv, value)


def _observe(
    problem: Problem,
    outcome: Outcome,
    rows: Rows,
    parameters: dict[Variable, Variable],
    are_rounds: bool,
    by_row: dict[Variable, Variable],
) -> None:
    """Add an outcome to the model that is being built, with the rows that have it."""
    model, result, name, dim = problem.graph, pm.modelcontext(None), outcome.name, OBSERVATION
    is_missing = np.isnan(rows.outcomes[:, model.outcome_layout.slices[name]])
    if not (seen := np.flatnonzero(~is_missing.all(axis=1))).size:
        return
    if len(seen) < len(rows):
        result.add_coord(dim := f"{name}_{OBSERVATION}", seen)
    rows = rows[seen]
    data = dict(zip(model.row_inputs, map(pt.constant, model.row_columns(rows)), strict=True))
    for parameter, values in by_row.items():
        data[parameter] = pt.tensor(shape=(len(rows), *parameter.type.shape))
        parameters = parameters | {
            data[parameter]: pt.specify_shape(values[seen], data[parameter].type.shape)
        }
    rv, is_whole = model.outcome_of_arm(outcome), np.all(rows.weight == 1)
    if not (are_rounds and is_whole) or is_missing[seen].any() or (by_row and rv is None):
        [logp] = _batched([problem.likelihood.terms[name]], data, parameters)
        pm.Potential(name, rows.weight * logp, dims=dim)
        return
    observed = data[outcome.seen].data.astype(outcome.rv.dtype)
    dims = (dim, *model.source.named_vars_to_dims[name][1:])
    if rv is None:
        logp, random = _compound(problem, outcome, rows, data)
        flat = pt.concatenate([variable.ravel() for variable in parameters.values()])
        # PyMC reads the shape of a vector off a parameter.
        axes = ",".join(f"n{axis}" for axis in range(len(outcome.shape)))
        signature, blank = f"(p),({axes})->({axes})", np.zeros(outcome.shape)
        options = {"signature": signature, "dtype": observed.dtype.name, "dims": dims}
        pm.CustomDist(name, flat, blank, logp=logp, random=random, observed=observed, **options)
        return
    op, rng = rv.owner.op, pt.random.shared_rng(seed=None)
    arguments = _batched(op.dist_params(rv.owner), data, parameters)
    size = observed.shape[: observed.ndim - op.ndim_supp]
    _, batched = op(*arguments, size=size, rng=rng, return_next_rng=True)
    result.register_rv(batched, name, observed=observed, dims=dims)


def prior_only(problem: Problem) -> pm.Model:
    """A copy without the outcomes, the contexts, the steps and whatever depends on them.

    A moving parameter ``X`` becomes ``first_X``, and loses the Deterministics that follow it.
    """
    model, source = problem.graph, problem.graph.source
    with copying():
        graph, copies = fgraph_from_model(source)
    per_round = [*(o.rv for o in model.outcomes), *model.context_data, *model.steps.values()]
    for variable in source.named_vars.values():
        moves = variable in source.deterministics and depends_on([variable], model.steps)
        if moves or depends_on([variable], per_round):
            graph.remove_output(graph.outputs.index(copies[variable]))
    result = model_from_fgraph(graph, mutate_fgraph=True)
    for rv in (result[name] for name in problem.motion.names):
        # One that steps out of its first range has lost the transform that it was named for.
        if not result.rvs_to_transforms[rv] and result.rvs_to_values[rv].name != rv.name:
            result.rvs_to_transforms[rv] = default_transform(rv.owner.op, rv)
    # Each name goes back in turn, so that parents stay before their children.
    for name, rv in list(result.named_vars.items()):
        if name in problem.motion.names:
            for variable in rv, result.rvs_to_values[rv]:
                variable.name = f"first_{variable.name}"
            if dims := result.named_vars_to_dims.pop(name, None):
                result.named_vars_to_dims[rv.name] = dims
        result.named_vars[rv.name] = result.named_vars.pop(name)
    return result


def _batched(
    graphs: list[Variable], data: dict[Variable, Variable], parameters: dict[Variable, Variable]
) -> list[Variable]:
    """Graphs of one round, over all rounds and in terms of the new model's variables."""
    return graph_replace(exported(vectorize_graph(graphs, data)), parameters, strict=False)


def _compound(
    problem: Problem, outcome: Outcome, rows: Rows, data: dict[Variable, Variable]
) -> tuple[Callable[..., Variable], Callable[..., np.ndarray]]:
    """Mixtures, truncations and the like cannot be indexed by arm, so they become a CustomDist."""
    model, likelihood = problem.graph, problem.likelihood

    def logp(value: Variable, flat: Variable, blank: Variable) -> Variable:
        parameters = dict(zip(model.parameters, parts_in(flat.ravel(), model.layout), strict=True))
        given = data | {outcome.seen: value.astype("float64")}
        return _batched([likelihood.terms[outcome.name]], given, parameters)[0]

    def random(
        flat: np.ndarray, blank: np.ndarray, rng: np.random.Generator, size: Any
    ) -> np.ndarray:
        return likelihood.redraw(outcome.name, rng, flat.ravel(), rows)

    return logp, random


def formulas(model: ModelGraph) -> tuple[list[str], str, str]:
    """The lines of the prior, those of the likelihood as one text, and what an arm is worth.

    PyMC's own printer hides every array and expression.
    """
    source, outcomes = model.source, [outcome.rv for outcome in model.outcomes_in_order]

    def drawn(rv: Variable) -> str:
        return f"{rv.name} ~ {_distribution(model, rv)}"

    prior = [drawn(rv) + _order(model, rv) for rv in model.latents]
    prior += [f"{drawn(rv)}, observed" for rv in source.observed_RVs]
    prior += [f"{v.name} ~ Potential({_formula(model, v, v)})" for v in source.potentials]
    prior += [drawn(step) for step in model.steps.values() if step in source.free_RVs]
    derived = {v.name: f"{v.name} = {_formula(model, v, v)}" for v in source.deterministics}
    value = derived.pop(VALUE, f"the mean of {model.outcome.name}")
    between = [derived.pop(v.name) for v in source.deterministics if depends_on([v], outcomes)]
    return [*prior, *derived.values()], "\n".join([*between, *map(drawn, outcomes)]), value


def _order(model: ModelGraph, rv: Variable) -> str:
    transform = model.source.rvs_to_transforms[rv]
    parts = getattr(transform, "transform_list", [transform])
    return ", ordered" if any(isinstance(part, Ordered) for part in parts) else ""


def _distribution(model: ModelGraph, rv: Variable) -> str:
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, TruncatedRV):
        parameters = [untruncated(rv), *inputs[-2:]]
    elif getattr(op, "extended_signature", True):
        parameters = parameters_of(rv)
    else:
        parameters = [v for v in inputs if not isinstance(v.type, RandomType | NoneTypeT)]
    if isinstance(op, pm.Gamma | pm.Exponential):
        # PyMC keeps a scale, and users write a rate.
        scale = unwrapped(parameters[-1])
        is_inverted = isinstance(core_op(scale), ps.Reciprocal)
        parameters[-1] = scale.owner.inputs[0] if is_inverted else 1 / scale
    elif isinstance(op, pm.HalfNormal):
        parameters = parameters[1:]
    name = "Truncated" if isinstance(op, TruncatedRV) else family_name(rv)
    return f"{name}({', '.join(_formula(model, parameter) for parameter in parameters)})"


def _formula(model: ModelGraph, whole: Variable, defined: Variable | None = None) -> str:
    """A graph as Python would write it, down to the named variables other than ``defined``."""
    named = [v for v in model.source.named_vars.values() if v is not defined]

    def parents(variable: Variable) -> list[str]:
        reached = set(ancestors([variable], blockers=named))
        return [v.name for v in named if v in reached]

    def term(variable: Variable, depth: int) -> ast.expr:
        kind = core_op(variable)
        if variable in named:
            return ast.Name(variable.name)
        if isinstance(kind, MeasurableOp):
            return ast.Name(_distribution(model, variable))
        if not parents(variable) and isinstance(folded := model.plain([variable])[0], Constant):
            return ast.Name(_numbers(np.asarray(dense(folded).data)))
        if isinstance(kind, (*_UNSEEN, ps.Second)):
            return term(variable.owner.inputs[1 if isinstance(kind, ps.Second) else 0], depth)
        is_lookup = isinstance(kind, Subtensor) and kind.idx_list == (0,)
        if depth > _DEEPEST or not (is_lookup or isinstance(kind, ps.ScalarOp | Dot | Join)):
            return ast.Name(f"f({', '.join(parents(variable))})")
        return _operation(kind, [term(part, depth + 1) for part in variable.owner.inputs])

    text = ast.unparse(term(whole, 0))
    is_distribution = isinstance(core_op(whole), MeasurableOp)
    return text if len(text) <= _LONGEST or is_distribution else f"f({', '.join(parents(whole))})"


def _operation(kind: object, parts: list[ast.expr]) -> ast.expr:
    if operator := _INFIX.get(type(kind)):
        return reduce(lambda left, right: ast.BinOp(left, operator, right), parts)
    match kind:
        case ps.Neg():
            return ast.UnaryOp(ast.USub(), parts[0])
        case Join():
            return ast.List(parts)
        case Subtensor():
            return ast.Subscript(parts[0], parts[1])
    return ast.Call(ast.Name(type(kind).__name__.lower()), parts, [])


def _numbers(array: np.ndarray) -> str:
    if array.size and np.all(array == array.flat[0]):
        return f"{array.flat[0]:.4g}"
    if array.squeeze().ndim != 1:
        return f"<{'×'.join(map(str, array.shape))} array>"
    shown = [f"{number:.4g}" for number in array.ravel()[:_MOST_SHOWN]]
    return f"[{', '.join(shown)}{', …' if array.size > _MOST_SHOWN else ''}]"


def named_draws(
    model: ModelGraph, parameters: np.ndarray, context: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Latent variables, Deterministics and ``expected_reward``, for draws shaped (chain, draw, ·).

    With no context, those that need one are left out.
    """
    draws = model.layout.named(parameters)
    draws |= {rv.name: draws[rv.name].astype(np.int64) for rv in model.latents if is_discrete(rv)}
    shapes, program = _deterministics(model, tuple(model.contexts.lacking(context)))
    has_value = context is not None or not model.contexts.needed
    context = np.zeros((1, model.contexts.layout.size)) if context is None else context
    results = model.evaluate(program, parameters, context) if program else []
    for (name, shape), result in zip(shapes.items(), results, strict=True):
        draws[name] = np.broadcast_to(result, parameters.shape[:2] + shape)
    if has_value:
        draws[VALUE] = model.values(parameters, context)
    return {name: np.array(array) for name, array in draws.items()}


@lru_cache(maxsize=32)
def _deterministics(
    model: ModelGraph, lacking: tuple[str, ...]
) -> tuple[dict[str, tuple[int, ...]], Program | None]:
    """The shapes of those that need none of these contexts, and a verified program for them."""
    probes, unknown = model.probes, [v for v in model.context_inputs if v.name in lacking]
    later = [*(outcome.rv for outcome in model.outcomes), *model.steps.values()]
    own = [v for v in model.source.deterministics if v.name != VALUE and not depends_on([v], later)]
    pairs = zip(own, model.plain(own), strict=True)
    if not (graphs := {v: graph for v, graph in pairs if not depends_on([graph], unknown)}):
        return {}, None
    with working_on("A Deterministic"):
        program = model.compile(list(graphs.values()))
        results = model.evaluate(program, probes.parameters[:, None], probes.contexts)
    shapes = {v.name: static_shape(graph) for v, graph in graphs.items()}
    for (name, shape), result in zip(shapes.items(), results, strict=True):
        ours = np.broadcast_to(result, (len(probes), 1, *shape))[:, 0]
        if case := probes.disagreement(model.source[name], ours):
            raise misread(repr(name), case)
    return shapes, program
