"""Worlds made from past experiments."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from bayesbandit.errors import DataError, number_in, refuse_rows, whole_number
from bayesbandit.log.reading import Table, read_table
from bayesbandit.log.sums import refuse_sums
from bayesbandit.numerics import NEGLIGIBLE
from bayesbandit.schema.cells import label_texts
from bayesbandit.schema.labels import in_order

# The grid of standard deviations runs from far inside the noise to far beyond the data's range.
_GRID, _NARROWEST, _WIDEST = 400, 0.01, 10.0
_WIDEST_FOR_RATES = 0.99  # At 1, every rate would be 0 or 1.
_QUANTILES = 33


def world_from_table(
    table: Table,
    *,
    experiment: str = "experiment",
    arm: str = "arm",
    reward: str = "reward",
    trials: str | None = None,
    arms: int | None = None,
    noise: float | None = None,
    check_sums: bool = True,
) -> pm.Model:
    """A world in which each replication takes its arms' means from one past experiment.

    Parameters
    ----------
    table : DataFrame or path
        A row for each arm of each experiment.
    experiment, arm : str
        The columns that say which those are.
    reward, trials : str
        An arm's observed mean is ``reward / trials``. Its true mean is drawn from the posterior
        of a hierarchy of all the experiments, so that sampling noise does not pass for a gap
        between arms. Without ``trials``, ``reward`` is the true mean.
    arms : int, optional
        Use only the experiments with this many arms. Needed if the number varies.
    noise : float, optional
        Rewards are Normal with this standard deviation. By default they are Bernoulli.
    check_sums : bool
        With ``trials``, refuse rows that are the sums of others.

    Notes
    -----
    Arms keep their labels if all experiments share them, and are otherwise 0, 1, 2, ...
    """
    noise = None if noise is None else number_in("noise", noise, "(0, inf)")
    amounts = [reward, trials] if trials else [reward]
    sheet = read_table(table, [arm, experiment, *amounts])
    if sheet.frame.empty:
        raise DataError("The table has no rows.")
    with sheet.naming_rows():
        totals = {name: sheet.numbers(name, bool(trials)) for name in amounts}
        with np.errstate(all="ignore"):
            means = totals[reward] / totals[trials] if trials else totals[reward]
        if (is_bad := ~np.isfinite(means) | (noise is None) & ((means < 0) | (means > 1))).any():
            raise DataError(
                f"The mean reward {means[is_bad][0]:g} is no probability. Give trials= or noise=.",
                row=int(is_bad.argmax()),
            )
        if trials:
            refuse_rows(totals[trials] < 0, f"{trials!r} is negative.")
        keys = {"experiment": label_texts(sheet[experiment]), "arm": label_texts(sheet[arm])}
        frame = pd.DataFrame(keys).assign(mean=means, trials=totals[trials] if trials else np.inf)
        if trials and check_sums:
            refuse_sums(sheet, arm, totals, "check_sums=False", are_arms_known=False)
        is_repeat = frame.duplicated(["experiment", "arm"])
        refuse_rows(is_repeat, "This experiment and arm came before. Give one row for each.")

    sizes = frame.groupby("experiment")["arm"].transform("size")
    kept = frame if arms is None else frame[sizes == whole_number("arms", arms, 2)]
    if sizes[kept.index].nunique() != 1:
        raise DataError(
            f"The experiments have {sorted(set(sizes))} arms. Choose one of these with arms=."
        )
    if kept["arm"].nunique() != sizes[kept.index].iloc[0]:
        kept = kept.assign(arm=kept.groupby("experiment").cumcount().astype(str))
    labels = in_order(kept["arm"])
    by_arm = kept.pivot(index="experiment", columns="arm")
    means, counts = (by_arm[name][labels].to_numpy() for name in ("mean", "trials"))
    is_counted = labels == [str(position) for position in range(len(labels))]
    with pm.Model(coords={"arm": range(len(labels)) if is_counted else labels}) as model:
        chosen = pm.DiscreteUniform("experiment", 0, len(means) - 1)
        if trials:
            mean = _true_means(means, counts, noise, chosen)
        else:
            mean = pm.Deterministic("mean", pm.Data("means", means)[chosen], dims="arm")
        if noise is None:
            pm.Bernoulli("reward", mean, dims="arm")
        else:
            pm.Normal("reward", mean, noise, dims="arm")
    return model


def _true_means(means: np.ndarray, trials: np.ndarray, noise: float | None, chosen: Any) -> Any:
    """Arms scatter around their experiment's level, and those around one overall level."""
    strengths, levels, level_trials = _pool(means, trials, noise)
    between, [overall], _ = _pool(levels[None], level_trials[None], noise)

    def posterior(name: str, centre: Any, strength: Any, *data: np.ndarray, **dims: str) -> Any:
        seen = pm.Data(f"{name}_observed", data[0])[chosen]
        count = pm.Data(f"{name}_trials", data[1])[chosen]
        if noise is not None:
            mean = (strength * centre + count * seen) / (strength + count)
            return pm.Normal(name, mean, noise / pm.math.sqrt(strength + count), **dims)
        # A level that has underflowed would give its arms no Beta distribution.
        centre = pm.math.clip(centre, NEGLIGIBLE, 1 - NEGLIGIBLE)
        shapes = strength * centre + count * seen, strength * (1 - centre) + count * (1 - seen)
        return pm.Beta(name, *shapes, **dims)

    level = posterior("level", overall, np.median(between), levels, level_trials)
    quantile = pm.DiscreteUniform("strength_quantile", 0, len(strengths) - 1)
    strength = pm.Data("strengths", strengths)[quantile]
    return posterior("mean", level, strength, means, trials, dims="arm")


def _pool(means: np.ndarray, trials: np.ndarray, noise: float | None) -> tuple[np.ndarray, ...]:
    """Tell the spread of true means from the noise in their estimates.

    Arrays are shaped (group, member). Without ``noise``, the means are Bernoulli rates. It gives
    equally likely strengths, each group's level, and the trials that each level rests on.

    Means scatter around their group's level. A prior of *strength* κ counts for as much as κ
    trials: a Beta's α + β, or the noise's variance over a Normal's. κ is inferred from the
    restricted likelihood of the observed means, taken as Normal, with a flat prior on the scatter's
    standard deviation (Gelman et al., *Bayesian Data Analysis*, §5.4).
    """
    is_rate = noise is None
    level = np.average(means, axis=1, weights=trials, keepdims=True)
    variance = level * (1 - level) if noise is None else np.full(level.shape, noise**2)
    is_telling = variance[:, 0] > 0
    scaled, counts = (means - level)[is_telling] / np.sqrt(variance[is_telling]), trials[is_telling]

    widest = _WIDEST * (np.abs(scaled).max(initial=0) + trials.min() ** -0.5)
    widest = min(widest, _WIDEST_FOR_RATES) if is_rate else widest
    spreads = np.geomspace(_NARROWEST * trials.max() ** -0.5, widest, _GRID)
    logs = np.log(spreads) + [_log_likelihood(scaled, _worth(counts, s, is_rate)) for s in spreads]
    mass = np.exp(logs - logs.max()).cumsum()
    likely = spreads[mass.searchsorted(mass[-1] * (np.arange(_QUANTILES) + 0.5) / _QUANTILES)]

    worth = _worth(trials, np.median(likely), is_rate)
    return likely**-2.0 - is_rate, np.average(means, 1, worth), worth.sum(axis=1)


def _worth(trials: np.ndarray, spread: float, is_rate: bool) -> np.ndarray:
    """How many trials of its group's level a mean is worth. ``spread`` is in units of the noise."""
    return 1 / (spread**2 + (1 - is_rate * spread**2) / trials)


def _log_likelihood(scaled: np.ndarray, precisions: np.ndarray) -> float:
    totals = precisions.sum(axis=1)
    squares = np.sum(precisions * scaled**2) - np.sum(np.vecdot(precisions, scaled) ** 2 / totals)
    return float(np.log(precisions).sum() - np.log(totals).sum() - squares) / 2
