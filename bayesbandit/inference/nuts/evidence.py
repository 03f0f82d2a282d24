"""The normalising constant of a density from draws of it, by bridge sampling (Meng and Wong 1996).

Half of each chain fits a Gaussian. The other half, with as many draws of that Gaussian, gives an
estimate whose variance is finite whichever of the two has the heavier tails.
"""

import numpy as np
from scipy import optimize, special

from bayesbandit.inference.density.joint import JointTarget
from bayesbandit.inference.nuts.chains import Ensemble, Trace

# With fewer effective draws in common than this, the two distributions do not meet.
_LEAST_OVERLAP = 3.0


def log_normalisers(
    chains: Ensemble, target: JointTarget, trace: Trace, rng: np.random.Generator
) -> np.ndarray:
    """An estimate from each chain, or NaN where the Gaussian is too poor a match."""
    half, size = trace.points.shape[1] // 2, target.density.size
    centre = trace.points[:, :half].mean(axis=(0, 1))
    metric = chains.metric.refitted(trace.points[:, :half], trace.gradients[:, :half])
    log_peak = -size / 2 * np.log(2 * np.pi) - np.log([*metric.scale, *metric.stretch]).sum()
    estimates = []
    for points, lp in zip(trace.points[:, half:], trace.stat("lp")[:, half:], strict=True):
        standard = rng.standard_normal(points.shape)
        proposals = centre + metric.scale * metric.stretched(standard)
        proposed = np.array([target(p, chains.mask)[0] for p in proposals])
        own = metric.stretched((points - centre) / metric.scale, -1)
        ratios = [
            np.nan_to_num(values + (z**2).sum(axis=1) / 2 - log_peak, nan=-1e300, neginf=-1e300)
            for values, z in [(lp, own), (proposed, standard)]
        ]
        estimates.append(_bridge(*ratios))
    return np.array(estimates)


def _bridge(at_draws: np.ndarray, at_proposals: np.ndarray) -> float:
    """The offset at which as many proposals pass for draws as draws pass for proposals."""

    def excess(offset: float) -> float:
        return special.expit(at_proposals - offset).sum() - special.expit(offset - at_draws).sum()

    low, high = at_draws.min() - 50, max(at_draws.max(), at_proposals.max()) + 50
    if excess(low) <= 0:
        return np.nan
    estimate = optimize.brentq(excess, low, high)
    return estimate if special.expit(estimate - at_draws).sum() > _LEAST_OVERLAP else np.nan
