"""What a model's structure says about its modes, and landmarks from which to find a lost one.

A wrong yes costs only time.
"""

from collections.abc import Container, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesbandit.graph.nodes import core_op, depends_on, static_shape
from bayesbandit.graph.pymc_internals import AnyMixtureRV
from bayesbandit.inference.density.coordinates import RESOLUTION
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.problem import remembered
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.numerics import HELD, HUGE

if TYPE_CHECKING:
    from bayesbandit.inference.density.blocks import Density

# Where PyMC's plain families are defined: not mixtures, censored or custom distributions.
_PLAIN_MODULES = {
    "pytensor.tensor.random.basic",
    *(f"pymc.distributions.{name}" for name in ("continuous", "multivariate", "timeseries")),
}
_ROBUST = (
    *(pm.StudentT, pm.MvStudentT, pm.SkewStudentT, pm.Cauchy, pm.Mixture),
    *(CustomDistRV, CustomSymbolicDistRV),
)

_LANDMARKS = 64  # Enough to put a few in a mode that has a thousandth of the mass.
_FLATTENING = 0.1  # At this power of the density, that mode has a third of the mass.
_SURVEY_DRAWS = 20_000


def prior_has_modes(model: ModelGraph, apart_from: Container[str] = ()) -> bool:
    """False only if every variable is of a continuous family that has one mode."""
    return not all(
        type(family := _family(rv)).__module__ in _PLAIN_MODULES
        and not (is_discrete(rv) or isinstance(family, pm.Interpolated))
        for rv in model.latents
        if rv.name not in apart_from
    )


def may_have_modes(model: ModelGraph, apart_from: Container[str] = ()) -> bool:
    """Whether the prior may have several, or parameters far apart may predict the same rewards."""
    return prior_has_modes(model, apart_from) or bool(model.source.potentials) or _folds(model)


def can_ignore_outliers(model: ModelGraph) -> bool:
    """Whether the likelihood may give up on some rows, and so have a mode for each cluster."""
    rvs = [outcome.rv for outcome in model.outcomes if not outcome.support.is_discrete]
    plain = [rv.owner.inputs[0] if isinstance(rv.owner.op, pm.Censored) else rv for rv in rvs]
    return any(isinstance(_family(rv), _ROBUST) for rv in plain)


def suits_a_chain(model: ModelGraph) -> bool:
    """False where the model itself hints at what a gradient cannot cross: walls, jumps or modes."""
    if model.source.potentials or any(o.support.depends_on_parameters for o in model.outcomes):
        return False
    rvs = model.source.basic_RVs
    return not any(map(is_discrete, model.latents)) and all(map(has_one_peak, rvs))


def has_one_peak(rv: Variable) -> bool:
    """As far as its family tells. A hurdle is a mixture, but each reward has only one source."""
    op = rv.owner.op
    if isinstance(op, AnyMixtureRV):
        is_point = [isinstance(part.owner.op, DiracDeltaRV) for part in rv.owner.inputs[2:]]
        return len(is_point) > 1 and is_point.count(False) == 1
    return not isinstance(op, pm.Interpolated | pm.VonMises | CustomDistRV | CustomSymbolicDistRV)


def groupings(model: ModelGraph) -> Iterator[tuple[Variable, int, list[Variable]]]:
    """Each variable that picks one of some parts, with their number and what they are made of."""
    rvs = model.source.basic_RVs
    lookups = [node for node in toposort(rvs) if isinstance(node.op, AdvancedSubtensor | Subtensor)]
    for rv in rvs:
        if isinstance(rv.owner.op, AnyMixtureRV):
            yield rv, static_shape(rv.owner.inputs[1])[-1], rv.owner.inputs[2:]
        elif isinstance(rv.owner.op, pm.Categorical) and rv in model.latents:
            tables = [own.inputs[0] for own in lookups if depends_on(own.inputs[1:], [rv])]
            yield rv, static_shape(rv.owner.inputs[-1])[-1], tables


def _family(rv: Variable) -> object:
    return getattr(rv.owner.op, "base_rv_op", rv.owner.op)


def _folds(model: ModelGraph) -> bool:
    """Whether some function of the parameters is periodic, or loses a sign that is unknown."""
    variables = model.source.basic_RVs
    arguments = [v for rv in variables for v in rv.owner.inputs if isinstance(v, pt.TensorVariable)]
    graphs = model.plain(arguments)
    nodes, varying = list(toposort(graphs)), set(model.parameters)
    # A covariance and its Cholesky factor have entries of both signs, and yet determine each other.
    covariances = [rv.owner.inputs[-1] for rv in variables if isinstance(rv.owner.op, pm.MvNormal)]
    roots = [node.outputs[0] for node in nodes if isinstance(core_op(node.outputs[0]), Cholesky)]
    unique = set(ancestors([*roots, *(graphs[arguments.index(c)] for c in covariances)]))
    unique -= set(model.parameters) - {
        v for v, rv in zip(model.parameters, model.latents, strict=True) if rv.owner.op.ndim_supp
    }
    for node in nodes:
        if inputs := [variable for variable in node.inputs if variable in varying]:
            varying.update(node.outputs)
            op = core_op(node.outputs[0])
            if isinstance(op, DimShuffle) and inputs[0] in unique:
                unique.update(node.outputs)
            signed = [v for v in inputs if model.bounds[v][0] < 0 < model.bounds[v][1]]
            n_signed = sum(v not in unique for v in signed)
            if (
                isinstance(op, ps.Sin | ps.Cos | ps.Tan)
                or (n_signed and isinstance(op, ps.Sqr | ps.Abs | ps.Pow | ps.Cosh))
                or (n_signed > 1 and isinstance(op, ps.Mul | ps.TrueDiv | Dot))
            ):
                return True
    return False


def robust_spread(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median and about one standard deviation along the last axis, whatever the tails."""
    ordered, n = np.sort(points, axis=-1), points.shape[-1]
    tail = n // 6  # About so many of a Normal's draws lie beyond one deviation.
    median, spread = ordered[..., n // 2], (ordered[..., -1 - tail] - ordered[..., tail]) / 2
    if not spread.all():
        spread = np.where(spread > 0, spread, (ordered[..., -1] - ordered[..., 0]) / 4)
    return median[..., None], np.maximum(spread, resolution(median))[..., None]


def resolution(points: np.ndarray) -> np.ndarray:
    """A distance from each point that is safely more than rounding error."""
    return RESOLUTION * np.abs(points) + HUGE**-2


@remembered
def landmarks(density: "Density") -> np.ndarray:
    """Points that cover a prior's rare modes and tails, shaped (block, coordinate, landmark)."""
    rng, half = np.random.default_rng(0), _LANDMARKS // 2
    n = np.clip(HELD // max(density.prior.layout.size, 1), _LANDMARKS, _SURVEY_DRAWS)
    survey = density.draw_reference(int(n), rng).clip(-HUGE, HUGE)
    chosen = np.empty((*survey.shape[:2], _LANDMARKS))
    # Half are quantiles of each coordinate's flattened density.
    for index in np.ndindex(survey.shape[:2]):
        gaps = np.diff(ordered := np.sort(survey[index]))
        ends = np.cumsum(np.minimum(gaps[1:], gaps[:-1]) ** (1 - _FLATTENING))
        levels = (rng.permutation(half) + 0.5) / half
        chosen[index][:half] = ordered[1 + ends.searchsorted(levels * ends[-1])]
    # The others are whole draws, each the furthest from those before it.
    median, spread = robust_spread(survey)
    tamed, distances = np.arcsinh((survey - median) / spread), np.full((len(survey), n), np.inf)
    for landmark in range(half, _LANDMARKS):
        furthest = np.arange(len(survey)), slice(None), distances.argmax(axis=1)
        chosen[..., landmark] = survey[furthest]
        distances = np.minimum(distances, np.square(tamed - tamed[furthest][..., None]).sum(axis=1))
    return chosen
