"""One replication's posterior as four warm chains.

A choice is one transition of the next chain in turn, on all the rows so far, so an update has only
to add its row. The change in that chain's gradient tells how far the posterior has moved, and so
whether one transition is enough. The tuning follows the choices' own draws. Whoever needs many
draws at once gets an anchor's, reweighted by the few rows that came after it.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

import numpy as np
from scipy import special

from bayesbandit.inference import reuse
from bayesbandit.inference.density.joint import Features
from bayesbandit.inference.nuts.anchor import Anchor
from bayesbandit.inference.nuts.chains import Chains, Trace
from bayesbandit.inference.nuts.evidence import log_normalisers
from bayesbandit.inference.nuts.warmup import NEARBY, cold_start, settled
from bayesbandit.inference.posterior import Draws, Posterior, Refit
from bayesbandit.inference.reuse import N_CHAINS
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import Stream, derived_seed
from bayesbandit.schema.rows import FORGOTTEN, Rows

# Slow enough for the chains to keep their target, and fast enough to follow a narrowing posterior.
_LIVE_RATE = 0.03
_LEAST_RECENT, _MOST_RECENT = 32, 100  # The draws of each chain that a new metric is fitted to.
_LEAST_PENDING = 4  # A new anchor is so dear that this many rows are always tried as weights.
# A fresh anchor aims a little below the tolerance, so that weights need not call for more draws.
_TOLERANCE, _ROOM = 0.01, 0.93
_FORGETTING = 30  # The transitions after which a copy shares nothing with its original.
# Rows whose log likelihood varies more over the chains have shaped the posterior, and its tuning.
_SLIGHT = 1.0
_REFIT_DRAWS = 1000
_PROBES = 16


@dataclass(frozen=True)
class _State:
    """It is replaced and never changed, which makes a fork or a snapshot free.

    Attributes
    ----------
    merged, added
        The rows as of the last merge, and those since. ``features`` has both.
    pending
        The rows since the anchor.
    recent
        The latest choices' points and gradients, the chains taking turns.
    extra : int
        The transitions that each of the next ``N_CHAINS`` choices owes, summed.
    """

    chains: Chains
    features: Features
    merged: Rows
    anchor: Anchor
    added: tuple[Rows, ...] = ()
    pending: tuple[Rows, ...] = ()
    recent: tuple[np.ndarray, ...] = ()
    extra: int = 0


class NutsPosterior(Posterior):
    """It begins at ``restart``, and serves only a problem that has a ``joint_density``."""

    inference, is_exact = "mcmc", False
    _state: _State

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        super().__init__(problem, replications, rng)
        assert problem.joint_density is not None
        self._density, self._stream = problem.joint_density, Stream(rng)

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return _TOLERANCE if self._state.pending else _ROOM * _TOLERANCE

    def restart(self, rows: Rows, watches_parameters: bool) -> bool | None:
        """From a cold start on merged rows: whether the chains agree, or None if NUTS cannot run.

        Modes that give every arm the same value, as a network's do, matter only if so asked.
        """

        def watched(parameters: np.ndarray) -> np.ndarray:
            contexts = rows.contexts[:: len(rows) // 4 + 1 if rows.contexts.size else len(rows)]
            values = [self.problem.values(parameters[None], c[None])[0] for c in contexts]
            return np.hstack([*values, parameters] if watches_parameters else values)

        features = self._density.features(rows)
        warm = self._state.chains if hasattr(self, "_state") else None
        chains, do_agree = cold_start(self._density, features, watched, self._stream, warm)
        if chains is None or not self._is_faithful(chains, rows[:: len(rows) // 64 + 1]):
            return None
        self._anchor_at(chains, features, rows)
        return do_agree

    def rows(self) -> Rows:
        return Rows.concatenate([self._state.merged, *self._state.added]).merged()

    def update(self, rows: Rows) -> None:
        state, rows = self._state, rows[0].merged()
        if len(rows) > 1 or 4 * len(state.added) > len(state.merged):
            merged = Rows.concatenate([state.merged, *state.added, rows]).merged()
            state = replace(state, features=self._density.features(merged), merged=merged, added=())
        else:
            features = self._density.extended(state.features, rows)
            state = replace(state, features=features, added=(*state.added, rows))
        room = reuse.most_pending(self.problem, state.features.weight.sum())
        n_pending = sum(map(len, pending := (*state.pending, rows)))
        if len(rows) > _LEAST_PENDING:
            self._anchor_at(
                settled(state.chains, state.features, self._stream), state.features, state.merged
            )
        elif n_pending > max(room, _LEAST_PENDING):
            self._state = self._anchored(state)
        else:
            self._state = replace(state, pending=pending)

    def withdraw(self, rows: Rows) -> bool:
        """The chains go on without them. The anchor is made anew, as weights cannot widen it."""
        chains, own = self._state.chains, rows[0].merged()
        parameters = self._density.coordinates.parameters(chains.points, chains.mask)
        with np.errstate(all="ignore"):
            fits = self.problem.likelihood.pointwise(parameters, own) @ own.weight
            if not fits.var() < _SLIGHT:
                return False
        self.update(own.with_weight(-own.weight)[None])
        self._state = self._anchored(self._state)
        return True

    def fade(self, factor: float) -> None:
        rows = self.rows()
        rows = rows.with_weight(factor * rows.weight)[factor * rows.weight > FORGOTTEN]
        faded = replace(self._state, features=self._density.features(rows), merged=rows, added=())
        self._state = self._anchored(faded)

    def draw_parameters(self, n: int) -> np.ndarray:
        if n == 1:
            point, mask = self._transition()
            return self._density.coordinates.parameters(point[None], mask)[None]
        parameters, weights = self._pool()
        return parameters[None, self._stream.rng.choice(len(weights), n, p=weights)]

    def draw_values(self, contexts: np.ndarray) -> np.ndarray:
        return self._density.coordinates.values(*self._transition(), contexts)

    def fork(self, rng: np.random.Generator) -> Self:
        twin: Self = copy.copy(self)
        twin._stream = self._stream if rng is self._stream.rng else Stream(rng)
        return twin

    def decorrelate(self) -> None:
        self._state = replace(self._state, extra=N_CHAINS * _FORGETTING)

    def chain(self, index: int, seed: int) -> Iterator[Draws]:
        self._pool()
        state, rng = self._state, np.random.default_rng(seed)
        for position in count():
            draws = state.anchor.batch(index, position)
            if state.pending:
                draws = reuse.resampled(draws, self._gains(draws.parameters), rng)
            yield draws

    def refit(self, rows: Rows, seed: int) -> Refit:
        parameters, logs = self._normalised(rows, derived_seed(seed, "posterior"))
        evidence, variance = logs.mean(), logs.var(ddof=1) / len(logs)
        if not self.problem.prior.is_normalised:
            _, logs = self._normalised(rows[:0], derived_seed(seed, "prior"))
            evidence, variance = evidence - logs.mean(), variance + logs.var(ddof=1) / len(logs)
        return Refit(parameters, float(evidence), float(np.sqrt(variance)))

    def absorbed_likelihood(self) -> tuple[np.ndarray, np.ndarray]:
        return self._likelihood(self._state.chains, self._state.features)

    def snapshot(self) -> Any:
        return self._state, self._stream.rng.bit_generator.state

    def restore(self, snapshot: Any) -> None:
        self._state, self._stream.rng.bit_generator.state = snapshot

    def get_state(self) -> dict[str, np.ndarray]:
        state = self._state
        arrays = {
            "counts": np.array([len(state.merged), state.extra, state.anchor.seed]),
            "recent": np.reshape(state.recent, (-1, 2, self._density.size)),
            "probes": self._probes(state.chains, state.features),
        }
        groups = {
            "chains": state.chains.to_arrays(),
            "anchor": state.anchor.chains.to_arrays(),
            "anchored": state.anchor.features,
            "rows": Rows.concatenate([state.merged, *state.added]).columns,
            "pending": Rows.concatenate([state.merged[:0], *state.pending]).columns,
        }
        return arrays | {
            f"{name}_{i}": a for name, own in groups.items() for i, a in enumerate(own)
        }

    def set_state(self, state: Mapping[str, np.ndarray], rows: Rows) -> bool:
        def group(name: str) -> list[np.ndarray]:
            return [state[key] for i in range(len(state)) if (key := f"{name}_{i}") in state]

        density, held, pending = self._density, Rows(*group("rows")), Rows(*group("pending"))
        if (
            state["recent"].shape[-1] != density.size
            or held.contexts.shape[1:] != rows.contexts.shape[1:]
        ):
            return False
        chains, features = Chains.from_arrays(density, *group("chains")), density.features(held)
        for own in features, density.features(rows.merged()):
            if not np.allclose(self._probes(chains, own), state["probes"], 1e-9, equal_nan=True):
                return False
        n_merged, extra, seed = state["counts"].tolist()
        anchor = Anchor(
            Chains.from_arrays(density, *group("anchor")), Features(*group("anchored")), seed
        )
        added = tuple(held[i : i + 1] for i in range(n_merged, len(held)))
        since = (pending,) if len(pending) else ()
        self._state = _State(
            chains, features, held[:n_merged], anchor, added, since, tuple(state["recent"]), extra
        )
        return True

    def _anchor_at(self, chains: Chains, features: Features, merged: Rows) -> None:
        anchor = Anchor(chains, features, int(self._stream.rng.integers(2**62)))
        self._state = _State(chains, features, merged, anchor)

    def _anchored(self, state: _State) -> _State:
        anchor = Anchor(state.chains, state.features, state.anchor.seed + 1)
        return replace(state, anchor=anchor, pending=())

    def _transition(self) -> tuple[np.ndarray, np.ndarray]:
        """A new point, and the mask of its coordinates."""
        state, stream = self._state, self._stream
        chains, features, recent = state.chains, state.features, state.recent
        turn, owed = len(recent) % N_CHAINS, min(state.extra, _FORGETTING)
        run = chains.run(features, chains.points[turn], 1 + owed, stream, _LIVE_RATE)
        if not (shift := chains.shift(turn, run[1][0])) <= NEARBY**3 + self._density.size:
            chains, recent, turn = settled(chains, features, stream), (), 0
            run = chains.run(features, chains.points[turn], 1, stream)
        elif shift > NEARBY:
            # Each transition leaves at most about half of a shift, and so a quarter of its square.
            more = int(np.log(shift) / np.log(NEARBY))
            run = chains.run(features, run[0][-1], more, stream, _LIVE_RATE)
        point, gradient, mask = run[0][-1], run[1][-1], chains.mask
        chains = chains.with_chain(turn, point, gradient, run[2][-1, -1])
        recent = (*recent, np.array([point, gradient]))
        if len(recent) >= N_CHAINS * min(max(self._density.size, _LEAST_RECENT), _MOST_RECENT):
            points, gradients = np.reshape(recent, (-1, N_CHAINS, 2, len(point))).transpose(
                2, 1, 0, 3
            )
            chains, recent = chains.fitted_to(features, Trace(points, gradients, np.empty(0))), ()
        self._state = replace(state, chains=chains, recent=recent, extra=state.extra - owed)
        return point, mask

    def _pool(self) -> tuple[np.ndarray, np.ndarray]:
        """The anchor's first draws with their weights, from a new anchor if it has gone stale."""
        anchor = self._state.anchor
        parameters = np.concatenate(
            [anchor.batch(i, j).parameters for i, j in np.ndindex(N_CHAINS, 2)]
        )
        with np.errstate(invalid="ignore"):
            weights = special.softmax(self._gains(parameters))
        if 1 / (weights @ weights) > reuse.LEAST_EFFECTIVE * len(weights):
            return parameters, weights
        self._state = self._anchored(self._state)
        return self._pool()

    def _gains(self, parameters: np.ndarray) -> np.ndarray:
        return reuse.log_weights(self.problem, parameters, self._state.pending)

    def _normalised(self, rows: Rows, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Draws from a cold start, and each chain's estimate of the log normalising constant."""
        features, stream = self._density.features(rows), Stream(np.random.default_rng(seed))
        chains, _ = cold_start(self._density, features, lambda points: 0 * points[:, :1], stream)
        chains, trace = (chains or self._state.chains).advanced(features, _REFIT_DRAWS, stream)
        points = trace.points.reshape(-1, self._density.size)
        parameters = self._density.coordinates.parameters(points, chains.mask)
        return parameters, log_normalisers(chains, features, trace, stream.rng)

    def _likelihood(self, chains: Chains, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """The parameters at each chain, and the compiled log likelihood there."""
        density, none = self._density, features._replace(weight=0 * features.weight)
        values = [
            density(p, chains.mask, features)[0] - density(p, chains.mask, none)[0]
            for p in chains.points
        ]
        return self._density.coordinates.parameters(chains.points, chains.mask), np.array(values)

    def _is_faithful(self, chains: Chains, rows: Rows) -> bool:
        """Whether the compiled likelihood agrees with the one that was checked against PyMC."""
        parameters, compiled = self._likelihood(chains, self._density.features(rows))
        checked = self.problem.likelihood.pointwise(parameters, rows) @ rows.weight
        return np.allclose(compiled, checked, rtol=1e-6, atol=1e-6)

    def _probes(self, chains: Chains, features: Features) -> np.ndarray:
        """The log density at the chains and far around them, to know a problem by."""
        offsets = np.random.default_rng(0).standard_normal((_PROBES, self._density.size))
        points = [*chains.points, *(chains.points[0] + offsets)]
        return np.array([self._density(p, chains.mask, features)[0] for p in points])
