"""Simulate agents in worlds, and compare them."""

from bayesbandit.studies.design import Sweep
from bayesbandit.studies.real_data import world_from_table
from bayesbandit.studies.results import rank_priors, summarize
from bayesbandit.studies.simulation import play, simulate

__all__ = ["Sweep", "play", "rank_priors", "simulate", "summarize", "world_from_table"]
