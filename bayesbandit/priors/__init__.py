"""Learn the prior of the next experiment from past ones."""

from bayesbandit.priors.fitting import fit_prior

__all__ = ["fit_prior"]
