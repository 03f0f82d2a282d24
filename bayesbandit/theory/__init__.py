"""Regret theory as running code."""

from bayesbandit.theory.bounds import regret_bounds
from bayesbandit.theory.checks import calibration, compare_models, prior_conflict
from bayesbandit.theory.entropy import prior_entropy
from bayesbandit.theory.wrong_prior import tail_bound, wrong_prior_bound

__all__ = [
    "calibration",
    "compare_models",
    "prior_conflict",
    "prior_entropy",
    "regret_bounds",
    "tail_bound",
    "wrong_prior_bound",
]
