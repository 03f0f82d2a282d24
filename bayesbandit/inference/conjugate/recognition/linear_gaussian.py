"""Recognise a jointly Gaussian prior with a Gaussian reward whose mean is affine in it.

Every such prior is ``parameters = centre + factor @ ε`` with standard normal ε, nested ones
included: a variable qualifies if PyMC draws it by an affine function of Normal draws, as it does a
random walk. The reward's mean is then ``offset + design @ ε``, and the posterior is over ε.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.op import RandomVariable

from bayesbandit.errors import ModelError
from bayesbandit.graph.algebra import is_affine
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.program import compile_batched
from bayesbandit.graph.simplify import broadcast, simplify
from bayesbandit.inference.conjugate.recognition.feeds import Feed, Known, OneCell
from bayesbandit.inference.conjugate.recognition.observations import (
    NotConjugateError,
    Observation,
    confirm,
)
from bayesbandit.inference.density.terms import ArmSlices
from bayesbandit.model.distributions.families import parameters_of
from bayesbandit.model.motion import Motion
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.probes import Points
from bayesbandit.numerics import TINY
from bayesbandit.schema.fields import Layout

# A dense block of this size takes 200 MB, and its root takes seconds to find.
LARGEST_BLOCK = 5000
# This many take 800 MB, and reading and looking hold several copies.
_MOST_NUMBERS = 100_000_000
# Each element's design is a graph of its own, and this many take seconds to build.
_LONGEST_VECTOR = 32
# With up to this many cells for each arm, a dense block is no slower than finding the cell.
_FEW_CELLS = 32
# A long step makes the rounding of a large centre harmless, and a power of two adds none.
_STEP = 2.0**100
# A covariance that is worked out in floating point is this far from positive definite, at most.
_ROUNDING = 1e-8


@dataclass(frozen=True)
class GaussianMatch:
    """One block of ε for the whole model, or one per arm or cell where those share little.

    Attributes
    ----------
    positions, centre, factor : ndarray
        Block ``b`` gives the parameters at ``positions[b]``, as ``centre[b] + factor[b] @ ε``.
    feeds : list of Feed
        Each knows the noise's standard deviation, the offset, and the design in the arm's block.
    n_shared : int
        The last so many ε of every block are the same ones, which all arms share.
    step : ndarray or None
        For each block, the matrix [M N b] of ``KalmanEngine``.
    """

    positions: np.ndarray
    centre: np.ndarray
    factor: np.ndarray
    feeds: list[Feed]
    n_shared: int
    step: np.ndarray | None = None
    family = "Gaussian"

    @cached_property
    def known(self) -> Known:
        return self.feeds[0].known

    @property
    def arms_are_independent(self) -> bool:
        return len(self.positions) > 1 and not self.n_shared

    @cached_property
    def n_parameters(self) -> int:
        return int(self.positions.max()) + 1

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
        size = self.n_parameters
        centre, factor = np.empty(size), np.zeros((size, size))
        centre[self.positions] = self.centre
        factor[self.positions[:, :, None], self.positions[:, None]] = self.factor
        return centre, factor


def is_gaussian(model: ModelGraph, rv: Variable) -> bool:
    """Whether it is unconstrained, and made of Normal draws with as many elements as it has."""
    if model.source.rvs_to_transforms[rv] is not None:
        return False
    draws = _draws_in(*model.plain([model.drawn_afresh(rv)]))
    are_normal = all(isinstance(draw.owner.op, pm.Normal | pm.MvNormal) for draw in draws)
    return are_normal and _layout(draws).size == prod(static_shape(rv))


def _draws_in(graph: Variable) -> list[Variable]:
    return [n.default_output() for n in toposort([graph]) if isinstance(n.op, RandomVariable)]


def _layout(variables: Sequence[Variable]) -> Layout:
    return Layout({str(i): static_shape(variable) for i, variable in enumerate(variables)})


def _from_standard(name: str, graph: Variable, standard: Variable) -> tuple[Variable, np.ndarray]:
    """The graph with a share of ``standard`` behind each draw, and the root of the last draw."""
    draws, replaced = _draws_in(graph), dict[Variable, Variable]()
    for draw, where in zip(draws, _layout(draws).slices.values(), strict=True):
        mean, spread = simplify(parameters_of(draw), replaced)
        if not isinstance(spread, Constant):
            raise NotConjugateError(f"the spread of {name!r} is not known")
        is_scalar, shape = isinstance(draw.owner.op, pm.Normal), static_shape(draw)
        root = _root(name, spread.data.astype(float), is_scalar)
        own = standard if shape == standard.type.shape else standard.ravel()[where].reshape(shape)
        [replaced[draw]] = simplify([mean + (root * own if is_scalar else pt.matvec(root, own))])
    return simplify([graph], replaced)[0], root


def _affine_map(
    inputs: list[Variable], graphs: list[Variable], positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The flat offset of affine graphs, and their slopes along each column of ``positions``."""
    layout, size = _layout(inputs), positions.shape[1]
    points = np.zeros((1 + size, layout.size))
    points[1 + np.arange(size), positions] = _STEP
    program = compile_batched(dict.fromkeys(inputs, (None,)), graphs)
    reached = _layout(graphs).join(program(*layout.split(points)), (1 + size,))
    return reached[0], (reached[1:] - reached[0]).T / _STEP


class Step(NamedTuple):
    """The next parameters are ``offset + slope @ parameters + noise @`` standard normals."""

    offset: np.ndarray
    slope: np.ndarray
    noise: np.ndarray

    def keeps_apart(self, positions: np.ndarray) -> bool:
        """Whether each block moves by itself, and whatever they share stands still."""
        is_within = np.zeros(self.slope.shape, dtype=bool)
        is_within[positions[:, :, None], positions[:, None]] = True
        is_shared, is_tied = is_within.all(axis=1), self.noise @ self.noise.T != 0
        moves = is_tied | (self.slope != np.eye(len(self.slope)))
        return not (moves & (~is_within | is_shared[:, None])).any()

    def of_noise(self, positions: np.ndarray, centre: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """The same step of each block's ε."""
        slope, size = self.slope[positions[:, :, None], positions[:, None]], positions.shape[1]
        noise = np.linalg.qr(np.pad(self.noise[positions].mT, [(0, 0), (0, size), (0, 0)]), "r").mT
        offset = self.offset[positions] + np.matvec(slope, centre) - centre
        step = np.concatenate([slope @ factor, noise, offset[..., None]], axis=-1)
        for root in factor, step[..., :-1]:
            lengths = np.linalg.norm(root, axis=-1, keepdims=True).clip(TINY)
            if np.any(np.linalg.matrix_rank(root / lengths) < size):
                raise NotConjugateError("its prior or its step leaves some direction no spread")
        return np.linalg.solve(factor, step)


def linear_step(model: ModelGraph, motion: Motion) -> Step:
    graphs = dict(zip(motion.names, motion.graphs, strict=True))
    flat = pt.concatenate([graphs.get(own.name, own).ravel() for own in model.parameters])
    draws, size = _draws_in(flat), model.layout.size
    if not all(isinstance(draw.owner.op, pm.Normal | pm.MvNormal) for draw in draws):
        raise NotConjugateError("a step is not Normal")
    standard = pt.tensor(shape=(_layout(draws).size,))
    flat = _from_standard("a step", flat, standard)[0] if draws else flat
    if not is_affine(flat, inputs := [*model.parameters, standard]) or size > LARGEST_BLOCK:
        raise NotConjugateError("a step is not affine in the parameters, or they are too many")
    offset, slopes = _affine_map(inputs, [flat], np.arange(_layout(inputs).size)[None])
    noise = np.random.default_rng(0).standard_normal((len(model.probes), *standard.type.shape))
    ours = offset + np.hstack([model.probes.parameters, noise]) @ slopes.T
    confirm(model, "a step", [flat], [ours], {standard: noise})
    return Step(offset, slopes[:, :size], slopes[:, size:])


def match_gaussian(
    model: ModelGraph, latents: list[Variable], found: list[Observation], step: Step | None
) -> GaussianMatch:
    inputs = [model.input_of[rv] for rv in latents]
    noise = [own.type(own.name) for own in inputs]
    parameters: dict[Variable, Variable] = {}
    roots = []
    for rv, own, standard in zip(latents, inputs, noise, strict=True):
        [graph] = simplify(model.plain([model.drawn_afresh(rv)]), parameters)
        parameters[own], root = _from_standard(rv.name, graph, standard)
        if not is_affine(parameters[own], noise):
            raise NotConjugateError(f"the mean of {rv.name!r} is not affine in the parameters")
        roots.append(root)
    pairs = [simplify(observation.parameters, parameters) for observation in found]
    means, sigmas = zip(*pairs, strict=True)
    if depends_on(sigmas, noise):
        raise NotConjugateError("the reward's noise is not known")
    if not all(is_affine(mean, noise) for mean in means):
        raise NotConjugateError("the reward's mean is not affine in the parameters")
    if max(prod(observation.outcome.shape) for observation in found) > _LONGEST_VECTOR:
        raise NotConjugateError(f"an outcome has over {_LONGEST_VECTOR} elements")

    local, positions = _blocks(model, noise, parameters, means, step)
    if positions.shape[1] > LARGEST_BLOCK:
        raise NotConjugateError(f"it has over {LARGEST_BLOCK:,} correlated parameters")
    if (n_numbers := positions.size * positions.shape[1]) > _MOST_NUMBERS:
        raise ModelError(
            f"The posterior would hold {n_numbers:,} numbers, for {len(positions):,} arms with "
            f"{positions.shape[1]:,} parameters each; the limit is {_MOST_NUMBERS:,}. Use fewer "
            "arms or features."
        )
    block = [*local.slices.values(), *(own for own in noise if own not in local.slices)]
    feeds = [_feed(model, o, local, block, *pair) for o, pair in zip(found, pairs, strict=True)]
    offset, slopes = _affine_map(noise, list(parameters.values()), positions)
    positions = np.ascontiguousarray(positions)
    centre, factor = offset[positions], np.ascontiguousarray(slopes[positions])
    n_shared = int(np.sum(positions[0] == positions[-1])) if local.slices else 0
    moved = step.of_noise(positions, centre, factor) if step else None
    match = GaussianMatch(positions, centre, factor, feeds, n_shared, moved)
    return _confirmed(model, latents, roots, match)


def match_cell_by_cell(
    model: ModelGraph, latents: list[Variable], found: list[Observation]
) -> GaussianMatch | None:
    """A block for each element, where an arm has many independent ones and a row bears on one."""
    rv, shape = latents[0], static_shape(latents[0])
    is_plain = len(latents) == 1 and isinstance(rv.owner.op, pm.Normal)
    if not is_plain or prod(shape) <= _FEW_CELLS * len(model.arms):
        return None
    centre, spread = (p.data.astype(float) for p in model.plain(parameters_of(rv)))
    root, feeds = _root(rv.name, spread, is_scalar=True), []
    centres, roots = (np.broadcast_to(array, shape).flatten() for array in (centre, root))
    for observation in found:
        try:
            cells = OneCell.of(model, observation)
        except NotConjugateError:
            return None
        (mean, sigma), own = cells.graphs, cells.own[rv]
        if depends_on([sigma], [own]) or not is_affine(mean, [own]):
            return None
        start, step = (pt.constant(array)[cells.place] for array in (centres, roots * _STEP))
        offset, reached = (simplify([mean], {own: at})[0] for at in (start, start + step))
        numbers = [sigma, offset, (reached - offset) / _STEP]
        numbers = [broadcast(number, observation.outcome.shape) for number in numbers]
        feeds.append(Feed(model, observation, numbers, cells.place, is_by_arm=False))
    positions = np.arange(len(centres))[:, None]
    match = GaussianMatch(positions, centres[:, None], roots[:, None, None], feeds, 0)
    return _confirmed(model, latents, [root], match)


def _confirmed(
    model: ModelGraph, latents: list[Variable], roots: list[np.ndarray], match: GaussianMatch
) -> GaussianMatch:
    """The match, if at draws of its prior each distribution is PyMC's.

    A root is a variable's standard deviation given its parents, or a root of its covariance.
    """
    layout, inputs = _layout(latents), [model.input_of[rv] for rv in latents]
    noise = np.random.default_rng(0).standard_normal((len(model.probes), layout.size))

    def at(noise: np.ndarray) -> Points:
        draws, positions = np.empty_like(noise), match.positions
        draws[:, positions] = match.centre + np.matvec(match.factor, noise[:, positions])
        return dict(zip(latents + inputs, layout.split(draws) * 2, strict=True))

    given = at(noise)
    for rv, root, standard in zip(latents, roots, layout.split(noise), strict=True):
        if isinstance(rv.owner.op, pm.Normal):
            graphs, claimed = parameters_of(rv), [given[rv] - root * standard, root]
        elif isinstance(rv.owner.op, pm.MvNormal):
            mean = given[rv] - np.matvec(root, standard)
            graphs, claimed = parameters_of(rv), [mean, root @ root.mT]
        else:
            # The log density falls from its peak by half the square of the variable's own ε.
            logp = pm.logp(model.with_inputs(rv), model.input_of[rv], warn_rvs=False).sum()
            fall = np.square(standard).reshape(len(noise), -1).sum(axis=1) / 2
            graphs, claimed = [logp], [model.probes.evaluate(logp, at(0 * noise)) - fall]
        confirm(model, rv.name, graphs, claimed, given)
    for feed in match.feeds:
        feed.confirm(
            lambda known, own: [known[..., 1] + np.vecdot(known[..., 2:], own), known[..., 0]],
            noise[:, match.positions],
            given,
        )
    return match


def _feed(
    model: ModelGraph,
    found: Observation,
    local: ArmSlices,
    block: list[Variable],
    *parameters: Variable,
) -> Feed:
    shape = found.outcome.shape
    mean, sigma = (broadcast(local.pick(graph), shape) for graph in parameters)
    slopes = [
        pytensor.grad(mean[element] if shape else mean, block, disconnected_inputs="ignore")
        for element in np.ndindex(shape)
    ]
    design = [
        pt.stack(own).reshape(shape + variable.type.shape) if shape else own[0]
        for variable, *own in zip(block, *slopes, strict=True)
    ]
    origin = {variable: pt.constant(np.zeros(variable.type.shape)) for variable in block}
    numbers = simplify([sigma, mean, *design], origin)
    return Feed(model, found, numbers, model.arm, is_by_arm=True)


def _root(name: str, spread: np.ndarray, is_scalar: bool) -> np.ndarray:
    if is_scalar:
        if not np.all((spread > 0) & (spread < np.inf)):
            raise NotConjugateError(f"the prior of {name!r} has no positive scale")
        return spread
    if not (np.isfinite(spread).all() and np.allclose(spread, spread.mT)):
        raise NotConjugateError(f"the covariance of {name!r} is not symmetric")
    # Unlike a Cholesky factor, this root exists for the singular covariance of a smooth process.
    scales = np.sqrt(np.abs(np.diagonal(spread, axis1=-2, axis2=-1)))[..., None]
    units = np.where(scales > 0, scales, 1.0)
    correlation = spread / units / units.mT
    eigenvalues, vectors = np.linalg.eigh(correlation)
    if eigenvalues.min() < -_ROUNDING * eigenvalues.max():
        raise NotConjugateError(f"the covariance of {name!r} is not positive definite")
    # A root would magnify the rounding in a zero, and tell apart elements that are the same.
    rounding = 4 * np.finfo(float).eps
    eigenvalues[eigenvalues < rounding * eigenvalues[..., -1:]] = 0.0
    root = (vectors * np.sqrt(eigenvalues)[..., None, :]) @ vectors.mT
    first_twin = (correlation >= 1 - rounding).argmax(axis=-1, keepdims=True)
    return scales * np.take_along_axis(root, first_twin, axis=-2)


def _blocks(
    model: ModelGraph,
    noise: list[Variable],
    parameters: dict[Variable, Variable],
    means: Sequence[Variable],
    step: Step | None,
) -> tuple[ArmSlices, np.ndarray]:
    """Per-arm slices if they save work, and where each block lies in the flat vector."""
    local, layout, n_arms = ArmSlices(model, noise), _layout(noise), len(model.arms)
    graphs = dict(zip(noise, parameters.values(), strict=True))
    while True:
        picks = [local.pick(g, local.axes[v]) if v in local.axes else g for v, g in graphs.items()]
        if not (leaks := local.leaks([*picks, *map(local.pick, means)])):
            break
        local.share(leaks)
    places = dict(zip(noise, layout.positions().values(), strict=True))
    own = [np.moveaxis(places.pop(v), a, 0).reshape(n_arms, -1) for v, a in local.axes.items()]
    blocks = np.hstack([*own, *(np.tile(p.ravel(), (n_arms, 1)) for p in places.values())])
    saves = not places or blocks.size * blocks.shape[1] < layout.size**2
    if own and saves and (step is None or step.keeps_apart(blocks)):
        return local, blocks
    local.share(list(local.slices))
    return local, np.arange(layout.size)[None]
