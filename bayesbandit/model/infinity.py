"""Tell whether a model means anything where a context is infinite."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from bayesbandit.model.problem import Problem

# Far below the stand-in for infinity, and far above any time or amount that a model could mean.
_NEARER = 2.0**-25
_SETTLED = 1e-6


def has_limit(problem: "Problem", columns: slice, far: float) -> bool:
    """Whether the likelihood settles as these contexts go to ``far``, and rules nothing out.

    A vague prior can draw a rate so small that nothing is far for it, so half the probes will do.
    """
    probes, log_likelihood, verdicts = problem.graph.probes, problem.likelihood.pointwise, []
    for point, parameters in enumerate(probes.parameters):
        rows = probes.rows(point)
        is_possible = np.isfinite(log_likelihood(parameters[None], rows)[0])
        scores = []
        for value in (far * _NEARER, far):
            rows.contexts[:, columns] = value
            scores.append(log_likelihood(parameters[None], rows)[0][is_possible])
        if is_possible.any():
            with np.errstate(invalid="ignore"):
                verdicts.append(bool(np.all(np.abs(scores[1] - scores[0]) <= _SETTLED)))
    return bool(verdicts) and 2 * sum(verdicts) >= len(verdicts)
