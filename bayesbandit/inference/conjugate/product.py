"""Independent conjugate posteriors side by side: for several outcomes, hurdles and segments."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from bayesbandit.inference.conjugate.base import ConjugatePosterior, ExactPosterior, in_pieces
from bayesbandit.inference.conjugate.beta import BetaPosterior
from bayesbandit.inference.conjugate.dirichlet import DirichletPosterior
from bayesbandit.inference.conjugate.gamma import GammaPosterior
from bayesbandit.inference.conjugate.gaussian import GaussianPosterior
from bayesbandit.inference.conjugate.normal_inverse_gamma import NormalInverseGammaPosterior
from bayesbandit.inference.marginals import Marginals
from bayesbandit.problem.conjugacy.product import ProductMatch
from bayesbandit.problem.layout import Layout
from bayesbandit.problem.problem import Problem
from bayesbandit.problem.rows import Rows

FAMILIES: list[type[ConjugatePosterior]] = [
    BetaPosterior,
    GammaPosterior,
    DirichletPosterior,
    NormalInverseGammaPosterior,
    GaussianPosterior,
]


class ProductPosterior(ExactPosterior):
    """Each factor has an engine of its family, and the state is all of theirs in a row."""

    family = "Product"

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        super().__init__(problem, replications, rng)
        assert isinstance(problem.conjugacy, ProductMatch)
        self._factors, engines = problem.conjugacy.factors, {e.family: e for e in FAMILIES}
        self._parts = [
            engines[factor.match.family](problem, replications, rng, factor.match)
            for factor in self._factors
        ]
        self._layout = Layout({str(i): part.prior.shape for i, part in enumerate(self._parts)})

    @property
    def state(self) -> np.ndarray:
        return np.concatenate([part.state.reshape(len(part.state), -1) for part in self._parts], 1)

    @state.setter
    def state(self, state: np.ndarray) -> None:
        for part, own in zip(self._parts, self._layout.split(state), strict=True):
            part.state = np.ascontiguousarray(own)

    def update(self, rows: Rows) -> None:
        for factor, part in zip(self._factors, self._parts, strict=True):
            for feed in factor.feeds:
                for piece in [rows] if rows.shape[1] == 1 else in_pieces(rows, feed.size):
                    part.absorb(*feed.entries(piece))

    def fade(self, factor: float) -> None:
        for part in self._parts:
            part.fade(factor)

    def draw(self, boxed_rng: Any, n: int) -> np.ndarray:
        if len(self._parts) == 1:
            return self._parts[0].draw(boxed_rng, n)
        draws = np.empty((self.replications, n, self.problem.layout.size))
        for factor, part in zip(self._factors, self._parts, strict=True):
            draws[..., factor.positions] = part.draw(boxed_rng, n)
        return draws

    def _means(self, contexts: np.ndarray) -> Marginals | None:
        feed = self._factors[0].feeds[0]
        if not feed.observation.is_outcome:
            return None
        known, cells = feed.for_arms(contexts)
        means, in_order = self._parts[0].mean_rewards(known, cells), np.sort(cells)
        are_apart = bool(np.all(in_order[:, 1:] != in_order[:, :-1]))
        return means and replace(means, are_independent=are_apart)

    def log_posterior_over_prior(self, tilt: float) -> tuple[np.ndarray, float]:
        point, total = np.empty(self.problem.layout.size), 0.0
        for factor, part in zip(self._factors, self._parts, strict=True):
            point[factor.positions], log_ratio = part.log_posterior_over_prior(tilt)
            total += log_ratio
        return point, total

    def is_close(self, state: np.ndarray) -> bool:
        pairs = zip(self._parts, self._layout.split(state), strict=True)
        return all(part.is_close(own) for part, own in pairs)

    def fork(self, rng: np.random.Generator) -> Self:
        twin: Self = copy.copy(self)
        twin._parts = [copy.copy(part) for part in self._parts]
        return ExactPosterior.fork(twin, rng)
