"""Replay a history, to see how beliefs moved."""

from itertools import pairwise

import numpy as np
import xarray as xr
from scipy import special

from bayesbandit.agent.view import View
from bayesbandit.inference.look import Look
from bayesbandit.inference.posterior import mean_best_shares
from bayesbandit.randomness import generator
from bayesbandit.theory.entropy import prior_best

_DRAWS = 4000


def replay(view: View, context: np.ndarray | None, points: int) -> xr.Dataset:
    """Pulls at up to ``points`` times, with P(best) and its entropy unless a context is lacking."""
    agent, problem, rows, periods = view.agent, view.problem, view.log.rows, view.log["period"]
    ends = np.unique(np.linspace(0, len(rows), points + 1).round().astype(int))
    pulls = np.array([np.bincount(rows.arm[:n], rows.weight[:n], len(problem.arms)) for n in ends])
    coords = {"t": pulls.sum(axis=1).astype(np.int64), "arm": problem.arms.index}
    trajectory = xr.Dataset({"pulls": (("t", "arm"), pulls.astype(np.int64))}, coords)
    if context is None:
        return trajectory

    posterior, period = agent.engine(problem, 1, generator(view.seed, "replay")), 0
    if (allowed := view.allowed()) is None:
        chances = [prior_best(problem, context).probabilities]
    else:
        chances = [Look.at_prior(problem).prob_best(context, allowed)[0]]
    for start, end in pairwise(ends):
        latest = periods[end - 1]
        posterior.observe(
            view.log.weighted(start, end, latest)[None], agent.discount ** (latest - period)
        )
        period = latest
        chances.append(mean_best_shares(posterior.sample_values(context, _DRAWS), allowed)[0])
    return trajectory.assign(
        prob_best=(("t", "arm"), chances), entropy=("t", special.entr(chances).sum(axis=1))
    )
