"""Plots, one call each. Every one returns a Matplotlib figure."""

from bayesbandit.plots.figures import (
    allocation,
    entropy,
    heatmap,
    prior_posterior,
    prob_best,
    ranks,
    regret,
    values,
)

__all__ = [
    "allocation",
    "entropy",
    "heatmap",
    "prior_posterior",
    "prob_best",
    "ranks",
    "regret",
    "values",
]
