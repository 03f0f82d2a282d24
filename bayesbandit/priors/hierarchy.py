"""Many experiments that follow one model and share some variables: their rows, and log density.

A shared variable appears once, and any other once for each experiment. Where the arms of an
experiment are independent given the rest, a variable over the arms appears once for each *cell*: an
arm that some experiment tried. An experiment may then have any number of arms, and none is padded.
Small discrete variables of a cell are summed out.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numba
import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.replace import vectorize_graph
from scipy import stats

from bayesbandit.compiling import uninterrupted
from bayesbandit.errors import DataError, ModelError
from bayesbandit.graph.nodes import Reference, building_graphs, depends_on, parts_in, static_shape
from bayesbandit.graph.program import exported, stabilised
from bayesbandit.graph.simplify import simplify
from bayesbandit.inference.density.coordinates import StandardisedPrior
from bayesbandit.inference.density.terms import ArmSlices, log_likelihood
from bayesbandit.log.reading import Table, read_table
from bayesbandit.log.sums import refuse_sums
from bayesbandit.log.tables import Naming, read_batch
from bayesbandit.log.totals import checked, stand_ins
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.prior import Prior
from bayesbandit.model.problem import Problem
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.model.sharing import Sharing
from bayesbandit.schema.cells import label_texts
from bayesbandit.schema.fields import Layout
from bayesbandit.schema.rows import Rows

# The most joint values of a cell's discrete variables. Each costs a pass over the rows.
_MOST_STATES = 64
_PILOT_DRAWS = 200

type _State = dict[Variable, Variable]
"""A value for each discrete variable of a cell."""


class Experiments(NamedTuple):
    """The rows of many experiments, with the position of each row's cell and cell's experiment."""

    rows: Rows
    cell: np.ndarray
    experiment: np.ndarray


def read_past(
    table: Table,
    problem: Problem,
    takes_any_arms: bool,
    experiment: str,
    *,
    arm: str = "arm",
    reward: Any = None,
    context: Any = None,
    check_sums: bool = True,
    **others: str | None,
) -> Experiments:
    """If the model ``takes_any_arms``, all rows count as its first arm's, in cells of their own."""
    named = context if isinstance(context, Mapping) and context else None
    naming = Naming.of(problem, arm, reward, named, **others)
    if experiment in naming.required:
        raise DataError(f"The experiment needs a column of its own, not {experiment!r}.")
    sheet = read_table(table, [*naming.required, experiment], naming.optional)
    naming = naming.completed(sheet)
    if sheet.frame.empty:
        raise DataError("The table has no rows.")
    with sheet.naming_rows():
        experiments, labels = label_texts(sheet[experiment]), label_texts(sheet[arm])
        if takes_any_arms:
            frame = sheet.frame.copy(deep=False)
            frame.isetitem(sheet.position(arm), [problem.arms.labels[0]] * len(frame))
        else:
            frame, labels = sheet.frame, _known(sheet[arm], problem)
        batch = read_batch(replace(sheet, frame=frame), problem, naming)
        if check_sums:
            refuse_sums(sheet, arm, batch.totals, "check_sums=False", not takes_any_arms)
        columns = checked(problem, batch.given, batch.names)
    rows, source = stand_ins(problem, columns, columns["repeats"])
    if not len(rows):
        raise DataError("The table has no rounds.")
    cell, cells = pd.MultiIndex.from_arrays([experiments[source], labels[source]]).factorize()
    arms = np.empty(len(cells), np.int64)
    arms[cell] = rows.arm
    merged = replace(rows, arm=cell).merged()
    by_cell = cells.get_level_values(0).factorize()[0]
    return Experiments(replace(merged, arm=arms[merged.arm]), merged.arm, by_cell)


def _known(cells: pd.Series, problem: Problem) -> np.ndarray:
    try:
        return problem.arms.positions(cells)
    except DataError as error:
        raise DataError(
            f"{error.problem} This model tells its arms apart, or ties them together, so it needs "
            "every arm of the past among its own.",
            error.row,
        ) from None


class PooledDensity(NamedTuple):
    """``function`` gives the log density at a flat point, and its gradient.

    The shared variables come first in a point. ``centre`` is a typical one under the prior, and
    ``spread`` says how far from it others lie.
    """

    function: Callable[[np.ndarray], tuple[float, np.ndarray]]
    centre: np.ndarray
    spread: np.ndarray


class Hierarchy:
    """One model's graphs, sorted by how often they count.

    Attributes
    ----------
    shared : Layout
        Of the shared variables, unconstrained.
    takes_any_arms : bool
        Whether the model treats all arms alike and apart, so that their labels mean nothing.
    """

    def __init__(self, problem: Problem, sharing: Sharing, form: Prior | StandardisedPrior) -> None:
        self._model, self._prior, self._form = problem.graph, problem.prior, form
        model, free = self._model, {variable.name: variable for variable in form.free}
        self._shared = [free[name] for name in sharing.shared]
        self.shared = Layout({v.name: v.type.shape for v in self._shared})
        self._places = np.r_[*(form.layout.slices[name] for name in sharing.shared)]
        own = [free[name] for name in sharing.own]
        self._check_evidence(sharing)

        self._local = local = ArmSlices(model, own)
        terms = self._terms()
        self._once = _total([term for term, of in terms if of.isdisjoint(own)])
        terms = [(term, of) for term, of in terms if not of.isdisjoint(own)]
        while True:
            self._by_experiment = _total([t for t, of in terms if of.isdisjoint(local.slices)])
            self._by_cell = _total(
                [self._of_arm(term, of) for term, of in terms if not of.isdisjoint(local.slices)]
            )
            self._by_row = log_likelihood(model, local, form.constrained)
            if not (whole := local.leaks([self._by_cell, self._by_row]) or self._entangled(own)):
                break
            local.share(whole)
        self._whole = [variable for variable in own if variable not in local.slices]
        self._states = self._discrete_states()
        self.takes_any_arms = not depends_on([self._by_cell, self._by_row], [model.arm])
        with working_on("The model of all experiments"):
            self._verify()

    def _verify(self) -> None:
        """One experiment that tried every arm is the model itself, with nothing summed out."""
        probes, form, arms = self._model.probes, self._form, np.arange(len(self._model.arms))
        points, log_jacobian = (form.probed, 0.0) if isinstance(form, Prior) else form.probed()
        weight, ours = 1.0 + np.arange(len(probes.arms)), []
        for i, free in enumerate(points):
            past = Experiments(probes.rows(i).with_weight(weight), probes.arms, 0 * arms)
            point, total, origins = self._graph(past, arms, [{}])
            ours += Reference([point], [total])(np.random.default_rng(0), free[origins])
        self._prior.verify(np.array(ours) - log_jacobian, weight)

    def _check_evidence(self, sharing: Sharing) -> None:
        source = self._model.source
        shared, own = ([source[name] for name in names] for names in sharing[:2])
        for term in (*source.potentials, *source.observed_RVs):
            if depends_on([term], own) and depends_on([term], shared):
                raise ModelError(
                    f"{term.name!r} reweights the prior of each experiment by an amount that "
                    "depends on the shared variables, and is not known. Write it as a distribution "
                    "of the experiment's variables, such as pm.Truncated."
                )

    def _terms(self) -> list[tuple[Variable, set[Variable]]]:
        """Those of the log prior, each with the variables that it is a term of.

        A change of variable adds a term that need not depend on the variable that it changes.
        """
        (reference, bridge), free = self._form.terms, self._form.free
        owners = list(free)
        if isinstance(self._form, StandardisedPrior):
            owners += self._form.changed
        return [(term, {owner}) for term, owner in zip(reference, owners, strict=True)] + [
            (term, {v for v in free if depends_on([term], [v])}) for term in bridge
        ]

    def _of_arm(self, term: Variable, of: set[Variable]) -> Variable:
        """One arm's part. A term that has none is left whole, which its variables then become."""
        axis = min(axis for variable, axis in self._local.axes.items() if variable in of)
        has_arms = static_shape(term)[axis : axis + 1] == (len(self._model.arms),)
        return self._local.pick(term, axis) if has_arms else term

    def _entangled(self, own: list[Variable]) -> set[Variable]:
        """Variables over the arms that matter even where an arm was never tried."""
        source, local = self._model.source, self._local.slices
        whole = [source[variable.name] for variable in own if variable not in local]
        needed = [*whole, *source.potentials, *source.observed_RVs]
        return {variable for variable in local if depends_on(needed, [source[variable.name]])}

    def _discrete_states(self) -> list[_State]:
        """Each joint value that a cell's discrete variables can take."""
        model = self._model
        values: dict[Variable, list[Variable]] = {}
        for rv, free, parameter in zip(
            model.latents, self._form.free, model.parameters, strict=True
        ):
            if is_discrete(rv):
                low, high = model.bounds[parameter]
                part = self._local.slices.get(free)
                n_states = (high - low + 1) * prod(map(len, values.values()))
                if part is None or part.ndim or not n_states <= _MOST_STATES:
                    raise ModelError(
                        f"{rv.name!r} is discrete, and can be summed out only if each arm of each "
                        f"experiment has one of its own, with at most {_MOST_STATES} values in "
                        "all. Use a continuous variable, or pm.Mixture."
                    )
                values[part] = [pt.constant(x, dtype="float64") for x in np.arange(low, high + 1)]
        return [dict(zip(values, state, strict=True)) for state in product(*values.values())]

    def density(self, past: Experiments) -> PooledDensity:
        pilot = self._prior.draw_free(np.random.default_rng(0), _PILOT_DRAWS)
        if isinstance(self._form, StandardisedPrior):
            pilot = self._form.standardise(pilot)
        middle, spread = (
            np.nanquantile(pilot, 0.5, axis=0),
            stats.iqr(pilot, axis=0, nan_policy="omit"),
        )
        arms = np.empty(len(past.experiment), np.int64)
        arms[past.cell] = past.rows.arm
        with building_graphs():
            point, total, origins = self._graph(past, arms, self._states)
            outputs = [total, pytensor.grad(total, point)]
            with uninterrupted():
                compiled = pytensor.function([point], outputs, "NUMBA").vm.jit_fn

                # Only nutpie's threads call it, and Ctrl-C never reaches those.
                @numba.njit("Tuple((float64, float64[::1]))(float64[::1])", nogil=True)
                def function(point: Any) -> Any:
                    logp, gradient = compiled(point)
                    return logp.item(), np.ascontiguousarray(gradient)

        return PooledDensity(function, middle[origins], spread[origins])

    @building_graphs()
    def _graph(
        self, past: Experiments, arms: np.ndarray, states: list[_State]
    ) -> tuple[Variable, Variable, np.ndarray]:
        """A flat point, its log density, and which of the model's elements each is a copy of."""
        own, n_experiments = self._prior.layout.positions(), past.experiment.max() + 1
        copies = {v: own[v.name] for v in self._shared}
        copies |= {v: np.stack([own[v.name]] * n_experiments) for v in self._whole}
        copies |= {
            part: np.moveaxis(own[v.name], self._local.axes[v], 0)[arms]
            for v, part in self._local.slices.items()
            if part not in states[0]
        }
        origins = np.concatenate([np.ravel(positions) for positions in copies.values()])
        point = pt.tensor("point", dtype="float64", shape=origins.shape)
        layout = Layout({v.name: np.shape(positions) for v, positions in copies.items()})
        parts = dict(zip(copies, parts_in(point, layout), strict=True))
        return point, exported([self._log_density(parts, past, arms, states)])[0], origins

    def _log_density(
        self,
        parts: dict[Variable, Variable],
        past: Experiments,
        arms: np.ndarray,
        states: list[_State],
    ) -> Variable:
        model = self._model
        shared = {v: parts[v] for v in self._shared}
        experiments = shared | {v: parts[v] for v in self._whole}
        local = {v: parts[v] for v in self._local.slices.values() if v in parts}
        cells = shared | local | {v: parts[v][past.experiment] for v in self._whole}
        cells[model.arm] = pt.constant(arms)
        rows = shared | {v: part[past.cell] for v, part in local.items()}
        rows |= {v: parts[v][past.experiment[past.cell]] for v in self._whole}
        columns = model.row_columns(past.rows)
        rows |= {v: pt.constant(c.copy()) for v, c in zip(model.row_inputs, columns, strict=True)}

        total = self._over(self._once, shared, ())
        total += self._over(self._by_experiment, experiments, (past.experiment.max() + 1,)).sum()
        by_state = []
        for state in states:
            by_cell, by_row = simplify([self._by_cell, self._by_row], state)
            by_cell = self._over(by_cell, cells, arms.shape)
            by_row = past.rows.weight * self._over(by_row, rows, past.rows.shape)
            if len(states) == 1:
                return total + by_cell.sum() + by_row.sum()
            by_state.append(by_cell[past.cell].inc(by_row))
        return total + pt.logsumexp(pt.stack(by_state), axis=0).sum()

    def _over(self, term: Variable, batched: dict[Variable, Variable], shape: Any) -> Variable:
        """A scalar graph, made stable and then worked out for each of a batch."""
        stable = stabilised(None, self._model.for_valid_rows([term]))
        return pt.broadcast_to(vectorize_graph(stable.outputs[0], batched), shape)

    def unconstrained(self, draws: np.ndarray) -> np.ndarray:
        """Draws of the start of a point, in PyMC's own coordinates whatever the form."""
        if isinstance(self._form, StandardisedPrior):
            return self._form.centre(self._as_points(draws))[:, self._places]
        return draws

    def constrained(self, draws: np.ndarray) -> dict[str, np.ndarray]:
        """The shared variables themselves, from unconstrained draws shaped (draw, coordinate)."""
        named = self._model.layout.named(self._prior.parameters(self._as_points(draws)))
        return {name: named[name].copy() for name in self.shared.shapes}

    def _as_points(self, draws: np.ndarray) -> np.ndarray:
        """Of one experiment. Its own variables are left at 0, since no shared one needs them."""
        points = np.zeros((len(draws), self._prior.layout.size))
        points[:, self._places] = draws
        return points


def _total(terms: list[Variable]) -> Variable:
    return sum((term.sum() for term in terms), pt.constant(0.0, dtype="float64"))
