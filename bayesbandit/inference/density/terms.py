"""Split the log posterior into a shared term and a term for each arm.

A variable is *local* if each arm's terms depend on that arm's slice of it alone. Given the shared
variables, arms can then be moved all at once. If nothing is shared, each arm is a small problem
of its own. Whatever cannot be shown to be local is shared, which is slower and always right.
"""

from collections.abc import Iterable
from functools import reduce

import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors

from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.simplify import simplify
from bayesbandit.inference.density.coordinates import StandardisedPrior
from bayesbandit.model.prior import Prior
from bayesbandit.model.reading.model_graph import ModelGraph


class ArmSlices:
    """A guess at which inputs are local, with an input for one arm's slice of each."""

    def __init__(self, model: ModelGraph, inputs: Iterable[Variable]) -> None:
        self._model = model
        self.axes: dict[Variable, int] = {}
        self.slices: dict[Variable, Variable] = {}
        for variable in inputs:
            shape = list(variable.type.shape)
            dims = model.source.named_vars_to_dims.get(variable.name) or [None] * len(shape)
            fitting = [axis for axis, length in enumerate(shape) if length == len(model.arms)]
            if fitting:
                axis = next((a for a in fitting if dims[a : a + 1] == ("arm",)), fitting[0])
                del shape[axis]
                self.axes[variable] = axis
                self.slices[variable] = pt.TensorType("float64", shape)(variable.name)

    def pick(self, graph: Variable, axis: int = 0) -> Variable:
        slices = {(variable, self.axes[variable]): part for variable, part in self.slices.items()}
        return self._model.of_arm(graph, axis, slices)

    def leaks(self, graphs: Iterable[Variable]) -> set[Variable]:
        """The inputs that the graphs still use whole."""
        return set(self.slices).intersection(ancestors(list(graphs)))

    def share(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            del self.axes[variable], self.slices[variable]


def log_likelihood(
    model: ModelGraph, local: ArmSlices, parameters: dict[Variable, Variable]
) -> Variable:
    """The log probability of one row, with graphs for the parameters."""

    def pick(graph: Variable) -> Variable:
        return local.pick(simplify([graph], parameters)[0])

    return reduce(pt.add, (model.row_logp(outcome, pick) for outcome in model.outcomes))


class Terms:
    """Scalar graphs of the prior's two parts and of one round's log likelihood."""

    def __init__(self, model: ModelGraph, prior: Prior | StandardisedPrior) -> None:
        self._n_arms = len(model.arms)
        self.bridge_weight = pt.dscalar("bridge_weight")
        self.local = local = ArmSlices(model, prior.free)
        reference, bridge = prior.terms
        while True:
            likelihood = log_likelihood(model, local, prior.constrained)
            parts = [self._split(reference), self._split(bridge)]
            leaks = local.leaks([likelihood, *parts[0], *parts[1]])
            if not leaks:
                break
            local.share(leaks)
        self.shared = [variable for variable in prior.free if variable not in local.slices]

        weight = self.bridge_weight
        graphs = [
            base + pt.switch(weight > 0, weight * extra, 0.0) if bridge else base
            for base, extra in zip(*parts, strict=True)
        ]
        self.shared_prior, self.arm_prior, self.likelihood = model.for_valid_rows(
            [*graphs, likelihood]
        )

    def _split(self, terms: list[Variable]) -> tuple[Variable, Variable]:
        """The sum of the terms that have no local variable, and one arm's part of the others."""
        shared, per_arm = pt.constant(0.0, dtype="float64"), pt.constant(0.0, dtype="float64")
        for term in terms:
            axes = [a for a, length in enumerate(static_shape(term)) if length == self._n_arms]
            if axes and depends_on([term], self.local.slices):
                picks = [self.local.pick(term, axis) for axis in axes]
                per_arm += min(picks, key=lambda pick: len(self.local.leaks([pick]))).sum()
            else:
                shared += term.sum()
        return shared, per_arm
