"""Precise answers about a posterior. Asking is repeatable, and changes nothing."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.errors import InferenceError
from bayesbandit.inference.engine import (
    CHAIN_DRAWS,
    N_CHAINS,
    TOLERANCE,
    Chains,
    Draws,
    prior_chains,
)
from bayesbandit.inference.engines import choose_engine
from bayesbandit.inference.marginals import Marginals
from bayesbandit.inference.posterior import Posterior, best_shares
from bayesbandit.inference.reuse import DEAR_TOLERANCE, MOST_KEPT, kept
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import pieces

FEW = 2048
# Beyond this error, a P(best) is refused.
_WORST_ERROR = 2 * DEAR_TOLERANCE
# A look takes at most this many draws over the square of its tolerance.
_MOST_WORTH = 3
_LEAST_KEPT = 400  # Draws of the values, however many the arms: a mean to 1/20 of a deviation.
# Chains that differ by this many of their own standard errors have not mixed.
_DISAGREEMENT = 3


class Population(NamedTuple):
    """Contexts over which each arm's value is averaged, draw by draw, and then ``offset``."""

    contexts: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | float = 0.0

    @classmethod
    def of(cls, context: "Audience") -> "Population":
        return context if isinstance(context, Population) else cls(context, np.ones(1))

    def values(self, problem: Problem, parameters: np.ndarray) -> np.ndarray:
        """From draws shaped (draw, parameter), to (draw, arm)."""
        if len(self.contexts) == 1:
            return problem.values(parameters[None], self.contexts)[0]
        parts = pieces(len(parameters), len(self.contexts) * len(problem.arms))
        sums = [
            np.tensordot(self.weights, problem.values_across(parameters[some], self.contexts), 1)
            for some in parts
        ]
        return np.concatenate(sums) + self.offset

    def tobytes(self) -> bytes:
        return self.contexts.tobytes() + self.weights.tobytes()


type Audience = np.ndarray | Population
"""Whom a look is about: one flat context, as a table of one row, or a population."""


class Look:
    """Independent chains of draws from one posterior, made as they are needed."""

    def __init__(
        self,
        problem: Problem,
        chains: Callable[[], Chains],
        marginals: Callable[[np.ndarray], Marginals | None],
        is_independent: bool,
    ) -> None:
        self.problem, self._marginals, self.is_independent = problem, marginals, is_independent
        self._make_chains = chains
        self._last_found: tuple[Any, ...] = (None,)

    @classmethod
    def at(cls, posterior: Posterior, seed: int) -> "Look":
        """At the present state, which must not be donated afterwards."""
        engine, state = posterior.engine, posterior.state
        chains, marginals = partial(engine.chains, state, seed), partial(engine.marginals, state)
        return cls(engine.problem, chains, marginals, engine.draws_are_independent)

    @classmethod
    def at_prior(cls, problem: Problem, seed: int = 0) -> "Look":
        engine = choose_engine(problem, is_still=True)
        if problem.prior.is_reference and not engine.draws_are_independent:
            # A world's likelihood need have no density, which a sampler would ask for.
            return cls(problem, partial(prior_chains, problem, seed), lambda contexts: None, True)
        return cls.at(Posterior.prior(engine, 1, np.random.default_rng(seed)), seed)

    def marginals(self, context: Audience) -> Marginals | None:
        return None if isinstance(context, Population) else self._marginals(context)

    @cached_property
    def _chains(self) -> Chains:
        return kept(self._make_chains())

    @cached_property
    def pool(self) -> np.ndarray:
        """A few thousand draws of the parameters, from all chains."""
        n = CHAIN_DRAWS * (2 if self._chains.tolerance <= TOLERANCE else 1)
        return np.concatenate([self.draws(chain, n).parameters for chain in range(N_CHAINS)])

    @cached_property
    def few(self) -> np.ndarray:
        """Part of the pool, for work that is repeated in every context of a table."""
        return self.pool[np.linspace(0, len(self.pool) - 1, FEW).astype(int)]

    def draws(self, chain: int, n: int) -> Draws:
        """The first ``n`` draws of a chain, with each particle's side by side.

        In that order, ArviZ sees whatever correlation the moves left.
        """
        first = next(self._chains.batches(chain))
        n *= first.stride
        batches = list(islice(self._chains.batches(chain), -(-n // len(first.parameters))))

        def joined(arrays: list[np.ndarray]) -> np.ndarray:
            shape = (len(arrays) * len(arrays[0]), *arrays[0].shape[1:])
            return np.stack(arrays, axis=int(first.block == 1)).reshape(shape)[: n : first.stride]

        stats = {name: joined([batch.stats[name] for batch in batches]) for name in first.stats}
        return Draws(joined([batch.parameters for batch in batches]), stats)

    def prob_best(
        self,
        context: Audience,
        available: np.ndarray | None = None,
        tolerance: float | None = None,
        least_draws: int = 0,
    ) -> tuple[np.ndarray, float]:
        """Each arm's probability of being best, and the largest standard error among them."""
        marginals = self.marginals(context)
        mask = np.ones(len(self.problem.arms), dtype=bool) if available is None else available
        if marginals is not None and (exact := marginals.prob_best(mask)) is not None:
            return exact, 0.0
        key = context.tobytes(), mask.tobytes(), tolerance, least_draws
        if (found := self._last_found)[0] != key:
            [(_, *answer)] = deque(self._refine(context, available, tolerance, least_draws), 1)
            self._last_found = found = key, *answer
        return found[1].copy(), found[2]

    def values(self, context: Audience) -> np.ndarray:
        """Joint draws of the arms' values, shaped (draw, arm): as many as ``prob_best`` needs."""
        parts: list[np.ndarray] = []
        for step in self._refine(context, None, None, 0):
            values, *answer = step
            parts.append(values.reshape(-1, values.shape[-1]))
            if len(parts) * len(parts[0]) >= _LEAST_KEPT and len(parts) * values.size > MOST_KEPT:
                break
        else:
            everything = np.ones(len(self.problem.arms), dtype=bool).tobytes()
            self._last_found = (context.tobytes(), everything, None, 0), *answer
        return np.concatenate(parts)

    def _refine(
        self,
        context: Audience,
        available: np.ndarray | None,
        tolerance: float | None,
        least_draws: int,
    ) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """Add a batch from each chain at a time. Yields its values, then P(best) and its error."""
        tolerance = tolerance or self._chains.tolerance
        most = _MOST_WORTH / min(tolerance, TOLERANCE) ** 2
        totals, blocks = np.zeros(1), []
        chains = zip(*map(self._chains.batches, range(N_CHAINS)), strict=True)
        for n_batches, batches in enumerate(chains, start=1):
            parameters = np.concatenate([batch.parameters for batch in batches])
            values = Population.of(context).values(self.problem, parameters)
            values = values.reshape(N_CHAINS, -1, values.shape[1])
            is_best = best_shares(values, available)
            n_draws = n_batches * len(parameters) / batches[0].stride
            # Each particle is a Markov chain of its own, and each block of a long chain nearly
            # so. The spread of their averages gives the error.
            if (block := batches[0].block) == 1:
                shares = (totals := totals + is_best) / n_batches
            else:
                blocks.append(is_best.reshape(N_CHAINS, -1, block, values.shape[2]).mean(axis=2))
                shares = np.concatenate(blocks, axis=1)
            inflation = 1 + max(batch.redundancy for batch in batches)
            within = np.sqrt(shares.var(axis=(0, 1)) * inflation / (N_CHAINS * shares.shape[1]))
            between = np.sqrt(shares.mean(axis=1).var(axis=0, ddof=1) / N_CHAINS)
            error = float(np.where(between > _DISAGREEMENT * within, between, within).max())
            yield values, shares.mean(axis=(0, 1)), error
            # Fewer draws than one chain's would misjudge their own error, and a value's tails.
            if n_draws >= max(least_draws, CHAIN_DRAWS) and (error <= tolerance or n_draws >= most):
                break
        if error > _WORST_ERROR:
            raise InferenceError(
                f"Independent chains disagree on P(best), by about {error:.2f}. The posterior has "
                "modes that the sampler cannot weigh: reparametrise, or tighten the priors."
            )
