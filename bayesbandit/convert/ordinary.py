"""From a model with observed rows, to a model of one round and the rounds seen so far."""

from collections.abc import Hashable, Sequence

import numpy as np
import pymc as pm
from pytensor.compile import view_op
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort

from bayesbandit.convert.row_axis import RowAxis, rows_depend
from bayesbandit.convert.worth import ExpectedReward, value_of
from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.model.reading.copying import Assembly, Copier, evaluated
from bayesbandit.model.reading.fields import dims_of, indices_in, unwrapped
from bayesbandit.model.reading.refusals import refuse_minibatches
from bayesbandit.schema.fields import VALUE
from bayesbandit.schema.labels import listing

# With more distinct values than this, and no repeats to speak of, a column is a measurement.
_SURELY_ARMS = 20


class OneRound:
    """A model of one round, and the source's data by the names of that model.

    ``levels`` are the labels of a categorical outcome, by which ``worth`` may be given.

    Attributes
    ----------
    model : pymc.Model
    arms : ndarray
        For each row of the data, the position of its arm.
    outcomes, contexts : dict
        Each has a leading axis of rows. An outcome is NaN in the rows that lack it.
    places : dict
        For each outcome, the name of its variable in the source, and the rows that that covers.
    parts : dict
        For each parameter and each other term of the prior, its name in the source.
    """

    def __init__(
        self, source: pm.Model, arm: str, worth: ExpectedReward, levels: Sequence[Hashable] | None
    ) -> None:
        refuse_minibatches(source)
        self._source, self._copy = source, Copier(source)
        self._labels, arm_rows, self.arms = _read_arms(self._copy, arm)
        observed = _outcomes(self._copy, source[arm])
        holders = {unwrapped(source.rvs_to_values[rv]): rv for rv in observed}
        holders = {data: rv for data, rv in holders.items() if data in source.data_vars}
        self._resize = RowAxis(self._copy, source[arm], arm_rows, holders)
        self._rvs = {_outcome_name(source, rv): self._resize(rv, 0) for rv in observed}
        value = self._value_of(worth, levels)
        # Columns that are met from here on serve only Deterministics, and are not asked for.
        columns = dict(self._resize.columns)

        evidence = [*(rv for rv in source.observed_RVs if rv not in observed), *source.potentials]
        wanted = [*self._rvs.values(), *map(self._copy, evidence), value]
        self._used = set(ancestors([graph for graph in wanted if graph is not None]))
        self._along_rows = self._with_rows(source[arm], [*columns, *holders, *observed])
        self._check_rows_stand_alone()

        self.outcomes: dict[str, np.ndarray] = {}
        self.places: dict[str, tuple[str, np.ndarray]] = {}
        self.parts: dict[str, str] = {}
        self._assembly = Assembly(source, {"arm": self._labels}, [VALUE])
        for variable in source.named_vars.values():
            if variable in columns:
                self._add_context(variable, *columns[variable])
            elif variable in source.deterministics:
                self._add_deterministic(variable)
            else:
                self._add_to_prior(variable)
        for name, rv in zip(self._rvs, observed, strict=True):
            self._add_outcome(name, rv)
        if value is not None:
            self._assembly.add_deterministic(VALUE, view_op(value), ("arm",))
        self.model = self._assembly.model
        self.contexts = {
            data.name: np.moveaxis(evaluated(self._copy(column)), axis, 0)
            for column, (data, axis) in columns.items()
        }

    def _value_of(
        self, worth: ExpectedReward, levels: Sequence[Hashable] | None
    ) -> Variable | None:
        source = self._source
        if worth is None and VALUE in source.named_vars:
            worth = VALUE
        if isinstance(worth, str) and worth not in self._rvs:
            return self._named_value(worth)
        dims = source.named_vars_to_dims.get(next(iter(self._rvs)), ())
        levels = levels or (source.coords.get(dims[1]) if len(dims) == 2 else None)
        latents = [self._copy(rv) for rv in source.free_RVs]
        contexts = [data for data, _ in self._resize.columns.values()]
        return value_of(self._rvs, worth, latents, contexts, levels)

    def _named_value(self, name: str) -> Variable:
        source, resize = self._source, self._resize
        n_rows, n_arms = resize.n_rows, len(self._labels)
        choices = [*source.deterministics, *source.free_RVs]
        if (variable := source.named_vars.get(name)) not in choices:
            names = [*self._rvs, *(choice.name for choice in choices)]
            raise ModelError(f"expected_reward is {name!r}, but must be one of {listing(names)}.")
        shape = self._copy.shape(variable)
        if shape == (n_rows,):
            before = dict(resize.columns), dict(resize.done), dict(resize.rows)
            try:
                return resize.for_each_arm(resize(variable, 0), 0)
            except ModelError:
                if n_rows != n_arms:
                    raise
                resize.columns, resize.done, resize.rows = before
        if shape != (n_arms,):
            raise ModelError(
                f"expected_reward is {name!r}, which has shape {shape}, but needs one value for "
                f"each of the {n_rows:,} rows or each of the {n_arms:,} arms."
            )
        return self._copy(variable)

    def _with_rows(self, arm: Variable, columns: list[Variable]) -> set[Variable]:
        """The copies that still have the source's rows, as ``x`` has and ``x.mean()`` lacks."""
        source, by_name = self._source, self._source.named_vars_to_dims
        # With a row for each arm, the rows may run along the arms' own dim, as a price list does.
        row_dim = {
            dim for dim in by_name.get(arm.name, ())[:1] if source.coords[dim] != self._labels
        }
        alike = [v for v in source.data_vars if row_dim.intersection(by_name.get(v.name, ()))]
        found = set(map(self._copy, [arm, *columns, *alike]))
        for node in toposort([self._copy(variable) for variable in source.named_vars.values()]):
            if not found.isdisjoint(node.inputs):
                lengths = {self._resize.n_rows, None}
                found.update(v for v in node.outputs if lengths & {*getattr(v.type, "shape", ())})
        return found

    def _check_rows_stand_alone(self) -> None:
        """A summary of the data, such as a mean to centre by, stays as it is. Nothing else may."""
        source, copy = self._source, self._copy
        random = [copy(rv) for rv in source.basic_RVs]

        def mixes(graph: Variable) -> bool:
            reached = self._along_rows.intersection(ancestors([graph], blockers=random))
            return graph in self._along_rows or any(depends_on([v], random) for v in reached)

        for graph, user in self._resize.shared:
            if graph in self._used and mixes(graph):
                raise rows_depend(user, "looks at the whole of the data for each row")
        for potential in source.potentials:
            if mixes(copy(potential)):
                raise ModelError(
                    f"The Potential {potential.name!r} depends on the rows, so new rounds would "
                    "lack it. Write it as a likelihood: pm.CustomDist(..., logp=..., observed=y)."
                )
        for rv in source.free_RVs:
            if copy(rv) in self._used and any(map(mixes, copy(rv).owner.inputs)):
                raise rows_depend(rv.name, "has a prior that is worked out from the rows")

    def _add_context(self, column: Variable, data: Variable, axis: int) -> None:
        name = self._assembly.spare_name(column.name)
        dims = self._source.named_vars_to_dims.get(column.name, ())
        dims = self._assembly.dims(name, data, dims[:axis] + dims[axis + 1 :])
        self._assembly.add_data(name, data, dims)

    def _add_to_prior(self, variable: Variable) -> None:
        if (copy := self._copy(variable)) in self._used and copy not in self._along_rows:
            seen = self._seen(variable) if variable in self._source.observed_RVs else None
            self._assembly.add_like(variable, copy, seen)
            if variable not in self._source.data_vars:
                self.parts[copy.name] = variable.name

    def _add_outcome(self, name: str, rv: Variable) -> None:
        seen, rows = self._seen(rv), self._resize.rows.get((rv, 0), np.arange(len(self.arms)))
        if not len(np.unique(rows)) == len(rows) == len(seen):
            raise ModelError(
                f"{rv.name!r} does not have one value for each row. Give the arm and the other "
                "data a row for each of its values."
            )
        self._assembly.add_random(name, self._rvs[name], self._arm_dims(name, self._rvs[name], 0))
        self.outcomes[name] = np.full((len(self.arms), *seen.shape[1:]), np.nan)
        self.outcomes[name][rows] = seen
        self.places[name] = rv.name, rows

    def _seen(self, rv: Variable) -> np.ndarray:
        return evaluated(self._copy(self._source.rvs_to_values[rv]))

    def _add_deterministic(self, variable: Variable) -> None:
        """One that no outcome needs is kept if it can be worked out in a round."""
        if variable.name in (VALUE, *self._rvs):
            return
        resize, copy = self._resize, self._copy(variable)
        axes = [axis for axis in range(variable.ndim) if (variable, axis) in resize.done]
        if not axes and copy in self._along_rows:
            axes = [axis for axis, n in enumerate(static_shape(copy)) if n == resize.n_rows]
        try:
            graph = resize(variable, axes[0]) if axes else copy
        except ModelError:
            return
        if axes and (full := resize.for_each_arm(graph, axes[0])) is not graph:
            graph = view_op(full)
        unknown = {*map(self._copy, self._source.basic_RVs), *self._along_rows}
        unknown |= {data for data, _ in resize.columns.values()}
        extra = set(ancestors([graph], blockers=self._used)) - self._used
        if extra & unknown or (extra and depends_on([graph], self._rvs.values())):
            return
        if axes:
            dims = self._arm_dims(variable.name, graph, axes[0])
            self._assembly.add_deterministic(self._assembly.spare_name(variable.name), graph, dims)
        else:
            self._assembly.add_like(variable, graph)

    def _arm_dims(self, name: str, graph: Variable, axis: int) -> tuple[str, ...] | None:
        dims = list(self._source.named_vars_to_dims.get(name, [None] * graph.ndim))
        dims[axis] = "arm"
        return self._assembly.dims(name, graph, dims, axis)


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

    def has_the_rows(rv: Variable) -> bool:
        if row_dims and (dim := by_name.get(rv.name, [None])[0]):
            return dim in row_dims
        return copy.shape(rv)[:1] == copy.shape(arm)[:1]

    needed = set(ancestors(map(copy, played)))
    held = {rv: copy(unwrapped(source.rvs_to_values[rv])) for rv in source.observed_RVs}
    return [
        rv
        for rv in source.observed_RVs
        if copy(rv) in needed
        or depends_on([copy(rv)], [held[other] for other in played])
        or (has_the_rows(rv) and held[rv] not in needed)
    ]


def _outcome_name(source: pm.Model, rv: Variable) -> str:
    """Where some of y is missing, PyMC splits it into y_observed and y_unobserved."""
    name = rv.name.removesuffix("_observed")
    return name if f"{name}_unobserved" in source.named_vars else rv.name


def _read_arms(copy: Copier, name: str) -> tuple[Sequence[Hashable], np.ndarray, np.ndarray]:
    """The arms' labels, what the ``pm.Data`` holds for each arm, and each row's arm.

    An index has an arm for each element that it could pick, and a dose one for each value.
    """
    source = copy.source
    if (data := source.named_vars.get(name)) not in source.data_vars:
        raise ModelError(
            f"arm is {name!r}, which is not a pm.Data of the model. It has "
            f"{listing([v.name for v in source.data_vars]) or 'none'}. Wrap each row's arm, as in "
            f"idx = pm.Data('{name}_idx', idx), index by that, and pass arm='{name}_idx'."
        )
    values = evaluated(copy(data))
    if values.ndim == 2 and np.isin(values, [0, 1]).all() and np.all(values.sum(axis=1) == 1):
        dim = source.named_vars_to_dims.get(name, [None])[-1]
        labels = source.coords.get(dim) or range(values.shape[1])
        return labels, np.eye(len(labels), dtype=values.dtype), values.argmax(axis=1)
    if values.ndim != 1:
        raise ModelError(
            f"The arm {name!r} has shape {values.shape}, but needs one number for each row, or "
            "a column for each arm with a single 1 in each row."
        )
    if not np.isfinite(values).all():
        raise ModelError(f"The arm {name!r} is missing in row {np.isfinite(values).argmin()}.")

    tables = [
        (copy.shape(table)[axis], sorted(dims_of(source, table, axis)))
        for index, table, axis in indices_in(source.observed_RVs)
        if unwrapped(index) is data
    ]
    if not tables:
        distinct, positions = np.unique(values, return_inverse=True)
        check_is_choice(name, len(distinct), len(values))
        return distinct.tolist(), distinct, positions
    n_arms = min(length for length, _ in tables)
    if (is_bad := (values < 0) | (values >= n_arms) | (values % 1 != 0)).any():
        raise ModelError(
            f"The arm {name!r} holds {values[is_bad][0]} in row {is_bad.argmax()}, but is an index "
            f"from 0 to {n_arms - 1}."
        )
    coords = [source.coords[dim] for length, dims in tables if length == n_arms for dim in dims]
    labels = next(filter(None, coords), range(n_arms))
    return labels, np.arange(n_arms, dtype=values.dtype), values.astype(np.int64)


def check_is_choice(name: str, n_distinct: int, n_rows: int) -> None:
    if n_distinct > max(_SURELY_ARMS, n_rows / 2):
        raise ModelError(
            f"The arm {name!r} has {n_distinct:,} distinct numbers in {n_rows:,} rows, so it is no "
            "choice among a few. Name the data that says which arm each row played."
        )
