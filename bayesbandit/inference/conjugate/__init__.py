"""Closed-form posteriors, a file for each family."""
