"""The log posterior and its gradient, over a population of particles.

A *block* is the shared variables with the local variables of some arms: all of them, or just one
where arms share nothing. Its particles are the columns of an array whose rows are the shared
coordinates and then the local ones, shaped (local coordinate, arm). With particles along the last
axis, NumPy's inner loops are long.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from bayesbandit.compiling import kernel
from bayesbandit.errors import ModelError
from bayesbandit.graph.algebra import violation
from bayesbandit.graph.nodes import Function, depends_on, static_shape
from bayesbandit.graph.program import BatchShape, Program, compile_batched, compile_gradient
from bayesbandit.graph.simplify import simplify
from bayesbandit.inference.density import modes
from bayesbandit.inference.density.coordinates import StandardisedPrior
from bayesbandit.inference.density.terms import Terms
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.prior import Prior
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.numerics import IN_CACHE, TINY, pieces
from bayesbandit.schema.fields import Layout
from bayesbandit.schema.rows import Rows

# Rays are followed for 2^40 times their first length. On a log scale they overflow after 2^7.
_RAYS, _DOUBLINGS, _LEAST_DOUBLINGS = 256, range(41), 7
_PILOT_DRAWS = 2000  # They find any part of the prior that has over 0.3% of it, however narrow.


class Density:
    """The compiled terms of a model. Each is compiled when it is first needed."""

    def __init__(
        self, model: ModelGraph, prior: Prior, standardised: StandardisedPrior | None = None
    ) -> None:
        self.model, self.prior = model, prior
        self.derived: dict[Hashable, Any] = {}
        self.terms = terms = Terms(model, standardised or self.prior)
        local, self._graphs = terms.local, (terms.shared_prior, terms.arm_prior, terms.likelihood)
        self.shared = Layout({v.name: v.type.shape for v in terms.shared})
        self.local = Layout({v.name: part.type.shape for v, part in local.slices.items()})
        self.arms_are_independent = self.shared.size == 0 and self.local.size > 0
        n_arms = len(model.arms)
        arms = np.arange(n_arms)
        self.blocks = list(arms[:, None]) if self.arms_are_independent else [arms]
        self.block_size = self.shared.size + self.local.size * len(self.blocks[0])

        positions = self.prior.layout.positions()
        parts = [positions[variable.name].ravel() for variable in terms.shared]
        parts += [np.moveaxis(positions[v.name], a, -1).ravel() for v, a in local.axes.items()]
        self._from_free = np.concatenate([np.zeros(0, dtype=int), *parts])
        self._to_free = np.argsort(self._from_free)
        kinds = [np.full(s, is_discrete(model.source[n])) for n, s in prior.layout.shapes.items()]
        self.is_discrete = self.to_blocks(self.prior.layout.join(kinds, (1,)))[0, :, 0] > 0

    def arm_of(self, block: int) -> int | None:
        """The one arm whose rows bear on a block, or None if all arms' do."""
        return block if self.arms_are_independent else None

    def columns(self, rows: Rows) -> list[np.ndarray]:
        """What the programs of the likelihood take after the coordinates."""
        return [
            rows.arm[:, None],
            *self.model.outcome_layout.split(rows.outcomes[:, None]),
            *self.model.contexts.layout.split(rows.contexts[:, None]),
            rows.weight[:, None],
        ]

    @cached_property
    def smooth(self) -> np.ndarray | slice:
        """The coordinates that local moves change: all, unless a gradient leaves some out."""
        return ~self.is_discrete if self.is_discrete.any() and self.gradient else slice(None)

    @cached_property
    def prior_has_modes(self) -> bool:
        return modes.prior_has_modes(self.model)

    @cached_property
    def may_have_modes(self) -> bool:
        # Without a gradient there is a black box, which might do anything.
        return modes.may_have_modes(self.model) or self.gradient is None

    @cached_property
    def has_modes_by_arm(self) -> bool:
        """Whether any modes come of a number that each of several arms has to itself."""
        is_by_arm = self.local.size == 1 and self.shared.size and not self.has_moving_parts
        others = modes.may_have_modes(self.model, self.local.shapes)
        return bool(is_by_arm and self.gradient) and not others

    @cached_property
    def is_smooth(self) -> bool:
        """Whether nothing in the model hints at walls, jumps or modes, outliers aside."""
        return modes.suits_a_chain(self.model) and not self.may_have_modes

    @cached_property
    def can_ignore_outliers(self) -> bool:
        return modes.can_ignore_outliers(self.model)

    @cached_property
    def prior_is_improper(self) -> bool:
        """Whether Potentials make the density rise without end along a ray from the centre.

        Local variables integrate to one, so where some are shared only their term is followed.
        """
        if not self.model.source.potentials:
            return False
        for block, draws in enumerate(self.pilot[..., :_RAYS]):
            centre, target = np.median(draws, axis=1, keepdims=True), Target(self, block)
            terms = np.array([target.terms(centre + 2**k * (draws - centre)) for k in _DOUBLINGS])
            heights = terms[:, 0] if self.shared.size else terms.sum(axis=1)
            is_rising, has_overflowed = heights[1:] > heights[:-1], np.isinf(heights[1:])
            has_overflowed[:_LEAST_DOUBLINGS] = False
            if (is_rising | has_overflowed).all(axis=0).any():
                return True
        return False

    @property
    def pilot(self) -> np.ndarray:
        """Fixed draws of the reference, which show where it lies."""
        return self.draw_reference(_PILOT_DRAWS, np.random.default_rng(0))

    def draw_reference(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Shaped (block, coordinate, particle)."""
        return self.to_blocks(self.prior.draw_free(rng, n))

    @cached_property
    def labellings(self) -> list[tuple[int, list[np.ndarray], np.ndarray]]:
        """For each grouping: its number of parts, the shared vectors over those, and its labels.

        The last two are coordinates.
        """
        found, places = [], self.prior.layout.named(self._to_free)
        for rv, n_parts, parts in modes.groupings(self.model):
            fitting = [v for v in self._shared_rvs if static_shape(v)[-1:] == (n_parts,)]
            if vectors := [places[v.name] for v in fitting if depends_on([rv, *parts], [v])]:
                is_label = isinstance(rv.owner.op, pm.Categorical)
                labels = places[rv.name].ravel() if is_label else np.zeros(0, int)
                found.append((n_parts, vectors, labels))
        return found

    @cached_property
    def has_moving_parts(self) -> bool:
        """Whether each arm picks a part of its prior, and shared variables place those.

        Each way to group the arms is then a mode, which the shared variables cannot leave alone.
        """
        shared, groupings = self._shared_rvs, modes.groupings(self.model)
        local = [rv for rv in self.model.latents if rv not in shared]
        is_placed = any(rv in local and depends_on(parts, shared) for rv, _, parts in groupings)
        return is_placed and not depends_on(shared, local)

    @property
    def _shared_rvs(self) -> list[Variable]:
        return [rv for rv in self.model.latents if rv.name in self.shared.shapes]

    def with_arms_redrawn(self, particles: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """From the reference, given each particle's shared variables."""
        parts = self.shared.split(particles[: self.shared.size].T)
        given = dict(zip(self.shared.shapes, parts, strict=True))
        [drawn] = self.to_blocks(self.prior.draw_free(rng, particles.shape[1], **given))
        drawn[: self.shared.size] = particles[: self.shared.size]
        return drawn

    def to_blocks(self, free: np.ndarray) -> np.ndarray:
        """From (particle, free coordinate) to (block, coordinate, particle)."""
        shape = (self.block_size, len(self.blocks), len(free))
        return np.ascontiguousarray(free.T[self._from_free].reshape(shape).swapaxes(0, 1))

    def to_free(self, blocks: np.ndarray) -> np.ndarray:
        return blocks.swapaxes(0, 1).reshape(-1, blocks.shape[-1])[self._to_free].T

    def parameters(self, blocks: np.ndarray) -> np.ndarray:
        """The model's parameters at each particle, shaped (particle, parameter)."""
        parameters = self.prior.parameters(self.to_free(blocks))
        # Prior draws that underflowed were put back below this, and must tie with those beyond.
        return np.where(np.abs(parameters) < TINY, 0.0, parameters)

    def values(self, blocks: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """The arms' values, shaped (particle, arm), each particle in its own context."""
        free = self.prior.layout.split(self.to_free(blocks))
        [values] = self._values(*free, *self.model.contexts.layout.split(contexts))
        shape = (blocks.shape[-1], len(self.model.arms))
        return values if values.shape == shape else np.broadcast_to(values, shape)

    @cached_property
    def _values(self) -> Program:
        inputs: dict[Variable, BatchShape] = dict.fromkeys(
            [*self.prior.free, *self.model.context_inputs], (None,)
        )
        return compile_batched(inputs, simplify([self.model.value], self.prior.constrained))

    @cached_property
    def standardised(self) -> "Density | None":
        """The same density in non-centred coordinates, where a shared scale makes them differ.

        Moves can do without it, so one that is refused, or loses the gradient, is dropped.
        """
        if self.shared.size and self._non_centred.changed:
            with suppress(ModelError):
                other = type(self)(self.model, self.prior, self._non_centred)
                return other if self.gradient is None or other.gradient else None
        return None

    @cached_property
    def _non_centred(self) -> StandardisedPrior:
        return StandardisedPrior(self.model, self.prior)

    def standardise(self, particles: np.ndarray) -> np.ndarray:
        assert self.standardised is not None
        free = self._non_centred.standardise(self.to_free(particles[None]))
        return self.standardised.to_blocks(free)[0]

    def centre(self, particles: np.ndarray) -> np.ndarray:
        assert self.standardised is not None
        free = self._non_centred.centre(self.standardised.to_free(particles[None]))
        return self.to_blocks(free)[0]

    def _compile(self, graphs: Sequence[Variable], gradient: bool = False) -> list[Any]:
        """Compile three graphs, each batched as (row or arm, particle)."""
        terms, model, (shared, arm, row) = self.terms, self.model, graphs
        coordinates: dict[Variable, BatchShape] = dict.fromkeys(terms.shared, (1, None))
        shared_inputs = coordinates | {terms.bridge_weight: ()}
        local_batch = (1, None) if self.arms_are_independent else (None, None)
        coordinates |= dict.fromkeys(terms.local.slices.values(), local_batch)
        arm_inputs = coordinates | {model.arm: (None, 1), terms.bridge_weight: ()}
        count = terms.bridge_weight.type("count")
        row_inputs = coordinates | dict.fromkeys([*model.row_inputs, count], (None, 1))
        row = row * count if gradient else row
        jobs = [(shared_inputs, shared), (arm_inputs, arm), (row_inputs, row)]
        if not gradient:
            return [compile_batched(inputs, [graph]) for inputs, graph in jobs]
        return [
            compile_gradient(inputs, graph, wrt)
            if (wrt := [v for v in inputs if v in coordinates])
            else _nothing
            for inputs, graph in jobs
        ]

    @cached_property
    def log_density(self) -> list[Program]:
        return self._compile(self._graphs)

    @cached_property
    def gradient(self) -> list[Program] | None:
        programs = self._compile(self._graphs, gradient=True)
        return None if None in programs or self.is_discrete.all() else programs

    @cached_property
    def violation(self) -> list[Program]:
        return self._compile([violation(graph) for graph in self._graphs])


def _nothing(*inputs: Any) -> list[np.ndarray]:
    return []


def _zero(*inputs: Any) -> list[float]:
    return [0.0]


class _Chunk(NamedTuple):
    """So few rows that their temporaries stay in the processor's cache."""

    arms: np.ndarray
    exponents: np.ndarray
    columns: list[np.ndarray]


class Target:
    """One block's log density: reference + ``bridge`` × bridge + the likelihood of some rows.

    Each table is in order of arm, and the last one's likelihood is raised to ``power``. Terms are
    shaped (1 + arm, particle), the shared one first. ``evaluations`` counts each kind of call.
    """

    is_separable = True

    def __init__(
        self, density: Density, block: int, *tables: Rows, power: float = 1.0, bridge: float = 1.0
    ) -> None:
        self.density, self.block, self.tables = density, block, tables
        self.power, self.bridge = power, bridge
        self._factors = [*tables[:-1]]
        self._factors += [rows.with_weight(power * rows.weight) for rows in tables[-1:] if power]
        self._chunked: dict[int, list[_Chunk]] = {}
        self.evaluations: Counter[str] = Counter()
        self._arms, self._bridge = density.blocks[block][:, None], np.array(bridge, dtype=float)

    def standardised(self) -> "Target | None":
        if (density := self.density.standardised) is None:
            return None
        target = Target(density, 0, *self.tables, power=self.power, bridge=self.bridge)
        target.evaluations = self.evaluations
        return target

    def terms(self, particles: np.ndarray) -> np.ndarray:
        return self._terms(self.density.log_density, particles)

    def log_density(self, particles: np.ndarray) -> np.ndarray:
        """The sum of ``terms``, without the cost of keeping the arms apart."""
        total = self._evaluate(self.density.log_density, particles, True, False).sum(axis=0)
        return np.where(total < np.inf, total, -np.inf)

    def violation(self, particles: np.ndarray) -> np.ndarray:
        distances = self._evaluate(self.density.violation, particles, is_weighted=False)
        return np.nan_to_num(distances.sum(axis=0), nan=np.inf, posinf=np.inf)

    @np.errstate(all="ignore")
    def log_likelihood(self, particles: np.ndarray) -> np.ndarray:
        """The likelihood's part alone, summed over rows. It may hold NaN."""
        total = np.zeros(particles.shape[1])
        for chunk, inputs in self._chunks(*self._views(particles), particles.shape[1]):
            [values] = self.density.log_density[2](*inputs)
            total += _weighted_sum(chunk.exponents, values)
        return total

    def log_likelihood_by_arm(self, particles: np.ndarray) -> np.ndarray:
        return self._terms([_zero, _zero, self.density.log_density[2]], particles)[1:]

    def log_likelihood_by_row(self, particles: np.ndarray) -> np.ndarray:
        """For one repeat of each row, shaped (row, particle)."""
        program, n = self.density.log_density[2], particles.shape[1]
        chunks = self._chunks(*self._views(particles), n)
        return np.vstack(
            [program(*inputs)[0] + np.zeros((len(own.arms), n)) for own, inputs in chunks]
        )

    def gradient(self, particles: np.ndarray) -> np.ndarray:
        """Zero where it is not finite: any force field keeps Hamiltonian moves exact."""
        assert self.density.gradient is not None
        self.evaluations["gradient"] += 1
        shared_program, arm_program, row_program = self.density.gradient
        gradient = np.zeros_like(particles)
        (shared, local), (shared_slope, local_slope) = self._views(particles), self._views(gradient)
        slopes = shared_program(*shared, self._bridge)
        for total, slope in zip(shared_slope, slopes, strict=True):
            total += slope
        if local:
            slopes = arm_program(*shared, *local, self._arms, self._bridge)
            for total, slope in zip(shared_slope + local_slope, slopes, strict=True):
                total += slope
        for chunk, inputs in self._chunks(shared, local, particles.shape[1]):
            slopes = row_program(*inputs)
            for total, slope in zip(shared_slope, slopes, strict=False):
                total += slope
            for total, slope in zip(local_slope, slopes[len(shared) :], strict=True):
                self._add_by_arm(total, slope, chunk.arms, None)
        gradient[~np.isfinite(gradient)] = 0.0
        return gradient

    def _terms(self, programs: Sequence[Function], particles: np.ndarray) -> np.ndarray:
        terms = self._evaluate(programs, particles, is_weighted=True)
        terms[~(terms < np.inf)] = -np.inf
        return terms

    @np.errstate(all="ignore")
    def _evaluate(
        self,
        programs: Sequence[Function],
        particles: np.ndarray,
        is_weighted: bool,
        is_by_arm: bool = True,
    ) -> np.ndarray:
        self.evaluations["density"] += 1
        shared, local = self._views(particles)
        terms = np.zeros((1 + len(self._arms), particles.shape[1]))
        if shared or not self._arms[0, 0]:
            terms[:1] = programs[0](*shared, self._bridge)[0]
        if local:
            terms[1:] = programs[1](*shared, *local, self._arms, self._bridge)[0]
        for chunk, inputs in self._chunks(shared, local, particles.shape[1]):
            [values] = programs[2](*inputs)
            exponents = chunk.exponents if is_weighted else np.ones(len(chunk.arms))
            if len(self._arms) == 1 or not (local and is_by_arm):
                terms[1] += _weighted_sum(exponents, values)
            else:
                self._add_by_arm(terms[1:], values, chunk.arms, exponents)
        return terms

    def _views(self, particles: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The shared variables, batched as (1, particle), and the local, as (arm, particle)."""
        shared, local = self.density.shared, self.density.local
        by_arm = particles[shared.size :].reshape(local.size, len(self._arms), particles.shape[1])
        return shared.split(particles[: shared.size].T[None]), local.split(
            by_arm.transpose(1, 2, 0)
        )

    def _chunks(
        self, shared: list[np.ndarray], local: list[np.ndarray], n_particles: int
    ) -> Iterator[tuple[_Chunk, list[np.ndarray]]]:
        if (width := min(n_particles, IN_CACHE // 4)) not in self._chunked:
            self._chunked[width] = [
                _Chunk(part.arm, part.weight, self.density.columns(part))
                for rows in self._factors
                for part in map(rows.__getitem__, pieces(len(rows), width, IN_CACHE))
            ]
        for chunk in self._chunked[width]:
            own = local if len(self._arms) == 1 else [v[chunk.arms] for v in local]
            yield chunk, shared + own + chunk.columns

    def _add_by_arm(
        self, totals: np.ndarray, values: np.ndarray, arms: np.ndarray, weights: np.ndarray | None
    ) -> None:
        """Both are shaped (arm or row, particle, ...), and a view of ``totals`` is changed."""
        if len(self._arms) == 1:
            totals += values
            return
        if values.shape != (shape := arms.shape + totals.shape[1:]):
            values = np.broadcast_to(values, shape)
        totals = totals.reshape(*totals.shape[:2], -1, copy=False).transpose(2, 0, 1)
        values = values.reshape(*shape[:2], -1).transpose(2, 0, 1)
        _add_rows(totals, np.ascontiguousarray(values), arms, weights)


@kernel()
def _add_rows(totals: np.ndarray, values: np.ndarray, arms: np.ndarray, weights: Any) -> None:
    for j, row in np.ndindex(values.shape[:2]):
        arm, weight = np.uint64(arms[row]), 1.0 if weights is None else weights[row]
        for i in range(values.shape[2]):
            totals[j, arm, i] += weight * values[j, row, i]


def _weighted_sum(counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    if values.shape[:1] == counts.shape:
        return counts @ values
    return counts.sum() * values.ravel()
