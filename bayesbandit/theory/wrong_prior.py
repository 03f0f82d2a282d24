"""Is my prior wrong, and what can that cost?"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import special, stats

from bayesbandit.errors import DataError, ModelError, number_in
from bayesbandit.inference.conjugate.recognition.linear_gaussian import LARGEST_BLOCK, GaussianMatch
from bayesbandit.inference.conjugate.recognition.matching import ArmMatch, direct_match
from bayesbandit.model.distributions.families import family_name
from bayesbandit.model.distributions.traits import fixed_parameters, reward_measure
from bayesbandit.model.problem import Problem, data_among, read_model
from bayesbandit.model.reading.identity import distribution_of, same_likelihood, same_model
from bayesbandit.numerics import NEGLIGIBLE
from bayesbandit.randomness import generator
from bayesbandit.theory.bounds import UnmetError, regret_bounds, require, same_values

if TYPE_CHECKING:
    from bayesbandit.bandit.live import Bandit

type PriorParameters = Sequence[np.ndarray] | np.ndarray

_ALPHA = 0.05
_LEAST_REPLICATIONS = 30


def tail_bound(
    study: xr.Dataset, levels: Sequence[float] = (0.5, 0.2, 0.1, 0.05, 0.01)
) -> pd.DataFrame:
    """Markov's bound beside the observed tail: at most ε of runs reach the mean regret over ε.

    Parameters
    ----------
    study : xarray.Dataset
        From ``simulate``.
    levels : list of float
        The values of ε.
    """
    epsilon = xr.DataArray(
        [number_in("level", e, "(0, 1]") for e in levels], {"epsilon": list(levels)}, "epsilon"
    )
    regret = study["regret"].isel(t=-1, drop=True)
    regret = regret.sum("episode", skipna=False) if "episode" in regret.dims else regret
    threshold = regret.mean("replication") / epsilon
    observed = ((regret >= threshold) & (regret > 0)).where(regret.notnull()).mean("replication")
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

    Parameters
    ----------
    true, assumed : pymc.Model
        They must differ only in their priors.
    horizon : int, optional
        Without ``regret``, use the best bound on Thompson sampling's after so many rounds.
    regret : float, optional
        That of a policy under the assumed prior.
    context : list of str, optional
        Which ``pm.Data`` are contexts; ``[]`` for none.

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
    except UnmetError as error:
        ratio, reason = np.nan, str(error)
    if regret is None and horizon is not None:
        bounds = regret_bounds(assumed, horizon, context=context)
        regret = bounds.loc[bounds["kind"] == "expectation", "value"].min()
    regret = np.nan if regret is None else regret
    if np.isnan(regret) and not reason:
        reason = "give regret=, or horizon= if regret_bounds has a bound for the assumed model"
    bound = np.inf if ratio == np.inf else ratio * regret
    return pd.Series(
        {"density_ratio": ratio, "assumed_regret": regret, "bound": bound, "reason": reason}
    )


def priors_differ(true: Problem, assumed: Problem) -> bool:
    """Raises ``UnmetError`` if the models differ in more, or their priors cannot be compared."""
    require(
        not (true.moves or assumed.moves), "parameters move, so a prior is only part of a belief"
    )
    if same_model(true, assumed):
        return False
    require(
        same_likelihood(true, assumed) or _same_gaussian_arms(true, assumed),
        "the models differ in their likelihood, arms or parameters, not only their prior: "
        "define the same parameters in the same order, and change only their distributions",
    )
    require(
        true.prior.is_reference and assumed.prior.is_reference,
        "a prior has a normalising constant that is not known exactly",
    )
    return True


def as_normals(true: Problem, assumed: Problem) -> np.ndarray | None:
    """If both priors are Gaussian: the true one's means and deviations, in coordinates in which
    its elements are independent and the assumed one is standard."""
    own, other = direct_match(true), direct_match(assumed)
    if not (isinstance(own, GaussianMatch) and isinstance(other, GaussianMatch)):
        return None
    if not same_likelihood(true, assumed):
        order = true.arms.places(assumed.arms.labels)
        return _whitened(*_mean_rewards(own, order), *_mean_rewards(other, slice(None)))
    if own.factor.shape == other.factor.shape and not (own.n_shared or other.n_shared):
        return np.hstack(list(map(_whitened, own.centre, own.factor, other.centre, other.factor)))
    require(
        true.layout.size <= LARGEST_BLOCK,
        f"the priors have over {LARGEST_BLOCK:,} joint parameters",
    )
    return _whitened(*own.joint(), *other.joint())


def _same_gaussian_arms(true: Problem, assumed: Problem) -> bool:
    """Whether they differ only in a Gaussian prior of the mean rewards, however that is written."""
    own, other = direct_match(true), direct_match(assumed)
    if not (isinstance(own, GaussianMatch) and isinstance(other, GaussianMatch)):
        return False
    if true.contexts or assumed.contexts or not same_values(true, assumed):
        return False
    noise = own.known.fixed[true.arms.places(assumed.arms.labels), 0]
    return not _difference(noise, other.known.fixed[:, 0]).any()


def _mean_rewards(match: GaussianMatch, order: Any) -> tuple[np.ndarray, np.ndarray]:
    """Their prior's centre, and a square root of its covariance."""
    centre, design = match.known.fixed[order, 1], match.known.fixed[order, 2:]
    require(len(centre) <= LARGEST_BLOCK, f"the priors have over {LARGEST_BLOCK:,} joint arms")
    n_local = (design.shape[1] - match.n_shared) * (len(match.positions) > 1)
    local = np.diag(np.linalg.norm(design[:, :n_local], axis=1))
    return centre, np.linalg.qr(np.vstack([local, design[:, n_local:].T]), mode="r").T


def differing(true: Problem, assumed: Problem) -> list[tuple[Any, Any]]:
    """The pairs of variables whose distributions, given their parents, may differ."""
    return [
        (first, second)
        for first, second in zip(true.graph.latents, assumed.graph.latents, strict=True)
        if distribution_of(true.graph, first) != distribution_of(assumed.graph, second)
    ]


def _log_ratio(true: Problem, assumed: Problem) -> float:
    if not priors_differ(true, assumed):
        return 0.0
    if (normals := as_normals(true, assumed)) is not None:
        return float(np.sum(_normal(normals, [np.zeros(1), np.ones(1)])))
    own, other = direct_match(true), direct_match(assumed)
    if isinstance(own, ArmMatch) and isinstance(other, ArmMatch) and own.family == other.family:
        return float(np.sum(_CONJUGATE[own.family](own.prior.T, other.prior.T)))

    total = 0.0
    for first, second in differing(true, assumed):
        families = family_name(first), family_name(second)
        parameters = fixed_parameters(true.graph, first), fixed_parameters(assumed.graph, second)
        if families not in _PAIRS or parameters[0] is None or parameters[1] is None:
            raise UnmetError(
                f"no closed form for {first.name!r}, {families[0]} against {families[1]}, "
                "and a maximum over samples would not be a bound"
            )
        total += np.sum(_PAIRS[families](parameters[0], parameters[1]))
    return total


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A ratio jumps to infinity where two priors differ at all, so rounding must not count."""
    return np.where(np.isclose(first, second, rtol=NEGLIGIBLE, atol=0), 0.0, first - second)


def _dirichlet(true: PriorParameters, assumed: PriorParameters) -> np.ndarray:
    """Each has a row for each category. A Beta has two."""
    own, other = np.array(true), np.array(assumed)
    excess = _difference(own, other)
    peak = special.xlogy(excess, excess).sum(axis=0) - special.xlogy(
        excess.sum(axis=0), excess.sum(axis=0)
    )
    norms = [special.gammaln(a.sum(axis=0)) - special.gammaln(a).sum(axis=0) for a in (own, other)]
    return np.where((excess < 0).any(axis=0), np.inf, peak + norms[0] - norms[1])


def _gamma(
    true: PriorParameters, assumed: PriorParameters, tilt: np.ndarray | float = 0.0
) -> np.ndarray:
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


def _normal(true: PriorParameters, assumed: PriorParameters) -> np.ndarray:
    peak = _normal_peak(_difference(true[0], assumed[0]), true[1] ** 2, assumed[1] ** 2)
    return peak + np.log(assumed[1] / true[1])


def _normal_inverse_gamma(true: PriorParameters, assumed: PriorParameters) -> np.ndarray:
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


def _whitened(
    mean: np.ndarray, root: np.ndarray, other_mean: np.ndarray, other_root: np.ndarray
) -> np.ndarray:
    rounding = np.linalg.cond(other_root) * np.finfo(float).epsneg
    require(rounding < NEGLIGIBLE, "the assumed prior is too near singular for an exact ratio")
    axes, deviations, _ = np.linalg.svd(np.linalg.solve(other_root, root))
    gaps = axes.T @ np.linalg.solve(other_root, mean - other_mean)
    deviations[np.isclose(deviations, 1, rtol=NEGLIGIBLE, atol=0)] = 1.0
    gaps[np.abs(gaps) < NEGLIGIBLE] = 0.0
    return np.array([gaps, deviations])


_CONJUGATE = {
    "Beta": _dirichlet,
    "Dirichlet": _dirichlet,
    "Gamma": _gamma,
    "Normal-inverse-gamma": _normal_inverse_gamma,
}
# PyMC gives a Gamma and an Exponential their scales.
_PAIRS: dict[tuple[str, str], Callable[[PriorParameters, PriorParameters], np.ndarray | float]] = {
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


def check_ranks(study: xr.Dataset) -> None:
    if "rank" not in study:
        raise ValueError("The study has no ranks. Run simulate with record=True.")
    if not study["rank"].count("replication").isin([0, study.sizes["replication"]]).all():
        raise ValueError(
            "Some runs are masked. Among runs chosen by their truth, even the right prior's ranks "
            "are not uniform. Give the whole study."
        )


def calibration(study: xr.Dataset, alpha: float = _ALPHA) -> pd.DataFrame:
    """Test whether each agent's posterior is calibrated in each world, from a recorded study.

    Under the true prior and exact inference, sampled and true best values agree on average, and
    the truth's rank among posterior draws is uniform. Each replication is one observation, so arms
    may be correlated.

    Parameters
    ----------
    study : xarray.Dataset
        From ``simulate`` with ``record=True``, and at least 30 replications.
    alpha : float
        The false-alarm rate that the three tests share.
    """
    alpha = number_in("alpha", alpha, "(0, 1)")
    check_ranks(study)
    if (n := study.sizes["replication"]) < _LEAST_REPLICATIONS:
        raise ValueError(f"The test needs at least {_LEAST_REPLICATIONS} replications, not {n}.")
    offsets = study["rank"] - 0.5
    # Later sums hang on a few runs that missed the best arm, and are too skewed for a t-test.
    early = study["sampled_minus_true"].sel(
        t=min(5 * study.sizes["arm"], int(study["t"][-1])), method="nearest", drop=True
    )
    terms = xr.Dataset({"lemma_z": early, "rank_location_z": offsets.mean("arm", skipna=False)})
    terms["rank_spread_z"] = (offsets**2).mean("arm", skipna=False) - 1 / 12
    means = terms.mean("replication", skipna=False)
    errors = terms.std("replication", ddof=1, skipna=False) / np.sqrt(n)
    table = (means / errors).where(means != 0, 0).to_dataframe(means["lemma_z"].dims)[list(terms)]
    table["p_value"] = (3 * 2 * stats.t.sf(table.abs().max(axis=1), n - 1)).clip(max=1)
    outcomes = [table["p_value"] < alpha, table["p_value"] >= alpha]
    table["verdict"] = np.select(outcomes, ["miscalibrated", "calibrated"], "no posterior")
    return table


def prior_conflict(bandit: "Bandit", alpha: float = _ALPHA) -> pd.Series:
    """Test whether a bandit's data have pulled its parameters to where its prior said they are not.

    If the prior is right, a posterior draw is itself a draw of the prior, however the arms were
    chosen. So posterior draws are put on the prior's normal scores, and their ``location``,
    ``spread`` and most ``extreme`` score are compared with those of prior draws. The p-values are
    averages over draws, which makes the test conservative. Where parameters move, the prior is
    what the model would expect of the present without any rows.

    Parameters
    ----------
    bandit : Bandit
    alpha : float
        The false-alarm rate that the three tests share.
    """
    alpha = number_in("alpha", alpha, "(0, 1)")
    view = bandit.view()
    posterior, prior, rng = view.look.pool, view.prior_look.pool, generator(view.seed, "conflict")
    half = len(prior) // 2
    null, seen = (_traits(draws, prior[:half], rng) for draws in (prior[half:], posterior))
    p_values = {}
    for name, values in seen.items():
        above = 1 - np.sort(null[name]).searchsorted(values).mean() / (half + 1)
        p_values[name] = (
            above if name == "extreme" else min(2 * min(above, 1 - above + 1 / half), 1.0)
        )
    p_value = min(3 * min(p_values.values()), 1.0)
    return pd.Series(
        p_values | {"p_value": p_value, "verdict": "conflict" if p_value < alpha else "no conflict"}
    )


def _traits(
    draws: np.ndarray, reference: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Of each draw's normal scores among the reference."""
    scores = np.empty_like(draws.T)
    for score, own, ordered in zip(scores, draws.T, np.sort(reference.T), strict=True):
        ranks = rng.uniform(ordered.searchsorted(own), ordered.searchsorted(own, "right") + 1)
        beyond = (own - own.clip(ordered[0], ordered[-1])) / (ordered.std() or 1.0)
        score[:] = special.ndtri(ranks / (len(ordered) + 1)).clip(-4, 4) + beyond
    return {
        "location": scores.mean(axis=0),
        "spread": (scores**2).mean(axis=0),
        "extreme": np.abs(scores).max(axis=0),
    }


def compare_models(bandit: "Bandit", models: Mapping[str, pm.Model]) -> pd.DataFrame:
    """Rank candidate models by the evidence that the bandit's history gives them.

    ``probability`` takes the candidates as equally likely beforehand. The verdict is "rejected"
    where another is over 20 times as likely, which befalls the true model at most 5% of the time
    for each rival. How the arms were chosen does not matter.

    Parameters
    ----------
    bandit : Bandit
        Only its history and settings count, and not its own model.
    models : dict
        The candidates, by name.
    """
    if not models:
        raise ValueError("Give at least one model, as in {'wide': model}.")
    declared = bandit.view().problem.contexts.names
    candidates = {
        name: bandit.with_model(model, context=data_among(declared, model)).view()
        for name, model in models.items()
    }
    measures = {
        name: reward_measure(candidate.problem.graph) for name, candidate in candidates.items()
    }
    if len(set(measures.values())) > 1:
        raise ModelError(
            f"Probabilities and densities cannot be compared, and the rewards are {measures}."
        )
    untold = [name for name, candidate in candidates.items() if not candidate.log.tells_evidence]
    families = {s.family for c in candidates.values() for s in c.problem.outcomes.supports.values()}
    # What totals hide of Poisson counts is the same under every rate, so it cancels.
    if untold and families != {"Poisson"}:
        raise DataError(
            f"Totals do not tell the evidence for the likelihood of {untold[0]!r}. Give one row "
            "per round, or for Normal rewards each total's sd."
        )
    evidence = {name: candidate.refit[1:] for name, candidate in candidates.items()}
    table = pd.DataFrame.from_dict(
        evidence, orient="index", columns=["log_evidence", "se"]
    ).rename_axis("model")
    table["log_bayes_factor"] = table["log_evidence"] - table["log_evidence"].max()
    table["probability"] = special.softmax(table["log_evidence"].to_numpy())
    table["verdict"] = np.where(table["log_bayes_factor"] < np.log(_ALPHA), "rejected", "plausible")
    table = table.sort_values("log_evidence", ascending=False)
    return table.assign(log_evidence=np.nan) if untold else table
