"""The outcome model of the doubly robust estimate: the posterior given earlier rounds alone."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bayesbandit.agent.view import View
from bayesbandit.evaluation.rounds import Rounds
from bayesbandit.evaluation.targets import Chances
from bayesbandit.evaluation.weighting import spaced
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import Rows

# The posterior is brought up to date whenever the log has doubled, from this share of it onwards.
_GROWTH, _FIRST_SHARE, _FIRST_ROUNDS = 2.0, 1 / 64, 16
_DRAWS, _NUMBERS_AT_ONCE = 256, 1_000_000


def predictions(view: View, rounds: Rounds, targets: Sequence[Chances]) -> np.ndarray:
    """For each target, the ``explained`` and ``expected`` of ``self_normalised``, by row."""
    rows, result = rounds.rows, np.zeros((len(targets), 2, len(rounds.rows)))
    before = np.append(0, rows.weight.cumsum())
    first = max(_FIRST_SHARE * before[-1], _FIRST_ROUNDS)
    starts = rounds.starts[before[rounds.starts] >= first]
    starts = spaced(starts, np.floor(before[starts] / first) - 1, _GROWTH)
    posterior = view.agent.engine(view.problem, 1, generator(view.seed, "evaluation"))
    absorbed, trust, before_all = 0, 0.0, view.log.weighted(0, rounds.first)
    for start, stop in pairwise([*starts, len(rows)]):
        new = [rows[absorbed:start]] if absorbed else [before_all, rows[:start]]
        posterior.observe(Rows.concatenate(new).merged()[None])
        absorbed, block = start, rows[start:stop]
        distinct, which = np.unique(block.contexts, axis=0, return_inverse=True)
        means = _mean_values(view.problem, posterior.draw_parameters(_DRAWS)[0], distinct)
        # An arm that is known only by a vague prior would add noise without limit.
        seen = rounds.earned[:start]
        means = np.nan_to_num(means).clip(seen.min(), seen.max())[which]
        played = means[np.arange(len(block)), block.arm]
        for own, target in zip(result, targets, strict=True):
            chances = target.table[target.which[rounds.source[start:stop]]]
            expected = np.einsum("ra,ra->r", chances, means)
            level = np.average(expected, weights=block.weight)
            own[:, start:stop] = trust * (np.array([played, expected]) - level)
        trust = _slope(played, rounds.earned[start:stop], block.weight)
    return result


def _slope(predicted: np.ndarray, earned: np.ndarray, count: np.ndarray) -> float:
    """How far the rewards followed the predictions, from 0 to 1, so a poor model is muted."""
    if not np.ptp(predicted):
        return 1.0
    variance, covariance = np.cov(predicted, earned, aweights=count, ddof=0)[0]
    return float(np.clip(covariance / variance, 0, 1))


def _mean_values(problem: Problem, draws: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Shaped (context, arm)."""
    step = max(_NUMBERS_AT_ONCE // (len(draws) * len(problem.arms)), 1)
    parts = (contexts[start : start + step] for start in range(0, len(contexts), step))
    return np.concatenate([problem.values_across(draws, part).mean(axis=1) for part in parts])
