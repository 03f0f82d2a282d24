"""A bandit's settings, apart from anything that it has seen."""

from dataclasses import dataclass

import numpy as np

from bayesbandit.arguments import number_in
from bayesbandit.errors import ModelError
from bayesbandit.inference.paths import Path
from bayesbandit.inference.posterior import Posterior
from bayesbandit.policies.base import Policy, check_policy
from bayesbandit.problem.reading.model_graph import BanditModel


@dataclass(frozen=True)
class Agent:
    """``policy`` and ``inference`` are as given; ``rule`` and ``path`` are as they apply."""

    model: BanditModel
    policy: Policy
    inference: str
    discount: float
    rule: Policy
    path: Path

    @classmethod
    def create(
        cls, model: BanditModel, policy: Policy, inference: str = "auto", discount: float = 1.0
    ) -> "Agent":
        discount = number_in("discount", discount, "(0, 1]")
        if not model.latents:
            raise ModelError(
                "The model has no unknown parameter, so there is nothing to learn. Give its "
                "parameters priors. A model with fixed ones can be a study's world."
            )
        if discount < 1 and model.support.depends_on_parameters:
            raise ModelError(
                "discount cannot be used where the possible rewards depend on the parameters: what "
                "an old reward has ruled out would never come back. Use discount=1."
            )
        rule = check_policy(policy).for_model(model)
        return cls(model, policy, inference, discount, rule, Path.choose(model, inference))

    def start(self, replications: int, rng: np.random.Generator) -> Posterior | None:
        """The posterior to keep up to date, or None if that would be MCMC that nobody reads."""
        if self.path.name == "mcmc" and not self.rule.uses_posterior:
            return None
        return self.path.start(replications, rng)
