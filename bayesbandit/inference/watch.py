"""One watch for modes that a sampler has lost, whichever sampler it is.

No sampler can follow the data to a mode where none of its draws stands. So *scouts* climb the
posterior from all over the prior, and each peak that they find is weighed against the draws' own.

That is dear, so it waits until it could matter. A heavy-tailed likelihood makes a new mode only
from rows that the present one leaves as outliers. So each arm has some *slack*, which its outliers
use up and its other rows restore, and an inspection is due when none is left.
"""

from typing import NamedTuple

import numpy as np

from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.landmarks import landmarks
from bayesbandit.schema.rows import Rows

_OUTLIER = 4.0  # In nats below the best row. Of Student-t rewards, 2% are.
# Outliers could outweigh the other rows at about half. Scouts go out well before.
_SUSPICIOUS, _DANGEROUS = 0.25, 0.35
_RELEVANT = 7.0  # In nats: a mode with a thousandth of the mass.
_MISSED = 2.0  # In nats: a mode that some draws should stand in.
_BARRIER = 1.0  # A dip of so many nats on the way to a peak makes it another mode.
_SCOUTS, _CLIMBS, _JITTERS = 8, 60, 8
_LONGER, _SHORTER = 1.3, 0.5  # A step grows while the slope keeps its sign.
_MOST_ROWS = 1000  # Scouts first climb on a sample of so many rows.
_WAYPOINTS = np.linspace(0, 1, 9)
N_DRAWS = 16
"""An inspection needs no more."""


class Watch(NamedTuple):
    """Arrays are shaped (replication, arm), or (replication, 1).

    Attributes
    ----------
    drain : ndarray
        The slack that would go if everything were forgotten, since a rival's lag fades too.
    best : ndarray
        The highest log likelihood of any round.
    """

    slack: np.ndarray
    drain: np.ndarray
    best: np.ndarray

    @classmethod
    def start(cls, replications: int, n_arms: int) -> "Watch":
        slack, drain = np.zeros((2, replications, n_arms))
        return cls(slack, drain, np.full((replications, 1), -np.inf))

    def after(
        self, rows: Rows, fits: np.ndarray | None, discount: float, restores: bool
    ) -> "Watch":
        """Without ``fits``, each row's predicted and best log likelihood, any may be an outlier."""
        slack, best, change = discount * self.slack - (1 - discount) * self.drain, self.best, -1.0
        if fits is not None:
            best = np.fmax(best, np.fmax.reduce(fits[1], axis=1, keepdims=True))
            change = _DANGEROUS * restores - ~(fits[0] > best - _OUTLIER)
        # Rows that are taken back may have held the present mode up.
        changes = np.where(rows.weight < 0, rows.weight, change * rows.weight)
        np.add.at(slack, (np.arange(len(rows))[:, None], rows.arm), changes)
        return Watch(slack, self.drain, best)


class Survey(NamedTuple):
    """What scouts found.

    Attributes
    ----------
    peak : ndarray
        Near the top of the draws' own mode.
    lags : ndarray
        For each of a block's arms, by how many nats the nearest rival is behind.
    peaks : ndarray or None
        Points around the rivals that matter, shaped (coordinate, point).
    is_missed : bool
        Whether one of them that no jump of one arm could reach holds much of the mass.
    """

    peak: np.ndarray
    lags: np.ndarray
    peaks: np.ndarray | None = None
    is_missed: bool = False


@np.errstate(all="ignore")
def inspect(
    density: Density, block: int, rows: Rows, draws: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, Survey | None]:
    """The slack and the drain of a block's arms, and a survey if their outliers called for one."""
    arms = density.blocks[block]
    if not len(rows):
        return np.zeros(len(arms)), np.zeros(len(arms)), None
    fits = Target(density, block, rows).log_likelihood_by_row(draws)
    losses = np.nanmax(fits) - fits
    rounds, outliers = (
        np.bincount(rows.arm - arms[0], weights, len(arms))
        for weights in (rows.weight, rows.weight * (losses > _OUTLIER).mean(axis=1))
    )
    slack, is_suspicious = _DANGEROUS * rounds - outliers, outliers > _SUSPICIOUS * rounds
    if density.model.contexts:
        # A few outliers may be all the rows of some context, so each doubling of them is suspect.
        slack, is_suspicious = np.minimum(slack, outliers), outliers >= 0.5
    if not is_suspicious.any():
        return slack, np.zeros(len(arms)), None
    if density.gradient is None:
        is_missed = bool((outliers > _DANGEROUS * rounds).any())
        found = Survey(draws[:, 0], np.full(len(arms), np.inf), None, is_missed)
    else:
        found = survey(density, block, rows, draws, rng)
    # No row can bring a rival nearer than by the loss of the worst.
    margins = (found.lags - _RELEVANT).clip(0) / losses.max()
    slack = np.minimum(np.maximum(slack, (_DANGEROUS - _SUSPICIOUS) * rounds), margins)
    return slack, np.where((margins > 0) & (margins < np.inf), _RELEVANT / losses.max(), 0), found


@np.errstate(all="ignore")
def survey(
    density: Density, block: int, rows: Rows, draws: np.ndarray, rng: np.random.Generator
) -> Survey:
    """Climb from one of some draws, shaped (coordinate, draw), and from landmarks of the prior.

    Given the shared coordinates, each arm has peaks of its own. So half the scouts hold those
    still, and are weighed arm by arm.
    """
    target, fixed = Target(density, block, rows), landmarks(density)[block]
    n_shared, n_held = density.shared.size, _SCOUTS * bool(density.local.size)
    here = draws[:, [target.log_density(draws).argmax()]]
    # Each coordinate's landmarks are taken from end to end.
    spread = np.sort(fixed)[:, np.linspace(0, fixed.shape[1] - 1, _SCOUTS).astype(int)]
    held = np.hstack([here, rng.permuted(spread, axis=1)])[:, : 1 + n_held]
    held[:n_shared] = here[:n_shared]
    free = np.hstack([here, fixed[:, rng.permutation(fixed.shape[1])[:_SCOUTS]]])
    free = free[:, : 1 + _SCOUTS * bool(n_shared)]
    scouts, steps = np.hstack([held, free]), np.ptp(spread[:, 1:-1], axis=1) / _SCOUTS
    steps = np.tile(steps[:, None], scouts.shape[1])
    steps[:n_shared, : 1 + n_held] = 0.0
    for sample in _samples(rows, rng):
        scouts = _climbed(Target(density, block, sample), scouts, steps)
        held, free = np.split(scouts, [1 + n_held], axis=1)
        are_apart = [_are_apart(Target(density, block, sample), own) for own in (held, free)]
        by_arm, whole = are_apart[0][1:], are_apart[1][0]
        if not (by_arm.any() or whole.any()):
            return Survey(free[:, 0], np.full(len(by_arm), np.inf))

    # A peak's mass is judged by the heights around it, since a funnel's neck is high but empty.
    widths = np.square(target.gradient(draws)).mean(axis=1).clip(1e-300) ** -0.5
    noise = np.minimum(widths, draws.std(axis=1))[:, None] * rng.standard_normal(
        (len(here), _JITTERS)
    )
    around = scouts[..., None] + noise[:, None]
    heights = (
        target.terms(around.reshape(len(here), -1)).reshape(-1, *around.shape[1:]).mean(axis=2)
    )
    of_held, of_free = heights[1:, : 1 + n_held], heights[:, 1 + n_held :].sum(axis=0)
    arm_lags = np.where(by_arm, of_held[:, :1] - of_held, np.inf)
    lags = np.where(whole, of_free[0] - of_free, np.inf)
    nearest = np.fmin(np.fmin.reduce(arm_lags, axis=1), np.fmin.reduce(lags))
    if not (nearest < _RELEVANT).any():
        return Survey(free[:, 0], nearest)
    # Each arm goes to its best rival, and then back to its own peak.
    best = np.tile(np.nan_to_num(arm_lags, nan=np.inf).argmin(axis=1), density.local.size)
    rival = np.append(here[:n_shared], held[np.arange(n_shared, len(here)), best])
    peaks = np.column_stack([rival, held[:, 0], free[:, lags < _RELEVANT]])
    shape = len(here), fixed.shape[1]
    peaks = np.resize(peaks.T, shape[::-1]).T + noise.std(axis=1)[:, None] * rng.standard_normal(
        shape
    )
    is_missed = any(_is_unvisited(target, draws, peak) for peak in free.T[lags < _MISSED])
    return Survey(free[:, 0], nearest, peaks, is_missed)


def _samples(rows: Rows, rng: np.random.Generator) -> list[Rows]:
    if len(rows) <= _MOST_ROWS:
        return [rows]
    chosen = np.sort(rng.choice(len(rows), _MOST_ROWS, p=rows.weight / rows.weight.sum()))
    return [rows[chosen].with_weight(np.full(_MOST_ROWS, rows.weight.sum() / _MOST_ROWS)), rows]


def _climbed(target: Target, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """By Rprop (Riedmiller and Braun 1993), which reads only the signs of slopes, at any scale."""
    before = np.zeros_like(points)
    for _ in range(_CLIMBS):
        signs = np.sign(target.gradient(points))
        steps = steps * np.where(signs * before < 0, _SHORTER, np.where(signs * before, _LONGER, 1))
        before = np.where(signs * before < 0, 0.0, signs)
        points = points + steps * before
    return points


def _are_apart(target: Target, points: np.ndarray) -> np.ndarray:
    """Whether a valley parts each point from the first: in the whole density, and then by arm."""
    path = points[:, :1, None] + (points - points[:, :1])[..., None] * _WAYPOINTS
    terms = target.terms(path.reshape(len(points), -1)).reshape(-1, *path.shape[1:])
    terms[0] = terms.sum(axis=0)
    return terms.min(axis=2) < np.minimum(terms[..., 0], terms[..., -1]) - _BARRIER


def _is_unvisited(target: Target, draws: np.ndarray, peak: np.ndarray) -> bool:
    return bool(_are_apart(target, np.column_stack([peak, draws]))[0, 1:].all())
