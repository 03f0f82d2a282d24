"""Worlds made from past experiments."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from bayesbandit.errors import DataError, number_in, whole_number
from bayesbandit.log.reading import Table, read_table
from bayesbandit.log.sums import refuse_sums
from bayesbandit.schema.cells import label_texts
from bayesbandit.schema.labels import in_order
from bayesbandit.studies.shrinkage import pool

_LEAST_RATE = 1e-12  # A level that has underflowed would give its arms no Beta distribution.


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
            problem = (
                f"The mean reward {means[is_bad][0]:g} is no probability. Give trials= or noise=."
            )
            raise DataError(problem, row=int(is_bad.argmax()))
        if trials and (is_bad := totals[trials] < 0).any():
            raise DataError(f"{trials!r} is negative.", row=int(is_bad.argmax()))
        keys = {"experiment": label_texts(sheet[experiment]), "arm": label_texts(sheet[arm])}
        frame = pd.DataFrame(keys).assign(mean=means, trials=totals[trials] if trials else np.inf)
        if trials and check_sums:
            refuse_sums(sheet, arm, totals, "check_sums=False", are_arms_known=False)
        if (is_repeat := frame.duplicated(["experiment", "arm"])).any():
            raise DataError(
                "This experiment and arm came before. Give one row for each.",
                row=int(is_repeat.argmax()),
            )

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
    within = pool(means, trials, noise)
    between = pool(within.levels[None], within.trials[None], noise)

    def posterior(name: str, prior: tuple[Any, Any], data: list[np.ndarray], **dims: str) -> Any:
        centre, strength = prior
        seen = pm.Data(f"{name}_observed", data[0])[chosen]
        count = pm.Data(f"{name}_trials", data[1])[chosen]
        if noise is not None:
            mean = (strength * centre + count * seen) / (strength + count)
            return pm.Normal(name, mean, noise / pm.math.sqrt(strength + count), **dims)
        centre = pm.math.clip(centre, _LEAST_RATE, 1 - _LEAST_RATE)
        shapes = strength * centre + count * seen, strength * (1 - centre) + count * (1 - seen)
        return pm.Beta(name, *shapes, **dims)

    level = posterior(
        "level", (between.levels[0], between.strength), [within.levels, within.trials]
    )
    quantile = pm.DiscreteUniform("strength_quantile", 0, len(within.strengths) - 1)
    strength = pm.Data("strengths", within.strengths)[quantile]
    return posterior("mean", (level, strength), [means, trials], dims="arm")
