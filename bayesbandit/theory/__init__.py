"""Regret theory as running code."""

from bayesbandit.theory.bounds import regret_bounds
from bayesbandit.theory.distance import prior_distance
from bayesbandit.theory.entropy import prior_entropy
from bayesbandit.theory.wrong_prior import (
    calibration,
    compare_models,
    prior_conflict,
    tail_bound,
    wrong_prior_bound,
)

__all__ = [
    "calibration",
    "compare_models",
    "prior_conflict",
    "prior_distance",
    "prior_entropy",
    "regret_bounds",
    "tail_bound",
    "wrong_prior_bound",
]
