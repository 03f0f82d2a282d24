"""Replay a history, to see how beliefs moved."""

from itertools import pairwise

import numpy as np
import xarray as xr
from scipy import special

from bayesbandit.agent import Agent
from bayesbandit.inference.estimate import best_shares
from bayesbandit.log.record import History
from bayesbandit.problem.rows import ARM, COUNT, scaled
from bayesbandit.theory.entropy import prior_best

_DRAWS = 4000


def replay(
    agent: Agent,
    history: History,
    context: np.ndarray | None,
    points: int,
    rng: np.random.Generator,
) -> xr.Dataset:
    """Pulls at up to ``points`` times, with P(best) and its entropy unless a context is lacking."""
    model, rows, periods = agent.model, history.rows, history.periods
    ends = np.unique(np.linspace(0, len(rows), points + 1).round().astype(int))
    pulls = np.array(
        [
            np.bincount(rows[:end, ARM].astype(np.intp), rows[:end, COUNT], len(model.arms))
            for end in ends
        ]
    )
    coords = {"t": pulls.sum(axis=1).astype(np.int64), "arm": model.arms.index}
    trajectory = xr.Dataset({"pulls": (("t", "arm"), pulls.astype(np.int64))}, coords)
    if context is None:
        return trajectory

    posterior, period = agent.path.start(1, rng), 0
    chances = [prior_best(model, context).probabilities]
    for start, end in pairwise(ends):
        if agent.discount < 1:
            posterior.fade(agent.discount ** (periods[end - 1] - period))
            period = periods[end - 1]
        part = scaled(rows[start:end], agent.discount ** (periods[end - 1] - periods[start:end]))
        posterior.update(part[None, part[:, COUNT] > 1e-12])
        chances.append(
            best_shares(model.values(posterior.draw_parameters(_DRAWS), context)[0]).mean(axis=0)
        )
    return trajectory.assign(
        prob_best=(("t", "arm"), chances), entropy=("t", special.entr(chances).sum(axis=1))
    )
