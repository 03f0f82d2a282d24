"""What a wrong prior can cost."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import special, stats

from bayesbandit.arguments import number_in
from bayesbandit.inference.conjugate.recognition.linear_gaussian import LARGEST_BLOCK, GaussianMatch
from bayesbandit.inference.conjugate.recognition.matching import ArmMatch
from bayesbandit.model.distributions.families import family_name
from bayesbandit.model.distributions.traits import fixed_parameters
from bayesbandit.model.problem import Problem, read_model
from bayesbandit.model.reading.identity import distribution_of, same_likelihood, same_model
from bayesbandit.theory.bounds import regret_bounds

type Parameters = Sequence[np.ndarray] | np.ndarray

# A ratio jumps to infinity where two priors differ at all, so rounding must not count as that.
_SAME_NUMBER, _SAME_AFTER_SOLVING = 1e-12, 1e-9
# Solving by a root of this condition number rounds by about the second of those.
_LARGEST_CONDITION = 1e7


def tail_bound(
    study: xr.Dataset, levels: Sequence[float] = (0.5, 0.2, 0.1, 0.05, 0.01)
) -> pd.DataFrame:
    """Markov's bound beside the observed tail: at most ε of runs reach the mean regret over ε."""
    epsilon = xr.DataArray(
        [number_in("level", e, "(0, 1]") for e in levels], {"epsilon": list(levels)}, "epsilon"
    )
    regret = study["regret"].isel(t=-1, drop=True)
    regret = regret.sum("episode") if "episode" in regret.dims else regret
    threshold = regret.mean("replication") / epsilon
    observed = ((regret >= threshold) & (regret > 0)).mean("replication")
    table = xr.Dataset(
        {"threshold": threshold, "bound": epsilon.broadcast_like(threshold), "observed": observed}
    )
    return table.to_dataframe(dim_order=threshold.dims)


def wrong_prior_bound(
    true: pm.Model,
    assumed: pm.Model,
    *,
    horizon: int | None = None,
    regret: float | None = None,
    context: Sequence[str] | None = None,
) -> pd.Series:
    """Regret under the true prior is at most sup(dP_true / dP_assumed) times the assumed regret.

    Give the ``regret`` of a policy under the assumed prior, or a ``horizon`` to use the best bound
    on Thompson sampling's.

    Returns
    -------
    Series
        ``density_ratio`` is exact, infinite where it is infinite, and NaN where it cannot be had;
        ``reason`` then says why. ``bound`` is its product with ``assumed_regret``.
    """
    try:
        with np.errstate(all="ignore"):
            ratio = float(
                np.exp(_log_ratio(read_model(true, context), read_model(assumed, context)))
            )
        reason = "" if ratio < np.inf else "the assumed prior has a thinner tail than the true one"
    except NotImplementedError as error:
        ratio, reason = np.nan, str(error)
    if regret is None and horizon is not None:
        bounds = regret_bounds(assumed, horizon, context=context)
        regret = bounds.loc[bounds["kind"] == "expectation", "value"].min()
    regret = np.nan if regret is None else regret
    bound = np.inf if ratio == np.inf else ratio * regret
    return pd.Series(
        {"density_ratio": ratio, "assumed_regret": regret, "bound": bound, "reason": reason}
    )


def _log_ratio(true: Problem, assumed: Problem) -> float:
    if same_model(true, assumed):
        return 0.0
    if not same_likelihood(true, assumed):
        raise NotImplementedError(
            "the models differ in their likelihood, arms or parameters, not only their prior"
        )
    if not all(model.prior.is_reference for model in (true, assumed)):
        raise NotImplementedError("a prior has a normalising constant that is not known exactly")
    own, other = true.conjugacy, assumed.conjugacy
    if isinstance(own, GaussianMatch) and isinstance(other, GaussianMatch):
        if own.factor.shape == other.factor.shape and not (own.n_shared or other.n_shared):
            return sum(map(_gaussian, own.centre, own.factor, other.centre, other.factor))
        if true.layout.size > LARGEST_BLOCK:
            raise NotImplementedError(f"the priors have over {LARGEST_BLOCK:,} joint parameters")
        return _gaussian(*own.joint(), *other.joint())
    if isinstance(own, ArmMatch) and isinstance(other, ArmMatch) and own.family == other.family:
        return float(np.sum(_CONJUGATE[own.family](own.prior.T, other.prior.T)))

    total = 0.0
    for first, second in zip(true.graph.latents, assumed.graph.latents, strict=True):
        if distribution_of(true.graph, first) == distribution_of(assumed.graph, second):
            continue
        families = family_name(first), family_name(second)
        parameters = fixed_parameters(true.graph, first), fixed_parameters(assumed.graph, second)
        if families not in _PAIRS or parameters[0] is None or parameters[1] is None:
            raise NotImplementedError(
                f"no closed form for {first.name!r}, {families[0]} against {families[1]}, "
                "and a maximum over samples would not be a bound"
            )
        total += np.sum(_PAIRS[families](parameters[0], parameters[1]))
    return total


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where(np.isclose(first, second, rtol=_SAME_NUMBER, atol=0), 0.0, first - second)


def _dirichlet(true: Parameters, assumed: Parameters) -> np.ndarray:
    """Each has a row for each category. A Beta has two."""
    own, other = np.array(true), np.array(assumed)
    excess = _difference(own, other)
    peak = special.xlogy(excess, excess).sum(axis=0) - special.xlogy(
        excess.sum(axis=0), excess.sum(axis=0)
    )
    norms = [special.gammaln(a.sum(axis=0)) - special.gammaln(a).sum(axis=0) for a in (own, other)]
    return np.where((excess < 0).any(axis=0), np.inf, peak + norms[0] - norms[1])


def _gamma(true: Parameters, assumed: Parameters, tilt: np.ndarray | float = 0.0) -> np.ndarray:
    """From shapes and rates. The ratio is first multiplied by exp(tilt · x)."""
    shape, rate = _difference(true[0], assumed[0]), _difference(true[1], assumed[1] + tilt)
    peak = special.xlogy(shape, shape) - special.xlogy(shape, rate) - shape
    norms = [a * np.log(b) - special.gammaln(a) for a, b in (true, assumed)]
    return np.where((shape < 0) | (rate < 0), np.inf, peak + norms[0] - norms[1])


def _normal_peak(gap: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The largest exponent in a ratio of Normals, from their gap in means and their variances."""
    room = _difference(other, own)
    is_endless = (room < 0) | ((room == 0) & (gap != 0))
    return np.where(is_endless, np.inf, np.where(gap == 0, 0.0, gap**2 / (2 * room)))


def _normal(true: Parameters, assumed: Parameters) -> np.ndarray:
    peak = _normal_peak(_difference(true[0], assumed[0]), true[1] ** 2, assumed[1] ** 2)
    return peak + np.log(assumed[1] / true[1])


def _normal_inverse_gamma(true: Parameters, assumed: Parameters) -> np.ndarray:
    tilt = _normal_peak(_difference(true[0], assumed[0]), 1 / true[1], 1 / assumed[1])
    return np.log(true[1] / assumed[1]) / 2 + _gamma(true[2:], assumed[2:], tilt)


@partial(np.vectorize, otypes=[float])
def _normal_over_t(mean: float, sd: float, nu: float, centre: float, scale: float) -> float:
    """The ratio peaks at a root of a cubic."""
    gap, width = mean - centre, nu * scale**2
    points = centre + np.roots([1, -gap, width - (nu + 1) * sd**2, -gap * width]).real
    return float(
        np.max(stats.norm.logpdf(points, mean, sd) - stats.t.logpdf(points, nu, centre, scale))
    )


def _gaussian(
    mean: np.ndarray, root: np.ndarray, other_mean: np.ndarray, other_root: np.ndarray
) -> float:
    if np.linalg.cond(other_root) > _LARGEST_CONDITION:
        raise NotImplementedError("the assumed prior is too near singular for an exact ratio")
    axes, deviations, _ = np.linalg.svd(np.linalg.solve(other_root, root))
    gaps = axes.T @ np.linalg.solve(other_root, mean - other_mean)
    deviations[np.isclose(deviations, 1, rtol=_SAME_AFTER_SOLVING, atol=0)] = 1.0
    gaps[np.abs(gaps) < _SAME_AFTER_SOLVING] = 0.0
    return float(np.sum(_normal([gaps, deviations], [np.zeros(1), np.ones(1)])))


_CONJUGATE = {
    "Beta": _dirichlet,
    "Dirichlet": _dirichlet,
    "Gamma": _gamma,
    "Normal-inverse-gamma": _normal_inverse_gamma,
}
# PyMC gives a Gamma and an Exponential their scales.
_PAIRS: dict[tuple[str, str], Callable[[Parameters, Parameters], np.ndarray | float]] = {
    ("Normal", "Normal"): _normal,
    ("LogNormal", "LogNormal"): _normal,
    ("HalfNormal", "HalfNormal"): _normal,
    ("Beta", "Beta"): _dirichlet,
    ("InverseGamma", "InverseGamma"): _gamma,
    ("Gamma", "Gamma"): lambda p, q: _gamma([p[0], 1 / p[1]], [q[0], 1 / q[1]]),
    ("Exponential", "Exponential"): lambda p, q: np.where(p[0] > q[0], np.inf, np.log(q[0] / p[0])),
    ("Bernoulli", "Bernoulli"): lambda p, q: np.log(np.fmax(p[0] / q[0], (1 - p[0]) / (1 - q[0]))),
    ("Normal", "StudentT"): lambda p, q: _normal_over_t(*p, *q),
    ("Normal", "Cauchy"): lambda p, q: _normal_over_t(*p, 1.0, *q),
    **{
        (heavy, "Normal"): lambda p, q: np.inf
        for heavy in ("StudentT", "Cauchy", "Laplace", "Logistic")
    },
}
