"""How much better each arm is than a control."""

import numpy as np

# A ratio means little if its denominator has more than this chance of being zero or less.
_NOT_POSITIVE = 0.001


def interval_levels(ci_prob: float) -> np.ndarray:
    """The quantiles that end an equal-tailed interval."""
    return np.array([1 - ci_prob, 1 + ci_prob]) / 2


@np.errstate(all="ignore")
def relative_lift(values: np.ndarray, control: int, ci_prob: float) -> dict[str, np.ndarray]:
    """The median and interval of value ÷ the control's − 1, from draws shaped (draw, arm)."""
    base, levels = values[:, control], [0.5, *interval_levels(ci_prob)]
    if np.mean(base <= 0) > _NOT_POSITIVE:
        quantiles = np.full((3, values.shape[1]), np.nan)
    else:
        ratios = values[base > 0].T / base[base > 0]
        quantiles = np.quantile(ratios, levels, axis=1) - 1
    return dict(zip(("lift", "lift_lb", "lift_ub"), quantiles, strict=True))


@np.errstate(invalid="ignore")
def against_control(
    values: np.ndarray, mean: np.ndarray, control: int, ci_prob: float
) -> dict[str, np.ndarray]:
    difference, beats = mean - mean[control], (values > values[:, [control]]).mean(axis=0)
    difference[control], beats[control] = 0.0, np.nan
    others = {"difference": difference, "prob_beats_control": beats}
    return relative_lift(values, control, ci_prob) | others
