"""Is my prior wrong? Tests from a study, where θ* is known, and from a history, where it is not."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import special, stats

from bayesbandit.arguments import number_in
from bayesbandit.errors import DataError, ModelError
from bayesbandit.inference.look import Look
from bayesbandit.model.distributions.traits import reward_measure
from bayesbandit.model.problem import data_among
from bayesbandit.randomness import generator

if TYPE_CHECKING:
    from bayesbandit.bandit.live import Bandit

_LEAST_REPLICATIONS = 30


def calibration(study: xr.Dataset, alpha: float = 0.05) -> pd.DataFrame:
    """Test whether each agent's posterior is calibrated in each world, from a recorded study.

    Under the true prior and exact inference, sampled and true best values agree on average, and
    the truth's rank among posterior draws is uniform. Each replication is one observation, so arms
    may be correlated. The three tests share a false-alarm rate of ``alpha``.
    """
    alpha = number_in("alpha", alpha, "(0, 1)")
    if "rank" not in study:
        raise ValueError("The study has no ranks. Run simulate with record=True.")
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
    table = (means / errors.clip(1e-300)).to_dataframe(dim_order=means["lemma_z"].dims)[list(terms)]
    table["p_value"] = (3 * 2 * stats.t.sf(table.abs().max(axis=1), n - 1)).clip(max=1)
    outcomes = [table["p_value"] < alpha, table["p_value"] >= alpha]
    table["verdict"] = np.select(outcomes, ["miscalibrated", "calibrated"], "no posterior")
    return table


def prior_conflict(bandit: "Bandit", alpha: float = 0.05) -> pd.Series:
    """Test whether a bandit's data have pulled its parameters to where its prior said they are not.

    If the prior is right, a posterior draw is itself a draw of the prior, however the arms were
    chosen. So posterior draws are put on the prior's normal scores, and their ``location``,
    ``spread`` and most ``extreme`` score are compared with those of prior draws. The p-values are
    averages over draws, which makes the test conservative.
    """
    alpha = number_in("alpha", alpha, "(0, 1)")
    view = bandit.view()
    posterior = view.look.pool
    prior, rng = Look.at_prior(view.problem).pool, generator(view.seed, "conflict")
    half = len(prior) // 2
    null, seen = (
        _traits(_normal_scores(draws, prior[:half], rng)) for draws in (prior[half:], posterior)
    )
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


def _normal_scores(
    draws: np.ndarray, reference: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    scores = np.empty_like(draws.T)
    for score, own, ordered in zip(scores, draws.T, np.sort(reference.T), strict=True):
        ranks = rng.uniform(ordered.searchsorted(own), ordered.searchsorted(own, "right") + 1)
        beyond = (own - own.clip(ordered[0], ordered[-1])) / (ordered.std() or 1.0)
        score[:] = special.ndtri(ranks / (len(ordered) + 1)).clip(-4, 4) + beyond
    return scores


def _traits(scores: np.ndarray) -> dict[str, np.ndarray]:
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
    table["verdict"] = np.where(table["log_bayes_factor"] < -np.log(20), "rejected", "plausible")
    table = table.sort_values("log_evidence", ascending=False)
    return table.assign(log_evidence=np.nan) if untold else table
