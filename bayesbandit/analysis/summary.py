"""The table of arms."""

import numpy as np
import pandas as pd

from bayesbandit.view import View

INTERVAL = {"eti89_lb": 0.055, "eti89_ub": 0.945}


@np.errstate(all="ignore")
def summarize_arms(view: View, context: np.ndarray) -> pd.DataFrame:
    """A mean is infinite where that is known, and NaN where draws are too wild to give one."""
    problem, look, pulls = view.problem, view.look, view.log.pulls()
    values = look.values(context)
    losses = values.max(axis=1, keepdims=True) - values
    expected_loss = losses.mean(axis=0)
    levels = np.array(list(INTERVAL.values()))
    if (marginals := look.marginals(context)) is not None:
        mean, ends = marginals.mean()[0], marginals.quantile(levels[:, None, None])[:, 0]
        is_endless = ~(mean < np.inf)
        expected_loss[(is_endless.sum() > is_endless) | ~(mean > -np.inf)] = np.inf
    else:
        mean, ends = values.mean(axis=0), np.quantile(values.T.copy(), levels, axis=1)
        if not np.isfinite(problem.value_bounds).all():
            mean[_too_heavy(values)] = np.nan
            if np.isnan(mean).any():
                expected_loss[_too_heavy(losses)] = np.nan
    columns = {"pulls": pulls, "mean": mean, **dict(zip(INTERVAL, ends, strict=True))}
    columns |= {"prob_best": look.prob_best(context)[0], "expected_loss": expected_loss}
    return pd.DataFrame(columns, index=problem.arms.index)


def _too_heavy(draws: np.ndarray) -> np.ndarray:
    """Whether each column's tail is about as heavy as 1/x, or heavier, by Hill's look.

    The far tail must agree with the near one, since a small distant mode fools either alone.
    """
    n_near, n_far = int(2 * np.sqrt(len(draws))), 30
    sizes = np.abs(draws - np.median(draws, axis=0))
    logs = np.log(np.sort(np.partition(sizes, -n_near, axis=0)[-n_near:], axis=0))
    near, far = logs[1:].mean(axis=0) - logs[0], logs[-n_far:].mean(axis=0) - logs[-n_far - 1]
    return ((near > 0.75) & (far > 0.45)) | ~np.isfinite(sizes).all(axis=0)
