"""The densities that samplers are given, each compared with the one that PyMC would sample."""

from contextlib import suppress
from functools import cached_property

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort

from bayesbandit.errors import ModelError
from bayesbandit.graph.program import BatchShape, Program, compile_batched
from bayesbandit.graph.simplify import conditions_of
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.coordinates import StandardisedPrior
from bayesbandit.model.prior import Prior
from bayesbandit.model.problem import Problem, remembered
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.probes import verify_likelihood
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.numerics import HALF_DIGITS, IN_CACHE, pieces
from bayesbandit.schema.rows import Rows

# Two finite differences are taken, with steps so many times apart. They must agree with each other
# that many times better than with a gradient, to show an error that no rounding explains.
_MARGIN, _SLOPE_ERROR = 10, 1e-2
_STEPS = HALF_DIGITS * np.array([_MARGIN, 1])


@remembered
def density_of(problem: Problem) -> Density:
    with working_on("The model's density"):
        return VerifiedDensity(problem.graph, problem.prior)


class VerifiedDensity(Density):
    """A wrong density is refused. A wrong gradient is dropped, since moves can do without."""

    def __init__(
        self, model: ModelGraph, prior: Prior, standardised: StandardisedPrior | None = None
    ) -> None:
        super().__init__(model, prior, standardised)
        for rv, logp in (prior.logps | model.logps).items():
            _check_parameters(self, rv, logp)
        free, log_jacobian = standardised.probed() if standardised else (prior.probed, 0.0)
        self._probed = self.to_blocks(free)
        terms = np.vstack([Target(self, b).terms(x) for b, x in enumerate(self._probed)])
        prior.verify(terms.sum(axis=0) - log_jacobian)
        verify_likelihood(model, self._by_row, prior.at_probes)

    @cached_property
    def gradient(self) -> list[Program] | None:
        with suppress(ModelError), working_on("The gradient"):
            programs = super().gradient  # This caches them, so that a Target can try them out.
            # One point alone may lie on a kink.
            if programs and sum(map(self._is_off_slope, range(len(self.model.probes)))) < 2:
                return programs
        return None

    @np.errstate(all="ignore")
    def _is_off_slope(self, point: int) -> bool:
        """Whether two finite differences agree with each other, and not with the gradient."""
        rows = self.model.probes.rows(point)
        target = Target(self, 0, rows[:1] if self.arms_are_independent else rows)
        particle = self._probed[0, :, point, None]
        gradient = target.gradient(particle)
        direction = np.random.default_rng(point).normal(size=particle.shape)
        direction *= (gradient != 0) & ~self.is_discrete[:, None]
        steps = np.concatenate([_STEPS, -_STEPS])
        ahead, behind = target.terms(particle + direction * steps).sum(axis=0).reshape(2, -1)
        coarse, fine = (ahead - behind) / (2 * _STEPS)
        allowed = _SLOPE_ERROR * np.linalg.norm(gradient * direction)
        return bool(
            abs(fine - np.sum(gradient * direction)) > allowed > _MARGIN * abs(coarse - fine)
        )

    def _by_row(self, point: int, rows: Rows) -> np.ndarray:
        blocks = rows.arm if self.arms_are_independent else np.zeros_like(rows.arm)
        targets = [Target(self, block, rows[i : i + 1]) for i, block in enumerate(blocks)]
        return np.array(
            [t.log_likelihood(self._probed[b])[point] for t, b in zip(targets, blocks, strict=True)]
        )


def _check_parameters(density: Density, rv: Variable, logp: Variable) -> None:
    """Refuse a check of PyMC's that fails whatever the parameters and contexts are."""
    for node in toposort([logp]):
        if isinstance(node.op, CheckParameterValue):
            conditions = [part for check in node.inputs[1:] for part in conditions_of(check)]
            conditions = density.model.plain(conditions, density.prior.values)
            if any(isinstance(c, Constant) and not c.data.all() for c in conditions):
                raise ModelError(f"{rv.name!r} has invalid parameters. It needs {node.op.msg}.")


@remembered
def stacked_likelihood(density: Density) -> "StackedLikelihood":
    return StackedLikelihood(density)


class StackedLikelihood:
    """The likelihood of a different row for each of many populations, in one pass."""

    def __init__(self, density: Density) -> None:
        self._density, terms = density, density.terms
        coordinates = [*terms.shared, *terms.local.slices.values()]
        inputs: dict[object, BatchShape] = dict.fromkeys(coordinates, (None, None))
        inputs |= dict.fromkeys(density.model.row_inputs, (None, 1))
        self._program = compile_batched(inputs, [terms.likelihood])
        verify_likelihood(density.model, self._at_probe, density.prior.at_probes)

    def _at_probe(self, point: int, rows: Rows) -> np.ndarray:
        density = self._density
        blocks = rows.arm * density.arms_are_independent
        return self(density.to_blocks(density.prior.probed), blocks, rows)[:, point]

    @np.errstate(all="ignore")
    def __call__(self, points: np.ndarray, populations: np.ndarray, rows: Rows) -> np.ndarray:
        """For points shaped (population, coordinate, particle), and a row for each one listed."""
        density, n_shared = self._density, self._density.shared.size
        first = n_shared + rows.arm[:, None] * (not density.arms_are_independent)
        own = first + len(density.blocks[0]) * np.arange(density.local.size)
        result = np.empty((len(rows), points.shape[-1]))
        for some in pieces(len(rows), points.shape[-1], IN_CACHE):
            shared = density.shared.split(points[populations[some], :n_shared].mT)
            local = density.local.split(points[populations[some, None], own[some]].mT)
            *columns, weight = density.columns(rows[some])
            np.multiply(self._program(*shared, *local, *columns)[0], weight, out=result[some])
        result[rows.weight == 0] = 0.0
        return result
