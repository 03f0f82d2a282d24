"""One of the variables that are drawn each round, and the inputs that stand for it."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesbandit.graph.nodes import static_shape
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.distributions.support import OutcomeSupport


class Outcome:
    """An outcome's place in a ``ModelGraph``, which fills in ``needs`` and ``support``.

    Attributes
    ----------
    rv : Variable
        PyMC's variable, with an element for each arm.
    every_arm : Variable
        The input that stands for ``rv`` in the plain graphs of outcomes that depend on it.
    seen : Variable
        An input for what one row holds of it. NaN is missing.
    is_joint : bool
        Whether its elements have one density together, and so are seen all or not at all.
    """

    needs: list["Outcome"]
    support: OutcomeSupport

    def __init__(self, rv: Variable, is_alone: bool) -> None:
        self.rv, self.name, self.shape = rv, rv.name, static_shape(rv)[1:]
        self.every_arm = pt.TensorType("float64", static_shape(rv))(rv.name)
        self.seen = pt.TensorType("float64", self.shape)(rv.name)
        self.is_joint = rv.owner.op.ndim_supp > 0
        self.may_be_missing = not is_alone or len(self.shape) > rv.owner.op.ndim_supp

    def typed(self, value: Variable) -> Variable:
        return value.astype("int64") if is_discrete(self.rv) else value

    def fixed_at(self, number: float) -> dict[Variable, Variable]:
        """A replacement that gives it this value everywhere."""
        return {self.every_arm: pt.constant(np.full(static_shape(self.rv), number, dtype=float))}

    @property
    def harmless(self) -> Variable:
        """A value to score in place of a missing one, at which a density has a finite slope."""
        lower, upper = self.support.lower.max(), self.support.upper.min()
        if self.support.is_discrete or lower < 1 < upper:
            number = np.clip(1.0, lower, upper)
        else:
            number = (max(lower, upper - 2) + upper) / 2 if upper < np.inf else lower + 1
        return pt.constant(np.full(self.shape, number, dtype=float))
