"""Precise answers about a posterior, for reports. Asking is repeatable, and changes nothing."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count

import numpy as np

from bayesbandit.errors import InferenceError, ModelError
from bayesbandit.inference.chains import Chain, Draws, ExactChain
from bayesbandit.inference.conjugate.base import ConjugatePosterior
from bayesbandit.inference.marginals import Marginals
from bayesbandit.inference.mcmc.fitting import FreshChain
from bayesbandit.inference.paths import Path
from bayesbandit.inference.posterior import Posterior
from bayesbandit.problem.density.blocks import Density
from bayesbandit.problem.prior import Prior
from bayesbandit.problem.reading.model_graph import BanditModel
from bayesbandit.problem.rows import no_rows
from bayesbandit.randomness import derived_seed

N_CHAINS = 4
TOLERANCE = 0.004
"""The standard error aimed at in each probability."""
_WORST_ERROR = 0.02
_MOST_DRAWS = 200_000


def best_shares(values: np.ndarray, available: np.ndarray | None = None) -> np.ndarray:
    """One for the best arm along the last axis, split evenly among ties."""
    if available is not None:
        values = np.where(available, values, -np.inf)
    is_best = values == values.max(axis=-1, keepdims=True)
    if available is not None:
        is_best &= available
    n_best = is_best.sum(axis=-1, keepdims=True)
    if not n_best.all():
        raise undefined_value()
    return is_best / n_best


def undefined_value() -> ModelError:
    return ModelError(
        "An arm's value is NaN for some parameters that the model allows. Check "
        "'expected_reward' and the parameters of 'reward', and narrow the priors if need be."
    )


class Estimate:
    """Independent chains of draws from one posterior, made as they are needed.

    They come from ``exact`` where there is one, and otherwise from fresh fits to the merged rows.
    """

    def __init__(
        self, model: BanditModel, exact: Posterior | None, rows: Callable[[], np.ndarray], seed: int
    ) -> None:
        assert exact is None or isinstance(exact, ConjugatePosterior)
        self.model, self.exact, self._get_rows, self.seed = model, exact, rows, seed
        self._chains: dict[int, Chain] = {}

    @classmethod
    def of_prior(cls, model: BanditModel, seed: int = 0) -> "Estimate":
        path = Path.choose(model)
        exact = path.start(1, np.random.default_rng(seed)) if path.name == "conjugate" else None
        return cls(model, exact, lambda: no_rows(model.contexts.layout.size), seed)

    @cached_property
    def rows(self) -> np.ndarray:
        return self._get_rows()

    @cached_property
    def pool(self) -> np.ndarray:
        """A few thousand draws of the parameters, from all chains."""
        return np.concatenate([self.draws(chain, 2000).parameters for chain in range(N_CHAINS)])

    def chain(self, index: int) -> Chain:
        if index not in self._chains:
            model, seed = self.model, derived_seed(self.seed, index)
            size, prior = model.layout.size + len(model.arms), model.derive(Prior)
            if (exact := self.exact) is not None:
                self._chains[index] = ExactChain(lambda rng, n: exact.peek(rng, n)[0], size, seed)
            elif prior.is_reference and not len(self.rows):
                self._chains[index] = ExactChain(prior.draw_parameters, size, seed)
            else:
                self._chains[index] = FreshChain(model.derive(Density), self.rows, seed)
        return self._chains[index]

    def marginals(self, context: np.ndarray) -> Marginals | None:
        return None if self.exact is None else self.exact.marginals(context)

    def draws(self, chain: int, n: int) -> Draws:
        """The first ``n`` draws of a chain, with each particle's side by side.

        In that order, ArviZ sees whatever correlation the moves left.
        """
        first = self.chain(chain)[0]
        batches = [self.chain(chain)[i] for i in range(-(-n // len(first.parameters)))]

        def joined(arrays: list[np.ndarray]) -> np.ndarray:
            return np.stack(arrays, axis=1).reshape(
                len(arrays) * len(arrays[0]), *arrays[0].shape[1:]
            )[:n]

        stats = {name: joined([batch.stats[name] for batch in batches]) for name in first.stats}
        return Draws(joined([batch.parameters for batch in batches]), stats)

    def prob_best(
        self,
        context: np.ndarray,
        available: np.ndarray | None = None,
        tolerance: float = TOLERANCE,
        least_draws: int = 0,
    ) -> tuple[np.ndarray, float]:
        """Each arm's probability of being best, and the largest standard error among them."""
        marginals = self.marginals(context)
        mask = np.ones(len(self.model.arms), dtype=bool) if available is None else available
        if marginals is not None and (exact := marginals.prob_best(mask)) is not None:
            return exact, 0.0
        [(_, estimate, error)] = deque(self._refine(context, available, tolerance, least_draws), 1)
        return estimate, error

    def values(self, context: np.ndarray) -> np.ndarray:
        """Joint draws of the arms' values, shaped (draw, arm): as many as ``prob_best`` needs."""
        kept: list[np.ndarray] = []
        for values, _, _ in self._refine(context, None, TOLERANCE, 0):
            kept.append(values.reshape(-1, values.shape[-1]))
            if len(kept) * len(kept[0]) >= 4000 and len(kept) * values.size > 20_000_000:
                break
        return np.concatenate(kept)

    def log_evidence(self) -> tuple[float, float]:
        """The log marginal likelihood of the data, and its standard error."""
        if not len(self.rows):
            return 0.0, 0.0
        if self.exact is not None:
            return self.exact.log_evidence(self.rows), 0.0
        chains = [self.chain(index) for index in range(N_CHAINS)]
        logs = np.array([chain.log_evidence for chain in chains if isinstance(chain, FreshChain)])
        return float(np.logaddexp.reduce(logs) - np.log(N_CHAINS)), float(
            logs.std(ddof=1) / N_CHAINS**0.5
        )

    def _refine(
        self, context: np.ndarray, available: np.ndarray | None, tolerance: float, least_draws: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """Add a batch from each chain at a time. Yields its values, then P(best) and its error."""
        totals = np.zeros(1)
        for n_batches in count(1):
            batches = [self.chain(index)[n_batches - 1] for index in range(N_CHAINS)]
            values = self.model.values(np.stack([batch.parameters for batch in batches]), context)
            totals = totals + best_shares(values, available)
            # Each particle is a Markov chain of its own, so their spread gives the error.
            shares = totals / n_batches
            n_particles = shares.shape[0] * shares.shape[1]
            inflation = 1 + max(batch.redundancy for batch in batches)
            within = np.sqrt(shares.var(axis=(0, 1)) * inflation / n_particles)
            between = np.sqrt(shares.mean(axis=1).var(axis=0, ddof=1) / N_CHAINS)
            error = float(np.where(between > 3 * within, between, within).max())
            yield values, shares.mean(axis=(0, 1)), error
            n_draws = n_batches * n_particles
            if n_draws >= max(least_draws, 4000) and (error <= tolerance or n_draws >= _MOST_DRAWS):
                break
        if error > _WORST_ERROR:
            raise InferenceError(
                f"Independent fits disagree on P(best), by about {error:.2f}. The posterior has "
                "modes that the sampler cannot weigh: reparametrise, or tighten the priors."
            )
