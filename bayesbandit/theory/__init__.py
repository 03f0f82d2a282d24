"""Regret theory as running code."""

from bayesbandit.theory.entropy import prior_entropy

__all__ = ["prior_entropy"]
