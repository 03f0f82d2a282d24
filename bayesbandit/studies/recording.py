"""What an agent knew and did, round by round, and how well. Recording changes no choice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesbandit.agent.settings import Agent
from bayesbandit.inference.posterior import N_SAMPLES
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import ROUNDING
from bayesbandit.policies.base import Situation, propensities
from bayesbandit.policies.sampling import regret_and_information
from bayesbandit.policies.slates import NO_ARM, best_sets, worths
from bayesbandit.schema.rows import Rows
from bayesbandit.studies.design import Schedule
from bayesbandit.studies.player import Player

_OF_INTERVALS = ("upper_minus_played", "best_minus_upper", "interval_width")
OVER_TIME = ("entropy", "information_ratio", "sampled_minus_true", *_OF_INTERVALS, "intervals_held")
OUTCOME = "outcome "
"""Begins the name under which a column of outcomes is kept."""
_ARMS_PER_BATCH = 32  # A batch of draws is taken for each so many arms that might be best.
# A reward's variance must rest on as much as so many rare events would tell, among so many draws.
_LEAST_EVENTS, _MOST_REWARDS = 25, 16 * N_SAMPLES


class Round(NamedTuple):
    """Round ``t``, counted from 1, of each replication. The agent has not yet heard of ``rows``.

    ``arms``, ``rows`` and ``drawn`` have an axis of slots, and ``drawn`` has all of the world's
    outcomes for them.
    """

    t: int
    arms: np.ndarray
    rows: Rows
    drawn: np.ndarray
    truth: np.ndarray
    available: np.ndarray | None
    player: Player

    def seen(self, rng: np.random.Generator) -> Situation:
        """What the agent saw. Drawing from it leaves no trace."""
        return self.player.aside(rng).set(self.rows.contexts[:, 0], self.available)


class RoundKeeper:
    """Each round's arms and outcomes."""

    def __init__(self, world: Problem) -> None:
        self._names = ["played", *(OUTCOME + column for column in world.outcomes.all_columns)]
        self._rounds: list[list[np.ndarray]] = []

    def __call__(self, this: Round) -> None:
        seen = np.where(this.rows.weight > 0, np.moveaxis(this.drawn, -1, 0), np.nan)
        self._rounds.append([this.arms, *seen])

    @property
    def results(self) -> dict[str, np.ndarray]:
        columns = zip(*self._rounds, strict=True)
        return dict(zip(self._names, map(stack_padded, columns), strict=True))


class Recorder:
    """A quantity that the agent does not have, such as an interval for Thompson, stays NaN."""

    def __init__(
        self, agent: Agent, n: int, checkpoints: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._agent, self._rng, self._interval = agent, rng, getattr(agent.rule, "interval", None)
        self._columns = {int(t): column for column, t in enumerate(checkpoints)}
        self.results = {name: np.full((n, len(checkpoints)), np.nan) for name in OVER_TIME}
        self.results["rank"] = np.full((n, len(agent.problem.arms)), np.nan)
        self._latest = {"sampled_minus_true": np.zeros(n)} if agent.keeps_posterior else {}
        if self._interval:
            self._latest |= {name: np.zeros(n) for name in _OF_INTERVALS}
            self._latest["intervals_held"] = np.ones(n)

    def __call__(self, this: Round) -> None:
        truth, now, latest = this.truth, this.seen(self._rng), self._latest
        among: dict[str, Any] = {"axis": 1, "where": now.available, "initial": -np.inf}
        best = truth.max(**among)
        if this.player.posterior:
            latest["sampled_minus_true"] += now.draw().max(**among) - best
        if self._interval and this.t > truth.shape[1]:
            lower, upper = self._interval(now)
            played = np.arange(len(truth)), this.arms[:, 0]
            top, width = upper[played], upper[played] - lower[played]
            terms = np.where(np.isfinite(width), [top - truth[played], best - top, width], 0.0)
            for name, term in zip(_OF_INTERVALS, terms, strict=True):
                latest[name] += term
            latest["intervals_held"] *= ((lower <= truth) & (truth <= upper)).all(axis=1)
        if (column := self._columns.get(this.t)) is None:
            return
        if this.player.posterior:
            latest["entropy"], latest["information_ratio"], values = self._beliefs(this, now)
            if column == len(self._columns) - 1:
                below = (values < truth[:, None]).sum(axis=1)
                reached = (values <= truth[:, None]).sum(axis=1)
                self.results["rank"] = self._rng.uniform(below, reached + 1) / (N_SAMPLES + 1)
        for name, values in latest.items():
            self.results[name][:, column] = values

    @np.errstate(divide="ignore", invalid="ignore")
    def _beliefs(self, this: Round, now: Situation) -> tuple[np.ndarray, ...]:
        """The entropy, the information ratio, and some draws of the values.

        An estimate is NaN where arms are too many for the draws, or its noise would swamp it.
        Information is to second order: half the share of a reward's variance that A* sets.
        """
        agent, seed = self._agent, self._rng.integers(2**63)
        values = this.seen(np.random.default_rng(seed)).sample()
        batches = [_explained(values, now.split(values))]
        contenders = np.count_nonzero(batches[0][0], axis=1)
        is_resolved = contenders <= N_SAMPLES / 2
        for _ in range(
            _ARMS_PER_BATCH, contenders.max(where=is_resolved, initial=0), _ARMS_PER_BATCH
        ):
            batches.append(_explained(more := now.sample(), now.split(more)))
        (p, regret, explained, own), n = np.mean(batches, axis=0), N_SAMPLES * len(batches)
        # Miller and Madow's correction.
        entropy = special.entr(p).sum(axis=1) + (np.count_nonzero(p, axis=1) - 1) / (2 * n)
        # With the same seed, the policy sees the very draws that it is judged on. That steadies
        # the ratio where one arm leads, and would flatter it where many contend.
        chances = propensities(agent.rule, this.seen(np.random.default_rng(seed)))
        if (is_open := p.max(axis=1, keepdims=True) < 0.5).any():
            chances = np.where(is_open, propensities(agent.rule, now), chances)
        variances = self._variance(this, values.mean(axis=1), chances > 0)
        weights = np.where(chances > 0, chances / (2 * variances), 0.0)
        gain = np.maximum(np.vecdot(weights, explained), np.vecdot(weights, own))
        noise = np.linalg.norm(weights * values.var(axis=1), axis=1)
        noise *= np.sqrt(2 * (contenders - 1) / (n * N_SAMPLES))
        is_known = is_resolved & (gain > 3 * noise) & (contenders > 1)
        ratio = np.where(is_known, np.vecdot(chances, regret) ** 2 / gain, np.nan)
        return np.where(is_resolved, entropy.clip(max=np.log(p.shape[1])), np.nan), ratio, values

    def _variance(
        self, this: Round, means: np.ndarray, is_played: np.ndarray
    ) -> np.ndarray | float:
        """Of each arm's next reward. It is NaN where rare or wild rewards leave it unsure."""
        problem, posterior = self._agent.problem, this.player.posterior
        if not (posterior and problem.value_map and problem.likelihood.can_draw):
            return np.nan
        scale, shift = problem.value_map
        if problem.support.is_binary:
            return (means - shift) * (scale + shift - means)
        drawn, some = posterior.fork(self._rng).draw_parameters(N_SAMPLES), np.arange(len(means))
        n, squares, fourths = np.zeros((3, *means.shape))
        while len(some) and n.max() < _MOST_REWARDS:
            contexts = this.rows.contexts[some, 0].repeat(N_SAMPLES, axis=0)
            parameters = drawn[some].reshape(len(contexts), -1)
            rewards = problem.likelihood.draw(self._rng, parameters, contexts, len(contexts), False)
            terms = scale * rewards.reshape(len(some), N_SAMPLES, -1)
            terms = (terms - terms.mean(axis=1, keepdims=True)) ** 2
            n[some] += N_SAMPLES - 1
            squares[some] += terms.sum(axis=1)
            fourths[some] += (terms**2).sum(axis=1)
            is_sure = squares**2 > _LEAST_EVENTS * fourths
            some = np.flatnonzero((is_played & ~is_sure).any(axis=1))
        # It is raised by as much as its noise would lower its reciprocal.
        return np.where(is_sure, (squares + fourths / squares) / n, np.nan)


def _explained(values: np.ndarray, is_best: np.ndarray) -> tuple[np.ndarray, ...]:
    """By arm: P(best), regret, the variance that A* explains, and the part of that which comes of
    the arm itself being best, which is a floor for it.

    The mean of the few draws in which an arm is best is noisy, so each such group's own variance is
    taken off. For a lone draw, that of all draws stands in.
    """
    regret, explained = regret_and_information(values, is_best)
    deviations, wins = values - values.mean(axis=1, keepdims=True), is_best.sum(axis=1)
    variance, n = values.var(axis=1), values.shape[1]
    spread = np.where(wins > 1, 1 / (wins - 1), 0.0)
    within = np.einsum("rd,rda->ra", np.matvec(is_best, spread), deviations**2)
    within -= np.einsum("rb,rba->ra", spread / wins.clip(1), (is_best.mT @ deviations) ** 2)
    within += variance * ((wins * (wins <= 1)).sum(axis=1, keepdims=True) - 1)
    own = (is_best * deviations).sum(axis=1) ** 2 / wins.clip(1)
    return wins / n, regret, explained - within / n, own / n


def stack_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Along a new second axis. Slates may differ in size, and their slots are the last."""
    width = max(array.shape[-1] for array in arrays)
    return np.stack([pad_to(array, width) for array in arrays], axis=1)


def pad_to(array: np.ndarray, width: int) -> np.ndarray:
    if array.shape[-1] >= width:
        return array
    ends = [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]
    return np.pad(array, ends, constant_values=blank_for(array))


def blank_for(array: np.ndarray) -> float:
    return np.nan if array.dtype.kind == "f" else NO_ARM


def _shortfall(values: np.ndarray, best: np.ndarray) -> np.ndarray:
    """The same value, worked out in another order, is no worse."""
    return np.where(np.abs(gaps := best - values) < ROUNDING * np.abs(best), 0.0, gaps)


class Score:
    """Regret and pulls, and what the last tenth of the rounds settled on."""

    def __init__(self, n: int, n_arms: int, schedule: Schedule) -> None:
        self._checkpoints, self._horizon = schedule.checkpoints, schedule.horizon
        self._slate, self._first_late = schedule.slate, int(0.9 * schedule.horizon)
        self._regret = np.zeros((n, len(self._checkpoints)))
        self._pulls, self._late_pulls, self._values = np.zeros((3, n, n_arms))
        self._total, self._late_errors = np.zeros((2, n))

    def add(
        self, rounds: range, values: np.ndarray, played: np.ndarray, masks: np.ndarray | None
    ) -> None:
        """``played`` is shaped (replication, round, slot). ``masks`` are those of all rounds."""
        start, stop = rounds.start, rounds.stop
        offered = values if masks is None else np.where(masks[:, start:stop], values, -np.inf)
        gaps = self._gaps(values, offered, played)
        totals = self._total[:, None] + gaps.cumsum(axis=1)
        is_here = (start < self._checkpoints) & (self._checkpoints <= stop)
        self._regret[:, is_here] = totals[:, self._checkpoints[is_here] - start - 1]
        self._total, self._last = totals[:, -1], offered[:, -1]
        self._values += values.mean(axis=1) * len(rounds) / self._horizon

        late = slice(max(self._first_late - start, 0), None)
        self._pulls += self._count(played)
        self._late_pulls += self._count(played[:, late])
        self._late_errors += (gaps[:, late] > 0).sum(axis=1)

    def _gaps(self, values: np.ndarray, offered: np.ndarray, played: np.ndarray) -> np.ndarray:
        if (slate := self._slate) is None:
            return offered.max(axis=2) - np.take_along_axis(values, played, axis=2)[..., 0]

        def worth(sets: np.ndarray, n_rounds: int) -> np.ndarray:
            every = np.broadcast_to(values, (len(values), n_rounds, values.shape[2]))
            return worths(slate, every.reshape(len(sets), -1), sets).reshape(-1, n_rounds)

        flat = offered.reshape(-1, offered.shape[2])
        best = worth(best_sets(slate, flat, flat > -np.inf), offered.shape[1])
        return _shortfall(worth(played.reshape(-1, played.shape[2]), played.shape[1]), best)

    def _count(self, played: np.ndarray) -> np.ndarray:
        cells = played + np.arange(0, self._pulls.size, self._pulls.shape[1])[:, None, None]
        cells = cells.ravel("K") if self._slate is None else cells[played != NO_ARM]
        return np.bincount(cells, minlength=self._pulls.size).reshape(self._pulls.shape)

    def results(self, recommended: np.ndarray, has_one_best: bool) -> dict[str, np.ndarray]:
        """With ``has_one_best``, the same arm is best in all of a replication's rounds."""
        each = np.arange(len(recommended))
        gaps = _shortfall(self._last, self._last.max(axis=1, keepdims=True))
        if has_one_best:
            is_wrong = gaps[each, self._late_pulls.argmax(axis=1)] > 0
        else:
            is_wrong = 2 * self._late_errors > self._horizon - self._first_late
        return {
            "regret": self._regret,
            "pulls": self._pulls.astype(np.int64),
            "true_value": self._values,
            "settled_wrong": is_wrong,
            "recommended": recommended,
            "simple_regret": np.where(recommended == NO_ARM, np.nan, gaps[each, recommended]),
        }
