"""Refuse what no parameters could explain, though each number lies within its own limits.

Such are a purchase without a visit, and counts that do not add up to their total.
"""

from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph import ancestors

from bayesbandit.errors import DataError
from bayesbandit.graph.nodes import all_ops, core_op, depends_on
from bayesbandit.graph.program import BatchShape, Program, compile_batched
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.outcome import Outcome
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.schema.rows import Rows

# With these, a row may be impossible under some parameters and not under others.
_THRESHOLDS = (ps.LogicalComparison, ps.Clip, ps.Maximum, ps.Minimum, ps.Floor, ps.Ceil)


class Possibility:
    """Where the likelihood is smooth, it is zero under a few parameters only if it is under all."""

    def __init__(self, model: ModelGraph, outcome: Outcome) -> None:
        self._model, self._outcome = model, outcome

    @staticmethod
    def suits(model: ModelGraph, outcome: Outcome) -> bool:
        """Other outcomes either need no such check, or are left to the sampler's search."""
        rv = outcome.rv
        if not (outcome.needs or outcome.is_joint) or outcome.support.depends_on_parameters:
            return False
        arguments = [v for v in rv.owner.inputs if isinstance(v, pt.TensorVariable)]
        known = [*model.latents, *(other.rv for other in outcome.needs)]
        steps = [v for v in ancestors(arguments, known) if isinstance(core_op(v), _THRESHOLDS)]
        return not (
            depends_on(model.plain(steps), model.parameters)
            or depends_on([rv], filter(is_discrete, model.latents))
            or any(isinstance(op, CustomDistRV | CustomSymbolicDistRV) for op in all_ops([rv]))
        )

    def check(self, rows: Rows) -> None:
        model, suspects = self._model, np.arange(len(rows))
        for point in self._points:
            part = rows if len(suspects) == len(rows) else rows[suspects]
            [logp] = self._program(*point, *model.row_columns(part))
            is_possible = np.broadcast_to(logp > -np.inf, suspects.shape)
            if is_possible.all():
                return
            suspects = suspects[~is_possible]
        row = int(suspects[0])
        raise DataError(self._explanation(rows[row]), row=row)

    def _explanation(self, row: Rows) -> str:
        outcome, seen = self._outcome, self._model.outcome_layout.named(row.outcomes)
        shown = {
            name: np.array2string(v, separator=", ", formatter={"float": "{:.15g}".format})
            for name, v in seen.items()
        }
        given = " and ".join(f"{o.name} is {shown[o.name]}" for o in outcome.needs)
        remedy = "Correct the row, or leave out what was not seen."
        if isinstance(outcome.rv.owner.op, pm.Multinomial | pm.DirichletMultinomial):
            remedy = "Its counts must add up to n. If n varies, make it a context or an outcome."
        return (
            f"The {outcome.name} {shown[outcome.name]} is impossible for arm "
            f"{self._model.arms.labels[row.arm]!r}{given and f' when {given}'}, under this "
            f"{outcome.support.family} likelihood. {remedy}"
        )

    @cached_property
    def _points(self) -> list[list[np.ndarray]]:
        """A draw of a vague prior may have underflowed, so its centre is tried too."""
        probes = self._model.probes
        return [self._model.layout.split(p) for p in [*probes.parameters, *probes.centres]]

    @cached_property
    def _program(self) -> Program:
        model = self._model
        inputs: dict[pt.TensorVariable, BatchShape] = dict.fromkeys(model.parameters, ())
        with working_on("The likelihood"):
            logp = model.row_logp(self._outcome)
            return compile_batched(inputs | dict.fromkeys(model.row_inputs, (None,)), [logp])
