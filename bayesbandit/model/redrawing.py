"""Find a variable that was meant to be drawn each round, though the model draws it once.

``Normal(converted * spend, 1)`` is a valid model, in which an arm always converts or never does.
Only data can show that "each visitor converts or not" was meant.
"""

import numpy as np
from scipy import special

from bayesbandit.graph.nodes import depends_on
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.problem import Problem
from bayesbandit.schema.rows import Rows

_REDRAWS = 64
# Where the model is right, another fits e¹⁰ times better about once in e¹⁰.
_DECISIVE_GAIN = 10.0


@np.errstate(all="ignore")
def better_redrawn(problem: Problem, draw: np.ndarray, rows: Rows) -> list[str]:
    """The discrete variables that would fit far better if drawn anew, given a posterior draw."""
    graph, found = problem.graph, []
    for rv in filter(is_discrete, graph.latents):
        if depends_on([outcome.rv for outcome in graph.outcomes], [rv]):
            where, points = problem.layout.slices[rv.name], np.tile(draw, (1 + _REDRAWS, 1))
            fresh = problem.prior.draw_parameters(np.random.default_rng(0), _REDRAWS)
            points[1:, where] = fresh[:, where]
            logp = np.fmax(problem.likelihood.pointwise(points, rows), -np.inf)
            redrawn = special.logsumexp(logp, axis=0, b=1 / len(points))
            if (redrawn - logp[0]) @ rows.weight > _DECISIVE_GAIN:
                found.append(rv.name)
    return found
