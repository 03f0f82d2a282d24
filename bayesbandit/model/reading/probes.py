"""A few points that PyMC draws from a model, and PyMC's own answers there.

Whatever we derive from a model is compared with these before it is used.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph import Variable, ancestors
from pytensor.graph.replace import graph_replace

from bayesbandit.errors import DataError, ModelError
from bayesbandit.graph.nodes import PYTENSOR_LOCK, Reference, depends_on, jittered, static_shape
from bayesbandit.graph.program import compile_batched
from bayesbandit.graph.simplify import is_drawn_by_rejection, simplify
from bayesbandit.model.distributions.families import (
    can_draw,
    is_discrete,
    support_of,
    untruncated,
)
from bayesbandit.model.reading.refusals import ask_for_value, misread
from bayesbandit.schema.fields import VALUE
from bayesbandit.schema.labels import listing
from bayesbandit.schema.rows import Rows

if TYPE_CHECKING:
    from bayesbandit.model.reading.model_graph import ModelGraph

type Points = Mapping[Variable, np.ndarray]
"""The values of variables, with a leading axis of points."""

# PyTensor loops over some operations in Python, so a large model gets fewer points.
_POINTS, _FEW_POINTS, _LARGE = 4, 2, 2000
# A context may be a probability, a scale, a feature or a count, so each kind gets a turn.
_CONTEXT_RANGES = np.array([(0.1, 0.9), (1.0, 3.0), (-1.0, 1.0), (3.0, 30.0)])
_CONTEXT_TRIES, _MOST_ARMS = 24, 8
# Far above what a rewritten graph rounds to, and far below what could change a decision. It is the
# relative error that is allowed in anything, and so the absolute one in a logarithm.
LOG_DENSITY_ERROR = 1e-6
# A difference is put down to rounding if exaggerated rounding makes a tenth of it.
_JITTERS, _JITTER_MARGIN = 3, 10

DRAWS, _STRAYS = 32, 0.25
# Distances from a mean, in units of its size. The distribution function on this grid pins the
# mean down to 3% of the mean deviation.
_FURTHEST = 1e10
_DISTANCES = np.geomspace(1 / _FURTHEST, _FURTHEST, 800)
_GRID = np.concatenate([-_DISTANCES[::-1], [0.0], _DISTANCES])
_MEAN_ERROR = 1e-3
# A distribution function says little of a tail that holds less than this.
_FAINT = 1e-10
# The mass that may lie beyond the grid, where it would count 1e10 times over.
_UNSEEN = 1e-14


class Probes:
    """``parameters`` and ``contexts`` are flat, and ``outcomes`` is shaped (point, arm, flat).

    Each has a row for each point, as has what was ``drawn`` of each random variable. Checks that go
    arm by arm take only those in ``arms``.
    """

    def __init__(self, model: "ModelGraph") -> None:
        self._model, self._rng = model, np.random.default_rng(0)
        self._n = _POINTS if model.layout.size + len(model.arms) < _LARGE else _FEW_POINTS
        self.drawn: dict[Variable, np.ndarray] = {}
        self._points: dict[Variable, np.ndarray] = {}
        for rv, parameter in model.input_of.items():
            self.drawn[rv] = self._points[rv] = self._points[parameter] = self._draw(rv)
        self.parameters = model.layout.join([self._points[rv] for rv in model.latents], (self._n,))
        self.contexts = self._valid_contexts() if model.contexts else np.empty((self._n, 0))
        self._points |= self._in_contexts(self.contexts)
        for outcome in model.outcomes_in_order:
            self.drawn[outcome.rv] = drawn = self._draw(outcome.rv)
            # PyMC's draws go astray far out in the tail of a truncated distribution.
            drawn = drawn.clip(outcome.support.lower, outcome.support.upper)
            self._points |= dict.fromkeys([outcome.rv, outcome.every_arm], drawn)
        parts = [self._points[outcome.rv] for outcome in model.outcomes]
        self.outcomes = model.outcome_layout.join(parts, (self._n, len(model.arms)))
        self.arms = np.unique(np.linspace(0, len(model.arms) - 1, _MOST_ARMS).astype(np.int64))

    def __len__(self) -> int:
        return self._n

    @cached_property
    def centres(self) -> np.ndarray:
        """Like ``parameters``, with each variable at the centre that PyMC would start it from."""
        model, centres = self._model, self.parameters.copy()
        for rv, own in zip(model.latents, model.layout.split(centres), strict=True):
            with suppress(NotImplementedError):
                own[:] = self.evaluate(support_point(model.drawn_afresh(rv)), self.at(centres))
        return centres

    def rows(self, point: int) -> Rows:
        """A round of each of ``arms``."""
        contexts, n = self.contexts[point, None], len(self.arms)
        return Rows(self.arms, self.outcomes[point, self.arms], contexts.repeat(n, 0), np.ones(n))

    def at(self, parameters: np.ndarray) -> Points:
        """Other parameters, to be given in place of those that were drawn."""
        model = self._model
        arrays = model.layout.split(parameters)
        return dict(zip([*model.latents, *model.parameters], arrays * 2, strict=True))

    def evaluate(
        self, graph: Variable, given: Points | None = None, jitter: bool = False
    ) -> np.ndarray:
        """PyTensor's value of a graph of the model at each point, or NaN where it has none."""
        points = self._points | dict(given or {})
        if jitter:
            parameters = [*self._model.latents, *self._model.parameters]
            points |= {
                v: jittered(v, points[v], self._rng) for v in parameters if np.any(points[v] % 1)
            }
        reference = Reference(list(points), [graph])
        results = [np.full([1] * graph.ndim, np.nan)] * len(self)
        for point in range(len(self)):
            # Parameters and contexts can be invalid in as many ways as there are operations.
            with PYTENSOR_LOCK, warnings.catch_warnings(action="ignore"), suppress(Exception):
                values = [array[point].astype(v.dtype) for v, array in points.items()]
                [results[point]] = reference(self._rng, *values, jitter=jitter)
        return np.array(np.broadcast_arrays(*results), dtype=float)

    def disagreement(
        self, graph: Variable, ours: np.ndarray, given: Points | None = None, absolute: float = 0.0
    ) -> str | None:
        """A case in which ``ours`` is not PyTensor's value of the graph."""
        return disagreement(ours, partial(self.evaluate, graph, given), absolute)

    def _in_contexts(self, contexts: np.ndarray) -> Points:
        model = self._model
        arrays = model.contexts.layout.split(contexts)
        return dict(zip([*model.context_data, *model.context_inputs], arrays * 2, strict=True))

    def _draw(self, rv: Variable) -> np.ndarray:
        graph = self._model.drawn_afresh(rv)
        draws = np.full((len(self), *static_shape(rv)), np.nan)
        if can_draw(rv):
            draws[:] = self.evaluate(_without_rejection(graph, list(self._points)))
        if not np.isfinite(draws).all():
            with suppress(NotImplementedError):
                draws = np.where(np.isfinite(draws), draws, self.evaluate(support_point(graph)))
        return np.where(np.isfinite(draws), draws, 1.0)

    def _valid_contexts(self) -> np.ndarray:
        """Random ones under which PyMC can work out a round, or else zeros."""
        model, contexts = self._model, self._model.contexts
        rvs = [outcome.rv for outcome in model.outcomes]
        graphs = [*(v for rv in rvs for v in rv.owner.inputs), model.source.named_vars.get(VALUE)]
        undefined = pt.add(*(pt.isnan(v).sum() for v in graphs if isinstance(v, pt.TensorVariable)))
        undefined = _without_rejection(undefined, model.latents)
        # PyMC's densities of counts are not normalised between fractional limits.
        limits = [end for rv in rvs if is_discrete(rv) for end in support_of(rv)]
        is_whole = depends_on(limits, model.context_data)

        sizes = [where.stop - where.start for where in contexts.layout.slices.values()]
        found, is_missing = np.zeros((self._n, sum(sizes))), np.ones(self._n, dtype=bool)
        for attempt in range(_CONTEXT_TRIES):
            # At first each point has its own kind, and then each context any kind.
            kinds = self._rng.integers(len(_CONTEXT_RANGES), size=(self._n, len(sizes)))
            kinds = kinds.repeat(sizes, axis=1) if attempt > 1 else np.indices(found.shape)[0]
            low, high = np.moveaxis(_CONTEXT_RANGES[kinds], -1, 0)
            # Single precision holds these exactly, should the model use it.
            tried = np.array(self._rng.uniform(low, high), "float32").astype(float)
            tried = tried.round() if is_whole or attempt % 2 else tried
            is_valid = self.evaluate(undefined, self._in_contexts(tried)) == 0
            for point in np.flatnonzero(is_valid & is_missing):
                with suppress(DataError):
                    found[point], is_missing[point] = contexts.check(tried[point, None])[0], False
            if not is_missing.any():
                break
        found[is_missing] = found[is_missing.argmin()]
        return found


@np.errstate(all="ignore")
def disagreement(
    ours: np.ndarray, evaluate: Callable[[bool], np.ndarray], absolute: float, who: str = "PyMC"
) -> str | None:
    """A case in which ``ours`` is not what ``evaluate`` gives, beyond what rounding explains.

    ``evaluate`` is told whether to exaggerate its rounding. Its NaN says nothing.
    """
    ours, theirs = np.broadcast_arrays(ours, evaluate(False))
    differs = ~np.isclose(ours, theirs, LOG_DENSITY_ERROR, absolute) & (theirs < np.inf)
    # To a sampler, a log density that is undefined is one that is impossible.
    differs &= (ours < np.inf) | (theirs > -np.inf)
    for _ in range(_JITTERS):
        if differs.any():
            jittered = evaluate(True)
            rounding = np.where(jittered == theirs, 0.0, np.abs(jittered - theirs))
            differs &= np.isfinite(rounding)
            differs &= ~(np.abs(ours - theirs) <= _JITTER_MARGIN * rounding)
    if not differs.any():
        return None
    return f"{ours[differs][0]:.9g} where {who} has {theirs[differs][0]:.9g}"


def _without_rejection(graph: Variable, latents: Sequence[Variable]) -> Variable:
    """Rejection can take very long, and any point of the support will do."""
    clipped = {
        v: pt.clip(untruncated(v), *v.owner.inputs[-2:]).astype(v.dtype)
        for v in ancestors([graph], blockers=latents)
        if v.owner and is_drawn_by_rejection(v.owner.op) and v.index == 0 and v not in latents
    }
    return graph_replace(graph, clipped) if clipped else graph


def verify_supports(model: "ModelGraph") -> None:
    """What PyMC draws, and finds possible, lies within the bounds that we hold it to."""
    probes = model.probes
    for rv, draws in probes.drawn.items():
        if (outside := _outside(rv, draws, *model.range_of(rv))).any():
            value = rv.type()
            logp = probes.evaluate(pm.logp(rv, value, warn_rvs=False), {value: draws})
            if (outside.T & np.isfinite(logp).T).any():
                raise misread(f"the support of {rv.name!r}", f"{draws[outside][0]:g} impossible")


def verify_prior_draws(model: "ModelGraph", draws: np.ndarray) -> None:
    for rv, own in zip(model.latents, model.layout.split(draws), strict=True):
        outside = _outside(rv, own, *model.range_of(rv)) | np.isnan(own)
        # PyMC's own way of drawing goes astray now and then.
        if (outside.mean(axis=0) > _STRAYS).any():
            raise misread(f"the draws of {rv.name!r}", f"the impossible {own[outside][0]:g}")


def verify_draws(model: "ModelGraph", draw: Callable[..., np.ndarray]) -> None:
    """Our outcomes lie in the support wherever PyMC's do."""
    probes, rng = model.probes, np.random.default_rng(0)
    limits = {}
    for outcome in model.outcomes:
        # The limits of one that needs others move with their draws.
        ends = model.range_of(outcome.rv) if outcome.needs else support_of(outcome.rv)
        lower, upper = (probes.evaluate(pt.as_tensor(end)) for end in ends)
        is_sound = ~_outside(outcome.rv, probes.drawn[outcome.rv], lower, upper)
        limits[outcome.rv] = lower, upper, is_sound
    for i in range(len(probes)):
        try:
            flat = draw(rng, probes.parameters[i, None], probes.contexts[i, None], DRAWS)
        except ModelError:
            continue
        for rv, draws in zip(limits, model.outcome_layout.split(flat), strict=True):
            lower, upper, is_sound = (array[i] for array in limits[rv])
            if (outside := _outside(rv, draws, lower, upper) & is_sound).any():
                raise misread(f"the draws of {rv.name!r}", f"the impossible {draws[outside][0]:g}")


@np.errstate(invalid="ignore")
def _outside(rv: Variable, draws: np.ndarray, lower: Any, upper: Any) -> np.ndarray:
    slack = np.finfo("float32").resolution * np.abs(draws)
    return (draws + slack < lower) | (draws - slack > upper) | (is_discrete(rv) & (draws % 1 > 0))


def verify_likelihood(
    model: "ModelGraph", ours: Callable[[int, Rows], np.ndarray], given: Points | None = None
) -> None:
    """``ours`` gives the log probability of each of some rows, at the probe of that number."""
    probes = model.probes
    found = [ours(point, probes.rows(point)) for point in range(len(probes))]
    logp = pt.add(*model.logps.values())[probes.arms]
    if case := probes.disagreement(logp, np.array(found), given, LOG_DENSITY_ERROR):
        names = listing([outcome.name for outcome in model.outcomes])
        raise misread(f"the likelihood of {names}", f"a log probability of {case}")


def verify_value(model: "ModelGraph", written: Variable | None) -> None:
    """Compare with the graph as it was written, or else with PyMC's distribution function."""
    probes = model.probes
    # Two draws for each context, so that both axes of a batch are tried.
    pairs = np.stack([probes.parameters, probes.parameters[::-1]], axis=1)
    values = model.values(pairs, probes.contexts)[:, 0]
    if written is not None:
        if case := probes.disagreement(written, values):
            raise misread("what an arm is worth", case)
        return
    # PyMC lacks some distribution functions, and has others only for one value at a time.
    with suppress(NotImplementedError, TypeError):
        # One point alone may lie where PyMC's distribution function has lost its precision.
        if (_is_not_mean(model, values).mean(axis=0) > 0.5).any():
            raise ask_for_value(model.outcome.name, "has a mean that cannot be worked out reliably")


@np.errstate(all="ignore")
def _is_not_mean(model: "ModelGraph", values: np.ndarray) -> np.ndarray:
    """Shaped (point, arm). Mass between two points of a grid lies at one or the other at worst."""
    probes, arms = model.probes, model.probes.arms
    means = values[:, arms, None]
    sizes = np.where(means, np.abs(means), 1.0)
    grid = np.floor(means + sizes * _GRID) if model.support.is_discrete else means + sizes * _GRID
    outcome = pt.dscalar()
    logcdf = pm.logcdf(
        model.with_inputs(model.outcome), pt.full(len(model.arms), outcome), warn_rvs=False
    )
    batches = dict.fromkeys(model.inputs, (None, 1, 1)) | {
        model.arm: (1, None, 1),
        outcome: (None,) * 3,
    }
    program = compile_batched(batches, [model.of_arm(*simplify([logcdf]))])
    inputs = model.layout.split(probes.parameters[:, None, None])
    inputs += model.contexts.layout.split(probes.contexts[:, None, None])
    below = np.exp(np.broadcast_to(program(*inputs, arms[None, :, None], grid)[0], grid.shape))

    mass, offsets = np.diff(below), (grid - means) / sizes
    most = mass * offsets[..., 1:]
    least = mass * (offsets[..., :-1] + model.support.is_discrete / sizes)
    is_faint = np.minimum(below, 1 - below) < _FAINT
    is_known = (
        (np.abs(mass.sum(axis=-1) - 1) < _UNSEEN)
        & (mass.min(axis=-1) > -_FAINT)
        & (np.abs(most * (is_faint[..., 1:] & is_faint[..., :-1])).sum(axis=-1) < _MEAN_ERROR)
        & ~is_faint[..., len(_DISTANCES)]
    )
    is_off = (least.sum(axis=-1) > _MEAN_ERROR) | (most.sum(axis=-1) < -_MEAN_ERROR)
    lower, upper = (probes.evaluate(end)[:, arms, None] for end in support_of(model.outcome))
    is_beyond = (means + _MEAN_ERROR * sizes < lower) | (means - _MEAN_ERROR * sizes > upper)
    return (is_known & is_off) | (is_beyond & (lower <= upper))[..., 0]
