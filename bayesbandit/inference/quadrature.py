"""Posteriors that fall into blocks of at most one continuous parameter, each on its own grid."""

from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesbandit.errors import InferenceError, ModelError
from bayesbandit.graph.simplify import simplify
from bayesbandit.inference import grid
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.modes import has_one_peak
from bayesbandit.inference.density.verification import density_of, stacked_likelihood
from bayesbandit.inference.engine import Chains, Engine, engine_of, impossible, prior_chains
from bayesbandit.inference.grid import LIKELIHOOD, MASS, PLACE
from bayesbandit.inference.state import Past
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.problem import Problem, remembered
from bayesbandit.numerics import HALF_DIGITS, HELD, HUGE, ROUNDING, pieces
from bayesbandit.randomness import Stream
from bayesbandit.schema.rows import Rows

# The values that a block's discrete parameters may take, alone and beside a continuous one.
# With more, a round would cost more than one of the samplers'.
_MOST_VALUES, _MOST_SHEETS = 2048, 16
_MISSING = 1e-3  # A grid may lack this share of the prior, which is far more than its own error.
_ROOM = 1.25  # Grids are padded by this factor, so that refining seldom has to start again.
_LEAST_ATOMS = 16  # To a cell, however many the arms.
_PROBES = np.arange(1, 4) / 4  # The quantiles at which a check reads the likelihood.


class Grids(NamedTuple):
    """A grid for each block of each replication, with its last node repeated to fill the array.

    ``rounds`` are the discounted rounds that each has absorbed.
    """

    nodes: np.ndarray
    rounds: np.ndarray
    past: Past


class QuadratureEngine(Engine[Grids]):
    """A round adds its log likelihood at its block's nodes. Only refining goes over the past."""

    inference = "quadrature"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._density = density = density_of(problem)
        self._priors = [Target(density, block) for block in range(len(density.blocks))]
        self._outlines: list[np.ndarray] = []
        sheets = np.array(list(product(*_values(density))), dtype=float).T
        draws = density.pilot
        grids: list[np.ndarray] = []
        for block, prior in enumerate(self._priors):
            # Arms with the same prior get the same grid, and so are treated exactly alike.
            if block and self._has_last_prior(prior, grids[-1], draws[block]):
                self._outlines.append(self._outlines[-1])
                grids.append(grids[-1])
            else:
                self._outlines.append(grid.outline(density, block, sheets, draws[block]))
                grids.append(grid.refined(self._outlines[-1], prior))
        size = int(_ROOM * max(own.shape[1] for own in grids))
        self._start = np.array([_padded(own, size) for own in grids])
        self._log_masses = _log_masses(self._start)
        self.widest = min(HELD // self._start.size + 1, self.widest)

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        return _objection(problem)

    @property
    def reason(self) -> str:
        whose = "each arm has" if self._density.arms_are_independent else "the model has"
        return f"{whose} at most one continuous parameter"

    @property
    def holds_prior(self) -> bool:
        """False if it is improper, underflows, or has a part too narrow to be found."""
        is_beyond = np.abs(self._start[:, PLACE]) > HUGE
        missing = np.diff(self._start[:, MASS]) * (is_beyond[:, 1:] | is_beyond[:, :-1])
        is_whole = np.abs(self._log_masses).max() < _MISSING or not self.problem.prior.is_normalised
        return bool(is_whole and missing.sum(axis=1).max() < _MISSING)

    def init(self, replications: int, stream: Stream) -> Grids:
        nodes = np.tile(self._start, (replications, 1, 1))
        return Grids(nodes, np.zeros(len(nodes)), Past((self.problem.no_rows,) * replications))

    def observe(
        self, state: Grids, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> Grids:
        nodes, rounds = state.nodes if donate else state.nodes.copy(), discount * state.rounds
        if discount < 1:
            nodes[:, LIKELIHOOD] *= discount
        is_changed = np.full(len(nodes), discount < 1)
        is_due = self._add(nodes, rounds, rows, is_changed)
        grid.weigh_all(
            nodes, np.flatnonzero(is_changed), rounds, grid.caution(self._density), is_due
        )
        past = state.past.faded(discount).extended(rows)
        state = Grids(nodes, rounds, past)
        for index in np.flatnonzero(is_due).tolist():
            # The nodes may remember rows that a discount has dropped.
            state = self._refined(state, index, rows, past.has_faded)
        return state

    @np.errstate(invalid="ignore")
    def amend(self, state: Grids, old: Rows, new: Rows, stream: Stream, discount: float) -> Grids:
        nodes, rounds = state.nodes.copy(), state.rounds.copy()
        is_changed, back = np.zeros(len(nodes), dtype=bool), old.with_weight(-old.weight)
        self._add(nodes, rounds, back, is_changed)
        changed = np.flatnonzero(is_changed)
        before, after = state.nodes[changed, LIKELIHOOD], nodes[changed, LIKELIHOOD]
        is_precise = HALF_DIGITS * np.abs(before) < 1 + np.abs(after)
        state = Grids(nodes, rounds, state.past.extended(back))
        is_due = np.zeros(len(nodes), dtype=bool)
        grid.weigh_all(nodes, changed, rounds, grid.caution(self._density), is_due)
        is_due[changed] |= ~is_precise.all(axis=1)
        for index in np.flatnonzero(is_due).tolist():
            state = self._refined(state, index, old, True)
        return self.observe(state, new, stream, discount, True)

    def draw(self, state: Grids, n: int, stream: Stream, donate: bool) -> tuple[Grids, np.ndarray]:
        replications = len(state.nodes) // (n_blocks := len(self._priors))
        points = np.empty((n_blocks, self._density.block_size, replications, n))
        grid.quantiles(state.nodes, stream.rng.random((replications, n_blocks, n)), points)
        parameters = self._density.parameters(points.reshape(*points.shape[:2], -1))
        return state, parameters.reshape(replications, n, -1)

    def among(self, state: Grids, replications: np.ndarray) -> Grids:
        grids = np.arange(len(state.nodes)).reshape(-1, len(self._priors))[replications]
        return state._replace(nodes=state.nodes[grids.ravel()])

    @np.errstate(all="ignore")
    def prior_atoms(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Cells are split evenly, since those in the tails are too wide for a rare event."""
        local = self._density.terms.local
        [value] = simplify([self.problem.graph.value], self.problem.prior.constrained)
        if len(self._priors) > 1 and local.leaks([local.pick(value)]):
            return None
        parts = max(HELD // self._start.size, _LEAST_ATOMS)
        steps = np.diff(self._start)[..., None]
        points = self._start[..., :-1, None] + steps * (np.arange(parts) + 0.5) / parts
        points = points[:, :PLACE].reshape(len(points), self._density.block_size, -1)
        heights = [prior.log_density(own) for prior, own in zip(self._priors, points, strict=True)]
        widths = steps[:, PLACE, :, 0].clip(0).repeat(parts, axis=1)
        return self._density.parameters(points), special.softmax(heights + np.log(widths), 1).T

    def chains(self, state: Grids, seed: int) -> Chains:
        if self.problem.prior.is_reference and not state.rounds.any():
            return prior_chains(self.problem, seed)
        return super().chains(state, seed)

    def log_evidence(self, state: Grids, rows: Rows) -> float:
        """The prior's own mass is known too, so it need not be normalised."""
        return float(np.sum(_log_masses(state.nodes[: len(self._priors)]) - self._log_masses))

    def absorbed_likelihood(self, state: Grids) -> tuple[np.ndarray, np.ndarray]:
        grids = state.nodes[: len(self._priors)]
        nodes = np.array([own[:, own[MASS].searchsorted(_PROBES)] for own in grids])
        return self._density.parameters(nodes[:, :PLACE]), nodes[:, LIKELIHOOD].sum(axis=0)

    def _has_last_prior(self, prior: Target, last: np.ndarray, draws: np.ndarray) -> bool:
        points = np.hstack([last[:PLACE], draws])
        theirs = self._priors[prior.block - 1].log_density(points)
        return np.array_equal(prior.log_density(points), theirs)

    def _add(
        self, nodes: np.ndarray, rounds: np.ndarray, rows: Rows, is_changed: np.ndarray
    ) -> np.ndarray:
        """Absorb rows in place. Returns whether each grid has had a node ruled out."""
        where = np.nonzero(rows.weight)
        rows, likelihood = rows[where], stacked_likelihood(self._density)
        owners = where[0] * len(self._priors) + rows.arm * self._density.arms_are_independent
        is_changed[owners] = True
        rounds += np.bincount(owners, rows.weight, len(rounds))
        is_cut = np.zeros(len(nodes), dtype=bool)
        for some in pieces(len(rows), nodes.shape[2]):
            grid.add_rows(nodes, owners[some], likelihood(nodes, owners[some], rows[some]), is_cut)
        # Any likelihood may overflow far out. Only a wall can leave mass between two lost nodes.
        return is_cut & self.problem.outcomes.depends_on_parameters

    def _refined(self, state: Grids, index: int, new: Rows, is_afresh: bool) -> Grids:
        """In place, if it fits. A grid that starts afresh sheds the nodes that it has outlived."""
        nodes, past = state.nodes, state.past.joined()
        replication, block = divmod(index, len(self._priors))
        rows = past.of(replication, self._density.arm_of(block))
        target, size = Target(self._density, block, rows), nodes.shape[2]
        unpadded = nodes[index, :, : np.flatnonzero(np.diff(nodes[index, PLACE]))[-1] + 2]
        own = None if is_afresh else grid.refined(unpadded, target)
        if own is None or own.shape[1] > size:
            own = grid.refined(grid.measured(self._outlines[block].copy(), target), target)
        if not own[MASS, -1] > 0:
            raise impossible(self.problem.arms, new[replication])
        if own.shape[1] > size:
            nodes = _padded(nodes, int(_ROOM * own.shape[1]))
        nodes[index] = _padded(own, nodes.shape[2])
        return Grids(nodes, state.rounds, past)


@remembered
def _objection(problem: Problem) -> str | None:
    graph, coupled = problem.graph, "it has continuous parameters that must be inferred together"
    shapes = problem.layout.shapes.values()
    sizes = [prod(s) for s, rv in zip(shapes, graph.latents, strict=True) if not is_discrete(rv)]
    # Most models are turned away here, before anything is compiled.
    if sum(sizes) > max(len(problem.arms), 2):
        return coupled
    if sizes and not all(has_one_peak(outcome.rv) for outcome in graph.outcomes):
        return "a mixed or custom likelihood may have peaks that leave no trace on a grid"
    try:
        density = density_of(problem)
        if (n_continuous := np.sum(~density.is_discrete)) > 1 or not density.block_size:
            return coupled if n_continuous else "it has no parameters"
        if prod(map(len, _values(density))) > (_MOST_SHEETS if n_continuous else _MOST_VALUES):
            return "its discrete parameters take too many values"
        engine = engine_of(problem, QuadratureEngine)
    except (ModelError, InferenceError) as error:
        return str(error).rstrip(".")
    return None if engine.holds_prior else "its prior has mass that a grid cannot hold"


def _values(density: Density) -> list[range]:
    """The integers that each of a block's coordinates may take. A continuous one has only zero."""
    model, layout = density.model, density.prior.layout
    ends = [
        np.multiply.outer(model.bounds[parameter], np.ones(shape))
        for parameter, shape in zip(model.parameters, layout.shapes.values(), strict=True)
    ]
    bounds = np.where(
        density.is_discrete[:, None], density.to_blocks(layout.join(ends, (2,)))[0], 0
    )
    # An endless range need only be too long.
    bounds = np.nan_to_num(bounds, posinf=1 / ROUNDING, neginf=-1 / ROUNDING)
    return [range(int(low), int(high) + 1) for low, high in bounds]


def _padded(nodes: np.ndarray, size: int) -> np.ndarray:
    return nodes.take(np.arange(size), axis=-1, mode="clip")


def _log_masses(grids: np.ndarray) -> np.ndarray:
    doubts = np.empty(grids.shape[2] - 1)
    return np.array([grid.weigh(own.copy(), 0.0, 0.0, doubts) for own in grids])
