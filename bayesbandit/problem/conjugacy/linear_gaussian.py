"""Recognise a jointly Gaussian prior with a Gaussian reward whose mean is affine in it.

Every such prior is ``parameters = centre + factor @ ε`` with standard normal ε, nested ones
included. The reward's mean is then ``offset + design @ ε``, and the posterior is over ε.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable

from bayesbandit.errors import ModelError
from bayesbandit.problem.conjugacy.known import Known, NotConjugateError
from bayesbandit.problem.density.terms import ArmSlices
from bayesbandit.problem.distributions.families import parameters_of
from bayesbandit.problem.graph.algebra import is_affine
from bayesbandit.problem.graph.nodes import depends_on
from bayesbandit.problem.graph.program import compile_batched
from bayesbandit.problem.graph.simplify import simplify
from bayesbandit.problem.reading.model_graph import ModelGraph
from bayesbandit.problem.reading.probes import Points

# A dense block of this size takes 200 MB, and its root takes seconds to find.
LARGEST_BLOCK = 5000
# This many take 800 MB, and reading and looking hold several copies.
_MOST_NUMBERS = 100_000_000
# Blocks with shared parameters are used where they hold this many times fewer numbers than one.
_SAVING = 4
# A long step makes the rounding of a large centre harmless, and a power of two adds none.
_STEP = 2.0**100
# A covariance that is worked out in floating point is this far from positive definite, at most.
_ROUNDING = 1e-8


@dataclass(frozen=True)
class GaussianMatch:
    """One block of ε for the whole model, or one per arm where arms share little or nothing.

    Attributes
    ----------
    positions, centre, factor : ndarray
        Block ``b`` gives the parameters at ``positions[b]``, as ``centre[b] + factor[b] @ ε``.
    known : Known
        The noise's standard deviation, the offset, and the design within the arm's block.
    roots : list of ndarray
        Each variable's standard deviation given its parents, or a root of its covariance.
    n_shared : int
        The last so many ε of every block are the same ones, which all arms share.
    """

    positions: np.ndarray
    centre: np.ndarray
    factor: np.ndarray
    known: Known
    roots: list[np.ndarray]
    n_shared: int
    family = "Gaussian"

    @property
    def arms_are_independent(self) -> bool:
        return len(self.positions) > 1 and not self.n_shared

    @cached_property
    def packed_factor(self) -> np.ndarray:
        """``factor``, or just its diagonal as a column where that is all of it."""
        diagonal = np.diagonal(self.factor, axis1=1, axis2=2)
        is_diagonal = np.count_nonzero(diagonal) == np.count_nonzero(self.factor)
        return diagonal[..., None].copy() if is_diagonal else self.factor

    @property
    def description(self) -> str:
        arms = "independent arms" if self.arms_are_independent else "one joint posterior"
        return f"linear-Gaussian with known noise, {arms}"

    def joint(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the factor of all the parameters at once."""
        size = self.positions.max() + 1
        centre, factor = np.empty(size), np.zeros((size, size))
        centre[self.positions] = self.centre
        factor[self.positions[:, :, None], self.positions[:, None]] = self.factor
        return centre, factor

    def claims(
        self, model: ModelGraph, known: np.ndarray
    ) -> tuple[Points, dict[Variable, list[Any]]]:
        """Draws of the prior, and each distribution's mean and spread at them."""
        noise = np.random.default_rng(0).standard_normal((len(model.probes), model.layout.size))
        by_block, draws = noise[:, self.positions], np.empty_like(noise)
        draws[:, self.positions] = self.centre + np.matvec(self.factor, by_block)
        mean = known[..., 1] + np.vecdot(known[..., 2:], by_block)
        claims = {model.outcome: [mean, known[..., 0]]}
        parts = model.layout.split(draws), model.layout.split(noise)
        for rv, root, draw, standard in zip(model.latents, self.roots, *parts, strict=True):
            is_scalar = isinstance(rv.owner.op, pm.Normal)
            deviation = root * standard if is_scalar else np.matvec(root, standard)
            claims[rv] = [draw - deviation, root if is_scalar else root @ root.mT]
        return model.probes.at(draws), claims


def match_gaussian(model: ModelGraph) -> GaussianMatch:
    if not model.latents:
        raise NotConjugateError("the model has no parameters")
    noise = [parameter.type(parameter.name) for parameter in model.parameters]
    parameters: dict[Variable, Variable] = {}
    roots = []
    for rv, parameter, standard in zip(model.latents, model.parameters, noise, strict=True):
        mean, spread = simplify(model.plain(parameters_of(rv)), parameters)
        if not isinstance(spread, Constant):
            raise NotConjugateError(f"the spread of {rv.name!r} is not known")
        if not is_affine(mean, noise):
            raise NotConjugateError(f"the mean of {rv.name!r} is not affine in the parameters")
        roots.append(root := _root(rv, spread.data.astype(float)))
        is_scalar = isinstance(rv.owner.op, pm.Normal)
        deviation = root * standard if is_scalar else pt.matvec(root, standard)
        [parameters[parameter]] = simplify([mean + deviation])
    mean, sigma = simplify(model.plain(parameters_of(model.outcome)), parameters)
    if depends_on([sigma], noise):
        raise NotConjugateError("the reward's noise is not known")
    if not is_affine(mean, noise):
        raise NotConjugateError("the reward's mean is not affine in the parameters")

    local, positions = _blocks(model, noise, parameters, mean)
    if positions.shape[1] > LARGEST_BLOCK:
        raise NotConjugateError(f"it has over {LARGEST_BLOCK:,} correlated parameters")
    if positions.size * positions.shape[1] > _MOST_NUMBERS:
        raise ModelError(
            f"The posterior would hold {positions.size * positions.shape[1]:,} numbers, for "
            f"{len(positions):,} arms with {positions.shape[1]:,} parameters each; the limit is "
            f"{_MOST_NUMBERS:,}. Use fewer arms or features."
        )
    shared = [variable for variable in noise if variable not in local.slices]
    block = [*local.slices.values(), *shared]
    mean = local.pick(mean)
    design = pytensor.grad(mean, block, disconnected_inputs="ignore")
    origin = {variable: pt.constant(np.zeros(variable.type.shape)) for variable in block}
    known = Known(model, simplify([local.pick(sigma), mean, *design], origin), positive=True)

    size = positions.shape[1]
    steps = np.zeros((1 + size, model.layout.size))
    steps[1 + np.arange(size), positions] = _STEP
    program = compile_batched(dict.fromkeys(noise, (None,)), list(parameters.values()))
    reached = model.layout.join(program(*model.layout.split(steps)), (1 + size,))[:, positions]
    factor = ((reached[1:] - reached[0]) / _STEP).transpose(1, 2, 0)
    positions, centre, factor = map(np.ascontiguousarray, (positions, reached[0], factor))
    n_shared = int(np.sum(positions[0] == positions[-1])) if local.slices else 0
    return GaussianMatch(positions, centre, factor, known, roots, n_shared)


def _root(rv: Variable, spread: np.ndarray) -> np.ndarray:
    if isinstance(rv.owner.op, pm.Normal):
        if not np.all((spread > 0) & (spread < np.inf)):
            raise NotConjugateError(f"the prior of {rv.name!r} has no positive scale")
        return spread
    if not (np.isfinite(spread).all() and np.allclose(spread, spread.mT)):
        raise NotConjugateError(f"the covariance of {rv.name!r} is not symmetric")
    # Unlike a Cholesky factor, this root exists for the singular covariance of a smooth process.
    scales = np.sqrt(np.abs(np.diagonal(spread, axis1=-2, axis2=-1)))[..., None]
    units = np.where(scales > 0, scales, 1.0)
    correlation = spread / units / units.mT
    eigenvalues, vectors = np.linalg.eigh(correlation)
    if eigenvalues.min() < -_ROUNDING * eigenvalues.max():
        raise NotConjugateError(f"the covariance of {rv.name!r} is not positive definite")
    # A root would magnify the rounding in a zero, and tell apart elements that are the same.
    rounding = 4 * np.finfo(float).eps
    eigenvalues[eigenvalues < rounding * eigenvalues[..., -1:]] = 0.0
    root = (vectors * np.sqrt(eigenvalues)[..., None, :]) @ vectors.mT
    first_twin = (correlation >= 1 - rounding).argmax(axis=-1, keepdims=True)
    return scales * np.take_along_axis(root, first_twin, axis=-2)


def _blocks(
    model: ModelGraph, noise: list[Variable], parameters: dict[Variable, Variable], mean: Variable
) -> tuple[ArmSlices, np.ndarray]:
    """Per-arm slices if they save work, and where each block lies in the flat vector."""
    local, n_arms = ArmSlices(model, noise), len(model.arms)
    graphs = dict(zip(noise, parameters.values(), strict=True))
    while True:
        picks = [local.pick(g, local.axes[v]) if v in local.axes else g for v, g in graphs.items()]
        if not (leaks := local.leaks([*picks, local.pick(mean)])):
            break
        local.share(leaks)
    places = dict(zip(noise, model.layout.positions().values(), strict=True))
    own = [np.moveaxis(places.pop(v), a, 0).reshape(n_arms, -1) for v, a in local.axes.items()]
    blocks = np.hstack([*own, *(np.tile(p.ravel(), (n_arms, 1)) for p in places.values())])
    if own and (not places or _SAVING * blocks.size * blocks.shape[1] < model.layout.size**2):
        return local, blocks
    local.share(list(local.slices))
    return local, np.arange(model.layout.size)[None]
