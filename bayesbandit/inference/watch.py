"""One watch for modes that a sampler has lost, whichever sampler it is.

No sampler can follow the data to a mode where none of its draws stands. So *scouts* climb the
posterior from all over the prior, and each peak that they find is weighed against the draws' own.

That is dear, so it waits until it could matter. A heavy-tailed likelihood makes a new mode only
from rows that the present one leaves as outliers. So each arm has some *slack*, which its outliers
use up and its other rows restore, and an inspection is due when none is left. Where arms are
pooled, an arm may be the outlier, and then any row can tip the balance. A prior that the mode
conflicts with counts as more outliers, which no discount fades. Clustered arms may regroup with no
outlier at all, so there a survey's age alone makes the next one due.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from bayesbandit.graph.nodes import depends_on
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.modes import landmarks, robust_spread
from bayesbandit.model.problem import remembered
from bayesbandit.numerics import HALF_DIGITS, HUGE
from bayesbandit.schema.rows import Rows

_OUTLIER = 4.0  # In nats below the best row. Of Student-t rewards, 2% are.
# Outliers could outweigh the other rows at about half. Scouts go out well before.
_SUSPICIOUS, _DANGEROUS = 0.25, 0.35
_STALE = _DANGEROUS - _SUSPICIOUS  # A survey holds until this share of the rounds has changed.
_RELEVANT = 7.0  # In nats: a mode with a thousandth of the mass.
_CLOSE = 2.0  # In nats. Weights can follow a change in a mode's mass of this much.
_BARRIER = 1.0  # A dip of so many nats on the way to a peak makes it another mode.
_APART = 5.0  # In deviations. Even heavy tails put few draws so far from their own peak.
_SCOUTS, _CLIMBS = 8, 60
_LEVEL = 0.02  # A climb ends when no coordinate's next step could gain so many nats.
_CLOUD = stats.zscore(stats.norm.ppf((np.arange(4) + 0.5) / 4))  # Quantiles, with unit variance.
_LONGER, _SHORTER = 1.3, 0.5  # A step grows while the slope keeps its sign.
_MOST_ROWS, _LEAST_ROWS = 1000, 50  # Scouts first climb on a sample: in all, and of each arm.
_WAYPOINTS = np.linspace(0, 1, 9)
N_DRAWS = 16
"""An inspection needs no more."""


class Watch(NamedTuple):
    """Arrays are shaped (replication, arm), or (replication, 1).

    Attributes
    ----------
    drain : ndarray
        The slack that would go if everything were forgotten, since a rival's lag fades too.
    unsurveyed : ndarray
        The rounds that have come or gone since scouts last went out.
    best : ndarray
        The highest log likelihood of any round.
    """

    slack: np.ndarray
    drain: np.ndarray
    unsurveyed: np.ndarray
    best: np.ndarray

    @classmethod
    def start(cls, replications: int, n_arms: int) -> "Watch":
        slack, drain, unsurveyed = np.zeros((3, replications, n_arms))
        return cls(slack, drain, unsurveyed, np.full((replications, 1), -np.inf))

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
        np.add.at(slack, places := (np.arange(len(rows))[:, None], rows.arm), changes)
        np.add.at(counts := np.zeros_like(slack), places, abs(rows.weight))
        # Any of these rows may have led the mode into conflict with the prior.
        return Watch(slack, self.drain + _STALE * counts, self.unsurveyed + counts, best)


class Survey(NamedTuple):
    """What scouts found.

    Attributes
    ----------
    peak : ndarray
        Near the top of the draws' own mode.
    lags : ndarray
        For each of a block's arms, by how many nats the nearest rival is behind.
    peaks : ndarray or None
        If rivals matter, a Gaussian for each, after one for the draws' own mode: their means and
        deviations, shaped (2, coordinate, mode).
    is_in_doubt : bool
        Whether a rival is likely, but scouts have no means to find it.
    """

    peak: np.ndarray
    lags: np.ndarray
    peaks: np.ndarray | None = None
    is_in_doubt: bool = False


@remembered
def can_ignore_arms(density: Density) -> bool:
    """Whether arms are pooled, and the pool may hold one to it by giving up on its rows."""
    model, terms = density.model, density.terms
    is_composite = sum(depends_on([model.value], [own]) for own in model.parameters) > 1
    has_both = bool(density.shared.size and density.local.size and density.can_ignore_outliers)
    return has_both and (is_composite or depends_on([terms.arm_prior], terms.shared))


@np.errstate(all="ignore")
def inspect(
    density: Density,
    block: int,
    rows: Rows,
    draws: np.ndarray,
    rng: np.random.Generator,
    watch: Watch,
    replication: int,
) -> Survey | None:
    """Renew the slack of a block's arms in place, by a survey if their outliers call for one."""
    arms = density.blocks[block]
    slacks, drains, unsurveyed = (own[replication, arms[0] : arms[-1] + 1] for own in watch[:3])
    if not len(rows):
        slacks[:] = drains[:] = 0.0
        return None
    fits = Target(density, block, rows).log_likelihood_by_row(draws)
    losses = np.nanmax(fits) - fits
    outlying = rows.weight * (losses > _OUTLIER).mean(axis=1)
    rounds, outliers = (
        np.bincount(rows.arm - arms[0], weights, len(arms)) for weights in (rows.weight, outlying)
    )
    oddness = _oddness(density, block, draws)
    excess = np.median(oddness, axis=1) - density.local.size / 2
    outliers += (conflict := np.clip((excess - _BARRIER) / _OUTLIER, 0, rounds))
    slack, is_suspicious = _DANGEROUS * rounds - outliers, outliers > _SUSPICIOUS * rounds
    slack = np.minimum(slack, _STALE * rounds) if density.has_moving_parts else slack
    if density.model.contexts:
        # A few outliers may be all the rows of some context, so each doubling of them is suspect.
        slack, is_suspicious = np.minimum(slack, outliers), outliers >= 0.5
    is_suspicious |= can_ignore_arms(density) & (excess > _OUTLIER)
    np.copyto(slacks, slack, where=~is_suspicious)
    np.copyto(drains, conflict, where=~is_suspicious)
    # An arm that still has slack can be tipped only through what it shares with the others.
    is_stale = unsurveyed.sum() > _STALE * rounds.sum()
    if not (is_suspicious & ((slacks < 0) | is_stale) | is_stale & density.has_moving_parts).any():
        return None
    if density.gradient is None:
        is_in_doubt = bool((outliers > _DANGEROUS * rounds).any())
        found = Survey(draws[:, 0], np.full(len(arms), np.inf), None, is_in_doubt)
    else:
        found = survey(density, block, rows, draws, rng, rows.with_weight(outlying)[outlying > 0])
    if found.peaks is None and (is_odd := oddness.min(axis=1) > _OUTLIER / 2).any():
        found = _with_shoulder(found, Target(density, block, rows), draws, is_odd)
    # No row can bring a rival nearer than by the loss of the worst.
    leeway = (found.lags - _RELEVANT).clip(np.where(found.lags > -_RELEVANT, _CLOSE, HALF_DIGITS))
    slack = np.maximum(slack, _STALE * rounds)
    slacks[:], unsurveyed[:] = np.minimum(slack, leeway * (1 - _DANGEROUS) / losses.max()), 0.0
    drains[:] = slacks * np.fmax(conflict / slack, (_RELEVANT + excess.clip(0)) / leeway)
    # No scout can take a part of the prior along with its arms, as a fit from the prior does.
    return found._replace(is_in_doubt=True) if density.has_moving_parts else found


def _oddness(density: Density, block: int, draws: np.ndarray) -> np.ndarray:
    """How far below the top of its prior each arm stands, in nats, shaped (arm, draw)."""
    prior = Target(density, block)
    own = prior.terms(draws)[1:]
    if can_ignore_arms(density):
        return np.nan_to_num(own.max(axis=0) - own)
    return np.nan_to_num(prior.terms(landmarks(density)[block])[1:].max(axis=1)[:, None] - own)


def _with_shoulder(found: Survey, target: Target, draws: np.ndarray, is_odd: np.ndarray) -> Survey:
    """The prior is a rival to an odd arm if it is nearly as high, even with no valley between."""
    fixed, n_shared = landmarks(target.density)[target.block].copy(), target.density.shared.size
    fixed[:n_shared] = draws[:n_shared, :1]
    tops = Target(target.density, target.block).terms(fixed)[1:].argmax(axis=1, keepdims=True)
    heights = np.take_along_axis(target.terms(fixed)[1:], tops, axis=1)[:, 0]
    lags = np.where(is_odd, target.terms(draws[:, :1])[1:, 0] - heights, np.inf)
    if not lags.min() < _RELEVANT:
        return found
    peaks = np.dstack([robust_spread(own) for own in (draws, fixed)])
    return found._replace(lags=np.fmin(found.lags, lags), peaks=peaks)


@np.errstate(all="ignore")
def survey(
    density: Density,
    block: int,
    rows: Rows,
    draws: np.ndarray,
    rng: np.random.Generator,
    lure: Rows | None = None,
) -> Survey:
    """Climb from one of some draws, shaped (coordinate, draw), and from landmarks of the prior.

    Given the shared coordinates, each arm has peaks of its own. So half the scouts hold those
    still, and are weighed arm by arm. The last of each half first climbs the likelihood of the
    rows in ``lure``, since others may stride over that peak or be caught by the prior's.
    """
    target = Target(density, block, rows)
    here = draws[:, [target.log_density(draws).argmax()]]
    widths = draws.std(axis=1, keepdims=True).clip(HUGE**-2)
    scouts, steps, n_held = _starts(density, block, here, widths, rng)
    is_free = steps > 0
    if can_ignore_arms(density):
        # Arms would follow the shared coordinates into a funnel before finding their rows.
        steps[: density.shared.size] = 0.0
    if lure is not None:
        led = [n_held - 1] * (n_held > 1) + [-1] * bool(density.shared.size)
        slope = Target(density, block, _samples(lure, rng)[0], power=1 / HALF_DIGITS).gradient
        scouts[:, led] = _climbed(lambda x: HALF_DIGITS * slope(x), scouts[:, led], steps[:, led])
        steps[:, led] = np.minimum(steps[:, led], widths)
    for sample in _samples(rows, rng):
        sampled = Target(density, block, sample)
        scouts = _climbed(sampled.gradient, scouts, steps)
        by_arm, whole = _rivals(sampled, scouts, n_held)
        is_split = lure is not None and _are_elsewhere(draws, scouts[:, [n_held]], 0.0)
        if not (by_arm.any() or whole.any() or is_split or can_ignore_arms(density)):
            return Survey(scouts[:, n_held], np.full(len(by_arm), np.inf))

    # Draws of a vague prior are far wider than the gaps between peaks.
    widths = widths * min((np.ptp(scouts, axis=1, keepdims=True) / widths).max(), 1.0)
    fits, masses = _weighed(target, scouts, widths / _SCOUTS, is_free, rng)
    own = fits[..., [n_held]]
    if can_ignore_arms(density):
        whole = _rivals(target, fits[0], n_held)[1]
    of_held, of_free = masses[1:, :n_held], masses[:, n_held:].sum(axis=0)
    arm_lags = np.where(by_arm, of_held[:, :1] - of_held, np.inf)
    lags = np.where(whole, of_free[0] - of_free, np.inf)
    nearest = np.fmin(np.fmin.reduce(arm_lags, axis=1), np.fmin.reduce(lags))
    if lure is not None and not nearest.min() < _CLOSE and _are_elsewhere(draws, *own):
        peaks = np.dstack([robust_spread(draws), own])
        return Survey(own[0, :, 0], np.full(len(by_arm), -np.inf), peaks)
    if not (nearest < _RELEVANT).any():
        return Survey(fits[0, :, n_held], nearest)
    # One more mode has each arm at its best rival, for jumps of single arms to aim at.
    best = np.tile(np.nan_to_num(arm_lags, nan=np.inf).argmin(axis=1), density.local.size)
    chosen = np.append(np.full(density.shared.size, n_held), best)
    rivals = fits[..., n_held:][..., lags < _RELEVANT]
    by_arms = [fits[:, np.arange(len(here)), chosen, None]] * bool((arm_lags < _RELEVANT).any())
    return Survey(own[0, :, 0], nearest, np.concatenate([own, rivals, *by_arms], axis=2))


def _starts(
    density: Density, block: int, here: np.ndarray, widths: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, int]:
    """The scouts, their first steps, and how many are held. Each kind's first starts from here."""
    n_shared, n_held = density.shared.size, 1 + _SCOUTS * bool(density.local.size)
    # Each coordinate's landmarks are taken from end to end.
    ordered = np.sort(landmarks(density)[block])
    spread = ordered[:, np.linspace(0, ordered.shape[1] - 1, _SCOUTS).astype(int)]
    starts = np.hstack([here, rng.permuted(spread, axis=1)])
    scouts = np.hstack([starts[:, :n_held], starts[:, : 1 + _SCOUTS * bool(n_shared)]])
    steps = np.tile(np.ptp(spread[:, 1:-1], axis=1, keepdims=True) / _SCOUTS, scouts.shape[1])
    steps *= rng.uniform(_SHORTER, _LONGER, steps.shape)  # A peak is not missed twice alike.
    steps[:, [0, n_held]] = widths
    scouts[:n_shared, :n_held], steps[:n_shared, :n_held] = here[:n_shared], 0.0
    return scouts, steps, n_held


def _samples(rows: Rows, rng: np.random.Generator) -> list[Rows]:
    """If there are many rows, some of each arm's come first: a rare arm has peaks too."""
    rounds = np.bincount(rows.arm, rows.weight)
    each = max(_MOST_ROWS / max(int((rounds > 0).sum()), 1), _LEAST_ROWS)
    chances = np.minimum(each * rows.weight / rounds[rows.arm], 1)
    if len(rows) <= max(_MOST_ROWS, 2 * chances.sum()):
        return [rows]
    return [rows.with_weight(rows.weight / chances)[rng.random(len(rows)) < chances], rows]


def _climbed(
    gradient: Callable[[np.ndarray], np.ndarray],
    points: np.ndarray,
    steps: np.ndarray,
    longest: np.ndarray | float = np.inf,
) -> np.ndarray:
    """By Rprop (Riedmiller and Braun 1993), which reads only the signs of slopes, at any scale."""
    before = np.zeros_like(points)
    for _ in range(_CLIMBS):
        signs = np.sign(slopes := gradient(points))
        if abs(slopes * steps).max() < _LEVEL:
            break
        steps = steps * np.where(signs * before < 0, _SHORTER, np.where(signs * before, _LONGER, 1))
        before, steps = np.where(signs * before < 0, 0.0, signs), np.minimum(steps, longest)
        points = points + steps * before
    return points


def _weighed(
    target: Target,
    peaks: np.ndarray,
    widths: np.ndarray,
    is_free: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The means and deviations of a Gaussian around each peak, and its log mass, term by term.

    Height is no guide to mass, since a funnel's neck is high but empty. So each Gaussian climbs the
    evidence lower bound, which is estimated at a few fixed points.
    """
    noise = rng.permuted(np.tile(_CLOUD, (len(peaks), 1)), axis=1)[:, None] * is_free[..., None]

    def cloud(fit: np.ndarray) -> np.ndarray:
        return (fit[0, ..., None] + np.exp(fit[1, ..., None]) * noise).reshape(len(peaks), -1)

    def gradient(fit: np.ndarray) -> np.ndarray:
        slopes = target.gradient(cloud(fit)).reshape(noise.shape)
        return np.array([slopes.mean(axis=2), (slopes * noise).mean(axis=2) * np.exp(fit[1]) + 1])

    start = np.broadcast_to(widths, peaks.shape)
    steps, longest = (
        np.array([start, np.ones_like(start)]) * is_free,
        np.array([[[np.inf]], [[0.5]]]),
    )
    fit = _climbed(gradient, np.array([peaks, np.log(start)]), steps, longest)
    masses = target.terms(cloud(fit)).reshape(-1, *noise.shape[1:]).mean(axis=2)
    shared, local = np.split(fit[1], [target.density.shared.size])
    masses[0] += shared.sum(axis=0)
    masses[1:] += local.reshape(-1, *masses[1:].shape).sum(axis=0)
    return np.array([fit[0], np.exp(fit[1])]), masses


def _are_elsewhere(draws: np.ndarray, mean: np.ndarray, width: np.ndarray | float) -> bool:
    """Whether a quarter of the draws are caught in another mode than the one that the best led to.

    The gaps between neighbours tell a mode's width, however the draws are split.
    """
    spread = np.median(np.diff(np.sort(draws)), axis=1, keepdims=True) * draws.shape[1] / 3
    is_far = abs(draws - mean) > _APART * np.maximum(width, spread)
    return bool(is_far.mean(axis=1).max() > _SUSPICIOUS)


def _rivals(target: Target, scouts: np.ndarray, n_held: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of the held scouts have left the first, arm by arm, and which of the free ones."""
    held, free = np.split(scouts, [n_held], axis=1)
    return _are_apart(target, held)[1:], _are_apart(target, free)[0]


def _are_apart(target: Target, points: np.ndarray) -> np.ndarray:
    """Whether a valley parts each point from the first: in the whole density, and then by arm."""
    path = points[:, :1, None] + (points - points[:, :1])[..., None] * _WAYPOINTS
    terms = target.terms(path.reshape(len(points), -1)).reshape(-1, *path.shape[1:])
    terms[0] = terms.sum(axis=0)
    return terms.min(axis=2) < np.minimum(terms[..., 0], terms[..., -1]) - _BARRIER
