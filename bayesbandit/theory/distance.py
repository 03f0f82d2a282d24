"""How far one prior is from another, and the most that so much can cost."""

from collections.abc import Sequence
from functools import reduce
from itertools import batched

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

from bayesbandit.errors import whole_number
from bayesbandit.graph.nodes import depends_on
from bayesbandit.graph.program import compile_batched
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.prior import FURTHEST
from bayesbandit.model.problem import Problem, read_model
from bayesbandit.numerics import HUGE, NEGLIGIBLE
from bayesbandit.theory.bounds import UnmetError, require
from bayesbandit.theory.wrong_prior import as_normals, differing, priors_differ

# Distances from a prior's centre in its own spreads, out to 1e17. Its ends leave out the first
# point, which holds the least value of a discrete variable.
_LADDER = np.sinh(40 * np.linspace(-1, 1, 2**15 + 1))
_IS_END = np.append(False, np.abs(_LADDER[1:]) > _LADDER[-1] / 2)
_SLACK = 1e-5  # The share of the mass that a ladder may miss, which is ten times its own error.
_TAIL_SHARE = 1e-3  # A divergence with more of itself at the ends has not converged.
# Log ratios share a bin if they are within this fraction of each other, or are next to nothing.
_BIN = 0.02
_DRAWS = 8000

type _Law = tuple[np.ndarray, np.ndarray]
"""At some points, the true prior's masses and its log density over the assumed one's."""


def prior_distance(
    true: pm.Model,
    assumed: pm.Model,
    horizon: int | None = None,
    *,
    context: Sequence[str] | None = None,
) -> pd.Series:
    """The distance between two priors, and the bound of Simchowitz et al. (2021) on its cost.

    Parameters
    ----------
    true, assumed : pymc.Model
        They must differ only in their priors.
    horizon : int, optional
        The rounds that the bound is for.
    context : list of str, optional
        Which ``pm.Data`` are contexts; ``[]`` for none.

    Returns
    -------
    Series
        ``total_variation``, and ``kl``: KL(true ‖ assumed) in nats. In the true world, Thompson
        sampling's Bayesian regrets under the two priors differ by at most ``bound``. ``reason``
        says why anything is NaN, or is estimated from draws.
    """
    horizon = None if horizon is None else whole_number("horizon", horizon)
    own, other = read_model(true, context), read_model(assumed, context)
    variation = kl = bound = np.nan
    reasons = []
    try:
        variation, kl, errors = _distances(own, other)
        if len(errors):
            reasons.append("estimated, with standard errors of {:.2g} and {:.2g}".format(*errors))
        gap = own.scales.values[1] - own.scales.values[0]
        require(gap < np.inf, "the bound needs values of a known range under the true prior")
        if horizon is None:
            raise UnmetError("the bound needs a horizon")
        bound = horizon * gap * min(2 * horizon * (variation + 4 * sum(errors[:1])), 1)
    except UnmetError as error:
        reasons.append(str(error))
    numbers = {"total_variation": float(variation), "kl": float(kl), "bound": float(bound)}
    return pd.Series(numbers | {"reason": "; ".join(reasons)})


@np.errstate(all="ignore")
def _distances(true: Problem, assumed: Problem) -> tuple[float, float, tuple[float, ...]]:
    """Total variation and KL, and their standard errors if they are estimated."""
    if not priors_differ(true, assumed):
        return 0.0, 0.0, ()
    if (laws := _independent_laws(true, assumed)) is not None:
        masses, ratios = reduce(_summed, laws, (np.ones(1), np.zeros(1)))
        return float(masses @ -np.expm1(-ratios.clip(0))), sum(map(_divergence, laws)), ()
    draws = true.prior.draw_free(np.random.default_rng(0), _DRAWS)
    require((np.abs(draws) != FURTHEST).all(), "a prior's draws round to the end of its range")
    ratios = np.hstack([part[2] for part in _log_densities(true, assumed, draws)]).sum(axis=1)
    terms = np.array([-np.expm1(-np.maximum(ratios, 0)), ratios])
    require(not np.isnan(terms).any(), "a prior's density overflows at its own draws")
    # The second term allows for a part of the prior that no draw has met.
    errors = np.hypot(stats.sem(terms, axis=1), 2 / len(draws))
    return terms[0].mean(), max(terms[1].mean(), 0), tuple(errors)


def _independent_laws(true: Problem, assumed: Problem) -> list[_Law] | None:
    """One for each element that differs, if those are independent under both priors."""
    if (normals := as_normals(true, assumed)) is not None:
        masses = special.softmax(np.log(np.gradient(_LADDER)) - _LADDER**2 / 2)
        return [
            (masses, ((mean + sd * _LADDER) ** 2 - _LADDER**2) / 2 - np.log(sd))
            for mean, sd in normals.T
        ]
    pairs = differing(true, assumed)
    for problem, rvs in zip((true, assumed), zip(*pairs, strict=True), strict=False):
        graph = problem.graph
        if depends_on(graph.plain([graph.drawn_afresh(rv) for rv in rvs]), graph.parameters):
            return None
    free = true.prior.draw_free(np.random.default_rng(0), len(_LADDER))
    free = np.median(free, 0) + stats.iqr(free, 0) * _LADDER[:, None] / 4
    points, laws = true.prior.parameters(free), list[_Law]()
    for (rv, _), (heights, chances, ratios) in zip(
        pairs, _log_densities(true, assumed, free), strict=True
    ):
        own = points[:, true.layout.slices[rv.name]]
        if own.shape != heights.shape:
            return None
        if is_discrete(rv):
            masses = np.exp(chances) * np.diff(own, axis=0, prepend=own[:1] - 1)
        else:
            widths = np.gradient(free[:, true.prior.layout.slices[rv.name]], axis=0)
            # Far out, a variable is rounded to the end of its range, where a density may fail.
            is_sound = np.isfinite(ratios) | (own[0] < own) & (own < own[-1])
            masses = np.exp(heights) * widths * is_sound
        masses[~np.isfinite(masses)] = 0
        if not np.allclose(totals := masses.sum(axis=0), 1, rtol=0, atol=_SLACK):
            return None
        laws += zip((masses / totals).T, ratios.T, strict=True)
    return laws


def _log_densities(true: Problem, assumed: Problem, free: np.ndarray) -> list[list[np.ndarray]]:
    """For each variable that differs: its true log density as a free coordinate and as itself, and
    the excess of that over the assumed one. Each is shaped (point, element).

    All are functions of the free coordinates, which keep their digits at the end of a range.
    """
    prior, graphs = true.prior, []
    for first, second in differing(true, assumed):
        require(
            is_discrete(first) == is_discrete(second),
            "a variable is discrete in one prior and continuous in the other",
        )
        graphs.append(prior.terms[0][position := true.graph.latents.index(first)])
        for model, rv in (true.graph, first), (assumed.graph, second):
            logp = pm.logp(model.with_inputs(rv), model.parameters[position], warn_rvs=False)
            given = dict(zip(model.parameters, prior.constrained.values(), strict=True))
            graphs += simplify(model.plain([logp]), given)
    program = compile_batched(dict.fromkeys(prior.free, (None,)), graphs)
    parts = [x.reshape(len(free), -1) for x in program(*prior.layout.split(free))]
    return [[height, own, own - other] for height, own, other in batched(parts, 3)]


def _divergence(law: _Law) -> float:
    """Infinite if it is still growing at the ends of the ladder, or as the masses underflow."""
    masses, ratios = law
    terms = np.where(masses > 0, masses * ratios, 0)
    if terms[_IS_END | (masses < 1 / HUGE)].sum() > _TAIL_SHARE * abs(terms.sum()) + NEGLIGIBLE:
        return np.inf
    return max(terms.sum(), 0)


def _summed(first: _Law, second: _Law) -> _Law:
    """The law of the sum of two independent log ratios."""
    masses, ratios = _binned(second)
    return _binned((np.outer(first[0], masses).ravel(), np.add.outer(first[1], ratios).ravel()))


def _binned(law: _Law) -> _Law:
    """Points whose ratios are nearly equal tell the priors apart no better than their union."""
    masses, ratios = (part[law[0] > NEGLIGIBLE**2] for part in law)
    bins = np.rint(np.arcsinh(np.minimum(ratios, 1 / _BIN) / NEGLIGIBLE) / _BIN).astype(int)
    own, other = (np.bincount(bins - bins.min(), w) for w in (masses, masses * np.exp(-ratios)))
    return own[own > 0], np.log(own / other)[own > 0]
