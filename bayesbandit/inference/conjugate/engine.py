"""Independent conjugate posteriors side by side: one, or several for outcomes and hurdles."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from bayesbandit.inference.conjugate.family import BetaFamily, DirichletFamily, Family, GammaFamily
from bayesbandit.inference.conjugate.gaussian import GaussianFamily, averaged_by_arm
from bayesbandit.inference.conjugate.normal_inverse_gamma import NormalInverseGammaFamily
from bayesbandit.inference.conjugate.recognition.matching import Conjugacy, conjugacy
from bayesbandit.inference.engine import Engine
from bayesbandit.inference.marginals import Marginals
from bayesbandit.model.problem import Problem
from bayesbandit.numerics import HALF_DIGITS, HELD, pieces
from bayesbandit.randomness import Stream
from bayesbandit.schema.rows import Rows

type Hyperparameters = list[np.ndarray]
"""The state of each factor."""

FAMILIES: list[type[Family]] = [
    BetaFamily,
    GammaFamily,
    DirichletFamily,
    NormalInverseGammaFamily,
    GaussianFamily,
]

_FEW_DRAWS = 1500  # Finding the arms' cells costs about as much as drawing this many.
# Near enough to the centre for any posterior, and far enough for a wrong likelihood to show.
_TILTS = 0.1 * np.array([0, -1, 1])


class ConjugateEngine(Engine[Hyperparameters]):
    """A posterior in closed form. In the usual case it is *direct*: one family, by arm."""

    inference = "conjugate"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        found = conjugacy(problem)
        assert isinstance(found, Conjugacy)
        self._found, self._factors, kinds = found, found.factors, {f.name: f for f in FAMILIES}
        self._families = [kinds[own.match.family](own.match) for own in found.factors]
        self._first, self._is_direct = self._families[0], found.direct is not None
        self._is_gaussian = isinstance(self._first, GaussianFamily)
        # Where the values are a parameter, as is usual, they need no program.
        value, is_lone = problem.graph.value, len(self._families) == 1
        is_drawn = is_lone and value in problem.graph.parameters
        self._of_values = (..., problem.layout.slices[value.name]) if is_drawn else None
        self._is_all = problem.graph.parameters == [value]

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        return found if isinstance(found := conjugacy(problem), str) else None

    @property
    def reason(self) -> str:
        return self._found.description

    def init(self, replications: int, stream: Stream) -> Hyperparameters:
        return [np.repeat(family.prior[None], replications, axis=0) for family in self._families]

    def observe(
        self, state: Hyperparameters, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> Hyperparameters:
        if self._is_direct and (self._first.is_additive or rows.arm.shape[1] == 1):
            # A live round takes microseconds, and can afford no loop.
            own, family = state[0] if donate else state[0].copy(), self._first
            if discount < 1:
                family.fade(own, discount)
            if rows.arm.size:
                known = family.match.known.for_rows(rows)
                family.absorb(own, rows.arm, rows.outcomes, rows.weight, known)
            return [own]
        state = state if donate else [own.copy() for own in state]
        if self._is_direct and self._is_gaussian and len(rows) == 1 and not self.problem.contexts:
            rows = averaged_by_arm(rows[0])[None]
        for factor, family, own in zip(self._factors, self._families, state, strict=True):
            if discount < 1:
                family.fade(own, discount)
            for feed in factor.feeds:
                for some in pieces(rows.shape[1], feed.size * len(rows), HELD):
                    piece = rows if rows.shape[1] == 1 else rows[:, some].copy()
                    family.absorb(own, *feed.entries(piece))
        return state

    def amend(
        self, state: Hyperparameters, old: Rows, new: Rows, stream: Stream, discount: float
    ) -> Hyperparameters | None:
        if not all(family.is_additive for family in self._families):
            return None
        twice = self.observe(state, old, stream, 1.0, False)
        left = [own - (more - own) for own, more in zip(state, twice, strict=True)]
        is_precise = all(np.all(a > HALF_DIGITS * b) for a, b in zip(left, state, strict=True))
        return self.observe(left, new, stream, discount, True) if is_precise else None

    def draw(
        self, state: Hyperparameters, n: int, stream: Stream, donate: bool
    ) -> tuple[Hyperparameters, np.ndarray]:
        if len(state) == 1:
            return state, self._first.draw(self._first.hyperparameters(state[0]), stream.boxed, n)
        draws = np.empty((len(state[0]), n, self.problem.layout.size))
        for factor, family, own in zip(self._factors, self._families, state, strict=True):
            draws[..., factor.positions] = family.draw(family.hyperparameters(own), stream.boxed, n)
        return state, draws

    def draw_values(
        self, state: Hyperparameters, contexts: np.ndarray, n: int, stream: Stream, donate: bool
    ) -> tuple[Hyperparameters, np.ndarray]:
        if self._of_values:
            draws = self._first.draw(self._first.hyperparameters(state[0]), stream.boxed, n)
            return state, draws if self._is_all else draws[self._of_values]
        # Each Gaussian block has a prior of its own outside its state, so all of them are drawn.
        if self._is_gaussian or self._spared * len(state[0]) * n < _FEW_DRAWS:
            return state, self.problem.values(self.draw(state, n, stream, donate)[1], contexts)
        replications, n_cells = state[0].shape[:2]
        # With many segments, only the cells of the present one are drawn.
        hyper, _, cells = self._of_arms(state, contexts)
        parameters = np.zeros((replications, n, self.problem.layout.size))
        places = np.hstack([cells + start for start in range(0, parameters.shape[2], n_cells)])
        drawn = self._first.draw(hyper, stream.boxed, n)
        np.put_along_axis(parameters, places[:, None], drawn, axis=2)
        return state, self.problem.values(parameters, contexts)

    def among(self, state: Hyperparameters, replications: np.ndarray) -> Hyperparameters:
        return [own[replications] for own in state]

    def marginals(self, state: Hyperparameters, contexts: np.ndarray) -> Marginals | None:
        family, mapping = self._first, self.problem.value_map
        if mapping and self._is_direct:
            known = family.match.known.for_arms(contexts)
            means = family.mean_rewards(family.hyperparameters(state[0]), known)
        elif mapping and self._has_a_cell_per_arm:
            hyper, known, cells = self._of_arms(state, contexts)
            means, are_apart = family.mean_rewards(hyper, known), np.diff(np.sort(cells)).all()
            means = means and means._replace(are_independent=bool(are_apart))
        else:
            return None
        return means and means.transformed(*mapping)

    def log_evidence(self, state: Hyperparameters, rows: Rows) -> float:
        """Bayes' rule, solved for its denominator, holds at any one point."""
        point, log_ratio = self._log_posterior_over_prior(state, 0.0)
        log_likelihood = self.problem.likelihood.pointwise(point[None], rows)[0] @ rows.weight
        return float(log_likelihood - log_ratio)

    def absorbed_likelihood(self, state: Hyperparameters) -> tuple[np.ndarray, np.ndarray]:
        pairs = [self._log_posterior_over_prior(state, tilt) for tilt in _TILTS]
        return np.array([point for point, _ in pairs]), np.array([ratio for _, ratio in pairs])

    def renewal(self, is_kept: np.ndarray) -> Callable[[Hyperparameters], Hyperparameters] | None:
        family = self._first
        if self._is_direct and isinstance(family, GaussianFamily) and family.can_renew(is_kept):
            return lambda state: [family.renewed(state[0], is_kept)]
        return None

    @cached_property
    def _spared(self) -> int:
        """The cells that a draw of the arms' values can do without."""
        n_others = len(self._first.prior) - len(self.problem.arms)
        return n_others if n_others and self._has_a_cell_per_arm else 0

    @cached_property
    def _has_a_cell_per_arm(self) -> bool:
        """Whether an arm's value, in a context, rests on one cell of numbers alone."""
        factor = self._factors[0]
        is_plain = factor.feeds[0].observation.is_outcome and factor.match.family != "Dirichlet"
        return is_plain and self.problem.value_map is not None

    def _of_arms(self, state: Hyperparameters, contexts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each arm's hyperparameters, known numbers and cell."""
        known, cells = self._factors[0].feeds[0].for_arms(contexts)
        replications = np.arange(len(state[0]))[:, None]
        hyper = self._first.hyperparameters(state[0])[replications, cells]
        return np.ascontiguousarray(hyper), known, cells

    def _log_posterior_over_prior(
        self, state: Hyperparameters, tilt: float
    ) -> tuple[np.ndarray, float]:
        point, total = np.empty(self.problem.layout.size), 0.0
        for factor, family, own in zip(self._factors, self._families, state, strict=True):
            point[factor.positions], log_ratio = family.log_posterior_over_prior(own[0], tilt)
            total += log_ratio
        return point, total
