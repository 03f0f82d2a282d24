"""The posterior of a model with no closed form: particles or NUTS, whichever is less work.

Particles need no compiling, run many replications together, cost the same however long the log is,
and are right where NUTS is not: modes, discrete variables and moving supports. Their cost grows
quickly with the parameters, and with the distance that an update takes them. So a live bandit
starts with particles, and counts their work. Once that exceeds what NUTS would have cost, it hands
over. If dispersed chains disagree, or the watch finds a rival mode, the particles take over again.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from bayesbandit.errors import InferenceError
from bayesbandit.inference import reuse, watch
from bayesbandit.inference.density import modes
from bayesbandit.inference.density.blocks import Density, Target
from bayesbandit.inference.density.joint import joint_density_of
from bayesbandit.inference.density.verification import density_of
from bayesbandit.inference.engine import (
    N_CHAINS,
    SEPARATE,
    STACKED,
    Chains,
    Draws,
    Engine,
    Refit,
    prior_chains,
)
from bayesbandit.inference.nuts.sampler import FORGETTING, GROWTH, Nuts, Walk
from bayesbandit.inference.smc import chains, particles
from bayesbandit.inference.smc.particles import Cloud, Update
from bayesbandit.inference.smc.sampler import CALL, Budget, OverBudgetError, work_at_a_point
from bayesbandit.inference.smc.smc import Particles
from bayesbandit.inference.smc.tuning import Tuning
from bayesbandit.inference.state import Memo, Past, condensed
from bayesbandit.inference.watch import Watch
from bayesbandit.model.distributions.traits import is_normal
from bayesbandit.output import spinner
from bayesbandit.randomness import Stream, generator, new_seed
from bayesbandit.schema.rows import Rows, Timeline

# Work is counted in likelihoods of one row at one point, each of which takes about 10 ns.
_COMPILING = 1.5e8
_TRANSITION, _WARM_UP = 8, 2000  # For each row: a transition, and the transitions of a warm-up.
_LOOKS = 100  # A large batch is as a rule followed by a look, which takes about so many steps.
# Chains cannot weigh modes, but with so many coupled parameters nor can particles. Beyond the
# second number, even chains that mix poorly are the better bet.
_WIDE, _BEYOND_PARTICLES = 40, 200
# Single rounds put off a cold start until they have cost as much, unless there may be modes.
_LEAST_ROUNDS = 300
# Chains take rows back with no weights, but rows that vary more than this have shaped their tuning.
_SLIGHT_FOR_CHAINS = 1.0
_ROOM = 0.93  # Fresh draws aim below the tolerance, so that weights need not call for more.


class Anchor(NamedTuple):
    """A sampler as it stood a few rounds ago, whose draws serve the looks since by reweighting.

    They depend on nothing else, so whether an earlier look has paid for them changes no result.
    """

    sampler: Cloud | Walk | None
    past: Past
    rounds: float
    seed: int
    memo: Memo


class Sampled(NamedTuple):
    """``sampler`` is None after it has failed. It is then fitted again when it is next asked.

    Attributes
    ----------
    pending : tuple of Rows
        The rows since the anchor.
    rounds, checked : float
        The first replication's discounted rounds: now, and at the last cold start of NUTS.
    debt : float
        The work that the present sampler has cost beyond the other's, or NaN if NUTS is ruled out.
    """

    sampler: Cloud | Walk | None
    past: Past
    watch: Watch
    anchor: Anchor
    pending: tuple[Rows, ...] = ()
    rounds: float = 0.0
    checked: float = 0.0
    debt: float = 0.0

    def anchored(self) -> "Sampled":
        anchor = Anchor(self.sampler, self.past, self.rounds, self.anchor.seed + 1, Memo())
        return self._replace(anchor=anchor, pending=())


class SamplingEngine(Engine[Sampled]):
    inference, draws_are_independent = "mcmc", False

    @cached_property
    def widest(self) -> int:  # type: ignore[override]
        if self._suits_nuts and self._density.block_size >= _WIDE:
            return SEPARATE if self._density.may_have_modes else 1
        return STACKED if self._density.is_smooth else SEPARATE

    def init(self, replications: int, stream: Stream) -> Sampled:
        cloud = particles.at_prior(self._density, replications, stream.rng)
        past = Past((self.problem.no_rows,) * replications, is_normal=is_normal(self.problem.graph))
        anchor = Anchor(cloud, past, 0.0, new_seed(stream.rng), Memo())
        debt = 0.0 if replications == 1 and self._suits_nuts else np.nan
        return Sampled(
            cloud, past, Watch.start(replications, len(self.problem.arms)), anchor, debt=debt
        )

    def observe(
        self, state: Sampled, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> Sampled:
        """Rows that a lone replication's sampler fails on are kept."""
        failure = None
        if state.past.is_normal and len(rows) == 1 < rows.shape[1] and rows.weight.min() >= 0:
            rows = condensed(rows[0])[None]
        if state.sampler is not None:
            try:
                return self._observed(state, rows, stream, discount, donate and len(rows) > 1)
            except InferenceError as error:
                if len(rows) > 1:
                    raise
                failure = str(error)
        state = state._replace(
            sampler=None, past=state.past.faded(discount).extended(rows)
        ).anchored()
        state.anchor.memo.update({"fit": failure} if failure else {})
        return state

    def amend(
        self, state: Sampled, old: Rows, new: Rows, stream: Stream, discount: float
    ) -> Sampled | None:
        # No draw stands where a row's support has ruled the parameters out.
        if state.sampler is None or self.problem.outcomes.depends_on_parameters:
            return None
        # A study amends all its rows by a little in each period, and could not afford to refit.
        if len(old) == 1:
            influence, cloud = self._influence(state.sampler, old[0]), state.sampler
            if isinstance(cloud, Cloud):
                if discount < 1 and not influence.max() < particles.SLIGHT:
                    return None
                state = state._replace(sampler=cloud.about_to_lose(influence))
            elif not influence[0] < _SLIGHT_FOR_CHAINS:
                return None
        rows = Rows.concatenate([old.with_weight(-discount * old.weight), new], axis=1)
        return self.observe(state, rows, stream, discount, False)

    def draw(
        self, state: Sampled, n: int, stream: Stream, donate: bool
    ) -> tuple[Sampled, np.ndarray]:
        state = self._fitted(state)
        if isinstance(state.sampler, Cloud):
            state, points = self._picked(state, n, stream, donate)
            return state, self._density.parameters(points).reshape(len(state.past.merged), n, -1)
        if n == 1:
            state, point, mask = self._stepped(state, stream)
            return state, self._nuts.density.coordinates.parameters(point[None], mask)[None]
        state = self._with_usable_anchor(state)
        batches = self._reweighted(state, state.anchor.seed).batches
        pool = np.concatenate(
            [b.parameters for i in range(N_CHAINS) for b in islice(batches(i), 2)]
        )
        return state, pool[None, stream.rng.integers(len(pool), size=n)]

    def draw_values(
        self, state: Sampled, contexts: np.ndarray, n: int, stream: Stream, donate: bool
    ) -> tuple[Sampled, np.ndarray]:
        """One draw goes from the sampler's coordinates to the values in a single pass."""
        if n > 1:
            return super().draw_values(state, contexts, n, stream, donate)
        if isinstance((state := self._fitted(state)).sampler, Walk):
            state, point, mask = self._stepped(state, stream)
            return state, self._nuts.density.coordinates.values(point, mask, contexts)[None]
        state, points = self._picked(state, 1, stream, donate)
        if len(contexts) != points.shape[2]:
            contexts = np.broadcast_to(contexts, (points.shape[2], contexts.shape[1]))
        return state, self._density.values(points, contexts)[:, None]

    def chains(self, state: Sampled, seed: int) -> Chains:
        state = self._fitted(state)
        if self.problem.prior.is_reference and not len(state.past.of()):
            return prior_chains(self.problem, seed)
        return self._reweighted(self._with_usable_anchor(state), seed)

    def refit(self, state: Sampled, timeline: Timeline, seed: int) -> Refit:
        [(rows, _)] = timeline
        if isinstance(walk := self._fitted(state).sampler, Walk):
            return self._nuts.refit(walk, rows, seed)
        return chains.refit(self._density, rows, seed)

    def absorbed_likelihood(self, state: Sampled) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(sampler := self._fitted(state).sampler, Walk):
            return self._nuts.likelihood(sampler.chains, sampler.features)
        assert sampler is not None
        density, blocks = self._density, range(len(self._density.blocks))
        chosen = sampler.cumulative[blocks, None] < np.arange(0.5, N_CHAINS)[:, None] / N_CHAINS
        points = np.take_along_axis(sampler.points[blocks], chosen.sum(axis=2)[:, None], axis=2)
        heights = np.take_along_axis(sampler.log_density[blocks], chosen.sum(axis=2), axis=1)
        priors = [Target(density, block).log_density(points[block]) for block in blocks]
        return density.parameters(points), (heights - priors).sum(axis=0)

    def decorrelated(self, state: Sampled) -> Sampled:
        if isinstance(own := state.sampler, Walk):
            return state._replace(sampler=own._replace(extra=N_CHAINS * FORGETTING))
        return state._replace(sampler=own and own._replace(clock=[own.clock[0], None]))

    def method(self, state: Sampled) -> str:
        if state.sampler is None:
            return "none yet, since the sampler failed on the latest rows"
        if isinstance(state.sampler, Walk):
            return "NUTS, since particles would be more work"
        if not self._suits_nuts:
            return "particles, since the model may have modes, walls or discrete variables"
        if np.isnan(state.debt):
            return "particles, since chains of NUTS failed or disagreed"
        return "particles, while they are less work than NUTS"

    @cached_property
    def _density(self) -> Density:
        return density_of(self.problem)

    @cached_property
    def _suits_nuts(self) -> bool:
        may_fold = modes.may_have_modes(self.problem.graph) and self._density.block_size < _WIDE
        return modes.suits_a_chain(self.problem.graph) and not may_fold

    @cached_property
    def _nuts(self) -> Nuts:
        density = joint_density_of(self.problem)
        assert density is not None
        return Nuts(self.problem, density)

    def _observed(
        self, state: Sampled, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> Sampled:
        old, added = state.sampler, float(rows.weight[0].sum())
        state, fits = self._absorbed(
            state._replace(rounds=discount * state.rounds + added), rows, stream, discount, donate
        )
        may_reuse = len(rows) == 1 == discount and rows.weight.min(initial=0) >= 0
        if (density := self._density).can_ignore_outliers or density.has_moving_parts:
            restores = not self.problem.contexts
            fits = None if density.has_moving_parts or watch.can_ignore_arms(density) else fits
            state = state._replace(watch=state.watch.after(rows, fits, discount, restores))
            if state.watch.slack.min() < 0:
                state, has_rivals = self._inspected(state, stream)
                may_reuse &= not has_rivals
        may_reuse &= bool(state.anchor.rounds) and type(state.sampler) is type(old)
        most = reuse.most_pending(self.problem, state.rounds)
        if may_reuse and state.rounds - state.anchor.rounds <= most:
            return state._replace(pending=(*state.pending, rows[0].copy()))
        return state.anchored()

    def _absorbed(
        self, state: Sampled, rows: Rows, stream: Stream, discount: float, donate: bool
    ) -> tuple[Sampled, np.ndarray | None]:
        """Also returns the rows' fits for the watch, if they came at no cost."""
        sampler, n_rows = state.sampler, len(state.past.merged[0]) + state.past.n_recent
        overhead = work_at_a_point(self._density)
        transition = 2 * CALL + _TRANSITION * (n_rows + overhead)
        if isinstance(sampler, Walk):
            past = state.past.faded(discount).extended(rows)
            # Particles last for a number of rounds in proportion to the rows.
            saving = _TRANSITION * (n_rows - self._n_particles * self._density.block_size)
            state = state._replace(
                past=past, debt=max(state.debt + saving * (rows.shape[1] == 1), 0)
            )
            can_wait = rows.shape[1] == 1 and not self._density.may_have_modes
            if state.rounds >= max(GROWTH * state.checked, _WARM_UP if can_wait else _LEAST_ROUNDS):
                return self._started_cold(state, stream) or self._as_particles(state, stream), None
            walk = self._nuts.observe(sampler, rows[0], past, discount, stream)
            state = state._replace(sampler=walk)
            if state.debt > self._n_particles * transition and not self._density.may_have_modes:
                state = self._as_particles(state, stream, walk)
            return state, None
        assert sampler is not None
        price = _COMPILING + _WARM_UP * _TRANSITION * (n_rows + rows.shape[1]) - state.debt
        budget = Budget(price, 1 + _LOOKS * max(rows.weight[0].sum() - 1, 0) / max(state.rounds, 1))
        if np.isnan(price) or sampler.populations[0].peaks is not None:
            budget.limit = np.inf
        update = Update(
            self._density, sampler if donate else sampler.copy(), state.past, stream.rng, budget
        )
        try:
            if discount < 1:
                update.fade(discount)
            fits = update.absorb(rows)
            update.move_due()
            budget.check(budget.latest)
        except (OverBudgetError, InferenceError) as error:
            if np.isnan(state.debt):
                raise
            later = state._replace(past=state.past.faded(discount).extended(rows))
            if started := self._started_cold(later, stream):
                return started, None
            if isinstance(error, InferenceError):
                raise
            return self._absorbed(state._replace(debt=np.nan), rows, stream, discount, donate)
        debt = max(state.debt + budget.spent - transition, 0.0)
        return state._replace(sampler=update.cloud, past=update.past, debt=debt), fits

    @spinner("Compiling and tuning")
    def _started_cold(self, state: Sampled, stream: Stream) -> Sampled | None:
        """None unless NUTS runs, and its chains agree."""
        if joint_density_of(self.problem) is None or not len(rows := state.past.of()):
            return None
        size = self._density.block_size
        warm = state.sampler if isinstance(state.sampler, Walk) else None
        walk, do_agree = self._nuts.started(rows, size < _WIDE, stream, warm)
        if walk is None or not (do_agree or size >= _BEYOND_PARTICLES):
            return None
        return state._replace(sampler=walk, checked=state.rounds, debt=0.0)

    def _as_particles(self, state: Sampled, stream: Stream, walk: Walk | None = None) -> Sampled:
        """From the chains' own draws or, if NUTS has failed, from the prior."""
        density, rows = self._density, state.past.of()
        cloud = particles.at_prior(density, 1, stream.rng)
        update = Update(density, cloud, Past((rows[:0],)), stream.rng)
        if walk is None:
            update.absorb(rows[None])
            update.move_due()
            return state._replace(sampler=cloud, debt=np.nan)
        draws = density.to_blocks(self._nuts.free_draws(walk, self._n_particles, stream))
        for block, own in enumerate(draws):
            start = Particles(own[:, stream.rng.permutation(own.shape[1])], Tuning(), False)
            update.put(block, start, particles.rows_of(density, state.past, block))
        return state._replace(sampler=cloud, debt=0.0)

    def _inspected(self, state: Sampled, stream: Stream) -> tuple[Sampled, bool]:
        """With each block inspected that has run out of slack, and whether one had a rival."""
        density, has_rivals, n_blocks = self._density, False, len(self._density.blocks)
        state, slack = state._replace(past=state.past.joined()), state.watch.slack
        is_due = (slack < 0).reshape(len(slack) * n_blocks, -1).any(axis=1)
        for index in np.flatnonzero(is_due).tolist():
            (replication, block), sampler = divmod(index, n_blocks), state.sampler
            if isinstance(sampler, Walk):
                free = self._nuts.free_draws(sampler, watch.N_DRAWS, stream)
                draws = density.to_blocks(free)[block]
            else:
                assert sampler is not None
                draws = sampler.some(index, watch.N_DRAWS)
            rows = particles.rows_of(density, state.past, index)
            found = watch.inspect(density, block, rows, draws, stream.rng, state.watch, replication)
            is_rivalled = found is not None and (found.peaks is not None or found.is_in_doubt)
            if isinstance(sampler, Walk) and is_rivalled:
                state = self._as_particles(state, stream, sampler)
            if found and isinstance(state.sampler, Cloud):
                Update(density, state.sampler, state.past, stream.rng).heed(index, found)
            has_rivals |= is_rivalled
        return state, has_rivals

    @np.errstate(all="ignore")
    def _influence(self, sampler: Cloud | Walk, rows: Rows) -> np.ndarray:
        """For each block, the variance of some rows' log likelihood."""
        if isinstance(sampler, Walk):
            return reuse.log_weights(self.problem, self._some_parameters(sampler), rows).var()[None]
        variances = np.zeros(len(sampler.points))
        for block, own in particles.by_block(self._density, rows).items():
            draws = sampler.some(block, self._n_particles)
            variances[block] = Target(self._density, block, own).log_likelihood(draws).var()
        return variances

    @cached_property
    def _n_particles(self) -> int:
        return particles.n_particles(self._density)

    def _fitted(self, state: Sampled) -> Sampled:
        if state.sampler is not None:
            return state
        with (memo := state.anchor.memo).lock:
            if "fit" not in memo:
                stream = Stream(generator(state.anchor.seed))
                try:
                    memo["fit"] = self._observed(
                        self.init(1, stream), state.past.of()[None], stream, 1.0, False
                    )
                except InferenceError as error:
                    memo["fit"] = str(error)
        if isinstance(memo["fit"], str):
            raise InferenceError(
                f"{memo['fit']} Every row is kept: more rows may settle it, or give them to "
                "another model with with_model."
            )
        return memo["fit"]

    def _picked(
        self, state: Sampled, n: int, stream: Stream, donate: bool
    ) -> tuple[Sampled, np.ndarray]:
        assert isinstance(state.sampler, Cloud)
        donate = donate and len(state.past.merged) > 1  # A lone one's anchor shares its cloud.
        cloud, points = particles.drawn(
            self._density, state.sampler, state.past, n, stream.rng, donate
        )
        return Sampled(cloud, *state[1:]), points

    def _stepped(self, state: Sampled, stream: Stream) -> tuple[Sampled, np.ndarray, np.ndarray]:
        assert isinstance(state.sampler, Walk)
        walk, point, mask = self._nuts.transition(state.sampler, stream)
        return Sampled(walk, *state[1:]), point, mask

    def _anchors_chains(self, anchor: Anchor) -> Chains:
        with anchor.memo.lock:
            if "chains" not in anchor.memo:
                if isinstance(anchor.sampler, Walk):
                    made = self._nuts.chains(anchor.sampler, anchor.seed)
                else:
                    made = chains.chains_of(
                        self._density, anchor.sampler, anchor.past.of(), anchor.seed
                    )
                anchor.memo["chains"] = reuse.kept(made)
                # The looks that follow reweight these draws, and should not wait for a compiler.
                self.problem.likelihood.pointwise(
                    self.problem.graph.probes.parameters, self.problem.no_rows
                )
        return anchor.memo["chains"]

    def _with_usable_anchor(self, state: Sampled) -> Sampled:
        """With a new one if weights would collapse, or could not bring a lost mode back."""
        if not state.pending:
            return state
        clouds = [own for own in (state.sampler, state.anchor.sampler) if isinstance(own, Cloud)]
        blocks = range(len(self._density.blocks))
        if any(chains.may_have_modes(self._density, own, b) for own in clouds for b in blocks):
            return state.anchored()
        first = next(self._anchors_chains(state.anchor).batches(0))
        rows, live = Rows.concatenate(state.pending), self._some_parameters(state.sampler)
        return state if reuse.can_serve(self.problem, first, rows, live) else state.anchored()

    def _some_parameters(self, sampler: Cloud | Walk | None) -> np.ndarray:
        """A few draws of the first replication, which cost no sampling."""
        if isinstance(sampler, Walk):
            chains = sampler.chains
            return self._nuts.density.coordinates.parameters(chains.points, chains.mask)
        assert sampler is not None
        blocks = range(len(self._density.blocks))
        return self._density.parameters(np.array([sampler.some(b, watch.N_DRAWS) for b in blocks]))

    def _reweighted(self, state: Sampled, seed: int) -> Chains:
        anchored = self._anchors_chains(state.anchor)
        if not state.pending:
            return anchored._replace(tolerance=_ROOM * anchored.tolerance)
        rows = Rows.concatenate(state.pending)

        def batches(chain: int) -> Iterator[Draws]:
            rng = generator(seed, chain, len(rows))
            for draws in anchored.batches(chain):
                gains = reuse.log_weights(self.problem, draws.parameters, rows)
                yield reuse.resampled(draws, gains, rng)

        return anchored._replace(batches=batches)
