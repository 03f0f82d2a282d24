"""Independent conjugate posteriors side by side: for several outcomes, hurdles and segments."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesbandit.inference.conjugate.base import ConjugatePosterior, ExactPosterior, in_pieces
from bayesbandit.inference.conjugate.beta import BetaPosterior
from bayesbandit.inference.conjugate.dirichlet import DirichletPosterior
from bayesbandit.inference.conjugate.gamma import GammaPosterior
from bayesbandit.inference.conjugate.gaussian import GaussianPosterior
from bayesbandit.inference.conjugate.normal_inverse_gamma import NormalInverseGammaPosterior
from bayesbandit.inference.conjugate.recognition.matching import ProductMatch
from bayesbandit.inference.marginals import Marginals
from bayesbandit.model.problem import Problem
from bayesbandit.schema.layout import Layout
from bayesbandit.schema.rows import Rows

FAMILIES: list[type[ConjugatePosterior]] = [
    BetaPosterior,
    GammaPosterior,
    DirichletPosterior,
    NormalInverseGammaPosterior,
    GaussianPosterior,
]

# Finding the arms' cells costs about as much as drawing this many.
_FEW_DRAWS = 1500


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
        self.is_additive = all(part.is_additive for part in self._parts)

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

    def sample_values(self, contexts: np.ndarray, n: int) -> np.ndarray:
        """With many segments, only the cells of the present one are drawn."""
        n_cells = len(self._parts[0].prior)
        # Each Gaussian block has a prior of its own outside its state, so all of them are drawn.
        is_gaussian = isinstance(self._parts[0], GaussianPosterior)
        spared = (n_cells - len(self.problem.arms)) * self.replications * n
        if spared < _FEW_DRAWS or is_gaussian or not self._has_a_cell_per_arm:
            return super().sample_values(contexts, n)
        hyper, _, cells = self._of_arms(contexts)
        parameters = np.zeros((self.replications, n, self.problem.layout.size))
        places = np.hstack([cells + start for start in range(0, parameters.shape[2], n_cells)])
        drawn = self._parts[0].draw_from(hyper, self._stream.boxed, n)
        np.put_along_axis(parameters, places[:, None], drawn, axis=2)
        return self.problem.values(parameters, contexts)

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        return self.sample_values(contexts, 1)[:, 0]

    @cached_property
    def _has_a_cell_per_arm(self) -> bool:
        """Whether an arm's value, in a context, rests on one cell of numbers alone."""
        factor = self._factors[0]
        is_plain = factor.feeds[0].observation.is_outcome and factor.match.family != "Dirichlet"
        return is_plain and self.problem.value_map is not None

    def _of_arms(self, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each arm's hyperparameters, known numbers and cell."""
        known, cells = self._factors[0].feeds[0].for_arms(contexts)
        replications = np.arange(self.replications)[:, None]
        return self._parts[0].hyperparameters()[replications, cells], known, cells

    def _means(self, contexts: np.ndarray) -> Marginals | None:
        if not self._has_a_cell_per_arm:
            return None
        hyper, known, cells = self._of_arms(contexts)
        means, are_apart = self._parts[0].mean_rewards(hyper, known), np.diff(np.sort(cells)).all()
        return means and replace(means, are_independent=bool(are_apart))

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
