"""What an agent knew and did, round by round, and how well. Recording changes no choice."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesbandit.agent.settings import Agent
from bayesbandit.inference.posterior import N_SAMPLES, Posterior
from bayesbandit.log.tally import Tally
from bayesbandit.model.problem import Problem
from bayesbandit.policies.base import Situation, propensities
from bayesbandit.policies.sampling import regret_and_information
from bayesbandit.policies.slates import NO_ARM, best_sets, worths
from bayesbandit.schema.rows import Rows
from bayesbandit.studies.design import Schedule
from bayesbandit.studies.world import Stretch

_OF_INTERVALS = ("upper_minus_played", "best_minus_upper", "interval_width")
OVER_TIME = ("entropy", "information_ratio", "sampled_minus_true", *_OF_INTERVALS, "intervals_held")
OUTCOME = "outcome "
"""Begins the name under which a column of outcomes is kept."""
_ARMS_PER_BATCH = 32  # A batch of draws is taken for each so many arms that might be best.
_ROUNDING = 1e-12  # The same set, summed in another order, is no worse.


class Round(NamedTuple):
    """Round ``t``, counted from 1, of each replication. The agent has not yet heard of ``rows``.

    ``arms``, ``rows`` and ``drawn`` have an axis of slots, and ``drawn`` has all of the world's
    outcomes for them. Arms are in the agent's order.
    """

    episode: int
    t: int
    arms: np.ndarray
    rows: Rows
    drawn: np.ndarray
    truth: np.ndarray
    available: np.ndarray | None
    posterior: Posterior | None
    tally: Callable[[], Tally]

    @property
    def contexts(self) -> np.ndarray:
        return self.rows.contexts[:, 0]

    def seen_by(self, agent: Agent, rng: np.random.Generator) -> Situation:
        """What the agent saw, on a fork, so that drawing from it leaves no trace."""
        fork = self.posterior and self.posterior.fork(rng)
        return Situation(agent.problem, fork, self.tally, rng).set(self.contexts, self.available)


class RoundKeeper:
    """Each round's arms and outcomes. ``order`` has the world's position of the agent's arms."""

    def __init__(self, world: Problem, order: np.ndarray) -> None:
        self._order = np.append(order, NO_ARM)
        self._names = [OUTCOME + column for column in world.outcomes.all_columns]
        self._rounds: list[list[np.ndarray]] = []

    def note(self, this: Round) -> None:
        seen = np.where(this.rows.weight > 0, np.moveaxis(this.drawn, -1, 0), np.nan)
        self._rounds.append([self._order[this.arms], *seen])

    def results(self) -> dict[str, np.ndarray]:
        columns = zip(*self._rounds, strict=True)
        return dict(zip(["played", *self._names], map(stack_padded, columns), strict=True))


class Recorder:
    """A quantity that the agent does not have, such as an interval for Thompson, stays NaN."""

    def __init__(
        self,
        agent: Agent,
        n: int,
        checkpoints: np.ndarray,
        order: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._agent, self._order, self._rng = agent, order, rng
        self._interval = getattr(agent.rule, "interval", None)
        self._columns = {int(t): column for column, t in enumerate(checkpoints)}
        self._results = {name: np.full((n, len(checkpoints)), np.nan) for name in OVER_TIME}
        self._rank = np.full((n, len(agent.problem.arms)), np.nan)
        self._running = {"sampled_minus_true": np.zeros(n)} if agent.keeps_posterior else {}
        if self._interval:
            self._running |= {name: np.zeros(n) for name in _OF_INTERVALS}
            self._running["intervals_held"] = np.ones(n)

    def note(self, this: Round) -> None:
        t, arms, truth = this.t, this.arms[:, 0], this.truth
        now, running = this.seen_by(self._agent, self._rng), self._running
        among: dict[str, Any] = {"axis": 1, "where": now.available, "initial": -np.inf}
        best = truth.max(**among)
        if this.posterior:
            running["sampled_minus_true"] += now.draw().max(**among) - best
        if self._interval and t > truth.shape[1]:
            lower, upper = self._interval(now)
            played = np.arange(len(arms)), arms
            is_counted = np.isfinite(upper[played] - lower[played])
            top, bottom = upper[played], lower[played]
            terms = top - truth[played], best - top, top - bottom
            for name, term in zip(_OF_INTERVALS, terms, strict=True):
                running[name] += np.where(is_counted, term, 0.0)
            running["intervals_held"] *= ((lower <= truth) & (truth <= upper)).all(axis=1)
        if (column := self._columns.get(t)) is None:
            return
        for name, values in running.items():
            self._results[name][:, column] = values
        if this.posterior:
            entropy, ratio, values = self._beliefs(this, now)
            self._results["entropy"][:, column] = entropy
            self._results["information_ratio"][:, column] = ratio
            if column == len(self._columns) - 1:
                below = (values < truth[:, None]).sum(axis=1)
                tied = (values == truth[:, None]).sum(axis=1)
                self._rank = self._rng.uniform(below, below + tied + 1) / (N_SAMPLES + 1)

    def results(self) -> dict[str, np.ndarray]:
        return self._results | {"rank": self._rank[:, np.argsort(self._order)]}

    @np.errstate(divide="ignore", invalid="ignore")
    def _beliefs(self, this: Round, now: Situation) -> tuple[np.ndarray, ...]:
        """The entropy, the information ratio, and some draws of the values.

        An estimate is NaN where arms are too many for the draws, or its noise would swamp it.
        Information is to second order: half the share of a reward's variance that A* sets.
        """
        agent, seed = self._agent, self._rng.integers(2**63)
        values = this.seen_by(agent, np.random.default_rng(seed)).sample()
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
        chances = propensities(agent.rule, this.seen_by(agent, np.random.default_rng(seed)))
        if (is_open := p.max(axis=1, keepdims=True) < 0.5).any():
            chances = np.where(is_open, propensities(agent.rule, now), chances)
        weights = np.where(chances > 0, chances / (2 * self._variance(this)), 0.0)
        gain = np.maximum(np.vecdot(weights, explained), np.vecdot(weights, own))
        noise = np.linalg.norm(weights * values.var(axis=1), axis=1)
        noise *= np.sqrt(2 * (contenders - 1) / (n * N_SAMPLES))
        is_known = is_resolved & (gain > 3 * noise) & (contenders > 1)
        ratio = np.where(is_known, np.vecdot(chances, regret) ** 2 / gain, np.nan)
        return np.where(is_resolved, entropy.clip(max=np.log(p.shape[1])), np.nan), ratio, values

    def _variance(self, this: Round) -> np.ndarray | float:
        """Of each arm's next reward, raised by as much as its noise would lower its reciprocal."""
        problem = self._agent.problem
        if not (this.posterior and problem.value_map and problem.likelihood.can_draw):
            return np.nan
        drawn = this.posterior.fork(self._rng).draw_parameters(N_SAMPLES)
        contexts, parameters = this.contexts.repeat(N_SAMPLES, axis=0), np.vstack(list(drawn))
        rewards = problem.likelihood.draw(self._rng, parameters, contexts, len(contexts), False)
        rewards = problem.value_map.scale * rewards.reshape(len(drawn), N_SAMPLES, -1)
        squares = (rewards - rewards.mean(axis=1, keepdims=True)) ** 2
        return squares.mean(axis=1) + (squares**2).mean(axis=1) / squares.sum(axis=1)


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


class Score:
    """Regret and pulls, and what the last tenth of the rounds settled on.

    With ``has_one_best``, the same arm is best in all of a replication's rounds.
    """

    def __init__(self, n: int, n_arms: int, schedule: Schedule, has_one_best: bool) -> None:
        self._checkpoints, self._horizon = schedule.checkpoints, schedule.horizon
        self._slate, self._has_one_best = schedule.slate, has_one_best
        self._regret, self._total = np.empty((n, len(self._checkpoints))), np.zeros((n, 1))
        self._pulls, self._late_pulls, self._values = np.zeros((3, n, n_arms))
        self._first_late, self._late_errors = self._horizon * 9 // 10, np.zeros(n)

    def add(self, stretch: Stretch, played: np.ndarray, available: np.ndarray | None) -> None:
        """``played`` is shaped (replication, round, slot), and ``available`` by arm."""
        start, values, length = stretch.start, stretch.values, played.shape[1]
        gaps = self._gaps(values, played, available)
        totals = self._total + gaps.cumsum(axis=1)
        self._total = totals[:, -1:]
        is_here = (start < self._checkpoints) & (self._checkpoints <= start + length)
        self._regret[:, is_here] = totals[:, self._checkpoints[is_here] - start - 1]
        self._values += values.mean(axis=1) * length / self._horizon

        late = slice(max(self._first_late - start, 0), None)
        self._pulls += self._count(played)
        self._late_pulls += self._count(played[:, late])
        self._late_errors += (gaps[:, late] > 0).sum(axis=1)
        last = (
            values[:, -1]
            if available is None
            else np.where(available[:, -1], values[:, -1], -np.inf)
        )
        self._last_gaps = last.max(axis=1, keepdims=True) - last

    def _gaps(
        self, values: np.ndarray, played: np.ndarray, available: np.ndarray | None
    ) -> np.ndarray:
        offered = values if available is None else np.where(available, values, -np.inf)
        if (slate := self._slate) is None:
            return offered.max(axis=2) - np.take_along_axis(values, played, axis=2)[..., 0]

        def worth(sets: np.ndarray, n_rounds: int) -> np.ndarray:
            every = np.broadcast_to(values, (len(values), n_rounds, values.shape[2]))
            return worths(slate, _by_round(every), sets).reshape(len(values), n_rounds)

        flat = _by_round(offered)
        best = worth(best_sets(slate, flat, flat > -np.inf), offered.shape[1])
        gaps = best - worth(_by_round(played), played.shape[1])
        return np.where(np.abs(gaps) > _ROUNDING * np.abs(best), gaps, 0.0)

    def _count(self, played: np.ndarray) -> np.ndarray:
        cells = played + np.arange(0, self._pulls.size, self._pulls.shape[1])[:, None, None]
        cells = cells.ravel("K") if self._slate is None else cells[played != NO_ARM]
        return np.bincount(cells, minlength=self._pulls.size).reshape(self._pulls.shape)

    def results(self, recommended: np.ndarray) -> dict[str, np.ndarray]:
        each, gaps = np.arange(len(recommended)), self._last_gaps
        if self._has_one_best:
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


def _by_round(array: np.ndarray) -> np.ndarray:
    """With replications and rounds along one axis."""
    return array.reshape(-1, array.shape[2])
