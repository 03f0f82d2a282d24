"""A problem given back: as a PyMC model with observed data, as formulas and as named draws."""

from collections.abc import Callable
from functools import lru_cache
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
from bayesbandit.graph.simplify import dense
from bayesbandit.model.distributions.families import (
    family_name,
    is_discrete,
    parameters_of,
    untruncated,
)
from bayesbandit.model.problem import Problem
from bayesbandit.model.reading.copying import copying
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcome
from bayesbandit.model.reading.refusals import misread, working_on
from bayesbandit.schema.fields import VALUE
from bayesbandit.schema.rows import Rows

OBSERVATION = "observation"
# Beyond this many rounds, an observation for each would make the exported model slow.
_MOST_EXPANDED = 200_000

_INFIX = {ps.Add: "+", ps.Sub: "-", ps.Mul: "*", ps.TrueDiv: "/", ps.Pow: "**", Dot: "@"}
_UNSEEN = DimShuffle, SpecifyShape, Alloc, ViewOp, ScalarFromTensor, ps.Cast, ps.Identity
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "@": 2, "**": 3}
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
    with prior_only(model := problem.graph) as result:
        parameters = {own: result[own.name].astype("float64") for own in model.parameters}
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
    if VALUE not in result.named_vars and not depends_on([model.value], model.context_inputs):
        pm.Deterministic(VALUE, _batched([model.value], {}, parameters)[0], dims="arm")
    if len(rows):
        result.add_coord(OBSERVATION, np.arange(len(rows)))
        for outcome in model.outcomes:
            _observe(problem, outcome, rows, parameters, are_rounds, by_row)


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


def prior_only(model: ModelGraph) -> pm.Model:
    """A copy without the outcomes, the contexts, the steps and whatever depends on them.

    A moving parameter ``X`` becomes ``first_X``, and loses the Deterministics that follow it.
    """
    source = model.source
    with copying():
        graph, copies = fgraph_from_model(source)
    per_round = [*(o.rv for o in model.outcomes), *model.context_data, *model.steps.values()]
    for variable in source.named_vars.values():
        moves = variable in source.deterministics and depends_on([variable], model.steps)
        if moves or depends_on([variable], per_round):
            graph.remove_output(graph.outputs.index(copies[variable]))
    result = model_from_fgraph(graph, mutate_fgraph=True)
    for name in (rv.name for rv in model.steps):
        rv = result.named_vars[f"first_{name}"] = result.named_vars.pop(name)
        for variable in rv, result.rvs_to_values[rv]:
            variable.name = f"first_{variable.name}"
        if dims := result.named_vars_to_dims.pop(name, None):
            result.named_vars_to_dims[rv.name] = dims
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
    """The lines of the prior, those of the likelihood as one text, and what an arm is worth."""
    source, name, printer = model.source, model.outcome.name, _Printer(model)
    prior = [f"{rv.name} ~ {printer.distribution(rv)}{_order(model, rv)}" for rv in model.latents]
    prior += [f"{rv.name} ~ {printer.distribution(rv)}, observed" for rv in source.observed_RVs]
    prior += [f"{v.name} ~ Potential({printer.definition(v)})" for v in source.potentials]
    derived = {v.name: f"{v.name} = {printer.definition(v)}" for v in source.deterministics}
    steps = [v for v in model.steps.values() if v in source.free_RVs]
    prior += [f"{rv.name} ~ {printer.distribution(rv)}" for rv in steps]
    value = derived.pop(VALUE, f"the mean of {name}")
    outcomes = model.outcomes_in_order
    likelihood = [derived.pop(v.name) for v in source.deterministics if model.is_per_round(v)]
    likelihood += [f"{o.name} ~ {printer.distribution(o.rv)}" for o in outcomes]
    return [*prior, *derived.values()], "\n".join(likelihood), value


def _order(model: ModelGraph, rv: Variable) -> str:
    transform = model.source.rvs_to_transforms[rv]
    parts = getattr(transform, "transform_list", [transform])
    return ", ordered" if any(isinstance(part, Ordered) for part in parts) else ""


class _Printer:
    """PyMC's own printer hides every array and expression."""

    def __init__(self, model: ModelGraph) -> None:
        self._model = model
        self._named = list(model.source.named_vars.values())

    def distribution(self, rv: Variable) -> str:
        op = rv.owner.op
        if isinstance(op, TruncatedRV):
            limits = ", ".join(map(self._text, rv.owner.inputs[-2:]))
            return f"Truncated({self.distribution(untruncated(rv))}, {limits})"
        if getattr(op, "extended_signature", True):
            parameters = parameters_of(rv)
        else:
            parameters = [
                v for v in rv.owner.inputs if not isinstance(v.type, RandomType | NoneTypeT)
            ]
        if isinstance(op, pm.Gamma | pm.Exponential):
            # PyMC keeps a scale, and users write a rate.
            scale = parameters[-1]
            while isinstance(scale.owner and scale.owner.op, DimShuffle):
                scale = scale.owner.inputs[0]
            is_inverted = isinstance(core_op(scale), ps.Reciprocal)
            parameters[-1] = scale.owner.inputs[0] if is_inverted else 1 / scale
        elif isinstance(op, pm.HalfNormal):
            parameters = parameters[1:]
        return f"{family_name(rv)}({', '.join(self._brief(p, self._text(p)) for p in parameters)})"

    def definition(self, variable: Variable) -> str:
        return self._brief(variable, self._operation(variable, 0, 0))

    def _brief(self, variable: Variable, text: str) -> str:
        return text if len(text) <= _LONGEST else self._opaque(variable)

    def _parents(self, variable: Variable) -> list[Variable]:
        others = [v for v in self._named if v is not variable]
        reached = set(ancestors([variable], blockers=others))
        return [v for v in others if v in reached]

    def _opaque(self, variable: Variable) -> str:
        return f"f({', '.join(parent.name for parent in self._parents(variable))})"

    def _text(self, variable: Variable, binding: int = 0, depth: int = 0) -> str:
        if variable in self._named:
            return variable.name
        if isinstance(variable.owner and variable.owner.op, MeasurableOp):
            return self.distribution(variable)
        return self._operation(variable, binding, depth)

    def _operation(self, variable: Variable, binding: int, depth: int) -> str:
        if not self._parents(variable):
            [folded] = self._model.plain([variable])
            if isinstance(folded, Constant):
                return _numbers(np.asarray(dense(folded).data))
        if variable.owner is None or depth > _DEEPEST:
            return self._opaque(variable)
        op, inputs = variable.owner.op, variable.owner.inputs
        kind = core_op(variable)
        if isinstance(kind, _UNSEEN):
            return self._text(inputs[0], binding, depth)
        if isinstance(kind, ps.Second):
            return self._text(inputs[1], binding, depth)
        if isinstance(kind, ps.Neg):
            return f"-{self._text(inputs[0], 3, depth + 1)}"
        if isinstance(kind, Join):
            return f"[{', '.join(self._text(part, 0, depth + 1) for part in inputs)}]"
        if isinstance(op, Subtensor) and op.idx_list == (0,):
            return f"{self._text(inputs[0], 4, depth + 1)}[{self._text(inputs[1])}]"
        if symbol := _INFIX.get(type(kind)):
            level = _PRECEDENCE[symbol]
            bindings = [level + (symbol == "**"), *[level + 1] * (len(inputs) - 1)]
            text = f" {symbol} ".join(
                self._text(part, own, depth + 1) for part, own in zip(inputs, bindings, strict=True)
            )
            return f"({text})" if level < binding else text
        if isinstance(kind, ps.ScalarOp):
            parts = ", ".join(self._text(part, 0, depth + 1) for part in inputs)
            return f"{type(kind).__name__.lower()}({parts})"
        return self._opaque(variable)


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
    graphs, program, has_value = _prepared(
        model, tuple(v for v in model.context_inputs if v.name in model.contexts.lacking(context))
    )
    if context is None:
        context = np.zeros((1, model.contexts.layout.size))
    if program:
        results = model.evaluate(program, parameters, context)
        for (name, graph), result in zip(graphs.items(), results, strict=True):
            draws[name] = np.broadcast_to(result, parameters.shape[:2] + static_shape(graph))
    if has_value:
        draws[VALUE] = model.values(parameters, context)
    return {name: np.array(array) for name, array in draws.items()}


@lru_cache(maxsize=32)
def _prepared(
    model: ModelGraph, lacking: tuple[Variable, ...]
) -> tuple[dict[str, Variable], Program | None, bool]:
    """The Deterministics that need none of these contexts, and whether the value is such a one."""
    deterministics = [
        v
        for v in model.source.deterministics
        if v.name != VALUE and not (model.is_per_round(v) or model.is_per_period(v))
    ]
    graphs = dict(zip((v.name for v in deterministics), model.plain(deterministics), strict=True))
    graphs = {name: g for name, g in graphs.items() if not depends_on([g], lacking)}
    program = _verified(model, graphs) if graphs else None
    return graphs, program, not depends_on([model.value], lacking)


def _verified(model: ModelGraph, graphs: dict[str, Variable]) -> Program:
    probes = model.probes
    with working_on("A Deterministic"):
        program = model.compile(list(graphs.values()))
        results = model.evaluate(program, probes.parameters[:, None], probes.contexts)
    for (name, graph), result in zip(graphs.items(), results, strict=True):
        ours = np.broadcast_to(result, (len(probes), 1, *static_shape(graph)))[:, 0]
        if case := probes.disagreement(model.source[name], ours):
            raise misread(repr(name), case)
    return program
