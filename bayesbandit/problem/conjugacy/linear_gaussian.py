"""Recognise a jointly Gaussian prior with a Gaussian reward whose mean is affine in it.

Every such prior is ``parameters = centre + factor @ ε`` with standard normal ε, nested ones
included. The reward's mean is then ``offset + design @ ε``, and the posterior is over ε.
"""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable

from bayesbandit.problem.conjugacy.known import Known, NotConjugateError
from bayesbandit.problem.density.terms import ArmSlices
from bayesbandit.problem.distributions.families import parameters_of
from bayesbandit.problem.graph.algebra import is_affine
from bayesbandit.problem.graph.program import compile_batched
from bayesbandit.problem.graph.simplify import depends_on, simplify
from bayesbandit.problem.reading.model_graph import ModelGraph

LARGEST_BLOCK = 5000
# A long step makes the rounding of a large centre harmless, and a power of two adds none.
_STEP = 2.0**40


@dataclass(frozen=True)
class GaussianMatch:
    """One block of ε for the whole model, or one per arm where arms share nothing.

    Attributes
    ----------
    positions, centre, factor : ndarray
        Block ``b`` gives the parameters at ``positions[b]``, as ``centre[b] + factor[b] @ ε``.
    known : Known
        The noise's standard deviation, the offset, and the design within the arm's block.
    """

    positions: np.ndarray
    centre: np.ndarray
    factor: np.ndarray
    known: Known
    family = "Gaussian"

    @property
    def arms_are_independent(self) -> bool:
        return len(self.positions) > 1

    @property
    def description(self) -> str:
        arms = "independent arms" if self.arms_are_independent else "one joint posterior"
        return f"linear-Gaussian with known noise, {arms}"


def match_gaussian(model: ModelGraph) -> GaussianMatch:
    if not model.latents:
        raise NotConjugateError("the model has no parameters")
    noise = [parameter.type(parameter.name) for parameter in model.parameters]
    parameters: dict[Variable, Variable] = {}
    for rv, parameter, standard in zip(model.latents, model.parameters, noise, strict=True):
        mean, spread = simplify(model.plain(parameters_of(rv)), parameters)
        if not isinstance(spread, Constant):
            raise NotConjugateError(f"the spread of {rv.name!r} is not known")
        if not is_affine(mean, noise):
            raise NotConjugateError(f"the mean of {rv.name!r} is not affine in the parameters")
        [parameters[parameter]] = simplify([mean + _deviation(rv, spread.data, standard)])
    mean, sigma = simplify(model.plain(parameters_of(model.reward)), parameters)
    if depends_on([sigma], noise):
        raise NotConjugateError("the reward's noise is not known")
    if not is_affine(mean, noise):
        raise NotConjugateError("the reward's mean is not affine in the parameters")

    local, positions = _blocks(model, noise, parameters, mean)
    if positions.shape[1] > LARGEST_BLOCK:
        raise NotConjugateError(f"it has over {LARGEST_BLOCK:,} correlated parameters")
    block = list(local.slices.values()) or noise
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
    return GaussianMatch(positions, centre, factor, known)


def _deviation(rv: Variable, spread: np.ndarray, standard: Variable) -> Variable:
    spread = spread.astype(float)
    if isinstance(rv.owner.op, pm.Normal):
        if not np.all((spread > 0) & (spread < np.inf)):
            raise NotConjugateError(f"the prior of {rv.name!r} has no positive scale")
        return spread * standard
    if not (np.isfinite(spread).all() and np.allclose(spread, spread.mT)):
        raise NotConjugateError(f"the covariance of {rv.name!r} is not symmetric")
    # Unlike a Cholesky factor, this root exists for the singular covariance of a smooth process.
    scales = np.sqrt(np.abs(np.diagonal(spread, axis1=-2, axis2=-1)))[..., None]
    units = np.where(scales > 0, scales, 1.0)
    eigenvalues, vectors = np.linalg.eigh(spread / units / units.mT)
    if eigenvalues.min() < -1e-8 * eigenvalues.max():
        raise NotConjugateError(f"the covariance of {rv.name!r} is not positive definite")
    root = scales * (vectors * np.sqrt(eigenvalues.clip(0))[..., None, :]) @ vectors.mT
    return pt.matvec(root, standard)


def _blocks(
    model: ModelGraph, noise: list[Variable], parameters: dict[Variable, Variable], mean: Variable
) -> tuple[ArmSlices, np.ndarray]:
    """Per-arm slices if every variable has them, and where each block lies in the flat vector."""
    local = ArmSlices(model, noise)
    if len(local.slices) == len(noise):
        axes = local.axes.values()
        picks = [local.pick(*pair) for pair in zip(parameters.values(), axes, strict=True)]
        if not local.leaks([*picks, local.pick(mean)]):
            positions = zip(model.layout.positions().values(), axes, strict=True)
            by_arm = [np.moveaxis(p, axis, 0).reshape(len(model.arms), -1) for p, axis in positions]
            return local, np.hstack(by_arm)
    local.share(list(local.slices))
    return local, np.arange(model.layout.size)[None]
