"""A few points that PyMC draws from a model, and PyMC's own answers there.

Whatever we derive from a model is compared with these before it is used.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph import Variable, ancestors
from pytensor.graph.replace import graph_replace

from bayesbandit.errors import DataError
from bayesbandit.graph.nodes import PYTENSOR_LOCK, depends_on, static_shape
from bayesbandit.graph.reference import Reference, jittered
from bayesbandit.graph.simplify import is_drawn_by_rejection
from bayesbandit.model.distributions.families import (
    can_draw,
    is_discrete,
    support_of,
    untruncated,
)
from bayesbandit.schema.names import VALUE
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
# Far above what a rewritten graph rounds to, and far below what could change a decision.
_RELATIVE_ERROR = 1e-6
# A difference is put down to rounding if exaggerated rounding makes a tenth of it.
_JITTERS, _JITTER_MARGIN = 3, 10


class Probes:
    """``parameters`` and ``contexts`` are flat, and ``outcomes`` is shaped (point, arm, flat).

    Each has a row for each point. Checks that go arm by arm take only those in ``arms``.
    """

    def __init__(self, model: "ModelGraph") -> None:
        self._model, self._rng = model, np.random.default_rng(0)
        self._n = _POINTS if model.layout.size + len(model.arms) < _LARGE else _FEW_POINTS
        self._points: dict[Variable, np.ndarray] = {}
        for rv, parameter in zip(model.latents, model.parameters, strict=True):
            self._points |= dict.fromkeys([rv, parameter], self._draw(rv))
        self.parameters = model.layout.join([self._points[rv] for rv in model.latents], (self._n,))
        self.contexts = self._valid_contexts() if model.contexts else np.empty((self._n, 0))
        self._points |= self._in_contexts(self.contexts)
        self.drawn_outcomes: dict[Variable, np.ndarray] = {}
        for outcome in model.outcomes_in_order:
            self.drawn_outcomes[outcome.rv] = drawn = self._draw(outcome.rv)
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
        kinds = np.arange(self._n)[:, None].repeat(len(sizes), axis=1)
        for attempt in range(_CONTEXT_TRIES):
            low, high = np.moveaxis(_CONTEXT_RANGES[kinds.repeat(sizes, axis=1)], -1, 0)
            # Single precision holds these exactly, should the model use it.
            tried = np.array(self._rng.uniform(low, high), "float32").astype(float)
            tried = tried.round() if is_whole or attempt % 2 else tried
            is_valid = self.evaluate(undefined, self._in_contexts(tried)) == 0
            for point in np.flatnonzero(is_valid & is_missing):
                with suppress(DataError):
                    found[point], is_missing[point] = contexts.check(tried[point, None])[0], False
            if not is_missing.any():
                return found
            kinds = self._rng.integers(len(_CONTEXT_RANGES), size=kinds.shape) if attempt else kinds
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
    differs = ~np.isclose(ours, theirs, _RELATIVE_ERROR, absolute) & (theirs < np.inf)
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
