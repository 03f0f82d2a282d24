"""A model as the truth. All its randomness is tied to the replication, and none to the agent."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayesbandit.errors import DataError, ModelError
from bayesbandit.inference.look import Look
from bayesbandit.inference.posterior import undefined_value
from bayesbandit.problem.problem import Problem
from bayesbandit.randomness import derived_seed, generator

type ContextSource = Callable[[np.random.Generator, int], Mapping[str, Any]] | Mapping[str, Any]

_TRUTHS_AT_ONCE = 250


@dataclass(frozen=True)
class Stretch:
    """Some consecutive rounds. Both arrays are shaped (replication, round, arm)."""

    start: int
    values: np.ndarray
    rewards: np.ndarray


@dataclass(frozen=True)
class World:
    problem: Problem
    contexts: ContextSource | None
    seed: int

    def truths(self, replications: range) -> np.ndarray:
        """θ* for each replication."""
        blocks = range(
            replications.start // _TRUTHS_AT_ONCE, replications[-1] // _TRUTHS_AT_ONCE + 1
        )
        truths = np.concatenate([self._truth_block(block) for block in blocks])
        return truths[replications.start % _TRUTHS_AT_ONCE :][: len(replications)]

    def _truth_block(self, block: int) -> np.ndarray:
        prior = self.problem.prior
        if prior.is_reference:
            return prior.draw_parameters(generator(self.seed, "truth", block), _TRUTHS_AT_ONCE)
        look = Look.at_prior(self.problem, derived_seed(self.seed, "truth", block))
        return look.draws(0, 4 * _TRUTHS_AT_ONCE).parameters[::4]

    def context_tables(
        self, replications: range, horizon: int, *problems: Problem
    ) -> list[np.ndarray]:
        """The same contexts as each model sees them, shaped (replication, round, column)."""
        tables = [np.empty((len(replications), horizon, p.contexts.layout.size)) for p in problems]
        in_use = [pair for pair in zip(problems, tables, strict=True) if pair[0].contexts]
        for position, replication in enumerate(replications if in_use else ()):
            rng = generator(self.seed, "contexts", replication)
            drawn = draw_contexts(self.contexts, rng, horizon)
            for problem, table in in_use:
                own = {n: self._labelled(n, drawn[n], problem) for n in problem.contexts.names}
                table[position] = problem.contexts.table(own, horizon)
        return tables

    def _labelled(self, name: str, values: Any, problem: Problem) -> Any:
        """A plain array follows the world's coordinates, which an agent may order differently."""
        if (indexed := self.problem.contexts.indexed.get(name)) and indexed.by_dim:
            own = problem.contexts.indexed[name]
            values = values if own == indexed else own.translate(name, np.asarray(values), indexed)
        coords, theirs = self.problem.contexts.coords.get(name), problem.contexts.coords[name]
        if hasattr(values, "dims") or hasattr(values, "axes") or not coords or coords == theirs:
            return values
        labels = {dim: list(given) for dim, given in coords.items() if given is not None}
        return xr.DataArray(values, labels, ["round", *coords])

    def stretches(
        self, replications: range, horizon: int, contexts: np.ndarray
    ) -> Iterator[Stretch]:
        """Every arm's value and reward in every round, a stretch at a time to bound memory."""
        problem, truths = self.problem, self.truths(replications)
        likelihood, n_arms = problem.likelihood, len(problem.arms)
        generators = [generator(self.seed, "rewards", replication) for replication in replications]
        length = int(np.clip(12_000 // (n_arms + problem.layout.size // 10), 8, 1000))
        for start in range(0, horizon, length):
            n = min(length, horizon - start)
            part = contexts[:, start : start + n]
            # Play reads one round of every replication, so those lie together in memory.
            rewards = np.empty((n, len(truths), n_arms)).swapaxes(0, 1)
            for own, rng, truth, context in zip(rewards, generators, truths, part, strict=True):
                own[:] = likelihood.draw(rng, truth[None], context, n).reshape(own.shape)
            if problem.contexts:
                repeated = (np.broadcast_to(truth, (n, 1, len(truth))) for truth in truths)
                values = np.stack(
                    [problem.values(*pair)[:, 0] for pair in zip(repeated, part, strict=True)]
                )
            else:
                values = problem.values(truths[:, None], part[:, 0])
            if np.isnan(values).any():
                raise undefined_value()
            if not (np.isfinite(values).all() and np.isfinite(rewards).all()):
                raise ModelError("The world drew an infinite value or reward. Narrow its priors.")
            yield Stretch(start, np.broadcast_to(values, rewards.shape), rewards)


def draw_contexts(
    source: ContextSource | None, rng: np.random.Generator, n: int
) -> Mapping[str, Any]:
    """``n`` rows of each context: from a function in time order, and from a table at random."""
    if source is None:
        return {}
    table = source(rng, n) if callable(source) else source
    if not isinstance(table, Mapping):
        raise TypeError(
            "contexts must be a dict of arrays, or a function (rng, n) that returns one, "
            f"not {type(table).__name__}."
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
    if callable(source):
        return table
    rows = rng.integers(wanted[0], size=n)
    return {
        name: values.iloc[rows]
        if hasattr(values, "iloc")
        else (values if hasattr(values, "dims") else np.asarray(values))[rows]
        for name, values in table.items()
    }
