"""A bandit's settings, apart from anything that it has seen."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesbandit.errors import ModelError, number_in
from bayesbandit.inference.engine import Engine
from bayesbandit.inference.engines import choose_engine
from bayesbandit.inference.posterior import Posterior
from bayesbandit.model.problem import Problem
from bayesbandit.policies.base import Policy, check_policy


@dataclass(frozen=True)
class Agent:
    """``policy`` and ``inference`` are as given; ``rule`` and ``engine`` are as they apply."""

    problem: Problem
    policy: Policy
    inference: str
    discount: float
    rule: Policy
    engine: Engine[Any]

    @classmethod
    def create(
        cls, problem: Problem, policy: Policy, inference: str = "auto", discount: float = 1.0
    ) -> "Agent":
        discount = number_in("discount", discount, "(0, 1]")
        if not problem.layout.size:
            raise ModelError(
                "The model has no unknown parameter, so there is nothing to learn. Give its "
                "parameters priors. A model with fixed ones can be a study's world."
            )
        if discount < 1 and problem.moves:
            raise ModelError(
                "discount cannot be used with a moving model, whose steps say how fast it forgets. "
                "Make a Bandit with discount=1, and give any history to its update_from."
            )
        if discount < 1 and problem.outcomes.depends_on_parameters:
            raise ModelError(
                "discount cannot be used where the possible rewards depend on the parameters: what "
                "an old reward has ruled out would never come back. Use discount=1."
            )
        rule = check_policy(policy).for_model(problem)
        return cls(problem, policy, inference, discount, rule, choose_engine(problem, inference))

    @classmethod
    def carried_over(
        cls, problem: Problem, policy: Policy, inference: str, discount: float
    ) -> "Agent":
        """From settings that were made for another problem, which may have suited more engines."""
        try:
            return cls.create(problem, policy, inference, discount)
        except ModelError:
            return cls.create(problem, policy, "auto", discount)

    @property
    def keeps_posterior(self) -> bool:
        """False where that would be sampling that nobody reads."""
        return self.engine.draws_are_independent or self.rule.uses_posterior or self.problem.moves

    def start(self, replications: int, rng: np.random.Generator) -> Posterior | None:
        """For a study, which updates it in place."""
        if not self.keeps_posterior:
            return None
        return Posterior.prior(self.engine, replications, rng, donates=True)
