"""One replication's posterior as four warm chains.

A choice is one transition of the next chain in turn, on all the rows so far, so an update has only
to add its row. The change in that chain's gradient tells how far the posterior has moved, and so
whether one transition is enough. The tuning follows the choices' own draws.
"""

from collections.abc import Iterator
from functools import cache
from math import log
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from bayesbandit.inference.density.joint import Features, JointDensity, JointTarget
from bayesbandit.inference.engine import CHAIN_DRAWS, N_CHAINS, Chains, Draws, Refit
from bayesbandit.inference.nuts import kernel
from bayesbandit.inference.nuts.chains import Ensemble, Trace
from bayesbandit.inference.nuts.warmup import NEARBY, VAST, cold_start, settled
from bayesbandit.inference.reuse import DEAR_TOLERANCE
from bayesbandit.inference.state import Past
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import HUGE
from bayesbandit.randomness import Stream, generator
from bayesbandit.schema.rows import Rows

# Slow enough for the chains to keep their target, and fast enough to follow a narrowing posterior.
_LIVE_RATE = 0.03
FORGETTING = 32
"""The transitions after which even a slow chain owes next to nothing to where it stood."""
GROWTH = 3
"""New modes come with new data, so chains start cold again when the rounds have grown so much."""
_LEAST_RECENT, _MOST_RECENT = 32, 96  # For a new metric, from each chain.
_BATCH = 2 * FORGETTING  # Two blocks, whose spread gives the error.
_BURN_IN = 8  # Chains beyond the fourth share their start with another.
_CATCHING_UP = 3  # A shift that takes more transitions than these calls for new tuning.
_RECYCLED = 4  # The draws from each trajectory. More would tell next to nothing.
_MOST_CARE = 4  # What diverges with steps that were shortened so often is too sharp for any.


class Walk(NamedTuple):
    """The chains, and the rows as their density reads them.

    Attributes
    ----------
    n_merged : int
        How many of the ``features`` came from merged rows. The others have been added since.
    recent : tuple
        The latest choices' points and gradients, the chains taking turns.
    extra : int
        The transitions that each of the next ``N_CHAINS`` choices owes, summed.
    """

    chains: Ensemble
    features: Features
    n_merged: int
    recent: tuple[np.ndarray, ...] = ()
    extra: int = 0


class Nuts:
    """Functions of a ``Walk``."""

    def __init__(self, problem: Problem, density: JointDensity) -> None:
        self._problem, self.density = problem, density
        self._in_reach = NEARBY**_CATCHING_UP + density.size

    def started(
        self, rows: Rows, watches_parameters: bool, stream: Stream, warm: Walk | None
    ) -> tuple[Walk | None, bool]:
        """From a cold start on merged rows, if NUTS can run, and whether the chains agree.

        Modes that give every arm the same value, as a network's do, matter only if so asked.
        """

        def watched(parameters: np.ndarray) -> np.ndarray:
            contexts = rows.contexts[:: len(rows) // 4 + 1 if rows.contexts.size else len(rows)]
            values = [self._problem.values(parameters[None], c[None])[0] for c in contexts]
            return np.hstack([*values, parameters] if watches_parameters else values)

        target = self._target(rows)
        chains, do_agree = cold_start(target, watched, stream, warm.chains if warm else None)
        if chains is None:
            return None, False
        return Walk(chains, target.features, len(rows)), do_agree

    def observe(self, walk: Walk, new: Rows, past: Past, discount: float, stream: Stream) -> Walk:
        """``past`` has the new rows already."""
        is_tidy = 4 * (len(walk.features.weight) - walk.n_merged) <= walk.n_merged
        if len(new) == 1 == discount and new.weight[0] > 0 and is_tidy:
            return walk._replace(features=self.density.extended(walk.features, new))
        walk = self.moved_to(walk, past.of())
        if len(new) > N_CHAINS:
            target = JointTarget(self.density, walk.features)
            return Walk(settled(walk.chains, target, stream), walk.features, walk.n_merged)
        return walk

    def moved_to(self, walk: Walk, rows: Rows) -> Walk:
        """The same chains on other merged rows. They settle when they are next run."""
        return walk._replace(features=self.density.features(rows), n_merged=len(rows))

    def transition(self, walk: Walk, stream: Stream) -> tuple[Walk, np.ndarray, np.ndarray]:
        """Also returns the new point, and the mask of its coordinates."""
        chains, features, n_merged, recent, extra = walk
        target = JointTarget(self.density, features)
        turn, owed = len(recent) % N_CHAINS, min(extra, FORGETTING)
        run = chains.run(target, chains.points[turn], 1 + owed, stream, _LIVE_RATE)
        if not (shift := chains.shift(run[1][0], turn)) <= self._in_reach:
            chains, recent, turn = settled(chains, target, stream), (), 0
            run = chains.run(target, chains.points[turn], 1, stream)
        elif shift > NEARBY:
            # Each transition leaves at most about half of a shift, and so a quarter of its square.
            more = int(np.log(shift) / np.log(NEARBY))
            run = chains.run(target, run[0][-1], more, stream, _LIVE_RATE)
        point, gradient, mask = run[0][-1], run[1][-1], chains.mask
        chains = chains.with_chain(turn, point, gradient, run[2][-1, -1])
        recent = (*recent, np.array([point, gradient]))
        if len(recent) >= N_CHAINS * min(max(self.density.size, _LEAST_RECENT), _MOST_RECENT):
            points, gradients = np.reshape(recent, (-1, N_CHAINS, 2, len(point))).transpose(
                2, 1, 0, 3
            )
            chains, recent = chains.fitted_to(target, Trace(points, gradients, np.empty(0))), ()
        return Walk(chains, features, n_merged, recent, extra - owed), point, mask

    def free_draws(self, walk: Walk, n: int, stream: Stream) -> np.ndarray:
        """In PyMC's unconstrained coordinates, shaped (draw, coordinate)."""
        target = JointTarget(self.density, walk.features)
        chains = settled(walk.chains, target, stream, self._in_reach)
        trace = chains.advanced(target, _CATCHING_UP + n // N_CHAINS, stream)[1]
        points = trace.points[:, _CATCHING_UP:].reshape(n, -1)
        return self.density.coordinates.converted(points, chains.mask, 0 * chains.mask)

    def chains(self, walk: Walk, seed: int) -> Chains:
        target = JointTarget(self.density, walk.features)
        tuned = settled(walk.chains, target, Stream(generator(seed, "tuning")))
        k = _RECYCLED if self.density.size < VAST else 1

        @cache
        def careful(level: int) -> Ensemble:
            if level == 1:
                return tuned.careful(target, Stream(generator(seed, "careful")))
            return careful(1)._replace(step_size=careful(1).step_size / 2 ** (level - 1))

        def batches(chain: int) -> Iterator[Draws]:
            """One that diverges takes that batch again with shorter steps, and keeps to them."""
            stream, chains, level = Stream(generator(seed, chain)), tuned, 0
            start, n = tuned.points[chain % N_CHAINS], _BATCH + _BURN_IN
            while True:
                points, _, stats, others = chains.run(target, start, n, stream, n_recycled=k - 1)
                named = dict(zip(kernel.STATS, stats[-_BATCH:].repeat(k, axis=0).T, strict=True))
                if level < _MOST_CARE and named["diverging"].any():
                    chains = careful(level := level + 1)
                    continue
                own = np.column_stack([points, stats[:, 0]])[:, None]
                drawn = np.concatenate([own, others], axis=1)[-_BATCH:].reshape(k * _BATCH, -1)
                named |= {
                    "lp": drawn[:, -1].copy(),
                    "diverging": named["diverging"] > 0,
                    "n_steps": named["n_steps"].astype(int),
                }
                parameters = self.density.coordinates.parameters(drawn[:, :-1], chains.mask)
                yield Draws(parameters, named, block=k * FORGETTING, stride=k)
                start, n = points[-1].copy(), _BATCH

        return Chains(batches, DEAR_TOLERANCE)

    def refit(self, walk: Walk, rows: Rows, seed: int) -> Refit:
        parameters, logs = self._normalised(walk, rows, generator(seed, "posterior"))
        evidence, variance = logs.mean(), logs.var(ddof=1) / len(logs)
        if not self._problem.prior.is_normalised:
            _, logs = self._normalised(walk, rows[:0], generator(seed, "prior"))
            evidence, variance = evidence - logs.mean(), variance + logs.var(ddof=1) / len(logs)
        return Refit(parameters, float(evidence), float(np.sqrt(variance)))

    def likelihood(self, chains: Ensemble, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """The parameters at each chain, and the compiled log likelihood there."""
        density, none = self.density, features._replace(weight=0 * features.weight)
        values = [
            density(p, chains.mask, features)[0] - density(p, chains.mask, none)[0]
            for p in chains.points
        ]
        return density.coordinates.parameters(chains.points, chains.mask), np.array(values)

    def _target(self, rows: Rows) -> JointTarget:
        return JointTarget(self.density, self.density.features(rows))

    def _normalised(
        self, walk: Walk, rows: Rows, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws from a cold start, and each chain's estimate of the log normalising constant."""
        target, stream = self._target(rows), Stream(rng)
        chains, _ = cold_start(target, lambda points: 0 * points[:, :1], stream)
        chains, trace = (chains or walk.chains).advanced(target, CHAIN_DRAWS, stream)
        points = trace.points.reshape(-1, self.density.size)
        parameters = self.density.coordinates.parameters(points, chains.mask)
        return parameters, log_normalisers(chains, target, trace, rng)


# With fewer effective draws in common than this, the two distributions do not meet.
_LEAST_OVERLAP = 3.0


def log_normalisers(
    chains: Ensemble, target: JointTarget, trace: Trace, rng: np.random.Generator
) -> np.ndarray:
    """An estimate from each chain by bridge sampling (Meng and Wong 1996), or NaN if that fails.

    Half of each chain fits a Gaussian. The other half, with as many draws of that Gaussian, gives
    an estimate whose variance is finite whichever of the two has the heavier tails.
    """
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
            np.fmax(values + (z**2).sum(axis=1) / 2 - log_peak, -HUGE)
            for values, z in [(lp, own), (proposed, standard)]
        ]
        estimates.append(_bridge(*ratios))
    return np.array(estimates)


def _bridge(at_draws: np.ndarray, at_proposals: np.ndarray) -> float:
    """The offset at which as many proposals pass for draws as draws pass for proposals."""

    def excess(offset: float) -> float:
        return special.expit(at_proposals - offset).sum() - special.expit(offset - at_draws).sum()

    low, high = at_draws.min() - log(HUGE), max(at_draws.max(), at_proposals.max()) + log(HUGE)
    if excess(low) <= 0:
        return np.nan
    estimate = optimize.brentq(excess, low, high)
    return estimate if special.expit(estimate - at_draws).sum() > _LEAST_OVERLAP else np.nan
