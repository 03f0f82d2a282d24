"""Choose how a model's posterior is computed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesbandit.errors import ModelError
from bayesbandit.inference.conjugate.beta import BetaPosterior
from bayesbandit.inference.conjugate.dirichlet import DirichletPosterior
from bayesbandit.inference.conjugate.gamma import GammaPosterior
from bayesbandit.inference.conjugate.gaussian import GaussianPosterior
from bayesbandit.inference.conjugate.normal_inverse_gamma import NormalInverseGammaPosterior
from bayesbandit.inference.mcmc.particles import ParticlePosterior
from bayesbandit.inference.posterior import Posterior
from bayesbandit.problem.conjugacy.linear_gaussian import GaussianMatch
from bayesbandit.problem.conjugacy.matching import recognise
from bayesbandit.problem.reading.model_graph import BanditModel

_FAMILIES: dict[str, Callable[..., Posterior]] = {
    "Beta": BetaPosterior,
    "Gamma": GammaPosterior,
    "Dirichlet": DirichletPosterior,
    "Normal-inverse-gamma": NormalInverseGammaPosterior,
}


@dataclass(frozen=True)
class Path:
    """``name`` is "conjugate" or "mcmc", and ``reason`` says why."""

    model: BanditModel
    name: str
    reason: str

    @classmethod
    def choose(cls, model: BanditModel, inference: str = "auto") -> "Path":
        if inference not in ("auto", "conjugate", "mcmc"):
            raise ValueError(f"inference must be 'auto', 'conjugate' or 'mcmc', not {inference!r}.")
        if inference == "mcmc":
            return cls(model, "mcmc", "as requested")
        match = model.derive(recognise)
        if not isinstance(match, str):
            return cls(model, "conjugate", match.description)
        if inference == "conjugate":
            raise ModelError(f"The model is not conjugate: {match}. Use inference='auto'.")
        return cls(model, "mcmc", match)

    def start(self, replications: int, rng: np.random.Generator) -> Posterior:
        """The posterior before any data."""
        if self.name == "mcmc":
            return ParticlePosterior(self.model, replications, rng)
        match = self.model.derive(recognise)
        assert not isinstance(match, str)
        if isinstance(match, GaussianMatch):
            return GaussianPosterior(self.model, match, replications, rng)
        return _FAMILIES[match.family](self.model, match, replications, rng)
