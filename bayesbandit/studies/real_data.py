"""Worlds made from past experiments."""

import numpy as np
import pandas as pd
import pymc as pm

from bayesbandit.arguments import number_in, whole_number
from bayesbandit.errors import DataError
from bayesbandit.log.cells import label_texts, numbers, ordered_labels
from bayesbandit.log.reading import Table, read_table
from bayesbandit.log.sums import refuse_sums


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
    reward, trials : str
        An arm's mean is ``reward / trials``, or ``reward`` alone.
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
    amounts = [reward, trials] if trials else [reward]
    sheet = read_table(table, [arm, experiment, *amounts])
    if sheet.frame.empty:
        raise DataError("The table has no rows.")
    with sheet.naming_rows():
        totals = {name: numbers(sheet[name], sheet.decimal, bool(trials)) for name in amounts}
        with np.errstate(all="ignore"):
            means = totals[reward] / totals[trials] if trials else totals[reward]
        if (is_bad := ~np.isfinite(means) | (noise is None) & ((means < 0) | (means > 1))).any():
            problem = (
                f"The mean reward {means[is_bad][0]:g} is no probability. Give trials= or noise=."
            )
            raise DataError(problem, row=int(is_bad.argmax()))
        keys = {"experiment": label_texts(sheet[experiment]), "arm": label_texts(sheet[arm])}
        frame = pd.DataFrame(keys).assign(mean=means)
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
    by_arm = kept.pivot(index="experiment", columns="arm", values="mean")[
        ordered_labels(kept["arm"])
    ]
    labels = list(by_arm.columns)
    is_counted = labels == [str(position) for position in range(len(labels))]
    with pm.Model(coords={"arm": range(len(labels)) if is_counted else labels}) as model:
        chosen = pm.DiscreteUniform("experiment", 0, len(by_arm) - 1)
        mean = pm.Deterministic("mean", pm.Data("means", by_arm.to_numpy())[chosen], dims="arm")
        if noise is None:
            pm.Bernoulli("reward", mean, dims="arm")
        else:
            pm.Normal("reward", mean, number_in("noise", noise, "(0, inf)"), dims="arm")
    return model
