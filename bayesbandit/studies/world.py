"""A model as the truth. All its randomness is tied to the replication, and none to the agent."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bayesbandit.agent.view import View
from bayesbandit.errors import DataError, ModelError
from bayesbandit.inference.look import Look
from bayesbandit.inference.posterior import undefined_value
from bayesbandit.model.problem import Problem
from bayesbandit.model.sharing import redraw_own
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.contexts import numbers_of
from bayesbandit.studies.sources import ArmSource, ContextSource, draw_available, draw_contexts

_TRUTHS_AT_ONCE = 250
_ROUNDING = 1e-9
_THINNING = 4  # Of a sampler's draws, so that replications are all but independent.


@dataclass(frozen=True)
class Stretch:
    """Some consecutive rounds. Arrays are shaped (replication, round, arm, ...).

    ``values`` has just one round if they never change. ``outcomes`` are in flat rows, and
    ``rewards`` are the same as a user knows them: one array, or a dict of them.
    """

    start: int
    values: np.ndarray
    outcomes: np.ndarray
    rewards: Any


@dataclass(frozen=True)
class World:
    """One episode of a world.

    Attributes
    ----------
    fitted : ndarray or None
        For a bandit as the world, its posterior's draws, one for each replication.
    active : ndarray or None
        False at the arms that such a bandit has retired.
    follow_up : str or None
        The context that says how long a round has been watched. The world sees rounds to the end.
    shared : tuple of str
        The parameters that all episodes have in common.
    """

    problem: Problem
    contexts: ContextSource | None
    seed: int
    available: ArmSource | None = None
    fitted: np.ndarray | None = field(default=None, repr=False)
    active: np.ndarray | None = None
    follow_up: str | None = None
    shared: tuple[str, ...] = ()
    episode: int = 0

    def fitted_to(self, view: View, replications: int) -> "World":
        """The posterior is found anew from the log, so that the study's seed fixes the draws."""
        posterior = replace(view, seed=derived_seed(self.seed, "fit"), live=None).posterior
        look = Look.at(posterior, derived_seed(self.seed, "truth"))
        blocks = [_thinned(look, block) for block in range(-(-replications // _TRUTHS_AT_ONCE))]
        return replace(self, fitted=np.concatenate(blocks), active=view.allowed())

    def truths(self, replications: range) -> np.ndarray:
        """θ* for each replication."""
        blocks = range(
            replications.start // _TRUTHS_AT_ONCE, replications[-1] // _TRUTHS_AT_ONCE + 1
        )
        truths = np.concatenate([self._truth_block(block) for block in blocks])
        return truths[replications.start % _TRUTHS_AT_ONCE :][: len(replications)]

    def _truth_block(self, block: int) -> np.ndarray:
        if self.episode and self.shared:
            first = replace(self, episode=0).truths(_replications_in(block))
            return redraw_own(self.problem, self.shared, first, self._generator("truth", block))
        if self.fitted is not None and not self.episode:
            return self.fitted[block * _TRUTHS_AT_ONCE :][:_TRUTHS_AT_ONCE]
        prior = self.problem.prior
        if prior.is_reference:
            return prior.draw_parameters(self._generator("truth", block), _TRUTHS_AT_ONCE)
        return _thinned(Look.at_prior(self.problem, self._seed("truth", block)))

    def _seed(self, *purpose: str | int) -> int:
        """The first episode is the study without episodes."""
        return derived_seed(self.seed, *purpose, *[self.episode] * bool(self.episode))

    def _generator(self, *purpose: str | int) -> np.random.Generator:
        return np.random.default_rng(self._seed(*purpose))

    def context_tables(
        self, replications: range, horizon: int, *problems: Problem, fixed: Mapping[str, float] = {}
    ) -> list[np.ndarray]:
        """The same contexts as each model sees them, shaped (replication, round, column).

        Those in ``fixed`` are not drawn.
        """
        tables = [np.empty((len(replications), horizon, p.contexts.layout.size)) for p in problems]
        in_use = [pair for pair in zip(problems, tables, strict=True) if pair[0].contexts]
        for position, replication in enumerate(replications if in_use else ()):
            drawn = draw_contexts(self.contexts, self._generator("contexts", replication), horizon)
            for problem, table in in_use:
                own = {
                    name: fixed[name]
                    if name in fixed
                    else self._as_given(drawn[name], name, problem, horizon)
                    for name in problem.contexts.names
                }
                table[position] = problem.contexts.table(own, horizon)
        return tables

    def _as_given(self, values: Any, name: str, problem: Problem, horizon: int) -> Any:
        """A plain array follows the world's labels, which an agent may order differently."""
        if problem is self.problem or name not in self.problem.contexts:
            return values
        own, theirs = self.problem.contexts[name], problem.contexts[name]
        if not own.indexes and own.coords == theirs.coords:
            return values
        flat = numbers_of(own, values, horizon).reshape(horizon, -1)[:, theirs.sources_in(own)]
        return theirs.given(theirs.relabelled(flat, own)).reshape(horizon, *theirs.shape)

    def masks(self, replications: range, horizon: int) -> np.ndarray | None:
        """The arms on offer, shaped (replication, round, arm). None if all always are."""
        if self.available is None and self.active is None:
            return None
        arms = self.problem.arms
        masks = np.ones((len(replications), horizon, len(arms)), dtype=bool)
        for own, replication in zip(masks, replications, strict=True):
            if self.available is not None:
                rng = self._generator("available", replication)
                own[:] = draw_available(self.available, arms, rng, horizon)
        return playable(masks, self.active)

    def stretches(
        self, replications: range, horizon: int, contexts: np.ndarray
    ) -> Iterator[Stretch]:
        """Every arm's value and outcomes in every round, a stretch at a time to bound memory."""
        problem, truths = self.problem, self.truths(replications)
        likelihood, n_arms, layout = problem.likelihood, len(problem.arms), problem.outcomes.layout
        generators = [self._generator("rewards", replication) for replication in replications]
        length = int(np.clip(12_000 // (n_arms * layout.size + problem.layout.size // 10), 8, 1000))
        for start in range(0, horizon, length):
            n = min(length, horizon - start)
            part = contexts[:, start : start + n]
            # Play reads one round of every replication, so those lie together in memory.
            flat = np.empty((n, len(truths), n_arms * layout.size)).swapaxes(0, 1)
            for own, rng, truth, context in zip(flat, generators, truths, part, strict=True):
                own[:] = likelihood.draw(rng, truth[None], context, n).reshape(n, -1)
            outcomes = flat.reshape(len(truths), n, n_arms, layout.size)
            if problem.contexts.needed:
                repeated = (np.broadcast_to(truth, (n, 1, len(truth))) for truth in truths)
                values = np.stack(
                    [problem.values(*pair)[:, 0] for pair in zip(repeated, part, strict=True)]
                )
            else:
                values = problem.values(truths[:, None], part[:, 0])
            if np.isnan(values).any():
                raise undefined_value()
            if not (np.isfinite(values).all() and np.isfinite(outcomes).all()):
                raise ModelError("The world drew an infinite value or reward. Narrow its priors.")
            _check_means(problem, values)
            named = layout.named(outcomes)
            rewards = named if len(named) > 1 else next(iter(named.values()))
            yield Stretch(start, values, outcomes, rewards)


def playable(masks: np.ndarray, active: np.ndarray | None) -> np.ndarray:
    """Without the retired arms."""
    masks = masks if active is None else masks & active
    if (is_empty := ~masks.any(axis=2)).any():
        raise DataError(
            f"No arm can be played in round {is_empty.any(axis=0).argmax() + 1}. Let available= "
            "leave one in every round that is not retired."
        )
    return masks


def _check_means(problem: Problem, values: np.ndarray) -> None:
    """A quantile function draws without complaint from, say, a Bernoulli with p = 1.2."""
    if (mapping := problem.value_map) is None:
        return
    support, (scale, shift) = problem.support, mapping
    means = (values - shift) / np.where(scale == 0, np.nan, scale)
    slack = _ROUNDING * (1 + np.abs(means))
    if (is_bad := (means < support.lower - slack) | (means > support.upper + slack)).any():
        arm = problem.arms.labels[np.argwhere(is_bad)[0, -1]]
        raise ModelError(
            f"The world gives arm {arm!r} a mean reward of {means[is_bad][0]:g}, which a "
            f"{support.family} cannot have. Keep its parameters valid in every context."
        )


def _replications_in(block: int) -> range:
    return range(block * _TRUTHS_AT_ONCE, (block + 1) * _TRUTHS_AT_ONCE)


def _thinned(look: Look, chain: int = 0) -> np.ndarray:
    return look.draws(chain, _THINNING * _TRUTHS_AT_ONCE).parameters[::_THINNING]
