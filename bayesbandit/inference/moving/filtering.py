"""A regularised particle filter, for any step that can be drawn.

Resampling alone would leave the fixed parameters with one value, and moves on the whole path
would cost more with each period. So each resampling is followed by a step of an autoregression
that keeps the particles' mean and covariance (Liu and West 2001, "Combined parameter and state
estimation in simulation-based filtering"). It is taken within each of some clusters, which keeps
funnels, humps and tails too. Rows that would leave few particles come in by tempering.

That smooths the posterior, so a look is NUTS's where that can be had. NUTS also replaces a cloud
that has seen much data, or has had to go beyond its own particles. Elsewhere a look goes over the
rows again, in larger and independent runs whose spread is its error.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from pymc.logprob.transforms import LogTransform
from scipy import special

from bayesbandit.errors import InferenceError
from bayesbandit.graph.nodes import depends_on
from bayesbandit.graph.program import Program, compile_batched
from bayesbandit.inference.density.steps import step_densities
from bayesbandit.inference.density.verification import density_of
from bayesbandit.inference.engine import (
    CHAIN_DRAWS,
    N_CHAINS,
    REFIT_DRAWS,
    Chains,
    Draws,
    Engine,
    Refit,
    engine_of,
    impossible,
)
from bayesbandit.inference.moving.course import Course
from bayesbandit.inference.moving.smoothing import Smoother
from bayesbandit.inference.reuse import DEAR_TOLERANCE, normalised, systematic
from bayesbandit.inference.sampling import SamplingEngine
from bayesbandit.inference.smc.sampler import next_rise
from bayesbandit.inference.state import Memo
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.prior import FURTHEST
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import HALF_DIGITS, HELD, HUGE, TINY, pieces
from bayesbandit.randomness import Stream, derived_seed, generator, new_seed
from bayesbandit.schema.fields import Layout
from bayesbandit.schema.rows import Rows, Timeline

# The particles behind choices: for each of a block's parameters, and at least and at most.
_PER_PARAMETER, _LEAST, _MOST = 800, 2 * CHAIN_DRAWS, 4 * REFIT_DRAWS
_WIDEST = 25  # Replications. Each is filtered by itself, so more would gain nothing.
_LOOK = 4  # Each run of a look has so many times more.
_BATCH = CHAIN_DRAWS // 2  # The draws from each run.
_LEAST_ESS = 0.5
_LEAST_CLUSTER = 40  # Particles for each coordinate, and two more, for its covariance to rest on.
_SURVEYED = 1024  # So many particles are enough to choose where to split a cluster.
# Splitting a Gaussian would thin its tails, so its log determinant must be off by this much.
_LEAST_DEPARTURE = 0.2
_CUT_DRAWS = 15  # Their median falls between a fifth and four fifths of the way.
_UNFORESEEN = 0.01  # A cloud has next to no particles where it has a smaller chance than this.
_MOST_RISES = 1000  # Each moves the particles about one standard deviation.
_WORTH_A_FIT = 5000  # So many rounds of the filter cost about as much as a fit by NUTS.


class Cloud(NamedTuple):
    """``points`` are parameters, shaped (parameter, particle). Each block has its own weights.

    ``start`` has the points as this period began. ``rounds`` counts the data since they were last
    exact draws, and is infinite once they have been led astray.
    """

    points: np.ndarray
    log_weights: np.ndarray
    start: np.ndarray
    log_evidence: float = 0.0
    rounds: float = 0.0


class Filtered(NamedTuple):
    """``memo`` has the looks' runs as of earlier periods. The states that follow share it."""

    clouds: list[Cloud]
    course: Course
    seed: int
    memo: Memo


class ParticleFilterEngine(Engine[Filtered]):
    inference, moves, draws_are_independent, widest = "mcmc", True, False, _WIDEST

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        density = density_of(problem)
        self._is_by_arm = density.arms_are_independent and step_densities(problem) is not None
        self._axes = {v.name: a for v, a in density.terms.local.axes.items() if self._is_by_arm}
        self._columns, self._free = map(self._by_block, [problem.layout, problem.prior.layout])
        self._n = int(np.clip(_PER_PARAMETER * self._columns.shape[1], _LEAST, _MOST))
        model, layout = problem.graph, problem.prior.layout
        bounds = [np.reshape(model.bounds[v], (2, *[1] * v.ndim)) for v in model.parameters]
        self._bounds = problem.layout.join(bounds, (2,))
        self._is_real = (
            layout.join([np.array(not is_discrete(rv)) for rv in model.latents], (1,))[0] > 0
        )
        # Where the data allow no drift, the log of a step's size has a long tail. Its root has not.
        is_size = [
            isinstance(model.source.rvs_to_transforms[rv], LogTransform)
            and not depends_on([problem.likelihood.graph], [own])
            for rv, own in zip(model.latents, model.parameters, strict=True)
        ]
        self._is_size = layout.join(np.array(is_size), (1,))[0] > 0

    def method(self, state: Filtered) -> str:
        return "a particle filter, since parameters move"

    def init(self, replications: int, stream: Stream) -> Filtered:
        return self.replayed(Course.start(self.problem, replications), stream)

    def replayed(self, course: Course, stream: Stream) -> Filtered:
        periods, clouds, rng = course.periods(), [], stream.rng
        for replication in range(course.replications):
            cloud = self._at_prior(self._n, rng)
            for rows, owners, gap in periods:
                cloud = self._stepped(
                    self._absorbed(cloud, rows[owners == replication], rng), gap, rng
                )
            clouds.append(cloud)
        return Filtered(clouds, course, new_seed(rng), Memo())

    def observe(
        self, state: Filtered, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> Filtered:
        clouds = [self._absorbed(own, rows[i], stream.rng) for i, own in enumerate(state.clouds)]
        return Filtered(clouds, state.course.extended(rows), *state[2:])

    def advance(self, state: Filtered, periods: int, stream: Stream, donate: bool) -> Filtered:
        course = state.course.advanced(periods)
        return Filtered(
            [self._stepped(c, periods, stream.rng) for c in state.clouds], course, *state[2:]
        )

    def draw(
        self, state: Filtered, n: int, stream: Stream, donate: bool
    ) -> tuple[Filtered, np.ndarray]:
        clouds = [
            self._refitted(state, i, stream.rng) if own.rounds >= _WORTH_A_FIT else own
            for i, own in enumerate(state.clouds)
        ]
        draws = np.array([self._picked(cloud, n, stream.rng) for cloud in clouds])
        return Filtered(clouds, *state[1:]), draws

    def chains(self, state: Filtered, seed: int) -> Chains:
        timeline = [(rows, gap) for rows, _, gap in state.course.periods()]
        if (smoother := Smoother(self.problem, timeline, state.seed, state.memo)).walk:
            return smoother.chains(seed)

        def batches(chain: int) -> Iterator[Draws]:
            for run in count(chain, N_CHAINS):
                cloud = self._run(timeline, derived_seed(state.seed, run), state.memo)
                yield Draws(self._picked(cloud, _BATCH, generator(seed, run)), block=_BATCH)

        return Chains(batches, DEAR_TOLERANCE)

    def refit(self, state: Filtered, timeline: Timeline, seed: int) -> Refit:
        if (smoother := Smoother(self.problem, timeline, state.seed, state.memo)).walk:
            return smoother.refit(seed)
        clouds = [self._run(timeline, derived_seed(seed, run), Memo()) for run in range(N_CHAINS)]
        draws = [self._picked(own, CHAIN_DRAWS, generator(seed, i)) for i, own in enumerate(clouds)]
        return Refit.pooled(draws, [own.log_evidence for own in clouds])

    def _refitted(self, state: Filtered, replication: int, rng: np.random.Generator) -> Cloud:
        timeline = [(rows[who == replication], gap) for rows, who, gap in state.course.periods()]
        cloud = state.clouds[replication]._replace(rounds=0.0)
        if not (smoother := Smoother(self.problem, timeline, state.seed, state.memo)).walk:
            return cloud
        points = _pooled(smoother.chains(new_seed(rng)), self._n, rng).T.copy()
        return Cloud(points, np.zeros_like(cloud.log_weights), points, cloud.log_evidence)

    def _run(self, timeline: Timeline, seed: int, memo: Memo) -> Cloud:
        """Each period has a seed of its own, so it is the same from the memo as from the prior."""
        with memo.lock:
            done, cloud = memo.get(seed, ([], None))
        if len(done) >= len(timeline) or not all(map(_is_same, done, timeline)):
            done, cloud = [], None
        cloud = cloud or self._at_prior(_LOOK * self._n, generator(seed))
        for position in range(len(done), len(timeline)):
            (rows, gap), rng = timeline[position], generator(seed, position)
            # The last period may yet gain rows, or be followed by more.
            if position == len(timeline) - 1:
                with memo.lock:
                    memo[seed] = timeline[:-1], cloud
            cloud = self._stepped(self._absorbed(cloud, rows, rng), gap, rng)
        return cloud

    def _at_prior(self, n: int, rng: np.random.Generator) -> Cloud:
        if self.problem.prior.is_reference:
            points = self.problem.prior.draw_parameters(rng, n)
        else:
            sampler = engine_of(self.problem, SamplingEngine)
            points = _pooled(sampler.chains(sampler.init(1, Stream(rng)), new_seed(rng)), n, rng)
        return Cloud(points := points.T.copy(), np.zeros((len(self._columns), n)), points)

    def _stepped(self, cloud: Cloud, periods: int, rng: np.random.Generator) -> Cloud:
        points = cloud.points.copy() if periods else cloud.points
        for _ in range(periods):
            self.problem.motion.step(rng, points.T)
        return Cloud(points, cloud.log_weights, points if periods else cloud.start, *cloud[3:])

    def _absorbed(self, cloud: Cloud, rows: Rows, rng: np.random.Generator) -> Cloud:
        points, log_weights, start, log_evidence, rounds = cloud
        log_weights, rows = log_weights.copy(), rows[rows.weight > 0]
        for block in set((rows.arm * self._is_by_arm).tolist()):
            own, left = rows[rows.arm == block] if self._is_by_arm else rows, 1.0
            for _ in range(_MOST_RISES):
                slopes = self._log_likelihood(points, own)
                if not np.any(slopes + log_weights[block] > -np.inf):
                    raise impossible(self.problem.arms, own)
                _, log_mean, share = normalised(log_weights[block] + (rise := left) * slopes)
                if share < _LEAST_ESS:
                    rise = next_rise(log_weights[block], slopes, left)
                    log_mean = normalised(log_weights[block] + rise * slopes)[1]
                log_weights[block] += rise * slopes - log_mean
                log_evidence, left = log_evidence + log_mean, left - rise
                if share < _LEAST_ESS:
                    points = self._renewed(points, block, log_weights[block], rng)
                    log_weights[block], columns = 0.0, self._columns[block]
                    rounds = np.inf if _is_beyond(points[columns], start[columns]) else rounds
                if not left > 0:
                    break
            else:
                raise InferenceError(
                    "These rows lie too far from all that the model expects. Check them, or widen "
                    "the priors and the steps."
                )
        return Cloud(points, log_weights, start, log_evidence, rounds + rows.weight.sum())

    def _log_likelihood(self, points: np.ndarray, rows: Rows) -> np.ndarray:
        likelihood = self.problem.likelihood
        parts = (rows[some] for some in pieces(len(rows), points.shape[1], HELD))
        total = sum(likelihood.pointwise(points.T, part) @ part.weight for part in parts)
        return np.where(total < np.inf, total, -np.inf)

    def _renewed(
        self, points: np.ndarray, block: int, log_weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Resample a block, and smooth it in the prior's unconstrained coordinates.

        Steps may take a parameter where those cannot follow, as out of its first order or off
        its first sum. That one is smoothed as it is.
        """
        prior, own, n = self.problem.prior, self._free[block], points.shape[1]
        free = prior.layout.join(self._forward(*self.problem.layout.split(points.T)), (n,)).T
        free, columns = np.nan_to_num(free, posinf=FURTHEST, neginf=-FURTHEST), self._columns[block]
        errors = np.abs(prior.parameters(free.T).T - points)[columns].max(axis=1)
        left = columns[~(errors <= HALF_DIGITS * np.abs(points[columns]).max(axis=1))]
        free[self._is_size] = np.exp(free[self._is_size] / 2)
        chosen = np.vstack([free[own], points[left]])[:, systematic(log_weights, n, rng)]
        for cluster in _clusters(chosen, np.arange(n), rng):
            real = np.ix_(np.append(self._is_real[own], np.ones(len(left), bool)), cluster)
            chosen[real] = _smoothed(chosen[real], rng)
        free[own] = chosen[: len(own)]
        free[self._is_size] = np.log(free[self._is_size] ** 2)
        points, new = points.copy(), np.array(prior.parameters(free.T).T)
        new[left] = chosen[len(own) :]
        points[columns] = new[columns].clip(*self._bounds[:, columns, None])
        return points

    @cached_property
    def _forward(self) -> Program:
        model, prior = self.problem.graph, self.problem.prior
        graphs = model.plain([prior.forward(rv, rv) for rv in model.latents])
        return compile_batched(dict.fromkeys(model.parameters, (None,)), graphs)

    def _picked(self, cloud: Cloud, n: int, rng: np.random.Generator) -> np.ndarray:
        draws = np.empty((len(cloud.points), n))
        for columns, log_weights in zip(self._columns, cloud.log_weights, strict=True):
            chosen = rng.permutation(systematic(log_weights, n, rng))
            draws[columns] = cloud.points[columns[:, None], chosen]
        return draws.T

    def _by_block(self, layout: Layout) -> np.ndarray:
        """Where each block lies in a flat vector."""
        if not self._is_by_arm:
            return np.arange(layout.size)[None]
        places, n_arms = layout.positions(), len(self.problem.arms)
        return np.hstack(
            [np.moveaxis(places[n], a, 0).reshape(n_arms, -1) for n, a in self._axes.items()]
        )


def _pooled(chains: Chains, n: int, rng: np.random.Generator) -> np.ndarray:
    batches = zip(*map(chains.batches, range(N_CHAINS)), strict=True)
    draws = np.vstack([own.parameters for part in islice(batches, 4) for own in part])
    return np.resize(rng.permutation(draws), (n, draws.shape[1]))


def _is_same(first: tuple[Rows, int], second: tuple[Rows, int]) -> bool:
    pairs = zip(first[0].columns, second[0].columns, strict=True)
    return first[1] == second[1] and all(a.tobytes() == b.tobytes() for a, b in pairs)


def _is_beyond(points: np.ndarray, start: np.ndarray) -> bool:
    """Whether the points have moved to where only the tail of a Gaussian can have led them."""
    standard, mean, scale = _standardised(start.clip(-HUGE, HUGE))
    shift = (points.clip(-HUGE, HUGE).mean(axis=1, keepdims=True) - mean) / scale.clip(1 / HUGE)
    shift = _power(standard @ standard.T / start.shape[1], -0.5) @ shift
    return bool(special.chdtrc(len(shift), np.sum(shift**2)) < _UNFORESEEN)


def _clusters(
    points: np.ndarray, members: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Split the members again and again, along the coordinate that least suits a Gaussian.

    Half of a Gaussian has 1 - 2/π of its determinant, and a sample's is lower by chance.
    """
    if len(members) < 2 * _LEAST_CLUSTER * ((size := len(points)) + 2):
        return [members]
    sample = _standardised(points[:, rng.choice(members, _SURVEYED)])[0]
    # With a constant, the determinant of the second moments is that of the covariance.
    sample = np.vstack([sample, np.ones(_SURVEYED)]).T.copy()
    halves = sample.take(sample.T[:-1].argpartition(_SURVEYED // 2), axis=0)
    halves, ridge = halves.reshape(size, 2, -1, size + 1), HALF_DIGITS * np.eye(size + 1)
    parts = np.linalg.slogdet(2 * halves.mT @ halves + ridge)[1].mean(axis=1)
    whole = np.linalg.slogdet(sample.T @ sample + ridge)[1]
    departures = np.abs(whole + np.log(1 - 2 / np.pi) - size * (size + 3) / 2 / _SURVEYED - parts)
    along = points[departures.argmax(), members]
    # A cut that always fell in one place would wear a valley there.
    cut = np.median(rng.choice(along, _CUT_DRAWS))
    is_low = along <= cut if cut < along.max() else along < cut
    if departures.max() < _LEAST_DEPARTURE or not is_low.any():
        return [members]
    return _clusters(points, members[is_low], rng) + _clusters(points, members[~is_low], rng)


def _standardised(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With the mean and the standard deviation of each coordinate."""
    mean, scale = points.mean(axis=1, keepdims=True), points.std(axis=1, keepdims=True)
    return (points - mean) / scale.clip(TINY), mean, scale


def _smoothed(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """After a step of the autoregression, with exactly the same mean and covariance.

    The share of the variance that is drawn anew is Silverman's, for a Gaussian kernel.
    """
    (size, n), (standard, mean, scale) = points.shape, _standardised(points)
    root, renewal = (
        _power(standard @ standard.T / n, 0.5),
        min(4 / (n * (size + 2)), 1) ** (2 / (size + 4)),
    )
    noise = root @ rng.standard_normal(points.shape)
    new = np.sqrt(1 - renewal) * standard + np.sqrt(renewal) * noise
    new -= new.mean(axis=1, keepdims=True)
    return mean + scale * root @ _power(new @ new.T / n, -0.5) @ new


def _power(covariance: np.ndarray, exponent: float) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance)
    return axes * variances.clip(np.finfo(float).eps) ** exponent @ axes.T
