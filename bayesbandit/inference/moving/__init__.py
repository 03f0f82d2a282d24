"""Engines for models whose parameters move: each filters the present from the past."""
