"""Simulate agents in worlds, and compare them."""

from bayesbandit.studies.comparison import rank_priors, summarize
from bayesbandit.studies.real_data import world_from_table
from bayesbandit.studies.simulation import simulate
from bayesbandit.studies.single import play
from bayesbandit.studies.sweep import Sweep

__all__ = ["Sweep", "play", "rank_priors", "simulate", "summarize", "world_from_table"]
