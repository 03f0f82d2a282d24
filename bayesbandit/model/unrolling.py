"""A moving model as an ordinary PyMC model of all its periods."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import depends_on, positions_in, static_shape
from bayesbandit.graph.program import Program, compile_batched
from bayesbandit.graph.sampling import quantile_of
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import LOCATION_SCALE, family_name, parameters_of
from bayesbandit.model.export import add_rows, first_name, prior_only
from bayesbandit.model.problem import Problem, remembered
from bayesbandit.model.reading.copying import snapshot
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.schema.fields import VALUE
from bayesbandit.schema.rows import Timeline, flat_timeline

_MOST_PERIODS = 100_000
_PERIOD = "period_number"


def unrolled_model(problem: Problem, timeline: Timeline, are_rounds: bool) -> pm.Model:
    """``X`` is then a Deterministic with a first dim of periods, and ``first_X`` has its prior."""
    model, (rows, periods, n_steps) = problem.graph, flat_timeline(timeline)
    if n_steps > _MOST_PERIODS:
        raise ModelError(f"That is over {_MOST_PERIODS:,} periods to unroll. Use longer ones.")
    with prior_only(problem) as result:
        result.add_coord("period", np.arange(n_steps + 1))
        first, paths = _unrolled(problem, n_steps, is_scaled=False)
        for own, path in paths.items():
            dims = model.source.named_vars_to_dims.get(own.name, [None] * own.ndim)
            pm.Deterministic(own.name, path, dims=None if None in dims else ("period", *dims))
        present = first | {own: path[-1] for own, path in paths.items()}
        add_rows(
            problem, rows, present, are_rounds, {v: path[periods] for v, path in paths.items()}
        )
    return result


@remembered
def unrolled_problem(problem: Problem, n_steps: int) -> Problem:
    """The same round as a still model, with its period as a last context. It has no values."""
    model, names = problem.graph, [*problem.contexts.names, _PERIOD]
    with working_on("The model of all periods"), prior_only(problem) as result:
        given, paths = _unrolled(problem, n_steps, is_scaled=True)
        period = pm.Data(_PERIOD, np.int64(0))
        for own, path in paths.items():
            # An index into the flat path is one that rewrites leave alone, and Numba can batch.
            places = positions_in(own)
            given[own] = path.ravel()[period * places.data.size + places]
        for own, data in zip(model.context_inputs, model.context_data, strict=True):
            given[own] = pm.Data(data.name, data.get_value()).astype("float64")
        for outcome in model.outcomes_in_order:
            rv = graph_replace(
                model.with_inputs(model.drawn_afresh(outcome.rv)), given, strict=False
            )
            dims = model.source.named_vars_to_dims[outcome.name]
            result.register_rv(rv, outcome.name, dims=dims, default_transform=None)
            given[outcome.every_arm] = rv.astype("float64")
        if VALUE not in result.named_vars:
            pm.Deterministic(VALUE, pt.zeros(len(model.arms)), dims="arm")
    return Problem(
        snapshot(result, problem.outcomes.names, names),
        tuple(problem.outcomes.names),
        tuple(names),
        True,
    )


def at_period(problem: Problem, unrolled: Problem, draws: np.ndarray, period: int) -> np.ndarray:
    """The problem's own parameters, from draws of its unrolled form."""
    named, inputs = unrolled.layout.named(draws), _shocks(problem, True)[0]
    current = {own.name: named[first_name(problem, own.name)] for own in problem.graph.parameters}
    shocks = [named[f"shock_{i}"] for i in range(len(inputs))]
    step = _step_program(problem)
    for t in range(period):
        moved = step(*current.values(), *(own[:, t] for own in shocks))
        current |= zip(problem.motion.names, moved, strict=True)
    return problem.layout.join(current.values(), (len(draws),))


@remembered
def _step_program(problem: Problem) -> Program:
    inputs, _, graphs = _shocks(problem, True)
    return compile_batched(dict.fromkeys([*problem.graph.parameters, *inputs], (None,)), graphs)


@remembered
def _shocks(
    problem: Problem, is_scaled: bool
) -> tuple[list[Variable], list[Variable], list[Variable]]:
    """Each draw in a step becomes a function of a *shock*, which owes nothing to the path.

    Returns an input for each shock, its distribution, and the steps in terms of those inputs. A
    shock that ``is_scaled`` has the step's own size. Our sampler standardises it where the data are
    weak, which ``pm.sample`` would not.
    """
    inputs, laws, replaced = list[Variable](), [], dict[Variable, Variable]()
    moving = [own for own in problem.graph.parameters if own.name in problem.motion.names]
    for node in toposort(problem.motion.graphs):
        if isinstance(node.op, RandomVariable):
            own = node.op.make_node(*simplify(node.inputs, replaced)).default_output()
            law, shock, replaced[node.default_output()] = _shock(own, [*moving, *inputs], is_scaled)
            laws.append(law)
            inputs.append(shock)
    return inputs, laws, simplify(problem.motion.graphs, replaced)


def _unrolled(
    problem: Problem, n_steps: int, is_scaled: bool
) -> tuple[dict[Variable, Variable], ...]:
    """In the model that is being built: each parameter at first, and each moving one's path."""
    result, (inputs, laws, graphs) = pm.modelcontext(None), _shocks(problem, is_scaled)
    first = {
        own: result[first_name(problem, own.name)].astype("float64")
        for own in problem.graph.parameters
    }
    moving = [own for name in problem.motion.names for own in first if own.name == name]
    if not n_steps:
        return first, {own: first[own][None] for own in moving}
    shocks = [
        result.register_rv(
            change_dist_size(graph_replace(law, first, strict=False), n_steps, expand=True),
            f"shock_{i}",
        )
        for i, law in enumerate(laws)
    ]
    fixed, starts = [own for own in first if own not in moving], [first[own] for own in moving]

    def step(*given: Variable) -> list[Variable]:
        pairs = zip([*inputs, *moving, *fixed], given, strict=True)
        return graph_replace(
            graphs, {v: pt.specify_shape(new, v.type.shape) for v, new in pairs}, strict=False
        )

    def at_once(own: Variable, graph: Variable) -> Variable | None:
        """For a walk, which is a running sum, or a fresh draw. A loop is four times slower."""
        is_sum = graph.owner and graph.owner.op == pt.add and graph.owner.inputs.count(own) == 1
        change = sum(v for v in graph.owner.inputs if v is not own) if is_sum else graph
        if depends_on([change], moving):
            return None
        given = dict(zip(inputs, shocks, strict=True)) | {v: first[v] for v in fixed}
        changes = vectorize_graph(change, given) + np.zeros((n_steps, *own.type.shape), own.dtype)
        return first[own] + changes.cumsum(axis=0) if is_sum else changes

    if None in (later := list(map(at_once, moving, graphs))):
        others = [first[own] for own in fixed]
        looped = pytensor.scan(step, shocks, starts, others, n_steps, return_updates=False)
        later = looped if len(moving) > 1 else [looped]
    return first, {
        own: pt.specify_shape(pt.concatenate([start[None], rest]), (n_steps + 1, *own.type.shape))
        for own, start, rest in zip(moving, starts, later, strict=True)
    }


def _shock(
    rv: Variable, on_path: list[Variable], is_scaled: bool
) -> tuple[Variable, Variable, Variable]:
    """Its distribution, an input for one period's, and the draw in terms of that."""
    op, shape, arguments = rv.owner.op, static_shape(rv), parameters_of(rv)
    shock = pt.tensor(dtype=rv.dtype, shape=shape)
    if isinstance(op, pm.MvNormal):
        draw = arguments[0] + pt.matvec(pt.linalg.cholesky(arguments[1]), shock)
        return pm.Normal.dist(shape=shape), shock, draw
    if isinstance(op, LOCATION_SCALE) and not depends_on(arguments[:-2], on_path):
        location, scale, own = *arguments[-2:], 1.0
        if is_scaled and not depends_on([scale], on_path):
            # What stands still has a shock all the same, since a point mass has no density.
            own, scale = pt.switch(scale > 0, scale, 1.0), scale > 0
        law = op.make_node(rv.owner.inputs[0], shape, *arguments[:-2], 0.0, own).default_output()
        is_log = isinstance(op, pm.LogNormal)
        return law, shock, pt.exp(location) * shock**scale if is_log else location + scale * shock
    level = pt.tensor(dtype="float64", shape=shape)
    try:
        if not depends_on(arguments, on_path):
            pm.logp(rv, shock, warn_rvs=False)  # Some are only parts of PyMC's distributions.
            return rv, shock, shock
        return pm.Uniform.dist(shape=shape), level, quantile_of(rv, level).astype(rv.dtype)
    except NotImplementedError:
        raise ModelError(
            f"A {family_name(rv)} step cannot be unrolled, since PyMC lacks its quantiles or "
            "density. Write it as a function of Normal draws."
        ) from None
