"""A model as the truth, with its contexts and the arms that it offers.

All its randomness is tied to the replication, and none to the agent.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, repeat
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.random import default_rng

from bayesbandit.agent.learner import View
from bayesbandit.errors import DataError, ModelError
from bayesbandit.inference.look import Look
from bayesbandit.inference.posterior import undefined_value
from bayesbandit.log.record import Log
from bayesbandit.model.problem import Problem
from bayesbandit.model.sharing import EPISODE, redraw_own
from bayesbandit.numerics import NEGLIGIBLE
from bayesbandit.randomness import derived_seed
from bayesbandit.schema.contexts import INFINITE, numbers_of
from bayesbandit.schema.labels import Arms, listing

_TRUTHS_AT_ONCE = 250
_THINNING = 4  # Of a sampler's draws, so that replications are all but independent.
type ContextTable = Mapping[str, Any] | pd.DataFrame
type ContextSource = Callable[[np.random.Generator, int], ContextTable] | ContextTable
type ArmSource = Callable[[np.random.Generator, int], Any] | Iterable[Any]


@dataclass(frozen=True, eq=False)
class World:
    """One episode of a world.

    Attributes
    ----------
    follow_up : str or None
        The context that says how long a round has been watched. The world sees rounds to the end.
    shared : tuple of str
        The parameters that all episodes have in common.
    fitted : ndarray or None
        For a bandit as the world, its posterior's draws, one for each replication.
    active : ndarray or None
        False at the arms that such a bandit has retired.
    """

    problem: Problem
    contexts: ContextSource | None
    seed: int
    available: ArmSource | None = None
    follow_up: str | None = None
    shared: tuple[str, ...] = ()
    fitted: np.ndarray | None = field(default=None, repr=False)
    active: np.ndarray | None = None
    episode: int = 0

    def fitted_to(self, view: View, replications: int) -> "World":
        """The posterior is found anew from the log, so that the study's seed fixes the draws."""
        posterior = replace(view, seed=derived_seed(self.seed, "fit"), live=None).posterior
        look = Look.at(posterior, derived_seed(self.seed, "truth"))
        blocks = [_thinned(look, block) for block in range(-(-replications // _TRUTHS_AT_ONCE))]
        return replace(self, fitted=np.concatenate(blocks), active=view.allowed())

    def truths(self, replications: range) -> np.ndarray:
        """θ* for each replication, in the first round."""
        return next(self._paths(replications, 1))

    def _truth_block(self, block: int, episode: int) -> np.ndarray:
        seed, prior = self._seed("truth", block, episode), self.problem.prior
        if episode and self.shared:
            first = self._truth_block(block, 0)
            return redraw_own(self.problem, self.shared, first, default_rng(seed))
        if self.fitted is not None and not episode:
            return self.fitted[block * _TRUTHS_AT_ONCE :][:_TRUTHS_AT_ONCE]
        if prior.is_reference:
            return prior.draw_parameters(default_rng(seed), _TRUTHS_AT_ONCE)
        return _thinned(Look.at_prior(self.problem, seed))

    def _paths(self, replications: range, batch: int) -> Iterator[np.ndarray]:
        """θ* in each round. Whole blocks step together, so that no path depends on its chunk."""
        first, skipped = divmod(replications.start, _TRUTHS_AT_ONCE)
        blocks = range(first, replications[-1] // _TRUTHS_AT_ONCE + 1)
        truths = [self._truth_block(block, self.episode).copy() for block in blocks]
        generators = self._generators("steps", blocks)
        while True:
            yield from repeat(np.concatenate(truths)[skipped:][: len(replications)], batch)
            for own, rng in zip(truths, generators, strict=True):
                self.problem.motion.step(rng, own)

    def _seed(self, purpose: str, number: int, episode: int) -> int:
        """The first episode is the study without episodes."""
        return derived_seed(self.seed, purpose, number, *([episode] if episode else []))

    def _generators(self, purpose: str, numbers: range) -> list[np.random.Generator]:
        return [default_rng(self._seed(purpose, number, self.episode)) for number in numbers]

    def context_tables(
        self, replications: range, horizon: int, agent: Problem, follow_up: str | None = None
    ) -> list[np.ndarray]:
        """The same contexts as the world and an agent see them: (replication, round, column).

        The agent's ``follow_up`` times are left for it to fill in.
        """
        problems, fixed = (self.problem, agent), {EPISODE: self.episode}
        fixed |= {name: 1 for name in (follow_up, self.follow_up) if name}
        tables = [np.empty((len(replications), horizon, p.contexts.layout.size)) for p in problems]
        in_use = [pair for pair in zip(problems, tables, strict=True) if pair[0].contexts]
        for i, rng in enumerate(self._generators("contexts", replications) if in_use else ()):
            drawn = draw_contexts(self.contexts, rng, horizon)
            for problem, table in in_use:
                own = {
                    name: fixed[name]
                    if name in fixed
                    else self._as_given(drawn[name], name, problem, horizon)
                    for name in problem.contexts.names
                }
                table[i] = problem.contexts.table(own, horizon)
        if self.follow_up:
            tables[0][..., self.problem.contexts.layout.slices[self.follow_up]] = INFINITE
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
        source = arms.labels if self.available is None else self.available
        generators = self._generators("available", replications)
        masks = [_draw_available(source, arms, rng, horizon) for rng in generators]
        return playable(np.array(masks), self.active)

    def stretches(
        self, replications: range, horizon: int, batch: int, contexts: np.ndarray
    ) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
        """A few rounds at a time, to bound memory, with every arm's values and outcomes in them.

        Values are shaped (replication, round, arm), with just one round if they never change.
        Play reads one round at a time, so outcomes are shaped (round, replication, arm, column).
        """
        problem, paths = self.problem, self._paths(replications, batch)
        truths = None if problem.moves else next(paths)[:, None]
        shape = len(problem.arms), problem.outcomes.layout.size
        generators = self._generators("rewards", replications)
        size = prod(shape) + problem.layout.size // (1 if problem.moves else 10)
        length = int(np.clip(12_000 // size, 8, 1000))
        for start in range(0, horizon, length):
            n = min(length, horizon - start)
            part = contexts[:, start : start + n]
            truth = np.stack([*islice(paths, n)], axis=1) if truths is None else truths
            outcomes = np.empty((n, len(truth), *shape))
            for i, rng in enumerate(generators):
                outcomes[:, i] = problem.likelihood.draw(rng, truth[i], part[i], n).reshape(
                    n, *shape
                )
            if problem.contexts.needed:
                repeated = np.broadcast_to(truth, (len(truth), n, truth.shape[2]))[:, :, None]
                values = np.stack([own[:, 0] for own in map(problem.values, repeated, part)])
            else:
                values = problem.values(truth, part[:, 0])
            if np.isnan(values).any():
                raise undefined_value()
            if not (np.isfinite(values).all() and np.isfinite(outcomes).all()):
                raise ModelError("The world drew an infinite value or reward. Narrow its priors.")
            _check_means(problem, values)
            yield range(start, start + n), values, outcomes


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
    support, mapping = problem.support, problem.value_map
    if mapping is None or np.isinf([support.lower, support.upper]).all():
        return
    scale, shift = mapping
    means = (values - shift) / np.where(scale == 0, np.nan, scale)
    slack = NEGLIGIBLE * (1 + np.abs(means))
    if (is_bad := (means < support.lower - slack) | (means > support.upper + slack)).any():
        arm = problem.arms.labels[np.argwhere(is_bad)[0, -1]]
        raise ModelError(
            f"The world gives arm {arm!r} a mean reward of {means[is_bad][0]:g}, which a "
            f"{support.family} cannot have. Keep its parameters valid in every context."
        )


def _thinned(look: Look, chain: int = 0) -> np.ndarray:
    return look.draws(chain, _THINNING * _TRUTHS_AT_ONCE).parameters[::_THINNING]


def draw_contexts(
    source: ContextSource | None, rng: np.random.Generator, n: int
) -> Mapping[str, Any]:
    """``n`` rows of each context: from a function in time order, and from a table at random."""
    if source is None:
        return {}
    table = source(rng, n) if callable(source) else source
    if not isinstance(table, Mapping):
        raise TypeError(
            "contexts must be a DataFrame, a dict of arrays, or a function (rng, n) that returns "
            f"one, not {type(table).__name__}."
        )
    lengths = {name: np.shape(values)[:1] for name, values in table.items()}
    wanted = (n,) if callable(source) else max(lengths.values(), default=(1,))
    if wrong := [
        name for name, length in lengths.items() if length != wanted or length in [(), (0,)]
    ]:
        raise DataError(
            f"The context {wrong[0]!r} has shape {np.shape(table[wrong[0]])}, "
            f"but needs {max(wanted, default=n)} rows."
        )
    return table if callable(source) else _at(table, rng.integers(wanted[0], size=n))


def by_name(source: ContextSource | None, models: Sequence[pm.Model]) -> ContextSource | None:
    """The source with each frame turned into the contexts that these models have columns for."""
    axes: dict[str, tuple[list[Any] | None, tuple[int, ...]]] = {}
    for model in models:
        for data in getattr(model, "data_vars", ()):
            dim = next(iter(model.named_vars_to_dims.get(data.name, ())), None)
            labels = model.coords.get(dim)
            axes.setdefault(data.name, (labels and list(labels), np.shape(data_value(data))))
    if callable(source):
        return lambda rng, n: _split(source(rng, n), axes)
    return _split(source, axes)


def data_value(data: Any) -> np.ndarray:
    """That of a ``pm.Data``, which may be shared or constant."""
    return data.get_value() if hasattr(data, "get_value") else data.data


def from_history(log: Log) -> ContextSource | None:
    """The contexts of a bandit's own rounds, drawn at random."""
    if not (log.problem.contexts and log["repeats"].any()):
        return None
    table, ends = log.problem.contexts.named(log["contexts"]), log["repeats"].cumsum()
    return lambda rng, n: _at(table, ends.searchsorted(ends[-1] * rng.random(n), "right"))


def _draw_available(source: ArmSource, arms: Arms, rng: np.random.Generator, n: int) -> np.ndarray:
    """A mask shaped (round, arm)."""
    given: Any = source(rng, n) if callable(source) else source
    is_sequence = isinstance(given, Sequence | np.ndarray) and len(given) > 0
    if isinstance(given, pd.DataFrame):
        if (order := arms.order(columns := list(given.columns))) is None:
            raise DataError(
                f"available has the columns {listing(columns)}, but needs one for each arm: "
                f"{listing(arms.labels)}."
            )
        table = given.to_numpy()[:, order.argsort()]
    elif is_sequence and isinstance(given[0], list | set | np.ndarray):
        is_table = isinstance(given, np.ndarray) or all(np.shape(r) == (len(arms),) for r in given)
        table = np.asarray(given if is_table else [])
        is_binary = table.shape[1:] == (len(arms),) and np.isin(table, (0, 1)).all()
        if table.dtype != bool and not is_binary:
            table = np.array([arms.mask(labels) for labels in given])
        elif table.dtype != bool and set(arms.labels) == {0, 1}:
            raise DataError("available may be a mask or the arms 0 and 1. Give True and False.")
    else:
        return np.broadcast_to(arms.mask(given), (n, len(arms)))
    if table.shape != (n, len(arms)) or not np.isin(table, (False, True)).all():
        raise DataError(
            f"available must have True or False for each of {n:,} rounds and {len(arms):,} arms, "
            f"not {table.dtype} shaped {table.shape}."
        )
    return table.astype(bool)


def _at(table: Mapping[str, Any], rows: np.ndarray) -> dict[str, Any]:
    return {
        name: values.iloc[rows]
        if hasattr(values, "iloc")
        else (values if hasattr(values, "dims") else np.asarray(values))[rows]
        for name, values in table.items()
    }


def _split(table: Any, axes: Mapping[str, Any]) -> Any:
    """A vector's columns are named as in a history: by its labels, perhaps after its own name."""
    if not isinstance(table, pd.DataFrame):
        return table
    found: dict[str, Any] = {}
    for name, (labels, shape) in axes.items():
        if not shape and name in table:
            found[name] = table[name].to_numpy()
        elif len(shape) == 1:
            namings = [[f"{name}_{label}" for label in labels or range(shape[0])], labels]
            for columns in (c for c in namings if c and set(c) <= set(table.columns)):
                part = table[columns]
                found[name] = part.set_axis(labels, axis=1) if labels else part.to_numpy()
    if not found:
        raise DataError(
            f"No agent or world has a pm.Data for the columns {listing(list(table.columns))}. "
            "Check contexts=."
        )
    return found
