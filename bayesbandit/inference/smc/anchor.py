"""A live bandit's particles, whose looks reuse the draws of a few rounds before.

The *anchor* is the populations as they stood then. Its draws depend on nothing else, so whether an
earlier look has already paid for them changes no result.
"""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bayesbandit.inference import reuse
from bayesbandit.inference.posterior import Draws
from bayesbandit.inference.smc.chains import chain_from
from bayesbandit.inference.smc.particles import ParticlePosterior
from bayesbandit.inference.smc.population import Population
from bayesbandit.inference.smc.smc import normalised
from bayesbandit.model.problem import Problem
from bayesbandit.schema.rows import Rows

_ASTRAY = 0.2  # Four standard errors of the share of draws below the live particles' median.
_ANCHOR, _PENDING = "anchor_", "pending_"


class _Anchor:
    def __init__(self, problem: Problem, populations: list[Population], rounds: float) -> None:
        self._problem, self.populations, self.rounds = problem, populations, rounds

    @cached_property
    def batches(self) -> reuse.Batches:
        problem, populations, digest = self._problem, self.populations, hashlib.sha256()
        for population in populations:
            digest.update(population.points.tobytes() + population.scores.tobytes())
        return reuse.Batches(
            lambda index, seed: chain_from(problem, populations, index, seed),
            int.from_bytes(digest.digest()),
        )


class AnchoredPosterior(ParticlePosterior):
    """For one replication of a model without modes, which no weights could bring back."""

    def __init__(self, problem: Problem, replications: int, rng: np.random.Generator) -> None:
        super().__init__(problem, replications, rng)
        self._anchor: _Anchor | None = None
        self._pending: tuple[Rows, ...] = ()
        self._rounds = 0.0

    def update(self, rows: Rows) -> None:
        super().update(rows)
        self._rounds += float(rows.weight.sum())
        anchor, room = self._anchor, reuse.most_pending(self.problem, self._rounds)
        if anchor and self._rounds - anchor.rounds <= room:
            self._pending = (*self._pending, rows[0].copy())
        else:
            self._anchor = _Anchor(self.problem, self._populations.copy(), self._rounds)
            self._pending = ()

    def withdraw(self, rows: Rows) -> bool:
        self._anchor, self._pending = None, ()
        self._rounds -= float(rows.weight.sum())
        return super().withdraw(rows)

    def fade(self, factor: float) -> None:
        self._anchor, self._pending, self._rounds = None, (), factor * self._rounds
        super().fade(factor)

    def chain(self, index: int, seed: int) -> Iterator[Draws]:
        if (anchor := self._anchor) is None or (self._pending and not self._can_reweight(anchor)):
            return super().chain(index, seed)
        if not (pending := self._pending):
            return anchor.batches(index)
        problem, rng = self.problem, np.random.default_rng(seed)
        return (
            reuse.resampled(draws, reuse.log_weights(problem, draws.parameters, pending), rng)
            for draws in anchor.batches(index)
        )

    def _can_reweight(self, anchor: _Anchor) -> bool:
        if any(population.may_lack_mass(population.all_rows()) for population in self._populations):
            return False
        first, rng = next(anchor.batches(0)).parameters, np.random.default_rng(0)
        weights, _, share = normalised(reuse.log_weights(self.problem, first, self._pending))
        # Even weights prove nothing if the posterior has since gone where no draw stands.
        centre = np.median(self.fork(rng).draw_parameters(len(first))[0], axis=0)
        is_astray = np.abs(weights @ (first < centre) - 0.5) > _ASTRAY
        return share > reuse.LEAST_EFFECTIVE and not is_astray.any()

    def snapshot(self) -> Any:
        return super().snapshot(), self._anchor, self._pending, self._rounds

    def restore(self, snapshot: Any) -> None:
        own, self._anchor, self._pending, self._rounds = snapshot
        super().restore(own)

    def get_state(self) -> dict[str, np.ndarray]:
        anchor, pending = self._anchor, Rows.concatenate([self._no_rows, *self._pending])
        state = {"rounds": np.array([self._rounds, anchor.rounds if anchor else np.nan])}
        state |= {f"{_PENDING}{i}": column for i, column in enumerate(pending.columns)}
        if anchor:
            state |= {_ANCHOR + name: a for name, a in self._packed(anchor.populations).items()}
        return super().get_state() | state

    def set_state(self, state: Mapping[str, np.ndarray], rows: Rows) -> bool:
        def group(prefix: str) -> dict[str, np.ndarray]:
            return {k.removeprefix(prefix): a for k, a in state.items() if k.startswith(prefix)}

        if "rounds" not in state:
            return False
        (rounds, anchored), anchor = state["rounds"].tolist(), None
        held = Rows(*(column for _, column in sorted(group(_PENDING).items())))
        if [c.shape[1:] for c in held.columns] != [c.shape[1:] for c in rows.columns]:
            return False
        if group(_ANCHOR):
            before = Rows.concatenate([rows, held.with_weight(-held.weight)])
            if (populations := self._unpacked(group(_ANCHOR), before)) is None:
                return False
            anchor = _Anchor(self.problem, populations, anchored)
        own = {k: a for k, a in state.items() if not k.startswith((_ANCHOR, _PENDING, "rounds"))}
        if is_ours := super().set_state(own, rows):
            self._pending = (held,) if len(held) else ()
            self._anchor, self._rounds = anchor, rounds
        return is_ours
