"""Plots, one call each. Every one returns a Matplotlib figure."""

from bayesbandit.plots.beliefs import allocation, entropy, prior_posterior, prob_best
from bayesbandit.plots.studies import heatmap, ranks, regret

__all__ = ["allocation", "entropy", "heatmap", "prior_posterior", "prob_best", "ranks", "regret"]
