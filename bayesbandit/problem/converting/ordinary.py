"""From a model with observed rows, to a model of one round and the rounds seen so far."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
from pymc.data import MinibatchOp
from pytensor.compile import view_op
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort

from bayesbandit.errors import ModelError
from bayesbandit.problem.arms import listing
from bayesbandit.problem.converting.arms import read_arms
from bayesbandit.problem.converting.copying import Assembly, Copier, evaluated
from bayesbandit.problem.converting.row_axis import RowAxis, rows_depend
from bayesbandit.problem.converting.worth import Worth, value_of
from bayesbandit.problem.graph.nodes import all_ops, depends_on, static_shape
from bayesbandit.problem.indices import unwrapped
from bayesbandit.problem.names import VALUE


class Round(NamedTuple):
    """A model of one round, and the source's data by the names of that model.

    Attributes
    ----------
    arms : ndarray
        For each row of the data, the position of its arm.
    outcomes, contexts : dict
        Each has a leading axis of rows. An outcome is NaN in the rows that lack it.
    places : dict
        For each outcome, the name of its variable in the source, and the rows that that covers.
    parts : dict
        For each parameter and each other term of the prior, its name in the source.
    """

    model: pm.Model
    arms: np.ndarray
    outcomes: dict[str, np.ndarray]
    contexts: dict[str, np.ndarray]
    places: dict[str, tuple[str, np.ndarray]]
    parts: dict[str, str]


def one_round(
    source: pm.Model, arm: str, worth: Worth, levels: Sequence[Hashable] | None = None
) -> Round:
    """``levels`` are the labels of a categorical outcome, by which ``worth`` may be given."""
    if any(isinstance(op, MinibatchOp) for op in all_ops(source.named_vars.values())):
        raise ModelError("The model uses pm.Minibatch. Give it the whole data, in pm.Data.")
    copy = Copier(source)
    arms = read_arms(copy, arm)
    observed = _outcomes(copy, source[arm])
    holders = {unwrapped(source.rvs_to_values[rv]): rv for rv in observed}
    holders = {data: rv for data, rv in holders.items() if data in source.data_vars}
    resize = RowAxis(copy, source[arm], arms.rows, holders)

    outcomes = {_outcome_name(source, rv): resize(rv, 0).graph for rv in observed}
    places = {
        name: (rv.name, _rows_of(resize, copy, rv))
        for name, rv in zip(outcomes, observed, strict=True)
    }
    if worth is None and VALUE in source.named_vars:
        worth = VALUE
    value = None
    if isinstance(worth, str) and worth not in outcomes:
        value = _named_value(resize, copy, worth, len(arms.labels))
    columns = dict(resize.columns)
    contexts = [column.data for column in columns.values()]
    latents = [copy(rv) for rv in source.free_RVs]
    if value is None:
        dims = source.named_vars_to_dims.get(observed[0].name, ())
        levels = levels or (source.coords.get(dims[1]) if len(dims) == 2 else None)
        value = value_of(outcomes, worth, latents, contexts, levels)

    evidence = [*(rv for rv in source.observed_RVs if rv not in observed), *source.potentials]
    along_rows = _along_rows(copy, source[arm], [*columns, *holders, *observed])
    used = set(
        ancestors([*outcomes.values(), *map(copy, evidence), *[value] * (value is not None)])
    )
    _check_rows_stand_alone(resize, copy, along_rows, used)

    assembly = Assembly(source, {"arm": arms.labels}, [VALUE])
    parts = {}
    for variable in source.named_vars.values():
        if variable in columns:
            name, (data, axis) = assembly.spare_name(variable.name), columns[variable]
            dims = list(source.named_vars_to_dims.get(variable.name, ()))
            assembly.add_data(name, data, assembly.dims(name, data, dims[:axis] + dims[axis + 1 :]))
        elif variable in source.deterministics:
            if variable.name != VALUE:
                _add_deterministic(assembly, resize, copy, variable, along_rows, used, outcomes)
        elif copy(variable) in used and copy(variable) not in along_rows:
            is_seen = variable in source.observed_RVs
            seen = evaluated(copy(source.rvs_to_values[variable])) if is_seen else None
            assembly.add_like(variable, copy(variable), seen)
            if variable not in source.data_vars:
                parts[copy(variable).name] = variable.name
    for name, rv in outcomes.items():
        assembly.add_random(name, rv, _arm_dims(assembly, name, rv, 0))
    if value is not None:
        assembly.add_deterministic(VALUE, view_op(value), ("arm",))

    seen = {}
    for name, (original, rows) in places.items():
        values = evaluated(copy(source.rvs_to_values[source[original]]))
        seen[name] = np.full((resize.n_rows, *values.shape[1:]), np.nan)
        seen[name][rows] = values
    given = {
        data.name: np.moveaxis(evaluated(copy(variable)), axis, 0)
        for variable, (data, axis) in columns.items()
    }
    return Round(assembly.model, arms.positions, seen, given, places, parts)


def _outcomes(copy: Copier, arm: Variable) -> list[Variable]:
    """Observed variables that have nothing to do with the rounds are evidence in the prior."""
    source = copy.source
    if not source.observed_RVs:
        raise ModelError(
            "The model has no observed variable. Give its data as observed=, or if it describes "
            "one round, pass it to Bandit(model)."
        )
    played = [rv for rv in source.observed_RVs if depends_on([copy(rv)], [copy(arm)])]
    if not played:
        raise ModelError(
            f"No observed variable depends on {arm.name!r}. Index by the pm.Data itself, as in "
            f"mu[{arm.name}], and not by the array that it was made from."
        )
    by_name = source.named_vars_to_dims
    row_dims = {by_name.get(variable.name, [None])[0] for variable in [arm, *played]} - {None}
    needed = set(ancestors(map(copy, played)))
    held = {rv: copy(unwrapped(source.rvs_to_values[rv])) for rv in source.observed_RVs}
    return [
        rv
        for rv in source.observed_RVs
        if copy(rv) in needed
        or depends_on([copy(rv)], [held[other] for other in played])
        or (by_name.get(rv.name, [None])[0] in row_dims and held[rv] not in needed)
    ]


def _outcome_name(source: pm.Model, rv: Variable) -> str:
    """Where some of y is missing, PyMC splits it into y_observed and y_unobserved."""
    name = rv.name.removesuffix("_observed")
    return name if f"{name}_unobserved" in source.named_vars else rv.name


def _rows_of(resize: RowAxis, copy: Copier, rv: Variable) -> np.ndarray:
    rows = resize(rv, 0).rows
    rows = np.arange(resize.n_rows) if rows is None else rows
    if (
        len(np.unique(rows)) < len(rows)
        or len(rows) != copy.shape(copy.source.rvs_to_values[rv])[0]
    ):
        raise ModelError(
            f"{rv.name!r} does not have one value for each row. Give the arm and the other data "
            "a row for each of its values."
        )
    return rows


def _named_value(resize: RowAxis, copy: Copier, name: str, n_arms: int) -> Variable:
    source = copy.source
    if (variable := source.named_vars.get(name)) not in [*source.deterministics, *source.free_RVs]:
        names = [v.name for v in [*source.observed_RVs, *source.deterministics, *source.free_RVs]]
        raise ModelError(f"expected_reward is {name!r}, but must be one of {listing(names)}.")
    shape = copy.shape(variable)
    if shape == (resize.n_rows,):
        try:
            return resize.for_each_arm(resize(variable, 0).graph, 0)
        except ModelError:
            if shape != (n_arms,):
                raise
    if shape != (n_arms,):
        raise ModelError(
            f"expected_reward is {name!r}, which has shape {shape}, but needs one value for each "
            f"of the {resize.n_rows:,} rows or each of the {n_arms:,} arms."
        )
    return copy(variable)


def _along_rows(copy: Copier, arm: Variable, columns: list[Variable]) -> set[Variable]:
    """The copies that still have all of the source's rows, as ``x`` has and ``x.mean()`` lacks."""
    by_name, n_rows = copy.source.named_vars_to_dims, copy.shape(arm)[0]
    row_dim = set(by_name.get(arm.name, ())[:1])
    alike = [v for v in copy.source.data_vars if row_dim.intersection(by_name.get(v.name, ()))]
    found = set(map(copy, [arm, *columns, *alike]))
    for node in toposort([copy(variable) for variable in copy.source.named_vars.values()]):
        if not found.isdisjoint(node.inputs):
            shapes = {v: getattr(v.type, "shape", ()) for v in node.outputs}
            found.update(v for v, shape in shapes.items() if {n_rows, None} & set(shape))
    return found


def _check_rows_stand_alone(
    resize: RowAxis, copy: Copier, along_rows: set[Variable], used: set[Variable]
) -> None:
    """A summary of the data, such as a mean to centre by, stays as it is now. Nothing else may."""
    source = copy.source
    random = [copy(rv) for rv in source.basic_RVs]

    def mixes(graph: Variable) -> bool:
        reached = along_rows.intersection(ancestors([graph], blockers=random))
        return graph in along_rows or any(depends_on([v], random) for v in reached)

    for graph, user in resize.shared:
        if graph in used and mixes(graph):
            raise rows_depend(user, "looks at the whole of the data for each row")
    for potential in source.potentials:
        if mixes(copy(potential)):
            raise ModelError(
                f"The Potential {potential.name!r} depends on the rows, so new rounds would lack "
                "it. Write it as a likelihood: pm.CustomDist(name, ..., logp=..., observed=y)."
            )
    for rv in source.free_RVs:
        if copy(rv) in used and any(map(mixes, copy(rv).owner.inputs)):
            raise rows_depend(rv.name, "has a prior that is worked out from the rows")


def _add_deterministic(
    assembly: Assembly,
    resize: RowAxis,
    copy: Copier,
    variable: Variable,
    along_rows: set[Variable],
    used: set[Variable],
    outcomes: Mapping[str, Variable],
) -> None:
    """One that no outcome needs is kept if it can be worked out in a round, and else left out."""
    source, name = copy.source, assembly.spare_name(variable.name)
    axes = [axis for axis in range(variable.ndim) if (variable, axis) in resize.done]
    shape = copy.shape(variable) if copy(variable) in along_rows and not axes else ()
    axes += [axis for axis, length in enumerate(shape) if length == resize.n_rows]
    try:
        graph = resize(variable, axes[0]).graph if axes else copy(variable)
    except ModelError:
        return
    unknown = {*map(copy, source.basic_RVs), *(c.data for c in resize.columns.values())} - used
    reached = set(ancestors([graph], blockers=used))
    if graph not in used and depends_on([graph], outcomes.values()):
        return
    if name in outcomes or reached & unknown or (reached - used) & along_rows:
        return
    if not axes:
        assembly.add_like(variable, graph)
        return
    if (full := resize.for_each_arm(graph, axes[0])) is not graph:
        if depends_on([graph], outcomes.values()):
            return
        graph = view_op(full)
    assembly.add_deterministic(name, graph, _arm_dims(assembly, variable.name, graph, axes[0]))


def _arm_dims(assembly: Assembly, name: str, graph: Variable, axis: int) -> tuple[str, ...] | None:
    dims = list(assembly.source.named_vars_to_dims.get(name, [None] * len(static_shape(graph))))
    dims[axis] = "arm"
    return assembly.dims(name, graph, dims, axis)
