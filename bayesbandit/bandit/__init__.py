"""The live bandit: made from a model, converted from a regression, or loaded from a file."""

from bayesbandit.bandit.conversion import from_bambi, from_pymc
from bayesbandit.bandit.live import Bandit, load

__all__ = ["Bandit", "from_bambi", "from_pymc", "load"]
