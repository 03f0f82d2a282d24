"""Bring chains to a posterior, and find out whether NUTS can serve it.

From a cold start, each of several dispersed chains first finds its own way down, with a metric of
its own. Those that stay in a mode of negligible mass are moved to a better one. The chains then
pool their draws to choose coordinates and a metric. If they still disagree, the posterior has modes
that NUTS cannot weigh. After more data, chains need only as much of this as the posterior has
shifted.
"""

from collections.abc import Callable

import numpy as np
from scipy import stats

from bayesbandit.inference.density.joint import JointTarget
from bayesbandit.inference.engine import MOST_ITERATIONS, N_CHAINS
from bayesbandit.inference.nuts.chains import WINDOW, Ensemble, Metric, Trace
from bayesbandit.inference.nuts.kernel import ACCEPTANCE
from bayesbandit.randomness import Stream

# Each start is a chance to find a mode, and costs a short warm-up.
_N_STARTS = 10
VAST = 1000
"""With so many coordinates, more starts would explore next to nothing, and draws are bulky."""
_PRIOR_DRAWS = 200
_ABSURD = 100  # A start's log density may be so many times that near the origin.
_PULLS = np.append(1 / 4 ** np.arange(8), 0)  # The shares of its distance that a start may keep.
# Far from the posterior, long trajectories under a poor metric are wasted.
_EARLY_DEPTH, _EARLY_RATE, _FIRST_STEP = 6, 1.0, 0.1
# In nats. The rough volume of a mode is uncertain by a few times the root of its dimension as well.
_NEGLIGIBLE_MASS = 15.0
# Chains in separate modes are far beyond this R-hat. Slow ones pass it in a few longer windows.
_DISAGREEMENT, _CHECKS = 1.3, (40, 120, 360)
# Beyond this squared shift for each coordinate, the curvature there says little about the way back.
_FAR = 1000.0
NEARBY = 4.0
"""A squared shift, in standard deviations, that one transition makes up for."""


def cold_start(
    target: JointTarget,
    watched: Callable[[np.ndarray], np.ndarray],
    stream: Stream,
    warm: Ensemble | None = None,
) -> tuple[Ensemble | None, bool]:
    """The chains, if any could start, and whether they agree on the ``watched`` quantities."""
    mask = 1.0 * (target.density.coordinates.groups >= 0)
    if (starts := _dispersed_starts(target, mask, stream)) is None:
        return None, False
    if warm is not None:
        starts[:N_CHAINS] = target.density.coordinates.converted(warm.points, warm.mask, mask)
    chains = _descended(target, starts, mask, stream).retuned(target, WINDOW, stream)[0]
    for n in _CHECKS:
        parameters, mask = target.density.coordinates.parameters, chains.mask
        chains, trace = chains.retuned(target, n, stream)
        seen = watched(parameters(trace.points[:, n // 4 :].reshape(-1, target.density.size), mask))
        do_agree = _r_hat(seen.reshape(len(starts), -1, seen.shape[-1])) < _DISAGREEMENT
        if do_agree and _is_moving(trace):
            break
    if not _is_moving(trace):
        return None, False
    chains = chains._replace(points=chains.points[:N_CHAINS], gradients=chains.gradients[:N_CHAINS])
    return chains.with_step_settled(target, stream), do_agree


def _is_moving(trace: Trace) -> bool:
    return bool(trace.stat("acceptance_rate").mean() > ACCEPTANCE / 2)


def settled(
    chains: Ensemble, target: JointTarget, stream: Stream, allowed: float = NEARBY
) -> Ensemble:
    """Chains that were at home under other rows, moved to these unless the shift is ``allowed``."""
    slopes = np.array([target(p, chains.mask)[1] for p in chains.points])
    if chains.shift(slopes) <= allowed:
        return chains
    if not (chains := chains.curved(target)).shift(slopes) <= _FAR * target.density.size:
        chains = _descended(target, chains.points, chains.mask, stream)
    chains = chains.advanced(target, WINDOW, stream, _EARLY_RATE, _EARLY_DEPTH)[0]
    return chains.retuned(target, 4 * WINDOW, stream)[0].with_step_settled(target, stream)


@np.errstate(all="ignore")
def _r_hat(draws: np.ndarray) -> float:
    """The worst over the last axis, on ranks, so that heavy tails hide no disagreement."""
    ranks = stats.rankdata(draws.reshape(-1, draws.shape[-1]), axis=0).reshape(draws.shape)
    ratios = ranks.var(axis=(0, 1)) / ranks.var(axis=1).mean(axis=0)
    return float(np.sqrt(np.nanmax(ratios, initial=1.0)))


@np.errstate(all="ignore")
def _descended(
    target: JointTarget, starts: np.ndarray, mask: np.ndarray, stream: Stream
) -> Ensemble:
    """Chains that have stopped climbing, each in a mode that matters."""
    found, traces, masses = [], [], []
    for start in starts:
        gradient = target(start, mask)[1]
        metric = Metric.diagonal(1 / np.sqrt(np.abs(gradient) + 1))
        chain = Ensemble(start[None], gradient[None], mask, metric, _FIRST_STEP)
        levels: list[float] = []
        for _ in range(MOST_ITERATIONS // 2):
            chain, trace = chain.advanced(target, WINDOW, stream, _EARLY_RATE, _EARLY_DEPTH)
            metric = chain.metric.refitted(trace.points, trace.gradients)
            chain = chain._replace(metric=metric, step_size=float(trace.stat("step_size")[0, -1]))
            levels.append(trace.stat("lp").mean())
            is_level = len(levels) > 3 and levels[-1] < levels[-3] + np.sqrt(target.density.size)
            if is_level and _is_moving(trace):
                break
        found.append(chain)
        traces.append(trace)
        masses.append(levels[-1] + np.log(metric.scale).sum() + np.log(metric.stretch).sum())
    gaps = np.nanmax(masses) - np.array(masses)
    kept = np.resize(
        np.flatnonzero(gaps < _NEGLIGIBLE_MASS + 3 * target.density.size**0.5), len(starts)
    )
    trace = Trace(*(np.concatenate(arrays)[kept] for arrays in zip(*traces, strict=True)))
    return found[kept[0]].fitted_to(target, trace)


@np.errstate(all="ignore")
def _dispersed_starts(target: JointTarget, mask: np.ndarray, stream: Stream) -> np.ndarray | None:
    """Draws of the prior, each pulled towards the origin until its density is not absurd.

    Under a vague prior, a draw may be so far out that no sampler would find its way back.
    """
    centred = target.density.prior.draw_free(stream.rng, _PRIOR_DRAWS)
    draws = np.ma.masked_invalid(target.density.coordinates.converted(centred, 0 * mask, mask))
    origin = np.clip(0.0, draws.min(axis=0).filled(0.0), draws.max(axis=0).filled(0.0))
    starts, n_starts = [], _N_STARTS if target.density.size < VAST else N_CHAINS
    for draw in draws[: 4 * _N_STARTS].filled(0.0):
        near = origin + stream.rng.uniform(-1, 1, len(origin))
        floor = -_ABSURD * (abs(target(near, mask)[0]) + target.density.size)
        for share in _PULLS:
            lp, gradient = target(point := near + share * (draw - near), mask)
            if floor < lp < np.inf and np.isfinite(gradient).all():
                starts.append(point)
                break
        if len(starts) == n_starts:
            return np.array(starts)
    return None
